//! Runs a user's command under a plan, through the shim, and judges the run. `runner` makes one run;
//! `first_controls`, `diagnose` and `measure` make the few that each of their questions takes.

pub mod capturing;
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

use std::path::Path;

pub use keeper::keep;
pub use measure::{Measurer, Traced};
pub use runner::Runner;
pub use watch::Limit;

use crate::case::Program;

/// Such as `python train.py`: the program's name and that of its script, with no folders.
pub fn names_of(Program { command, folder, .. }: &Program) -> String {
    let script = command.get(1).filter(|argument| {
        let is_source = [".py", ".sh", ".jl"].iter().any(|ending| argument.ends_with(ending));
        is_source && Path::new(folder).join(argument).is_file()
    });
    let paths = command.first().into_iter().chain(script);
    Vec::from_iter(paths.filter_map(|path| path.rsplit('/').next())).join(" ")
}
