//! Deals a run's plan to the launches and CTAs of one kernel.

use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;

use super::coverage::{Pair, PairCoverage, Targets};
use super::recorded::RecordedKernel;
use super::{Experiment, Kernel, MAX_ROWS, RunPlan, Stalls, everywhere};
use crate::case::{Stall, Visits};
use crate::search::plans::{random_warps, visits_of};
use crate::workload::log_uniform;

/// A program's launches are further apart than a worker's, so its sweep has longer stalls.
const SWEEP_NS: (u32, u32) = (2_000, 50_000);
/// The latest launches of a kernel whose experiments are kept as suspects of a failed run.
const REMEMBERED_LAUNCHES: u32 = 256;

/// What the CTAs of one launch are given.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    /// The next (site, warp) pairs.
    Sweep,
    /// One site for all, since a stall of one CTA before a grid-wide barrier hides another's after it.
    OneSite,
    Random,
}

const TURNS: &[Turn] = &[Turn::Sweep, Turn::OneSite, Turn::Random];
const TURNS_WITH_UNTRIED_PAIRS: &[Turn] = &[Turn::Sweep, Turn::OneSite, Turn::Sweep, Turn::Random];

enum Source {
    Drawn(Drawing),
    Recorded(RecordedKernel),
    Among(Vec<Experiment>),
    Exactly(Vec<Stall<usize>>),
}

struct Drawing {
    targets: Targets,
    warps: u32,
    with_pairs: bool,
    shortest_ns: u32,
}

/// A run's plans for one kernel. A CTA has the row of its linear index, modulo `rows`.
pub struct Dealer {
    pub kernel: Arc<Kernel>,
    pub launches: Range<u32>,
    pub rows: u32,
    seed: u64,
    source: Source,
}

impl RunPlan {
    /// `ctas` and `warps` are the most that the kernel has been seen to have.
    pub fn dealer(
        &self,
        kernel: &Arc<Kernel>,
        ctas: u32,
        warps: u32,
        so_far: &PairCoverage,
    ) -> Dealer {
        let salt =
            kernel.symbol.bytes().fold(0_u64, |salt, byte| salt.rotate_left(7) ^ u64::from(byte));
        let (seed, warps) = (self.seed ^ salt, warps.clamp(1, 32));
        let ours = |experiment: &Experiment| Arc::ptr_eq(&experiment.kernel, kernel);
        let source = match &self.stalls {
            &Stalls::Drawn { with_pairs, shortest_ns, spares_failed } => {
                let targets = so_far.targets(kernel.sites.len(), warps, &mut Rng::with_seed(seed));
                let is_spared = spares_failed && !so_far.avoided.is_empty();
                (!is_spared && !targets.pairs.is_empty()).then_some(Source::Drawn(Drawing {
                    targets,
                    warps,
                    with_pairs,
                    shortest_ns,
                }))
            }
            Stalls::Recorded(plan) => plan.of_kernel(kernel).cloned().map(Source::Recorded),
            Stalls::Among(all) => {
                let experiments: Vec<_> = all.iter().filter(|it| ours(it)).cloned().collect();
                (!experiments.is_empty()).then_some(Source::Among(experiments))
            }
            Stalls::Exactly(one) if ours(one) => Some(Source::Exactly(one.stalls.clone())),
            Stalls::Stored { symbol, stalls } if *symbol == kernel.symbol => {
                let sites = kernel.sites.iter().map(|site| &**site);
                let found = |stall: &Stall| Some(stall.at(stall.site.find_in(sites.clone())?));
                stalls.iter().map(found).collect::<Option<_>>().map(Source::Exactly)
            }
            _ => None,
        };
        let source = source.unwrap_or(Source::Exactly(Vec::new()));
        let rows = match &source {
            Source::Recorded(recorded) => recorded.rows,
            Source::Exactly(stalls) => {
                stalls.iter().map(|stall| stall.ctas.every).max().unwrap_or(1)
            }
            _ => ctas.min((kernel.sites.len() as u32).saturating_mul(warps)),
        };
        let (kernel, launches) = (kernel.clone(), self.launches.clone());
        Dealer { kernel, launches, rows: rows.clamp(1, MAX_ROWS), seed, source }
    }
}

impl Dealer {
    pub fn has_stalls(&self) -> bool {
        !matches!(&self.source, Source::Exactly(stalls) if stalls.is_empty())
    }

