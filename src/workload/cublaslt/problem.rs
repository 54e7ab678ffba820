//! From parameters to the problem that a call computes. Nothing here depends on the algorithm, so
//! choosing, pinning or shrinking that changes neither the inputs nor what is exact.

use super::types::{Types, named};
use super::{CONJUGATES, extras, flag};
use crate::case::{Invalid, Params};
use crate::recipe::{Addend, Dtype, Layout, Order, Problem};

/// The order that the descriptor of `matrix` states.
pub fn stated_order(params: &Params, matrix: &str) -> Order {
    match params.name(&format!("{matrix}_order")) {
        Ok("row") => Order::RowMajor,
        _ => Order::ColumnMajor,
    }
}

/// The order in which `matrix` lies once it is transposed. C lies as D does.
pub fn order(params: &Params, matrix: &str) -> Order {
    let stated = stated_order(params, if matrix == "c" { "d" } else { matrix });
    match (stated, flag(params, &format!("{matrix}_transposed"))) {
        (Order::RowMajor, false) | (Order::ColumnMajor, true) => Order::RowMajor,
        _ => Order::ColumnMajor,
    }
}

/// Whether A and B are conjugated, which only a transposed complex matrix can be.
pub fn conjugated(params: &Params, types: &Types) -> Result<[bool; 2], Invalid> {
    let [a, b] = named(params, "conjugated", &CONJUGATES)?;
    if a || b {
        let by_columns = |matrix| stated_order(params, matrix) == Order::ColumnMajor;
        let is_transposed = [(a, "a_transposed"), (b, "b_transposed")]
            .iter()
            .all(|&(conjugated, transposed)| !conjugated || flag(params, transposed));
        let is_one_order = by_columns("a") == by_columns("d") && by_columns("b") == by_columns("d");
        Invalid::unless(
            types.is_complex() && is_transposed && is_one_order,
            "a conjugated matrix must be complex, transposed and in the order of the others",
        )?;
    }
    Ok([a, b])
}

fn layout(
    params: &Params,
    types: &Types,
    matrix: &str,
    dtype: Dtype,
    [rows, columns]: [u32; 2],
) -> Result<Layout, Invalid> {
    let knob = |name: &str| params.int::<u32>(&format!("{matrix}_{name}"));
    let order = order(params, matrix);
    let (inner, outer) = if order == Order::RowMajor { (columns, rows) } else { (rows, columns) };
    let too_large = || Invalid("a matrix has 2^31 elements or more".into());
    let ld = inner.checked_add(knob("pad")?).ok_or_else(too_large)?;
    let batch_stride = if params.int("batch") == Ok(1) || flag(params, &format!("{matrix}_shared"))
    {
        0
    } else {
        let gap = knob("gap")?;
        ld.checked_mul(outer).and_then(|packed| packed.checked_add(gap)).ok_or_else(too_large)?
    };
    let (batch_stride, offset) = if flag(params, "pointer_arrays") {
        // The library cannot see how the addresses in an array are aligned, so they are as well as can be.
        (batch_stride.checked_next_multiple_of(256 / dtype.bytes()).ok_or_else(too_large)?, 0)
    } else {
        (batch_stride, knob("offset")?)
    };
    Invalid::unless(
        (inner | ld | batch_stride | offset).is_multiple_of(types.granule(dtype)),
        "fp8 matrices must go by 16 bytes, and int8 ones by 4 elements",
    )?;
    Ok(Layout { dtype, order, ld, batch_stride, offset })
}

