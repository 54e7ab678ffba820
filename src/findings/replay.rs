//! Runs a finding again and counts how it fares, whatever it runs on.

use anyhow::{Result, bail};

use crate::error::CannotRun;
use crate::finding::Finding;
use crate::machine::Session;
use crate::target::{Budget, Outcome, Target, Tried};
use crate::verdict::{Failure, Rate, Signature};

#[derive(Default)]
pub struct Replay {
    pub rate: Rate,
    /// Trials that failed with another signature, and the first such signature.
    pub other_failures: u32,
    pub other: Option<Signature>,
    /// Why there were fewer trials than were asked for.
    pub cut_short: Option<String>,
    /// How the trials differed from the stored case.
    pub note: Option<&'static str>,
}

/// What the trials of one replay are given, and what they must show to have tested anything.
pub trait Script<T: Target> {
    /// For the trial of this number.
    fn input(&mut self, trial: u32, target: &T) -> T::Input;

    /// Returns why the trial does not count and the replay must end, if so.
    fn note(&mut self, trial: &T::Trial, target: &mut T) -> Result<Option<String>>;

    /// Refuses a replay that shows nothing.
    fn conclude(self, replay: &mut Replay, target: &T) -> Result<()>;
}

impl Replay {
    /// A [`CannotRun`] means that too little was tested, which is never the same as fixed.
    pub fn run<T: Target>(
        finding: &Finding,
        [trials, stop_at_hits]: [u32; 2],
        mut script: impl Script<T>,
        target: &mut T,
        Session { config, cancel, .. }: &Session,
    ) -> Result<Replay> {
        let mut budget = Budget::for_failure(finding.failure(), &config.minimize);
        // A hang is caught early or forced only once it has been seen to stand here.
        let (mut replay, mut confirmed) = (Replay::default(), None);
        while replay.rate.trials < trials
            && replay.rate.hits < stop_at_hits
            && budget.left > 0
            && !cancel.is_due()
        {
            let input = script.input(replay.rate.trials, target);
            let trial = target.trial(&input, confirmed.as_ref(), cancel)?;
            let failure = match trial.outcome() {
                Outcome::Pass => None,
                Outcome::Failed(failure) => Some(failure),
                Outcome::NotRun(refusal) => bail!(CannotRun(refusal.to_string())),
                Outcome::Interrupted => break,
            };
            replay.cut_short = script.note(&trial, target)?;
            if replay.cut_short.is_some() {
                break;
            }
            replay.count(finding, failure.as_ref());
            budget.spend(trial.is_costly().into());
            confirmed = failure.or(confirmed);
        }
        if cancel.is_due() {
            replay.cut_short = Some("it was interrupted".into());
        } else if budget.left == 0 && replay.rate.trials < trials {
            replay.cut_short = Some(format!(
                "`{}` allows no more hits, since each one causes a device exception or a killed process",
                budget.setting
            ));
        }
        if let (Some(why), Rate { hits: 0, trials }) = (&replay.cut_short, replay.failures()) {
            bail!(CannotRun(format!("after {trials} trials, {why}")));
        }
        script.conclude(&mut replay, target).map(|()| replay)
    }

    pub fn count(&mut self, finding: &Finding, failure: Option<&Failure>) {
        let other = failure.filter(|failure| !finding.sought().is(failure));
        self.rate.record(failure.is_some() && other.is_none());
        if let Some(other) = other {
            self.other_failures += 1;
            self.other.get_or_insert(Signature::of(&finding.signature.family, other));
        }
    }

    /// A failure of another kind in the finding's own case is no sign of a fix.
    pub fn failures(&self) -> Rate {
        Rate { hits: self.rate.hits + self.other_failures, ..self.rate }
    }
}
