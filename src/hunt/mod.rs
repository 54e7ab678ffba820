//! The hunts: among generated `workloads`, in a user's `command`, and in `captures` of its launches.

pub mod captures;
pub mod command;
mod coverage;
pub mod summary;
pub mod workloads;
pub mod your_calls;

pub use summary::{GpuSummary, LogSummary, Summary};

/// Small enough to survive a JSON reader that has only doubles.
pub fn fresh_seed() -> u64 {
    fastrand::u32(..).into()
}
