//! Plans for the bursts of one compiled variant. Its launches and CTAs fall into classes, which the
//! dealer takes for launches and rows, so that one burst is hundreds of experiments.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::dealer::Dealer;
use super::draws::derived;
use super::learner::{Cell, Learner, Targets};
use crate::case::{Case, Pick, Plan, Site, Stall};

const EXPERIMENTS: u32 = 192;
const MAX_ROWS: u32 = 24;
const SWEEP_NS: RangeInclusive<u32> = 1_000..=20_000;
/// Once every pair has been dealt, one seeded plan in so many is empty.
const EMPTY_EVERY: u64 = 8;
/// The follow-ups that a variant gets even if the next one is ready.
const OWED: u32 = 24;
/// One trial in so many that reach a site becomes the one that it is followed up on.
const NEW_GROUND_EVERY: u64 = 16;

/// What one trial showed.
pub struct Lesson<'a> {
    pub case: &'a Case,
    /// Its CTAs and warps.
    pub geometry: (u32, u32),
    /// The indexes of the stalls that fired, in order.
    pub fired: &'a [usize],
    pub close_waits: &'a [Arc<Site>],
}

/// A case, without its plan, on which stalls were seen to fire.
struct Ground {
    case: Case,
    geometry: (u32, u32),
}

pub struct Planner {
    sites: Vec<Arc<Site>>,
    learner: Learner,
    /// For each site that has been reached.
    grounds: HashMap<usize, Arc<Ground>>,
    /// For each wait that came close, where it did.
    close_grounds: HashMap<usize, Arc<Ground>>,
    owed: u32,
    shortest_ns: u32,
    seed: u64,
    draws: u64,
}

impl Planner {
    /// `None` with no sites.
    pub fn new(sites: &[Arc<Site>], shortest_ns: u32, seed: u64) -> Option<Planner> {
        let (learner, grounds, close_grounds) = Default::default();
        let (owed, draws, sites) = (OWED, 0, sites.to_vec());
        let planner =
            Planner { sites, learner, grounds, close_grounds, owed, shortest_ns, seed, draws };
        (!planner.sites.is_empty()).then_some(planner)
    }

    fn next_seed(&mut self) -> u64 {
        self.draws += 1;
        derived(self.seed, self.draws)
    }

    /// Before any trial has run, so that it follows from the seed alone.
    pub fn seeded(&mut self, launches: u32, geometry @ (ctas, warps): (u32, u32)) -> Plan {
        let seed = self.next_seed();
        let targets = self.learner.targets(self.sites.len(), warps, None, seed);
        if ctas == 0 || !targets.has_untried && seed.is_multiple_of(EMPTY_EVERY) {
            return Plan::default();
        }
        let stalls = self.deal(targets, launches, geometry);
        self.learner.expect(stalls.iter().filter_map(Cell::of));
        self.plan(&stalls)
    }

    /// Trials of another variant teach nothing, since none of their sites is one of these.
    pub fn learn(&mut self, Lesson { case, geometry, fired, close_waits }: Lesson) {
        let indexes: HashMap<_, _> = self.sites.iter().map(Arc::as_ptr).zip(0..).collect();
        let numbered = |stall: &Stall| Some(stall.at(*indexes.get(&Arc::as_ptr(&stall.site))?));
        let stalls: Option<Vec<Stall<usize>>> = case.plan.stalls.iter().map(numbered).collect();
        let Some(stalls) = stalls.filter(|_| !fired.is_empty()) else { return };
        let cell = |(at, stall)| Some((Cell::of(stall)?, fired.binary_search(&at).is_ok()));
        self.learner.learn(stalls.iter().enumerate().filter_map(cell));

        let case = Case { plan: Plan::default(), ..case.clone() };
        let (ground, seed) = (Arc::new(Ground { case, geometry }), self.next_seed());
        for site in fired.iter().map(|&at| stalls[at].site) {
            let is_due = derived(seed, site as u64).is_multiple_of(NEW_GROUND_EVERY);
            if is_due || !self.grounds.contains_key(&site) {
                self.grounds.insert(site, ground.clone());
            }
        }
        for wait in close_waits {
            if let Some(site) = self.sites.iter().position(|site| site == wait)
                && self.learner.came_close(site)
            {
                self.close_grounds.insert(site, ground.clone());
            }
        }
    }

