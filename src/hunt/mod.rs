//! The two hunts: among generated `workloads`, and in a user's `command`.

pub mod command;
pub mod summary;
pub mod workloads;

pub use summary::{GpuSummary, LogSummary, Summary};

/// Small enough to survive a JSON reader that has only doubles.
pub fn fresh_seed() -> u64 {
    fastrand::u32(..).into()
}
