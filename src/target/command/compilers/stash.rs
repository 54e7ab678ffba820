//! The stash: a folder that holds the instrumented builds of the modules that are compiled at run time.
//!
//! - `KEY.job` is what NVRTC, or the shim, knows of the original with this key. See [`RewriteJob`]. Its
//!   instrumented builds are made at its first load, under a name that the shim derives from the job and the load.
//!   Those of Triton's cubins are made as it compiles, and their name is the key.
//! - `NAME.a` and `NAME.s` are the builds with all sites and with those at synchronisation.
//! - `NAME.warnings` is for each hunt that loads the module.
//! - `NAME.listing` is written last. It is empty if there are no instrumented builds.
//!
//! All that decides what an instrumented build is lies in the folder too, so that no variable of a run can change it.

use std::cell::RefCell;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::symlink;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::{env, iter};

use anyhow::{Context, Result, bail};

use super::job::{Load, RewriteJob};
use super::{patching, warnings};
use crate::case::Build;
use crate::toolkit::Toolkit;
use crate::toolkit::listing::letter;
use crate::toolkit::ptxas::{Gives, InstrumentedModule, Ptxas, trace_asked_for, tracing_for};

/// The names under which stressd is linked into the stash.
const REWRITE: &str = "stressd-rewrite";
const TRITON_PREFIX: &str = "stressd-triton-";
const TRITON_TOOLS: [(&str, &str); 2] =
    [("TRITON_PTXAS_PATH", "ptxas"), ("TRITON_PTXAS_BLACKWELL_PATH", "ptxas-blackwell")];
const TOOLKIT_PTXAS: &str = "toolkit-ptxas";
const TRACE: &str = "trace";

/// What a stash's instrumented builds are made with.
pub struct RewriteTools {
    /// Each program, and the name of the link to it.
    pub links: Vec<(String, PathBuf)>,
    /// As the value of `STRESSD_TRACE`.
    pub trace: String,
}

impl RewriteTools {
    pub fn find(toolkit: &Toolkit, stressd: &Path) -> RewriteTools {
        let mut links = vec![(REWRITE.into(), stressd.into())];
        links.extend(toolkit.ptxas().map(|ptxas| (TOOLKIT_PTXAS.into(), ptxas.path.clone())));
        for (variable, tool) in TRITON_TOOLS {
            links.push((format!("{TRITON_PREFIX}{tool}"), stressd.into()));
            let chosen = env::var_os(variable).and_then(|name| which::which(name).ok());
            let chosen = chosen.and_then(|path| path.canonicalize().ok());
            links.extend(chosen.map(|path| (format!("chosen-{tool}"), path)));
        }
        RewriteTools { links, trace: trace_asked_for() }
    }

    pub fn stressd(&self) -> &Path {
        &self.links[0].1
    }
}

/// Plays the part that `program` names. `None` if it is not one of the stash's links.
pub fn run_as_wrapper(program: &Path, arguments: &[OsString]) -> Option<Result<ExitStatus>> {
    let (stash, name) = (Stash(program.parent()?.into()), program.file_name()?.to_str()?);
    let done = match name.strip_prefix(TRITON_PREFIX) {
        Some(tool) => stash.assemble_for_triton(tool, arguments),
        None if name == REWRITE => stash.do_job(arguments),
        None if name == patching::PATCH => patching::do_job(&stash.0, arguments),
        None => return None,
    };
    Some(done.map(|()| ExitStatus::default()))
}

pub struct Stash(pub PathBuf);

