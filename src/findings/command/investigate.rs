//! The steps from a run that failed under stalls or gaps to a minimised finding.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};

use super::met::{Findings, Met};
use super::repeats::Repeats;
use super::{paste, store};
use crate::case::{ProgramKernel, Site};
use crate::coredump::instructions_around;
use crate::error::CannotRun;
use crate::finding::{Finding, Minimal, Suspect, Variation};
use crate::findings::Found;
use crate::findings::draft::Kept;
use crate::findings::investigation::{Investigation, Steps};
use crate::minimize::ShrunkRun;
use crate::search::program::Stalls;
use crate::sync::lock;
use crate::target::command::measure::Measurer;
use crate::target::command::run::Run;
use crate::target::command::runner::Runner;
use crate::target::command::watch::Limit;
use crate::target::{Budget, Prober};
use crate::trace::Trace;
use crate::verdict::{CommandFailure, Failure, Rate, Sought};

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

struct CommandSteps<'a> {
    repeats: Repeats<'a>,
    findings: &'a mut Findings,
    /// The finding that it may be a repeat of.
    alike: Option<usize>,
    /// How many the search took to hit it.
    runs: u32,
    /// That of the search's runs, if the command has no end.
    limit: Limit,
    is_published: bool,
    shrunk: Option<(ShrunkRun, Rate)>,
    /// What it came to, if not to a new finding.
    instead: Option<Result<Investigated>>,
}

type Work<'p, 't, 's> = Investigation<'p, 't, Runner<'s>>;

/// `in_search` is how often the search's runs have failed as `first` has, and `runs` how many it took
/// to hit it. With the result comes any error that ended the runs, though the finding was saved.
pub fn investigate(
    runner: &mut Runner,
    first: &Run,
    findings: &mut Findings,
    in_search: Rate,
    runs: u32,
) -> Result<(Investigated, Result<()>)> {
    let (hit, session) = (first.hit().context("the run did not fail")?, runner.session);
    let (alike, repeats) =
        (findings.alike(&hit.failure), Repeats::new(runner, first, hit, in_search));
    let limit = std::mem::replace(&mut runner.limit, Limit::exactly(first.time_to_outlast()));
    let budget = Budget::for_failure(&hit.failure, &session.config.minimize);
    let sought = Sought { failure: hit.failure.clone(), signature: None };
    let mut prober = Prober::new(runner, sought, budget, session.cancel.clone());
    let (is_published, shrunk, instead) = Default::default();
    let steps =
        CommandSteps { repeats, findings, alike, runs, limit, is_published, shrunk, instead };
    let investigated = steps.run(&mut prober);
    prober.target.limit = limit;
    Ok((investigated?, prober.check()))
}

