//! Drawing calls: blind, or near a given one.
//!
//! Half of the blind calls are plain: fp16, bf16 or TF32, packed and aligned, with a 32 MiB workspace. The
//! other half vary everything. Sides are log-uniform, and are then cut down until the call is cheap.
//! A special call is drawn in the same way, with a [`Specialty`].

use arbitrary::Unstructured;
use fastrand::Rng;

use super::chance::{one_in, rng, weighted};
use super::specialty::Specialty;
use super::types::Types;
use super::{checked, problem, unpinned};
use crate::case::{Invalid, Params};
use crate::device::Device;
use crate::recipe::{Algorithm, Compute, Dtype, Order};
use crate::workload::log_uniform;

const MIB: u32 = 1 << 20;
const MAX_SIDE: u32 = 8192;
const DEEP_K: u32 = 300_000;
const SHALLOW_K: u32 = 16_384;

/// The types of input, output and compute that most programs use, by weight.
const COMMON_TYPES: &[(u32, [&str; 3])] = &[
    (4, ["fp16", "fp32", "32f"]),
    (3, ["fp16", "fp16", "32f"]),
    (2, ["bf16", "fp32", "32f"]),
    (3, ["bf16", "bf16", "32f"]),
    (2, ["fp32", "fp32", "tf32"]),
];

const OTHER_TYPES: &[(u32, [&str; 3])] = &[
    (6, ["fp32", "fp32", "32f"]),
    (1, ["fp32", "fp32", "32f-pedantic"]),
    (1, ["fp32", "fp32", "32f-fast-16f"]),
    (1, ["fp32", "fp32", "32f-fast-16bf"]),
    (1, ["bf16", "bf16", "32f-pedantic"]),
    (4, ["fp16", "fp16", "16f"]),
    (1, ["fp16", "fp16", "16f-pedantic"]),
    (5, ["e4m3", "bf16", "32f"]),
    (2, ["e4m3", "fp16", "32f"]),
    (3, ["e4m3", "fp32", "32f"]),
    (1, ["e4m3", "e4m3", "32f"]),
    (1, ["e4m3-e5m2", "bf16", "32f"]),
    (1, ["e5m2-e4m3", "fp32", "32f"]),
    (1, ["e5m2-e4m3", "e5m2", "32f"]),
    (5, ["int8", "int32", "32i"]),
    (2, ["int8", "int8", "32i"]),
    (1, ["int8", "fp32", "32f"]),
];

/// Half of all calls are plain: common types, packed and aligned, with no epilogue and an ample
/// workspace. That is what programs run, and what reaches the newest kernels.
pub fn blind(bytes: &mut Unstructured, device: &Device) -> Params {
    until_valid(&mut rng(bytes), |_| None, device)
}

pub fn special(bytes: &mut Unstructured, device: &Device) -> Params {
    until_valid(&mut rng(bytes), |rng| Some(Specialty::draw(rng, device)), device)
}

fn until_valid(
    rng: &mut Rng,
    specialty: impl Fn(&mut Rng) -> Option<Specialty>,
    device: &Device,
) -> Params {
    loop {
        let (plain, specialty) = (rng.bool(), specialty(rng));
        if let Ok(params) = attempt(rng, plain, specialty, device) {
            return params;
        }
    }
}

