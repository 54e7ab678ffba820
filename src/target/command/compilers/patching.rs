//! Patches the modules that reach the driver as machine code. `shim/patching.c` is the other side.
//!
//! [`VARIABLE`] names a folder that lasts for one hunt. For the module with each key it has:
//!
//! - `KEY.a` and `KEY.s`, the cubins with all sites and with those at synchronisation, and an empty
//!   `KEY.u`. Each is made at the first load that wants it, and is written last.
//! - `KEY.listing`, if the module is patched.
//! - `KEY.ptx`, if it is a fat binary whose PTX the driver would compile.

use std::borrow::Cow;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail};
use regex::Regex;

use super::warnings;
use crate::abi::closed::is_closed_kernel;
use crate::abi::table::{Density, PREFIX};
use crate::cancel::Cancel;
use crate::case::{Build, is_wanted};
use crate::rewrite::sass::{Prologue, SassError, SassOptions, Survey, fatbin};
use crate::toolkit::listing::{ModuleListing, letter};
use crate::toolkit::{Toolkit, prologue_for, user_source};

pub const VARIABLE: &str = "STRESSD_PATCHED";
/// The name under which stressd is linked into the folder.
pub const PATCH: &str = "stressd-patch";
/// The pattern of `--kernel`.
const WANTED: &str = "wanted";

fn prologue_in(folder: &Path, capability: u32) -> PathBuf {
    folder.join(format!("prologue-{capability}.cubin"))
}

/// For GPUs of these compute capabilities, and for no others.
pub fn install(
    folder: &Path,
    stressd: &Path,
    toolkit: &Toolkit,
    capabilities: &[u32],
    wanted: Option<&Regex>,
    cancel: &Cancel,
) -> Result<()> {
    fs::create_dir(folder)?;
    std::os::unix::fs::symlink(stressd, folder.join(PATCH))?;
    for &capability in capabilities {
        fs::copy(prologue_for(toolkit, capability, cancel)?.1, prologue_in(folder, capability))?;
    }
    Ok(fs::write(folder.join(WANTED), wanted.map_or("", Regex::as_str))?)
}

/// The arguments are the file to write, whose extension is the build's letter, and the GPUs' compute
/// capability. The module comes on stdin, so that one of a closed library never reaches a disk.
pub fn do_job(folder: &Path, arguments: &[OsString]) -> Result<()> {
    let [output, capability] = arguments else {
        bail!("{PATCH} is started only by stressd's own library");
    };
    let (output, mut image) = (Path::new(output), Vec::new());
    let capability = capability.to_string_lossy().parse()?;
    io::stdin().read_to_end(&mut image)?;
    let patched = patch(folder, output, &image, capability).unwrap_or_else(|error| {
        // The summary says this of each kernel, or it has been rewritten as PTX.
        if !matches!(error.downcast_ref(), Some(SassError::Closed | SassError::RewrittenAlready)) {
            warnings::add(&format!("a module's machine code was not patched, since {error:#}\n"));
        }
        Vec::new()
    });
    put(output, &patched)
}

fn patch(folder: &Path, output: &Path, image: &[u8], capability: u32) -> Result<Vec<u8>> {
    let prologue = fs::read(prologue_in(folder, capability)).with_context(|| {
        format!("stressd has not checked the patch on a GPU of sm_{capability}")
    })?;
    let cubin = match fatbin::is_fatbin(image) {
        false => Cow::Borrowed(image),
        true => match fatbin::choose(&fatbin::fatbins(image)?.concat(), capability) {
            None => return Ok(Vec::new()),
            Some(packed) if packed.is_ptx() => {
                let ptx = packed.unpack()?;
                let ptx = String::from_utf8_lossy(&ptx);
                let mut heads =
                    ptx.lines().filter(|it| it.contains(".entry") || it.contains(".func"));
                if !ptx.contains(PREFIX)
                    && !heads.any(|head| head.split([' ', '\t', '(']).any(is_closed_kernel))
                {
                    put(&output.with_extension("ptx"), ptx.as_bytes())?;
                }
                return Ok(Vec::new());
            }
            Some(packed) => packed.unpack()?,
        },
    };
    let builds = [Build::AllSites, Build::SyncSites, Build::Untouched];
    let wanted = fs::read_to_string(folder.join(WANTED))?;
    let wanted = (!wanted.is_empty()).then(|| Regex::new(&wanted)).transpose()?;
    let here = env::current_dir().unwrap_or_default();
    let options = SassOptions {
        density: if is_of(Build::SyncSites, output) { Density::SyncOnly } else { Density::Full },
        is_wanted: &|symbol| is_wanted(wanted.as_ref(), symbol),
        source: &|path| user_source(&here, path),
    };
    let survey = Survey::of(&cubin, &options)?;
    let kernels = survey.functions.iter().filter(|it| it.is_entry).map(|it| it.symbol.clone());
    let listing = ModuleListing { builds: builds.into(), kernels: kernels.collect() };
    if listing.kernels.is_empty() {
        return Ok(Vec::new());
    }
    let patched = match is_of(Build::Untouched, output) {
        true => Vec::new(),
        false => survey.patch(&Prologue::of(&prologue)?)?,
    };
    put(&output.with_extension("listing"), listing.to_string().as_bytes())?;
    Ok(patched)
}

/// Those that have this kernel.
pub fn cubins_with(folder: &Path, kernel: &str) -> Vec<PathBuf> {
    let has_it = |cubin: &PathBuf| {
        let listing = fs::read_to_string(cubin.with_extension("listing")).unwrap_or_default();
        listing.lines().any(|line| line == kernel)
    };
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    files.filter(|file| is_of(Build::AllSites, file)).filter(has_it).collect()
}

fn is_of(build: Build, file: &Path) -> bool {
    file.extension().is_some_and(|extension| *extension == *letter(build).to_string())
}

/// Another process may be loading the same module.
fn put(path: &Path, content: &[u8]) -> Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    file.write_all(content)?;
    file.persist(path)?;
    Ok(())
}
