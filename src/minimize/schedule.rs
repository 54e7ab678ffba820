//! The order of the work: make the failure frequent, shrink to a fixed point with the biggest jumps
//! first, and then make sure that the result is reliable.

use super::candidates::{SHORT_BURST, fitted, lengthened, with_burst, with_stall};
use super::search::{CaseShrinker, LONGEST_RUN, is_sure, pooled};
use super::series::{Halt, Series};
use super::{Effort, Oracle, Shrunk};
use crate::case::{Case, Conditions, Need, Stall};
use crate::finding::Observation;
use crate::workload::Knob;

/// Two or three rounds reach the fixed point; more are luck at the edge of a rate.
const MAX_ROUNDS: usize = 8;

/// The hits in a row after which a failure is treated as sure, until a miss says otherwise.
const SURE_AT_FIRST: u32 = 24;

/// A case that fails 98 times in 100 gets through this many trials once in 50 times.
const SURE_AT_LAST: u32 = 200;

/// The costly hits that are kept for checking the result.
const LAST_HITS: u32 = 4;

/// Shrinks a case and keeps its signature and its rate. When the oracle says stop, the result is
/// the best case that had been confirmed.
pub fn shrink(
    first: &Observation,
    knobs: &[Knob],
    effort: Effort,
    oracle: &mut dyn Oracle,
) -> Shrunk {
    let mut search = CaseShrinker::new(first, knobs, effort, oracle);
    let complete = match effort.hits {
        None => search.with_cheap_hits(),
        Some(hits) => search.with_costly_hits(hits),
    };
    search.finish(complete == Ok(true))
}

