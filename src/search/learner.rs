//! What the stalls of one kernel have shown, and where the next ones should go. In a warp-specialised
//! kernel most warps never come to most sites.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use arbitrary::Unstructured;

use super::draws::{Draw, bytes_for};
use crate::case::Stall;

/// A pair counts as unreached when its stalls fired in none of so many trials.
const MISSES: u32 = 2;
/// Only some CTAs, launches or shapes may reach it, so one trial in so many tries it again.
const RETRY_EVERY: u32 = 8;
/// The trials that crowd around a wait which came close to its fuse.
const CLOSE_TRIALS: usize = 4;
/// Sites are numbered in the order of the code, so these many to each side are near a wait.
const NEAR: usize = 4;
const CLASSES: usize = Stall::LENGTHS.len();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pair {
    /// An index into the kernel's sites.
    pub site: usize,
    pub warp: u32,
}

/// A pair, and one of [`Stall::LENGTHS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cell {
    pub pair: Pair,
    pub length: usize,
}

impl Cell {
    /// `None` unless the stall's firing tells whether one warp comes to the site. One on a later visit
    /// may miss a warp that does.
    pub fn of(stall: &Stall<usize>) -> Option<Cell> {
        let pair = Pair { site: stall.site, warp: stall.warps.trailing_zeros() };
        let tells = stall.lone_warp() != 0 && stall.visits.skip == 0;
        tells.then(|| Cell { pair, length: stall.length_class() })
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Seen {
    trials: u32,
    misses: u32,
    /// A bit for each length that it has slept for.
    lengths: u8,
}

impl Seen {
    fn has_fired(self) -> bool {
        self.lengths != 0
    }

    fn is_open(self) -> bool {
        !self.has_fired() && self.misses < MISSES
    }
}

#[derive(Clone, Debug, Default)]
pub struct Learner {
    seen: HashMap<Pair, Seen>,
    /// The sites whose stalls bring on a failure that has been found already.
    pub avoided: BTreeSet<usize>,
    close_waits: BTreeSet<usize>,
    /// One of those for each trial that it is still owed.
    leads: Vec<usize>,
}

/// Where one trial's stalls go.
pub struct Targets {
    /// Those that have been tried least come first.
    pub pairs: Vec<Pair>,
    /// The same by site, each with a mask of warps.
    pub sites: Vec<(usize, u32)>,
    pub has_untried: bool,
    /// For each length, the pairs that are reached and have not had it.
    pub lacking: [Vec<Pair>; CLASSES],
    /// The reached pairs around a wait that came close to its fuse.
    pub near: Vec<Pair>,
    /// Those at the wait itself. One warp may poll for a whole CTA, and would be lost among the others.
    pub waiters: Vec<Pair>,
}

impl Targets {
    /// Puts a pair of each site before the second of any.
    pub fn let_sites_take_turns(&mut self) {
        let mut by_site: HashMap<usize, u32> = HashMap::new();
        let turn =
            |pair: &Pair| (*pair, *by_site.entry(pair.site).and_modify(|it| *it += 1).or_default());
        let turns: HashMap<Pair, u32> = self.pairs.iter().map(turn).collect();
        self.pairs.sort_by_key(|pair| turns[pair]);
    }
}

impl Learner {
    /// For a trial that is planned before the one ahead of it has run.
    pub fn expect(&mut self, cells: impl Iterator<Item = Cell>) {
        self.learn_by_pair(cells.map(|cell| (cell, false)), false);
    }

    /// Takes the cells of one trial, each with whether its stall fired.
    pub fn learn(&mut self, cells: impl Iterator<Item = (Cell, bool)>) {
        self.learn_by_pair(cells, true);
    }

    fn learn_by_pair(&mut self, cells: impl Iterator<Item = (Cell, bool)>, has_run: bool) {
        let mut fired: HashMap<Pair, u8> = HashMap::new();
        for (Cell { pair, length }, has_fired) in cells {
            *fired.entry(pair).or_default() |= u8::from(has_fired) << length;
        }
        for (pair, lengths) in fired {
            let seen = self.seen.entry(pair).or_default();
            seen.trials += 1;
            seen.misses += u32::from(has_run && lengths == 0);
            seen.lengths |= lengths;
        }
    }

    /// The wait at this site has lasted a quarter of the time that blows its fuse. Returns whether that is news.
    pub fn came_close(&mut self, site: usize) -> bool {
        let is_news = self.close_waits.insert(site);
        self.leads.extend([site; CLOSE_TRIALS].into_iter().filter(|_| is_news));
        is_news
    }

    /// The wait that the next trial should crowd around.
    pub fn take_lead(&mut self) -> Option<usize> {
        self.leads.pop()
    }

    pub fn has_leads(&self) -> bool {
        !self.leads.is_empty()
    }

    pub fn has_tried_nothing(&self) -> bool {
        self.seen.is_empty()
    }

    pub fn stalled(&self) -> usize {
        self.seen.values().filter(|seen| seen.has_fired()).count()
    }

    /// The pairs that have not been stalled, and may yet be.
    pub fn open(&self, sites: usize, warps: u32) -> usize {
        self.allowed(sites, warps).filter(|(_, seen)| seen.is_open()).count()
    }

    fn allowed(&self, sites: usize, warps: u32) -> impl Iterator<Item = (Pair, Seen)> {
        let sites = (0..sites).filter(|site| !self.avoided.contains(site));
        let pairs = sites.flat_map(move |site| (0..warps).map(move |warp| Pair { site, warp }));
        pairs.map(|pair| (pair, self.seen.get(&pair).copied().unwrap_or_default()))
    }

    pub fn targets(&self, sites: usize, warps: u32, lead: Option<usize>, seed: u64) -> Targets {
        let bytes = bytes_for(seed, 2 * sites * warps as usize);
        let bytes = &mut Unstructured::new(&bytes);
        let (mut pairs, mut unreached): (Vec<_>, Vec<_>) =
            self.allowed(sites, warps).partition(|(_, seen)| seen.has_fired() || seen.is_open());
        unreached.retain(|_| pairs.is_empty() || bytes.one_in(RETRY_EVERY));
        bytes.shuffle(&mut pairs);
        pairs.sort_by_key(|(_, seen)| (seen.trials, seen.has_fired()));
        // They were tried least, and must not crowd out those that are known to be reached.
        for pair in unreached {
            pairs.insert(bytes.below(pairs.len() as u32 + 1) as usize, pair);
        }
        let mut masks: BTreeMap<usize, u32> = BTreeMap::new();
        pairs.iter().for_each(|(pair, _)| *masks.entry(pair.site).or_default() |= 1 << pair.warp);
        let reached = |keep: &dyn Fn(Pair, Seen) -> bool| {
            let kept = pairs.iter().filter(|&&(pair, seen)| seen.has_fired() && keep(pair, seen));
            kept.map(|&(pair, _)| pair).collect()
        };
        Targets {
            has_untried: pairs.iter().any(|(_, seen)| seen.trials == 0),
            lacking: std::array::from_fn(|length| {
                reached(&|_, seen| seen.lengths >> length & 1 == 0)
            }),
            near: reached(&|pair, _| lead.is_some_and(|wait| pair.site.abs_diff(wait) <= NEAR)),
            waiters: reached(&|pair, _| lead == Some(pair.site)),
            sites: masks.into_iter().collect(),
            pairs: pairs.into_iter().map(|(pair, _)| pair).collect(),
        }
    }
}
