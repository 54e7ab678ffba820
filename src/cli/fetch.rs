//! `stressd fetch-cuda`: the checkout's script, for a binary that has no checkout.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::App;
use crate::error::{BadInput, CannotRun, Exit};

const SCRIPT: &str = include_str!("../../scripts/fetch-cuda");

#[derive(clap::Args)]
pub struct FetchArgs {
    /// CUDA's major version [default: the newest that this machine's driver runs]
    #[arg(value_parser = ["12", "13"])]
    major: Option<String>,
    /// Put all the tools into this folder, to copy to a machine with only the driver
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
}

pub fn fetch(app: &App, FetchArgs { major, into }: &FetchArgs) -> Result<Exit> {
    let mut script = Command::new("bash");
    script.args(["-c", SCRIPT, "fetch-cuda"]);
    if let Some(folder) = into {
        script.arg("--into").arg(folder);
    }
    let status = script.args(major).status().context("cannot start bash")?;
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
