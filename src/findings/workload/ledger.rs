//! The findings that one GPU has hit in this run. Repeat hits are counted here and written to the
//! corpus now and then, so a bug that fires all the time does not slow the search.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::investigate::investigate;
use crate::case::Case;
use crate::corpus::{self, Corpus, Stored};
use crate::finding::{Environment, Finding, Observation, Sighting};
use crate::findings::{reports, sighting};
use crate::machine::{Event, Session};
use crate::minimize;
use crate::search::Hazard;
use crate::target::worker::{Executor, Trial};
use crate::target::{Budget, Prober};
use crate::verdict::{FailureKind, Signature};
use crate::workload;

const FLUSH_PERIOD: Duration = Duration::from_secs(5);
/// One in so many of a fault's exceptions are kept from its investigation. The search needs a few
/// hits to learn which cases to leave out, and must stop once there are none left.
const SEARCH_SHARE: u32 = 4;
const SURE_HITS: u32 = 8;

pub struct Entry {
    pub stored: Stored,
    /// The corpus did not have it before this run.
    pub new: bool,
    pub hits: u64,
    /// Those of the hits that did not repeat, though the finding itself fails every time.
    pub strays: u64,
    pub unlike: UnlikeHits,
    pub budget: Budget,
    /// The case of its first hit in this run, by which it is found again if its folder moves.
    case: Case,
    pub environment: Environment,
    hits_written: u64,
}

/// The hits that have a known bug's symptom, but not the kind of call that it needs.
#[derive(Default)]
pub struct UnlikeHits {
    pub count: u64,
    /// It names the first.
    pub note: Option<String>,
}

pub struct Ledger {
    pub corpus: Corpus,
    pub entries: Vec<Entry>,
    flushed: Instant,
}

impl Entry {
    /// The cases that are like its stored one. A captured launch has no others.
    pub fn hazard(&self) -> Option<Hazard> {
        let finding = &self.stored.finding;
        let knobs = workload::named(&finding.case().workload).ok()?.knobs();
        Some(Hazard::of(finding.case(), &finding.needs, knobs))
    }

    fn kept_for_the_search(&self) -> u32 {
        let can_be_avoided = self.stored.finding.signature.kind == FailureKind::Fault
            && self.hazard().is_some_and(|hazard| hazard.is_distinct());
        if can_be_avoided { self.budget.left.div_ceil(SEARCH_SHARE) } else { 0 }
    }
}

impl Ledger {
    pub fn new(corpus: Corpus) -> Ledger {
        Ledger { corpus, entries: Vec::new(), flushed: Instant::now() }
    }

    pub fn position(&self, signature: &Signature, case: &Case) -> Option<usize> {
        self.entries.iter().position(|entry| entry.stored.finding.explains(signature, case))
    }

    pub fn entry(&mut self, signature: &Signature, case: &Case) -> Option<&mut Entry> {
        self.position(signature, case).map(|at| &mut self.entries[at])
    }

    /// Looks on disk, where an earlier run or another GPU may have put it.
    fn in_corpus(&self, signature: &Signature, case: &Case) -> Result<Option<Stored>> {
        let mut alike = self.corpus.with_signature(signature)?.into_iter();
        Ok(alike.find(|stored| stored.finding.explains(signature, case)))
    }

    /// Opens an entry for a finding's first hit in this run, and stores or counts that hit. Returns
    /// the finding, and whether it is new.
    pub fn open(
        &mut self,
        executor: &Executor,
        hit: Observation,
        trial: &Trial,
    ) -> Result<(Stored, bool)> {
        let mut budget = Budget::for_failure(&hit.failure, &executor.session.config.minimize);
        budget.spend(trial.costly.into());
        let (case, environment) = (hit.case.clone(), executor.environment(&hit.case));
        let sighting = sighting(environment.clone(), 1);
        let known = self.in_corpus(&Signature::of(&case.workload, &hit.failure), &case)?;
        let new = known.is_none();
        let stored = match known {
            Some(known) => corpus::update(&known.folder, |finding| finding.count_hits(sighting))?,
            None => {
                let device = executor.gpu.device.clone();
                let finding = Finding::new(hit, device, trial.remains.evidence.clone(), sighting);
                let edited_sources = executor.compiler.sources.edited.clone();
                let capture = executor.capture_of(&case)?.map(|ready| ready.capture.origin());
                self.corpus.add(&Finding {
                    edited_sources,
                    capture,
                    needs: case.needs(),
                    ..finding
                })?
            }
        };
        self.entries.push(Entry {
            stored: stored.clone(),
            new,
            hits: 1,
            strays: 0,
            unlike: UnlikeHits::default(),
            budget,
            case,
            environment,
            hits_written: 1,
        });
        Ok((stored, new))
    }

