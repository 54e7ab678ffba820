//! How fast the generated kernels are: against cuBLASLt, and against themselves untouched.

use anyhow::{Context, Result};

use super::Bench;
use crate::case::{Case, Conditions, Params};
use crate::device::Device;
use crate::error::CannotRun;
use crate::search::{Material, Search};
use crate::workload::{self, recipe_for};

const BURST: u32 = 8;
/// Rivals take turns, so that the clocks that they meet are alike.
const ROUNDS: usize = 7;

pub fn cube(workload: &str, params: Params, side: u32) -> Case {
    let params = params.with("m", side).with("n", side).with("k", side);
    let conditions = Conditions { burst: BURST, ..Conditions::default() };
    Case { conditions, ..Case::plain(workload, params) }
}

/// The largest tiles of the `mma.sync` ring.
pub fn large_ring() -> Params {
    let ints =
        [("warps", 8_u32), ("tile_m", 128), ("tile_n", 128), ("k_bytes", 128), ("stages", 3)];
    ints.into_iter()
        .fold(Params::default().with("dtype", "bf16"), |all, (name, it)| all.with(name, it))
}

/// The variants of `tma` that are built like production's.
fn fast_tma() -> Vec<Params> {
    let common =
        Params::default().with("dtype", "bf16").with("output", "dtype").with("store", "tensor");
    let ints = [("consumers", 2_u32), ("setmaxnreg", 1), ("k_bytes", 128), ("band", 8)];
    let common = ints.into_iter().fold(common, |all, (name, it)| all.with(name, it));
    let mut variants = Vec::new();
    for (schedule, tile_n, stages) in
        [("cooperative", 256_u32, 4_u32), ("cooperative", 128, 6), ("ping-pong", 256, 4)]
    {
        let variant =
            common.clone().with("schedule", schedule).with("tile_n", tile_n).with("stages", stages);
        variants.extend([1_u32, 2].map(|cluster| variant.clone().with("cluster", cluster)));
    }
    variants
}

/// A case that shows how a workload runs: a large product where it has a variant built for speed.
pub fn typical(workload: &str, device: &Device) -> Result<Case> {
    let fast = match workload {
        "gemm" => vec![large_ring()],
        "tma" => fast_tma(),
        _ => Vec::new(),
    };
    let mut cubes = fast.into_iter().map(|params| cube(workload, params, 4096));
    if let Some(case) = cubes.find(|case| recipe_for(case, device).is_ok()) {
        return Ok(case);
    }
    let material = Material::Workloads(vec![workload::named(workload)?]);
    let episode = Search { seed: 1, material, device: device.clone() }.episode(0);
    let drawn = episode.map_err(|invalid| CannotRun(invalid.0))?.cases.into_iter().next();
    let conditions = Conditions { burst: BURST, ..Conditions::default() };
    Ok(Case { conditions, ..drawn.context("no case was drawn")? })
}

/// How a kernel is built for a race.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KernelForm {
    Untouched,
    Rewritten,
    Patched,
}

impl Bench<'_> {
    /// The median time of a launch of each, in microseconds.
    pub(super) fn race(&mut self, rivals: &[(&Case, KernelForm)]) -> Result<Vec<f64>> {
        let mut times = vec![Vec::new(); rivals.len()];
        for _ in 0..ROUNDS {
            for (times, &(case, form)) in times.iter_mut().zip(rivals) {
                self.build_as(form)?;
                times.push(self.pass(case)?.burst_ns / u64::from(case.conditions.burst));
            }
        }
        self.build_as(KernelForm::Rewritten)?;
        let median = |mut times: Vec<u64>| *times.select_nth_unstable(ROUNDS / 2).1 as f64 / 1e3;
        Ok(times.into_iter().map(median).collect())
    }

    pub(super) fn build_as(&mut self, form: KernelForm) -> Result<()> {
        self.executor.untouched = form == KernelForm::Untouched;
        self.executor.patch_machine_code(form == KernelForm::Patched)
    }

    /// The fastest of them here, untouched.
    fn best_tma(&mut self, side: u32) -> Result<Case> {
        let mut cases: Vec<Case> =
            fast_tma().into_iter().map(|params| cube("tma", params, side)).collect();
        cases.retain(|case| self.executor.recipe(case).is_ok());
        let times =
            self.race(&cases.iter().map(|case| (case, KernelForm::Untouched)).collect::<Vec<_>>())?;
        tracing::debug!(side, ?times, "the variants of tma");
        let best = cases.into_iter().zip(times).min_by(|a, b| a.1.total_cmp(&b.1));
        Ok(best.context(CannotRun("no fast variant of tma suits this GPU".into()))?.0)
    }

    pub(super) fn rewriting(&mut self) -> Result<()> {
        self.overhead(&cube("gemm", large_ring(), 4096))?;
        let tma = self.best_tma(4096)?;
        self.overhead(&tma)
    }

    pub(super) fn patching(&mut self) -> Result<()> {
        let proven = self.session.prove_patching(&self.executor.gpu);
        proven.map_err(|why| {
            CannotRun(format!("the check of patched machine code failed: {why:#}"))
        })?;
        for case in [cube("gemm", large_ring(), 4096), self.best_tma(4096)?] {
            let times =
                self.race(&[(&case, KernelForm::Patched), (&case, KernelForm::Untouched)])?;
            let name = format!("{} 4096³, patched as machine code, with no stall", case.workload);
            self.record(name, times[0], "µs").beside("the same untouched", times[1]);
        }
        Ok(())
    }

    fn overhead(&mut self, case: &Case) -> Result<()> {
        let times = self.race(&[(case, KernelForm::Rewritten), (case, KernelForm::Untouched)])?;
        let sites = self.sites(case)?.len();
        self.record(format!("{} 4096³, rewritten, with no stall", case.workload), times[0], "µs")
            .beside("the same untouched", times[1])
            .note(format!("{sites} sites"));
        Ok(())
    }

    pub(super) fn tma_speed(&mut self) -> Result<()> {
        let call = Params::default().with("input", "bf16").with("output", "bf16");
        let call = call.with("a_transposed", 1_u32).with("workspace", 32_u32 << 20);
        for side in [4096, 8192] {
            let (tma, library) = (self.best_tma(side)?, cube("cublaslt", call.clone(), side));
            let times =
                self.race(&[(&tma, KernelForm::Untouched), (&library, KernelForm::Untouched)])?;
            let tflops = |us: f64| 2.0 * f64::from(side).powi(3) / us / 1e6;
            self.record(format!("best tma variant, bf16 {side}³"), tflops(times[0]), "TFLOP/s")
                .beside("cuBLASLt's first choice", tflops(times[1]))
                .note(tma.params.to_string());
        }
        Ok(())
    }
}
