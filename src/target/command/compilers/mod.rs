//! Rewrites the kernels that a program compiles as it runs, with Triton or NVRTC.
//!
//! The program always gets the original, so no cache of its own can come to hold a rewritten kernel.
//! The instrumented builds wait in the [`stash`], and `shim/modules.c` swaps in the one that the run
//! wants as the original is loaded. Modules that come as machine code go to [`patching`] in the same way.

mod caches;
mod choice;
mod job;
mod patching;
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
use regex::Regex;

use caches::Caches;
pub use choice::{LoadedModule, choosing, modules_loaded, replace_module};
use stash::RewriteTools;
pub use stash::run_as_wrapper;

use super::keeper::Variables;
use crate::cancel::Cancel;
use crate::case::Part;
use crate::toolkit::ptxas::TRACE_VARIABLE;
use crate::toolkit::{Toolkit, cache_dir, prune_cache_at};

const PRELOADED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libstressd-nvrtc.so"));
const PRELOADED_NAME: &str = "libstressd-nvrtc.so";
const WARNINGS: &str = "warnings";

/// The compilers that a command is given, for all of its runs.
pub struct Compilers {
    /// The hunt's own.
    folder: PathBuf,
    tools: RewriteTools,
    caches: Caches,
    /// The folder of the patched modules, if any are to be patched.
    patched: Option<PathBuf>,
    /// When the stash had last changed as this hunt began.
    found_at: Option<SystemTime>,
    /// It comes after `caches`, which must be released before it prunes.
    cache: Option<Cache>,
}

/// stressd's cache folder, which is brought within its quota when the hunt is over.
struct Cache {
    folder: PathBuf,
    quota_mib: u32,
}

impl Drop for Cache {
    fn drop(&mut self) {
        if let Err(error) = prune_cache_at(&self.folder, u64::from(self.quota_mib) << 20) {
            tracing::debug!("{error:#}");
        }
    }
}

impl Compilers {
    /// `folder` must last for all of the command's runs. What they compile is kept for later hunts,
    /// within the cache's quota.
    pub fn install(folder: &Path, toolkit: &Toolkit, quota_mib: u32) -> Result<Compilers> {
        let cache = cache_dir().ok().and_then(|cache| cache.canonicalize().ok());
        let cache = cache.map(|folder| Cache { folder, quota_mib });
        Compilers::with(folder, RewriteTools::find(toolkit, &env::current_exe()?), cache)
    }

    fn with(folder: &Path, tools: RewriteTools, cache: Option<Cache>) -> Result<Compilers> {
        let folder = std::path::absolute(folder)?;
        let failed = || format!("cannot write to {}", folder.display());
        fs::create_dir_all(folder.join(WARNINGS)).with_context(failed)?;
        fs::write(folder.join(PRELOADED_NAME), PRELOADED).with_context(failed)?;
        let kept_in = cache.as_ref().map(|cache| &*cache.folder);
        let caches = Caches::open(kept_in, &folder, &tools).with_context(failed)?;
        let (found_at, patched) = (changed_at(&caches), None);
        let compilers = Compilers { found_at, folder, tools, caches, patched, cache };
        if compilers.preloaded().is_none() {
            let why = "NVRTC's cubins cannot be stalled while TMPDIR has a space or a colon in \
                it: set it to another folder\n";
            warnings::add_to(&compilers.folder.join(WARNINGS), why);
        }
        Ok(compilers)
    }

    /// From now on, machine code is patched on GPUs of these compute capabilities.
    pub fn patch(
        &mut self,
        toolkit: &Toolkit,
        capabilities: &[u32],
        wanted: Option<&Regex>,
        cancel: &Cancel,
    ) -> Result<()> {
        let folder = self.folder.join("patched");
        patching::install(&folder, self.tools.stressd(), toolkit, capabilities, wanted, cancel)?;
        self.patched = Some(folder);
        Ok(())
    }

    pub fn patched_cubins_with(&self, kernel: &str) -> Vec<PathBuf> {
        self.patched.iter().flat_map(|folder| patching::cubins_with(folder, kernel)).collect()
    }

    /// From now on, kernels are built to record their waits.
    pub fn trace(&mut self, with_sites: bool) -> Result<()> {
        self.tools.trace = if with_sites { "1" } else { "waits" }.into();
        let kept_in = self.cache.as_ref().map(|cache| &*cache.folder);
        self.caches = Caches::open(kept_in, &self.folder, &self.tools)?;
        self.found_at = changed_at(&self.caches);
        Ok(())
    }

    /// `None` if the loader would split its path.
    fn preloaded(&self) -> Option<PathBuf> {
        let splits = |byte: &u8| b" :".contains(byte);
        let library = self.folder.join(PRELOADED_NAME);
        (!library.as_os_str().as_bytes().iter().any(splits)).then_some(library)
    }

    /// All the variables that this part of stressd needs, whichever other parts a run has. Ask
    /// anew for each run, since that also readies the caches which they name.
    pub fn variables(&self, part: Part) -> Variables {
        if part == Part::Nvrtc {
            self.caches.remove_lone_cubins_of_nvrtc();
        }
        let stash = ("STRESSD_STASH", self.caches.stash.0.clone().into());
        let mut variables = match (part, self.preloaded()) {
            (Part::Shim, _) if self.tools.trace.is_empty() => vec![stash],
            // For a `stressd nvcc` that the command runs.
            (Part::Shim, _) => vec![stash, (TRACE_VARIABLE, self.tools.trace.clone().into())],
            (Part::Triton, _) => {
                let lines = ("TRITON_DISABLE_LINE_INFO", "0".into());
                self.caches.stash.for_triton().into_iter().chain([lines]).collect()
            }
            (Part::Nvrtc, Some(library)) => vec![
                stash,
                appended("LD_PRELOAD", library.into()),
                // AddressSanitizer refuses to start behind any preloaded library.
                appended("ASAN_OPTIONS", "verify_asan_link_order=0".into()),
            ],
            (Part::Nvrtc, None) | (Part::Coredumps | Part::Pytest, _) => return Vec::new(),
        };
        let patched = self.patched.as_ref().filter(|_| part == Part::Shim);
        variables.extend(patched.map(|folder| (patching::VARIABLE, folder.into())));
        variables.push((warnings::VARIABLE, self.folder.join(WARNINGS).into()));
        variables.extend(self.caches.variables(part));
        variables
    }

    /// When a module was last compiled or rewritten, by this hunt or by one that runs beside it.
    pub fn last_compile(&self) -> Option<SystemTime> {
        changed_at(&self.caches).filter(|&time| Some(time) != self.found_at)
    }

    /// What the user must know of the command's runs so far, and of each module that they loaded,
    /// with sites or without.
    pub fn warnings(&self) -> BTreeSet<String> {
        warnings::read(&self.folder.join(WARNINGS))
    }
}

fn changed_at(caches: &Caches) -> Option<SystemTime> {
    fs::metadata(&caches.stash.0).and_then(|stash| stash.modified()).ok()
}

fn appended(variable: &'static str, item: OsString) -> (&'static str, OsString) {
    let before = env::var_os(variable).filter(|before| !before.is_empty());
    (variable, before.into_iter().chain([item]).collect::<Vec<_>>().join(":".as_ref()))
}
