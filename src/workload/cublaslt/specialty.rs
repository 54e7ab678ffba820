//! The kinds of call that have kernels of their own, and that the search gives a small share.

use fastrand::Rng;

use super::chance::{one_in, weighted};
use super::extras::{EPILOGUES, aux_granule};
use super::flag;
use super::types::Types;
use crate::case::Params;
use crate::device::Device;
use crate::workload::log_uniform;

#[derive(Clone, Copy)]
pub enum Specialty {
    /// GELU, an auxiliary output or a gradient.
    Epilogue,
    Scales,
    Amax,
    PointerArrays,
    WideTypes,
}

/// The types of input, output and compute, by weight.
type TypeTable = &'static [(u32, [&'static str; 3])];

const EPILOGUE_TYPES: TypeTable = &[
    (4, ["fp16", "fp16", "32f"]),
    (4, ["bf16", "bf16", "32f"]),
    (1, ["fp32", "fp32", "tf32"]),
    (1, ["fp32", "fp32", "32f"]),
];

const SCALED_TYPES: TypeTable = &[
    (4, ["e4m3", "bf16", "32f"]),
    (1, ["e4m3", "fp16", "32f"]),
    (1, ["e4m3", "fp32", "32f"]),
    (1, ["e4m3-e5m2", "bf16", "32f"]),
];

const AMAX_TYPES: TypeTable = &[(4, ["e4m3", "e4m3", "32f"]), (1, ["e5m2-e4m3", "e5m2", "32f"])];

const WIDE_TYPES: TypeTable = &[
    (3, ["fp64", "fp64", "64f"]),
    (1, ["fp64", "fp64", "64f-pedantic"]),
    (2, ["complex-fp32", "complex-fp32", "32f"]),
    (1, ["complex-fp32", "complex-fp32", "tf32"]),
    (2, ["complex-fp64", "complex-fp64", "64f"]),
];

impl Specialty {
    pub fn draw(rng: &mut Rng, device: &Device) -> Specialty {
        // The scales that are drawn are Hopper's.
        let scales = if device.capability == 90 { 5 } else { 0 };
        let kinds = [
            (8, Specialty::Epilogue),
            (scales, Specialty::Scales),
            (2, Specialty::Amax),
            (2, Specialty::PointerArrays),
            (3, Specialty::WideTypes),
        ];
        weighted(rng, &kinds)
    }

    /// `None` if it goes with any.
    pub fn types(self) -> Option<TypeTable> {
        match self {
            Specialty::Epilogue => Some(EPILOGUE_TYPES),
            Specialty::Scales => Some(SCALED_TYPES),
            Specialty::Amax => Some(AMAX_TYPES),
            Specialty::PointerArrays => None,
            Specialty::WideTypes => Some(WIDE_TYPES),
        }
    }

    /// `params` have all but the sides and the workspace.
    pub fn add(self, rng: &mut Rng, params: Params, types: &Types) -> Params {
        match self {
            Specialty::Epilogue => epilogue(rng, params),
            Specialty::Scales => {
                let kinds = [
                    (2, "outer-vectors"),
                    (1, "vec128"),
                    (1, "vec128-blk128"),
                    (1, "blk128-vec128"),
                ];
                params.with("scales", weighted(rng, &kinds)).with("batch", 1_u32)
            }
            Specialty::Amax => {
                let params = params.with("c", "separate").with("batch", 1_u32);
                let [epilogue, amax, aux_type] = weighted(
                    rng,
                    &[
                        (2, ["none", "d", "d"]),
                        (1, ["gelu-bias", "d", "d"]),
                        (1, ["gelu-aux-bias", "d", "c"]),
                        (1, ["gelu-aux-bias", "both", "d"]),
                        (1, ["gelu-aux", "aux", "d"]),
                    ],
                );
                // An fp8 auxiliary output goes only with a C of fp16.
                let params = if amax == "d" { params } else { params.with("c_for_fp8", "fp16") };
                params.with("epilogue", epilogue).with("amax", amax).with("aux_type", aux_type)
            }
            Specialty::PointerArrays => params
                .with("pointer_arrays", 1_u32)
                .with("epilogue", "none")
                .with("batch", log_uniform(rng, 2, 64)),
            Specialty::WideTypes if types.is_complex() => {
                let conjugated = ["a_transposed", "b_transposed"]
                    .map(|transposed| flag(&params, transposed) && !one_in(rng, 4));
                let name = super::CONJUGATES.iter().find(|it| it.1 == conjugated);
                params.with("conjugated", name.map_or("none", |it| it.0)).with("epilogue", "none")
            }
            Specialty::WideTypes => params,
        }
    }
}

fn epilogue(rng: &mut Rng, params: Params) -> Params {
    let special = EPILOGUES.iter().skip_while(|name| **name != "gelu");
    let weights: Vec<_> =
        special.map(|&name| (if name == "gelu-bias" { 3 } else { 1 }, name)).collect();
    let name = weighted(rng, &weights);
    let is_padded = aux_granule(name).is_some() && one_in(rng, 4);
    let params = params.with("aux_pad", if is_padded { rng.u32(1..=3) } else { 0 });
    // The library sums an input over K only where K is its outer side.
    match name {
        "bgrada" => params.with("a_transposed", 0_u32),
        "bgradb" => params.with("b_transposed", 1_u32),
        _ => params,
    }
    .with("epilogue", name)
}
