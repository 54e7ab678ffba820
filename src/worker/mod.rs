//! The hidden `worker` subcommands: the only processes that load CUDA.

mod areas;
mod calibrate;
mod captured;
mod closed;
mod controlled;
mod cublaslt;
mod driver;
mod entry_points;
mod exact;
mod harness;
mod heartbeat;
mod mapped_capture;
mod mapping;
mod nvrtc;
mod plans;
mod runner;
mod snapshots;
mod steps;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use cudarc::driver::sys::{self, CUdevice_attribute::*};

use heartbeat::JobProgress;
use plans::Mailbox;
use runner::JobRunner;

use crate::device::Device;
use crate::protocol::{GpuList, Job, ListedGpu, Phase, Reply};
use crate::sync::lock;

/// `worker nvrtc JOB`: prints the PTX.
pub fn compile(job: &Path) -> Result<()> {
    let ptx = nvrtc::compile(&serde_json::from_slice(&std::fs::read(job)?)?)?;
    Ok(io::stdout().write_all(ptx.as_bytes())?)
}

/// `worker list`: prints a [`GpuList`]. It opens no context.
pub fn list() -> Result<()> {
    driver::init()?;
    let cuda = driver::cuda_version()?;
    let gpus = driver::devices()?.into_iter().map(describe);
    let listing = GpuList { cuda, gpus: gpus.collect::<Result<_>>()? };
    Ok(serde_json::to_writer(io::stdout(), &listing)?)
}

/// `worker calibrate CUBIN`: prints the calibration of the first visible GPU.
pub fn calibrate(cubin: &Path) -> Result<()> {
    driver::init()?;
    let device = describe(driver::open_context()?)?.device;
    Ok(serde_json::to_writer(io::stdout(), &calibrate::measure(cubin, &device)?)?)
}

/// `worker spin CUBIN`: keeps the first visible GPU spinning and then at rest, and prints when.
pub fn spin(cubin: &Path) -> Result<()> {
    driver::init()?;
    let device = describe(driver::open_context()?)?.device;
    Ok(serde_json::to_writer(io::stdout(), &calibrate::spin_and_rest(cubin, &device)?)?)
}

fn describe(device: sys::CUdevice) -> Result<ListedGpu> {
    let attribute = |attribute| driver::attribute(device, attribute);
    let id = driver::uuid(device)?;
    Ok(ListedGpu {
        uuid: crate::device::gpu_uuid(id),
        watchdog: attribute(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? != 0,
        exclusive: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)? != 0,
        device: Device {
            name: driver::name(device)?,
            capability: 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            sms: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_per_cta: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            shared_per_sm: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
            threads_per_sm: attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?,
            memory_budget: driver::memory_bytes(device)?,
            calibration: None,
        },
    })
}

/// The protocol's end of stdout.
#[derive(Clone)]
struct Replies(Arc<Mutex<File>>);

impl Replies {
    /// NVIDIA's libraries log to stdout, so from here on that goes to stderr.
    fn take_stdout() -> Result<Replies> {
        let own = io::stdout().as_fd().try_clone_to_owned()?;
        nix::unistd::dup2_stdout(io::stderr())?;
        Ok(Replies(Arc::new(Mutex::new(own.into()))))
    }

    fn send(&self, reply: &Reply) {
        let sent = serde_json::to_string(reply)
            .map_err(io::Error::from)
            .and_then(|line| lock(&self.0).write_all((line + "\n").as_bytes()));
        if sent.is_err() {
            die();
        }
    }
}

/// Ends the process, and with it any kernel that hangs. An orderly exit would wait for the GPU.
fn die() -> ! {
    let _ = nix::sys::signal::raise(nix::sys::signal::SIGKILL);
    std::process::abort()
}

/// `worker serve`: runs jobs on the first visible GPU until stdin closes, as it does when the
/// supervisor dies.
pub fn serve() -> Result<()> {
    let replies = Replies::take_stdout()?;
    closed::subscribe();
    let (queue, jobs) = mpsc::channel();
    thread::spawn(move || {
        for line in io::stdin().lines().map_while(Result::ok) {
            let _ = queue.send(serde_json::from_str(&line));
        }
        die()
    });
    if let Err(error) = run_jobs(&jobs, &replies) {
        replies.send(&Reply::Broken(format!("{error:#}")));
    }
    die()
}

/// `worker once JOB [LIMIT]`: runs one job and prints its reply. It ends as a program usually does,
/// which a tool that wraps it needs. The limit is for a caller that cannot see whether it hangs.
pub fn once(job: &Path, limit: Option<Duration>) -> Result<()> {
    let job = serde_json::from_slice(&std::fs::read(job)?)?;
    let progress = JobProgress::default();
    let mut runner = open(&progress)?.0;
    if let Some(limit) = limit {
        thread::spawn(move || give_up_after(limit, &progress));
    }
    let report = runner.run(&job)?;
    Replies::take_stdout()?.send(&Reply::Done(report.into()));
    Ok(())
}

fn give_up_after(limit: Duration, progress: &JobProgress) -> ! {
    thread::sleep(limit);
    let on_the_gpu = progress.phase() != Some(Phase::Preparing);
    let state = if on_the_gpu { "its kernel had not ended" } else { "it had launched nothing" };
    // With nobody left to read it, `eprintln!` would panic and leave the kernel running.
    let _ = writeln!(io::stderr(), "gave up after {limit:?}, when {state}");
    die()
}

fn open(progress: &JobProgress) -> Result<(JobRunner, Mailbox)> {
    driver::init()?;
    let device = describe(driver::open_context()?)?.device;
    let mailbox = Mailbox::new()?;
    Ok((JobRunner::new(device, mailbox, progress.clone())?, mailbox))
}

fn run_jobs(jobs: &mpsc::Receiver<serde_json::Result<Job>>, replies: &Replies) -> Result<()> {
    // A spare worker may wait long for its first job, and must take nothing of the GPU until then.
    driver::init()?;
    let (first, progress) = (jobs.recv()?, JobProgress::default());
    let (mut runner, mailbox) = open(&progress)?;
    thread::spawn({
        let (progress, replies) = (progress.clone(), replies.clone());
        move || progress.report(mailbox, replies)
    });
    for job in [first].into_iter().chain(jobs) {
        let report = runner.run(&job?)?;
        progress.rest();
        replies.send(&Reply::Done(report.into()));
    }
    Ok(())
}
