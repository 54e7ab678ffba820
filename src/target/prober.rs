//! Repeats the trials of one finding within its budgets: of time, and of hits that cost a device
//! exception or a killed process.

use anyhow::Result;

use super::{Budget, Outcome, Target, Tried};
use crate::cancel::Cancel;
use crate::minimize::Probe;
use crate::verdict::Sought;

pub struct Prober<'a, T> {
    pub target: &'a mut T,
    pub sought: Sought,
    pub budget: Budget,
    pub cancel: Cancel,
    /// An error ends the probing, and is reported by [`Prober::check`].
    error: Option<anyhow::Error>,
}

impl<'a, T: Target> Prober<'a, T> {
    pub fn new(target: &'a mut T, sought: Sought, budget: Budget, cancel: Cancel) -> Self {
        Prober { target, sought, budget, cancel, error: None }
    }

    pub fn check(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// Neither an error nor a budget has ended the probing.
    pub fn can_go_on(&self) -> bool {
        self.error.is_none() && !self.cancel.is_due() && self.budget.left > 0
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    /// As a repeat of a failure that has been confirmed. `None` once a budget is spent.
    pub fn repeat(&mut self, input: &T::Input) -> Option<T::Trial> {
        self.run(input, true)
    }

    /// Watches trials in place until one fails in any way, which leaves a dump if it can.
    pub fn first_failure(&mut self, input: &T::Input, attempts: u32) -> Option<T::Trial> {
        let mut trials = (0..attempts).map_while(|_| self.run(input, false));
        let ended = trials.find(|trial| !matches!(trial.outcome(), Outcome::Pass));
        ended.filter(|trial| matches!(trial.outcome(), Outcome::Failed(_)))
    }

    fn run(&mut self, input: &T::Input, is_repeat: bool) -> Option<T::Trial> {
        if !self.can_go_on() {
            return None;
        }
        let confirmed = is_repeat.then_some(&self.sought.failure);
        let tried = self.target.trial(input, confirmed, &self.cancel);
        let trial = tried.map_err(|error| self.error = Some(error)).ok()?;
        self.budget.spend(trial.is_costly().into());
        (!matches!(trial.outcome(), Outcome::Interrupted)).then_some(trial)
    }

    pub fn judge(&self, trial: &T::Trial) -> Probe {
        match trial.outcome() {
            Outcome::Failed(failure) if self.sought.is(&failure) => Probe::Hit(failure),
            Outcome::Failed(_) => Probe::Other,
            Outcome::Pass => Probe::Miss,
            Outcome::NotRun(_) => Probe::Invalid,
            Outcome::Interrupted => Probe::Stop,
        }
    }

    pub fn is_hit(&self, trial: &T::Trial) -> bool {
        matches!(self.judge(trial), Probe::Hit(_))
    }
}
