//! Runs jobs on one GPU through a worker that it can always replace. It never opens a CUDA context,
//! and it keeps each job until that is answered, so a dead worker loses nothing.
//!
//! A worker reports every 50 ms which launch has started and which fuses stand, and `verdict::hang` has
//! the deadlines. At a hang the driver is asked for a dump, the worker is killed and reaped, and the next
//! one must pass a health check. That one is started as soon as a job has stood for 0.2 s, and opens its
//! context only when it takes over.

mod attend;
mod child;
mod crew;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::VecDeque;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, bail};
use tempfile::TempDir;

use attend::{Attendant, End};
pub use child::WorkerSetup;
use child::{Worker, dump_in};
pub use crew::Crew;
pub use watch::Limits;

use crate::cancel::Cancel;
use crate::coredump::DumpDialect;
use crate::error::{Cancelled, CannotRun};
use crate::protocol::{Heartbeat, Job, JobEnding, Report};
use crate::telemetry::Monitor;
use crate::toolkit::sanitizer::NO_COREDUMP;
use crate::verdict::Evidence;

/// Workers that may be lost in a row before the GPU is given up.
const MAX_LOSSES: u32 = 3;
/// A kernel that the Sanitizer API has patched is slow and moves little memory, which looks like a hang.
/// So it gets this many times as long.
const SANITIZER_SLOWDOWN: u32 = 8;

/// The GPU is broken, and another worker would not help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OutOfUse(pub String);

pub struct Task {
    /// `None` if any worker will do.
    pub process: Option<WorkerSetup>,
    /// A dump takes seconds when many CTAs are resident, so repeats of a fault go without.
    pub dump_faults: bool,
    /// It is expected to hang as another did, so that is caught early and not dumped.
    pub repeats_a_hang: bool,
    pub job: Job,
}

#[expect(clippy::large_enum_variant, reason = "nearly every answer is a report")]
pub enum Answer {
    Reported(Report),
    /// Its last heartbeat.
    Hung(Heartbeat),
    Interrupted,
}

/// What was collected before a worker was killed.
#[derive(Default)]
pub struct Remains {
    pub evidence: Evidence,
    dump_folder: Option<TempDir>,
}

impl Remains {
    /// It is deleted with the remains.
    pub fn dump(&self) -> Option<PathBuf> {
        self.dump_folder.as_ref().map(dump_in)
    }
}

#[derive(Clone)]
pub struct WorkerSettings {
    /// The program and its arguments, before `serve`.
    pub command: Vec<OsString>,
    pub gpu: String,
    pub dump_dialect: DumpDialect,
    pub limits: Limits,
    /// A job that launches nothing. Each new worker must find all of its outputs unwritten, which
    /// shows that the GPU answers and that the comparison can fail.
    pub health_check: Job,
    /// What [`crate::device::Device::unproven`] says, and the file that is made once the health
    /// check's kernel has passed on this machine. From then on a failure is the GPU's.
    pub unproven: Option<(String, PathBuf)>,
}

impl WorkerSettings {
    fn spawn(&self, process: WorkerSetup, dumps_faults: bool) -> Result<Worker> {
        Worker::spawn(&self.command, &self.gpu, self.dump_dialect, process, dumps_faults)
    }
}

/// One worker, and its successors.
struct Supervisor {
    settings: WorkerSettings,
    monitor: Monitor,
    cancel: Cancel,
    worker: Option<Worker>,
    /// Started ahead for a worker that is likely to be lost. It opens no context until its first job.
    spare: Option<Worker>,
    /// The last worker was lost to a device exception, and repeats of that are likely.
    has_faulted: bool,
    queue: VecDeque<Task>,
    /// How many tasks at the front of the queue the worker has.
    sent: usize,
    ever_healthy: bool,
    /// For each worker started since this was last taken, whether the one before it was lost.
    starts: Vec<bool>,
    lost_the_last: bool,
}

impl Supervisor {
    fn new(settings: WorkerSettings, monitor: Monitor, cancel: Cancel) -> Supervisor {
        Supervisor {
            settings,
            monitor,
            cancel,
            worker: None,
            spare: None,
            has_faulted: false,
            queue: VecDeque::new(),
            sent: 0,
            ever_healthy: false,
            starts: Vec::new(),
            lost_the_last: false,
        }
    }

    /// A worker that suits the task gets it at once, so that it never waits for the next.
    fn submit(&mut self, task: Task) -> Result<()> {
        self.queue.push_back(task);
        self.send()
    }

