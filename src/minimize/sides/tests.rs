use super::*;
use crate::case::Params;

/// A kernel with one opcode on each line, in which warp 1 is stalled. No warp reaches a `-`.
struct Kernel {
    opcodes: &'static str,
    /// The lines at which that stall fails, the minimal case's first.
    failing: &'static [u32],
    /// Those at which holding back warp 2 of this CTA cures it.
    curing: (&'static [u32], u32),
    /// Holding all warps at a failing line fails too.
    wakes_in_any_order: bool,
    /// Each warp's visits to each line.
    rounds: u16,
    /// The warps that come to each line.
    warps: fn(u32) -> u32,
}

const KERNEL: Kernel = Kernel {
    opcodes: "",
    failing: &[],
    curing: (&[], 0),
    wakes_in_any_order: false,
    rounds: 2,
    warps: |_| 0xf,
};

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
            let fires = |it: &Stall| {
                let is_reached = it.warps & (self.warps)(line(&it.site)) != 0;
                it.site.opcode != "-" && it.visits.skip < self.rounds && is_reached
            };
            let fired = (0..stalls.len()).filter(|&at| fires(&stalls[at])).collect();
            let is_late = self.failing.contains(&line(&stalls[0].site))
                && (stalls[0].warps == 2 || self.wakes_in_any_order);
            Some(Seen { has_failed: is_late && !stalls.get(1).is_some_and(cures), fired })
        };
        ask(SideSearch::new(Rate { hits: 9, trials: 9 }, &sites, &mut trial), &case)
    }
}

fn line(site: &Site) -> u32 {
    site.frames[0].line
}

fn overwriting(opcodes: &'static str, failing: &'static [u32], curing: &'static [u32]) -> Vec<u32> {
    let kernel = Kernel { opcodes, failing, curing: (curing, 0), ..KERNEL };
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
    let sides = Kernel { opcodes, failing, curing: (curing, 0), ..KERNEL }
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
    for wakes_in_any_order in [false, true] {
        let kernel = Kernel {
            opcodes: "BAR LDG STG",
            failing: &[2],
            curing: (&[1], 0),
            wakes_in_any_order,
            ..KERNEL
        };
        let sites = kernel.search(|search, case| search.overwriting_sites(case)).unwrap();
        assert_eq!(sites.is_empty(), !wakes_in_any_order);
    }
}

#[test]
fn a_load_on_the_way_to_the_late_store_does_not_overtake_it() {
    assert_eq!(overwriting("STS BAR LDG LDS STG", &[2, 3, 4], &[2, 3]), [2, 3, 4]);
    assert_eq!(overwriting("STS BAR LDG LDS STG", &[4, 2, 3], &[2, 3]), [4]);
}

#[test]
fn a_load_before_a_barrier_overtakes_a_store_behind_it_only_in_a_loop() {
    for (rounds, is_a_race) in [(1, false), (2, true)] {
        let kernel =
            Kernel { opcodes: "LDG BAR STG", failing: &[2], curing: (&[0], 0), rounds, ..KERNEL };
        let sites = kernel.search(|search, case| search.overwriting_sites(case)).unwrap();
        assert_eq!(sites.is_empty(), is_a_race);
    }
}

#[test]
fn a_barrier_of_the_late_warps_own_branch_does_not_hold_it_for_a_load_of_another() {
    let warps = |line| if line == 0 { 0b1100 } else { 0b0011 };
    let kernel = Kernel {
        opcodes: "LDG BAR STG",
        failing: &[2],
        curing: (&[0], 0),
        rounds: 1,
        warps,
        ..KERNEL
    };
    assert!(kernel.search(|search, case| search.overwriting_sites(case)).unwrap().is_empty());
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
        let kernel =
            Kernel { opcodes: "STS LDS STG", failing: &[0], curing: (&[1], cta), ..KERNEL };
        let found = kernel.search(|search, case| search.sides(case, 4)).unwrap().overtaker.unwrap();
        assert_eq!((found.warp, found.is_in_the_same_cta), (Some(2), Some(is_the_same)));
    }
}

/// Its opcode, a warp's visits to it, and the work that follows those, by the warp.
type TimedSite<'a> = (&'static str, u16, &'a dyn Fn(f64) -> f64);

/// Eight warps, each with its own speed, whose sleeps end at the ticks of one timer.
struct TimedKernel<'a> {
    sites: &'a [TimedSite<'a>],
    /// Between warps that wake at one tick.
    jitter_ns: f64,
    /// By the time at which each warp leaves each site.
    fails: fn(&[Vec<f64>]) -> bool,
}

