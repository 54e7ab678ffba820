//! Workloads: each is a pure function from parameters to a recipe, with a way to draw parameters.
//!
//! A workload's kernel keeps to these rules:
//!
//! - It includes only headers of `kernels/`, since it must build under NVRTC and inside a reproducer.
//! - In a header, each item is free of blank lines and starts with its comment, since a reproducer keeps
//!   only the items that it uses.
//! - It has one statement a line and braces around every body, so that a stall can go before any line.
//! - It waits only through `SPIN_UNTIL`, and each wait has its own text, which names a hang there.
//! - An `#if` has one define and no expression, so that a reproducer keeps only the branch in use.
//! - It leaves its semaphores at zero, since the launches of a stream share them.
//! - It does not need its CTAs to run at once, or to start in order.

pub mod cublaslt;
mod draw;
mod element;
mod gemm;
mod knob;
mod parts;
mod ring;
mod sources;
mod specimen;
mod splitk;
#[cfg(test)]
mod tests;
mod tma;

use std::sync::LazyLock;

use arbitrary::Unstructured;

pub use draw::{log_uniform, on_log_scale};
pub use knob::{Domain, Knob};
pub use sources::Sources;

use crate::case::{Case, Invalid, Params};
use crate::device::Device;
use crate::recipe::{AlgoConfig, Recipe};
use crate::verdict::FailureKind;

/// A case with one thing changed that a user could change.
pub struct Remedy {
    pub change: String,
    pub params: Params,
    /// As [`crate::finding::Workaround::is_control`].
    pub is_control: bool,
}

pub trait Workload: Sync {
    fn name(&self) -> &'static str;

    /// One line for lists.
    fn about(&self) -> &'static str;

    /// A specimen has a planted bug or is the fixed twin of one. It is never part of a default run.
    fn is_specimen(&self) -> bool {
        false
    }

    /// How the planted bug of a specimen shows. `None` for a twin and for any other workload.
    fn planted_failure(&self) -> Option<FailureKind> {
        None
    }

    /// A timing specimen passes plain runs, and fails only if a warp is stalled.
    fn is_timing_specimen(&self) -> bool {
        false
    }

    /// Why it cannot run on this device at all.
    fn supports(&self, device: &Device) -> Result<(), Invalid>;

    /// Every parameter, in the order in which the minimiser should try them.
    fn knobs(&self) -> &'static [Knob];

    /// Draws parameters that are valid on `device`, from any bytes, even none. What is compiled
    /// into the kernel must come from `variant` alone: the search keeps those bytes for many
    /// shapes, so that compiling stays ahead of the GPU.
    fn draw(
        &self,
        variant: &mut Unstructured,
        shape: &mut Unstructured,
        device: &Device,
    ) -> arbitrary::Result<Params>;

    /// A case of a kind that `draw` never gives, and that gets a small share of the search.
    fn draw_special(&self, _bytes: &mut Unstructured, _device: &Device) -> Option<Params> {
        None
    }

    /// `params` has every knob, each within its domain; what else it must hold is checked here.
    fn recipe(&self, params: &Params, device: &Device) -> Result<Recipe, Invalid>;

    /// Further cases on the same problem, which are cheap since the worker keeps its inputs.
    fn siblings(&self, _params: &Params, _bytes: &mut Unstructured) -> Vec<Params> {
        Vec::new()
    }

    /// Writes the algorithm that a library chose back into the case. The problem stays the same.
    fn pin(&self, params: &Params, _chosen: &AlgoConfig) -> Params {
        params.clone()
    }

    /// What a user could change to avoid a failure of this case.
    fn workarounds(&self, _params: &Params) -> Vec<Remedy> {
        Vec::new()
    }
}

/// The workloads whose kernels are in `kernels/`.
fn generated() -> impl Iterator<Item = &'static dyn Workload> {
    let correct: [&dyn Workload; 3] = [&gemm::Gemm, &splitk::SplitK, &tma::Tma];
    correct.into_iter().chain(specimen::SPECIMENS.iter().map(|specimen| specimen as &dyn Workload))
}

pub fn all() -> &'static [&'static dyn Workload] {
    static ALL: LazyLock<Vec<&dyn Workload>> =
        LazyLock::new(|| generated().chain([&cublaslt::CublasLt as _]).collect());
    &ALL
}

pub fn named(name: &str) -> Result<&'static dyn Workload, Invalid> {
    all()
        .iter()
        .copied()
        .find(|workload| workload.name().eq_ignore_ascii_case(name.trim()))
        .ok_or_else(|| {
            let names: Vec<&str> = all().iter().map(|workload| workload.name()).collect();
            Invalid(format!("no workload is called `{name}`; there are {}", names.join(", ")))
        })
}

pub fn twin_of(specimen: &dyn Workload) -> Result<&'static dyn Workload, Invalid> {
    named(&format!("{}-fixed", specimen.name()))
}

/// The recipe of any case, a stored or a shrunk one too, if it is valid on `device`.
pub fn recipe_for(case: &Case, device: &Device) -> Result<Recipe, Invalid> {
    let workload = named(&case.workload)?;
    workload.supports(device)?;
    case.conditions.validate()?;
    case.plan.validate()?;
    let sms = case.conditions.claimed_sms.unwrap_or(device.sms);
    Invalid::unless(sms <= device.sms, "the case claims more SMs than the GPU has")?;
    let params = knob::complete(workload.knobs(), &case.params)?;
    let recipe = workload.recipe(&params, &Device { sms, ..device.clone() })?;
    recipe.problem()?.validate()?;
    Invalid::unless(
        recipe.launches().all(|launch| launch.shared_bytes <= device.shared_per_cta),
        "the kernel needs more shared memory than the GPU has",
    )?;
    Invalid::unless(
        recipe.device_bytes(&case.conditions) <= device.memory_budget,
        "the case needs more GPU memory than `gpu.memory_mib` allows",
    )?;
    Ok(recipe)
}
