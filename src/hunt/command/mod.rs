//! `stressd exec`: a run that is captured and its replays, controls, and then fresh plans until the time is up.

mod one_test;
pub mod replaying;
mod summary;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use one_test::WholeSuite;
use replaying::{Captured, ExecMode, Replays};
use summary::ExecSummary;

use crate::case::{Build, Site, short_name};
use crate::error::CannotRun;
use crate::findings::command::investigate::{Investigated, investigate};
use crate::findings::command::met::Findings;
use crate::findings::command::sides::add_sides;
use crate::findings::command::unstalled;
use crate::search::program::{RunPlan, Stalls};
use crate::sync::lock;
use crate::target::Target;
use crate::target::command::diagnose::{Cause, diagnose};
use crate::target::command::first_controls::FirstControls;
use crate::target::command::run::{Run, RunEnding};
use crate::target::command::runner::Runner;
use crate::verdict::{Excess, Failure, Rate};

/// Failures that no site explains end the hunt after so many, since they cannot be avoided.
const MAX_UNEXPLAINED: u32 = 3;
/// A run that had waited this long for the GPU when it was cut may have hung.
const UNRESOLVED: Duration = Duration::from_secs(4);
/// Sites may hide a race that only some plain runs show, so the untouched kernels run again this often.
const UNTOUCHED_EVERY: u64 = 6;
/// About what minimising takes.
const MINIMISING_RUNS: u32 = 30;

pub struct CommandHunt<'a> {
    runner: Runner<'a>,
    seed: u64,
    /// The most runs with fresh plans.
    max_runs: u64,
    /// It ends with its first finding.
    wants_one: bool,
    progress: HuntProgress,
    replays: Option<Replays<'a>>,
    unexplained: u32,
    /// The runs with fresh plans since the last one that was investigated.
    since_hit: u32,
}

/// What the hunt has done so far.
#[derive(Default)]
pub struct HuntProgress {
    pub runs: u64,
    /// The runs with fresh plans that came to their own end, or failed.
    pub ended_runs: u64,
    /// How those that failed did.
    failures: Vec<Failure>,
    /// The command has failed now and then with no stalls.
    pub is_flaky: bool,
    pub has_failed_when_captured: bool,
    pub has_only_replays: bool,
    pub findings: Findings,
    pub notes: Vec<String>,
}

/// What follows a failure.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Next {
    GoOn,
    /// The command is run in another way from now on, so the controls so far no longer hold.
    NewControls,
    Stop,
}

