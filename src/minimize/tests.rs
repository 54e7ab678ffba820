use std::sync::Arc;

use super::fake::{Chance, Fake, KNOBS, SITES, Tells, ctas, messy_case, site, size, stalled};
use super::*;
use crate::case::{Conditions, Pick, Stall, Visits};

const CHEAP: Effort = Effort { hits: None };
const COSTLY: Effort = Effort { hits: Some(16) };

/// Shrinks one case for each seed, and returns the results with their accounts.
fn shrink_all(
    count: u64,
    effort: Effort,
    setup: impl Fn(u64) -> (Fake, Case),
) -> Vec<(Shrunk, Fake)> {
    let run = |seed| {
        let (mut fake, case) = setup(seed);
        let first = fake.observe(case);
        let shrunk = shrink(&first, KNOBS, effort, &mut fake);
        assert!(effort.hits.is_none_or(|hits| fake.failures <= hits));
        (shrunk, fake)
    };
    (0..count).map(run).collect()
}

fn sizes(case: &Case) -> [u32; 3] {
    ["m", "n", "k"].map(|name| size(case, name))
}

fn only_stall(case: &Case) -> &Stall {
    assert_eq!(case.plan.stalls.len(), 1);
    &case.plan.stalls[0]
}

fn at_line(stall: &Stall, line: u32) -> bool {
    stall.site.frames[0].line == line
}

fn only_if(condition: bool, probability: f64) -> f64 {
    if condition { probability } else { 0.0 }
}

/// A messy case with a stall that triggers the bugs below in one of its rows.
fn planted(seed: u64) -> Case {
    let mut case = messy_case(seed, 512);
    let stall = &mut case.plan.stalls[seed as usize * 37 % 512];
    (stall.site, stall.warps, stall.ns) = (Arc::new(site(7)), 0xf0, 12_800);
    stall.visits = Visits { skip: 9, count: 2 };
    case
}

/// One slow warp other than the first, on a visit after the first, with a cliff at 256 ns.
fn phase_lap(case: &Case) -> Vec<Chance> {
    let all = (1 << size(case, "warps")) - 1;
    let trips = size(case, "k").div_ceil(64);
    stalled(case, |stall, _| {
        let Visits { skip, count } = stall.visits;
        let visits = (skip.max(1)..skip + count).filter(|&visit| u32::from(visit) < trips).count();
        let skewed = at_line(stall, 7) && stall.warps & 1 == 0 && stall.warps & all != 0;
        let each = match stall.ns {
            ..200 => 0.0,
            200..500 => 0.79,
            _ => 0.9995_f64,
        };
        only_if(skewed, 1.0 - (1.0 - each).powi(visits as i32))
    })
}

#[test]
fn a_timing_bug_ends_as_one_reliable_stall_with_margin() {
    for tells in [Tells::LaunchAndCta, Tells::Launch, Tells::Nothing] {
        let setup = |seed| (Fake::new(seed, tells, phase_lap), planted(seed));
        for (Shrunk { case, complete, needs, .. }, fake) in shrink_all(15, CHEAP, setup) {
            let stall = only_stall(&case);
            assert!(complete && needs.is_empty() && fake.true_rate(&case) >= 0.99);
            assert_eq!((stall.launches, stall.warps.count_ones()), (Pick::ALL, 1));
            assert!((1000..=4000).contains(&stall.ns), "{stall}");
            assert_eq!(case.params.to_string(), "dtype=fp16 k=65 m=1 n=1 stages=2 warps=4");
            assert!(case.conditions.burst <= 4 && case.conditions.in_force().is_empty());
            assert!(fake.trials < 2500 && fake.variants.len() <= 2, "{}", fake.trials);
        }
    }
}

#[test]
fn a_weak_race_is_strengthened_until_it_is_reliable() {
    let weak = |case: &Case| {
        stalled(case, |stall, _| only_if(at_line(stall, 7) && stall.ns > 3000, 0.002))
    };
    let setup = |seed| (Fake::new(seed, Tells::Launch, weak), planted(seed));
    for (Shrunk { case, .. }, fake) in shrink_all(15, CHEAP, setup) {
        assert!(only_stall(&case).ns >= 8000 && fake.true_rate(&case) >= 0.98);
        assert!(fake.trials < 12_000, "{}", fake.trials);
    }
}

