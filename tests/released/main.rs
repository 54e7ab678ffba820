//! Holds stressd to what it has released: programs that were written against a release keep working,
//! and what was stored with it opens whole. Each folder of `tests/fixtures/releases` was made by that
//! release's binary, and never changes.

#[path = "../common/mod.rs"]
mod common;
#[path = "../fake_nvml/mod.rs"]
mod fake_nvml;
#[allow(dead_code, reason = "the tests of `exec` use the rest")]
#[path = "../exec/machine.rs"]
mod machine;
#[allow(dead_code, reason = "the tests of the daemon use the rest")]
#[path = "../daemon/service.rs"]
mod service;

mod exec;
mod interface;
mod stored;
