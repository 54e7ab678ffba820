//! What follows a replay that failed: a finding, a note that it depends on timing, or only a count.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::CaptureHunt;
use super::subject::Subject;
use crate::capture::Rule;
use crate::case::{Site, Stall};
use crate::error::{Cancelled, CannotRun};
use crate::finding::Observation;
use crate::findings::workload::replay::was_interrupted;
use crate::findings::workload::{captured, sides};
use crate::minimize::{self, Effort, Shrunk};
use crate::target::worker::{Executor, Mode, Trial};
use crate::target::{Budget, Outcome, Prober, Target};
use crate::verdict::{Failure, FailureKind, Signature, Sought};

/// For naming the stall of a failure that gets no investigation, or not yet.
const SHRINKING: Duration = Duration::from_secs(2);
/// A kernel whose stores have overwritten each other under so many stalls is not judged any more.
const MAX_OVERWRITES: u32 = 8;
const OVERWRITES: &str =
    "only the order of stores to one address was seen to matter, as in a scatter";

const UNDECIDED: &str = "it could not be told from a scatter, within `minimize.seconds` and with \
                         the longest stalls";

impl CaptureHunt<'_> {
    /// Returns the kind of the finding that the trial has hit.
    pub(super) fn judge(
        &mut self,
        subject: &mut Subject,
        trial: Trial,
    ) -> Result<Option<FailureKind>> {
        self.is_judging = true;
        let kind = self.on_failure(subject, trial)?;
        self.is_judging = false;
        Ok(kind)
    }

    fn on_failure(&mut self, subject: &mut Subject, trial: Trial) -> Result<Option<FailureKind>> {
        let Outcome::Failed(failure) = &trial.outcome else { return Ok(None) };
        let mut hit = Observation { case: trial.case.clone(), failure: failure.clone() };
        let is_wrong = matches!(failure, Failure::WrongResult(_));
        // Each further one would cost a worker, and most likely show the same.
        subject.is_retired |= trial.costly;
        if let (Rule::OrderMayMatter(why), true) = (subject.rule, is_wrong) {
            if subject.timing.is_none() {
                let shrunk = self.shrink(&hit, SHRINKING)?;
                self.list_as_timing(subject, shrunk, why);
            }
            return Ok(None);
        }
        let signature = Signature::of(&hit.case.workload, failure);
        if let Some(entry) = self.ledger.entry(&signature, &hit.case) {
            entry.hits += 1;
            entry.budget.spend(trial.costly.into());
            subject.note_finding(&entry.stored.finding);
            // A hang hides whatever else is wrong in its trial, and a muted bug any other of its kind.
            if !is_wrong || entry.stored.finding.muted.is_some() {
                self.steer_around(subject, &hit)?;
            }
            return Ok(Some(signature.kind));
        }
        if trial.mode == Mode::Forcing && matches!(failure, Failure::Hang(hang) if hang.forced) {
            // A blown fuse alone is no finding: the wait may only have been slow.
            let again = self.executor.run(&hit.case, Mode::InPlace, &self.session.cancel)?;
            return self.on_failure(subject, again);
        }
        if is_wrong {
            let Some(race) = self.as_a_race(subject, &hit)? else { return Ok(None) };
            hit = race;
        } else {
            subject.mode = Mode::Forcing;
        }
        self.investigate(subject, hit, &trial).map(|()| Some(signature.kind))
    }

    fn investigate(
        &mut self,
        subject: &mut Subject,
        hit: Observation,
        trial: &Trial,
    ) -> Result<()> {
        let stored = self.ledger.open(&self.executor, hit, trial)?.0;
        subject.note_finding(&stored.finding);
        self.ledger.announce_last(&self.executor);
        if was_interrupted(&stored) {
            // An earlier hunt's finding has its own capture, at other addresses.
            let its_capture = match stored.finding.case().capture_id() == Some(&subject.ready.id) {
                true => captured::attach(&stored, &subject.ready, trial.remains.dump().as_deref())
                    .map(|()| Some(None))?,
                false => captured::load(&stored, false, &mut self.executor).ok(),
            };
            if its_capture.is_some() {
                self.executor.reports_order = false;
                self.ledger.investigate_last(&mut self.executor)?;
                self.executor.reports_order = true;
                self.executor.announce("replaying captures");
            }
        }
        self.ledger.settle_last(self.session);
        Ok(())
    }

    pub(super) fn prober(&mut self, failure: &Failure, time: Duration) -> Prober<'_, Executor> {
        let budget = Budget::for_failure(failure, &self.session.config.minimize);
        let sought = Sought { failure: failure.clone(), signature: None };
        Prober::new(&mut self.executor, sought, budget, self.session.cancel.within(time))
    }

    fn shrink(&mut self, hit: &Observation, time: Duration) -> Result<Shrunk> {
        let mut prober = self.prober(&hit.failure, time);
        let shrunk = minimize::shrink(hit, &[], Effort { hits: None }, &mut prober);
        prober.check().map(|()| shrunk)
    }

    fn steer_around(&mut self, subject: &mut Subject, hit: &Observation) -> Result<()> {
        if !subject.is_retired {
            subject.mode = Mode::Forcing;
            match self.shrink(hit, SHRINKING)?.case.plan.stalls.as_slice() {
                [stall] => subject.avoided.push(stall.site.clone()),
                _ => subject.is_retired = true,
            }
        }
        Ok(())
    }

    /// The wrong result with fewer stalls. `None` if it may be only the order of stores, which is listed.
    fn as_a_race(
        &mut self,
        subject: &mut Subject,
        hit: &Observation,
    ) -> Result<Option<Observation>> {
        // Nothing is meant to be overwritten by a launch that should have waited.
        if subject.ready.capture.launches.len() > 1 {
            return Ok(Some(hit.clone()));
        }
        let smaller =
            |it: &Shrunk| Observation { case: it.case.clone(), failure: it.failure.clone() };
        let mut shrunk = self.shrink(hit, SHRINKING)?;
        let mut overwriting = self.overwriting_sites(subject, &shrunk)?;
        // A finding is shrunk to the end anyway, and only its minimal stall can be trusted.
        if !shrunk.complete && overwriting.as_ref().is_none_or(Vec::is_empty) {
            shrunk = self.shrink(&smaller(&shrunk), self.session.config.minimize.time)?;
            overwriting = self.overwriting_sites(subject, &shrunk)?;
        }
        if self.session.cancel.is_due() {
            // A daemon's next round meets it again.
            ensure!(self.search.stops_when_covered || self.search.must_reach_all, Cancelled);
            bail!(CannotRun(format!(
                "the results of {} differed under stalls, but the run ended before that could be \
                 told from a scatter: give it more --minutes",
                hit.case.workload
            )));
        }
        let why = match overwriting {
            Some(sites) if sites.is_empty() => return Ok(Some(smaller(&shrunk))),
            Some(sites) => {
                subject.avoided.extend(sites);
                subject.overwrites += 1;
                OVERWRITES
            }
            None => UNDECIDED,
        };
        if subject.overwrites >= MAX_OVERWRITES || why == UNDECIDED {
            subject.rule = Rule::OrderMayMatter(why);
        }
        self.list_as_timing(subject, shrunk, why);
        Ok(None)
    }

    /// See [`minimize::SideSearch::overwriting_sites`].
    fn overwriting_sites(
        &mut self,
        subject: &Subject,
        shrunk: &Shrunk,
    ) -> Result<Option<Vec<Arc<Site>>>> {
        if !shrunk.complete && shrunk.case.plan.stalls.len() > 1 {
            return Ok(None);
        }
        let sites = Vec::from_iter(subject.ready.instrumented.stall_sites().cloned());
        let mut prober = self.prober(&shrunk.failure, self.session.config.minimize.time);
        let overwriting = sides::search(&mut prober, shrunk.rate, &sites, |it| {
            it.overwriting_sites(&shrunk.case)
        });
        let (plan, sites) = (&shrunk.case.plan, overwriting.as_ref().map(Vec::len));
        tracing::debug!(
            shrunk.complete,
            sites,
            "looked for a scatter under {:?}",
            Vec::from_iter(plan.stalls.iter().map(Stall::to_string))
        );
        prober.check().map(|()| overwriting)
    }

    /// It is no finding, but the user may know better, and is told its stall.
    fn list_as_timing(&mut self, subject: &mut Subject, Shrunk { case, .. }: Shrunk, why: &str) {
        if subject.timing.is_some() {
            return;
        }
        let when = match case.plan.stalls.as_slice() {
            [] => "even with no stall".into(),
            [stall] => format!("under the stall [{stall}]"),
            several => format!("under {} stalls", several.len()),
        };
        let note = format!("its results differ {when}. That is no finding, since {why}");
        let coverage = self.coverage.entry(case.workload.clone()).or_default();
        coverage.note(format!("DEPENDS ON TIMING: {note}"));
        subject.timing = Some((case, note));
    }
}
