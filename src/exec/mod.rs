//! Hunts in a user's own program. `runner` runs the command once under a plan, through the driver's
//! stand-in; `hunt`, `investigate` and `replay` decide which runs to make.

pub mod compilers;
mod hunt;
mod investigate;
mod keeper;
mod kernels;
mod library_log;
mod loaded;
mod output;
mod patience;
mod process;
mod replay;
mod runner;
mod summary;
pub mod trust;
mod watch;
mod wire;

pub use hunt::Hunt;
pub use keeper::keep;
pub use replay::replay;
pub use runner::Runner;
