//! Case in, trial out: builds a case's kernels, and runs it under the supervisor.

mod captured;
mod closed;
mod oracle;
mod sharing;
mod trial;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use tempfile::TempDir;
use tokio::runtime::Handle;

pub use captured::ReadyCapture;
pub use sharing::SharedGpu;
pub use trial::{Mode, Trial, number_stalls};

use super::{Outcome, Target};
use crate::abi::slot::Fuses;
use crate::cancel::Cancel;
use crate::capture::Rule;
use crate::capture_store::CaptureStore;
use crate::case::{Case, Invalid};
use crate::error::{Cancelled, CannotRun};
use crate::finding::Environment;
use crate::machine::{Event, Events, Gpu, Session, harness_source};
use crate::protocol::{ClosedWork, Job, Refusal, Report, Spent};
use crate::recipe::Recipe;
use crate::search;
use crate::supervisor::{Answer, Crew, Limits, Task, WorkerSettings, WorkerSetup};
use crate::toolkit::{Compiled, Compiler, Tool, cache_dir};
use crate::verdict::Failure;
use crate::workload::recipe_for;

const NVML_PERIOD: Duration = Duration::from_millis(50);
/// Under a display's watchdog, a fuse's last resort must come before the driver's.
const WATCHDOG_LIMIT: Duration = Duration::from_millis(1500);

/// Each process has its own memory at other addresses.
const NEW_WORKERS_FOR_AN_ADDRESS: u32 = 3;

struct Pending {
    case: Case,
    mode: Mode,
    uses_sanitizer: bool,
    /// Or why the case was not sent.
    build: Result<Option<Arc<Compiled>>, Outcome>,
}

pub struct Executor {
    pub session: Session,
    pub gpu: Gpu,
    pub compiler: Arc<Compiler>,
    pub cublaslt: Result<Tool, CannotRun>,
    /// Variables for the workers of library calls, beside the recipe's own.
    pub extra_env: BTreeMap<String, String>,
    pub trials: u64,
    /// Launches whose every output element was compared.
    pub launches: u64,
    pub spent: Spent,
    /// The shortest time for a launch since this was last taken.
    pub best_launch_ns: Option<f64>,
    /// Kernels are built as they are, with no sites and no fuses: a baseline for measurements.
    pub untouched: bool,
    /// Set while its trials take turns with a search's.
    pub shared_gpu: Option<Arc<SharedGpu>>,
    /// The CTAs and warps of the latest closed kernels, by their symbols.
    closed_geometry: HashMap<String, (u32, u32)>,
    /// The variables of a worker that uses the Sanitizer API, once a case has needed them.
    sanitizer: OnceLock<Result<BTreeMap<String, String>, String>>,
    /// A capture's results differ even where that may be only a matter of order.
    pub reports_order: bool,
    /// By their ids, with the folder of their modules.
    captures: HashMap<String, Arc<ReadyCapture>>,
    capture_folder: Option<TempDir>,
    /// How the check of patched machine code went.
    patching: Option<Result<(), String>>,
    environment: Environment,
    crew: Crew,
    /// The count of workers that was last announced.
    workers: usize,
    runtime: Handle,
    pending: VecDeque<Pending>,
    events: Events,
}

impl Executor {
    pub fn new(session: &Session, gpu: &Gpu) -> Result<Executor> {
        let Session { config, machine, sources, runtime, cancel, events } = session;
        if gpu.device.capability < 80 {
            Err(CannotRun(format!(
                "stressd needs compute capability 8.0 or later, and {} is older",
                gpu.device.name
            )))?;
        }
        if let Some(demand) = &gpu.needs_recovery {
            tracing::warn!(gpu = gpu.index, "{demand}, so what fails here may fail for that");
        }
        if gpu.watchdog || gpu.drives_display {
            tracing::warn!(
                gpu = gpu.index,
                "this GPU drives a display, which may freeze for a second at each hang"
            );
        }
        let monitor = gpu.monitor(NVML_PERIOD);
        let compiler =
            Arc::new(Compiler::new(machine.toolkit.clone(), sources.clone(), &gpu.device.arch())?);
        let harness = compiler.build(&harness_source(), &cancel.without_deadline())?;
        // A cubin is named by the hash of all that it was built from.
        let proof = format!("proven-{}", harness.cubin.file_stem().unwrap_or_default().display());
        let settings = WorkerSettings {
            command: machine.worker.clone(),
            gpu: gpu.uuid.clone(),
            dump_dialect: machine.dump_dialect,
            limits: Limits::new(config.hang.deadline, gpu.watchdog),
            health_check: Job::health_check(harness.cubin.clone()),
            unproven: gpu.device.unproven().zip(Some(cache_dir()?.join(proof))),
        };
        Ok(Executor {
            session: session.clone(),
            gpu: gpu.clone(),
            compiler,
            cublaslt: machine.cublaslt(config),
            extra_env: BTreeMap::new(),
            trials: 0,
            launches: 0,
            spent: Spent::default(),
            best_launch_ns: None,
            untouched: false,
            shared_gpu: None,
            closed_geometry: HashMap::new(),
            sanitizer: OnceLock::new(),
            reports_order: false,
            captures: HashMap::new(),
            capture_folder: None,
            patching: None,
            environment: machine.environment(gpu),
            crew: Crew::new(settings, monitor, cancel.clone()),
            workers: 0,
            runtime: runtime.clone(),
            pending: VecDeque::new(),
            events: events.clone(),
        })
    }

