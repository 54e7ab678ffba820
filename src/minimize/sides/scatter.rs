//! Tells a race from threads that are meant to overwrite each other, as in a scatter with repeated
//! indices: in a race one of the two sides is no store.
//!
//! A sleep ends at the next tick of a period about as long as itself, so it can be very short, and a hold
//! ends together with the stall now and then. Another process that takes the GPU reorders warps too. So one
//! trial shows nothing here, and a case passes only if its rate falls by more than half. A short stall is
//! made longer, so that less depends on where in its period it begins.

use std::sync::Arc;

use super::{CONFIRMING_TIMES, HOLDING_TIMES, LONE_CTAS, LateAccess, SideSearch};
use crate::case::{Case, Operation, Pick, Site, Stall, Visits};
use crate::minimize::candidates::{with_burst, with_stall, with_stalls};
use crate::minimize::series::Halt;
use crate::verdict::Rate;

/// The longest stall that still gets a hold of the usual multiple.
const TELLING_NS: u32 = Stall::MAX_NS / HOLDING_TIMES;
/// The longest hold still outlasts a stall of this length in all three times in four.
const HOLDABLE_NS: u32 = 32_000;
/// A weaker case is taken if it fails in over half of so many trials.
const WEAKENING_TRIALS: u32 = 16;
/// The case's rate rests on so many hits, and must get them within so many trials.
const MEASURED_HITS: u32 = 40;
const MEASURED_TRIALS: u32 = 2000;
/// A case that is not cured has about so many hits in the trials that tell.
const TELLING_HITS: f64 = 24.0;

