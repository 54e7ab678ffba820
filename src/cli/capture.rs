//! `stressd capture`.

use std::fmt::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, value_parser};
use regex::Regex;
use serde_json::json;

use super::App;
use super::exec::program_here;
use super::flags::minutes;
use crate::capture_store::{CaptureWriter, DEFAULT_MIB};
use crate::case::Program;
use crate::error::Exit;
use crate::machine::Session;
use crate::target::command::capturing::{self, CapturedKernel, Capturing};
use crate::target::command::run::RunEnding;
use crate::target::command::{Limit, Runner};
use crate::verdict::Signature;

#[derive(Args)]
pub struct CaptureArgs {
    /// The folder to store them in. Captures that it has already stay
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Capture only the kernels whose name, mangled or not, matches this regular expression
    #[arg(long, value_name = "REGEX")]
    kernel: Option<Regex>,
    /// The most that it adds to the folder
    #[arg(long, value_name = "N", default_value_t = DEFAULT_MIB, value_parser = value_parser!(u64).range(1..1 << 40))]
    max_mib: u64,
    /// Stop the command after this long; it may be a fraction [default: 10]
    #[arg(long, value_name = "M", value_parser = minutes, allow_negative_numbers = true)]
    minutes: Option<Duration>,
    /// The GPUs that the command sees: indexes or UUIDs, or `all`
    #[arg(long, value_name = "ID", default_value = "all")]
    gpu: String,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

/// Runs the command once, until it ends or the session does.
pub fn capture_into(
    writer: &mut CaptureWriter,
    program: Program,
    wanted: Option<&Regex>,
    gpu: &str,
    session: &Session,
) -> Result<Capturing> {
    let mut runner =
        Runner::new(session, Program { patches: true, ..program }, gpu, wanted.cloned())?;
    runner.limit = Limit::exactly(session.cancel.left().min(Duration::from_secs(u32::MAX.into())));
    capturing::capture(&mut runner, writer)
}

pub fn capture(app: &App, options: &CaptureArgs) -> Result<Exit> {
    let program = program_here(&options.command)?;
    let session =
        app.session(app.cancel.within(options.minutes.unwrap_or(app.config.run.length)))?;
    let mut writer = CaptureWriter::create(&options.out, options.max_mib << 20)?;
    let Capturing { run, kernels, error, .. } =
        capture_into(&mut writer, program, options.kernel.as_ref(), &options.gpu, &session)?;
    let count: usize = kernels.iter().map(|kernel| kernel.captures.len()).sum();
    let trouble = match (&error, run.failure()) {
        (Some(error), _) => Some(format!("{error:#}")),
        (_, Some(failure)) => Some(format!(
            "the command failed, so its later launches are missing. {}\n{}",
            Signature::of("the command", failure),
            run.printed.last_words()
        )),
        _ if kernels.is_empty() => Some("the command launched no kernel that stressd saw".into()),
        _ => (count == 0).then(|| "no launch could be captured".into()),
    };

    let mut text = String::from("captures  kernel\n");
    for CapturedKernel { name, captures, not_captured, .. } in &kernels {
        let some = if captures.is_empty() { "" } else { "some launch left out: " };
        let why = not_captured.as_ref().map(|why| format!(" ({some}{why})")).unwrap_or_default();
        writeln!(text, "{:>8}  {name}{why}", captures.len())?;
    }
    let is_cut = matches!(run.ending, RunEnding::Cut(_));
    text += if is_cut { "\nThe command was stopped before its end." } else { "" };
    let (folder, mib) = (options.out.display(), writer.written_bytes as f64 / f64::from(1 << 20));
    writeln!(
        text,
        "\nCaptures: {count}, with {mib:.1} MiB added to {folder}. They hold the program's data and code."
    )?;
    match &trouble {
        Some(trouble) => writeln!(text, "INCOMPLETE: {trouble}")?,
        None => writeln!(
            text,
            "Nothing has been tested yet: `stressd run --captures {folder}` hunts in them."
        )?,
    }
    let result = json!({
        "folder": folder.to_string(),
        "captures": count,
        "bytes_written": writer.written_bytes,
        "seconds": run.as_control.took.as_secs_f64(),
        "was_stopped": is_cut,
        "kernels": kernels,
        "error": trouble,
    });
    app.terminal.print(&result, &text)?;
    Ok(if error.is_some() {
        Exit::Failed
    } else {
        trouble.map_or(Exit::Clean, |_| Exit::CannotRun)
    })
}
