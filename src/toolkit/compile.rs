//! Builds a variant of a kernel file: NVRTC to PTX, the rewriter, ptxas. What the two tools make
//! is cached on disk under a hash of all that went in, the tool's version included.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::assemble::{self, Assembled, Instrumented};
use super::cache::{KERNELS, touch};
use super::{Finished, Toolkit, cache_dir, run_bounded};
use crate::abi::table::{Density, NumberedFunction, SiteInfo};
use crate::cancel::Cancel;
use crate::case::Site;
use crate::error::{BadInput, Cancelled, CannotRun};
use crate::recipe::KernelSource;
use crate::rewrite::SourceFile;
use crate::rewrite::ptx::{Rewritten, Tracing};
use crate::rewrite::sass::{Prologue, SassOptions, Survey, SurveyedFunction, prologue_ptx};
use crate::sync::lock;
use crate::workload::Sources;

/// A kernel whose machine code is patched has no fuses. It must end its own hangs, even if nobody is left to kill it.
const SELF_ENDING_WAITS: &str = "
#undef SPIN_UNTIL
#define SPIN_UNTIL(condition) \\
  for (const auto from = global_time(); !(condition);) if (global_time() - from > 5000000000) __trap()
";

const TOOL_DEADLINE: Duration = Duration::from_secs(600);
/// Builds kept in memory; the others are a few milliseconds away on disk.
const MAX_REMEMBERED: usize = 40;

/// What `worker nvrtc` reads.
#[derive(Serialize, Deserialize)]
pub struct NvrtcJob {
    pub library: PathBuf,
    pub name: String,
    pub source: String,
    pub headers: BTreeMap<String, String>,
    pub options: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Compiled {
    pub ptx: PathBuf,
    pub cubin: PathBuf,
    /// Site `id` is at `id - 1`. Empty if the source is not rewritten.
    pub sites: Vec<SiteInfo>,
    pub functions: Vec<NumberedFunction>,
    /// Why it has fewer sites than it could.
    pub note: Option<String>,
}

impl Compiled {
    /// The sites at which a plan can stall.
    pub fn stall_sites(&self) -> impl Iterator<Item = &Arc<Site>> {
        self.sites.iter().filter(|info| info.copies > 0).map(|info| &info.site)
    }
}

/// A tool ran and said no.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Rejected(pub String);

/// Any number of threads may build at once.
pub struct Compiler {
    pub toolkit: Toolkit,
    pub sources: Sources,
    pub arch: String,
    /// Sites are added to a kernel's machine code, and not to its PTX.
    pub patches: bool,
    /// It builds no kernels, but functions for NVIDIA's Sanitizer API to call.
    pub(super) builds_calls: bool,
    cache: PathBuf,
    own_program: PathBuf,
    /// With the time of its last use.
    built: Mutex<HashMap<KernelSource, (Arc<Compiled>, Instant)>>,
}

impl Compiler {
    pub fn new(toolkit: Toolkit, sources: Sources, arch: &str) -> Result<Compiler> {
        let toolkit = toolkit.for_target(arch);
        toolkit.ptxas()?;
        let cache = std::path::absolute(cache_dir()?.join(KERNELS))?;
        fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
        let own_program = std::env::current_exe()?;
        Ok(Compiler {
            toolkit,
            sources,
            arch: arch.into(),
            patches: false,
            builds_calls: false,
            cache,
            own_program,
            built: Mutex::default(),
        })
    }

    pub fn build(&self, source: &KernelSource, cancel: &Cancel) -> Result<Arc<Compiled>> {
        let built = || lock(&self.built);
        // The cache may have been emptied under a long run.
        if let Some((build, used)) =
            built().get_mut(source).filter(|(build, _)| touch(&build.cubin))
        {
            *used = Instant::now();
            return Ok(build.clone());
        }
        let build =
            self.build_anew(source, Tracing::Off, cancel).map_err(|error| self.blame(error));
        let build = Arc::new(
            build.with_context(|| format!("cannot build {} for {}", source.file, self.arch))?,
        );
        let mut built = built();
        let oldest = built.values().map(|(_, used)| *used).min();
        if built.len() >= MAX_REMEMBERED {
            built.retain(|_, (_, used)| Some(*used) > oldest);
        }
        built.insert(source.clone(), (build.clone(), Instant::now()));
        Ok(build)
    }

    /// A rejection is stressd's own failure, unless the tools are too old or the user's edit is wrong.
    fn blame(&self, error: anyhow::Error) -> anyhow::Error {
        match error.downcast_ref::<Rejected>() {
            Some(Rejected(log)) if log.contains("gpu-architecture") || log.contains("gpu-name") => {
                self.toolkit.cannot_build(&format!("for {}", self.arch)).into()
            }
            Some(Rejected(log)) if !self.sources.edited.is_empty() => BadInput(log.clone()).into(),
            _ => error,
        }
    }