    /// The stalls of one launch, each with its row, in the order of the rows.
    pub fn deal(&self, launch: u32) -> Vec<(u32, Stall<usize>)> {
        let rng =
            &mut Rng::with_seed(self.seed ^ u64::from(launch).wrapping_mul(0xd134_2543_de82_ef95));
        match &self.source {
            Source::Drawn(drawing) => self.draw(drawing, launch, rng),
            Source::Recorded(recorded) => recorded.deal(launch),
            Source::Among(experiments) => self.to_some_rows(rng, |rng| {
                rng.choice(experiments).map(|one| one.stalls.clone()).unwrap_or_default()
            }),
            Source::Exactly(stalls) => {
                let of_row = |row| {
                    let picked = stalls.iter().filter(move |stall| stall.ctas.contains(row));
                    picked.map(move |stall| (row, stall.clone()))
                };
                (0..self.rows).flat_map(of_row).collect()
            }
        }
    }

    /// Races between CTAs need some that run ahead freely, so half of the launches leave half out.
    fn to_some_rows(
        &self,
        rng: &mut Rng,
        stalls: impl Fn(&mut Rng) -> Vec<Stall<usize>>,
    ) -> Vec<(u32, Stall<usize>)> {
        let (half_free, mut dealt) = (self.rows > 1 && rng.bool(), Vec::new());
        for row in 0..self.rows {
            if !(half_free && rng.bool()) {
                dealt.extend(stalls(rng).into_iter().map(|stall| (row, stall)));
            }
        }
        dealt
    }

    fn draw(&self, drawing: &Drawing, launch: u32, rng: &mut Rng) -> Vec<(u32, Stall<usize>)> {
        let Targets { pairs, sites, has_untried } = &drawing.targets;
        let turns = if *has_untried { TURNS_WITH_UNTRIED_PAIRS } else { TURNS };
        // A command with one launch must get every turn, so each run starts at another.
        let first = self.seed as usize % turns.len();
        let turn = turns[(first + launch as usize) % turns.len()];
        let count = |part: &[Turn]| part.iter().filter(|&&other| other == turn).count();
        let before =
            |at: usize| at / turns.len() * count(turns) + count(&turns[..at % turns.len()]);
        let round = before(first + launch as usize) - before(first);
        // A launch lasts as long as its longest stall, so its stalls are of one scale.
        let (low, high) =
            if turn == Turn::Random { (2 * drawing.shortest_ns, Stall::MAX_NS) } else { SWEEP_NS };
        let scale = log_uniform(rng, low, high);
        if turn == Turn::Sweep {
            let swept = |row: u32| {
                let at = round * self.rows as usize + row as usize;
                let Pair { site, warp } = pairs[at % pairs.len()];
                (row, everywhere(site, 1 << warp, Visits { skip: 0, count: 4 }, scale))
            };
            return (0..self.rows).map(swept).collect();
        }
        let one_site = (turn == Turn::OneSite).then(|| (self.seed >> 8) as u16 as usize + round);
        let random = |rng: &mut Rng| {
            let (site, reached) = sites[one_site.unwrap_or_else(|| rng.usize(..)) % sites.len()];
            let mut warps = random_warps(rng, drawing.warps);
            while warps & reached == 0 {
                warps = random_warps(rng, drawing.warps);
            }
            let ns = rng.u32(scale / 2..=scale);
            everywhere(site, warps, visits_of(ns, rng), ns)
        };
        self.to_some_rows(rng, |rng| {
            let count = 1 + usize::from(drawing.with_pairs && rng.u32(..4) == 0);
            (0..count).map(|_| random(rng)).collect()
        })
    }

    /// What this CTA was given in this launch.
    pub fn experiment(&self, launch: u32, cta: u32) -> Option<Experiment> {
        let ours = self.deal(launch).into_iter().filter(|(row, _)| *row == cta % self.rows);
        let stalls: Vec<_> = ours.map(|(_, stall)| stall).collect();
        (!stalls.is_empty()).then(|| Experiment { kernel: self.kernel.clone(), stalls })
    }

