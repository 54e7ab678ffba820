//! `kernels/splitk.cu`.

use arbitrary::Unstructured;

use super::ring::{self, Ring};
use super::{Knob, Workload, draw, element, parts};
use crate::case::{Invalid, Params};
use crate::device::Device;
use crate::recipe::{
    Arg, Buffer, Dtype, KernelSource, Launch, Problem, Recipe, Scratch, ScratchKind, Step,
};

pub struct SplitK;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reduction {
    Serial,
    Atomic,
    Workspace,
    StreamK,
}

const KNOBS: &[Knob] = &[
    draw::M,
    draw::N,
    draw::K,
    Knob::size("splits", 1, 32),
    draw::PAD,
    Knob::names("reduction", &["serial", "atomic", "workspace", "stream-k"]),
    Knob::names("loads", &["cp.async", "tma"]),
    Knob::names("dtype", element::NAMES.split_at(3).0),
    ring::STAGES,
    ring::K_BYTES,
    Knob::ints("slices", &[1, 2, 4]),
    ring::WARPS,
    ring::TILE_M,
    ring::TILE_N,
];

const TICKET_BYTES: u32 = 4;
const MAX_THREADS: u32 = 256;
const ADD_THREADS: u32 = 256;
const MAX_ADD_CTAS: u64 = 1024;

#[derive(Clone, Copy)]
struct Variant {
    ring: Ring,
    reduction: Reduction,
    slices: u32,
    tma: bool,
}

impl Variant {
    fn new(params: &Params, device: &Device) -> Result<Variant, Invalid> {
        let variant = Variant {
            ring: Ring::new(params)?,
            reduction: match params.name("reduction")? {
                "atomic" => Reduction::Atomic,
                "workspace" => Reduction::Workspace,
                "stream-k" => Reduction::StreamK,
                _ => Reduction::Serial,
            },
            slices: params.int("slices")?,
            tma: params.name("loads")? == "tma",
        };
        Invalid::unless(!variant.tma || device.has_tma(), "TMA needs compute capability 9.0")?;
        Invalid::unless(
            variant.ring.k_bytes >= 32 * variant.slices,
            "each slice needs 32 bytes of a stage's K",
        )?;
        Invalid::unless(variant.threads() <= MAX_THREADS, "the slices have over 8 warps in all")?;
        parts::check_shared(variant.shared_bytes(), device)?;
        Ok(variant)
    }

    fn threads(&self) -> u32 {
        self.ring.threads() * self.slices
    }

    fn shared_bytes(&self) -> u32 {
        let Ring { tile, stages, .. } = self.ring;
        let slice_sums = (self.slices - 1) * tile[0] * tile[1] * Dtype::F32.bytes();
        self.ring.bytes() + slice_sums + stages * parts::MBARRIER_BYTES + TICKET_BYTES
    }

    fn source(&self) -> KernelSource {
        let is = |reduction| u32::from(self.reduction == reduction);
        let mut defines = self.ring.defines().to_vec();
        defines.extend([
            ("SLICES", self.slices),
            ("SLICED", (self.slices > 1).into()),
            ("TMA_LOADS", self.tma.into()),
            ("TAKE_TURNS", is(Reduction::Serial) | is(Reduction::StreamK)),
            ("STREAM_K", is(Reduction::StreamK)),
            ("ATOMIC_ADDS", is(Reduction::Atomic)),
            ("SECOND_KERNEL", is(Reduction::Workspace)),
        ]);
        parts::source("splitk.cu", &defines)
    }

    fn grid(&self, problem: &Problem, tiles: u32, splits: u32, device: &Device) -> u32 {
        if self.reduction != Reduction::StreamK {
            return tiles * splits;
        }
        let trips = (problem.k * problem.a.dtype.bytes()).div_ceil(self.ring.k_bytes).max(1);
        // Fewer CTAs than splits, so that shares straddle tiles; and none with no trip.
        let ctas = (3 * tiles * splits).div_ceil(4).min(tiles.saturating_mul(trips));
        ctas.min((2 * device.sms).max(32))
    }

