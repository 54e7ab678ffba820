//! A reproducer's timing is not the worker's, so stalls that always fail there may not fail in it.
//! Then it is tried with the same sites and warps, but with other lengths or in half of the CTAs.

use anyhow::Result;

use crate::case::{Case, Pick, Stall};
use crate::finding::{Finding, Reproducer};
use crate::target::Budget;
use crate::verdict::Rate;

/// As a factor and a divisor.
const LENGTHS: [(u32, u32); 4] = [(1, 1), (4, 1), (16, 1), (1, 4)];
/// In half of the CTAs, a long stall is the surest.
const LENGTH_IN_HALF: (u32, u32) = (16, 1);

/// A reproducer that has failed.
pub struct Retuned<P> {
    pub case: Case,
    pub rate: Rate,
    pub program: P,
}

impl<P> Retuned<P> {
    pub fn verified(&self, from_ptx: bool, program_data_bytes: Option<u64>) -> Reproducer {
        let stalls = &self.case.plan.stalls;
        Reproducer::Verified {
            rate: self.rate,
            stall_ns: stalls.iter().map(|stall| stall.ns).collect(),
            stall_ctas: stalls.iter().map(|stall| stall.ctas).collect(),
            from_ptx,
            program_data_bytes,
        }
    }
}

/// The tries of one finding's reproducer.
pub struct Retuning<P> {
    best: Option<Retuned<P>>,
    trials: u32,
}

impl<P> Retuning<P> {
    /// Tries the minimal case, and then others until one has `good_enough` a rate. A hit that is
    /// costly ends it too. An error counts only if nothing has failed yet.
    pub fn search(
        finding: &Finding,
        ctas: u32,
        good_enough: f64,
        budget: &mut Budget,
        mut run: impl FnMut(&Case, &mut Budget) -> Result<(Rate, P)>,
    ) -> Result<Retuning<P>> {
        let mut retuning = Retuning { best: None, trials: 0 };
        for case in retuned(finding.case(), ctas, finding.device.timing().shortest_stall_ns) {
            let (rate, program) = match run(&case, budget) {
                Err(_) if retuning.has_failed() => break,
                result => result?,
            };
            retuning.add(Retuned { case, rate, program });
            if rate.hits > 0 && (rate.estimate() >= good_enough || budget.every_hit) {
                break;
            }
        }
        Ok(retuning)
    }

    pub fn add(&mut self, tried: Retuned<P>) {
        self.trials += tried.rate.trials;
        if tried.rate.estimate() > self.best.as_ref().map_or(0.0, |best| best.rate.estimate()) {
            self.best = Some(tried);
        }
    }

    pub fn has_failed(&self) -> bool {
        self.best.is_some()
    }

    pub fn best(self) -> Result<Retuned<P>> {
        let trials = self.trials;
        self.best.ok_or_else(|| anyhow::anyhow!("it builds, but failed in none of {trials} trials"))
    }
}

