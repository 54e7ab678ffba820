//! The best case so far, and the rule by which a candidate replaces it.
//!
//! A candidate is held to the rate that the search set out with, or has raised since, and never to
//! that of the last one accepted. Lucky accepts therefore do not add up.

use std::collections::BTreeSet;

use super::candidates::{fitted, lengthened, stronger};
use super::series::{Halt, Series};
use super::statistics::{Test, trials_to_see};
use super::trials::Trials;
use super::{Effort, Oracle, Shrunk};
use crate::case::{Case, Need};
use crate::finding::Observation;
use crate::verdict::{Failure, Rate};
use crate::workload::Knob;

/// A failure that hides from this many trials is taken as seen once.
pub const LONGEST_RUN: u32 = 1500;

/// Each step up is worth at least a doubling, so this many lift any rate that can be lifted.
const MAX_LIFTS: usize = 10;

#[derive(Clone, Debug)]
pub struct Best {
    pub case: Case,
    pub failure: Failure,
    pub rate: Rate,
}

pub struct CaseShrinker<'a> {
    pub trials: Trials<'a>,
    pub knobs: &'a [Knob],
    pub best: Best,
    /// The rate that candidates must keep.
    pub reference: Rate,
    /// The cases that earlier stages ended with, the oldest first.
    pub checkpoints: Vec<Case>,
    /// The conditions whose removal gave no hit in enough trials.
    pub proven: BTreeSet<Need>,
    /// The stages whose rough result lost some of the rate.
    pub weakening_stages: u32,
    /// The sizes below which the rate fades and does not end. More tries would only find luck.
    pub fading: BTreeSet<&'static str>,
    /// Candidates get the rough test, because the stage's result will get the strict one.
    tentative: bool,
    rejected: Vec<Case>,
}

