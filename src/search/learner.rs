//! Follows up on one variant's trials. The seeded plans show which warps reach which sites; the
//! follow-ups give those the lengths that they have not had, then stall them in pairs, and crowd
//! around any wait that came close to its fuse.

use std::collections::HashMap;
use std::sync::Arc;

use fastrand::Rng;

use super::plans::{deal, visits_of};
use crate::case::{Case, Pick, Plan, Site, Stall, Visits};
use crate::workload::log_uniform;

/// The follow-ups that a variant gets even if the next one is ready.
const OWED: u32 = 24;
/// The follow-ups for each wait that came close to its fuse.
const CLOSE_TRIES: u32 = 4;
/// Sites are numbered in the order of the code, so these many to each side are near a wait.
const NEAR: usize = 4;

/// What one trial showed.
pub struct Lesson<'a> {
    pub case: &'a Case,
    pub ctas: u32,
    /// The indexes of the stalls that fired.
    pub fired: &'a [usize],
    pub close_waits: &'a [Arc<Site>],
}

/// A case, without its plan, on which stalls were seen to fire.
struct Ground {
    case: Case,
    ctas: u32,
}

#[derive(Clone, Default)]
struct Seen {
    /// For each of [`Stall::LENGTHS`], the warps that have slept here alone.
    warps: [u32; Stall::LENGTHS.len()],
    ground: Option<Arc<Ground>>,
    came_close: bool,
}

impl Seen {
    fn reached(&self) -> u32 {
        self.warps.iter().fold(0, |all, warps| all | warps)
    }
}

/// A site by its index, and a warp by its bit.
type Spot = (usize, u32);

pub struct Learner {
    sites: Vec<Arc<Site>>,
    seen: Vec<Seen>,
    /// A wait that came close, on the case where it did.
    leads: Vec<(usize, Arc<Ground>)>,
    owed: u32,
    shortest_ns: u32,
    rng: Rng,
}

impl Learner {
    pub fn new(sites: &[Arc<Site>], shortest_ns: u32, rng: Rng) -> Learner {
        let seen = vec![Seen::default(); sites.len()];
        Learner { sites: sites.to_vec(), seen, leads: Vec::new(), owed: OWED, shortest_ns, rng }
    }

    /// Trials of another variant teach nothing, since none of their sites is one of these.
    pub fn learn(&mut self, Lesson { case, ctas, fired, close_waits }: Lesson) {
        let indexes: HashMap<_, _> = self.sites.iter().map(Arc::as_ptr).zip(0..).collect();
        let mut ground = None;
        for stall in fired.iter().map(|&index| &case.plan.stalls[index]) {
            let Some(&site) = indexes.get(&Arc::as_ptr(&stall.site)) else { return };
            let ground = ground.get_or_insert_with(|| {
                Arc::new(Ground { case: Case { plan: Plan::default(), ..case.clone() }, ctas })
            });
            let seen: &mut Seen = &mut self.seen[site];
            seen.warps[stall.length_class()] |= stall.lone_warp();
            // Any of the shapes that reach a site may be the one that it is followed up on.
            if seen.ground.is_none() || self.rng.u32(..16) == 0 {
                seen.ground = Some(ground.clone());
            }
        }
        let Some(ground) = ground else { return };
        for wait in close_waits {
            if let Some(site) = self.sites.iter().position(|site| site == wait)
                && !std::mem::replace(&mut self.seen[site].came_close, true)
            {
                self.leads.extend((0..CLOSE_TRIES).map(|_| (site, ground.clone())));
            }
        }
    }

    /// `idle` says that the GPU has nothing else to do.
    pub fn follow_up(&mut self, idle: bool) -> Option<Case> {
        let reached = self.spots(Seen::reached);
        if reached.is_empty() {
            return None;
        }
        if let Some((wait, ground)) = self.leads.pop() {
            let near = reached.iter().copied().filter(|(site, _)| site.abs_diff(wait) <= NEAR);
            let near = Some(near.collect::<Vec<_>>()).filter(|near| !near.is_empty());
            let longest = Stall::LENGTHS.len() - 1;
            let open = Default::default();
            return Some(self.plan(&ground, open, &near.unwrap_or(reached), |_| longest));
        }
        if self.owed == 0 && !idle {
            return None;
        }
        self.owed = self.owed.saturating_sub(1);
        let mut open: [Vec<Spot>; Stall::LENGTHS.len()] =
            std::array::from_fn(|class| self.spots(|seen| seen.reached() & !seen.warps[class]));
        open.iter_mut().for_each(|spots| self.rng.shuffle(spots));
        let first = self.rng.usize(..open.len());
        let (site, _) = *open[first].last().unwrap_or(&reached[self.rng.usize(..reached.len())]);
        let ground = self.seen[site].ground.clone()?;
        Some(self.plan(&ground, open, &reached, |launch| (first + launch) % Stall::LENGTHS.len()))
    }

    fn spots(&self, warps_of: impl Fn(&Seen) -> u32) -> Vec<Spot> {
        let of_site = |(site, seen)| {
            let warps = warps_of(seen);
            (0..32)
                .map(|warp| 1 << warp)
                .filter(move |bit| warps & bit != 0)
                .map(move |bit| (site, bit))
        };
        self.seen.iter().enumerate().flat_map(of_site).collect()
    }

