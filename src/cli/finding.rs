//! `replay`, `minimize` and `report`: the commands that work on one finding.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use regex::Regex;
use serde_json::json;

use super::App;
use super::capture::capture_into;
use super::exec::{self, Rerun};
use super::flags::Hardware;
use super::show::show;
use crate::cancel::Cancel;
use crate::capture_store::{CaptureWriter, DEFAULT_MIB};
use crate::case::short_name;
use crate::corpus::{self, Stored};
use crate::error::{BadInput, Cancelled, Exit};
use crate::files;
use crate::finding::Finding;
use crate::findings::bundle::{Extras, is_built_in, pack};
use crate::findings::workload::{captured, replay};
use crate::findings::{Replay, reports};
use crate::minimize::{runs_to_show_fixed, trials_to_show_fixed};
use crate::report::{CheckVerdict, one_line};
use crate::verdict::Rate;

/// Enough that no hit means something. One never seen again gets as many as the rarest.
pub fn trials_for(finding: &Finding) -> u32 {
    let rate = finding.minimal.as_ref().map_or(Rate::default(), |minimal| minimal.rate);
    if finding.program.is_some() { runs_to_show_fixed(rate) } else { trials_to_show_fixed(rate) }
}

pub fn verdict(finding: &Finding, replay: &Replay) -> CheckVerdict {
    match replay.failures() {
        rate @ Rate { hits: 0, .. } => CheckVerdict::NotSeen { rate },
        rate => CheckVerdict::StillFails {
            rate,
            muted: finding.muted.is_some() && replay.other_failures == 0,
        },
    }
}

pub fn exit_of(verdict: &CheckVerdict) -> Exit {
    match verdict {
        CheckVerdict::StillFails { muted: false, .. } => Exit::Findings,
        CheckVerdict::StillFails { muted: true, .. } | CheckVerdict::NotSeen { .. } => Exit::Clean,
        CheckVerdict::CannotRun { .. } => Exit::CannotRun,
    }
}

fn print_replay(app: &App, finding: &Finding, replay: &Replay) -> Result<Exit> {
    let verdict = verdict(finding, replay);
    let mut lines = vec![one_line(&finding.title()), verdict.to_string()];
    lines.extend(
        replay.other.iter().map(|other| {
            format!("{} of these failed in another way: {other}", replay.other_failures)
        }),
    );
    lines.extend(replay.cut_short.iter().map(|why| format!("It stopped early: {why}.")));
    lines.extend(replay.note.map(Into::into));
    let result = json!({
        "id": finding.id(),
        "title": finding.title(),
        "hits": replay.rate.hits,
        "trials": replay.rate.trials,
        "interval": replay.rate.interval(),
        "other_failures": replay.other_failures,
        "cut_short": replay.cut_short,
        "note": replay.note,
    });
    app.terminal.print(&result, &lines.join("\n"))?;
    Ok(exit_of(&verdict))
}

pub fn replay(
    app: &App,
    name: &str,
    trials: Option<u32>,
    hardware: &Hardware,
    rerun: &Rerun,
) -> Result<Exit> {
    let stored = app.corpus().find(name)?;
    let finding = &stored.finding;
    let trials = trials.unwrap_or_else(|| trials_for(finding));
    let replay = match rerun.program_of(finding)? {
        Some(program) => exec::replay(app, &stored, program, [trials, trials], hardware)?,
        None if !rerun.command.is_empty() => {
            replay_new_build(app, finding, trials, hardware, rerun)?
        }
        None => app.on_one_gpu(&hardware.gpu, |executor, session| {
            let _capture = captured::load(&stored, rerun.allow_command, executor)?;
            replay::replay(finding, trials, trials, executor, session)
        })?,
    };
    print_replay(app, finding, &replay)
}

/// Captures the finding's kernels from the user's command, and replays those.
fn replay_new_build(
    app: &App,
    finding: &Finding,
    trials: u32,
    hardware: &Hardware,
    rerun: &Rerun,
) -> Result<Replay> {
    let launches = finding.capture.iter().flat_map(|origin| &origin.launches);
    let names = Vec::from_iter(launches.map(|launch| regex::escape(&short_name(&launch.kernel))));
    let (wanted, folder) = (Regex::new(&names.join("|"))?, files::private_temporary_folder()?);
    let mut writer = CaptureWriter::create(folder.path(), DEFAULT_MIB << 20)?;
    let session = app.session(app.cancel.clone())?;
    capture_into(
        &mut writer,
        rerun.program_for_capture(finding)?,
        Some(&wanted),
        &hardware.gpu,
        &session,
    )?;
    app.on_one_gpu(&hardware.gpu, |executor, session| {
        captured::replay_in(&writer.store, finding, trials, executor, session)
    })
}

pub fn minimize(app: &App, name: &str, hardware: &Hardware, rerun: &Rerun) -> Result<Exit> {
    let stored = app.corpus().find(name)?;
    let trials = trials_for(&stored.finding);
    if let Some(program) = rerun.program_of(&stored.finding)? {
        return exec::minimize(app, &stored.finding, program, trials, hardware);
    }
    let no_command =
        "a captured launch is minimised as it is stored; for another build, use `stressd capture`";
    ensure!(rerun.command.is_empty(), BadInput(no_command.into()));
    match app.on_one_gpu(&hardware.gpu, |executor, session| {
        let _capture = captured::load(&stored, rerun.allow_command, executor)?;
        replay::minimize(stored.clone(), trials, executor, session)
    })? {
        (replay, Some(stored)) => {
            show(app, &stored)?;
            Ok(exit_of(&verdict(&stored.finding, &replay)))
        }
        (replay, None) => print_replay(app, &stored.finding, &replay),
    }
}

pub fn report(app: &App, name: &str, bundle: Option<&Path>, extras: Extras) -> Result<Exit> {
    let stored = app.corpus().find(name)?;
    // A finding in a folder that cannot be written to still has a report to print.
    let reports = reports::write(&stored).or_else(|error| {
        tracing::warn!("report.md and report.html were not renewed: {error:#}");
        reports::render(&stored, &corpus::evidence_files(&stored.folder))
    })?;
    let packed = bundle.map(|path| write_bundle(app, &stored, path, extras)).transpose()?;
    let text = match bundle.zip(packed.as_ref()) {
        Some((path, names)) => format!("Wrote {} with {}", path.display(), names.join(", ")),
        None => reports.markdown.clone(),
    };
    let result = json!({
        "id": stored.finding.id(),
        "path": stored.folder,
        "markdown": reports.markdown,
        "bundle": bundle,
        "bundled": packed,
    });
    app.terminal.print(&result, &text)?;
    Ok(Exit::Clean)
}

fn write_bundle(app: &App, stored: &Stored, path: &Path, asked: Extras) -> Result<Vec<String>> {
    // A built-in workload's dump holds only generated data.
    let extras = Extras { with_dump: asked.with_dump || is_built_in(&stored.finding), ..asked };
    let packed = files::write_with(path, |file| pack(stored, extras, Stoppable(file, &app.cancel)));
    ensure!(packed.is_ok() || !app.cancel.was_signalled(), Cancelled);
    Ok(packed?)
}

/// Fails after a signal, so that the unfinished file is deleted.
struct Stoppable<'a>(&'a File, &'a Cancel);

impl Write for Stoppable<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.1.was_signalled() { Err(io::Error::other(Cancelled)) } else { self.0.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
