//! Builds a reproducer of any kind with nvcc, and runs it within a finding's budget.

use std::cell::Cell;
use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::cancel::Cancel;
use crate::finding::Reproducer;
use crate::findings::draft::Draft;
use crate::recipe::Recipe;
use crate::report;
use crate::target::Budget;
use crate::target::worker::Executor;
use crate::toolkit::{Compiler, Tool, run_bounded, run_tool};
use crate::verdict::Rate;

/// The reproducer ends by itself well within this.
const RUN_DEADLINE: Duration = Duration::from_secs(30);
/// The hits after which a reproducer stops, where each is costly.
pub const COSTLY_HITS: u32 = 3;
/// A fuse in the reproducer's PTX forces after this, far above any stall.
pub const FALLBACK_LIMIT: Duration = Duration::from_millis(50);

pub trait Reproduce: Send {
    /// Builds the first candidate, which needs no GPU.
    fn build_ahead(&mut self);

    /// Stores the best reproducer. One that cannot be built or run is stored unverified.
    fn verify(&mut self, draft: &Draft, budget: &mut Budget) -> Result<Reproducer>;
}

/// Builds and runs the `repro.cu` of a folder.
pub struct ReproRunner {
    /// The most that one run can have.
    costly_hits: u32,
    has_lost_a_context: Cell<bool>,
    pub compiler: Arc<Compiler>,
    cublaslt: Option<Tool>,
    gpu: String,
    pub cancel: Cancel,
}

impl ReproRunner {
    pub fn new(executor: &Executor, recipe: &Recipe, is_capture: bool) -> ReproRunner {
        ReproRunner {
            costly_hits: if is_capture { 1 } else { COSTLY_HITS },
            has_lost_a_context: Cell::new(false),
            compiler: executor.compiler.clone(),
            cublaslt: executor.cublaslt.clone().ok().filter(|_| recipe.calls_a_library()),
            gpu: executor.gpu.uuid.clone(),
            cancel: executor.session.cancel.clone(),
        }
    }

    pub fn build(&self, folder: &Path, arguments: &[impl AsRef<OsStr>]) -> Result<()> {
        let mut nvcc = self.compiler.toolkit.nvcc_command()?;
        nvcc.args(arguments).current_dir(folder).env("TMPDIR", folder);
        run_tool(nvcc, &self.cancel).context("it was not built").map(drop)
    }

    pub fn run(&self, folder: &Path, budget: &mut Budget) -> Result<Rate> {
        let may_cost =
            if budget.every_hit { self.costly_hits } else { self.has_lost_a_context.get().into() };
        if budget.left < may_cost {
            bail!(
                "it builds, but `{}` allowed no more failures, so it was not run{}",
                budget.setting,
                if self.has_lost_a_context.get() { " again" } else { "" }
            );
        }
        let mut command = Command::new(folder.join("repro"));
        command.current_dir(folder).env("CUDA_VISIBLE_DEVICES", &self.gpu);
        // It must fail with the very library that was tested, whichever one nvcc linked.
        if let Some(library) = &self.cublaslt {
            command.env("LD_PRELOAD", &library.path);
        }
        command.envs(self.compiler.toolkit.sanitizer_api().map(|path| ("SANITIZER_API", path)));
        let ran = run_bounded(command, RUN_DEADLINE, &|| self.cancel.is_due())?;
        // Other stalls or other data can fault a kernel whose finding is no fault.
        let lost = report::lost_contexts(&ran.stdout);
        budget.spend(lost);
        self.has_lost_a_context.update(|has| has || lost > 0);
        let Some(rate) =
            ran.status.and(report::parse_hits(&ran.stdout)).filter(|rate| rate.trials > 0)
        else {
            let said = ran.stderr.lines().chain(ran.stdout.lines()).next().unwrap_or("nothing");
            bail!(
                ran.status.map_or("it builds, but its run was cut short".into(), |status| format!(
                    "it builds, but ended with {status}: {said}"
                ))
            );
        };
        budget.spend(if budget.every_hit { rate.hits.saturating_sub(lost) } else { 0 });
        Ok(rate)
    }
}
