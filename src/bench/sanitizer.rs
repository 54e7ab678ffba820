//! Runs jobs in workers under NVIDIA's compute-sanitizer, as a baseline.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fmt;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use regex::Regex;

use crate::cancel::Cancel;
use crate::error::Cancelled;
use crate::protocol::Job;
use crate::toolkit::run_bounded;

/// Most of a run is the start of the tool, on the CPU.
const AT_ONCE: usize = 4;
/// The tool can leave a kernel stuck where no fuse ends it, so the worker gives up by itself.
const JOB_LIMIT: &str = "9s";
/// For the tool itself.
const DEADLINE: Duration = Duration::from_secs(60);
const DEADLOCK_MS: &str = "1000";
/// The fuses end a hang after the tool's timeout, and within seconds even while several share the GPU.
const FORCED_AFTER: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy)]
pub enum SanitizerTool {
    Races,
    Syncs,
}

impl SanitizerTool {
    pub const BOTH: [SanitizerTool; 2] = [SanitizerTool::Races, SanitizerTool::Syncs];
}

impl fmt::Display for SanitizerTool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            SanitizerTool::Races => "racecheck",
            SanitizerTool::Syncs => "synccheck",
        })
    }
}

#[derive(Debug, Default)]
pub struct SanitizerTally {
    pub flagged: BTreeSet<&'static str>,
    /// The jobs that were neither flagged nor seen to end, and why.
    pub undecided: BTreeMap<&'static str, String>,
}

/// Asks `flags` about each of the named jobs. It is an error only if none gets a verdict.
pub fn tally<J: Sync>(
    jobs: &[(&'static str, J)],
    flags: impl Fn(&J) -> Result<bool> + Sync,
) -> Result<SanitizerTally> {
    let (taken, (judged, verdicts)) = (AtomicUsize::new(0), mpsc::channel());
    thread::scope(|scope| {
        for _ in 0..AT_ONCE {
            scope.spawn(|| {
                while let Some((name, job)) = jobs.get(taken.fetch_add(1, Ordering::Relaxed)) {
                    let _ = judged.send((*name, job, flags(job)));
                }
            });
        }
    });
    let verdicts: Vec<_> = verdicts.try_iter().collect();
    if let Some((.., Err(why))) = verdicts.first()
        && verdicts.iter().all(|(.., verdict)| verdict.is_err())
    {
        bail!("{why:#}");
    }
    let mut tally = SanitizerTally::default();
    for (name, job, verdict) in verdicts {
        // It may only have been slow for sharing the GPU, so it gets a turn alone.
        match verdict.or_else(|_| flags(job)) {
            Ok(flagged) => tally.flagged.extend(flagged.then_some(name)),
            Err(why) => drop(tally.undecided.insert(name, format!("{why:#}"))),
        }
    }
    Ok(tally)
}

/// Whether the tool itself reports something. The kernel keeps its fuses, so that a hang ends.
pub fn flags(
    tool: &Path,
    check: SanitizerTool,
    worker: &[OsString],
    gpu: &str,
    job: &Job,
    cancel: &Cancel,
) -> Result<bool> {
    ensure!(!cancel.is_due(), Cancelled);
    let mut file = tempfile::NamedTempFile::new()?;
    let fuses = job.fuses.forced_after(FORCED_AFTER);
    file.write_all(&serde_json::to_vec(&Job { fuses, ..job.clone() })?)?;
    let mut command = Command::new(tool);
    command.args(["--tool", &check.to_string()]).env("CUDA_VISIBLE_DEVICES", gpu);
    if let SanitizerTool::Races = check {
        command.args(["--racecheck-deadlock-timeout", DEADLOCK_MS]);
    }
    command.args(worker).arg("once").arg(file.path()).arg(JOB_LIMIT);
    let ran = run_bounded(command, DEADLINE, &|| cancel.is_due())?;
    tracing::debug!(%check, stdout = ran.stdout, stderr = ran.stderr, "compute-sanitizer");
    verdict(&ran.stdout, &ran.stderr)
}

/// A run that neither reports nor comes to the job's end has tested nothing.
fn verdict(stdout: &str, stderr: &str) -> Result<bool> {
    static REPORT: LazyLock<Regex> = LazyLock::new(|| {
        let reports = "race reported|hazard detected|deadlock|barrier error|illegal instruction";
        Regex::new(&format!("(?mi)^=========.*({reports})")).expect("a valid pattern")
    });
    let flagged = REPORT.is_match(stdout);
    let said = stderr.lines().chain(stdout.lines()).take(4).collect::<Vec<_>>().join(" / ");
    ensure!(flagged || stdout.contains("{\"done\""), "the job did not end under it: {said}");
    Ok(flagged)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_with_no_verdict_is_named_and_costs_no_other_its_own() {
        let flags = |job: &Option<bool>| job.ok_or_else(|| anyhow::anyhow!("it hangs"));
        let jobs =
            [("a", None), ("b", Some(true)), ("c", Some(false)), ("d", None), ("e", Some(true))];
        let SanitizerTally { flagged, undecided } = tally(&jobs, flags).unwrap();
        assert_eq!(flagged, ["b", "e"].into());
        assert_eq!(undecided, ["a", "d"].map(|name| (name, "it hangs".into())).into());
        assert_eq!(tally(&jobs[..1], flags).unwrap_err().to_string(), "it hangs");
    }

    #[test]
    fn a_job_with_no_verdict_is_tried_once_more() {
        let failures_left = |count: &AtomicUsize| {
            ensure!(count.fetch_sub(1, Ordering::Relaxed) == 0, "it is slow");
            Ok(true)
        };
        let jobs = [("a", 0), ("b", 1), ("c", 2)].map(|(name, count)| (name, count.into()));
        assert_eq!(tally(&jobs, failures_left).unwrap().flagged, ["a", "b"].into());
    }

    #[test]
    fn the_worker_is_told_when_to_give_up() {
        let (job, cancel) = (Job::health_check("harness".into()), Cancel::default());
        let echoed = flags(Path::new("echo"), SanitizerTool::Syncs, &[], "GPU-none", &job, &cancel);
        assert!(echoed.unwrap_err().to_string().ends_with(" 9s"));
    }

    #[test]
    fn only_a_report_flags_and_only_a_finished_job_clears() {
        let (banner, done) = ("========= COMPUTE-SANITIZER\n", "{\"done\":{}}\n");
        let summary = "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)\n";
        let race = "========= Error: Race reported between Write access at refill_race+0x1a0\n";
        assert!(!verdict(&[banner, done, summary].concat(), "").unwrap());
        assert!(verdict(&[banner, race].concat(), "").unwrap());
        assert!(verdict(&[banner, summary].concat(), "no driver").is_err());
    }
}