impl SideSearch<'_> {
    /// The sites at which the case's stall only changes which of several stores comes last. There are
    /// none if it shows a race. `None` if the trials cannot tell.
    pub fn overwriting_sites(mut self, minimal: &Case) -> Option<Vec<Arc<Site>>> {
        let mut is_told = minimal.plan.stalls.len() != 1;
        let first_look = CONFIRMING_TIMES * self.trials;
        // The highest rate of a form that sleeps once.
        let mut one_sleeps_rate = 0_f64;
        for form in forms_of(minimal) {
            let fails = self.fails_more_than(&form, 0, first_look).ok()? == Some(true);
            if (fails || form == *minimal) && self.go_by_rate_of(&form).ok()? {
                let late = self.late_access(&form).ok()?;
                if let Some(late) =
                    late.filter(|it| self.sites[it.at].operation() == Operation::Write)
                {
                    return self.unless_overtaken(late);
                }
                if form == *minimal
                    && one_sleeps_rate < self.tolerance
                    && self.needs_more_than_one_sleep(&form).ok()?
                {
                    return None;
                }
                if form.plan.stalls[0].visits.count == 1 {
                    one_sleeps_rate = one_sleeps_rate.max(2.0 * self.tolerance);
                }
                is_told = true;
            }
        }
        is_told.then(Vec::new)
    }

    /// Its warp falls behind over several visits, and no stall at a store can make it as late.
    fn needs_more_than_one_sleep(&mut self, case: &Case) -> Result<bool, Halt> {
        if case.plan.stalls[0].total_ns() <= Stall::MAX_NS.into() {
            return Ok(false);
        }
        for half in on_half_the_visits(case) {
            if self.fails_beyond_chance(&half, CONFIRMING_TIMES * self.trials)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The sites at which a late store fails, or none if an access of another kind overtakes it.
    fn unless_overtaken(&mut self, late: LateAccess) -> Option<Vec<Arc<Site>>> {
        let case = with_stall(&self.weakened(late.case).ok()?, 0, |stall| {
            let visits = u32::from(stall.visits.count.max(1));
            stall.set_length(stall.ns.clamp(TELLING_NS / visits, HOLDABLE_NS / visits));
        });
        self.go_by_rate_of(&case).ok()?.then_some(())?;
        for cure in self.cures(&case, late.at).ok()? {
            if !self.leads_to_the_store(&cure).ok()? && !self.only_aligns(&cure, late.at).ok()? {
                return Some(Vec::new());
            }
        }
        Some(late.failing.iter().map(|&at| self.sites[at].clone()).collect())
    }

    /// Whether the late warp fails at the site of the hold too. That site is then on the way to the store,
    /// and holding the others there only puts their own stores off.
    fn leads_to_the_store(&mut self, cure: &Case) -> Result<bool, Halt> {
        let [late, hold] = &cure.plan.stalls[..] else { return Ok(false) };
        let visits = Visits { skip: hold.visits.skip, ..late.visits };
        let moved = with_stalls(cure, vec![Stall { visits, ..late.at(hold.site.clone()) }]);
        self.fails_beyond_chance(&moved, CONFIRMING_TIMES * self.trials)
    }

    /// A hold before a barrier delays the late warp too, and lets it go at a tick. Its own sleep is then the
    /// same in every trial, and may always be too short. From there only a later round can overtake it.
    fn only_aligns(&mut self, cure: &Case, store: usize) -> Result<bool, Halt> {
        let sites = self.sites;
        let [late, hold] = &cure.plan.stalls[..] else { return Ok(false) };
        let held = sites[..store].iter().position(|site| *site == hold.site);
        let Some(held) = held.filter(|_| hold.site.function == late.site.function) else {
            return Ok(false);
        };
        let mut others = 0;
        for warp in (0..u32::BITS).map(|warp| 1 << warp) {
            others |= if self.reach(cure, warp, &hold.site)? { warp } else { 0 };
        }
        for barrier in sites[held..store].iter().filter(|it| it.operation() == Operation::Barrier) {
            if self.reach(cure, others, barrier)? && self.reach(cure, late.warps, barrier)? {
                let visits = Visits { skip: hold.visits.skip.saturating_add(1), ..late.visits };
                let later = with_stall(cure, 1, |hold| hold.visits = visits);
                return Ok(self.fails(&later, CONFIRMING_TIMES * self.trials)? != Some(false));
            }
        }
        Ok(false)
    }

    /// Whether one of these warps comes to the site, in the CTAs of the case's first stall.
    fn reach(&mut self, case: &Case, warps: u32, site: &Arc<Site>) -> Result<bool, Halt> {
        let visits = Visits { skip: 0, count: 1 };
        let there = Stall { warps, visits, ..case.plan.stalls[0].at(site.clone()) };
        Ok(warps != 0 && self.fails(&with_stalls(case, vec![there]), 1)?.is_some())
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
            let (stall, mut halves) = (&case.plan.stalls[0], Vec::from(on_half_the_visits(&case)));
            if stall.total_ns() > TELLING_NS.into() {
                halves.push(with_stall(&case, 0, |it| it.set_length(stall.ns / 2)));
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

    /// From now on a case fails if it does so over half as often as this one. Says whether this one does
    /// so often enough for that.
    fn go_by_rate_of(&mut self, case: &Case) -> Result<bool, Halt> {
        let mut rate = Rate::default();
        while rate.hits < MEASURED_HITS && rate.trials < MEASURED_TRIALS {
            rate.record((self.trial)(case).ok_or(Halt)?.has_failed);
        }
        (self.trials, self.tolerance) =
            ((TELLING_HITS / rate.estimate()) as u32, rate.estimate() / 2.0);
        Ok(rate.hits == MEASURED_HITS)
    }
}

fn on_half_the_visits(case: &Case) -> [Case; 2] {
    let Visits { skip, count } = case.plan.stalls[0].visits;
    let (skips, count) = ([skip, skip.saturating_add(count / 2)], count.div_ceil(2));
    skips.map(|skip| with_stall(case, 0, |it| it.visits = Visits { skip, count }))
}

/// Cases of one stall that make the same warps late, the plainest first. A stall may pass before the very
/// store that it has made late: moved out of a loop it loses its delay or its visit, and of several warps
/// that sleep before a load, one may only have missed the others' tick.
fn forms_of(case: &Case) -> Vec<Case> {
    let mut forms = Vec::new();
    for stall in &case.plan.stalls {
        let alone = with_stalls(case, vec![stall.clone()]);
        let at_once = with_stall(&alone, 0, |it| {
            it.visits = Visits { skip: 0, count: 1 };
            it.set_length((2 * stall.total_ns()) as u32);
        });
        let from_the_start = with_stall(&alone, 0, |it| {
            it.set_length(2 * stall.ns);
            it.cover_visits(stall.visits.skip.saturating_add(stall.visits.count));
        });
        let warps = (0..u32::BITS).map(|warp| 1 << warp).filter(|warp| stall.warps & warp != 0);
        forms.extend(warps.map(|warp| with_stall(&at_once, 0, |it| it.warps = warp)));
        forms.extend([at_once, from_the_start, alone]);
    }
    forms.dedup();
    forms
}