#[test]
fn a_race_between_ctas_keeps_some_of_them_free() {
    let between = |case: &Case| {
        stalled(case, |stall, cta| {
            let races = at_line(stall, 7) && cta + 1 < ctas(case) && !stall.ctas.contains(cta + 1);
            only_if(races && stall.ns >= 2000, 0.9)
        })
    };
    let setup = |seed| (Fake::new(seed, Tells::Launch, between), planted(seed));
    for (Shrunk { case, .. }, fake) in shrink_all(15, CHEAP, setup) {
        assert_eq!((only_stall(&case).launches, ctas(&case)), (Pick::ALL, 2));
        assert!(fake.true_rate(&case) >= 0.98 && fake.trials < 3000, "{}", fake.trials);
    }
}

/// CTAs pair up as they start, so a stalled one is the late side in only `k` launches of 100.
fn paired_at_random(case: &Case) -> Vec<Chance> {
    stalled(case, |stall, _| {
        let is_there = at_line(stall, 7) && stall.warps & 1 != 0 && stall.visits.skip == 0;
        let is_long_enough = (f64::from(stall.ns) / 8000.0 - 0.75).clamp(0.0, 1.0);
        let peer_is_free = match stall.ctas.every {
            0 => 1.0,
            1 => 0.002,
            every => 1.0 - 1.0 / f64::from(every),
        };
        only_if(is_there, f64::from(size(case, "k")) / 100.0 * is_long_enough * peer_is_free)
    })
}

#[test]
fn a_burst_at_the_edge_of_its_rate_does_not_drag_the_search_out() {
    for seed in 0..300_u64 {
        let mut case = messy_case(seed, 512);
        case.conditions = Conditions { burst: 16, ..Conditions::default() };
        case.params = case.params.with("k", [20_u32, 40, 60][seed as usize % 3]);
        let stall = &mut case.plan.stalls[seed as usize * 37 % 512];
        (stall.site, stall.warps, stall.ns) = (Arc::new(site(7)), 0xf, 12_800 << (seed % 2));
        stall.visits = Visits { skip: 0, count: 2 };
        let mut fake = Fake::new(seed, Tells::LaunchAndCta, paired_at_random);
        let Shrunk { case, .. } = shrink(&fake.observe(case), &[], CHEAP, &mut fake);
        assert_eq!(only_stall(&case).warps, 1);
        assert!(fake.true_rate(&case) >= 0.96, "{case:?}");
        // A hang's hit waits for its fuse, so the hits make up the time.
        assert!(fake.failures < 2200, "{}", fake.failures);
    }
}

#[test]
fn a_bug_that_needs_two_stalls_keeps_both() {
    let pair = |case: &Case| {
        let has = |line| case.plan.stalls.iter().any(|stall| at_line(stall, line));
        Chance::each_launch(only_if(has(3) && has(7), 1.0))
    };
    let setup = |seed| (Fake::new(seed, Tells::Nothing, pair), planted(seed));
    for (Shrunk { case, .. }, fake) in shrink_all(10, CHEAP, setup) {
        assert_eq!((case.plan.stalls.len(), fake.true_rate(&case)), (2, 1.0));
        assert!(fake.trials < 2000, "{}", fake.trials);
    }
}

fn residues(case: &Case) -> Vec<Chance> {
    let [_, n, k] = sizes(case);
    let fails = k % 64 == 16 && k > 20_000 && n % 8 != 0 && n > 100 && size(case, "stages") >= 3;
    Chance::each_launch(only_if(fails, 1.0))
}

