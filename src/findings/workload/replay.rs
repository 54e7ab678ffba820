//! Work on one stored finding: does it still fail, and can it be made smaller?

use anyhow::{Result, bail};

use super::investigate::{CONFIRM_ATTEMPTS, WorkloadInvestigation};
use crate::corpus::Stored;
use crate::error::CannotRun;
use crate::finding::Finding;
use crate::findings::{Replay, Replaying, reports};
use crate::machine::Session;
use crate::target::Budget;
use crate::target::worker::{Executor, Mode, Outcome};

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
    let (case, mut replaying) =
        (finding.case(), Replaying::new(finding, trials, stop_at_hits, session));
    let mut fired = vec![false; case.plan.stalls.len()];
    while replaying.wants_more() {
        let mode = if replaying.confirmed.is_some() { Mode::Forcing } else { Mode::InPlace };
        let trial = executor.run(case, mode, &session.cancel)?;
        trial.fired.iter().for_each(|&stall| fired[stall] = true);
        match trial.outcome {
            Outcome::Pass => replaying.passed(),
            Outcome::Failed(failure) => replaying.failed(failure, trial.costly),
            Outcome::NotRun(refusal) => bail!(CannotRun(refusal.to_string())),
            Outcome::Interrupted => break,
        }
    }
    let replay = replaying.finish()?;
    // A first case has hundreds of stalls, and some of those never had a site in reach.
    let needed_fired = match finding.minimal {
        Some(_) => !fired.contains(&false),
        None => fired.is_empty() || fired.contains(&true),
    };
    if replay.failures().hits == 0 && !needed_fired {
        bail!(CannotRun(format!(
            "its stall never fired, so nothing was tested; search again with `stressd run --workload {}`",
            case.workload
        )));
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
    finding.reproducer.is_none() || finding.is_cut_short || !folder.join("report.md").exists()
}

/// Does for an interrupted finding what its first hit would have led to.
pub fn finish(stored: Stored, executor: &mut Executor, session: &Session) -> Result<()> {
    // It has reports then even if it does not fail again.
    reports::write(&stored)?;
    minimize(stored, CONFIRM_ATTEMPTS, executor, session).map(drop)
}
