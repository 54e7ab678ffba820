//! What a hunt does after each trial through the Sanitizer API.

use anyhow::Result;

use super::gpu::{Purpose, WorkloadHunt};
use super::logged::LoggedTrial;
use crate::case::{Case, Plan};
use crate::protocol::Refusal;
use crate::target::Outcome;
use crate::target::worker::{Executor, Mode, Trial};
use crate::verdict::{Failure, Signature};

/// For a hit without the API, and for a survey that has failed with it.
const REPEATS: u32 = 5;

impl WorkloadHunt<'_> {
    pub(super) fn stalls_libraries(&self) -> bool {
        self.closed.as_ref().is_some_and(|closed| closed.given_up.is_none())
    }

    /// Queues what a trial through the Sanitizer API leads to. Returns whether it is still to be judged:
    /// once the API is given up, its case is run again without.
    pub(super) fn follow_closed(
        &mut self,
        workload: &'static str,
        trial: &mut Trial,
        purpose: Purpose,
    ) -> Result<bool> {
        if !self.stalls_libraries() {
            self.cases.push_front((trial.case.clone(), purpose));
            return Ok(false);
        }
        if let Outcome::Failed(failure) = &trial.outcome
            && self.ledger.entry(&Signature::of(workload, failure), &trial.case).is_none()
        {
            self.clear_the_gpu()?;
            if let Some(doubt) = settle_hit(&mut self.executor, trial)? {
                self.coverage.entry(workload).or_default().leave_out(doubt);
            }
        }
        let Some(closed) = &mut self.closed else { return Ok(true) };
        if let Some(why) = closed.gives_up_after(trial) {
            tracing::warn!(
                gpu = self.executor.gpu.index,
                "going on without stalls in libraries: {why}"
            );
            self.clear_the_gpu()?;
            self.cases.push_front((trial.case.clone(), purpose));
            return self.executor.stop().map(|()| false);
        }
        let coverage = self.coverage.entry(workload).or_default();
        let surveyed = trial.closed_kernels.iter().filter(|kernel| !kernel.sites.is_empty());
        surveyed.for_each(|kernel| coverage.add_closed_kernel(kernel));
        let logged = purpose.logged().map(LoggedTrial::again);
        for case in closed.cases_after(trial, &self.executor) {
            self.cases.push_front((case, logged.map_or(Purpose::Search, Purpose::Logged)));
        }
        Ok(true)
    }
}

/// Finds out whose a new failure is, with nothing else in flight. If its case fails without the API too,
/// that trial takes its place, and has a dump. A case that keeps failing with the API and no stall is no
/// finding, since the API may be to blame, and this returns a note. A survey's place goes to a repeat that passes.
fn settle_hit(executor: &mut Executor, hit: &mut Trial) -> Result<Option<String>> {
    let Outcome::Failed(failure) = hit.outcome.clone() else { return Ok(None) };
    let (plain, cancel) =
        (Case { plan: Plan::default(), ..hit.case.clone() }, executor.session.cancel.clone());
    executor.stop()?;
    for _ in 0..REPEATS {
        let trial = executor.run(&plain, Mode::InPlace, &cancel)?;
        if matches!(trial.outcome, Outcome::Failed(_)) {
            *hit = trial;
            return Ok(None);
        }
    }
    let is_stalled = !hit.case.plan.stalls.is_empty();
    // A survey that was costly has shown already what a repeat would.
    let repeats =
        if matches!(failure, Failure::WrongResult(_)) { REPEATS } else { is_stalled.into() };
    for _ in 0..repeats {
        executor.submit_as_closed(plain.clone(), Mode::InPlace, &cancel)?;
        let trial = executor.next();
        if let trial @ Trial { outcome: Outcome::Pass | Outcome::Interrupted, .. } = trial? {
            if !is_stalled {
                *hit = trial;
            }
            return Ok(None);
        }
    }
    let why = "it fails with NVIDIA's Sanitizer API and no stall, and passes without that API";
    hit.outcome = Outcome::NotRun(Refusal::NoSanitizer(why.into()));
    let symptom = Signature::of(&plain.workload, &failure).symptom;
    Ok(Some(format!("{why} ({symptom}): {}", plain.params)))
}
