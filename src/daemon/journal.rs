//! What is on each GPU, kept on the disk so that it can be told after the machine has died.
//!
//! A sync for each trial would cost more than the trial. So each episode is synced before any of it
//! is launched, and the very cases in flight only once the GPU has gone quiet over them.

use std::collections::{HashSet, VecDeque};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::status::Crash;
use crate::case::Case;
use crate::config::Config;
use crate::files;
use crate::hunt::workloads::HuntRequest;
use crate::machine::Gpu;

const VERSION: u32 = 1;
const IN_FLIGHT_FOLDER: &str = "in-flight";
const CRASH_FOLDER: &str = "crashes";
const MAX_BYTES: u64 = 64 << 20;
/// The worker has at most this many at once, and they may span two episodes.
const CASES_KEPT: usize = 4;
const EPISODES_KEPT: usize = 2;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    boot: String,
    written: String,
    uuid: String,
    /// It draws the same cases again.
    command: String,
    doing: String,
    /// Those of the episodes and of the last case.
    workloads: Vec<String>,
    episodes: VecDeque<Episode>,
    /// The last ones handed to the worker, if the GPU was seen to go quiet over them.
    cases: Vec<Case>,
    /// Why the GPU went out of use, if the daemon lived to see that.
    broke: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Episode {
    index: u64,
    workload: String,
    params: Vec<String>,
}

/// Of one round on one GPU. Dropping it says that nothing is in flight.
pub struct Journal {
    state: PathBuf,
    path: PathBuf,
    file: File,
    length: usize,
    record: Record,
    latest: VecDeque<Case>,
    failed: bool,
}

pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}

impl Journal {
    pub fn begin(config: &Config, gpu: &Gpu, request: &HuntRequest) -> Result<Journal> {
        let state = &config.daemon.state;
        let folder = state.join(IN_FLIGHT_FOLDER);
        let path = folder.join(format!("{}.json", gpu.uuid));
        let created = fs::create_dir_all(&folder).and_then(|()| File::create(&path));
        let file = created
            .and_then(|file| File::open(&folder)?.sync_all().map(|()| file))
            .with_context(|| format!("cannot create {}", path.display()))?;
        let names: Vec<_> = request.material.workloads().iter().map(|each| each.name()).collect();
        let subject = match &config.run.captures {
            Some(folder) => format!("--captures {}", shlex::try_quote(&folder.to_string_lossy())?),
            None => format!("--workload {}", names.join(",")),
        };
        let (index, seed) = (gpu.index, request.seed);
        let (written, doing, workloads, episodes, cases) = Default::default();
        let record = Record {
            version: VERSION,
            boot: boot_id(),
            written,
            uuid: gpu.uuid.clone(),
            command: format!("stressd run --gpu {index} --seed {seed} {subject}"),
            doing,
            workloads,
            episodes,
            cases,
            broke: None,
        };
        let (state, latest) = (state.into(), VecDeque::new());
        Ok(Journal { state, path, file, length: 0, record, latest, failed: false })
    }

    pub fn episode(&mut self, index: u64, cases: &[Case]) {
        let Some(Case { workload, .. }) = cases.first() else { return };
        let mut params: Vec<String> = cases.iter().map(|case| case.params.to_string()).collect();
        params.dedup();
        let episodes = &mut self.record.episodes;
        episodes.push_back(Episode { index, workload: workload.clone(), params });
        episodes.drain(..episodes.len().saturating_sub(EPISODES_KEPT));
        self.record.cases.clear();
        self.write();
    }

    pub fn activity(&mut self, doing: &str) {
        self.record.doing = doing.into();
        self.record.cases.clear();
        self.write();
    }

    pub fn submitted(&mut self, case: &Case) {
        self.latest.push_back(case.clone());
        self.latest.drain(..self.latest.len().saturating_sub(CASES_KEPT));
        // As when a stored finding is taken up, which is no episode.
        if !self.record.workloads.contains(&case.workload) {
            self.write();
        }
    }

    pub fn gone_quiet(&mut self) {
        if !self.latest.iter().eq(&self.record.cases) {
            self.record.cases = self.latest.iter().cloned().collect();
            self.write();
        }
    }

    /// Keeps the record as a crash, since the reboot that follows will find nothing in flight.
    pub fn gpu_broke(&mut self, why: String) {
        self.gone_quiet();
        self.record.broke = Some(why);
        self.write();
        if let Err(error) =
            keep(&self.state, &self.record, |kept| fs::copy(&self.path, kept).map(drop))
        {
            tracing::warn!("{error:#}");
        }
    }

