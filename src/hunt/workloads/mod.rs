//! The search among workloads, on every GPU at once.

mod closed;
mod closed_trials;
pub mod dry_run;
pub mod feed;
mod first_hit;
pub mod gpu;
mod logged;
mod unproven;

use std::collections::HashSet;
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Result, bail};

use closed::ClosedSearch;
use gpu::WorkloadHunt;

use super::captures::CaptureSearch;
use super::summary::{GpuSummary, Replayed, SkippedWorkload, Summary};
use crate::capture_store::CaptureStore;
use crate::config::Config;
use crate::device::Device;
use crate::error::CannotRun;
use crate::findings::Found;
use crate::machine::{Gpu, GpuLock, Session};
use crate::search::{self, Material, Search};
use crate::verdict::Signature;
use crate::workload::cublaslt::CublasLt;
use crate::workload::{self, Workload};

/// With this many stalls planned and none fired, the instrumentation does not work here.
const STALLS_THAT_MUST_FIRE: u64 = 2000;

/// What a `run`, or a daemon's round, searches on each of its GPUs.
pub struct HuntRequest {
    pub seed: u64,
    pub material: Material,
    /// The user named these workloads, so leaving one untested is not clean.
    pub all_required: bool,
    /// It is a daemon's round, so the next one can reach the captures that this one does not.
    pub is_round: bool,
    /// The workloads' kernels are stalled as closed ones, through NVIDIA's Sanitizer API.
    pub stalls_libraries: bool,
}

/// Those that the settings name, or else the default ones.
pub fn chosen_workloads(config: &Config) -> Vec<&'static dyn Workload> {
    let names = &config.run.workloads;
    let named = |workload: &&dyn Workload| names.iter().any(|name| name.0 == workload.name());
    match names.is_empty() {
        true => search::default_workloads(),
        false => workload::all().iter().copied().filter(named).collect(),
    }
}

fn obstacle(
    workload: &dyn Workload,
    device: &Device,
    no_cublaslt: Option<String>,
) -> Option<String> {
    let no_library = no_cublaslt.filter(|_| workload.name() == CublasLt.name());
    workload.supports(device).err().map(|invalid| invalid.0).or(no_library)
}

impl Session {
    fn no_cublaslt(&self) -> Option<String> {
        self.machine.cublaslt(&self.config).err().map(|missing| missing.0)
    }

    /// Why the workload cannot run on this device, if it cannot.
    pub fn why_not(&self, workload: &dyn Workload, device: &Device) -> Option<String> {
        obstacle(workload, device, self.no_cublaslt())
    }
}

impl HuntRequest {
    /// Runs on all `gpus` at once, until the session's deadline. One GPU's trouble stops no other.
    pub fn run(&self, session: &Session, gpus: &[Gpu]) -> Summary {
        let started = Instant::now();
        let investigated = Mutex::default();
        let of_captures = session.config.run.captures.is_some();
        let mut summary = Summary { seed: self.seed, of_captures, ..Summary::default() };
        thread::scope(|scope| {
            let investigated = &investigated;
            let threads: Vec<_> = gpus
                .iter()
                .map(|gpu| scope.spawn(move || self.run_on(session, gpu, gpus.len(), investigated)))
                .collect();
            for (thread, gpu) in threads.into_iter().zip(gpus) {
                let (gpu, findings) = thread.join().unwrap_or_else(|_| {
                    (
                        GpuSummary::untested(gpu)
                            .ended_by(&Err(anyhow::anyhow!("stressd panicked"))),
                        Vec::new(),
                    )
                });
                summary.add(gpu, findings);
            }
        });
        Summary {
            seconds: started.elapsed().as_secs_f64(),
            interrupted: session.cancel.was_signalled(),
            ..summary
        }
    }

