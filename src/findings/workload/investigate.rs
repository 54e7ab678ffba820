//! The steps from a workload's first hit to its report. Each is saved as it ends.
//!
//! 1. Shrink the stalls, conditions, parameters and sizes. A library's wrong result is shrunk twice: with
//!    its algorithm pinned, which shows the conditions that it needs, and then as `unforced` says.
//! 2. Confirm the minimal case in place, for a small dump, and read that with cuda-gdb.
//! 3. Build and run `repro.cu`, with retuned stalls if it must.
//! 4. Record a hang's last moments, in a traced build.
//! 5. Measure the workarounds and what matters, and look for the two sides of the race.
//!
//! cuda-gdb and nvcc work beside the trials. Hits that cost a device exception come out of `--max-faults`.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use super::repro_runner::COSTLY_HITS;
use super::reproduce::reproduction_of;
use super::{sides, unforced, workarounds};
use crate::case::{Case, Site};
use crate::corpus::Stored;
use crate::finding::{Finding, Minimal, Observation};
use crate::findings::draft::{Draft, attach_dump};
use crate::findings::investigation::{Investigation, Steps};
use crate::findings::{DUMP_FILE, sighting};
use crate::machine::Session;
use crate::minimize::{self, Effort};
use crate::target::worker::Executor;
use crate::target::{Budget, Outcome, Prober, traced};
use crate::trace::Trace;
use crate::verdict::{FailureKind, Rate};
use crate::workload::{self, Knob};

const RATE_TRIALS: u32 = 100;
/// A new worker takes under a second, and the search should keep some of the run.
const TIME_A_COSTLY_HIT: Duration = Duration::from_secs(2);
const FEWEST_HITS: u32 = 10;
/// A timeline takes a build and a second, and may not hold up a run or the daemon for long.
const TIMELINE_TIME: Duration = Duration::from_secs(30);
/// Enough for a case that fails once in a hundred trials.
pub const CONFIRM_ATTEMPTS: u32 = 500;

type Work<'p, 't> = Investigation<'p, 't, Executor>;

#[derive(Default)]
struct WorkloadSteps {
    is_seen_again: bool,
    is_explained: bool,
    /// Costly hits that are set aside.
    withheld: u32,
}

/// Returns the finding, which moves if it proved to need a condition, and what is left of its budget.
pub fn investigate(
    stored: Stored,
    budget: Budget,
    executor: &mut Executor,
    session: &Session,
) -> Result<(Stored, Budget)> {
    let mut prober = Prober::new(executor, stored.finding.sought(), budget, session.cancel.clone());
    let work = Investigation::new(session, &mut prober, Draft::of_stored(stored)?);
    let kept = work.run(&mut WorkloadSteps::default())?;
    Ok((kept.context("a workload's hit is always a finding")?.stored, prober.budget))
}

impl Steps<Executor> for WorkloadSteps {
    fn minimize(&mut self, work: &mut Work) -> Result<bool> {
        self.withheld = withhold_hits(work);
        self.is_seen_again = shrink(work)?;
        Ok(true)
    }

    fn substantiate(&mut self, work: &mut Work) -> Result<()> {
        let mut reproduction = reproduction_of(work.draft.finding(), work.prober.target)?;
        thread::scope(|scope| {
            // nvcc needs no GPU, so it works meanwhile.
            scope.spawn(|| reproduction.build_ahead());
            self.measure(work)
        })?;
        let for_the_reproducer = self.withheld.min(COSTLY_HITS);
        work.prober.budget.left += for_the_reproducer;
        self.withheld -= for_the_reproducer;

        work.announce("verifying the reproducer of");
        // With two processes of ours on the GPU, the daemon would take one for another tenant.
        work.prober.target.stop()?;
        let status = reproduction.verify(&work.draft, &mut work.prober.budget)?;
        tracing::info!("reproducer: {status}");
        save(work, |finding| finding.reproducer = Some(status))
    }

    fn last_moments(&mut self, work: &mut Work) -> Option<Result<Trace>> {
        let is_captured = work.draft.finding().capture.is_some();
        let can_record = self.is_seen_again
            && !calls_a_library(work)
            && !is_captured
            && !stalls_a_closed_kernel(work);
        let budget = &mut work.prober.budget;
        if !can_record || budget.left == 0 || work.session.cancel.is_due() {
            return None;
        }
        budget.spend(budget.every_hit.into());
        work.announce("recording the last moments of");
        let (executor, cancel) =
            (&mut *work.prober.target, work.session.cancel.within(TIMELINE_TIME));
        // One process at a time has the GPU.
        Some(
            executor
                .abandon()
                .and_then(|()| traced::timeline(executor, work.draft.finding(), &cancel)),
        )
    }

