//! Has a worker measure a GPU's timing, once for each GPU and driver.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{Gpu, GpuLock, Session, harness_source};
use crate::calibration::{Calibration, SAMPLES};
use crate::error::Cancelled;
use crate::files::read_text_if_regular;
use crate::recipe::KernelSource;
use crate::sync::lock;
use crate::toolkit::{Compiler, cache_dir, run_bounded};
use crate::workload::Sources;

/// It changes with the file's format, and with what is measured.
const VERSION: u32 = 1;
const DEADLINE: Duration = Duration::from_secs(30);
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Cached {
    version: u32,
    driver: String,
    calibration: Calibration,
}

fn cache_file(gpu: &Gpu) -> Result<PathBuf> {
    Ok(cache_dir()?.join(format!("calibration-{}.json", gpu.uuid)))
}

impl Session {
    /// `gpu` with its calibration, or as it is if that cannot be measured.
    pub fn calibrated(&self, gpu: &Gpu, _lock: &GpuLock) -> Gpu {
        let calibration = self.cached_calibration(gpu).or_else(|| {
            thread::scope(|scope| {
                // A cold start needs it next, and whoever does will report its errors.
                scope.spawn(|| self.build_for(gpu, &self.sources, &harness_source()).ok());
                self.calibrate(gpu).inspect_err(|error| self.warn_once(gpu, error)).ok()
            })
        });
        let mut gpu = gpu.clone();
        gpu.device.calibration = calibration;
        gpu
    }

    /// The same for several at once.
    pub fn all_calibrated(&self, gpus: &[Gpu], locks: &[GpuLock]) -> Vec<Gpu> {
        let mut gpus = gpus.to_vec();
        thread::scope(|scope| {
            for (gpu, lock) in gpus.iter_mut().zip(locks) {
                scope.spawn(move || *gpu = self.calibrated(gpu, lock));
            }
        });
        gpus
    }

    /// Measures afresh, and caches that. The caller holds the GPU's lock.
    pub fn calibrate(&self, gpu: &Gpu) -> Result<Calibration> {
        let defines = [("SAMPLES".into(), SAMPLES as _)].into();
        let source = KernelSource { file: "calibrate.cu".into(), defines, rewrite: false };
        // The figures outlast this run, so its edited kernels have no part in them.
        let cubin = self.build_for(gpu, &Sources::default(), &source)?;
        let mut command = Command::new(&self.machine.worker[0]);
        command.args(&self.machine.worker[1..]).arg("calibrate").arg(cubin);
        command.env("CUDA_VISIBLE_DEVICES", &gpu.uuid);
        let ran = run_bounded(command, DEADLINE, &|| self.cancel.is_due())?;
        match ran.status {
            Some(status) if status.success() => {}
            Some(status) => bail!("the worker ended with {status}: {}", ran.stderr.trim()),
            None if self.cancel.is_due() => bail!(Cancelled),
            None => bail!("the worker did not end within {} s", DEADLINE.as_secs()),
        }
        let calibration: Calibration =
            serde_json::from_str(ran.stdout.lines().last().unwrap_or_default())
                .context("the worker process sent a calibration that cannot be read")?;
        ensure!(calibration.is_sound(), "the figures make no sense: {calibration}");

        let cached = Cached { version: VERSION, driver: self.driver(), calibration };
        let text = serde_json::to_string(&cached)?;
        if let Err(error) = cache_file(gpu).and_then(|file| Ok(fs::write(file, text)?)) {
            tracing::debug!(gpu = gpu.index, "the calibration is not cached: {error:#}");
        }
        Ok(cached.calibration)
    }

    fn cached_calibration(&self, gpu: &Gpu) -> Option<Calibration> {
        let text = read_text_if_regular(&cache_file(gpu).ok()?, MAX_FILE_BYTES)?;
        let Cached { version, driver, calibration } = serde_json::from_str(&text).ok()?;
        (version == VERSION && driver == self.driver() && calibration.is_sound())
            .then_some(calibration)
    }

    pub(super) fn driver(&self) -> String {
        let version = self.machine.driver.as_deref().unwrap_or("unknown");
        format!("{version}, CUDA {}", self.machine.cuda)
    }

    /// Returns the cubin.
    fn build_for(&self, gpu: &Gpu, sources: &Sources, source: &KernelSource) -> Result<PathBuf> {
        let toolkit = self.machine.toolkit.clone();
        let compiler = Compiler::new(toolkit, sources.clone(), &gpu.device.arch())?;
        Ok(compiler.build(source, &self.cancel)?.cubin.clone())
    }

    /// The daemon tries again in every round.
    fn warn_once(&self, gpu: &Gpu, error: &anyhow::Error) {
        static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        let mut warned = lock(&WARNED);
        if !self.cancel.is_due() && warned.insert(gpu.uuid.clone()) {
            tracing::warn!(
                gpu = gpu.index,
                "cannot calibrate, so stalls and fuses have their default limits: {error:#}"
            );
        }
    }
}
