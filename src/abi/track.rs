//! The memory that a traced kernel records its waits in.
//!
//! The first lane of each warp fills a *track* of 16-byte cells, in device memory behind the state:
//!
//! - its CTA, its warp plus one, and when it started and ended;
//! - the events of its entry so far, those of `.func`s, the warps of the grid, and the launch;
//! - a ring of the entry's events, and a ring of those in `.func`s, which keep no count in a register.
//!
//! An event is `site | kind << 16 | has a barrier << 18 | parity << 19`, the barrier, and when it was
//! reached and left. Times are the low half of `%globaltimer`, and 0 means "not yet".

use serde::{Deserialize, Serialize};

pub const ENTRY_EVENTS: usize = 1024;
pub const FUNC_EVENTS: usize = 256;
pub const HEAD_CELLS: usize = 2;
pub const TRACK_BYTES: usize = 16 * (HEAD_CELLS + ENTRY_EVENTS + FUNC_EVENTS);
pub const KINDS: [EventKind; 3] = [EventKind::Wait, EventKind::Arrival, EventKind::Stall];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EventKind {
    Wait,
    Arrival,
    Stall,
}
