//! The parts of a recipe that the generated kernels have in common.

use crate::case::{Invalid, Params};
use crate::device::Device;
use crate::recipe::{
    Arg, Buffer, Dtype, KernelSource, Launch, Layout, Order, Problem, Recipe, Scratch, ScratchKind,
    Step, TensorMap,
};

/// Copies into shared memory, and the strides of tensor maps, go by this many bytes.
pub const COPY_BYTES: u32 = 16;

pub const MBARRIER_BYTES: u32 = 8;

/// The values of a knob that is off or on.
pub const SWITCH: &[i64] = &[0, 1];

const MAX_GRID: u64 = 1 << 16;

pub fn source(file: &str, defines: &[(&str, u32)]) -> KernelSource {
    let defines = defines.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    KernelSource { file: file.into(), defines, rewrite: true }
}

pub fn is_on(params: &Params, knob: &str) -> Result<bool, Invalid> {
    Ok(params.int::<u32>(knob)? != 0)
}

/// A recipe with no scratch buffers and no tensor maps.
pub fn recipe(source: KernelSource, problem: Problem, launch: Launch) -> Recipe {
    Recipe {
        source: Some(source),
        steps: vec![Step::Launch(launch)],
        ..Recipe::without_steps(problem)
    }
}

/// A layout whose rows or columns of `inner` elements are aligned for copies, and then padded.
pub fn padded(dtype: Dtype, order: Order, inner: u32, pad: u32) -> Layout {
    let unit = COPY_BYTES / dtype.bytes();
    Layout::new(dtype, order, inner.max(1).next_multiple_of(unit) + pad * unit)
}

/// The product of the knobs `m`, `n`, `k` and `pad`, with A and B contiguous along K.
pub fn product(params: &Params, input: Dtype, output: Dtype) -> Result<Problem, Invalid> {
    let [m, n, k, pad] = [params.int("m")?, params.int("n")?, params.int("k")?, params.int("pad")?];
    let a = padded(input, Order::RowMajor, k, pad);
    let b = padded(input, Order::ColumnMajor, k, pad);
    Ok(Problem::product([m, n, k], a, b, padded(output, Order::RowMajor, n, pad)))
}

/// The tiles that cover D, if a grid with `ctas_per_tile` CTAs for each is not too large.
pub fn tiles(problem: &Problem, tile: [u32; 2], ctas_per_tile: u32) -> Result<u32, Invalid> {
    let (down, across) = (problem.m.div_ceil(tile[0]), problem.n.div_ceil(tile[1]));
    let ctas = u64::from(down) * u64::from(across) * u64::from(ctas_per_tile);
    Invalid::unless(ctas <= MAX_GRID, "the grid has more than 65536 CTAs")?;
    Ok(down * across)
}

pub fn check_shared(bytes: u32, device: &Device) -> Result<(), Invalid> {
    Invalid::unless(
        bytes <= device.shared_per_cta,
        "the kernel needs more shared memory than the GPU has",
    )
}

/// Knobs' domains keep every argument far below 2^31.
pub fn ints<const N: usize>(values: [u32; N]) -> [Arg; N] {
    values.map(|value| Arg::Int(value.cast_signed()))
}

pub fn zeroed_words(name: &str, words: u32) -> Scratch {
    Scratch { name: name.into(), bytes: 4 * u64::from(words), kind: ScratchKind::Zeroed }
}

/// A map of `rows` rows of `length` elements, whose boxes are swizzled over their whole width.
pub fn tensor_map(
    buffer: Buffer,
    layout: Layout,
    [length, rows]: [u32; 2],
    [box_bytes, box_rows]: [u32; 2],
) -> TensorMap {
    let Layout { dtype, ld, .. } = layout;
    TensorMap {
        buffer,
        dtype,
        // A map cannot be empty. The kernels copy nothing through one that should be.
        dims: vec![length.max(1).into(), rows.into()],
        strides: vec![u64::from(ld) * u64::from(dtype.bytes())],
        box_dims: vec![box_bytes / dtype.bytes(), box_rows],
        swizzle_bytes: box_bytes,
    }
}
