//! Counts how a finding fares when it is run again, whatever runs it.

use crate::error::CannotRun;
use crate::finding::Finding;
use crate::machine::Session;
use crate::target::Budget;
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

impl Replay {
    /// A failure of another kind in the finding's own case is no sign of a fix.
    pub fn failures(&self) -> Rate {
        Rate { hits: self.rate.hits + self.other_failures, ..self.rate }
    }
}

/// A replay that is under way.
pub struct Replaying<'a> {
    pub replay: Replay,
    /// The latest failure. A hang is caught early or forced only once it has been seen to stand here.
    pub confirmed: Option<Failure>,
    pub stop_at_hits: u32,
    finding: &'a Finding,
    session: &'a Session,
    trials: u32,
    budget: Budget,
}

impl<'a> Replaying<'a> {
    pub fn new(finding: &'a Finding, trials: u32, stop_at_hits: u32, session: &'a Session) -> Self {
        let budget = Budget::for_failure(finding.failure(), &session.config.minimize);
        let (replay, confirmed) = Default::default();
        Replaying { replay, confirmed, stop_at_hits, finding, session, trials, budget }
    }

    pub fn wants_more(&self) -> bool {
        let Rate { hits, trials } = self.replay.rate;
        let may_go_on = self.budget.left > 0 && !self.session.cancel.is_due();
        may_go_on && trials < self.trials && hits < self.stop_at_hits
    }

    pub fn passed(&mut self) {
        self.replay.rate.record(false);
    }

    /// `is_costly` says that it cost a device exception or a killed process.
    pub fn failed(&mut self, failure: Failure, is_costly: bool) {
        let signature = Signature::of(&self.finding.signature.family, &failure);
        // A user's kernel may hang at more or fewer waits from run to run, and is rebuilt.
        let is_hit = match self.finding.program {
            Some(_) => self.finding.failure().is_like(&failure),
            None => signature == self.finding.signature,
        };
        self.replay.rate.record(is_hit);
        self.budget.spend(is_costly.into());
        if !is_hit {
            self.replay.other_failures += 1;
            self.replay.other.get_or_insert(signature);
        }
        self.confirmed = Some(failure);
    }

    /// One that stopped early with no failure has tested too little, which is never the same as fixed.
    pub fn finish(self) -> Result<Replay, CannotRun> {
        let Replaying { mut replay, budget, .. } = self;
        if self.session.cancel.is_due() {
            replay.cut_short = Some("it was interrupted".into());
        } else if budget.left == 0 && replay.rate.trials < self.trials {
            replay.cut_short = Some(format!(
                "`{}` allows no more hits, since each one causes a device exception or a \
                 killed process",
                budget.setting
            ));
        }
        match (&replay.cut_short, replay.failures()) {
            (Some(why), Rate { hits: 0, trials }) => {
                Err(CannotRun(format!("after {trials} trials, {why}")))
            }
            _ => Ok(replay),
        }
    }
}
