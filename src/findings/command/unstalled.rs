//! The findings that need no stall: a hang or a fault in a control, and a failure that one build of a
//! kernel has and another has not.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow};

use super::met::Met;
use super::store::{self, Begun};
use crate::case::Build;
use crate::finding::{Minimal, Suspect};
use crate::findings::reports;
use crate::sync::lock;
use crate::target::Budget;
use crate::target::command::compilers::LoadedModule;
use crate::target::command::controls::{Controls, Setup};
use crate::target::command::diagnose::{self, Diagnosis};
use crate::target::command::kernels::Obstacle;
use crate::target::command::run::Run;
use crate::target::command::runner::Runner;
use crate::verdict::Failure;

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
    runner: &Runner,
    failed: &Run,
    diagnosis: &Diagnosis,
    blamed: &[LoadedModule],
) -> Result<Met> {
    let hit = failed.hit().context("the control did not fail")?;
    let mut finding = store::first_finding(runner, failed, hit);
    let begun = Begun::with(runner, &finding, failed)?;
    if let Some(read) = store::triage(runner, hit) {
        reports::note_triage(&mut finding.evidence, read());
    }
    let (case, failure) = (finding.first.case.clone(), hit.failure.clone());
    if matches!(failure, Failure::Hang(_)) {
        finding.not_covered.push(reports::no_timeline(&anyhow!(store::HOW_TO_TRACE)));
    }
    let rate = diagnosis.rates[&Setup::With(failed.plan.builds.usual)];
    finding.minimal = Some(Minimal { case, failure: failure.clone(), rate, complete: true });

    let launched = failed.loaded.iter().filter(|kernel| {
        blamed.iter().any(|module| module.kernels.contains(&kernel.plans.kernel.symbol))
    });
    let symbols: BTreeSet<_> = launched.clone().map(|it| it.plans.kernel.symbol.clone()).collect();
    let only = launched.map(|it| lock(&runner.kernels).all[it.known].stored.clone()).next();
    let only = only.filter(|_| symbols.len() == 1);
    let leads = finding.leads.get_or_insert_default();
    let suspect = |symbol| Suspect { symbol, site_count: 0, sites: Vec::new() };
    leads.suspects = symbols.into_iter().map(suspect).collect();
    for (setup, &rate) in &diagnosis.rates {
        match setup {
            Setup::With(build) => _ = leads.by_build.insert(*build, rate),
            Setup::Bare => leads.without_stressd = rate,
        }
    }
    let symbol = only.as_ref().map(|kernel| kernel.symbol.clone());
    store::name_kernel(&mut finding, runner, hit, only);
    Ok(Met {
        found: begun.finish(finding, failed, None)?,
        budget: Budget::for_failure(&failure, &runner.session.config.minimize),
        failure,
        symbol,
        is_shown: true,
        needs_gaps_alone: false,
    })
}
