//! Runs a user's command once under a plan, and says how that ended.

mod kinds;
mod libraries;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use regex::Regex;
use tempfile::TempDir;

use libraries::Libraries;

use super::compilers::{self, Compilers, LoadedModule};
use super::controls::{Controls, Setup};
use super::judge::Judge;
use super::keeper::{CommandStatus, KeptCommand, Variables};
use super::kernels::Kernels;
use super::library_log;
use super::loaded::Loaded;
use super::process::{Alarm, RunState, Shared};
use super::pytest::Pytest;
use super::run::{Baseline, Hit, Run, RunEnding};
use super::watch::{Limit, RunWatch, Watched};
use crate::cancel::Cancel;
use crate::case::{Build, Builds, Part, Program};
use crate::coredump::{by_process, dump_folder};
use crate::machine::{Event, Gpu, GpuLock, Session};
use crate::recipe::KernelSource;
use crate::search::program::{RunPlan, Stalls};
use crate::sync::lock;
use crate::telemetry::Monitor;
use crate::toolkit::{Compiler, sanitizer, shim};
use crate::verdict::hang::CommandTimeouts;
use crate::verdict::{CommandFailure, Evidence, Failure};
use crate::workload::Sources;

const SOCKET: &str = "socket";
const NVML_PERIOD: Duration = Duration::from_millis(50);

/// What a GPU has been given.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// Launches with a plan of stalls.
    pub trials: u64,
    pub launches: u64,
}

/// What a run is like, beside its plan.
#[derive(Clone, Copy)]
struct Manner<'f> {
    timeouts: CommandTimeouts,
    /// A repeat of it is not dumped.
    confirmed: Option<&'f Failure>,
    limit: Limit,
    is_bare: bool,
    /// Closed kernels are reached through the Sanitizer API.
    stalls_libraries: bool,
}

/// A module that runs load with a line pasted into it.
pub struct ReplacedModule {
    pub key: String,
    pub fatbin: PathBuf,
    /// How long a healthy wait may last with that line. The module has no fuses.
    pub slowed_wait: Duration,
}

pub struct Runner<'a> {
    pub session: &'a Session,
    pub program: Program,
    pub gpus: Vec<Gpu>,
    pub kernels: Mutex<Kernels>,
    /// Those with sites that any run has loaded.
    pub modules: BTreeSet<LoadedModule>,
    pub judge: Judge,
    pub controls: Controls,
    /// A run that hung or faulted while a failure of the command's own check was being repeated.
    pub met_in_passing: Option<Run>,
    /// Those that were run for their own sake, and not to measure a finding.
    pub control_count: u32,
    /// `None` until a control has run to its end.
    pub baseline: Option<Baseline>,
    /// For a run, as long as there is no baseline.
    pub limit: Limit,
    pub tallies: BTreeMap<String, Tally>,
    pub keeps_cublaslt_log: bool,
    /// It lasts for all runs.
    pub folder: TempDir,
    /// The longest wait of a control that was stopped. It is enough to judge a hang's repeats by.
    pub longest_for_repeats: Option<Duration>,
    pub compilers: Compilers,
    /// Why no machine code is patched.
    pub patching_is_off: Option<String>,
    pub pytest: Option<Pytest>,
    pub replaced_module: Option<ReplacedModule>,
    libraries: Libraries,
    watchdog_has_fired: bool,
    shim_variables: Variables,
    monitors: HashMap<String, Monitor>,
    locks: Vec<GpuLock>,
}

