//! One capture in a search: whether its replays count, how they are judged, and which plan comes next.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::capture::Rule;
use crate::capture_store::CaptureStore;
use crate::case::{Case, Invalid, Site, Stall};
use crate::error::Cancelled;
use crate::finding::Finding;
use crate::search::{Lesson, Planner};
use crate::target::Outcome;
use crate::target::worker::{Executor, Mode, ReadyCapture, Trial};
use crate::verdict::{Failure, WrongResult};

/// Bursts of one launch each. A race that needs no stall may spare a few.
const CONTROLS: usize = 6;
const BURST_TIME: Duration = Duration::from_millis(10);
pub const MAX_BURST: u32 = 64;
/// A longer launch would come close to the deadline of a hang once it is stalled.
const LONGEST_LAUNCH: Duration = Duration::from_millis(200);
/// The CTAs for each SM that get stalls, since a grid's stalls add up wave by wave.
const STALLED_WAVES: u32 = 400;
/// Of plans that stall only before atomics with no result.
const REORDERINGS: usize = 12;
/// It is covered once so many trials in a row have stalled no new pair of site and warp.
const IDLE_TRIALS: u32 = 24;

pub struct Subject {
    pub ready: Arc<ReadyCapture>,
    /// With its burst, and no plan.
    pub plain: Case,
    pub rule: Rule,
    pub is_retired: bool,
    /// Once a hang or a fault of it has been watched, its waits are forced.
    pub mode: Mode,
    pub has_a_finding: bool,
    pub has_a_muted_finding: bool,
    /// A case under which its results differ with no finding, and what the user is told of that.
    pub timing: Option<(Case, String)>,
    /// The stalls that have been seen to change only the order of its stores.
    pub overwrites: u32,
    /// The sites that get no more stalls.
    pub avoided: Vec<Arc<Site>>,
    pub stalled_replays: u64,
    /// The sites that wait for a value in memory.
    polls: Vec<Arc<Site>>,
    planner: Planner,
    geometry: (u32, u32),
    thinning: u32,
    trials: u32,
    stalled: HashSet<(*const Site, u32)>,
    idle_trials: u32,
}

/// Why its replays would say nothing of the program.
pub struct Unusable {
    pub reason: String,
    pub was_costly: bool,
}

impl Unusable {
    pub fn because(reason: impl ToString) -> Unusable {
        Unusable { reason: reason.to_string(), was_costly: false }
    }
}

/// `None` if it gave the program's result.
fn difference(trial: &Trial) -> Result<Result<Option<&WrongResult>, Unusable>> {
    Ok(match &trial.outcome {
        Outcome::Interrupted => bail!(Cancelled),
        Outcome::Pass => Ok(None),
        Outcome::Failed(Failure::WrongResult(wrong)) => Ok(Some(wrong)),
        Outcome::NotRun(refusal) => Err(Unusable::because(refusal)),
        Outcome::Failed(_) => {
            let reason = "with no stall its replay hangs or faults, so it needs something that was not captured";
            Err(Unusable { reason: reason.into(), was_costly: true })
        }
    })
}

