//! `stressd run`.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::App;
use super::arguments::RunArgs;
use super::corpus::warn_of;
use crate::device::Device;
use crate::error::{BadInput, Cancelled, Exit};
use crate::findings::tally::count_trials;
use crate::hunt::workloads::dry_run::DryRun;
use crate::hunt::workloads::{HuntRequest, chosen_workloads};
use crate::hunt::your_calls::YourCalls;
use crate::hunt::{LogSummary, Summary, fresh_seed};
use crate::search::Material;
use crate::workload::cublaslt;

const DEFAULT_ARCH: &str = "sm_90a";

/// A dry run has the fields of any run, so that one reader serves both.
#[derive(Serialize)]
struct DrySummary {
    #[serde(flatten)]
    summary: Summary,
    dry_run: Option<DryRun>,
}

pub fn run(app: &App, options: &RunArgs) -> Result<Exit> {
    let config = &app.config;
    let cancel = app.cancel.within(config.run.length);
    let (material, log) = match &options.cublaslt_log {
        Some(path) => {
            read_log(path, options.logged_only, app).map(|(material, log)| (material, Some(log)))?
        }
        None if options.stall_libraries && config.run.workloads.is_empty() => {
            (Material::Workloads(vec![&cublaslt::CublasLt]), None)
        }
        None => (Material::Workloads(chosen_workloads(config)), None),
    };
    let seed = options.seed.unwrap_or_else(fresh_seed);
    let all_required = !config.run.workloads.is_empty();
    let stalls_libraries = options.stall_libraries;
    let request = HuntRequest { seed, material, all_required, is_round: false, stalls_libraries };
    if options.dry_run {
        return dry_run(app, options, &request, log);
    }
    let session = app.session(cancel)?;
    let gpus = session.machine.select(&options.hardware.gpu)?;
    session.machine.toolkit.ptxas()?;
    // Better now than with the first finding in hand.
    app.corpus().require_writable()?;
    let corpus = app.corpus();
    corpus.folders()?;
    // Reading a large corpus must not cost the hunt its time.
    std::thread::spawn(move || corpus.scan_with(drop).map(|scan| warn_of(&scan.skipped)));
    tracing::info!(
        seed,
        gpus = gpus.len(),
        "running for {}",
        humantime::format_duration(config.run.length)
    );
    let lost_gpus = session.machine.lost(&options.hardware.gpu);
    let mut summary = Summary { log, lost_gpus, ..request.run(&session, &gpus) };
    if let (Material::Log { calls, .. }, Some(log)) = (&request.material, &summary.log) {
        let results = Vec::from_iter(summary.gpus.iter().map(|gpu| (gpu.index, &gpu.log_results)));
        summary.your_calls = Some(YourCalls::of(calls, log.skipped, &results));
    }
    for (gpu, searched) in gpus.iter().zip(&summary.gpus).filter(|_| summary.log.is_none()) {
        count_trials(&session, gpu, &searched.workloads);
    }
    app.terminal.print(&summary, &summary)?;
    Ok(summary.exit())
}

fn dry_run(
    app: &App,
    options: &RunArgs,
    request: &HuntRequest,
    log: Option<LogSummary>,
) -> Result<Exit> {
    let device = options
        .arch
        .clone()
        .or_else(|| Device::profile_for(DEFAULT_ARCH))
        .context("no such profile")?;
    let generate = || request.dry_run(&device, options.variants, &app.config, &app.cancel);
    let dry_run = log.is_none().then(generate).transpose()?;
    let generated =
        dry_run.iter().map(|dry_run| format!("{dry_run}The seed was {}. ", request.seed));
    let text: String = log.iter().map(LogSummary::to_string).chain(generated).collect();
    let summary = Summary { seed: request.seed, log, ..Summary::default() };
    app.terminal.print(
        &DrySummary { summary, dry_run },
        &(text + "This was a dry run: no GPU was tested."),
    )?;
    Ok(Exit::Clean)
}

fn read_log(path: &Path, logged_only: bool, app: &App) -> Result<(Material, LogSummary)> {
    let read = File::open(path)
        .map_err(Into::into)
        .and_then(|file| cublaslt::read_log(BufReader::with_capacity(1 << 20, file)));
    if app.cancel.is_due() {
        bail!(Cancelled);
    }
    let log = read.map_err(|error| BadInput(format!("{}: {error:#}", path.display())))?;
    let summary = LogSummary {
        calls: log.calls,
        skipped: log.skipped.values().sum(),
        skipped_by_reason: log.skipped,
        distinct_calls: log.cases.len(),
    };
    Ok((Material::Log { calls: log.cases.into(), logged_only }, summary))
}