    /// Takes back the latest tasks, as far as no worker has them. Returns how many.
    fn withdraw_unsent(&mut self) -> usize {
        self.queue.drain(self.sent..).count()
    }

    fn send(&mut self) -> Result<()> {
        let Some(worker) = &self.worker else { return Ok(()) };
        while let Some(task) = self.queue.get(self.sent)
            && task.process.as_ref().is_none_or(|process| *process == worker.process)
            && (worker.dumps_faults || !task.dump_faults)
        {
            worker.send(&task.job)?;
            self.sent += 1;
        }
        Ok(())
    }

    /// The answer to the oldest task. An error means that this GPU is of no more use.
    async fn next(&mut self) -> Result<(Answer, Remains)> {
        let mut losses = 0;
        loop {
            let started = Instant::now();
            let (end, dump) = self.attend_oldest().await?;
            let mut remains = Remains::default();
            let answer = match end {
                End::Reported(report) => Answer::Reported(report),
                End::Interrupted => Answer::Interrupted,
                End::Hung { last, nvml } => {
                    let missing = nvml.as_ref().err().map(|why| format!("No NVML trace: {why}"));
                    remains.evidence = Evidence {
                        nvml: nvml.ok(),
                        missing: missing.into_iter().collect(),
                        ..Evidence::default()
                    };
                    Answer::Hung(last)
                }
                End::Broken(why) | End::Lost(why) => {
                    let why = self.bury(why).await?;
                    losses += 1;
                    if losses == MAX_LOSSES {
                        bail!("{MAX_LOSSES} workers in a row were lost; the last time, {why}");
                    }
                    tracing::warn!("{why}; starting another");
                    continue;
                }
            };
            self.queue.pop_front();
            self.sent = self.sent.saturating_sub(1);
            if dump.is_some() || matches!(answer, Answer::Interrupted) {
                if self.cancel.was_signalled() {
                    self.dismiss_spare().await?;
                }
                let dumped = started.elapsed();
                let folder = self.stop().await?;
                tracing::debug!(?dumped, killed = ?started.elapsed(), "a trial ended its worker process");
                remains.evidence.xids = self.monitor.xids_since(started);
                match dump {
                    Some(Ok(())) => remains.dump_folder = folder,
                    Some(Err(why)) => remains.evidence.missing.push(format!("No coredump: {why}")),
                    None => {}
                }
            }
            return Ok((answer, remains));
        }
    }

    /// With the end comes how the dump went, if the worker's context is now lost.
    async fn attend_oldest(&mut self) -> Result<(End, Option<Result<(), String>>)> {
        if self.sent == 0
            && let Some(end) = self.start().await?
        {
            return Ok((end, None));
        }
        let Some(worker) = &mut self.worker else { bail!("there is no task to wait for") };
        let is_a_repeat = self.queue.front().is_some_and(|task| task.repeats_a_hang);
        let mut limits = self.settings.limits;
        limits.hang = if is_a_repeat { limits.hang.for_repeats() } else { limits.hang };
        let (process, dumps_faults) = (worker.process.clone(), worker.dumps_faults);
        if process.uses_sanitizer() {
            limits.hang.unfused *= SANITIZER_SLOWDOWN;
        }
        let start_spare = || {
            let start = || self.settings.spawn(process.clone(), dumps_faults).ok();
            self.spare = self.spare.take().or_else(start);
        };
        let mut attendant = Attendant::new(worker, &limits);
        let end = attendant.job(limits.silence, &self.monitor, &self.cancel, start_spare).await;
        let dump = match &end {
            End::Hung { .. } | End::Reported(Report { ending: JobEnding::Fault(_), .. })
                if process.uses_sanitizer() =>
            {
                Some(Err(NO_COREDUMP.into()))
            }
            End::Hung { .. } if is_a_repeat => {
                Some(Err("none was asked for, since the hang was a repeat".into()))
            }
            End::Hung { .. } => Some(attendant.dump_hang().await),
            End::Reported(Report {
                ending: JobEnding::Fault(_) | JobEnding::Forced { context_lost: true, .. },
                ..
            }) => Some(attendant.dump_fault().await),
            _ => None,
        };
        self.has_faulted = dump.is_some() && matches!(end, End::Reported(_));
        Ok((end, dump))
    }

