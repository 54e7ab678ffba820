//! Plans for a user's program, whose launches stressd does not choose. The CTAs of a launch are
//! dealt into rows, and each row of each launch is one experiment that follows from the run's seed.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;

use super::plans::{random_warps, visits_of};
use crate::case::{Case, Pick, Site, Stall, Visits};
use crate::workload::log_uniform;

const MAX_ROWS: u32 = 64;
/// Launches take turns: one sweeps the (site, warp) pairs, one has a single site, and one is random.
const TURNS: u64 = 3;
/// A program's launches are further apart than a worker's, so its sweep has longer stalls.
const SWEEP_NS: (u32, u32) = (2_000, 50_000);
/// The latest launches of a kernel whose experiments are kept as suspects of a failed run.
const REMEMBERED_LAUNCHES: u32 = 256;

/// One build of a kernel, with the functions that it calls.
#[derive(Debug, PartialEq, Eq)]
pub struct Kernel {
    pub symbol: String,
    /// Those at which it can stall.
    pub sites: Vec<Arc<Site>>,
}

impl Kernel {
    /// The first of the sites that this one's line of the kernel's own code has.
    pub fn first_of_line(&self, site: usize) -> usize {
        let line = |at: usize| self.sites[at].frames.iter().skip_while(|frame| frame.library);
        let is_elsewhere =
            |&other: &usize| line(site).next().is_none() || !line(other).eq(line(site));
        (0..site).rev().find(is_elsewhere).map_or(0, |before| before + 1)
    }
}

/// The stalls of one CTA. Each names a site by its index in the kernel's.
#[derive(Clone, Debug)]
pub struct Experiment {
    pub kernel: Arc<Kernel>,
    pub stalls: Vec<Stall<usize>>,
}

#[derive(Clone, Debug)]
pub enum Stalls {
    None,
    /// Fresh ones for every launch.
    Drawn {
        with_pairs: bool,
        shortest_ns: u32,
    },
    /// Each row gets one of these.
    Among(Arc<[Experiment]>),
    /// The same in every launch, in the CTAs that each stall picks.
    Exactly(Experiment),
    /// Likewise, for whichever build of the kernel has these sites.
    Stored {
        symbol: String,
        stalls: Vec<Stall>,
    },
}

/// All the timing of one run of the program.
#[derive(Clone, Debug)]
pub struct RunPlan {
    pub seed: u64,
    pub stalls: Stalls,
    /// The launches of each kernel that are stalled, counted from 0.
    pub launches: Range<u32>,
    /// The host waits up to this long before each launch.
    pub gap_us: u32,
    pub measure: Measure,
}

/// What is measured of a plan's launches.
#[derive(Clone, Debug, Default)]
pub struct Measure {
    /// Kernels that were built for it record their waits.
    pub records: bool,
    /// Each launch is timed, with this beside it.
    pub timed: Option<CoRunner>,
    /// The symbol of the one kernel that is measured, if not all are.
    pub only: Option<String>,
}

/// All but the first hold half of the SMs, and the last two read with so many warps on each.
#[derive(Clone, Copy, Debug)]
pub enum CoRunner {
    None,
    Sms,
    Dram(u32),
    L2(u32),
}

impl RunPlan {
    pub const EVERY_LAUNCH: Range<u32> = 0..u32::MAX;

    pub fn of(stalls: Stalls, seed: u64) -> RunPlan {
        RunPlan {
            seed,
            stalls,
            launches: RunPlan::EVERY_LAUNCH,
            gap_us: 0,
            measure: Measure::default(),
        }
    }

    /// That of a stored case, whose stalls lie in the kernel `symbol` or in what that calls.
    pub fn stored(case: &Case, symbol: &str) -> RunPlan {
        // A workload's stall may pick CTAs more finely than rows can.
        let by_row = |stall: &Stall| {
            let Pick { first, every } = stall.ctas;
            let every = if (1..=MAX_ROWS).contains(&every) { every } else { MAX_ROWS };
            Stall { ctas: Pick { first: first % every, every }, ..stall.clone() }
        };
        let stalls: Vec<Stall> = case.plan.stalls.iter().map(by_row).collect();
        let launches = match stalls.first().map(|stall| stall.launches) {
            Some(Pick { first, every: 0 }) => first..first.saturating_add(1),
            _ => RunPlan::EVERY_LAUNCH,
        };
        let stalls = if stalls.is_empty() {
            Stalls::None
        } else {
            Stalls::Stored { symbol: symbol.into(), stalls }
        };
        RunPlan { launches, gap_us: case.conditions.gap_us, ..RunPlan::of(stalls, 0) }
    }

