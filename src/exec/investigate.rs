//! Takes a failed run of a command to a stored, minimised finding with its reports.

use std::fs::File;
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use super::hunt::refuse_if_it_fails_unstalled;
use super::measure::Measurer;
use super::runner::{Ending, Hit, Run, Runner};
use super::trust;
use crate::campaign::{Budget, CUT_SHORT, DUMP_FILE, Event, Found, reports, sighting};
use crate::cancel::Cancel;
use crate::case::{Case, Params, Pick, Plan, Program, ProgramKernel, Stall, short_name};
use crate::coredump;
use crate::corpus::{self, Corpus, Stored};
use crate::error::CannotRun;
use crate::finding::{Experiment, Finding, Minimal, Observation};
use crate::minimize::{FailedRun, Probe, ShrunkRun, shrink_run};
use crate::report::CONTROL;
use crate::search::program::{RunPlan, Stalls};
use crate::sync::lock;
use crate::verdict::{CommandFailure, Failure, Rate, Signature};

/// For the minimal plan's rate, and for its control.
const MEASURED_RUNS: u32 = 10;
/// Shrinking may take this many runs of a slow command, even if that is over `minimize.seconds`.
const SHRINKING_RUNS: u32 = 50;
const MEASURING_TIME: Duration = Duration::from_secs(8);
const LEAST_OUTLASTED: Duration = Duration::from_secs(1);

pub struct Investigated {
    pub found: Found,
    /// Its stalls lie in one kernel, which now gets no more.
    pub blames_a_kernel: bool,
}

pub struct Investigation<'r, 'a> {
    runner: &'r mut Runner<'a>,
    /// Of the runs with no stalls.
    control: Rate,
    /// It ends the runs, and is returned when the finding has been saved.
    error: Option<anyhow::Error>,
}

impl<'r, 'a> Investigation<'r, 'a> {
    pub fn new(runner: &'r mut Runner<'a>, control: Rate) -> Self {
        Investigation { runner, control, error: None }
    }

    /// `runs` is how many the search took to hit it.
    pub fn run(mut self, run: Run, plan: RunPlan, runs: u32) -> Result<Investigated> {
        let Ending::Failed(hit) = &run.ending else { bail!("the run did not fail") };
        let session = self.runner.session;
        let first = self.first_finding(hit, &plan);
        let corpus = Corpus::at(&session.config.corpus);
        let ids_before: Vec<String> =
            corpus.scan()?.findings.iter().map(|it| it.finding.id()).collect();
        trust::record(&self.runner.program)?;
        let folder = corpus.add(&first)?.folder;
        let (title, new) = (first.title(), !ids_before.contains(&first.id()));
        let gpu = self.runner.gpu(&hit.gpu).index;
        (session.events)(Event::Found { gpu, title: &title, signature: &first.signature, new });
        if new {
            attach(&folder, hit)?;
        }

        let (shrunk, triage) = thread::scope(|scope| {
            let triage = hit.dump.as_ref().map(|dump| {
                scope.spawn(|| {
                    let cuda_gdb = session.machine.toolkit.cuda_gdb()?;
                    coredump::triage(dump, &cuda_gdb.path, &|| session.cancel.was_signalled())
                })
            });
            let shrunk = self.shrink(&run, hit, plan, runs);
            (
                shrunk,
                triage.map(|thread| thread.join().unwrap_or_else(|_| bail!("stressd panicked"))),
            )
        });
        let mut finding = first;
        if let Some(read) = triage {
            reports::note_triage(&mut finding.evidence, read);
        }
        let blames_a_kernel = shrunk
            .as_ref()
            .is_some_and(|(shrunk, _)| matches!(shrunk.plan.stalls, Stalls::Exactly(_)));
        self.record_last_moments(&mut finding, shrunk.as_ref().map(|(shrunk, _)| shrunk), hit);
        self.complete(&mut finding, hit, shrunk);
        if let Err(refusal) = self.require_passed_controls(&hit.failure) {
            if new {
                std::fs::remove_dir_all(&folder)
                    .with_context(|| format!("cannot remove {}", folder.display()))?;
            }
            bail!(refusal);
        }
        let new = !ids_before.contains(&finding.id());
        let stored = save(&folder, finding, hit)?;
        let found = Found::of_first_hit(&stored, new);
        self.error.map_or(Ok(Investigated { found, blames_a_kernel }), Err)
    }

