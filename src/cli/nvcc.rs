//! `stressd nvcc`, and the compilers that stressd stands in for under their own names. These keep
//! the arguments, the output and the exit code of the real tool.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{self, ExitCode, ExitStatus};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use clap::Parser;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::App;
use super::arguments::{Arguments, Command};
use super::terminal::Terminal;
use crate::error::Exit;
use crate::target::command::compilers;
use crate::toolkit::{lib_of_wheels, nvcc};

const POLL: Duration = Duration::from_millis(5);

/// `None` if this process is not a compiler.
pub fn main() -> Option<ExitCode> {
    let words: Vec<OsString> = env::args_os().collect();
    let (program, rest) = words.split_first()?;
    let called = Path::new(program).file_name()?.to_string_lossy();
    let ended = nvcc::run_as_wrapper(&called, rest)
        .or_else(|| compilers::run_as_wrapper(Path::new(program), rest))
        .or_else(|| split(&words).map(|(own, of_nvcc)| build(&own, of_nvcc)))?;
    Some(ExitCode::from(match ended {
        Ok(status) => status.code().or(status.signal().map(|signal| 128 + signal))? as u8,
        Err(error) => {
            Terminal::new(false).print_error(&error, Exit::of(&error));
            Exit::of(&error).code()
        }
    }))
}

fn is_nvcc(word: &OsStr) -> bool {
    Path::new(word).file_name() == Some(OsStr::new("nvcc"))
}

/// Parts stressd's arguments from nvcc's, which clap must not see. As a build system's launcher,
/// stressd is followed by the path of an nvcc, with or without the command's name before it.
fn split(words: &[OsString]) -> Option<(Arguments, &[OsString])> {
    (1..words.len()).filter(|&at| is_nvcc(&words[at])).find_map(|at| {
        let own = Arguments::try_parse_from(words[..at].iter().chain([&"nvcc".into()])).ok()?;
        let of_nvcc = &words[at + usize::from(words[at] == "nvcc")..];
        matches!(own.command, Command::Nvcc { .. }).then_some((own, of_nvcc))
    })
}

fn build(own: &Arguments, words: &[OsString]) -> Result<ExitStatus> {
    let app = App::new(own.config()?, Terminal::new(false), false)?;
    let (named, arguments) = match words {
        [first, rest @ ..] if is_nvcc(first) => (Some(PathBuf::from(first)), rest),
        _ => (which::which("nvcc").ok().filter(|_| app.config.tools.cuda.is_none()), words),
    };
    let toolkit = app.toolkit();
    let nvcc = || match &named {
        Some(path) => Ok(command_for(path)),
        None => toolkit.nvcc_command(),
    };
    let folder = tempfile::Builder::new().prefix("stressd-nvcc").tempdir()?;
    let mut child = nvcc::command(&nvcc, arguments, folder.path())?.spawn()?;
    // Outliving a signal lets the folder be removed.
    while !app.cancel.is_due() && child.try_wait()?.is_none() {
        thread::sleep(POLL);
    }
    if child.try_wait()?.is_none() {
        kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGTERM)?;
    }
    let status = child.wait().context("cannot wait for nvcc")?;
    if status.success() {
        nvcc::warn_if_passed_by(folder.path());
    }
    Ok(status)
}

fn command_for(nvcc: &Path) -> process::Command {
    let mut command = process::Command::new(nvcc);
    if let Some(lib) = lib_of_wheels(nvcc) {
        let listed = env::var_os("LIBRARY_PATH");
        let folders = listed.iter().flat_map(env::split_paths).chain([lib]);
        command.envs(env::join_paths(folders).map(|list| ("LIBRARY_PATH", list)));
    }
    command
}
