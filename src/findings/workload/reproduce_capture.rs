//! The reproducer of a captured launch, with as little of the program's data as it fails with.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::sync::Arc;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::reproduce::{FALLBACK_LIMIT, ReproRunner, Reproduce};
use super::retuning::{Retuned, Retuning};
use crate::abi::slot::{Burst, Fuses, SlotAddresses};
use crate::capture::PRIVATE_FILES;
use crate::case::{Case, Pick};
use crate::files;
use crate::finding::{Finding, Reproducer};
use crate::findings::draft::Draft;
use crate::findings::reports::without_paths;
use crate::report::{CAPTURE_NVCC_ARGUMENTS, CaptureRepro};
use crate::target::Budget;
use crate::target::worker::{ReadyCapture, number_stalls};
use crate::verdict::Rate;

const MODULE: &str = PRIVATE_FILES[1];
const DATA: &str = PRIVATE_FILES[2];

/// What is kept of the program's memory, the least first. Pages of floats that are not kept get
/// generated ones, and others zeros.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kept {
    Nothing,
    /// Of the pages that hold no floats, those where a parameter points and so many more. An allocator's
    /// block holds many tensors that the kernel never reads.
    NearParameters(u64),
    AllButFloats,
    All,
}

const LEAST_FIRST: [Kept; 5] = [
    Kept::Nothing,
    Kept::NearParameters(1),
    Kept::NearParameters(16),
    Kept::AllButFloats,
    Kept::All,
];

pub struct CaptureReproduction {
    finding: Finding,
    ready: Arc<ReadyCapture>,
    runner: ReproRunner,
    folder: TempDir,
    built: Option<Result<()>>,
}

impl CaptureReproduction {
    pub fn new(finding: &Finding, ready: Arc<ReadyCapture>, runner: ReproRunner) -> Result<Self> {
        let (case, folder) = (finding.case(), files::private_temporary_folder()?);
        fs::copy(&ready.build_for(case).cubin, folder.path().join(MODULE))?;
        let reproduction =
            CaptureReproduction { finding: finding.clone(), ready, runner, folder, built: None };
        reproduction.write_source(case)?;
        Ok(reproduction)
    }

    fn slot(&self, case: &Case) -> Result<Vec<u32>> {
        // Each of its trials is one launch.
        let mut stalls = number_stalls(case, Some(self.ready.build_for(case)))?;
        stalls.iter_mut().for_each(|stall| stall.launches = Pick::ALL);
        let burst = Burst {
            stalls: &stalls,
            launches: 1,
            ctas: self.ready.capture.steps().map(|launch| launch.ctas()).max().unwrap_or(1),
            fuses: Fuses::in_place(self.finding.device.timing()).forced_after(FALLBACK_LIMIT),
            addresses: SlotAddresses::default(),
            marks: 0,
        };
        Ok(burst.slot(0).words())
    }

    /// It names the stalls only in a comment and reads them with its data, so one build serves all.
    fn write_source(&self, case: &Case) -> Result<()> {
        let repro = CaptureRepro {
            finding: &self.finding,
            stalls: &case.plan.stalls,
            capture: &self.ready.capture,
            functions: &self.ready.build_for(case).functions,
            slot_words: self.slot(case)?.len(),
            tolerance_percent: self.ready.rule().tolerance_percent(),
        };
        Ok(fs::write(self.folder.path().join("repro.cu"), repro.source()?)?)
    }

    /// Returns how many bytes of it are the program's.
    fn write_data(&self, case: &Case, kept: Kept) -> Result<u64> {
        let mut file = BufWriter::new(File::create(self.folder.path().join(DATA))?);
        file.write_all(bytemuck::cast_slice(&self.slot(case)?))?;
        let mut own_bytes = 0;
        for (blob, pages_past_a_parameter) in self.ready.capture.pages_past_parameters() {
            let page = self.ready.store.blob(blob)?;
            let letter = letter_of(&page, pages_past_a_parameter, kept);
            let content = if letter == b'p' { page.as_slice() } else { &[] };
            file.write_all(&[&[letter], content].concat())?;
            own_bytes += content.len() as u64;
        }
        file.flush().map(|()| own_bytes).map_err(Into::into)
    }

