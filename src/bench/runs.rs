//! Figures of whole searches: false alarms, how busy the GPU is, and the supervisor's memory.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::kernels::{cube, large_ring};
use super::{Bench, require_pass};
use crate::cancel::Cancel;
use crate::error::{CannotRun, Exit};
use crate::hunt::workloads::gpu::WorkloadHunt;
use crate::machine::{Event, Gpu, Session};
use crate::search::{self, Covered, Material, Search};
use crate::sync::lock;
use crate::target::worker::{Executor, Mode};
use crate::telemetry::Monitor;
use crate::verdict::Signature;
use crate::workload::Workload;
use crate::workload::cublaslt::CublasLt;

const ALONE_LAUNCHES: u64 = 500_000;
const SHARED_LAUNCHES: u64 = 50_000;
/// For a GPU so slow that the launches are out of reach.
const LONGEST: Duration = Duration::from_secs(900);
const DEFAULT_RUN: Duration = Duration::from_secs(300);
/// A default run with no launch by then will have none.
const FIRST_LAUNCH: Duration = Duration::from_secs(60);
const SECOND: Duration = Duration::from_secs(1);
const READINGS_A_SECOND: u32 = 20;

/// One second of a default run.
struct Second {
    /// NVML's readings of utilisation.
    busy: Vec<u32>,
    peak_mb: f64,
    searching: bool,
}

/// What the events of a default run have shown so far.
#[derive(Clone, Copy, Default)]
struct Shown {
    has_launched: bool,
    has_an_alarm: bool,
    is_investigating: bool,
}

impl Shown {
    fn note(&mut self, event: &Event) {
        match event {
            Event::Trial { launches } => self.has_launched |= *launches > 0,
            Event::Found { signature, .. } => {
                self.has_an_alarm |= is_an_alarm(signature);
                self.is_investigating = true;
            }
            Event::Settled { .. } => self.is_investigating = false,
            _ => {}
        }
    }

    fn is_enough_after(self, time: Duration) -> bool {
        time >= if self.has_launched { DEFAULT_RUN } else { FIRST_LAUNCH }
            || self.has_an_alarm && !self.is_investigating
    }
}

/// The generated workloads are correct.
fn is_an_alarm(signature: &Signature) -> bool {
    signature.family != CublasLt.name()
}

fn busy_share<'a>(seconds: impl Iterator<Item = &'a Second>) -> Option<f64> {
    let busy: Vec<u32> = seconds.flat_map(|second| second.busy.clone()).collect();
    (!busy.is_empty()).then(|| f64::from(busy.iter().sum::<u32>()) / busy.len() as f64)
}

struct Hunted {
    covered: Vec<Covered>,
    findings: usize,
    new_findings: usize,
    /// Their titles.
    alarms: Vec<String>,
}

/// A search with a worker of its own, until the session's time is up.
fn hunt(
    session: &Session,
    gpu: &Gpu,
    seed: u64,
    workloads: Vec<&'static dyn Workload>,
) -> Result<Hunted> {
    let search =
        Search { seed, material: Material::Workloads(workloads), device: gpu.device.clone() };
    let investigated = Mutex::default();
    let mut hunt = WorkloadHunt::new(session, gpu, 1, search, &investigated)?;
    hunt.run()?;
    let entries = &hunt.ledger.entries;
    let findings = entries.iter().map(|entry| &entry.stored.finding);
    let alarms = findings.filter(|finding| is_an_alarm(&finding.signature));
    Ok(Hunted {
        covered: hunt.coverage.iter().map(|(name, coverage)| coverage.summary(name)).collect(),
        findings: entries.len(),
        new_findings: entries.iter().filter(|entry| entry.new).count(),
        alarms: alarms.map(|finding| finding.title()).collect(),
    })
}

fn stalled_launches(covered: &[Covered]) -> u64 {
    covered.iter().map(|covered| covered.stalled_launches).sum()
}

fn resident_mb() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("no VmRSS")?;
    Ok(line.trim().trim_end_matches(" kB").parse::<f64>()? * 1.024e-3)
}

/// Takes a second. The kernel's own high-water mark would hold that of earlier groups.
fn peak_mb_of_a_second() -> Result<f64> {
    (0..READINGS_A_SECOND).try_fold(0.0, |peak: f64, _| {
        thread::sleep(SECOND / READINGS_A_SECOND);
        Ok(peak.max(resident_mb()?))
    })
}

