//! Names both sides of a race. The last site at which the stall still fails is the access that came late.
//! The last site at which holding back all other warps cures that is the access that overtook it.

mod scatter;

use std::sync::Arc;

use super::candidates::{with_stall, with_stalls};
use super::series::Halt;
use super::statistics::trials_to_see;
use crate::case::{Case, Operation, Pick, Site, Stall, Visits};
use crate::finding::{Overtaker, Sides};
use crate::verdict::Rate;

/// With the stall in one CTA, its own warp of the other CTAs can be held back too.
const LONE_CTAS: usize = 8;
/// `nanosleep` gives anything up to twice of what is asked.
const HOLDING_TIMES: u32 = 8;
const MAX_TRIALS: u32 = 40;
/// A cure that is reported must hold for so many times the trials that found it.
const CONFIRMING_TIMES: u32 = 7;
/// Uneven sleeps end a cure now and then, but the access that overtakes ends it so many times in a row.
const ENDING_TIMES: u32 = 4;

/// What one trial showed.
pub struct Seen {
    pub has_failed: bool,
    /// The indexes of the stalls that fired.
    pub fired: Vec<usize>,
}

pub struct SideSearch<'a> {
    /// In the order of the code.
    sites: &'a [Arc<Site>],
    /// `None` once it gives up.
    trial: &'a mut dyn FnMut(&Case) -> Option<Seen>,
    /// A case that passes so many has lost the failure.
    trials: u32,
    /// The share of its trials that may fail once a hold has cured a case.
    tolerance: f64,
}

struct LateAccess {
    /// Its one stall is at that access.
    case: Case,
    at: usize,
    /// The sites from the first stall's on at which it fails.
    failing: Vec<usize>,
    /// Further on it passes. Otherwise any delay of its CTA fails, and `at` is only the last store.
    has_an_end: bool,
}

impl<'a> SideSearch<'a> {
    /// `rate` is that of the minimal case.
    pub fn new(
        rate: Rate,
        sites: &'a [Arc<Site>],
        trial: &'a mut dyn FnMut(&Case) -> Option<Seen>,
    ) -> Self {
        let trials = trials_to_see(rate.interval().0, 0.01).clamp(3, MAX_TRIALS);
        SideSearch { sites, trial, trials, tolerance: 0.0 }
    }

    /// As much as the trials show before they end. `warps` are those of a CTA.
    pub fn sides(mut self, minimal: &Case, warps: u32) -> Option<Sides> {
        let late = self.late_access(minimal).ok()??;
        let overtaker = self.overtaker(&late, warps).ok().flatten();
        let late =
            (late.has_an_end || overtaker.is_some()).then(|| late.case.plan.stalls[0].clone())?;
        Some(Sides { late, overtaker, excerpt: Vec::new() })
    }

    /// `None` if its last stall is never reached.
    fn fails(&mut self, case: &Case, trials: u32) -> Result<Option<bool>, Halt> {
        self.fails_more_than(case, (self.tolerance * f64::from(trials)) as u32, trials)
    }

    fn fails_more_than(
        &mut self,
        case: &Case,
        times: u32,
        trials: u32,
    ) -> Result<Option<bool>, Halt> {
        let mut seen = Rate::default();
        while seen.hits <= times && seen.hits + trials - seen.trials > times {
            let Seen { has_failed, fired } = (self.trial)(case).ok_or(Halt)?;
            if !fired.contains(&(case.plan.stalls.len() - 1)) {
                return Ok(None);
            }
            seen.record(has_failed);
        }
        Ok(Some(seen.hits > times))
    }

    fn late_access(&mut self, case: &Case) -> Result<Option<LateAccess>, Halt> {
        let ([stall], sites) = (case.plan.stalls.as_slice(), self.sites) else { return Ok(None) };
        let Some(first) = stall.site.find_in(sites.iter().map(|site| &**site)) else {
            return Ok(None);
        };
        let moved = |at: usize| with_stall(case, 0, |stall| stall.site = sites[at].clone());
        let (mut failing, mut has_an_end) = (vec![first], false);
        // In a loop the code before a site also comes after it.
        for at in (first + 1..sites.len()).chain(0..first) {
            match self.fails(&moved(at), self.trials)? {
                Some(true) => failing.push(at),
                Some(false) => {
                    has_an_end = true;
                    // What follows a barrier may lie in a function that is called there.
                    if failing.iter().any(|&at| sites[at].operation() != Operation::Barrier) {
                        break;
                    }
                }
                None => {}
            }
        }
        let is = |operation| move |at: &usize| sites[*at].operation() == operation;
        let all = failing.iter().copied();
        let late = match has_an_end {
            // A stall at a barrier after an access delays the next round's.
            true => all.clone().rfind(|at| !is(Operation::Barrier)(at)).or(all.last()),
            false => all.filter(is(Operation::Write)).max(),
        };
        Ok(late.map(|at| LateAccess { case: moved(at), at, failing, has_an_end }))
    }

    /// The case as it is unless it always fails with the stall in one of its first CTAs.
    fn in_one_cta(&mut self, case: &Case) -> Result<Case, Halt> {
        for cta in case.plan.stalls[0].ctas.below(u32::MAX).take(LONE_CTAS) {
            let lone = with_stall(case, 0, |stall| stall.ctas = Pick::only(cta));
            // Where it only fails now and then, a few passes would look like a cure.
            let mut hits = 0;
            while hits < 2 * self.trials && self.fails(&lone, 1)? == Some(true) {
                hits += 1;
            }
            if hits == 2 * self.trials {
                return Ok(lone);
            }
        }
        Ok(case.clone())
    }

