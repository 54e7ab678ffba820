//! Which (site, warp) pairs of a kernel have been stalled, and which the next run's plans go to.
//! In a warp-specialised kernel most warps never come to most sites.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fastrand::Rng;

/// A pair counts as unreached when its stalls fired in none of so many runs.
const MISSES: u32 = 2;
/// Only some CTAs or launches may reach it, so one run in so many tries it again.
const RETRY_EVERY: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pair {
    /// An index into the kernel's sites.
    pub site: usize,
    pub warp: u32,
}

#[derive(Clone, Copy, Debug, Default)]
struct Tries {
    runs: u32,
    has_fired: bool,
}

#[derive(Clone, Debug, Default)]
pub struct PairCoverage {
    tries: HashMap<Pair, Tries>,
    /// The sites whose stalls bring on a failure that has been found already.
    pub avoided: BTreeSet<usize>,
}

/// Where one run's stalls go.
pub(super) struct Targets {
    /// Those that have been tried least come first.
    pub pairs: Vec<Pair>,
    /// The same by site, each with a mask of warps.
    pub sites: Vec<(usize, u32)>,
    pub has_untried: bool,
}

impl Tries {
    fn is_open(self) -> bool {
        !self.has_fired && self.runs < MISSES
    }
}

impl PairCoverage {
    /// Once for each run that gave the pair a stall.
    pub fn record(&mut self, pair: Pair, has_fired: bool) {
        let tries = self.tries.entry(pair).or_default();
        *tries = Tries { runs: tries.runs + 1, has_fired: tries.has_fired || has_fired };
    }

    pub fn stalled(&self) -> usize {
        self.tries.values().filter(|tries| tries.has_fired).count()
    }

    /// Those that have not been stalled, and may yet be.
    pub fn open(&self, sites: usize, warps: u32) -> usize {
        self.allowed(sites, warps).filter(|(_, tries)| tries.is_open()).count()
    }

    fn allowed(&self, sites: usize, warps: u32) -> impl Iterator<Item = (Pair, Tries)> {
        let sites = (0..sites).filter(|site| !self.avoided.contains(site));
        let pairs = sites.flat_map(move |site| (0..warps).map(move |warp| Pair { site, warp }));
        pairs.map(|pair| (pair, self.tries.get(&pair).copied().unwrap_or_default()))
    }

    pub(super) fn targets(&self, sites: usize, warps: u32, rng: &mut Rng) -> Targets {
        let (mut pairs, mut unreached): (Vec<_>, Vec<_>) =
            self.allowed(sites, warps).partition(|(_, tries)| tries.has_fired || tries.is_open());
        unreached.retain(|_| pairs.is_empty() || rng.u32(..RETRY_EVERY) == 0);
        rng.shuffle(&mut pairs);
        pairs.sort_by_key(|(_, tries)| (tries.runs, tries.has_fired));
        // They were tried least, and must not crowd out those that are known to be reached.
        for pair in unreached {
            pairs.insert(rng.usize(..=pairs.len()), pair);
        }
        let mut masks: BTreeMap<usize, u32> = BTreeMap::new();
        pairs.iter().for_each(|(pair, _)| *masks.entry(pair.site).or_default() |= 1 << pair.warp);
        Targets {
            has_untried: pairs.iter().any(|(_, tries)| tries.runs == 0),
            pairs: pairs.into_iter().map(|(pair, _)| pair).collect(),
            sites: masks.into_iter().collect(),
        }
    }
}
