//! Lets the real nvcc drive a build, with stressd standing in for the steps that take PTX.
//!
//! nvcc's profile puts its own folder first on `PATH`. So a dry run tells what the profile sets,
//! and the build runs with those variables, a folder of stand-ins before them, and no profile.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{env, fs, iter};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use super::ptxas::{Gives, Module, Ptxas, delivery_for, read_ptx, trace_asked_for};
use super::run_bounded;
use crate::error::CannotRun;

/// Tells the stand-ins their folder, where `real/` links to the tools that they stand in for.
const FOLDER: &str = "STRESSD_NVCC_FOLDER";
/// Which GPU embedded PTX is taken to be for, on a machine that has none.
const ASSUMED_CAPABILITY: u32 = 90;
const QUERY_DEADLINE: Duration = Duration::from_secs(10);

/// What `nvcc --dryrun` printed.
struct DryRun {
    variables: BTreeMap<OsString, OsString>,
    steps: Vec<String>,
}

impl DryRun {
    fn parse(printed: &[u8]) -> DryRun {
        let mut dry_run = DryRun { variables: BTreeMap::new(), steps: Vec::new() };
        let lines = printed.split(|&byte| byte == b'\n');
        for line in lines.filter_map(|line| line.strip_prefix(b"#$ ")) {
            let in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || **byte == b'_';
            match line.split_at(line.iter().take_while(in_name).count()) {
                (name, [b'=', value @ ..]) => {
                    let [name, value] = [name, value].map(|text| OsStr::from_bytes(text).into());
                    dry_run.variables.insert(name, value);
                }
                _ => dry_run.steps.push(String::from_utf8_lossy(line).into()),
            }
        }
        dry_run
    }

    fn steps_of(&self, tool: &str) -> impl Iterator<Item = &String> {
        self.steps.iter().filter(move |step| {
            let program = step.split(' ').next().unwrap_or_default().trim_matches('"');
            program.rsplit('/').next() == Some(tool)
        })
    }

    fn runs(&self, tool: &str) -> bool {
        self.steps_of(tool).next().is_some()
    }

    fn passes(&self, option: &str) -> bool {
        self.steps.iter().any(|step| step.split(' ').any(|word| word == option))
    }

    fn folders(&self, variable: &str) -> Vec<PathBuf> {
        let set = self.variables.get(OsStr::new(variable)).cloned();
        set.or_else(|| env::var_os(variable)).iter().flat_map(env::split_paths).collect()
    }
}

