//! A finding as people read it: an explanation, reports, a reproducer and a bundle.
//!
//! A finding may come from another machine, so nothing here trusts its numbers or its text. All
//! text reaches a page or a program through `render`, which escapes it for that language.

mod bundle;
mod document;
#[cfg(test)]
pub mod examples;
mod explain;
mod figures;
mod junit;
mod paste;
mod render;
mod repro;
mod served;
mod stall_source;
mod trace;

pub use bundle::{BundledFile, Private, bundle};
pub use document::{Context, html, markdown};
pub use explain::leads::leads_in_brief;
pub use explain::program::to_paste;
pub use explain::{explain, parameters};
pub use junit::{Check, CheckVerdict, TestCase, TestResult, junit, junit_of};
pub use paste::{line_to_paste, slowed_by_line};
pub use render::one_line;
pub use repro::captured::{CAPTURE_NVCC_ARGUMENTS, CaptureRepro};
pub use repro::{
    PtxFallback, Repro, lost_contexts, nvcc_arguments, nvcc_arguments_for_calls, parse_hits,
    reproducer,
};
pub use served::Served;
pub use trace::{pressure_page, timeline_svg};
