//! What a hunt tells whoever watches it.

use std::path::Path;
use std::sync::Arc;

use crate::case::Case;
use crate::search::Covered;
use crate::verdict::Signature;

#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// The search's next cases, before any of them is launched.
    Episode { index: u64, cases: &'a [Case] },
    /// A case is about to go to the worker, behind at most three others.
    Submitted { case: &'a Case },
    /// A trial ran, with this many checked launches.
    Trial { launches: u32 },
    /// What a GPU turns to.
    Activity { gpu: usize, doing: &'a str },
    /// What the search of each workload has covered so far. It comes every few seconds.
    Covered { workloads: &'a [Covered] },
    /// The first hit of a finding in this run.
    Found { gpu: usize, title: &'a str, signature: &'a Signature, new: bool },
    /// The work on that finding has ended, and it lies in `folder`.
    Settled { folder: &'a Path, new: bool },
    /// A worker was started. If the one before it was `lost`, it died, fell silent or babbled.
    WorkerStarted { lost: bool },
    /// From now on this many workers may be on the GPU.
    Workers { count: usize },
}

/// It is called on the GPUs' threads, which wait for it.
pub type Events = Arc<dyn Fn(Event) + Send + Sync>;