/// The command that builds what `nvcc arguments` would. `folder` must outlast it.
pub fn command(
    nvcc: &dyn Fn() -> Result<Command, CannotRun>,
    arguments: &[OsString],
    folder: &Path,
) -> Result<Command> {
    let mut build = nvcc()?;
    let printed = nvcc()?.arg("--dryrun").args(arguments).stdin(Stdio::null()).output();
    let printed = printed.map_err(|error| {
        CannotRun(format!("cannot start {}: {error}", build.get_program().display()))
    })?;
    let dry_run = DryRun::parse(&printed.stderr);
    if ["-olto", "-lto", "-dlto"].iter().any(|option| dry_run.passes(option)) {
        warn("kernels that are linked with -dlto are not rewritten, and cannot be stalled");
    }
    // If no step takes PTX, it is the build's result. A ptxas with no output only checks it.
    let takes_ptx =
        dry_run.runs("fatbinary") || dry_run.steps_of("ptxas").any(|step| step.contains(" -o "));
    if printed.status.success() && (takes_ptx || dry_run.runs("cicc")) {
        let stand_ins: &[&str] = if takes_ptx { &["ptxas", "fatbinary"] } else { &["cicc"] };
        let bin = install(stand_ins, &dry_run, folder)?;
        let path = env::join_paths(iter::once(bin.clone()).chain(dry_run.folders("PATH")))?;
        build.envs(&dry_run.variables).env("PATH", path).env(FOLDER, folder);
        if !takes_ptx {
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
    }
    build.args(arguments);
    Ok(build)
}

fn install(stand_ins: &[&str], dry_run: &DryRun, folder: &Path) -> Result<PathBuf> {
    let (bin, real) = (folder.join("bin"), folder.join("real"));
    fs::create_dir(&bin)?;
    fs::create_dir(&real)?;
    let searched = [dry_run.folders("CICC_PATH"), dry_run.folders("PATH")].concat();
    for &tool in stand_ins.iter().chain(stand_ins.contains(&"cicc").then_some(&"ptxas")) {
        let found = searched.iter().map(|folder| folder.join(tool)).find(|path| path.is_file());
        let found = found.ok_or_else(|| CannotRun(format!("this nvcc has no {tool}")))?;
        symlink(std::path::absolute(found)?, real.join(tool))?;
    }
    for tool in stand_ins {
        symlink(env::current_exe()?, bin.join(tool))?;
    }
    Ok(bin)
}

fn warn(message: &str) {
    let _ = writeln!(io::stderr(), "stressd: warning: {message}");
}

/// Plays the step called `tool`. `None` if it is not one of a build's stand-ins.
pub fn stand_in(tool: &str, arguments: &[OsString]) -> Option<Result<ExitStatus>> {
    let step = Step { folder: env::var_os(FOLDER)?.into() };
    match tool {
        "ptxas" => Some(step.assemble(arguments)),
        "fatbinary" => Some(step.embed(arguments)),
        "cicc" => Some(step.emit(arguments)),
        _ => None,
    }
}

struct Step {
    folder: PathBuf,
}

impl Step {
    fn real(&self, tool: &str) -> Result<PathBuf> {
        Ok(fs::read_link(self.folder.join("real").join(tool))?)
    }

    fn ptxas(&self, options: Vec<OsString>) -> Result<Ptxas<'static>> {
        let delivery = delivery_for(&trace_asked_for());
        Ok(Ptxas { program: self.real("ptxas")?, options, delivery, warn: &warn })
    }

    /// The target for which the driver is likely to assemble this PTX: that of this machine's GPU.
    fn likely_target(&self, ptx: &str) -> Result<String> {
        let ptxas = self.ptxas(Vec::new())?;
        let query = Command::new(ptxas.program.with_file_name("__nvcc_device_query"));
        let answer = run_bounded(query, QUERY_DEADLINE, &|| false).ok();
        let capability = answer.and_then(|it| it.stdout.split(',').next()?.trim().parse().ok());
        Ok(ptxas.target_on(capability.unwrap_or(ASSUMED_CAPABILITY), ptx))
    }

    fn rewrite(
        &self,
        original: &str,
        target: &str,
        options: &[OsString],
    ) -> Result<Option<Module>> {
        let options = [options, &[format!("-arch={target}").into()]].concat();
        Ok(self.ptxas(options)?.rewrite(original))
    }

    /// Where one step leaves a module's rewritten PTX for the next.
    fn kept(&self, original: &str, target: &str) -> PathBuf {
        let key = Sha256::new().chain_update(original).chain_update(target).finalize();
        self.folder.join(hex::encode(&key[..16])).with_extension("ptx")
    }

    fn keep(&self, original: &str, target: &str, module: Option<&Module>) -> Result<()> {
        // Under --threads, another step may be reading it.
        let file = tempfile::NamedTempFile::new_in(&self.folder)?;
        match module {
            Some(module) => fs::copy(&module.all_sites.ptx, &file).map(drop)?,
            None => fs::write(&file, original)?,
        }
        file.persist(self.kept(original, target))?;
        Ok(())
    }

    fn assemble(&self, arguments: &[OsString]) -> Result<ExitStatus> {
        let target = arguments.iter().find_map(|word| word.to_str()?.strip_prefix("-arch="));
        let keep =
            |ptx: &str, module: Option<&Module>| self.keep(ptx, target.unwrap_or_default(), module);
        self.ptxas(arguments.into())?.stand_in(Gives::Rewritten, &keep)?;
        Ok(ExitStatus::default())
    }

    /// The driver assembles embedded PTX for a GPU that the build has no code for.
    fn embed(&self, arguments: &[OsString]) -> Result<ExitStatus> {
        let words = || arguments.iter().filter_map(|word| word.to_str());
        let options = words().filter_map(|word| word.strip_prefix("--cmdline="));
        let options: Vec<OsString> =
            options.flat_map(str::split_whitespace).map(Into::into).collect();
        let mut fatbinary = Command::new(self.real("fatbinary")?);
        for argument in arguments {
            let image = argument.to_str().filter(|word| word.starts_with("--image3=kind=ptx,"));
            let ptx = image.and_then(|image| image.split_once(",file="));
            let ptx = ptx.and_then(|(kind, file)| Some((kind, read_ptx(file.as_ref(), &warn)?)));
            let Some((kind, original)) = ptx else {
                fatbinary.arg(argument);
                continue;
            };
            let target = self.likely_target(&original)?;
            if !self.kept(&original, &target).exists() {
                self.keep(
                    &original,
                    &target,
                    self.rewrite(&original, &target, &options)?.as_ref(),
                )?;
            }
            let mut image = OsString::from(format!("{kind},file="));
            image.push(self.kept(&original, &target));
            fatbinary.arg(image);
        }
        Err(fatbinary.exec()).context("cannot start fatbinary")
    }

    fn emit(&self, arguments: &[OsString]) -> Result<ExitStatus> {
        let status = Command::new(self.real("cicc")?).args(arguments).status()?;
        let passes = |option: &str| arguments.iter().any(|word| word == option);
        let value = |option: &str| arguments.iter().skip_while(|word| *word != option).nth(1);
        let output = value("-o").map(Path::new);
        let is_ptx = status.success() && !passes("--emit-optix-ir") && !passes("-lto");
        match output.filter(|_| is_ptx) {
            Some(output) if output.is_file() && !output.is_symlink() => {
                let Some(original) = read_ptx(output, &warn) else { return Ok(status) };
                let limit = value("-maxreg").map(|most| ["-maxrregcount".into(), most.clone()]);
                let mut options: Vec<OsString> = limit.into_iter().flatten().collect();
                options.extend(passes("--device-c").then(|| "--compile-only".into()));
                if let Some(module) =
                    self.rewrite(&original, &self.likely_target(&original)?, &options)?
                {
                    fs::write(output, fs::read(&module.all_sites.ptx)?)?;
                }
            }
            Some(_) => warn("PTX is rewritten only when it is written to a plain file"),
            None => {}
        }
        Ok(status)
    }
}
