//! Who stalls where, and for how long. A plan is launch data: no plan needs a recompile.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Invalid, Site};

/// A CTA takes the first [`Plan::STALLS_PER_CTA`] stalls that pick it, and a warp the first of
/// those that names it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    pub stalls: Vec<Stall>,
}

/// `S` is a [`Site`] in a case, and the site's number in one build on the way to the worker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stall<S = Arc<Site>> {
    pub site: S,
    /// Which launches of the burst.
    pub launches: Pick,
    /// Which CTAs, by linear index in the grid.
    pub ctas: Pick,
    /// Bit `w` stalls warp `w` of those CTAs.
    pub warps: u32,
    pub visits: Visits,
    /// What `nanosleep` is asked for; it gives up to twice that.
    pub ns: u32,
}

/// The indexes `first`, `first + every`, ...; or `first` alone if `every` is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pick {
    pub first: u32,
    pub every: u32,
}

/// A thread stalls on `count` visits to the site in a row, after passing it `skip` times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Visits {
    pub skip: u16,
    pub count: u16,
}

impl Plan {
    pub const MAX_STALLS: usize = 1024;
    pub const STALLS_PER_CTA: usize = 2;
    /// Each CTA has a row of stalls, and larger grids wrap around.
    pub const MAX_ROWS: u32 = 4096;

    /// The indexes of the stalls that share their CTAs and launches with the next one.
    pub fn pairs(&self) -> impl Iterator<Item = usize> {
        let place = |index: usize| (self.stalls[index].launches, self.stalls[index].ctas);
        (1..self.stalls.len())
            .filter(move |&next| place(next - 1) == place(next))
            .map(|next| next - 1)
    }

    /// The symbol of the closed kernel that it stalls, if it stalls one.
    pub fn closed_kernel(&self) -> Option<&str> {
        self.stalls.iter().find(|stall| stall.site.is_closed).map(|stall| &*stall.site.function)
    }

    /// The fewest rows that give each CTA its stalls, where the grid is a library's and not known ahead.
    pub fn rows_for_any_grid<S>(stalls: &[Stall<S>]) -> u32 {
        let repeats_after = |rows: &u32| {
            let fits = |Pick { first, every }| first < every && rows.is_multiple_of(every);
            stalls.iter().all(|stall| fits(stall.ctas))
        };
        (1..Self::MAX_ROWS).find(repeats_after).unwrap_or(Self::MAX_ROWS)
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        Invalid::unless(self.stalls.len() <= Self::MAX_STALLS, "a plan has at most 1024 stalls")?;
        Invalid::unless(
            self.stalls.iter().all(|stall| stall.total_ns() <= Stall::MAX_TOTAL_NS),
            "a stall's visits add up to at most 200 µs",
        )
    }
}

impl Stall {
    /// On any GPU. One that sleeps coarsely has a longer shortest stall, by its calibration.
    pub const MIN_NS: u32 = 100;
    pub const MAX_NS: u32 = 100_000;
    /// A launch lasts as long as its slowest warp, so each warp's sleep is capped.
    pub const MAX_TOTAL_NS: u64 = 200_000;

    /// The classes by which coverage counts lengths, equal on a log scale.
    pub const LENGTHS: [RangeInclusive<u32>; 4] =
        [Self::MIN_NS..=562, 563..=3162, 3163..=17_782, 17_783..=Self::MAX_NS];
}

impl<S> Stall<S> {
    pub fn length_class(&self) -> usize {
        Stall::LENGTHS[1..].iter().filter(|class| self.ns >= *class.start()).count()
    }

    /// The bit of its warp, or 0 if it names several: then its firing does not tell which slept.
    pub fn lone_warp(&self) -> u32 {
        if self.warps.is_power_of_two() { self.warps } else { 0 }
    }

    pub fn total_ns(&self) -> u64 {
        u64::from(self.ns) * u64::from(self.visits.count)
    }

