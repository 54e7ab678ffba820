//! Where the warps of one launch waited, and how a kernel's time follows the bandwidth left to it.

mod decode;
#[cfg(test)]
pub mod examples;
mod moments;
mod perfetto;
mod sensitivity;
mod waits;

use serde::{Deserialize, Serialize};

pub use crate::abi::track::EventKind;
use crate::case::Site;
pub use perfetto::perfetto;
pub use sensitivity::Sensitivity;
pub use waits::{WaitRow, Waits};

/// One launch of one kernel. Times are nanoseconds since its first traced warp started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trace {
    pub symbol: String,
    /// Among the kernel's launches, counted from 0.
    pub launch: u32,
    pub sites: Vec<Site>,
    /// By CTA, and then by warp.
    pub tracks: Vec<Track>,
    /// Those of the grid for which the buffer had no room.
    pub untraced_warps: u64,
}

/// What the first lane of one warp did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Track {
    pub cta: u32,
    pub warp: u32,
    pub start: u64,
    /// `None` if it had not ended.
    pub end: Option<u64>,
    /// The oldest events, which newer ones have overwritten.
    pub dropped: u64,
    /// In order of time.
    pub events: Vec<TraceEvent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TraceEvent {
    pub kind: EventKind,
    /// An index into the trace's sites.
    pub site: usize,
    pub reached: u64,
    /// `None` if it stood there still. An arrival is left as it is reached.
    pub left: Option<u64>,
    /// An mbarrier's shared address, a named barrier's number, or the low half of a polled address.
    pub barrier: Option<u32>,
    /// The phase parity that an mbarrier wait asked for.
    pub parity: Option<u32>,
}

/// What tracing cost a kernel: its median time with and without.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Overhead {
    pub traced_ns: u64,
    pub untraced_ns: u64,
    /// The launches that each median is of.
    pub launches: usize,
    /// The untraced kernel was never rewritten. Otherwise it is the traced build, recording nothing.
    pub against_original: bool,
}

/// A kernel's median time beside co-runners that all hold the same SMs.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Pressure {
    pub symbol: String,
    pub sms: u32,
    pub sms_taken: u32,
    /// With the GPU to itself.
    pub alone_ns: u64,
    /// Beside a co-runner that takes no bandwidth.
    pub control_ns: u64,
    /// Each with more warps at work than the last.
    pub dram: Vec<PressurePoint>,
    pub l2: Vec<PressurePoint>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct PressurePoint {
    /// What the co-runner read while the kernel ran.
    pub taken_gb_per_s: f64,
    pub ns: u64,
}
