//! Looks after one GPU: starts a round whenever the GPU is free and well, and ends it when it is not.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use super::board::{Board, GpuEntry};
use super::gauges::Gauges;
use super::hook::Outbox;
use super::journal::{self, Journal};
use super::round::{MANY_LOSSES, Observer, Round};
use super::status::State;
use super::tenancy::Advice;
use super::{Setup, TICK, disk};
use crate::error::{CannotRun, Exit};
use crate::hunt::workloads::{HuntRequest, chosen_workloads};
use crate::hunt::{GpuSummary, fresh_seed};
use crate::machine::{Gpu, GpuLock};
use crate::search::Material;
use crate::supervisor::OutOfUse;
use crate::workload::Workload;
use crate::workload::cublaslt::CublasLt;

/// The wait after a failure doubles from the first to the second, until a round ends well.
const BACK_OFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(600));
/// How long a workload is left out once a finding has used up its budget of device exceptions or
/// killed workers. Each round has a new budget, so without this a known fault would flood the log.
const REST: Duration = Duration::from_secs(3600);
/// One crash may be a power cut.
const CRASHES_TO_LEAVE_OUT: usize = 2;
const LOOK_AGAIN: Duration = Duration::from_secs(1);

pub struct Steward<'a> {
    setup: &'a Setup,
    gpu: &'a Gpu,
    board: &'a Arc<Board>,
    outbox: &'a Outbox,
    gauges: Gauges<'a>,
    not_before: Instant,
    back_off: Duration,
    state: State,
    /// For a fatal Xid or by the driver's wish, which the operator can clear at any time.
    quarantined: bool,
    /// The workloads that used up a budget, and when.
    spent: HashMap<String, Instant>,
    resumed: Arc<Mutex<HashSet<String>>>,
    /// Those that it has started.
    rounds: u32,
}

impl<'a> Steward<'a> {
    pub fn new(setup: &'a Setup, gpu: &'a Gpu, board: &'a Arc<Board>, outbox: &'a Outbox) -> Self {
        Steward {
            setup,
            gpu,
            board,
            outbox,
            gauges: Gauges::start(gpu, board, &setup.session.config.daemon),
            not_before: Instant::now(),
            back_off: BACK_OFF.0,
            state: State::Starting,
            quarantined: false,
            spent: HashMap::new(),
            resumed: Arc::default(),
            rounds: 0,
        }
    }

    pub fn run(mut self) {
        while !self.setup.session.cancel.was_signalled() {
            let paused = self.state == State::Paused;
            self.board.edit_gpu(self.gpu.index, |entry| {
                entry.alive = Instant::now();
                entry.progressed = if paused { entry.alive } else { entry.progressed };
            });
            let advice = self.gauges.read(0);
            let was_quarantined = std::mem::replace(&mut self.quarantined, advice.is_err());
            match advice {
                Err(fatal) => self.fail(fatal.into()),
                _ if was_quarantined => {
                    self.board.edit_gpu(self.gpu.index, |entry| entry.progressed = Instant::now());
                    self.enter(State::Starting, "it no longer needs a reset".into());
                }
                _ if self.state == State::OutOfUse => {}
                _ if Instant::now() < self.not_before => {}
                Ok(Advice::Leave(why)) => self.enter(State::Paused, why),
                Ok(Advice::Unsure) => {}
                Ok(Advice::Use) => self.try_round().unwrap_or_else(|error| self.fail(error)),
            }
            thread::sleep(TICK);
        }
    }

    fn enter(&mut self, state: State, detail: String) {
        let (gpu, mut changed) = (self.gpu.index, false);
        self.board.edit_gpu(gpu, |entry| {
            let status = &mut entry.status;
            changed = (status.state, &status.detail) != (state, &detail);
            status.pauses += u64::from(state == State::Paused && status.state != State::Paused);
            (status.state, status.detail) = (state, detail.clone());
        });
        match state {
            _ if !changed => {}
            _ if state.is_trouble() => tracing::error!(gpu, "{}: {detail}", state.name()),
            _ => tracing::info!(gpu, "{}: {detail}", state.name()),
        }
        self.state = state;
    }

    fn fail(&mut self, error: anyhow::Error) {
        self.board.edit_gpu(self.gpu.index, |GpuEntry { status, .. }| {
            (status.works, status.last_failure) = (false, Some(format!("{error:#}")));
        });
        if error.is::<OutOfUse>() {
            return self.enter(State::OutOfUse, format!("{error:#}"));
        }
        self.board.edit_gpu(self.gpu.index, |entry| entry.status.failures += 1);
        let wait = humantime::format_duration(self.back_off);
        self.enter(State::BackingOff, format!("{error:#}; the next try is after {wait}"));
        self.not_before = Instant::now() + self.back_off;
        self.back_off = BACK_OFF.1.min(2 * self.back_off);
    }

    fn pause_briefly(&mut self, why: &str) {
        self.enter(State::Paused, why.into());
        self.not_before = Instant::now() + LOOK_AGAIN;
    }

