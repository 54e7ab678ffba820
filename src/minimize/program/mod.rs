//! Shrinks a failed run of a user's program to one experiment. A run costs a process, so there are
//! a few dozen to spend: the run's experiments are halved by site, and then by warps. Each half is
//! dealt to all CTAs of all launches, so that the failure gets likelier as they get fewer.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

mod stronger;

pub use stronger::strengthen;

use super::Probe;
use super::series::{Halt, Series};
use crate::case::{Pick, Stall};
use crate::search::program::{Experiment, Kernel, RunPlan, Stalls};
use crate::verdict::Failure;

/// Lengths that a stall on every visit is tried with. A hit or two cannot tell whether the short one
/// only just fails, so it is for failures that the long one hides, or whose visit it does not last to.
const EVERY_VISIT_NS: [u32; 2] = [16_000, 4000];
/// A stall in every CTA can hide a race between CTAs.
const CTAS: [Pick; 4] = [Pick::ALL, Pick::ODD, Pick::EVEN, Pick { first: 0, every: 64 }];
/// The chance that is left of taking a command's own failures for a hit.
const BY_CHANCE: f64 = 0.05;
const MAX_EXTRA_HITS: f64 = 8.0;

pub struct FailedRun {
    pub plan: RunPlan,
    pub failure: Failure,
    /// Those of the CTAs that were seen to hang, the likeliest first.
    pub suspects: Vec<Experiment>,
    /// Each with the launch that had it.
    pub experiments: Vec<(u32, Experiment)>,
    /// How often each kernel was launched.
    pub launches: Vec<(String, u32)>,
    /// The runs that the search took to hit it.
    pub runs: u32,
    /// The share of runs with no stalls that fail in the same way.
    pub by_itself: f64,
}

impl FailedRun {
    fn experiments_in(&self, launches: Range<u32>) -> Vec<Experiment> {
        let within = self.experiments.iter().filter(|(launch, _)| launches.contains(launch));
        within.map(|(_, experiment)| experiment.clone()).collect()
    }
}

pub struct ShrunkRun {
    /// The simplest that has failed. It was minimised if its stalls are `None` or `Exactly`.
    pub plan: RunPlan,
    pub failure: Failure,
    /// No budget cut it short.
    pub complete: bool,
    /// One of these brings the failure on, as far as is known.
    pub suspects: Vec<Experiment>,
}

impl ShrunkRun {
    pub fn is_minimal(&self) -> bool {
        matches!(self.plan.stalls, Stalls::None | Stalls::Exactly(_))
    }

    /// The one kernel that it has been narrowed to.
    pub fn kernel(&self) -> Option<&Arc<Kernel>> {
        let kernel = &self.suspects.first()?.kernel;
        let is_narrowed = matches!(self.plan.stalls, Stalls::Among(_) | Stalls::Exactly(_));
        (is_narrowed && self.suspects.iter().all(|it| Arc::ptr_eq(&it.kernel, kernel)))
            .then_some(kernel)
    }

    /// The one site of that kernel, or else the first of its one pair of stalls.
    pub fn site(&self) -> Option<usize> {
        let site = self.kernel().map(|_| self.suspects[0].stalls[0].site)?;
        self.suspects.iter().all(|it| it.stalls[0].site == site).then_some(site)
    }
}

struct RunShrinker<'a> {
    run: &'a mut dyn FnMut(&RunPlan) -> Probe,
    /// The simplest plan that has failed, and how.
    best: RunPlan,
    failure: Failure,
    /// The runs without a hit after which a part counts as clean.
    tries: u32,
    /// The hits in a row that are asked for on top, of a command that also fails by itself.
    extra_hits: u32,
    is_known: &'a dyn Fn(&Kernel, &Failure) -> bool,
}

