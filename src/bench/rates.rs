//! Checked launches and library calls a second, by the host's clock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fastrand::Rng;

use super::kernels::KernelForm;
use super::{Bench, require_pass};
use crate::case::{Case, Conditions, Params, Site};
use crate::hunt::workloads::gpu::IN_FLIGHT;
use crate::protocol::Spent;
use crate::recipe::Algorithm;
use crate::search::{Material, Planner, Search};
use crate::target::Outcome;
use crate::target::worker::Mode;
use crate::verdict::Failure;
use crate::workload::cublaslt::LoggedCall;
use crate::workload::log_uniform;

const KERNEL_US: f64 = 15.0;
const TUNING_ROUNDS: usize = 12;
/// As is usual in a search.
const BURST: u32 = 32;
const LAUNCH_TIME: Duration = Duration::from_secs(1);
const LIBRARY_TIME: Duration = Duration::from_secs(10);
const SWEEP_SHAPES: usize = 10_000;
const SWEEP_SIDES: [(&str, u32); 3] = [("m", 2048), ("n", 2048), ("k", 250_000)];

/// The K whose time is nearest to `KERNEL_US`, and that time. A rate's ratio to a bare loop follows the
/// kernel's time, so a kernel that misses by a tenth would move it more than most changes do. The time
/// grows unevenly, and proportional guesses can jump to and fro across the aim, so the last is not the best.
fn tune(mut time_us: impl FnMut(u32) -> Result<f64>) -> Result<(u32, f64)> {
    let (mut k, mut nearest) = (1024, (0, f64::INFINITY));
    for _ in 0..TUNING_ROUNDS {
        let us = time_us(k)?;
        if (us - KERNEL_US).abs() < (nearest.1 - KERNEL_US).abs() {
            nearest = (k, us);
        }
        k = ((f64::from(k) * KERNEL_US / us) as u32).clamp(64, 1 << 16);
    }
    Ok(nearest)
}

struct Pumped {
    seconds: f64,
    trials: u64,
    launches: u64,
    wrong: u64,
    spent: Spent,
}

impl Pumped {
    fn rate(&self) -> f64 {
        self.launches as f64 / self.seconds
    }

    fn profile(&self) -> String {
        let Spent { loading_us, preparing_us, launching_us, waiting_us } = self.spent;
        let [loading, preparing, launching, waiting] =
            [loading_us, preparing_us, launching_us, waiting_us]
                .map(|us| us as f64 / self.seconds / 1e4);
        format!(
            "{:.0} trials a second; the worker spent {loading:.0}% loading, {preparing:.0}% preparing, {launching:.0}% launching and {waiting:.0}% waiting for the GPU",
            self.trials as f64 / self.seconds
        )
    }
}

