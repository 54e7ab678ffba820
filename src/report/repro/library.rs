//! A call of cuBLASLt, spelled out for `templates/repro/cublaslt.cu.j2`.

use anyhow::bail;
use serde_json::{Value, json};

use super::c_type;
use crate::recipe::{Algorithm, Attribute, Buffer, LtMatmul, Recipe};

fn attributes(attributes: &[Attribute]) -> Vec<Value> {
    let spelled = |set: &Attribute| {
        let value = set.symbol.map_or(json!(set.value), |symbol| json!(symbol));
        json!({ "key": set.key.name, "type": set.c_type, "value": value })
    };
    attributes.iter().map(spelled).collect()
}

pub fn call(call: &LtMatmul, recipe: &Recipe) -> anyhow::Result<Value> {
    let problem = recipe.problem()?;
    let (rank, pinned) = match call.algorithm {
        Algorithm::Heuristic(rank) => (Some(rank), None),
        Algorithm::Pinned(config) => {
            (None, Some(json!({ "id": config.id, "attributes": attributes(&config.attributes()) })))
        }
        _ => bail!("the case does not say which algorithm the library chose"),
    };
    let layouts =
        ["a", "b", "c", "d"].into_iter().zip(call.layouts(problem)).map(|(name, layout)| {
            json!({
                "name": name,
                "type": layout.dtype.name,
                "sides": [layout.rows, layout.cols, layout.ld],
                "attributes": attributes(&layout.attributes),
            })
        });
    // The bias is an argument of every call.
    let pointers = LtMatmul::pointed_to(problem).filter(|(buffer, _)| *buffer != Buffer::Bias).map(
        |(buffer, key)| {
            let is_output = Buffer::OUTPUTS.contains(&buffer);
            json!({ "name": buffer.name(), "key": key.name, "is_output": is_output })
        },
    );
    let workspace = recipe.scratch.first().map_or(0, |scratch| scratch.bytes);
    let scale = call.scale_type(problem);
    Ok(json!({
        "compute": call.compute.cuda().name,
        "scale": scale.cuda().name,
        "scale_type": c_type(scale),
        "operation": attributes(&call.operation(problem)),
        "pointers": pointers.collect::<Vec<_>>(),
        "pointer_arrays": call.pointer_arrays,
        "layouts": layouts.collect::<Vec<_>>(),
        "preferences": attributes(&call.preferences(problem, workspace)),
        "workspace": workspace,
        "rank": rank,
        "ranks": Algorithm::RANKS,
        "allow_split_k": call.allow_split_k,
        "pinned": pinned,
    }))
}
