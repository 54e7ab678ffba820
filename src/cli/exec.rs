//! `stressd exec`, and the work on its findings.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, value_parser};
use regex::Regex;

use super::App;
use super::flags::{Hardware, minutes};
use crate::case::Program;
use crate::corpus::Stored;
use crate::error::{BadInput, CannotRun, Exit};
use crate::finding::Finding;
use crate::findings::Replay;
use crate::findings::trust;
use crate::hunt::command::CommandHunt;
use crate::hunt::command::replaying::ExecMode;
use crate::hunt::fresh_seed;
use crate::target::command::{Limit, Runner};
use crate::verdict::TOLERANCE;
use crate::{files, findings};

#[derive(Args)]
pub struct ExecArgs {
    /// How long to hunt, minimising included; it may be a fraction [default: 10]
    #[arg(long, value_name = "M", value_parser = minutes, allow_negative_numbers = true)]
    pub minutes: Option<Duration>,
    /// Stop after this many runs under stalls, not counting those with no stalls (controls) or for
    /// minimising
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    runs: Option<u64>,
    /// How to test its kernels
    #[arg(long, ignore_case = true, default_value = "both")]
    mode: ExecMode,
    /// Stall only the kernels whose name, mangled or not, matches this regular expression
    #[arg(long, value_name = "REGEX")]
    kernel: Option<Regex>,
    /// A launch that runs this long is a hang [default: 20 if NVML shows a busy GPU with no memory
    /// traffic, or else 600]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Stop a run with no stalls (a control) after this many seconds [default: 60 after its start-up,
    /// within half of --minutes]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    control_seconds: Option<Duration>,
    /// Fail if stdout differs from that of the runs with no stalls. Timings, and whatever varies
    /// between those runs, are ignored
    #[arg(long)]
    same_output: bool,
    /// The relative difference that --same-output allows in a decimal number; 0 asks for the same
    /// digits [default: 0.001]
    #[arg(long, value_name = "SHARE", requires = "same_output", value_parser = share, allow_negative_numbers = true)]
    tolerance: Option<f64>,
    /// Fail if a line of stdout or stderr matches this regular expression
    #[arg(long, value_name = "REGEX", value_parser = pattern)]
    fail_on: Option<String>,
    /// Make a kernel leave an mbarrier wait or a polling loop after 5 s, so that a hang ends by itself.
    /// The command's data is then wrong
    #[arg(long)]
    force_waits: bool,
    /// Keep the end of the command's cuBLASLt log with a finding, for `run --cublaslt-log`
    #[arg(long)]
    keep_cublaslt_log: bool,
    /// Leave kernels that come as machine code as they are, and stall only those with PTX
    #[arg(long)]
    no_patching: bool,
    /// Also stall the kernels of NVIDIA's closed libraries, through its Sanitizer API. They then run
    /// many times slower
    #[arg(long)]
    stall_libraries: bool,
    /// Write a JUnit report, with a test case for each kernel
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    /// The same seed gives the same stalls [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The GPUs that the command sees: indexes or UUIDs, or `all`
    #[arg(long, value_name = "ID", default_value = "all")]
    gpu: String,
    /// The device exceptions that one finding may cause; each logs an Xid [default: 30]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    pub max_faults: Option<u32>,
    /// The program and its arguments. It should exit with 0 only if its results are right
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

/// For the commands that run a finding of `stressd exec` again.
#[derive(Args)]
pub struct Rerun {
    /// Let a finding run its stored command or capture, even if that was never run on this machine
    #[arg(long)]
    pub allow_command: bool,
    /// Run this in place of the finding's own command
    #[arg(last = true)]
    pub command: Vec<String>,
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, from 0.1 to 1000000")
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|share| (0.0..1.0).contains(share))
        .ok_or("expected a share from 0 to below 1, such as 0.01")
}

fn pattern(text: &str) -> Result<String> {
    ensure!(!text.is_empty(), "it is empty, and would match every line");
    Ok(Regex::new(text)?.as_str().into())
}

fn here() -> Result<String> {
    let folder = std::env::current_dir().context("cannot read the current folder")?;
    let not_text = |folder| BadInput(format!("the current folder's path is not UTF-8: {folder:?}"));
    Ok(folder.into_os_string().into_string().map_err(not_text)?)
}

/// The command in the current folder, with no other settings.
pub fn program_here(command: &[String]) -> Result<Program> {
    let name = command.first().context(BadInput(
        "no command was given: put the program and its arguments after `--`".into(),
    ))?;
    which::which(name).map_err(|error| BadInput(format!("cannot start {name}: {error}")))?;
    Ok(Program { command: command.into(), folder: here()?, ..Program::default() })
}

