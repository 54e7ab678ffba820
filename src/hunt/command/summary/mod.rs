//! What `stressd exec` tested and found: the object that `--json` prints, and the text for people.

mod checks;
mod junit;
mod kernels;

use std::fmt;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::Serialize;

use checks::Checks;
use kernels::{KernelTable, StalledShare, percent};

use super::HuntProgress;
use super::replaying::ReplayResults;
use crate::error::{CannotRun, Exit};
use crate::findings::Found;
use crate::hunt::summary::NO_FINDING_IN_REPLAYS;
use crate::hunt::{GpuSummary, Summary};
use crate::sync::lock;
use crate::target::command::runner::Runner;

#[derive(Serialize)]
pub struct ExecSummary {
    #[serde(flatten)]
    summary: Summary,
    command: Vec<String>,
    controls: u32,
    /// Those with fresh plans, and not those spent on findings.
    runs: u64,
    /// What stands for "clean" in the text. `None` unless it ends with exit code 0 and no finding.
    conclusion: Option<String>,
    stalled_launches: u64,
    stalled_share: StalledShare,
    #[serde(flatten)]
    checks: Checks,
    kernels: KernelTable,
    /// Why no machine code was patched.
    patching_is_off: Option<String>,
    notes: Vec<String>,
    /// What the replays of captured launches covered.
    replay: Option<GpuSummary>,
}

impl ExecSummary {
    pub fn of(
        runner: &Runner,
        seed: u64,
        took: Duration,
        progress: HuntProgress,
        replayed: Option<ReplayResults>,
        ended: Result<()>,
    ) -> ExecSummary {
        let HuntProgress {
            runs,
            ended_runs,
            findings,
            mut notes,
            is_flaky,
            has_failed_when_captured,
            has_only_replays,
            ..
        } = progress;
        let mut findings: Vec<Found> = findings.all.into_iter().map(|met| met.found).collect();
        let mut kernels =
            KernelTable::of(&lock(&runner.kernels), runner.patching_is_off.as_deref());
        let replay = replayed.map(|replayed| {
            findings.splice(0..0, replayed.findings);
            kernels.add_replays(replayed.kernels);
            replayed.gpu
        });
        let replayed_kernels = kernels.replayed().count();
        let stalled_launches = kernels.0.iter().map(|kernel| kernel.stalled_launches).sum();
        let untested = if runs == 0 {
            Some("it ended before the first run under stalls")
        } else if stalled_launches == 0 {
            Some(
                "NO KERNEL WAS STALLED. The runs only had pauses between launches and were \
                 watched for hangs, which shows few races",
            )
        } else {
            let has_an_end = runner.baseline.is_some();
            (has_an_end && ended_runs == 0)
                .then_some("no run under stalls came to its end, so none checked its result")
        };
        let is_explained = |found: &Found| replayed_kernels == 0 || !found.muted;
        let untested = untested.filter(|_| !findings.iter().any(is_explained));
        let results = |checks: &Checks| match (replayed_kernels, untested) {
            _ if has_only_replays => NO_FINDING_IN_REPLAYS.into(),
            (0, _) => checks.verdict(is_flaky),
            (_, None) => {
                format!("no finding in replays, and in whole runs {}", checks.verdict(is_flaky))
            }
            (_, Some(_)) => "no finding in replays, BUT NO WHOLE RUN WAS TESTED".into(),
        };
        let is_tested = replayed_kernels > 0;
        notes.extend(
            untested
                .filter(|_| is_tested && !has_only_replays)
                .map(|why| format!("as to whole runs, {why}")),
        );
        let untested = untested.filter(|_| !is_tested).map(|why| CannotRun(why.into()));
        let ended = ended.and_then(|()| match &replay {
            Some(GpuSummary { exit: Exit::Failed, error: Some(error), .. }) => bail!("{error}"),
            Some(GpuSummary { error: Some(error), .. }) if has_only_replays => {
                bail!(CannotRun(error.clone()))
            }
            _ => untested.map_or(Ok(()), |untested| Err(untested.into())),
        });
        // A finding may have ended the hunt before a library had its turn.
        let ended = match runner.require_stalled_libraries() {
            Err(untested) if findings.iter().all(|found| found.muted) && ended.is_ok() => {
                Err(untested.into())
            }
            Err(untested) => {
                notes.push(untested.0);
                ended
            }
            Ok(()) => ended,
        };
        notes.extend(runner.compilers.warnings());

        let interrupted = runner.session.cancel.was_signalled();
        let mut summary =
            Summary { seed, seconds: took.as_secs_f64(), interrupted, ..Summary::default() };
        let tally = |uuid: &str| runner.tallies.get(uuid).copied().unwrap_or_default();
        let used: Vec<_> = runner.gpus.iter().filter(|gpu| tally(&gpu.uuid).launches > 0).collect();
        for gpu in if used.is_empty() { vec![&runner.gpus[0]] } else { used } {
            let (trials, launches) = (tally(&gpu.uuid).trials, tally(&gpu.uuid).launches);
            let of_gpu = GpuSummary { trials, launches, ..GpuSummary::untested(gpu) };
            summary.add(of_gpu.ended_by(&ended).failed_by(&findings, false), Vec::new());
        }
        let checks = Checks::of(runner);
        let warning =
            if has_failed_when_captured { ", BUT THE RUN THAT WAS CAPTURED FAILED" } else { "" };
        let is_clean = ended.is_ok() && findings.is_empty();
        summary.findings = findings;
        ExecSummary {
            summary,
            command: runner.program.command.clone(),
            controls: runner.control_count,
            runs,
            stalled_launches,
            stalled_share: kernels.stalled_share(),
            conclusion: is_clean.then(|| format!("{}{warning}", results(&checks))),
            checks,
            kernels,
            patching_is_off: runner.patching_is_off.clone(),
            notes,
            replay,
        }
    }

