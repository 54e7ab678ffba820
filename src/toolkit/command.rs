//! Runs an outside tool so that it cannot hang stressd, flood its memory or outlive its turn.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use crate::sync::lock;

/// What is kept of each stream. The rest is read and dropped.
const MAX_OUTPUT: u64 = 64 << 20;
const POLL: Duration = Duration::from_millis(2);
/// A process that is stuck inside the GPU driver survives SIGKILL.
const REAP_DEADLINE: Duration = Duration::from_secs(5);
/// A descendant that left the process group can hold a pipe open for ever.
const DRAIN_DEADLINE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Finished {
    /// None if it was killed at the deadline, or cancelled.
    pub status: Option<ExitStatus>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `command` with no stdin, in a process group of its own: a terminal's Ctrl-C does not reach
/// it, and whatever it started ends with it.
pub fn run_bounded(
    command: Command,
    deadline: Duration,
    cancelled: &dyn Fn() -> bool,
) -> anyhow::Result<Finished> {
    run_bounded_on(Stdio::null(), command, deadline, cancelled)
}

/// The same, with something to read.
pub fn run_bounded_on(
    stdin: Stdio,
    mut command: Command,
    deadline: Duration,
    cancelled: &dyn Fn() -> bool,
) -> anyhow::Result<Finished> {
    let program = command.get_program().display().to_string();
    let (stdout, stdout_end) = Capture::start()?;
    let (stderr, stderr_end) = Capture::start()?;
    command.process_group(0).stdin(stdin).stdout(stdout_end).stderr(stderr_end);
    let mut child = command.spawn().with_context(|| format!("cannot start {program}"))?;
    // It holds our copies of the pipes' write ends.
    drop(command);

    let pid = Pid::from_raw(child.id().cast_signed());
    let ended_by_itself = ends_within(pid, deadline, cancelled);
    // The leader is not reaped yet, so the group's id cannot have passed to a stranger.
    let _ = killpg(pid, Signal::SIGKILL);
    anyhow::ensure!(
        ends_within(pid, REAP_DEADLINE, &|| false),
        "{program} (process {pid}) was killed and has not ended"
    );
    let status = child.wait().with_context(|| format!("cannot reap {program}"))?;
    let drained_by = Instant::now() + DRAIN_DEADLINE;
    Ok(Finished {
        status: ended_by_itself.then_some(status),
        stdout: stdout.text(drained_by),
        stderr: stderr.text(drained_by),
    })
}

/// Waits for the process to end, and leaves it unreaped.
fn ends_within(pid: Pid, deadline: Duration, cancelled: &dyn Fn() -> bool) -> bool {
    let start = Instant::now();
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    while waitid(Id::Pid(pid), peek) == Ok(WaitStatus::StillAlive) {
        if cancelled() || start.elapsed() >= deadline {
            return false;
        }
        thread::sleep(POLL);
    }
    true
}

/// One output stream, read on a thread so that a full pipe never stalls the tool.
struct Capture {
    bytes: SharedBytes,
    at_end: mpsc::Receiver<()>,
}

impl Capture {
    fn start() -> io::Result<(Capture, io::PipeWriter)> {
        let (mut reader, writer) = io::pipe()?;
        let bytes = SharedBytes::default();
        let (reached_end, at_end) = mpsc::channel();
        let mut kept = bytes.clone();
        thread::Builder::new().name("tool-output".into()).spawn(move || {
            let _ = io::copy(&mut reader.by_ref().take(MAX_OUTPUT), &mut kept);
            let _ = io::copy(&mut reader, &mut io::sink());
            let _ = reached_end.send(());
        })?;
        Ok((Capture { bytes, at_end }, writer))
    }

    fn text(self, deadline: Instant) -> String {
        let _ = self.at_end.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        let bytes = lock(&self.bytes.0);
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

#[derive(Clone, Default)]
struct SharedBytes(Arc<Mutex<Vec<u8>>>);

impl Write for SharedBytes {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        lock(&self.0).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        command
    }

    /// An orphan stays a zombie where no init process reaps it.
    fn dies(pid: &str) -> bool {
        (0..500).any(|_| {
            thread::sleep(Duration::from_millis(10));
            let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.trim()));
            stat.map_or(true, |stat| stat.contains(") Z "))
        })
    }

    #[test]
    fn gives_the_status_and_both_streams() {
        let script = r"cat; printf 'out\377'; echo err >&2; exit 7";
        let finished = run_bounded(shell(script), LONG, &|| false).unwrap();
        assert_eq!(finished.status.unwrap().code(), Some(7));
        assert_eq!((&*finished.stdout, &*finished.stderr), ("out\u{fffd}", "err\n"));
    }

    #[test]
    fn the_tool_leads_its_own_process_group() {
        let finished = run_bounded(shell("cut -d' ' -f1,5 /proc/$$/stat"), LONG, &|| false);
        let stdout = finished.unwrap().stdout;
        let (pid, group) = stdout.trim().split_once(' ').unwrap();
        assert_eq!(pid, group);
    }

    #[test]
    fn the_deadline_kills_its_children_too_and_keeps_what_it_printed() {
        let tool = shell("sleep 60 & echo $!; wait");
        let finished = run_bounded(tool, Duration::from_secs(1), &|| false).unwrap();
        assert_eq!(finished.status, None);
        assert!(finished.stdout.trim().parse::<u32>().is_ok() && dies(&finished.stdout));
    }

    #[test]
    fn a_child_left_behind_is_killed() {
        let finished = run_bounded(shell("sleep 60 & echo $!"), LONG, &|| false).unwrap();
        assert!(finished.status.unwrap().success());
        assert!(dies(&finished.stdout));
    }

    #[test]
    fn cancelling_does_not_wait_for_the_deadline() {
        let start = Instant::now();
        let cancelled = || start.elapsed() > Duration::from_millis(50);
        assert_eq!(run_bounded(shell("sleep 60"), LONG, &cancelled).unwrap().status, None);
        assert!(start.elapsed() < Duration::from_secs(5));
    }

    #[test]
    fn a_flood_is_cut_and_the_tool_still_ends() {
        let finished = run_bounded(shell("head -c 70000000 /dev/zero"), LONG, &|| false).unwrap();
        assert!(finished.status.unwrap().success());
        assert_eq!(finished.stdout.len() as u64, MAX_OUTPUT);
    }

    #[test]
    fn a_missing_program_is_named() {
        let error = run_bounded(Command::new("/no/such/tool"), LONG, &|| false).unwrap_err();
        assert_eq!(error.to_string(), "cannot start /no/such/tool");
    }
}
