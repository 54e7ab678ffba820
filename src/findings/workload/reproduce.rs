//! Writes a finding's `repro.cu`, builds it with nvcc, and runs it in a fresh process. Only one
//! that was seen to fail there is called verified.

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::repro_runner::{FALLBACK_LIMIT, ReproRunner, Reproduce};
use super::reproduce_capture::CaptureReproduction;
use super::retuning::{Retuned, Retuning};
use crate::abi::slot::{Burst, Fuses, SlotAddresses};
use crate::case::{Case, Pick};
use crate::finding::{Finding, Reproducer};
use crate::findings::draft::Draft;
use crate::findings::reports::without_paths;
use crate::recipe::Recipe;
use crate::report::{self, PtxFallback, Repro};
use crate::target::Budget;
use crate::target::worker::{Executor, number_stalls};

pub fn reproduction_of(finding: &Finding, executor: &Executor) -> Result<Box<dyn Reproduce>> {
    let recipe = executor.recipe(finding.case())?;
    let capture = executor.capture_of(finding.case())?;
    let runner = ReproRunner::new(executor, &recipe, capture.is_some());
    Ok(match capture {
        Some(ready) => Box::new(CaptureReproduction::new(finding, ready.clone(), runner)?),
        None => Box::new(Reproduction { finding: finding.clone(), recipe, runner, first: None }),
    })
}

struct Reproduction {
    finding: Finding,
    recipe: Recipe,
    runner: ReproRunner,
    first: Option<Result<Program>>,
}

/// A built reproducer.
struct Program {
    folder: TempDir,
    source: String,
    ptx: Option<String>,
}

impl Reproduce for Reproduction {
    fn build_ahead(&mut self) {
        self.first = Some(self.build(self.finding.case(), None));
    }

    fn verify(&mut self, draft: &Draft, budget: &mut Budget) -> Result<Reproducer> {
        let (source, ptx, status) = match self.search(budget) {
            Ok(best) => {
                let status = best.verified(best.program.ptx.is_some(), None);
                (Ok(best.program.source), best.program.ptx, status)
            }
            Err(error) => {
                let reason = without_paths(&format!("{error:#}"));
                (
                    self.print(self.finding.case(), None).map(|(source, _)| source),
                    None,
                    Reproducer::NotVerified { reason },
                )
            }
        };
        if let Ok(source) = source {
            draft.attach("repro.cu", Some(source.as_bytes()))?;
        }
        draft.attach("repro.ptx", ptx.as_ref().map(String::as_bytes))?;
        Ok(status)
    }
}

impl Reproduction {
    fn search(&mut self, budget: &mut Budget) -> Result<Retuned<Program>> {
        let (mut first, case) = (self.first.take(), self.finding.case().clone());
        let good_enough =
            0.9 * self.finding.minimal.as_ref().map_or(0.0, |minimal| minimal.rate.estimate());
        let mut retuning = Retuning::search(
            &self.finding,
            self.recipe.ctas(),
            good_enough,
            budget,
            |case, budget| {
                let program = first.take().unwrap_or_else(|| self.build(case, None))?;
                Ok((self.runner.run(program.folder.path(), budget)?, program))
            },
        )?;
        let is_rewritten = !case.plan.stalls.is_empty() && case.plan.closed_kernel().is_none();
        if !retuning.has_failed() && is_rewritten {
            let program = self.build(&case, Some(self.fallback(&case)?))?;
            let rate = self.runner.run(program.folder.path(), budget)?;
            retuning.add(Retuned { case, rate, program });
        }
        retuning.best()
    }

    fn fallback(&self, case: &Case) -> Result<(PtxFallback, String)> {
        let source = self.recipe.source.as_ref().context("there is no kernel")?;
        let build = self.runner.compiler.build(source, &self.runner.cancel)?;
        let (stalls, launches) = (number_stalls(case, Some(&build))?, case.conditions.burst);
        let burst = Burst {
            stalls: &stalls,
            launches,
            ctas: self.recipe.ctas(),
            fuses: Fuses::in_place(self.finding.device.timing()).forced_after(FALLBACK_LIMIT),
            addresses: SlotAddresses::default(),
            marks: 0,
        };
        // A launch that loses its number takes the count of launches so far, which may be all.
        let alike = case.plan.stalls.iter().all(|stall| stall.launches == Pick::ALL);
        let slot: Vec<u32> = (0..=if alike { 0 } else { launches })
            .flat_map(|launch| burst.slot(launch).words())
            .collect();
        Ok((
            PtxFallback {
                slot_words: burst.slot(0).words().len(),
                slot,
                functions: build.functions.clone(),
            },
            std::fs::read_to_string(&build.ptx)?,
        ))
    }

    /// The source, and the arguments of its nvcc lines.
    fn print(&self, case: &Case, ptx: Option<&PtxFallback>) -> Result<(String, Vec<Vec<String>>)> {
        let finding = &self.finding;
        let repro = Repro {
            title: &finding.title(),
            case,
            kind: finding.signature.kind,
            failure: finding.failure(),
            rate: finding.minimal.as_ref().map(|minimal| minimal.rate).unwrap_or_default(),
            recipe: &self.recipe,
            sources: &self.runner.compiler.sources,
            device: &finding.device,
            ptx,
        };
        let lines = report::nvcc_arguments_for_calls(&repro).into_iter();
        Ok((report::reproducer(&repro)?, lines.chain([report::nvcc_arguments(&repro)]).collect()))
    }

    fn build(&self, case: &Case, fallback: Option<(PtxFallback, String)>) -> Result<Program> {
        let (slots, ptx) = fallback.unzip();
        let (source, lines) = self.print(case, slots.as_ref())?;
        let folder = TempDir::new()?;
        std::fs::write(folder.path().join("repro.cu"), &source)?;
        if let Some(ptx) = &ptx {
            std::fs::write(folder.path().join("repro.ptx"), ptx)?;
        }
        lines.iter().try_for_each(|arguments| self.runner.build(folder.path(), arguments))?;
        Ok(Program { folder, source, ptx })
    }
}