    pub fn recipe(&self, case: &Case) -> Result<Recipe, Invalid> {
        if let Some(ready) = self.capture_of(case)? {
            return ready.recipe(case, &self.gpu.device);
        }
        let mut recipe = recipe_for(case, &self.gpu.device)?;
        let is_untouched = self.untouched || case.plan.closed_kernel().is_some();
        recipe.source.iter_mut().for_each(|source| source.rewrite &= !is_untouched);
        Ok(recipe)
    }

    /// Cases may name it from now on. It is [`Invalid`] if it cannot run here.
    pub fn add_capture(&mut self, store: &CaptureStore, id: &str) -> Result<Arc<ReadyCapture>> {
        let folder =
            self.capture_folder.take().map_or_else(crate::files::private_temporary_folder, Ok)?;
        let (folder, cancel) = (self.capture_folder.insert(folder).path(), &self.session.cancel);
        let ready = ReadyCapture::of(store, id, folder, &self.gpu.device, &self.compiler, cancel)?;
        let ready = Arc::new(ready);
        self.captures.insert(id.into(), ready.clone());
        Ok(ready)
    }

    /// If this capture is patched. The check runs only the first time, and with no worker beside it.
    pub fn prove_patching_for(&mut self, ready: &ReadyCapture) -> Result<(), String> {
        if !ready.is_machine_code() {
            return Ok(());
        }
        let proven = self.patching.take().unwrap_or_else(|| {
            let proven = self.stop().and_then(|()| self.session.prove_patching(&self.gpu));
            proven.map_err(|why| format!("the check of patched machine code failed: {why:#}"))
        });
        self.patching.insert(proven).clone()
    }

    /// `None` for the case of a workload.
    pub fn capture_of(&self, case: &Case) -> Result<Option<&Arc<ReadyCapture>>, Invalid> {
        let find =
            |id| self.captures.get(id).ok_or_else(|| Invalid("its capture is missing".into()));
        case.capture_id().map(find).transpose()
    }

    /// The module that a case runs, unless it calls a library.
    pub fn build_of(
        &self,
        case: &Case,
        recipe: &Recipe,
        cancel: &Cancel,
    ) -> Result<Option<Arc<Compiled>>> {
        match self.capture_of(case)? {
            Some(ready) => Ok(Some(ready.build_for(case).clone())),
            None => {
                recipe.source.as_ref().map(|source| self.compiler.build(source, cancel)).transpose()
            }
        }
    }

    /// From now on kernels are built as they are and then patched, with no fuses; or no longer.
    pub fn patch_machine_code(&mut self, patches: bool) -> Result<()> {
        if patches == self.compiler.patches {
            return Ok(());
        }
        let Compiler { toolkit, sources, arch, .. } = &*self.compiler;
        let mut compiler = Compiler::new(toolkit.clone(), sources.clone(), arch)?;
        compiler.patches = patches;
        self.compiler = compiler.into();
        Ok(())
    }

    /// With the versions of what `case` is built from.
    pub fn environment(&self, case: &Case) -> Environment {
        let toolkit = &self.compiler.toolkit;
        let tools = match self.recipe(case).is_ok_and(|recipe| recipe.calls_a_library()) {
            true => vec![("cuBLASLt", self.cublaslt.as_ref().ok())],
            false => vec![("NVRTC", toolkit.nvrtc().ok()), ("ptxas", toolkit.ptxas().ok())],
        };
        let libraries =
            tools.into_iter().filter_map(|(name, tool)| Some((name.into(), tool?.version.clone())));
        Environment { libraries: libraries.collect(), ..self.environment.clone() }
    }

    /// Queues a case behind those in flight. `cancel` bounds its compilation.
    pub fn submit(&mut self, case: Case, mode: Mode, cancel: &Cancel) -> Result<()> {
        self.submit_with(closed::work_of(&case), case, mode, cancel)
    }

