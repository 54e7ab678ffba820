//! The state that the daemon's threads share. Its lock is never held across I/O.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use super::status::{FindingStatus, GpuStatus, State, Status};
use super::{Setup, journal, quarantine};
use crate::config::Config;
use crate::corpus::{Corpus, FINDING_FILE, SkippedFolder, Stored};
use crate::known;
use crate::sync::lock;

pub struct Board {
    started: Instant,
    corpus_changed: AtomicBool,
    entries: Mutex<Entries>,
}

struct Entries {
    config: Arc<Config>,
    /// Without what [`Board::status`] works out when it is asked.
    status: Status,
    gpus: BTreeMap<usize, GpuEntry>,
    /// The UUIDs of all that CUDA lists, once it has.
    listed: Option<Vec<String>>,
    lost_gpus: Vec<String>,
    /// As of the last [`Board::rescan`].
    stored_problems: Vec<String>,
}

pub struct GpuEntry {
    pub status: GpuStatus,
    pub progressed: Instant,
    /// The last sign that its supervisor's loop goes round, whether or not it gets anywhere.
    pub alive: Instant,
    /// NVML is installed, and blocks or fails for this GPU.
    pub nvml_is_sick: bool,
}

impl Board {
    pub fn new(config: Arc<Config>) -> Board {
        let status = Status { stressd: env!("CARGO_PKG_VERSION").into(), ..Status::default() };
        let (gpus, listed, lost_gpus, stored_problems) = Default::default();
        let entries = Entries { config, status, gpus, listed, lost_gpus, stored_problems };
        Board { started: Instant::now(), corpus_changed: false.into(), entries: entries.into() }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        lock(&self.entries)
    }

    pub fn config(&self) -> Arc<Config> {
        self.entries().config.clone()
    }

    /// The GPUs that stay keep their counts, and all get a new chance.
    pub fn adopt(&self, setup: &Setup) {
        let mut entries = self.entries();
        let mut before = std::mem::take(&mut entries.gpus);
        for gpu in &setup.gpus {
            let kept = before.remove(&gpu.index).filter(|entry| entry.status.uuid == gpu.uuid);
            let works = kept.as_ref().is_some_and(|entry| {
                entry.status.works && entry.progressed.elapsed() <= entries.config.daemon.stall
            });
            let status = GpuStatus {
                index: gpu.index,
                uuid: gpu.uuid.clone(),
                name: gpu.device.name.clone(),
                state: if works { State::Testing } else { State::Starting },
                works,
                detail: "starting a round".into(),
                ..kept.map(|entry| entry.status).unwrap_or_default()
            };
            let now = Instant::now();
            let entry = GpuEntry { status, progressed: now, alive: now, nvml_is_sick: false };
            entries.gpus.insert(gpu.index, entry);
        }
        (entries.config, entries.status.reload_error) = (setup.session.config.clone(), None);
        let listed = setup.session.machine.gpus.iter().map(|gpu| gpu.uuid.clone());
        (entries.listed, entries.lost_gpus) =
            (Some(listed.collect()), setup.session.machine.lost(&setup.session.config.daemon.gpus));
        drop(entries);
        self.rescan();
    }

    pub fn edit<T>(&self, change: impl FnOnce(&mut Status) -> T) -> T {
        change(&mut self.entries().status)
    }

    pub fn edit_gpu(&self, index: usize, change: impl FnOnce(&mut GpuEntry)) {
        self.entries().gpus.get_mut(&index).map(change);
    }

    pub fn note_corpus_changed(&self) {
        self.corpus_changed.store(true, Ordering::Relaxed);
    }

    pub fn take_corpus_changed(&self) -> bool {
        self.corpus_changed.swap(false, Ordering::Relaxed)
    }

    /// Reads the findings, the crashes and the GPUs that are kept out from the disk.
    pub fn rescan(&self) {
        let config = self.config();
        let scanned = Corpus::at(&config.corpus).scan().map(|scan| {
            let describe = |stored| describe(stored, &config);
            let mut findings: Vec<_> = scan.findings.iter().map(describe).collect();
            findings.sort_by(|a, b| b.last_seen.cmp(&a.last_seen));
            // It would drop out of the counts, as if it had been fixed.
            let damaged = scan.skipped.iter().filter(|it| it.folder.join(FINDING_FILE).exists());
            let problem = |SkippedFolder { folder, reason }: &SkippedFolder| {
                format!("the finding in {} cannot be read: {reason}", folder.display())
            };
            (findings, damaged.map(problem).collect())
        });
        let crashes = journal::crashes(&config.daemon.state);
        let mut kept_out = quarantine::all(&config.daemon.state);
        let mut entries = self.entries();
        entries.status.crashes = crashes;
        match scanned {
            Ok(scanned) => (entries.status.findings, entries.stored_problems) = scanned,
            Err(error) => entries.stored_problems = vec![format!("{error:#}")],
        }
        kept_out.retain(|(uuid, _)| entries.listed.as_ref().is_some_and(|all| !all.contains(uuid)));
        let gone = kept_out.iter().map(|(uuid, why)| format!("CUDA no longer lists {uuid}; {why}"));
        entries.stored_problems.extend(gone);
    }

    /// The GPU whose supervisor has outlasted all of its own deadlines, if there is one.
    pub fn stuck_gpu(&self) -> Option<usize> {
        let entries = self.entries();
        let stuck = |entry: &&GpuEntry| entry.alive.elapsed() > entries.config.daemon.stuck;
        entries.gpus.values().find(stuck).map(|entry| entry.status.index)
    }

    /// Staleness is judged here by the clock, so that it does not depend on the thread that is stale.
    pub fn status(&self) -> Status {
        let entries = self.entries();
        let mut status = entries.status.clone();
        status.uptime_seconds = self.started.elapsed().as_secs();
        status.problems = [&entries.lost_gpus[..], &entries.stored_problems].concat();
        for entry in entries.gpus.values() {
            let (mut gpu, quiet) = (entry.status.clone(), entry.progressed.elapsed());
            gpu.seconds_since_progress = quiet.as_millis() as f64 / 1000.0;
            if !gpu.state.is_trouble() && quiet > entries.config.daemon.stall {
                gpu.state = State::Stalled;
                gpu.detail = format!("no progress for {} s, {}", quiet.as_secs(), gpu.detail);
            }
            if gpu.state.is_trouble() {
                let state = gpu.state.name().replace('-', " ");
                status.problems.push(format!("GPU {} is {state}: {}", gpu.index, gpu.detail));
            }
            let sick = gpu.nvml_problem.iter().filter(|_| entry.nvml_is_sick);
            status.problems.extend(sick.map(|why| format!("GPU {}: {why}", gpu.index)));
            status.gpus.push(gpu);
        }
        status
    }
}

pub fn describe(Stored { folder, finding }: &Stored, config: &Config) -> FindingStatus {
    let (muted, known_library_bug) =
        (finding.muted.is_some(), known::library_bug(finding).is_some());
    let last_seen = finding.sightings.iter().map(|sighting| &sighting.last_seen).max();
    FindingStatus {
        id: finding.id(),
        kind: finding.signature.kind,
        title: finding.title(),
        path: std::path::absolute(folder).as_ref().unwrap_or(folder).display().to_string(),
        hits: finding.hits(),
        last_seen: last_seen.cloned().unwrap_or_default(),
        minimised: finding.minimal.is_some(),
        muted,
        known_library_bug,
        failing: !(muted || known_library_bug && config.run.allow_known),
    }
}