#[test]
fn sizes_reach_their_minima_past_residues() {
    let setup = |seed| (Fake::new(seed, Tells::Launch, residues), messy_case(seed, 64));
    for (Shrunk { case, complete, rate, .. }, fake) in shrink_all(15, CHEAP, setup) {
        assert_eq!(case.params.to_string(), "dtype=fp16 k=20048 m=1 n=101 stages=3 warps=4");
        assert_eq!(case, Case::plain("fake", case.params.clone()));
        assert!(complete && rate.hits == rate.trials);
        assert!(fake.trials < 1500 && fake.variants.len() <= 7, "{}", fake.trials);
    }
}

#[test]
fn sixteen_faults_bring_sizes_close_to_their_minima() {
    let setup = |seed| (Fake::new(seed, Tells::Nothing, residues), messy_case(seed, 512));
    for (Shrunk { case, .. }, fake) in shrink_all(15, COSTLY, setup) {
        let [m, n, k] = sizes(&case);
        assert!(m == 1 && n <= 110 && k <= 22_500, "{}", case.params);
        assert_eq!(case, Case::plain("fake", case.params.clone()));
        assert!(fake.true_rate(&case) == 1.0 && fake.trials < 2000, "{}", fake.trials);
    }
}

#[test]
fn sixteen_faults_find_the_one_stall_of_512() {
    let setup = |seed| (Fake::new(seed, Tells::Launch, phase_lap), planted(seed));
    for (Shrunk { case, .. }, fake) in shrink_all(15, COSTLY, setup) {
        assert_eq!((only_stall(&case).launches, ctas(&case)), (Pick::ALL, 1));
        assert!(fake.true_rate(&case) >= 0.97 && fake.trials < 3000, "{}", fake.trials);
    }
}

#[test]
fn a_rare_fault_between_launches_keeps_its_burst() {
    let rare = |case: &Case| {
        let overlap = !case.conditions.sync_each && size(case, "k") >= 256;
        let probability = only_if(overlap, 1.0 / 2500.0);
        vec![Chance { launches: Pick { first: 1, every: 1 }, cta: 0, probability }]
    };
    for tells in [Tells::Launch, Tells::Nothing] {
        let setup = |seed| (Fake::new(seed, tells, rare), messy_case(seed, 0));
        let results = shrink_all(20, COSTLY, setup);
        let small = |case: &Case| ctas(case) == 1 && size(case, "k") < 400;
        let misses = results.iter().filter(|(shrunk, _)| !small(&shrunk.case)).count();
        assert!(misses <= results.len() / 10, "{misses}");
        for (Shrunk { case, needs, .. }, fake) in results {
            assert!(case.conditions.burst == 1024 && needs.is_empty());
            assert!(fake.true_rate(&case) > 0.33 && fake.trials < 6000, "{}", fake.trials);
        }
    }
}

#[test]
fn a_failure_of_one_trial_in_a_hundred_shrinks() {
    let rare = |case: &Case| {
        let stall = case.plan.stalls.iter().any(|stall| at_line(stall, SITES));
        Chance::each_trial(only_if(stall && size(case, "m") > 128, 0.01))
    };
    let setup = |seed| {
        let mut case = messy_case(seed, 32);
        case.plan.stalls[seed as usize % 32].site = Arc::new(site(SITES));
        (Fake::new(seed, Tells::Nothing, rare), case)
    };
    for (Shrunk { case, .. }, fake) in shrink_all(8, CHEAP, setup) {
        assert!(at_line(only_stall(&case), SITES) && fake.true_rate(&case) > 0.0);
        assert!(matches!(sizes(&case), [129..=160, 1..=2, 2..=3]), "{}", case.params);
        assert!(fake.trials < 120_000, "{}", fake.trials);
    }
}

#[test]
fn a_high_rate_is_not_traded_for_a_low_one() {
    // No burst can buy the rate back, and each small step down loses only a little of it.
    let slope = |case: &Case| Chance::each_trial((f64::from(size(case, "m")) / 600.0).min(1.0));
    let setup = |seed| (Fake::new(seed, Tells::Launch, slope), messy_case(seed, 8));
    for (Shrunk { case, .. }, fake) in shrink_all(20, CHEAP, setup) {
        assert!(fake.true_rate(&case) >= 0.96, "{}", case.params);
        assert!(fake.trials < 10_000, "{}", fake.trials);
    }
}