impl TimedKernel<'_> {
    const WARPS: u32 = 8;
    /// The share of launches that another process puts out of order.
    const PREEMPTED: f64 = 0.002;

    fn launch(&self, stalls: &[Stall], rng: &mut fastrand::Rng) -> Seen {
        let (mut now, mut fired) = ([rng.f64() * 1e6; Self::WARPS as usize], Vec::new());
        let mut times = vec![Vec::new(); now.len()];
        for (at, &(opcode, visits, work)) in (0..).zip(self.sites) {
            for (warp, now) in now.iter_mut().enumerate() {
                let own = stalls.iter().position(|stall| stall.warps >> warp & 1 == 1);
                if let Some(own) = own.filter(|&own| line(&stalls[own].site) == at) {
                    let Stall { visits: Visits { skip, count }, ns, .. } = stalls[own];
                    let period = f64::from(ns.next_power_of_two());
                    for _ in skip..visits.min(skip + count) {
                        *now =
                            ((*now / period).floor() + 1.0) * period + self.jitter_ns * rng.f64();
                        fired.push(own);
                    }
                }
            }
            let last = now.iter().copied().fold(0.0, f64::max);
            for (warp, now) in now.iter_mut().enumerate() {
                *now = if opcode == "BAR" { last } else { *now };
                times[warp].push(*now);
                *now += work(warp as f64) + 40.0 * rng.f64();
            }
        }
        Seen { has_failed: (self.fails)(&times) || rng.f64() < Self::PREEMPTED, fired }
    }

    /// The share of drawn stalls, of those that always fail, that are taken for a race.
    fn share_of_races(&self, draws: u32) -> f64 {
        let site = |(line, it): (u32, &TimedSite)| Arc::new(Site::example(it.0, line, it.0));
        let sites = Vec::from_iter((0..).zip(self.sites).map(site));
        let (mut rng, mut races) = (fastrand::Rng::with_seed(1), Rate::default());
        while races.trials < draws {
            let visits = Visits { skip: rng.u16(0..3) * 5, count: 1 << rng.u16(0..5) };
            let site = sites[rng.usize(..sites.len())].clone();
            let warps = [1 << rng.u32(..Self::WARPS), 0xf0, u32::MAX][rng.usize(..3)];
            let mut stall =
                Stall { site, launches: Pick::ALL, ctas: Pick::ALL, warps, visits, ns: 0 };
            stall.set_length(250 << rng.u32(0..10));
            let mut case = with_stalls(&Case::plain("any", Params::default()), vec![stall]);
            case.conditions.burst = 1 << rng.u32(0..7);
            let mut trial = |case: &Case| {
                let burst =
                    (0..case.conditions.burst).map(|_| self.launch(&case.plan.stalls, &mut rng));
                burst.max_by_key(|seen| seen.has_failed)
            };
            if (0..6).all(|_| trial(&case).unwrap().has_failed) {
                let search = SideSearch::new(Rate { hits: 24, trials: 24 }, &sites, &mut trial);
                races.record(search.overwriting_sites(&case).is_some_and(|sites| sites.is_empty()));
            }
        }
        races.estimate()
    }
}

/// Its last warp works longest, and so wins unless another is late.
fn share_of_races_in_a_scatter(load_ns: f64, step_ns: f64, jitter_ns: f64, draws: u32) -> f64 {
    let sites: &[TimedSite] = &[
        ("LDG", 1, &|_| load_ns),
        ("BAR", 1, &|_| 30.0),
        ("LDG", 1, &|_| 300.0),
        ("LDS", 40, &|warp| step_ns * warp),
        ("STG", 1, &|_| 0.0),
    ];
    let fails = |times: &[Vec<f64>]| times.iter().any(|warp| warp[4] > times[7][4]);
    TimedKernel { sites, jitter_ns, fails }.share_of_races(draws)
}

#[test]
fn a_scatter_is_no_race_under_any_stall_in_or_before_its_loop() {
    for jitter_ns in [0.0, 30.0] {
        assert_eq!(share_of_races_in_a_scatter(500.0, 1000.0, jitter_ns, 150), 0.0);
    }
}

#[test]
fn a_scatter_that_ends_at_a_tick_after_its_barrier_is_no_race() {
    for period_ns in [4096.0, 8192.0, 16_384.0, 32_768.0, 65_536.0] {
        let step_ns = (period_ns - 900.0) / 7.0;
        assert_eq!(share_of_races_in_a_scatter(900.0, step_ns, 30.0, 20), 0.0, "{period_ns}");
    }
}

#[test]
fn a_scatter_whose_last_warp_ends_over_a_sleep_after_the_first_is_no_race() {
    assert_eq!(share_of_races_in_a_scatter(400.0, 19_000.0, 0.0, 60), 0.0);
}

#[test]
fn a_late_store_and_a_late_load_are_races_however_long_their_stalls() {
    let load: &[TimedSite] = &[
        ("BAR", 1, &|_| 30.0),
        ("LDS", 8, &|_| 2000.0),
        ("STS", 1, &|_| 30.0),
        ("BAR", 1, &|_| 0.0),
    ];
    let store: &[TimedSite] = &[
        ("LDG", 4, &|_| 500.0),
        ("STG", 1, &|_| 7000.0),
        ("LDG", 1, &|_| 500.0),
        ("STG", 1, &|_| 0.0),
    ];
    for sites in [load, store] {
        let fails = |times: &[Vec<f64>]| {
            times.iter().zip(times.iter().rev()).any(|(one, other)| one[1] > other[2])
        };
        let share = TimedKernel { sites, jitter_ns: 30.0, fails }.share_of_races(150);
        assert!(share >= 0.9, "{share}");
    }
}