impl Subject {
    /// With it comes a control that ended otherwise than the others, if that is a failure.
    pub fn of(
        store: &CaptureStore,
        id: &str,
        seed: u64,
        executor: &mut Executor,
    ) -> Result<Result<(Subject, Option<Trial>), Unusable>> {
        let ready = match executor.add_capture(store, id) {
            Ok(ready) => ready,
            Err(error) => return Ok(Err(Unusable::because(error.downcast::<Invalid>()?))),
        };
        let (session, device) = (executor.session.clone(), executor.gpu.device.clone());
        if let Err(why) = executor.prove_patching_for(&ready) {
            return Ok(Err(Unusable::because(why)));
        }
        let (mut plain, mut rule) = (ready.capture.plain_case(id), ready.rule());
        let (mut controls, mut varying) = (Vec::new(), None);
        // The last has sites, which must not change the result either.
        for case in vec![plain.clone().untouched(); CONTROLS].into_iter().chain([plain.clone()]) {
            let trial = executor.run(&case, Mode::InPlace, &session.cancel)?;
            match difference(&trial)? {
                Ok(wrong) => controls.push((wrong.map(|it| (it.wrong, it.columns)), trial)),
                // The same memory has served before, so none is missing.
                Err(Unusable { was_costly: true, .. })
                    if controls.iter().any(|it| it.0.is_none()) =>
                {
                    varying = Some(trial);
                    break;
                }
                Err(unusable) => return Ok(Err(unusable)),
            }
        }
        let launch_ns = controls.iter().map(|(_, trial)| trial.burst_ns).min().unwrap_or_default();
        let is_steady = controls.iter().take(CONTROLS).all(|(wrong, _)| *wrong == controls[0].0);
        if Duration::from_nanos(launch_ns) > LONGEST_LAUNCH {
            return Ok(Err(Unusable::because(format!("one launch takes over {LONGEST_LAUNCH:?}"))));
        } else if is_steady && controls[0].0.is_some() && !matches!(rule, Rule::OrderMayMatter(_)) {
            return Ok(Err(Unusable::because(
                "its replay does not give what the program's launch gave",
            )));
        } else if !is_steady && rule == Rule::Exact && !ready.traits.reads_a_clock {
            varying = varying.or(controls.into_iter().find(|it| it.0.is_some()).map(|it| it.1));
        } else if !is_steady && !matches!(rule, Rule::OrderMayMatter(_)) {
            rule = Rule::OrderMayMatter(
                "they vary as much with no stall, and it has atomics or may read a clock",
            );
        }

        let each = Duration::from_nanos(launch_ns) + Duration::from_nanos(Stall::MAX_TOTAL_NS / 4);
        plain.conditions.burst = (BURST_TIME.div_duration_f64(each) as u32).clamp(1, MAX_BURST);
        let geometry = executor.recipe(&plain)?.geometry();
        let planner_of = |is_wanted: fn(&str) -> bool| {
            let sites = ready.instrumented.stall_sites().filter(|site| is_wanted(&site.opcode));
            Planner::new(&Vec::from_iter(sites.cloned()), device.timing().shortest_stall_ns, seed)
        };
        let (Some(planner), reordering) = (planner_of(|_| true), planner_of(Rule::only_reorders))
        else {
            return Ok(Err(Unusable::because("it has no site at which to stall")));
        };
        let thinning = geometry.0.div_ceil(STALLED_WAVES * device.sms).max(1);
        let (is_retired, trials, stalled, idle_trials) = Default::default();
        let (timing, overwrites, avoided, stalled_replays) = Default::default();
        let waits = ready.instrumented.sites.iter().filter(|it| it.fuse.is_some());
        let polls = waits.map(|it| it.site.clone()).filter(|it| !it.is_on_an_mbarrier()).collect();
        let mut subject = Subject {
            polls,
            ready,
            plain,
            rule,
            is_retired,
            mode: Mode::InPlace,
            has_a_finding: false,
            has_a_muted_finding: false,
            timing,
            overwrites,
            avoided,
            stalled_replays,
            planner,
            geometry,
            thinning,
            trials,
            stalled,
            idle_trials,
        };
        if let (Rule::BeyondRounding { .. }, Some(mut reordering)) =
            (rule, reordering.filter(|_| varying.is_none()))
        {
            // Equal controls do not show how far its sums can differ, which is all of their size where they cancel.
            for _ in 0..REORDERINGS {
                let case = subject.thinned(Case {
                    plan: reordering.seeded(subject.plain.conditions.burst, geometry),
                    ..subject.plain.clone()
                });
                let trial = executor.run(&case, Mode::InPlace, &session.cancel)?;
                if matches!(trial.outcome, Outcome::Failed(Failure::WrongResult(_))) {
                    subject.rule =
                        Rule::OrderMayMatter("the order of its atomics alone changes them as much");
                } else if matches!(trial.outcome, Outcome::Failed(_)) {
                    return Ok(Ok((subject, Some(trial))));
                }
            }
        }
        Ok(Ok((subject, varying)))
    }

    pub fn how_it_is_judged(&self) -> String {
        match self.rule {
            Rule::Exact => "Its results must be the program's, bit for bit".into(),
            Rule::BeyondRounding { percent } => format!(
                "It may add in any order, so its results may differ by {percent}% of the largest value near them"
            ),
            Rule::OrderMayMatter(why) => {
                format!("Only its hangs and faults can be findings, since {why}")
            }
        }
    }

    pub fn is_covered(&self) -> bool {
        self.idle_trials >= IDLE_TRIALS && !self.planner.has_leads()
    }

    pub fn note_finding(&mut self, finding: &Finding) {
        self.has_a_finding |= finding.muted.is_none();
        self.has_a_muted_finding |= finding.muted.is_some();
    }

    /// Whole runs would only meet its finding again, at a far higher price.
    pub fn needs_no_whole_runs(&self) -> bool {
        self.has_a_finding || self.has_a_muted_finding && self.is_retired
    }

    pub fn symbols(&self) -> impl Iterator<Item = &str> {
        self.ready.capture.launches.iter().map(|launch| launch.kernel.as_str())
    }

    pub fn thinned(&self, mut case: Case) -> Case {
        case.plan.stalls.retain(|stall| !self.avoided.contains(&stall.site));
        case.plan.stalls.iter_mut().for_each(|stall| stall.ctas.every *= self.thinning);
        case
    }

    /// Plans that go by what has fired take turns with those that try what has not.
    pub fn next_case(&mut self) -> Case {
        self.trials += 1;
        let follow_up =
            self.trials.is_multiple_of(2).then(|| self.planner.follow_up(true)).flatten();
        let case = follow_up.unwrap_or_else(|| {
            let plan = self.planner.seeded(self.plain.conditions.burst, self.geometry);
            Case { plan, ..self.plain.clone() }
        });
        self.thinned(case)
    }

    pub fn learn(&mut self, trial @ Trial { case, fired, close_waits, .. }: &Trial) {
        self.stalled_replays += trial.stalled_launches();
        // A capture has one shape and little time, so no poll is left to come close by chance.
        let of_one_warp =
            fired.iter().map(|&at| &case.plan.stalls[at]).filter(|it| it.lone_warp() != 0);
        let polls = of_one_warp.filter(|it| it.visits.skip == 0 && self.polls.contains(&it.site));
        let close_waits = &Vec::from_iter(polls.map(|it| &it.site).chain(close_waits).cloned());
        self.planner.learn(Lesson { case, geometry: self.geometry, fired, close_waits });
        let (before, stalls) = (self.stalled.len(), fired.iter().map(|&at| &case.plan.stalls[at]));
        self.stalled.extend(stalls.map(|stall| (Arc::as_ptr(&stall.site), stall.lone_warp())));
        self.idle_trials = if self.stalled.len() > before { 0 } else { self.idle_trials + 1 };
    }
}
