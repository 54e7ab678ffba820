//! What the supervisor and the worker say to each other: one JSON value a line, jobs on the
//! worker's stdin and replies on its stdout. Jobs are answered in order.

use std::ops::AddAssign;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::abi::SiteId;
use crate::abi::slot::Fuses;
use crate::abi::table::NumberedFunction;
use crate::calibration::Timing;
use crate::case::{Conditions, Site, Stall};
use crate::device::Device;
use crate::recipe::{AlgoConfig, Dtype, Layout, Order, Problem, Recipe};
use crate::verdict::{Fault, StuckWait, WrongResult};

/// How often a worker reports while it has a job.
pub const HEARTBEAT: Duration = Duration::from_millis(50);

/// Why a case did not run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "kebab-case")]
pub enum Refusal {
    /// It is invalid here, or the library or the device does not take it.
    #[error("{0}")]
    Unsupported(String),
    #[error("the GPU is out of memory")]
    OutOfMemory,
    #[error("the addresses of its memory are in use in stressd's worker")]
    AddressTaken,
    /// With the library's status.
    #[error("an algorithm that the library offered returned an error: {0}")]
    LibraryError(String),
    /// NVIDIA's Sanitizer API is missing, or would not patch its kernels.
    #[error("{0}")]
    NoSanitizer(String),
}

/// What `worker list` prints: the GPUs that CUDA sees, in its order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuList {
    /// The CUDA version that the driver supports, such as 13000.
    pub cuda: u32,
    pub gpus: Vec<ListedGpu>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedGpu {
    pub uuid: String,
    /// Its memory budget is all of its memory.
    pub device: Device,
    /// The driver ends kernels that run for more than a few seconds, as it does under a display.
    pub watchdog: bool,
    /// Its compute mode lets only one process have a context.
    #[serde(default)]
    pub exclusive: bool,
}

/// One trial.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub recipe: Recipe,
    pub conditions: Conditions,
    pub data_seed: u32,
    pub stalls: Vec<Stall<SiteId>>,
    pub fuses: Fuses,
    /// The cubin of `harness.cu`.
    pub harness: PathBuf,
    /// The module of the recipe's kernels: its source as it was built, or any other.
    pub cubin: Option<PathBuf>,
    /// Those of that cubin whose tables the worker fills in.
    pub functions: Vec<NumberedFunction>,
    /// They were patched as machine code.
    #[serde(default)]
    pub is_machine_code: bool,
    pub cublaslt: Option<PathBuf>,
    /// The worker loads and allocates what the trial needs, launches nothing, and refuses it.
    pub is_warm_up: bool,
    /// Its kernels are reached through the [Sanitizer API](crate::abi::sanitizer).
    #[serde(default)]
    pub closed: Option<ClosedWork>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ClosedWork {
    /// With no stalls, to learn which kernels it launches and which sites they have.
    Survey,
    /// The job's stalls are in the kernel with this symbol.
    Stall(String),
}

/// One that a job has launched.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClosedKernel {
    pub symbol: String,
    /// Its CTAs and warps.
    pub geometry: (u32, u32),
    /// Empty unless the job was a survey.
    pub sites: Vec<Site>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    Heartbeat(Heartbeat),
    Done(Box<Report>),
    /// The worker cannot go on, through no fault of the kernel under test.
    Broken(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heartbeat {
    pub phase: Phase,
    /// Changes whenever the host has queued something.
    pub steps: u64,
    /// The launch that started last, if the kernels are rewritten ones, which say so.
    pub launch: Option<u32>,
    /// The waits whose fuses have blown and that still stand.
    pub standing: Vec<StuckWait<SiteId>>,
    /// The algorithm that a library call runs, since a job that hangs is never reported.
    #[serde(default)]
    pub algorithm: Option<AlgoConfig>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    /// Loading and allocating. No kernel under test is queued, so nothing can hang.
    #[default]
    Preparing,
    /// A launch can block here because the GPU hangs, or because a library is loading its code.
    Launching,
    /// Only the GPU can hold the host up.
    Waiting,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub ending: JobEnding,
    /// The indexes of the stalls that some thread really slept at.
    pub fired: Vec<usize>,
    /// The waits that lasted a quarter of a fuse's beat.
    #[serde(default)]
    pub close_waits: Vec<SiteId>,
    /// The algorithm that a library call ran.
    pub algorithm: Option<AlgoConfig>,
    /// From before the first launch to after the last, on the GPU's clock.
    pub burst_ns: u64,
    #[serde(default)]
    pub spent: Spent,
    #[serde(default)]
    pub closed_kernels: Vec<ClosedKernel>,
}

/// Where a worker's time went, on the host's clock.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Spent {
    /// Loading kernels, and asking a library for its algorithms.
    pub loading_us: u64,
    /// Queueing inputs, poison and plans.
    pub preparing_us: u64,
    /// Queueing the burst and its check. A library loads a kernel at its first call.
    pub launching_us: u64,
    pub waiting_us: u64,
}

impl AddAssign for Spent {
    fn add_assign(&mut self, other: Spent) {
        self.loading_us += other.loading_us;
        self.preparing_us += other.preparing_us;
        self.launching_us += other.launching_us;
        self.waiting_us += other.waiting_us;
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum JobEnding {
    /// Every element of every launch was compared, and was right.
    Pass,
    Refused(Refusal),
    /// A fuse forced these waits through. What followed from that is not looked at.
    Forced {
        waits: Vec<StuckWait<SiteId>>,
        /// A device exception came after it, so the worker is of no more use.
        context_lost: bool,
    },
    Fault(Fault),
    Wrong(WrongResult),
}

impl Job {
    /// A job that launches nothing, so that a sound GPU reports every output as unwritten.
    pub fn health_check(harness: PathBuf) -> Job {
        let layout = Layout::new(Dtype::F32, Order::RowMajor, 1024);
        Job {
            recipe: Recipe::without_steps(Problem::product(
                [512, 1000, 64],
                layout,
                layout,
                layout,
            )),
            conditions: Conditions::default(),
            data_seed: 1,
            stalls: Vec::new(),
            fuses: Fuses::in_place(Timing::ASSUMED),
            harness,
            cubin: None,
            functions: Vec::new(),
            is_machine_code: false,
            cublaslt: None,
            is_warm_up: false,
            closed: None,
        }
    }
}

impl Report {
    pub fn of(ending: JobEnding) -> Report {
        let (fired, close_waits, spent, closed_kernels) = Default::default();
        Report { ending, fired, close_waits, algorithm: None, burst_ns: 0, spent, closed_kernels }
    }
}
