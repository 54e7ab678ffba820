//! The stalls that one run was given, as a finding keeps them when it could not be minimised. They
//! are the decisions themselves and not a seed, so they mean the same to every release.

use serde::{Deserialize, Serialize};

use super::{Kernel, MAX_ROWS};
use crate::case::{Invalid, Stall, Visits};
use crate::search::dealer::everywhere;

const VERSION: u32 = 1;
/// About 9 MB. A run with more keeps the latest launches of each kernel.
const MAX_STALLS: usize = 300_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordedPlan {
    version: u32,
    kernels: Vec<RecordedKernel>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct RecordedKernel {
    symbol: String,
    /// As [`Kernel::code`] gives it. Sites are numbered within that code.
    code: String,
    pub rows: u32,
    first_launch: u32,
    launches: Vec<Vec<RecordedStall>>,
}

/// Its row, site, mask of warps, visits to skip and to stall on, and nanoseconds.
type RecordedStall = (u32, usize, u32, u16, u16, u32);

impl RecordedPlan {
    pub(super) fn new(kernels: Vec<RecordedKernel>) -> RecordedPlan {
        RecordedPlan { version: VERSION, kernels }
    }

    pub fn decode(json: &[u8]) -> Result<RecordedPlan, Invalid> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let damaged = |error| Invalid(format!("it is damaged: {error}"));
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        if serde_json::from_slice::<Versioned>(json).map_err(damaged)?.version > VERSION {
            return Err(Invalid("it needs a newer stressd".into()));
        }
        let plan: RecordedPlan = serde_json::from_slice(json).map_err(damaged)?;
        let is_sound = |kernel: &RecordedKernel| {
            let stalls = || (0..kernel.launches.len()).flat_map(|at| kernel.stalls(at));
            (1..=MAX_ROWS).contains(&kernel.rows)
                && stalls()
                    .all(|(row, it)| row < kernel.rows && it.total_ns() <= Stall::MAX_TOTAL_NS)
        };
        match plan.kernels.iter().all(is_sound) {
            true => Ok(plan),
            false => {
                Err(Invalid("it has a stall that is too long, or that belongs to no CTA".into()))
            }
        }
    }

    /// Whether every kernel of it is among these, with the same code.
    pub fn fits<'a>(&self, kernels: impl Iterator<Item = &'a Kernel>) -> bool {
        let present: Vec<_> = kernels.map(|kernel| (&kernel.symbol, kernel.code())).collect();
        self.kernels.iter().all(|kernel| present.contains(&(&kernel.symbol, kernel.code.clone())))
    }

    pub(super) fn of_kernel(&self, kernel: &Kernel) -> Option<&RecordedKernel> {
        let is_within = |stall: &RecordedStall| stall.1 < kernel.sites.len();
        let same = self.kernels.iter().filter(|it| it.symbol == kernel.symbol);
        // Several processes may have launched it.
        same.filter(|it| it.code == kernel.code() && it.launches.iter().flatten().all(is_within))
            .max_by_key(|it| it.launches.len())
            .filter(|it| !it.launches.is_empty())
    }
}

impl RecordedKernel {
    /// Of the launches that `started`, it keeps its share of what a run of so many `kernels` may.
    pub fn new(
        kernel: &Kernel,
        rows: u32,
        started: u32,
        kernels: usize,
        deal: impl Fn(u32) -> Vec<(u32, Stall<usize>)>,
    ) -> RecordedKernel {
        let most = MAX_STALLS / kernels / rows as usize;
        let first_launch = started.saturating_sub(most.max(1) as u32);
        let stall = |(row, it): (u32, Stall<usize>)| {
            (row, it.site, it.warps, it.visits.skip, it.visits.count, it.ns)
        };
        let launch = |launch| deal(launch).into_iter().map(stall).collect();
        let launches = (first_launch..started).map(launch).collect();
        RecordedKernel {
            symbol: kernel.symbol.clone(),
            code: kernel.code(),
            rows,
            first_launch,
            launches,
        }
    }

    /// Launches before and after those that were kept repeat them.
    pub fn deal(&self, launch: u32) -> Vec<(u32, Stall<usize>)> {
        let since_first = i64::from(launch) - i64::from(self.first_launch);
        self.stalls(since_first.rem_euclid(self.launches.len() as i64) as usize).collect()
    }

    fn stalls(&self, at: usize) -> impl Iterator<Item = (u32, Stall<usize>)> {
        self.launches[at].iter().map(|&(row, site, warps, skip, count, ns)| {
            (row, everywhere(site, warps, Visits { skip, count }, ns))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::{RunPlan, Stalls};
    use super::*;
    use crate::search::Learner;

    #[test]
    fn a_stored_plan_deals_what_the_run_was_dealt_and_only_to_the_same_code() {
        let (kernel, none) = (Kernel::example("k", 30), Learner::default());
        let first = RunPlan::drawn(5, 9, true, Stall::MIN_NS).for_kernel(&kernel, 500, 8, &none);
        let json = serde_json::to_vec(&RecordedPlan::of(&[(&first, 40)])).unwrap();
        let stored = RecordedPlan::decode(&json).unwrap();
        let plan = RunPlan::of(Stalls::Recorded(stored.clone().into()), 77);
        let again = plan.for_kernel(&kernel, 3, 1, &none);
        assert!((0..40).all(|launch| again.deal(launch) == first.deal(launch)));
        assert_eq!((again.rows, again.deal(41)), (first.rows, first.deal(1)));
        let edited = Kernel::example("k", 31);
        assert!(!plan.for_kernel(&edited, 500, 8, &none).has_stalls());
        assert!(stored.fits([&*kernel].into_iter()) && !stored.fits([&*edited].into_iter()));
    }

    #[test]
    fn a_plan_from_elsewhere_is_checked() {
        let plan = |version, rows, ns| {
            let json = format!(
                r#"{{"version":{version},"kernels":[{{"symbol":"k","code":"","rows":{rows},
                "first_launch":0,"launches":[[[1,0,1,0,4,{ns}]]]}}]}}"#
            );
            RecordedPlan::decode(json.as_bytes()).map(drop).map_err(|invalid| invalid.0)
        };
        assert_eq!(plan(1, 2, 900), Ok(()));
        assert!(plan(2, 2, 900).unwrap_err().contains("newer"));
        assert!(plan(1, 1, 900).is_err() && plan(1, 999, 900).is_err());
        assert!(plan(1, 2, 4_000_000_000_u32).unwrap_err().contains("too long"));
    }
}
