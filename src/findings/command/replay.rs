//! Runs a finding's command under the finding's plan, to see whether it still fails.

use anyhow::{Result, bail};

use super::store;
use crate::case::Build;
use crate::corpus::Stored;
use crate::error::CannotRun;
use crate::finding::Finding;
use crate::findings::replay::{Replay, Script};
use crate::search::program::{RunPlan, Stalls};
use crate::sync::lock;
use crate::target::Target;
use crate::target::command::diagnose::{Cause, diagnose};
use crate::target::command::first_controls::FirstControls;
use crate::target::command::loaded::Loaded;
use crate::target::command::run::{Run, RunEnding};
use crate::target::command::runner::Runner;
use crate::target::command::watch::Limit;
use crate::verdict::{Excess, Failure, Rate};

/// A [`CannotRun`] means that nothing was tested, which is never the same as fixed. A command that
/// has no end has passed after the runner's limit, unless it was its own verdict that failed.
pub fn replay(
    stored: &Stored,
    runs: u32,
    stop_at_hits: u32,
    runner: &mut Runner,
) -> Result<Replay> {
    let (session, finding, case) = (runner.session, &stored.finding, stored.finding.case());
    case.plan.validate().and(case.conditions.validate()).map_err(|invalid| CannotRun(invalid.0))?;
    let own_plan = store::plan_of(stored)?;
    runner.announce(&format!("replaying {}", finding.id()));
    let mut by_itself = ByItself::of(finding, runner);
    if let Some(failure) = by_itself.first_controls(finding, runner)? {
        let mut replay =
            Replay { cut_short: Some("it fails with no stalls".into()), ..Replay::default() };
        replay.count(finding, Some(&failure));
        return Ok(replay);
    }
    let needs_stalls = finding.minimal.is_none() || !case.plan.stalls.is_empty();
    let searches =
        own_plan.as_ref().is_none_or(|plan| needs_stalls && has_changed(finding, plan, runner));
    let stop_at_hits = if by_itself.is_flaky { runs } else { stop_at_hits };
    let script = Reruns {
        finding,
        own_plan,
        needs_stalls,
        searches,
        by_itself,
        seen: SeenInRuns::default(),
    };
    Replay::run(finding, [runs, stop_at_hits], script, runner, session)
}

struct Reruns<'a> {
    finding: &'a Finding,
    own_plan: Option<RunPlan>,
    needs_stalls: bool,
    /// It has no plan of its own, or its kernel has changed, so some runs get fresh plans.
    searches: bool,
    by_itself: ByItself,
    seen: SeenInRuns,
}

#[derive(Default)]
struct SeenInRuns {
    stored_fired: bool,
    any_fired: bool,
    any_stopped: bool,
    any_sites: bool,
}

impl<'s> Script<Runner<'s>> for Reruns<'_> {
    fn input(&mut self, run: u32, runner: &Runner<'s>) -> RunPlan {
        let is_own_turn =
            !self.searches || run.is_multiple_of(2) && (run == 0 || self.seen.stored_fired);
        let seed = self.finding.case().data_seed.into();
        let drawn = || RunPlan::drawn(seed, run.into(), true, runner.shortest_stall_ns());
        let mut plan = self.own_plan.clone().filter(|_| is_own_turn).unwrap_or_else(drawn);
        plan.builds.usual = runner.program.builds.usual;
        plan
    }

    fn note(&mut self, run: &Run, runner: &mut Runner<'s>) -> Result<Option<String>> {
        let Reruns { seen, by_itself, .. } = self;
        let fired = run.loaded.iter().any(|kernel| kernel.mailbox.stalled_launches > 0)
            || run.hit().is_some();
        seen.stored_fired |= fired && !matches!(run.plan.stalls, Stalls::Drawn { .. });
        seen.any_fired |= fired;
        seen.any_sites |= run.loaded.iter().any(Loaded::is_rewritten);
        let is_stopped = matches!(run.ending, RunEnding::Cut(_));
        if is_stopped && (by_itself.needs_its_end || runner.baseline.is_some()) {
            let took = run.as_control.took;
            return Ok(Some(format!(
                "a run had not ended in {took:.0?}, so it never checked its result"
            )));
        }
        seen.any_stopped |= is_stopped;
        if by_itself.is_flaky {
            let control = runner
                .control(&RunPlan::control(by_itself.control_build), &runner.session.cancel)?;
            by_itself.controls.record(control.hit().is_some());
        }
        Ok(None)
    }

    fn conclude(self, replay: &mut Replay, runner: &Runner<'s>) -> Result<()> {
        let Reruns { finding, own_plan, needs_stalls, searches, .. } = self;
        let SeenInRuns { stored_fired, any_fired, any_stopped, any_sites } = self.seen;
        let ByItself { is_flaky, controls, .. } = self.by_itself;
        let failed = replay.failures();
        if failed.hits == 0 {
            let needs_sites =
                runner.program.builds.usual != Build::Untouched && passing_build(finding).is_some();
            if lock(&runner.kernels).all.is_empty() {
                bail!(CannotRun("the command launched no kernel, so nothing was tested".into()));
            } else if needs_stalls && !any_fired || needs_sites && !any_sites {
                let lack = if needs_stalls { "no stall fired" } else { "no kernel had sites" };
                bail!(CannotRun(format!(
                    "{lack}, so nothing was tested: was the program built with `stressd nvcc`?"
                )));
            }
        } else if is_flaky && failed.excess_over(controls) < Excess::Likely {
            bail!(CannotRun(format!(
                "it failed in {failed} of its runs, but the command also fails by itself, in {controls}. \
             The difference is too small to show the finding"
            )));
        }
        replay.note = match (searches, own_plan.is_some(), stored_fired) {
            (false, ..) if any_stopped => {
                Some("The command did not end by itself, so only the start of each run was tested.")
            }
            (false, ..) => (finding.minimal.is_none()).then_some(
                "It was never minimised, so each run had all the stalls of one that failed.",
            ),
            (_, false, _) => Some("It was never minimised, so each run had new random stalls."),
            (_, _, true) => Some(
                "The kernel has changed, so every other run searched it again with new random stalls.",
            ),
            (_, _, false) => Some(
                "The stored stall has no place in the kernel now, so the runs searched it \
             again with new random stalls.",
            ),
        };
        Ok(())
    }
}