    fn explain(&mut self, work: &mut Work) -> Result<bool> {
        if self.is_seen_again && !self.is_explained {
            find_what_matters(work)?;
        }
        work.prober.budget.left += self.withheld;
        let (budget, is_cut_short) = (work.prober.budget, work.session.cancel.is_due());
        if budget.every_hit && !is_cut_short {
            work.not_covered.push(format!(
                "Each hit causes a device exception or a killed process, so the failure \
                 rates rest on the few hits that `{}` allows",
                budget.setting
            ));
        }
        Ok(is_cut_short)
    }
}

impl WorkloadSteps {
    fn measure(&mut self, work: &mut Work) -> Result<()> {
        if !self.is_seen_again {
            work.read_dump();
            return Ok(());
        }
        confirm(work)?;
        work.read_dump();
        // Otherwise it would take the time or the costly hits that the reproducer needs more.
        self.is_explained = calls_a_library(work) && !work.prober.budget.every_hit;
        if self.is_explained {
            find_what_matters(work)?;
        }
        // A workaround may launch another kernel, which has no stall and would seem to be cured.
        if stalls_a_closed_kernel(work) {
            return attach_library_log(work, &work.draft.finding().case().clone());
        }
        if work.draft.finding().capture.is_some() { Ok(()) } else { try_workarounds(work) }
    }
}

/// Sets aside the costly hits that the reproducer needs, and those that the run has no time for.
fn withhold_hits(work: &mut Work) -> u32 {
    let budget = &mut work.prober.budget;
    if !budget.every_hit || budget.left <= COSTLY_HITS {
        return 0;
    }
    let affordable = work.session.cancel.left().div_duration_f64(TIME_A_COSTLY_HIT) as u32;
    let withheld = budget.left.saturating_sub(affordable.max(FEWEST_HITS)).max(COSTLY_HITS);
    budget.left -= withheld;
    withheld
}

/// A step may take one part in so many of `minimize.seconds`, but no more than half of what is left of the run.
fn allow(work: &mut Work, parts: u32) {
    let Session { config, cancel, .. } = work.session;
    work.prober.cancel = cancel.within((config.minimize.time / parts).min(cancel.left() / 2));
}

fn save(work: &mut Work, change: impl FnOnce(&mut Finding)) -> Result<()> {
    work.draft.save(change)?;
    work.prober.check()
}

fn minimal_rate(work: &Work) -> Rate {
    work.draft.finding().minimal.as_ref().map(|minimal| minimal.rate).unwrap_or_default()
}

/// A captured launch has no parameter that could be changed.
fn knobs_of(case: &Case) -> Result<&'static [Knob]> {
    Ok(if case.capture_id().is_some() { &[] } else { workload::named(&case.workload)?.knobs() })
}

fn calls_a_library(work: &Work) -> bool {
    let recipe = work.prober.target.recipe(work.draft.finding().case());
    recipe.is_ok_and(|recipe| recipe.calls_a_library())
}

fn stalls_a_closed_kernel(work: &Work) -> bool {
    work.draft.finding().case().plan.closed_kernel().is_some()
}

/// Returns whether the failure was seen again.
fn shrink(work: &mut Work) -> Result<bool> {
    work.announce("minimising");
    let finding = work.draft.finding();
    let start = Observation { case: finding.case().clone(), failure: finding.failure().clone() };
    let knobs = knobs_of(&start.case)?;
    allow(work, 1);
    let mut shrunk =
        minimize::shrink(&start, knobs, Effort { hits: work.prober.budget.share(5) }, work.prober);
    let is_unstalled_call = calls_a_library(work) && shrunk.case.plan.stalls.is_empty();
    if is_unstalled_call && !work.prober.budget.every_hit && shrunk.rate.hits > 0 {
        let unforced = unforced::shrink(&start.case, &shrunk, work.prober);
        shrunk = unforced.unwrap_or(shrunk);
    }
    allow(work, 4);
    if shrunk.rate.hits == 0 {
        if work.draft.finding().minimal.is_none() && shrunk.rate.trials > 0 {
            work.not_covered.push(format!(
                "It is not minimised: {} repeats of the first case did not fail",
                shrunk.rate.trials
            ));
        }
        return work.prober.check().map(|()| false);
    }
    work.prober.target.best_launch_ns = None;
    let trials = RATE_TRIALS.max((5.0 / shrunk.rate.estimate()) as u32);
    let rate = minimize::measure(
        &shrunk.case,
        trials,
        work.prober.budget.share(2).unwrap_or(trials),
        work.prober,
    );
    let rate = if rate.trials == 0 { shrunk.rate } else { rate };
    let stored = work.draft.finding().minimal.as_ref();
    shrunk.complete |= stored.is_some_and(|it| it.complete && it.case == shrunk.case);
    if !shrunk.complete {
        work.not_covered.push(
            "Minimising was cut short, so a smaller case may exist; `stressd minimize` \
                 goes on from here"
                .into(),
        );
    }
    tracing::info!("the minimal case fails in {rate}");
    tracing::debug!("minimised to {}", shrunk.case.params);
    let executor = &work.prober.target;
    let (device, edited) = (executor.gpu.device.clone(), executor.compiler.sources.edited.clone());
    let here = sighting(executor.environment(&shrunk.case), 0);
    save(work, |finding| {
        finding.minimal = Some(Minimal {
            case: shrunk.case,
            failure: shrunk.failure,
            rate,
            complete: shrunk.complete,
        });
        finding.needs.extend(shrunk.needs);
        finding.needs = &finding.needs & &finding.case().conditions.in_force();
        finding.needs.append(&mut finding.case().needs());
        // What follows was measured on the case that this one replaces.
        (finding.experiments, finding.stall_sweep, finding.workarounds, finding.reproducer) =
            Default::default();
        (finding.evidence.timeline, finding.sides) = (None, None);
        (finding.device, finding.edited_sources) = (device, edited);
        finding.measured_in(here);
    })?;
    Ok(true)
}

