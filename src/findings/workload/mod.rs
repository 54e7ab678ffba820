//! The findings of generated kernels and library calls, which a worker runs.

pub mod investigate;
pub mod ledger;
pub mod replay;
mod reproduce;
mod unforced;
mod workarounds;
