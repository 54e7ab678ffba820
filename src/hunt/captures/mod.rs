//! The search in captured launches on one GPU. The captures take turns, and those with pairs of site and
//! warp still to stall get the longer ones.

mod failures;
mod sides;
mod subject;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use subject::Unusable;
pub use subject::{MAX_BURST, Subject};

use super::coverage::{self, Coverage};
use super::summary::{GpuSummary, SkippedWorkload};
use crate::cancel::Cancel;
use crate::capture::Rule;
use crate::capture_store::CaptureStore;
use crate::case::Case;
use crate::corpus::Corpus;
use crate::error::{Cancelled, CannotRun};
use crate::findings::Found;
use crate::findings::workload::ledger::{Entry, Ledger};
use crate::machine::{Gpu, Session};
use crate::target::worker::{Executor, Trial};
use crate::target::{Outcome, Target};
use crate::verdict::FailureKind;

/// A turn, and that of a capture which has been covered. Changing captures takes some milliseconds.
const TURNS: [Duration; 2] = [Duration::from_millis(400), Duration::from_millis(100)];

pub struct CaptureSearch {
    pub store: CaptureStore,
    pub seed: u64,
    /// It ends once each capture has been covered, and otherwise with its time.
    pub stops_when_covered: bool,
    pub must_reach_all: bool,
}

pub struct CaptureHunt<'a> {
    session: &'a Session,
    search: CaptureSearch,
    executor: Executor,
    ledger: Ledger,
    pub subjects: Vec<Subject>,
    /// By family.
    coverage: BTreeMap<String, Coverage>,
    /// By the id of their capture.
    skipped: BTreeMap<String, SkippedWorkload>,
    /// Captures whose first replay raised an exception or hung, as it does where memory is missing.
    broken: u32,
    /// Those that have not had their first turn.
    not_reached: usize,
    /// If this is left set, an error has cut short the work on a failure.
    pub is_judging: bool,
}

impl CaptureSearch {
    /// The caller holds the GPU's lock.
    pub fn run(self, session: &Session, gpu: &Gpu) -> (GpuSummary, Vec<Found>) {
        match CaptureHunt::new(self, session, gpu) {
            Ok(mut hunt) => {
                let searched = hunt.search(&session.cancel);
                hunt.finish(searched)
            }
            Err(error) => (GpuSummary::untested(gpu).ended_by(&Err(error)), Vec::new()),
        }
    }
}

impl<'a> CaptureHunt<'a> {
    pub fn new(search: CaptureSearch, session: &'a Session, gpu: &Gpu) -> Result<Self> {
        let mut executor = Executor::new(session, gpu)?;
        executor.reports_order = true;
        let ledger = Ledger::new(Corpus::at(&session.config.corpus));
        let (subjects, coverage, skipped, broken, not_reached) = Default::default();
        Ok(Self {
            session,
            search,
            executor,
            ledger,
            subjects,
            coverage,
            skipped,
            broken,
            not_reached,
            is_judging: false,
        })
    }

    /// The work on a finding may go on after `until`, for as long as the session does.
    pub fn search(&mut self, until: &Cancel) -> Result<()> {
        self.with_subjects(|hunt, subjects| {
            hunt.begin_all(subjects, until)?;
            let stops = hunt.search.stops_when_covered;
            let is_open = |it: &Subject| !(it.is_retired || stops && it.is_covered());
            while subjects.iter().any(is_open) && !until.is_due() {
                let mut open = subjects.iter_mut().filter(|it| is_open(it));
                open.try_for_each(|subject| hunt.take_turn(subject, until))?;
            }
            Ok(())
        })
    }

    /// Goes round the captures with the cases that `case_of` gives for each round, until one of them
    /// hits a finding of this kind. Says whether one has.
    pub fn try_cases(
        &mut self,
        kind: FailureKind,
        case_of: &dyn Fn(&Subject, u32) -> Option<Case>,
        time: Duration,
    ) -> Result<bool> {
        let (until, mut has_failed) = (self.session.cancel.within(time), false);
        let can_show = |it: &&mut Subject| {
            let is_judged = !matches!(it.rule, Rule::OrderMayMatter(_));
            !it.is_retired && (is_judged || kind != FailureKind::WrongResult)
        };
        self.with_subjects(|hunt, subjects| {
            let mut open = Vec::from_iter(subjects.iter_mut().filter(can_show));
            for round in 0.. {
                open.retain(|it| !it.is_retired && case_of(it, round).is_some());
                for subject in open.iter_mut().take_while(|_| !until.is_due()) {
                    if let Some(case) = case_of(subject, round).filter(|_| !has_failed) {
                        let trial =
                            hunt.executor.run(&subject.thinned(case), subject.mode, &until)?;
                        has_failed = hunt.judge(subject, trial)? == Some(kind);
                    }
                }
                if open.is_empty() || until.is_due() || has_failed {
                    break;
                }
            }
            Ok(())
        })?;
        Ok(has_failed)
    }

    /// However the work ends, it leaves no worker on the GPU.
    fn with_subjects(
        &mut self,
        work: impl FnOnce(&mut Self, &mut Vec<Subject>) -> Result<()>,
    ) -> Result<()> {
        let mut subjects = std::mem::take(&mut self.subjects);
        let worked = work(self, &mut subjects);
        self.subjects = subjects;
        let stopped = self.executor.stop();
        worked.or_else(|error| error.downcast::<Cancelled>().map(drop)).and(stopped)
    }

