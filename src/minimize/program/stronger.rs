//! Shrinking takes a step on a hit or two, so it can end at a stall that only just fails. Once that
//! has been measured, this looks for a plan with the same site and warps that fails more often.

use super::{RunShrinker, ShrunkRun, changed};
use crate::case::Stall;
use crate::minimize::Probe;
use crate::search::program::{Experiment, RunPlan, Stalls};
use crate::verdict::Rate;

/// A case that fails in this share of its runs is left as it is.
const OFTEN_ENOUGH: f64 = 0.8;
/// One that fails in half of its runs gets so many once in 16 tries.
const HITS_IN_A_ROW: u32 = 4;
const LONGER_BY: u32 = 4;

/// `rate` is that of `shrunk`. Costly hits are too few to spend on this.
pub fn strengthen(
    shrunk: &ShrunkRun,
    rate: Rate,
    run: &mut dyn FnMut(&RunPlan) -> Probe,
) -> Option<ShrunkRun> {
    let Stalls::Exactly(weak) = &shrunk.plan.stalls else { return None };
    let is_weak = rate.hits > 0 && rate.estimate() < OFTEN_ENOUGH;
    if !is_weak || !shrunk.complete || shrunk.failure.is_costly() {
        return None;
    }
    let in_every_launch = (shrunk.plan.launches != RunPlan::EVERY_LAUNCH).then(|| weak.clone());
    let (best, failure) = (shrunk.plan.clone(), shrunk.failure.clone());
    let is_known = &|_: &_, _: &_| false;
    let mut shrinker = RunShrinker { run, best, failure, tries: 0, extra_hits: 0, is_known };
    for experiment in in_every_launch.into_iter().chain(stronger_than(weak)) {
        let (stalls, launches) = (Stalls::Exactly(experiment.clone()), RunPlan::EVERY_LAUNCH);
        let plan = RunPlan { stalls, launches, ..shrunk.plan.clone() };
        if shrinker.take(plan, HITS_IN_A_ROW).ok()? {
            let RunShrinker { best: plan, failure, .. } = shrinker;
            return Some(ShrunkRun { plan, failure, complete: true, suspects: vec![experiment] });
        }
    }
    None
}

/// The halves of the grid come before a longer sleep, which would add to the jitter between CTAs.
fn stronger_than(weak: &Experiment) -> Vec<Experiment> {
    let halves = Stall::halves_of_the_grid(&weak.stalls);
    let halves = halves.map(|ctas| changed(weak, |stall| stall.ctas = ctas));
    let longer = |now: &Experiment| {
        let next =
            changed(now, |stall| stall.on_every_visit(Stall::MAX_NS.min(LONGER_BY * stall.ns)));
        (next.stalls != now.stalls).then_some(next)
    };
    halves.chain(std::iter::successors(longer(weak), longer)).collect()
}

#[cfg(test)]
mod tests {
    use super::super::tests::exit_status;
    use super::*;
    use crate::case::{Pick, Visits};
    use crate::search::program::Kernel;
    use crate::verdict::{Failure, Fault};

    const HALF: Rate = Rate { hits: 7, trials: 14 };

    fn in_launch_zero(failure: Failure) -> ShrunkRun {
        let (launches, ctas, visits) = (Pick::ALL, Pick::ALL, Visits { skip: 0, count: 12 });
        let stalls = vec![Stall { site: 2, launches, ctas, warps: 1, visits, ns: 16_000 }];
        let experiment = Experiment { kernel: Kernel::example("k", 4), stalls };
        let plan =
            RunPlan { launches: 0..1, ..RunPlan::of(Stalls::Exactly(experiment.clone()), 1) };
        ShrunkRun { plan, failure, complete: true, suspects: vec![experiment] }
    }

    /// The program fails in every run with a stall that `is_strong`, and else in every second one.
    fn strengthened(is_strong: fn(&Stall<usize>) -> bool) -> Option<(Pick, u32)> {
        let mut runs = 0;
        let stronger = strengthen(&in_launch_zero(exit_status()), HALF, &mut |plan| {
            let Stalls::Exactly(experiment) = &plan.stalls else { panic!() };
            runs += 1;
            let fails = is_strong(&experiment.stalls[0]) || runs % 2 == 0;
            if fails { Probe::Hit(exit_status()) } else { Probe::Miss }
        })?;
        assert_eq!(stronger.plan.launches, RunPlan::EVERY_LAUNCH);
        let [stall] = &stronger.suspects[0].stalls[..] else { panic!() };
        assert!(stronger.site() == Some(2) && stall.warps == 1);
        assert!(stall.total_ns() <= Stall::MAX_TOTAL_NS);
        Some((stall.ctas, stall.ns))
    }

    #[test]
    fn a_weak_stall_goes_to_every_launch_or_half_of_the_ctas_or_grows() {
        assert_eq!(strengthened(|_| true), Some((Pick::ALL, 16_000)));
        assert_eq!(strengthened(|stall| stall.ctas == Pick::EVEN), Some((Pick::EVEN, 16_000)));
        assert_eq!(strengthened(|stall| stall.ns > 30_000), Some((Pick::ALL, 64_000)));
        assert_eq!(strengthened(|stall| stall.ns > 70_000), Some((Pick::ALL, Stall::MAX_NS)));
        assert_eq!(strengthened(|_| false), None);
    }

    #[test]
    fn no_run_is_spent_on_a_sure_case_or_a_costly_one_or_after_a_stop() {
        let runs_for = |shrunk: ShrunkRun, rate| {
            let mut runs = 0;
            let stronger = strengthen(&shrunk, rate, &mut |_| {
                runs += 1;
                Probe::Stop
            });
            assert!(stronger.is_none());
            runs
        };
        let weak = || in_launch_zero(exit_status());
        let fault = Failure::Fault(Fault { error: "x".into(), launch: None });
        assert_eq!(runs_for(weak(), Rate { hits: 8, trials: 10 }), 0);
        assert_eq!(runs_for(weak(), Rate { hits: 0, trials: 10 }), 0);
        assert_eq!(runs_for(ShrunkRun { complete: false, ..weak() }, HALF), 0);
        assert_eq!(runs_for(in_launch_zero(fault), HALF), 0);
        assert_eq!(runs_for(weak(), HALF), 1);
    }
}
