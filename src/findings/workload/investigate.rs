//! Takes a stored finding from its first hit to a bug report. Each step is saved as it ends, so a
//! run that is cut short keeps what it has, and the finding says what is missing.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::reproduce::{COSTLY_HITS, Reproduction};
use super::{unforced, workarounds};
use crate::cancel::Cancel;
use crate::case::{Case, Site};
use crate::config::Config;
use crate::corpus::{self, Stored};
use crate::finding::{Finding, Minimal, Observation};
use crate::findings::{DUMP_FILE, reports, sighting};
use crate::minimize::{self, Effort};
use crate::supervisor::{Capture, OutOfUse};
use crate::target::worker::prober::Prober;
use crate::target::worker::{Executor, Outcome};
use crate::target::{Budget, traced};
use crate::verdict::{FailureKind, Rate};
use crate::{coredump, workload};

const RATE_TRIALS: u32 = 100;
/// A new worker takes under a second, and the search should keep some of the run.
const TIME_A_COSTLY_HIT: Duration = Duration::from_secs(2);
const FEWEST_HITS: u32 = 10;
/// A timeline takes a build and a second, and may not hold up a run or the daemon for long.
const TIMELINE_TIME: Duration = Duration::from_secs(30);
/// Enough for a case that fails once in a hundred trials.
pub const CONFIRM_ATTEMPTS: u32 = 500;

pub struct WorkloadInvestigation<'a> {
    prober: Prober<'a>,
    stored: Stored,
    config: &'a Config,
    cancel: &'a Cancel,
    not_covered: Vec<String>,
}

pub fn attach_dump(folder: &Path, capture: &Capture) -> Result<()> {
    match capture.dump().map(File::open) {
        Some(Ok(dump)) => corpus::attach(folder, DUMP_FILE, dump),
        Some(Err(error)) => {
            tracing::warn!("the driver reported a coredump, but it does not open: {error}");
            Ok(())
        }
        None => Ok(()),
    }
}

impl<'a> WorkloadInvestigation<'a> {
    pub fn new(
        executor: &'a mut Executor,
        stored: Stored,
        budget: Budget,
        config: &'a Config,
        cancel: &'a Cancel,
    ) -> Self {
        let prober =
            Prober::new(executor, stored.finding.signature.clone(), budget, cancel.clone());
        WorkloadInvestigation { prober, stored, config, cancel, not_covered: Vec::new() }
    }

    /// Returns the finding, which moves if it proved to need a condition, and what is left of its budget.
    /// One with a verified reproducer is worked on in a copy, so that no stop or missing tool costs it that.
    pub fn run(mut self) -> Result<(Stored, Budget)> {
        if !self.stored.finding.is_verified() {
            return self.work();
        }
        let (original, scratch) = (self.stored.clone(), tempfile::tempdir()?);
        self.stored = corpus::copy(&original, scratch.path())?;
        let (renewed, budget) = self.work()?;
        if !renewed.finding.is_verified() {
            tracing::warn!(
                "{} stays as it was, since no new reproducer was verified",
                original.finding.id()
            );
            return Ok((original, budget));
        }
        let stored = corpus::renew(&original.folder, renewed)?;
        reports::write(&stored)?;
        Ok((stored, budget))
    }

    fn work(mut self) -> Result<(Stored, Budget)> {
        let withheld = self.withhold_hits();
        let seen_again = self.shrink()?;
        let mut reproduction =
            Reproduction::new(&self.stored.finding, self.prober.executor, self.cancel)?;
        // Otherwise it would take the time or the costly hits that the reproducer needs more.
        let explain_first = self.calls_a_library() && !self.prober.budget.every_hit;
        thread::scope(|scope| {
            // nvcc needs no GPU, so it works meanwhile.
            let building = scope.spawn(|| reproduction.build_ahead());
            let on_gpu = if seen_again { self.measure(explain_first) } else { Ok(()) };
            let triaged = self.triage();
            drop(building.join());
            on_gpu.and(triaged)
        })?;
        let for_the_reproducer = withheld.min(COSTLY_HITS);
        self.prober.budget.left += for_the_reproducer;
        self.reproduce(reproduction)?;
        if seen_again {
            self.record_last_moments()?;
        }
        if seen_again && !explain_first {
            self.explain()?;
        }
        self.prober.budget.left += withheld - for_the_reproducer;
        self.finish()
    }

    /// Sets aside the costly hits that the reproducer needs, and those that the run has no time for.
    fn withhold_hits(&mut self) -> u32 {
        let budget = &mut self.prober.budget;
        if !budget.every_hit || budget.left <= COSTLY_HITS {
            return 0;
        }
        let affordable = self.cancel.left().div_duration_f64(TIME_A_COSTLY_HIT) as u32;
        let withheld = budget.left.saturating_sub(affordable.max(FEWEST_HITS)).max(COSTLY_HITS);
        budget.left -= withheld;
        withheld
    }

