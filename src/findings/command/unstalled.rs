//! The findings that need no stall: a hang or a fault in a control, and a failure that one build of a
//! kernel has and another has not.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow};

use super::met::Met;
use super::store;
use crate::case::{Build, ProgramKernel};
use crate::finding::{Minimal, Observation, Suspect};
use crate::findings::Found;
use crate::findings::draft::Kept;
use crate::findings::investigation::{Investigation, Steps};
use crate::sync::lock;
use crate::target::command::compilers::LoadedModule;
use crate::target::command::controls::{Controls, Setup};
use crate::target::command::diagnose::{self, Diagnosis};
use crate::target::command::kernels::Obstacle;
use crate::target::command::run::{Hit, Run};
use crate::target::command::runner::Runner;
use crate::target::{Budget, Prober, Target};
use crate::trace::Trace;

/// Names the kernels whose build matters, and keeps them to one that passes from now on.
pub fn of_build(
    runner: &mut Runner,
    failed: &Run,
    mut diagnosis: Diagnosis,
    mut passing: Build,
) -> Result<Met> {
    runner.announce("finding the kernel whose instrumentation decides whether the command fails");
    let modules = diagnose::modules_to_blame(runner, failed, passing)?;
    let has_sparse = modules.iter().any(|module| module.builds.contains(&Build::SyncSites));
    // With fewer sites it may pass, and could still be stalled.
    if failed.plan.builds.usual == Build::AllSites && has_sparse {
        let rate = diagnose::rate_in(Build::SyncSites, runner, failed)?;
        diagnosis.rates.insert(Setup::With(Build::SyncSites), rate);
        passing = if rate.hits == 0 && rate.trials > 0 { Build::SyncSites } else { passing };
    }
    let met = store(runner, failed, &diagnosis, &modules)?;
    for module in modules {
        let build =
            if module.builds.contains(&passing) { passing } else { passing.max(Build::Untouched) };
        let mut kernels = lock(&runner.kernels);
        for symbol in module.kernels.iter().filter(|_| build == Build::Untouched) {
            kernels.named(symbol).for_each(|known| known.obstacle = Some(Obstacle::FailsWithSites));
        }
        runner.program.builds.exceptions.insert(module.key, build);
    }
    runner.controls = Controls::default();
    Ok(met)
}

/// `blamed` are the modules whose build matters, if any does.
pub fn store(
    runner: &mut Runner,
    failed: &Run,
    diagnosis: &Diagnosis,
    blamed: &[LoadedModule],
) -> Result<Met> {
    let (hit, session) = (failed.hit().context("the control did not fail")?, runner.session);
    let mut draft = store::draft(runner, failed, hit)?;
    store::publish(&mut draft, runner, failed)?;
    let launched = failed.loaded.iter().filter(|kernel| {
        blamed.iter().any(|module| module.kernels.contains(&kernel.plans.kernel.symbol))
    });
    let symbols: BTreeSet<_> = launched.clone().map(|it| it.plans.kernel.symbol.clone()).collect();
    let only = launched.map(|it| lock(&runner.kernels).all[it.known].stored.clone()).next();
    let only = only.filter(|_| symbols.len() == 1);
    let symbol = only.as_ref().map(|kernel| kernel.symbol.clone());

    let budget = Budget::for_failure(&hit.failure, &session.config.minimize);
    let mut prober = Prober::new(runner, draft.finding().sought(), budget, session.cancel.clone());
    let mut steps = Diagnosed { failed, hit, diagnosis, symbols, only };
    let kept = Investigation::new(session, &mut prober, draft).run(&mut steps)?;
    let Kept { stored, is_new } = kept.context("a failure that has been diagnosed is a finding")?;
    let (found, failure) = (Found::of_first_hit(&stored, is_new), hit.failure.clone());
    Ok(Met { found, budget, failure, symbol, is_shown: true, needs_gaps_alone: false })
}

/// The diagnosis has made all the runs that such a finding needs.
struct Diagnosed<'a> {
    failed: &'a Run,
    hit: &'a Hit,
    diagnosis: &'a Diagnosis,
    /// Of the kernels whose build matters.
    symbols: BTreeSet<String>,
    /// If that is just one.
    only: Option<ProgramKernel>,
}

impl<'s> Steps<Runner<'s>> for Diagnosed<'_> {
    fn minimize(&mut self, work: &mut Investigation<Runner<'s>>) -> Result<bool> {
        let rate = self.diagnosis.rates[&Setup::With(self.failed.plan.builds.usual)];
        let Observation { case, failure } = work.draft.finding().first.clone();
        let minimal = Minimal { case, failure, rate, complete: true };
        work.draft.save(|finding| finding.minimal = Some(minimal)).map(|()| true)
    }

    fn substantiate(&mut self, work: &mut Investigation<Runner<'s>>) -> Result<()> {
        work.read_dump();
        work.await_dump()
    }

    fn last_moments(&mut self, _: &mut Investigation<Runner<'s>>) -> Option<Result<Trace>> {
        Some(Err(anyhow!(store::HOW_TO_TRACE)))
    }

    fn explain(&mut self, work: &mut Investigation<Runner<'s>>) -> Result<bool> {
        let explained = work.draft.save(|finding| {
            let leads = finding.leads.get_or_insert_default();
            let suspect = |symbol| Suspect { symbol, site_count: 0, sites: Vec::new() };
            leads.suspects = self.symbols.iter().cloned().map(suspect).collect();
            for (setup, &rate) in &self.diagnosis.rates {
                match setup {
                    Setup::With(build) => _ = leads.by_build.insert(*build, rate),
                    Setup::Bare => leads.without_stressd = rate,
                }
            }
            store::name_kernel(finding, work.prober.target, self.hit, self.only.take());
        });
        explained.map(|()| false)
    }
}
