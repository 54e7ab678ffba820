//! A recipe: a case spelled out as data. The worker runs recipes and the reproducer prints them, so
//! the two cannot drift apart.

mod extras;
mod inputs;
mod library;
mod matrix;
mod problem;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use extras::{Activation, Likeness, MatmulExtras, Scaling, Summed};
pub use inputs::{COLUMN_CLASSES, INPUT_SETS, Inputs, ROW_CLASSES};
pub use library::{AlgoConfig, Algorithm, Attribute, Compute, LtLayout, LtMatmul};
pub use matrix::{Dtype, Layout, Matrix, Order};
pub use problem::{Addend, Problem};

use crate::case::{Conditions, Invalid};

/// Every byte of a fresh output, of a dirty workspace, of padding and of a guard zone. In each
/// type it makes a NaN or a number that no exact result reaches.
pub const POISON: u8 = 0x7f;

/// Every byte of a control's fresh output. It differs from poison in every bit, so that what neither
/// the control nor a launch writes is found too.
pub const CONTROL_POISON: u8 = !POISON;

/// The poisoned bytes before and after each output and scratch buffer.
pub const GUARD_BYTES: u64 = 1024;

/// What one launch of a burst is, in one or more steps.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recipe {
    /// Variables of the process that runs it. A change restarts the worker.
    pub env: BTreeMap<String, String>,
    /// The kernels that [`Step::Launch`] names, unless they come as a built module.
    pub source: Option<KernelSource>,
    pub check: ResultCheck,
    pub scratch: Vec<Scratch>,
    pub tensor_maps: Vec<TensorMap>,
    pub steps: Vec<Step>,
}

/// The buffers that the steps work on, and what must be in them afterwards.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ResultCheck {
    /// Inputs are generated so that the result is exact, and every output is compared with it.
    /// What [`MatmulExtras`] or a complex type leave with no exact reference is compared with a control.
    Exact(Problem),
    /// Each launch gets its own copy of these, and must leave in it what one with no stalls does.
    SameAsControl(Vec<Snapshot>),
    /// Each launch finds the memory that a program's launch did, and must leave in it what that one did.
    SameAsCapture(CapturedMemory),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CapturedMemory {
    /// The folder of the capture with this id.
    pub store: PathBuf,
    pub id: String,
    pub written_words: u64,
    /// Of a page's largest value. With 0, any difference is wrong.
    pub tolerance_percent: u32,
}

/// A buffer as a launch finds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// It must not change while a worker runs.
    pub file: PathBuf,
    pub bytes: u32,
}

/// One variant of a file in `kernels/`. Shapes are launch arguments and never defines.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KernelSource {
    /// The path below `kernels/`.
    pub file: String,
    pub defines: BTreeMap<String, i64>,
    /// Whether it gets sites and fuses. If not, it is run as a library's kernel would be.
    pub rewrite: bool,
}

/// Memory whose contents are not checked. It is set once before a burst, and the launches of one
/// stream share it, as a real program's do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scratch {
    /// A C identifier.
    pub name: String,
    pub bytes: u64,
    pub kind: ScratchKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ScratchKind {
    /// Semaphores and counters: zero before the first launch, and the kernel's to reset.
    Zeroed,
    /// A correct kernel reads nothing here that it did not write, so it may start dirty.
    Workspace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Buffer {
    A,
    B,
    /// The addend; the output itself if that is [`Addend::InPlace`].
    C,
    Bias,
    /// This launch's own output.
    D,
    AScales,
    BScales,
    AuxInput,
    /// This launch's own, as are the three that follow.
    AuxOutput,
    BiasGradient,
    Amax,
    AuxAmax,
    /// An index into [`Recipe::scratch`].
    Scratch(usize),
    /// This launch's own copy of one of [`Recipe::snapshots`].
    Snapshot(usize),
}

impl Buffer {
    /// The order is that of `Operand` in `kernels/harness.cu`.
    pub const INPUTS: [Buffer; 7] = [
        Buffer::A,
        Buffer::B,
        Buffer::C,
        Buffer::Bias,
        Buffer::AScales,
        Buffer::BScales,
        Buffer::AuxInput,
    ];
    pub const OUTPUTS: [Buffer; 5] =
        [Buffer::D, Buffer::AuxOutput, Buffer::BiasGradient, Buffer::Amax, Buffer::AuxAmax];

    /// What reports and reproducers call it: a C identifier.
    pub fn name(self) -> &'static str {
        match self {
            Buffer::A => "a",
            Buffer::B => "b",
            Buffer::C => "c",
            Buffer::Bias => "bias",
            Buffer::D => "d",
            Buffer::AScales => "a_scales",
            Buffer::BScales => "b_scales",
            Buffer::AuxInput | Buffer::AuxOutput => "aux",
            Buffer::BiasGradient => "bias_gradient",
            Buffer::Amax => "d_amax",
            Buffer::AuxAmax => "aux_amax",
            Buffer::Scratch(_) => "scratch",
            Buffer::Snapshot(_) => "snapshot",
        }
    }
}

