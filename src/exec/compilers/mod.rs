//! Rewrites the kernels that a program compiles as it runs, with Triton or NVRTC.
//!
//! The program always gets the original, so no cache of its own can come to hold a rewritten kernel.
//! The rewritten twins wait in the [`stash`], and `standin/modules.c` swaps in the one that the run
//! wants as the original is loaded.

mod choice;
mod job;
mod stash;
#[cfg(test)]
mod tests;
mod warnings;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, fs};

use anyhow::{Context, Result};

pub use choice::{Module, choosing, modules_loaded};
pub use stash::stand_in;
use stash::{Stash, Tools};

use super::parts::{Part, Variables};
use crate::toolkit::Toolkit;
use crate::toolkit::ptxas::TRACE_VARIABLE;

const PRELOADED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libstressd-nvrtc.so"));
const PRELOADED_NAME: &str = "libstressd-nvrtc.so";
const WARNINGS: &str = "warnings";
/// A hit in one of the user's caches would skip the compiler, so the command gets others. The
/// driver's would keep rewritten PTX. Each goes with the part that sees its compiles.
const CACHES: [(&str, Part); 5] = [
    ("TRITON_CACHE_DIR", Part::Triton),
    ("TORCHINDUCTOR_CACHE_DIR", Part::Triton),
    ("PYTORCH_KERNEL_CACHE_PATH", Part::Nvrtc),
    ("CUPY_CACHE_DIR", Part::Nvrtc),
    ("CUDA_CACHE_PATH", Part::Shim),
];

/// The compilers that a command is given, for all of its runs.
pub struct Compilers {
    /// The hunt's own.
    folder: PathBuf,
    tools: Tools,
    stash: Stash,
}

impl Compilers {
    /// `folder` must last for all of the command's runs.
    pub fn install(folder: &Path, toolkit: &Toolkit) -> Result<Compilers> {
        Compilers::with(folder, Tools::find(toolkit, &env::current_exe()?))
    }

    fn with(folder: &Path, tools: Tools) -> Result<Compilers> {
        let folder = std::path::absolute(folder)?;
        let failed = || format!("cannot write to {}", folder.display());
        fs::create_dir_all(folder.join(WARNINGS)).with_context(failed)?;
        fs::write(folder.join(PRELOADED_NAME), PRELOADED).with_context(failed)?;
        let stash = open(&folder, &tools).with_context(failed)?;
        let compilers = Compilers { folder, tools, stash };
        if compilers.preloaded().is_none() {
            let why =
                "NVRTC's cubins cannot be stalled while TMPDIR has a space or a colon in it\n";
            warnings::add_to(&compilers.folder.join(WARNINGS), why);
        }
        Ok(compilers)
    }

    /// From now on, kernels are built to record their waits.
    pub fn trace(&mut self, with_sites: bool) -> Result<()> {
        self.tools.trace = if with_sites { "1" } else { "waits" }.into();
        self.stash = open(&self.folder, &self.tools)?;
        Ok(())
    }

    /// `None` if the loader would split its path.
    fn preloaded(&self) -> Option<PathBuf> {
        let splits = |byte: &u8| b" :".contains(byte);
        let library = self.folder.join(PRELOADED_NAME);
        (!library.as_os_str().as_bytes().iter().any(splits)).then_some(library)
    }

    /// All the variables that this part of stressd needs, whichever other parts a run has.
    pub fn variables(&self, part: Part) -> Variables {
        let stash = ("STRESSD_STASH", self.stash.0.clone().into());
        let mut variables = match (part, self.preloaded()) {
            (Part::Shim, _) if self.tools.trace.is_empty() => vec![stash],
            // For a `stressd nvcc` that the command runs.
            (Part::Shim, _) => vec![stash, (TRACE_VARIABLE, self.tools.trace.clone().into())],
            (Part::Triton, _) => {
                let lines = ("TRITON_DISABLE_LINE_INFO", "0".into());
                self.stash.for_triton().into_iter().chain([lines]).collect()
            }
            (Part::Nvrtc, Some(library)) => vec![
                stash,
                appended("LD_PRELOAD", library.into()),
                // AddressSanitizer refuses to start behind any preloaded library.
                appended("ASAN_OPTIONS", "verify_asan_link_order=0".into()),
            ],
            (Part::Nvrtc, None) | (Part::Coredumps, _) => return Vec::new(),
        };
        variables.push((warnings::VARIABLE, self.folder.join(WARNINGS).into()));
        let caches = CACHES.into_iter().filter(|(_, owner)| *owner == part);
        variables.extend(caches.map(|(name, _)| (name, cache_in(&self.stash, name).into())));
        variables
    }

    /// When a module was last compiled or rewritten.
    pub fn last_compile(&self) -> Option<SystemTime> {
        fs::metadata(&self.stash.0).and_then(|stash| stash.modified()).ok()
    }

    /// What the user must know of the command's runs so far, and of each module that they loaded,
    /// with sites or without.
    pub fn warnings(&self, _modules: &[Module]) -> BTreeSet<String> {
        warnings::read(&self.folder.join(WARNINGS))
    }
}

fn cache_in(stash: &Stash, variable: &str) -> PathBuf {
    stash.0.join(variable.to_lowercase())
}

fn open(folder: &Path, tools: &Tools) -> std::io::Result<Stash> {
    let stash = Stash(tempfile::tempdir_in(folder)?.keep());
    stash.install(tools)?;
    CACHES.iter().try_for_each(|(name, _)| fs::create_dir_all(cache_in(&stash, name)))?;
    Ok(stash)
}

fn appended(variable: &'static str, item: OsString) -> (&'static str, OsString) {
    let before = env::var_os(variable).filter(|before| !before.is_empty());
    (variable, before.into_iter().chain([item]).collect::<Vec<_>>().join(":".as_ref()))
}