/// Options are drawn apart from each other, and the few combinations that clash are drawn again.
fn attempt(
    rng: &mut Rng,
    plain: bool,
    specialty: Option<Specialty>,
    device: &Device,
) -> Result<Params, Invalid> {
    let table = if plain || rng.bool() { COMMON_TYPES } else { OTHER_TYPES };
    let [input, output, compute] =
        weighted(rng, specialty.and_then(Specialty::types).unwrap_or(table));
    let mut params = Params::default().with("input", input).with("output", output);
    params = params.with("compute", compute);
    if matches!(output, "e4m3" | "e5m2") {
        params = params.with("c_for_fp8", weighted(rng, &[(1, "bf16"), (1, "fp16")]));
    }
    let types = Types::of(&params)?;
    Invalid::unless(types.runs_on(device), "this GPU has no matmul for these types")?;

    // Eight-bit kernels take A transposed and B as it is; data-centre Blackwell frees fp8 of that.
    let fixed = types.a == Dtype::I8 || (types.is_fp8() && device.capability / 10 != 10);
    params = params.with("a_transposed", u32::from(fixed || rng.bool()));
    params = params.with("b_transposed", u32::from(!fixed && rng.bool()));

    let aligned = 16 / types.a.bytes();
    let granule =
        if plain || rng.bool() { aligned } else { 1 << rng.u32(..aligned.ilog2().max(1)) };
    let granule = granule.max(types.granule(types.a));
    let mut workspace = 32 * MIB;
    let mut batch = 1;
    if !plain {
        let any_size = log_uniform(rng, 1, 64 * MIB);
        workspace = weighted(rng, &[(4, workspace), (1, 4 * MIB), (2, MIB), (1, 0), (2, any_size)]);
        batch = if one_in(rng, 4) { log_uniform(rng, 2, 64) } else { 1 };
        params = arithmetic(rng, params, &types);
        if !fixed && one_in(rng, 12) {
            for matrix in ["a_order", "b_order", "d_order"] {
                params = params.with(matrix, weighted(rng, &[(3, "row"), (1, "column")]));
            }
        }
        if one_in(rng, 8) {
            params = params.with("sm_count_target", rng.u32(1..=device.sms.max(1)));
        }
        params = strides(rng, params, granule, batch);
    }
    params = params.with("batch", batch);
    if let Some(specialty) = specialty {
        params = specialty.add(rng, params, &types);
    }
    // Unless K can be split, a deep call takes milliseconds.
    let deep = plain || one_in(rng, if workspace >= 4 * MIB { 3 } else { 16 });
    // Few of the kernels for a specialty can split it, and a control doubles the cost of a call.
    let depth = match (specialty, deep) {
        (Some(_), _) => Depth::Cheap,
        (None, true) => Depth::Deep,
        (None, false) => Depth::Shallow,
    };
    let [m, n, k] = shape(rng, &params, &types, granule, params.int("batch")?, depth);
    params = params.with("m", m).with("n", n).with("k", k);
    checked(&params.with("workspace", workspace))
}

fn arithmetic(rng: &mut Rng, mut params: Params, types: &Types) -> Params {
    let mut c = weighted(rng, &[(2, "none"), (1, "separate"), (1, "in-place")]);
    if types.c != types.d {
        c = "separate";
    }
    let scaled = u32::from(types.d != Dtype::I32);
    let alpha: i64 = weighted(rng, &[(6, 1), (scaled, -1), (scaled, 2), (scaled, 3)]);
    let beta: i64 = weighted(rng, &[(1, 0), (3, 1), (scaled, -1), (scaled, 2)]);
    if types.a != Dtype::I8 {
        let epilogues = [(5, "none"), (3, "bias"), (1, "relu"), (1, "relu-bias")];
        params = params.with("epilogue", weighted(rng, &epilogues));
    }
    params = params.with("fast_accumulation", u32::from(types.is_fp8() && rng.bool()));
    params.with("c", c).with("alpha", alpha).with("beta", if c == "none" { 0 } else { beta })
}

fn strides(rng: &mut Rng, mut params: Params, granule: u32, batch: u32) -> Params {
    for matrix in ["a", "b", "c", "d"] {
        if matrix == "c" && params.name("c") != Ok("separate") {
            continue;
        }
        for (knob, applies) in [("pad", true), ("offset", true), ("gap", batch > 1)] {
            if applies && one_in(rng, 4) {
                params = params.with(&format!("{matrix}_{knob}"), granule * rng.u32(1..=8));
            }
        }
        if batch > 1 && matrix != "d" && one_in(rng, 6) {
            params = params.with(&format!("{matrix}_shared"), 1_u32);
        }
    }
    params
}

