//! Runs a user's command once under a plan, and says how that ended.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use regex::Regex;
use tempfile::TempDir;

use super::compilers::Compilers;
use super::keeper::{Kept, Status};
use super::kernels::Kernels;
use super::library_log;
use super::loaded::Loaded;
use super::output::Printed;
use super::parts::Part;
use super::patience::{Patience, Repeat};
use super::process::{Alarm, Board, Shared};
use super::watch::{Watch, Watched};
use crate::campaign::{Event, Gpu, GpuLock, Session};
use crate::cancel::Cancel;
use crate::case::{Program, Stall};
use crate::coredump::{by_process, dump_folder};
use crate::recipe::KernelSource;
use crate::search::program::{RunPlan, Stalls};
use crate::sync::lock;
use crate::telemetry::Monitor;
use crate::toolkit::{Compiler, stand_in};
use crate::verdict::{CommandFailure, Evidence, Failure};
use crate::workload::Sources;

const NVML_PERIOD: Duration = Duration::from_millis(50);
/// A stalled run that takes this many times as long as the controls, and this much more, is cut.
const OVERRUN: (u32, Duration) = (30, Duration::from_secs(30));

const FIRST_LIMIT: Duration = Duration::from_secs(60);

/// What the command did with no stalls.
#[derive(Clone)]
pub struct Baseline {
    pub printed: Printed,
    pub took: Duration,
    pub longest_wait: Duration,
    pub launches: u32,
}

pub enum Ending {
    Passed,
    Failed(Box<Hit>),
    /// By a time limit or a signal, after waiting this long for the GPU.
    Cut(Duration),
}

pub struct Hit {
    pub failure: Failure,
    pub gpu: String,
    pub alarm: Option<Alarm>,
    pub evidence: Evidence,
    /// It lies in the run's folder.
    pub dump: Option<PathBuf>,
    pub cublaslt_log: Option<Vec<u8>>,
}

pub struct Run {
    pub ending: Ending,
    pub loaded: Vec<Loaded>,
    pub as_control: Baseline,
    _folder: TempDir,
}

impl Run {
    /// It had neither stalls nor gaps, and so was a control.
    pub fn was_undisturbed(&self, plan: &RunPlan) -> bool {
        self.loaded.iter().all(|kernel| plan.gap_us == 0 && !kernel.dealer.has_stalls())
    }
}

impl Baseline {
    /// Each launch adds its gap and its stalls, which can be far longer than the launch.
    fn limit_under(&self, plan: &RunPlan) -> Duration {
        let added =
            Duration::from_micros(plan.gap_us.into()) + Duration::from_nanos(Stall::MAX_TOTAL_NS);
        self.took * OVERRUN.0 + OVERRUN.1 + added * self.launches
    }
}

/// What a GPU has been given.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// Launches with a plan of stalls.
    pub trials: u64,
    pub launches: u64,
}