    /// Some wait is still owed the trials that crowd around it.
    pub fn has_leads(&self) -> bool {
        self.learner.has_leads()
    }

    /// A case that has run, under a plan that goes by all that has been learnt. `idle` says that the
    /// GPU has nothing else to do.
    pub fn follow_up(&mut self, idle: bool) -> Option<Case> {
        let lead = self.learner.take_lead();
        if self.grounds.is_empty() || lead.is_none() && self.owed == 0 && !idle {
            return None;
        }
        self.owed = self.owed.saturating_sub(lead.is_none().into());
        let seed = self.next_seed();
        // The cases of one variant have CTAs of one size, unless some have a second kernel.
        let warps = self.grounds.values().map(|ground| ground.geometry.1).max()?;
        let targets = self.learner.targets(self.sites.len(), warps, lead, seed);
        let mut wanted = targets.lacking.iter().flatten().chain(&targets.pairs);
        let ground = lead.and_then(|wait| self.close_grounds.get(&wait));
        let ground =
            ground.or_else(|| wanted.find_map(|pair| self.grounds.get(&pair.site)))?.clone();
        let stalls = self.deal(targets, ground.case.conditions.burst, (ground.geometry.0, warps));
        Some(Case { plan: self.plan(&stalls), data_seed: seed as u32, ..ground.case.clone() })
    }

    fn deal(
        &mut self,
        targets: Targets,
        burst: u32,
        (ctas, warps): (u32, u32),
    ) -> Vec<Stall<usize>> {
        let rows = ctas.clamp(1, MAX_ROWS);
        let (shortest_ns, seed, classes) =
            (self.shortest_ns, self.next_seed(), burst.min(EXPERIMENTS / rows));
        let dealer = Dealer {
            targets,
            warps,
            rows,
            with_pairs: true,
            shortest_ns,
            sweep_ns: SWEEP_NS,
            starts_with_sweep: false,
            seed,
        };
        let of_class = |first| {
            let launches = Pick { first, every: classes };
            let placed = move |(row, stall)| Stall {
                launches,
                ctas: Pick { first: row, every: rows },
                ..stall
            };
            dealer.deal(first).into_iter().map(placed)
        };
        (0..classes).flat_map(of_class).collect()
    }

