//! The search in captured launches on one GPU. The captures take turns, and those with pairs of site and
//! warp still to stall get the longer ones.

mod subject;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use subject::{Subject, Unusable};

use super::summary::{GpuSummary, SkippedWorkload};
use super::workloads::coverage::Coverage;
use crate::capture::Rule;
use crate::capture_store::CaptureStore;
use crate::case::Case;
use crate::corpus::Corpus;
use crate::error::{Cancelled, CannotRun};
use crate::finding::Observation;
use crate::findings::Found;
use crate::findings::workload::ledger::Ledger;
use crate::findings::workload::replay::was_interrupted;
use crate::findings::workload::{captured, investigate};
use crate::machine::{Event, Gpu, Session};
use crate::minimize::{self, Effort};
use crate::target::worker::{Executor, Mode, Trial};
use crate::target::{Budget, Outcome, Prober, Target};
use crate::verdict::{Failure, Signature, Sought};

/// A turn, and that of a capture which has been covered. Changing captures takes some milliseconds.
const TURNS: [Duration; 2] = [Duration::from_millis(400), Duration::from_millis(100)];
/// For naming the stall of a difference that is no finding.
const SHRINKING: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct CaptureSearch<'a> {
    pub store: &'a CaptureStore,
    pub seed: u64,
    /// It ends once each capture has been covered, and otherwise with the session.
    pub stops_when_covered: bool,
    pub must_reach_all: bool,
}

struct CaptureHunt<'a> {
    session: &'a Session,
    search: CaptureSearch<'a>,
    executor: Executor,
    ledger: Ledger,
    /// By family.
    coverage: BTreeMap<String, Coverage>,
    skipped: Vec<SkippedWorkload>,
    /// Captures whose first replay raised an exception or hung, as it does where memory is missing.
    broken: u32,
    /// Those that have not had their first turn.
    not_reached: usize,
}

impl CaptureSearch<'_> {
    /// The caller holds the GPU's lock.
    pub fn run(self, session: &Session, gpu: &Gpu) -> (GpuSummary, Vec<Found>) {
        let (mut summary, mut findings) = (GpuSummary::untested(gpu), Vec::new());
        let ended = Executor::new(session, gpu).and_then(|mut executor| {
            executor.reports_order = true;
            let ledger = Ledger::new(Corpus::at(&session.config.corpus));
            let (coverage, skipped, broken, not_reached) = Default::default();
            let mut hunt = CaptureHunt {
                session,
                search: self,
                executor,
                ledger,
                coverage,
                skipped,
                broken,
                not_reached,
            };
            let searched = hunt.search().or_else(|error| error.downcast::<Cancelled>().map(drop));
            let ended: Result<()> =
                [searched, hunt.ledger.close(), hunt.executor.stop()].into_iter().collect();
            findings = hunt.ledger.entries.iter().map(Found::of).collect();
            ended.and(hunt.account(&mut summary))
        });
        (summary.ended_by(&ended).failed_by(&findings, false), findings)
    }
}

