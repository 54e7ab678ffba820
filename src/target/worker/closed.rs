//! What differs for a case whose kernels are closed ones, and are reached through NVIDIA's Sanitizer API.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{Executor, Mode, Trial};
use crate::cancel::Cancel;
use crate::case::{Case, Invalid};
use crate::protocol::{ClosedWork, Refusal};
use crate::toolkit::sanitizer;
use crate::verdict::FailureKind;
use crate::workload;

const REMEMBERED_KERNELS: usize = 4096;

/// A closed kernel has no fuses, and the API can keep one that hangs spinning.
pub fn require_self_ending(case: &Case) -> Result<(), Invalid> {
    let is_meant_to_hang =
        workload::named(&case.workload)?.planted_failure() == Some(FailureKind::Hang);
    Invalid::unless(!is_meant_to_hang, "as a closed kernel it would have no fuse to end its hang")
}

/// `None` if the case runs without the API.
pub fn work_of(case: &Case) -> Option<ClosedWork> {
    case.plan.closed_kernel().map(|symbol| ClosedWork::Stall(symbol.into()))
}

impl Executor {
    /// As [`Executor::submit`], but its kernels are taken for closed ones. With no stalls it is their survey.
    pub fn submit_as_closed(&mut self, case: Case, mode: Mode, cancel: &Cancel) -> Result<()> {
        let survey = case.plan.stalls.is_empty().then_some(ClosedWork::Survey);
        self.submit_with(work_of(&case).or(survey), case, mode, cancel)
    }

    pub(super) fn sanitizer_variables(&self) -> Result<&BTreeMap<String, String>, Refusal> {
        let found = self.sanitizer.get_or_init(|| {
            let (compiler, cancel) = (&self.compiler, self.session.cancel.without_deadline());
            let variables = sanitizer::variables(&compiler.toolkit, &compiler.arch, &cancel);
            let variables = variables.map_err(|why| format!("{why:#}"))?;
            Ok(variables.map(|(name, path)| (name.into(), path.display().to_string())).into())
        });
        found.as_ref().map_err(|why| Refusal::NoSanitizer(why.clone()))
    }

    pub(super) fn remember_closed_kernels(&mut self, trial: &Trial) {
        if let Some(kernel) = trial.case.plan.closed_kernel().filter(|_| !trial.fired.is_empty()) {
            let (launches, burst_us) = (trial.stalled_launches(), trial.burst_ns / 1000);
            tracing::debug!(
                kernel,
                launches,
                burst_us,
                "stalled a closed kernel: {}",
                trial.case.params
            );
        }
        if self.closed_geometry.len() >= REMEMBERED_KERNELS {
            self.closed_geometry.clear();
        }
        let launched = trial.closed_kernels.iter().map(|it| (it.symbol.clone(), it.geometry));
        self.closed_geometry.extend(launched);
    }

    /// Of the closed kernel that the case stalls, as it was last launched. Only the library knows it ahead.
    pub fn closed_geometry_of(&self, case: &Case) -> Option<(u32, u32)> {
        self.closed_geometry.get(case.plan.closed_kernel()?).copied()
    }
}