/// Of a failure of the command's own check that needs no stall, but a certain build.
fn passing_build(finding: &Finding) -> Option<Build> {
    let failing = finding.program.as_ref()?.builds.usual;
    let others = finding.leads.as_ref()?.by_build.iter().filter(|(build, _)| **build != failing);
    let (build, _) = others.rev().min_by(|a, b| a.1.estimate().total_cmp(&b.1.estimate()))?;
    matches!(finding.failure(), Failure::Command(_)).then_some(*build)
}

/// If its one kernel is still there by its name, the others get no stalls from now on.
fn has_changed(finding: &Finding, plan: &RunPlan, runner: &Runner) -> bool {
    let kernels = &mut lock(&runner.kernels).all;
    let stored = finding.program.as_ref().and_then(|program| program.kernel.as_ref());
    if let Stalls::Recorded(recorded) = &plan.stalls {
        return !recorded.fits(kernels.iter().map(|known| &*known.kernel));
    }
    let Some(stored) = stored else { return false };
    if kernels.iter().any(|known| known.stored.symbol == stored.symbol) {
        kernels
            .iter_mut()
            .for_each(|known| known.is_left_out = known.stored.symbol != stored.symbol);
    }
    !kernels
        .iter()
        .any(|known| (&known.stored.symbol, &known.stored.code) == (&stored.symbol, &stored.code))
}

/// What the command does by itself.
struct ByItself {
    /// The finding is a failure of its own check, which a run that is stopped may never come to.
    needs_its_end: bool,
    control_build: Build,
    /// It fails now and then, so controls take turns with the replays.
    is_flaky: bool,
    controls: Rate,
}

impl ByItself {
    fn of(finding: &Finding, runner: &Runner) -> ByItself {
        let needs_its_end = matches!(finding.failure(), Failure::Command(_));
        ByItself {
            needs_its_end,
            control_build: passing_build(finding).unwrap_or(runner.program.builds.usual),
            is_flaky: needs_its_end && finding.control().is_some_and(|rate| rate.hits > 0),
            controls: Rate::default(),
        }
    }

    /// Returns the failure if one of them hung, faulted or printed the NaN of the finding.
    fn first_controls(
        &mut self,
        finding: &Finding,
        runner: &mut Runner,
    ) -> Result<Option<Failure>> {
        let length = runner.session.config.run.length;
        let whole = Limit::exactly(length);
        runner.limit = if runner.program.same_output { whole } else { Limit::within(length) };
        let mut first = FirstControls::new(Some(self.control_build), runner);
        while let Some(failed) = first.go_on(runner)? {
            if !matches!(failed.failure(), Some(Failure::Command(_))) {
                return Ok(failed.failure().cloned());
            }
            let diagnosis = diagnose(runner, &failed)?;
            if let Some(worse) = runner.met_in_passing.take() {
                return Ok(worse.failure().cloned());
            }
            match diagnosis.cause {
                Cause::Chance => self.is_flaky = true,
                Cause::VaryingOutput => {}
                Cause::Parts(_) => first = FirstControls::new(Some(self.control_build), runner),
                _ => bail!(diagnosis.refusal(runner, &failed)),
            }
        }
        if let Failure::Command(failure) = finding.failure()
            && runner.judge.takes_for_usual(failure)
        {
            return Ok(Some(finding.failure().clone()));
        }
        if first.stopped.is_some() && self.needs_its_end {
            runner.limit = whole;
        }
        Ok(None)
    }
}
