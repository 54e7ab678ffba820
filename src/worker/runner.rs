//! Runs one job: uploads its plan, launches the burst with nothing between launches, and checks it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::areas::{Areas, Buffers, CONTROL, control_of};
use super::closed::{self, ClosedPlans};
use super::cublaslt::Library;
use super::driver::{self, DeviceMemory, DriverModule, Stream};
use super::entry_points::DriverError;
use super::harness::Harness;
use super::heartbeat::JobProgress;
use super::plans::{Mailbox, Plans, Tables};
use super::steps::{Bindings, Ready};
use crate::case::{CoRunner, Conditions, Invalid};
use crate::device::Device;
use crate::protocol::{ClosedWork, Job, JobEnding, Phase, Refusal, Report};
use crate::recipe::Step;
use crate::verdict::Fault;

const MAX_MODULES: usize = 64;

pub struct JobRunner {
    device: Device,
    sms_for_libraries: u32,
    /// The burst's streams, and last the co-runner's.
    streams: Vec<Stream>,
    harness: Option<Harness>,
    code: Code,
    buffers: DeviceMemory,
    plans: Plans,
    closed_plans: ClosedPlans,
    progress: JobProgress,
}

#[derive(Default)]
struct Code {
    modules: HashMap<PathBuf, DriverModule>,
    library: Option<Library>,
}

impl JobRunner {
    pub fn new(device: Device, mailbox: Mailbox, progress: JobProgress) -> Result<JobRunner> {
        Ok(JobRunner {
            device,
            sms_for_libraries: driver::sms_for_libraries()?,
            streams: (0..=Conditions::MAX_STREAMS)
                .map(|_| Stream::new())
                .collect::<Result<_, _>>()?,
            harness: None,
            code: Code::default(),
            buffers: DeviceMemory::default(),
            plans: Plans::new(mailbox)?,
            closed_plans: ClosedPlans::default(),
            progress,
        })
    }

    /// An error is the worker's own, never the kernel's.
    pub fn run(&mut self, job: &Job) -> Result<Report> {
        self.progress.step(Phase::Preparing);
        self.plans.forget_the_last_job();
        let mut report = Report::of(JobEnding::Pass);
        let attempt = self.attempt(job, &mut report);
        // Whatever was queued before an error must end before its memory is used again.
        self.progress.step(Phase::Waiting);
        let exception = driver::synchronize().err();
        let mailbox = self.plans.read(job);
        report.fired = (0..job.stalls.len()).filter(|&index| mailbox.has_fired(index)).collect();
        report.close_waits = self.plans.close_waits();
        let reached = self.closed_plans.read(job, &mut report);
        let fault = exception.and_then(|error| Fault::of(error.0, mailbox.last_launch()));
        report.ending = match (fault, exception, attempt) {
            // What follows a forced wait is the forcing's doing, unless it is the card's.
            (Some(fault), ..) if fault.points_to_hardware() => JobEnding::Fault(fault),
            _ if mailbox.was_forced() => JobEnding::Forced {
                waits: mailbox.stuck_waits(0),
                context_lost: exception.is_some(),
            },
            (Some(fault), ..) => JobEnding::Fault(fault),
            (_, Some(error), _) => return Err(error).context("the context is lost"),
            (_, None, Ok(JobEnding::Pass)) => {
                reached.map_or_else(JobEnding::Refused, |()| JobEnding::Pass)
            }
            (_, None, Ok(ending)) => ending,
            (_, None, Err(error)) => JobEnding::Refused(refusal(error, job)?),
        };
        // A refusal may have come between a snapshot and its control.
        let is_intact = match report.ending {
            JobEnding::Pass => true,
            JobEnding::Refused(_) => job.recipe.problem().is_ok(),
            _ => false,
        };
        if let Some(harness) = self.harness.as_mut().filter(|_| !is_intact) {
            harness.forget_inputs();
        }
        Ok(report)
    }