    /// The search's run of this number. Gaps hide races between launches, so few runs have them,
    /// unless they are all that there is to vary.
    pub fn drawn(seed: u64, run: u64, can_stall: bool, shortest_ns: u32) -> RunPlan {
        let mut rng = Rng::with_seed(seed ^ run.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let plan =
            RunPlan::of(Stalls::Drawn { with_pairs: run >= 4, shortest_ns }, rng.u32(..).into());
        let has_gaps = (run % 4 == 3) == can_stall;
        RunPlan { gap_us: if has_gaps { log_uniform(&mut rng, 2, 1000) } else { 0 }, ..plan }
    }

    /// `ctas` and `warps` are the most that the kernel has been seen to have.
    pub fn dealer(&self, kernel: &Arc<Kernel>, ctas: u32, warps: u32) -> Dealer {
        let ours = |experiment: &Experiment| Arc::ptr_eq(&experiment.kernel, kernel);
        let source = match &self.stalls {
            Stalls::Drawn { with_pairs, shortest_ns } if !kernel.sites.is_empty() => {
                Source::Drawn { with_pairs: *with_pairs, shortest_ns: *shortest_ns }
            }
            Stalls::Among(all) => {
                Source::Among(all.iter().filter(|it| ours(it)).cloned().collect())
            }
            Stalls::Exactly(one) if ours(one) => Source::Exactly(one.stalls.clone()),
            Stalls::Stored { symbol, stalls } if *symbol == kernel.symbol => {
                let sites = kernel.sites.iter().map(|site| &**site);
                let found = |stall: &Stall| Some(stall.at(stall.site.find_in(sites.clone())?));
                Source::Exactly(stalls.iter().map(found).collect::<Option<_>>().unwrap_or_default())
            }
            _ => Source::Exactly(Vec::new()),
        };
        let warps = warps.clamp(1, 32);
        let cells = (kernel.sites.len() as u32).saturating_mul(warps);
        let rows = match &source {
            Source::Among(none) if none.is_empty() => 1,
            Source::Exactly(stalls) => {
                stalls.iter().map(|stall| stall.ctas.every).max().unwrap_or(1)
            }
            _ => ctas.min(cells),
        };
        let salt =
            kernel.symbol.bytes().fold(0_u64, |salt, byte| salt.rotate_left(7) ^ u64::from(byte));
        let (kernel, launches) = (kernel.clone(), self.launches.clone());
        Dealer {
            kernel,
            launches,
            rows: rows.clamp(1, MAX_ROWS),
            warps,
            seed: self.seed ^ salt,
            source,
        }
    }
}

impl fmt::Display for RunPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.stalls {
            Stalls::None => write!(f, "no stalls"),
            Stalls::Drawn { .. } => write!(f, "fresh plans"),
            Stalls::Among(experiments) => write!(f, "{} experiments", experiments.len()),
            Stalls::Exactly(Experiment { kernel, stalls }) => {
                (stalls.iter()).try_for_each(|stall| {
                    write!(f, "[{}]", stall.at(kernel.sites[stall.site].clone()))
                })
            }
            Stalls::Stored { .. } => write!(f, "the stored stalls"),
        }?;
        write!(f, " in launches {:?}, and gaps of up to {} µs", self.launches, self.gap_us)
    }
}

enum Source {
    Drawn { with_pairs: bool, shortest_ns: u32 },
    Among(Vec<Experiment>),
    Exactly(Vec<Stall<usize>>),
}

/// A run's plans for one kernel. A CTA has the row of its linear index, modulo `rows`.
pub struct Dealer {
    pub kernel: Arc<Kernel>,
    pub launches: Range<u32>,
    pub rows: u32,
    warps: u32,
    seed: u64,
    source: Source,
}

impl Dealer {
    pub fn has_stalls(&self) -> bool {
        match &self.source {
            Source::Drawn { .. } => true,
            Source::Among(experiments) => !experiments.is_empty(),
            Source::Exactly(stalls) => !stalls.is_empty(),
        }
    }

    /// The stalls of one launch, each with its row, in the order of the rows.
    pub fn deal(&self, launch: u32) -> Vec<(u32, Stall<usize>)> {
        let mut dealt = Vec::new();
        let rng =
            &mut Rng::with_seed(self.seed ^ u64::from(launch).wrapping_mul(0xd134_2543_de82_ef95));
        let turn = u64::from(launch) + self.seed % TURNS;
        let (round, sweeps) = ((turn / TURNS) as u32, turn.is_multiple_of(TURNS));
        // Where all CTAs must get past one place, a stall before it in any hides one after it.
        let focus = (turn % TURNS == 1).then(|| self.seed as usize % (1 << 20) + round as usize);
        // A launch lasts as long as its longest stall, so its stalls are of one scale.
        let (low, high) = match self.source {
            Source::Drawn { shortest_ns, .. } if !sweeps && focus.is_none() => {
                (2 * shortest_ns, Stall::MAX_NS)
            }
            _ => SWEEP_NS,
        };
        let (scale, half_free) = (log_uniform(rng, low, high), self.rows > 1 && rng.bool());
        for row in 0..self.rows {
            // Races between CTAs need some that run ahead freely.
            let is_free = half_free && rng.bool();
            match &self.source {
                Source::Exactly(stalls) => dealt.extend(
                    stalls
                        .iter()
                        .filter(|stall| stall.ctas.contains(row))
                        .map(|stall| (row, stall.clone())),
                ),
                Source::Drawn { .. } if sweeps => dealt.push((row, self.swept(round, row, scale))),
                _ if is_free => {}
                Source::Drawn { with_pairs, .. } => {
                    let count = 1 + usize::from(*with_pairs && rng.u32(..4) == 0);
                    dealt.extend((0..count).map(|_| (row, self.random(rng, focus, scale))));
                }
                Source::Among(experiments) => {
                    let stalls = rng.choice(experiments).into_iter().flat_map(|one| &one.stalls);
                    dealt.extend(stalls.map(|stall| (row, stall.clone())));
                }
            }
        }
        dealt
    }