    fn require_passed_controls(&self, failure: &Failure) -> Result<(), CannotRun> {
        match failure {
            _ if self.control.hits > 0 => refuse_if_it_fails_unstalled(failure),
            Failure::Command(CommandFailure { symptom, .. }) if self.control.trials == 0 => {
                Err(CannotRun(format!(
                    "the command failed ({symptom}), but no control ran as long, so it may do that \
                     with no stalls: raise --control-seconds and --minutes"
                )))
            }
            _ => Ok(()),
        }
    }

    fn stuck_kernel(&self, hit: &Hit) -> Option<ProgramKernel> {
        Some(lock(&self.runner.kernels).all[hit.alarm.as_ref()?.kernel?].stored.clone())
    }

    fn first_finding(&self, hit: &Hit, plan: &RunPlan) -> Finding {
        let (gpu, kernel) = (self.runner.gpu(&hit.gpu), self.stuck_kernel(hit));
        let first = Observation { case: case_of(plan), failure: hit.failure.clone() };
        let seen = sighting(self.runner.session.machine.environment(gpu), 1);
        let family =
            family(kernel.as_ref().map(|kernel| kernel.symbol.as_str()), &self.runner.program);
        Finding {
            signature: Signature::of(&family, &hit.failure),
            program: Some(Program { kernel, ..self.runner.program.clone() }),
            ..Finding::new(first, gpu.device.clone(), hit.evidence.clone(), seen)
        }
    }

    /// With the rate of the plan that it ends at.
    fn shrink(
        &mut self,
        run: &Run,
        hit: &Hit,
        plan: RunPlan,
        runs: u32,
    ) -> Option<(ShrunkRun, Rate)> {
        let failure = hit.failure.clone();
        if self.control.hits > 0 {
            // There is nothing to shrink, and a library's hang or fault is not to be repeated.
            return Some((ShrunkRun { plan, failure, complete: true }, self.control));
        }
        self.runner.announce("minimising");
        let (config, cancel) = (&self.runner.session.config, &self.runner.session.cancel);
        let a_run =
            self.runner.baseline.as_ref().map_or(run.as_control.took, |baseline| baseline.took);
        let mut budget = Budget::for_failure(&failure, &config.minimize);
        budget.spend(1);
        let stalled = run.loaded.iter().filter(|kernel| kernel.dealer.has_stalls());
        let failed = FailedRun {
            plan,
            failure,
            suspects: hit.alarm.iter().flat_map(|alarm| alarm.suspects.clone()).collect(),
            experiments: stalled
                .clone()
                .flat_map(|kernel| kernel.dealer.experiments(kernel.started()))
                .collect(),
            launches: stalled
                .map(|kernel| (kernel.dealer.kernel.symbol.clone(), kernel.started()))
                .collect(),
            runs,
        };
        let shrinking = cancel.within(config.minimize.time.max(a_run * SHRINKING_RUNS));
        let mut probe = |plan: &RunPlan, cancel: &Cancel| {
            self.probe(plan, &hit.failure, run, &mut budget, cancel)
        };
        let shrunk = shrink_run(failed, &mut |plan| probe(plan, &shrinking))?;

        let (mut rate, measuring) =
            (Rate::default(), cancel.within(MEASURING_TIME.max(a_run * MEASURED_RUNS)));
        let unstalled = RunPlan::of(Stalls::None, 0);
        for _ in 0..MEASURED_RUNS {
            match probe(&shrunk.plan, &measuring) {
                Probe::Stop => break,
                probed => rate.record(matches!(probed, Probe::Hit(_))),
            }
            probe(&unstalled, &measuring);
        }
        Some((shrunk, rate))
    }

