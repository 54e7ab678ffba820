//! One worker process: starting it, talking to it without ever blocking on it, and ending it.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::StreamExt;
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};

use crate::abi::sanitizer::LIBRARY_VARIABLE;
use crate::coredump::{DumpDialect, dump_folder, require_dump};
use crate::protocol::{Job, Reply};
use crate::toolkit::shim;

const MAX_LINE_BYTES: usize = 1 << 20;
const KEPT_LOG_LINES: usize = 8;
const DUMP_PIPE: &str = "pipe";
const DUMP_POLL: Duration = Duration::from_millis(50);

/// What a worker is started with, and cannot change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WorkerSetup {
    pub env: BTreeMap<String, String>,
    pub claimed_sms: Option<u32>,
}

impl WorkerSetup {
    /// Its kernels are then many times slower, and the driver writes no dumps.
    pub fn uses_sanitizer(&self) -> bool {
        self.env.contains_key(LIBRARY_VARIABLE)
    }
}

pub enum Heard {
    Reply(Reply),
    DumpStarted,
    DumpDone,
    /// Something on stdout that is not the protocol.
    Babble(String),
    Closed,
}

enum Line {
    Stdout(String),
    Stderr(String),
    DumpAppeared,
    DumpIsWhole,
    Closed,
}

pub struct Worker {
    pub process: WorkerSetup,
    pub dumps_faults: bool,
    /// It holds the dump, its pipe and the shim.
    pub folder: TempDir,
    child: Child,
    jobs: mpsc::UnboundedSender<String>,
    lines: mpsc::Receiver<Line>,
    log: VecDeque<String>,
}

impl Worker {
    /// `command` is the program and its arguments, before `serve`.
    pub fn spawn(
        command: &[OsString],
        gpu: &str,
        dialect: DumpDialect,
        process: WorkerSetup,
        dumps_faults: bool,
    ) -> Result<Worker> {
        let (program, arguments) =
            command.split_first().context("the worker's command is empty")?;
        let folder = dump_folder()?;
        let mut command = Command::new(program);
        command.args(arguments).arg("serve").env("CUDA_VISIBLE_DEVICES", gpu).envs(&process.env);
        if !process.uses_sanitizer() {
            let pipe = folder.path().join(DUMP_PIPE);
            command.envs(dialect.variables(&dump_in(&folder), &pipe, dumps_faults));
        }
        if let Some(sms) = process.claimed_sms {
            command.envs(shim::variables(folder.path(), sms)?);
        }
        // In a group of its own, a terminal's Ctrl-C cannot end it in the middle of a dump.
        command
            .process_group(0)
            .kill_on_drop(true)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child =
            command.spawn().with_context(|| format!("cannot start {}", program.display()))?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((mut stdin, stdout), stderr) = pipes.context("the worker has no pipes")?;
        let (jobs, mut unsent) = mpsc::unbounded_channel::<String>();
        tokio::spawn(async move {
            while let Some(job) = unsent.recv().await
                && stdin.write_all(job.as_bytes()).await.is_ok()
            {}
        });
        let (heard, lines) = mpsc::channel(1024);
        if dialect == DumpDialect::Silent {
            tokio::spawn(follow_dump(dump_in(&folder), heard.downgrade()));
        }
        tokio::spawn(forward(stderr, Line::Stderr, heard.clone()));
        tokio::spawn(async move {
            forward(stdout, Line::Stdout, heard.clone()).await;
            // Its last words on stderr say why.
            tokio::time::sleep(Duration::from_millis(20)).await;
            let _ = heard.send(Line::Closed).await;
        });
        Ok(Worker { process, dumps_faults, folder, child, jobs, lines, log: VecDeque::new() })
    }

    /// If the worker is gone, [`Worker::hear`] says so.
    pub fn send(&self, job: &Job) -> Result<()> {
        let _ = self.jobs.send(serde_json::to_string(job)? + "\n");
        Ok(())
    }

    /// It may be cancelled at any await without losing a line.
    pub async fn hear(&mut self) -> Heard {
        loop {
            match self.lines.recv().await {
                Some(Line::Stdout(line)) => {
                    let babble = |_| Heard::Babble(line.chars().take(200).collect());
                    return serde_json::from_str(&line).map_or_else(babble, Heard::Reply);
                }
                Some(Line::DumpAppeared) => return Heard::DumpStarted,
                Some(Line::DumpIsWhole) => return Heard::DumpDone,
                Some(Line::Stderr(line)) => match line.split_once("coredump: ") {
                    // Not every driver puts the prefix of the other steps before it.
                    _ if line.contains("Starting GPU coredump") => return Heard::DumpStarted,
                    Some((_, step)) if step.starts_with("All done") => return Heard::DumpDone,
                    Some(_) => {}
                    None => {
                        tracing::trace!(line, "worker");
                        self.log.push_back(line.chars().take(300).collect());
                        self.log.drain(..self.log.len().saturating_sub(KEPT_LOG_LINES));
                    }
                },
                Some(Line::Closed) | None => return Heard::Closed,
            }
        }
    }

    /// The pipe on which the driver waits for a request to dump.
    pub fn dump_pipe(&self) -> PathBuf {
        self.folder.path().join(DUMP_PIPE)
    }

    pub fn last_words(&self) -> String {
        self.log.iter().map(|line| format!("\n  {line}")).collect()
    }

    /// Kills and reaps it. One that outlives SIGKILL is stuck in the driver.
    pub async fn end(&mut self, deadline: Duration) -> Result<ExitStatus> {
        let pid = self.child.id().unwrap_or_default();
        // Closing its stdin also ends a worker that was started through a wrapper.
        self.jobs = mpsc::unbounded_channel().0;
        let _ = self.child.start_kill();
        let reaped = timeout(deadline, self.child.wait()).await;
        Ok(reaped.with_context(|| {
            super::OutOfUse(format!("worker {pid} was killed and does not end: the GPU has stopped answering, and is out of use"))
        })??)
    }
}

pub fn dump_in(folder: &TempDir) -> PathBuf {
    folder.path().join("dump.nvcudmp")
}

/// For a driver that tells nothing of its dump. It ends with the worker's output.
async fn follow_dump(dump: PathBuf, to: mpsc::WeakSender<Line>) -> Option<()> {
    let mut last_bytes = None;
    loop {
        tokio::time::sleep(DUMP_POLL).await;
        let (to, bytes) = (to.upgrade()?, dump.metadata().ok().map(|file| file.len()));
        if last_bytes.is_none() && bytes.is_some() {
            to.send(Line::DumpAppeared).await.ok()?;
        } else if bytes == last_bytes && require_dump(&dump).is_ok() {
            return to.send(Line::DumpIsWhole).await.ok();
        }
        last_bytes = bytes;
    }
}

async fn forward(stream: impl AsyncRead + Unpin, wrap: fn(String) -> Line, to: mpsc::Sender<Line>) {
    let mut lines = FramedRead::new(
        stream,
        AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), MAX_LINE_BYTES),
    );
    while let Some(line) = lines.next().await {
        let line = line
            .map_or_else(|error| error.to_string(), |bytes| String::from_utf8_lossy(&bytes).into());
        if to.send(wrap(line)).await.is_err() {
            return;
        }
    }
}