    /// Goes through the (site, warp) pairs, from a place that each run has its own of.
    fn swept(&self, sweep: u32, row: u32, ns: u32) -> Stall<usize> {
        let sites = self.kernel.sites.len() as u64;
        let cell =
            (self.seed >> 1) % (1 << 32) + u64::from(sweep) * u64::from(self.rows) + u64::from(row);
        let (site, warp) = (cell % sites, cell / sites % u64::from(self.warps));
        everywhere(site as usize, 1 << warp, Visits { skip: 0, count: 4 }, ns)
    }

    fn random(&self, rng: &mut Rng, site: Option<usize>, scale: u32) -> Stall<usize> {
        let ns = rng.u32(scale / 2..=scale);
        let (warps, visits) = (random_warps(rng, self.warps), visits_of(ns, rng));
        everywhere(
            site.unwrap_or_else(|| rng.usize(..)) % self.kernel.sites.len(),
            warps,
            visits,
            ns,
        )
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

fn everywhere(site: usize, warps: u32, visits: Visits, ns: u32) -> Stall<usize> {
    Stall { site, launches: Pick::ALL, ctas: Pick::ALL, warps, visits, ns }
}

#[cfg(test)]
impl Kernel {
    pub fn example(symbol: &str, sites: u32) -> Arc<Kernel> {
        let site = |line| Site::example("bar.sync", line, &format!("sync({line});")).into();
        Kernel { symbol: symbol.into(), sites: (1..=sites).map(site).collect() }.into()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_launch_has_its_own_plan_and_a_few_sweep_every_site_and_warp() {
        let dealer =
            RunPlan::drawn(5, 9, true, Stall::MIN_NS).dealer(&Kernel::example("k", 30), 500, 8);
        let plans: Vec<_> = (0..2000).map(|launch| dealer.deal(launch)).collect();
        assert_eq!(
            plans.iter().map(|plan| format!("{plan:?}")).collect::<HashSet<_>>().len(),
            2000
        );
        assert_eq!(plans[7], dealer.deal(7));
        let early = plans[..15].iter().flatten().filter(|(_, stall)| stall.lone_warp() != 0);
        let cells: HashSet<_> = early.map(|(_, stall)| (stall.site, stall.warps)).collect();
        assert_eq!(cells.len(), 30 * 8);
        let lone =
            plans[..93].iter().filter(|plan| plan.iter().all(|it| it.1.site == plan[0].1.site));
        assert_eq!(lone.map(|plan| plan[0].1.site).collect::<HashSet<_>>().len(), 30);
        assert!(plans.iter().flatten().all(|(_, stall)| stall.total_ns() <= Stall::MAX_TOTAL_NS));
    }

    #[test]
    fn the_sites_of_one_line_lead_to_its_first() {
        let site = |line| Site::example("barrier.cluster", line, "cluster.sync();").into();
        let kernel = Kernel { symbol: "k".into(), sites: [3, 3, 5, 5, 5, 8].map(site).into() };
        assert_eq!([0, 1, 2, 4, 5].map(|site| kernel.first_of_line(site)), [0, 0, 2, 2, 5]);
    }

    #[test]
    fn a_stored_stall_finds_its_line_after_a_move_and_only_in_its_kernel() {
        let site = Site::example("bar.sync", 90, "sync(3);").into();
        let odd = Pick { first: 1, every: 2 };
        let stall = Stall { ctas: odd, ..everywhere(0, 2, Visits { skip: 0, count: 1 }, 900) };
        let stalls = Stalls::Stored { symbol: "k".into(), stalls: vec![stall.at(site)] };
        let dealer = |symbol, sites| {
            RunPlan::of(stalls.clone(), 1).dealer(&Kernel::example(symbol, sites), 99, 4)
        };
        assert_eq!((dealer("k", 5).rows, dealer("k", 5).deal(0)), (2, vec![(1, stall.at(2))]));
        assert!(!dealer("other", 5).has_stalls() && !dealer("k", 2).has_stalls());
    }
}