    /// As a user's kernel is built for `stressd trace`.
    pub fn build_traced(
        &self,
        source: &KernelSource,
        tracing: Tracing,
        cancel: &Cancel,
    ) -> Result<Compiled> {
        let source = KernelSource { rewrite: true, ..source.clone() };
        self.build_anew(&source, tracing, cancel).map_err(|error| self.blame(error))
    }

    fn build_anew(
        &self,
        source: &KernelSource,
        tracing: Tracing,
        cancel: &Cancel,
    ) -> Result<Compiled> {
        let ptx = self.nvrtc(source, cancel)?;
        if !source.rewrite {
            let Assembled { ptx, cubin, .. } = self.assemble(&ptx, cancel)?;
            return Ok(Compiled {
                ptx,
                cubin,
                sites: Vec::new(),
                functions: Vec::new(),
                note: None,
            });
        }
        let lookup = |path: &str| {
            let named = |(name, _): &(&str, &str)| {
                Path::new(name).file_name() == Path::new(path).file_name()
            };
            let (name, text) = self.sources.files().find(named).unzip();
            let name = name.unwrap_or_else(|| path.rsplit('/').next().unwrap_or(path));
            SourceFile {
                name: name.into(),
                text: text.map(Into::into),
                library: !name.ends_with(".cu"),
            }
        };
        if self.patches {
            return self.build_patched(&ptx, &lookup, cancel);
        }
        let instrumented = self.instrument(&ptx, tracing, &lookup, cancel)?;
        let is_whole = instrumented.is_all_fused();
        let Instrumented { rewritten, assembled, note, .. } = instrumented;
        // With no fuses, a specimen's hang would not end by itself.
        ensure!(is_whole, "it cannot be rewritten: {}", note.unwrap_or_default());
        let Rewritten { sites, functions, .. } = rewritten;
        Ok(Compiled { ptx: assembled.ptx, cubin: assembled.cubin, sites, functions, note })
    }

    fn build_patched(
        &self,
        ptx: &str,
        source: &dyn Fn(&str) -> SourceFile,
        cancel: &Cancel,
    ) -> Result<Compiled> {
        let Assembled { ptx, cubin, .. } = self.assemble(ptx, cancel)?;
        let (patched, compiled) = self.patch(&fs::read(cubin)?, &|_| true, source, cancel)?;
        let cubin = self.cached(&[&hex::encode(Sha256::digest(&patched))]).with_extension("cubin");
        if !touch(&cubin) {
            self.temporary(patched)?.persist(&cubin)?;
        }
        Ok(Compiled { ptx, cubin, ..compiled })
    }

    /// The patched cubin, and the sites and functions of the kernels that are wanted. It writes no file.
    pub fn patch(
        &self,
        cubin: &[u8],
        is_wanted: &dyn Fn(&str) -> bool,
        source: &dyn Fn(&str) -> SourceFile,
        cancel: &Cancel,
    ) -> Result<(Vec<u8>, Compiled)> {
        let survey = Survey::of(cubin, &SassOptions { density: Density::Full, is_wanted, source })?;
        let Compiled { mut sites, mut functions, .. } = Compiled::default();
        let (kernels, callees): (Vec<_>, Vec<_>) =
            survey.functions.iter().partition(|it| it.is_entry);
        for SurveyedFunction { symbol, table, .. } in
            kernels.iter().filter(|it| is_wanted(&it.symbol))
        {
            let (name, site_base) = (symbol.clone(), sites.len().try_into()?);
            functions.push(NumberedFunction { name, is_entry: true, site_base });
            sites.extend(table.clone().sites_in(symbol));
        }
        // A callee's sites have their numbers in its code, counted from the base of the kernel that calls it.
        for SurveyedFunction { table, first_site, .. } in
            callees.iter().filter(|_| functions.len() == 1)
        {
            let unused =
                SiteInfo { site: Arc::default(), copies: 0, fuse: None, has_parity: false };
            sites.resize(*first_site, unused);
            sites.extend(table.sites.iter().cloned());
        }
        let prologue = prologue_for(&self.toolkit, survey.capability(), cancel)?.0;
        Ok((survey.patch(&prologue)?, Compiled { sites, functions, ..Compiled::default() }))
    }

    pub fn instrument(
        &self,
        ptx: &str,
        tracing: Tracing,
        source: &dyn Fn(&str) -> SourceFile,
        cancel: &Cancel,
    ) -> Result<Instrumented> {
        assemble::instrument(ptx, tracing, source, &|ptx| self.assemble(ptx, cancel))
    }

