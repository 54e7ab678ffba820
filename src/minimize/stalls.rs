//! The steps that shrink a plan. A stall is simplest in every launch and every CTA, which also
//! fails most often, for one warp, and on one early visit.

use std::collections::HashSet;

use super::candidates::{FEW_STALLS, alone, focused, suspects, with_stall, with_stalls};
use super::search::CaseShrinker;
use super::series::Halt;
use crate::case::{Case, Pick, Stall, Visits};

/// The lengths that a minimal stall can have, in nanoseconds.
const LENGTHS: [u32; 11] = [125, 250, 500, 1000, 2000, 4000, 8000, 16_000, 32_000, 64_000, 100_000];

/// The trials that may go to trying stalls one by one.
const SCAN_TRIALS: u32 = 4000;

impl CaseShrinker<'_> {
    pub fn drop_stalls(&mut self) -> Result<(), Halt> {
        let case = self.case();
        if self.take(with_stalls(&case, Vec::new()))? || case.plan.stalls.len() < 2 {
            return Ok(());
        }
        let suspects = suspects(&case.plan, &self.best.failure);
        if self.take_first(suspects.iter().take(FEW_STALLS).flat_map(|&at| alone(&case, at)))? {
            return Ok(());
        }
        // Halving takes a hit for each half, and a scan takes only one.
        if self.hits_are_costly() && self.scan_stalls()? {
            return Ok(());
        }
        if !suspects.is_empty() {
            let stalls = case.plan.stalls.iter().enumerate();
            let kept =
                stalls.filter(|(at, _)| suspects.contains(at)).map(|(_, stall)| stall.clone());
            self.take(with_stalls(&case, kept.collect()))?;
        }
        self.take_first(focused(&self.best.case, &self.best.failure))?;

        let mut chunk = self.best.case.plan.stalls.len();
        while chunk > 1 && self.best.case.plan.stalls.len() > 1 {
            chunk = chunk.min(self.best.case.plan.stalls.len()).div_ceil(2);
            // Several weak stalls may hold the rate together, where one in every CTA would do.
            if !self.drop_chunks(chunk)?
                && self.best.case.plan.stalls.len() <= 32
                && self.scan_stalls()?
            {
                break;
            }
        }
        Ok(())
    }

    /// One pass of delta debugging; says whether any chunk went.
    fn drop_chunks(&mut self, chunk: usize) -> Result<bool, Halt> {
        let (mut start, mut dropped) = (0, false);
        while start < self.best.case.plan.stalls.len() {
            let mut stalls = self.best.case.plan.stalls.clone();
            stalls.drain(start..stalls.len().min(start + chunk));
            match !stalls.is_empty() && self.take(with_stalls(&self.best.case, stalls))? {
                true => dropped = true,
                false => start += chunk,
            }
        }
        Ok(dropped)
    }

    /// Tries each different stall alone, those of the failing launch first.
    fn scan_stalls(&mut self) -> Result<bool, Halt> {
        let (case, launch) = (self.case(), self.best.failure.launch());
        let stalls = &case.plan.stalls;
        let mut order: Vec<usize> = (0..stalls.len()).collect();
        order.sort_by_key(|&at| !launch.is_some_and(|launch| stalls[at].launches.contains(launch)));
        let mut seen = HashSet::new();
        order.retain(|&at| {
            let Stall { ref site, warps, visits, ns, .. } = stalls[at];
            seen.insert((site, warps, visits.skip, visits.count, ns))
        });
        let variants = (0..3).flat_map(|variant| order.iter().map(move |&at| (at, variant)));
        let cases = variants.map(|(at, variant)| alone(&case, at)[variant].clone());
        self.take_first(cases.take((SCAN_TRIALS / self.tries()) as usize))
    }

    pub fn simplify_picks(&mut self) -> Result<(), Halt> {
        let picks: [fn(&mut Stall) -> &mut Pick; 2] =
            [|stall| &mut stall.launches, |stall| &mut stall.ctas];
        for index in self.few_stalls() {
            for pick in picks {
                let with = |case: &Case, new| with_stall(case, index, |stall| *pick(stall) = new);
                let old = *pick(&mut self.stall(index));
                if old == Pick::ALL || self.take(with(&self.best.case, Pick::ALL))? {
                    continue;
                }
                let alone = self.take(with(&self.best.case, Pick::only(old.first)))?;
                let every = if alone { 0 } else { old.every };
                self.descend(0, old.first.into(), |case, first| {
                    with(case, Pick { first: first as u32, every })
                })?;
            }
        }
        Ok(())
    }

    /// A stall on a late visit would hold up the sizes that give the loop so many trips.
    pub fn free_stalls_from_visits(&mut self) -> Result<(), Halt> {
        for index in self.few_stalls() {
            let Visits { skip, count } = self.stall(index).visits;
            if skip > 0 {
                let cover = |stall: &mut Stall| stall.cover_visits(skip.saturating_add(count));
                self.take(with_stall(&self.best.case, index, cover))?;
            }
        }
        Ok(())
    }

    pub fn narrow_stalls(&mut self) -> Result<(), Halt> {
        if self.hits_are_costly() {
            self.simplify_picks()?;
        }
        for index in self.few_stalls() {
            self.narrow_warps(index)?;
            let with = |case: &Case, skip: i64, count: i64| {
                let visits = Visits { skip: skip as u16, count: count as u16 };
                with_stall(case, index, |stall| stall.visits = visits)
            };
            let visits = |search: &Self| {
                let Visits { skip, count } = search.stall(index).visits;
                (i64::from(skip), i64::from(count))
            };
            let (skip, count) = visits(self);
            self.descend(1, count, |case, count| with(case, skip, count))?;
            let (skip, count) = visits(self);
            self.descend(1, count, |case, fewer| with(case, skip + count - fewer, fewer))?;
            let (skip, count) = visits(self);
            self.descend(0, skip, |case, skip| with(case, skip, count))?;
        }
        Ok(())
    }

    /// To one warp, or else to the smallest aligned group: a pair, a warpgroup, and so on.
    fn narrow_warps(&mut self, index: usize) -> Result<(), Halt> {
        let case = self.case();
        let (_, warps) = self.trials.oracle.geometry(&case).unwrap_or((0, 0));
        let groups = self.stall(index).fewer_warps(warps);
        self.take_first(groups.map(|group| with_stall(&case, index, |stall| stall.warps = group)))
            .map(drop)
    }

    /// To `margin` times the shortest length that works: `nanosleep` is inexact, and a reproducer's
    /// timing differs from the worker's.
    pub fn tune_stall_lengths(&mut self, margin: u32) -> Result<(), Halt> {
        for index in self.few_stalls() {
            self.stage(|search| {
                let (case, ns) = (search.case(), search.stall(index).ns);
                let lasting = |ns| with_stall(&case, index, |stall| stall.set_length(ns));
                let mut edge = ns;
                let useful = search.trials.oracle.shortest_stall_ns()..ns;
                for shorter in LENGTHS.into_iter().filter(|length| useful.contains(length)) {
                    if search.holds(lasting(shorter))?.is_some() {
                        edge = shorter;
                        break;
                    }
                }
                let margins =
                    [margin, 2].map(|times| edge.saturating_mul(times).min(Stall::MAX_NS));
                search
                    .take_first(margins.into_iter().take_while(|&new| new != ns).map(lasting))
                    .map(drop)
            })?;
        }
        Ok(())
    }

    fn few_stalls(&self) -> std::ops::Range<usize> {
        let stalls = self.best.case.plan.stalls.len();
        0..if stalls <= FEW_STALLS { stalls } else { 0 }
    }

    fn stall(&self, index: usize) -> Stall {
        self.best.case.plan.stalls[index].clone()
    }
}