impl CaptureHunt<'_> {
    fn search(&mut self) -> Result<()> {
        let (mut ids, cancel) = (self.search.store.ids()?, &self.session.cancel);
        // A daemon's rounds may be too short for all.
        let first = self.search.seed as usize % ids.len().max(1);
        ids.rotate_left(first);
        self.not_reached = ids.len();
        let (mut subjects, started) = (Vec::new(), Instant::now());
        for (done, id) in ids.iter().enumerate().take_while(|_| !cancel.is_due()) {
            if done % ids.len().div_ceil(10) == 0 {
                let left =
                    (done > 0).then(|| started.elapsed() / done as u32 * (ids.len() - done) as u32);
                let left = left.map(|left| format!(", about {left:.0?} to go")).unwrap_or_default();
                self.executor
                    .announce(&format!("replaying captures: {done} of {} done{left}", ids.len()));
            }
            if let Some(mut subject) = self.begin(id)? {
                self.take_turn(&mut subject)?;
                subjects.push(subject);
            }
            self.not_reached -= 1;
        }
        loop {
            subjects
                .retain(|it| !(it.is_retired || self.search.stops_when_covered && it.is_covered()));
            if subjects.is_empty() || cancel.is_due() {
                return Ok(());
            }
            subjects.iter_mut().try_for_each(|subject| self.take_turn(subject))?;
        }
    }

    /// `None` if it cannot be replayed, which is noted.
    fn begin(&mut self, id: &str) -> Result<Option<Subject>> {
        let max_faults = self.session.config.minimize.max_faults;
        let begun = match self.broken < max_faults {
            true => Subject::of(self.search.store, id, self.search.seed, &mut self.executor)?,
            false => Err(Unusable::because("other captures have used up --max-faults")),
        };
        match begun {
            Ok((mut subject, varying)) => {
                let coverage = self.coverage.entry(subject.plain.workload.clone()).or_default();
                coverage.add_variant(&subject.ready.instrumented);
                coverage.note(subject.how_it_is_judged());
                varying.into_iter().try_for_each(|trial| self.on_failure(&mut subject, trial))?;
                Ok(Some(subject))
            }
            Err(Unusable { reason, was_costly }) => {
                self.broken += u32::from(was_costly);
                let family =
                    self.search.store.read(id).map_or("A capture".into(), |it| it.family());
                self.skipped.push(SkippedWorkload { workload: format!("{family} ({id})"), reason });
                Ok(None)
            }
        }
    }

    fn take_turn(&mut self, subject: &mut Subject) -> Result<()> {
        let cancel = &self.session.cancel;
        let (turn, was_covered) = (Instant::now(), subject.is_covered());
        while !subject.is_retired
            && !cancel.is_due()
            && turn.elapsed() < TURNS[usize::from(was_covered)]
        {
            let trial = self.executor.run(&subject.next_case(), Mode::InPlace, cancel)?;
            let coverage = self.coverage.entry(subject.plain.workload.clone()).or_default();
            coverage.add_trial(&trial, None);
            subject.learn(&trial);
            match trial.outcome {
                Outcome::Failed(_) => self.on_failure(subject, trial)?,
                Outcome::NotRun(_) => subject.is_retired = true,
                Outcome::Pass | Outcome::Interrupted => {}
            }
            if !was_covered && subject.is_covered() {
                break;
            }
        }
        if self.ledger.flush_if_due()? {
            let each = self.coverage.iter().map(|(family, coverage)| coverage.summary(family));
            (self.session.events)(Event::Covered { workloads: &Vec::from_iter(each) });
        }
        Ok(())
    }

    fn on_failure(&mut self, subject: &mut Subject, trial: Trial) -> Result<()> {
        let Outcome::Failed(failure) = trial.outcome else { return Ok(()) };
        let is_wrong = matches!(failure, Failure::WrongResult(_));
        // Each further hang or fault would cost a worker, and show the same.
        subject.is_retired |= !is_wrong;
        let hit = Observation { case: trial.case, failure };
        if let (Rule::OrderMayMatter(why), true) = (subject.rule, is_wrong) {
            return self.list_as_timing(subject, &hit, why);
        }
        let signature = Signature::of(&hit.case.workload, &hit.failure);
        if let Some(entry) = self.ledger.entry(&signature, &hit.case) {
            entry.hits += 1;
            return Ok(());
        }
        let session = self.session;
        let mut budget = Budget::for_failure(&hit.failure, &session.config.minimize);
        budget.spend(trial.costly.into());
        let (stored, new) =
            self.ledger.open(&self.executor, hit, &trial.remains.evidence, budget)?;
        let (gpu, title) = (self.executor.gpu.index, &stored.finding.title());
        (session.events)(Event::Found { gpu, title, signature: &signature, new });
        let mut folder = stored.folder.clone();
        if was_interrupted(&stored) && stored.finding.case().capture_id() == Some(&subject.ready.id)
        {
            captured::attach(&stored, &subject.ready, trial.remains.dump().as_deref())?;
            self.executor.reports_order = false;
            let (stored, budget) =
                investigate::investigate(stored, budget, &mut self.executor, session)?;
            self.executor.reports_order = true;
            folder.clone_from(&stored.folder);
            if let Some(entry) = self.ledger.entries.last_mut() {
                (entry.stored, entry.budget) = (stored, budget);
            }
            self.executor.announce("replaying captures");
        }
        (session.events)(Event::Settled { folder: &folder, new });
        Ok(())
    }

    /// It is no finding, but the user may know better, and is told its stall.
    fn list_as_timing(
        &mut self,
        subject: &mut Subject,
        hit: &Observation,
        why: &str,
    ) -> Result<()> {
        if std::mem::replace(&mut subject.is_listed, true) {
            return Ok(());
        }
        let budget = Budget::for_failure(&hit.failure, &self.session.config.minimize);
        let sought = Sought { failure: hit.failure.clone(), signature: None };
        let mut prober =
            Prober::new(&mut self.executor, sought, budget, self.session.cancel.within(SHRINKING));
        let Case { plan, .. } = minimize::shrink(hit, &[], Effort { hits: None }, &mut prober).case;
        prober.check()?;
        let when = match plan.stalls.as_slice() {
            [] => "even with no stall".into(),
            [stall] => format!("under the stall [{stall}]"),
            several => format!("under {} stalls", several.len()),
        };
        let note = format!(
            "DEPENDS ON TIMING: its results differ {when}. That is no finding, since {why}"
        );
        self.coverage.entry(hit.case.workload.clone()).or_default().note(note);
        Ok(())
    }

    /// A search that tested nothing, or did not get to some capture, is not clean.
    fn account(self, summary: &mut GpuSummary) -> Result<()> {
        (summary.trials, summary.launches) = (self.executor.trials, self.executor.launches);
        summary.skipped = self.skipped;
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