impl<'a> Runner<'a> {
    /// `choice` is that of `--gpu`, and `wanted` that of `--kernel`.
    pub fn new(
        session: &'a Session,
        program: Program,
        choice: &str,
        wanted: Option<Regex>,
    ) -> Result<Runner<'a>> {
        let gpus = session.machine.select(choice)?;
        let take = |gpu: &Gpu| GpuLock::take(&session.config.gpu.lock_folder, &gpu.uuid);
        let locks: Vec<_> = gpus.iter().map(take).collect::<Result<_, _>>()?;
        let gpus = session.all_calibrated(&gpus, &locks);
        let mut runner = Runner::on(session, program, gpus, wanted)?;
        runner.locks = locks;
        Ok(runner)
    }

    /// On GPUs that the caller has locked.
    pub fn on(
        session: &'a Session,
        program: Program,
        gpus: Vec<Gpu>,
        wanted: Option<Regex>,
    ) -> Result<Runner<'a>> {
        let folder = dump_folder()?;
        let mut compilers = Compilers::install(
            folder.path(),
            &session.machine.toolkit,
            session.config.quota.cache_mib,
        )?;
        let mut patch = || {
            ensure!(program.patches, "--no-patching was given");
            gpus.iter()
                .try_for_each(|gpu| session.prove_patching(gpu).context("its check failed"))?;
            let capabilities = Vec::from_iter(gpus.iter().map(|gpu| gpu.device.capability));
            compilers.patch(
                &session.machine.toolkit,
                &capabilities,
                wanted.as_ref(),
                &session.cancel,
            )
        };
        let patching_is_off = patch().err().map(|why| format!("{why:#}"));
        let driver = shim::library_path(&folder.path().join("driver"))?;
        let mut shim_variables = vec![("LD_LIBRARY_PATH", driver)];
        // A run that is stopped would take Python's last lines with it. Unbuffered lines of several
        // processes can mix, though.
        shim_variables.extend((!program.same_output).then(|| ("PYTHONUNBUFFERED", "1".into())));
        let monitor = |gpu: &Gpu| (gpu.uuid.clone(), gpu.monitor(NVML_PERIOD));
        Ok(Runner {
            session,
            judge: Judge::new(&program)?,
            pytest: Pytest::install(&program, folder.path())?,
            program,
            monitors: gpus.iter().map(monitor).collect(),
            gpus,
            kernels: Kernels::new(wanted).into(),
            modules: BTreeSet::new(),
            controls: Controls::default(),
            met_in_passing: None,
            control_count: 0,
            baseline: None,
            limit: Limit::USUAL,
            longest_for_repeats: None,
            tallies: BTreeMap::new(),
            keeps_cublaslt_log: false,
            folder,
            compilers,
            patching_is_off,
            replaced_module: None,
            libraries: Libraries::NotTried,
            watchdog_has_fired: false,
            shim_variables,
            locks: Vec::new(),
        })
    }

    /// Builds the kernels that time a launch.
    pub fn prepare_timing(&mut self) -> Result<()> {
        let (session, arch) = (self.session, self.gpus[0].device.arch());
        let compiler = Compiler::new(session.machine.toolkit.clone(), Sources::default(), &arch)?;
        let source =
            KernelSource { file: "co_runner.cu".into(), defines: BTreeMap::new(), rewrite: false };
        let cubin = self.folder.path().join("co_runner.cubin");
        std::fs::copy(&compiler.build(&source, &session.cancel)?.cubin, &cubin)?;
        self.shim_variables.push(("STRESSD_CO_RUNNER", cubin.into()));
        Ok(())
    }

    /// One that each of its GPUs honours.
    pub fn shortest_stall_ns(&self) -> u32 {
        self.gpus.iter().map(|gpu| gpu.device.timing().shortest_stall_ns).fold(0, u32::max)
    }

    /// The GPU of this UUID, or else the first.
    pub fn gpu(&self, uuid: &str) -> &Gpu {
        self.gpus.iter().find(|gpu| gpu.uuid == uuid).unwrap_or(&self.gpus[0])
    }

    /// The modules that a run's choice of build reaches, and that have this one.
    pub fn modules_with(&self, build: Build) -> impl Iterator<Item = &LoadedModule> {
        let is_free =
            |module: &&LoadedModule| !self.program.builds.exceptions.contains_key(&module.key);
        self.modules.iter().filter(is_free).filter(move |module| module.builds.contains(&build))
    }

    pub fn has_build(&self, build: Build) -> bool {
        self.modules_with(build).next().is_some()
    }

    /// With the modules that are kept to one build.
    pub fn builds_of(&self, plan: &RunPlan) -> Builds {
        let mut builds = plan.builds.clone();
        builds.exceptions.extend(self.program.builds.exceptions.clone());
        builds
    }

    fn variables(&self, plan: &RunPlan, manner: Manner, folder: &Path) -> Result<Variables> {
        // Kernels that are kept to a build with sites are stressd's too.
        let builds = if manner.is_bare { plan.builds.clone() } else { self.builds_of(plan) };
        let mut variables = compilers::choosing(&builds, folder)?;
        if let Some(ReplacedModule { key, fatbin, .. }) = &self.replaced_module {
            compilers::replace_module(key, fatbin, folder)?;
        }
        if self.gpus.len() < self.session.machine.gpus.len() {
            let uuids: Vec<&str> = self.gpus.iter().map(|gpu| gpu.uuid.as_str()).collect();
            variables.push(("CUDA_VISIBLE_DEVICES", uuids.join(",").into()));
        }
        // One test alone is another command, which a run with nothing else of stressd's must be too.
        let only = self.program.test.as_deref();
        if let Some(pytest) =
            self.pytest.as_ref().filter(|_| only.is_some() || self.has(Part::Pytest, manner))
        {
            variables.extend(pytest.variables(only)?);
        }
        for part in Part::ALL.into_iter().filter(|&part| self.has(part, manner)) {
            variables.extend(self.compilers.variables(part));
            match part {
                Part::Shim => {
                    variables.extend(self.shim_variables.clone());
                    variables.push(("STRESSD_EXEC_SOCKET", folder.join(SOCKET).into()));
                    if manner.stalls_libraries {
                        variables.extend(self.libraries.variables());
                    }
                    if self.keeps_cublaslt_log {
                        variables.extend(library_log::variables(folder));
                    }
                }
                Part::Coredumps => {
                    let dialect = self.session.machine.dump_dialect;
                    variables.extend(by_process::variables(
                        dialect,
                        folder,
                        manner.confirmed.is_none(),
                    ));
                }
                Part::Triton | Part::Nvrtc | Part::Pytest => {}
            }
        }
        Ok(variables)
    }

    fn has(&self, part: Part, manner: Manner) -> bool {
        let is_ruled_out = part == Part::Coredumps && manner.stalls_libraries;
        !manner.is_bare && !is_ruled_out && !self.program.without.contains(&part)
    }

    fn run_once(&mut self, plan: &RunPlan, manner: Manner, cancel: &Cancel) -> Result<Run> {
        let (folder, started) = (dump_folder()?, Instant::now());
        let socket = folder.path().join(SOCKET);
        let listener = UnixListener::bind(&socket).with_context(|| {
            format!("cannot listen at {}: set TMPDIR to a short path", socket.display())
        })?;
        listener.set_nonblocking(true)?;
        let variables = self.variables(plan, manner, folder.path())?;
        let Runner { program, monitors, kernels, compilers, .. } = &*self;
        let (Manner { timeouts, limit, .. }, force_waits) = (manner, program.force_waits);
        let shared = Shared {
            plan,
            timeouts,
            force_waits,
            stalls_libraries: manner.stalls_libraries,
            gpus: &self.gpus,
            monitors,
            kernels,
            board: Mutex::default(),
        };
        let kept = KeptCommand::start(program, &variables, self.judge.fail_on.as_ref())?;
        let dumps = manner.confirmed.is_none() && self.has(Part::Coredumps, manner);
        let watch =
            RunWatch { shared: &shared, folder: folder.path(), dumps, limit, compilers, cancel };
        let Watched { status, printed, waited, dump } = watch.until_the_end(kept, &listener)?;
        let dump = dump.or_else(|| {
            let has_alarm = lock(&shared.board).alarm.is_some();
            (has_alarm && manner.stalls_libraries).then(|| Err(anyhow!(sanitizer::NO_COREDUMP)))
        });

        let RunState { alarm, gpus, longest_wait, loaded, .. } =
            std::mem::take(&mut *lock(&shared.board));
        let launches = self.account(plan, &loaded);
        let modules = compilers::modules_loaded(folder.path());
        self.modules.extend(modules.clone());
        // A service manager sends its signal to the command too.
        let status =
            status.filter(|status| *status == CommandStatus::Code(0) || !cancel.was_signalled());
        let last_gpu = gpus.into_values().next().unwrap_or_default();
        let test =
            self.pytest.as_ref().filter(|_| self.has(Part::Pytest, manner)).and_then(|pytest| {
                match &alarm {
                    Some(alarm) => pytest.running_in(alarm.pid),
                    None => pytest.first_failed(),
                }
            });
        let mut run = Run {
            test,
            plan: plan.clone(),
            ending: if status.is_some() { RunEnding::Passed } else { RunEnding::Cut(waited) },
            is_interrupted: status.is_none() && cancel.is_due(),
            status,
            printed,
            gpu: alarm.as_ref().map_or(last_gpu, |alarm| alarm.gpu.clone()),
            loaded,
            modules,
            as_control: Baseline { took: started.elapsed(), longest_wait, launches },
            control: None,
            folder,
        };
        // One in which only some modules have another build stands for no setup.
        let is_control = plan.builds.exceptions.is_empty()
            && !manner.stalls_libraries
            && run.loaded.iter().all(|kernel| plan.gap_us == 0 && !kernel.plans.has_stalls());
        match alarm {
            Some(alarm) => run.ending = self.failed(alarm.failure.clone(), Some(alarm), dump, &run),
            None if cancel.was_signalled() && run.status.is_none() => {}
            None => {
                let teaches =
                    is_control && !manner.is_bare && run.status == Some(CommandStatus::Code(0));
                if teaches && self.judge.learn_more(plan.builds.usual, &run.printed) {
                    self.controls.judge_again(&self.judge);
                }
                self.fails_by_now(&mut run, |_| false);
            }
        }
        if is_control {
            let setup = if manner.is_bare { Setup::Bare } else { Setup::With(plan.builds.usual) };
            run.control = Some(self.controls.add(setup, &run));
        }
        let (took, failed) = (run.as_control.took, run.hit().is_some());
        tracing::debug!(?took, ?longest_wait, failed, bare = manner.is_bare, "a run with {plan}");
        Ok(run)
    }

    /// Judges a run that has not failed by what is known now, and marks it if it fails.
    pub fn fails_by_now(
        &mut self,
        run: &mut Run,
        is_excused: impl Fn(&CommandFailure) -> bool,
    ) -> bool {
        let failure = self.judge.failure(run.status.as_ref(), &run.printed);
        let Some(failure) = failure.filter(|failure| !is_excused(failure)) else { return false };
        run.ending = self.failed(Failure::Command(failure), None, None, run);
        run.control.into_iter().for_each(|number| self.controls.note_failure(number, run));
        true
    }

    /// Whether its output has since been seen to vary in that way by itself.
    pub fn passes_by_now(&self, run: &Run) -> bool {
        matches!(run.failure(), Some(Failure::Command(_)))
            && self.judge.failure(run.status.as_ref(), &run.printed).is_none()
    }

    fn failed(
        &self,
        failure: Failure,
        alarm: Option<Alarm>,
        dump: Option<Result<PathBuf>>,
        run: &Run,
    ) -> RunEnding {
        let started = Instant::now().checked_sub(run.as_control.took).unwrap_or_else(Instant::now);
        let xids = self.monitors.get(&run.gpu).map(|it| it.xids_since(started)).unwrap_or_default();
        let mut evidence = Evidence { xids, ..Evidence::default() };
        let failure = evidence.hang_for_a_timeout(failure);
        match alarm.as_ref().and_then(|alarm| alarm.nvml.clone()) {
            Some(Err(why)) => evidence.missing.push(format!("No NVML trace: {why}")),
            trace => evidence.nvml = trace.and_then(Result::ok),
        }
        let dump = dump.and_then(|dump| {
            dump.map_err(|why| evidence.missing.push(format!("No coredump: {}", why.root_cause())))
                .ok()
        });
        let cublaslt_log = library_log::tail(run.folder.path(), alarm.as_ref().map(|it| it.pid));
        RunEnding::Failed(Hit { failure, alarm, evidence, dump, cublaslt_log }.into())
    }

    /// Returns the launches of the run.
    fn account(&mut self, plan: &RunPlan, loaded: &[Loaded]) -> u32 {
        let mut kernels = lock(&self.kernels);
        for kernel in loaded {
            let is_search = matches!(plan.stalls, Stalls::Drawn { .. });
            kernel.credit(&mut kernels.all[kernel.known], is_search);
            kernels.note_survey(&kernel.plans.kernel.symbol, kernel.mailbox.survey());
            if !kernel.times.is_empty() {
                let times = kernels.times.entry(kernel.plans.kernel.symbol.clone()).or_default();
                times.extend(kernel.times.iter().map(|(ns, _)| ns));
            }
            let gpu = self.gpu(&kernel.gpu).uuid.clone();
            let (tally, stalled) = (self.tallies.entry(gpu).or_default(), &kernel.plans.launches);
            tally.launches += u64::from(kernel.launches());
            if kernel.plans.has_stalls() {
                tally.trials += (stalled.start..stalled.end.min(kernel.started())).len() as u64;
            }
        }
        let launches = loaded.iter().map(Loaded::launches).fold(0, u32::saturating_add);
        (self.session.events)(Event::Trial { launches });
        launches
    }
}