    fn nvrtc(&self, source: &KernelSource, cancel: &Cancel) -> Result<String> {
        let nvrtc = self.toolkit.nvrtc()?;
        let target = format!("--gpu-architecture={}", self.arch.replace("sm_", "compute_"));
        let defines = source.defines.iter().map(|(name, value)| format!("-D{name}={value}"));
        let ending = |header: &str| match header {
            "ptx.cuh" if self.patches && source.rewrite => SELF_ENDING_WAITS,
            _ => "",
        };
        let job = serde_json::to_string(&NvrtcJob {
            library: nvrtc.path.clone(),
            name: source.file.clone(),
            source: self.sources.get(&source.file).context("there is no such kernel file")?.into(),
            headers: self
                .sources
                .headers()
                .map(|(name, text)| (name.into(), [text, ending(name)].concat()))
                .collect(),
            options: [target, "-lineinfo".into(), "-std=c++17".into()]
                .into_iter()
                .chain(self.builds_calls.then(|| "--relocatable-device-code=true".into()))
                .chain(defines)
                .collect(),
        })?;
        let path = self.cached(&[&nvrtc.version, &job]).with_extension("ptx");
        if let Ok(ptx) = fs::read_to_string(&path) {
            touch(&path);
            return Ok(ptx);
        }
        let job = self.temporary(&job)?;
        let mut command = Command::new(&self.own_program);
        // NVRTC puts its working folder into the line information, and finds its builtins by name.
        command.args(["worker", "nvrtc"]).arg(job.path()).current_dir("/");
        command.env("LD_LIBRARY_PATH", nvrtc.path.parent().unwrap_or(Path::new("/")));
        let ptx = run_tool(command, cancel)?.stdout;
        self.temporary(&ptx)?.persist(path)?;
        Ok(ptx)
    }

    pub fn assemble(&self, text: &str, cancel: &Cancel) -> Result<Assembled> {
        let ptxas = self.toolkit.ptxas()?;
        let stem = self.cached(&[&ptxas.version, &self.arch, text]);
        let [ptx, cubin, log_path] =
            ["ptx", "cubin", "log"].map(|extension| stem.with_extension(extension));
        if let Some(log) =
            fs::read_to_string(&log_path).ok().filter(|_| touch(&cubin) && ptx.exists())
        {
            return Ok(Assembled { ptx, cubin, log });
        }
        self.temporary(text)?.persist(&ptx)?;
        let output = self.temporary("")?;
        let mut command = Command::new(&ptxas.path);
        command.args(["-v", "-lineinfo", "-arch", &self.arch, "-o"]).args([output.path(), &ptx]);
        command.args(self.builds_calls.then_some("--compile-as-tools-patch"));
        let log = run_tool(command, cancel)?.stderr;
        output.as_file().sync_all()?;
        output.persist(&cubin)?;
        self.temporary(&log)?.persist(log_path)?;
        Ok(Assembled { ptx, cubin, log })
    }

    fn cached(&self, inputs: &[&str]) -> PathBuf {
        self.cache.join(hex::encode(&Sha256::digest(inputs.join("\0"))[..16]))
    }

    /// Synced, since a machine that tests GPUs does crash, and a cut file would stay in the cache.
    fn temporary(&self, content: impl AsRef<[u8]>) -> Result<NamedTempFile> {
        let written = NamedTempFile::new_in(&self.cache).and_then(|mut file| {
            file.write_all(content.as_ref())?;
            file.as_file().sync_all()?;
            Ok(file)
        });
        written.with_context(|| format!("cannot write to {}", self.cache.display()))
    }
}

/// For the patcher of machine code, with the cubin that it was read from.
pub fn prologue_for(
    toolkit: &Toolkit,
    capability: u32,
    cancel: &Cancel,
) -> Result<(Prologue, PathBuf)> {
    let compiler =
        Compiler::new(toolkit.clone(), Sources::default(), &format!("sm_{}0", capability / 10))?;
    let cubin =
        compiler.assemble(&prologue_ptx(), cancel).map_err(|error| compiler.blame(error))?.cubin;
    let prologue =
        Prologue::of(&fs::read(&cubin)?).map_err(|error| CannotRun(error.to_string()))?;
    Ok((prologue, cubin))
}

/// Runs a compiler to a successful end.
pub fn run_tool(command: Command, cancel: &Cancel) -> Result<Finished> {
    let program = command.get_program().display().to_string();
    let finished = run_bounded(command, TOOL_DEADLINE, &|| cancel.is_due())?;
    match finished.status {
        Some(status) if status.success() => Ok(finished),
        Some(status) if status.code().is_some() => {
            Err(Rejected(finished.stderr.trim().into()).into())
        }
        Some(status) => bail!("{program} ended with {status}"),
        None if cancel.is_due() => Err(Cancelled.into()),
        None => bail!("{program} did not end within 10 minutes"),
    }
}
