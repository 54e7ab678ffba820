//! `stressd exec` as its user meets it, on the fake driver of `tests/fixtures/exec`.

#[path = "../common/mod.rs"]
mod common;
#[path = "../fake_nvml/mod.rs"]
mod fake_nvml;

mod captures;
mod checks;
mod controls;
mod cut_short;
mod findings;
mod libraries;
mod machine;
mod paste;
mod processes;
mod pytest;
mod shim;
mod trace;
mod verdicts;
