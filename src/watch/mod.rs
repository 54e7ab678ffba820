//! Watches NVML for hangs in other processes. It launches nothing, and signals no process.

mod detector;
mod dump;
mod post;
mod process;
mod record;

use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Result, bail};
use serde::Serialize;

pub use detector::Confidence;
pub use dump::variables;
use post::{PERIOD, Post};
use record::HangRecord;

use crate::cancel::Cancel;
use crate::device::names_gpu;
use crate::error::{BadInput, CannotRun, Exit};
use crate::telemetry::{self, Host};
use crate::toolkit::Toolkit;

/// NVML takes seconds to start where the driver is not kept loaded.
const HOST_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct WatchSettings {
    /// How long the hang signature must stand.
    pub sustain: Duration,
    /// The least that counts as a hang.
    pub confidence: Confidence,
    /// For records, pipes and dumps.
    pub folder: PathBuf,
    pub dump: bool,
    pub length: Option<Duration>,
    /// Stop at the first hang or failure.
    pub once: bool,
    pub toolkit: Toolkit,
    pub cancel: Cancel,
}

#[derive(Serialize)]
pub struct WatchSummary {
    interrupted: bool,
    gpus: Vec<Watched>,
    hangs: Vec<HangRecord>,
}

#[derive(Default, Serialize)]
struct Watched {
    index: u32,
    /// `None` if NVML could not reach the GPU at all.
    uuid: Option<String>,
    verdict: Verdict,
    reason: Option<String>,
    seconds: f64,
    hangs: u64,
    /// Stretches with the signature, but with too little confidence.
    doubtful: u64,
    xids: Vec<Xid>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Verdict {
    Clean,
    NotWatched,
    Hang,
    #[default]
    Failed,
}

#[derive(Serialize)]
struct Xid {
    xid: u64,
    count: u64,
    fatal: bool,
}

/// `choice` is `all`, or NVML's indexes and starts of UUIDs, with commas between them.
pub fn watch(choice: &str, settings: &WatchSettings) -> Result<WatchSummary> {
    let host = telemetry::host(HOST_DEADLINE)?;
    let chosen = select(&host, choice)?;
    let gpus = host.gpus.iter().filter(|gpu| chosen.contains(&gpu.index));
    let mut posts: Vec<Post> = gpus
        .inspect(|gpu| tracing::info!(gpu = gpu.index, "watching {} ({})", gpu.name, gpu.uuid))
        .map(|gpu| Post::start(settings, &host, gpu))
        .collect();
    let cancel = settings.cancel.within(settings.length.unwrap_or(Duration::MAX));
    let mut done = posts.is_empty();
    while !done && !cancel.is_due() {
        thread::sleep(PERIOD);
        posts.iter_mut().for_each(Post::look);
        done = settings.once && posts.iter().any(Post::has_news);
    }

    let (mut gpus, hangs): (Vec<_>, Vec<_>) = posts.into_iter().map(Post::finish).unzip();
    let lost = host.unreachable.iter().filter(|(index, _)| chosen.contains(index));
    gpus.extend(lost.map(|(index, why)| Watched {
        index: *index,
        reason: Some(why.clone()),
        ..Watched::default()
    }));
    gpus.sort_by_key(|gpu| gpu.index);
    Ok(WatchSummary { interrupted: cancel.was_signalled(), gpus, hangs: hangs.concat() })
}

fn select(host: &Host, choice: &str) -> Result<Vec<u32>> {
    let reachable = host.gpus.iter().map(|gpu| (gpu.index, gpu.uuid.as_str()));
    let all: Vec<(u32, &str)> =
        reachable.chain(host.unreachable.iter().map(|(index, _)| (*index, "lost"))).collect();
    if all.is_empty() {
        bail!(CannotRun("NVML sees no GPU: check `nvidia-smi`".into()));
    }
    if choice.eq_ignore_ascii_case("all") {
        return Ok(all.iter().map(|(index, _)| *index).collect());
    }
    let find = |id: &str| {
        let named = |(index, uuid): &&(u32, &str)| names_gpu(id, index, uuid);
        if let [(index, _)] = all.iter().filter(named).collect::<Vec<_>>()[..] {
            return Ok(*index);
        }
        let seen: Vec<_> = all.iter().map(|(index, uuid)| format!("{index} ({uuid})")).collect();
        bail!(BadInput(format!(
            "--gpu `{id}` does not name one GPU; NVML sees {}",
            seen.join(", ")
        )))
    };
    choice.split(',').map(find).collect()
}

impl WatchSummary {
    pub fn exit(&self) -> Exit {
        match self.gpus.iter().map(|gpu| gpu.verdict).max() {
            Some(Verdict::Clean) => Exit::Clean,
            Some(Verdict::NotWatched) | None => Exit::CannotRun,
            Some(Verdict::Hang) => Exit::Findings,
            Some(Verdict::Failed) => Exit::Failed,
        }
    }
}

impl fmt::Display for WatchSummary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.hangs.iter().try_for_each(|hang| writeln!(f, "{hang}"))?;
        for Watched { index, verdict, reason, seconds, hangs, doubtful, xids, .. } in &self.gpus {
            let reason = reason.as_deref().unwrap_or_default();
            write!(f, "GPU {index}: ")?;
            match (verdict, hangs) {
                (Verdict::NotWatched, _) if *doubtful > 0 => write!(f, "unknown: {reason}"),
                (Verdict::NotWatched, _) => write!(f, "not watched: {reason}"),
                (Verdict::Failed, _) => write!(f, "failed: {reason}"),
                (_, 0) => write!(f, "no hang in {seconds:.0} s"),
                (_, 1) => write!(f, "1 hang in {seconds:.0} s"),
                _ => write!(f, "{hangs} hangs in {seconds:.0} s"),
            }?;
            if *doubtful > 0 {
                write!(f, "; stretches that may be a hang or light work: {doubtful}")?;
            }
            xids.iter().try_for_each(|Xid { xid, count, .. }| write!(f, "; Xid {xid}: {count}"))?;
            writeln!(f)?;
        }
        Ok(())
    }
}
