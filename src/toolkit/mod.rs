//! NVIDIA's tools on this machine: finding them, and running them.

mod assemble;
mod cache;
mod command;
mod compile;
pub mod listing;
mod locate;
pub mod nvcc;
mod pair;
pub mod ptxas;
pub mod sanitizer;
pub mod shelf;
pub mod shim;
#[cfg(test)]
mod tests;
mod usage;
mod user_source;

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, fs, io};

use anyhow::Context;
use regex::Regex;
use sha2::{Digest, Sha256};

pub use cache::{prune_cache, prune_cache_at};
pub use command::{Finished, run_bounded, run_bounded_on};
pub use compile::{Compiled, Compiler, NvrtcJob, Rejected, prologue_for, run_tool};
use locate::{Installation, SearchRoots, library_version, numbers};
use pair::{Fit, MatchedPair, OLDEST};
pub use user_source::{MAX_SOURCE_BYTES, is_library, user_source};

use crate::error::CannotRun;

/// The major versions of CUDA that stressd works with, the newest first.
const MAJORS: [u32; 2] = [13, 12];
const COMPILER_PACKAGES: &str = "the wheels nvidia-cuda-nvrtc and nvidia-cuda-nvcc of one version \
                                 (their names end in -cu12 for CUDA 12)";
/// stressd runs on no GPU below this compute capability, so none has a say in the choice of tools.
const OLDEST_GPU: u32 = 80;
const VERSION_DEADLINE: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tool {
    pub path: PathBuf,
    pub version: String,
}

impl Tool {
    /// A cuBLASLt that the user named, with its version as far as its names tell.
    pub fn cublaslt_at(path: &Path) -> Tool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let major =
            name.split_once(".so.").and_then(|(_, version)| numbers(version).first().copied());
        let version =
            major.map_or("unknown".into(), |major| library_version(path, "nvidia_cublas", major));
        Tool { path: path.into(), version }
    }
}

/// Each tool is looked for when it is first asked for, and clones share the answer.
#[derive(Clone, Debug)]
pub struct Toolkit {
    machine: SearchRoots,
    configured: Option<PathBuf>,
    /// Those that the driver can run, the newest first.
    majors: Vec<u32>,
    places: Vec<Installation>,
    /// The compute capabilities that the compilers should know.
    gpus: BTreeSet<u32>,
    found: Arc<Found>,
}

#[derive(Debug, Default)]
struct Found {
    compiler: OnceLock<Option<MatchedPair>>,
    nvcc: OnceLock<Option<Tool>>,
    cuda_gdbs: OnceLock<Vec<Tool>>,
    cublaslt: OnceLock<Option<Tool>>,
}

impl Toolkit {
    /// `driver_cuda` is the CUDA version that the driver supports, such as 12040 for 12.4. With no
    /// driver the newest tools are taken. A configured folder is the only one searched.
    pub fn locate(configured: Option<&Path>, driver_cuda: Option<u32>) -> Toolkit {
        Toolkit::locate_on(SearchRoots::current(), configured, driver_cuda)
    }

    fn locate_on(
        machine: SearchRoots,
        configured: Option<&Path>,
        driver_cuda: Option<u32>,
    ) -> Toolkit {
        // Tools are started from other folders than this one.
        let configured = configured.map(|path| std::path::absolute(path).unwrap_or(path.into()));
        let runs = |major: &u32| driver_cuda.is_none_or(|cuda| *major <= cuda / 1000);
        Toolkit {
            places: configured.as_deref().map_or_else(|| machine.places(), Installation::under),
            majors: MAJORS.into_iter().filter(runs).collect(),
            machine,
            configured,
            gpus: BTreeSet::new(),
            found: Arc::default(),
        }
    }

    /// Prefers the tools that know GPUs of these compute capabilities.
    pub fn for_gpus(self, capabilities: impl IntoIterator<Item = u32>) -> Toolkit {
        let gpus = capabilities.into_iter().filter(|&it| it >= OLDEST_GPU).collect();
        Toolkit { gpus, found: Arc::default(), ..self }
    }

    /// Prefers the tools that know a target such as `sm_120a`, unless they are chosen for GPUs already.
    pub fn for_target(self, arch: &str) -> Toolkit {
        if self.gpus.is_empty() { self.for_gpus(numbers(arch)) } else { self }
    }

    /// It compiles stressd's own kernels, so one that cannot build them all is refused.
    pub fn nvrtc(&self) -> Result<&Tool, CannotRun> {
        let MatchedPair { nvrtc, fit, .. } = self.compiler()?;
        let [major, minor] = OLDEST;
        match fit {
            Fit::TooOld => Err(self
                .cannot_build(&format!("stressd's kernels, which need {major}.{minor} or newer"))),
            _ => Ok(nvrtc),
        }
    }

