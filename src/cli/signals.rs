//! SIGINT, SIGTERM and SIGHUP. Work stops when it next looks at its [`Cancel`], but a read of a silent
//! pipe never looks, so a command that has nothing to lose is ended for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use super::terminal::Terminal;
use crate::cancel::Cancel;
use crate::corpus;
use crate::error::{Cancelled, Exit};

/// How long a command gets to stop by itself.
const GRACE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(50);
/// Its output may be the very pipe that blocks it.
const LAST_WORDS: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Signals {
    /// Set by SIGHUP, in a command that reloads. Any other stops.
    pub reload: AtomicBool,
    may_finish: AtomicBool,
}

impl Signals {
    pub fn listen(
        runtime: &Runtime,
        cancel: &Cancel,
        terminal: &Terminal,
        reloads: bool,
    ) -> Result<Arc<Signals>> {
        let shared = Arc::new(Signals::default());
        for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
            let mut arrivals = runtime.block_on(async { signal(kind) })?;
            let (signals, cancel, terminal) = (shared.clone(), cancel.clone(), terminal.clone());
            runtime.spawn(async move {
                while arrivals.recv().await.is_some() {
                    if reloads && kind == SignalKind::hangup() {
                        signals.reload.store(true, Ordering::Relaxed);
                        continue;
                    }
                    cancel.signal();
                    terminal.hurry();
                    if signals.may_finish.load(Ordering::Relaxed) {
                        corpus::hurry();
                    }
                    signals.wait_for_the_command(&terminal).await;
                    end_the_process(terminal.clone()).await;
                }
            });
        }
        Ok(shared)
    }

    async fn wait_for_the_command(&self, terminal: &Terminal) {
        let (signalled, mut had_room) = (Instant::now(), Instant::now());
        while signalled.elapsed() < GRACE
            || self.may_finish.load(Ordering::Relaxed)
                && had_room.elapsed() < GRACE
                && !terminal.has_been_delivering_for(GRACE)
        {
            tokio::time::sleep(POLL).await;
            if !terminal.is_paused() {
                had_room = Instant::now();
            }
        }
    }

    /// From now on the command may have a coredump to finish, workers to reap and a verdict to give,
    /// so it is ended for it only if nobody takes its output.
    pub fn let_finish(&self) {
        self.may_finish.store(true, Ordering::Relaxed);
    }
}

async fn end_the_process(terminal: Terminal) {
    let say = move || terminal.print_error(&Cancelled.into(), Exit::CannotRun);
    let _ = tokio::time::timeout(LAST_WORDS, tokio::task::spawn_blocking(say)).await;
    std::process::exit(Exit::CannotRun.code().into());
}
