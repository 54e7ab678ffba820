//! Deals one trial's stalls to the launches of a kernel, whatever launches it. The CTAs of a launch
//! fall into rows, and each row is an experiment of its own.
//!
//! Launches take these turns:
//!
//! - A *sweep* gives each row the (site, warp) pair that has been tried least, or that lacks some length.
//! - *One site* goes to all rows, since a stall before a grid-wide barrier hides another CTA's after it.
//! - *Random* rows get single warps, warpgroups and whole CTAs, alone or in pairs, on chosen visits.

use std::ops::RangeInclusive;

use arbitrary::Unstructured;

use super::draws::{Draw, bytes_for, derived};
use super::learner::{Pair, Targets};
use crate::case::{Pick, Stall, Visits};

/// For one row, at most.
const CHOICES: usize = 20;

/// What the rows of one launch are given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Turn {
    /// The next (site, warp) pairs.
    Sweep,
    /// The next of those that lack a length, while there are any.
    Lengths,
    /// One site for all, since a stall of one CTA before a grid-wide barrier hides another's after it.
    OneSite,
    Random,
    /// Long stalls around a wait that came close to its fuse.
    Near,
    /// The warps of that wait come as late as they can to some of its visits, in some of the CTAs.
    LateWaiters,
}

/// Each poll is a visit, but a waiter that is late at each needs no second poll, so its first few reach
/// a later wait. So many of them share the time that a warp may sleep.
const FIRST_VISITS: [u16; 4] = [1, 2, 4, 8];
/// The longest stall reaches a later wait only by skipping the polls before it, up to so many.
const SKIPPED_POLLS: u32 = 64;

const TURNS: &[Turn] = &[Turn::Sweep, Turn::OneSite, Turn::Random, Turn::Lengths, Turn::Random];
const TURNS_WITH_UNTRIED_PAIRS: &[Turn] = &[Turn::Sweep, Turn::OneSite, Turn::Sweep, Turn::Random];

/// The stalls of one launch, each with its row, in the order of the rows.
pub type Hand = Vec<(u32, Stall<usize>)>;

pub struct Dealer {
    /// It has a pair at least.
    pub targets: Targets,
    pub warps: u32,
    pub rows: u32,
    /// A row may get two stalls.
    pub with_pairs: bool,
    pub shortest_ns: u32,
    /// Long enough to outlast most of what a peer could be doing.
    pub sweep_ns: RangeInclusive<u32>,
    /// Otherwise the seed picks the first turn, so that trials with one launch get every turn.
    pub starts_with_sweep: bool,
    pub seed: u64,
}

impl Dealer {
    pub fn deal(&self, launch: u32) -> Hand {
        let bytes = launch_bytes(self.seed, launch, self.rows);
        self.deal_from(launch, &mut Unstructured::new(&bytes))
    }

    fn deal_from(&self, launch: u32, bytes: &mut Unstructured) -> Hand {
        let Targets { pairs, sites, lacking, near, waiters, .. } = &self.targets;
        let (turn, round) = self.turn(launch);
        let lacking =
            Vec::from_iter(lacking.iter().zip(Stall::LENGTHS).filter(|it| !it.0.is_empty()));
        let any_ns = 2 * self.shortest_ns..=Stall::MAX_NS;
        match turn {
            Turn::Sweep => self.sweep(pairs, round, self.scale(&self.sweep_ns, bytes), 4),
            Turn::Lengths if !lacking.is_empty() => {
                let (pairs, lengths) =
                    &lacking[(self.seed as u16 as usize + round) % lacking.len()];
                self.sweep(pairs, round / lacking.len(), self.scale(lengths, bytes), 1)
            }
            Turn::OneSite => {
                let site = sites[((self.seed >> 16) as u16 as usize + round) % sites.len()];
                self.at_random(&self.sweep_ns, bytes, |bytes| self.some_warps(site, bytes))
            }
            Turn::Lengths | Turn::Random => {
                self.at_random(&any_ns, bytes, |bytes| self.some_warps(*bytes.one_of(sites), bytes))
            }
            Turn::Near => {
                self.at_random(&Stall::LENGTHS[Stall::LENGTHS.len() - 1], bytes, |bytes| {
                    let &Pair { site, warp } = bytes.one_of(near);
                    (site, 1 << warp)
                })
            }
            Turn::LateWaiters => to_some_rows(self.rows, bytes, |bytes| {
                let &Pair { site, warp } = bytes.one_of(waiters);
                let visits = match round % 2 {
                    0 => Visits { skip: 0, count: *bytes.one_of(&FIRST_VISITS) },
                    _ => Visits { skip: bytes.log_uniform(1, SKIPPED_POLLS) as u16, count: 2 },
                };
                let mut stall = everywhere(site, 1 << warp, visits, 0);
                stall.set_length_on_same_visits(Stall::MAX_NS);
                Vec::from_iter((self.rows == 1 || bytes.one_in(2)).then_some(stall))
            }),
        }
    }

    /// With the number of earlier launches that had the same turn.
    fn turn(&self, launch: u32) -> (Turn, usize) {
        let turns: &[Turn] = match &self.targets {
            Targets { waiters, .. } if !waiters.is_empty() => &[Turn::Near, Turn::LateWaiters],
            Targets { near, .. } if !near.is_empty() => &[Turn::Near],
            Targets { has_untried: true, .. } => TURNS_WITH_UNTRIED_PAIRS,
            _ => TURNS,
        };
        let first = if self.starts_with_sweep { 0 } else { self.seed as usize % turns.len() };
        let turn = turns[(first + launch as usize) % turns.len()];
        let count = |part: &[Turn]| part.iter().filter(|&&other| other == turn).count();
        let before =
            |at: usize| at / turns.len() * count(turns) + count(&turns[..at % turns.len()]);
        (turn, before(first + launch as usize) - before(first))
    }