    fn attempt(&mut self, job: &Job, report: &mut Report) -> Result<JobEnding> {
        let main = self.streams[0];
        let mut since = Instant::now();
        let mut lap = || std::mem::replace(&mut since, Instant::now()).elapsed().as_micros() as u64;
        if let Some(claimed) = job.conditions.claimed_sms.filter(|_| job.recipe.calls_a_library()) {
            anyhow::ensure!(
                self.sms_for_libraries == claimed,
                "the case tells the library that the GPU has {claimed} SMs, but stressd's \
                 libcuda.so.1, which does that, is not loaded"
            );
        }
        let harness = match &mut self.harness {
            Some(harness) => harness,
            none => none.insert(Harness::load(&job.harness, &self.device, main)?),
        };
        closed::patch_modules_of(job);
        let captured = job.recipe.captured_memory();
        if let Some((memory, cubin)) = captured.zip(job.cubin.as_deref()) {
            harness.restore_capture(memory, self.code.module(cubin)?)?;
        }
        let tables = self.code.tables(job)?;
        let steps = self.code.load(job, self.device.shared_per_cta)?;
        report.algorithm = steps.iter().find_map(|step| match step {
            Ready::Library(_, prepared) => Some(prepared.algorithm()),
            Ready::Kernel(..) => None,
        });
        self.progress.chose(report.algorithm);
        report.spent.loading_us = lap();
        let areas = Areas::of(&job.recipe, &job.conditions);
        if self.buffers.reserve(areas.bytes).inspect_err(|_| harness.forget_inputs())? {
            harness.forget_inputs();
        }
        let buffers = Buffers { job, areas, base: self.buffers.address };
        let bindings = (0..job.conditions.burst).map(|launch| buffers.bind(launch));
        let bindings = bindings.collect::<Result<Vec<Bindings>>>()?;
        let enqueue = |launch: &Bindings| {
            steps.iter().try_for_each(|step| step.enqueue(&buffers, launch, main))
        };
        let first_call = || enqueue(&bindings[0]);
        if job.is_warm_up {
            main.warm_up(first_call)?;
            return Ok(JobEnding::Refused(Refusal::Unsupported("it was only a warm-up".into())));
        }
        buffers.upload_pointer_arrays(main)?;
        job.closed.iter().try_for_each(|work| self.closed_plans.upload(job, work, main))?;
        let launch_and_wait = |queue: &dyn Fn() -> Result<()>| {
            self.progress.step(Phase::Launching);
            queue()?;
            self.progress.step(Phase::Waiting);
            main.synchronize()?;
            self.progress.step(Phase::Preparing);
            anyhow::Ok(())
        };
        if job.recipe.calls_a_library() && job.conditions.co_runner != CoRunner::None {
            // A library loads a kernel at its first call, which would wait for the co-runner to end.
            launch_and_wait(&first_call)?;
        }
        let upload =
            |stalls| tables.iter().try_for_each(|it| self.plans.upload(job, stalls, it, main));
        if harness.load_inputs(&buffers)? {
            let control = buffers.bind(CONTROL)?;
            upload(&[])?;
            harness.prepare(&buffers)?;
            launch_and_wait(&|| enqueue(&control))?;
        }
        if let Some(problem) = job.recipe.problem().ok().filter(|it| it.needs_control()) {
            harness.prepare_controls(&buffers, problem)?;
            self.progress.step(Phase::Launching);
            for launch in (0..buffers.areas.inputs[0].1.copies).map(control_of) {
                let control = buffers.bind(launch)?;
                harness.clean_scratch(&buffers, launch)?;
                enqueue(&control)?;
            }
        }
        if job.closed == Some(ClosedWork::Survey) {
            // Its first call loads and patches the kernels, which is no part of the time that they take.
            harness.prepare(&buffers)?;
            launch_and_wait(&|| closed::as_launch(0, first_call))?;
        }
        upload(&job.stalls)?;
        harness.prepare(&buffers)?;
        report.spent.preparing_us = lap();

        let (streams, progress) =
            (&self.streams[..job.conditions.streams as usize], &self.progress);
        progress.step(Phase::Launching);
        harness.begin(&job.conditions, self.streams[Conditions::MAX_STREAMS as usize])?;
        let after_each =
            |launch| captured.map_or(Ok(()), |memory| harness.compare_pages(memory, launch, true));
        let burst = || launch_burst(&steps, &buffers, &bindings, streams, progress, after_each);
        let launched = if job.conditions.graph { main.replay(burst) } else { burst() };
        progress.step(Phase::Waiting);
        // Also after an error, since it is what stops the co-runner.
        let compared = harness.compare(&buffers);
        launched.and(compared)?;
        tables.iter().try_for_each(|_| self.plans.download(main))?;
        report.spent.launching_us = lap();
        main.synchronize()?;
        report.spent.waiting_us = lap();

        let (burst_ns, wrong) = harness.verdict(job)?;
        report.burst_ns = burst_ns;
        Ok(wrong.map_or(JobEnding::Pass, JobEnding::Wrong))
    }
}