    /// Runs that have neither stalls nor gaps count as controls.
    fn probe(
        &mut self,
        plan: &RunPlan,
        failure: &Failure,
        first: &Run,
        budget: &mut Budget,
        cancel: &Cancel,
    ) -> Probe {
        if cancel.is_due() || budget.left == 0 || self.error.is_some() {
            return Probe::Stop;
        }
        // A command that never ends has passed once it has outlasted the run that failed by far.
        let is_hang = matches!(failure, Failure::Hang(_));
        let stood = if is_hang { first.as_control.longest_wait } else { Duration::ZERO };
        let outlasted = (first.as_control.took.saturating_sub(stood) * 4).max(LEAST_OUTLASTED);
        let limited =
            if self.runner.baseline.is_some() { cancel.clone() } else { cancel.within(outlasted) };
        let probed = match self.runner.run(plan, Some(failure), &limited).map(|run| run.ending) {
            Ok(Ending::Failed(hit)) => {
                budget.spend(hit.failure.is_costly().into());
                if failure.is_like(&hit.failure) { Probe::Hit(hit.failure) } else { Probe::Other }
            }
            Ok(Ending::Cut(_)) if cancel.is_due() => return Probe::Stop,
            Ok(Ending::Passed | Ending::Cut(_)) => Probe::Miss,
            Err(error) => {
                self.error = Some(error);
                return Probe::Stop;
            }
        };
        if matches!(plan.stalls, Stalls::None) && plan.gap_us == 0 {
            self.control.record(matches!(probed, Probe::Hit(_)));
        }
        probed
    }

    /// It comes before the kernel is left out of the search.
    fn record_last_moments(
        &mut self,
        finding: &mut Finding,
        shrunk: Option<&ShrunkRun>,
        hit: &Hit,
    ) {
        let Some(ShrunkRun { plan, failure: failure @ Failure::Hang(_), .. }) = shrunk else {
            return;
        };
        let stuck = hit.alarm.as_ref().and_then(|alarm| alarm.kernel);
        let kernels = lock(&self.runner.kernels);
        let is_traced =
            stuck.map_or(kernels.all.iter().any(|it| it.is_traced), |at| kernels.all[at].is_traced);
        drop(kernels);
        let (launches, expected) = (plan.launches.clone(), Some(failure.clone()));
        let cancel = &self.runner.session.cancel;
        let timeline = match is_traced && self.control.hits == 0 && self.error.is_none() {
            true => Measurer { runner: self.runner, launches, cancel, expected }.last_moments(plan),
            false => {
                Err(anyhow!("`stressd trace` records one, of a program built with STRESSD_TRACE=1"))
            }
        };
        match timeline {
            Ok(timeline) => finding.evidence.timeline = Some(timeline),
            Err(error) => finding.not_covered.push(reports::no_timeline(&error)),
        }
    }