    pub fn announce_last(&self, executor: &Executor) {
        if let Some(&Entry { stored: Stored { ref finding, .. }, new, .. }) = self.entries.last() {
            let (gpu, title, signature) =
                (executor.gpu.index, &finding.title(), &finding.signature);
            (executor.session.events)(Event::Found { gpu, title, signature, new });
        }
    }

    /// Whether [`Ledger::try_shipped_cases`] has anything to run.
    pub fn has_shipped_cases_to_try(&self) -> bool {
        self.entries.last().is_some_and(|entry| !entry.untried_bugs().is_empty())
    }

    /// Stores which known bugs with the symptom of the entry that was opened last this library has.
    pub fn try_shipped_cases(&mut self, executor: &mut Executor) -> Result<()> {
        let Some(last) = self.entries.len().checked_sub(1) else { return Ok(()) };
        let failing_shipped_cases = self.entries[last].failing_shipped_cases(executor)?;
        let entry = self.relocated(last)?;
        let seen = Sighting { failing_shipped_cases, ..sighting(entry.environment.clone(), 0) };
        entry.stored = corpus::update(&entry.stored.folder, |finding| finding.count_hits(seen))?;
        Ok(())
    }

    /// Whether the entry that was opened last fails in a few trials in a row, or in one if that is costly.
    pub fn last_always_fails(&mut self, executor: &mut Executor) -> Result<bool> {
        let Some(Entry { stored, budget, .. }) = self.entries.last_mut() else { return Ok(false) };
        let (cancel, trials) =
            (executor.session.cancel.clone(), if budget.every_hit { 1 } else { SURE_HITS });
        let mut prober = Prober::new(executor, stored.finding.sought(), *budget, cancel);
        let rate = minimize::measure(stored.finding.case(), trials, trials, &mut prober);
        *budget = prober.budget;
        prober.check().map(|()| rate.hits == trials)
    }

    /// Takes the entry that was opened last to its report.
    pub fn investigate_last(&mut self, executor: &mut Executor) -> Result<()> {
        let session = executor.session.clone();
        if let Some(entry) = self.entries.last_mut() {
            let kept = entry.kept_for_the_search();
            entry.budget.spend(kept);
            (entry.stored, entry.budget) =
                investigate(entry.stored.clone(), entry.budget, executor, &session)?;
            entry.budget.left += kept;
        }
        Ok(())
    }

    /// Says that the work on it has ended.
    pub fn settle_last(&self, session: &Session) {
        if let Some(Entry { stored, new, .. }) = self.entries.last() {
            (session.events)(Event::Settled { folder: &stored.folder, new: *new });
        }
    }

    /// Returns whether it was due.
    pub fn flush_if_due(&mut self) -> Result<bool> {
        let due = self.flushed.elapsed() >= FLUSH_PERIOD;
        if due { self.flush().map(|()| true) } else { Ok(false) }
    }

    fn flush(&mut self) -> Result<()> {
        self.flushed = Instant::now();
        for index in 0..self.entries.len() {
            let entry = self.relocated(index)?;
            if entry.hits > entry.hits_written {
                let sighting = sighting(entry.environment.clone(), entry.hits - entry.hits_written);
                entry.stored =
                    corpus::update(&entry.stored.folder, |finding| finding.count_hits(sighting))?;
                entry.hits_written = entry.hits;
            }
        }
        Ok(())
    }

    fn relocated(&mut self, index: usize) -> Result<&mut Entry> {
        let Entry { stored, case, .. } = &self.entries[index];
        if !stored.folder.exists() {
            // Another GPU has shrunk it and so renamed it, or somebody has deleted it.
            let moved = self.in_corpus(&stored.finding.signature, case)?;
            self.entries[index].stored =
                moved.map_or_else(|| self.corpus.add(&stored.finding), Ok)?;
        }
        Ok(&mut self.entries[index])
    }

    /// Writes the last counts, and the reports that show them.
    pub fn close(&mut self) -> Result<()> {
        self.flush()?;
        self.entries.iter().try_for_each(|entry| reports::write(&entry.stored).map(drop))
    }
}
