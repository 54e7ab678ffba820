//! Attends one process of a command, from its first launch until it has gone: answers it with plans,
//! and decides from its heartbeats whether it hangs.

use std::collections::HashMap;
use std::io::BufReader;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::kernels::{Kernels, Obstacle};
use super::loaded::Loaded;
use crate::abi::closed::is_closed_kernel;
use crate::abi::wire::{self, Activity, HEARTBEAT, Introduction, Message};
use crate::case::is_wanted;
use crate::device::is_same_uuid;
use crate::machine::Gpu;
use crate::search::program::{Experiment, Measure, RunPlan, Stalls};
use crate::sync::lock;
use crate::telemetry::Monitor;
use crate::verdict::hang::{CommandTimeouts, Symptoms};
use crate::verdict::{Failure, Fault, Hang, NvmlTrace, NvmlVerdict};

/// A warp's track takes 20 KB of device memory.
const TRACKS_IN_A_KERNEL: u32 = 2048;
const TRACKS_IN_A_PROCESS: u32 = 16 * TRACKS_IN_A_KERNEL;

/// A failure on the GPU, as its process showed it.
pub struct Alarm {
    pub pid: u32,
    pub gpu: String,
    pub failure: Failure,
    /// The index of the known kernel whose waits stand.
    pub kernel: Option<usize>,
    pub suspects: Vec<Experiment>,
    pub nvml: Option<Result<NvmlTrace, String>>,
}

/// What the processes of one run have shown so far.
#[derive(Default)]
pub struct RunState {
    /// The first one.
    pub alarm: Option<Alarm>,
    /// The GPU that each process last met a kernel on.
    pub gpus: HashMap<u32, String>,
    /// How long each live process has been waiting.
    pub waiting: HashMap<u32, Duration>,
    pub longest_wait: Duration,
    pub last_new_kernel: Option<Instant>,
    /// Those of the processes that have gone.
    pub loaded: Vec<Loaded>,
}

/// What the processes of one run share.
pub struct Shared<'a> {
    pub plan: &'a RunPlan,
    pub timeouts: CommandTimeouts,
    pub force_waits: bool,
    /// The run has the Sanitizer API.
    pub stalls_libraries: bool,
    pub gpus: &'a [Gpu],
    pub monitors: &'a HashMap<String, Monitor>,
    pub kernels: &'a Mutex<Kernels>,
    pub board: Mutex<RunState>,
}

struct Process<'a> {
    shared: &'a Shared<'a>,
    pid: u32,
    /// By the number that the process gives them.
    loaded: Vec<Loaded>,
    /// Time is counted in heartbeats, so a process that was suspended does not seem to have waited.
    heartbeats: u64,
    progress: (u32, u32, u64),
    silence: Duration,
}

pub fn attend(socket: &UnixStream, shared: &Shared) -> Result<()> {
    let (loaded, progress, silence) = Default::default();
    let mut process = Process { shared, pid: 0, loaded, heartbeats: 0, progress, silence };
    let served =
        process.serve(socket).context("a process of the command sent what stressd cannot read");
    let mut board = lock(&shared.board);
    board.waiting.remove(&process.pid);
    board.loaded.append(&mut process.loaded);
    served
}

