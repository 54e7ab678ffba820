//! One trial of a case: its stalls as the worker numbers them, and the worker's answer in terms of sites.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;

use crate::abi::{SiteId, sanitizer};
use crate::case::{Case, Invalid, Site, Stall};
use crate::protocol::{ClosedKernel, Heartbeat, JobEnding, Report};
use crate::recipe::Recipe;
use crate::search::{Lesson, Planner};
use crate::supervisor::{Answer, Remains};
use crate::target::{Outcome, Tried};
use crate::toolkit::Compiled;
use crate::verdict::{Failure, Hang, StuckWait};
use crate::workload;

/// What becomes of a fused wait that stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It is watched, dumped and killed. Only this makes a finding.
    InPlace,
    /// It is forced through after a few milliseconds, and a fault need not be dumped: for repeats of
    /// a confirmed failure.
    Forcing,
    /// Likewise for repeats of a confirmed hang that no fuse ends, which is caught early and not dumped.
    Killing,
}

pub struct Trial {
    /// With the algorithm that a library chose written into it.
    pub case: Case,
    pub outcome: Outcome,
    pub mode: Mode,
    /// The indexes of the plan's stalls that some thread really slept at.
    pub fired: Vec<usize>,
    /// The waits that lasted a quarter of the time that blows a fuse.
    pub close_waits: Vec<Arc<Site>>,
    /// It was to reach its kernels through the Sanitizer API.
    pub uses_sanitizer: bool,
    /// Those that it launched so.
    pub closed_kernels: Vec<ClosedKernel>,
    pub remains: Remains,
    /// 0 if the burst did not come to its end.
    pub burst_ns: u64,
    /// It cost a device exception, or a hang that no fuse could end.
    pub costly: bool,
}

impl Tried for Trial {
    fn outcome(&self) -> Outcome {
        self.outcome.clone()
    }

    fn is_costly(&self) -> bool {
        self.costly
    }
}

/// A stall whose site is gone would test nothing, so the case is not run.
pub fn number_stalls(case: &Case, build: Option<&Compiled>) -> Result<Vec<Stall<SiteId>>, Invalid> {
    if let Some(kernel) = case.plan.closed_kernel() {
        let number = |stall: &Stall| {
            let number =
                sanitizer::number_of(&stall.site).filter(|_| stall.site.function == kernel);
            let elsewhere = || Invalid("a plan that stalls a closed kernel stalls no other".into());
            Ok(stall.at(number.ok_or_else(elsewhere)?))
        };
        return case.plan.stalls.iter().map(number).collect();
    }
    let sites = build.map_or(&[][..], |build| &build.sites);
    let mut numbers: HashMap<*const Site, Option<usize>> = HashMap::new();
    let number = |stall: &Stall| {
        let find = || {
            stall
                .site
                .find_in(sites.iter().map(|info| &*info.site))
                .filter(|&index| sites[index].copies > 0)
        };
        let index = *numbers.entry(Arc::as_ptr(&stall.site)).or_insert_with(find);
        let index = index.ok_or_else(|| {
            Invalid(format!("this build of the kernel has no site for {}", stall.site))
        })?;
        Ok(stall.at(index as SiteId + 1))
    };
    case.plan.stalls.iter().map(number).collect()
}

impl Trial {
    /// Those that were checked, and in which a stall is known to have fired.
    pub fn stalled_launches(&self) -> u64 {
        let Case { plan, conditions, .. } = &self.case;
        let is_checked =
            matches!(self.outcome, Outcome::Pass | Outcome::Failed(Failure::WrongResult(_)));
        let picks: HashSet<_> = self.fired.iter().map(|&at| plan.stalls[at].launches).collect();
        let is_stalled =
            |&launch: &u32| is_checked && picks.iter().any(|pick| pick.contains(launch));
        (0..conditions.burst).filter(is_stalled).count() as u64
    }

    /// Only a trial that passed is worth following up.
    pub fn teach(&self, planner: &mut Planner, recipe: &Recipe) {
        if let Trial { case, fired, close_waits, outcome: Outcome::Pass, .. } = self {
            planner.learn(Lesson { case, geometry: recipe.geometry(), fired, close_waits });
        }
    }

    pub(super) fn interpret(&mut self, answer: Answer, build: Option<&Compiled>) -> Result<()> {
        let info_of = |id: SiteId| build?.sites.get(usize::from(id).checked_sub(1)?);
        let hang = |waits: Vec<StuckWait<SiteId>>, launch, forced| {
            let named =
                waits.into_iter().filter_map(|wait| info_of(wait.site).map(|it| wait.at(it)));
            Outcome::Failed(Failure::Hang(Hang { waits: named.collect(), launch, forced }))
        };
        if let Answer::Hung(Heartbeat { algorithm: Some(chosen), .. })
        | Answer::Reported(Report { algorithm: Some(chosen), .. }) = &answer
        {
            self.case.params = workload::named(&self.case.workload)?.pin(&self.case.params, chosen);
        }
        let report = match answer {
            Answer::Interrupted => return Ok(()),
            Answer::Hung(last) => {
                self.costly = last.standing.is_empty();
                self.outcome = hang(last.standing, last.launch, false);
                return Ok(());
            }
            Answer::Reported(report) => report,
        };

        self.fired =
            report.fired.into_iter().filter(|&index| index < self.case.plan.stalls.len()).collect();
        let site = |&id: &SiteId| Some(info_of(id)?.site.clone());
        self.close_waits = report.close_waits.iter().filter_map(site).collect();
        (self.burst_ns, self.closed_kernels) = (report.burst_ns, report.closed_kernels);
        self.costly = matches!(
            report.ending,
            JobEnding::Fault(_) | JobEnding::Forced { context_lost: true, .. }
        );
        self.outcome = match report.ending {
            JobEnding::Pass => Outcome::Pass,
            JobEnding::Refused(reason) => Outcome::NotRun(reason),
            JobEnding::Wrong(wrong) => Outcome::Failed(Failure::WrongResult(wrong)),
            JobEnding::Forced { waits, .. } => {
                if self.mode == Mode::InPlace {
                    self.remains.evidence.missing.push(
                        "No coredump and no NVML trace: the wait's fuse (timeout) ended the \
                         hang before they could be taken"
                            .into(),
                    );
                }
                hang(waits, None, true)
            }
            JobEnding::Fault(fault) => {
                Outcome::Failed(self.remains.evidence.hang_for_a_timeout(Failure::Fault(fault)))
            }
        };
        Ok(())
    }
}
