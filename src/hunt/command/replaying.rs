//! The part of `stressd exec` that captures the command's launches and hunts in those.

use anyhow::{Result, bail};
use clap::ValueEnum;
use regex::Regex;

use crate::capture_store::{CaptureWriter, DEFAULT_MIB};
use crate::corpus::Corpus;
use crate::error::CannotRun;
use crate::files;
use crate::findings::Found;
use crate::hunt::GpuSummary;
use crate::hunt::captures::CaptureSearch;
use crate::hunt::summary::SkippedWorkload;
use crate::machine::Session;
use crate::sync::lock;
use crate::target::command::Runner;
use crate::target::command::capturing::{self, Capturing};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ExecMode {
    /// Whole runs of the command under stalls
    Runs,
    /// One run, whose launches are captured and then replayed under stalls
    Replay,
    /// Replays, and then whole runs
    Both,
}

/// The captures are deleted afterwards, but for those of findings. Whole runs that follow leave the
/// sites of those findings alone.
pub fn capture_and_replay(
    runner: &mut Runner,
    mode: ExecMode,
    wanted: Option<&Regex>,
    seed: u64,
) -> Result<(GpuSummary, Vec<Found>)> {
    let folder = files::private_temporary_folder()?;
    let mut writer = CaptureWriter::create(folder.path(), DEFAULT_MIB << 20)?;
    let Capturing { run, kernels, error } = capturing::capture(runner, &mut writer, wanted)?;
    error.into_iter().try_for_each(Err)?;
    if mode == ExecMode::Replay && run.failure().is_some() {
        bail!(CannotRun(format!(
            "the command failed while it was captured, with no stall; `--mode runs` finds out why.\n{}",
            run.printed.last_words()
        )));
    }
    let (session, has_runs) = (runner.session, mode == ExecMode::Both);
    let cancel = session.cancel.within(session.cancel.left() / (1 + u32::from(has_runs)));
    let search = CaptureSearch {
        store: &writer.store,
        seed,
        stops_when_covered: true,
        must_reach_all: true,
    };
    let (mut summary, findings) =
        search.run(&Session { cancel, ..session.clone() }, runner.gpu(&run.gpu));
    let left_out = kernels.into_iter().filter(|kernel| kernel.captures.is_empty());
    summary
        .skipped
        .extend(left_out.filter_map(|it| {
            Some(SkippedWorkload { workload: it.name, reason: it.not_captured? })
        }));
    for found in &findings {
        let stored = Corpus::at(&session.config.corpus).locate(&found.id)?;
        let minimal = stored.iter().flat_map(|it| &it.finding.minimal);
        minimal
            .flat_map(|it| &it.case.plan.stalls)
            .for_each(|stall| lock(&runner.kernels).avoid(&stall.site));
    }
    Ok((summary, findings))
}
