//! Hunts in a user's own program. `runner` runs the command once under a plan, through the driver's
//! stand-in; `hunt`, `investigate`, `replay` and `measure` decide which runs to make.

pub mod compilers;
mod hunt;
mod investigate;
mod keeper;
mod kernels;
mod library_log;
mod loaded;
mod measure;
mod output;
mod parts;
mod patience;
mod process;
mod replay;
mod runner;
mod summary;
pub mod trust;
mod watch;
mod wire;
pub mod workload;

pub use hunt::Hunt;
pub use keeper::keep;
pub use measure::{Measurer, Traced};
pub use replay::replay;
pub use runner::Runner;