/// A tiled tensor map with unit element strides and no interleave, filled with zeros out of bounds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorMap {
    pub buffer: Buffer,
    pub dtype: Dtype,
    /// In elements, innermost first.
    pub dims: Vec<u64>,
    /// In bytes, for every dimension but the innermost.
    pub strides: Vec<u64>,
    pub box_dims: Vec<u32>,
    /// 0 for none, or 32, 64 or 128.
    pub swizzle_bytes: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Launch(Launch),
    LtMatmul(LtMatmul),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    /// The symbol of an entry of the recipe's module.
    pub kernel: String,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    /// In CTAs; all 1 for none.
    pub cluster: [u32; 3],
    /// All its CTAs are resident at once.
    pub cooperative: bool,
    /// Programmatic dependent launch: it may start before the previous kernel has ended.
    pub dependent: bool,
    pub args: Vec<Arg>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Arg {
    /// An `int`.
    Int(i32),
    /// The address of the buffer's first element.
    Pointer(Buffer),
    /// An index into [`Recipe::tensor_maps`], passed by value.
    TensorMap(usize),
    /// A value of any type, as it lies in memory.
    Bytes(Vec<u8>),
}

impl Launch {
    /// A launch with no dynamic shared memory, no cluster and ordinary stream order.
    pub fn new(kernel: &str, grid: [u32; 3], threads: u32, args: Vec<Arg>) -> Launch {
        Launch {
            kernel: kernel.into(),
            grid,
            block: [threads, 1, 1],
            shared_bytes: 0,
            cluster: [1; 3],
            cooperative: false,
            dependent: false,
            args,
        }
    }

    pub fn ctas(&self) -> u32 {
        self.grid.into_iter().fold(1, u32::saturating_mul)
    }

    pub fn threads(&self) -> u32 {
        self.block.into_iter().fold(1, u32::saturating_mul)
    }
}

impl Recipe {
    pub fn without_steps(problem: Problem) -> Recipe {
        let (env, scratch, tensor_maps, steps) = Default::default();
        Recipe {
            env,
            source: None,
            check: ResultCheck::Exact(problem),
            scratch,
            tensor_maps,
            steps,
        }
    }

    /// That of a recipe whose check is exact, as every workload's is.
    pub fn problem(&self) -> Result<&Problem, Invalid> {
        match &self.check {
            ResultCheck::Exact(problem) => Ok(problem),
            _ => Err(Invalid("it computes no known product".into())),
        }
    }

    pub fn snapshots(&self) -> &[Snapshot] {
        match &self.check {
            ResultCheck::SameAsControl(snapshots) => snapshots,
            _ => &[],
        }
    }

    pub fn captured_memory(&self) -> Option<&CapturedMemory> {
        match &self.check {
            ResultCheck::SameAsCapture(memory) => Some(memory),
            _ => None,
        }
    }

    pub fn matrix(&self, buffer: Buffer) -> Option<Matrix> {
        self.problem().ok()?.matrix(buffer)
    }

    /// What each launch of a burst has its own copy of.
    pub fn output_bytes(&self) -> u64 {
        let snapshots: u64 = self.snapshots().iter().map(|it| u64::from(it.bytes)).sum();
        let outputs = Buffer::OUTPUTS.into_iter().filter_map(|buffer| self.matrix(buffer));
        let outputs: u64 = outputs.map(|matrix| matrix.bytes()).sum();
        snapshots + outputs + self.pointer_array_bytes().unwrap_or(0)
    }

    /// Of one launch, if its library call takes A, B, C and D as arrays of addresses.
    pub fn pointer_array_bytes(&self) -> Option<u64> {
        let takes_arrays =
            |step: &Step| matches!(step, Step::LtMatmul(call) if call.pointer_arrays);
        let problem = self.steps.iter().any(takes_arrays).then(|| self.problem().ok())??;
        Some(4 * u64::from(problem.batch) * size_of::<u64>() as u64)
    }

    pub fn calls_a_library(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::LtMatmul(_)))
    }

    /// [`Recipe::ctas`] and [`Recipe::warps`].
    pub fn geometry(&self) -> (u32, u32) {
        (self.ctas(), self.warps())
    }

    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.steps.iter().filter_map(|step| match step {
            Step::Launch(launch) => Some(launch),
            Step::LtMatmul(_) => None,
        })
    }

    /// The CTAs of the largest grid: the indexes that a plan can pick.
    pub fn ctas(&self) -> u32 {
        self.launches().map(Launch::ctas).max().unwrap_or(0)
    }

    /// The warps of the largest CTA.
    pub fn warps(&self) -> u32 {
        self.launches().map(|launch| launch.threads().div_ceil(32)).max().unwrap_or(0)
    }

    /// An upper bound on the device memory of one trial.
    pub fn device_bytes(&self, conditions: &Conditions) -> u64 {
        // Each buffer also has guard zones and is rounded up for alignment.
        let padded = |bytes: u64| bytes + 3 * GUARD_BYTES;
        let bytes = |buffer| self.matrix(buffer).map_or(0, |matrix| padded(matrix.bytes()));
        let inputs: u64 = Buffer::INPUTS.map(bytes).iter().sum();
        let outputs: u64 = Buffer::OUTPUTS.map(bytes).iter().sum();
        let controls =
            if self.problem().is_ok_and(Problem::needs_control) { INPUT_SETS } else { 0 };
        let scratch: u64 = self.scratch.iter().map(|scratch| padded(scratch.bytes)).sum();
        let snapshots: u64 = self.snapshots().iter().map(|it| padded(it.bytes.into())).sum();
        snapshots * u64::from(2 + conditions.burst)
            + inputs * u64::from(INPUT_SETS.min(conditions.burst))
            + outputs * u64::from(conditions.burst + controls)
            + self.pointer_array_bytes().map_or(0, padded)
                * u64::from(conditions.burst + INPUT_SETS)
            + scratch * u64::from(conditions.streams)
    }
}
