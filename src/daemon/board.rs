//! The state that the daemon's threads share. The lock of its entries is never held across I/O.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use super::actions;
use super::finding_status::FindingStatus;
use super::status::{Action, GpuStatus, State, Status};
use super::{Setup, journal, quarantine};
use crate::cancel::Cancel;
use crate::config::Config;
use crate::corpus::{self, Catalog, Corpus, FINDING_FILE, SkippedFolder, Stored};
use crate::error::Cancelled;
use crate::report::one_line;
use crate::sync::lock;

pub struct Board {
    started: Instant,
    corpus_changed: AtomicBool,
    entries: Mutex<Entries>,
    catalog: Mutex<Catalog<FindingStatus>>,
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
    stored_problems: Vec<Action>,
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
        let (corpus_changed, catalog) = Default::default();
        Board { started: Instant::now(), corpus_changed, entries: entries.into(), catalog }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        lock(&self.entries)
    }

    pub fn config(&self) -> Arc<Config> {
        self.entries().config.clone()
    }

    /// The GPUs that stay keep their counts, and all get a new chance.
    pub fn adopt(&self, setup: &Setup) {
        let (old, new) = (self.config(), &setup.session.config);
        if old.run.allow_known != new.run.allow_known {
            *lock(&self.catalog) = Catalog::default();
        }
        self.entries().config = new.clone();
        // Before the GPUs' clocks start, which a large corpus would run down.
        self.rescan(&setup.session.cancel);
        let mut entries = self.entries();
        let mut before = std::mem::take(&mut entries.gpus);
        for gpu in &setup.gpus {
            let kept = before.remove(&gpu.index).filter(|entry| entry.status.uuid == gpu.uuid);
            let works = kept.as_ref().is_some_and(|entry| {
                entry.status.works && entry.progressed.elapsed() <= old.daemon.stall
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
        entries.status.reload_error = None;
        let listed = setup.session.machine.gpus.iter().map(|gpu| gpu.uuid.clone());
        (entries.listed, entries.lost_gpus) =
            (Some(listed.collect()), setup.session.machine.lost(&setup.session.config.daemon.gpus));
        drop(entries);
        self.rescan(&setup.session.cancel);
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

    /// Reads the findings that have changed, the crashes and the GPUs that are kept out.
    pub fn rescan(&self, cancel: &Cancel) {
        // Held to the end, so that an older scan cannot replace a newer one.
        let mut catalog = lock(&self.catalog);
        let config = self.config();
        let corpus = Corpus::at(&config.corpus).until(cancel);
        let refreshed = catalog.refresh(&corpus, |stored| FindingStatus::of(stored, &config));
        let mut findings: Vec<FindingStatus> = catalog.findings().cloned().collect();
        findings.sort_by(|a, b| {
            (b.is_news(), b.failing, &b.last_seen).cmp(&(a.is_news(), a.failing, &a.last_seen))
        });
        let mut problems: Vec<Action> = match refreshed {
            Err(error) if !error.is::<Cancelled>() => {
                vec![Action::unreadable_corpus(format!("{error:#}"))]
            }
            // It would drop out of the counts, as if it had been fixed.
            _ => (catalog.skipped().filter(|it| it.folder.join(FINDING_FILE).exists()))
                .map(|SkippedFolder { folder, reason }| {
                    let what =
                        format!("the finding in {} cannot be read: {reason}", folder.display());
                    Action::unreadable_finding(one_line(&what))
                })
                .collect(),
        };
        let crashes = journal::crashes(&config.daemon.state);
        let mut kept_out = quarantine::all(&config.daemon.state);
        let mut entries = self.entries();
        kept_out.retain(|(uuid, _)| entries.listed.as_ref().is_some_and(|all| !all.contains(uuid)));
        let gone = kept_out.iter().map(|(uuid, why)| format!("CUDA no longer lists {uuid}; {why}"));
        problems.extend(gone.map(Action::lost_gpu));
        (entries.status.findings, entries.status.crashes) = (findings.into(), crashes);
        entries.stored_problems = problems;
    }

    /// As of the last [`Board::rescan`].
    pub fn findings(&self) -> Arc<[FindingStatus]> {
        self.entries().status.findings.clone()
    }

    /// It reads no other finding, whether there is one of this id or not.
    pub fn open_finding(&self, id: &str) -> Option<Stored> {
        Corpus::at(&self.config().corpus).in_usual_place(id).or_else(|| {
            let findings = self.findings();
            corpus::holding(findings.iter().find(|it| it.id == id)?.folder.clone(), id)
        })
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
        let lost = entries.lost_gpus.iter().cloned().map(Action::lost_gpu);
        let mut problems: Vec<Action> = lost.chain(entries.stored_problems.clone()).collect();
        for entry in entries.gpus.values() {
            let (mut gpu, quiet) = (entry.status.clone(), entry.progressed.elapsed());
            gpu.seconds_since_progress = quiet.as_millis() as f64 / 1000.0;
            if !gpu.state.is_trouble() && quiet > entries.config.daemon.stall {
                gpu.state = State::Stalled;
                gpu.detail = format!("no progress for {} s, {}", quiet.as_secs(), gpu.detail);
            }
            problems.extend(Action::gpu_in_trouble(&gpu));
            let sick = gpu.nvml_problem.iter().filter(|_| entry.nvml_is_sick);
            problems.extend(sick.map(|why| Action::sick_nvml(gpu.index, why)));
            status.gpus.push(gpu);
        }
        drop(entries);
        actions::conclude(&mut status, problems);
        status
    }
}
