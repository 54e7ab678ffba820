//! What follows the first hit of a finding in a run: it is confirmed, stored and investigated.
//!
//! The investigation of a library's failure mostly waits for new workers and for nvcc. So the search of the
//! other workloads goes on beside it, as long as it fails in every trial and so needs no timing of its own.

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};

use super::gpu::{Purpose, WorkloadHunt};
use crate::error::CannotRun;
use crate::finding::Observation;
use crate::findings::draft::attach_dump;
use crate::findings::workload::investigate::CONFIRM_ATTEMPTS;
use crate::findings::workload::ledger::{Entry, Ledger};
use crate::findings::workload::replay::was_interrupted;
use crate::sync::lock;
use crate::target::worker::{Executor, Mode, SharedGpu, Trial};
use crate::target::{Budget, Outcome, Prober, Target};
use crate::verdict::{Failure, FailureKind, Signature, Sought};
use crate::workload::cublaslt::CublasLt;
use crate::workload::{self, Workload};

impl WorkloadHunt<'_> {
    pub(super) fn first_hit(&mut self, signature: &Signature, trial: &Trial) -> Result<()> {
        let Outcome::Failed(failure) = &trial.outcome else { return Ok(()) };
        let session = self.session;
        if trial.mode == Mode::Forcing && matches!(failure, Failure::Hang(hang) if hang.forced) {
            // A blown fuse alone is no finding: the wait may only have been slow.
            let doubt = "A wait was slow enough for its fuse (timeout) to end it";
            return self.confirm(trial, failure, doubt).map(drop);
        }
        let hit = Observation { case: trial.case.clone(), failure: failure.clone() };
        let (stored, new) = self.ledger.open(&self.executor, hit, trial)?;
        self.ledger.announce_last(&self.executor);
        if new {
            attach_dump(&stored.folder, trial.remains.dump().as_deref())?;
        }
        let unfinished = was_interrupted(&stored) || stored.finding.minimal.is_none();
        let ours = stored.finding.edited_sources == session.sources.edited
            && self.executor.recipe(stored.finding.case()).is_ok();
        if unfinished && ours && lock(self.investigated).insert(signature.clone()) {
            let started = Instant::now();
            let investigated = self.investigate();
            lock(self.investigated).remove(signature);
            // Where there was one new finding there may be another, and one that comes too late
            // for a reproducer is worth little.
            self.reserve = self.reserve.max(2 * started.elapsed()).min(self.length / 5);
            investigated?;
            self.executor.announce("searching");
        } else if self.ledger.has_shipped_cases_to_try() {
            self.clear_the_gpu()?;
            self.ledger.try_shipped_cases(&mut self.executor)?;
        }
        self.ledger.settle_last(session);
        Ok(())
    }

    /// Runs the case again with nothing else in flight. If it fails, that trial is judged in its place.
    /// Returns whether the time and the budget were enough to tell.
    fn confirm(&mut self, trial: &Trial, failure: &Failure, doubt: &str) -> Result<bool> {
        self.clear_the_gpu()?;
        let (session, workload) = (self.session, workload::named(&trial.case.workload)?.name());
        let mut budget = Budget::for_failure(failure, &session.config.minimize);
        budget.spend(trial.costly.into());
        let signature = Signature::of(workload, failure);
        let sought = Sought { failure: failure.clone(), signature: Some(signature.clone()) };
        let mut prober = Prober::new(&mut self.executor, sought, budget, session.cancel.clone());
        let confirmed = prober.first_failure(&trial.case, CONFIRM_ATTEMPTS);
        let is_told = confirmed.is_some() || prober.can_go_on();
        prober.check()?;
        if confirmed.is_none() {
            let again = match is_told {
                true => "but it passed when it was run again",
                false => "and no time or budget was left to run it again",
            };
            let note = format!("{doubt}, {again}: {}", signature.symptom);
            self.coverage.entry(workload).or_default().note(note);
        }
        self.backlog.extend(confirmed.map(|trial| (trial, Purpose::Search)));
        Ok(is_told)
    }

    fn investigate(&mut self) -> Result<()> {
        self.clear_the_gpu()?;
        if !self.can_search_meanwhile() {
            return investigate_last(&mut self.ledger, &mut self.executor);
        }
        let mut executor = Executor::new(self.session, &self.executor.gpu)?;
        let shared = executor.shared_gpu.insert(Arc::default()).clone();
        // The hit is still being judged, so all that the search has of the library is set aside.
        let no_findings = Ledger::new(self.ledger.corpus.clone());
        let mut ledger = mem::replace(&mut self.ledger, no_findings);
        let (cases, backlog) = (mem::take(&mut self.cases), mem::take(&mut self.backlog));
        let (turn, repeats, was_searched) =
            (self.turn, self.repeats, self.feed.retire(CublasLt.name()));
        let (investigated, failed) = thread::scope(|scope| {
            let investigating = scope.spawn(|| {
                let investigated = investigate_beside_a_search(&mut ledger, &mut executor);
                investigated.and(executor.stop())
            });
            let failed = self.search_until(&shared, &|| investigating.is_finished());
            (investigating.join().unwrap_or_else(|_| Err(anyhow!("stressd panicked"))), failed)
        });
        self.executor.trials += executor.trials;
        self.executor.launches += executor.launches;
        (self.ledger, self.backlog, self.turn, self.repeats) = (ledger, backlog, turn, repeats);
        self.cases.extend(cases);
        if was_searched {
            self.feed.resume(CublasLt.name());
        }
        investigated?;
        self.take_up(failed?)
    }

    /// A hang is told by how long it stands, which another process changes.
    fn can_search_meanwhile(&self) -> bool {
        let is_the_librarys = |it: &Entry| it.stored.finding.signature.family == CublasLt.name();
        let is_a_hang = |it: &Entry| it.stored.finding.signature.kind == FailureKind::Hang;
        let gpu = &self.executor.gpu;
        !(self.is_round || gpu.watchdog || gpu.drives_display)
            && self.closed.is_none()
            && self.executor.has_room_for(3)
            && self.feed.coming().any(|(_, workload)| workload != CublasLt.name())
            && self.ledger.entries.iter().all(is_the_librarys)
            && !self.ledger.entries.last().is_some_and(is_a_hang)
    }

    /// It ends early at a failure, and returns those. It leaves no trial in flight.
    fn search_until(
        &mut self,
        shared: &SharedGpu,
        has_ended: &dyn Fn() -> bool,
    ) -> Result<Vec<Trial>> {
        let mut failed = Vec::new();
        loop {
            let (_turn, mut is_wanted) = (shared.turn(), false);
            loop {
                is_wanted |= shared.is_wanted();
                if !failed.is_empty() {
                    self.take_back_unsent();
                } else if !is_wanted && !has_ended() {
                    self.top_up()?;
                }
                match self.next_in_flight().transpose()? {
                    Some((trial @ Trial { outcome: Outcome::Failed(_), .. }, _)) => {
                        failed.push(trial)
                    }
                    Some((trial, purpose)) => self.judge(trial, purpose)?,
                    None => break,
                }
            }
            if !is_wanted {
                return Ok(failed);
            }
        }
    }

    /// Another process can hold a kernel up, and under MPS end it, but cannot change its result.
    fn take_up(&mut self, failed: Vec<Trial>) -> Result<()> {
        let (mut doubted, doubt) = (HashSet::new(), "A case failed beside the work on a finding");
        for trial in failed {
            match &trial.outcome {
                Outcome::Failed(failure @ (Failure::Hang(_) | Failure::Fault(_))) => {
                    let is_new = doubted.insert(Signature::of(&trial.case.workload, failure));
                    ensure!(
                        !is_new || self.confirm(&trial, failure, doubt)?,
                        CannotRun(format!(
                            "a case of {} failed beside the work on a finding, and could not be run \
                             again alone: give it more --minutes or --max-faults",
                            trial.case.workload
                        ))
                    );
                }
                _ => self.backlog.push_back((trial, Purpose::Search)),
            }
        }
        Ok(())
    }
}

fn investigate_last(ledger: &mut Ledger, executor: &mut Executor) -> Result<()> {
    if ledger.has_shipped_cases_to_try() {
        ledger.try_shipped_cases(executor)?;
    }
    ledger.investigate_last(executor)
}

fn investigate_beside_a_search(ledger: &mut Ledger, executor: &mut Executor) -> Result<()> {
    if ledger.last_always_fails(executor)? {
        return investigate_last(ledger, executor);
    }
    let _alone = executor.have_the_gpu_alone();
    executor.shared_gpu = None;
    investigate_last(ledger, executor)
}