    pub fn at<T>(&self, site: T) -> Stall<T> {
        let Stall { launches, ctas, warps, visits, ns, .. } = *self;
        Stall { site, launches, ctas, warps, visits, ns }
    }

    /// Who stalls, such as "warp 3 of every CTA".
    pub fn who(&self) -> String {
        let ctas = self.ctas.describe("CTA");
        let place = match self.launches {
            Pick::ALL => ctas,
            launches => format!("{ctas} in {}", launches.describe("launch")),
        };
        let (low, count) = (self.warps.trailing_zeros(), self.warps.count_ones());
        match count {
            32 => format!("all warps of {place}"),
            1 => format!("warp {low} of {place}"),
            2.. if (self.warps >> low).trailing_ones() == count => {
                format!("warps {low}-{} of {place}", low + count - 1)
            }
            _ => format!("warps {:#x} of {place}", self.warps),
        }
    }
}

impl Pick {
    pub const ALL: Pick = Pick { first: 0, every: 1 };
    pub const EVEN: Pick = Pick { first: 0, every: 2 };
    pub const ODD: Pick = Pick { first: 1, every: 2 };

    pub fn only(index: u32) -> Pick {
        Pick { first: index, every: 0 }
    }

    pub fn contains(self, index: u32) -> bool {
        index.checked_sub(self.first).is_some_and(|past| past.is_multiple_of(self.every))
    }

    /// The picked indexes below `end`.
    pub fn below(self, end: u32) -> impl Iterator<Item = u32> {
        let step = if self.every == 0 { usize::MAX } else { self.every as usize };
        (self.first..end).step_by(step)
    }

    fn describe(self, noun: &str) -> String {
        match self {
            Pick::ALL => format!("every {noun}"),
            Pick { first, every: 0 } => format!("{noun} {first}"),
            Pick { first, every } => format!("one {noun} in {every} from {first}"),
        }
    }
}

impl fmt::Display for Visits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first = u32::from(self.skip) + 1;
        match self.count {
            1 => write!(f, "visit {first}"),
            count => write!(f, "visits {first}-{}", first + u32::from(count) - 1),
        }
    }
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ns for {} before {}, {}", self.ns, self.who(), self.site, self.visits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pick_lists_what_it_contains() {
        for (pick, expected) in [
            (Pick::ALL, vec![0, 1, 2, 3, 4, 5]),
            (Pick::only(2), vec![2]),
            (Pick::only(6), vec![]),
            (Pick { first: 1, every: 3 }, vec![1, 4]),
        ] {
            assert_eq!(pick.below(6).collect::<Vec<_>>(), expected);
            assert_eq!((0..6).filter(|&index| pick.contains(index)).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn picks_that_repeat_need_few_rows_and_any_other_needs_all() {
        let rows = |picks: &[Pick]| {
            let (launches, visits) = (Pick::ALL, Visits { skip: 0, count: 1 });
            let stall = |&ctas| Stall { site: (), launches, ctas, warps: 1, visits, ns: 100 };
            Plan::rows_for_any_grid(&Vec::from_iter(picks.iter().map(stall)))
        };
        assert_eq!(rows(&[Pick::ALL]), 1);
        assert_eq!(rows(&[Pick { first: 1, every: 4 }, Pick { first: 5, every: 6 }]), 12);
        assert_eq!([Pick::only(0), Pick { first: 4, every: 4 }].map(|it| rows(&[it])), [4096; 2]);
    }

    #[test]
    fn a_stall_reads_as_a_sentence() {
        let stall = Stall {
            site: Arc::new(Site::example("bar.sync", 12, "__syncthreads();")),
            launches: Pick::ALL,
            ctas: Pick::only(0),
            warps: 0xf0,
            visits: Visits { skip: 1, count: 2 },
            ns: 800,
        };
        let expected = "800 ns for warps 4-7 of CTA 0 before bar.sync at kernel.cu:12, visits 2-3";
        assert_eq!(stall.to_string(), expected);
    }
}
