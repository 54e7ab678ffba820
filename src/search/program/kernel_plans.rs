//! A run's plan, as it reaches the launches and CTAs of one kernel.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use arbitrary::Unstructured;

use super::recorded::{RecordedKernel, RecordedPlan};
use super::{Experiment, Kernel, MAX_ROWS, RunPlan, Stalls};
use crate::case::{Plan, Stall};
use crate::search::Learner;
use crate::search::dealer::{self, Dealer, Hand};
use crate::search::draws::Draw;

/// A program's launches are further apart than a worker's, so its sweep has longer stalls.
const SWEEP_NS: RangeInclusive<u32> = 2_000..=50_000;
/// The latest launches of a kernel whose experiments are kept as suspects of a failed run.
const REMEMBERED_LAUNCHES: u32 = 256;

enum Source {
    Drawn(Box<Dealer>),
    Recorded(RecordedKernel),
    Among(Vec<Experiment>),
    Exactly(Vec<Stall<usize>>),
}

/// A run's plans for one kernel. A CTA has the row of its linear index, modulo `rows`.
pub struct KernelPlans {
    pub kernel: Arc<Kernel>,
    pub launches: Range<u32>,
    pub rows: u32,
    seed: u64,
    source: Source,
}

impl RunPlan {
    /// `ctas` and `warps` are the most that the kernel has been seen to have.
    pub fn for_kernel(
        &self,
        kernel: &Arc<Kernel>,
        ctas: u32,
        warps: u32,
        so_far: &Learner,
    ) -> KernelPlans {
        let salt =
            kernel.symbol.bytes().fold(0_u64, |salt, byte| salt.rotate_left(7) ^ u64::from(byte));
        let (seed, warps) = (self.seed ^ salt, warps.clamp(1, 32));
        let rows = ctas.min((kernel.sites.len() as u32).saturating_mul(warps)).clamp(1, MAX_ROWS);
        let ours = |experiment: &Experiment| Arc::ptr_eq(&experiment.kernel, kernel);
        let source = match &self.stalls {
            &Stalls::Drawn { with_pairs, shortest_ns, spares_failed } => {
                let mut targets = so_far.targets(kernel.sites.len(), warps, None, seed);
                // A slow command may get one run, and launch this kernel once in it. That launch
                // goes to as many sites as it can, since most may be in code that it skips.
                let starts_with_sweep = so_far.has_tried_nothing();
                if starts_with_sweep {
                    targets.let_sites_take_turns();
                }
                let is_spared = spares_failed && !so_far.avoided.is_empty();
                let sweep_ns = SWEEP_NS;
                let dealer = Dealer {
                    targets,
                    warps,
                    rows,
                    with_pairs,
                    shortest_ns,
                    sweep_ns,
                    starts_with_sweep,
                    seed,
                };
                (!is_spared && !dealer.targets.pairs.is_empty())
                    .then_some(Source::Drawn(dealer.into()))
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
            Source::Exactly(stalls) => Plan::rows_for_any_grid(stalls),
            _ => rows,
        };
        let (kernel, launches) = (kernel.clone(), self.launches.clone());
        KernelPlans { kernel, launches, rows: rows.clamp(1, MAX_ROWS), seed, source }
    }
}

impl KernelPlans {
    pub fn has_stalls(&self) -> bool {
        !matches!(&self.source, Source::Exactly(stalls) if stalls.is_empty())
    }

    pub fn deal(&self, launch: u32) -> Hand {
        match &self.source {
            Source::Drawn(dealer) => dealer.deal(launch),
            Source::Recorded(recorded) => recorded.deal(launch),
            Source::Among(experiments) => {
                let bytes = dealer::launch_bytes(self.seed, launch, self.rows);
                let mut bytes = Unstructured::new(&bytes);
                // A stall before a grid-wide barrier hides another CTA's stall after it.
                let only = bytes.one_in(2).then(|| bytes.one_of(experiments).stalls[0].site);
                let is_dealt = |it: &&Experiment| only.is_none_or(|site| it.stalls[0].site == site);
                let dealt = Vec::from_iter(experiments.iter().filter(is_dealt));
                let any = |bytes: &mut Unstructured| bytes.one_of(&dealt).stalls.clone();
                dealer::to_some_rows(self.rows, &mut bytes, any)
            }
            Source::Exactly(stalls) => {
                let of_row = |row| {
                    let picked = stalls.iter().filter(move |stall| stall.ctas.contains(row));
                    picked.map(move |stall| (row, stall.clone()))
                };
                (0..self.rows).flat_map(of_row).collect()
            }
        }
    }