    fn write_shares(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let StalledShare { launches, gpu_time, untimed_launches } = self.stalled_share;
        let time =
            gpu_time.map(|share| format!(", which took {} of the GPU's time", percent(share)));
        write!(
            f,
            "  In the runs under stalls, {} of the launches were stalled{}.",
            percent(launches),
            time.unwrap_or_default()
        )?;
        if untimed_launches >= 0.01 {
            write!(f, " {} of the launches could not be timed.", percent(untimed_launches))?;
        }
        match self.kernels.0.iter().map(|kernel| kernel.pairs_left).sum() {
            0_usize => writeln!(f),
            left => writeln!(
                f,
                "\n  (Site, warp) pairs that no stall has reached yet: {left}. More runs would go to them."
            ),
        }
    }

    pub fn exit(&self) -> Exit {
        self.summary.exit()
    }
}

impl fmt::Display for ExecSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let clean = self.conclusion.as_deref().unwrap_or("no finding that is not muted");
        self.summary.gpus.iter().try_for_each(|gpu| gpu.write(f, clean))?;
        self.kernels.write_replays_in_brief(f)?;
        if self.runs > 0 {
            self.summary.findings.is_empty().then(|| self.checks.fmt(f)).transpose()?;
            self.write_shares(f)?;
        }
        self.kernels.fmt(f)?;
        self.notes.iter().try_for_each(|note| writeln!(f, "  Note: {note}"))?;
        let Summary { seed, seconds, launches, interrupted, findings, .. } = &self.summary;
        findings.iter().try_for_each(|found| write!(f, "\n{found}"))?;
        let ExecSummary { controls, runs, stalled_launches, .. } = self;
        let end = if *interrupted { "Interrupted after" } else { "In" };
        writeln!(
            f,
            "\n{end} {seconds:.1} s with seed {seed}: controls: {controls}, runs under stalls: {runs}, \
             launches: {launches} ({stalled_launches} stalled), findings: {}",
            findings.len()
        )
    }
}