impl<'a> CaseShrinker<'a> {
    pub fn new(
        first: &Observation,
        knobs: &'a [Knob],
        effort: Effort,
        oracle: &'a mut dyn Oracle,
    ) -> CaseShrinker<'a> {
        let Observation { case, failure } = first.clone();
        CaseShrinker {
            trials: Trials::new(oracle, effort),
            knobs,
            best: Best { case, failure, rate: Rate::default() },
            reference: Rate::default(),
            checkpoints: Vec::new(),
            proven: BTreeSet::new(),
            weakening_stages: 0,
            fading: BTreeSet::new(),
            tentative: false,
            rejected: Vec::new(),
        }
    }

    pub fn finish(self, complete: bool) -> Shrunk {
        let needs = self.proven.iter().copied().filter(|&need| self.may_need(need)).collect();
        let Best { case, failure, rate } = self.best;
        Shrunk { case, failure, complete, needs, rate }
    }

    /// No hit has come without this condition.
    pub fn may_need(&self, need: Need) -> bool {
        self.trials.always_in_force.as_ref().is_some_and(|always| always.contains(&need))
    }

    pub fn case(&self) -> Case {
        self.best.case.clone()
    }

    /// Misses are the exception.
    pub fn is_reliable(&self) -> bool {
        self.reference.estimate() > 0.9
    }

    pub fn is_tentative(&self) -> bool {
        self.tentative
    }

    pub fn hits_are_costly(&self) -> bool {
        self.trials.hits_left.is_some()
    }

    /// A rate that the reference very likely has, even if only a few trials measured it.
    pub fn modest_rate(&self) -> f64 {
        f64::from(self.reference.hits) / f64::from(self.reference.trials + 2)
    }

    /// The trials that a candidate without the failure costs.
    pub fn tries(&self) -> u32 {
        match self.hits_are_costly() {
            true => trials_to_see(self.modest_rate(), 0.03).min(LONGEST_RUN),
            false => Test::keeps_roughly(self.reference).misses_to_reject(),
        }
    }

    /// Tests a candidate, and leaves the best case as it is.
    pub fn holds(&mut self, candidate: Case) -> Result<Option<Best>, Halt> {
        let candidate = fitted(candidate, self.trials.oracle);
        let Some(case) = candidate.filter(|case| !self.rejected.contains(case)) else {
            return Ok(None);
        };
        let held = if self.hits_are_costly() {
            let run = self.trials.run_at_most(&case, self.tries(), 1).unless_halted()?;
            seen_failing(&case, run)
        } else if self.tentative {
            self.passes(&case, Test::keeps_roughly(self.reference))?
        } else {
            self.passes(&case, Test::keeps(self.reference))?
        };
        if held.is_none() {
            self.rejected.push(case);
        }
        Ok(held)
    }

    /// Takes the first of the candidates that holds, and says whether there was one.
    pub fn take_first(&mut self, cases: impl IntoIterator<Item = Case>) -> Result<bool, Halt> {
        for case in cases {
            let new = fitted(case, self.trials.oracle).filter(|case| *case != self.best.case);
            let Some(held) = new.map(|case| self.holds(case)).transpose()?.flatten() else {
                continue;
            };
            let before = std::mem::replace(&mut self.best, held);
            if self.hits_are_costly() {
                // There are no hits to spare for measuring, so each accept is also a measurement.
                self.reference = pooled(self.reference, self.best.rate);
                self.checkpoints.push(before.case);
            }
            return Ok(true);
        }
        Ok(false)
    }

    pub fn take(&mut self, case: Case) -> Result<bool, Halt> {
        self.take_first([case])
    }

    /// Runs a step with the rough test and puts only its result to the strict one. If that fails,
    /// even with twice the burst, the step is done again, strictly throughout.
    pub fn stage(&mut self, step: impl Fn(&mut Self) -> Result<(), Halt>) -> Result<(), Halt> {
        if self.hits_are_costly() {
            return step(self);
        }
        let before = self.best.clone();
        self.tentative = true;
        let stepped = step(self);
        self.tentative = false;
        let after = std::mem::replace(&mut self.best, before.clone());
        stepped?;
        if after.case == before.case {
            return Ok(());
        }
        if !self.take(after.case.clone())? {
            self.weakening_stages += 1;
            // At the edge of a rate each strict test is a slow toss of a coin, and a redo has many.
            let may_lengthen =
                self.is_reliable() && after.case.conditions.burst == before.case.conditions.burst;
            let longer = lengthened(&after.case, 2, self.trials.oracle).filter(|_| may_lengthen);
            if !self.take_first(longer)? {
                self.recheck_reference()?;
                step(self)?;
            }
        }
        self.checkpoints.push(before.case);
        Ok(())
    }

    /// A reference that rests on few hits may be too high, and then rejections were unjust. One
    /// that rests on more stays, or it would follow the accepted cases down.
    fn recheck_reference(&mut self) -> Result<(), Halt> {
        if self.reference.hits < 32 {
            let again = self.survey(&self.case(), 60)?.rate;
            if again.estimate() < self.reference.estimate() {
                self.rejected.clear();
            }
            self.reference = pooled(self.reference, again);
        }
        Ok(())
    }

    /// Measures a case on fresh trials: `sure_after` hits with no miss, or else enough for a rate.
    pub fn survey(&mut self, case: &Case, sure_after: u32) -> Result<Series, Halt> {
        let enough = |&Series { rate: Rate { hits, trials }, .. }: &Series| match hits == trials {
            true => hits >= sure_after,
            false => trials >= LONGEST_RUN || (hits >= 16 && trials >= sure_after.max(60)),
        };
        let run = self.trials.run_until(case, enough);
        if *case == self.best.case && (!run.halted || self.best.rate.hits == 0) {
            self.best.rate = run.rate;
        }
        run.unless_halted()
    }

    /// Makes a measured case the best one and its rate the reference, if it was seen to fail.
    pub fn anchor(&mut self, case: &Case, run: Series) -> bool {
        let Some(best) = seen_failing(case, run) else { return false };
        self.reference = best.rate;
        self.best = best;
        true
    }

    /// While the best case sometimes passes, moves to one that fails clearly more often: a
    /// stronger one, or else one of `fallbacks`.
    pub fn strengthen(&mut self, sure_after: u32, fallbacks: &[Case]) -> Result<(), Halt> {
        for _ in 0..MAX_LIFTS {
            if is_sure(self.reference) || !self.lift(sure_after, fallbacks)? {
                break;
            }
        }
        Ok(())
    }

    fn lift(&mut self, sure_after: u32, fallbacks: &[Case]) -> Result<bool, Halt> {
        let mut tried = vec![self.case()];
        let stronger = stronger(&self.best.case, &self.best.failure, self.trials.oracle);
        // Near the top, twice the burst is sure to do it, and another change could win by luck.
        let doubled =
            lengthened(&self.best.case, 2, self.trials.oracle).filter(|_| self.is_reliable());
        for case in doubled.into_iter().chain(stronger).chain(fallbacks.iter().cloned()) {
            let Some(case) = fitted(case, self.trials.oracle).filter(|case| !tried.contains(case))
            else {
                continue;
            };
            if self.passes(&case, Test::beats(self.reference))?.is_some() {
                // The trials that chose it flatter it, so the new reference gets fresh ones.
                let run = self.survey(&case, sure_after)?;
                if run.rate.estimate() > self.reference.estimate() && self.anchor(&case, run) {
                    return Ok(true);
                }
            }
            tried.push(case);
        }
        Ok(false)
    }

    fn passes(&mut self, case: &Case, test: Test) -> Result<Option<Best>, Halt> {
        let decided = |run: &Series| {
            let longest = LONGEST_RUN * (1 + run.rate.hits.min(3));
            run.others > 0 || test.verdict(run.rate).is_some() || run.rate.trials >= longest
        };
        let run = self.trials.run_until(case, decided).unless_halted()?;
        Ok(seen_failing(case, run).filter(|best| test.verdict(best.rate) == Some(true)))
    }
}

fn seen_failing(case: &Case, run: Series) -> Option<Best> {
    let sound = run.is_sound();
    let failure = run.failure.filter(|_| sound)?;
    Some(Best { case: case.clone(), failure, rate: run.rate })
}

/// It has failed in every trial.
pub fn is_sure(rate: Rate) -> bool {
    rate.hits > 0 && rate.hits == rate.trials
}

pub fn pooled(a: Rate, b: Rate) -> Rate {
    Rate { hits: a.hits + b.hits, trials: a.trials + b.trials }
}
