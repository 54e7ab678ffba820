//! Searches one workload, as `run` would, until it first fails.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::case::{Case, Plan};
use crate::error::Cancelled;
use crate::hunt::workloads::feed::{Built, Feed};
use crate::machine::Session;
use crate::search::{Material, Search};
use crate::target::worker::{Executor, Mode, Trial};
use crate::target::{Budget, Outcome, Prober};
use crate::verdict::{Failure, Signature, Sought};
use crate::workload::Workload;

/// A search soon finds a better case than one that stands less often than this.
const CONFIRM_ATTEMPTS: u32 = 20;

pub struct Pursuit<'a> {
    session: &'a Session,
    feed: Feed,
}

#[derive(Default)]
pub struct Pursued {
    pub hit: Option<Trial>,
    /// Since the kernel was compiled and a worker ready.
    pub elapsed: Duration,
    pub launches: u64,
    /// Why the last case that was refused did not run.
    pub refusal: Option<String>,
}

impl<'a> Pursuit<'a> {
    /// It starts to compile at once.
    pub fn new(
        session: &'a Session,
        executor: &Executor,
        workload: &'static dyn Workload,
        seed: u64,
    ) -> Pursuit<'a> {
        let material = Material::Workloads(vec![workload]);
        let search = Search { seed, material, device: executor.gpu.device.clone() };
        let feed = Feed::new(search, 0..u64::MAX, executor.compiler.clone(), 1, &session.cancel);
        Pursuit { session, feed }
    }

    /// Without `stalls` it is plain repetition of the same shapes and conditions: a baseline, which is
    /// given credit for any blown fuse.
    pub fn run(
        mut self,
        executor: &mut Executor,
        limit: Duration,
        stalls: bool,
    ) -> Result<Pursued> {
        let mut next = self.feed.next()?;
        executor.start_worker()?;
        let (started, mut pursued) = (Instant::now(), Pursued::default());
        while let Some(Built { episode, planner, .. }) = next {
            let (mut seeded, mut planner) = (episode.cases.into_iter(), planner.filter(|_| stalls));
            while let Some(case) = seeded.next().or_else(|| planner.as_mut()?.follow_up(false)) {
                let case = if stalls { case } else { Case { plan: Plan::default(), ..case } };
                let trial = executor.run(&case, Mode::Forcing, &self.session.cancel)?;
                pursued.elapsed = started.elapsed();
                match &trial.outcome {
                    Outcome::Interrupted => return Err(Cancelled.into()),
                    Outcome::NotRun(reason) => pursued.refusal = Some(reason.to_string()),
                    Outcome::Pass => pursued.launches += u64::from(case.conditions.burst),
                    Outcome::Failed(failure) => {
                        pursued.launches += u64::from(case.conditions.burst);
                        if !stalls || !matches!(failure, Failure::Hang(hang) if hang.forced) {
                            return Ok(Pursued { hit: Some(trial), ..pursued });
                        } else if let Some(hit) = self.confirm(executor, &case, failure)? {
                            return Ok(Pursued { hit: Some(hit), ..pursued });
                        }
                    }
                }
                if self.session.cancel.is_due() {
                    return Err(Cancelled.into());
                } else if pursued.elapsed >= limit {
                    return Ok(pursued);
                } else if let (Some(planner), Ok(recipe)) = (&mut planner, executor.recipe(&case)) {
                    trial.teach(planner, &recipe);
                }
            }
            next = self.feed.next()?;
        }
        Err(Cancelled.into())
    }

    /// A blown fuse alone is no finding, so a hang must also stand in place.
    fn confirm(
        &self,
        executor: &mut Executor,
        case: &Case,
        failure: &Failure,
    ) -> Result<Option<Trial>> {
        let budget = Budget::for_failure(failure, &self.session.config.minimize);
        let signature = Some(Signature::of(&case.workload, failure));
        let sought = Sought { failure: failure.clone(), signature };
        let mut prober = Prober::new(executor, sought, budget, self.session.cancel.clone());
        let hit = prober.first_failure(case, CONFIRM_ATTEMPTS);
        prober.check().map(|()| hit)
    }
}