    fn complete(&self, finding: &mut Finding, hit: &Hit, shrunk: Option<(ShrunkRun, Rate)>) {
        let mut stalled = None;
        // With no stall to show for it, a failure that never came again was not shrunk at all.
        let shrunk = shrunk
            .filter(|(shrunk, rate)| rate.hits > 0 || !matches!(shrunk.plan.stalls, Stalls::None));
        if let Some((ShrunkRun { plan, failure, complete }, rate)) = shrunk {
            if let Stalls::Exactly(experiment) = &plan.stalls
                && let Some(known) = lock(&self.runner.kernels).of(&experiment.kernel)
            {
                known.is_left_out = true;
                let site = experiment.stalls[0].site;
                let stalls_inside_a_line = experiment.kernel.first_of_line(site) != site;
                stalled = Some(ProgramKernel { stalls_inside_a_line, ..known.stored.clone() });
            }
            finding.minimal = Some(Minimal { case: case_of(&plan), failure, rate, complete });
        }
        if finding
            .minimal
            .as_ref()
            .is_none_or(|minimal| !minimal.complete || minimal.rate.trials == 0)
            && self.runner.session.cancel.is_due()
        {
            finding.not_covered.push(CUT_SHORT.into());
        }
        if self.control.hits == 0 || stalled.is_some() {
            finding.experiments.push(Experiment { change: CONTROL.into(), rate: self.control });
        }
        if stalled.is_some() && hit.dump.is_some() {
            finding.not_covered.push(
                "The coredump is of the first hit, in which other warps and CTAs were stalled too"
                    .into(),
            );
        }
        let stuck = self.stuck_kernel(hit);
        let dumped = finding.evidence.triage.as_ref().and_then(|triage| triage.kernel.as_deref());
        let failed_in =
            stuck.as_ref().or(stalled.as_ref()).map(|kernel| kernel.symbol.as_str()).or(dumped);
        finding.signature =
            Signature::of(&family(failed_in, &self.runner.program), finding.failure());
        finding.program =
            Some(Program { kernel: stalled.or(stuck), ..self.runner.program.clone() });
    }
}

/// A finding that was stored before is renewed, since its program may have changed; but not by one
/// that was not minimised.
fn save(folder: &Path, finding: Finding, hit: &Hit) -> Result<Stored> {
    let renew = |old: &mut Finding| {
        if finding.minimal.is_some() || old.minimal.is_none() {
            let (sightings, muted) = (std::mem::take(&mut old.sightings), old.muted.take());
            *old = Finding { sightings, muted, ..finding.clone() };
            old.measured_in(finding.sightings[0].clone());
        }
    };
    // Its id may change, and then the folder joins any that has the new one.
    let stored = corpus::update(&corpus::update(folder, renew)?.folder, renew)?;
    if stored.finding.evidence == finding.evidence {
        attach(&stored.folder, hit)?;
    }
    reports::write(&stored)?;
    Ok(stored)
}

fn attach(folder: &Path, hit: &Hit) -> Result<()> {
    if let Some(dump) = &hit.dump {
        corpus::attach(folder, DUMP_FILE, File::open(dump)?)?;
    }
    hit.cublaslt_log
        .iter()
        .try_for_each(|log| corpus::attach(folder, "cublaslt.log", log.as_slice()))
}

/// Such as `pipeline of app`, or `matmul of python train.py`. It has a space, as no workload has.
fn family(kernel: Option<&str>, Program { command, folder, .. }: &Program) -> String {
    let script = command.get(1).filter(|argument| {
        let is_source = [".py", ".sh", ".jl"].iter().any(|ending| argument.ends_with(ending));
        is_source && Path::new(folder).join(argument).is_file()
    });
    let names =
        command.first().into_iter().chain(script).filter_map(|path| path.rsplit('/').next());
    let program = names.collect::<Vec<_>>().join(" ");
    match kernel {
        Some(kernel) => format!("{} of {program}", short_name(kernel)),
        None => format!("the command {program}"),
    }
}

/// A drawn plan is stored as its seed alone.
fn case_of(plan: &RunPlan) -> Case {
    let mut case = Case::plain(Program::WORKLOAD, Params::default());
    (case.data_seed, case.conditions.gap_us) = (plan.seed as u32, plan.gap_us);
    if let Stalls::Exactly(experiment) = &plan.stalls {
        let launches =
            if plan.launches.len() == 1 { Pick::only(plan.launches.start) } else { Pick::ALL };
        let stored = |stall: &Stall<usize>| Stall {
            launches,
            ..stall.at(experiment.kernel.sites[stall.site].clone())
        };
        case.plan = Plan { stalls: experiment.stalls.iter().map(stored).collect() };
    }
    case
}