    /// In place, which needs one sync and mostly no new room. JSON may end in spaces.
    fn write(&mut self) {
        let record = &mut self.record;
        let of_episodes = record.episodes.iter().map(|episode| &episode.workload);
        let of_last_case = self.latest.back().map(|case| &case.workload);
        record.workloads = of_episodes.chain(of_last_case).cloned().collect();
        record.workloads.sort();
        record.workloads.dedup();
        record.written = now();
        let written = serde_json::to_vec(record).map_err(Into::into).and_then(|mut json| {
            let length = json.len();
            json.resize(length.max(std::mem::replace(&mut self.length, length)), b' ');
            self.file.write_all_at(&json, 0).and_then(|()| self.file.sync_data())
        });
        if let Err(error) = written
            && !std::mem::replace(&mut self.failed, true)
        {
            tracing::warn!("cannot record what is in flight in {}: {error}", self.path.display());
        }
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        // Synced, or a power cut in the pause that follows would be blamed on this round.
        let _ = self.file.set_len(0).and_then(|()| self.file.sync_all());
    }
}

fn records(folder: &Path) -> Vec<(PathBuf, Option<Record>)> {
    let read = |path: PathBuf| {
        let text = files::read_text_if_regular(&path, MAX_BYTES).filter(|text| !text.is_empty())?;
        let record = serde_json::from_str::<Record>(&text).ok();
        Some((path, record.filter(|record| record.version == VERSION)))
    };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut records: Vec<_> = entries.map(|entry| entry.path()).filter_map(read).collect();
    records.sort_by(|a, b| a.0.cmp(&b.0));
    records
}

impl Record {
    fn as_crash(&self) -> String {
        match &self.broke {
            Some(why) => format!("A GPU went out of use ({why}) {}.", self.describe()),
            None => format!("The machine went down {}.", self.describe()),
        }
    }

    fn describe(&self) -> String {
        let Record { uuid, written, doing, command, .. } = self;
        let workloads = self.workloads.join(" and ");
        let case = self.cases.first().map(|case| format!(" on {} {}", case.workload, case.params));
        format!(
            "at about {written}, with {workloads} in flight on {uuid} ({doing}{}). \
             `{command}` draws the same cases",
            case.unwrap_or_default()
        )
    }
}

fn keep(state: &Path, record: &Record, put: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let folder = state.join(CRASH_FOLDER);
    let kept = folder.join(format!("{}-{}.json", now().replace(':', ""), record.uuid));
    tracing::error!("{} See {}", record.as_crash(), kept.display());
    let written = fs::create_dir_all(&folder).and_then(|()| put(&kept));
    written.with_context(|| format!("cannot write {}", kept.display()))
}

/// Reports what the last daemon left in flight. If the machine has been down since, it is kept.
pub fn recover(state: &Path) -> Result<()> {
    for (path, record) in records(&state.join(IN_FLIGHT_FOLDER)) {
        match record {
            Some(record) if record.boot != boot_id() => {
                keep(state, &record, |kept| fs::rename(&path, kept))?;
                continue;
            }
            Some(record) => tracing::warn!("the last daemon was killed {}", record.describe()),
            None => tracing::warn!("the last daemon ended in a trial, and its record is damaged"),
        }
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(())
}

pub fn crashes(state: &Path) -> Vec<Crash> {
    let crash = |(path, record): (PathBuf, Option<Record>)| {
        let record = record?;
        let summary = record.as_crash();
        let Record { uuid, workloads, boot, broke, .. } = record;
        let (path, last_boot) = (path.display().to_string(), broke.is_none().then_some(boot));
        Some(Crash { path, uuid, workloads, summary, last_boot })
    };
    records(&state.join(CRASH_FOLDER)).into_iter().filter_map(crash).collect()
}

/// In how many crashes that concern this GPU the workload was in flight. A machine that goes down
/// leaves a record for each of its GPUs, and another GPU that breaks says nothing of this one.
pub fn blame(crashes: &[Crash], workload: &str, uuid: &str) -> usize {
    let named = crashes.iter().filter(|crash| crash.workloads.iter().any(|it| it == workload));
    let events = named.filter_map(|crash| {
        crash.last_boot.as_ref().or((crash.uuid == uuid).then_some(&crash.path))
    });
    events.collect::<HashSet<_>>().len()
}
