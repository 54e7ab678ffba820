//! The reproducer of a captured launch: a host program, which loads the kernel and its data from two files.

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::super::render::render;
use crate::abi::machine_code::MAILBOXES_AT;
use crate::abi::mailbox::{MAILBOX_BYTES, MAILBOX_FORCED, STATE_BYTES};
use crate::abi::slot::ROWS_AT;
use crate::abi::table::{NumberedFunction, SITE_BASE, table_symbol};
use crate::capture::{Capture, PAGE_BYTES, RegionPlace};
use crate::case::Stall;
use crate::finding::Finding;
use crate::verdict::FailureKind;
use crate::workload::Sources;

pub const CAPTURE_NVCC_ARGUMENTS: [&str; 6] =
    ["-std=c++17", "-O2", "repro.cu", "-ldl", "-o", "repro"];

pub struct CaptureRepro<'a> {
    pub finding: &'a Finding,
    pub stalls: &'a [Stall],
    pub capture: &'a Capture,
    pub functions: &'a [NumberedFunction],
    pub slot_words: usize,
    pub tolerance_percent: u32,
}

#[derive(Serialize)]
struct ReproRegion<'a> {
    start: u64,
    variable: Option<&'a str>,
    bytes: u64,
}

impl CaptureRepro<'_> {
    /// The text of `repro.cu`.
    pub fn source(&self) -> Result<String> {
        let CaptureRepro { finding, capture, functions, .. } = self;
        let region = |region: &'_ crate::capture::Region| {
            let (start, variable) = match &region.place {
                RegionPlace::Address(start) => (*start, None),
                RegionPlace::Variable(name) | RegionPlace::Constant(name) => {
                    (0, Some(name.as_str()))
                }
            };
            json!(ReproRegion { start, variable, bytes: region.bytes })
        };
        let sized = |ranges: Vec<std::ops::Range<u64>>| {
            Vec::from_iter(ranges.iter().map(|it| (it.start, it.end - it.start)))
        };
        let (reserved, backed) = capture.mappings();
        let values = json!({
            "title": finding.title(),
            "arguments": CAPTURE_NVCC_ARGUMENTS.join(" "),
            "gpu": finding.device.name,
            "stalls": Vec::from_iter(self.stalls.iter().map(ToString::to_string)),
            "rounding": Sources::default().get("rounding.cuh").map(|it| it.replace("#pragma once\n\n", "")),
            "kind": match finding.signature.kind {
                FailureKind::Hang => "HANG",
                FailureKind::Fault => "FAULT",
                FailureKind::WrongResult => "WRONG_RESULT",
            },
            "burst": finding.case().conditions.burst,
            "page_bytes": PAGE_BYTES,
            "tolerance_percent": self.tolerance_percent,
            "reserved": sized(reserved),
            "backed": sized(backed),
            "regions": Vec::from_iter(capture.regions.iter().map(region)),
            "launches": Vec::from_iter(capture.steps()),
            "tables": Vec::from_iter(functions.iter().map(|it| (table_symbol(&it.name), it.site_base))),
            "slot_words": self.slot_words,
            "state_bytes": STATE_BYTES,
            "rows_word": ROWS_AT / 4,
            "site_base_at": SITE_BASE,
            "mailbox_at": MAILBOXES_AT,
            "mailbox_bytes": MAILBOX_BYTES,
            "forced_word": MAILBOX_FORCED / 4,
        });
        render("repro/captured.cu", values)
    }
}
