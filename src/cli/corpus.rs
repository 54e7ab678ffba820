//! `stressd corpus`.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use indicatif::HumanBytes;
use serde_json::json;

use super::arguments::CorpusCommand as Command;
use super::exec::{self, Rerun};
use super::flags::Hardware;
use super::show::{heading, marked_title, show};
use super::{App, finding};
use crate::corpus::{self, Catalog, Comparison, Scan, SkippedFolder, Stored};
use crate::error::{BadInput, CannotRun, Exit};
use crate::files::{self, Pruned};
use crate::finding::Finding;
use crate::findings::Replay;
use crate::findings::workload::{captured, replay};
use crate::report::{self, Check, CheckVerdict, one_line};
use crate::toolkit;

/// Hits after which `check` moves on: more would only cost device exceptions, or whole runs.
const COSTLY_CHECK_HITS: u32 = 2;
/// In the cache folder, since a corpus may be read-only.
const LISTING_FILE: &str = "listing.json";

pub fn execute(app: &App, command: Command) -> Result<Exit> {
    match command {
        Command::List => list(app)?,
        Command::Show { finding } => show(app, &app.corpus().find(&finding)?)?,
        Command::Check { junit, allow_command, hardware } => {
            let rerun = Rerun { allow_command, command: Vec::new() };
            return check(app, junit.as_deref(), &hardware, &rerun);
        }
        Command::Merge { others } => return merge(app, &others),
        Command::Compare { finding } => compare(app, finding.as_deref())?,
        Command::Prune { corpus_mib, cache_mib } => {
            let quota = &app.config.quota;
            prune(
                app,
                corpus_mib.unwrap_or(quota.corpus_mib),
                cache_mib.unwrap_or(quota.cache_mib),
            )?
        }
        Command::Mute { finding, reason, undo } => {
            let folder = app.corpus().find(&finding)?.folder;
            let Stored { finding, .. } =
                corpus::update(&folder, |finding| finding.muted = (!undo).then_some(reason))?;
            let effect = if undo {
                "is no longer muted, and fails runs again"
            } else {
                "is muted: it is still counted, and fails no run"
            };
            app.terminal.print(
                &json!({ "id": finding.id(), "muted": finding.muted }),
                &format!("{} {effect}", finding.id()),
            )?;
        }
    }
    Ok(Exit::Clean)
}

pub fn warn_of(skipped: &[SkippedFolder]) {
    for SkippedFolder { folder, reason } in skipped {
        tracing::warn!("{}", one_line(&format!("skipped {}: {reason}", folder.display())));
    }
}

fn list(app: &App) -> Result<()> {
    let file = toolkit::cache_dir().ok().map(|cache| cache.join(LISTING_FILE));
    let mut catalog = file.as_deref().map(Catalog::load).unwrap_or_default();
    catalog.refresh(&app.corpus(), |stored @ Stored { finding, .. }| {
        let about = format!("{:>7} hits  {}", finding.hits(), marked_title(finding));
        (finding.id(), about, heading(stored))
    })?;
    if let Some(Err(error)) = file.map(|file| catalog.save(&file)) {
        tracing::debug!("the next listing will read every finding again: {error:#}");
    }
    let skipped = Vec::from_iter(catalog.skipped().cloned());
    warn_of(&skipped);
    let width = catalog.findings().map(|(id, ..)| id.len()).max();
    let text = match width {
        None => no_findings(app),
        Some(width) => {
            catalog.findings().map(|(id, about, _)| format!("{id:<width$}  {about}\n")).collect()
        }
    };
    let headings = Vec::from_iter(catalog.findings().map(|(.., heading)| heading));
    app.terminal.print(&json!({ "findings": headings, "skipped": skipped }), &text)
}

fn compare(app: &App, only: Option<&str>) -> Result<()> {
    let corpus = app.corpus();
    let tallies = corpus.tallies().map_err(|error| BadInput(format!("{error:#}")))?;
    let compare = |stored: Stored| Comparison::of(&stored.finding, &tallies, only.is_some());
    let Scan { findings, skipped } = match only {
        Some(name) => Scan { findings: vec![compare(corpus.find(name)?)], skipped: Vec::new() },
        None => corpus.scan_with(compare)?,
    };
    warn_of(&skipped);
    let text = match findings.is_empty() {
        true => no_findings(app),
        false => findings.iter().map(|comparison| format!("{comparison}\n")).collect(),
    };
    app.terminal.print(&json!({ "findings": findings, "skipped": skipped }), &text)
}

fn no_findings(app: &App) -> String {
    format!("There are no findings in {}", app.config.corpus.display())
}