    /// Each class of CTAs takes one of the `open` spots of its launches' length, or else a pair.
    fn plan(
        &mut self,
        ground: &Ground,
        mut open: [Vec<Spot>; Stall::LENGTHS.len()],
        paired: &[Spot],
        length_of: impl Fn(usize) -> usize,
    ) -> Case {
        let (launch_classes, cta_classes) = deal(ground.case.conditions.burst, ground.ctas);
        let mut stalls = Vec::new();
        for (index, launches) in launch_classes.into_iter().enumerate() {
            let class = length_of(index);
            for &ctas in &cta_classes {
                if let Some(spot) = open[class].pop() {
                    let stall = self.stall(spot, class, launches, ctas);
                    stalls.push(Stall { visits: Visits { skip: 0, ..stall.visits }, ..stall });
                    continue;
                }
                let [one, other] = [(); 2].map(|()| paired[self.rng.usize(..paired.len())]);
                stalls.push(self.stall(one, class, launches, ctas));
                // A warp takes only its first stall.
                if other.1 != one.1 {
                    stalls.push(self.stall(other, class, launches, ctas));
                }
            }
        }
        Case { plan: Plan { stalls }, data_seed: self.rng.u32(..), ..ground.case.clone() }
    }

    fn stall(&mut self, (site, warps): Spot, class: usize, launches: Pick, ctas: Pick) -> Stall {
        let lengths = &Stall::LENGTHS[class];
        let ns = log_uniform(&mut self.rng, self.shortest_ns.max(*lengths.start()), *lengths.end());
        let visits = visits_of(ns, &mut self.rng);
        Stall { site: self.sites[site].clone(), launches, ctas, warps, visits, ns }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::super::plans::Planner;
    use super::*;
    use crate::case::{Conditions, Params};

    const CTAS: u32 = 100;

    fn sites() -> Vec<Arc<Site>> {
        (0..30).map(|line| Site::example("bar.sync", line, "sync();").into()).collect()
    }

    /// In this kernel warp 8 has the first ten sites to itself, and the others share the rest.
    fn teach(learner: &mut Learner, case: &Case, close_waits: &[Arc<Site>]) -> Vec<Stall> {
        let fires = |stall: &Stall| {
            let site = learner.sites.iter().position(|site| *site == stall.site).unwrap();
            stall.warps & if site < 10 { 1 << 8 } else { 0xff } != 0
        };
        let stalls = &case.plan.stalls;
        let fired: Vec<usize> = (0..stalls.len()).filter(|&index| fires(&stalls[index])).collect();
        learner.learn(Lesson { case, ctas: CTAS, fired: &fired, close_waits });
        fired.iter().map(|&index| stalls[index].clone()).collect()
    }

    fn swept(sites: &[Arc<Site>], close_waits: &[Arc<Site>]) -> (Learner, Vec<Stall>) {
        let (mut learner, mut rng) =
            (Learner::new(sites, Stall::MIN_NS, Rng::with_seed(1)), Rng::with_seed(2));
        let mut planner = Planner::new(sites, Stall::MIN_NS, &mut rng);
        let conditions = Conditions { burst: 16, ..Conditions::default() };
        let case = Case { conditions, ..Case::plain("gemm", Params::default()) };
        let mut fired = Vec::new();
        for _ in 0..2 {
            let case = Case { plan: planner.next(16, CTAS, 9), ..case.clone() };
            fired.extend(teach(&mut learner, &case, close_waits));
        }
        (learner, fired)
    }

    #[test]
    fn follow_ups_cover_every_reachable_cell_and_then_stall_pairs() {
        let (mut learner, mut fired) = swept(&sites(), &[]);
        let mut cases = Vec::new();
        while let Some(case) = learner.follow_up(false) {
            assert_eq!(case.plan.validate(), Ok(()));
            let stalls = teach(&mut learner, &case, &[]);
            assert_eq!(stalls.len(), case.plan.stalls.len(), "no stall is wasted");
            fired.extend(stalls);
            cases.push(case);
        }
        assert_eq!(cases.len(), OWED as usize);
        let cell = |stall: &Stall| (stall.site.clone(), stall.warps, stall.length_class());
        assert_eq!(fired.iter().map(cell).collect::<HashSet<_>>().len(), (10 + 20 * 8) * 4);
        assert!(cases.last().unwrap().plan.pairs().count() > 100);
        assert!(learner.follow_up(true).is_some());
    }

    #[test]
    fn a_close_wait_draws_long_stalls_to_its_neighbours() {
        let sites = sites();
        let (mut learner, _) = swept(&sites, &sites[20..21]);
        for _ in 0..CLOSE_TRIES {
            let stalls = learner.follow_up(false).unwrap().plan.stalls;
            assert!(stalls.iter().all(|stall| sites[16..=24].contains(&stall.site)));
            assert!(stalls.iter().all(|stall| stall.ns > 17_000));
        }
        assert!(learner.leads.is_empty());
    }

    #[test]
    fn another_variants_trials_teach_nothing() {
        let (mut other, _) = swept(&sites(), &[]);
        let case = other.follow_up(false).unwrap();
        let mut learner = Learner::new(&sites(), Stall::MIN_NS, Rng::with_seed(1));
        learner.learn(Lesson { case: &case, ctas: CTAS, fired: &[0, 1], close_waits: &[] });
        assert_eq!(learner.follow_up(true), None);
    }
}
