//! The `cublaslt` workload: one call of the library itself, drawn blind or read from a user's log.

mod chance;
mod choice;
mod draw;
mod extras;
mod log;
mod problem;
mod specialty;
mod types;

use std::collections::BTreeMap;

use arbitrary::Unstructured;

pub use choice::unpinned;
pub use draw::near;
pub use log::{LoggedCall, read_log};

use super::{Knob, Workload};
use crate::case::{Invalid, Params};
use crate::device::Device;
use crate::recipe::{AlgoConfig, Algorithm, LtMatmul, Recipe, Scratch, ScratchKind, Step};
use crate::workload::Remedy;
use types::Types;

pub struct CublasLt;

const MAX_ELEMENTS: i64 = i32::MAX as i64;
const MAX_WORKSPACE: i64 = 1 << 30;
const FLAG: &[i64] = &[0, 1];
const CONJUGATES: [(&str, [bool; 2]); 4] = extras::either("a", "b");
const ORDERS: &[&str] = &["column", "row"];

/// Layouts are stated as what they add to a packed matrix, so that they stay valid as it shrinks:
/// `pad` to the leading dimension, `gap` to the batch stride and `offset` to an aligned address.
/// `aux_pad` counts the granules by which that leading dimension must go.
const KNOBS: &[Knob] = &[
    Knob::size("batch", 1, MAX_ELEMENTS),
    Knob::names("epilogue", extras::EPILOGUES),
    Knob::names("amax", &types::names(&extras::AMAXES)),
    Knob::names("scales", &types::names(&extras::SCALES)),
    Knob::ints("pointer_arrays", FLAG),
    Knob::names("conjugated", &types::names(&CONJUGATES)),
    Knob::ints("beta", &[0, 1, -1, 2]),
    Knob::names("c", &["none", "separate", "in-place"]),
    Knob::ints("alpha", &[1, -1, 2, 3]),
    Knob::size("sm_count_target", 0, 1 << 16),
    Knob::ints("fast_accumulation", FLAG),
    Knob::names("compute", &types::names(&types::COMPUTES)),
    Knob::names("input", &types::names(&types::INPUTS)),
    Knob::names("output", &types::names(&types::OUTPUTS)),
    Knob::names("c_for_fp8", &types::names(&types::FP8_ADDENDS)),
    Knob::names("aux_type", &["d", "c"]),
    Knob::size("m", 1, MAX_ELEMENTS),
    Knob::size("n", 1, MAX_ELEMENTS),
    Knob::size("k", 1, MAX_ELEMENTS),
    Knob::size("splits", 1, MAX_ELEMENTS),
    Knob::names("a_order", ORDERS),
    Knob::names("b_order", ORDERS),
    Knob::names("d_order", ORDERS),
    Knob::ints("a_transposed", FLAG),
    Knob::ints("b_transposed", FLAG),
    Knob::ints("a_shared", FLAG),
    Knob::ints("b_shared", FLAG),
    Knob::ints("c_shared", FLAG),
    Knob::size("a_offset", 0, 255),
    Knob::size("b_offset", 0, 255),
    Knob::size("c_offset", 0, 255),
    Knob::size("d_offset", 0, 255),
    Knob::size("a_pad", 0, MAX_ELEMENTS),
    Knob::size("b_pad", 0, MAX_ELEMENTS),
    Knob::size("c_pad", 0, MAX_ELEMENTS),
    Knob::size("d_pad", 0, MAX_ELEMENTS),
    Knob::size("aux_pad", 0, MAX_ELEMENTS),
    Knob::size("a_gap", 0, MAX_ELEMENTS),
    Knob::size("b_gap", 0, MAX_ELEMENTS),
    Knob::size("c_gap", 0, MAX_ELEMENTS),
    Knob::size("d_gap", 0, MAX_ELEMENTS),
    Knob::size("workspace", 0, MAX_WORKSPACE),
    Knob::size("rank", 0, Algorithm::RANKS as i64 - 1),
    // Workarounds, which have a table of their own.
    Knob::opaque("no_split_k"),
    Knob::opaque("no_tf32"),
    Knob::opaque("beyond"),
    Knob::opaque("avoid"),
    Knob::opaque("algo_id"),
    Knob::opaque("tile"),
    Knob::opaque("stages"),
    Knob::opaque("split_code"),
    Knob::opaque("reduction"),
    Knob::opaque("swizzle"),
    Knob::opaque("custom"),
    Knob::opaque("inner_shape"),
    Knob::opaque("cluster"),
];

