//! `stressd fetch-cuda`: the checkout's script, for a binary that has no checkout.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::json;

use super::App;
use crate::error::{BadInput, Cancelled, CannotRun, Exit};

const SCRIPT: &str = include_str!("../../scripts/fetch-cuda");
const POLL: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct FetchArgs {
    /// CUDA's major version [default: the newest that this machine's driver runs]
    #[arg(value_parser = ["12", "13"])]
    major: Option<String>,
    /// Put all the tools into this folder, to copy to a machine with only the driver
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
    /// Also fetch NVIDIA's Sanitizer API, for --stall-libraries
    #[arg(long)]
    sanitizer: bool,
}

pub fn fetch(app: &App, FetchArgs { major, into, sanitizer }: &FetchArgs) -> Result<Exit> {
    let mut script = Command::new("bash");
    script.args(["-c", SCRIPT, "fetch-cuda"]);
    script.args(sanitizer.then_some("--sanitizer"));
    if let Some(folder) = into {
        script.arg("--into").arg(folder);
    }
    // In a group of its own, so that a signal can be passed on to its downloads too.
    script.args(major).stdin(Stdio::null()).process_group(0);
    let mut script = script.spawn().context("cannot start bash")?;
    while !app.cancel.was_signalled() && script.try_wait()?.is_none() {
        thread::sleep(POLL);
    }
    if script.try_wait()?.is_none() {
        killpg(Pid::from_raw(script.id().cast_signed()), Signal::SIGTERM)?;
        script.wait()?;
        bail!(Cancelled);
    }
    let status = script.wait()?;
    let failed = || "the CUDA tools were not fetched".into();
    match status.code() {
        Some(0) => {}
        Some(2) => bail!(BadInput(failed())),
        _ => bail!(CannotRun(failed())),
    }
    let folder = into.as_ref().map(|folder| folder.display().to_string());
    let text = match &folder {
        Some(folder) => format!(
            "Copy {folder} to /opt/stressd-cuda, or beside the binary as stressd-cuda, keeping its links"
        ),
        None => "Done: `stressd doctor` shows the tools in use".into(),
    };
    app.terminal.print(&json!({ "into": folder }), &text)?;
    Ok(Exit::Clean)
}