#[derive(Clone, Copy, PartialEq)]
enum Depth {
    Deep,
    Shallow,
    /// Shallower still, and with fewer products.
    Cheap,
}

/// Log-uniform sides, cut down until the call is cheap enough to check thousands a second.
fn shape(
    rng: &mut Rng,
    params: &Params,
    types: &Types,
    granule: u32,
    batch: u32,
    depth: Depth,
) -> [u32; 3] {
    let slow = matches!(types.compute, Compute::F32Pedantic | Compute::F16Pedantic)
        || matches!((types.compute, types.a), (Compute::F32, Dtype::F32 | Dtype::I8))
        || types.a.bytes() > 4;
    let products: u64 = match (slow, granule * types.a.bytes() >= 16) {
        (true, _) => 1 << 29,
        (false, false) => 1 << 31,
        (false, true) => 1 << 33,
    };
    let (products, most_k) = match depth {
        Depth::Deep => (products, DEEP_K),
        Depth::Shallow => (products, SHALLOW_K),
        Depth::Cheap => (products / 4, SHALLOW_K / 4),
    };
    let (input_mib, output_mib) = weighted(rng, &[(14, (32, 2)), (1, (128, 2)), (1, (32, 16))]);

    // Only a side along which some matrix is contiguous bears on alignment. A count of tokens, for
    // one, is any number.
    let by_rows = |matrix| problem::order(params, matrix) == Order::RowMajor;
    let contiguous = [
        !by_rows("a") || !by_rows("d"),
        by_rows("b") || by_rows("d"),
        by_rows("a") || !by_rows("b"),
    ];
    let units = contiguous.map(|contiguous| if contiguous || rng.bool() { granule } else { 1 });
    let least_k: u32 = if depth == Depth::Deep && rng.bool() { 1024 } else { 1 };
    let ranges = [(1, MAX_SIDE), (1, MAX_SIDE), (least_k, most_k)];
    let mut sides = [0, 1, 2].map(|side| {
        let (unit, (min, max)) = (units[side], ranges[side]);
        unit * log_uniform(rng, min.div_ceil(unit), max / unit)
    });
    let fits = |sides: [u32; 3]| {
        let ([m, n, k], batch) = (sides.map(u64::from), u64::from(batch));
        (m + n) * k * batch * u64::from(types.a.bytes()) <= u64::from(input_mib * MIB)
            && m * n * batch * u64::from(types.d.bytes()) <= u64::from(output_mib * MIB)
            && m * n * k * batch <= products
    };
    while !fits(sides) {
        let side = weighted(rng, &[(3, 0), (3, 1), (1, 2)]);
        sides[side] = (sides[side] / 2).next_multiple_of(units[side]).max(units[side]);
    }
    sides
}