    /// The workloads to search, and those whose unfinished findings may be taken up.
    fn choose(&self) -> (Vec<&'static dyn Workload>, Vec<&'static str>) {
        let config = &self.setup.session.config;
        let crashes = journal::crashes(&config.daemon.state);
        let (mut searched, mut resumable, mut left_out) = (Vec::new(), Vec::new(), BTreeMap::new());
        for workload in chosen_workloads(config) {
            let name = workload.name();
            let crashed = journal::blame(&crashes, name, &self.gpu.uuid);
            let cannot_run = self.setup.session.why_not(workload, &self.gpu.device);
            let why_not = if crashed >= CRASHES_TO_LEAVE_OUT {
                Some(format!("it was running during {crashed} crashes"))
            } else if self.spent.get(name).is_some_and(|at| at.elapsed() < REST) {
                Some(
                    "within the last hour, a finding caused as many device exceptions or \
                     killed processes as it may"
                        .into(),
                )
            } else {
                cannot_run
            };
            match why_not {
                Some(why) => drop(left_out.insert(name.to_owned(), why)),
                None => searched.push(workload),
            }
            resumable.extend((crashed == 0).then_some(name));
        }
        self.board.edit_gpu(self.gpu.index, |entry| entry.status.skipped = left_out);
        (searched, resumable)
    }

    fn try_round(&mut self) -> Result<()> {
        let (setup, gpu) = (self.setup, self.gpu);
        let config = &setup.session.config;
        let (workloads, resumable) = self.choose();
        if workloads.is_empty() && self.spent.values().any(|at| at.elapsed() < REST) {
            self.pause_briefly("every workload is left out for now");
            return Ok(());
        } else if workloads.is_empty() {
            bail!("every workload is left out");
        }
        let Some(lock) = GpuLock::try_take(&config.gpu.lock_folder, &gpu.uuid)? else {
            self.pause_briefly("another stressd is using the GPU");
            return Ok(());
        };
        disk::require_room(config)?;
        let seed = fresh_seed();
        self.rounds += 1;
        let library = workloads.iter().copied().find(|workload| workload.name() == CublasLt.name());
        let is_its_turn = self.rounds.is_multiple_of(config.daemon.stall_libraries_every);
        let library = library.filter(|_| is_its_turn && config.run.captures.is_none());
        let material = Material::Workloads(library.map_or(workloads, |library| vec![library]));
        let stalls_libraries = library.is_some();
        let request =
            HuntRequest { seed, material, all_required: false, is_round: true, stalls_libraries };
        let journal = Journal::begin(config, gpu, &request)?;
        tracing::info!(gpu = gpu.index, seed, "starting a round");
        let mut works = false;
        self.board.edit_gpu(gpu.index, |GpuEntry { status, .. }| {
            (status.seed, works) = (Some(seed), status.works);
            status.coverage.clear();
        });
        if self.state == State::Paused {
            let state = if works { State::Testing } else { State::Starting };
            self.enter(state, "starting a round".into());
        }
        self.attend(Round {
            setup,
            gpu,
            lock,
            request,
            resumable,
            resumed: self.resumed.clone(),
            observer: Observer::new(gpu, self.board, self.outbox, journal),
            cancel: setup.session.cancel.child(),
        })
    }

    /// Ending a round ends its workers, which frees the GPU's memory. A dump is let finish.
    fn attend(&mut self, round: Round) -> Result<()> {
        let (observer, cancel) = (round.observer.clone(), round.cancel.clone());
        let config = &self.setup.session.config;
        let mut trouble: Option<anyhow::Error> = None;
        let ended = thread::scope(|scope| {
            let running = scope.spawn(|| round.run());
            while !running.is_finished() {
                let advice = self.gauges.read(observer.own_processes());
                let leave = matches!(advice, Ok(Advice::Leave(_)));
                if let Err(fatal) = advice {
                    (trouble, self.quarantined) = (Some(fatal.into()), true);
                } else if observer.look_in() && trouble.is_none() {
                    let (losses, time) = (MANY_LOSSES.0, humantime::format_duration(MANY_LOSSES.1));
                    trouble = Some(anyhow!("{losses} workers were lost within {time}"));
                }
                trouble = trouble.take().or_else(|| disk::require_room(config).err());
                if leave || trouble.is_some() {
                    cancel.signal();
                }
                thread::sleep(TICK);
            }
            running.join().unwrap_or_else(|_| bail!("stressd panicked"))
        });
        observer.announce_finding();
        let outcome = ended.and_then(|summary| self.account(summary));
        let failure = match (outcome.err(), trouble) {
            (Some(error), _) if error.is::<OutOfUse>() => Some(error),
            // An interrupted round may well have tested nothing.
            (Some(error), None)
                if cancel.was_signalled() && Exit::of(&error) == Exit::CannotRun =>
            {
                None
            }
            (error, trouble) => trouble.or(error),
        };
        if let Some(error) = failure {
            if error.is::<OutOfUse>() {
                observer.gpu_broke(format!("{error:#}"));
            }
            return Err(error);
        }
        if observer.saw_a_trial() {
            (self.back_off, self.state) = (BACK_OFF.0, State::Testing);
        }
        Ok(())
    }

    fn account(&mut self, summary: GpuSummary) -> Result<()> {
        let spent = summary.workloads.into_iter().filter(|covered| covered.stopped_early);
        self.spent.extend(spent.map(|covered| (covered.workload, Instant::now())));
        match summary.error {
            Some(error) if summary.out_of_use => bail!(OutOfUse(error)),
            Some(error) if summary.exit == Exit::CannotRun => bail!(CannotRun(error)),
            Some(error) => bail!(error),
            None => Ok(()),
        }
    }
}