pub struct Runner<'a> {
    pub session: &'a Session,
    pub program: Program,
    pub gpus: Vec<Gpu>,
    pub kernels: Mutex<Kernels>,
    /// `None` until a control has run to its end.
    pub baseline: Option<Baseline>,
    /// For a run, as long as there is no baseline. One that waits for the GPU then is not stopped.
    pub limit: Duration,
    pub tallies: BTreeMap<String, Tally>,
    pub keeps_cublaslt_log: bool,
    /// It lasts for all runs, so that a kernel is compiled once.
    pub folder: TempDir,
    /// The longest wait of a control that was stopped. It is enough to judge a hang's repeats by.
    pub longest_for_repeats: Option<Duration>,
    pub compilers: Compilers,
    variables: Vec<(&'static str, OsString)>,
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
        let compilers = Compilers::install(
            folder.path(),
            &session.machine.toolkit,
            session.config.quota.cache_mib,
        )?;
        let mut variables = Vec::new();
        variables.push(("LD_LIBRARY_PATH", stand_in::library_path(&folder.path().join("driver"))?));
        if gpus.len() < session.machine.gpus.len() {
            let uuids: Vec<&str> = gpus.iter().map(|gpu| gpu.uuid.as_str()).collect();
            variables.push(("CUDA_VISIBLE_DEVICES", uuids.join(",").into()));
        }
        let monitor = |gpu: &Gpu| (gpu.uuid.clone(), Monitor::start(&gpu.uuid, NVML_PERIOD));
        Ok(Runner {
            session,
            program,
            monitors: gpus.iter().map(monitor).collect(),
            gpus,
            kernels: Kernels::new(wanted).into(),
            baseline: None,
            limit: FIRST_LIMIT,
            longest_for_repeats: None,
            tallies: BTreeMap::new(),
            keeps_cublaslt_log: false,
            folder,
            compilers,
            variables,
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
        self.variables.push(("STRESSD_CO_RUNNER", cubin.into()));
        Ok(())
    }

    pub fn announce(&self, doing: &str) {
        (self.session.events)(Event::Activity { gpu: self.gpus[0].index, doing });
    }

    /// One that each of its GPUs honours.
    pub fn shortest_stall_ns(&self) -> u32 {
        self.gpus.iter().map(|gpu| gpu.device.timing().shortest_stall_ns).fold(0, u32::max)
    }

    /// The GPU of this UUID, or else the first.
    pub fn gpu(&self, uuid: &str) -> &Gpu {
        self.gpus.iter().find(|gpu| gpu.uuid == uuid).unwrap_or(&self.gpus[0])
    }

    /// A run with no stalls. One that passes is the baseline, or lengthens its waits.
    pub fn control(&mut self, cancel: &Cancel) -> Result<Run> {
        let run = self.run_within(
            &RunPlan::of(Stalls::None, 0),
            self.patience(None, None),
            None,
            self.limit,
            cancel,
        )?;
        if matches!(run.ending, Ending::Passed) {
            let before = self.baseline.as_ref().map_or(Duration::ZERO, |known| known.longest_wait);
            let longest_wait = before.max(run.as_control.longest_wait);
            self.baseline = Some(Baseline { longest_wait, ..run.as_control.clone() });
        } else if matches!(run.ending, Ending::Cut(_)) {
            self.longest_for_repeats = Some(run.as_control.longest_wait);
        }
        Ok(run)
    }

    /// A repeat of a `confirmed` failure is caught early, and not dumped.
    pub fn run(
        &mut self,
        plan: &RunPlan,
        confirmed: Option<&Failure>,
        cancel: &Cancel,
    ) -> Result<Run> {
        let baseline = self.baseline.as_ref();
        let longest_wait = baseline.map(|baseline| baseline.longest_wait);
        let for_repeats = confirmed.and(self.longest_for_repeats);
        let patience = self.patience(longest_wait.or(for_repeats), confirmed);
        let limit = baseline.map_or(self.limit, |baseline| baseline.limit_under(plan));
        self.run_within(plan, patience, confirmed, limit, cancel)
    }

    fn patience(
        &self,
        longest_in_controls: Option<Duration>,
        confirmed: Option<&Failure>,
    ) -> Patience {
        let repeats = match confirmed {
            Some(Failure::Hang(hang)) if hang.waits.is_empty() => Some(Repeat::Unfused),
            Some(Failure::Hang(_)) => Some(Repeat::Fused),
            _ => None,
        };
        let (timeout, unfused) = (self.program.timeout, self.session.config.hang.deadline);
        Patience { timeout, longest_in_controls, unfused, repeats }
    }

    fn run_within(
        &mut self,
        plan: &RunPlan,
        patience: Patience,
        confirmed: Option<&Failure>,
        limit: Duration,
        cancel: &Cancel,
    ) -> Result<Run> {
        let (folder, started, dumps) = (dump_folder()?, Instant::now(), confirmed.is_none());
        let socket = folder.path().join("socket");
        let listener = UnixListener::bind(&socket).with_context(|| {
            format!("cannot listen at {}: set TMPDIR to a short path", socket.display())
        })?;
        listener.set_nonblocking(true)?;
        let mut variables =
            [self.variables.clone(), by_process::variables(folder.path(), dumps)].concat();
        variables.extend(Part::ALL.into_iter().flat_map(|part| self.compilers.variables(part)));
        variables.push(("STRESSD_EXEC_SOCKET", socket.into()));
        if self.keeps_cublaslt_log {
            variables.extend(library_log::variables(folder.path()));
        }
        let (force_waits, monitors, kernels) =
            (self.program.force_waits, &self.monitors, &self.kernels);
        let shared =
            Shared { plan, patience, force_waits, monitors, kernels, board: Mutex::default() };
        let kept = Kept::start(&self.program.command, &self.program.folder, &variables)?;
        let watch = Watch { shared: &shared, folder: folder.path(), dumps, limit, cancel };
        let Watched { status, printed, waited, dump } = watch.until_the_end(kept, &listener)?;

        let Board { alarm, gpus, longest_wait, loaded, .. } =
            std::mem::take(&mut *lock(&shared.board));
        let launches = self.account(&loaded);
        // A service manager sends its signal to the command too.
        let status = status.filter(|status| *status == Status::Code(0) || !cancel.was_signalled());
        let last_gpu = gpus.into_values().next().unwrap_or_default();
        let failure = match (&alarm, &status) {
            (Some(alarm), _) => Some(alarm.failure.clone()),
            (None, Some(status)) => self.judge(status, &printed).map(Failure::Command),
            (None, None) => None,
        };
        let ending = match failure {
            Some(failure) => {
                let gpu = alarm.as_ref().map_or(last_gpu, |alarm| alarm.gpu.clone());
                let xids =
                    self.monitors.get(&gpu).map(|it| it.xids_since(started)).unwrap_or_default();
                let mut evidence = Evidence { xids, ..Evidence::default() };
                match alarm.as_ref().and_then(|alarm| alarm.nvml.clone()) {
                    Some(Err(why)) => evidence.missing.push(format!("No NVML trace: {why}")),
                    trace => evidence.nvml = trace.and_then(Result::ok),
                }
                let dump = dump.and_then(|dump| {
                    dump.map_err(|why| {
                        evidence.missing.push(format!("No coredump: {}", why.root_cause()))
                    })
                    .ok()
                });
                let cublaslt_log =
                    library_log::tail(folder.path(), alarm.as_ref().map(|alarm| alarm.pid));
                Ending::Failed(Hit { failure, gpu, alarm, evidence, dump, cublaslt_log }.into())
            }
            None if status.is_some() => Ending::Passed,
            None => Ending::Cut(waited),
        };
        let as_control = Baseline { printed, took: started.elapsed(), longest_wait, launches };
        let failed = matches!(ending, Ending::Failed(_));
        tracing::debug!(took = ?as_control.took, ?longest_wait, failed, "a run with {plan}");
        Ok(Run { ending, loaded, as_control, _folder: folder })
    }

    fn judge(&self, status: &Status, printed: &Printed) -> Option<CommandFailure> {
        if *status != Status::Code(0) {
            return Some(CommandFailure {
                symptom: status.to_string(),
                output: printed.last_words(),
            });
        }
        let control = self.baseline.as_ref().filter(|_| self.program.same_output)?;
        let output = printed.difference(&control.printed)?;
        Some(CommandFailure { symptom: "its output differs".into(), output })
    }

    /// Returns the launches of the run.
    fn account(&mut self, loaded: &[Loaded]) -> u32 {
        let mut kernels = lock(&self.kernels);
        for kernel in loaded {
            kernel.credit(&mut kernels.all[kernel.known]);
            let gpu = self.gpu(&kernel.gpu).uuid.clone();
            let (tally, stalled) = (self.tallies.entry(gpu).or_default(), &kernel.dealer.launches);
            tally.launches += u64::from(kernel.launches());
            if kernel.dealer.has_stalls() {
                tally.trials += (stalled.start..stalled.end.min(kernel.started())).len() as u64;
            }
        }
        let launches = loaded.iter().map(Loaded::launches).fold(0, u32::saturating_add);
        (self.session.events)(Event::Trial { launches });
        launches
    }
}
