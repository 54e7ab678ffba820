//! How far each of a command's kernels was tested, and what would reach those that were missed.

mod replays;

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use replays::{REPLAY_COLUMNS, replay_columns, write_replay_notes};

use crate::abi::closed::is_closed_kernel;
use crate::abi::table::LeftAlone;
use crate::case::{distinct_names, short_name};
use crate::hunt::command::replaying::ReplayedKernel;
use crate::target::command::kernels::{Kernels, Known, Launches, Obstacle};

/// The kernels that the text names, of those that were stalled and of those that were not.
const NAMED: usize = 15;

/// All builds of one symbol.
#[derive(Serialize)]
pub struct KernelSummary {
    name: String,
    pub symbol: String,
    launches: u64,
    /// Those in which a stall is known to have fired.
    pub stalled_launches: u64,
    sites: usize,
    sites_stalled: usize,
    /// The (site, warp) pairs in which a stall has fired, and those in which one may yet.
    pairs_stalled: usize,
    pub pairs_left: usize,
    /// `None` if no launch of it was timed.
    share_of_gpu_time: Option<f64>,
    /// Why no whole run stalled it, and what would change that.
    pub not_stalled: Option<String>,
    to_reach_it: Option<&'static str>,
    /// All of them would have changed its occupancy or its wgmma.
    has_fewer_sites: bool,
    /// It was patched as it loaded, and so has no fuses.
    is_machine_code: bool,
    /// `None` if there were no replays.
    pub replay: Option<ReplayedKernel>,
    #[serde(skip)]
    pub distinct_name: String,
    #[serde(skip)]
    searched: Launches,
}

/// Of the search's runs.
#[derive(Serialize)]
pub struct StalledShare {
    pub launches: f64,
    /// `None` if no launch was timed.
    pub gpu_time: Option<f64>,
    /// The share of the launches whose kernel was never timed, as one that runs only in graphs.
    pub untimed_launches: f64,
}

/// The longest in the GPU's time first.
#[derive(Serialize)]
pub struct KernelTable(pub Vec<KernelSummary>);

impl KernelTable {
    pub fn of(kernels: &Kernels, patching_is_off: Option<&str>) -> KernelTable {
        let mut by_symbol: BTreeMap<&str, Vec<&Known>> = BTreeMap::new();
        kernels.all.iter().for_each(|it| by_symbol.entry(&it.kernel.symbol).or_default().push(it));
        let names = distinct_names(&Vec::from_iter(by_symbol.keys().copied()));
        let mut rows: Vec<KernelSummary> = by_symbol
            .values()
            .zip(names)
            .map(|(builds, name)| KernelSummary::of(builds, name, patching_is_off))
            .collect();
        // The first control's launches may be mostly an autotuner's.
        let has_searched = rows.iter().any(|row| row.searched.all > 0);
        let launches =
            |row: &KernelSummary| if has_searched { row.searched.all } else { row.launches };
        let time = |row: &KernelSummary| {
            Some(typical(kernels.times.get(&row.symbol)?) * launches(row) as f64)
        };
        let total: f64 = rows.iter().filter_map(time).sum();
        for row in rows.iter_mut().filter(|_| total > 0.0) {
            row.share_of_gpu_time = time(row).map(|time| time / total);
        }
        let share = |row: &KernelSummary| row.share_of_gpu_time.unwrap_or(0.0);
        rows.sort_by(|a, b| share(b).total_cmp(&share(a)).then(launches(b).cmp(&launches(a))));
        KernelTable(rows)
    }

    /// `replayed` is by symbol.
    pub fn add_replays(&mut self, mut replayed: BTreeMap<String, ReplayedKernel>) {
        for row in &mut self.0 {
            let not_replayed = Some("the run that was captured did not launch it".into());
            let replay = replayed.remove(&row.symbol);
            // Where no whole run was stalled, the reason that matters is the replays'.
            let why = replay.as_ref().and_then(|it| it.not_replayed.as_ref());
            if let Some(why) = why.filter(|_| row.not_stalled.as_deref() == Some(NOT_SEARCHED)) {
                row.not_stalled = Some(format!("{NOT_SEARCHED}, and it was not replayed: {why}"));
            }
            row.replay = replay.or(Some(ReplayedKernel { not_replayed, ..Default::default() }));
        }
    }

