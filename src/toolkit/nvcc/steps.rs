//! The steps of a build that stressd stands in for.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::{env, fs};

use anyhow::Result;

use super::fatbin::{self, Argument};
use super::kept::KeptBuilds;
use super::source::{Image, ModuleSource, Translation};
use super::{FOLDER, STOOD_IN, native, warn};
use crate::case::Build;
use crate::toolkit::ptxas::{
    Gives, InstrumentedModule, Ptxas, is_rewritten, read_ptx, trace_asked_for, tracing_for,
};

/// Which GPU embedded PTX is taken to be for, on a machine that has none.
const ASSUMED_CAPABILITY: u32 = 90;

/// Plays the step called `tool`. `None` if it is not one of a build's wrappers.
pub fn run_as_wrapper(tool: &str, arguments: &[OsString]) -> Option<Result<ExitStatus>> {
    let step = Step { folder: env::var_os(FOLDER)?.into() };
    let play = match tool {
        "ptxas" => Step::assemble,
        "fatbinary" => Step::embed,
        "cicc" if step.real("fatbinary").is_ok() => return Some(step.translate(arguments)),
        "cicc" => Step::emit,
        _ => return None,
    };
    let noted = fs::write(step.folder.join(STOOD_IN), "").map_err(Into::into);
    Some(noted.and_then(|()| play(&step, arguments)))
}

struct Step {
    folder: PathBuf,
}

impl Step {
    fn real(&self, tool: &str) -> Result<PathBuf> {
        Ok(fs::read_link(self.folder.join("real").join(tool))?)
    }

    fn ptxas(&self, options: Vec<OsString>) -> Result<Ptxas<'static>> {
        let tracing = tracing_for(&trace_asked_for());
        Ok(Ptxas { program: self.real("ptxas")?, options, tracing, warn: &warn })
    }

    /// The target for which the driver is likely to assemble this PTX: that of this machine's GPU.
    fn likely_target(&self, ptx: &str) -> Result<String> {
        let ptxas = self.ptxas(Vec::new())?;
        let capability = native::capabilities(&ptxas.program.with_file_name("")).first().copied();
        Ok(ptxas.target_on(capability.unwrap_or(ASSUMED_CAPABILITY), ptx))
    }

    fn rewrite(
        &self,
        original: &str,
        target: &str,
        options: &[OsString],
    ) -> Result<Option<InstrumentedModule>> {
        let options = [options, &[format!("-arch={target}").into()]].concat();
        Ok(self.ptxas(options)?.rewrite(original))
    }

    fn assemble(&self, arguments: &[OsString]) -> Result<ExitStatus> {
        let target = arguments.iter().find_map(|word| word.to_str()?.strip_prefix("-arch="));
        let keep = |ptx: &str, module: Option<&InstrumentedModule>| {
            KeptBuilds::of_ptx(&self.folder, ptx, target.unwrap_or_default())
                .put(&self.folder, module)
        };
        self.ptxas(arguments.into())?.wrap(Gives::Rewritten, &keep)?;
        Ok(ExitStatus::default())
    }

    fn embed(&self, arguments: &[OsString]) -> Result<ExitStatus> {
        let words = || arguments.iter().filter_map(|word| word.to_str());
        let options = words().filter_map(|word| word.strip_prefix("--cmdline="));
        let options: Vec<OsString> =
            options.flat_map(str::split_whitespace).map(Into::into).collect();
        let arguments: Result<Vec<_>> =
            arguments.iter().map(|argument| self.with_builds(argument, &options)).collect();
        let arguments = arguments?;
        // Without it a finding only lacks its line to paste.
        let _ = self.keep_source(&arguments, &options);
        fatbin::make(&self.real("fatbinary")?, &arguments, &self.folder)
    }

    fn keep_source(&self, arguments: &[Argument], options: &[OsString]) -> Result<()> {
        let listed = fatbin::listed(arguments)?;
        let Some((key, _)) = listed.filter(|it| it.1.builds.contains(&Build::Untouched)) else {
            return Ok(());
        };
        let image = |argument: &Argument| match argument {
            Argument::Image { kind, kept, .. } => {
                Image::new(kind, &fs::read_to_string(kept.file(Build::Untouched, "ptx")).ok()?)
            }
            _ => None,
        };
        let images = arguments.iter().filter_map(image).collect();
        let tools = [self.real("ptxas")?, self.real("fatbinary")?];
        ModuleSource::new(images, tools, options).keep(&self.folder, &key)
    }

    /// Finds the builds of the image that this argument of fatbinary names, if it names one.
    fn with_builds<'a>(&self, word: &'a OsString, options: &[OsString]) -> Result<Argument<'a>> {
        let image = word.to_str().and_then(|word| word.split_once(",file="));
        let (kind, extension, content, kept) = match image {
            Some((kind, file)) if kind.starts_with("--image3=kind=elf,") => {
                let cubin = fs::read(file).unwrap_or_default();
                let kept = KeptBuilds::of_cubin(&self.folder, &cubin);
                (kind, "cubin", cubin, kept)
            }
            // The driver assembles embedded PTX for a GPU that the build has no code for.
            Some((kind, file)) if kind.starts_with("--image3=kind=ptx,") => {
                let Some(ptx) = read_ptx(file.as_ref(), &warn) else {
                    return Ok(Argument::Plain(word));
                };
                let target = self.likely_target(&ptx)?;
                let kept = KeptBuilds::of_ptx(&self.folder, &ptx, &target);
                if !kept.exists() {
                    kept.put(&self.folder, self.rewrite(&ptx, &target, options)?.as_ref())?;
                }
                (kind, "ptx", ptx.into(), kept)
            }
            _ => return Ok(Argument::Plain(word)),
        };
        Ok(match kept.listing() {
            Some(listing) => Argument::Image { kind, extension, kept, listing },
            None if is_rewritten(&String::from_utf8_lossy(&content)) => Argument::Rewritten(word),
            None => Argument::Plain(word),
        })
    }

    /// cicc in a build whose later steps rewrite its PTX.
    fn translate(&self, arguments: &[OsString]) -> Result<ExitStatus> {
        let cicc = self.real("cicc")?;
        let status = Command::new(&cicc).args(arguments).status()?;
        let output = value_of("-o", arguments).filter(|_| status.success());
        if let Some(ptx) = output.and_then(|it| read_ptx(it.as_ref(), &|_| ())) {
            // Without it a finding only lacks its line to paste.
            let _ = Translation::keep(&self.folder, cicc, arguments, &ptx);
        }
        Ok(status)
    }

    /// cicc in a build whose result is PTX.
    fn emit(&self, arguments: &[OsString]) -> Result<ExitStatus> {
        let status = Command::new(self.real("cicc")?).args(arguments).status()?;
        let passes = |option: &str| arguments.iter().any(|word| word == option);
        let value = |option: &str| value_of(option, arguments);
        let output = value("-o").map(Path::new);
        if passes("--emit-optix-ir") {
            warn("OptiX IR is not rewritten, and its kernels cannot be stalled");
        }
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

fn value_of<'a>(option: &str, arguments: &'a [OsString]) -> Option<&'a OsString> {
    arguments.iter().skip_while(|word| *word != option).nth(1)
}
