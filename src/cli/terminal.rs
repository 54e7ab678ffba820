//! All output: results, logs, and live progress.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{HumanCount, ProgressBar, ProgressDrawTarget, ProgressStyle};
use nix::errno::Errno;
use nix::libc::PIPE_BUF;
use nix::poll::{PollFd, PollFlags, poll};
use serde::Serialize;

use crate::config::{LogConfig, LogFormat};
use crate::error::Exit;
use crate::machine::{Event, Events};
use crate::sync::lock;

const REDRAW: Duration = Duration::from_millis(200);
/// Where stderr is no terminal, progress is a log line this often.
const LOG_PERIOD: Duration = Duration::from_secs(15);
/// How long after a signal the logs still wait for their reader.
const READER_GRACE: Duration = Duration::from_millis(200);
const READER_POLL_MS: u8 = 20;

#[derive(Clone)]
pub struct Terminal {
    json: bool,
    bar: ProgressBar,
    delivering_since: Arc<Mutex<Option<Instant>>>,
    signalled: Arc<OnceLock<Instant>>,
}

/// Findings and logs come from anywhere, and their text must not drive the terminal.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}

impl Terminal {
    pub fn new(json: bool) -> Terminal {
        let (delivering_since, signalled) = Default::default();
        Terminal { json, bar: ProgressBar::hidden(), delivering_since, signalled }
    }

    /// From now on, logs that nobody takes are dropped, so that the work can come to its end.
    pub fn hurry(&self) {
        self.signalled.get_or_init(Instant::now);
    }

    /// A write that has blocked cannot be called back, so it writes only what there is room for.
    fn log(&self, text: &[u8]) -> io::Result<()> {
        let mut stderr = io::stderr().lock();
        for piece in text.chunks(PIPE_BUF) {
            loop {
                let is_late = self.signalled.get().is_some_and(|at| at.elapsed() >= READER_GRACE);
                let room = &mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)];
                match poll(room, if is_late { 0 } else { READER_POLL_MS }) {
                    Ok(0) if is_late => return Err(io::ErrorKind::WouldBlock.into()),
                    Ok(0) | Err(Errno::EINTR) => {}
                    _ => break,
                }
            }
            stderr.write_all(piece)?;
        }
        Ok(())
    }

    /// Writes a result when the work is over. Its reader may never take it.
    pub fn deliver<T>(&self, write: impl FnOnce() -> T) -> T {
        *lock(&self.delivering_since) = Some(Instant::now());
        let written = write();
        *lock(&self.delivering_since) = None;
        written
    }

    pub fn has_been_delivering_for(&self, time: Duration) -> bool {
        lock(&self.delivering_since).is_some_and(|since| since.elapsed() >= time)
    }

    /// As after Ctrl-S. The progress line then blocks whoever updates it.
    pub fn is_paused(&self) -> bool {
        let stderr = io::stderr();
        let room = &mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)];
        stderr.is_terminal() && poll(room, READER_POLL_MS) == Ok(0)
    }

    pub fn start_logging(&self, log: &LogConfig) {
        let terminal = self.clone();
        let logs = tracing_subscriber::fmt()
            .with_max_level(log.level)
            .with_target(false)
            .with_writer(move || terminal.clone());
        match log.format {
            LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).init(),
            LogFormat::Json => logs.json().init(),
            LogFormat::Journal => logs.event_format(super::journald::Journald).init(),
        }
    }

    /// Prints a command's one result: `value` with `--json`, or else `text`.
    pub fn print(&self, value: &impl Serialize, text: &dyn Display) -> Result<()> {
        self.bar.finish_and_clear();
        let output = if self.json {
            serde_json::to_string_pretty(value)?
        } else {
            printable(&text.to_string())
        };
        match self.deliver(|| writeln!(io::stdout(), "{}", output.trim_end())) {
            // A reader such as `head` has seen enough, and the exit code still counts.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => Ok(written?),
        }
    }

    pub fn print_error(&self, error: &anyhow::Error, exit: Exit) {
        self.bar.finish_and_clear();
        let message = format!("{error:#}");
        let _ = self.log(format!("error: {}\n", printable(&message.replace('\r', ""))).as_bytes());
        if self.json {
            let _ =
                self.print(&serde_json::json!({ "error": message, "exit_code": exit.code() }), &"");
        }
    }

    /// Shows a hunt's events as they come.
    pub fn follow(&self) -> Events {
        self.bar.set_draw_target(ProgressDrawTarget::stderr());
        if let Ok(style) = ProgressStyle::with_template("{spinner} {elapsed_precise} {wide_msg}") {
            self.bar.set_style(style);
        }
        self.bar.enable_steady_tick(REDRAW);
        let (trials, launches, findings, doing) = Default::default();
        let progress = Mutex::new(Progress {
            bar: self.bar.clone(),
            trials,
            launches,
            findings,
            doing,
            shown: Instant::now(),
        });
        Arc::new(move |event| lock(&progress).see(event))
    }
}

/// Log lines go above the progress line.
impl Write for Terminal {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // With stderr gone there is nobody to tell, and the run should go on.
        let _ = self.bar.suspend(|| self.log(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Progress {
    bar: ProgressBar,
    trials: u64,
    launches: u64,
    findings: u64,
    doing: BTreeMap<usize, String>,
    shown: Instant,
}

impl Progress {
    fn see(&mut self, event: Event) {
        let routine = matches!(event, Event::Trial { .. });
        match event {
            Event::Trial { launches, .. } => {
                (self.trials, self.launches) =
                    (self.trials + 1, self.launches + u64::from(launches))
            }
            Event::Activity { gpu, doing } => {
                tracing::info!(gpu, "{doing}");
                self.doing.insert(gpu, doing.into());
            }
            Event::Found { gpu, title, new, .. } => {
                tracing::warn!(gpu, new, "found: {title}");
                self.findings += 1;
            }
            _ => return,
        }
        if self.bar.is_hidden() {
            if self.shown.elapsed() >= LOG_PERIOD {
                tracing::info!(
                    trials = self.trials,
                    launches = self.launches,
                    findings = self.findings,
                    "progress"
                );
                self.shown = Instant::now();
            }
        } else if !routine || self.shown.elapsed() >= REDRAW {
            let doing: Vec<String> =
                self.doing.iter().map(|(gpu, doing)| format!("GPU {gpu} {doing}")).collect();
            let (trials, launches) = (HumanCount(self.trials), HumanCount(self.launches));
            self.bar.set_message(format!(
                "{trials} trials, {launches} checked launches, {} found | {}",
                self.findings,
                doing.join(", ")
            ));
            self.shown = Instant::now();
        }
    }
}