    pub fn stalled_share(&self) -> StalledShare {
        let all = self.0.iter().map(|row| row.searched.all).sum::<u64>().max(1) as f64;
        let stalled = |row: &KernelSummary| row.searched.stalled.min(row.searched.all);
        let timed = self.0.iter().filter_map(|row| {
            Some(row.share_of_gpu_time? * stalled(row) as f64 / row.searched.all.max(1) as f64)
        });
        let untimed = self.0.iter().filter(|row| row.share_of_gpu_time.is_none());
        StalledShare {
            launches: self.0.iter().map(stalled).sum::<u64>() as f64 / all,
            gpu_time: timed.reduce(|a, b| a + b),
            untimed_launches: untimed.map(|row| row.searched.all).sum::<u64>() as f64 / all,
        }
    }
}

/// The mean, since one kernel may run on many sizes. The longest time may hold its loading.
fn typical(times: &[u64]) -> f64 {
    let longest = times.iter().max().filter(|_| times.len() > 1);
    let sum = times.iter().sum::<u64>() - longest.unwrap_or(&0);
    sum as f64 / (times.len() - longest.iter().len()).max(1) as f64
}

impl KernelSummary {
    fn of(
        builds: &[&Known],
        distinct_name: String,
        patching_is_off: Option<&str>,
    ) -> KernelSummary {
        let (mut launches, mut searched) = (Launches::default(), Launches::default());
        for known in builds {
            launches += known.launches;
            searched += known.searched;
        }
        // Its sparser builds have the same sites again, and an autotuner's discards were never stalled.
        let rank = |it: &&&Known| {
            (
                it.searched.all == 0,
                it.functions.is_empty(),
                it.obstacle == Some(Obstacle::NotRewritten),
                it.has_fewer_sites,
            )
        };
        let best = builds.iter().map(|known| rank(&known)).min();
        let main: Vec<&Known> =
            builds.iter().filter(|it| Some(rank(it)) == best).copied().collect();
        let sum = |count: &dyn Fn(&Known) -> usize| main.iter().map(|known| count(known)).sum();
        let symbol = main[0].kernel.symbol.clone();
        let (not_stalled, to_reach_it) = match launches.stalled {
            0 if !main[0].is_left_out && main[0].learner.avoided.is_empty() => {
                Some(missed(main[0], searched.all > 0, patching_is_off))
            }
            _ => None,
        }
        .unzip();
        KernelSummary {
            name: short_name(&symbol),
            symbol,
            launches: launches.all,
            stalled_launches: launches.stalled,
            sites: sum(&|known| known.kernel.sites.len()),
            sites_stalled: sum(&|known| known.stalled_sites.len()),
            pairs_stalled: sum(&|known| known.learner.stalled()),
            pairs_left: sum(&Known::pairs_left),
            share_of_gpu_time: None,
            not_stalled,
            to_reach_it: to_reach_it.flatten(),
            has_fewer_sites: main.iter().any(|known| known.has_fewer_sites),
            is_machine_code: main[0].is_machine_code,
            replay: None,
            distinct_name,
            searched,
        }
    }

    /// In a whole run, or in a replay.
    fn was_stalled(&self) -> bool {
        self.not_stalled.is_none()
            || self.replay.as_ref().is_some_and(|it| it.not_replayed.is_none())
    }

    fn time(&self) -> String {
        self.share_of_gpu_time.map_or("-".into(), percent)
    }
}

/// Why no stall fired in it, and the step that would reach it.
fn missed(
    known: &Known,
    was_searched: bool,
    patching_is_off: Option<&str>,
) -> (String, Option<&'static str>) {
    const REBUILD: Option<&str> = Some("Build its source with `stressd nvcc`");
    let (why, step) = match &known.obstacle {
        Some(Obstacle::NotRewritten) if is_closed_kernel(&known.kernel.symbol) => (
            "it was not rewritten: by its name it is of one of NVIDIA's closed libraries",
            Some(
                "--stall-libraries stalls such kernels, and `stressd run --cublaslt-log` checks \
                 cuBLASLt's calls under other disturbances. If it is yours, rename it or build it with `stressd nvcc`",
            ),
        ),
        Some(Obstacle::NotRewritten) => match patching_is_off {
            Some(why) => {
                return (
                    format!("it was not rewritten, and the patching of machine code is off: {why}"),
                    REBUILD,
                );
            }
            None => (
                "it was not rewritten: it came from one of NVIDIA's closed libraries or with one of \
                 their kernels, unless a note gives another cause",
                Some("If it is yours, build its source with `stressd nvcc`"),
            ),
        },
        Some(Obstacle::LeftAlone(why)) => {
            return (why.to_string(), REBUILD.filter(|_| *why != LeftAlone::NoSites));
        }
        Some(Obstacle::NotWanted) => ("--kernel does not match it", Some("Widen --kernel")),
        Some(Obstacle::NoRoomForSites) => (
            "stalls would cost it occupancy or serialise its wgmma",
            Some("Try it with a smaller tile, or with room for more registers"),
        ),
        Some(Obstacle::NothingToRace) => ("it has no instruction that could race", None),
        Some(Obstacle::NotSurveyed) => {
            ("NVIDIA's Sanitizer API showed none of its instructions in time", Some(LONGER))
        }
        Some(Obstacle::FailsWithSites) => (
            "the command fails once this kernel is instrumented, even with no stall",
            Some("Fix that finding first"),
        ),
        Some(Obstacle::Driver(why)) => (&**why, Some("`stressd doctor` checks the driver")),
        None if known.launches.all == 0 => ("it was never launched", None),
        None if !was_searched => (NOT_SEARCHED, Some(LONGER)),
        None => ("no stall fired in it", Some(LONGER)),
    };
    (why.into(), step)
}