pub fn hunt(app: &App, options: &ExecArgs) -> Result<Exit> {
    let ExecArgs { same_output, tolerance, force_waits, timeout, .. } = *options;
    ensure!(
        options.mode != ExecMode::Replay || !same_output && options.runs.is_none(),
        BadInput(
            "--same-output and --runs are for whole runs, which `--mode replay` does not make"
                .into()
        )
    );
    ensure!(
        options.mode != ExecMode::Replay || !options.stall_libraries,
        BadInput("--stall-libraries is for whole runs, which `--mode replay` does not make".into())
    );
    let fail_on = options.fail_on.clone();
    let program = Program {
        same_output,
        tolerance: same_output.then_some(tolerance.unwrap_or(TOLERANCE)),
        fail_on,
        force_waits,
        timeout,
        patches: !options.no_patching,
        stalls_libraries: options.stall_libraries,
        ..program_here(&options.command)?
    };
    options.junit.as_deref().map(files::require_writable).transpose()?;
    let length = app.config.run.length;
    let session = app.session(app.cancel.within(length))?;
    app.corpus().require_writable()?;
    let mut runner = Runner::new(&session, program, &options.gpu, options.kernel.clone())?;
    runner.limit = options.control_seconds.map_or(Limit::within(length), Limit::exactly);
    runner.keeps_cublaslt_log = options.keep_cublaslt_log;
    let seed = options.seed.unwrap_or_else(fresh_seed);
    let hunt = CommandHunt::new(runner, seed, options.runs.unwrap_or(u64::MAX), false);
    let summary = hunt.run(options.mode);
    app.terminal.print(&summary, &summary)?;
    if let Some(file) = &options.junit {
        let xml = summary.junit()?;
        app.terminal.deliver(|| files::write(file, xml))?;
    }
    Ok(summary.exit())
}

impl Rerun {
    /// The command that was given for the finding of a capture. Of a suite it runs the test that was captured.
    pub fn program_for_capture(&self, finding: &Finding) -> Result<Program> {
        let test = finding.capture.as_ref().and_then(|origin| origin.test.clone());
        Ok(Program { test, ..program_here(&self.command)? })
    }

    /// What the user lets the finding run; `None` if it is a workload's or a capture's.
    pub fn program_of(&self, finding: &Finding) -> Result<Option<Program>> {
        let Some(stored) = &finding.program else {
            ensure!(
                self.command.is_empty() || finding.capture.is_some(),
                BadInput(format!(
                    "{} was not found by `stressd exec`, so it takes no command",
                    finding.id()
                ))
            );
            return Ok(None);
        };
        if !self.command.is_empty() {
            return Ok(Some(Program {
                command: self.command.clone(),
                folder: here()?,
                ..stored.clone()
            }));
        }
        if !self.allow_command && !trust::has_run_here(&trust::digest_of(stored)?) {
            bail!(CannotRun(format!(
                "it would run a command that stressd has not run here, in {}:\n  {stored}\n\
                 If you trust it, pass --allow-command; or give your own command after `--`",
                stored.folder
            )));
        }
        let folder =
            if Path::new(&stored.folder).is_dir() { stored.folder.clone() } else { here()? };
        Ok(Some(Program { folder, ..stored.clone() }))
    }
}

pub fn replay(
    app: &App,
    stored: &Stored,
    program: Program,
    [runs, stop_at_hits]: [u32; 2],
    hardware: &Hardware,
) -> Result<Replay> {
    let session = app.session(app.cancel.clone())?;
    let mut runner = Runner::new(&session, program, &hardware.gpu, None)?;
    findings::command::replay::replay(stored, runs, stop_at_hits, &mut runner)
}

/// A plan is shrunk from a run that has just failed, so this is a hunt that ends with its finding.
pub fn minimize(
    app: &App,
    finding: &Finding,
    program: Program,
    runs: u32,
    hardware: &Hardware,
) -> Result<Exit> {
    let stalled = program.kernel.as_ref().filter(|_| !finding.case().plan.stalls.is_empty());
    let wanted = stalled.map(|kernel| Regex::new(&format!("^{}$", regex::escape(&kernel.symbol))));
    let session = app.session(app.cancel.clone())?;
    let runner = Runner::new(&session, program, &hardware.gpu, wanted.transpose()?)?;
    let summary = CommandHunt::new(runner, fresh_seed(), runs.into(), true).run(ExecMode::Runs);
    app.terminal.print(&summary, &summary)?;
    Ok(summary.exit())
}
