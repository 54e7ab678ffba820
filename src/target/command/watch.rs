//! Watches one run of a command to its end: takes in its processes as they come, dumps the one that
//! fails, and stops the rest.

use std::net::Shutdown;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::compilers::Compilers;
use super::keeper::{CommandStatus, KeptCommand};
use super::library_log;
use super::output::Printed;
use super::process::{self, Alarm, Shared};
use crate::cancel::Cancel;
use crate::coredump::by_process;
use crate::sync::lock;
use crate::verdict::{Failure, Fault};

const POLL: Duration = Duration::from_millis(2);
/// How often the run's folder is looked at.
const FOLDER_PERIOD: Duration = Duration::from_millis(100);
/// A run is not cut while it has been waiting this long for the GPU: that may be its hang.
const SUSPICIOUS: Duration = Duration::from_millis(300);
/// What such a run still gets when the time for all is up.
const GRACE: Duration = Duration::from_secs(4);

/// A process that is none of the command's may have its environment, and stay connected.
const DRAIN_DEADLINE: Duration = Duration::from_secs(2);

/// What a process that is about to be stopped gets to send its traces.
const FETCH_TIME: Duration = Duration::from_millis(400);

/// When a run is stopped, unless it is waiting for the GPU then.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    /// Since it last compiled a module or launched a new kernel. Python can take minutes to get there.
    pub after_start_up: Duration,
    pub at_most: Duration,
}

impl Limit {
    pub const USUAL: Limit =
        Limit { after_start_up: Duration::from_secs(60), at_most: Duration::from_secs(600) };

    pub fn exactly(length: Duration) -> Limit {
        Limit { after_start_up: length, at_most: length }
    }

    /// For the controls of a hunt of this length.
    pub fn within(length: Duration) -> Limit {
        Limit { after_start_up: Limit::USUAL.after_start_up.min(length / 3), at_most: length / 2 }
    }

    pub fn half_as_long_again(self) -> Limit {
        let longer = |length: Duration| length.saturating_add(length / 2);
        Limit { after_start_up: longer(self.after_start_up), at_most: longer(self.at_most) }
    }
}

pub struct RunWatch<'a> {
    pub shared: &'a Shared<'a>,
    pub folder: &'a Path,
    pub dumps: bool,
    pub limit: Limit,
    pub compilers: &'a Compilers,
    pub cancel: &'a Cancel,
}

pub struct Watched {
    /// `None` if it was stopped.
    pub status: Option<CommandStatus>,
    pub printed: Printed,
    /// How long it had been waiting for the GPU then.
    pub waited: Duration,
    pub dump: Option<Result<PathBuf>>,
}

impl RunWatch<'_> {
    pub fn until_the_end(&self, mut kept: KeptCommand, listener: &UnixListener) -> Result<Watched> {
        thread::scope(|scope| {
            let mut attendants = Vec::new();
            let mut take_in = || {
                while let Ok((socket, _)) = listener.accept() {
                    let ours = socket.try_clone()?;
                    let attend = move || {
                        let served = process::attend(&socket, self.shared);
                        let _ = socket.shutdown(Shutdown::Both);
                        served
                    };
                    attendants.push((ours, scope.spawn(attend)));
                }
                Ok(())
            };
            let waited = self.wait(&mut kept, &mut take_in);
            if self.shared.plan.measure.records && !kept.has_ended().unwrap_or(true) {
                thread::sleep(FETCH_TIME);
            }
            let dump = self.dumps.then(|| self.dump()).flatten();
            let ended = kept.end();
            let mut served = Ok(());
            let drained_by = Instant::now() + DRAIN_DEADLINE;
            for (socket, attendant) in attendants {
                while !attendant.is_finished() && Instant::now() < drained_by {
                    thread::sleep(POLL);
                }
                let _ = socket.shutdown(Shutdown::Both);
                served = served
                    .and(attendant.join().unwrap_or_else(|_| Err(anyhow!("stressd panicked"))));
            }
            // A process may fault and end before the alarm is looked at.
            let dump = dump.or_else(|| self.dumps.then(|| self.dump()).flatten());
            let ((status, printed), waited) = (ended?, served.and(waited)?);
            Ok(Watched { status, printed, waited, dump })
        })
    }

    fn wait(
        &self,
        kept: &mut KeptCommand,
        take_in: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Duration> {
        let (started, mut looked, mut due) = (Instant::now(), Instant::now(), None);
        loop {
            take_in()?;
            if looked.elapsed() >= FOLDER_PERIOD {
                looked = Instant::now();
                self.notice_exception();
                library_log::trim(self.folder);
            }
            let board = lock(&self.shared.board);
            let waited = board.waiting.values().copied().max().unwrap_or_default();
            let is_over = match self.cancel.is_due() {
                true => {
                    waited < SUSPICIOUS || due.get_or_insert_with(Instant::now).elapsed() >= GRACE
                }
                false => {
                    waited < SUSPICIOUS && self.is_past_its_limit(started, board.last_new_kernel)
                }
            };
            if board.alarm.is_some()
                || is_over
                || self.cancel.was_signalled()
                || kept.has_ended()?
            {
                return Ok(waited);
            }
            drop(board);
            thread::sleep(POLL);
        }
    }

    fn is_past_its_limit(&self, started: Instant, last_new_kernel: Option<Instant>) -> bool {
        let is_long_ago = |age: Duration| age >= self.limit.after_start_up;
        let last_compile = || self.compilers.last_compile()?.elapsed().ok();
        started.elapsed() >= self.limit.at_most
            || last_new_kernel.is_some_and(|at| is_long_ago(at.elapsed()))
                && last_compile().is_none_or(is_long_ago)
    }

    /// A dump that nobody asked for is of an exception, whether or not the program hears of it.
    fn notice_exception(&self) {
        let mut board = lock(&self.shared.board);
        let dumping = board.gpus.iter().find(|(pid, _)| by_process::has_begun(self.folder, **pid));
        if let Some((&pid, gpu)) = dumping {
            let failure = Failure::Fault(Fault { error: Fault::UNNAMED.into(), launch: None });
            let alarm = Alarm {
                pid,
                gpu: gpu.clone(),
                failure,
                kernel: None,
                suspects: Vec::new(),
                nvml: None,
            };
            board.alarm.get_or_insert(alarm);
        }
    }

    /// It is not cut short by a signal, which would ruin the file.
    fn dump(&self) -> Option<Result<PathBuf>> {
        self.notice_exception();
        let alarm =
            lock(&self.shared.board).alarm.as_ref().map(|alarm| (alarm.pid, alarm.failure.clone()));
        Some(match alarm? {
            (_, Failure::Hang(hang)) if hang.forced => {
                Err(anyhow!("--force-waits had already ended the wait"))
            }
            (pid, Failure::Hang(_)) => by_process::take(self.folder, pid),
            (pid, _) => by_process::of_exception(self.folder, pid),
        })
    }
}
