//! `stressd watch`.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::json;

use super::App;
use super::flags::minutes;
use crate::error::{BadInput, Exit};
use crate::files;
use crate::watch::{self, Confidence, WatchSettings};

#[derive(clap::Args)]
pub struct WatchArgs {
    /// Indexes as nvidia-smi shows them, or UUIDs, or `all`
    #[arg(long, value_name = "ID", default_value = "all")]
    gpu: String,
    /// How long to watch; it may be a fraction [default: until interrupted]
    #[arg(long, value_name = "M", value_parser = minutes, allow_negative_numbers = true)]
    minutes: Option<Duration>,
    /// Stop at the first hang, or when a GPU fails
    #[arg(long)]
    once: bool,
    /// The seconds that a GPU must look hung. Raise it for jobs that wait long on their peers
    #[arg(long, value_name = "S", default_value = "2", value_parser = seconds, allow_negative_numbers = true)]
    after: Duration,
    /// The least confidence that counts as a hang
    #[arg(long, value_name = "LEVEL", default_value = "medium", ignore_case = true)]
    confidence: Confidence,
    /// The folder for each hang's record, and for coredumps and their pipes
    #[arg(long, value_name = "DIR", default_value = "stressd-watch")]
    out: PathBuf,
    /// Take a coredump of the hung process, which ends its CUDA context
    #[arg(long)]
    dump: bool,
    /// Print the variables that a program must start with for --dump, and exit
    #[arg(long)]
    variables: bool,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (1.0..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds from 1 to 86400")
}

pub fn watch(app: &App, options: &WatchArgs) -> Result<Exit> {
    let folder = &options.out;
    if folder.to_str().is_none() {
        bail!(BadInput(format!("the path of --out must be UTF-8: {folder:?}")));
    }
    let unusable = |error| BadInput(format!("cannot write to {}: {error}", folder.display()));
    files::probe_folder(folder).map_err(unusable)?;
    if options.dump || options.variables {
        let variables = watch::variables(folder)?;
        // The driver makes its pipe there when a program starts.
        fs::create_dir_all(folder).map_err(unusable)?;
        let export = |(name, value): (&&str, &String)| {
            format!("export {name}='{}'\n", value.replace('\'', r"'\''"))
        };
        let exports: String = variables.iter().map(export).collect();
        if options.variables {
            app.terminal.print(&json!({ "variables": variables }), &exports)?;
            return Ok(Exit::Clean);
        }
        tracing::info!("a program can be dumped if it starts after:\n{}", exports.trim_end());
    }
    let settings = WatchSettings {
        sustain: options.after,
        confidence: options.confidence,
        folder: folder.clone(),
        dump: options.dump,
        length: options.minutes,
        once: options.once,
        toolkit: app.toolkit(),
        cancel: app.cancel.clone(),
    };
    let summary = watch::watch(&options.gpu, &settings)?;
    app.terminal.print(&summary, &summary)?;
    Ok(summary.exit())
}
