//! The search under `--stall-libraries`. Each drawn case first runs as a survey, which shows its closed
//! kernels and their sites. It then runs under plans for each of those, from a planner of that kernel's own.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::case::{Case, Conditions, Plan, Site};
use crate::protocol::{ClosedKernel, Refusal};
use crate::search::{Lesson, Planner};
use crate::target::Outcome;
use crate::target::worker::{Executor, Trial};

const PLANS_A_SURVEY: usize = 4;
const MAX_BURST: u32 = 32;
/// For a burst, before its stalls. It is far below the deadline of a hang, so a slower call gets no stalls.
const BURST_NS: u64 = 20_000_000;
const SLOWEST_CALL_NS: u64 = 5 * BURST_NS;
/// Beyond these all planners start afresh, so that memory stays flat.
const MAX_KERNELS: usize = 512;
/// The API is given up if it refuses so many surveys before it has served one.
const REFUSALS: u32 = 3;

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
    pub fn gives_up_after(&mut self, trial: &Trial) -> Option<String> {
        self.has_served |= trial.uses_sanitizer && matches!(trial.outcome, Outcome::Pass);
        if let Outcome::NotRun(Refusal::NoSanitizer(why)) = &trial.outcome {
            self.refusals += 1;
            self.given_up = (!self.has_served && self.refusals >= REFUSALS).then(|| why.clone());
        }
        self.given_up.clone()
    }

    /// Learns from a trial that passed. If that was a survey, these are its case under stalls.
    pub fn cases_after(&mut self, trial: &Trial, executor: &Executor) -> Vec<Case> {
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

/// For a call that takes this long, the longest first: memory may not allow all.
fn bursts_for(call_ns: u64) -> impl Iterator<Item = u32> {
    let longest = (BURST_NS / call_ns.max(1)).clamp(1, MAX_BURST.into()) as u32;
    let longest = (call_ns <= SLOWEST_CALL_NS).then_some(longest);
    std::iter::successors(longest, |&burst| (burst > 1).then_some(burst / 2))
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
