//! Attends one job of one worker until it ends, in any of the ways that it can.

use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::{timeout, timeout_at};

use super::child::{Heard, Worker};
use super::watch::{JobWatch, Judgement, Limits};
use crate::cancel::Cancel;
use crate::coredump;
use crate::protocol::{HEARTBEAT, Heartbeat, JobEnding, Phase, Reply, Report};
use crate::telemetry::Monitor;
use crate::verdict::{Fault, NvmlTrace, NvmlVerdict};

/// How long the driver gets to begin a dump, for each way of asking.
const DUMP_START: Duration = Duration::from_millis(1000);

pub enum End {
    Reported(Report),
    Hung {
        last: Heartbeat,
        nvml: Result<NvmlTrace, String>,
    },
    Interrupted,
    /// The worker said why it cannot go on.
    Broken(String),
    /// It died, fell silent or babbled.
    Lost(String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Dump {
    None,
    Writing,
    Written,
}

pub struct Attendant<'a> {
    worker: &'a mut Worker,
    limits: &'a Limits,
    dump: Dump,
}

impl<'a> Attendant<'a> {
    pub fn new(worker: &'a mut Worker, limits: &'a Limits) -> Attendant<'a> {
        Attendant { worker, limits, dump: Dump::None }
    }

    /// `silence` is how long the first reply may take. `may_hang` is called while the job looks as if it
    /// will cost the worker.
    pub async fn job(
        &mut self,
        mut silence: Duration,
        monitor: &Monitor,
        cancel: &Cancel,
        mut may_hang: impl FnMut(),
    ) -> End {
        let mut watch = JobWatch::default();
        let mut last_progress = Instant::now();
        let mut signalled: Option<Instant> = None;
        loop {
            // Counted in ticks and not by the clock, like heartbeats.
            let heard = timeout(HEARTBEAT, self.worker.hear()).await;
            silence =
                if heard.is_ok() { self.limits.silence } else { silence.saturating_sub(HEARTBEAT) };
            match heard {
                Ok(Heard::Reply(Reply::Done(report))) => return End::Reported(*report),
                Ok(Heard::Reply(Reply::Broken(reason))) => return End::Broken(reason),
                Ok(Heard::Reply(Reply::Heartbeat(heartbeat))) => {
                    let nvml = || {
                        monitor
                            .trace(last_progress)
                            .map_or(NvmlVerdict::Unknown, |trace| trace.verdict)
                    };
                    match watch.heartbeat(heartbeat, self.limits, nvml) {
                        Judgement::Progress => last_progress = Instant::now(),
                        Judgement::Undecided if watch.may_hang() => may_hang(),
                        Judgement::Undecided => {}
                        Judgement::Hang if self.dump == Dump::Written => {
                            return died_of_exception(&watch);
                        }
                        Judgement::Hang => {
                            return End::Hung {
                                last: watch.last,
                                nvml: monitor.trace(last_progress),
                            };
                        }
                        Judgement::HostStuck => {
                            return End::Lost(
                                "the worker process makes no progress, though no kernel is running"
                                    .into(),
                            );
                        }
                    }
                }
                Ok(Heard::DumpStarted) => {
                    self.dump = Dump::Writing;
                    if let Some(report) = self.finish_dump().await {
                        return End::Reported(report);
                    }
                }
                Ok(Heard::DumpDone) => self.dump = Dump::Written,
                Ok(Heard::Babble(line)) => return End::Lost(format!("the worker wrote {line:?}")),
                Ok(Heard::Closed) if self.dump != Dump::None => return died_of_exception(&watch),
                Ok(Heard::Closed) => return End::Lost("the worker ended".into()),
                Err(_) if silence.is_zero() => {
                    return End::Lost("the worker does not answer".into());
                }
                Err(_) => {}
            }
            if cancel.was_signalled() {
                let waited = signalled.get_or_insert_with(Instant::now).elapsed();
                let stands =
                    !watch.last.standing.is_empty() && watch.quiet >= self.limits.hang.standing.0;
                if stands {
                    return End::Hung { last: watch.last, nvml: monitor.trace(last_progress) };
                } else if waited >= self.limits.grace && self.dump != Dump::None {
                    return died_of_exception(&watch);
                } else if waited >= self.limits.grace {
                    if watch.last.phase == Phase::Waiting {
                        tracing::warn!(
                            "a trial had made no progress for {:?} when the run was stopped",
                            watch.quiet
                        );
                    }
                    return End::Interrupted;
                }
            }
        }
    }

    /// Waits for a dump that has begun, whatever the signals: killing the worker now would ruin it.
    /// Returns the job's report if that came meanwhile.
    async fn finish_dump(&mut self) -> Option<Report> {
        let deadline = tokio::time::Instant::now() + self.limits.dump;
        let mut report = None;
        while self.dump == Dump::Writing {
            match timeout_at(deadline, self.worker.hear()).await {
                Ok(Heard::DumpDone) => self.dump = Dump::Written,
                Ok(Heard::Reply(Reply::Done(done))) => report = report.or(Some(*done)),
                Ok(Heard::Closed) | Err(_) => break,
                Ok(_) => {}
            }
        }
        report
    }

    async fn dump_starts(&mut self, wait: Duration) -> bool {
        let started = async {
            while self.dump == Dump::None {
                match self.worker.hear().await {
                    Heard::DumpStarted => self.dump = Dump::Writing,
                    Heard::DumpDone => self.dump = Dump::Written,
                    Heard::Closed => break,
                    _ => {}
                }
            }
        };
        let _ = timeout(wait, started).await;
        self.dump != Dump::None
    }

    /// Makes the driver dump a kernel that hangs.
    pub async fn dump_hang(&mut self) -> Result<(), String> {
        // The request blocks, so it has a thread, which asks this task each time whether the dump begins.
        let (ask, mut questions) = mpsc::unbounded_channel();
        let begins = move || {
            let (answer, answered) = oneshot::channel();
            ask.send(answer).is_ok() && answered.blocking_recv() == Ok(true)
        };
        let pipe = self.worker.dump_pipe();
        let request = spawn_blocking(move || coredump::request(&pipe, DUMP_START, begins));
        while let Some(answer) = questions.recv().await {
            let _ = answer.send(self.dump_starts(DUMP_START).await);
        }
        if let Err(error) = request.await.unwrap_or_else(|panic| Err(panic.into())) {
            return Err(format!("the driver's coredump pipe does not open ({error})"));
        }
        self.dump_result().await
    }

    /// Waits for the dump that a device exception brings. Its progress lines come on another pipe
    /// than the report, so they can be a little behind.
    pub async fn dump_fault(&mut self) -> Result<(), String> {
        if !self.worker.dumps_faults {
            return Err("none was asked for, since the fault was a repeat".into());
        }
        self.dump_starts(DUMP_START / 4).await;
        self.dump_result().await
    }

    async fn dump_result(&mut self) -> Result<(), String> {
        self.finish_dump().await;
        match self.dump {
            Dump::Written => Ok(()),
            Dump::Writing => Err("the driver did not finish it".into()),
            Dump::None => Err("the driver did not write one".into()),
        }
    }
}

/// The driver dumped an exception, and the worker did not live to name it.
fn died_of_exception(watch: &JobWatch) -> End {
    let fault = Fault { error: Fault::UNNAMED.into(), launch: watch.last.launch };
    End::Reported(Report { algorithm: watch.last.algorithm, ..Report::of(JobEnding::Fault(fault)) })
}
