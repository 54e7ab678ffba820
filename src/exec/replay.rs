//! Runs a finding's command under the finding's plan, to see whether it still fails.

use anyhow::{Result, bail};

use super::hunt::refuse_if_it_fails_unstalled;
use super::runner::{Ending, Runner};
use crate::campaign::Budget;
use crate::campaign::replay::Replay;
use crate::error::CannotRun;
use crate::finding::Finding;
use crate::search::program::RunPlan;
use crate::sync::lock;
use crate::verdict::{Failure, Signature};

/// A [`CannotRun`] means that nothing was tested, which is never the same as fixed. A command that
/// has no end has passed after the runner's limit, unless it was its own verdict that failed.
pub fn replay(
    finding: &Finding,
    runs: u32,
    stop_at_hits: u32,
    runner: &mut Runner,
) -> Result<Replay> {
    let (session, case) = (runner.session, finding.case());
    case.plan.validate().and(case.conditions.validate()).map_err(|invalid| CannotRun(invalid.0))?;
    runner.announce(&format!("replaying {}", finding.id()));
    let mut count = Count::new(finding, runner);
    let needs_stalls = finding.minimal.is_none() || !case.plan.stalls.is_empty();
    let (needs_its_end, length) =
        (matches!(finding.failure(), Failure::Command(_)), session.config.run.length);
    runner.limit = if runner.program.same_output { length } else { runner.limit.min(length / 3) };
    match runner.control(&session.cancel)?.ending {
        Ending::Failed(hit) => {
            refuse_if_it_fails_unstalled(&hit.failure)?;
            count.record(Some(hit.failure));
            count.replay.cut_short = Some("it fails with no stalls".into());
            return Ok(count.replay);
        }
        Ending::Cut(_) if runner.program.same_output => {
            bail!(CannotRun("its control did not end, so there is no output to compare".into()))
        }
        Ending::Cut(_) if needs_its_end => runner.limit = length,
        _ => {}
    }

    let stored = finding.minimal.as_ref().map(|_| finding.plan());
    let searches = stored.is_none() || needs_stalls && has_changed(finding, runner);
    let (mut stored_fired, mut any_fired, mut any_stopped) = (false, false, false);
    while count.replay.rate.trials < runs
        && count.replay.rate.hits < stop_at_hits
        && count.budget.left > 0
    {
        let run = count.replay.rate.trials;
        let own = stored
            .clone()
            .filter(|_| !searches || run.is_multiple_of(2) && (run == 0 || stored_fired));
        let plan = own.clone().unwrap_or_else(|| {
            RunPlan::drawn(case.data_seed.into(), run.into(), true, runner.shortest_stall_ns())
        });
        let ran = runner.run(&plan, count.confirmed.as_ref(), &session.cancel)?;
        let fired = ran.loaded.iter().any(|kernel| kernel.stalled_launches > 0)
            || matches!(ran.ending, Ending::Failed(_));
        (stored_fired, any_fired) = (stored_fired || fired && own.is_some(), any_fired || fired);
        match ran.ending {
            Ending::Failed(hit) => count.record(Some(hit.failure)),
            _ if session.cancel.is_due() => break,
            Ending::Cut(_) if needs_its_end || runner.baseline.is_some() => {
                count.replay.cut_short = Some(format!(
                    "a run had not ended in {:.0?}, so it never checked its result",
                    ran.as_control.took
                ));
                break;
            }
            ending => {
                any_stopped |= matches!(ending, Ending::Cut(_));
                count.record(None);
            }
        }
    }
    let Count { mut replay, budget, .. } = count;
    if session.cancel.is_due() {
        replay.cut_short = Some("it was interrupted".into());
    } else if budget.left == 0 && replay.rate.trials < runs {
        replay.cut_short = Some(format!("`{}` allows no more hits", budget.setting));
    }
    if replay.rate.hits + replay.other_failures == 0 {
        if let Some(why) = &replay.cut_short {
            bail!(CannotRun(format!("after {} runs, {why}", replay.rate.trials)));
        } else if lock(&runner.kernels).all.is_empty() {
            bail!(CannotRun("the command launched no kernel, so nothing was tested".into()));
        } else if needs_stalls && !any_fired {
            bail!(CannotRun(
                "no stall fired, so nothing was tested: was the program built with `stressd nvcc`?"
                    .into()
            ));
        }
    }
    replay.note = match (searches, stored.is_some(), stored_fired) {
        (false, ..) => any_stopped.then_some(
            "The command did not end by itself, so only the start of each run was tested.",
        ),
        (_, false, _) => Some("It was never minimised, so each run had fresh plans."),
        (_, _, true) => {
            Some("The kernel has changed, so every other run searched it again with fresh plans.")
        }
        (_, _, false) => Some(
            "The stored stall has no place in the kernel now, so the runs searched it again with fresh plans.",
        ),
    };
    Ok(replay)
}

/// If the kernel is still there by its name, the others get no stalls from now on.
fn has_changed(finding: &Finding, runner: &Runner) -> bool {
    let Some(stored) = finding.program.as_ref().and_then(|program| program.kernel.as_ref()) else {
        return false;
    };
    let kernels = &mut lock(&runner.kernels).all;
    if kernels.iter().any(|known| known.stored.symbol == stored.symbol) {
        kernels
            .iter_mut()
            .for_each(|known| known.is_left_out = known.stored.symbol != stored.symbol);
    }
    !kernels
        .iter()
        .any(|known| (&known.stored.symbol, &known.stored.code) == (&stored.symbol, &stored.code))
}

struct Count<'a> {
    finding: &'a Finding,
    replay: Replay,
    budget: Budget,
    /// A hang is caught early only once it has been seen to stand here.
    confirmed: Option<Failure>,
}

impl<'a> Count<'a> {
    fn new(finding: &'a Finding, runner: &Runner) -> Count<'a> {
        let budget = Budget::for_failure(finding.failure(), &runner.session.config.minimize);
        Count { finding, replay: Replay::default(), budget, confirmed: None }
    }

    fn record(&mut self, failure: Option<Failure>) {
        let is_hit =
            failure.as_ref().is_some_and(|failure| self.finding.failure().is_like(failure));
        self.replay.rate.record(is_hit);
        let Some(failure) = failure else { return };
        self.budget.spend(failure.is_costly().into());
        if !is_hit {
            self.replay.other_failures += 1;
            self.replay
                .other
                .get_or_insert_with(|| Signature::of(&self.finding.signature.family, &failure));
        }
        self.confirmed = Some(failure);
    }
}
