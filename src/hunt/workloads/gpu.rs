//! The search on one GPU: keeps trials in flight, and turns each failure into a finding or a count.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;

use super::closed::{self, ClosedSearch};
use super::feed::{Built, Feed, compile_threads};
use super::logged::{LogRecord, LoggedTrial};
use super::unproven::Unproven;
use crate::case::Case;
use crate::corpus;
use crate::finding::Minimal;
use crate::findings::workload::ledger::{self, Ledger};
use crate::hunt::coverage::{self, Coverage};
use crate::machine::{Event, Gpu, Session};
use crate::search::{Hazard, Material, Planner, Search};
use crate::target::worker::{Executor, Mode, Trial};
use crate::target::{Outcome, Target};
use crate::verdict::{FailureKind, Signature};
use crate::workload::cublaslt::CublasLt;
use crate::workload::{self, Workload};

/// While the worker runs one, the next ones are already in its pipe.
pub const IN_FLIGHT: usize = 4;
/// After this many hits of known findings, the rest of an episode is given up for the next.
const REPEATS_AN_EPISODE: u32 = 8;
/// The passes in a row that show a hit to be unlike a finding that always fails.
const STRAY_PASSES: u32 = 3;

/// Why a case is being run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Search,
    Logged(LoggedTrial),
    /// A hit that was counted for the ledger's `entry`, which always fails. It should again.
    Repeat {
        entry: usize,
        left: u32,
    },
}

impl Purpose {
    pub fn logged(self) -> Option<LoggedTrial> {
        if let Purpose::Logged(trial) = self { Some(trial) } else { None }
    }

    /// Whether a verdict waits for it, so that it is not left out for a finding's sake.
    fn is_owed(self) -> bool {
        self != Purpose::Search && self.logged().is_none_or(|trial| trial.is_first)
    }
}

pub struct WorkloadHunt<'a> {
    pub(super) session: &'a Session,
    pub executor: Executor,
    pub ledger: Ledger,
    pub coverage: BTreeMap<&'static str, Coverage>,
    pub logged: LogRecord,
    /// With `--stall-libraries`.
    pub(super) closed: Option<ClosedSearch>,
    /// The daemon blames the case in flight if the machine dies, so it has one process with trials.
    pub(super) is_round: bool,
    pub(super) feed: Feed,
    /// The workload of the latest episode.
    pub(super) turn: Option<&'static str>,
    /// The episode of the library that had the last warm-up.
    warmed_up: Option<u64>,
    /// That of the latest variant with sites, and its workload.
    planner: Option<(&'static str, Planner)>,
    /// The signatures that some GPU is shrinking now.
    pub(super) investigated: &'a Mutex<HashSet<Signature>>,
    pub(super) cases: VecDeque<(Case, Purpose)>,
    in_flight: VecDeque<Purpose>,
    /// Trials that were in flight when an investigation needed the GPU.
    pub(super) backlog: VecDeque<(Trial, Purpose)>,
    pub(super) repeats: u32,
    /// By the id of their finding.
    hazards: BTreeMap<String, Hazard>,
    unproven: Unproven,
    pub(super) length: Duration,
    /// The search ends this long before the run must.
    pub(super) reserve: Duration,
}

