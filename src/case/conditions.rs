//! Timing from outside the kernel.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Invalid;

/// The default is the simplest: one launch on an otherwise idle GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Conditions {
    /// Launches in one trial. Each has its own poisoned output, and all are checked at the end.
    pub burst: u32,
    /// Host time between two launches.
    pub gap_us: u32,
    /// Launch `i` goes to stream `i % streams`, and each stream has its own scratch buffers.
    pub streams: u32,
    /// Capture the burst into a graph and launch that.
    pub graph: bool,
    /// Wait for each launch before the next. The search never draws it: it hides bugs.
    pub sync_each: bool,
    /// Workspaces start poisoned, not zeroed.
    pub dirty_workspace: bool,
    pub co_runner: CoRunner,
    /// The SM count that the driver reports to the worker, as an MPS limit would.
    pub claimed_sms: Option<u32>,
}

/// A kernel that runs beside the burst, on a stream of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CoRunner {
    #[default]
    None,
    /// Holds half of the SMs.
    Sms,
    /// Streams through device memory.
    Bandwidth,
}

/// A condition without which a failure was not seen. With the signature it identifies a finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Need {
    ClaimedSms,
    Streams,
    Graph,
    CoRunner,
    /// It is no condition but a part of the plan. With it, a library's bug is not taken for one that needs no stall.
    ClosedStall,
}

impl Default for Conditions {
    fn default() -> Conditions {
        Conditions {
            burst: 1,
            gap_us: 0,
            streams: 1,
            graph: false,
            sync_each: false,
            dirty_workspace: false,
            co_runner: CoRunner::None,
            claimed_sms: None,
        }
    }
}

impl Conditions {
    pub const MAX_BURST: u32 = 1024;
    pub const MAX_STREAMS: u32 = 4;
    pub const MAX_GAP_US: u32 = 1000;

    pub fn validate(&self) -> Result<(), Invalid> {
        Invalid::unless(
            (1..=Self::MAX_BURST).contains(&self.burst),
            "a burst has 1 to 1024 launches",
        )?;
        Invalid::unless(
            (1..=Self::MAX_STREAMS).contains(&self.streams),
            "a burst uses 1 to 4 streams",
        )?;
        Invalid::unless(self.gap_us <= Self::MAX_GAP_US, "a launch gap is at most 1000 µs")?;
        Invalid::unless(self.claimed_sms != Some(0), "a claimed SM count is at least 1")?;
        Invalid::unless(
            !self.graph || (self.gap_us == 0 && !self.sync_each),
            "a graph holds no gaps and no host syncs",
        )
    }

    /// The conditions in force that a finding could need.
    pub fn in_force(&self) -> BTreeSet<Need> {
        [
            (self.claimed_sms.is_some(), Need::ClaimedSms),
            (self.streams > 1, Need::Streams),
            (self.graph, Need::Graph),
            (self.co_runner != CoRunner::None, Need::CoRunner),
        ]
        .into_iter()
        .filter_map(|(on, need)| on.then_some(need))
        .collect()
    }

    #[must_use]
    pub fn without(mut self, need: Need) -> Conditions {
        match need {
            Need::ClaimedSms => self.claimed_sms = None,
            Need::Streams => self.streams = 1,
            Need::Graph => self.graph = false,
            Need::CoRunner => self.co_runner = CoRunner::None,
            Need::ClosedStall => {}
        }
        self
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Need::ClaimedSms => "a lower claimed SM count",
            Need::Streams => "several streams",
            Need::Graph => "graph replay",
            Need::CoRunner => "a co-running kernel",
            Need::ClosedStall => "a stall in a closed kernel",
        })
    }
}

impl fmt::Display for Conditions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.burst {
            1 => write!(f, "one launch")?,
            launches => write!(f, "bursts of {launches} launches")?,
        }
        let extras = [
            (self.gap_us > 0).then(|| format!("{} µs apart", self.gap_us)),
            (self.streams > 1).then(|| format!("on {} streams", self.streams)),
            self.graph.then(|| "replayed as a graph".into()),
            self.sync_each.then(|| "a sync after each".into()),
            self.dirty_workspace.then(|| "dirty workspace".into()),
            (self.co_runner == CoRunner::Sms)
                .then(|| "beside a kernel that holds half the SMs".into()),
            (self.co_runner == CoRunner::Bandwidth)
                .then(|| "beside a kernel that takes bandwidth".into()),
            self.claimed_sms.map(|sms| format!("{sms} SMs claimed")),
        ];
        extras.into_iter().flatten().try_for_each(|extra| write!(f, ", {extra}"))
    }
}
