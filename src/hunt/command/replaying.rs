//! The part of `stressd exec` that captures the command's launches and hunts in those.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;
use tempfile::TempDir;

use crate::cancel::Cancel;
use crate::capture::Rule;
use crate::capture_store::{CaptureStore, CaptureWriter, DEFAULT_MIB};
use crate::case::{Case, Pick, Plan, Stall};
use crate::files;
use crate::finding::Sides;
use crate::findings::Found;
use crate::hunt::GpuSummary;
use crate::hunt::captures::{CaptureHunt, CaptureSearch, Subject};
use crate::hunt::summary::SkippedWorkload;
use crate::search::program::RunPlan;
use crate::supervisor::OutOfUse;
use crate::sync::lock;
use crate::target::command::Runner;
use crate::target::command::capturing::{self, CapturedKernel, Capturing};
use crate::target::command::loaded::Loaded;
use crate::target::command::run::Run;
use crate::verdict::Signature;

/// For trying the stalls of a whole run that failed.
const REPEATING: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ExecMode {
    /// Replays, and then whole runs
    Both,
    /// One run, whose launches are captured and then replayed under stalls
    Replay,
    /// Whole runs of the command under stalls
    Runs,
}

/// The launches of one run. They are deleted afterwards, but for those of findings.
pub struct Captured {
    pub kernels: Vec<CapturedKernel>,
    /// What ended the capturing before the command, such as a full disk.
    pub error: Option<anyhow::Error>,
    pub has_waited_in_vain: bool,
    folder: TempDir,
}

pub struct Replays<'a> {
    hunt: CaptureHunt<'a>,
    captured: Captured,
    searched: Result<()>,
    has_ended: bool,
    /// By symbol, whether the whole run under the stall of a kernel that depends on timing has passed.
    answers: BTreeMap<String, bool>,
}

/// How replays tested a kernel.
#[derive(Clone, Default, Serialize)]
pub struct ReplayedKernel {
    pub stalled_replays: u64,
    /// By the loosest rule of its captures.
    pub compared: Option<Compared>,
    pub depends_on_timing: Option<String>,
    /// Why no launch of it was replayed under a stall.
    pub not_replayed: Option<String>,
    #[serde(skip)]
    pub has_a_finding: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Compared {
    Exactly,
    BeyondRounding,
    /// Only hangs and faults count.
    NotAtAll,
}

pub struct ReplayResults {
    pub gpu: GpuSummary,
    pub findings: Vec<Found>,
    /// By symbol.
    pub kernels: BTreeMap<String, ReplayedKernel>,
}

impl Captured {
    /// With the run, which is a control.
    pub fn from_a_run(runner: &mut Runner) -> Result<(Captured, Run)> {
        let folder = files::private_temporary_folder()?;
        let mut writer = CaptureWriter::create(folder.path(), DEFAULT_MIB << 20)?;
        let Capturing { run, kernels, error, has_waited_in_vain } =
            capturing::capture(runner, &mut writer)?;
        Ok((Captured { kernels, error, has_waited_in_vain, folder }, run))
    }

    /// Until each capture has been covered, or `until` is due. It leaves no worker on the GPU.
    pub fn replay<'a>(
        self,
        runner: &Runner<'a>,
        gpu: &str,
        seed: u64,
        until: &Cancel,
        must_reach_all: bool,
    ) -> Result<Replays<'a>> {
        let store = CaptureStore(self.folder.path().into());
        let search = CaptureSearch { store, seed, stops_when_covered: true, must_reach_all };
        let mut hunt = CaptureHunt::new(search, runner.session, runner.gpu(gpu))?;
        let searched = hunt.search(until);
        Ok(Replays { hunt, captured: self, searched, has_ended: false, answers: BTreeMap::new() })
    }
}