    fn search(&self, budget: &mut Budget) -> Result<Retuned<Kept>> {
        let good_enough = 0.5 * self.finding.minimal.as_ref().map_or(0.0, |it| it.rate.estimate());
        let run = |case: &Case, budget: &mut Budget| self.least_data(case, good_enough, budget);
        Retuning::search(&self.finding, good_enough, budget, run)?.best()
    }

    /// The least with which `case` has `good_enough` a rate, or else all.
    fn least_data(
        &self,
        case: &Case,
        good_enough: f64,
        budget: &mut Budget,
    ) -> Result<(Rate, Kept)> {
        let is_good = |rate: Rate| rate.hits > 0 && rate.estimate() >= good_enough;
        let (mut last, mut tried) = (Ok(Rate::default()), None);
        // One run with all the data rules out most retuned stalls, where each level would take its own.
        if case != self.finding.case() {
            self.write_data(case, Kept::All)?;
            let rate = self.runner.run(self.folder.path(), budget)?;
            if !is_good(rate) || budget.every_hit {
                return Ok((rate, Kept::All));
            }
        }
        for kept in LEAST_FIRST {
            let own_bytes = self.write_data(case, kept)?;
            if tried.replace(own_bytes) != Some(own_bytes) {
                last = self.runner.run(self.folder.path(), budget);
            }
            if let Some(&rate) = last.as_ref().ok().filter(|rate| is_good(**rate)) {
                return Ok((rate, kept));
            }
        }
        Ok((last?, Kept::All))
    }
}

/// As `repro.cu` reads it.
fn letter_of(page: &[u8], pages_past_a_parameter: u64, kept: Kept) -> u8 {
    let words = page.as_chunks::<4>().0.iter().filter(|word| **word != [0; 4]);
    let floats = words.clone().filter(|word| (0x10..=0x58).contains(&(word[3] & 0x7f))).count();
    match kept {
        _ if page.iter().all(|&byte| byte == 0) => b'z',
        Kept::All => b'p',
        _ if floats > 0 && 20 * floats >= 19 * words.count() => b'g',
        Kept::AllButFloats => b'p',
        Kept::NearParameters(pages) if pages_past_a_parameter <= pages => b'p',
        Kept::NearParameters(_) | Kept::Nothing => b'z',
    }
}

impl Reproduce for CaptureReproduction {
    fn build_ahead(&mut self) {
        self.built = Some(self.runner.build(self.folder.path(), &CAPTURE_NVCC_ARGUMENTS));
    }

    fn verify(&mut self, draft: &Draft, budget: &mut Budget) -> Result<Reproducer> {
        let built = self.built.take().context("it was not built")?;
        let status = match built.and_then(|()| self.search(budget)) {
            Ok(best) => {
                self.write_source(&best.case)?;
                best.verified(false, Some(self.write_data(&best.case, best.program)?))
            }
            Err(error) => {
                self.write_data(self.finding.case(), Kept::All)?;
                Reproducer::NotVerified { reason: without_paths(&format!("{error:#}")) }
            }
        };
        for name in ["repro.cu", MODULE, DATA] {
            draft.attach(name, Some(File::open(self.folder.path().join(name))?))?;
        }
        Ok(status)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_are_replaced_first_and_indexes_last() {
        let letters =
            |words: &[u32]| LEAST_FIRST.map(|kept| letter_of(bytemuck::cast_slice(words), 5, kept));
        assert_eq!(&letters(&[0.0, 0.003, -81.5].map(f32::to_bits)), b"ggggp");
        assert_eq!(&letters(&[17, 0, 90_000]), b"zzppp");
        assert_eq!(&letters(&[0x3c20_0000, 0x7f12, 0x3c40_0000, 0x7f12]), b"zzppp");
        assert_eq!(&letters(&[0; 8]), b"zzzzz");
    }
}