impl Bench<'_> {
    fn default_workloads(&self) -> Vec<&'static dyn Workload> {
        let mut workloads = search::default_workloads();
        workloads.retain(|workload| workload.supports(&self.executor.gpu.device).is_ok());
        workloads
    }

    /// Searches the generated workloads, which are correct, until `launches` have run with stalls.
    fn count_alarms(&mut self, launches: u64, cancel: &Cancel, name: &str) -> Result<()> {
        let (events, enough) = (self.session.events.clone(), cancel.clone());
        let watch = move |event: Event| {
            if matches!(event, Event::Covered { workloads, .. } if stalled_launches(workloads) >= launches)
            {
                enough.signal();
            }
            events(event);
        };
        let session = Session {
            cancel: cancel.within(LONGEST),
            events: Arc::new(watch),
            ..self.session.clone()
        };
        let mut workloads = self.default_workloads();
        workloads.retain(|workload| workload.name() != CublasLt.name());
        let hunted = hunt(&session, &self.executor.gpu, self.selftest.seed, workloads)?;
        let ran = stalled_launches(&hunted.covered);
        ensure!(
            ran >= launches || !hunted.alarms.is_empty(),
            CannotRun(format!("only {ran} of {launches} stalled launches ran"))
        );
        self.record_alarms(&format!("in {ran} stalled launches {name}"), hunted.alarms);
        Ok(())
    }

    fn record_alarms(&mut self, name: &str, alarms: Vec<String>) {
        if !alarms.is_empty() {
            self.measured.exit = self.measured.exit.max(Exit::Findings);
        }
        self.record(name, alarms.len() as f64, "findings").notes.extend(alarms);
    }

    pub(super) fn false_alarms(&mut self) -> Result<()> {
        self.count_alarms(ALONE_LAUNCHES, &self.session.cancel.child(), "of the correct workloads")
    }

    pub(super) fn shared_gpu(&mut self) -> Result<()> {
        let (session, done) = (self.session, self.session.cancel.child());
        let mut neighbour = Executor::new(
            &Session { events: Arc::new(|_| {}), ..session.clone() },
            &self.executor.gpu,
        )?;
        let load = cube("gemm", large_ring(), 4096);
        require_pass(neighbour.run(&load, Mode::InPlace, &session.cancel)?)?;
        thread::scope(|scope| {
            let loading = scope.spawn(|| {
                let mut loaded = neighbour.submit(load.clone(), Mode::InPlace, &session.cancel);
                while loaded.is_ok() && !done.is_due() {
                    let queued = neighbour.submit(load.clone(), Mode::InPlace, &session.cancel);
                    loaded = queued.and_then(|()| require_pass(neighbour.next()?).map(drop));
                }
                // Without its load the figure would not be what it says.
                done.signal();
                loaded.and(neighbour.stop())
            });
            let counted = self.count_alarms(SHARED_LAUNCHES, &done, "beside a second process");
            done.signal();
            loading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(counted)
        })
    }

    pub(super) fn default_run(&mut self) -> Result<()> {
        let (events, noted) = (self.session.events.clone(), Arc::new(Mutex::new(Shown::default())));
        let shown = || *lock(&noted);
        let watch = {
            let noted = noted.clone();
            move |event: Event| {
                lock(&noted).note(&event);
                events(event);
            }
        };
        let cancel = self.session.cancel.child().within(LONGEST);
        let session = Session { cancel, events: Arc::new(watch), ..self.session.clone() };
        let (gpu, seed, workloads) =
            (&self.executor.gpu, self.selftest.seed, self.default_workloads());
        let monitor = Monitor::start(&gpu.uuid, SECOND / READINGS_A_SECOND);
        let (started, mut seconds) = (Instant::now(), Vec::<Second>::new());
        let hunted = thread::scope(|scope| {
            let hunting = scope.spawn(|| hunt(&session, gpu, seed, workloads));
            while !hunting.is_finished() && !session.cancel.is_due() {
                let (begun, before) = (Instant::now(), shown());
                let peak_mb = peak_mb_of_a_second().inspect_err(|_| session.cancel.signal())?;
                let samples = monitor.samples(begun, Duration::ZERO);
                seconds.push(Second {
                    busy: samples.iter().filter_map(|sample| sample.gpu).collect(),
                    peak_mb,
                    searching: !before.is_investigating && !shown().is_investigating,
                });
                if shown().is_enough_after(started.elapsed()) {
                    session.cancel.signal();
                }
            }
            hunting.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
        self.go_on()?;
        self.record_default_run(&seconds, hunted)
    }

    fn record_default_run(&mut self, seconds: &[Second], hunted: Hunted) -> Result<()> {
        if !hunted.alarms.is_empty() {
            self.record_alarms("in the correct workloads of a default run", hunted.alarms);
        }
        let launches: u64 = hunted.covered.iter().map(|covered| covered.launches).sum();
        // The utilisation would be another process's.
        ensure!(launches > 0, CannotRun("no launch ran".into()));
        let memory =
            |seconds: &[Second]| seconds.iter().map(|second| second.peak_mb).fold(0.0, f64::max);
        ensure!(!seconds.is_empty(), "the run ended early");
        let fifths = seconds.chunks(seconds.len().div_ceil(5)).map(|part| memory(part).round());
        self.record("the supervisor's memory, at most", memory(seconds), "MB")
            .note(format!("in each fifth of the time: {:.0?} MB", fifths.collect::<Vec<_>>()));
        let share = busy_share(seconds.iter())
            .ok_or_else(|| CannotRun("NVML gives no utilisation here".into()))?;
        let name = format!("share of a default run with work on the GPU, in {} s", seconds.len());
        let figure = self.record(name, share, "%").note(format!(
            "{launches} checked launches; it hit {} findings, and minimised {} new ones",
            hunted.findings, hunted.new_findings
        ));
        for Covered { workload, launches, stopped_early, .. } in &hunted.covered {
            let how_long =
                if *stopped_early { "given up after" } else { "searched to the end, in" };
            figure.note(format!("{workload} was {how_long} {launches} launches"));
        }
        let searching = seconds.iter().filter(|second| second.searching);
        if let Some(share) = busy_share(searching).filter(|_| hunted.new_findings > 0) {
            figure.beside("without the time spent on new findings", share);
        }
        Ok(())
    }
}