    /// Starts a worker for the oldest task and checks the GPU's health. Returns how that ended if
    /// the worker did not come through.
    async fn start(&mut self) -> Result<Option<End>> {
        self.stop().await?;
        if self.cancel.was_signalled() {
            return Ok(Some(End::Interrupted));
        }
        let (WorkerSettings { limits, health_check, unproven, .. }, started) =
            (&self.settings, Instant::now());
        let process = self.queue.front().and_then(|task| task.process.clone()).unwrap_or_default();
        let dump_faults = self.queue.front().is_some_and(|task| task.dump_faults);
        // One that dumps faults will do for any task, but would make each repeat of a fault take seconds.
        let suits = |spare: &Worker| {
            let dumps = spare.dumps_faults;
            spare.process == process && (dumps == dump_faults || dumps && !self.has_faulted)
        };
        let spare = self.spare.take().filter(suits);
        let worker = spare.map_or_else(|| self.settings.spawn(process.clone(), dump_faults), Ok)?;
        let worker = self.worker.insert(worker);
        if self.has_faulted {
            self.spare = self.settings.spawn(process, dump_faults).ok();
        }
        self.starts.push(std::mem::take(&mut self.lost_the_last));
        worker.send(health_check)?;
        let mut unproven =
            unproven.as_ref().filter(|(_, proof)| !self.ever_healthy && !proof.exists());
        let problem = match Attendant::new(worker, limits)
            .job(limits.host, &self.monitor, &self.cancel, || ())
            .await
        {
            End::Reported(Report { ending: JobEnding::Wrong(wrong), .. })
                if wrong.unwritten == wrong.outputs =>
            {
                self.ever_healthy = true;
                unproven.inspect(|(_, proof)| drop(std::fs::write(proof, "")));
                tracing::debug!(took = ?started.elapsed(), "a worker is ready");
                return self.send().map(|()| None);
            }
            End::Broken(why) if !self.ever_healthy => {
                bail!(CannotRun(format!("the GPU cannot be used: {why}")))
            }
            End::Reported(Report { ending: JobEnding::Refused(why), .. }) if !self.ever_healthy => {
                bail!(CannotRun(format!("the GPU cannot be used: {why}")))
            }
            // Another process may have taken the memory.
            End::Reported(Report { ending: JobEnding::Refused(why), .. }) => {
                bail!("the GPU could not run its health check: {why}")
            }
            End::Reported(Report { ending: JobEnding::Fault(fault), .. }) => {
                unproven.take_if(|_| fault.points_to_hardware());
                fault.error
            }
            End::Reported(_) => {
                "a test that leaves the output unwritten on purpose was not reported as wrong"
                    .into()
            }
            // Beside a warm-up, NVML's readings are those of the other worker's trials.
            End::Hung { .. } if self.queue.front().is_some_and(|task| task.job.is_warm_up) => {
                bail!("the health check of the second worker did not end")
            }
            End::Hung { .. } => "it hangs".into(),
            end => return Ok(Some(end)),
        };
        if let Some((unproven, _)) = unproven {
            bail!(CannotRun(format!("the first health check failed: {problem}. {unproven}")));
        }
        bail!(OutOfUse(format!("the GPU failed its health check, and is out of use: {problem}")))
    }

    /// Starts a worker, unless there is one.
    async fn start_worker(&mut self) -> Result<()> {
        if self.worker.is_some() {
            return Ok(());
        }
        match self.start().await? {
            None => Ok(()),
            Some(End::Broken(why) | End::Lost(why)) => bail!(self.bury(why).await?),
            Some(_) => self.stop().await.and(Err(Cancelled.into())),
        }
    }

    /// Reaps a lost worker, and adds to `why` how it ended.
    async fn bury(&mut self, why: String) -> Result<String> {
        (self.sent, self.lost_the_last) = (0, true);
        let Some(worker) = &mut self.worker else { return Ok(why) };
        let status = worker.end(self.settings.limits.reap).await?;
        let why = format!("{why} ({status}){}", worker.last_words());
        self.worker = None;
        Ok(why)
    }

    async fn dismiss_spare(&mut self) -> Result<()> {
        self.has_faulted = false;
        let Some(mut spare) = self.spare.take() else { return Ok(()) };
        spare.end(self.settings.limits.reap).await.map(drop)
    }

    /// Kills and reaps the worker, and returns its folder. Its tasks stay queued. The worker is kept
    /// until it is reaped, so a wait that was called off can be taken up again.
    async fn stop(&mut self) -> Result<Option<TempDir>> {
        self.sent = 0;
        let Some(worker) = &mut self.worker else { return Ok(None) };
        worker.end(self.settings.limits.reap).await?;
        Ok(self.worker.take().map(|worker| worker.folder))
    }
}