    /// A step may take `limit`, but no more than half of what is left of the run.
    fn allow(&mut self, limit: Duration) {
        self.prober.cancel = self.cancel.within(limit.min(self.cancel.left() / 2));
    }

    fn measure(&mut self, explain: bool) -> Result<()> {
        self.confirm()?;
        if explain {
            self.explain()?;
        }
        self.try_workarounds()
    }

    fn save(&mut self, change: impl FnOnce(&mut Finding)) -> Result<()> {
        self.stored = corpus::update(&self.stored.folder, change)?;
        self.prober.check()
    }

    fn announce(&self, step: &str) {
        self.prober.executor.announce(format!("{step} {}", self.stored.finding.id()));
    }

    fn rate(&self) -> Rate {
        self.stored.finding.minimal.as_ref().map(|minimal| minimal.rate).unwrap_or_default()
    }

    fn calls_a_library(&self) -> bool {
        let recipe = self.prober.executor.recipe(self.stored.finding.case());
        recipe.is_ok_and(|recipe| recipe.calls_a_library())
    }

    /// Returns whether the failure was seen again.
    fn shrink(&mut self) -> Result<bool> {
        self.announce("minimising");
        let finding = &self.stored.finding;
        let start =
            Observation { case: finding.case().clone(), failure: finding.failure().clone() };
        let knobs = workload::named(&start.case.workload)?.knobs();
        self.allow(self.config.minimize.time);
        let mut shrunk = minimize::shrink(
            &start,
            knobs,
            Effort { hits: self.prober.budget.share(5) },
            &mut self.prober,
        );
        if self.calls_a_library() && !self.prober.budget.every_hit && shrunk.rate.hits > 0 {
            let unforced = unforced::shrink(&start.case, &shrunk, &mut self.prober);
            shrunk = unforced.unwrap_or(shrunk);
        }
        self.allow(self.config.minimize.time / 4);
        if shrunk.rate.hits == 0 {
            if self.stored.finding.minimal.is_none() && shrunk.rate.trials > 0 {
                self.not_covered.push(format!(
                    "It is not minimised: {} repeats of the first case did not fail",
                    shrunk.rate.trials
                ));
            }
            return self.prober.check().map(|()| false);
        }
        self.prober.best_launch_ns = None;
        let trials = RATE_TRIALS.max((5.0 / shrunk.rate.estimate()) as u32);
        let rate = minimize::measure(
            &shrunk.case,
            trials,
            self.prober.budget.share(2).unwrap_or(trials),
            &mut self.prober,
        );
        let rate = if rate.trials == 0 { shrunk.rate } else { rate };
        if !shrunk.complete {
            self.not_covered.push(
                "Minimising was cut short, so a smaller case may exist; `stressd minimize` \
                 goes on from here"
                    .into(),
            );
        }
        tracing::info!("the minimal case fails in {rate}");
        tracing::debug!("minimised to {}", shrunk.case.params);
        let executor = &self.prober.executor;
        let (device, edited) =
            (executor.gpu.device.clone(), executor.compiler.sources.edited.clone());
        let here = sighting(executor.environment(&shrunk.case), 0);
        self.save(|finding| {
            finding.minimal = Some(Minimal {
                case: shrunk.case,
                failure: shrunk.failure,
                rate,
                complete: shrunk.complete,
            });
            finding.needs.extend(shrunk.needs);
            finding.needs = &finding.needs & &finding.case().conditions.in_force();
            // What follows was measured on the case that this one replaces.
            (finding.experiments, finding.stall_sweep, finding.workarounds, finding.reproducer) =
                Default::default();
            finding.evidence.timeline = None;
            (finding.device, finding.edited_sources) = (device, edited);
            finding.measured_in(here);
        })?;
        Ok(true)
    }

    /// Watches the minimal case fail in place, for evidence that is as small as the case.
    fn confirm(&mut self) -> Result<()> {
        if self.stored.finding.signature.kind == FailureKind::WrongResult {
            return Ok(());
        }
        self.announce("confirming");
        self.allow(self.config.minimize.time / 4);
        let trial = self.prober.first_failure(self.stored.finding.case(), CONFIRM_ATTEMPTS);
        let trial = trial.filter(|trial| self.prober.is_hit(trial));
        let Some((Outcome::Failed(failure), capture)) =
            trial.map(|trial| (trial.outcome, trial.capture))
        else {
            self.not_covered.push(
                "The minimal case did not fail again when it was run to collect evidence, so \
                 the evidence is that of an earlier case"
                    .into(),
            );
            return self.prober.check();
        };
        // Evidence with a dump is worth more than a smaller case's without one.
        let keep_old = capture.dump().is_none() && self.stored.folder.join(DUMP_FILE).exists();
        attach_dump(&self.stored.folder, &capture)?;
        self.save(|finding| {
            finding.minimal.iter_mut().for_each(|minimal| minimal.failure = failure.clone());
            if !keep_old {
                finding.evidence = capture.evidence;
            }
        })
    }