    fn plan(&self, stalls: &[Stall<usize>]) -> Plan {
        Plan {
            stalls: stalls.iter().map(|stall| stall.at(self.sites[stall.site].clone())).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::case::{Conditions, Params};

    const GEOMETRY: (u32, u32) = (100, 9);

    fn planner() -> Planner {
        let sites = (0..30).map(|line| Site::example("bar.sync", line, "sync();").into());
        Planner::new(&Vec::from_iter(sites), Stall::MIN_NS, 2).unwrap()
    }

    fn seeded(count: usize, launches: u32, ctas: u32) -> Vec<Plan> {
        let mut planner = planner();
        (0..count).map(|_| planner.seeded(launches, (ctas, 12))).collect()
    }

    #[test]
    fn every_site_and_warp_gets_a_stall_of_its_own_within_twice_the_fewest_plans() {
        for (launches, ctas, plans) in [(16, 500, 4), (8, 1, 90), (1, 3, 240)] {
            let stalls = seeded(plans, launches, ctas).into_iter().flat_map(|plan| plan.stalls);
            let lone = stalls.filter(|stall| stall.lone_warp() != 0 && stall.visits.skip == 0);
            assert_eq!(lone.map(|it| (it.site, it.warps)).collect::<HashSet<_>>().len(), 30 * 12);
        }
    }

    #[test]
    fn plans_mix_warps_warpgroups_and_ctas_over_all_lengths_and_some_launches_have_one_site() {
        let plans = seeded(200, 16, 500);
        assert!(plans.iter().all(|plan| plan.validate().is_ok()));
        assert!(plans.iter().any(|plan| plan.stalls.is_empty()));
        let stalls = || plans.iter().flat_map(|plan| &plan.stalls);
        let counts: HashSet<_> = stalls().map(|stall| stall.warps.count_ones()).collect();
        assert_eq!(counts, [1, 4, 31, 32].into());
        assert!(stalls().any(|stall| stall.ns < 120) && stalls().any(|stall| stall.ns > 90_000));
        assert!(stalls().any(|stall| stall.visits.skip > 8));
        let launches =
            plans.iter().flat_map(|it| it.stalls.chunk_by(|a, b| a.launches == b.launches));
        let lone = launches.filter(|stalls| stalls.iter().all(|it| it.site == stalls[0].site));
        assert_eq!(lone.map(|stalls| &stalls[0].site).collect::<HashSet<_>>().len(), 30);
    }

    /// In this kernel warp 8 has the first ten sites to itself, and the others share the rest.
    fn teach(planner: &mut Planner, case: &Case, close_waits: &[Arc<Site>]) -> Vec<Stall> {
        let fires =
            |it: &Stall| it.warps & if it.site.frames[0].line < 10 { 1 << 8 } else { 0xff } != 0;
        let stalls = &case.plan.stalls;
        let fired: Vec<usize> = (0..stalls.len()).filter(|&index| fires(&stalls[index])).collect();
        planner.learn(Lesson { case, geometry: GEOMETRY, fired: &fired, close_waits });
        fired.iter().map(|&index| stalls[index].clone()).collect()
    }

    fn swept(close_waits: std::ops::Range<usize>) -> (Planner, Vec<Stall>) {
        let mut planner = planner();
        let conditions = Conditions { burst: 16, ..Conditions::default() };
        let case = Case { conditions, ..Case::plain("gemm", Params::default()) };
        let plans = Vec::from_iter((0..16).map(|_| planner.seeded(16, GEOMETRY)));
        let close_waits = planner.sites[close_waits].to_vec();
        let run = |plan| teach(&mut planner, &Case { plan, ..case.clone() }, &close_waits);
        let fired = plans.into_iter().flat_map(run).collect();
        (planner, fired)
    }

    #[test]
    fn follow_ups_cover_every_cell_that_is_reached_and_waste_few_stalls() {
        let (mut planner, mut fired) = swept(0..0);
        let (before, mut planned, mut pairs, mut cases) = (fired.len(), 0, 0, 0);
        while let Some(case) = planner.follow_up(false) {
            assert_eq!(case.plan.validate(), Ok(()));
            fired.extend(teach(&mut planner, &case, &[]));
            (planned, pairs) =
                (planned + case.plan.stalls.len(), pairs + case.plan.pairs().count());
            cases += 1;
        }
        let cell = |stall: &Stall| (stall.site.clone(), stall.warps, stall.length_class());
        let cells: HashSet<_> = fired.iter().filter(|it| it.lone_warp() != 0).map(cell).collect();
        assert_eq!((cases, cells.len()), (OWED, (10 + 20 * 8) * 4));
        assert!(pairs > 300 && 100 * (fired.len() - before) > 85 * planned, "{pairs} {planned}");
        assert!(planner.follow_up(true).is_some());
    }

    #[test]
    fn a_close_wait_draws_long_stalls_to_its_neighbours_for_a_few_trials() {
        let (mut planner, _) = swept(20..21);
        let is_near = |it: &Stall| (16..=24).contains(&it.site.frames[0].line) && it.ns > 8000;
        let crowds =
            [(); 5].map(|()| planner.follow_up(false).unwrap().plan.stalls.iter().all(is_near));
        assert_eq!(crowds, [true, true, true, true, false]);
    }

    #[test]
    fn the_waiters_of_a_close_wait_are_as_late_as_they_can_be_at_several_visits() {
        let stalls = swept(20..21).0.follow_up(false).unwrap().plan.stalls;
        let is_late = |it: &&Stall| it.total_ns() == Stall::MAX_TOTAL_NS;
        let late = stalls.iter().filter(is_late).filter(|it| it.site.frames[0].line == 20);
        let (first, later): (Vec<_>, Vec<_>) = late.partition(|it| it.visits.skip == 0);
        let counts = HashSet::<u16>::from_iter(first.iter().map(|it| it.visits.count));
        assert!(counts.is_superset(&[2, 4, 8].into()), "{counts:?}");
        let skips = HashSet::<u16>::from_iter(later.iter().map(|it| it.visits.skip));
        assert!(skips.len() >= 8 && later.iter().all(|it| it.ns == Stall::MAX_NS), "{skips:?}");
    }

    #[test]
    fn another_variants_trials_teach_nothing() {
        let (case, mut planner) = (swept(0..0).0.follow_up(false).unwrap(), planner());
        planner.learn(Lesson { case: &case, geometry: GEOMETRY, fired: &[0, 1], close_waits: &[] });
        assert_eq!(planner.follow_up(true), None);
    }
}
