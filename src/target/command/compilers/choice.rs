//! Tells a command which build of each module to load in one run, and hears which modules it met.
//!
//! `shim/choice.h` is the other side, in the shim and in every program that `stressd nvcc` built.
//! [`VARIABLE`] names a folder, which has:
//!
//! - `wanted/usual` and `wanted/KEY`, each with the letter of a build;
//! - `replaced/KEY`, a fat binary that a program of `stressd nvcc` loads in place of any build;
//! - `loaded/KEY`, where the command leaves the [`ModuleListing`] of each module that it loads.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};

use crate::case::{Build, Builds};
use crate::target::command::keeper::Variables;
use crate::toolkit::listing::{ModuleListing, letter};

const VARIABLE: &str = "STRESSD_BUILDS_V1";
const FOLDER: &str = "builds";

/// A module with sites that a run loaded, in whichever build.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LoadedModule {
    /// As in [`Builds::exceptions`].
    pub key: String,
    /// The symbols of its entries.
    pub kernels: Vec<String>,
    /// Those that stressd has of it and that differ from each other, the densest first.
    pub builds: Vec<Build>,
}

/// The variables of the run whose folder this is. They belong to no `Part`: a program that
/// `stressd nvcc` built heeds them without the shim.
pub fn choosing(builds: &Builds, run_folder: &Path) -> Result<Variables> {
    let folder = std::path::absolute(run_folder)?.join(FOLDER);
    let write = || {
        fs::create_dir_all(folder.join("wanted"))?;
        fs::create_dir_all(folder.join("loaded"))?;
        // The keys of a stored finding could be any text, and no module has such a key.
        let exceptions = builds.exceptions.iter().map(|(key, build)| (key.as_str(), build));
        let mut all = exceptions.filter(|(key, _)| is_key(key)).chain([("usual", &builds.usual)]);
        all.try_for_each(|(name, &build)| {
            fs::write(folder.join("wanted").join(name), letter(build).to_string())
        })
    };
    write().with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(vec![(VARIABLE, folder.into())])
}

/// After [`choosing`], for the same run.
pub fn replace_module(key: &str, fatbin: &Path, run_folder: &Path) -> Result<()> {
    let folder = run_folder.join(FOLDER).join("replaced");
    let linked = fs::create_dir(&folder).and_then(|()| symlink(fatbin, folder.join(key)));
    linked.with_context(|| format!("cannot write to {}", folder.display()))
}

/// Each once, by its key.
pub fn modules_loaded(run_folder: &Path) -> Vec<LoadedModule> {
    let module = |entry: fs::DirEntry| {
        let key = entry.file_name().into_string().ok().filter(|key| is_key(key))?;
        let ModuleListing { builds, kernels } =
            ModuleListing::parse(&fs::read_to_string(entry.path()).ok()?)?;
        Some(LoadedModule { key, kernels: Vec::from_iter(kernels), builds: Vec::from_iter(builds) })
    };
    let entries = fs::read_dir(run_folder.join(FOLDER).join("loaded")).into_iter().flatten();
    let mut modules: Vec<LoadedModule> = entries.flatten().filter_map(module).collect();
    modules.sort();
    modules
}

fn is_key(text: &str) -> bool {
    text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
