//! Rewrites the kernels that a program compiles as it runs, with Triton or NVRTC.
//!
//! The program always gets the original, so no cache of its own can come to hold a rewritten kernel.
//! The rewritten twin waits in the *stash*, and `standin/modules.c` swaps it in as the original is
//! loaded. Under the original's key the stash has:
//!
//! - `KEY.twin`, which is empty if the original is to be used;
//! - `KEY.job`, from which a twin is made on the first load. See [`Job`].

mod choice;
mod job;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::SystemTime;
use std::{env, iter};

use anyhow::{Context, Result, bail};

pub use choice::{Module, choosing, modules_loaded};
use job::{Job, Load};

use super::parts::{Part, Variables};
use crate::toolkit::Toolkit;
use crate::toolkit::ptxas::{Gives, Ptxas, TRACE_VARIABLE};

const PRELOADED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libstressd-nvrtc.so"));
/// The names under which stressd is linked into the stash.
const REWRITE: &str = "stressd-rewrite";
const TRITON_PREFIX: &str = "stressd-triton-";
const TRITON_TOOLS: [(&str, &str); 2] =
    [("TRITON_PTXAS_PATH", "ptxas"), ("TRITON_PTXAS_BLACKWELL_PATH", "ptxas-blackwell")];
/// A hit in one of the user's caches would skip the compiler, so all of the runs share new ones.
/// The driver's would keep rewritten PTX.
const CACHES: [&str; 5] = [
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "CUDA_CACHE_PATH",
];

/// The compilers that a command is given, for all of its runs.
pub struct Compilers {
    stash: Stash,
    variables: Variables,
}

impl Compilers {
    /// `folder` must last for all of the command's runs.
    pub fn install(folder: &Path, toolkit: &Toolkit) -> Result<Compilers> {
        let stash = Stash(std::path::absolute(folder)?.join("stash"));
        let installed = stash.install(toolkit, &env::current_exe()?);
        let variables =
            installed.with_context(|| format!("cannot write to {}", folder.display()))?;
        Ok(Compilers { stash, variables })
    }

    /// From now on, kernels are built to record their waits.
    pub fn trace(&mut self, with_sites: bool) -> Result<()> {
        self.variables.push((TRACE_VARIABLE, if with_sites { "1" } else { "waits" }.into()));
        Ok(())
    }

    /// Those of the command's variables that belong to this part of stressd.
    pub fn variables(&self, part: Part) -> Variables {
        let part_of = |variable: &str| match variable {
            "LD_PRELOAD" | "ASAN_OPTIONS" | "PYTORCH_KERNEL_CACHE_PATH" | "CUPY_CACHE_DIR" => {
                Part::Nvrtc
            }
            _ if variable.starts_with("TRITON") || variable.starts_with("TORCH") => Part::Triton,
            _ => Part::Shim,
        };
        self.variables.iter().filter(|(variable, _)| part_of(variable) == part).cloned().collect()
    }

    /// When a module was last compiled or rewritten.
    pub fn last_compile(&self) -> Option<SystemTime> {
        fs::metadata(&self.stash.0).and_then(|stash| stash.modified()).ok()
    }

    /// What the user must know of the command's runs so far, and of these modules of theirs.
    pub fn warnings(&self, _modules: &[Module]) -> BTreeSet<String> {
        let warnings = fs::read_to_string(self.stash.0.join("../warnings")).unwrap_or_default();
        warnings.lines().map(Into::into).collect()
    }
}

/// Plays the part that `program` names. `None` if it is not one of the stash's links.
pub fn stand_in(program: &Path, arguments: &[OsString]) -> Option<Result<ExitStatus>> {
    let (stash, name) = (Stash(program.parent()?.into()), program.file_name()?.to_str()?);
    let done = match name.strip_prefix(TRITON_PREFIX) {
        Some(tool) => stash.assemble_for_triton(tool, arguments),
        None if name == REWRITE => stash.do_job(arguments),
        None => return None,
    };
    Some(done.map(|()| ExitStatus::default()))
}

struct Stash(PathBuf);

