//! Two workers that take turns on one GPU.
//!
//! A library loads each kernel at its first call, and a claimed SM count needs a new process. Both
//! leave the GPU idle for far longer than the calls keep it busy, and within one process a load
//! waits for running kernels. So a second worker rehearses the library's next calls, launching none
//! of them, while the first runs generated kernels. Only one of the two ever has trials in flight,
//! so a hang, a fault and NVML's readings belong to that one.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::{Answer, Capture, OutOfUse, Settings, Supervisor, Task};
use crate::cancel::Cancel;
use crate::error::Cancelled;
use crate::telemetry::Monitor;

pub struct Crew {
    first: Supervisor,
    /// It is away during a rehearsal, and for good after one has failed.
    second: Option<Supervisor>,
    rehearsal: Option<Rehearsal>,
    /// Tasks that wait for the other worker's turn to end, and all that came after them.
    waiting: VecDeque<Task>,
}

struct Rehearsal {
    call_off: CancellationToken,
    ended: JoinHandle<(Supervisor, Result<()>)>,
}

impl Crew {
    pub fn new(settings: Settings, monitor: Monitor, cancel: Cancel) -> Crew {
        Crew {
            second: Some(Supervisor::new(settings.clone(), monitor.clone(), cancel.clone())),
            first: Supervisor::new(settings, monitor, cancel),
            rehearsal: None,
            waiting: VecDeque::new(),
        }
    }

    /// The workers that run, or that are about to be started.
    pub fn workers(&self) -> usize {
        let active = |it: &&Supervisor| it.worker.is_some() || !it.queue.is_empty();
        self.second.iter().chain([&self.first]).filter(active).count()
            + usize::from(self.rehearsal.is_some())
    }

    /// Whether the first worker is at work, and the second has no call left to run.
    pub fn can_rehearse(&self) -> bool {
        self.first.worker.is_some()
            && self.first.sent > 0
            && self.first.queue.iter().all(|task| task.process.is_none())
            && self.waiting.is_empty()
            && self.second.is_some()
    }

    pub fn is_rehearsing(&self) -> bool {
        self.rehearsal.as_ref().is_some_and(|rehearsal| !rehearsal.ended.is_finished())
    }

    /// Has the second worker load what `tasks` need. From then on it gets the library's calls.
    pub fn rehearse(&mut self, tasks: Vec<Task>) {
        let Some(mut second) = self.second.take() else { return };
        let call_off = CancellationToken::new();
        let called_off = call_off.clone();
        let ended = tokio::spawn(async move {
            let rehearsed = called_off.run_until_cancelled(go_through(&mut second, tasks)).await;
            (second, rehearsed.unwrap_or(Ok(())))
        });
        self.rehearsal = Some(Rehearsal { call_off, ended });
    }

    pub fn submit(&mut self, task: Task) -> Result<()> {
        self.waiting.push_back(task);
        self.hand_over()
    }

    /// Takes back the latest tasks, as far as no worker has them. Returns how many.
    pub fn withdraw_unsent(&mut self) -> usize {
        self.waiting.drain(..).count() + self.both().map(Supervisor::withdraw_unsent).sum::<usize>()
    }

    /// For each worker started since the last call, whether the one before it was lost.
    pub fn take_starts(&mut self) -> Vec<bool> {
        self.both().flat_map(|it| std::mem::take(&mut it.starts)).collect()
    }

    fn both(&mut self) -> impl Iterator<Item = &mut Supervisor> {
        self.second.iter_mut().chain([&mut self.first])
    }

    fn hand_over(&mut self) -> Result<()> {
        while let Some(task) = self.waiting.front() {
            let calls_a_library = task.process.is_some();
            let taker = match &mut self.second {
                None if calls_a_library && self.rehearsal.is_some() => None,
                Some(second) if calls_a_library && second.worker.is_some() => {
                    self.first.queue.is_empty().then_some(second)
                }
                Some(second) if !second.queue.is_empty() => None,
                _ => Some(&mut self.first),
            };
            let Some(taker) = taker else { break };
            self.waiting.pop_front().into_iter().try_for_each(|task| taker.submit(task))?;
        }
        Ok(())
    }

    /// The answer to the oldest task. An error means that this GPU is of no more use.
    pub async fn next(&mut self) -> Result<(Answer, Capture)> {
        if self.first.queue.is_empty() || !self.is_rehearsing() {
            self.end_rehearsal().await?;
            self.hand_over()?;
        }
        let on_second = self.second.as_mut().filter(|second| !second.queue.is_empty());
        let is_seconds_turn = on_second.is_some();
        let acting = on_second.unwrap_or(&mut self.first);
        let answered = acting.next().await?;
        // Under MPS, the end of one client in the middle of a kernel can break the other's context,
        // whose next trial would then seem to fault.
        if acting.worker.is_none() || acting.starts.contains(&true) {
            if is_seconds_turn {
                drop(self.first.stop().await?)
            } else {
                self.stop_second().await?
            }
        }
        self.hand_over()?;
        Ok(answered)
    }

    /// After a failed rehearsal the first worker does it all, and meets that trouble if it is real.
    async fn end_rehearsal(&mut self) -> Result<()> {
        let Some(Rehearsal { ended, .. }) = self.rehearsal.take() else { return Ok(()) };
        let (mut second, rehearsed) = ended.await?;
        let Err(error) = rehearsed else {
            self.second = Some(second);
            return Ok(());
        };
        second.stop().await?;
        if error.is::<OutOfUse>() {
            return Err(error);
        } else if !error.is::<Cancelled>() {
            tracing::info!("going on with one worker, since a second fails: {error:#}");
        }
        Ok(())
    }

    /// What a rehearsal met beside a hang or a fault says nothing of the GPU's health.
    async fn stop_second(&mut self) -> Result<()> {
        if let Some(Rehearsal { call_off, ended }) = self.rehearsal.take() {
            call_off.cancel();
            self.second.insert(ended.await?.0).queue.clear();
        }
        match &mut self.second {
            Some(second) => second.stop().await.map(drop),
            None => Ok(()),
        }
    }

    /// Kills and reaps the workers. Their tasks stay queued.
    pub async fn stop(&mut self) -> Result<()> {
        let stopped = self.first.stop().await.map(drop);
        stopped.and(self.stop_second().await)
    }

    /// Starts a worker, unless there is one.
    pub async fn warm_up(&mut self) -> Result<()> {
        self.first.warm_up().await
    }

    /// Starts a worker only for its health check, and ends it.
    pub async fn check_health(&mut self) -> Result<()> {
        self.stop().await?;
        self.warm_up().await?;
        self.stop().await
    }
}

async fn go_through(second: &mut Supervisor, tasks: Vec<Task>) -> Result<()> {
    for mut task in tasks {
        task.job.rehearsal = true;
        second.submit(task)?;
    }
    while !second.queue.is_empty() {
        second.next().await?;
        ensure!(!second.cancel.was_signalled(), Cancelled);
        ensure!(second.worker.is_some(), "a rehearsal cost its worker");
    }
    Ok(())
}
