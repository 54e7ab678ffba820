//! The findings of generated kernels, library calls and captured launches, which a worker runs.

pub mod captured;
pub mod investigate;
pub mod ledger;
pub mod replay;
mod repro_runner;
mod reproduce;
mod reproduce_capture;
mod retuning;
mod shipped;
pub mod sides;
mod unforced;
mod workarounds;
