//! Work on one stored finding: does it still fail, and can it be made smaller?

use anyhow::{Result, bail};

use super::investigate::{CONFIRM_ATTEMPTS, WorkloadInvestigation};
use crate::corpus::Stored;
use crate::error::CannotRun;
use crate::finding::Finding;
use crate::findings::{CUT_SHORT, Replay, reports};
use crate::machine::Session;
use crate::target::Budget;
use crate::target::worker::prober::Prober;
use crate::target::worker::{Executor, Mode, Outcome};
use crate::verdict::Signature;

/// Edited kernels are stored with a finding to be read. They run only from the user's own folder,
/// since a finding can come from anywhere.
pub fn require_its_kernels(finding: &Finding, session: &Session) -> Result<(), CannotRun> {
    let folder = session.config.tools.kernels.as_ref();
    let is_there = |file: &&String| folder.is_some_and(|folder| folder.join(file).is_file());
    match finding.edited_sources.keys().find(|file| !is_there(file)) {
        Some(file) => Err(CannotRun(format!(
            "it failed in an edited {file}: pass the folder with that file as --kernels"
        ))),
        None => Ok(()),
    }
}

/// A [`CannotRun`] means that nothing was tested, which is never the same as fixed.
pub fn replay(
    finding: &Finding,
    trials: u32,
    stop_at_hits: u32,
    executor: &mut Executor,
    session: &Session,
) -> Result<Replay> {
    require_its_kernels(finding, session)?;
    executor.announce(format!("replaying {}", finding.id()));
    let (case, budget) =
        (finding.case(), Budget::for_failure(finding.failure(), &session.config.minimize));
    let mut prober =
        Prober::new(executor, finding.signature.clone(), budget, session.cancel.clone());
    let mut replay = Replay::default();
    let mut fired = vec![false; case.plan.stalls.len()];
    while replay.rate.trials < trials && replay.rate.hits < stop_at_hits {
        // A hang is forced through only once it has been seen to stand here.
        let mode = if replay.rate.hits + replay.other_failures == 0 {
            Mode::InPlace
        } else {
            Mode::Forcing
        };
        let Some(trial) = prober.run(case, mode) else { break };
        replay.rate.record(prober.is_hit(&trial));
        trial.fired.iter().for_each(|&stall| fired[stall] = true);
        match &trial.outcome {
            Outcome::NotRun(reason) => bail!(CannotRun(reason.clone())),
            Outcome::Failed(failure) if !prober.is_hit(&trial) => {
                replay.other_failures += 1;
                replay.other.get_or_insert_with(|| Signature::of(&case.workload, failure));
            }
            _ => {}
        }
    }
    prober.check()?;
    if prober.cancel.is_due() {
        replay.cut_short = Some("it was interrupted".into());
    } else if prober.budget.left == 0 && replay.rate.trials < trials {
        replay.cut_short = Some(format!("`{}` allows no more hits", budget.setting));
    }
    if replay.rate.hits + replay.other_failures == 0 {
        // A first case has hundreds of stalls, and some of those never had a site in reach.
        let needed_fired = if finding.minimal.is_some() {
            !fired.contains(&false)
        } else {
            fired.is_empty() || fired.contains(&true)
        };
        if let Some(why) = &replay.cut_short {
            bail!(CannotRun(format!("{why} after {} trials", replay.rate.trials)));
        } else if !needed_fired {
            bail!(CannotRun(format!(
                "its stall never fired, so nothing was tested; search again with `stressd run --workload {}`",
                case.workload
            )));
        }
    }
    Ok(replay)
}

/// Shrinks and explains the finding anew. `None` if it does not fail here, which leaves it as it is.
pub fn minimize(
    stored: Stored,
    trials: u32,
    executor: &mut Executor,
    session: &Session,
) -> Result<(Replay, Option<Stored>)> {
    let confirmed = replay(&stored.finding, trials, 1, executor, session)?;
    if confirmed.rate.hits == 0 {
        return Ok((confirmed, None));
    }
    let mut budget = Budget::for_failure(stored.finding.failure(), &session.config.minimize);
    budget.spend(budget.every_hit.into());

    let (stored, _) =
        WorkloadInvestigation::new(executor, stored, budget, &session.config, &session.cancel)
            .run()?;
    Ok((confirmed, Some(stored)))
}

/// Whether a stop or a kill came between its first hit and its reports.
pub fn was_interrupted(Stored { folder, finding }: &Stored) -> bool {
    finding.reproducer.is_none()
        || finding.not_covered.iter().any(|gap| gap == CUT_SHORT)
        || !folder.join("report.md").exists()
}

/// Does for an interrupted finding what its first hit would have led to.
pub fn finish(stored: Stored, executor: &mut Executor, session: &Session) -> Result<()> {
    // It has reports then even if it does not fail again.
    reports::write(&stored)?;
    minimize(stored, CONFIRM_ATTEMPTS, executor, session).map(drop)
}