    fn partials(&self, problem: &Problem, splits: u32) -> Scratch {
        let (sums, kind) = match self.reduction {
            Reduction::Atomic => (problem.outputs(), ScratchKind::Zeroed),
            Reduction::Workspace => (problem.outputs() * u64::from(splits), ScratchKind::Workspace),
            Reduction::Serial | Reduction::StreamK => (1, ScratchKind::Workspace),
        };
        Scratch { name: "partials".into(), bytes: sums * u64::from(Dtype::F32.bytes()), kind }
    }
}

/// The second kernel of a reduction through the workspace.
fn add_partials(problem: &Problem, partials: Buffer, splits: u32) -> Launch {
    let ctas = problem.outputs().div_ceil(ADD_THREADS.into()).min(MAX_ADD_CTAS) as u32;
    let mut args = vec![Arg::Pointer(partials), Arg::Pointer(Buffer::D)];
    args.extend(parts::ints([problem.m, problem.n, problem.d.ld, splits]));
    Launch::new("splitk_add", [ctas, 1, 1], ADD_THREADS, args)
}

impl Workload for SplitK {
    fn name(&self) -> &'static str {
        "splitk"
    }

    fn about(&self) -> &'static str {
        "a split-K GEMM whose CTAs add up their parts through global memory"
    }

    fn supports(&self, device: &Device) -> Result<(), Invalid> {
        Invalid::unless(device.capability >= 80, "cp.async needs compute capability 8.0")
    }

    fn knobs(&self) -> &'static [Knob] {
        KNOBS
    }

    fn draw(
        &self,
        variant: &mut Unstructured,
        shape: &mut Unstructured,
        device: &Device,
    ) -> arbitrary::Result<Params> {
        let (params, variant) = draw::variant(variant, KNOBS, |mix| Variant::new(mix, device))?;
        let any = shape.int_in_range(1..=16)?;
        let splits = *shape.choose(&[2, 3, 4, any, any])?;
        let tiling = variant.ring.tiling(device, variant.threads(), variant.shared_bytes(), splits);
        tiling.draw(shape, params.with("splits", splits))
    }

    fn recipe(&self, params: &Params, device: &Device) -> Result<Recipe, Invalid> {
        let variant = Variant::new(params, device)?;
        let Variant { ring, reduction, tma, .. } = variant;
        let splits = params.int("splits")?;
        let problem = parts::product(params, ring.element.dtype, Dtype::F32)?;
        let Problem { m, n, k, a, b, d, .. } = problem;
        let tiles = parts::tiles(&problem, ring.tile, splits)?;
        let mut args = Vec::new();
        let mut tensor_maps = Vec::new();
        if tma {
            args.extend([0, 1].map(Arg::TensorMap));
            tensor_maps.push(parts::tensor_map(Buffer::A, a, [k, m], [ring.k_bytes, ring.tile[0]]));
            tensor_maps.push(parts::tensor_map(Buffer::B, b, [k, n], [ring.k_bytes, ring.tile[1]]));
        } else {
            args.extend([Buffer::A, Buffer::B].map(Arg::Pointer));
            args.extend(parts::ints([a.ld, b.ld]));
        }
        args.push(Arg::Pointer(Buffer::D));
        args.extend(parts::ints([m, n, k, d.ld, splits]));
        args.extend([0, 1, 2].map(Buffer::Scratch).map(Arg::Pointer));
        let scratch = vec![
            parts::zeroed_words("tickets", tiles),
            parts::zeroed_words("turns", tiles),
            variant.partials(&problem, splits),
        ];
        let grid = [variant.grid(&problem, tiles, splits, device), 1, 1];
        let launch = Launch {
            shared_bytes: variant.shared_bytes(),
            ..Launch::new("splitk", grid, variant.threads(), args)
        };
        let mut recipe =
            Recipe { scratch, tensor_maps, ..parts::recipe(variant.source(), problem, launch) };
        if reduction == Reduction::Workspace {
            let add = add_partials(recipe.problem()?, Buffer::Scratch(2), splits);
            recipe.steps.push(Step::Launch(add));
        }
        Ok(recipe)
    }
}