fn flag(params: &Params, name: &str) -> bool {
    params.int::<i64>(name) == Ok(1)
}

/// `params` with every knob, if they describe a call that some GPU could check.
fn checked(params: &Params) -> Result<Params, Invalid> {
    let params = super::knob::complete(KNOBS, params)?;
    problem::of(&params)?.validate()?;
    Ok(params)
}

/// Whether some output of the call has no exact reference.
pub fn needs_control(params: &Params) -> bool {
    checked(params).and_then(|params| problem::of(&params)).is_ok_and(|it| it.needs_control())
}

impl Workload for CublasLt {
    fn name(&self) -> &'static str {
        "cublaslt"
    }

    fn about(&self) -> &'static str {
        "cuBLASLt's own matmuls: every heuristic's algorithm, and valid ones beyond them"
    }

    fn supports(&self, _device: &Device) -> Result<(), Invalid> {
        Ok(())
    }

    fn knobs(&self) -> &'static [Knob] {
        KNOBS
    }

    fn draw(
        &self,
        _variant: &mut Unstructured,
        shape: &mut Unstructured,
        device: &Device,
    ) -> arbitrary::Result<Params> {
        Ok(draw::blind(shape, device))
    }

    fn draw_special(&self, bytes: &mut Unstructured, device: &Device) -> Option<Params> {
        Some(draw::special(bytes, device))
    }

    fn recipe(&self, params: &Params, device: &Device) -> Result<Recipe, Invalid> {
        let types = Types::of(params)?;
        Invalid::unless(types.runs_on(device), "this GPU has no matmul for these types")?;
        let call = LtMatmul {
            compute: types.compute,
            fast_accumulation: types.is_fp8() && flag(params, "fast_accumulation"),
            stated_orders: ["a", "b"].map(|matrix| problem::stated_order(params, matrix)),
            conjugated: problem::conjugated(params, &types)?,
            pointer_arrays: flag(params, "pointer_arrays"),
            // A program takes its target from the count that the driver reports to it.
            sm_count_target: params.int::<u32>("sm_count_target")?.min(device.sms),
            allow_split_k: !flag(params, "no_split_k"),
            algorithm: choice::algorithm(params)?,
        };
        let bytes = params.int("workspace")?;
        let workspace = Scratch { name: "workspace".into(), bytes, kind: ScratchKind::Workspace };
        let no_tf32 = flag(params, "no_tf32").then(|| ("NVIDIA_TF32_OVERRIDE".into(), "0".into()));
        Ok(Recipe {
            env: BTreeMap::from_iter(no_tf32),
            scratch: Vec::from_iter((bytes > 0).then_some(workspace)),
            steps: vec![Step::LtMatmul(call)],
            ..Recipe::without_steps(problem::of(params)?)
        })
    }

    fn siblings(&self, params: &Params, bytes: &mut Unstructured) -> Vec<Params> {
        choice::siblings(params, bytes)
    }

    fn pin(&self, params: &Params, chosen: &AlgoConfig) -> Params {
        choice::pin(params, chosen)
    }

    fn workarounds(&self, params: &Params) -> Vec<Remedy> {
        choice::workarounds(params)
    }
}

/// The recipe of a case on an H100, and its one call.
#[cfg(test)]
fn spelled_out(params: &Params) -> Result<(Recipe, LtMatmul), Invalid> {
    let case = crate::case::Case::plain("cublaslt", params.clone());
    let recipe = super::recipe_for(&case, &Device::h100())?;
    let [Step::LtMatmul(call)] = &recipe.steps[..] else { unreachable!() };
    Ok((recipe.clone(), call.clone()))
}