impl<'a> CommandHunt<'a> {
    pub fn new(runner: Runner<'a>, seed: u64, max_runs: u64, wants_one: bool) -> CommandHunt<'a> {
        let (progress, replays, unexplained, since_hit) = Default::default();
        CommandHunt { runner, seed, max_runs, wants_one, progress, replays, unexplained, since_hit }
    }

    pub fn run(mut self, mode: ExecMode) -> ExecSummary {
        let started = Instant::now();
        let ended = self.hunt(mode);
        let replayed = self.replays.map(Replays::finish);
        ExecSummary::of(&self.runner, self.seed, started.elapsed(), self.progress, replayed, ended)
    }

    fn hunt(&mut self, mode: ExecMode) -> Result<()> {
        let first = match mode {
            ExecMode::Runs => None,
            _ => self.capture_and_replay(mode == ExecMode::Both)?,
        };
        if mode == ExecMode::Replay {
            self.progress.has_only_replays = true;
            return first.map_or(Ok(()), |run| self.follow_up(&run).map(drop));
        }
        if self.next_after_replays() == Next::Stop || self.controls(first)? == Next::Stop {
            return Ok(());
        }
        self.search().and_then(|()| self.compare_rates())
    }

    /// Returns its run if that stands for the first control. Trouble with the replays leaves the whole runs.
    fn capture_and_replay(&mut self, has_whole_runs: bool) -> Result<Option<Run>> {
        let (mut captured, run) = Captured::from_a_run(&mut self.runner)?;
        captured.error.take_if(|_| !has_whole_runs).map_or(Ok(()), Err)?;
        let (cancel, progress) = (&self.runner.session.cancel, &mut self.progress);
        let ended = captured.error.iter().map(|error| format!("capturing ended early: {error:#}"));
        progress.notes.extend(ended);
        // The waits around its launches may have made it fail its check, or made it wait longer than others will.
        let is_a_control = match run.failure() {
            Some(Failure::Command(_)) if !has_whole_runs => bail!(CannotRun(format!(
                "the command failed while it was captured, with no stall; `--mode runs` finds out why.\n{}",
                run.printed.last_words()
            ))),
            Some(Failure::Command(failure)) => {
                progress.has_failed_when_captured = true;
                progress.notes.push(format!(
                    "the run that was captured failed ({}). It does not count as a control, since \
                     capturing may be the cause; `--mode runs` captures nothing.\n{}",
                    failure.symptom,
                    run.printed.last_words()
                ));
                false
            }
            Some(_) => return Ok(Some(run)),
            None => !captured.has_waited_in_vain,
        };
        if !is_a_control {
            self.runner.forget_controls();
        }
        let until = cancel.within(cancel.left() / (1 + u32::from(has_whole_runs)));
        match captured.replay(&self.runner, &run.gpu, self.seed, &until, !has_whole_runs) {
            Ok(replays) if !has_whole_runs => self.replays = Some(replays),
            Ok(replays) => self.replays.insert(replays).take_error(&mut progress.notes)?,
            Err(error) if !has_whole_runs => return Err(error),
            Err(error) => progress.notes.push(replaying::ended_early(&error)),
        }
        Ok(is_a_control.then_some(run))
    }

    fn shows_in_a_capture(&mut self, run: &Run) -> Result<bool> {
        let Some(replays) = &mut self.replays else { return Ok(false) };
        let shows = replays.repeat(run);
        replays.take_error(&mut self.progress.notes).map(|()| shows)
    }

    fn next_after_replays(&self) -> Next {
        let has_lost_kernels =
            self.replays.as_ref().is_some_and(|it| it.steer_whole_runs(&self.runner));
        let has_nothing_left = has_lost_kernels && !lock(&self.runner.kernels).any_to_stall();
        if has_nothing_left { Next::Stop } else { Next::GoOn }
    }

    fn controls(&mut self, made: Option<Run>) -> Result<Next> {
        self.runner.announce("running the controls, with no stalls");
        let mut first = FirstControls::new(None, &mut self.runner);
        first.made = made;
        while let Some(failed) = first.go_on(&mut self.runner)? {
            match self.follow_up(&failed)? {
                Next::GoOn => {}
                Next::NewControls => first = FirstControls::new(None, &mut self.runner),
                Next::Stop => return Ok(Next::Stop),
            }
        }
        let cancel = &self.runner.session.cancel;
        if let Some((took, waited)) = first.stopped {
            refuse_if_unresolved(waited, cancel.was_signalled())?;
            self.progress.notes.push(format!(
                "a control (a run with no stalls) had not ended after {took:.1?} and was \
                 stopped, so a wait must last longer to count as a hang, and a wrong result \
                 shows only if the command prints it or ends with it"
            ));
        }
        let Some(baseline) = self.runner.baseline else { return Ok(Next::GoOn) };
        if lock(&self.runner.kernels).all.is_empty() {
            bail!(CannotRun(
                "the command launched no kernel that stressd saw, so nothing was tested; \
                 it must load libcuda.so.1 by that name, and keep its environment"
                    .into()
            ));
        }
        self.runner.announce(&forecast(baseline.took, cancel.left()));
        Ok(Next::GoOn)
    }

    /// A hang or a fault that is met on the way gets the same, whatever comes of the first failure.
    fn follow_up(&mut self, run: &Run) -> Result<Next> {
        let next = match run.failure() {
            None => return Ok(Next::GoOn),
            Some(_) if run.control.is_some() => self.explain(run),
            Some(_) if self.shows_in_a_capture(run)? => Ok(self.next_after_replays()),
            Some(failure) => match self.investigate_its_test(run)? {
                Some(next) => Ok(next),
                None => self.investigate(run, failure),
            },
        };
        let Some(worse) = self.runner.met_in_passing.take() else { return next };
        self.progress.failures.extend(worse.failure().cloned());
        let after_it = self.follow_up(&worse)?;
        Ok(next?.max(after_it))
    }

    /// `None` unless one test of a suite has failed, and does so alone too.
    fn investigate_its_test(&mut self, run: &Run) -> Result<Option<Next>> {
        let Some(test) = run.test.as_ref().filter(|_| self.runner.program.test.is_none()) else {
            return Ok(None);
        };
        let suite = WholeSuite::set_aside(&mut self.runner, test)?;
        let next = one_test::fail_alone(&mut self.runner, run).and_then(|alone| {
            let failed = alone.as_ref().and_then(|alone| Some((alone, alone.failure()?)));
            failed.map(|(alone, failure)| self.investigate(alone, failure)).transpose()
        });
        suite.restore(&mut self.runner);
        next
    }

    fn explain(&mut self, control: &Run) -> Result<Next> {
        let diagnosis = diagnose(&mut self.runner, control)?;
        let HuntProgress { findings, notes, is_flaky, .. } = &mut self.progress;
        control.failure().into_iter().for_each(|failure| findings.retract(failure));
        let is_own_check = matches!(control.failure(), Some(Failure::Command(_)));
        match diagnosis.cause.clone() {
            Cause::VaryingOutput => Ok(Next::GoOn),
            Cause::Parts(parts) => {
                notes.extend(parts.iter().map(|&part| diagnosis.note(part)));
                Ok(Next::NewControls)
            }
            Cause::Shim => bail!(diagnosis.refusal(&self.runner, control)),
            _ if !is_own_check => {
                findings.add(unstalled::store(&mut self.runner, control, &diagnosis, &[])?);
                Ok(Next::Stop)
            }
            Cause::Build { passing } => {
                let kept_before = self.runner.program.builds.exceptions.len();
                findings.add(unstalled::of_build(&mut self.runner, control, diagnosis, passing)?);
                let is_avoided = self.runner.program.builds.exceptions.len() > kept_before;
                let goes_on =
                    is_avoided && !self.wants_one && lock(&self.runner.kernels).any_to_stall();
                Ok(if goes_on { Next::NewControls } else { Next::Stop })
            }
            Cause::Unknown if *is_flaky => Ok(Next::GoOn),
            Cause::Chance => {
                if !std::mem::replace(is_flaky, true) {
                    self.runner.announce(
                        "it fails now and then by itself, so its failure rates with and \
                         without stalls are compared",
                    );
                }
                Ok(Next::GoOn)
            }
            Cause::Itself | Cause::Unknown => bail!(diagnosis.refusal(&self.runner, control)),
        }
    }

    fn search(&mut self) -> Result<()> {
        let cancel = &self.runner.session.cancel;
        while self.progress.runs < self.max_runs && !cancel.is_due() {
            if self.since_hit == 0 {
                self.runner.announce("running the command under stalls");
            }
            // One fresh plan tests more than any question does, so that comes first.
            let asking = self.replays.as_ref().filter(|_| self.progress.runs > 0);
            let (asked, plan) = asking.and_then(Replays::next_question).unzip();
            let plan = plan.unwrap_or_else(|| self.next_plan());
            let has_an_end = self.runner.baseline.is_some();
            // A command whose end was not seen gets ever longer runs, in case it has one.
            self.runner.limit = self.runner.limit.half_as_long_again();
            let run = self.runner.trial(&plan, None, cancel)?;
            (self.progress.runs, self.since_hit) = (self.progress.runs + 1, self.since_hit + 1);
            self.progress.ended_runs += u64::from(!matches!(run.ending, RunEnding::Cut(_)));
            self.progress.failures.extend(run.failure().cloned());
            if let Some((replays, symbol)) = self.replays.as_mut().zip(asked) {
                let has_fired = run.stalled_kernels().any(|it| it.mailbox.stalled_launches > 0);
                replays.note_answer(symbol, has_fired && matches!(run.ending, RunEnding::Passed));
            }
            let next = match &run.ending {
                RunEnding::Failed(_) => self.follow_up(&run)?,
                RunEnding::Cut(waited) if cancel.is_due() => {
                    let usual = self.runner.baseline.map(|baseline| baseline.longest_wait);
                    if usual.is_none_or(|usual| *waited > 2 * usual) {
                        refuse_if_unresolved(*waited, cancel.was_signalled())?;
                    }
                    Next::GoOn
                }
                RunEnding::Cut(_) if has_an_end => bail!(CannotRun(format!(
                    "a run under stalls was stopped after {:.0?}, far longer than its controls took. \
                     It was not waiting for the GPU, so its host code may have hung",
                    run.as_control.took
                ))),
                RunEnding::Cut(_) | RunEnding::Passed => Next::GoOn,
            };
            let next = if next == Next::GoOn { self.control_between()? } else { next };
            if next == Next::Stop || next == Next::NewControls && self.controls(None)? == Next::Stop
            {
                break;
            }
        }
        Ok(())
    }

    fn next_plan(&self) -> RunPlan {
        let (run, kernels) = (self.progress.runs, lock(&self.runner.kernels));
        let shortest_ns = self.runner.shortest_stall_ns();
        let mut plan = RunPlan::drawn(self.seed, run, kernels.any_to_stall(), shortest_ns);
        if !self.runner.has_build(plan.builds.usual) {
            plan.builds.usual = Build::AllSites;
        }
        if self.progress.findings.all.iter().any(|met| met.needs_gaps_alone) {
            plan.gap_us = 0;
        }
        if let Stalls::Drawn { spares_failed, .. } = &mut plan.stalls {
            *spares_failed = !run.is_multiple_of(3) && kernels.any_to_stall_with_no_finding();
        }
        plan
    }

    /// While a failure may be the command's own, controls take turns with the runs under stalls.
    fn control_between(&mut self) -> Result<Next> {
        let cancel = &self.runner.session.cancel;
        let HuntProgress { runs, is_flaky, ref findings, .. } = self.progress;
        let builds = [Build::SyncSites, Build::Untouched].into_iter();
        let builds: Vec<Build> = builds
            .filter(|&build| self.runner.has_build(build))
            .chain([Build::AllSites; 2])
            .collect();
        let build = match is_flaky || !findings.are_all_shown() {
            _ if cancel.is_due() => return Ok(Next::GoOn),
            true => builds[runs as usize % builds.len()],
            false if runs.is_multiple_of(UNTOUCHED_EVERY) && builds.contains(&Build::Untouched) => {
                Build::Untouched
            }
            false => return Ok(Next::GoOn),
        };
        let run = self.runner.control(&RunPlan::control(build), cancel)?;
        self.follow_up(&run)
    }

    fn investigate(&mut self, run: &Run, failure: &Failure) -> Result<Next> {
        let HuntProgress { findings, failures, runs, .. } = &mut self.progress;
        let hits = failures.iter().filter(|other| failure.is_like(other)).count() as u32;
        let trials = hits.max(*runs as u32);
        let (investigated, runs_ended) =
            investigate(&mut self.runner, run, findings, Rate { hits, trials }, self.since_hit)?;
        if !matches!(investigated, Investigated::Dismissed) {
            self.since_hit = 0;
        }
        let next = match investigated {
            Investigated::New(met, site) => {
                let at = findings.add(*met);
                if let Some(replays) = self.replays.as_mut().filter(|_| runs_ended.is_ok()) {
                    let found = &mut findings.all[at].found;
                    add_sides(&mut self.runner, found, &mut |kernel, it| {
                        replays.sides_of(kernel, it)
                    })?;
                    replays.take_error(&mut self.progress.notes)?;
                }
                self.steer_around(at, site)
            }
            Investigated::Repeat(at, site) => self.steer_around(at, site),
            Investigated::ControlFailed(control) => self.explain(&control)?,
            Investigated::Dismissed => Next::GoOn,
        };
        runs_ended.map(|()| next)
    }

    /// One bug must not hide the others of its kernel, so only the stalls that bring it on are left out.
    fn steer_around(&mut self, finding: usize, site: Option<Arc<Site>>) -> Next {
        let (met, mut kernels) =
            (&mut self.progress.findings.all[finding], lock(&self.runner.kernels));
        site.iter().for_each(|site| kernels.avoid(site));
        self.unexplained += u32::from(site.is_none() && !met.needs_gaps_alone);
        let is_spent = met.failure.is_costly() && met.budget.left == 0;
        if is_spent || site.is_none() && self.unexplained >= MAX_UNEXPLAINED {
            let Some(symbol) = met.symbol.take() else { return Next::Stop };
            let name = short_name(&symbol);
            let namesakes =
                kernels.all.iter_mut().filter(|it| short_name(&it.kernel.symbol) == name);
            namesakes.for_each(|known| known.is_left_out = true);
            let why = match is_spent {
                true => format!("`{}` allows its finding no more hits", met.budget.setting),
                false => {
                    "stressd found no way to stall it without hitting the same finding again".into()
                }
            };
            self.progress.notes.push(format!("{name} got no more stalls, since {why}"));
        } else if met.symbol.is_none()
            && !met.needs_gaps_alone
            && (met.failure.is_costly() || met.found.minimised)
        {
            return Next::Stop;
        }
        let has_nothing_left =
            !kernels.any_to_stall() && (met.found.minimised || site.is_some() || is_spent);
        if self.wants_one || has_nothing_left { Next::Stop } else { Next::GoOn }
    }

    /// A command that fails by itself is clean only if stalls have made no sign of a difference.
    fn compare_rates(&mut self) -> Result<()> {
        if !self.progress.is_flaky {
            return Ok(());
        }
        let HuntProgress { failures, ended_runs, findings, notes, .. } = &mut self.progress;
        let stalled = Rate { hits: failures.len() as u32, trials: *ended_runs as u32 };
        let controls = self.runner.controls.failures();
        let rates = format!(
            "the command fails now and then by itself: in {controls} of the runs with no stalls, and in \
             {stalled} of those under stalls"
        );
        let is_open =
            stalled.hits == stalled.trials || stalled.excess_over(controls) >= Excess::Likely;
        if is_open && findings.all.is_empty() {
            bail!(CannotRun(format!(
                "{rates}. That leaves it open whether stalls matter: give it more --minutes or --runs"
            )));
        }
        notes.push(format!(
            "{rates}. A race that fails less often than that can hide among its failures"
        ));
        Ok(())
    }
}

fn forecast(a_run: Duration, left: Duration) -> String {
    let spoken = |time: Duration| match time.as_secs_f64() {
        seconds @ ..10.0 => format!("{seconds:.1} s"),
        seconds @ ..120.0 => format!("{seconds:.0} s"),
        seconds => format!("{:.0} minutes", seconds / 60.0),
    };
    let minimising = a_run * MINIMISING_RUNS;
    let text = format!(
        "a run takes {}, so minimising a failure will take about {}",
        spoken(a_run),
        spoken(minimising)
    );
    match minimising > left {
        true => format!(
            "{text}, and only {} are left: raise --minutes, or shorten the command",
            spoken(left)
        ),
        false => text,
    }
}

fn refuse_if_unresolved(waited: Duration, was_signalled: bool) -> Result<(), CannotRun> {
    match waited >= UNRESOLVED && !was_signalled {
        true => Err(CannotRun(format!(
            "the time was up while the command had been waiting {waited:.0?} for the GPU, too short \
             to tell a hang from a slow kernel: give it more --minutes, or a shorter --timeout"
        ))),
        false => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_command_is_told_that_minimising_will_not_fit() {
        let [run, ten_minutes] = [39, 600].map(Duration::from_secs);
        assert_eq!(
            forecast(run, ten_minutes),
            "a run takes 39 s, so minimising a failure will take about 20 minutes, and only 10 minutes \
             are left: raise --minutes, or shorten the command"
        );
        assert!(
            forecast(run / 100, ten_minutes)
                .ends_with("0.4 s, so minimising a failure will take about 12 s")
        );
    }
}
