//! Which of a command's runs reach its closed kernels through NVIDIA's Sanitizer API.
//!
//! Controls never do, so they are judged and dumped as usual. Before the first run under stalls comes a
//! survey, which has the API and no stalls. If the command does not pass it, the API may be to blame, and
//! is left out.

use anyhow::{Context, Result, bail, ensure};

use super::{Manner, Runner};
use crate::abi::closed::is_closed_kernel;
use crate::cancel::Cancel;
use crate::case::{Build, Program};
use crate::error::CannotRun;
use crate::search::program::{RunPlan, Stalls};
use crate::sync::lock;
use crate::target::command::keeper::Variables;
use crate::target::command::kernels::Known;
use crate::target::command::run::{Run, RunEnding};
use crate::toolkit::sanitizer;
use crate::verdict::Signature;

/// A race may show in some surveys, but what the API breaks fails in all.
const SURVEYS: u32 = 3;

pub enum Libraries {
    NotTried,
    Stalled(Variables),
    /// With the reason.
    LeftAlone(String),
}

impl Libraries {
    pub fn variables(&self) -> Variables {
        if let Libraries::Stalled(variables) = self { variables.clone() } else { Vec::new() }
    }

    pub fn are_stalled_under(&self, plan: &RunPlan) -> bool {
        matches!(self, Libraries::Stalled(_)) && !matches!(plan.stalls, Stalls::None)
    }
}

impl Runner<'_> {
    pub(super) fn survey_libraries_before(
        &mut self,
        plan: &RunPlan,
        cancel: &Cancel,
    ) -> Result<()> {
        let is_due = self.program.stalls_libraries
            && matches!(self.libraries, Libraries::NotTried)
            && !matches!(plan.stalls, Stalls::None);
        if is_due && let Err(why) = self.survey(cancel) {
            let why = why.downcast::<CannotRun>()?.0;
            tracing::warn!("going on without stalls in libraries: {why}");
            self.libraries = Libraries::LeftAlone(why);
        }
        Ok(())
    }

    fn survey(&mut self, cancel: &Cancel) -> Result<()> {
        let (toolkit, arch) = (&self.session.machine.toolkit, self.gpus[0].device.arch());
        ensure!(
            self.gpus.iter().all(|gpu| gpu.device.arch() == arch),
            CannotRun("the command sees GPUs of several kinds: choose one with --gpu".into())
        );
        let variables = sanitizer::variables(toolkit, &arch, &cancel.without_deadline())?;
        self.libraries =
            Libraries::Stalled(variables.map(|(name, path)| (name, path.into())).into());
        let (plan, mut failure) = (RunPlan::control(Build::AllSites), None);
        for _ in 0..SURVEYS {
            // Its kernels are far slower than those of the controls, whose waits thus say nothing.
            let timeouts = self.timeouts(None, None);
            let manner = Manner { timeouts, stalls_libraries: true, ..self.manner(&plan, None) };
            let run = self.run_once(&plan, manner, cancel)?;
            let RunEnding::Failed(hit) = run.ending else {
                let waited = run.as_control.longest_wait;
                self.baseline
                    .iter_mut()
                    .for_each(|it| it.longest_wait = it.longest_wait.max(waited));
                self.longest_for_repeats = self.longest_for_repeats.map(|it| it.max(waited));
                return Ok(());
            };
            let is_costly = hit.failure.is_costly();
            failure = Some(Signature::of(Program::WORKLOAD, &hit.failure).symptom);
            if is_costly {
                break;
            }
        }
        bail!(CannotRun(format!(
            "with NVIDIA's Sanitizer API and no stall the command fails, which may be the API's doing: {}",
            failure.context("no survey was run")?
        )))
    }

    /// The API rules out dumps. So a hang or a fault of the search is tried again with the stalls of the
    /// open kernels alone, and if it comes again, that run takes its place.
    pub(super) fn with_a_dump(&mut self, run: Run, cancel: &Cancel) -> Result<Run> {
        let is_due = self.libraries.are_stalled_under(&run.plan)
            && matches!(run.plan.stalls, Stalls::Drawn { .. })
            && run.hit().is_some_and(|hit| hit.alarm.is_some());
        let Some(failure) = run.failure().filter(|_| is_due) else { return Ok(run) };
        let plan = run.again();
        let manner = Manner { stalls_libraries: false, ..self.manner(&plan, None) };
        let again = self.run_once(&plan, manner, cancel)?;
        let is_alike = again.failure().is_some_and(|other| failure.is_like(other));
        Ok(if is_alike && again.stalled_kernels().next().is_some() { again } else { run })
    }

    /// A hunt that was asked to stall libraries, and stalled none, is not clean.
    pub fn require_stalled_libraries(&self) -> Result<(), CannotRun> {
        let kernels = lock(&self.kernels);
        let was_stalled = |known: &Known| known.is_closed && known.launches.stalled > 0;
        let is_closed = |known: &Known| known.is_wanted && is_closed_kernel(&known.kernel.symbol);
        let why = match &self.libraries {
            _ if !self.program.stalls_libraries || kernels.all.iter().any(was_stalled) => {
                return Ok(());
            }
            _ if !kernels.all.iter().any(is_closed) => {
                "the command launched none that was asked for"
            }
            Libraries::LeftAlone(why) => why,
            Libraries::NotTried => "it ended before the first run under stalls",
            Libraries::Stalled(_) => "no stall fired in one",
        };
        Err(CannotRun(format!("NO LIBRARY'S KERNEL WAS STALLED: {why}")))
    }
}