/// It stops at the site of a failure that `is_known` in its kernel.
pub fn shrink_run(
    failed: FailedRun,
    is_known: &dyn Fn(&Kernel, &Failure) -> bool,
    run: &mut dyn FnMut(&RunPlan) -> Probe,
) -> ShrunkRun {
    let (best, failure) = (failed.plan.clone(), failed.failure.clone());
    let in_a_row = (BY_CHANCE.ln() / failed.by_itself.min(0.99).ln()).ceil();
    let extra_hits = (in_a_row - 1.0).clamp(0.0, MAX_EXTRA_HITS) as u32;
    let (tries, all) = ((2 + failed.runs).min(12), failed.experiments_in(RunPlan::EVERY_LAUNCH));
    let mut shrinker = RunShrinker { run, best, failure, tries, extra_hits, is_known };
    let complete = shrinker.shrink(failed).is_ok();
    let RunShrinker { best: plan, failure, .. } = shrinker;
    let suspects = match &plan.stalls {
        Stalls::None => Vec::new(),
        Stalls::Among(experiments) => experiments.to_vec(),
        Stalls::Exactly(experiment) => vec![experiment.clone()],
        _ => all,
    };
    ShrunkRun { plan, failure, complete, suspects }
}

impl RunShrinker<'_> {
    fn shrink(&mut self, failed: FailedRun) -> Result<(), Halt> {
        if failed.experiments.is_empty() {
            self.best.stalls = Stalls::None;
        } else if self.take(self.with(Stalls::None), 1)? {
            // The controls were only lucky.
        } else if self.isolate_surely(&failed)? {
            self.simplify()?;
        } else {
            for _ in 0..self.tries {
                if self.take(self.with(Stalls::None), 1)? {
                    break;
                }
            }
        }
        if self.best.gap_us > 0 {
            self.take(RunPlan { gap_us: 0, ..self.best.clone() }, self.sure())?;
        }
        if let Some(Experiment { kernel, .. }) = self.experiment() {
            let counts = failed.launches.iter().filter(|(symbol, _)| *symbol == kernel.symbol);
            self.choose_launch(counts.map(|(_, count)| *count).max().unwrap_or(0))?;
        }
        Ok(())
    }

    /// Makes it the best plan if it fails in so many runs in a row.
    fn take(&mut self, mut plan: RunPlan, runs: u32) -> Result<bool, Halt> {
        let hits = runs + self.extra_hits;
        let series = Series::until(Series::in_a_row(hits), || {
            self.best.seed = self.best.seed.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
            plan.seed = self.best.seed;
            (self.run)(&plan)
        });
        let Series { rate, failure, .. } = series.unless_halted()?;
        let Some(failure) = failure.filter(|_| rate.hits == hits) else { return Ok(false) };
        (self.best, self.failure) = (plan, failure);
        Ok(true)
    }

    /// Of a failure that has a finding, only the site is wanted.
    fn stop_if_known(&self) -> Result<(), Halt> {
        let kernel = match &self.best.stalls {
            Stalls::Among(experiments) => &experiments[0].kernel,
            Stalls::Exactly(experiment) => &experiment.kernel,
            _ => return Ok(()),
        };
        if (self.is_known)(kernel, &self.failure) { Err(Halt) } else { Ok(()) }
    }

    /// The hits that show that a change has kept the failure likely.
    fn sure(&self) -> u32 {
        if self.failure.is_costly() { 1 } else { 2 }
    }

    fn with(&self, stalls: Stalls) -> RunPlan {
        RunPlan { stalls, ..self.best.clone() }
    }

    fn experiment(&self) -> Option<Experiment> {
        match &self.best.stalls {
            Stalls::Exactly(experiment) => Some(experiment.clone()),
            _ => None,
        }
    }

    /// Each step rests on one hit. If one of those came by luck, as when another process takes the GPU
    /// in the middle of a launch, the result does not fail again, and each step is asked for one more.
    fn isolate_surely(&mut self, failed: &FailedRun) -> Result<bool, Halt> {
        let before = self.best.clone();
        let is_isolated = self.isolate_anyhow(failed)?;
        let is_narrowed = matches!(self.best.stalls, Stalls::Among(_) | Stalls::Exactly(_));
        for _ in 0..self.tries {
            if !is_narrowed || self.failure.is_costly() || self.take(self.best.clone(), 1)? {
                return Ok(is_isolated);
            }
        }
        let afresh = RunPlan { seed: self.best.seed, ..before };
        let doubted = std::mem::replace(&mut self.best, afresh);
        self.extra_hits += 1;
        let again = self.isolate_anyhow(failed);
        if !matches!(again, Ok(true)) {
            // A rare failure does not come twice in a row, and may have been isolated rightly.
            (self.best, self.extra_hits) = (doubted, self.extra_hits - 1);
        }
        again.map(|is_isolated_again| is_isolated || is_isolated_again)
    }

    fn isolate_anyhow(&mut self, failed: &FailedRun) -> Result<bool, Halt> {
        let all = failed.experiments_in(RunPlan::EVERY_LAUNCH);
        let is_isolated =
            self.isolate(&failed.suspects, all)? || self.isolate_in_one_launch(failed)?;
        if is_isolated {
            self.stop_if_known()?;
        }
        Ok(is_isolated)
    }

    fn isolate(&mut self, suspects: &[Experiment], mut all: Vec<Experiment>) -> Result<bool, Halt> {
        for suspect in suspects.iter().take(2) {
            if self.alone(suspect, &CTAS[..1])? {
                return Ok(true);
            }
        }
        let first = |experiment: &Experiment| experiment.stalls[0].clone();
        let place =
            |it: &Experiment| (it.kernel.symbol.clone(), Arc::as_ptr(&it.kernel), first(it).site);
        // The second stall of a pair may be the one that matters, so each also stands alone.
        let singles = all.iter().flat_map(|experiment| {
            experiment.stalls.iter().map(|stall| Experiment {
                kernel: experiment.kernel.clone(),
                stalls: vec![stall.clone()],
            })
        });
        let mut singles: Vec<Experiment> = singles.collect();
        let has_pairs = singles.len() > all.len();
        if self.halve(&mut singles, place)? {
            all = singles;
        } else if !(has_pairs && self.halve(&mut all, place)?) {
            return Ok(false);
        }
        self.stop_if_known()?;
        self.halve(&mut all, |it| (first(it).warps.count_ones(), first(it).warps))?;
        // Longer and on more visits, a stall mostly does all that it did before.
        let widest = |it: &&Experiment| (first(it).visits.skip == 0, first(it).ns);
        if let Some(widest) = all.iter().max_by_key(widest)
            && self.alone(&changed(widest, |stall| stall.on_every_visit(stall.ns)), &CTAS[..3])?
        {
            return Ok(true);
        }
        let rest = |it: &Experiment| {
            let of = |stall: &Stall<usize>| {
                (stall.visits.skip, stall.ns, stall.site, stall.warps, stall.visits.count)
            };
            it.stalls.iter().map(of).collect::<Vec<_>>()
        };
        self.halve(&mut all, rest)?;
        self.alone(&all[0], &CTAS)
    }

    /// Where few launches can fail, a half that is dealt at random seldom reaches them. The run's own
    /// stalls do, so those are narrowed to one launch, whose experiments are few.
    fn isolate_in_one_launch(&mut self, failed: &FailedRun) -> Result<bool, Halt> {
        let launches = failed.launches.iter().map(|(_, count)| *count).fold(0, u32::max);
        if launches < 2 || self.failure.is_costly() {
            return Ok(false);
        }
        let before = self.best.clone();
        let mut isolate = || {
            Ok(self.take(failed.plan.clone(), 1)?
                && self.narrow_launches(launches, 1)?
                && self.isolate(&[], failed.experiments_in(self.best.launches.clone()))?)
        };
        let isolated = isolate();
        if !matches!(isolated, Ok(true)) {
            self.best = before;
        }
        isolated
    }

    fn alone(&mut self, experiment: &Experiment, picks: &[Pick]) -> Result<bool, Halt> {
        for &ctas in picks {
            if self.take(
                self.with(Stalls::Exactly(changed(experiment, |stall| stall.ctas = ctas))),
                1,
            )? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Keeps the experiments of one `key` that fail. Says whether it got that far.
    fn halve<K: Ord>(
        &mut self,
        all: &mut Vec<Experiment>,
        key: impl Fn(&Experiment) -> K,
    ) -> Result<bool, Halt> {
        // Only hits are costly, and more parts take fewer of them.
        let ways = if self.failure.is_costly() { 6 } else { 2 };
        'narrowing: loop {
            let keys: Vec<K> = all.iter().map(&key).collect::<BTreeSet<K>>().into_iter().collect();
            if keys.len() == 1 {
                return Ok(true);
            }
            let part_of = |keys: &[K]| {
                all.iter().filter(|it| keys.binary_search(&key(it)).is_ok()).cloned().collect()
            };
            let parts: Vec<Arc<[Experiment]>> =
                keys.chunks(keys.len().div_ceil(ways)).map(part_of).collect();
            for part in parts.iter().cycle().take(parts.len() * self.tries as usize) {
                if self.take(self.with(Stalls::Among(part.clone())), 1)? {
                    *all = part.to_vec();
                    continue 'narrowing;
                }
            }
            return Ok(false);
        }
    }

    /// Takes the first of the changed experiments that fails as surely.
    fn take_first(&mut self, candidates: impl IntoIterator<Item = Experiment>) -> Result<(), Halt> {
        for candidate in candidates {
            let is_new = self.experiment().is_none_or(|now| now.stalls != candidate.stalls);
            if !is_new || self.take(self.with(Stalls::Exactly(candidate)), self.sure())? {
                break;
            }
        }
        Ok(())
    }

    /// The simplest is one warp on every visit, which takes one line of source and no counter.
    fn simplify(&mut self) -> Result<(), Halt> {
        let Some(now) = self.experiment() else { return Ok(()) };
        self.take_first(
            now.stalls
                .iter()
                .map(|stall| Experiment { stalls: vec![stall.clone()], ..now.clone() }),
        )?;
        let Some(now) = self.experiment().filter(|now| now.stalls.len() == 1) else {
            return Ok(());
        };
        let Stall { site, ns, .. } = now.stalls[0];
        // A line to paste cannot go inside another, such as between the two halves of `cluster.sync()`.
        self.take_first([changed(&now, |stall| stall.site = now.kernel.first_of_line(site))])?;
        let Some(now) = self.experiment() else { return Ok(()) };
        let lowest = now.stalls[0].fewer_warps(u32::BITS).take(2);
        self.take_first(lowest.map(|bit| changed(&now, |stall| stall.warps = bit)))?;
        let Some(now) = self.experiment() else { return Ok(()) };
        // One that only just fails would be a poor line to paste, so a short stall grows.
        let lengths = EVERY_VISIT_NS.into_iter().chain([ns]);
        self.take_first(lengths.map(|ns| changed(&now, |stall| stall.on_every_visit(ns))))
    }

    fn choose_launch(&mut self, launches: u32) -> Result<(), Halt> {
        // One hit could be luck, and a stall in every launch fails at least as often.
        if launches < 2 || self.best.launches.len() == 1 || self.failure.is_costly() {
            return Ok(());
        }
        let every = self.best.clone();
        let likeliest = self.failure.launch().filter(|&launch| launch < launches).unwrap_or(0);
        if self.take(self.during(likeliest..likeliest + 1), 2 * self.sure() - 1)? {
            return Ok(());
        }
        let narrowed = self.narrow_launches(launches, 3);
        // A stored stall is in one launch or in all.
        if !matches!(narrowed, Ok(true)) {
            self.best = every;
        }
        narrowed.map(drop)
    }

    fn during(&self, launches: Range<u32>) -> RunPlan {
        RunPlan { launches, ..self.best.clone() }
    }

    /// Says whether the stalls of one launch failed in so many runs.
    fn narrow_launches(&mut self, launches: u32, runs: u32) -> Result<bool, Halt> {
        let mut range = 0..launches;
        while range.len() > 1 {
            let middle = range.start + range.len() as u32 / 2;
            range = match self.take(self.during(range.start..middle), 1)? {
                true => range.start..middle,
                false => middle..range.end,
            };
        }
        self.take(self.during(range), runs)
    }
}

fn changed(experiment: &Experiment, change: impl Fn(&mut Stall<usize>)) -> Experiment {
    let mut experiment = experiment.clone();
    experiment.stalls.iter_mut().for_each(change);
    experiment
}

#[cfg(test)]
mod tests;