    /// The case with a second stall that holds the other warps there, and whether it still fails.
    /// `None` if none of them gets there.
    fn held_at(&mut self, case: &Case, at: usize) -> Result<Option<(Case, bool)>, Halt> {
        let stall = &case.plan.stalls[0];
        // The other warps may be a round ahead by then, or have left the loop.
        let count = stall.visits.count.saturating_add(1);
        for skip in [stall.visits.skip].into_iter().chain((stall.visits.skip > 0).then_some(0)) {
            // A warp takes the first stall that names it, so this one is for all but the late warps.
            let (ctas, warps, visits) = (Pick::ALL, u32::MAX, Visits { skip, count });
            let mut hold = Stall { ctas, warps, visits, ..stall.at(self.sites[at].clone()) };
            hold.set_length(stall.ns.saturating_mul(HOLDING_TIMES));
            let held = with_stalls(case, vec![stall.clone(), hold]);
            if let Some(fails) = self.fails(&held, self.trials)? {
                return Ok(Some((held, fails)));
            }
        }
        Ok(None)
    }

    /// A hold can fail by itself, as it does before a scatter's store, whose warps then wake together. It
    /// then says nothing of where the cure ends.
    fn ends_a_cure(&mut self, held: &Case, trials: u32) -> Result<bool, Halt> {
        for _ in 0..ENDING_TIMES {
            if self.fails(held, self.trials)? != Some(true) {
                return Ok(false);
            }
        }
        let alone = with_stalls(held, held.plan.stalls[1..].to_vec());
        self.fails_beyond_chance(&alone, trials).map(|fails| !fails)
    }

    /// Also at a rate that would count as cured, though not at a far lower one.
    fn fails_beyond_chance(&mut self, case: &Case, trials: u32) -> Result<bool, Halt> {
        let by_chance = (self.tolerance / 4.0 * f64::from(trials)) as u32;
        Ok(self.fails_more_than(case, by_chance, trials)? == Some(true))
    }

    /// The cases that are cured at the last site of a stretch, in the order of the code.
    fn cures(&mut self, case: &Case, late: usize) -> Result<Vec<Case>, Halt> {
        let is_global = self.sites[late].is_in_global_memory();
        let (late, trials) = (self.sites[late].operation(), CONFIRMING_TIMES * self.trials);
        let is_an_access = matches!(late, Operation::Read | Operation::Write);
        let conflicts = |held: &Case| can_overtake(held.plan.stalls[1].site.operation(), late);
        let (mut cures, mut last_cure) = (Vec::new(), None);
        for at in 0..self.sites.len() {
            let only_delays = is_an_access && self.sites[at].operation() == Operation::Barrier
                || is_global && self.sites[at].is_in_shared_memory();
            match self.held_at(case, at)? {
                Some((held, false)) if !only_delays => last_cure = Some(held),
                Some((held, true)) => {
                    let Some(cure) = last_cure.take().filter(conflicts) else { continue };
                    let may_go_on = late == Operation::Write && !self.ends_a_cure(&held, trials)?;
                    if !may_go_on && self.fails(&cure, trials)? == Some(false) {
                        cures.push(cure);
                    }
                }
                _ => {}
            }
        }
        if let Some(cure) = last_cure.filter(conflicts) {
            cures.extend((self.fails(&cure, trials)? == Some(false)).then_some(cure));
        }
        Ok(cures)
    }

    /// The last of them to run: in a loop, one that cures in the round after the stall's.
    fn latest(&mut self, mut cures: Vec<Case>) -> Result<Option<Case>, Halt> {
        for cure in cures.iter().rev().filter(|_| cures.len() > 1) {
            let Visits { skip, count } = cure.plan.stalls[0].visits;
            let next_round = Visits { skip: skip.saturating_add(count), count: 1 };
            let later = with_stall(cure, 1, |hold| hold.visits = next_round);
            if self.fails(&later, 2 * self.trials)? == Some(false) {
                return Ok(Some(cure.clone()));
            }
        }
        Ok(cures.pop())
    }

    fn overtaker(&mut self, late: &LateAccess, warps: u32) -> Result<Option<Overtaker>, Halt> {
        let case = self.in_one_cta(&late.case)?;
        let cures = self.cures(&case, late.at)?;
        let Some(mut held) = self.latest(cures)? else { return Ok(None) };
        let mut narrow = |held: &mut Case, change: &dyn Fn(&mut Stall)| {
            let narrower = with_stall(held, 1, change);
            let cures = self.fails(&narrower, 2 * self.trials)? == Some(false);
            *held = if cures { narrower } else { held.clone() };
            Ok(cures)
        };
        let own = case.plan.stalls[0].ctas;
        let is_in_the_same_cta = match own.every {
            0 => Some(narrow(&mut held, &|hold| hold.ctas = own)?),
            _ => None,
        };
        for warp in 0..warps.min(u32::BITS) {
            if narrow(&mut held, &|hold| hold.warps = 1 << warp)? {
                break;
            }
        }
        let (trials, hold) = (CONFIRMING_TIMES * self.trials, &held.plan.stalls[1]);
        let is_sure = self.fails(&held, trials)? == Some(false);
        let (site, warp) =
            (Site::clone(&hold.site), hold.warps.is_power_of_two().then(|| hold.warps.ilog2()));
        Ok(is_sure.then_some(Overtaker { site, warp, is_in_the_same_cta, passed_trials: trials }))
    }
}

/// Two reads do not race, two stores are not known to, and nothing passes a wait by waiting too.
fn can_overtake(other: Operation, late: Operation) -> bool {
    match other {
        Operation::Read | Operation::Other => matches!(late, Operation::Write | Operation::Signal),
        Operation::Write => late != Operation::Write,
        Operation::Signal | Operation::Copy | Operation::Barrier | Operation::Arrival => true,
    }
}

#[cfg(test)]
mod tests;