    /// The search for one device, without the workloads that cannot run on it. Each GPU of a host
    /// gets other cases, and the first one those of the seed itself.
    fn search(
        &self,
        device: &Device,
        gpu: usize,
        no_cublaslt: Option<String>,
        skipped: &mut Vec<SkippedWorkload>,
    ) -> Result<Search> {
        let mut runs = |workload: &&'static dyn Workload| {
            let reason = obstacle(*workload, device, no_cublaslt.clone());
            skipped.extend(
                reason
                    .clone()
                    .map(|reason| SkippedWorkload { workload: workload.name().into(), reason }),
            );
            reason.is_none()
        };
        let usable: Vec<_> = self.material.workloads().into_iter().filter(&mut runs).collect();
        let material = match &self.material {
            _ if usable.is_empty() => bail!(CannotRun("none of the workloads can run here".into())),
            Material::Workloads(_) => Material::Workloads(usable),
            log => log.clone(),
        };
        Ok(Search { seed: self.seed ^ (gpu as u64) << 56, material, device: device.clone() })
    }

    fn run_on(
        &self,
        session: &Session,
        gpu: &Gpu,
        gpus: usize,
        investigated: &Mutex<HashSet<Signature>>,
    ) -> (GpuSummary, Vec<Found>) {
        let (summary, findings) = match GpuLock::take(&session.config.gpu.lock_folder, &gpu.uuid) {
            Ok(lock) => self.run_locked(session, gpu, &lock, gpus, investigated),
            Err(taken) => (GpuSummary::untested(gpu).ended_by(&Err(taken.into())), Vec::new()),
        };
        summary.error.iter().for_each(|error| tracing::error!(gpu = gpu.index, "{error}"));
        (summary, findings)
    }

    /// The part of one GPU, which shares the CPU with `gpus` in all. `investigated` holds the
    /// signatures that any of them is shrinking.
    pub fn run_locked(
        &self,
        session: &Session,
        gpu: &Gpu,
        lock: &GpuLock,
        gpus: usize,
        investigated: &Mutex<HashSet<Signature>>,
    ) -> (GpuSummary, Vec<Found>) {
        let gpu = &session.calibrated(gpu, lock);
        if let Some(folder) = &session.config.run.captures {
            let (store, seed) =
                (CaptureStore(folder.clone()), self.seed ^ (gpu.index as u64) << 56);
            let must_reach_all = !self.is_round;
            let search = CaptureSearch { store, seed, stops_when_covered: false, must_reach_all };
            return search.run(session, gpu);
        }
        let (mut summary, mut findings) = (GpuSummary::untested(gpu), Vec::new());
        let ended = self
            .search(&gpu.device, gpu.index, session.no_cublaslt(), &mut summary.skipped)
            .and_then(|search| {
                let workloads = search.material.workloads();
                let mut hunt = WorkloadHunt::new(session, gpu, gpus, search, investigated)?;
                hunt.closed = self.stalls_libraries.then(ClosedSearch::default);
                hunt.is_round = self.is_round;
                let ended = hunt.run();
                findings = hunt.ledger.entries.iter().map(Found::of).collect();
                self.account(&hunt, &workloads, &findings, &mut summary);
                ended?;
                self.require_a_real_test(&summary)?;
                self.require_stalled_libraries(&hunt, &mut summary)
            });
        (summary.ended_by(&ended).failed_by(&findings, session.config.run.allow_known), findings)
    }

    fn account(
        &self,
        hunt: &WorkloadHunt,
        workloads: &[&'static dyn Workload],
        findings: &[Found],
        summary: &mut GpuSummary,
    ) {
        (summary.trials, summary.launches) = (hunt.executor.trials, hunt.executor.launches);
        if let Material::Log { .. } = self.material {
            summary.replayed = Some(hunt.logged.replayed());
            summary.log_results = hunt.logged.results(findings);
        }
        for workload in workloads.iter().map(|workload| workload.name()) {
            let covered = hunt
                .coverage
                .get(workload)
                .map(|coverage| coverage.summary(workload))
                .unwrap_or_default();
            if covered.trials == 0 {
                let refusal = covered.not_run.keys().next().cloned();
                summary.skipped.push(SkippedWorkload {
                    workload: workload.into(),
                    reason: refusal.unwrap_or("the run ended before its first trial".into()),
                });
            }
            if covered.trials > 0 || covered.variants_left_out > 0 {
                summary.workloads.push(covered);
            }
        }
    }

    /// A run that was asked for them is not clean without. A round only says so, since the GPU is sound.
    fn require_stalled_libraries(
        &self,
        hunt: &WorkloadHunt,
        summary: &mut GpuSummary,
    ) -> Result<()> {
        let Some(closed) = &hunt.closed else { return Ok(()) };
        let is_missed =
            |it: &&mut search::Covered| closed.given_up.is_some() || it.stalls_fired == 0;
        let Some(missed) = summary.workloads.iter_mut().find(is_missed) else { return Ok(()) };
        let why = closed.given_up.as_deref().unwrap_or("no stall fired");
        let note = format!("NO CLOSED KERNEL OF {} WAS STALLED: {why}", missed.workload);
        if !self.is_round {
            bail!(CannotRun(note));
        }
        tracing::warn!(gpu = summary.index, "{note}");
        missed.notes.insert(note);
        Ok(())
    }

    /// A run that tested nothing is not clean.
    fn require_a_real_test(&self, summary: &GpuSummary) -> Result<()> {
        let silent = |covered: &&search::Covered| {
            covered.stalls_planned >= STALLS_THAT_MUST_FIRE
                && covered.stalls_fired == 0
                && covered.launches > 0
        };
        if let Some(covered) = summary.workloads.iter().find(silent) {
            bail!(
                "none of the {} stalls planned for {} fired, so its timing was not tested",
                covered.stalls_planned,
                covered.workload
            );
        }
        match &summary.replayed {
            Some(Replayed { not_reached: calls @ 1.., .. }) => {
                let is_spent = summary.workloads.iter().any(|covered| covered.stopped_early);
                let limit = if is_spent { "--max-faults" } else { "--minutes" };
                bail!(CannotRun(format!(
                    "the run ended before {calls} of the logged calls; give it more {limit}"
                )))
            }
            Some(replayed) if replayed.ran() == 0 => {
                bail!(CannotRun("none of the logged calls ran".into()))
            }
            _ => {}
        }
        match summary.skipped.first() {
            _ if summary.workloads.iter().all(|covered| covered.trials == 0) => {
                bail!(CannotRun("nothing was tested".into()))
            }
            Some(skipped) if self.all_required => {
                bail!(CannotRun(format!("{} was asked for and not tested", skipped.workload)))
            }
            _ => Ok(()),
        }
    }
}