    fn submit_with(
        &mut self,
        closed: Option<ClosedWork>,
        case: Case,
        mode: Mode,
        cancel: &Cancel,
    ) -> Result<()> {
        (self.events)(Event::Submitted { case: &case });
        let uses_sanitizer = closed.is_some();
        let build = match self.task(closed, &case, mode, cancel) {
            Ok((task, build)) => {
                self.crew.submit(task)?;
                Ok(build)
            }
            Err(error) if error.is::<Cancelled>() => Err(Outcome::Interrupted),
            Err(error) if error.is::<Refusal>() => Err(Outcome::NotRun(error.downcast()?)),
            Err(error) => {
                Err(Outcome::NotRun(Refusal::Unsupported(error.downcast::<Invalid>()?.0)))
            }
        };
        self.pending.push_back(Pending { case, mode, uses_sanitizer, build });
        Ok(())
    }

    pub fn has_room_for(&self, workers: u64) -> bool {
        !self.gpu.exclusive && self.gpu.device.memory_budget >= workers * search::MOST_MEMORY
    }

    pub fn can_warm_up(&self) -> bool {
        self.has_room_for(2) && self.crew.can_warm_up()
    }

    pub fn is_warming_up(&self) -> bool {
        self.crew.is_warming_up()
    }

    /// Has a second worker get ready for these library calls, beside the trials of the first. A
    /// case that cannot run is left out, and says why in its turn.
    pub fn warm_up(&mut self, cases: &[Case], mode: Mode) {
        let task = |case| Some(self.task(None, case, mode, &self.session.cancel).ok()?.0);
        let tasks = cases.iter().filter_map(task).collect();
        let _in_runtime = self.runtime.enter();
        self.crew.warm_up(tasks);
    }

    /// What a worker would be sent for `case`.
    pub fn job(&self, case: &Case, cancel: &Cancel) -> Result<Job> {
        Ok(self.task(closed::work_of(case), case, Mode::InPlace, cancel)?.0.job)
    }

    fn task(
        &self,
        closed: Option<ClosedWork>,
        case: &Case,
        mode: Mode,
        cancel: &Cancel,
    ) -> Result<(Task, Option<Arc<Compiled>>)> {
        let mut recipe = self.recipe(case)?;
        recipe.source.iter_mut().for_each(|source| source.rewrite &= closed.is_none());
        let build = self.build_of(case, &recipe, cancel)?;
        let is_patched = self.capture_of(case)?.map(|ready| ready.is_machine_code());
        let timing = self.gpu.device.timing();
        let fuses = match mode {
            Mode::Forcing | Mode::Killing => Fuses::forcing(timing),
            Mode::InPlace if self.gpu.watchdog => {
                Fuses::in_place(timing).forced_after(WATCHDOG_LIMIT)
            }
            Mode::InPlace => Fuses::in_place(timing),
        };
        // Only a library asks the driver for the SM count; a generated kernel gets it by its recipe.
        let (mut process, mut cublaslt) = (None, None);
        if recipe.calls_a_library() {
            let env = recipe.env.clone().into_iter().chain(self.extra_env.clone()).collect();
            process = Some(WorkerSetup { env, claimed_sms: case.conditions.claimed_sms });
            cublaslt = Some(
                self.cublaslt
                    .as_ref()
                    .map_err(|missing| Invalid(missing.to_string()))?
                    .path
                    .clone(),
            );
        }
        if closed.is_some() {
            closed::require_self_ending(case)?;
            process.get_or_insert_default().env.extend(self.sanitizer_variables()?.clone());
        }
        // Asking each time keeps it in a cache that is being pruned.
        let harness = self.compiler.build(&harness_source(), &cancel.without_deadline())?;
        let job = Job {
            stalls: number_stalls(case, build.as_deref())?,
            conditions: case.conditions.clone(),
            data_seed: case.data_seed,
            fuses,
            harness: harness.cubin.clone(),
            cubin: build.as_ref().map(|build| build.cubin.clone()),
            functions: build.iter().flat_map(|build| build.functions.clone()).collect(),
            is_machine_code: is_patched.unwrap_or(build.is_some() && self.compiler.patches),
            cublaslt,
            is_warm_up: false,
            closed,
            recipe,
        };
        let (dump_faults, repeats_a_hang) = (mode == Mode::InPlace, mode == Mode::Killing);
        Ok((Task { process, dump_faults, repeats_a_hang, job }, build))
    }

    /// Takes back the cases that no worker has yet, the oldest first.
    pub fn withdraw_unsent(&mut self) -> Vec<Case> {
        let mut unsent = self.crew.withdraw_unsent();
        let mut cases = Vec::new();
        while unsent > 0
            && let Some(pending) = self.pending.pop_back()
        {
            unsent -= usize::from(pending.build.is_ok());
            cases.insert(0, pending.case);
        }
        cases
    }