/// Watches the minimal case fail in place, for evidence that is as small as the case.
fn confirm(work: &mut Work) -> Result<()> {
    if work.draft.finding().signature.kind == FailureKind::WrongResult {
        return Ok(());
    }
    work.announce("confirming");
    allow(work, 4);
    // A dump stops the whole GPU, and NVML's readings must be this case's.
    let alone = work.prober.target.have_the_gpu_alone();
    let trial = work.prober.first_failure(work.draft.finding().case(), CONFIRM_ATTEMPTS);
    drop(alone);
    let trial = trial.filter(|trial| work.prober.is_hit(trial));
    let Some((Outcome::Failed(failure), remains)) =
        trial.map(|trial| (trial.outcome, trial.remains))
    else {
        work.not_covered.push(
            "The minimal case did not fail again when it was run to collect evidence, so \
                 the evidence is that of an earlier case"
                .into(),
        );
        return work.prober.check();
    };
    // Evidence with a dump is worth more than a smaller case's without one.
    let keep_old = remains.dump().is_none() && work.draft.stored.folder.join(DUMP_FILE).exists();
    attach_dump(&work.draft.stored.folder, remains.dump().as_deref())?;
    save(work, |finding| {
        finding.minimal.iter_mut().for_each(|minimal| minimal.failure = failure.clone());
        if !keep_old {
            finding.evidence = remains.evidence;
        }
    })
}

fn try_workarounds(work: &mut Work) -> Result<()> {
    work.announce("trying workarounds for");
    allow(work, 4);
    let (case, rate) = (work.draft.finding().case().clone(), minimal_rate(work));
    // The log is worth a costly hit more than any row is. Otherwise it goes last, to save a restart.
    let log_first = work.prober.budget.every_hit;
    if log_first {
        attach_library_log(work, &case)?;
    }
    let workarounds = workarounds::tabulate(&case, rate, work.prober)?;
    save(work, |finding| finding.workarounds = workarounds)?;
    if log_first { Ok(()) } else { attach_library_log(work, &case) }
}

fn attach_library_log(work: &mut Work, case: &Case) -> Result<()> {
    match workarounds::library_log(case, work.prober)? {
        Some(log) => work.draft.attach("cublaslt.log", Some(log.as_bytes())),
        None => Ok(()),
    }
}

fn find_what_matters(work: &mut Work) -> Result<()> {
    work.announce("finding what matters to");
    work.prober.cancel = work.session.cancel.within(work.session.config.minimize.time / 4);
    let (case, rate) = (work.draft.finding().case().clone(), minimal_rate(work));
    let executor = &work.prober.target;
    let build =
        executor.build_of(&case, &executor.recipe(&case)?, &work.session.cancel).ok().flatten();
    let sites = Vec::from_iter(build.iter().flat_map(|build| build.stall_sites()).cloned());
    let sides = sides::of(work.draft.finding(), &sites, work.prober);
    save(work, |finding| finding.sides = sides)?;
    work.prober.cancel = work.session.cancel.within(work.session.config.minimize.time / 4);
    let sites: Vec<Site> = sites.into_iter().map(Arc::unwrap_or_clone).collect();
    let effort = Effort { hits: work.prober.budget.share(7) };
    let experiments = minimize::what_matters(&case, rate, knobs_of(&case)?, effort, work.prober);
    let sweep = if effort.hits.is_none() {
        minimize::sweep_stall(&case, &sites, work.prober)
    } else {
        Vec::new()
    };
    save(work, |finding| (finding.experiments, finding.stall_sweep) = (experiments, sweep))
}
