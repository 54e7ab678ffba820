//! Tells a race from threads that are meant to overwrite each other, as in a scatter with repeated
//! indices: in a race one of the two sides is no store.
//!
//! A sleep ends at the next tick of a period about as long as itself, so it can be very short, and a hold
//! ends together with the stall now and then. A cure is therefore a rate that falls by more than half.

use std::sync::Arc;

use super::{HOLDING_TIMES, LONE_CTAS, LateAccess, SideSearch};
use crate::case::{Case, Operation, Pick, Site, Stall, Visits};
use crate::minimize::candidates::{cover_visits, set_length, with_burst, with_stall};
use crate::minimize::trials::Halt;
use crate::verdict::Rate;

/// The longest hold still outlasts a stall of this length in all three times in four.
const HOLDABLE_NS: u32 = 32_000;
/// A weaker case is taken if it fails in over half of so many trials.
const WEAKENING_TRIALS: u32 = 16;
/// The case's rate rests on so many hits, and must get them within so many trials.
const MEASURED_HITS: u32 = 40;
const MEASURED_TRIALS: u32 = 800;
/// A case that is not cured has about so many hits in the trials that tell.
const TELLING_HITS: f64 = 14.0;

impl SideSearch<'_> {
    /// The sites at which the case's stall only changes which of several stores comes last. There are
    /// none if it shows a race. `None` if the trials cannot tell.
    pub fn overwriting_sites(mut self, minimal: &Case) -> Option<Vec<Arc<Site>>> {
        let Some(late) = self.late_store(minimal).ok()? else { return Some(Vec::new()) };
        let case = with_stall(&self.weakened(late.case).ok()?, 0, |stall| {
            set_length(stall, stall.ns.min(HOLDABLE_NS / u32::from(stall.visits.count.max(1))));
        });
        let rate = self.measure(&case)?.estimate();
        (self.trials, self.tolerance) = ((TELLING_HITS / rate).ceil() as u32, rate / 2.0);
        let is_a_race = !self.cures(&case, late.at, 1).ok()?.is_empty();
        let sites = late.failing.iter().filter(|_| !is_a_race);
        Some(sites.map(|&at| self.sites[at].clone()).collect())
    }

    /// `None` if the late access is no store. A stall that is moved out of a loop loses its delay, or its
    /// visit, and may then pass before the very store that it made late. So its other forms are asked too.
    fn late_store(&mut self, case: &Case) -> Result<Option<LateAccess>, Halt> {
        let [stall] = case.plan.stalls.as_slice() else { return Ok(None) };
        let at_once = with_stall(case, 0, |it| {
            it.visits = Visits { skip: 0, count: 1 };
            set_length(it, (2 * stall.total_ns()) as u32);
        });
        let from_the_start = with_stall(case, 0, |it| {
            set_length(it, 2 * stall.ns);
            cover_visits(it, stall.visits.skip.saturating_add(stall.visits.count));
        });
        let (sites, mut forms) = (self.sites, vec![at_once, from_the_start, case.clone()]);
        forms.dedup();
        for form in forms {
            if form == *case || self.fails(&form, self.trials)? == Some(true) {
                let late = self.late_access(&form)?;
                if late.as_ref().is_some_and(|it| sites[it.at].operation() == Operation::Write) {
                    return Ok(late);
                }
            }
        }
        Ok(None)
    }

    /// With a stall that a hold outlasts, and that sleeps as seldom as it can: each sleep is another chance
    /// for the two to end together.
    fn weakened(&mut self, mut case: Case) -> Result<Case, Halt> {
        let in_one_launch = with_stall(&with_burst(&case, 1), 0, |it| it.launches = Pick::ALL);
        self.take_first(&mut case, vec![in_one_launch])?;
        let ctas = case.plan.stalls[0].ctas.below(u32::MAX).take(LONE_CTAS);
        let lone = ctas.map(|cta| with_stall(&case, 0, |it| it.ctas = Pick::only(cta))).collect();
        self.take_first(&mut case, lone)?;
        loop {
            let stall = &case.plan.stalls[0];
            let Visits { skip, count } = stall.visits;
            let on = |skip| {
                with_stall(&case, 0, |it| it.visits = Visits { skip, count: count.div_ceil(2) })
            };
            let mut halves = vec![on(skip), on(skip.saturating_add(count / 2))];
            if stall.total_ns() > (Stall::MAX_NS / HOLDING_TIMES).into() {
                halves.push(with_stall(&case, 0, |it| set_length(it, stall.ns / 2)));
            }
            if !self.take_first(&mut case, halves)? {
                return Ok(case);
            }
        }
    }

    fn take_first(&mut self, case: &mut Case, weaker: Vec<Case>) -> Result<bool, Halt> {
        for weaker in weaker {
            if weaker != *case
                && self.fails_more_than(&weaker, WEAKENING_TRIALS / 2, WEAKENING_TRIALS)?
                    == Some(true)
            {
                *case = weaker;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn measure(&mut self, case: &Case) -> Option<Rate> {
        let mut rate = Rate::default();
        while rate.hits < MEASURED_HITS && rate.trials < MEASURED_TRIALS {
            rate.record((self.trial)(case)?.has_failed);
        }
        (rate.hits == MEASURED_HITS).then_some(rate)
    }
}