#[test]
fn a_size_that_the_longest_burst_has_bought_does_not_grow_back() {
    let fading = |case: &Case| {
        Chance::each_launch(match size(case, "m") {
            ..64 => 0.0,
            64..96 => 0.006,
            _ => 0.014,
        })
    };
    let setup = |seed| {
        let mut case = Case::plain("fake", messy_case(seed, 0).params.with("m", 96_u32));
        case.conditions.burst = Conditions::MAX_BURST / 2;
        (Fake::new(seed, Tells::Launch, fading), case)
    };
    let results = shrink_all(40, CHEAP, setup);
    assert!(results.iter().all(|(shrunk, fake)| fake.true_rate(&shrunk.case) >= 0.95));
    let grown = results.iter().filter(|(shrunk, _)| size(&shrunk.case, "m") == 96).count();
    assert!(grown <= results.len() / 5, "{grown}");
}

#[test]
fn it_never_slides_to_a_nearby_bug() {
    let setup = |seed| {
        let bug = |case: &Case| Chance::each_launch(only_if(size(case, "k") >= 100, 0.5));
        let mut fake = Fake::new(seed, Tells::Launch, bug);
        fake.other_bug = |case| size(case, "m") < 64;
        (fake, messy_case(seed, 8))
    };
    for (Shrunk { case, .. }, _) in shrink_all(10, CHEAP, setup) {
        assert_eq!(sizes(&case), [64, 1, 100]);
    }
    for (Shrunk { case, .. }, fake) in shrink_all(10, COSTLY, setup) {
        assert!(!(fake.other_bug)(&case) && fake.true_rate(&case) > 0.9);
        assert!(size(&case, "k") < 128, "{}", case.params);
    }
}

#[test]
fn needs_are_what_it_was_never_seen_without() {
    // A co-runner only lifts the rate.
    let needy = |case: &Case| {
        let Conditions { streams, claimed_sms, .. } = case.conditions;
        let helped = case.conditions.in_force().contains(&Need::CoRunner);
        Chance::each_trial(only_if(
            streams > 1 && claimed_sms.is_some(),
            if helped { 1.0 } else { 0.4 },
        ))
    };
    let claiming = |bug: fn(&Case) -> Vec<Chance>| {
        move |seed| {
            let mut case = messy_case(seed, 8);
            case.conditions.claimed_sms = Some(18);
            (Fake::new(seed, Tells::Launch, bug), case)
        }
    };
    for effort in [CHEAP, COSTLY] {
        for (Shrunk { case, needs, .. }, fake) in shrink_all(10, effort, claiming(needy)) {
            assert_eq!(needs, [Need::ClaimedSms, Need::Streams].into());
            assert_eq!(
                (case.conditions.streams, case.conditions.graph, fake.restarts),
                (2, false, 2)
            );
        }
        for (Shrunk { case, needs, .. }, fake) in shrink_all(3, effort, claiming(residues)) {
            assert_eq!((case.conditions.claimed_sms, needs.len(), fake.restarts), (None, 0, 1));
        }
    }
}

#[test]
fn a_stop_at_any_moment_gives_a_case_that_fails() {
    for effort in [CHEAP, COSTLY] {
        let setup = |seed| {
            let mut fake = Fake::new(seed, Tells::LaunchAndCta, phase_lap);
            fake.stop_after = 1 + (seed as u32 % 25).pow(2);
            (fake, planted(seed))
        };
        for (Shrunk { case, complete, .. }, fake) in shrink_all(25, effort, setup) {
            assert!(fake.true_rate(&case) >= 0.97);
            assert!(!complete || fake.trials <= fake.stop_after);
        }
    }
}

