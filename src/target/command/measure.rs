//! The runs of `stressd trace`: where a command's kernels wait, what recording that costs them, and
//! how much they feel a loss of bandwidth.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::diagnose::{Cause, diagnose};
use super::kernels::{Known, Obstacle};
use super::run::{Run, RunEnding};
use super::runner::Runner;
use crate::cancel::Cancel;
use crate::case::{Frame, short_name};
use crate::error::{Cancelled, CannotRun};
use crate::search::program::{Kernel, Measure, Neighbour, RunPlan, Stalls};
use crate::sync::lock;
use crate::target::Target;
use crate::trace::{Overhead, Pressure, PressurePoint, Trace};
use crate::verdict::{Failure, Hang};

/// The warps of each of a co-runner's CTAs, at each level of pressure.
const CO_RUNNER_WARPS: [u32; 4] = [1, 3, 8, 32];

const TIMELINE_RUNS: u32 = 3;

/// A kernel's median time, and the bytes that a co-runner read meanwhile.
#[derive(Clone, Copy)]
struct Median {
    ns: u64,
    bytes: u64,
    launches: usize,
}

pub struct Measurer<'r, 'a> {
    pub runner: &'r mut Runner<'a>,
    /// Those of each kernel that are timed.
    pub launches: Range<u32>,
    pub cancel: &'r Cancel,
    /// The failure that the command is known to have, which is then not waited for long.
    pub expected: Option<Failure>,
}

pub struct Traced {
    pub traces: Vec<Trace>,
    /// How the run failed, if it did.
    pub failure: Option<Failure>,
    /// The symbols of the kernels that ran and left no trace, by the reason.
    pub untraced: BTreeMap<&'static str, BTreeSet<String>>,
}

impl Measurer<'_, '_> {
    fn run(&mut self, plan: &RunPlan, measure: Measure) -> Result<Run> {
        let plan = RunPlan { measure, ..plan.clone() };
        let run = self.runner.trial(&plan, self.expected.as_ref(), self.cancel)?;
        if self.cancel.is_due() {
            bail!(Cancelled);
        }
        Ok(run)
    }

    /// With these stalls in the launches that are timed.
    pub fn plan(&self, stalls: Stalls) -> RunPlan {
        RunPlan { launches: self.launches.clone(), ..RunPlan::of(stalls, 0) }
    }

    /// By symbol. A run that fails has none, since its kernels may have been cut short.
    fn times(&mut self, measure: Measure) -> Result<BTreeMap<String, Median>> {
        let run = self.run(&self.plan(Stalls::None), measure.clone())?;
        match &run.ending {
            RunEnding::Failed(_) if self.expected.is_some() => return Ok(BTreeMap::new()),
            RunEnding::Failed(hit) if matches!(hit.failure, Failure::Command(_)) => {
                let diagnosis = diagnose(self.runner, &run)?;
                let Cause::Parts(parts) = &diagnosis.cause else {
                    bail!(diagnosis.refusal(self.runner, &run));
                };
                parts.iter().for_each(|part| tracing::warn!("{}", diagnosis.note(*part)));
                return self.times(measure);
            }
            RunEnding::Failed(_) => bail!(CannotRun(
                "the command hangs or faults with no stalls: `stressd exec` makes a finding of that".into()
            )),
            // It shows how long a wait may rightly be under a stall.
            RunEnding::Passed => self.runner.baseline = Some(run.as_control),
            RunEnding::Cut(_) => {}
        }
        let mut all: BTreeMap<String, Vec<(u64, u64)>> = BTreeMap::new();
        for kernel in run.loaded.iter().filter(|kernel| !kernel.times.is_empty()) {
            all.entry(kernel.plans.kernel.symbol.clone()).or_default().extend(&kernel.times);
        }
        let median = |mut times: Vec<(u64, u64)>| {
            let launches = times.len();
            let (ns, bytes) = *times.select_nth_unstable((launches - 1) / 2).1;
            Median { ns, bytes, launches }
        };
        Ok(all.into_iter().map(|(symbol, times)| (symbol, median(times))).collect())
    }

    /// Times the kernels as they record, and as they do not: in the `original` command if there is one.
    pub fn overheads(
        &mut self,
        original: Option<Vec<String>>,
    ) -> Result<BTreeMap<String, Overhead>> {
        self.runner.announce("timing the kernels with and without recording");
        let timed = Measure { timed: Some(Neighbour::None), ..Measure::default() };
        let against_original = original.is_some();
        let own =
            original.map(|command| std::mem::replace(&mut self.runner.program.command, command));
        // It comes first, and so shows how many kernels must share the memory for tracks.
        let untraced = self.times(timed.clone());
        own.into_iter().for_each(|command| self.runner.program.command = command);
        let untraced = untraced?;
        let traced = self.times(Measure { records: true, ..timed })?;
        let overhead = |(symbol, with): (String, Median)| {
            let (traced_ns, untraced_ns) = (with.ns, untraced.get(&symbol)?.ns);
            Some((
                symbol,
                Overhead { traced_ns, untraced_ns, launches: with.launches, against_original },
            ))
        };
        Ok(traced.into_iter().filter_map(overhead).collect())
    }