    fn record_last_moments(&mut self) -> Result<()> {
        let can_record =
            self.stored.finding.signature.kind == FailureKind::Hang && !self.calls_a_library();
        let budget = &mut self.prober.budget;
        if !can_record || budget.left == 0 || self.cancel.is_due() {
            return Ok(());
        }
        budget.spend(budget.every_hit.into());
        self.announce("recording the last moments of");
        // One process at a time has the GPU.
        self.prober.executor.abandon()?;
        let cancel = self.cancel.within(TIMELINE_TIME);
        match traced::timeline(self.prober.executor, &self.stored.finding, &cancel) {
            Ok(timeline) => self.save(|finding| finding.evidence.timeline = Some(timeline))?,
            Err(error) if error.is::<OutOfUse>() => return Err(error),
            Err(error) => self.not_covered.push(reports::no_timeline(&error)),
        }
        Ok(())
    }

    fn triage(&mut self) -> Result<()> {
        let dump = self.stored.folder.join(DUMP_FILE);
        if self.stored.finding.evidence.triage.is_some() || !dump.exists() {
            return Ok(());
        }
        self.announce("reading the coredump of");
        let cuda_gdb = self.prober.executor.compiler.toolkit.cuda_gdb();
        let read = cuda_gdb
            .map_err(Into::into)
            .and_then(|tool| coredump::triage(&dump, &tool.path, &|| self.cancel.was_signalled()));
        self.save(|finding| reports::note_triage(&mut finding.evidence, read))
    }

    fn try_workarounds(&mut self) -> Result<()> {
        self.announce("trying workarounds for");
        self.allow(self.config.minimize.time / 4);
        let (case, rate) = (self.stored.finding.case().clone(), self.rate());
        // The log is worth a costly hit more than any row is. Otherwise it goes last, to save a restart.
        let log_first = self.prober.budget.every_hit;
        if log_first {
            self.attach_library_log(&case)?;
        }
        let workarounds = workarounds::tabulate(&case, rate, &mut self.prober)?;
        self.save(|finding| finding.workarounds = workarounds)?;
        if log_first { Ok(()) } else { self.attach_library_log(&case) }
    }

    fn attach_library_log(&mut self, case: &Case) -> Result<()> {
        match workarounds::library_log(case, &mut self.prober)? {
            Some(log) => corpus::attach(&self.stored.folder, "cublaslt.log", log.as_bytes()),
            None => Ok(()),
        }
    }

    fn reproduce(&mut self, reproduction: Reproduction) -> Result<()> {
        self.announce("verifying the reproducer of");
        // With two processes of ours on the GPU, the daemon would take one for another tenant.
        self.prober.executor.stop()?;
        let status = reproduction.verify(&self.stored.folder, &mut self.prober.budget)?;
        tracing::info!("reproducer: {status}");
        self.save(|finding| finding.reproducer = Some(status))
    }

    fn explain(&mut self) -> Result<()> {
        self.announce("finding what matters to");
        self.prober.cancel = self.cancel.within(self.config.minimize.time / 4);
        let (case, rate) = (self.stored.finding.case().clone(), self.rate());
        let executor = &self.prober.executor;
        let source = executor.recipe(&case)?.source;
        let build = source.and_then(|source| executor.compiler.build(&source, self.cancel).ok());
        let sites: Vec<Site> = build
            .iter()
            .flat_map(|build| build.stall_sites())
            .map(|site| Arc::unwrap_or_clone(site.clone()))
            .collect();
        let effort = Effort { hits: self.prober.budget.share(7) };
        let experiments = minimize::what_matters(
            &case,
            rate,
            workload::named(&case.workload)?.knobs(),
            effort,
            &mut self.prober,
        );
        let sweep = if effort.hits.is_none() {
            minimize::sweep_stall(&case, &sites, &mut self.prober)
        } else {
            Vec::new()
        };
        self.save(|finding| (finding.experiments, finding.stall_sweep) = (experiments, sweep))
    }

    fn finish(mut self) -> Result<(Stored, Budget)> {
        let budget = self.prober.budget;
        let is_cut_short = self.cancel.is_due();
        if budget.every_hit && !is_cut_short {
            self.not_covered.push(format!(
                "Each hit causes a device exception or a killed process, so the failure \
                 rates rest on the few hits that `{}` allows",
                budget.setting
            ));
        }
        let not_covered = std::mem::take(&mut self.not_covered);
        self.save(|finding| finding.set_not_covered(not_covered, is_cut_short))?;
        reports::write(&self.stored)?;
        Ok((self.stored, budget))
    }
}
