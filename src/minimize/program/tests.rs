use super::*;
use crate::search::Learner;
use crate::search::program::RecordedPlan;
use crate::verdict::{CommandFailure, Fault};

const LAUNCHES: u32 = 20;

/// Whether a launch of the second kernel fails, by its number and its stalls by row.
type Bug = fn(u32, &dyn Fn(u32) -> Vec<Stall<usize>>) -> bool;

fn is_late(stalls: &[Stall<usize>], warp: u32, visit: u16) -> bool {
    stalls.iter().any(|Stall { site, warps, visits, ns, .. }| {
        (*site, warps >> warp & 1) == (17, 1)
            && *ns >= 3000
            && (visits.skip..visits.skip + visits.count).contains(&visit)
    })
}

/// The stall that a program with this bug shrinks to, its launches, and the runs and hits taken.
fn shrunk(bug: Bug, failure: &Failure, seed: u64) -> (Stall<usize>, Range<u32>, u32, u32) {
    shrunk_with_luck(bug, failure, seed, u32::MAX)
}

/// The run of that number fails whatever its plan.
fn shrunk_with_luck(
    bug: Bug,
    failure: &Failure,
    seed: u64,
    lucky_run: u32,
) -> (Stall<usize>, Range<u32>, u32, u32) {
    let kernels = [Kernel::example("first", 9), Kernel::example("second", 30)];
    let fails = |plan: &RunPlan| {
        let plans = plan.for_kernel(&kernels[1], 128, 8, &Learner::default());
        (0..LAUNCHES).filter(|launch| plan.launches.contains(launch)).any(|launch| {
            let dealt = plans.deal(launch);
            bug(launch, &|cta| {
                dealt
                    .iter()
                    .filter(|(row, _)| *row == cta % plans.rows)
                    .map(|(_, stall)| stall.clone())
                    .collect()
            })
        })
    };
    let searched =
        (0..).map(|run| (run as u32 + 1, RunPlan::drawn(seed, run, true, Stall::MIN_NS)));
    let (runs, plan) = searched.take(500).find(|(_, plan)| fails(plan)).unwrap();
    let experiments = kernels
        .iter()
        .flat_map(|kernel| {
            plan.for_kernel(kernel, 128, 8, &Learner::default()).experiments(LAUNCHES)
        })
        .collect();
    let dealt = plan.for_kernel(&kernels[1], 128, 8, &Learner::default());
    let plan = RunPlan {
        stalls: Stalls::Recorded(RecordedPlan::of(&[(&dealt, LAUNCHES)]).into()),
        ..plan
    };
    let launches = vec![("second".into(), LAUNCHES)];
    let failed = FailedRun {
        plan,
        failure: failure.clone(),
        suspects: Vec::new(),
        experiments,
        launches,
        runs,
        by_itself: 0.0,
    };
    let (mut runs, mut hits) = (0, 0);
    let shrunk = shrink_run(failed, &|_, _| false, &mut |plan| {
        let hit = fails(plan)
            || runs == lucky_run && matches!(plan.stalls, Stalls::Among(_) | Stalls::Exactly(_));
        (runs, hits) = (runs + 1, hits + u32::from(hit));
        if hit { Probe::Hit(failure.clone()) } else { Probe::Miss }
    });
    assert!(shrunk.complete && fails(&shrunk.plan) && shrunk.plan.gap_us == 0);
    let Stalls::Exactly(Experiment { kernel, stalls }) = shrunk.plan.stalls else { panic!() };
    assert_eq!((kernel.symbol.as_str(), stalls.len()), ("second", 1));
    (stalls[0].clone(), shrunk.plan.launches, runs, hits)
}

pub fn exit_status() -> Failure {
    Failure::Command(CommandFailure {
        check: Default::default(),
        symptom: "exit status 1".into(),
        output: String::new(),
    })
}

#[test]
fn a_race_within_a_cta_shrinks_to_its_site_and_warp_in_a_few_dozen_runs() {
    let bug: Bug = |_, of| (0..64).any(|cta| is_late(&of(cta), 5, 0) && !is_late(&of(cta), 0, 0));
    let fault = Failure::Fault(Fault { error: "x".into(), launch: None });
    for seed in 0..6 {
        let (stall, launches, runs, _) = shrunk(bug, &exit_status(), seed);
        assert_eq!((stall.site, stall.warps, stall.ns, launches), (17, 1 << 5, 16_000, 0..1));
        assert!(runs <= 30, "{runs}");
        let (stall, _, _, hits) = shrunk(bug, &fault, seed);
        assert!(stall.site == 17 && hits <= 9, "{hits}");
    }
}

#[test]
fn a_visit_that_a_long_stall_does_not_last_to_gets_the_short_one() {
    let bug: Bug = |_, of| (0..64).any(|cta| is_late(&of(cta), 5, 14));
    let (stall, ..) = shrunk(bug, &exit_status(), 1);
    assert_eq!((stall.site, stall.ns, stall.visits.skip), (17, 4000, 0));
}

#[test]
fn one_run_that_fails_by_luck_does_not_put_the_blame_on_another_stall() {
    let bug: Bug = |_, of| (0..64).any(|cta| is_late(&of(cta), 5, 0));
    for lucky_run in 0..30 {
        assert_eq!(shrunk_with_luck(bug, &exit_status(), 1, lucky_run).0.site, 17, "{lucky_run}");
    }
}

#[test]
fn a_race_between_ctas_keeps_some_of_them_free() {
    let bug: Bug = |_, of| {
        (0..32).any(|pair| is_late(&of(2 * pair), 0, 0) && !is_late(&of(2 * pair + 1), 0, 0))
    };
    let (stall, ..) = shrunk(bug, &exit_status(), 1);
    assert_eq!((stall.warps, stall.ctas), (1, Pick { first: 0, every: 2 }));
}

#[test]
fn a_race_that_any_other_sites_stall_hides_is_shrunk() {
    let bug: Bug = |_, of| {
        let all = Vec::from_iter((0..64).flat_map(of));
        is_late(&all, 0, 0) && all.iter().all(|stall| stall.site == 17)
    };
    for seed in 0..10 {
        assert_eq!(shrunk(bug, &exit_status(), seed).0.site, 17);
    }
}

#[test]
fn the_one_launch_that_can_fail_is_named() {
    let bug: Bug = |launch, of| launch == 13 && (0..64).any(|cta| is_late(&of(cta), 2, 1));
    for seed in 0..20 {
        assert_eq!(shrunk(bug, &exit_status(), seed).1, 13..14);
    }
}