    /// One trace for each kernel that can record, in each process: of the last of the plan's launches.
    pub fn traces(&mut self, plan: &RunPlan) -> Result<Traced> {
        let run = self.run(plan, Measure { records: true, ..Measure::default() })?;
        let failure = match run.ending {
            RunEnding::Failed(hit) => Some(hit.failure),
            RunEnding::Passed | RunEnding::Cut(_) => None,
        };
        let (kernels, mut untraced) =
            (lock(&self.runner.kernels), BTreeMap::<_, BTreeSet<_>>::new());
        let has_a_trace = |symbol: &String| {
            run.loaded.iter().any(|it| it.trace.is_some() && it.plans.kernel.symbol == *symbol)
        };
        for kernel in run.loaded.iter().filter(|it| !has_a_trace(&it.plans.kernel.symbol)) {
            let why = why_untraced(&kernels.all[kernel.known], kernel.tracks);
            untraced.entry(why).or_default().insert(kernel.plans.kernel.symbol.clone());
        }
        let traces = run.loaded.into_iter().filter_map(|kernel| kernel.trace).collect();
        Ok(Traced { traces, failure, untraced })
    }

    /// Of a CTA that hangs as [`Measurer::expected`] did.
    pub fn last_moments(&mut self, plan: &RunPlan) -> Result<Trace> {
        for _ in 0..TIMELINE_RUNS {
            let Traced { traces, failure, .. } = self.traces(plan)?;
            let is_it = |failure: &Failure| {
                self.expected.as_ref().is_some_and(|expected| expected.is_like(failure))
            };
            // No budget counts these runs, so a device exception is not risked twice.
            if failure.as_ref().is_some_and(|other| other.is_costly() && !is_it(other)) {
                bail!("it failed in another way when it recorded its waits");
            }
            if let Some(Failure::Hang(hang)) = failure.filter(is_it) {
                let of = |trace: &Trace| trace.last_moments(stuck_cta(trace, &hang)?);
                return traces
                    .iter()
                    .find_map(of)
                    .context("no CTA that hung was among the traced ones");
            }
        }
        bail!("it did not hang in {TIMELINE_RUNS} runs that recorded their waits")
    }

    /// Of the kernel that takes the most time.
    pub fn pressure(&mut self) -> Result<Pressure> {
        self.runner.announce("timing the kernels alone");
        let alone = self.times(Measure { timed: Some(Neighbour::None), ..Measure::default() })?;
        let longest = alone.into_iter().max_by_key(|(_, time)| time.ns * time.launches as u64);
        let none = "no launch was timed: the command has none that --kernel and --launch pick, outside graphs";
        let (symbol, alone) = longest.context(CannotRun(none.into()))?;
        self.runner.announce(&format!("timing {} beside co-runners", short_name(&symbol)));
        let mut beside = |co_runner| {
            let measure = Measure {
                timed: Some(co_runner),
                only: Some(symbol.clone()),
                ..Measure::default()
            };
            let stuck = "the kernel did not end beside a co-runner: it may need all SMs at once";
            self.times(measure)?.remove(&symbol).context(CannotRun(stuck.into()))
        };
        let control_ns = beside(Neighbour::Sms)?.ns;
        let mut curve = |co_runner: fn(u32) -> Neighbour| -> Result<Vec<PressurePoint>> {
            let point = |Median { ns, bytes, .. }| PressurePoint {
                taken_gb_per_s: bytes as f64 / ns.max(1) as f64,
                ns,
            };
            CO_RUNNER_WARPS.into_iter().map(|warps| beside(co_runner(warps)).map(point)).collect()
        };
        let (dram, l2) = (curve(Neighbour::Dram)?, curve(Neighbour::L2)?);
        let took_some =
            |curve: &[PressurePoint]| curve.iter().any(|point| point.taken_gb_per_s > 0.0);
        if !(took_some(&dram) && took_some(&l2)) {
            bail!(CannotRun(
                "the co-runners read nothing while the kernel ran, so nothing was tested".into()
            ));
        }
        let used = self.runner.tallies.iter().max_by_key(|(_, tally)| tally.launches);
        let sms = self.runner.gpu(used.map_or("", |(uuid, _)| uuid)).device.sms;
        Ok(Pressure { symbol, sms, sms_taken: sms / 2, alone_ns: alone.ns, control_ns, dram, l2 })
    }

    /// The first site with this line in its inline chain, in the kernels that the runs have met.
    pub fn site_at(&self, file: &str, line: u32) -> Option<(Arc<Kernel>, usize)> {
        let kernels = lock(&self.runner.kernels);
        let is_there = |frame: &Frame| frame.line == line && Path::new(&frame.file).ends_with(file);
        let mut usable = kernels.all.iter().filter(|known| known.obstacle.is_none());
        usable.find_map(|known| {
            let site =
                known.kernel.sites.iter().position(|site| site.frames.iter().any(is_there))?;
            Some((known.kernel.clone(), site))
        })
    }
}

fn why_untraced(known: &Known, tracks: u32) -> &'static str {
    match known.obstacle {
        _ if !known.is_wanted => "--kernel does not match them",
        Some(Obstacle::NotRewritten) => {
            "they are a library's, or were not built with `stressd nvcc`"
        }
        _ if !known.is_traced => {
            "they were not built with STRESSD_TRACE=1, or recording would change how they run"
        }
        _ if tracks == 0 => {
            "other kernels have taken all the memory for traces; pick some with --kernel"
        }
        _ => "the launch that was picked never came, or recorded nothing",
    }
}

/// One in which a fuse has blown, or else one with a warp that has not ended.
fn stuck_cta(trace: &Trace, hang: &Hang) -> Option<u32> {
    let unended = || trace.tracks.iter().filter(|track| track.end.is_none()).map(|track| track.cta);
    unended()
        .find(|&cta| hang.waits.iter().any(|wait| wait.cta == cta))
        .or_else(|| unended().next())
}
