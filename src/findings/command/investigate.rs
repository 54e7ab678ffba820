//! Takes a run that failed under stalls or gaps to a stored, minimised finding with its reports.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use super::met::{Findings, Met};
use super::store::{self, Begun};
use crate::cancel::Cancel;
use crate::case::{ProgramKernel, Site};
use crate::error::CannotRun;
use crate::finding::{Finding, Minimal, Suspect, Variation};
use crate::findings::reports;
use crate::minimize::{FailedRun, Probe, ShrunkRun, shrink_run};
use crate::search::program::{RunPlan, Stalls};
use crate::sync::lock;
use crate::target::Budget;
use crate::target::command::controls::Setup;
use crate::target::command::measure::Measurer;
use crate::target::command::run::{Hit, Run, RunEnding};
use crate::target::command::runner::Runner;
use crate::verdict::{CommandFailure, Excess, Failure, Rate};

/// For the minimal plan's rate, and for its control.
const MEASURED_RUNS: u32 = 10;
/// So many at most, where those leave it open whether the stalls matter.
const MAX_MEASURED_RUNS: u32 = 30;
/// Shrinking may take this many runs of a slow command, even if that is over `minimize.seconds`.
const SHRINKING_RUNS: u32 = 50;
const MEASURING_TIME: Duration = Duration::from_secs(8);
const MAX_SUSPECTS: usize = 64;
const SITES_OF_A_SUSPECT: usize = 4;

pub enum Investigated {
    /// With the site to avoid, if it came down to one.
    New(Box<Met>, Option<Arc<Site>>),
    /// Of the hunt's finding at this index.
    Repeat(usize, Option<Arc<Site>>),
    /// The command has failed with no stalls, which must be explained first.
    ControlFailed(Box<Run>),
    /// It fails as often with no stalls.
    Dismissed,
}

pub struct CommandInvestigation<'r, 'a> {
    runner: &'r mut Runner<'a>,
    first: &'r Run,
    hit: &'r Hit,
    budget: Budget,
    /// Those of the search count too.
    stalled_runs: Rate,
    latest_hit: Option<Run>,
    /// The command was known to fail in this way by itself.
    is_flaky: bool,
    failed_control: Option<Run>,
    /// It ends the runs, and is returned when the finding has been saved.
    pub error: Option<anyhow::Error>,
}

impl<'r, 'a> CommandInvestigation<'r, 'a> {
    /// `in_search` is how often the search's runs have failed as this one has.
    pub fn new(runner: &'r mut Runner<'a>, first: &'r Run, in_search: Rate) -> Result<Self> {
        let hit = first.hit().context("the run did not fail")?;
        Ok(CommandInvestigation {
            budget: Budget::for_failure(&hit.failure, &runner.session.config.minimize),
            is_flaky: runner.controls.rate(first, |_| true).hits > 0,
            runner,
            first,
            hit,
            stalled_runs: in_search,
            latest_hit: None,
            failed_control: None,
            error: None,
        })
    }