const NOT_SEARCHED: &str = "no run under stalls launched it";
const LONGER: &str = "Hunt for longer, with a command that launches it in every run";

pub fn percent(share: f64) -> String {
    match 100.0 * share {
        tiny if tiny > 0.0 && tiny < 1.0 => "<1%".into(),
        // Only all of it is 100%.
        percent => format!("{:.0}%", (percent + 1e-6).floor().abs()),
    }
}

impl fmt::Display for KernelTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (stalled, missed): (Vec<_>, Vec<_>) = self.0.iter().partition(|it| it.was_stalled());
        let rest = |f: &mut fmt::Formatter<'_>, rows: &[&KernelSummary]| {
            let Some(rest) = rows.get(NAMED..).filter(|rest| !rest.is_empty()) else {
                return Ok(());
            };
            let time = rest.iter().filter_map(|row| row.share_of_gpu_time).reduce(|a, b| a + b);
            let time = time.map_or("-".into(), percent);
            writeln!(f, "  {time:>8}  and {} more, which --json lists", rest.len())
        };
        let has_replays = self.replayed().next().is_some();
        // They are of whole runs, and beside replays alone their zeros would say that nothing was tested.
        let has_runs = !has_replays || stalled.iter().any(|row| row.stalled_launches > 0);
        if !stalled.is_empty() {
            let runs = if has_runs { "   stalled        sites  (site, warp) pairs" } else { "" };
            let replays = if has_replays { REPLAY_COLUMNS } else { "" };
            writeln!(f, "\n  GPU time  launches{runs}{replays}  kernel")?;
        }
        for row in stalled.iter().take(NAMED) {
            let KernelSummary { launches, stalled_launches, distinct_name, .. } = row;
            let sites = format!("{} of {}", row.sites_stalled, row.sites);
            let pairs = format!("{} of {}", row.pairs_stalled, row.pairs_stalled + row.pairs_left);
            let fewer = if row.has_fewer_sites {
                "; more sites would change its occupancy or wgmma"
            } else {
                ""
            };
            let replays = row.replay.as_ref().filter(|_| has_replays).map(replay_columns);
            let replays = replays.unwrap_or_default();
            let runs = has_runs.then(|| format!("{stalled_launches:>10}{sites:>13}{pairs:>20}"));
            let (time, runs) = (row.time(), runs.unwrap_or_default());
            writeln!(f, "  {time:>8}{launches:>10}{runs}{replays}  {distinct_name}{fewer}")?;
        }
        rest(f, &stalled)?;
        write_replay_notes(f, &stalled)?;

        if !missed.is_empty() {
            writeln!(f, "\n  GPU time  launches  why  kernel that was not stalled")?;
        }
        let mut reasons = Vec::new();
        for (at, row) in missed.iter().enumerate() {
            let reason = (row.not_stalled.as_deref().unwrap_or_default(), row.to_reach_it);
            let known = reasons.iter().position(|known| *known == reason);
            let number = 1 + known.unwrap_or(reasons.len());
            reasons.extend(known.is_none().then_some(reason));
            if at < NAMED {
                writeln!(
                    f,
                    "  {:>8}{:>10}  [{number}]  {}",
                    row.time(),
                    row.launches,
                    row.distinct_name
                )?;
            }
        }
        rest(f, &missed)?;
        (1..).zip(reasons).try_for_each(|(number, (why, step))| {
            let step = step.map(|step| format!(" {step}.")).unwrap_or_default();
            writeln!(f, "  [{number}] Not stalled, since {why}.{step}")
        })
    }
}