impl<'a> WorkloadHunt<'a> {
    /// Starts a worker on `gpu`, which shares the CPU with `gpus` in all.
    pub fn new(
        session: &'a Session,
        gpu: &Gpu,
        gpus: usize,
        search: Search,
        investigated: &'a Mutex<HashSet<Signature>>,
    ) -> Result<WorkloadHunt<'a>> {
        let executor = Executor::new(session, gpu)?;
        let threads = compile_threads(session.config.run.compile_threads, gpus);
        let logged = match &search.material {
            Material::Log { calls, .. } => LogRecord::of(calls.clone()),
            Material::Workloads(_) => LogRecord::default(),
        };
        let feed =
            Feed::new(search, 0..u64::MAX, executor.compiler.clone(), threads, &session.cancel);
        let ledger = Ledger::new(corpus::Corpus::at(&session.config.corpus));
        let (coverage, cases, in_flight, backlog) = Default::default();
        Ok(WorkloadHunt {
            session,
            executor,
            ledger,
            coverage,
            logged,
            closed: None,
            is_round: false,
            feed,
            turn: None,
            warmed_up: None,
            planner: None,
            investigated,
            cases,
            in_flight,
            backlog,
            repeats: 0,
            hazards: BTreeMap::new(),
            unproven: Unproven::default(),
            length: session.cancel.left(),
            reserve: Duration::ZERO,
        })
    }

    /// Searches, and then stores the counts and stops the worker, however the search ended.
    pub fn run(&mut self) -> Result<()> {
        [self.search(), self.ledger.close(), self.executor.stop()].into_iter().collect()
    }

    /// Until the time is up or no workload is left. Trials in flight then are still judged.
    fn search(&mut self) -> Result<()> {
        self.executor.announce("searching");
        loop {
            self.top_up()?;
            self.warm_up()?;
            let Some((trial, purpose)) =
                self.backlog.pop_front().map(Ok).or_else(|| self.next_in_flight()).transpose()?
            else {
                return Ok(());
            };
            self.judge(trial, purpose)?;
            if self.ledger.flush_if_due()? {
                coverage::announce(&self.coverage, self.session);
            }
        }
    }

    pub(super) fn next_in_flight(&mut self) -> Option<Result<(Trial, Purpose)>> {
        let purpose = self.in_flight.pop_front()?;
        Some(self.executor.next().map(|trial| (trial, purpose)))
    }

    fn is_over(&self) -> bool {
        self.session.cancel.is_due() || self.session.cancel.left() < self.reserve
    }

    pub(super) fn top_up(&mut self) -> Result<()> {
        let cancel = &self.session.cancel;
        if self.is_over() {
            self.take_back_unsent();
        }
        while self.backlog.is_empty() && self.in_flight.len() < IN_FLIGHT && !self.is_over() {
            if let Some((case, purpose)) = self.cases.pop_front() {
                if self.unproven.leaves_out(&self.executor, &case) {
                    self.planner.take_if(|(workload, _)| *workload == case.workload);
                    continue;
                }
                let mode = self.mode_for(&case.workload);
                match self.stalls_libraries() {
                    true => self.executor.submit_as_closed(case, mode, cancel)?,
                    false => self.executor.submit(case, mode, cancel)?,
                }
                self.in_flight.push_back(purpose);
            } else if let Some(case) = self.follow_up() {
                self.cases.push_back((case, Purpose::Search));
            } else if !self.in_flight.is_empty() && !self.next_episode_is_ready() {
                // Nobody would watch the trials in flight during a wait for the compiler.
                break;
            } else if let Some(built) = self.feed.next()? {
                self.begin(built);
            } else {
                break;
            }
        }
        Ok(())
    }

    fn follow_up(&mut self) -> Option<Case> {
        let idle = !self.next_episode_is_ready();
        self.planner.as_mut()?.1.follow_up(idle)
    }

    fn next_episode_is_ready(&self) -> bool {
        let is_the_librarys =
            || self.feed.coming().next().is_some_and(|(_, name)| name == CublasLt.name());
        self.feed.is_ready() && !(self.executor.is_warming_up() && is_the_librarys())
    }

    /// The library's next episode gets ready during those of the other workloads.
    fn warm_up(&mut self) -> Result<()> {
        let library = CublasLt.name();
        if self.turn != Some(library)
            && !self.stalls_libraries()
            && self.executor.can_warm_up()
            && let Some((index, _)) = self.feed.coming().find(|(_, name)| *name == library)
            && self.warmed_up.replace(index) != Some(index)
        {
            self.executor.warm_up(&self.feed.preview(index)?, self.mode_for(library));
        }
        Ok(())
    }

    fn begin(&mut self, Built { workload, index, mut episode, mut planner, mut build }: Built) {
        if self.stalls_libraries() {
            (planner, build) = (None, None);
            episode.cases.iter_mut().for_each(closed::make_survey);
        }
        for (id, hazard) in self.hazards.iter_mut().filter(|_| !episode.first_replay) {
            if hazard.avoid(&mut episode.cases) {
                let note = format!(
                    "Cases like those of {id} were left out, since each hit causes a \
                     device exception or a killed process"
                );
                self.coverage.entry(workload).or_default().note(note);
            }
        }
        self.planner = planner.map(|planner| (workload, planner)).or(self.planner.take());
        (self.session.events)(Event::Episode { index, cases: &episode.cases });
        let coverage = self.coverage.entry(workload).or_default();
        build.inspect(|build| coverage.add_variant(build));
        for case in episode.cases {
            let logged = self.logged.recognise(&case, episode.first_replay);
            self.cases.push_back((case, logged.map_or(Purpose::Search, Purpose::Logged)));
        }
        (self.turn, self.repeats) = (Some(workload), 0);
    }

    /// Once this run has watched a workload hang or fault, its further failures need no dump.
    fn mode_for(&self, workload: &str) -> Mode {
        let dumped = |signature: &Signature| {
            signature.kind != FailureKind::WrongResult && signature.family == workload
        };
        let confirmed =
            self.ledger.entries.iter().any(|entry| dumped(&entry.stored.finding.signature));
        if confirmed { Mode::Forcing } else { Mode::InPlace }
    }

    pub(super) fn take_back_unsent(&mut self) {
        for case in self.executor.withdraw_unsent().into_iter().rev() {
            self.cases.extend(self.in_flight.pop_back().map(|purpose| (case, purpose)));
            self.cases.rotate_right(1);
        }
    }

    pub(super) fn clear_the_gpu(&mut self) -> Result<()> {
        loop {
            self.take_back_unsent();
            let Some(trial) = self.next_in_flight() else { return Ok(()) };
            self.backlog.push_back(trial?);
        }
    }

    /// A failure that is stressd's own counts as a case that was not run.
    fn excuse(&mut self, workload: &'static str, trial: &mut Trial) -> Result<()> {
        let Outcome::Failed(failure) = &trial.outcome else { return Ok(()) };
        let is_new = self.ledger.entry(&Signature::of(workload, failure), &trial.case).is_none();
        if is_new && !self.unproven.leaves_out(&self.executor, &trial.case) {
            self.clear_the_gpu()?;
            if let Some(note) = self.unproven.examine(&mut self.executor, &trial.case)? {
                tracing::warn!(gpu = self.executor.gpu.index, "{note}");
                self.coverage.entry(workload).or_default().leave_out(note);
            }
        }
        if self.unproven.leaves_out(&self.executor, &trial.case) {
            trial.outcome = Unproven::outcome();
        }
        if self.unproven.has_cost_enough(workload) {
            self.feed.retire(workload);
            let note = "Its search stopped early: too many of its variants fault or hang here";
            self.coverage.entry(workload).or_default().stop_early(note.into());
        }
        Ok(())
    }

    pub(super) fn judge(&mut self, mut trial: Trial, purpose: Purpose) -> Result<()> {
        let workload = workload::named(&trial.case.workload)?.name();
        if trial.uses_sanitizer && !self.follow_closed(workload, &mut trial, purpose)? {
            return Ok(());
        }
        if Unproven::suspects(&self.executor, &trial) {
            self.excuse(workload, &mut trial)?;
        }
        let recipe = self.executor.recipe(&trial.case).ok();
        self.coverage
            .entry(workload)
            .or_default()
            .add_trial(&trial, recipe.as_ref().and_then(|recipe| recipe.problem().ok()));
        if let (Some((_, planner)), Some(recipe)) = (&mut self.planner, &recipe) {
            trial.teach(planner, recipe);
        }
        match (purpose, &trial.outcome) {
            (Purpose::Search, _) | (_, Outcome::Interrupted) => {}
            (Purpose::Repeat { entry, left: 1 }, Outcome::Pass) => {
                let Case { params, conditions, .. } = &trial.case;
                tracing::warn!(
                    "a wrong result did not repeat, as with a faulty card: {workload} {params}; {conditions}"
                );
                self.ledger.entries[entry].strays += 1;
            }
            (Purpose::Repeat { entry, left }, Outcome::Pass) => {
                self.cases
                    .push_front((trial.case.clone(), Purpose::Repeat { entry, left: left - 1 }));
            }
            (Purpose::Repeat { .. }, _) => return Ok(()),
            (Purpose::Logged(logged), outcome) => {
                if let Some((instead, logged)) = self.logged.note(logged, &trial.case, outcome) {
                    self.cases.push_front((instead, Purpose::Logged(logged)));
                }
            }
        }
        let Outcome::Failed(failure) = &trial.outcome else { return Ok(()) };
        let signature = Signature::of(workload, failure);
        match self.ledger.entry(&signature, &trial.case) {
            Some(entry) => {
                entry.hits += 1;
                entry.budget.spend(trial.costly.into());
            }
            None => self.first_hit(&signature, &trial)?,
        }
        if let Some(entry) = self.ledger.position(&signature, &trial.case) {
            self.ledger.entries[entry].compare_hit(&trial.case);
            self.logged.note_hit(purpose.logged(), &trial.case, entry);
        }
        self.steer_away(workload, &signature, &trial);
        // What always fails in the library's own time may not once the Sanitizer API has slowed it.
        if !self.stalls_libraries() {
            self.repeat_if_sure(&signature, trial.case);
        }
        Ok(())
    }

    /// A faulty card's errors have the signature of any wrong result, and must not pass for those
    /// of a known bug. Unlike a bug that fails every time, they do not repeat.
    fn repeat_if_sure(&mut self, signature: &Signature, case: Case) {
        let sure = |entry: &ledger::Entry| {
            let finding = &entry.stored.finding;
            let always = |minimal: &Minimal| minimal.rate.hits == minimal.rate.trials;
            finding.explains(signature, &case)
                && signature.kind == FailureKind::WrongResult
                && finding.case().plan.stalls.is_empty()
                && finding.minimal.as_ref().is_some_and(always)
        };
        if let Some(entry) = self.ledger.entries.iter().position(sure) {
            self.cases.push_front((case, Purpose::Repeat { entry, left: STRAY_PASSES }));
        }
    }

    /// A known bug is no reason to stay, and one that costs device exceptions is a reason to leave.
    fn steer_away(&mut self, workload: &'static str, signature: &Signature, trial: &Trial) {
        let Some(entry) = self.ledger.entry(signature, &trial.case) else { return };
        let (id, budget) = (entry.stored.finding.id(), entry.budget);
        if trial.costly
            && let Some(hazard) = entry.hazard()
        {
            self.hazards.entry(id.clone()).or_insert(hazard).widen(&trial.case);
        }
        self.repeats += 1;
        if trial.costly || self.repeats >= REPEATS_AN_EPISODE {
            self.take_back_unsent();
            self.planner.take_if(|(its_workload, _)| *its_workload == workload);
            self.cases.retain(|(case, purpose)| case.workload != workload || purpose.is_owed());
        }
        if trial.costly && budget.left == 0 {
            self.feed.retire(workload);
            self.cases.retain(|(case, _)| case.workload != workload);
            let note = format!("Its search stopped early: {id} has used up `{}`", budget.setting);
            self.coverage.entry(workload).or_default().stop_early(note);
        }
    }
}
