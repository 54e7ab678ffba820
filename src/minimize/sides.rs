//! Names both sides of a race. The last site at which the stall still fails is the access that came late.
//! The last site at which holding back all other warps cures that is the access that overtook it.
//!
//! That also tells a race from threads that are meant to overwrite each other, as in a scatter with
//! repeated indices: in a race one of the two is no store.

use std::sync::Arc;

use super::candidates::{set_length, with_stall, with_stalls};
use super::statistics::trials_to_see;
use super::trials::Halt;
use crate::case::{Case, Operation, Pick, Site, Stall, Visits};
use crate::finding::{Overtaker, Sides};
use crate::verdict::Rate;

/// With the stall in one CTA, its own warp of the other CTAs can be held back too.
const LONE_CTAS: usize = 8;
/// `nanosleep` gives from half to twice of what is asked.
const HOLDING_TIMES: u32 = 8;
const MAX_TRIALS: u32 = 40;
/// A cure that is reported must hold for so many times the trials that found it.
const CONFIRMING_TIMES: u32 = 7;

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
        SideSearch { sites, trial, trials }
    }

    /// The sites at which the case's stall only changes which of several stores comes last. There are
    /// none if it shows a race. `None` if the trials end before that is known.
    pub fn overwriting_sites(mut self, minimal: &Case) -> Option<Vec<Arc<Site>>> {
        let sites = self.sites;
        let is_a_store = |at: usize| sites[at].operation() == Operation::Write;
        let Some(late) = self.late_access(minimal).ok()?.filter(|it| is_a_store(it.at)) else {
            return Some(Vec::new());
        };
        let case = self.in_one_cta(&late.case).ok()?;
        let is_a_race = !self.cures(&case, late.at, 1).ok()?.is_empty();
        Some(late.failing.iter().filter(|_| !is_a_race).map(|&at| sites[at].clone()).collect())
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
        for _ in 0..trials {
            let seen = (self.trial)(case).ok_or(Halt)?;
            if !seen.fired.contains(&(case.plan.stalls.len() - 1)) {
                return Ok(None);
            } else if seen.has_failed {
                return Ok(Some(true));
            }
        }
        Ok(Some(false))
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
            set_length(&mut hold, stall.ns.saturating_mul(HOLDING_TIMES));
            let held = with_stalls(case, vec![stall.clone(), hold]);
            if let Some(fails) = self.fails(&held, self.trials)? {
                return Ok(Some((held, fails)));
            }
        }
        Ok(None)
    }

    /// The cases that are cured at the last site of a stretch, `most` at most, in the order of the code.
    fn cures(&mut self, case: &Case, late: usize, most: usize) -> Result<Vec<Case>, Halt> {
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
                    // Sleeps are uneven, so a hold can fail by itself, as it does before a scatter's
                    // store. It then says nothing of where the cure ends.
                    let alone = with_stalls(case, held.plan.stalls[1..].to_vec());
                    let may_go_on =
                        late == Operation::Write && self.fails(&alone, trials)? == Some(true);
                    if !may_go_on && self.fails(&cure, trials)? == Some(false) {
                        cures.push(cure);
                    }
                }
                _ => {}
            }
            if cures.len() >= most {
                return Ok(cures);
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
        let cures = self.cures(&case, late.at, usize::MAX)?;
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
mod tests {
    use super::*;
    use crate::case::Params;

    /// A kernel with one opcode on each line, in which warp 1 is stalled. No warp reaches a `-`.
    struct Kernel {
        opcodes: &'static str,
        /// The lines at which that stall fails, the minimal case's first.
        failing: &'static [u32],
        /// Those at which holding back warp 2 of this CTA cures it.
        curing: (&'static [u32], u32),
    }

    impl Kernel {
        fn search<T>(&self, ask: impl Fn(SideSearch, &Case) -> T) -> T {
            let site = |(line, opcode)| Site::example(opcode, line, opcode).into();
            let sites: Vec<Arc<Site>> = (0..).zip(self.opcodes.split(' ')).map(site).collect();
            let (launches, ctas, visits) = (Pick::ALL, Pick::ALL, Visits { skip: 0, count: 1 });
            let site = sites[self.failing[0] as usize].clone();
            let stall = Stall { site, launches, ctas, warps: 2, visits, ns: 900 };
            let case = with_stalls(&Case::plain("any", Params::default()), vec![stall]);
            let cures = |hold: &Stall| {
                let holds_it =
                    hold.warps & 4 != 0 && hold.ctas.contains(self.curing.1) && hold.ns > 900;
                holds_it && self.curing.0.contains(&line(&hold.site))
            };
            let mut trial = |case: &Case| {
                let stalls = &case.plan.stalls;
                let fired = (0..stalls.len()).filter(|&at| stalls[at].site.opcode != "-").collect();
                let is_late = self.failing.contains(&line(&stalls[0].site));
                Some(Seen { has_failed: is_late && !stalls.get(1).is_some_and(cures), fired })
            };
            ask(SideSearch::new(Rate { hits: 9, trials: 9 }, &sites, &mut trial), &case)
        }
    }

    fn line(site: &Site) -> u32 {
        site.frames[0].line
    }

    fn overwriting(
        opcodes: &'static str,
        failing: &'static [u32],
        curing: &'static [u32],
    ) -> Vec<u32> {
        let kernel = Kernel { opcodes, failing, curing: (curing, 0) };
        kernel
            .search(|search, case| search.overwriting_sites(case))
            .unwrap()
            .iter()
            .map(|it| line(it))
            .collect()
    }

    /// The lines of the two sides.
    fn sides(
        opcodes: &'static str,
        failing: &'static [u32],
        curing: &'static [u32],
    ) -> Option<(u32, Option<u32>)> {
        let sides = Kernel { opcodes, failing, curing: (curing, 0) }
            .search(|search, case| search.sides(case, 4))?;
        Some((line(&sides.late.site), sides.overtaker.map(|it| line(&it.site))))
    }

    #[test]
    fn stores_that_only_overwrite_each_other_are_no_race() {
        let scatter = "st.shared bar.sync ld.global - ld.shared st.global";
        assert_eq!(overwriting(scatter, &[2, 4, 5], &[]), [2, 4, 5]);
        assert_eq!(overwriting(scatter, &[2, 4, 5], &[2, 4, 5]), [2, 4, 5]);
        assert_eq!(overwriting("STS BAR LDS STG BAR", &[0, 1, 2, 3, 4], &[]), [0, 1, 2, 3, 4]);
    }

    #[test]
    fn a_hold_that_fails_by_itself_ends_no_cure() {
        assert_eq!(overwriting("STS BAR LDS STG", &[2, 3], &[2]), [2, 3]);
    }

    #[test]
    fn a_late_load_and_a_store_that_a_load_overtakes_are_races() {
        assert!(overwriting("STS BAR LDS STG", &[2], &[]).is_empty());
        assert!(overwriting("LDG STS - LDS STG", &[0, 1], &[3]).is_empty());
        assert!(overwriting("LDG STG UTMASTG", &[0, 1], &[2]).is_empty());
    }

    #[test]
    fn each_side_is_the_last_site_of_its_stretch_also_round_a_loop() {
        assert_eq!(sides("LDG STS - LDS STG", &[0, 1], &[3]), Some((1, Some(3))));
        assert_eq!(sides("LDG STS BAR LDS STG", &[3], &[0, 1, 3]), Some((3, Some(1))));
        let ring = "mbarrier.arrive cp.async.bulk mbarrier.try_wait ld.shared";
        assert_eq!(sides(ring, &[2], &[0, 1]), Some((2, Some(1))));
        assert_eq!(sides("bar.sync bar.arrive st.global", &[0], &[1]), Some((0, Some(1))));
    }

    #[test]
    fn of_several_stretches_that_cure_the_last_is_taken_and_no_wait() {
        let semaphore = "st.shared ld.global ld.acquire st.release";
        assert_eq!(sides(semaphore, &[2], &[0, 3]), Some((2, Some(3))));
        let ring = "mbarrier.try_wait bar.sync cp.async.bulk ld.shared";
        assert_eq!(sides(ring, &[0], &[0, 2]), Some((0, Some(2))));
        assert_eq!(sides(ring, &[0], &[0]), Some((0, None)));
    }

    #[test]
    fn the_access_behind_a_barrier_is_found_in_a_function_that_is_called() {
        let kernel_and_function = "barrier.cluster.wait barrier.cluster.arrive st bar.sync ld";
        assert_eq!(sides(kernel_and_function, &[0, 2], &[4]), Some((2, Some(4))));
    }

    #[test]
    fn no_access_to_shared_memory_overtakes_one_to_global_memory() {
        let histogram = "atom.global ld.global st.shared st.global";
        assert_eq!(sides(histogram, &[0], &[1, 2]), Some((0, Some(1))));
    }

    #[test]
    fn less_is_said_where_the_trials_show_less() {
        assert_eq!(sides("STS BAR LDS STG", &[2], &[]), Some((2, None)));
        assert_eq!(sides("LDG STG", &[0, 1], &[]), None);
    }

    #[test]
    fn the_overtaker_is_narrowed_to_its_warp_and_told_to_be_of_another_cta() {
        for (cta, is_the_same) in [(0, true), (5, false)] {
            let kernel = Kernel { opcodes: "STS LDS STG", failing: &[0], curing: (&[1], cta) };
            let found =
                kernel.search(|search, case| search.sides(case, 4)).unwrap().overtaker.unwrap();
            assert_eq!((found.warp, found.is_in_the_same_cta), (Some(2), Some(is_the_same)));
        }
    }
}
