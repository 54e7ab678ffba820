//! Hunts in a user's own program. `runner` runs the command once under a plan, through the driver's
//! stand-in; `hunt`, `diagnose`, `investigate`, `replay` and `measure` decide which runs to make.

pub mod compilers;
mod controls;
mod diagnose;
mod findings;
mod first_controls;
mod hunt;
mod investigate;
mod judge;
mod keeper;
mod kernels;
mod library_log;
mod loaded;
mod measure;
mod output;
mod patience;
mod process;
mod replay;
mod run;
mod runner;
mod store;
mod summary;
pub mod trust;
mod unstalled;
mod watch;
pub mod workload;

pub use hunt::Hunt;
pub use keeper::keep;
pub use measure::{Measurer, Traced};
pub use replay::replay;
pub use runner::Runner;
pub use watch::Limit;