impl Process<'_> {
    fn serve(&mut self, mut socket: &UnixStream) -> Result<()> {
        let mut reader = BufReader::new(socket);
        while let Some(message) = wire::receive(&mut reader)? {
            match message {
                Message::Hello(pid) => {
                    self.pid = pid;
                    wire::answer(
                        &mut socket,
                        &[wire::Settings { gap_us: self.shared.plan.gap_us }],
                    );
                }
                Message::Kernel(met) => wire::answer(&mut socket, &self.meet(met)),
                Message::Refill { kernel, first } => {
                    wire::answer(&mut socket, &self.kernel(kernel)?.refill(first))
                }
                Message::Mail { kernel, offset, words } => {
                    let heartbeat = self.heartbeats;
                    self.kernel(kernel)?.mailbox.update(offset, &*words, heartbeat);
                }
                Message::Trace { kernel, tracks } => self.kernel(kernel)?.read_tracks(&tracks),
                Message::Time { kernel, time } => {
                    self.kernel(kernel)?.times.push((time.ns, time.bytes))
                }
                Message::Heartbeat(activity) => self.heartbeat(activity),
                Message::Fault(error) => {
                    let fault = Fault::of(error, None).context(
                        "it reported a device fault with an error code that stressd does not know",
                    )?;
                    self.raise(Failure::Fault(fault), None, None)
                }
                Message::Unarmed { kernel, error } => {
                    let known = self.kernel(kernel)?.known;
                    let why = format!(
                        "the driver failed when stressd set up the memory for its stalls \
                         (error {error})"
                    );
                    lock(self.shared.kernels).all[known].obstacle = Some(Obstacle::Driver(why));
                }
            }
        }
        Ok(())
    }

    fn kernel(&mut self, number: usize) -> Result<&mut Loaded> {
        self.loaded.get_mut(number).context("it named a kernel that it had not reported before")
    }

    fn meet(&mut self, mut met: Introduction) -> Vec<u32> {
        let Shared { plan, force_waits, gpus, kernels, board, .. } = self.shared;
        if let Some(gpu) = gpus.iter().find(|gpu| is_same_uuid(&gpu.uuid, &met.gpu)) {
            met.gpu.clone_from(&gpu.uuid);
        }
        let mut board = lock(board);
        board.gpus.insert(self.pid, met.gpu.clone());
        board.last_new_kernel = Some(Instant::now());
        drop(board);
        let mut kernels = lock(kernels);
        let is_closed = self.shared.stalls_libraries
            && met.tables.is_empty()
            && is_closed_kernel(&met.symbol)
            && is_wanted(kernels.wanted.as_ref(), &met.symbol);
        let (index, bases) =
            if is_closed { kernels.meet_closed(&mut met) } else { kernels.meet(&met) };
        let known = &kernels.all[index];
        let no_stalls = RunPlan { stalls: Stalls::None, ..(*plan).clone() };
        let stalled = if known.obstacle.is_some() || known.is_left_out { &no_stalls } else { plan };
        let warps = known.threads.div_ceil(32);
        let plans = stalled.for_kernel(&known.kernel, known.ctas, warps, &known.learner);
        let mut loaded = Loaded::new(index, known, &bases, met.gpu, plans, *force_waits);
        let Measure { records, timed, samples_times, only } = &plan.measure;
        loaded.samples_times = *samples_times;
        if known.is_wanted && only.as_ref().is_none_or(|only| *only == met.symbol) {
            let room = TRACKS_IN_A_PROCESS - self.loaded.iter().map(|it| it.tracks).sum::<u32>();
            // An earlier run has shown how many kernels must share them. Each gets a CTA at least.
            let traced =
                kernels.all.iter().filter(|it| it.is_traced && it.is_wanted).count() as u32;
            let share = (TRACKS_IN_A_PROCESS / traced.max(1)).clamp(32, TRACKS_IN_A_KERNEL);
            let tracks =
                known.ctas.saturating_mul(warps).min(share - share % warps.max(1)).min(room);
            (loaded.tracks, loaded.timed) =
                (if *records && known.is_traced { tracks } else { 0 }, *timed);
        }
        drop(kernels);
        let orders = loaded.orders();
        self.loaded.push(loaded);
        orders
    }

    fn heartbeat(&mut self, activity: Activity) {
        self.heartbeats += 1;
        let started = self.loaded.iter().map(|kernel| u64::from(kernel.started())).sum();
        let progress = (activity.launches, activity.calls_returned, started);
        let is_silent = activity.waits_for_gpu != 0
            && std::mem::replace(&mut self.progress, progress) == progress;
        self.silence = if is_silent { self.silence + HEARTBEAT } else { Duration::ZERO };

        let standing: Vec<_> =
            self.loaded.iter().map(|kernel| kernel.standing(self.heartbeats)).collect();
        let oldest = (0..).zip(&standing).filter_map(|(at, &it)| Some((it?.0, at))).max();
        let all_seen = self.loaded.iter().all(Loaded::is_rewritten);
        let symptoms = Symptoms {
            standing: oldest.map_or(Duration::ZERO, |(age, _)| age),
            polls_memory: standing.iter().flatten().any(|&(_, polls_memory)| polls_memory),
            silence: self.silence,
            stalled: self.loaded.iter().map(Loaded::stall_time).max().unwrap_or_default(),
            unseen_launches: if all_seen { 1 } else { activity.launches_since_sync },
        };
        let mut board = lock(&self.shared.board);
        board.waiting.insert(self.pid, symptoms.longest());
        board.longest_wait = board.longest_wait.max(symptoms.longest());
        let forced = self.loaded.iter().position(|kernel| kernel.mailbox.was_forced());
        if board.alarm.is_some() || (symptoms.longest().is_zero() && forced.is_none()) {
            return;
        }
        drop(board);

        let stuck = forced.or(oldest.map(|(_, at)| at)).map(|at| &self.loaded[at]);
        let since = Instant::now().checked_sub(symptoms.longest()).unwrap_or_else(Instant::now);
        let uuid = stuck.or(self.loaded.last()).map(|kernel| &kernel.gpu);
        let watchdog = self.shared.gpus.iter().any(|gpu| gpu.watchdog && Some(&gpu.uuid) == uuid);
        let timeouts = CommandTimeouts { watchdog, ..self.shared.timeouts };
        let monitor = uuid.and_then(|uuid| self.shared.monitors.get(uuid));
        let trace = monitor
            .map_or(Err("stressd does not watch the GPU that the kernel ran on".into()), |it| {
                it.trace(since)
            });
        let nvml = trace.as_ref().map_or(NvmlVerdict::Unknown, |trace| trace.verdict);
        if forced.is_some() || timeouts.deadlines(&symptoms, nvml).are_past(&symptoms) {
            let unfused = Hang { waits: Vec::new(), launch: None, forced: false };
            let hang = stuck.map_or(unfused, |kernel| kernel.hang(self.heartbeats));
            self.raise(Failure::Hang(hang), stuck, Some(trace));
        }
    }

    fn raise(
        &self,
        failure: Failure,
        stuck: Option<&Loaded>,
        nvml: Option<Result<NvmlTrace, String>>,
    ) {
        let suspects = match (&failure, stuck) {
            (Failure::Hang(hang), Some(kernel)) => kernel.suspects(hang),
            _ => Vec::new(),
        };
        let gpu = stuck.or(self.loaded.last()).map(|kernel| kernel.gpu.clone()).unwrap_or_default();
        let alarm = Alarm {
            pid: self.pid,
            gpu,
            failure,
            kernel: stuck.map(|kernel| kernel.known),
            suspects,
            nvml,
        };
        let first = &mut lock(&self.shared.board).alarm;
        // A fault's dump begins before the driver names it.
        first.take_if(|first| {
            first.failure.is_unnamed_fault() && matches!(alarm.failure, Failure::Fault(_))
        });
        first.get_or_insert(alarm);
    }
}