impl CommandSteps<'_> {
    fn run(mut self, prober: &mut Prober<Runner>) -> Result<Investigated> {
        let Repeats { first, hit, is_flaky, .. } = self.repeats;
        if is_flaky && !self.repeats.stalls_may_matter(prober) {
            return Ok(Investigated::Dismissed);
        }
        prober.budget = self.alike.map_or(prober.budget, |at| self.findings.all[at].budget);
        prober.budget.spend(hit.failure.is_costly().into());
        let mut draft = store::draft(prober.target, first, hit)?;
        // What may be a repeat, or the command's own doing, is neither stored nor announced yet.
        self.is_published = self.alike.is_none() && !is_flaky;
        if self.is_published {
            store::publish(&mut draft, prober.target, first)?;
        }
        let kept = Investigation::new(prober.target.session, prober, draft).run(&mut self)?;
        let Some((Kept { stored, is_new }, (shrunk, rate))) = kept.zip(self.shrunk) else {
            return self.instead.unwrap_or(Ok(Investigated::Dismissed));
        };
        let is_minimised = is_minimised(&shrunk, rate);
        let met = Met {
            found: Found::of_first_hit(&stored, is_new),
            failure: if is_minimised { shrunk.failure.clone() } else { hit.failure.clone() },
            symbol: shrunk.kernel().map(|kernel| kernel.symbol.clone()),
            budget: prober.budget,
            is_shown: self.repeats.is_shown(rate, prober.target),
            needs_gaps_alone: is_minimised && shrunk.suspects.is_empty() && shrunk.plan.gap_us > 0,
        };
        Ok(Investigated::New(met.into(), site_of(&shrunk)))
    }

    /// A failed control, or a finding of this hunt.
    fn known_cause(&mut self, shrunk: &ShrunkRun, runner: &Runner) -> Result<Option<Investigated>> {
        if let Some(control) = self.repeats.failed_control.take() {
            return Ok(Some(Investigated::ControlFailed(control.into())));
        }
        let repeated = match shrunk.kernel() {
            Some(kernel) => self.findings.position(kernel, &shrunk.failure),
            None => self.alike.filter(|_| !shrunk.is_minimal()),
        };
        let Some(at) = repeated else { return Ok(None) };
        let stall = site_of(shrunk).map(|site| shrunk.suspects[0].stalls[0].at(site));
        let found = &mut self.findings.all[at].found;
        *found = store::add_repeat(runner, found, self.repeats.first, stall)?;
        Ok(Some(Investigated::Repeat(at, site_of(shrunk))))
    }

    fn without_a_finding(&mut self, rate: Rate, runner: &Runner) -> Option<Result<Investigated>> {
        let Repeats { first, hit, .. } = self.repeats;
        let Failure::Command(CommandFailure { symptom, .. }) = &hit.failure else { return None };
        let controls = runner.controls.rate(first, |_| true);
        if runner.passes_by_now(first) {
            return Some(Ok(Investigated::Dismissed));
        } else if controls.trials == 0 {
            return Some(Err(anyhow!(CannotRun(format!(
                "the command failed ({symptom}), but no control (a run with no stalls) ran \
                 as long, so it may do that by itself: raise --control-seconds and \
                 --minutes"
            )))));
        }
        let failed =
            self.repeats.failed_control.take().map(|run| Investigated::ControlFailed(run.into()));
        let is_its_own = controls.hits > 0 && !self.repeats.is_shown(rate, runner);
        is_its_own.then(|| Ok(failed.unwrap_or(Investigated::Dismissed)))
    }
}

impl<'s> Steps<Runner<'s>> for CommandSteps<'_> {
    fn minimize(&mut self, work: &mut Work<'_, '_, 's>) -> Result<bool> {
        work.read_dump();
        let shrunk = self.repeats.shrink(work.prober, self.findings, self.runs);
        self.alike.into_iter().for_each(|at| self.findings.all[at].budget = work.prober.budget);
        self.instead = self.known_cause(&shrunk, work.prober.target).transpose();
        if self.instead.is_none() {
            let (shrunk, rate) = self.repeats.measure_or_replace(work.prober, shrunk);
            self.instead = self.without_a_finding(rate, work.prober.target);
            self.shrunk = Some((shrunk, rate));
        }
        Ok(self.instead.is_none())
    }

    fn substantiate(&mut self, work: &mut Work<'_, '_, 's>) -> Result<()> {
        work.prober.target.limit = self.limit;
        let is_minimised = self.shrunk.as_ref().is_some_and(|(it, rate)| is_minimised(it, *rate));
        store::attach_plan(&work.draft, (!is_minimised).then(|| self.repeats.latest_hit()))
    }

    fn last_moments(&mut self, work: &mut Work<'_, '_, 's>) -> Option<Result<Trace>> {
        let (ShrunkRun { plan, failure, .. }, _) =
            self.shrunk.as_ref().filter(|it| it.0.is_minimal())?;
        let can_run = !work.prober.has_failed();
        let runner = &mut *work.prober.target;
        let stuck = self.repeats.hit.alarm.as_ref().and_then(|alarm| alarm.kernel);
        let kernels = lock(&runner.kernels);
        let is_traced =
            stuck.map_or(kernels.all.iter().any(|it| it.is_traced), |at| kernels.all[at].is_traced);
        drop(kernels);
        let (launches, expected, cancel) =
            (plan.launches.clone(), Some(failure.clone()), &work.session.cancel);
        Some(match is_traced && can_run && self.repeats.control_rate(runner).hits == 0 {
            true => Measurer { runner, launches, cancel, expected }.last_moments(plan),
            false => Err(anyhow!(store::HOW_TO_TRACE)),
        })
    }

    fn explain(&mut self, work: &mut Work<'_, '_, 's>) -> Result<bool> {
        let (shrunk, rate) = self.shrunk.as_ref().context("it was not shrunk")?;
        if matches!(shrunk.plan.stalls, Stalls::Exactly(_)) && self.repeats.hit.dump.is_some() {
            let gap =
                "The coredump is of the first hit, in which other warps and CTAs were stalled too";
            work.not_covered.push(gap.into());
        }
        // The dump may name its kernel.
        work.await_dump()?;
        let runner = &*work.prober.target;
        work.draft.save(|finding| complete(finding, shrunk, *rate, &self.repeats, runner))?;
        if !self.is_published {
            store::publish(&mut work.draft, runner, self.repeats.first)?;
        }
        add_line_to_paste(work, self.repeats.first)?;
        let is_whole = is_minimised(shrunk, *rate) && shrunk.complete && rate.trials > 0;
        Ok(!is_whole && work.session.cancel.is_due())
    }
}