    /// The oldest case in flight, once it has run.
    pub fn next(&mut self) -> Result<Trial> {
        let Pending { case, mode, uses_sanitizer, build } =
            self.pending.pop_front().context("no trial is in flight")?;
        let (fired, close_waits, closed_kernels, remains) = Default::default();
        let mut trial = Trial {
            case,
            outcome: Outcome::Interrupted,
            mode,
            fired,
            close_waits,
            uses_sanitizer,
            closed_kernels,
            remains,
            burst_ns: 0,
            costly: false,
        };
        let build = match build {
            Ok(build) => build,
            Err(outcome) => return Ok(Trial { outcome, ..trial }),
        };
        let answer;
        self.announce_workers();
        let answered = self.runtime.block_on(self.crew.next());
        for lost in self.crew.take_starts() {
            (self.events)(Event::WorkerStarted { lost });
        }
        (answer, trial.remains) = answered?;
        if let Answer::Reported(Report { spent, burst_ns, .. }) = &answer {
            let (workload, burst) = (&trial.case.workload, trial.case.conditions.burst);
            tracing::debug!(workload, burst, burst_us = burst_ns / 1000, ?spent, "trial");
            self.spent += *spent;
        }
        trial.interpret(answer, build.as_deref())?;
        self.remember_closed_kernels(&trial);
        if let Outcome::Failed(Failure::WrongResult(wrong)) = &mut trial.outcome
            && let Some(ready) = self.capture_of(&trial.case)?
        {
            ready.describe(wrong);
            if matches!(ready.rule(), Rule::OrderMayMatter(_)) && !self.reports_order {
                trial.outcome = Outcome::Pass;
            }
        }
        if trial.burst_ns > 0 {
            let launch_ns = trial.burst_ns as f64 / f64::from(trial.case.conditions.burst);
            self.best_launch_ns =
                Some(self.best_launch_ns.map_or(launch_ns, |it| it.min(launch_ns)));
        }
        let checked =
            matches!(trial.outcome, Outcome::Pass | Outcome::Failed(Failure::WrongResult(_)));
        if matches!(trial.outcome, Outcome::Pass | Outcome::Failed(_)) {
            let launches = if checked { trial.case.conditions.burst } else { 0 };
            (self.trials, self.launches) = (self.trials + 1, self.launches + u64::from(launches));
            (self.events)(Event::Trial { launches });
        }
        Ok(trial)
    }

    /// One trial, with nothing else in flight.
    pub fn run(&mut self, case: &Case, mode: Mode, cancel: &Cancel) -> Result<Trial> {
        debug_assert!(self.pending.is_empty());
        let mut attempts = 1..NEW_WORKERS_FOR_AN_ADDRESS;
        loop {
            self.submit(case.clone(), mode, cancel)?;
            let trial = self.next()?;
            if !matches!(trial.outcome, Outcome::NotRun(Refusal::AddressTaken))
                || attempts.next().is_none()
            {
                return Ok(trial);
            }
            self.stop()?;
        }
    }

    /// Starts a worker, which checks the GPU's health, and ends it.
    pub fn check_health(&mut self) -> Result<()> {
        self.runtime.block_on(self.crew.check_health())
    }

    /// Starts a worker unless there is one, so that the next trial's time is its own. It will not
    /// dump a fault.
    pub fn start_worker(&mut self) -> Result<()> {
        self.runtime.block_on(self.crew.start_worker())
    }

    /// Ends the workers and forgets the cases in flight.
    pub fn abandon(&mut self) -> Result<()> {
        self.stop()?;
        self.crew.withdraw_unsent();
        self.pending.clear();
        Ok(())
    }

    /// Ends the workers, which also makes them flush and close their files.
    pub fn stop(&mut self) -> Result<()> {
        let stopped = self.runtime.block_on(self.crew.stop());
        self.announce_workers();
        stopped
    }

    fn announce_workers(&mut self) {
        let count = self.crew.workers();
        if std::mem::replace(&mut self.workers, count) != count {
            (self.events)(Event::Workers { count });
        }
    }
}

impl Target for Executor {
    type Input = Case;
    type Trial = Trial;

    fn trial(
        &mut self,
        case: &Case,
        confirmed: Option<&Failure>,
        cancel: &Cancel,
    ) -> Result<Trial> {
        let mode = match confirmed {
            Some(hang @ Failure::Hang(_)) if hang.is_costly() => Mode::Killing,
            Some(_) => Mode::Forcing,
            None => Mode::InPlace,
        };
        self.run(case, mode, cancel)
    }

    fn announce(&self, doing: &str) {
        (self.events)(Event::Activity { gpu: self.gpu.index, doing });
    }
}
