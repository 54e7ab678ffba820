//! Proves on a GPU that patched machine code works there, once for each GPU, driver and patcher. The
//! patcher's encodings are undocumented, so nothing is patched on a GPU that has not passed.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::{Gpu, Session, harness_source};
use crate::abi::SiteId;
use crate::case::{Conditions, Pick, Stall, Visits};
use crate::error::Cancelled;
use crate::protocol::{Job, JobEnding, Reply, Report};
use crate::recipe::{Arg, Buffer, KernelSource, Launch, Recipe, ResultCheck, Snapshot, Step};
use crate::toolkit::{Compiled, Compiler, cache_dir, run_bounded};
use crate::workload::Sources;

const LAUNCHES: u32 = 12;
const CTAS: u32 = 4;
const THREADS: u32 = 128;
const ROUNDS: u32 = 8;
const STALL_NS: u32 = 1 << 16;
/// For the worker, which then ends itself, and with that a kernel that hangs.
const LIMIT: Duration = Duration::from_secs(9);

impl Session {
    /// The caller holds the GPU's lock.
    pub fn prove_patching(&self, gpu: &Gpu) -> Result<()> {
        let toolkit = self.machine.toolkit.clone();
        let mut compiler = Compiler::new(toolkit, Sources::default(), &gpu.device.arch())?;
        compiler.patches = true;
        let source =
            KernelSource { file: "diverge.cu".into(), defines: BTreeMap::new(), rewrite: true };
        let patched = compiler.build(&source, &self.cancel)?;
        // The cubin is named by its content.
        let proof = format!("{}\n{}\n", self.driver(), patched.cubin.display());
        let kept = cache_dir()?.join(format!("patching-{}", gpu.uuid));
        if fs::read_to_string(&kept).is_ok_and(|kept| kept == proof) {
            return Ok(());
        }

        let folder = tempfile::tempdir()?;
        let [results, job_file] = ["results", "job.json"].map(|name| folder.path().join(name));
        let results = Snapshot { file: results, bytes: 4 * CTAS * THREADS };
        fs::write(&results.file, vec![0; results.bytes as usize])?;
        let health_check =
            Job::health_check(compiler.build(&harness_source(), &self.cancel)?.cubin.clone());
        fs::write(&job_file, serde_json::to_vec(&job(&patched, results, health_check))?)?;
        let mut command = Command::new(&self.machine.worker[0]);
        command.args(&self.machine.worker[1..]).arg("once").arg(job_file);
        command.arg(format!("{LIMIT:?}")).env("CUDA_VISIBLE_DEVICES", &gpu.uuid);
        let ran = run_bounded(command, 2 * LIMIT, &|| self.cancel.is_due())?;
        ensure!(ran.status.is_some() || !self.cancel.is_due(), Cancelled);
        match serde_json::from_str(ran.stdout.lines().last().unwrap_or_default()) {
            Ok(Reply::Done(report)) => judge(&report)?,
            _ => bail!("the worker did not run a patched kernel to its end: {}", ran.stderr.trim()),
        }
        if let Err(error) = fs::write(kept, proof).context("the proof is not cached") {
            tracing::debug!(gpu = gpu.index, "{error:#}");
        }
        Ok(())
    }
}

/// Each launch stalls every warp at one site, and the launches take the sites in turn.
fn job(patched: &Compiled, results: Snapshot, empty: Job) -> Job {
    let stall = |launch: u32| Stall {
        site: (launch as usize % patched.sites.len().max(1)) as SiteId + 1,
        launches: Pick { first: launch, every: 0 },
        ctas: Pick { first: 0, every: 1 },
        warps: u32::MAX,
        visits: Visits { skip: 0, count: 3 },
        ns: STALL_NS,
    };
    let word = |value: u32| Arg::Bytes(value.to_le_bytes().into());
    let args = vec![Arg::Pointer(Buffer::Snapshot(0)), word(7), word(ROUNDS)];
    let steps = vec![Step::Launch(Launch::new("diverge", [CTAS, 1, 1], THREADS, args))];
    Job {
        recipe: Recipe { check: ResultCheck::SameAsControl(vec![results]), steps, ..empty.recipe },
        conditions: Conditions { burst: LAUNCHES, ..Conditions::default() },
        stalls: (0..LAUNCHES).map(stall).collect(),
        cubin: Some(patched.cubin.clone()),
        functions: patched.functions.clone(),
        is_machine_code: true,
        ..empty
    }
}

fn judge(Report { ending, fired, burst_ns, .. }: &Report) -> Result<()> {
    let (fired, each_ns) = (fired.len(), burst_ns / u64::from(LAUNCHES));
    match ending {
        JobEnding::Pass => {}
        JobEnding::Refused(why) => bail!("a patched kernel could not be run: {why}"),
        JobEnding::Wrong(_) => bail!("a correct kernel gave a wrong result once it was patched"),
        _ => bail!("a correct kernel faulted once it was patched"),
    }
    ensure!(
        fired == LAUNCHES as usize,
        "only {fired} of {LAUNCHES} stalls fired in a patched kernel"
    );
    ensure!(
        each_ns >= u64::from(STALL_NS) / 2,
        "a patched kernel with stalls of {STALL_NS} ns took only {each_ns} ns"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_stalls_that_all_fire_and_take_their_time_are_a_proof() {
        let verdict = |fired: usize, burst_ns| {
            let fired = (0..fired).collect();
            judge(&Report { fired, burst_ns, ..Report::of(JobEnding::Pass) })
                .map_err(|it| it.to_string())
        };
        assert_eq!(verdict(12, 2_000_000), Ok(()));
        assert!(verdict(11, 2_000_000).unwrap_err().starts_with("only 11 of 12"));
        assert!(verdict(12, 60_000).unwrap_err().ends_with("took only 5000 ns"));
    }
}
