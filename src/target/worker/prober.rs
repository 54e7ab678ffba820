//! Repeats cases of one finding within its budgets: of time, and of hits that cost a device
//! exception or a killed worker.

use anyhow::Result;

use super::{Executor, Mode, Outcome, Trial};
use crate::cancel::Cancel;
use crate::case::Case;
use crate::minimize::{Oracle, Probe};
use crate::target::Budget;
use crate::verdict::Signature;

pub struct Prober<'a> {
    pub executor: &'a mut Executor,
    pub signature: Signature,
    pub budget: Budget,
    pub cancel: Cancel,
    /// The shortest time for a launch since this was last taken.
    pub best_launch_ns: Option<f64>,
    /// An error ends the probing, and is reported by [`Prober::check`].
    error: Option<anyhow::Error>,
}

impl<'a> Prober<'a> {
    pub fn new(
        executor: &'a mut Executor,
        signature: Signature,
        budget: Budget,
        cancel: Cancel,
    ) -> Prober<'a> {
        Prober { executor, signature, budget, cancel, best_launch_ns: None, error: None }
    }

    pub fn check(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// `None` once a budget is spent.
    pub fn run(&mut self, case: &Case, mode: Mode) -> Option<Trial> {
        if self.error.is_some() || self.cancel.is_due() || self.budget.left == 0 {
            return None;
        }
        let trial = self
            .executor
            .run(case, mode, &self.cancel)
            .map_err(|error| self.error = Some(error))
            .ok()?;
        self.budget.spend(trial.costly.into());
        if trial.burst_ns > 0 {
            let launch_ns = trial.burst_ns as f64 / f64::from(case.conditions.burst);
            self.best_launch_ns =
                Some(self.best_launch_ns.map_or(launch_ns, |best| best.min(launch_ns)));
        }
        (!matches!(trial.outcome, Outcome::Interrupted)).then_some(trial)
    }

    pub fn is_hit(&self, trial: &Trial) -> bool {
        matches!(&trial.outcome, Outcome::Failed(failure) if Signature::of(&trial.case.workload, failure) == self.signature)
    }

    /// Runs `case` with no forcing until it fails in any way, which leaves a dump if it can.
    pub fn first_failure(&mut self, case: &Case, attempts: u32) -> Option<Trial> {
        let mut trials = (0..attempts).map_while(|_| self.run(case, Mode::InPlace));
        let ended = trials.find(|trial| !matches!(trial.outcome, Outcome::Pass));
        ended.filter(|trial| matches!(trial.outcome, Outcome::Failed(_)))
    }
}

impl Oracle for Prober<'_> {
    fn trial(&mut self, case: &Case) -> Probe {
        let Some(trial) = self.run(case, Mode::Forcing) else { return Probe::Stop };
        match (self.is_hit(&trial), trial.outcome) {
            (true, Outcome::Failed(failure)) => Probe::Hit(failure),
            (_, Outcome::Failed(_)) => Probe::Other,
            (_, Outcome::Pass) => Probe::Miss,
            (_, Outcome::NotRun(_)) => Probe::Invalid,
            (_, Outcome::Interrupted) => Probe::Stop,
        }
    }

    fn alike(&self, one: &Case, other: &Case) -> bool {
        Case { params: other.params.clone(), ..one.clone() } == *other
            && self.executor.recipe(one) == self.executor.recipe(other)
    }

    fn shortest_stall_ns(&self) -> u32 {
        self.executor.gpu.device.timing().shortest_stall_ns
    }

    fn geometry(&self, case: &Case) -> Option<(u32, u32)> {
        self.executor.recipe(case).ok().map(|recipe| recipe.geometry())
    }
}
