//! What became of each call of a log on one GPU, and which failures were not those calls' own.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::case::{Case, Params};
use crate::findings::Found;
use crate::hunt::summary::Replayed;
use crate::hunt::your_calls::{Elsewhere, Fate, LogResults};
use crate::protocol::Refusal;
use crate::target::Outcome;
use crate::workload::cublaslt::{self, LoggedCall};

/// A trial of a logged call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LoggedTrial {
    call: usize,
    /// It must run for the call to count as tested.
    pub is_first: bool,
    /// This library has refused the logged algorithm.
    is_unpinned: bool,
}

#[derive(Default)]
pub struct LogRecord {
    calls: Arc<[LoggedCall]>,
    places: HashMap<Params, usize>,
    fates: Vec<Fate>,
    /// Each call's first failure is a hit of this entry of the ledger.
    entries: HashMap<usize, usize>,
    /// Hits, by the ledger's entry.
    elsewhere: BTreeMap<(usize, Elsewhere), u64>,
}

impl LoggedTrial {
    /// A later trial of the same call.
    pub fn again(self) -> LoggedTrial {
        LoggedTrial { is_first: false, ..self }
    }
}

impl LogRecord {
    pub fn of(calls: Arc<[LoggedCall]>) -> LogRecord {
        let places = calls.iter().map(|call| call.params.clone()).zip(0..).collect();
        let fates = vec![Fate::NotReached; calls.len()];
        LogRecord { calls, places, fates, ..LogRecord::default() }
    }

    /// It goes by the case as drawn, since a trial has the library's choice written into it.
    pub fn recognise(&self, case: &Case, is_first: bool) -> Option<LoggedTrial> {
        let call = *self.places.get(&case.params)?;
        Some(LoggedTrial { call, is_first, is_unpinned: false })
    }

    /// Returns the case to run in its place, if this library does not take the logged algorithm.
    pub fn note(
        &mut self,
        trial: LoggedTrial,
        case: &Case,
        outcome: &Outcome,
    ) -> Option<(Case, LoggedTrial)> {
        if case.conditions.claimed_sms.is_some() {
            return None;
        }
        let is_as_logged = !trial.is_unpinned && !self.calls[trial.call].has_unknown_algorithm;
        let known = &mut self.fates[trial.call];
        let may_unpin = !trial.is_unpinned && !matches!(known, Fate::Refused(_));
        let fate = match outcome {
            Outcome::Interrupted => return None,
            // Another algorithm must not cover for one that the library took and then failed to run.
            Outcome::NotRun(Refusal::Unsupported(_)) if may_unpin => {
                let unpinned = Case { params: cublaslt::unpinned(&case.params), ..case.clone() };
                return Some((unpinned, LoggedTrial { is_unpinned: true, ..trial }));
            }
            Outcome::NotRun(refusal) => Fate::Refused(refusal.to_string()),
            Outcome::Pass => Fate::Passed { is_as_logged },
            Outcome::Failed(_) => {
                Fate::Failed { is_as_logged, conditions: case.conditions.clone(), finding: None }
            }
        };
        if fate.tells_more_than(known) {
            *known = fate;
        }
        None
    }

    /// A failure that counts for the ledger's `entry`.
    pub fn note_hit(&mut self, trial: Option<LoggedTrial>, case: &Case, entry: usize) {
        let place = match (trial, case.conditions.claimed_sms) {
            (Some(trial), None) => {
                self.entries.entry(trial.call).or_insert(entry);
                return;
            }
            (Some(_), Some(_)) => Elsewhere::ClaimedSms,
            (None, _) => Elsewhere::NearbyCall,
        };
        *self.elsewhere.entry((entry, place)).or_default() += 1;
    }

    pub fn replayed(&self) -> Replayed {
        let mut replayed = Replayed::default();
        for fate in &self.fates {
            *match fate {
                Fate::NotReached => &mut replayed.not_reached,
                Fate::Refused(reason) => replayed.refused.entry(reason.clone()).or_default(),
                Fate::Passed { is_as_logged: true } | Fate::Failed { is_as_logged: true, .. } => {
                    &mut replayed.as_logged
                }
                Fate::Passed { .. } | Fate::Failed { .. } => &mut replayed.with_another_algorithm,
            } += 1;
        }
        replayed
    }

    /// `findings` are the ledger's entries, whose ids are final only once the hunt has ended.
    pub fn results(&self, findings: &[Found]) -> LogResults {
        let mut fates = self.fates.clone();
        for (&call, &entry) in &self.entries {
            if let Fate::Failed { finding, .. } = &mut fates[call] {
                *finding = Some(findings[entry].id.clone());
            }
        }
        let named = |(&(entry, place), &hits): (&(usize, Elsewhere), &u64)| {
            (findings[entry].id.clone(), place, hits)
        };
        LogResults { fates, elsewhere: self.elsewhere.iter().map(named).collect() }
    }
}
