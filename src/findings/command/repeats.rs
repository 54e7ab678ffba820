//! The runs that shrink and measure one failure of a command, and what they show in passing.

use std::time::Duration;

use super::met::Findings;
use crate::minimize::{FailedRun, Probe, ShrunkRun, shrink_run, strengthen};
use crate::search::program::RunPlan;
use crate::target::command::controls::Setup;
use crate::target::command::run::{Hit, Run};
use crate::target::command::runner::Runner;
use crate::target::{Budget, Prober, Target};
use crate::verdict::{Excess, Failure, Rate};

/// For the minimal plan's rate, and for its control.
const MEASURED_RUNS: u32 = 10;
/// So many at most, where those leave it open whether the stalls matter.
const MAX_MEASURED_RUNS: u32 = 30;
/// Shrinking may take this many runs of a slow command, even if that is over `minimize.seconds`.
const SHRINKING_RUNS: u32 = 50;
const MEASURING_TIME: Duration = Duration::from_secs(8);

pub struct Repeats<'a> {
    pub first: &'a Run,
    pub hit: &'a Hit,
    /// Those of the search count too.
    pub stalled_runs: Rate,
    /// The command was known to fail in this way by itself.
    pub is_flaky: bool,
    pub failed_control: Option<Run>,
    later_hit: Option<Run>,
}