    /// `runs` is how many the search took to hit it.
    pub fn run(&mut self, findings: &mut Findings, runs: u32) -> Result<Investigated> {
        let (first, hit) = (self.first, self.hit);
        if self.is_flaky && !self.stalls_may_matter() {
            return Ok(Investigated::Dismissed);
        }
        let alike = findings.alike(&hit.failure);
        self.budget = alike.map_or(self.budget, |at| findings.all[at].budget);
        self.budget.spend(hit.failure.is_costly().into());
        let mut finding = store::first_finding(self.runner, first, hit);
        // What may be a repeat, or the command's own doing, is neither stored nor announced yet.
        let is_news = alike.is_none() && !self.is_flaky;
        let begun = is_news.then(|| Begun::with(self.runner, &finding, first)).transpose()?;

        let (shrunk, triage) = thread::scope(|scope| {
            let triage = store::triage(self.runner, hit).map(|read| scope.spawn(read));
            let shrunk = self.shrink(findings, runs);
            (shrunk, triage.map(|it| it.join().unwrap_or_else(|_| bail!("stressd panicked"))))
        });
        let site = shrunk.kernel().zip(shrunk.site()).map(|(kernel, at)| kernel.sites[at].clone());
        let repeated = match shrunk.kernel() {
            Some(kernel) => findings.position(kernel, &shrunk.failure),
            None => alike.filter(|_| !shrunk.is_minimal()),
        };
        alike.into_iter().for_each(|at| findings.all[at].budget = self.budget);
        if let Some(control) = self.failed_control.take() {
            begun.map(Begun::withdraw).transpose()?;
            return Ok(Investigated::ControlFailed(control.into()));
        } else if let Some(at) = repeated {
            begun.map(Begun::withdraw).transpose()?;
            let stall = site.clone().map(|site| shrunk.suspects[0].stalls[0].at(site));
            findings.all[at].found =
                store::add_repeat(self.runner, &findings.all[at].found, first, stall)?;
            return Ok(Investigated::Repeat(at, site));
        }

        let rate = self.measure(&shrunk.plan);
        let is_shown = self.is_shown(rate);
        if let Some(no_finding) = self.without_a_finding(is_shown).transpose() {
            begun.map(Begun::withdraw).transpose()?;
            return no_finding;
        }
        triage.into_iter().for_each(|read| reports::note_triage(&mut finding.evidence, read));
        self.record_last_moments(&mut finding, &shrunk);
        self.complete(&mut finding, &shrunk, rate);
        let begun = begun.map_or_else(|| Begun::with(self.runner, &finding, first), Ok)?;
        let to_replay =
            finding.minimal.is_none().then(|| self.latest_hit.as_ref().unwrap_or(first));
        let (failure, needs_gaps_alone) =
            (finding.failure().clone(), finding.minimal.is_some() && shrunk.suspects.is_empty());
        let met = Met {
            found: begun.finish(finding, first, to_replay)?,
            failure,
            symbol: shrunk.kernel().map(|kernel| kernel.symbol.clone()),
            budget: self.budget,
            is_shown,
            needs_gaps_alone: needs_gaps_alone && shrunk.plan.gap_us > 0,
        };
        Ok(Investigated::New(met.into(), site))
    }

    fn control_plan(&self) -> RunPlan {
        RunPlan::control(self.first.plan.builds.usual)
    }

    fn control_rate(&self) -> Rate {
        let own = Setup::With(self.first.plan.builds.usual);
        self.runner.controls.rate(self.first, |setup| setup == own)
    }

    /// Most failures of a flaky command are its own, and one repeat of the plan mostly shows that.
    fn stalls_may_matter(&mut self) -> bool {
        let all_controls = self.runner.controls.rate(self.first, |_| true);
        if !matches!(self.hit.failure, Failure::Command(_))
            || self.stalled_runs.excess_over(all_controls) == Excess::Clear
        {
            return true;
        }
        let (again, cancel) = (self.first.again(), &self.runner.session.cancel);
        (0..3).all(|_| matches!(self.probe(&again, cancel), Probe::Hit(_)))
    }

    fn a_run(&self) -> Duration {
        self.runner.baseline.unwrap_or(self.first.as_control).took
    }

    fn shrink(&mut self, findings: &Findings, runs: u32) -> ShrunkRun {
        let (first, hit, session) = (self.first, self.hit, self.runner.session);
        let failed = FailedRun {
            plan: first.again(),
            failure: hit.failure.clone(),
            suspects: hit.alarm.iter().flat_map(|alarm| alarm.suspects.clone()).collect(),
            experiments: (first.stalled_kernels())
                .flat_map(|kernel| kernel.plans.experiments(kernel.started()))
                .collect(),
            launches: (first.stalled_kernels())
                .map(|kernel| (kernel.plans.kernel.symbol.clone(), kernel.started()))
                .collect(),
            runs,
            by_itself: self.runner.controls.rate(first, |_| true).estimate(),
        };
        if matches!(&hit.failure, Failure::Fault(fault) if fault.points_to_hardware()) {
            self.budget.left = 0;
        } else {
            self.runner.announce("minimising");
        }
        let time = session.config.minimize.time.max(self.a_run() * SHRINKING_RUNS);
        let shrinking = session.cancel.within(time);
        let is_known = |kernel: &_, failure: &_| findings.position(kernel, failure).is_some();
        shrink_run(failed, &is_known, &mut |plan| match self.failed_control {
            Some(_) => Probe::Stop,
            None => self.probe(plan, &shrinking),
        })
    }