/// A call that the program behind `params` could have made as well: another side or two, workspace
/// or algorithm. It keeps the types, the epilogue and, up to 16 elements, the alignment.
pub fn near(params: &Params, bytes: &mut Unstructured) -> Params {
    let rng = &mut rng(bytes);
    let mut changed = params.clone();
    for _ in 0..rng.u32(1..=2) {
        let name = weighted(rng, &[(2, "m"), (4, "n"), (3, "k"), (1, "batch")]);
        let side = params.int::<u32>(name).unwrap_or(1).clamp(1, 1 << 30);
        // N counts tokens in most programs, and takes any value unless it is a row's length.
        let free = name == "n" && problem::order(params, "b") == Order::ColumnMajor;
        let unit = if free { 1 } else { 1 << side.trailing_zeros().min(4) };
        let units = side / unit;
        let units = if rng.bool() {
            rng.u32(units.saturating_sub(8).max(1)..=(units + 8).min(2 * units))
        } else {
            log_uniform(rng, units.div_ceil(4), 2 * units)
        };
        changed = changed.with(name, units * unit);
    }
    if !one_in(rng, 4) {
        changed = unpinned(&changed);
        if one_in(rng, 4) {
            changed = changed.with("rank", rng.u32(..Algorithm::RANKS));
        }
        // cuBLAS logs the workspace that its algorithm took, not what it had to offer.
        if rng.bool() {
            changed = changed.with("workspace", weighted(rng, &[(1, 0), (1, MIB), (4, 32 * MIB)]));
        }
    }
    checked(&changed).unwrap_or_else(|_| unpinned(params))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::super::{KNOBS, read_log, spelled_out};
    use super::*;
    use crate::case::Case;
    use crate::recipe::{Addend, Buffer, Problem};
    use crate::workload::recipe_for;

    fn drawn(device: &Device, count: u64) -> impl Iterator<Item = (Params, Problem)> {
        (0..count + count / 10).map(move |seed| {
            let draw = if seed < count { blind } else { special };
            let params = draw(&mut Unstructured::new(&seed.to_le_bytes()), device);
            let recipe = recipe_for(&Case::plain("cublaslt", params.clone()), device);
            let problem = recipe
                .unwrap_or_else(|error| panic!("{params}: {error}"))
                .problem()
                .unwrap()
                .clone();
            (params, problem)
        })
    }

    #[test]
    fn every_draw_is_valid_and_cheap() {
        for device in Device::profiles() {
            let mut small = 0;
            for (params, problem) in drawn(&device, 500) {
                let mib = |buffer| problem.matrix(buffer).unwrap().bytes() >> 20;
                let (inputs, output) = (mib(Buffer::A) + mib(Buffer::B), mib(Buffer::D));
                assert!(inputs < 256 && output < 32, "{params}");
                small += u32::from(inputs < 32 && output < 2);
            }
            assert!(small > 495, "{small}");
        }
    }

    #[test]
    fn draws_reach_every_option_and_lean_to_plain_calls() {
        let (params, problems): (Vec<_>, Vec<_>) = drawn(&Device::h100(), 3000).unzip();
        let seen: HashSet<_> = params.iter().flat_map(Params::iter).collect();
        let unseen: Vec<String> = KNOBS
            .iter()
            .flat_map(|knob| knob.choices().into_iter().map(|value| (knob.name, value)))
            .filter(|(name, value)| !seen.contains(&(*name, value)))
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        assert_eq!(unseen, ["scales=vec32", "compute=32i-pedantic"]);

        let count = |holds: fn(&Problem) -> bool| problems.iter().filter(|it| holds(it)).count();
        assert!(count(|it| it.c == Addend::None && it.bias.is_none() && it.batch == 1) > 1500);
        assert!(count(|it| it.k > 10_000 && it.m < 512 && it.n < 512) > 400);
        assert!(count(|it| it.k > 250_000) > 10);
        assert!(count(Problem::needs_control) > 150);
        let residues: HashSet<_> =
            problems.iter().filter(|it| it.k > 1000).map(|it| it.k % 64).collect();
        assert_eq!(residues.len(), 64);
    }

    #[test]
    fn neighbours_of_logged_calls_are_valid_and_of_their_kind() {
        let log = include_bytes!("../../../tests/fixtures/cublaslt/pytorch-h200-13.1.log");
        for logged in read_log(&log[..]).unwrap().cases.into_iter().map(|call| call.params) {
            let origin = spelled_out(&logged).unwrap().0.problem().unwrap().clone();
            let mut shapes = HashSet::new();
            for seed in 0..50_u64 {
                let params = near(&logged, &mut Unstructured::new(&seed.to_le_bytes()));
                let it = spelled_out(&params).unwrap().0.problem().unwrap().clone();
                assert_eq!((it.a.dtype, it.bias), (origin.a.dtype, origin.bias));
                assert!(it.k <= 2 * origin.k && it.outputs() <= 4 * origin.outputs());
                shapes.insert([it.m, it.n, it.k]);
            }
            assert!(shapes.len() > 25, "{logged}");
        }
    }
}