impl CaseShrinker<'_> {
    fn with_cheap_hits(&mut self) -> Result<bool, Halt> {
        if !self.start_short(SURE_AT_FIRST)? {
            let run = self.survey(&self.case(), SURE_AT_FIRST)?;
            if run.invalid {
                return Ok(false);
            }
            self.reference = run.rate;
            self.strengthen(SURE_AT_FIRST, &[])?;
        }
        if self.reference.hits == 0 {
            return Ok(false);
        }
        self.first_jumps()?;
        if !is_sure(self.reference) && !self.checkpoints.is_empty() {
            // A simpler case often fails more often, or has room for a longer burst.
            let run = self.survey(&self.case(), SURE_AT_FIRST)?;
            if run.rate.estimate() > self.reference.estimate() {
                self.anchor(&self.case(), run);
            }
            self.strengthen(SURE_AT_FIRST, &[])?;
        }
        // Shorter trials for what follows, with room for the rate to fall as the grid shrinks.
        self.shorten_burst(4)?;
        self.tune_stall_lengths(16)?;
        self.stage(Self::free_stalls_from_visits)?;

        let settled = self.rounds()?;
        self.tune_stall_lengths(4)?;
        self.shorten_burst(1)?;
        self.trade_burst_for_stall()?;
        self.settle()?;
        Ok(settled)
    }

    fn with_costly_hits(&mut self, hits: u32) -> Result<bool, Halt> {
        if !self.start_short(if hits < 2 * LAST_HITS { 1 } else { 2 })? && !self.start_long()? {
            return Ok(false);
        }
        self.trials.reserve = LAST_HITS.min(hits / 4);
        let settled = self.first_jumps().and_then(|()| {
            let settled = self.rounds()?;
            self.tune_stall_lengths(4)?;
            self.refine_sizes()?;
            Ok(settled)
        });
        self.trials.reserve = 0;
        self.settle_sparingly()?;
        settled
    }

    /// Most failures are sure even in a short burst, and then no long one need ever run.
    fn start_short(&mut self, hits: u32) -> Result<bool, Halt> {
        let burst = self.best.case.conditions.burst.min(SHORT_BURST);
        self.anchor_if_sure(with_burst(&self.best.case, burst), hits)
    }

    fn anchor_if_sure(&mut self, case: Case, hits: u32) -> Result<bool, Halt> {
        let Some(case) = fitted(case, self.trials.oracle) else { return Ok(false) };
        let run = self.trials.run_until(&case, Series::in_a_row(hits));
        if case == self.best.case {
            self.best.rate = pooled(self.best.rate, run.rate);
        }
        let run = run.unless_halted()?;
        Ok(is_sure(run.rate) && self.anchor(&case, run))
    }

    /// With no hits to spare for comparing rates, the longest burst is the safe one.
    fn start_long(&mut self) -> Result<bool, Halt> {
        let first = self.case();
        let long = lengthened(&first, Conditions::MAX_BURST, self.trials.oracle);
        if let Some(long) = long {
            let run = self.trials.run_at_most(&long, LONGEST_RUN, 2);
            if self.anchor(&long, run) {
                return Ok(true);
            }
        }
        let run = self.trials.run_at_most(&first, LONGEST_RUN, 2);
        self.reference = run.rate;
        self.best.rate = pooled(self.best.rate, run.rate);
        Ok(run.rate.hits > 0)
    }

    fn first_jumps(&mut self) -> Result<(), Halt> {
        self.drop_condition(Need::ClaimedSms)?;
        // Going back past this point could restart the worker.
        self.checkpoints.clear();
        self.stage(Self::simplify_everything)?;
        self.stage(Self::drop_stalls)
    }

    /// Whether they reached a fixed point.
    fn rounds(&mut self) -> Result<bool, Halt> {
        let mut settled = false;
        for round in 0..MAX_ROUNDS {
            let before = self.case();
            self.simplify_conditions()?;
            self.stage(Self::drop_stalls)?;
            if !self.hits_are_costly() {
                self.stage(Self::simplify_picks)?;
            }
            self.stage(|search| search.simplify_lists(round == 0))?;
            self.shrink_sizes()?;
            self.stage(Self::narrow_stalls)?;
            settled = self.best.case == before;
            if settled {
                break;
            }
        }
        // It runs only if the first try met another bug or a refusal, and so told nothing.
        if !self.proven.contains(&Need::ClaimedSms) && self.may_need(Need::ClaimedSms) {
            self.drop_condition(Need::ClaimedSms)?;
        }
        Ok(settled)
    }

    /// To `headroom` times the shortest burst that keeps the rate.
    fn shorten_burst(&mut self, headroom: u32) -> Result<(), Halt> {
        let case = self.case();
        // A burst that leaves trials clean is too short already, unless its length plays no part.
        let longest = if self.is_reliable() { Conditions::MAX_BURST } else { 2 };
        let bursts = (0..10).map(|bit| 1 << bit);
        let bursts =
            bursts.filter(|&burst| burst <= longest && burst * headroom < case.conditions.burst);
        self.stage(|search| {
            for burst in bursts.clone() {
                let roomy = with_burst(&case, burst * headroom);
                let holds = headroom == 1 || search.holds(with_burst(&case, burst))?.is_some();
                if holds && search.take(roomy)? {
                    break;
                }
            }
            Ok(())
        })
    }

    /// One launch with a longer stall is the simpler case, and the shorter reproducer.
    fn trade_burst_for_stall(&mut self) -> Result<(), Halt> {
        let case = self.case();
        if case.conditions.burst > 1 && case.plan.stalls.len() == 1 && self.is_reliable() {
            let longer = |stall: &mut Stall| stall.set_length(stall.ns.saturating_mul(4));
            self.take(with_stall(&with_burst(&case, 1), 0, longer))?;
        }
        Ok(())
    }

    /// Shrinking stops at the edge of what its tests can tell, so the result gets a longer test.
    fn settle(&mut self) -> Result<(), Halt> {
        let promised = if self.is_reliable() {
            self.reference.estimate()
        } else {
            self.reference.interval().0
        };
        self.reference = self.survey(&self.case(), SURE_AT_LAST)?.rate;
        self.strengthen(SURE_AT_LAST, &[])?;
        if self.reference.interval().1 < promised {
            self.strengthen(SURE_AT_LAST, &self.regrown())?;
        }
        if self.reference.interval().1 < 0.98 * promised {
            let earlier: Vec<Case> = self.checkpoints.drain(..).rev().collect();
            self.strengthen(SURE_AT_LAST, &earlier)?;
        }
        Ok(())
    }

    /// Each accept rested on one hit. The last hits go to a shorter burst if the failure comes
    /// early in this one, or else to checking that the result is no fluke.
    fn settle_sparingly(&mut self) -> Result<(), Halt> {
        let (case, left) = (self.case(), self.trials.hits_left.unwrap_or(0));
        let latest = self.trials.failing_launches.iter().rev().take(4).flatten().max();
        let shorter = match latest {
            None if case.conditions.burst > SHORT_BURST => case.conditions.burst,
            None | Some(0) => 1,
            Some(launch) => (8 * (launch.min(&Conditions::MAX_BURST) + 1)).next_power_of_two(),
        };
        if shorter < case.conditions.burst
            && left >= LAST_HITS
            && self.anchor_if_sure(with_burst(&case, shorter), left.min(2 * LAST_HITS))?
        {
            return Ok(());
        }

        let tries = self.tries();
        // One is kept for a stronger case.
        let hits = self.trials.hits_left.unwrap_or(0).saturating_sub(1).clamp(1, LAST_HITS);
        let run = self.trials.run_at_most(&case, tries * (hits + 1), hits);
        self.best.rate = pooled(self.best.rate, run.rate);
        let run = run.unless_halted()?;
        if run.misses() == 0 {
            return Ok(());
        }
        let fluke = run.rate.interval().1 < self.modest_rate();
        let earlier = self.checkpoints.iter().rev().filter(|_| fluke);
        let longest = |case: &Case| lengthened(case, Conditions::MAX_BURST, self.trials.oracle);
        let earlier = earlier.map(|case| longest(case).unwrap_or_else(|| case.clone()));
        for case in longest(&case).into_iter().chain(earlier).collect::<Vec<Case>>() {
            let run = self.trials.run_at_most(&case, tries, 1).unless_halted()?;
            if self.anchor(&case, run) {
                break;
            }
        }
        Ok(())
    }
}