/// The reason, if the error only means that this case cannot run here.
fn refusal(error: anyhow::Error, job: &Job) -> Result<Refusal> {
    match error.downcast_ref::<DriverError>().copied() {
        Some(DriverError::OUT_OF_MEMORY) => Ok(Refusal::OutOfMemory),
        // It may be another GPU's, or another driver's.
        Some(refused) if job.recipe.captured_memory().is_some() => {
            Ok(Refusal::Unsupported(format!("the driver refuses it ({})", refused.name())))
        }
        _ => error
            .downcast()
            .or_else(|error| Ok(Refusal::Unsupported(error.downcast::<Invalid>()?.0))),
    }
}

fn launch_burst(
    steps: &[Ready],
    buffers: &Buffers,
    launches: &[Bindings],
    streams: &[Stream],
    progress: &JobProgress,
    mut after_each: impl FnMut(u32) -> Result<()>,
) -> Result<()> {
    let conditions = &buffers.job.conditions;
    let (main, others) = (streams[0], &streams[1..]);
    others.iter().try_for_each(|stream| stream.after(main))?;
    let launched =
        launches.iter().zip(streams.iter().cycle()).try_for_each(|(bindings, &stream)| {
            let queue =
                || steps.iter().try_for_each(|step| step.enqueue(buffers, bindings, stream));
            closed::as_launch(bindings.launch, queue)?;
            after_each(bindings.launch)?;
            // The first launch has loaded all code, so a later one blocks only on the GPU's full queue.
            progress.step(if conditions.graph { Phase::Launching } else { Phase::Waiting });
            if conditions.sync_each {
                stream.synchronize()?;
            }
            // Sleeping would take far longer than a short gap.
            let gap_ends = Instant::now() + Duration::from_micros(conditions.gap_us.into());
            while Instant::now() < gap_ends {
                std::hint::spin_loop();
            }
            Ok(())
        });
    let joined = others.iter().try_for_each(|&stream| main.after(stream));
    launched.and(joined.map_err(Into::into))
}

impl Code {
    /// `None` unless its kernels are rewritten ones.
    fn tables<'a>(&mut self, job: &'a Job) -> Result<Option<Tables<'a>>> {
        let cubin = job.cubin.as_deref().filter(|_| !job.functions.is_empty());
        cubin.map(|cubin| Tables::find(job, self.module(cubin)?)).transpose()
    }

    fn load<'a>(&'a mut self, job: &'a Job, shared_per_cta: u32) -> Result<Vec<Ready<'a>>> {
        let mut prepared = Vec::new();
        let mut kernels = Vec::new();
        for step in &job.recipe.steps {
            match step {
                Step::Launch(launch) => {
                    let module =
                        self.module(job.cubin.as_deref().context("the job names no cubin")?)?;
                    kernels.push(Ready::Kernel(
                        module.kernel(&launch.kernel, shared_per_cta)?,
                        launch,
                    ));
                }
                Step::LtMatmul(call) => {
                    let library = match &mut self.library {
                        Some(library) => library,
                        none => none.insert(Library::load(
                            job.cublaslt.as_deref().context("the job names no library")?,
                        )?),
                    };
                    let workspace = job.recipe.scratch.first().map_or(0, |scratch| scratch.bytes);
                    prepared.push((
                        kernels.len() + prepared.len(),
                        library.prepare(job.recipe.problem()?, call, workspace)??,
                    ));
                }
            }
        }
        for ((place, call), library) in prepared.into_iter().zip(self.library.iter().cycle()) {
            kernels.insert(place, Ready::Library(library, call));
        }
        Ok(kernels)
    }

    fn module(&mut self, cubin: &Path) -> Result<&mut DriverModule> {
        if self.modules.len() >= MAX_MODULES && !self.modules.contains_key(cubin) {
            self.modules.clear();
        }
        Ok(match self.modules.entry(cubin.into()) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            Entry::Vacant(place) => place.insert(DriverModule::load(cubin)?),
        })
    }
}
