//! Notes in the corpus how many trials a search has run, for `stressd corpus compare`.

use std::time::Duration;

use crate::cancel::Cancel;
use crate::corpus::{CardSetup, Corpus};
use crate::machine::{Gpu, Session};
use crate::search::Covered;

const LOCK_WAIT_WHEN_STOPPING: Duration = Duration::from_millis(500);

/// Only for a search among generated cases: another's trials are no measure for any other machine.
/// A failure costs only that comparison, so it does not change the run's verdict.
pub fn count_trials(session: &Session, gpu: &Gpu, workloads: &[Covered]) {
    let Session { config, machine, sources, cancel, .. } = session;
    if workloads.is_empty() || !sources.edited.is_empty() || config.run.captures.is_some() {
        return;
    }
    let (toolkit, cublaslt) = (&machine.toolkit, machine.cublaslt(config).ok());
    let tools = [
        ("NVRTC", toolkit.nvrtc().ok()),
        ("ptxas", toolkit.ptxas().ok()),
        ("cuBLASLt", cublaslt.as_ref()),
    ];
    let versions =
        tools.into_iter().filter_map(|(name, it)| Some((name.into(), it?.version.clone())));
    let setup =
        CardSetup { libraries: versions.collect(), ..CardSetup::of(&machine.environment(gpu)) };
    let trials = Vec::from_iter(workloads.iter().map(|it| (it.workload.as_str(), it.trials)));
    let lock_wait = match cancel.was_signalled() {
        true => Cancel::default().within(LOCK_WAIT_WHEN_STOPPING),
        false => cancel.without_deadline(),
    };
    if let Err(error) = Corpus::at(&config.corpus).until(&lock_wait).count_trials(&setup, &trials) {
        tracing::warn!(gpu = gpu.index, "the trials were not counted in the corpus: {error:#}");
    }
}