impl Replays<'_> {
    /// An error is returned if the GPU is broken or a failure may be lost, and otherwise noted. Either
    /// way it ends the replays.
    pub fn take_error(&mut self, notes: &mut Vec<String>) -> Result<()> {
        let Err(error) = std::mem::replace(&mut self.searched, Ok(())) else { return Ok(()) };
        self.has_ended = true;
        if self.hunt.is_judging || error.is::<OutOfUse>() {
            return Err(error);
        }
        notes.push(ended_early(&error));
        Ok(())
    }

    /// Keeps whole runs from the findings so far. Says whether that has taken any kernel from them.
    pub fn steer_whole_runs(&self, runner: &Runner) -> bool {
        let mut kernels = lock(&runner.kernels);
        for subject in self.hunt.subjects.iter().filter(|it| it.has_a_muted_finding) {
            subject.avoided.iter().for_each(|site| kernels.avoid(site));
        }
        let failed = self.hunt.subjects.iter().filter(|it| it.needs_no_whole_runs());
        failed.flat_map(Subject::symbols).map(|symbol| kernels.leave_out(symbol)).count() > 0
    }

    /// The plan of a whole run that asks the command about a difference which a replay cannot judge,
    /// with the symbol of its kernel.
    pub fn next_question(&self) -> Option<(String, RunPlan)> {
        self.hunt.subjects.iter().filter(|it| !it.needs_no_whole_runs()).find_map(|subject| {
            let mut case = subject.timing.as_ref()?.0.clone();
            case.plan.stalls.iter_mut().for_each(|stall| stall.launches = Pick::ALL);
            let function = &case.plan.stalls.first()?.site.function;
            let symbol =
                subject.symbols().find(|it| it == function).or(subject.symbols().last())?;
            let is_open = !self.answers.contains_key(symbol);
            is_open.then(|| (symbol.into(), RunPlan::stored(&case, symbol)))
        })
    }

    pub fn note_answer(&mut self, symbol: String, has_passed: bool) {
        self.answers.insert(symbol, has_passed);
    }

    /// Gives the captures the stalls of a whole run that failed, its latest launches first. Says
    /// whether that has led to a finding of the same kind.
    pub fn repeat(&mut self, run: &Run) -> bool {
        let Some(hit) = run.hit().filter(|_| !self.has_ended) else { return false };
        let stuck = hit.alarm.as_ref().and_then(|alarm| alarm.kernel);
        let kernels =
            run.stalled_kernels().filter(|it| stuck.is_none_or(|known| known == it.known));
        let kernels = Vec::from_iter(kernels);
        let case_of = |subject: &Subject, round: u32| {
            let is_its = |it: &&&Loaded| subject.symbols().any(|own| own == it.plans.kernel.symbol);
            let theirs = Vec::from_iter(kernels.iter().filter(is_its));
            let kernel = theirs.get(round as usize % theirs.len().max(1))?;
            latest_launches(kernel, round / theirs.len() as u32, &subject.plain)
        };
        let tried = self.hunt.try_cases(Signature::of("", &hit.failure).kind, &case_of, REPEATING);
        tried.map_err(|error| self.searched = Err(error)).unwrap_or(false)
    }

    /// See [`CaptureHunt::sides_of`].
    pub fn sides_of(&mut self, symbol: &str, stall: &Stall) -> Option<Sides> {
        let found = if self.has_ended { Ok(None) } else { self.hunt.sides_of(symbol, stall) };
        found.map_err(|error| self.searched = Err(error)).ok()?
    }

    pub fn finish(self) -> ReplayResults {
        let Replays { hunt, captured, searched, answers, .. } = self;
        let mut kernels: BTreeMap<String, ReplayedKernel> = BTreeMap::new();
        for subject in &hunt.subjects {
            for symbol in subject.symbols() {
                let row = kernels.entry(symbol.into()).or_default();
                row.add(subject, answers.get(symbol) == Some(&true));
            }
        }
        for CapturedKernel { symbol, captures, not_captured, .. } in &captured.kernels {
            let was_begun = kernels.contains_key(symbol);
            let row = kernels.entry(symbol.clone()).or_default();
            let unusable = captures.iter().find_map(|id| hunt.why_unusable(id));
            let why = match unusable.or(not_captured.as_deref()) {
                _ if was_begun => "no stall fired in its replays",
                why => why.unwrap_or("the replays ended before its turn"),
            };
            row.not_replayed = (row.stalled_replays == 0 && !row.has_a_finding).then(|| why.into());
        }
        let (mut gpu, findings) = hunt.finish(searched);
        let left_out = captured.kernels.into_iter().filter(|kernel| kernel.captures.is_empty());
        gpu.skipped.extend(left_out.filter_map(|it| {
            Some(SkippedWorkload { workload: it.name, reason: it.not_captured? })
        }));
        ReplayResults { gpu, findings, kernels }
    }
}

pub fn ended_early(error: &anyhow::Error) -> String {
    format!("the replays ended early: {error:#}")
}

impl ReplayedKernel {
    fn add(&mut self, subject: &Subject, has_passed_a_whole_run: bool) {
        self.stalled_replays += subject.stalled_replays;
        self.has_a_finding |= subject.needs_no_whole_runs();
        self.compared = self.compared.max(Some(match subject.rule {
            Rule::Exact => Compared::Exactly,
            Rule::BeyondRounding { .. } => Compared::BeyondRounding,
            Rule::OrderMayMatter(_) => Compared::NotAtAll,
        }));
        let asked =
            if has_passed_a_whole_run { ". A whole run under such a stall passed" } else { "" };
        let timing = subject.timing.as_ref().map(|(_, note)| format!("{note}{asked}"));
        self.depends_on_timing = self.depends_on_timing.take().or(timing);
    }
}

/// One burst of the kernel's launches as a case, after so many bursts that lie later in the run.
fn latest_launches(kernel: &Loaded, later_bursts: u32, plain: &Case) -> Option<Case> {
    let plans = &kernel.plans;
    let most = Plan::MAX_STALLS / Plan::STALLS_PER_CTA;
    let burst = plain.conditions.burst.min(most as u32 / plans.rows);
    let end = kernel.started().checked_sub(later_bursts * burst).filter(|&end| end > 0)?;
    let mut case = plain.clone();
    case.conditions.burst = burst.min(end);
    for (index, launch) in (0..).zip(end.saturating_sub(burst)..end) {
        case.plan.stalls.extend(plans.deal(launch).into_iter().map(|(row, stall)| Stall {
            launches: Pick::only(index),
            ctas: Pick { first: row, every: plans.rows },
            ..stall.at(plans.kernel.sites[stall.site].clone())
        }));
    }
    Some(case)
}