impl Stash {
    /// Another hunt may be doing the same, with the same tools.
    pub fn install(&self, tools: &RewriteTools) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        for (name, program) in &tools.links {
            match symlink(program, self.0.join(name)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                linked => linked?,
            }
        }
        self.put(&self.0.join(TRACE), tools.trace.as_bytes())
    }

    /// The variables that name Triton's ptxas.
    pub fn for_triton(&self) -> [(&'static str, OsString); 2] {
        let link = |tool| self.0.join(format!("{TRITON_PREFIX}{tool}")).into();
        TRITON_TOOLS.map(|(variable, tool)| (variable, link(tool)))
    }

    /// With no hunt in it. It removes what killed processes were writing, and the empty listings,
    /// since what kept a module from being rewritten may have passed.
    pub fn tidy(&self) {
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_empty = || entry.metadata().is_ok_and(|file| file.len() == 0);
            if name.starts_with(".tmp")
                || name.contains(".draft-")
                || name.ends_with(".listing") && is_empty()
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    /// One that was cut short as it was written is never loaded, and lacks nothing.
    pub fn lacks_builds_of(&self, cubin: &[u8]) -> bool {
        let is_known = |key| ["listing", "job"].iter().any(|it| self.file(key, it).exists());
        key_of_cubin(cubin).is_some_and(|key| !is_known(key))
    }

    fn file(&self, key: u64, extension: &str) -> PathBuf {
        self.0.join(format!("{key:016x}.{extension}"))
    }

    /// Another process may be loading the same module, and a hang may end with a reset of the machine.
    fn put(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        file.write_all(content)?;
        File::sync_data(file.as_file())?;
        file.persist(path)?;
        Ok(())
    }

    fn store(
        &self,
        listing: &Path,
        module: Option<&InstrumentedModule>,
        as_ptx: bool,
        warnings: &str,
    ) -> Result<()> {
        let builds = module.iter().flat_map(|module| module.builds());
        for (build, instrumented) in builds.filter(|(build, _)| *build != Build::Untouched) {
            let instrumented =
                fs::read(if as_ptx { &instrumented.ptx } else { &instrumented.cubin })?;
            self.put(&listing.with_extension(letter(build).to_string()), &instrumented)?;
        }
        let of_warnings = listing.with_extension("warnings");
        if !warnings.is_empty() || of_warnings.exists() {
            self.put(&of_warnings, warnings.as_bytes())?;
        }
        let listed = module.map(|module| module.listing().to_string());
        Ok(self.put(listing, listed.unwrap_or_default().as_bytes())?)
    }

    /// The first of `preferred` that exists, or else the toolkit's. It prints the name that it is
    /// started by, so links are followed.
    fn ptxas<'a>(
        &self,
        preferred: impl IntoIterator<Item = PathBuf>,
        warn: &'a dyn Fn(&str),
    ) -> Result<Ptxas<'a>> {
        let mut all = preferred.into_iter().chain([self.0.join(TOOLKIT_PTXAS)]);
        let program = all.find_map(|path| path.canonicalize().ok());
        let program = program.context("found no ptxas: run `stressd fetch-cuda`")?;
        let tracing = tracing_for(&fs::read_to_string(self.0.join(TRACE))?);
        Ok(Ptxas { program, options: Vec::new(), tracing, warn })
    }

    /// Triton gets its cubin, and so can cache it, only once the instrumented builds are stored.
    fn assemble_for_triton(&self, tool: &str, arguments: &[OsString]) -> Result<()> {
        let said = RefCell::new(String::new());
        let warn = |text: &str| *said.borrow_mut() += &format!("{text}\n");
        let chosen = self.0.join(format!("chosen-{tool}"));
        let mut ptxas = self.ptxas(iter::once(chosen).chain(of_calling_triton(tool)), &warn)?;
        ptxas.options = arguments.into();
        ptxas.wrap(Gives::Original, &|_, module| {
            let Some(module) = module else {
                warnings::add(&said.borrow());
                return Ok(());
            };
            let key = key_of_cubin(&fs::read(&module.original.cubin)?).context("a cut cubin")?;
            self.store(&self.file(key, "listing"), Some(module), false, &said.borrow())
        })
    }

    /// The arguments are the job, the listing to write, `ptx` or `cubin`, the GPU's compute
    /// capability, the loader's limit on registers (either may be 0), and `link` or `load`.
    fn do_job(&self, arguments: &[OsString]) -> Result<()> {
        let [job, listing, form, capability, registers, purpose] = arguments else {
            bail!("{REWRITE} is started only by stressd's own library");
        };
        let number = |word: &OsString| word.to_str()?.parse().ok().filter(|&number| number > 0);
        let load = Load {
            is_ptx: form == "ptx",
            capability: number(capability),
            registers: number(registers),
            links: purpose == "link",
        };
        let said = RefCell::new(String::new());
        let warn = |text: &str| *said.borrow_mut() += &format!("{text}\n");
        let module = self.rewrite(job.as_ref(), &load, &warn).unwrap_or_else(|error| {
            warn(&format!("a module that was compiled at run time cannot be stalled: {error:#}"));
            None
        });
        self.store(listing.as_ref(), module.as_ref(), load.is_ptx, &said.take())
    }

    fn rewrite(
        &self,
        job: &Path,
        load: &Load,
        warn: &dyn Fn(&str),
    ) -> Result<Option<InstrumentedModule>> {
        let fields = fs::read(job)?;
        let job = RewriteJob(&String::from_utf8_lossy(&fields));
        let original = job.fields('p').next().context("it has no PTX")?;
        let beside_nvrtc = job.fields('l').map(|it| Path::new(it).with_file_name("../bin/ptxas"));
        let mut ptxas = self.ptxas(beside_nvrtc, warn)?;
        let target = ptxas.target_on(load.capability.unwrap_or(0), original);
        ptxas.options.extend(job.ptxas_options(&target, load).into_iter().map(Into::into));
        Ok(ptxas.rewrite_with(original, &|path| job.source(path)))
    }
}

/// Triton carries the ptxas that suits it, and the process that started this one has Triton mapped.
fn of_calling_triton(tool: &str) -> Option<PathBuf> {
    let maps = fs::read(format!("/proc/{}/maps", parent_id())).ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let line = maps.lines().find_map(|line| line.strip_suffix("/_C/libtriton.so"))?;
    Some(Path::new(&line[line.find('/')?..]).join("backends/nvidia/bin").join(tool))
}

/// As in `shim/stash.h`.
fn key_of_cubin(cubin: &[u8]) -> Option<u64> {
    let offset = |at: usize| Some(u64::from_le_bytes(*cubin.get(at..)?.first_chunk()?));
    let content = cubin.get(..offset(32)?.max(offset(40)?) as usize)?;
    let step = |key: u64, &byte: &u8| (key ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    Some(content.iter().fold(0xcbf2_9ce4_8422_2325, step))
}