impl Stash {
    fn install(&self, toolkit: &Toolkit, stressd: &Path) -> Result<Vec<(&'static str, OsString)>> {
        fs::create_dir_all(&self.0)?;
        let mut variables = vec![
            ("STRESSD_STASH", self.0.clone().into()),
            ("TRITON_DISABLE_LINE_INFO", "0".into()),
        ];
        symlink(stressd, self.0.join(REWRITE))?;
        if let Ok(ptxas) = toolkit.ptxas() {
            symlink(&ptxas.path, self.0.join("toolkit-ptxas"))?;
        }
        for (variable, tool) in TRITON_TOOLS {
            if let Some(chosen) = env::var_os(variable).and_then(|name| which::which(name).ok()) {
                symlink(std::path::absolute(chosen)?, self.0.join(format!("chosen-{tool}")))?;
            }
            let link = self.0.join(format!("{TRITON_PREFIX}{tool}"));
            symlink(stressd, &link)?;
            variables.push((variable, link.into()));
        }
        for variable in CACHES {
            let cache = self.0.join(variable.to_lowercase());
            fs::create_dir(&cache)?;
            variables.push((variable, cache.into()));
        }
        let library = self.0.join("libstressd-nvrtc.so");
        fs::write(&library, PRELOADED)?;
        if library.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
            self.warn("NVRTC's cubins cannot be stalled while TMPDIR has a space or a colon in it");
        } else {
            variables.push(appended("LD_PRELOAD", library.into()));
            // AddressSanitizer refuses to start behind any preloaded library.
            variables.push(appended("ASAN_OPTIONS", "verify_asan_link_order=0".into()));
        }
        Ok(variables)
    }

    fn warn(&self, message: &str) {
        let file = File::options().append(true).create(true).open(self.0.join("../warnings"));
        // One write, since other processes append too.
        let _ = file.and_then(|mut file| file.write_all(format!("{message}\n").as_bytes()));
    }

    /// Another process may be loading the same module.
    fn put(&self, path: &Path, twin: &[u8]) -> Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        file.write_all(twin)?;
        file.persist(path.with_extension("twin"))?;
        Ok(())
    }

    /// The first of `preferred` that exists, or else the toolkit's. It prints the name that it is
    /// started by, so links are followed.
    fn ptxas(&self, preferred: impl IntoIterator<Item = PathBuf>) -> Result<PathBuf> {
        let mut all = preferred.into_iter().chain([self.0.join("toolkit-ptxas")]);
        all.find_map(|path| path.canonicalize().ok())
            .context("found no ptxas: run `stressd fetch-cuda`")
    }

    fn assemble_for_triton(&self, tool: &str, arguments: &[OsString]) -> Result<()> {
        let chosen = self.0.join(format!("chosen-{tool}"));
        let program = self.ptxas(iter::once(chosen).chain(of_calling_triton(tool)))?;
        let ptxas = Ptxas { program, options: arguments.into(), warn: &|text| self.warn(text) };
        ptxas.stand_in(Gives::Original, &|_, module| {
            let Some(module) = module else { return Ok(()) };
            let key = key_of_cubin(&fs::read(&module.original.cubin)?).context("a cut cubin")?;
            self.put(&self.0.join(format!("{key:016x}")), &fs::read(&module.assembled.cubin)?)
        })
    }

    /// The arguments are the job, `ptx` or `cubin`, the GPU's compute capability, the loader's limit
    /// on registers (either may be 0), and `link` or `load`.
    fn do_job(&self, arguments: &[OsString]) -> Result<()> {
        let [job, form, capability, registers, purpose] = arguments else {
            bail!("{REWRITE} is started only by stressd's own library");
        };
        let number = |word: &OsString| word.to_str()?.parse().ok().filter(|&number| number > 0);
        let load = Load {
            is_ptx: form == "ptx",
            capability: number(capability),
            registers: number(registers),
            links: purpose == "link",
        };
        let twin = self.twin(job.as_ref(), &load).unwrap_or_else(|error| {
            self.warn(&format!(
                "a module that was compiled at run time cannot be stalled: {error:#}"
            ));
            Vec::new()
        });
        self.put(job.as_ref(), &twin)
    }

    fn twin(&self, job: &Path, load: &Load) -> Result<Vec<u8>> {
        let fields = fs::read(job)?;
        let job = Job(&String::from_utf8_lossy(&fields));
        let original = job.fields('p').next().context("it has no PTX")?;
        let beside_nvrtc = job.fields('l').map(|it| Path::new(it).with_file_name("../bin/ptxas"));
        let program = self.ptxas(beside_nvrtc)?;
        let mut ptxas = Ptxas { program, options: Vec::new(), warn: &|text| self.warn(text) };
        let target =
            ptxas.target_on(load.capability.filter(|_| load.is_ptx).unwrap_or(0), original);
        ptxas.options.extend(job.ptxas_options(&target, load).into_iter().map(Into::into));
        Ok(match ptxas.rewrite_with(original, &|path| job.source(path)) {
            Some(module) if load.is_ptx => module.ptx.into(),
            Some(module) => fs::read(&module.assembled.cubin)?,
            None => Vec::new(),
        })
    }
}

fn appended(variable: &'static str, item: OsString) -> (&'static str, OsString) {
    let before = env::var_os(variable).filter(|before| !before.is_empty());
    (variable, before.into_iter().chain([item]).collect::<Vec<_>>().join(":".as_ref()))
}

/// Triton carries the ptxas that suits it, and the process that started this one has Triton mapped.
fn of_calling_triton(tool: &str) -> Option<PathBuf> {
    let maps = fs::read(format!("/proc/{}/maps", parent_id())).ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let line = maps.lines().find_map(|line| line.strip_suffix("/_C/libtriton.so"))?;
    Some(Path::new(&line[line.find('/')?..]).join("backends/nvidia/bin").join(tool))
}

/// As in `standin/stash.h`.
fn key_of_cubin(cubin: &[u8]) -> Option<u64> {
    let offset = |at: usize| Some(u64::from_le_bytes(*cubin.get(at..)?.first_chunk()?));
    let content = cubin.get(..offset(32)?.max(offset(40)?) as usize)?;
    let step = |key: u64, &byte: &u8| (key ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    Some(content.iter().fold(0xcbf2_9ce4_8422_2325, step))
}