#[test]
fn a_failure_seen_once_is_kept_as_it_was() {
    for effort in [CHEAP, COSTLY] {
        let first = Fake::new(1, Tells::LaunchAndCta, phase_lap).observe(planted(1));
        let mut fake = Fake::new(1, Tells::LaunchAndCta, |_| Vec::new());
        let Shrunk { case, complete, needs, rate, .. } = shrink(&first, KNOBS, effort, &mut fake);
        assert!(case == first.case && !complete && needs.is_empty());
        assert!(rate.hits == 0 && rate.trials >= 1000 && fake.trials < 10_000, "{}", fake.trials);
    }
}

fn minimal_phase_lap() -> (Case, Fake) {
    let mut fake = Fake::new(3, Tells::LaunchAndCta, phase_lap);
    let first = fake.observe(planted(3));
    let mut case = shrink(&first, KNOBS, CHEAP, &mut fake).case;
    case.conditions.burst = 4;
    (case, Fake::new(3, Tells::LaunchAndCta, phase_lap))
}

const SURE: Rate = Rate { hits: 100, trials: 100 };

#[test]
fn what_matters_changes_one_thing_at_a_time() {
    let (case, mut fake) = minimal_phase_lap();
    fake.other_bug = |case| size(case, "n") == 2;
    let table = what_matters(&case, SURE, KNOBS, CHEAP, &mut fake);
    let changes: Vec<&str> = table.iter().map(|row| row.change.as_str()).collect();
    let hits = |change: &str| table.iter().find(|row| row.change == change).unwrap().rate.hits;
    assert_eq!(changes[..2], ["no stall", "a sync after each launch"]);
    assert_eq!(
        changes[changes.len() - 3..],
        ["stages=3, not 2", "warps=8, not 4", "dtype=bf16, not fp16"]
    );
    assert_eq!(
        ["no stall", "k=64, not 65", "all warps of the CTA stall together"].map(hits),
        [0; 3]
    );
    assert_eq!(["k=66, not 65", "on 2 streams"].map(hits), [40; 2]);
    assert_eq!(hits("n=2, not 1 (40 of these trials failed in another way)"), 0);
    assert!(table.iter().all(|row| row.rate.trials == 40 && !row.change.contains("m=0")));
}

#[test]
fn what_a_budget_left_unmeasured_has_no_trials() {
    let (case, mut fake) = minimal_phase_lap();
    let table = what_matters(&case, SURE, KNOBS, Effort { hits: Some(5) }, &mut fake);
    let trials = |change: &str| table.iter().find(|row| row.change == change).unwrap().rate.trials;
    assert_eq!(["no stall", "k=64, not 65", "stages=3, not 2"].map(trials), [40, 40, 0]);
    assert_eq!(fake.failures, 5);

    let (_, mut fake) = minimal_phase_lap();
    fake.stop_after = 40;
    let stopped = what_matters(&case, SURE, KNOBS, CHEAP, &mut fake);
    assert_eq!(stopped.len(), table.len());
    assert!(stopped[1..].iter().all(|row| row.rate.trials == 0));
}

#[test]
fn the_sweep_shows_the_guilty_site_and_its_cliff() {
    let (case, mut fake) = minimal_phase_lap();
    let sites: Vec<_> = (0..SITES).map(site).collect();
    let cells = sweep_stall(&case, &sites, &mut fake);
    assert_eq!((cells.len(), fake.trials), (16 * 6, 16 * 6 * 8));
    let (own, others) = cells.split_at(6);
    assert!(own.iter().all(|cell| cell.site == site(7) && (cell.rate.hits > 0) == (cell.ns > 100)));
    assert!(others.iter().all(|cell| cell.site != site(7) && cell.rate.hits == 0));
}

#[test]
fn measuring_ends_at_either_limit_or_a_stop() {
    let (case, mut fake) = minimal_phase_lap();
    assert_eq!(measure(&case, 100, 7, &mut fake), Rate { hits: 7, trials: 7 });
    assert_eq!(measure(&case, 20, 100, &mut fake), Rate { hits: 20, trials: 20 });
    fake.stop_after = 30;
    assert_eq!(measure(&case, 20, 100, &mut fake), Rate { hits: 3, trials: 3 });
}
