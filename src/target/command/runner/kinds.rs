//! The kinds of run: controls, stalled runs and repeats of a failure. Each has its own time limits.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::{Manner, Runner};
use crate::abi::capturing;
use crate::cancel::Cancel;
use crate::case::{Build, Stall};
use crate::machine::Event;
use crate::search::program::RunPlan;
use crate::target::Target;
use crate::target::command::controls::Setup;
use crate::target::command::run::{Baseline, Run, RunEnding};
use crate::target::command::watch::Limit;
use crate::verdict::Failure;
use crate::verdict::hang::{CommandTimeouts, Repeat};

/// A stalled run that takes this many times as long as the controls, and this much more, is cut.
const OVERRUN: (u32, Duration) = (30, Duration::from_secs(30));

impl Runner<'_> {
    /// A run with no stalls. One that passes is the baseline, or lengthens its waits.
    pub fn control(&mut self, plan: &RunPlan, cancel: &Cancel) -> Result<Run> {
        let limit = self.baseline.map_or(self.limit, |baseline| limit_under(plan, baseline));
        let timeouts = self.timeouts(None, None);
        self.control_count += 1;
        let run = self.run_once(
            plan,
            Manner { timeouts, confirmed: None, limit, is_bare: false, stalls_libraries: false },
            cancel,
        )?;
        if run.met_the_watchdog() && !std::mem::replace(&mut self.watchdog_has_fired, true) {
            // Now that a long wait is known to be a hang, the next can be dumped in time.
            let again = self.control(plan, cancel)?;
            return Ok(if again.hit().is_some_and(|hit| hit.dump.is_some()) { again } else { run });
        }
        if matches!(run.ending, RunEnding::Passed) {
            let before = self.baseline.map_or(Duration::ZERO, |known| known.longest_wait);
            let longest_wait = before.max(run.as_control.longest_wait);
            self.baseline = Some(Baseline { longest_wait, ..run.as_control });
        } else if matches!(run.ending, RunEnding::Cut(_)) {
            self.longest_for_repeats =
                self.longest_for_repeats.max(Some(run.as_control.longest_wait));
        }
        Ok(run)
    }

    /// A control in which the shim offers its launches to whoever listens at `socket`.
    pub fn run_for_capture(&mut self, plan: &RunPlan, socket: &Path) -> Result<Run> {
        self.shim_variables.push((capturing::VARIABLE, socket.into()));
        let run = self.control(plan, &self.session.cancel);
        self.shim_variables.pop();
        run
    }

    pub fn forget_controls(&mut self) {
        (self.controls, self.baseline, self.longest_for_repeats) = Default::default();
    }

    /// A run that is to show whether the failure of `failed` comes again.
    pub fn repeat(&mut self, plan: &RunPlan, failed: &Run, cancel: &Cancel) -> Result<Run> {
        let mut manner = self.manner(plan, failed.failure());
        if self.baseline.is_none() {
            manner.limit = Limit::exactly(failed.time_to_outlast());
        }
        self.run_once(plan, manner, cancel)
    }

    /// Likewise with no stalls. The controls before it may have left its caches cold.
    pub fn repeat_control(&mut self, setup: Setup, failed: &Run, cancel: &Cancel) -> Result<Run> {
        let plan = RunPlan::control(match setup {
            Setup::With(build) => build,
            Setup::Bare => Build::Untouched,
        });
        let mut manner = self.manner(&plan, failed.failure());
        manner.is_bare = setup == Setup::Bare;
        self.control_count += 1;
        if manner.is_bare && matches!(failed.failure(), Some(Failure::Hang(_))) {
            // Nothing watches it, so only its length can tell that it hangs.
            manner.limit =
                Limit::exactly(failed.time_to_outlast() + failed.as_control.longest_wait);
        } else if self.baseline.is_none() {
            manner.limit = Limit::exactly(failed.time_to_outlast().max(self.limit.after_start_up));
        }
        self.run_once(&plan, manner, cancel)
    }

    /// Keeps a repeat that is done with, if it has shown worse than `studied`, which may come to nothing.
    pub fn keep_if_worse(&mut self, run: Run, studied: &Failure) {
        let is_worse = run.failure().is_some_and(|failure| !matches!(failure, Failure::Command(_)));
        if is_worse && matches!(studied, Failure::Command(_)) {
            self.met_in_passing.get_or_insert(run);
        }
    }

    pub(super) fn manner<'f>(&self, plan: &RunPlan, confirmed: Option<&'f Failure>) -> Manner<'f> {
        let longest_wait = self.baseline.map(|baseline| baseline.longest_wait);
        let for_repeats = confirmed.and(self.longest_for_repeats);
        Manner {
            timeouts: self.timeouts(longest_wait.or(for_repeats), confirmed),
            confirmed,
            limit: self.baseline.map_or(self.limit, |baseline| limit_under(plan, baseline)),
            is_bare: false,
            stalls_libraries: self.libraries.are_stalled_under(plan),
        }
    }

    pub(super) fn timeouts(
        &self,
        longest_in_controls: Option<Duration>,
        confirmed: Option<&Failure>,
    ) -> CommandTimeouts {
        let repeats = match confirmed {
            Some(Failure::Hang(hang))
                if hang.waits.is_empty() || self.replaced_module.is_some() =>
            {
                Some(Repeat::Unfused)
            }
            Some(Failure::Hang(_)) => Some(Repeat::Fused),
            _ => None,
        };
        let (timeout, unfused) = (self.program.timeout, self.session.config.hang.deadline);
        // Each process sets the first for the GPU that it runs on.
        let (watchdog, watchdog_has_fired) = (false, self.watchdog_has_fired);
        CommandTimeouts {
            timeout,
            longest_in_controls,
            slowed_by_line: self
                .replaced_module
                .as_ref()
                .map_or(Duration::ZERO, |it| it.slowed_wait),
            unfused,
            repeats,
            watchdog,
            watchdog_has_fired,
        }
    }
}

impl Target for Runner<'_> {
    type Input = RunPlan;
    type Trial = Run;

    fn trial(
        &mut self,
        plan: &RunPlan,
        confirmed: Option<&Failure>,
        cancel: &Cancel,
    ) -> Result<Run> {
        self.survey_libraries_before(plan, cancel)?;
        let run = self.run_once(plan, self.manner(plan, confirmed), cancel)?;
        self.with_a_dump(run, cancel)
    }

    fn announce(&self, doing: &str) {
        (self.session.events)(Event::Activity { gpu: self.gpus[0].index, doing });
    }
}

/// Each launch adds its gap and its stalls, which can be far longer than the launch.
fn limit_under(plan: &RunPlan, baseline: Baseline) -> Limit {
    let added =
        Duration::from_micros(plan.gap_us.into()) + Duration::from_nanos(Stall::MAX_TOTAL_NS);
    let length = baseline.took * OVERRUN.0 + OVERRUN.1 + added * baseline.launches;
    Limit { after_start_up: length, at_most: 2 * length }
}
