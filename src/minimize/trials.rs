//! Runs of trials on one case, within the budget of hits.

use std::collections::BTreeSet;

use super::series::Series;
use super::{Effort, Oracle, Probe};
use crate::case::{Case, Need};
use crate::verdict::Rate;

pub struct Trials<'a> {
    pub oracle: &'a mut dyn Oracle,
    /// `None` if hits are cheap.
    pub hits_left: Option<u32>,
    /// Hits that are kept for later.
    pub reserve: u32,
    /// The conditions that were in force at every hit so far.
    pub always_in_force: Option<BTreeSet<Need>>,
    /// The failing launch of each hit so far.
    pub failing_launches: Vec<Option<u32>>,
    /// Failures of another signature so far.
    pub others: u32,
    stopped: bool,
}

impl<'a> Trials<'a> {
    pub fn new(oracle: &'a mut dyn Oracle, effort: Effort) -> Trials<'a> {
        Trials {
            oracle,
            hits_left: effort.hits,
            reserve: 0,
            always_in_force: None,
            failing_launches: Vec::new(),
            others: 0,
            stopped: false,
        }
    }

    pub fn run_until(&mut self, case: &Case, done: impl Fn(&Series) -> bool) -> Series {
        let run = Series::until(done, || self.trial(case));
        self.others += run.others;
        run
    }

    /// Failures of another signature count towards `max_hits`, since they may cost as much.
    pub fn run_at_most(&mut self, case: &Case, max_trials: u32, max_hits: u32) -> Series {
        self.run_until(case, |run| {
            run.rate.trials >= max_trials || run.rate.hits + run.others >= max_hits
        })
    }

    fn trial(&mut self, case: &Case) -> Probe {
        if self.stopped || self.hits_left.is_some_and(|left| left <= self.reserve) {
            return Probe::Stop;
        }
        let probe = self.oracle.trial(case);
        self.stopped = matches!(probe, Probe::Stop);
        if matches!(probe, Probe::Hit(_) | Probe::Other) {
            self.hits_left = self.hits_left.map(|left| left - 1);
        }
        if let Probe::Hit(failure) = &probe {
            let in_force = case.conditions.in_force();
            let always = self.always_in_force.get_or_insert_with(|| in_force.clone());
            always.retain(|need| in_force.contains(need));
            self.failing_launches.push(failure.launch());
        }
        probe
    }
}

/// The rate of a case, over `max_trials` trials or until it has failed `max_hits` times. A failure
/// of another signature is no hit, but counts as one of those times.
pub fn measure(case: &Case, max_trials: u32, max_hits: u32, oracle: &mut dyn Oracle) -> Rate {
    Trials::new(oracle, Effort { hits: None }).run_at_most(case, max_trials, max_hits).rate
}
