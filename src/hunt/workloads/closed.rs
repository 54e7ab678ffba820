//! The search under `--stall-libraries`. Each drawn case first runs as a survey, which shows its closed
//! kernels and their sites. It then runs under plans for each of those, from a planner of that kernel's own.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;

use super::gpu::{Purpose, WorkloadHunt};
use super::logged::LoggedTrial;
use crate::case::{Case, Conditions, Plan, Site};
use crate::protocol::{ClosedKernel, Refusal};
use crate::search::{Lesson, Planner};
use crate::target::Outcome;
use crate::target::worker::{Executor, Mode, Trial};
use crate::verdict::{Failure, Signature};

const PLANS_A_SURVEY: usize = 4;
const MAX_BURST: u32 = 32;
/// For a burst, before its stalls. It is far below the deadline of a hang, so a slower call gets no stalls.
const BURST_NS: u64 = 20_000_000;
const SLOWEST_CALL_NS: u64 = 5 * BURST_NS;
/// Beyond these all planners start afresh, so that memory stays flat.
const MAX_KERNELS: usize = 512;
/// The API is given up if it refuses so many surveys before it has served one.
const REFUSALS: u32 = 3;
/// For a hit without the API, and for a survey that has failed with it.
const REPEATS: u32 = 5;

#[derive(Default)]
pub struct ClosedSearch {
    /// By symbol.
    kernels: HashMap<String, Searched>,
    refusals: u32,
    has_served: bool,
    /// Why the rest of the run does without the API.
    pub given_up: Option<String>,
}

struct Searched {
    /// By offset, of all its surveys: other shapes take other paths.
    sites: BTreeMap<Option<u32>, Arc<Site>>,
    planner: Planner,
}

/// One call on an idle GPU, since nobody knows yet how slow it is. Its streams and gaps stay for the plans.
pub fn make_survey(case: &mut Case) {
    let Conditions { gap_us, streams, dirty_workspace, .. } = case.conditions;
    case.conditions = Conditions { gap_us, streams, dirty_workspace, ..Conditions::default() };
    case.plan = Plan::default();
}

impl ClosedSearch {
    /// Returns the reason, if this trial was the last straw.
    fn gives_up_after(&mut self, trial: &Trial) -> Option<String> {
        self.has_served |= trial.uses_sanitizer && matches!(trial.outcome, Outcome::Pass);
        if let Outcome::NotRun(Refusal::NoSanitizer(why)) = &trial.outcome {
            self.refusals += 1;
            self.given_up = (!self.has_served && self.refusals >= REFUSALS).then(|| why.clone());
        }
        self.given_up.clone()
    }

    /// Learns from a trial that passed. If that was a survey, these are its case under stalls.
    fn cases_after(&mut self, trial: &Trial, executor: &Executor) -> Vec<Case> {
        let Trial { case, fired, outcome: Outcome::Pass, .. } = trial else { return Vec::new() };
        if let Some(symbol) = case.plan.closed_kernel() {
            let geometry = executor.closed_geometry_of(case);
            if let Some((searched, geometry)) = self.kernels.get_mut(symbol).zip(geometry) {
                searched.planner.learn(Lesson { case, geometry, fired, close_waits: &[] });
            }
            return Vec::new();
        }
        let with_burst = |burst| Case {
            conditions: Conditions { burst, ..case.conditions.clone() },
            ..case.clone()
        };
        let bursts = bursts_for(trial.burst_ns).map(with_burst);
        let Some(case) = bursts.into_iter().find(|case| executor.recipe(case).is_ok()) else {
            return Vec::new();
        };
        let shortest_ns = executor.gpu.device.timing().shortest_stall_ns;
        let mut plans = Vec::new();
        for kernel in &trial.closed_kernels {
            if let Some(planner) = self.planner_for(kernel, shortest_ns, case.data_seed.into()) {
                plans.extend(
                    (0..PLANS_A_SURVEY)
                        .map(|_| planner.seeded(case.conditions.burst, kernel.geometry)),
                );
            }
        }
        // One with no stalls would be another survey.
        plans.retain(|plan| !plan.stalls.is_empty());
        plans.into_iter().map(|plan| Case { plan, ..case.clone() }).collect()
    }

    fn planner_for(
        &mut self,
        kernel: &ClosedKernel,
        shortest_ns: u32,
        seed: u64,
    ) -> Option<&mut Planner> {
        let ClosedKernel { symbol, sites: surveyed, .. } = kernel;
        let has_all =
            |known: &Searched| surveyed.iter().all(|it| known.sites.contains_key(&it.offset));
        if !self.kernels.get(symbol).is_some_and(has_all) {
            let mut sites =
                self.kernels.remove(symbol).map(|known| known.sites).unwrap_or_default();
            sites.extend(surveyed.iter().map(|site| (site.offset, site.clone().into())));
            let planner =
                Planner::new(&Vec::from_iter(sites.values().cloned()), shortest_ns, seed)?;
            if self.kernels.len() >= MAX_KERNELS {
                self.kernels.clear();
            }
            self.kernels.insert(symbol.clone(), Searched { sites, planner });
        }
        self.kernels.get_mut(symbol).map(|known| &mut known.planner)
    }
}