impl<'a> Repeats<'a> {
    pub fn new(runner: &Runner, first: &'a Run, hit: &'a Hit, stalled_runs: Rate) -> Repeats<'a> {
        let is_flaky = runner.controls.rate(first, |_| true).hits > 0;
        Repeats { first, hit, stalled_runs, is_flaky, failed_control: None, later_hit: None }
    }

    pub fn latest_hit(&self) -> &Run {
        self.later_hit.as_ref().unwrap_or(self.first)
    }

    fn control_plan(&self) -> RunPlan {
        RunPlan::control(self.first.plan.builds.usual)
    }

    pub fn control_rate(&self, runner: &Runner) -> Rate {
        let own = Setup::With(self.first.plan.builds.usual);
        runner.controls.rate(self.first, |setup| setup == own)
    }

    /// Most failures of a flaky command are its own, and one repeat of the plan mostly shows that.
    pub fn stalls_may_matter(&mut self, prober: &mut Prober<Runner>) -> bool {
        let all_controls = prober.target.controls.rate(self.first, |_| true);
        if !matches!(self.hit.failure, Failure::Command(_))
            || self.stalled_runs.excess_over(all_controls) == Excess::Clear
        {
            return true;
        }
        let again = self.first.again();
        (0..3).all(|_| matches!(self.probe(prober, &again), Probe::Hit(_)))
    }

    fn a_run(&self, runner: &Runner) -> Duration {
        runner.baseline.unwrap_or(self.first.as_control).took
    }

    pub fn shrink(
        &mut self,
        prober: &mut Prober<Runner>,
        findings: &Findings,
        runs: u32,
    ) -> ShrunkRun {
        let (first, hit, session) = (self.first, self.hit, prober.target.session);
        let failed = FailedRun {
            plan: first.again(),
            failure: hit.failure.clone(),
            suspects: hit.alarm.iter().flat_map(|alarm| alarm.suspects.clone()).collect(),
            experiments: (first.stalled_kernels())
                .flat_map(|kernel| kernel.plans.experiments(kernel.started()))
                .collect(),
            launches: (first.stalled_kernels())
                .map(|kernel| (kernel.plans.kernel.symbol.clone(), kernel.started()))
                .collect(),
            runs,
            by_itself: prober.target.controls.rate(first, |_| true).estimate(),
        };
        if matches!(&hit.failure, Failure::Fault(fault) if fault.points_to_hardware()) {
            prober.budget.left = 0;
        } else {
            prober.target.announce("minimising");
        }
        let time = session.config.minimize.time.max(self.a_run(prober.target) * SHRINKING_RUNS);
        prober.cancel = session.cancel.within(time);
        let is_known = |kernel: &_, failure: &_| findings.position(kernel, failure).is_some();
        shrink_run(failed, &is_known, &mut |plan| self.probe_candidate(prober, plan))
    }

    /// With its rate. If that is low, a stronger plan takes its place, which is measured afresh.
    pub fn measure_or_replace(
        &mut self,
        prober: &mut Prober<Runner>,
        shrunk: ShrunkRun,
    ) -> (ShrunkRun, Rate) {
        let rate = self.measure(prober, &shrunk.plan);
        let may_be_its_own = self.is_flaky && !self.is_shown(rate, prober.target);
        if !may_be_its_own
            && let Some(stronger) =
                strengthen(&shrunk, rate, &mut |plan| self.probe_candidate(prober, plan))
        {
            let its_rate = self.measure(prober, &stronger.plan);
            // A rate that was cut short may rest on one run.
            let has_enough = prober.can_go_on() || its_rate.trials >= MEASURED_RUNS / 2;
            let is_sound = has_enough && self.is_shown(its_rate, prober.target);
            if is_sound && its_rate.estimate() > rate.estimate() {
                return (stronger, its_rate);
            }
        }
        (shrunk, rate)
    }

    /// The plan and its control take turns, so that a failure that comes in spells favours neither.
    fn measure(&mut self, prober: &mut Prober<Runner>, plan: &RunPlan) -> Rate {
        let session = prober.target.session;
        prober.cancel = session.cancel.clone();
        let usual_end =
            session.cancel.within(MEASURING_TIME.max(self.a_run(prober.target) * MEASURED_RUNS));
        // The hunt goes on in the same kernel, and may meet this failure again.
        let whole = Budget::for_failure(&self.hit.failure, &session.config.minimize);
        let kept_back = whole.share(2).unwrap_or(0).min(prober.budget.left.saturating_sub(2));
        let mut rate = Rate::default();
        while rate.trials < MAX_MEASURED_RUNS && prober.budget.left > kept_back {
            let has_enough = rate.trials >= MEASURED_RUNS || usual_end.is_due();
            if has_enough && self.is_shown(rate, prober.target) {
                break;
            }
            match self.probe(prober, plan) {
                Probe::Stop => break,
                probed => rate.record(matches!(probed, Probe::Hit(_))),
            }
            self.probe(prober, &self.control_plan());
            if self.is_flaky && rate.excess_over(self.control_rate(prober.target)) == Excess::Absent
            {
                break;
            }
        }
        rate
    }

    /// A hang or a fault is the GPU's own evidence, but any program can fail for any reason.
    pub fn is_shown(&self, measured: Rate, runner: &Runner) -> bool {
        let is_cut_short = runner.session.cancel.is_due();
        let is_clear = |rate: Rate| rate.excess_over(self.control_rate(runner)) == Excess::Clear;
        !matches!(self.hit.failure, Failure::Command(_))
            || is_clear(measured)
            || is_cut_short && is_clear(self.stalled_runs)
    }

    /// A control that has failed must be explained first.
    fn probe_candidate(&mut self, prober: &mut Prober<Runner>, plan: &RunPlan) -> Probe {
        match self.failed_control {
            Some(_) => Probe::Stop,
            None => self.probe(prober, plan),
        }
    }

    fn probe(&mut self, prober: &mut Prober<Runner>, plan: &RunPlan) -> Probe {
        let Some(run) = prober.repeat(plan) else { return Probe::Stop };
        let probed = prober.judge(&run);
        let is_hit = matches!(probed, Probe::Hit(_));
        if run.control.is_none() {
            self.stalled_runs.record(is_hit);
        }
        if !is_hit {
            prober.target.keep_if_worse(run, &self.hit.failure);
        } else if run.control.is_none() {
            self.later_hit = Some(run);
        } else if !self.is_flaky && matches!(self.hit.failure, Failure::Command(_)) {
            self.failed_control = Some(run);
        }
        probed
    }
}