    /// The plan and its control take turns, so that a failure that comes in spells favours neither.
    fn measure(&mut self, plan: &RunPlan) -> Rate {
        let session = self.runner.session;
        let usual_end = session.cancel.within(MEASURING_TIME.max(self.a_run() * MEASURED_RUNS));
        // The hunt goes on in the same kernel, and may meet this failure again.
        let whole = Budget::for_failure(&self.hit.failure, &session.config.minimize);
        let kept_back = whole.share(2).unwrap_or(0).min(self.budget.left.saturating_sub(2));
        let mut rate = Rate::default();
        while rate.trials < MAX_MEASURED_RUNS && self.budget.left > kept_back {
            let has_enough = rate.trials >= MEASURED_RUNS || usual_end.is_due();
            if has_enough && self.is_shown(rate) {
                break;
            }
            match self.probe(plan, &session.cancel) {
                Probe::Stop => break,
                probed => rate.record(matches!(probed, Probe::Hit(_))),
            }
            self.probe(&self.control_plan(), &session.cancel);
            if self.is_flaky && rate.excess_over(self.control_rate()) == Excess::Absent {
                break;
            }
        }
        rate
    }

    /// A hang or a fault is the GPU's own evidence, but any program can fail for any reason.
    fn is_shown(&self, measured: Rate) -> bool {
        let is_cut_short = self.runner.session.cancel.is_due();
        let is_clear = |rate: Rate| rate.excess_over(self.control_rate()) == Excess::Clear;
        !matches!(self.hit.failure, Failure::Command(_))
            || is_clear(measured)
            || is_cut_short && is_clear(self.stalled_runs)
    }

    fn without_a_finding(&mut self, is_shown: bool) -> Result<Option<Investigated>> {
        let Failure::Command(CommandFailure { symptom, .. }) = &self.hit.failure else {
            return Ok(None);
        };
        let controls = self.runner.controls.rate(self.first, |_| true);
        if self.runner.passes_by_now(self.first) {
            return Ok(Some(Investigated::Dismissed));
        } else if controls.trials == 0 {
            bail!(CannotRun(format!(
                "the command failed ({symptom}), but no control (a run with no stalls) ran \
                 as long, so it may do that by itself: raise --control-seconds and \
                 --minutes"
            )));
        }
        let failed = self.failed_control.take().map(|run| Investigated::ControlFailed(run.into()));
        Ok((controls.hits > 0 && !is_shown).then(|| failed.unwrap_or(Investigated::Dismissed)))
    }

    fn probe(&mut self, plan: &RunPlan, cancel: &Cancel) -> Probe {
        if cancel.is_due() || self.budget.left == 0 || self.error.is_some() {
            return Probe::Stop;
        }
        let run = match self.runner.repeat(plan, self.first, cancel) {
            Ok(run) => run,
            Err(error) => {
                self.error = Some(error);
                return Probe::Stop;
            }
        };
        let probed = match &run.ending {
            RunEnding::Failed(hit) if self.hit.failure.is_like(&hit.failure) => {
                Probe::Hit(hit.failure.clone())
            }
            RunEnding::Failed(_) => Probe::Other,
            RunEnding::Cut(_) if cancel.is_due() => return Probe::Stop,
            RunEnding::Passed | RunEnding::Cut(_) => Probe::Miss,
        };
        self.budget.spend(run.failure().is_some_and(Failure::is_costly).into());
        let is_hit = matches!(probed, Probe::Hit(_));
        if run.control.is_none() {
            self.stalled_runs.record(is_hit);
        }
        if !is_hit {
            self.runner.keep_if_worse(run, &self.hit.failure);
        } else if run.control.is_none() {
            self.latest_hit = Some(run);
        } else if !self.is_flaky && matches!(self.hit.failure, Failure::Command(_)) {
            self.failed_control = Some(run);
        }
        probed
    }