    /// Says that the compilers cannot build `what`, and how to get others.
    fn cannot_build(&self, what: &str) -> CannotRun {
        let refusal = self.compiler().map(|MatchedPair { nvrtc, .. }| {
            let advice = self.advice(COMPILER_PACKAGES);
            CannotRun(format!(
                "CUDA {} cannot build {what}, and there is none that can{advice}",
                nvrtc.version
            ))
        });
        refusal.unwrap_or_else(|none_found| none_found)
    }

    pub fn ptxas(&self) -> Result<&Tool, CannotRun> {
        Ok(&self.compiler()?.ptxas)
    }

    pub fn nvcc(&self) -> Result<&Tool, CannotRun> {
        let find = || self.beside_compiler(|place, major| program_of(place, "nvcc", major));
        let packages = "the wheel nvidia-cuda-nvcc (CUDA 13 only) or conda-forge's cuda-nvcc";
        self.found.nvcc.get_or_init(find).as_ref().ok_or_else(|| self.lacks("nvcc", packages))
    }

    pub fn cublaslt(&self) -> Result<&Tool, CannotRun> {
        let find = || {
            self.beside_compiler(|place, major| library(place, "cublasLt", "nvidia_cublas", major))
        };
        let packages = "the wheel nvidia-cublas (nvidia-cublas-cu12 for CUDA 12)";
        let found = self.found.cublaslt.get_or_init(find);
        found.as_ref().ok_or_else(|| self.lacks("cuBLASLt", packages))
    }

    pub fn cuda_gdb(&self) -> Result<&Tool, CannotRun> {
        self.all_cuda_gdbs().first().ok_or_else(|| {
            let advice = self.advice("conda-forge's cuda-gdb");
            CannotRun(format!("found no working cuda-gdb{advice}"))
        })
    }

    /// One of each version. Reading a dump needs no driver, so any will do; but an old cuda-gdb may
    /// not know a newer driver's dumps, so those of the newest major version come first, and then
    /// the others from the newest on.
    pub fn all_cuda_gdbs(&self) -> &[Tool] {
        self.found.cuda_gdbs.get_or_init(|| {
            let (mut paths, mut versions) = (HashSet::new(), HashSet::new());
            let distinct = self.places.iter().filter(|place| {
                paths.insert(place.program("cuda-gdb").and_then(|path| path.canonicalize().ok()))
            });
            let mut all: Vec<Tool> =
                distinct.filter_map(|place| program(place, "cuda-gdb")).collect();
            all.retain(|tool| versions.insert(tool.version.clone()));
            all.sort_by_key(|tool| Reverse(numbers(&tool.version).min(vec![MAJORS[0]])));
            all
        })
    }

    pub fn compute_sanitizer(&self) -> Result<PathBuf, CannotRun> {
        let found = self.places.iter().find_map(|place| place.program("compute-sanitizer"));
        found.ok_or_else(|| {
            CannotRun("found no compute-sanitizer: it comes with a CUDA toolkit".into())
        })
    }

    /// The one beside the compiler, or else the first that there is.
    pub fn sanitizer_api(&self) -> Result<PathBuf, CannotRun> {
        let beside = self.compiler().map(|pair| &pair.place);
        beside.into_iter().chain(&self.places).find_map(Installation::sanitizer_api).ok_or_else(
            || {
                let advice =
                    self.advice_with(" --sanitizer", "the wheel nvidia-cuda-sanitizer-api");
                CannotRun(format!("found no Sanitizer API (libsanitizer-public.so){advice}"))
            },
        )
    }

    /// An nvcc that links `-lcublasLt` to [`Toolkit::cublaslt`], if there is one, and whose
    /// programs find their libraries when they run.
    pub fn nvcc_command(&self) -> Result<Command, CannotRun> {
        let nvcc = &self.nvcc()?.path;
        let mut command = Command::new(nvcc);
        let own = lib_of_wheels(nvcc);
        let (mut link_from, mut run_from) = (Vec::new(), Vec::new());
        if let Ok(cublaslt) = self.cublaslt() {
            link_from.push(self.linkable(&cublaslt.path).map_err(|e| CannotRun(format!("{e:#}")))?);
            run_from.extend(cublaslt.path.parent().map(Path::to_path_buf));
        }
        // Variables, and not options: nvcc splits options at commas and hands them to a shell.
        for (variable, mut folders) in [("LIBRARY_PATH", link_from), ("LD_RUN_PATH", run_from)] {
            folders.extend(own.iter().cloned().chain(self.machine.folders(variable)));
            let list = env::join_paths(&folders).map_err(|_| {
                CannotRun(format!(
                    "cannot link from a folder with a colon in its name: {folders:?}"
                ))
            })?;
            command.env(variable, list);
        }
        Ok(command)
    }

