//! Tells the supervisor how far a job has come. It runs on a thread of its own and reads only host
//! memory, so it goes on while every CUDA call blocks.

use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use super::Replies;
use super::plans::Mailbox;
use crate::abi::mailbox::{MAILBOX_BYTES, MailboxReader};
use crate::protocol::{HEARTBEAT, Heartbeat, Phase, Reply};
use crate::recipe::AlgoConfig;
use crate::sync::lock;

#[derive(Clone, Default)]
pub struct JobProgress(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// That of the job in hand, if there is one.
    phase: Option<Phase>,
    steps: u64,
    algorithm: Option<AlgoConfig>,
}

impl JobProgress {
    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    pub fn step(&self, phase: Phase) {
        let mut progress = self.lock();
        (progress.phase, progress.steps) = (Some(phase), progress.steps + 1);
    }

    pub fn phase(&self) -> Option<Phase> {
        self.lock().phase
    }

    pub fn chose(&self, algorithm: Option<AlgoConfig>) {
        self.lock().algorithm = algorithm;
    }

    pub fn rest(&self) {
        let mut progress = self.lock();
        (progress.phase, progress.algorithm) = (None, None);
    }

    pub fn report(self, mailbox: Mailbox, replies: Replies) {
        let mut reader = MailboxReader::new(MAILBOX_BYTES);
        for look in 0.. {
            thread::sleep(HEARTBEAT);
            mailbox.read_records(&mut reader, look);
            // Sent under the lock, so that no heartbeat of one job follows its report.
            let progress = self.lock();
            if let State { phase: Some(phase), steps, algorithm } = *progress {
                replies.send(&Reply::Heartbeat(Heartbeat {
                    phase,
                    steps,
                    launch: reader.last_launch(),
                    standing: reader.stuck_waits(look),
                    algorithm,
                }));
            }
        }
    }
}
