//! What `stressd exec` tested and found: the object that `--json` prints, and the text for people.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use super::hunt::Progress;
use super::kernels::Known;
use super::runner::Runner;
use crate::campaign::{GpuSummary, Summary};
use crate::case::short_name;
use crate::error::{CannotRun, Exit};
use crate::sync::lock;

/// The kernels that the text names for each reason why they were not stalled.
const NAMED: usize = 12;

#[derive(Serialize)]
pub struct ExecSummary {
    #[serde(flatten)]
    summary: Summary,
    command: Vec<String>,
    controls: u32,
    /// Those with fresh plans, and not those spent on findings.
    runs: u64,
    stalled_launches: u64,
    kernels: Vec<KernelSummary>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct KernelSummary {
    name: String,
    symbol: String,
    launches: u64,
    /// Those in which a stall is known to have fired.
    stalled_launches: u64,
    sites: usize,
    sites_stalled: usize,
    /// Why it was not stalled.
    not_stalled: Option<String>,
    /// All of them would have changed its occupancy or its wgmma.
    has_fewer_sites: bool,
}

impl KernelSummary {
    fn of(known: &Known) -> KernelSummary {
        let unfired = match known.launches {
            0 => "it was never launched",
            _ => "no stall fired in it",
        };
        let unfired = (known.stalled_launches == 0 && !known.is_left_out).then(|| unfired.into());
        KernelSummary {
            name: short_name(&known.kernel.symbol),
            symbol: known.kernel.symbol.clone(),
            launches: known.launches,
            stalled_launches: known.stalled_launches,
            sites: known.kernel.sites.len(),
            sites_stalled: known.stalled_sites.len(),
            not_stalled: known.obstacle.clone().or(unfired),
            has_fewer_sites: known.has_fewer_sites,
        }
    }
}

impl ExecSummary {
    pub fn of(
        runner: &Runner,
        seed: u64,
        took: Duration,
        progress: Progress,
        ended: Result<()>,
    ) -> ExecSummary {
        let Progress { controls, runs, ended_runs, findings, mut notes } = progress;
        let kernels: Vec<KernelSummary> =
            lock(&runner.kernels).all.iter().map(KernelSummary::of).collect();
        let stalled_launches = kernels.iter().map(|kernel| kernel.stalled_launches).sum();
        let untested = if runs == 0 {
            Some("it ended before the first run under stalls")
        } else if stalled_launches == 0 {
            Some(
                "NO KERNEL WAS STALLED. The runs had only launch gaps and the watchdog, which show few races",
            )
        } else {
            let has_an_end = runner.baseline.is_some();
            (has_an_end && ended_runs == 0)
                .then_some("no run under stalls came to its end, so none checked its result")
        };
        let untested = untested.filter(|_| findings.is_empty()).map(|why| CannotRun(why.into()));
        let ended = ended.and_then(|()| Ok(untested.map_or(Ok(()), Err)?));
        notes.extend(runner.compilers.warnings(&[]));

        let interrupted = runner.session.cancel.was_signalled();
        let mut summary =
            Summary { seed, seconds: took.as_secs_f64(), interrupted, ..Summary::default() };
        let tally = |uuid: &str| runner.tallies.get(uuid).copied().unwrap_or_default();
        let used: Vec<_> = runner.gpus.iter().filter(|gpu| tally(&gpu.uuid).launches > 0).collect();
        for gpu in if used.is_empty() { vec![&runner.gpus[0]] } else { used } {
            let (trials, launches) = (tally(&gpu.uuid).trials, tally(&gpu.uuid).launches);
            let of_gpu = GpuSummary { trials, launches, ..GpuSummary::untested(gpu) };
            summary.add(of_gpu.ended_by(&ended).failed_by(&findings, false), Vec::new());
        }
        summary.findings = findings;
        let command = runner.program.command.clone();
        ExecSummary { summary, command, controls, runs, stalled_launches, kernels, notes }
    }

    pub fn exit(&self) -> Exit {
        self.summary.exit()
    }
}

impl fmt::Display for ExecSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.summary.gpus.iter().try_for_each(|gpu| gpu.fmt(f))?;
        let mut by_reason: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
        if self.kernels.iter().any(|kernel| kernel.not_stalled.is_none()) {
            writeln!(f, "  {:<40}{:>10}{:>10}  sites stalled", "kernel", "launches", "stalled")?;
        }
        for KernelSummary {
            name,
            launches,
            stalled_launches,
            sites,
            sites_stalled,
            not_stalled,
            has_fewer_sites,
            ..
        } in &self.kernels
        {
            if let Some(reason) = not_stalled {
                by_reason.entry(reason).or_default().insert(name);
                continue;
            }
            let fewer =
                if *has_fewer_sites { "; more would change its occupancy or wgmma" } else { "" };
            writeln!(
                f,
                "  {name:<40}{launches:>10}{stalled_launches:>10}  {sites_stalled} of {sites}{fewer}"
            )?;
        }
        for (reason, names) in by_reason {
            writeln!(f, "  Not stalled, since {reason}:")?;
            names.iter().take(NAMED).try_for_each(|name| writeln!(f, "    {name}"))?;
            if names.len() > NAMED {
                writeln!(f, "    and {} more, which --json lists", names.len() - NAMED)?;
            }
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "  Note: {note}"))?;
        let Summary { seed, seconds, launches, interrupted, findings, .. } = &self.summary;
        findings.iter().try_for_each(|found| write!(f, "\n{found}"))?;
        let ExecSummary { controls, runs, stalled_launches, .. } = self;
        let end = if *interrupted { "Interrupted after" } else { "In" };
        writeln!(
            f,
            "\n{end} {seconds:.1} s with seed {seed}: controls: {controls}, runs under stalls: {runs}, \
             launches: {launches} ({stalled_launches} stalled), findings: {}",
            findings.len()
        )
    }
}
