//! A GPU on which a search goes on beside an investigation, which can ask to have it alone.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::{Mutex, OwnedMutexGuard};

use super::Executor;

#[derive(Default)]
pub struct SharedGpu {
    is_wanted: AtomicBool,
    /// It is fair, so a search that lets go of it cannot take it straight back.
    turn: Arc<Mutex<()>>,
}

impl SharedGpu {
    /// The search holds this while it has trials in flight.
    pub fn turn(&self) -> OwnedMutexGuard<()> {
        self.turn.clone().blocking_lock_owned()
    }

    /// The search then starts no more trials in this turn.
    pub fn is_wanted(&self) -> bool {
        self.is_wanted.load(Ordering::SeqCst)
    }
}

impl Executor {
    /// Waits until a search beside it has no trial in flight. It starts none while the result lives.
    #[must_use]
    pub fn have_the_gpu_alone(&self) -> Option<OwnedMutexGuard<()>> {
        let shared = self.shared_gpu.as_ref()?;
        shared.is_wanted.store(true, Ordering::SeqCst);
        let turn = shared.turn();
        shared.is_wanted.store(false, Ordering::SeqCst);
        Some(turn)
    }
}