/// It stands for the reproducer.
fn add_line_to_paste(work: &mut Work, first: &Run) -> Result<()> {
    let finding = work.draft.finding();
    let stalls = finding.minimal.iter().flat_map(|it| it.case.plan.stalls.clone());
    let kernel = finding.program.as_ref().and_then(|program| program.kernel.clone());
    if let ([stall], Some(kernel)) = (&*Vec::from_iter(stalls), kernel) {
        let line = paste::find_line(work.prober, first, stall, &kernel)?;
        work.draft.save(|finding| finding.leads.get_or_insert_default().to_paste = line)?;
    }
    Ok(())
}

/// A case that was measured and never failed is not to blame. With no time for that, its stall stands.
fn is_minimised(shrunk: &ShrunkRun, rate: Rate) -> bool {
    shrunk.is_minimal() && (rate.hits > 0 || rate.trials == 0 && !shrunk.suspects.is_empty())
}

fn site_of(shrunk: &ShrunkRun) -> Option<Arc<Site>> {
    shrunk.kernel().zip(shrunk.site()).map(|(kernel, at)| kernel.sites[at].clone())
}

fn complete(
    finding: &mut Finding,
    shrunk: &ShrunkRun,
    rate: Rate,
    repeats: &Repeats,
    runner: &Runner,
) {
    let ShrunkRun { plan, failure, complete, suspects } = shrunk;
    let mut blamed =
        shrunk.kernel().and_then(|it| Some(lock(&runner.kernels).of(it)?.stored.clone()));
    if let Stalls::Exactly(experiment) = &plan.stalls {
        let site = experiment.stalls[0].site;
        let stalls_inside_a_line = experiment.kernel.first_of_line(site) != site;
        blamed = blamed.map(|kernel| ProgramKernel { stalls_inside_a_line, ..kernel });
    }
    let control = repeats.control_rate(runner);
    if control.hits == 0 || !suspects.is_empty() {
        finding.experiments.push(Variation::control(control));
    }
    let leads = finding.leads.get_or_insert_default();
    leads.stalled_runs = repeats.stalled_runs;
    leads.instructions = instructions_around_stall(shrunk, runner).unwrap_or_default();
    if is_minimised(shrunk, rate) {
        let (case, failure) = (store::case_of(plan), failure.clone());
        finding.minimal = Some(Minimal { case, failure, rate, complete: *complete });
    } else {
        leads.suspects = suspects_of(shrunk);
        finding.first.case.conditions.gap_us = repeats.latest_hit().plan.gap_us;
    }
    store::name_kernel(finding, runner, repeats.hit, blamed);
}

/// Where there is no source line to show.
fn instructions_around_stall(shrunk: &ShrunkRun, runner: &Runner) -> Option<Vec<String>> {
    let site = site_of(shrunk).filter(|site| site.frames.is_empty() && site.offset.is_some());
    let site = site.filter(|site| !site.is_closed)?;
    let cuda_gdb = runner.session.machine.toolkit.cuda_gdb().ok()?;
    let cancelled = || runner.session.cancel.was_signalled();
    let cubins = runner.compilers.patched_cubins_with(&shrunk.kernel()?.symbol);
    cubins
        .iter()
        .find_map(|cubin| instructions_around(&site, cubin, &cuda_gdb.path, &cancelled).ok())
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
