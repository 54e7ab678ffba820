//! What the daemon is doing: the object at `/status.json`, and the text of `stressd status`.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::finding_status::{Card, FindingStatus};
use crate::error::Exit;
use crate::report::one_line;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub stressd: String,
    pub phase: DaemonPhase,
    pub uptime_seconds: u64,
    /// Whether `/healthz` answers 200.
    #[serde(default)]
    pub healthy: bool,
    #[serde(default)]
    pub actions: Vec<Action>,
    /// Why `/healthz` fails, untested GPUs aside. Each goes when its cause does.
    pub problems: Vec<String>,
    /// Why the last reload was refused.
    pub reload_error: Option<String>,
    pub hook_failures: u64,
    pub gpus: Vec<GpuStatus>,
    /// All of the corpus, the most urgent first, and among those the latest hit.
    pub findings: Arc<[FindingStatus]>,
    pub crashes: Vec<Crash>,
}

/// Something that needs an operator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Action {
    /// Its index, if this is about one GPU.
    pub gpu: Option<usize>,
    pub what: String,
    pub next_step: String,
    /// It is a line of `/healthz`.
    pub fails_health: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DaemonPhase {
    #[default]
    Starting,
    Running,
    Reloading,
    Stopping,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GpuStatus {
    pub index: usize,
    pub uuid: String,
    pub name: String,
    pub state: State,
    /// A trial has ended, and nothing has failed since. A pause does not change that.
    pub works: bool,
    /// What it is doing, or why it is not testing.
    pub detail: String,
    /// Why it last backed off or went out of use, which a pause would hide.
    pub last_failure: Option<String>,
    /// The failing findings that it has seen, and its own hits of them.
    #[serde(default)]
    pub failing_findings: usize,
    #[serde(default)]
    pub failing_hits: u64,
    /// Why NVML tells nothing, if so. Then there is no pause for other processes or for heat.
    pub nvml_problem: Option<String>,
    pub seed: Option<u64>,
    pub trials: u64,
    pub launches: u64,
    /// Workers started in place of one that died, fell silent or babbled.
    pub restarts: u64,
    pub pauses: u64,
    /// Back-offs. A fault that shows only now and then is healthy in between, and is seen here.
    pub failures: u64,
    pub xids: BTreeMap<u64, u64>,
    /// A pause does not count.
    pub seconds_since_progress: f64,
    pub temperature_c: Option<u32>,
    pub power_w: Option<u32>,
    /// With its own worker.
    pub compute_processes: Option<usize>,
    /// The oldest first, [`PLOT_STEP`] apart. `None` where NVML gave no reading.
    pub utilisation: VecDeque<Option<Utilisation>>,
    /// Of the round under way.
    pub coverage: Vec<CoverageStatus>,
    /// The workloads that the last round left out, and why.
    pub skipped: BTreeMap<String, String>,
}

pub const PLOT_STEP: Duration = Duration::from_secs(2);
pub const PLOT_POINTS: usize = 300;

/// In percent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Utilisation {
    pub gpu: u32,
    pub memory: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// No trial has ended yet, or none since a failure.
    #[default]
    Starting,
    Testing,
    /// By choice: for another process, or for heat.
    Paused,
    /// It should be testing, and no trial ends.
    Stalled,
    /// Something failed, and it will try again.
    BackingOff,
    /// Until a reload or a restart, or after a fatal Xid until a reboot or the operator clears it.
    OutOfUse,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CoverageStatus {
    pub workload: String,
    pub trials: u64,
    pub shapes: usize,
    pub variants: usize,
    pub sites: usize,
    pub sites_stalled: usize,
}

/// The machine went down, or a GPU went out of use, under a trial.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Crash {
    /// It stays on the list until this file is deleted.
    pub path: String,
    pub uuid: String,
    pub workloads: Vec<String>,
    pub summary: String,
    /// The boot that ended with it, if it was the machine that went down.
    pub last_boot: Option<String>,
}

impl State {
    pub const ALL: [State; 6] = [
        State::Starting,
        State::Testing,
        State::Paused,
        State::Stalled,
        State::BackingOff,
        State::OutOfUse,
    ];

    pub fn name(self) -> &'static str {
        match self {
            State::Starting => "starting",
            State::Testing => "testing",
            State::Paused => "paused",
            State::Stalled => "stalled",
            State::BackingOff => "backing-off",
            State::OutOfUse => "out-of-use",
        }
    }

    pub fn is_trouble(self) -> bool {
        matches!(self, State::Stalled | State::BackingOff | State::OutOfUse)
    }
}

