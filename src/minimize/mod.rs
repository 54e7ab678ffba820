//! Shrinks a failing case or run, and measures what its failure depends on. All that it knows of
//! the GPU is the [`Probe`] that each trial gives, and `series` runs every candidate's trials.
//!
//! For a case, `search` holds the best one and says when a candidate replaces it, `schedule` is the
//! order of the work, `stalls` and `shape` are its steps, and `candidates` makes the cases to try.
//! A whole run of a command has its own steps, in `program`.

mod candidates;
mod experiments;
#[cfg(test)]
mod fake;
mod program;
mod schedule;
mod search;
mod series;
mod shape;
mod sides;
mod stalls;
mod statistics;
#[cfg(test)]
mod tests;
mod trials;

use std::collections::BTreeSet;

pub use experiments::{sweep_stall, what_matters};
pub use program::{FailedRun, ShrunkRun, shrink_run, strengthen};
pub use schedule::shrink;
pub use sides::{Seen, SideSearch};
pub use statistics::{runs_to_show_fixed, trials_to_show_fixed};
pub use trials::measure;

use crate::case::{Case, Need, Stall};
use crate::verdict::{Failure, Rate};

/// What one trial showed.
#[derive(Clone, Debug)]
pub enum Probe {
    /// It failed with the signature that is being shrunk.
    Hit(Failure),
    Miss,
    /// It failed with another signature. Such a candidate is abandoned.
    Other,
    /// The case cannot run, or was refused. That costs nothing.
    Invalid,
    /// The time or the fault budget is spent, or the user interrupted.
    Stop,
}

pub trait Oracle {
    /// Runs one burst.
    fn trial(&mut self, case: &Case) -> Probe;

    /// The CTAs of the grid and the warps of a CTA; `None` if the case is invalid. It is free.
    fn geometry(&self, case: &Case) -> Option<(u32, u32)>;

    /// Whether the two would run the very same thing. It is free.
    fn alike(&self, one: &Case, other: &Case) -> bool {
        one == other
    }

    /// The GPU does not honour a shorter one.
    fn shortest_stall_ns(&self) -> u32 {
        Stall::MIN_NS
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Effort {
    /// `Some(n)`: each hit costs a device exception or a killed worker, and only `n` may be spent.
    /// A failure of another signature may cost as much, so it counts too. Misses stay cheap.
    pub hits: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Shrunk {
    pub case: Case,
    /// How `case` last failed.
    pub failure: Failure,
    /// Nothing more could go, and no budget cut it short.
    pub complete: bool,
    /// The conditions in force whose removal was tried, and without which it was never seen.
    pub needs: BTreeSet<Need>,
    /// The search's own estimate, from trials that helped to choose the case. With no hits, the
    /// failure was never seen again.
    pub rate: Rate,
}