    /// A folder where the linker finds cuBLASLt by its unversioned name, which the wheels lack.
    fn linkable(&self, cublaslt: &Path) -> anyhow::Result<PathBuf> {
        let key = hex::encode(&Sha256::digest(cublaslt.as_os_str().as_bytes())[..8]);
        let folder = cache_dir_on(&self.machine)?.join("links").join(key);
        let linked = fs::create_dir_all(&folder)
            .and_then(|()| std::os::unix::fs::symlink(cublaslt, folder.join("libcublasLt.so")));
        match linked {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                Err(error).with_context(|| format!("cannot write to {}", folder.display()))
            }
            _ => Ok(folder),
        }
    }

    fn compiler(&self) -> Result<&MatchedPair, CannotRun> {
        let find = || {
            let pairs = self
                .in_order()
                .filter_map(|(place, major)| MatchedPair::at(place, major, &self.gpus));
            MatchedPair::best(pairs)
        };
        let found = self.found.compiler.get_or_init(find);
        found.as_ref().ok_or_else(|| self.lacks("matching NVRTC and ptxas", COMPILER_PACKAGES))
    }

    /// Each place with each major version, the preferred first.
    fn in_order(&self) -> impl Iterator<Item = (&Installation, u32)> {
        self.majors.iter().flat_map(|&major| self.places.iter().map(move |place| (place, major)))
    }

    /// Keeps to the compiler's major version, so that a reproducer is built like the case it shows.
    fn beside_compiler(&self, find: impl Fn(&Installation, u32) -> Option<Tool>) -> Option<Tool> {
        match self.compiler() {
            Ok(MatchedPair { place, major, .. }) => {
                std::iter::once(place).chain(&self.places).find_map(|place| find(place, *major))
            }
            Err(_) => self.in_order().find_map(|(place, major)| find(place, major)),
        }
    }

    fn lacks(&self, what: &str, packages: &str) -> CannotRun {
        let in_use = self.found.compiler.get().and_then(Option::as_ref);
        let majors = in_use.map_or(self.majors.clone(), |compiler| vec![compiler.major]);
        let majors: Vec<String> = majors.iter().map(u32::to_string).collect();
        CannotRun(if majors.is_empty() {
            "the NVIDIA driver is too old for CUDA 12: install driver 525 or newer".into()
        } else {
            format!("found no {what} for CUDA {}{}", majors.join(" or "), self.advice(packages))
        })
    }

    fn advice(&self, packages: &str) -> String {
        self.advice_with("", packages)
    }

    /// `option` is what `fetch-cuda` needs to fetch them, after a space.
    fn advice_with(&self, option: &str, packages: &str) -> String {
        match &self.configured {
            Some(folder) => format!(
                " in the configured folder {}: name another, or install {packages} there",
                folder.display()
            ),
            None => format!(
                ": run scripts/fetch-cuda{option} or `stressd fetch-cuda{option}`, set CUDA_HOME \
                 to a CUDA toolkit, or install {packages}"
            ),
        }
    }
}

/// nvcc looks in `lib64`, and the wheels have `lib`.
pub fn lib_of_wheels(nvcc: &Path) -> Option<PathBuf> {
    let lib = nvcc.ancestors().nth(2)?.join("lib");
    lib.join("libcudart_static.a").is_file().then_some(lib)
}

fn library(place: &Installation, name: &str, wheel: &str, major: u32) -> Option<Tool> {
    let path = place.library(name, major)?;
    Some(Tool { version: library_version(&path, wheel, major), path })
}

/// A program that cannot tell its version is broken, and is passed over.
fn program(place: &Installation, name: &str) -> Option<Tool> {
    let path = place.program(name)?;
    let mut command = Command::new(&path);
    command.arg("--version");
    let printed = run_bounded(command, VERSION_DEADLINE, &|| false).ok()?.stdout;
    let pattern = Regex::new(r"(?:, V|cuda-gdb |Toolkit |(?m:^))([0-9]+(?:\.[0-9]+)+)").ok()?;
    Some(Tool { version: pattern.captures(&printed)?[1].to_owned(), path })
}

fn program_of(place: &Installation, name: &str, major: u32) -> Option<Tool> {
    program(place, name).filter(|tool| major_of(tool) == Some(major))
}

fn major_of(tool: &Tool) -> Option<u32> {
    numbers(&tool.version).first().copied()
}

/// stressd's cache folder, created if need be: systemd's `CACHE_DIRECTORY`, or else `stressd` in
/// the user's cache.
pub fn cache_dir() -> anyhow::Result<PathBuf> {
    cache_dir_on(&SearchRoots::current())
}

fn cache_dir_on(machine: &SearchRoots) -> anyhow::Result<PathBuf> {
    let advice = "set XDG_CACHE_HOME to a folder that stressd may write to";
    let folder = machine.caches().into_iter().next();
    let folder = folder.ok_or_else(|| CannotRun(format!("there is no cache folder: {advice}")))?;
    fs::create_dir_all(&folder).map_err(|error| {
        CannotRun(format!("cannot create {} ({error}): {advice}", folder.display()))
    })?;
    Ok(folder)
}
