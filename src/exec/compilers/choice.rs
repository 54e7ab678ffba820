//! Tells the shim which build of each module to load in one run, and hears which modules it met.

use std::path::Path;

use anyhow::Result;

use crate::case::{Build, Builds};
use crate::exec::parts::Variables;

/// A module with sites that a run loaded, in whichever build.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Module {
    /// As in [`Builds::exceptions`].
    pub key: String,
    /// The symbols of its entries.
    pub kernels: Vec<String>,
    /// Those that stressd has of it and that differ from each other, the densest first.
    pub builds: Vec<Build>,
}

/// The variables of the run whose folder this is.
pub fn choosing(_builds: &Builds, _run_folder: &Path) -> Result<Variables> {
    Ok(Vec::new())
}

/// Each once, by its key.
pub fn modules_loaded(_run_folder: &Path) -> Vec<Module> {
    Vec::new()
}
