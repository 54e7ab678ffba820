//! Rewrites a user's PTX under the user's own ptxas and options. What cannot be rewritten is left
//! as it is, with a warning.

use std::cell::{Cell, OnceCell};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use super::assemble::{self, Assembled};
use super::user_source;
use crate::files;
use crate::ptx::{self, Delivery, SourceFile};

pub struct Ptxas<'a> {
    pub program: PathBuf,
    /// All but the input and the output.
    pub options: Vec<OsString>,
    pub warn: &'a dyn Fn(&str),
}

/// A rewritten module. Its files last as long as it does.
pub struct Module {
    pub ptx: String,
    pub assembled: Assembled,
    pub original: Assembled,
    _scratch: TempDir,
}

/// Which cubin a stand-in hands to its caller.
#[derive(Clone, Copy)]
pub enum Gives {
    Rewritten,
    Original,
}

impl Ptxas<'_> {
    /// For PTX that the driver will assemble: it is checked on the target that it names.
    pub fn for_target_of(mut self, ptx: &str) -> Self {
        self.options.extend(ptx::target(ptx).map(|target| format!("-arch={target}").into()));
        self
    }

    pub fn rewrite(&self, original: &str) -> Option<Module> {
        self.rewrite_with(original, &|path| user_source(Path::new(""), path))
    }

    /// `None` if the original is to be used.
    pub fn rewrite_with(
        &self,
        original: &str,
        source: &dyn Fn(&str) -> SourceFile,
    ) -> Option<Module> {
        let has_code = original.contains(".entry") || original.contains(".func");
        if !has_code || original.contains("__stressd_") {
            return None;
        }
        let name = describe(original);
        match self.instrument(original, source) {
            Ok((module, note)) => {
                note.inspect(|note| (self.warn)(&format!("{name}: {note}")));
                Some(module)
            }
            Err(error) => {
                let reason = format!("{error:#}");
                let reason = reason.lines().next().unwrap_or_default();
                (self.warn)(&format!("{name} is left as it is, and cannot be stalled: {reason}"));
                None
            }
        }
    }

    fn instrument(
        &self,
        original: &str,
        source: &dyn Fn(&str) -> SourceFile,
    ) -> Result<(Module, Option<String>)> {
        let scratch = tempfile::Builder::new().prefix("stressd-ptxas").tempdir()?;
        let (runs, first) = (Cell::new(0), OnceCell::new());
        let assemble = |text: &str| {
            let stem = scratch.path().join(runs.replace(runs.get() + 1).to_string());
            let (ptx, cubin) = (stem.with_extension("ptx"), stem.with_extension("cubin"));
            fs::write(&ptx, text)?;
            let mut command = Command::new(&self.program);
            // A warning that only the rewriting causes is not the user's to fix.
            let applies = |option: &&OsString| {
                text == original || (*option != "-Werror" && *option != "--warning-as-error")
            };
            command
                .args(self.options.iter().filter(applies))
                .arg("-v")
                .arg(&ptx)
                .arg("-o")
                .arg(&cubin);
            let ran = command.output().with_context(|| self.cannot_start())?;
            let log = String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned();
            if !ran.status.success() {
                let form = if text == original { "it" } else { "its rewritten form" };
                let error = log.lines().find_map(|line| {
                    ["error ", "fatal "].iter().find_map(|word| line.split_once(word))
                });
                let ending = ran.status.to_string();
                let why = error.map_or(&*ending, |(_, why)| why.trim_start_matches([' ', ':']));
                bail!("ptxas refuses {form}: {why}");
            }
            let assembled = Assembled { ptx, cubin, log };
            first.get_or_init(|| assembled.clone());
            Ok(assembled)
        };
        let kept = assemble::instrument(original, Delivery::Ring, source, &assemble)?;
        let (ptx, assembled) = (kept.rewritten.ptx, kept.assembled);
        let original = first.into_inner().context("the original was not assembled")?;
        Ok((Module { ptx, assembled, original, _scratch: scratch }, kept.note))
    }

    fn cannot_start(&self) -> String {
        format!("cannot start {}", self.program.display())
    }

    /// Does what ptxas would do with its options as the whole command line. `saw` is given the PTX
    /// and its rewritten module; if there is none, this process then becomes ptxas.
    pub fn stand_in(
        &self,
        gives: Gives,
        saw: &dyn Fn(&str, Option<&Module>) -> Result<()>,
    ) -> Result<()> {
        if let Some((options, input, output)) = split(&self.options)
            && let Some(original) = read_ptx(input, self.warn)
        {
            let ptxas = Ptxas { program: self.program.clone(), options, warn: self.warn };
            let module = ptxas.rewrite(&original);
            saw(&original, module.as_ref())?;
            if let Some(module) = module {
                return self.deliver(&module, gives, output);
            }
        }
        let error = Command::new(&self.program).args(&self.options).exec();
        Err(error).with_context(|| self.cannot_start())
    }

    /// The warnings are the original's, and what `-v` says is true of the cubin that is given.
    fn deliver(&self, module: &Module, gives: Gives, output: &Path) -> Result<()> {
        let assembled = match gives {
            Gives::Rewritten => &module.assembled,
            Gives::Original => &module.original,
        };
        fs::write(output, fs::read(&assembled.cubin)?)
            .with_context(|| format!("cannot write {}", output.display()))?;
        let verbose = self.options.iter().any(|option| option == "-v" || option == "--verbose");
        let warnings = module.original.log.lines().filter(|line| !is_verbose(line));
        for line in warnings.chain(assembled.log.lines().filter(|line| verbose && is_verbose(line)))
        {
            writeln!(io::stderr(), "{line}")?;
        }
        Ok(())
    }
}

pub fn read_ptx(file: &Path, warn: &dyn Fn(&str)) -> Option<String> {
    let text = files::read_text(file, ptx::MAX_PTX_BYTES as u64);
    text.inspect_err(|error| warn(&format!("{error}; its kernels cannot be stalled"))).ok()
}

/// Takes the input and the output from ptxas's command line.
fn split(arguments: &[OsString]) -> Option<(Vec<OsString>, &Path, &Path)> {
    let flag = arguments.iter().position(|word| word == "-o" || word == "--output-file")?;
    let output = Path::new(arguments.get(flag + 1)?);
    let others = arguments[..flag].iter().chain(&arguments[flag + 2..]);
    let is_ptx = |word: &&OsString| Path::new(word).extension() == Some(OsStr::new("ptx"));
    let (inputs, options): (Vec<_>, Vec<_>) = others.partition(is_ptx);
    let [input] = inputs[..] else { return None };
    Some((options.into_iter().cloned().collect(), Path::new(input), output))
}

/// Whether only `-v` makes ptxas print this line. Notices with a number come unasked.
fn is_verbose(line: &str) -> bool {
    (line.starts_with("ptxas info") && !line.contains(": (C")) || line.contains("bytes stack frame")
}

/// PTX passes through temporary files, so a warning names it by its first source file or kernel.
fn describe(ptx: &str) -> String {
    let after = |word: &str| Some(ptx.split_once(word)?.1.lines().next()?.trim());
    let file = || after(".file")?.split('"').nth(1);
    let kernel = || after(".entry")?.split('(').next();
    let target = ptx::target(ptx).map(|target| format!(" for {target}")).unwrap_or_default();
    format!("the PTX of {}{target}", file().or_else(kernel).unwrap_or("a module"))
}
