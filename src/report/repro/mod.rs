//! `repro.cu`: a recipe printed as one program that needs nothing of stressd.
//!
//! The code is in `templates/repro/`. Only numbers, checked names, escaped text and stressd's own
//! kernels go into it.
//!
//! By default it runs at least 20 trials, and enough to miss the failure once in a hundred runs at the low
//! end of its rate. Its waits give up after 50 ms and name the warp, CTA and line. A fault, or a hang
//! outside such a wait, ends the CUDA context, so trials then run in child processes. It claims a lower
//! SM count by wrapping `cuDeviceGetAttribute`. An edited kernel is held as a string for NVRTC, since a
//! finding can come from another machine and its text must not run on the host.

pub mod captured;
mod closed;
mod kernel;
mod library;
mod source;
mod stalls;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use anyhow::ensure;
use regex::Regex;
use serde_json::{Value, json};

use self::kernel::ReproKernel;
use super::explain::formula;
use super::render::render;
use crate::abi::table::NumberedFunction;
use crate::case::Case;
use crate::device::Device;
use crate::recipe::{
    Addend, Arg, Buffer, COLUMN_CLASSES, CONTROL_POISON, Dtype, GUARD_BYTES, INPUT_SETS, Inputs,
    Launch, Likeness, LtMatmul, Order, POISON, Problem, ROW_CLASSES, Recipe, Step,
};
use crate::verdict::{ErrorClass, Failure, FailureKind, Rate};
use crate::workload::Sources;

pub struct Repro<'a> {
    pub title: &'a str,
    pub case: &'a Case,
    /// The kind of failure that counts as a hit.
    pub kind: FailureKind,
    pub failure: &'a Failure,
    /// How often the case failed in the worker.
    pub rate: Rate,
    pub recipe: &'a Recipe,
    pub sources: &'a Sources,
    pub device: &'a Device,
    pub ptx: Option<&'a PtxFallback>,
}

/// Runs the rewritten kernel, `repro.ptx`, where the source build does not fail.
pub struct PtxFallback {
    /// One slot for all launches, or one for each launch of the burst and one more.
    pub slot: Vec<u32>,
    pub slot_words: usize,
    pub functions: Vec<NumberedFunction>,
}

/// Enough for a rate to be read from a run, and a second's worth of bounded waits.
const MIN_TRIALS: f64 = 20.0;
const MAX_TRIALS: f64 = 1e6;
/// How often a run of the default length may miss the failure.
const MISS: f64 = 0.01;

/// The arguments of the `nvcc` line at the top of the file.
pub fn nvcc_arguments(repro: &Repro) -> Vec<String> {
    let arch = repro.device.arch();
    // Plain `-arch=sm_90a` also assembles for compute_90, which has no wgmma.
    let target = format!("-gencode=arch={},code={arch}", arch.replace("sm", "compute"));
    let mut arguments = vec!["-std=c++17", "-O2", "-lineinfo", &target];
    if repro.matmul().is_some() {
        arguments.push("-lcublasLt");
    }
    if repro.claimed_sms().is_some() {
        arguments.extend(["-Xlinker", "--export-dynamic"]);
    }
    arguments.into_iter().chain(["repro.cu", "-o", "repro"]).map(String::from).collect()
}

/// Those of the line before it, which a case that stalls a closed kernel has.
pub fn nvcc_arguments_for_calls(repro: &Repro) -> Option<Vec<String>> {
    repro.case.plan.closed_kernel().map(|_| closed::nvcc_arguments(&repro.device.arch()))
}

/// Reads the last line that a reproducer prints.
pub fn parse_hits(stdout: &str) -> Option<Rate> {
    let counts = stdout.trim_end().lines().last()?.strip_suffix(" trials failed")?;
    let (hits, trials) = counts.split_once(" of ")?;
    let rate = Rate { hits: hits.parse().ok()?, trials: trials.parse().ok()? };
    (rate.hits <= rate.trials).then_some(rate)
}

/// The trials of a reproducer's run that ended in a device exception or a killed process, hits or not.
pub fn lost_contexts(stdout: &str) -> u32 {
    let is_lost = |line: &&str| {
        let is_cuda_error = line.starts_with("stopped at line") && line.contains("cudaError");
        is_cuda_error || line.contains("the GPU faulted") || line.contains("the GPU hung")
    };
    stdout.lines().filter(is_lost).count() as u32
}