    fn begin_all(&mut self, subjects: &mut Vec<Subject>, until: &Cancel) -> Result<()> {
        let (mut ids, started) = (self.search.store.ids()?, Instant::now());
        // A daemon's rounds may be too short for all.
        let first = self.search.seed as usize % ids.len().max(1);
        ids.rotate_left(first);
        self.not_reached = ids.len();
        for (done, id) in ids.iter().enumerate().take_while(|_| !until.is_due()) {
            if done % ids.len().div_ceil(10) == 0 {
                let left =
                    (done > 0).then(|| started.elapsed() / done as u32 * (ids.len() - done) as u32);
                let left = left.map(|left| format!(", about {left:.0?} to go")).unwrap_or_default();
                self.executor
                    .announce(&format!("replaying captures: {done} of {} done{left}", ids.len()));
            }
            if let Some((subject, varying)) = self.begin(id)? {
                let at = subjects.len();
                subjects.push(subject);
                let subject = &mut subjects[at];
                varying.into_iter().try_for_each(|trial| self.judge(subject, trial).map(drop))?;
                self.take_turn(subject, until)?;
            }
            self.not_reached -= 1;
        }
        Ok(())
    }

    pub fn why_unusable(&self, capture_id: &str) -> Option<&str> {
        self.skipped.get(capture_id).map(|skipped| skipped.reason.as_str())
    }

    /// `None` if it cannot be replayed, which is noted.
    fn begin(&mut self, id: &str) -> Result<Option<(Subject, Option<Trial>)>> {
        let max_faults = self.session.config.minimize.max_faults;
        let begun = match self.broken < max_faults {
            true => Subject::of(&self.search.store, id, self.search.seed, &mut self.executor)?,
            false => Err(Unusable::because("other captures have used up --max-faults")),
        };
        match begun {
            Ok((subject, varying)) => {
                let coverage = self.coverage.entry(subject.plain.workload.clone()).or_default();
                coverage.add_variant(&subject.ready.instrumented);
                coverage.note(subject.how_it_is_judged());
                Ok(Some((subject, varying)))
            }
            Err(Unusable { reason, was_costly }) => {
                self.broken += u32::from(was_costly);
                let family =
                    self.search.store.read(id).map_or("A capture".into(), |it| it.family());
                let workload = format!("{family} ({id})");
                self.skipped.insert(id.into(), SkippedWorkload { workload, reason });
                Ok(None)
            }
        }
    }

    fn take_turn(&mut self, subject: &mut Subject, cancel: &Cancel) -> Result<()> {
        let is_spent = |it: &&Entry| {
            it.budget.left == 0 && it.stored.finding.signature.family == subject.plain.workload
        };
        if let Some(spent) = self.ledger.entries.iter().find(is_spent) {
            subject.note_finding(&spent.stored.finding);
            subject.is_retired = true;
        }
        let (turn, was_covered) = (Instant::now(), subject.is_covered());
        while !subject.is_retired
            && !cancel.is_due()
            && turn.elapsed() < TURNS[usize::from(was_covered)]
        {
            let trial = self.executor.run(&subject.next_case(), subject.mode, cancel)?;
            let coverage = self.coverage.entry(subject.plain.workload.clone()).or_default();
            coverage.add_trial(&trial, None);
            subject.learn(&trial);
            match trial.outcome {
                Outcome::Failed(_) => drop(self.judge(subject, trial)?),
                Outcome::NotRun(_) => subject.is_retired = true,
                Outcome::Pass | Outcome::Interrupted => {}
            }
            if !was_covered && subject.is_covered() {
                break;
            }
        }
        if self.ledger.flush_if_due()? {
            coverage::announce(&self.coverage, self.session);
        }
        Ok(())
    }

    pub fn finish(mut self, searched: Result<()>) -> (GpuSummary, Vec<Found>) {
        let mut summary = GpuSummary::untested(&self.executor.gpu);
        let closed = self.ledger.close();
        let findings = Vec::from_iter(self.ledger.entries.iter().map(Found::of));
        let ended = searched.and(closed).and(self.account(&mut summary));
        (summary.ended_by(&ended).failed_by(&findings, false), findings)
    }

    /// A search that tested nothing, or did not get to some capture, is not clean.
    fn account(self, summary: &mut GpuSummary) -> Result<()> {
        (summary.trials, summary.launches) = (self.executor.trials, self.executor.launches);
        summary.skipped = self.skipped.into_values().collect();
        for (family, coverage) in self.coverage {
            let covered = coverage.summary(&family);
            let has_failed =
                self.ledger.entries.iter().any(|it| it.stored.finding.signature.family == family);
            if covered.stalls_fired > 0 || has_failed {
                summary.workloads.push(covered);
            } else {
                let reason =
                    covered.not_run.into_keys().next().unwrap_or("none of its stalls fired".into());
                summary.skipped.push(SkippedWorkload { workload: family, reason });
            }
        }
        if self.not_reached > 0 && self.search.must_reach_all {
            bail!(CannotRun(format!(
                "the run ended before {} of the captures; give it more --minutes",
                self.not_reached
            )));
        } else if summary.workloads.is_empty() {
            bail!(CannotRun("no capture was replayed, so nothing was tested".into()));
        }
        Ok(())
    }
}