    /// A launch lasts as long as its longest stall, so its stalls are of one scale.
    fn scale(&self, lengths: &RangeInclusive<u32>, bytes: &mut Unstructured) -> u32 {
        let low = self.shortest_ns.max(*lengths.start());
        bytes.log_uniform(low, low.max(*lengths.end()))
    }

    fn sweep(&self, pairs: &[Pair], round: usize, ns: u32, count: u16) -> Hand {
        let swept = |row: u32| {
            let Pair { site, warp } =
                pairs[(round * self.rows as usize + row as usize) % pairs.len()];
            (row, everywhere(site, 1 << warp, Visits { skip: 0, count }, ns))
        };
        (0..self.rows).map(swept).collect()
    }

    /// `place` gives a site and a mask of warps.
    fn at_random(
        &self,
        lengths: &RangeInclusive<u32>,
        bytes: &mut Unstructured,
        place: impl Fn(&mut Unstructured) -> (usize, u32),
    ) -> Hand {
        let scale = self.scale(lengths, bytes);
        let stall = |bytes: &mut Unstructured| {
            let ((site, warps), ns) =
                (place(bytes), bytes.between(self.shortest_ns.max(scale / 2), scale));
            let skip = if bytes.one_in(3) { bytes.log_uniform(1, 32) } else { 0 };
            let most = (Stall::MAX_TOTAL_NS / 4 / u64::from(ns)).clamp(1, 64) as u32;
            let visits = Visits { skip: skip as u16, count: bytes.log_uniform(1, most) as u16 };
            everywhere(site, warps, visits, ns)
        };
        to_some_rows(self.rows, bytes, |bytes| {
            let count = 1 + usize::from(self.with_pairs && bytes.one_in(4));
            (0..count).map(|_| stall(bytes)).collect()
        })
    }

    /// With one at least of the warps that may come to the site. Skew finds races and a uniform delay
    /// hides them, so most stalls take one warp.
    fn some_warps(&self, (site, reached): (usize, u32), bytes: &mut Unstructured) -> (usize, u32) {
        let warp = *bytes.one_of(&Vec::from_iter((0..32).filter(|warp| reached >> warp & 1 == 1)));
        let spared = (warp + 1 + bytes.below(self.warps - 1)) % self.warps;
        let warps = match bytes.below(8) {
            7 => u32::MAX,
            6 => 0xf << (warp / 4 * 4),
            5 if spared != warp => !(1 << spared),
            _ => 1 << warp,
        };
        (site, warps)
    }
}

pub fn launch_bytes(seed: u64, launch: u32, rows: u32) -> Vec<u8> {
    bytes_for(derived(seed, launch.into()), CHOICES * (1 + rows as usize))
}

/// Races between CTAs need some that run ahead freely, so half of the launches leave half out.
pub fn to_some_rows(
    rows: u32,
    bytes: &mut Unstructured,
    stalls: impl Fn(&mut Unstructured) -> Vec<Stall<usize>>,
) -> Hand {
    let (half_free, mut hand) = (rows > 1 && bytes.one_in(2), Vec::new());
    for row in 0..rows {
        if !(half_free && bytes.one_in(2)) {
            hand.extend(stalls(bytes).into_iter().map(|stall| (row, stall)));
        }
    }
    hand
}

pub fn everywhere(site: usize, warps: u32, visits: Visits, ns: u32) -> Stall<usize> {
    Stall { site, launches: Pick::ALL, ctas: Pick::ALL, warps, visits, ns }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;

    use super::super::learner::{Cell, Learner};
    use super::*;

    #[test]
    fn any_bytes_deal_stalls_that_a_kernel_can_take() {
        let values = (vec(0..=u8::MAX, 0..600), 1..=32_u32, 1..9_u32, 0..u64::MAX, 100..3000_u32);
        crate::properties::for_all(300, values, |(bytes, warps, rows, seed, shortest_ns)| {
            let mut learner = Learner::default();
            let pairs =
                learner.targets(5, warps, None, 0).pairs.into_iter().skip(seed as usize % 2);
            learner.learn(pairs.map(|pair| (Cell { pair, length: 2 }, pair.warp % 2 == 0)));
            learner.avoided.insert(3);
            let targets = learner.targets(5, warps, (seed % 5 == 0).then_some(1), seed);
            let sweep_ns = 2000..=50_000;
            let dealer = Dealer {
                targets,
                warps,
                rows,
                with_pairs: true,
                shortest_ns,
                sweep_ns,
                starts_with_sweep: false,
                seed,
            };
            for launch in 0..TURNS.len() as u32 {
                for (row, stall) in dealer.deal_from(launch, &mut Unstructured::new(&bytes)) {
                    assert!(row < rows && [0, 1, 2, 4].contains(&stall.site), "{stall:?}");
                    assert!(stall.warps.trailing_zeros() < warps, "{stall:?}");
                    assert!(stall.total_ns() <= Stall::MAX_TOTAL_NS && stall.ns >= shortest_ns);
                }
            }
        });
    }
}