impl WorkloadHunt<'_> {
    pub(super) fn stalls_libraries(&self) -> bool {
        self.closed.as_ref().is_some_and(|closed| closed.given_up.is_none())
    }

    /// Queues what a trial through the Sanitizer API leads to. Returns whether it is still to be judged:
    /// once the API is given up, its case is run again without.
    pub(super) fn follow_closed(
        &mut self,
        workload: &'static str,
        trial: &mut Trial,
        purpose: Purpose,
    ) -> Result<bool> {
        if !self.stalls_libraries() {
            self.cases.push_front((trial.case.clone(), purpose));
            return Ok(false);
        }
        if let Outcome::Failed(failure) = &trial.outcome
            && self.ledger.entry(&Signature::of(workload, failure), &trial.case).is_none()
        {
            self.clear_the_gpu()?;
            if let Some(doubt) = settle_hit(&mut self.executor, trial)? {
                self.coverage.entry(workload).or_default().leave_out(doubt);
            }
        }
        let Some(closed) = &mut self.closed else { return Ok(true) };
        if let Some(why) = closed.gives_up_after(trial) {
            tracing::warn!(
                gpu = self.executor.gpu.index,
                "going on without stalls in libraries: {why}"
            );
            self.clear_the_gpu()?;
            self.cases.push_front((trial.case.clone(), purpose));
            return self.executor.stop().map(|()| false);
        }
        let coverage = self.coverage.entry(workload).or_default();
        let surveyed = trial.closed_kernels.iter().filter(|kernel| !kernel.sites.is_empty());
        surveyed.for_each(|kernel| coverage.add_closed_kernel(kernel));
        let logged = purpose.logged().map(LoggedTrial::again);
        for case in closed.cases_after(trial, &self.executor) {
            self.cases.push_front((case, logged.map_or(Purpose::Search, Purpose::Logged)));
        }
        Ok(true)
    }
}

/// For a call that takes this long, the longest first: memory may not allow all.
fn bursts_for(call_ns: u64) -> impl Iterator<Item = u32> {
    let longest = (BURST_NS / call_ns.max(1)).clamp(1, MAX_BURST.into()) as u32;
    let longest = (call_ns <= SLOWEST_CALL_NS).then_some(longest);
    std::iter::successors(longest, |&burst| (burst > 1).then_some(burst / 2))
}

/// Finds out whose a new failure is, with nothing else in flight. If its case fails without the API too,
/// that trial takes its place, and has a dump. A case that keeps failing with the API and no stall is no
/// finding, since the API may be to blame, and this returns a note. A survey's place goes to a repeat that passes.
fn settle_hit(executor: &mut Executor, hit: &mut Trial) -> Result<Option<String>> {
    let Outcome::Failed(failure) = hit.outcome.clone() else { return Ok(None) };
    let (plain, cancel) =
        (Case { plan: Plan::default(), ..hit.case.clone() }, executor.session.cancel.clone());
    executor.stop()?;
    for _ in 0..REPEATS {
        let trial = executor.run(&plain, Mode::InPlace, &cancel)?;
        if matches!(trial.outcome, Outcome::Failed(_)) {
            *hit = trial;
            return Ok(None);
        }
    }
    let is_stalled = !hit.case.plan.stalls.is_empty();
    // A survey that was costly has shown already what a repeat would.
    let repeats =
        if matches!(failure, Failure::WrongResult(_)) { REPEATS } else { is_stalled.into() };
    for _ in 0..repeats {
        executor.submit_as_closed(plain.clone(), Mode::InPlace, &cancel)?;
        let trial = executor.next();
        if let trial @ Trial { outcome: Outcome::Pass | Outcome::Interrupted, .. } = trial? {
            if !is_stalled {
                *hit = trial;
            }
            return Ok(None);
        }
    }
    let why = "it fails with NVIDIA's Sanitizer API and no stall, and passes without that API";
    hit.outcome = Outcome::NotRun(Refusal::NoSanitizer(why.into()));
    let symptom = Signature::of(&plain.workload, &failure).symptom;
    Ok(Some(format!("{why} ({symptom}): {}", plain.params)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::sanitizer::sites_of;

    #[test]
    fn a_slow_call_gets_a_short_burst_and_a_very_slow_one_none() {
        let bursts = |call_ns| Vec::from_iter(bursts_for(call_ns));
        assert_eq!(bursts(9_000), [32, 16, 8, 4, 2, 1]);
        assert_eq!([bursts(4_000_000), bursts(SLOWEST_CALL_NS)], [vec![5, 2, 1], vec![1]]);
        assert!(bursts(SLOWEST_CALL_NS + 1).is_empty());
    }

    #[test]
    fn a_kernels_plans_reach_the_sites_of_all_its_surveys() {
        let mut search = ClosedSearch::default();
        let mut stalled_offsets = |survey: &[u8]| {
            let kernel = ClosedKernel {
                symbol: "k".into(),
                geometry: (50, 4),
                sites: sites_of("k", survey),
            };
            let plan = search.planner_for(&kernel, 100, 1)?.seeded(8, kernel.geometry);
            assert_eq!(plan.closed_kernel(), Some("k"));
            let offsets = plan.stalls.iter().filter_map(|stall| stall.site.offset);
            Some(Vec::from_iter(std::collections::BTreeSet::from_iter(offsets)))
        };
        assert_eq!(stalled_offsets(&[0; 4]), None);
        assert_eq!(stalled_offsets(&[0, 6, 0, 4]), Some(vec![16, 48]));
        assert_eq!(stalled_offsets(&[0, 6, 3, 0]), Some(vec![16, 32, 48]));
    }
}