    /// What this CTA was given in this launch.
    pub fn experiment(&self, launch: u32, cta: u32) -> Option<Experiment> {
        let ours = self.deal(launch).into_iter().filter(|(row, _)| *row == cta % self.rows);
        let stalls: Vec<_> = ours.map(|(_, stall)| stall).collect();
        (!stalls.is_empty()).then(|| Experiment { kernel: self.kernel.clone(), stalls })
    }

    /// The experiments of the latest launches, of `started` in all, each with its launch.
    pub fn experiments(&self, started: u32) -> Vec<(u32, Experiment)> {
        let of_launch = |launch| {
            let dealt = self.deal(launch);
            let rows = dealt.chunk_by(|a, b| a.0 == b.0).map(|row| Experiment {
                kernel: self.kernel.clone(),
                stalls: row.iter().map(|(_, stall)| stall.clone()).collect(),
            });
            rows.map(|experiment| (launch, experiment)).collect::<Vec<_>>()
        };
        (started.saturating_sub(REMEMBERED_LAUNCHES)..started).flat_map(of_launch).collect()
    }
}

impl RecordedPlan {
    /// Each comes with the number of its kernel's launches that started.
    pub fn of(kernels: &[(&KernelPlans, u32)]) -> RecordedPlan {
        let record = |&(plans, started): &(&KernelPlans, u32)| {
            let deal = |launch| plans.deal(launch);
            RecordedKernel::new(&plans.kernel, plans.rows, started, kernels.len(), deal)
        };
        RecordedPlan::new(kernels.iter().map(record).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::case::{Pick, Site, Visits};
    use crate::search::Cell;
    use crate::search::dealer::everywhere;

    #[test]
    fn every_launch_has_its_own_plan_and_a_few_sweep_every_site_and_warp() {
        let dealer = RunPlan::drawn(5, 9, true, Stall::MIN_NS).for_kernel(
            &Kernel::example("k", 30),
            500,
            8,
            &Learner::default(),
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

    #[test]
    fn a_kernel_that_is_launched_once_has_each_site_stalled_in_its_first_run() {
        let kernel = Kernel::example("k", 6);
        for seed in 0..100 {
            let plan = RunPlan::drawn(seed, 0, true, 500);
            let dealt = plan.for_kernel(&kernel, 6, 8, &Learner::default()).deal(0);
            let on_first_visit = dealt.iter().filter(|(_, stall)| stall.visits.skip == 0);
            let sites: HashSet<_> = on_first_visit.map(|(_, stall)| stall.site).collect();
            assert_eq!(sites.len(), 6, "seed {seed}");
        }
    }

    #[test]
    fn a_kernel_that_is_launched_once_gets_the_other_turns_in_later_runs() {
        let (kernel, mut coverage) = (Kernel::example("k", 6), Learner::default());
        let runs = Vec::from_iter((0..20).map(|run| {
            let plans = RunPlan::drawn(1, run, true, 500).for_kernel(&kernel, 64, 8, &coverage);
            let stalls = Vec::from_iter(plans.deal(0).into_iter().map(|(_, stall)| stall));
            coverage.learn(stalls.iter().filter_map(Cell::of).map(|cell| (cell, true)));
            stalls
        }));
        let has_one_site = |run: &[Stall<usize>]| run.iter().all(|it| it.site == run[0].site);
        assert!(runs.iter().any(|run| run.len() > 1 && has_one_site(run)));
        assert!(
            runs.iter().any(|run| !has_one_site(run) && run.iter().any(|it| it.visits.skip > 0))
        );
    }

    /// One CTA of 32 warps, launched 30 times a run. Each site is reached by four of the warps.
    #[test]
    fn short_runs_cover_every_pair_between_them_and_then_stall_those_that_are_reached() {
        let (kernel, mut coverage) = (Kernel::example("k", 8), Learner::default());
        let reaches = |site: usize| 0xf << (4 * site);
        let mut wasted = Vec::new();
        for run in 0..60 {
            let dealer = RunPlan::drawn(3, run, true, 500).for_kernel(&kernel, 1, 32, &coverage);
            let stalls: Vec<_> = (0..30).flat_map(|it| dealer.deal(it)).map(|it| it.1).collect();
            let fired = |cell: Cell| (cell, reaches(cell.pair.site) >> cell.pair.warp & 1 == 1);
            coverage.learn(stalls.iter().filter_map(Cell::of).map(fired));
            assert!(run < 17 || coverage.stalled() == 32, "{} in run {run}", coverage.stalled());
            wasted.push(stalls.iter().filter(|it| it.warps & reaches(it.site) == 0).count());
        }
        assert_eq!(coverage.open(8, 32), 0);
        let [early, late] = [&wasted[..10], &wasted[50..]].map(|it| it.iter().sum::<usize>());
        assert!(early > 200 && late < 140, "{wasted:?}");
    }

    #[test]
    fn an_avoided_site_gets_no_stall_and_its_kernel_can_be_spared() {
        let (kernel, mut coverage) = (Kernel::example("k", 3), Learner::default());
        let mut plan = RunPlan::drawn(1, 9, true, 500);
        coverage.avoided.insert(1);
        let dealer = plan.for_kernel(&kernel, 64, 4, &coverage);
        let sites: HashSet<_> =
            (0..99).flat_map(|it| dealer.deal(it)).map(|it| it.1.site).collect();
        assert_eq!(sites, [0, 2].into());
        plan.stalls = Stalls::Drawn { with_pairs: true, shortest_ns: 500, spares_failed: true };
        assert!(!plan.for_kernel(&kernel, 64, 4, &coverage).has_stalls());
        assert!(plan.for_kernel(&kernel, 64, 4, &Learner::default()).has_stalls());
    }

    #[test]
    fn among_a_failed_runs_experiments_each_site_also_gets_launches_to_itself() {
        let kernel = Kernel::example("k", 4);
        let stalls = |site| vec![everywhere(site, 1, Visits { skip: 0, count: 1 }, 900)];
        let all = (0..4).map(|site| Experiment { kernel: kernel.clone(), stalls: stalls(site) });
        let plan = RunPlan::of(Stalls::Among(all.collect()), 1);
        let plans = plan.for_kernel(&kernel, 64, 8, &Learner::default());
        let sites = |launch| HashSet::from_iter(plans.deal(launch).iter().map(|it| it.1.site));
        let launches: Vec<HashSet<usize>> = (0..60).map(sites).collect();
        assert!((0..4).all(|site| launches.contains(&[site].into())));
        assert!(launches.contains(&(0..4).collect()));
    }

    #[test]
    fn a_stored_stall_finds_its_line_after_a_move_and_only_in_its_kernel() {
        let site = Site::example("bar.sync", 90, "sync(3);").into();
        let odd = Pick { first: 1, every: 2 };
        let stall = Stall { ctas: odd, ..everywhere(0, 2, Visits { skip: 0, count: 1 }, 900) };
        let stalls = Stalls::Stored { symbol: "k".into(), stalls: vec![stall.at(site)] };
        let dealer = |symbol, sites| {
            RunPlan::of(stalls.clone(), 1).for_kernel(
                &Kernel::example(symbol, sites),
                99,
                4,
                &Learner::default(),
            )
        };
        assert_eq!((dealer("k", 5).rows, dealer("k", 5).deal(0)), (2, vec![(1, stall.at(2))]));
        assert!(!dealer("other", 5).has_stalls() && !dealer("k", 2).has_stalls());
    }

    #[test]
    fn stalls_of_every_second_and_every_third_cta_each_keep_their_own() {
        let kernel = Kernel::example("k", 4);
        let stall = |every: u32| Stall {
            ctas: Pick { first: 0, every },
            ..everywhere(every as usize, 1, Visits { skip: 0, count: 1 }, 900)
        };
        let experiment = Experiment { kernel: kernel.clone(), stalls: vec![stall(2), stall(3)] };
        let plans = RunPlan::of(Stalls::Exactly(experiment), 1);
        let plans = plans.for_kernel(&kernel, 99, 4, &Learner::default());
        for cta in 0..99 {
            let given = plans.experiment(0, cta).map_or(Vec::new(), |it| it.stalls);
            let due = [2, 3].into_iter().filter(|every| cta % every == 0).map(stall);
            assert_eq!(given, Vec::from_iter(due), "CTA {cta}");
        }
    }
}
