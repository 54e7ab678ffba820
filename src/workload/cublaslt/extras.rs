//! From parameters to a problem's extras, within what cuBLASLt's manual allows of them.

use super::types::{Types, named};
use crate::case::{Invalid, Params};
use crate::recipe::{Activation, Dtype, Layout, MatmulExtras, Order, Scaling, Summed};

/// The library's own names, in lower case.
pub const EPILOGUES: &[&str] = &[
    "none",
    "bias",
    "relu",
    "relu-bias",
    "gelu",
    "gelu-bias",
    "relu-aux",
    "relu-aux-bias",
    "gelu-aux",
    "gelu-aux-bias",
    "drelu",
    "drelu-bgrad",
    "dgelu",
    "dgelu-bgrad",
    "bgrada",
    "bgradb",
];

/// Of A and B.
pub const SCALES: [(&str, Option<[Scaling; 2]>); 6] = [
    ("none", None),
    ("outer-vectors", Some([Scaling::Row; 2])),
    ("vec128", Some([Scaling::Vector128; 2])),
    ("vec128-blk128", Some([Scaling::Vector128, Scaling::Block128x128])),
    ("blk128-vec128", Some([Scaling::Block128x128, Scaling::Vector128])),
    ("vec32", Some([Scaling::Vector32; 2])),
];

/// The values of a knob that picks among two things, such as A and B.
pub const fn either(first: &'static str, second: &'static str) -> [(&'static str, [bool; 2]); 4] {
    [("none", [false; 2]), (first, [true, false]), (second, [false, true]), ("both", [true; 2])]
}

pub const AMAXES: [(&str, [bool; 2]); 4] = either("d", "aux");

/// The elements by which the leading dimension of the epilogue's auxiliary matrix goes, if it has one.
pub fn aux_granule(epilogue: &str) -> Option<u32> {
    let has_aux = epilogue.contains("aux") || epilogue.starts_with('d');
    has_aux.then_some(if epilogue.contains("relu") { 128 } else { 8 })
}

fn aux(params: &Params, types: &Types, epilogue: &str) -> Result<Option<Layout>, Invalid> {
    let Some(granule) = aux_granule(epilogue) else { return Ok(None) };
    let (dtype, elements_in_one) = match epilogue.contains("relu") {
        true => (Dtype::I8, 8),
        false if params.name("aux_type")? == "c" => (types.c, 1),
        false => (types.d, 1),
    };
    let granules = params.int::<u32>("m")?.div_ceil(granule) + params.int::<u32>("aux_pad")?;
    let ld = u64::from(granules) * u64::from(granule / elements_in_one);
    let whole = ld.saturating_mul(params.int("n")?);
    Invalid::unless(whole < 1 << 31, "a matrix has 2^31 elements or more")?;
    let batch_stride = if params.int("batch") == Ok(1) { 0 } else { whole as u32 };
    Ok(Some(Layout { batch_stride, ..Layout::new(dtype, Order::ColumnMajor, ld as u32) }))
}

pub fn of(params: &Params, types: &Types) -> Result<MatmulExtras, Invalid> {
    let epilogue = params.name("epilogue")?;
    let activation = match epilogue.split('-').next() {
        Some("gelu") => Some(Activation::Gelu),
        Some("drelu") => Some(Activation::ReluGradient),
        Some("dgelu") => Some(Activation::GeluGradient),
        _ => None,
    };
    let summed = match epilogue.rsplit('-').next() {
        Some("bgrada") => Some(Summed::A),
        Some("bgradb") => Some(Summed::B),
        Some("bgrad") => Some(Summed::D),
        _ => None,
    };
    let extras = MatmulExtras {
        activation,
        aux: aux(params, types, epilogue)?,
        bias_gradient: summed.map(|summed| (summed, types.bias())),
        scales: named(params, "scales", &SCALES)?,
        amax: named(params, "amax", &AMAXES)?,
    };
    if let Some(scales) = extras.scales {
        Invalid::unless(
            types.is_fp8() && !types.d.is_fp8(),
            "vector and block scales need fp8 inputs and a wider output",
        )?;
        Invalid::unless(
            !scales.contains(&Scaling::Vector128)
                || (params.int::<u32>("m")? | params.int::<u32>("n")?).is_multiple_of(4),
            "with scales for 128 elements, M and N must go by 4",
        )?;
    }
    let writes_fp8_aux = !extras.reads_aux() && extras.aux.is_some_and(|aux| aux.dtype.is_fp8());
    Invalid::unless(
        (!extras.amax[0] || types.d.is_fp8()) && (!extras.amax[1] || writes_fp8_aux),
        "only an fp8 output has an amax",
    )?;
    Ok(extras)
}