/// The text of `repro.cu`.
pub fn reproducer(repro: &Repro) -> anyhow::Result<String> {
    let Repro { case, recipe, device, .. } = *repro;
    let (problem, conditions) = (recipe.problem()?, &case.conditions);
    conditions.validate()?;
    case.plan.validate()?;
    problem.validate()?;
    let has_kernel = recipe.launches().next().is_some();
    ensure!(has_kernel == recipe.source.is_some(), "the recipe's launches and source do not match");
    let is_plain = |launch: &Launch| {
        let is_flat = launch.block[1..] == [1, 1] && launch.cluster[1..] == [1, 1];
        let is_raw = |arg: &Arg| matches!(arg, Arg::Bytes(_));
        is_flat && !launch.cooperative && !launch.args.iter().any(is_raw)
    };
    ensure!(
        recipe.launches().all(is_plain),
        "a reproducer has only the launches that workloads make"
    );
    let calls = recipe.steps.len() - recipe.launches().count();
    ensure!(calls <= 1, "a reproducer makes one library call in a launch");

    let inputs: Vec<Inputs> = (0..INPUT_SETS.min(conditions.burst))
        .map(|set| Inputs::for_launch(problem, case.data_seed, set))
        .collect();
    // Only a wait that the reproducer bounds, or a wrong result, leaves the context alive.
    let (fatal, scratch_guards) = match repro.failure {
        Failure::Hang(hang) => (hang.waits.is_empty(), false),
        Failure::Fault(_) | Failure::Command(_) => (true, false),
        Failure::WrongResult(wrong) => (false, wrong.class == ErrorClass::OutOfBounds),
    };
    let claim = repro.claimed_sms().map(|sms| {
        let percent = (u64::from(sms) * 100).div_ceil(device.sms.max(1).into());
        json!({ "sms": sms, "of": device.sms, "percent": percent })
    });
    let values = json!({
        "title": repro.title,
        "nvcc": nvcc_arguments(repro).join(" "),
        "device": device,
        "arch": device.arch(),
        "kind": repro.kind,
        "fatal": fatal,
        "scratch_guards": scratch_guards,
        "trials": default_trials(repro.rate),
        "conditions": conditions,
        "conditions_text": conditions.to_string(),
        "env": recipe.env,
        "problem": problem,
        "formula": formula(problem),
        "in_place": problem.c == Addend::InPlace,
        "matrices": matrices(problem),
        "controlled": controlled(problem),
        "slack": problem.slack(),
        "clamped": problem.is_clamped(),
        "row_scales": problem.has_row_scales(),
        "complex": problem.d.dtype.parts() > 1,
        "control_poison": format!("{CONTROL_POISON:#x}"),
        "guard": GUARD_BYTES,
        "poison": format!("{POISON:#x}"),
        "formulas": input_formulas(problem, &inputs[0])?,
        "seeds": inputs.iter().map(|set| set.seed).collect::<Vec<_>>(),
        "thinning": [inputs[0].a_step, inputs[0].b_step, inputs[0].top],
        "scratch": recipe.scratch,
        "tensor_maps": recipe.tensor_maps,
        "steps": recipe.steps,
        "launches": recipe.launches().collect::<Vec<_>>(),
        "kernel": recipe.source.as_ref().map(|source| ReproKernel::of(repro, source)).transpose()?,
        "matmul": repro.matmul().map(|call| library::call(call, recipe)).transpose()?,
        "claim": claim,
        "closed": closed::stalls(repro)?,
    });
    render("repro/main.cu", values)
}

impl Repro<'_> {
    fn matmul(&self) -> Option<&LtMatmul> {
        self.recipe.steps.iter().find_map(|step| match step {
            Step::LtMatmul(call) => Some(call),
            Step::Launch(_) => None,
        })
    }

    /// Only a library asks the driver; a generated kernel has the count in its recipe already.
    fn claimed_sms(&self) -> Option<u32> {
        self.matmul().and(self.case.conditions.claimed_sms)
    }
}

/// It takes the low end of the rate's interval, so that luck in measuring does not shorten a run.
fn default_trials(rate: Rate) -> u32 {
    let low = if rate.hits == 0 { 0.0 } else { rate.interval().0 };
    (MISS.ln() / (-low).ln_1p()).abs().ceil().clamp(MIN_TRIALS, MAX_TRIALS) as u32
}