/// `case` comes first, and none comes twice. `ctas` is 0 for a library, which chooses its own grid.
fn retuned(case: &Case, ctas: u32, shortest_ns: u32) -> Vec<Case> {
    let with = |(times, over): (u32, u32), half: Option<Pick>| {
        let mut case = case.clone();
        for stall in case.plan.stalls.iter_mut().filter(|_| times != over) {
            let ns = stall.ns.saturating_mul(times) / over;
            stall.set_length_on_same_visits(ns.max(shortest_ns));
            stall.ctas = half.unwrap_or(stall.ctas);
        }
        case
    };
    let halves = Stall::halves_of_the_grid(&case.plan.stalls).filter(|_| ctas != 1);
    let lengths = LENGTHS.into_iter().map(|length| with(length, None));
    let mut cases = Vec::new();
    for case in lengths.chain(halves.map(|half| with(LENGTH_IN_HALF, Some(half)))) {
        if !cases.contains(&case) {
            cases.push(case);
        }
    }
    cases
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::Visits;
    use crate::report::examples;

    const CHEAP: Budget = Budget { left: 30, every_hit: false, setting: "" };

    fn finding_with(ctas: Pick) -> Finding {
        let mut finding = examples::hang();
        let [stall] = &mut finding.minimal.as_mut().unwrap().case.plan.stalls[..] else { panic!() };
        (stall.ctas, stall.ns, stall.visits) = (ctas, 2000, Visits { skip: 0, count: 1 });
        finding
    }

    type Tried = (Pick, u32);

    /// What was tried, and what was kept. `hits` is out of 20, and `None` makes the try an error.
    fn search(
        finding: &Finding,
        mut budget: Budget,
        hits: fn(Tried) -> Option<u32>,
    ) -> (Vec<Tried>, Result<Tried, String>) {
        let mut tried = Vec::new();
        let retuning = Retuning::search(finding, 8, 0.5, &mut budget, |case, _| {
            let stall = (case.plan.stalls[0].ctas, case.plan.stalls[0].ns);
            tried.push(stall);
            let hits = hits(stall).ok_or_else(|| anyhow::anyhow!("it was cut short"))?;
            Ok((Rate { hits, trials: 20 }, ()))
        });
        let kept = retuning.and_then(Retuning::best).map(|best| match best.verified(false, None) {
            Reproducer::Verified { stall_ctas, stall_ns, .. } => (stall_ctas[0], stall_ns[0]),
            Reproducer::NotVerified { .. } => panic!(),
        });
        (tried, kept.map_err(|error| error.to_string()))
    }

    #[test]
    fn a_race_between_ctas_that_rested_on_jitter_is_reproduced_in_half_of_them() {
        let finding = finding_with(Pick::ALL);
        let (tried, kept) = search(&finding, CHEAP, |(ctas, _)| Some(20 * ctas.first));
        assert_eq!(kept, Ok((Pick::ODD, 32_000)));
        assert_eq!(tried[..4], [2000, 8000, 32_000, 500].map(|ns| (Pick::ALL, ns)));
        let in_even = |(ctas, _)| Some(if ctas == Pick::EVEN { 20 } else { 3 });
        assert_eq!(search(&finding, CHEAP, in_even).1, Ok((Pick::EVEN, 32_000)));
    }

    #[test]
    fn a_case_that_fails_often_enough_or_at_a_cost_is_kept_as_it_is() {
        let (finding, as_it_is) = (finding_with(Pick::ALL), (Pick::ALL, 2000));
        let only_it = (vec![as_it_is], Ok(as_it_is));
        assert_eq!(search(&finding, CHEAP, |_| Some(10)), only_it);
        assert_eq!(search(&finding, Budget { every_hit: true, ..CHEAP }, |_| Some(1)), only_it);
        assert_eq!(search(&finding, CHEAP, |_| Some(1)).1, Ok(as_it_is));
        assert_eq!(search(&finding, CHEAP, |(_, ns)| (ns == 2000).then_some(1)).1, Ok(as_it_is));
    }

    #[test]
    fn one_that_never_fails_says_how_often_it_was_tried() {
        let none_of = |trials| Err(format!("it builds, but failed in none of {trials} trials"));
        assert_eq!(search(&finding_with(Pick::ALL), CHEAP, |_| Some(0)).1, none_of(120));
        assert_eq!(search(&finding_with(Pick::only(3)), CHEAP, |_| Some(0)).1, none_of(80));
        let cut_short = search(&finding_with(Pick::ALL), CHEAP, |_| None).1;
        assert_eq!(cut_short, Err("it was cut short".into()));
    }

    #[test]
    fn no_case_is_tried_twice_and_only_a_grid_of_one_cta_is_not_halved() {
        let case = Case::plain("gemm", Default::default());
        assert_eq!(retuned(&case, 8, 100), [case]);
        assert_eq!(retuned(finding_with(Pick::ALL).case(), 1, 100).len(), LENGTHS.len());
        assert_eq!(retuned(finding_with(Pick::ALL).case(), 0, 100).len(), LENGTHS.len() + 2);
    }
}
