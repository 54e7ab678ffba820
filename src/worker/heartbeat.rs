//! Tells the supervisor how far a job has come. It runs on a thread of its own and reads only host
//! memory, so it goes on while every CUDA call blocks.

use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use super::Replies;
use super::driver::HostMemory;
use crate::abi::SiteId;
use crate::abi::mailbox::{FuseRecord, MAILBOX_BYTES, MAILBOX_RECORDS, RECORDS};
use crate::protocol::{HEARTBEAT, Heartbeat, Phase, Reply};
use crate::recipe::AlgoConfig;
use crate::sync::lock;
use crate::verdict::{Hang, StuckWait};

/// The host memory that rewritten kernels write to.
#[derive(Clone, Copy)]
pub struct Mailbox(pub HostMemory);

impl Mailbox {
    pub fn clear(self) {
        self.0.write(&[0; MAILBOX_BYTES / 4]);
    }

    pub fn last_launch(self) -> Option<u32> {
        self.0.read::<1>(0)[0].checked_sub(1)
    }

    pub fn forced(self) -> bool {
        self.0.read::<1>(1) != [0]
    }

    pub fn records(self) -> Vec<FuseRecord> {
        (0..RECORDS).map(|index| FuseRecord(self.0.read(MAILBOX_RECORDS / 4 + 4 * index))).collect()
    }
}

/// Keeps the first waits in order of place, and beyond the limit one for each further site.
pub fn some_of(mut waits: Vec<StuckWait<SiteId>>) -> Vec<StuckWait<SiteId>> {
    waits.sort_by_key(|wait| (wait.launch, wait.cta, wait.warp));
    let mut sites = std::collections::HashSet::new();
    let (kept, limit) = (waits.into_iter().enumerate(), Hang::MAX_WAITS / 2);
    kept.filter(|(index, wait)| sites.insert(wait.site) || *index < limit)
        .map(|(_, wait)| wait)
        .take(Hang::MAX_WAITS)
        .collect()
}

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
        let mut before = mailbox.records();
        loop {
            thread::sleep(HEARTBEAT);
            let now = mailbox.records();
            // Sent under the lock, so that no heartbeat of one job follows its report.
            let progress = self.lock();
            if let State { phase: Some(phase), steps, algorithm } = *progress {
                let standing = some_of(FuseRecord::renewed(&before, &now));
                replies.send(&Reply::Heartbeat(Heartbeat {
                    phase,
                    steps,
                    launch: mailbox.last_launch(),
                    standing,
                    algorithm,
                }));
            }
            before = now;
        }
    }
}