    fn record_last_moments(&mut self, finding: &mut Finding, shrunk: &ShrunkRun) {
        let ShrunkRun { plan, failure, .. } = shrunk;
        if !matches!(failure, Failure::Hang(_)) || !shrunk.is_minimal() {
            return;
        }
        let stuck = self.hit.alarm.as_ref().and_then(|alarm| alarm.kernel);
        let kernels = lock(&self.runner.kernels);
        let is_traced =
            stuck.map_or(kernels.all.iter().any(|it| it.is_traced), |at| kernels.all[at].is_traced);
        drop(kernels);
        let (launches, expected) = (plan.launches.clone(), Some(failure.clone()));
        let cancel = &self.runner.session.cancel;
        let timeline = match is_traced && self.control_rate().hits == 0 && self.error.is_none() {
            true => Measurer { runner: self.runner, launches, cancel, expected }.last_moments(plan),
            false => Err(anyhow!(store::HOW_TO_TRACE)),
        };
        match timeline {
            Ok(timeline) => finding.evidence.timeline = Some(timeline),
            Err(error) => finding.not_covered.push(reports::no_timeline(&error)),
        }
    }

    fn complete(&self, finding: &mut Finding, shrunk: &ShrunkRun, rate: Rate) {
        let ShrunkRun { plan, failure, complete, suspects } = shrunk;
        let known =
            shrunk.kernel().and_then(|it| Some(lock(&self.runner.kernels).of(it)?.stored.clone()));
        let mut blamed = known;
        // With no stall to show for it, a failure that never came again was not shrunk at all.
        if shrunk.is_minimal() && (rate.hits > 0 || !suspects.is_empty()) {
            let (case, failure) = (store::case_of(plan), failure.clone());
            finding.minimal = Some(Minimal { case, failure, rate, complete: *complete });
        }
        if let Stalls::Exactly(experiment) = &plan.stalls {
            let site = experiment.stalls[0].site;
            let stalls_inside_a_line = experiment.kernel.first_of_line(site) != site;
            blamed = blamed.map(|kernel| ProgramKernel { stalls_inside_a_line, ..kernel });
            if self.hit.dump.is_some() {
                let gap = "The coredump is of the first hit, in which other warps and CTAs were stalled too";
                finding.not_covered.push(gap.into());
            }
        }
        let is_whole = finding.minimal.is_some() && *complete && rate.trials > 0;
        let gaps = std::mem::take(&mut finding.not_covered);
        finding.set_not_covered(gaps, !is_whole && self.runner.session.cancel.is_due());
        if self.control_rate().hits == 0 || !suspects.is_empty() {
            finding.experiments.push(Variation::control(self.control_rate()));
        }
        let leads = finding.leads.get_or_insert_default();
        leads.stalled_runs = self.stalled_runs;
        if finding.minimal.is_none() {
            leads.suspects = suspects_of(shrunk);
            finding.first.case.conditions.gap_us =
                self.latest_hit.as_ref().unwrap_or(self.first).plan.gap_us;
        }
        store::name_kernel(finding, self.runner, self.hit, blamed);
    }
}

fn suspects_of(shrunk: &ShrunkRun) -> Vec<Suspect> {
    let mut by_kernel: BTreeMap<_, BTreeSet<usize>> = BTreeMap::new();
    let mut kernels = BTreeMap::new();
    for experiment in &shrunk.suspects {
        let key = (&experiment.kernel.symbol, Arc::as_ptr(&experiment.kernel));
        by_kernel.entry(key).or_default().extend(experiment.stalls.iter().map(|stall| stall.site));
        kernels.insert(key, &experiment.kernel);
    }
    let suspect = |(key, sites): (_, BTreeSet<usize>)| {
        let kernel = kernels[&key];
        let first_few =
            sites.iter().take(SITES_OF_A_SUSPECT).map(|&at| Site::clone(&kernel.sites[at]));
        Suspect {
            symbol: kernel.symbol.clone(),
            site_count: sites.len(),
            sites: first_few.collect(),
        }
    };
    by_kernel.into_iter().take(MAX_SUSPECTS).map(suspect).collect()
}