    /// The experiments of the latest launches, of `started` in all.
    pub fn experiments(&self, started: u32) -> Vec<Experiment> {
        let of_launch = |launch| {
            let dealt = self.deal(launch);
            let rows = dealt.chunk_by(|a, b| a.0 == b.0).map(|row| Experiment {
                kernel: self.kernel.clone(),
                stalls: row.iter().map(|(_, stall)| stall.clone()).collect(),
            });
            rows.collect::<Vec<_>>()
        };
        (started.saturating_sub(REMEMBERED_LAUNCHES)..started).flat_map(of_launch).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::case::{Pick, Site};

    #[test]
    fn every_launch_has_its_own_plan_and_a_few_sweep_every_site_and_warp() {
        let dealer = RunPlan::drawn(5, 9, true, Stall::MIN_NS).dealer(
            &Kernel::example("k", 30),
            500,
            8,
            &PairCoverage::default(),
        );
        let plans: Vec<_> = (0..2000).map(|launch| dealer.deal(launch)).collect();
        // Two sweeps of the same pairs may draw the same length.
        assert!(plans.iter().map(|plan| format!("{plan:?}")).collect::<HashSet<_>>().len() > 1990);
        assert_eq!(plans[7], dealer.deal(7));
        let early = plans[..15].iter().flatten().filter(|(_, stall)| stall.lone_warp() != 0);
        let cells: HashSet<_> = early.map(|(_, stall)| (stall.site, stall.warps)).collect();
        assert_eq!(cells.len(), 30 * 8);
        let lone =
            plans[..124].iter().filter(|plan| plan.iter().all(|it| it.1.site == plan[0].1.site));
        assert_eq!(lone.map(|plan| plan[0].1.site).collect::<HashSet<_>>().len(), 30);
        assert!(plans.iter().flatten().all(|(_, stall)| stall.total_ns() <= Stall::MAX_TOTAL_NS));
    }

    /// One CTA of 32 warps, launched 30 times a run. Each site is reached by four of the warps.
    #[test]
    fn short_runs_cover_every_pair_between_them_and_then_stall_those_that_are_reached() {
        let (kernel, mut coverage) = (Kernel::example("k", 8), PairCoverage::default());
        let reaches = |site: usize| 0xf << (4 * site);
        let mut wasted = Vec::new();
        for run in 0..60 {
            let dealer = RunPlan::drawn(3, run, true, 500).dealer(&kernel, 1, 32, &coverage);
            let stalls: Vec<_> = (0..30).flat_map(|it| dealer.deal(it)).map(|it| it.1).collect();
            let lone = stalls.iter().filter(|it| it.lone_warp() != 0 && it.visits.skip == 0);
            let pairs = lone.map(|it| Pair { site: it.site, warp: it.warps.trailing_zeros() });
            for pair in pairs.collect::<HashSet<_>>() {
                coverage.record(pair, reaches(pair.site) >> pair.warp & 1 == 1);
            }
            assert!(run < 17 || coverage.stalled() == 32, "{} in run {run}", coverage.stalled());
            wasted.push(stalls.iter().filter(|it| it.warps & reaches(it.site) == 0).count());
        }
        assert_eq!(coverage.open(8, 32), 0);
        let [early, late] = [&wasted[..10], &wasted[50..]].map(|it| it.iter().sum::<usize>());
        assert!(early > 200 && late < 140, "{wasted:?}");
    }

    #[test]
    fn an_avoided_site_gets_no_stall_and_its_kernel_can_be_spared() {
        let (kernel, mut coverage) = (Kernel::example("k", 3), PairCoverage::default());
        let mut plan = RunPlan::drawn(1, 9, true, 500);
        coverage.avoided.insert(1);
        let dealer = plan.dealer(&kernel, 64, 4, &coverage);
        let sites: HashSet<_> =
            (0..99).flat_map(|it| dealer.deal(it)).map(|it| it.1.site).collect();
        assert_eq!(sites, [0, 2].into());
        plan.stalls = Stalls::Drawn { with_pairs: true, shortest_ns: 500, spares_failed: true };
        assert!(!plan.dealer(&kernel, 64, 4, &coverage).has_stalls());
        assert!(plan.dealer(&kernel, 64, 4, &PairCoverage::default()).has_stalls());
    }

    #[test]
    fn a_stored_stall_finds_its_line_after_a_move_and_only_in_its_kernel() {
        let site = Site::example("bar.sync", 90, "sync(3);").into();
        let odd = Pick { first: 1, every: 2 };
        let stall = Stall { ctas: odd, ..everywhere(0, 2, Visits { skip: 0, count: 1 }, 900) };
        let stalls = Stalls::Stored { symbol: "k".into(), stalls: vec![stall.at(site)] };
        let dealer = |symbol, sites| {
            RunPlan::of(stalls.clone(), 1).dealer(
                &Kernel::example(symbol, sites),
                99,
                4,
                &PairCoverage::default(),
            )
        };
        assert_eq!((dealer("k", 5).rows, dealer("k", 5).deal(0)), (2, vec![(1, stall.at(2))]));
        assert!(!dealer("other", 5).has_stalls() && !dealer("k", 2).has_stalls());
    }
}