pub fn of(params: &Params) -> Result<Problem, Invalid> {
    let types = Types::of(params)?;
    let (m, n, k) = (params.int("m")?, params.int("n")?, params.int("k")?);
    let (alpha, beta) = (params.int("alpha")?, params.int("beta")?);
    let d = layout(params, &types, "d", types.d, [m, n])?;
    let c = match params.name("c")? {
        "separate" => Addend::Separate(layout(params, &types, "c", types.c, [m, n])?),
        "in-place" => Addend::InPlace,
        _ => Addend::None,
    };
    Invalid::unless(
        types.c == types.d || matches!(c, Addend::Separate(_)),
        "an fp8 output needs a separate C",
    )?;
    Invalid::unless(
        types.d != Dtype::I32 || (alpha == 1 && matches!(beta, 0 | 1)),
        "with an int32 output, alpha and beta are 0 or 1",
    )?;
    let epilogue = params.name("epilogue")?;
    Invalid::unless(
        epilogue == "none"
            || (types.a != Dtype::I8 && !types.is_complex() && d.order == Order::ColumnMajor),
        "an epilogue needs real floating-point inputs and a column-major output",
    )?;
    conjugated(params, &types)?;
    let extras = extras::of(params, &types)?;
    Invalid::unless(
        !flag(params, "pointer_arrays")
            || (params.int("batch") != Ok(1) && epilogue == "none" && extras.is_none()),
        "arrays of pointers need a batch, and go with no epilogue, scales or amax",
    )?;
    Ok(Problem {
        m,
        n,
        k,
        batch: params.int("batch")?,
        a: layout(params, &types, "a", types.a, [m, k])?,
        b: layout(params, &types, "b", types.b, [k, n])?,
        c,
        d,
        bias: epilogue.ends_with("bias").then(|| types.bias()),
        alpha,
        beta,
        relu: epilogue.starts_with("relu"),
        exact_limit: types.exact_limit(),
        extras,
    })
}

#[cfg(test)]
mod tests {
    use super::super::{KNOBS, spelled_out};
    use super::*;
    use crate::workload::Domain;

    fn typed(input: &str, output: &str, compute: &str) -> Params {
        let cube = ["m", "n", "k"].iter().fold(Params::default(), |it, side| it.with(side, 64_u32));
        cube.with("input", input).with("output", output).with("compute", compute)
    }

    #[test]
    fn the_limit_is_that_of_the_narrowest_type_that_any_reduction_could_use() {
        for (input, output, compute, limit) in [
            ("fp16", "fp32", "32f", 1 << 22),
            ("fp16", "fp16", "32f", 2048),
            ("fp16", "fp16", "16f", 2048),
            ("bf16", "bf16", "32f", 256),
            ("e4m3", "fp32", "32f", 2048),
            ("e4m3", "e4m3", "32f", 16),
            ("int8", "int8", "32i", 126),
        ] {
            let params = typed(input, output, compute).with("c", "separate");
            assert_eq!(
                spelled_out(&params).unwrap().0.problem().unwrap().exact_limit,
                limit,
                "{params}"
            );
        }
    }

    #[test]
    fn what_the_library_does_not_document_is_never_called() {
        for (params, rule) in [
            (typed("bf16", "fp16", "32f"), "documents no matmul"),
            (typed("fp16", "fp32", "16f"), "documents no matmul"),
            (typed("e4m3", "bf16", "32f").with("a_pad", 8_u32), "16 bytes"),
            (typed("e4m3", "e4m3", "32f"), "separate C"),
            (typed("int8", "int32", "32i").with("alpha", 2_u32), "0 or 1"),
            (typed("int8", "int8", "32i").with("epilogue", "relu"), "epilogue"),
            (typed("complex-fp32", "complex-fp32", "32f").with("epilogue", "bias"), "epilogue"),
            (typed("complex-fp64", "complex-fp64", "64f").with("conjugated", "a"), "transposed"),
            (typed("fp16", "fp16", "32f").with("scales", "outer-vectors"), "fp8 inputs"),
            (typed("e4m3", "bf16", "32f").with("scales", "vec128").with("n", 6_u32), "by 4"),
            (typed("e4m3", "bf16", "32f").with("amax", "d"), "amax"),
            (typed("fp16", "fp16", "32f").with("pointer_arrays", 1_u32), "need a batch"),
            (
                typed("fp16", "fp16", "32f").with("epilogue", "bias").with("d_order", "row"),
                "epilogue",
            ),
        ] {
            let error = spelled_out(&params).unwrap_err().0;
            assert!(error.contains(rule), "{params}: {error}");
        }
    }

    #[test]
    fn sizes_at_their_limits_are_refused_without_overflow() {
        let mut params = Params::default();
        for knob in KNOBS {
            if let Domain::Size { max, .. } = knob.domain {
                params = params.with(knob.name, max);
                assert!(spelled_out(&params).is_err(), "{params}");
            }
        }
    }
}