impl Bench<'_> {
    /// Keeps trials in flight as a search does. A library may refuse a call or get it wrong.
    fn pump(&mut self, mut cases: impl Iterator<Item = Case>, time: Duration) -> Result<Pumped> {
        self.executor.spent = Spent::default();
        let (started, before) = (Instant::now(), (self.executor.trials, self.executor.launches));
        let (cancel, mut in_flight, mut wrong) = (self.session.cancel.within(time), 0, 0);
        loop {
            while in_flight < IN_FLIGHT
                && !cancel.is_due()
                && let Some(case) = cases.next()
            {
                self.executor.submit(case, Mode::InPlace, &self.session.cancel)?;
                in_flight += 1;
            }
            if in_flight == 0 {
                break;
            }
            let trial = self.executor.next()?;
            in_flight -= 1;
            match (&trial.outcome, trial.case.workload == "cublaslt") {
                (Outcome::NotRun(_), true) => {}
                (Outcome::Failed(Failure::WrongResult(_)), true) => wrong += 1,
                _ => drop(require_pass(trial)?),
            }
        }
        self.go_on()?;
        Ok(Pumped {
            seconds: started.elapsed().as_secs_f64(),
            trials: self.executor.trials - before.0,
            launches: self.executor.launches - before.1,
            wrong,
            spent: self.executor.spent,
        })
    }

    pub(super) fn sites(&self, case: &Case) -> Result<Vec<Arc<Site>>> {
        let build =
            self.executor.build_of(case, &self.executor.recipe(case)?, &self.session.cancel)?;
        Ok(build.context("there is no kernel to stall")?.stall_sites().cloned().collect())
    }

    /// `case` under the plans that a search would draw, without those that are empty.
    pub(super) fn planned(
        &self,
        case: &Case,
    ) -> Result<impl Iterator<Item = Case> + Clone + use<>> {
        let (recipe, sites) = (self.executor.recipe(case)?, self.sites(case)?);
        let shortest_ns = self.executor.gpu.device.timing().shortest_stall_ns;
        let mut planner =
            Planner::new(&sites, shortest_ns, self.selftest.seed).context("it has no sites")?;
        let plans = (0..64).map(|_| planner.seeded(case.conditions.burst, recipe.geometry()));
        let cases =
            plans.filter(|plan| !plan.stalls.is_empty()).map(|plan| Case { plan, ..case.clone() });
        Ok(cases.collect::<Vec<_>>().into_iter().cycle())
    }

    /// A burst of a kernel that takes about `KERNEL_US`, and the microseconds of a launch in a bare loop.
    pub(super) fn short_kernel(&mut self) -> Result<(Case, f64)> {
        let gemm = |k: u32, burst| {
            let params = Params::default().with("m", 512_u32).with("n", 512_u32).with("k", k);
            let params = params.with("tile_m", 64_u32).with("tile_n", 64_u32).with("warps", 4_u32);
            let conditions = Conditions { burst, ..Conditions::default() };
            Case { conditions, ..Case::plain("gemm", params.with("k_bytes", 128_u32)) }
        };
        let (k, bare_us) = tune(|k| Ok(self.race(&[(&gemm(k, 256), KernelForm::Untouched)])?[0]))?;
        Ok((gemm(k, BURST), bare_us))
    }

    pub(super) fn launch_rate(&mut self) -> Result<()> {
        let (case, bare_us) = self.short_kernel()?;
        self.record_rates("checked launches", &case, bare_us)
    }

    pub(super) fn record_rates(&mut self, name: &str, case: &Case, bare_us: f64) -> Result<()> {
        self.pass(case)?;
        let checked = self.pump(std::iter::repeat(case.clone()), LAUNCH_TIME)?;
        let stalled = self.pump(self.planned(case)?, LAUNCH_TIME)?;
        for (plan, pumped) in [("an empty plan", checked), ("stalls", stalled)] {
            self.record(
                format!("{name} of a {bare_us:.1} µs kernel, with {plan}"),
                pumped.rate(),
                "a second",
            )
            .beside("a bare launch loop", 1e6 / bare_us)
            .note(pumped.profile());
        }
        Ok(())
    }

    /// A blind sweep: fp16 in and fp32 out, log-uniform sides, and every heuristic's algorithm.
    pub(super) fn library_rate(&mut self) -> Result<()> {
        let (seed, device) = (self.selftest.seed, self.executor.gpu.device.clone());
        let mut rng = Rng::with_seed(seed);
        let call = Params::default()
            .with("input", "fp16")
            .with("output", "fp32")
            .with("workspace", 32_u32 << 20);
        let mut shape = || {
            let sides =
                SWEEP_SIDES.map(|(name, most)| (name, 8 * log_uniform(&mut rng, 1, most / 8)));
            sides.into_iter().fold(call.clone(), |call, (name, side)| call.with(name, side))
        };
        let first = shape();
        self.pass(&Case::plain("cublaslt", first.with("k", 64_u32)))?;
        let shapes: Vec<Params> = (0..SWEEP_SHAPES).map(|_| shape()).collect();
        let cases = |shapes: &[Params]| {
            // The bursts are those that a search draws for these calls. A few long ones make up much of the
            // figure, so no two shapes share a draw.
            let bursts = |(shape, call): (u64, Params)| {
                let calls = (0..Algorithm::RANKS).map(|rank| {
                    LoggedCall::once(call.clone().with("rank", rank), u64::from(rank) + 1)
                });
                let (seed, device) = (seed ^ shape << u32::BITS, device.clone());
                let material = Material::Log { calls: calls.collect(), logged_only: true };
                let search = Search { seed, material, device };
                let cases = search.episode(0).map(|episode| episode.cases).unwrap_or_default();
                cases.into_iter().map(|case| Case { data_seed: 1, ..case })
            };
            (0..).zip(Vec::from(shapes)).flat_map(bursts)
        };
        let swept = self.pump(cases(&shapes), LIBRARY_TIME)?;
        let singly = cases(&shapes).map(|case| Case { conditions: Conditions::default(), ..case });
        let singly = self.pump(singly, LIBRARY_TIME / 4)?;
        self.record("checked cuBLASLt calls", swept.rate(), "a second")
            .beside("one call a trial, its kernels loaded", singly.rate())
            .note(swept.profile())
            .note(format!("{} of its {} trials had a wrong result", swept.wrong, swept.trials));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_kernel_gets_the_time_that_is_nearest_to_the_aim() {
        // Tiles of 64, of which a partial one is slow.
        for partial_us in [0.0, 0.5, 1.0, 1.5, 2.0] {
            let time = |k: u32| {
                let is_partial = !k.is_multiple_of(64);
                3.0 + 0.45 * f64::from(k / 64) + if is_partial { partial_us } else { 0.0 }
            };
            let (k, us) = tune(|k| Ok(time(k))).unwrap();
            assert!(us == time(k) && (us - KERNEL_US).abs() < 0.25, "{us} µs with {k}");
        }
    }
}
