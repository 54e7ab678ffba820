//! The stalls of a closed kernel, spelled out for `templates/repro/closed.cu.j2`. The reproducer has the
//! very code that the worker has, so that its timing is the same.

use anyhow::Context;
use serde_json::{Value, json};

use super::Repro;
use crate::abi::mailbox::MAILBOX_BYTES;
use crate::abi::sanitizer::{CALLS_FILE, CLOSED_STATE_BYTES, defines, number_of};
use crate::case::{Plan, Stall};
use crate::workload::Sources;

const SUBSCRIBER: &str = include_str!("../../../shim/sanitizer.h");

pub fn nvcc_arguments(arch: &str) -> Vec<String> {
    let line =
        format!("-cubin --compile-as-tools-patch -arch={arch} -DCALLS repro.cu -o calls.cubin");
    line.split(' ').map(String::from).collect()
}

/// `None` unless the case stalls a closed kernel.
pub fn stalls(repro: &Repro) -> anyhow::Result<Option<Value>> {
    let plan = &repro.case.plan;
    let Some(kernel) = plan.closed_kernel() else { return Ok(None) };
    let spelled = |stall: &Stall| {
        let site =
            number_of(&stall.site).context("a plan that stalls a closed kernel stalls no other")?;
        anyhow::Ok(json!({ "text": stall.to_string(), "numbers": stall.at(site) }))
    };
    Ok(Some(json!({
        "kernel": kernel,
        "stalls": plan.stalls.iter().map(spelled).collect::<Result<Vec<_>, _>>()?,
        "rows": Plan::rows_for_any_grid(&plan.stalls),
        "nvcc": nvcc_arguments(&repro.device.arch()).join(" "),
        "defines": defines(),
        "state_bytes": CLOSED_STATE_BYTES,
        "mailbox_bytes": MAILBOX_BYTES,
        "calls": Sources::default().get(CALLS_FILE),
        "subscriber": SUBSCRIBER,
    })))
}