fn c_type(dtype: Dtype) -> &'static str {
    match dtype {
        Dtype::F32 => "float",
        Dtype::F16 => "__half",
        Dtype::Bf16 => "__nv_bfloat16",
        Dtype::E4m3 => "__nv_fp8_e4m3",
        Dtype::E5m2 => "__nv_fp8_e5m2",
        Dtype::I8 => "int8_t",
        Dtype::I32 => "int32_t",
        Dtype::F64 => "double",
        Dtype::C32 => "Complex32",
        Dtype::C64 => "Complex64",
    }
}

/// The problem's matrices, D last.
fn matrices(problem: &Problem) -> Vec<Value> {
    let buffers = [
        Buffer::A,
        Buffer::B,
        Buffer::C,
        Buffer::AScales,
        Buffer::BScales,
        Buffer::AuxInput,
        Buffer::Bias,
        Buffer::D,
    ];
    buffers.into_iter().filter_map(|buffer| matrix(problem, buffer)).collect()
}

/// The outputs that are compared with a control, each with the function of `control.cu.j2` for that.
fn controlled(problem: &Problem) -> Vec<Value> {
    let describe = |(buffer, _, likeness)| {
        let mut output = matrix(problem, buffer)?;
        (output["likeness"], output["typical"]) = match likeness {
            Likeness::Equal => (json!("equal"), Value::Null),
            Likeness::Mask { .. } => (json!("same_bits"), Value::Null),
            Likeness::Rounded { typical } => (json!("close_to"), json!(typical)),
        };
        Some(output)
    };
    problem.controlled().filter_map(describe).collect()
}

fn matrix(problem: &Problem, buffer: Buffer) -> Option<Value> {
    let matrix = problem.matrix(buffer)?;
    let [rows, columns] = match buffer {
        Buffer::A => ["M", "K"].map(Value::from),
        Buffer::B => ["K", "N"].map(Value::from),
        Buffer::C | Buffer::D => ["M", "N"].map(Value::from),
        Buffer::Bias => ["M", "1"].map(Value::from),
        _ => [matrix.rows, matrix.columns].map(Value::from),
    };
    let layout = matrix.layout;
    let (down, across) =
        if layout.order == Order::RowMajor { (layout.ld, 1) } else { (1, layout.ld) };
    let batch_step = if matrix.batches > 1 { layout.batch_stride } else { 0 };
    Some(json!({
        "name": buffer.name(),
        "type": c_type(layout.dtype),
        "shape": [rows, columns, down, across],
        "batches": matrix.batches,
        "batch_step": batch_step,
        "offset": layout.offset,
    }))
}

/// The formulas that the worker fills its inputs with, as host code: never an edited copy.
fn input_formulas(problem: &Problem, inputs: &Inputs) -> anyhow::Result<String> {
    let (lines, _) = source::read(&Sources::default(), "inputs.cuh", &[].into())?;
    let mut wanted = BTreeSet::from(["Inputs".to_owned()]);
    let formulas = [
        ("addend", problem.c != Addend::None || problem.bias.is_some()),
        ("scale_factor", problem.extras.scales.is_some()),
        ("aux_element", problem.extras.reads_aux()),
        ("imaginary", problem.d.dtype.parts() > 1),
    ];
    wanted.extend(formulas.iter().filter(|it| it.1).map(|it| it.0.to_owned()));
    let mut text = source::used(&source::items(&lines), wanted).replace("__host__ __device__ ", "");
    if (inputs.a_step, inputs.b_step) == (1, 1) {
        // Inputs that are not thinned keep every term, so the test for that can go.
        let thinning = Regex::new(r"\{\s+return .*_step \? (.*) : 0;\s+\}")?;
        text = thinning.replace_all(&text, "{ return $1; }").into_owned();
    }
    let text = text.replace("unsigned seed;\n  int", "unsigned seed; int");
    // The rest of the program has these two as numbers.
    let lines = text
        .lines()
        .filter(|line| !line.starts_with("//") && !line.starts_with("constexpr int ROW_CLASSES"));
    let text: String = lines.map(|line| format!("{line}\n")).collect();
    Ok(text
        .replace("ROW_CLASSES", &ROW_CLASSES.to_string())
        .replace("COLUMN_CLASSES", &COLUMN_CLASSES.to_string()))
}