fn check(app: &App, junit: Option<&Path>, hardware: &Hardware, rerun: &Rerun) -> Result<Exit> {
    let Scan { mut findings, skipped } = app.corpus().scan()?;
    if findings.is_empty() && skipped.is_empty() {
        bail!(CannotRun(format!(
            "there are no findings in {}, so nothing was checked",
            app.config.corpus.display()
        )));
    }
    let cannot_run =
        |error: &dyn std::fmt::Display| CheckVerdict::CannotRun { reason: format!("{error:#}") };
    let entry = |finding: &Finding, seconds, verdict| Check {
        id: finding.id(),
        title: finding.title(),
        seconds,
        verdict,
    };
    let mut checks = Vec::new();
    let mut check = |finding: &Finding, replay: &mut dyn FnMut(u32, u32) -> Result<Replay>| {
        let (started, trials) = (Instant::now(), finding::trials_for(finding));
        let is_dear = finding.failure().is_costly() || finding.program.is_some();
        let verdict = match replay(trials, if is_dear { COSTLY_CHECK_HITS } else { trials }) {
            Ok(replay) => finding::verdict(finding, &replay),
            Err(error) => cannot_run(&error.downcast::<CannotRun>()?),
        };
        checks.push(entry(finding, started.elapsed().as_secs_f64(), verdict));
        Ok(())
    };
    // A user's program takes the GPU for itself, so the worker must have left it.
    findings.sort_by_key(|stored| stored.finding.program.is_some());
    let (of_workloads, of_programs) =
        findings.split_at(findings.partition_point(|stored| stored.finding.program.is_none()));
    let ended = app.on_one_gpu(&hardware.gpu, |executor, session| {
        of_workloads.iter().try_for_each(|stored @ Stored { finding, .. }| {
            check(finding, &mut |trials, hits| {
                let _capture = captured::load(stored, rerun.allow_command, executor)?;
                replay::replay(finding, trials, hits, executor, session)
            })
        })
    });
    let ended = ended.and_then(|()| {
        of_programs.iter().try_for_each(|stored @ Stored { finding, .. }| {
            check(finding, &mut |runs, hits| {
                let program = rerun.program_of(finding)?.context("it has no command")?;
                exec::replay(app, stored, program, [runs, hits], hardware)
            })
        })
    });
    let trouble = match &ended {
        Err(error) if Exit::of(error) == Exit::BadInput => return ended.map(|()| Exit::BadInput),
        Err(error) => {
            checks.extend(
                findings[checks.len()..]
                    .iter()
                    .map(|stored| entry(&stored.finding, 0.0, cannot_run(error))),
            );
            tracing::error!("{error:#}");
            Exit::of(error)
        }
        Ok(()) => Exit::Clean,
    };
    checks.extend(skipped.iter().map(|SkippedFolder { folder, reason }| {
        let id = folder.file_name().unwrap_or_default().display().to_string();
        Check {
            id,
            title: "A finding that does not open".into(),
            seconds: 0.0,
            verdict: cannot_run(reason),
        }
    }));
    let text: String = checks
        .iter()
        .map(|check| {
            format!("{}  {}\n  {}\n", one_line(&check.id), one_line(&check.title), check.verdict)
        })
        .collect();
    let write = |path| -> Result<()> {
        let xml = report::junit(&checks)?;
        Ok(app.terminal.deliver(|| files::write(path, xml))?)
    };
    let written = junit.map(write).transpose();
    app.terminal.print(&json!({ "findings": checks }), &text)?;
    let unwritten = written
        .inspect_err(|error| tracing::error!("{error:#}"))
        .map_or(Exit::BadInput, |_| Exit::Clean);
    Ok(checks
        .iter()
        .map(|check| finding::exit_of(&check.verdict))
        .fold(trouble.max(unwritten), Exit::max))
}

fn prune(app: &App, corpus_mib: u32, cache_mib: u32) -> Result<()> {
    let (corpus, skipped) = app.corpus().prune(u64::from(corpus_mib) << 20)?;
    warn_of(&skipped);
    let cache = toolkit::prune_cache(u64::from(cache_mib) << 20)?;
    let line = |name: &str, pruned: Pruned, kept: &str| {
        let [bytes, limit, freed] = [pruned.bytes, pruned.limit, pruned.freed].map(HumanBytes);
        let over = if pruned.fits() { "" } else { kept };
        format!("{name}: freed {freed}, and {bytes} of {limit} are used{over}\n")
    };
    let text = line("Corpus", corpus, "; cases and reproducers are never deleted")
        + &line("Compiled kernels", cache, "; the rest were in use just now");
    app.terminal.print(&json!({ "corpus": corpus, "cache": cache, "skipped": skipped }), &text)
}

fn merge(app: &App, others: &[PathBuf]) -> Result<Exit> {
    let all = app.corpus().merge(others)?;
    warn_of(&all.skipped);
    let (added, joined, skipped) = (all.added.len(), all.joined.len(), all.skipped.len());
    app.terminal.print(
        &all,
        &format!("Findings: {added} added, {joined} joined with stored ones, {skipped} skipped"),
    )?;
    if added + joined == 0 && skipped > 0 {
        tracing::error!("no finding was merged, since every folder was skipped");
        return Ok(Exit::BadInput);
    }
    Ok(Exit::Clean)
}
