//! Keeps a user's command from leaving anything behind. The keeper is a process between stressd and
//! the command. Every orphan below it becomes its child, so it can end them all by signalling only
//! its own children, and it does so even when stressd has been killed.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use regex::Regex;
use serde::{Deserialize, Serialize};

use super::output::{Output, Printed};
use crate::case::Program;
use crate::error::CannotRun;
use crate::supervisor::OutOfUse;

const POLL: Duration = Duration::from_millis(2);
const REAP_DEADLINE: Duration = Duration::from_secs(20);

/// What a command gets beside the environment of stressd.
pub type Variables = Vec<(&'static str, OsString)>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CommandStatus {
    Code(i32),
    Signal(String),
}

impl fmt::Display for CommandStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            CommandStatus::Code(code) => write!(f, "exit status {code}"),
            CommandStatus::Signal(signal) => write!(f, "ended by {signal}"),
        }
    }
}

/// What the keeper writes on its socket: why the command did not start, or how it ended.
type Report = Result<CommandStatus, String>;

/// The keeper's own side. Its stdin is the socket, and the end of that is the order to stop.
pub fn keep(command: &[String]) -> Result<()> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_read_timeout(Some(POLL))?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let (program, arguments) = command.split_first().context("there is no command")?;
    // In a group of its own, a script's `kill 0` does not reach the keeper.
    let started =
        Command::new(program).args(arguments).stdin(Stdio::null()).process_group(0).spawn();
    // `killall stressd` reaches the keeper too. The command must not inherit the mask.
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_block()?;
    let report: Option<Report> = match started {
        Ok(child) => attend(Pid::from_raw(child.id().cast_signed()), &mut socket).map(Ok),
        Err(error) => Some(Err(format!("cannot start {program}: {error}"))),
    };
    while waitpid(None, Some(WaitPidFlag::WNOHANG)).is_ok() {
        // A child is not reaped between being listed and being killed, so its id is still its own.
        children().for_each(|child| _ = kill(child, Signal::SIGKILL));
        thread::sleep(POLL);
    }
    Ok(socket.write_all(&serde_json::to_vec(&report)?)?)
}

fn attend(command: Pid, socket: &mut UnixStream) -> Option<CommandStatus> {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)).ok()? {
            WaitStatus::Exited(pid, code) if pid == command => {
                return Some(CommandStatus::Code(code));
            }
            WaitStatus::Signaled(pid, signal, _) if pid == command => {
                return Some(CommandStatus::Signal(signal.to_string()));
            }
            WaitStatus::StillAlive => {
                let silence = [io::ErrorKind::WouldBlock, io::ErrorKind::Interrupted];
                socket.read(&mut [0]).err().filter(|error| silence.contains(&error.kind()))?;
            }
            _ => {}
        }
    }
}

fn children() -> impl Iterator<Item = Pid> {
    let me = std::process::id().to_string();
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The parent is the second field after the name, which may hold anything.
        let stat = String::from_utf8_lossy(&stat);
        (stat.rsplit_once(") ")?.1.split(' ').nth(1)? == me).then_some(Pid::from_raw(pid))
    })
}

/// A command under its keeper. Dropping it ends the command too.
pub struct KeptCommand {
    keeper: Child,
    socket: UnixStream,
    output: Output,
}

impl KeptCommand {
    pub fn start(
        Program { command, folder, .. }: &Program,
        variables: &[(&str, OsString)],
        fail_on: Option<&Regex>,
    ) -> Result<KeptCommand> {
        let (socket, far_end) = UnixStream::pair()?;
        let mut keeper = Command::new(std::env::current_exe()?);
        keeper.args(["worker", "keep", "--"]).args(command).current_dir(folder);
        // A terminal's Ctrl-C must not end it in the middle of a dump.
        keeper.envs(variables.iter().cloned()).process_group(0).stdin(OwnedFd::from(far_end));
        let keeper = keeper.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut keeper = keeper.with_context(|| format!("cannot start a process in {folder}"))?;
        let pipes = keeper.stdout.take().zip(keeper.stderr.take());
        let (stdout, stderr) = pipes.context("the command has no pipes")?;
        Ok(KeptCommand { keeper, socket, output: Output::follow(stdout, stderr, fail_on) })
    }

    pub fn has_ended(&mut self) -> Result<bool> {
        Ok(self.keeper.try_wait()?.is_some())
    }

    /// Ends what still runs. There is no status if the command itself had not ended.
    pub fn end(mut self) -> Result<(Option<CommandStatus>, Printed)> {
        let _ = self.socket.shutdown(Shutdown::Write);
        let deadline = Instant::now() + REAP_DEADLINE;
        while !self.has_ended()? {
            if Instant::now() >= deadline {
                bail!(OutOfUse(
                    "the command was killed and does not end: the GPU has stopped answering".into()
                ));
            }
            thread::sleep(POLL);
        }
        let report: Option<Report> = serde_json::from_reader(&self.socket).context(
            "stressd's helper process that starts and stops the command has died, so some \
             of the command's processes may still run",
        )?;
        Ok((report.transpose().map_err(CannotRun)?, self.output.finish()))
    }
}
