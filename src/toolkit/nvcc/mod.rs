//! Lets the real nvcc drive a build, with stressd wrapping the steps that take PTX.
//!
//! nvcc's profile puts its own folder first on `PATH`. So a dry run tells what the profile sets,
//! and the build runs with those variables, a folder of wrappers before them, and no profile.

mod dry_run;
mod fatbin;
mod kept;
mod native;
mod source;
mod steps;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, iter};

use anyhow::Result;

use dry_run::NvccDryRun;
pub use source::{ModuleSource, Rebuild};
pub use steps::run_as_wrapper;

use crate::error::CannotRun;

/// Tells the wrappers their folder, where `real/` links to the tools that they wrap.
const FOLDER: &str = "STRESSD_NVCC_FOLDER";
/// Files in that folder: the build compiles kernels, and a wrapper has run.
const HAS_KERNELS: &str = "has-kernels";
const STOOD_IN: &str = "stood-in";

/// The command that builds what `nvcc arguments` would. `folder` must outlast it.
pub fn command(
    nvcc: &dyn Fn() -> Result<Command, CannotRun>,
    arguments: &[OsString],
    folder: &Path,
) -> Result<Command> {
    // ccache knows nothing of this stressd or of STRESSD_TRACE, and would give an object of another.
    let nvcc = || {
        nvcc().map(|mut nvcc| {
            nvcc.env("CCACHE_DISABLE", "1").env_remove("CCACHE_NODISABLE");
            nvcc
        })
    };
    let mut build = nvcc()?;
    let printed = nvcc()?.arg("--dryrun").args(arguments).stdin(Stdio::null()).output();
    let printed = printed.map_err(|error| {
        CannotRun(format!("cannot start {}: {error}", build.get_program().display()))
    })?;
    let dry_run = NvccDryRun::parse(&printed.stderr);
    if ["-olto", "-lto", "-dlto"].iter().any(|option| dry_run.passes(option)) {
        warn("kernels that are linked with -dlto are not rewritten, and cannot be stalled");
    }
    let is_dry = arguments.iter().any(|word| word == "--dryrun" || word == "-dryrun");
    let names_source = arguments.iter().any(|word| word.as_encoded_bytes().ends_with(b".cu"));
    let is_hidden = dry_run.steps.is_empty() && names_source;
    if !is_dry && (dry_run.runs("cicc") || dry_run.runs("ptxas") || is_hidden) {
        fs::write(folder.join(HAS_KERNELS), "")?;
    }
    // If no step takes PTX, it is the build's result. A ptxas with no output only checks it.
    let takes_ptx =
        dry_run.runs("fatbinary") || dry_run.steps_of("ptxas").any(|step| step.contains(" -o "));
    if printed.status.success() && (takes_ptx || dry_run.runs("cicc")) {
        let mut wrapped = if takes_ptx { vec!["ptxas", "fatbinary"] } else { Vec::new() };
        wrapped.extend(dry_run.runs("cicc").then_some("cicc"));
        let bin = install(&wrapped, &dry_run, folder)?;
        let path = env::join_paths(iter::once(bin.clone()).chain(dry_run.folders("PATH")))?;
        build.envs(&dry_run.variables).env("PATH", path).env(FOLDER, folder);
        if wrapped.contains(&"cicc") {
            build.env("CICC_PATH", bin);
        }
        build.arg("--dont-use-profile");
        if let Some(libdevice) = dry_run.folders("NVVMIR_LIBRARY_DIR").first() {
            build.arg("--libdevice-directory").arg(libdevice);
        }
        // -G has line information already, and nvcc warns of the two together.
        if !dry_run.passes("--debug_mode") && !dry_run.passes("--dont-merge-basicblocks") {
            build.arg("-lineinfo");
        }
        native::spell_out(&mut build, arguments, &dry_run);
    } else {
        build.args(arguments);
    }
    Ok(build)
}

/// After a build that has succeeded. Something between stressd and ptxas may have gone its own way.
pub fn warn_if_passed_by(folder: &Path) {
    if folder.join(HAS_KERNELS).exists() && !folder.join(STOOD_IN).exists() {
        warn(
            "this build added no sites, since nvcc did not run stressd's steps: name the real nvcc \
             and not a cache or a wrapper, and keep -arch=native out of options files",
        );
    }
}

fn install(wrapped: &[&str], dry_run: &NvccDryRun, folder: &Path) -> Result<PathBuf> {
    let (bin, real) = (folder.join("bin"), folder.join("real"));
    fs::create_dir(&bin)?;
    fs::create_dir(&real)?;
    let searched = [dry_run.folders("CICC_PATH"), dry_run.folders("PATH")].concat();
    for &tool in wrapped.iter().chain((!wrapped.contains(&"ptxas")).then_some(&"ptxas")) {
        let found = searched.iter().map(|folder| folder.join(tool)).find(|path| path.is_file());
        let found = found.ok_or_else(|| CannotRun(format!("this nvcc has no {tool}")))?;
        symlink(std::path::absolute(found)?, real.join(tool))?;
    }
    for tool in wrapped {
        symlink(env::current_exe()?, bin.join(tool))?;
    }
    Ok(bin)
}

fn warn(message: &str) {
    let _ = writeln!(io::stderr(), "stressd: warning: {message}");
}
