//! Runs a user's command under a plan, through the shim, and judges the run. `runner` makes one run;
//! `first_controls`, `diagnose` and `measure` make the few that each of their questions takes.

pub mod compilers;
pub mod controls;
pub mod diagnose;
pub mod first_controls;
pub mod judge;
mod keeper;
pub mod kernels;
mod library_log;
pub mod loaded;
pub mod measure;
mod output;
mod process;
pub mod run;
pub mod runner;
pub mod watch;

pub use keeper::keep;
pub use measure::{Measurer, Traced};
pub use runner::Runner;
pub use watch::Limit;