impl Status {
    /// Another machine's card goes by the start of its UUID, as in a report.
    pub fn name_of(&self, card: &Card) -> String {
        match self.gpus.iter().find(|gpu| gpu.uuid == card.uuid) {
            Some(gpu) => format!("GPU {}", gpu.index),
            None => one_line(&format!("{} ({:.12})", card.name, card.uuid)),
        }
    }

    pub fn exit(&self) -> Exit {
        if !self.problems.is_empty() {
            Exit::Failed
        } else if self.findings.iter().any(|finding| finding.failing) {
            Exit::Findings
        } else if self.gpus.is_empty() || self.gpus.iter().any(|gpu| !gpu.works) {
            Exit::CannotRun
        } else {
            Exit::Clean
        }
    }

    /// One line, for systemd and the top of the page.
    pub fn headline(&self) -> String {
        let count = |state: State| {
            let gpus = self.gpus.iter().filter(|gpu| gpu.state == state).count();
            (gpus > 0).then(|| format!("{gpus} {}", state.name()))
        };
        let states: Vec<String> = State::ALL.into_iter().filter_map(count).collect();
        let trials: u64 = self.gpus.iter().map(|gpu| gpu.trials).sum();
        let phase = match self.phase {
            DaemonPhase::Starting => return "Looking for GPUs".into(),
            DaemonPhase::Running => "",
            DaemonPhase::Reloading => "Reloading. ",
            DaemonPhase::Stopping => "Stopping. ",
        };
        let refused =
            if self.reload_error.is_some() { "; the last reload was refused" } else { "" };
        let (states, findings) = (states.join(", "), self.findings.len());
        format!("{phase}GPUs: {states}; trials: {trials}; findings: {findings}{refused}")
    }
}

impl fmt::Display for GpuStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let GpuStatus { index, name, uuid, detail, trials, launches, restarts, .. } = self;
        writeln!(f, "GPU {index}, {name} ({uuid})\n  {}: {detail}", self.state.name())?;
        writeln!(
            f,
            "  {trials} trials, {launches} checked launches, {restarts} worker restarts; \
             last progress {:.0} s ago",
            self.seconds_since_progress
        )?;
        let readings = [
            self.utilisation.back().copied().flatten().map(|now| format!("{}% busy", now.gpu)),
            self.temperature_c.map(|degrees| format!("{degrees} °C")),
            self.power_w.map(|watts| format!("{watts} W")),
            self.nvml_problem.clone(),
        ];
        let xids = self.xids.iter().map(|(xid, count)| format!("{count} of Xid {xid}"));
        let readings: Vec<String> = readings.into_iter().flatten().chain(xids).collect();
        if !readings.is_empty() {
            writeln!(f, "  {}", readings.join(", "))?;
        }
        for CoverageStatus { workload, trials, shapes, sites, sites_stalled, .. } in &self.coverage
        {
            let stalled = match sites {
                0 => "not rewritten".into(),
                _ => format!("{sites_stalled} of {sites} sites stalled"),
            };
            writeln!(f, "  {workload} in this round: {trials} trials, {shapes} shapes, {stalled}")?;
        }
        self.skipped.iter().try_for_each(|(name, why)| writeln!(f, "  {name} is left out: {why}"))
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let uptime = humantime::format_duration(Duration::from_secs(self.uptime_seconds));
        writeln!(f, "stressd {}, up for {uptime}\n{}", self.stressd, self.headline())?;
        for Action { what, next_step, .. } in &self.actions {
            let mark = if self.problems.contains(what) { "PROBLEM: " } else { "" };
            writeln!(f, "{mark}{what}\n  Next: {next_step}")?;
        }
        // The daemon of an earlier release gives no actions.
        for problem in self.problems.iter().filter(|_| self.actions.is_empty()) {
            writeln!(f, "PROBLEM: {problem}")?;
        }
        self.gpus.iter().try_for_each(|gpu| write!(f, "\n{gpu}"))?;
        for finding in self.findings.iter() {
            let FindingStatus { title, hits, last_seen, path, seen_on, .. } = finding;
            let cards = seen_on.iter().map(|card| format!("; on {}", self.name_of(card)));
            let labels = finding.labels().into_iter().map(|label| format!("; {label}"));
            let notes: String = cards.chain(labels).collect();
            writeln!(f, "\n{title}\n  hits: {hits}, the last at {last_seen}{notes}\n  {path}")?;
        }
        Ok(())
    }
}
