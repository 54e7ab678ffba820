//! The command line. Results go to stdout, and progress and logs to stderr.

mod arguments;
mod bench;
mod capture;
mod corpus;
mod daemon;
mod doctor;
mod exec;
mod fetch;
mod finding;
mod journald;
mod manual;
mod nvcc;
mod run;
mod selftest;
mod sites;
mod terminal;
mod trace;
mod watch;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use clap::Parser;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use arguments::{Arguments, Command, WorkerCommand};
use terminal::Terminal;

use crate::cancel::Cancel;
use crate::config::Config;
use crate::corpus::Corpus;
use crate::error::Exit;
use crate::machine::{self, GpuLock, Machine, Session};
use crate::target::worker::Executor;
use crate::toolkit::Toolkit;
use crate::{coredump, heap, worker};

/// What every command has.
struct App {
    config: Arc<Config>,
    terminal: Terminal,
    cancel: Cancel,
    /// Set by SIGHUP, in a command that reloads. Any other stops.
    reload: Arc<AtomicBool>,
    runtime: Runtime,
}

pub fn main() -> ExitCode {
    if let Some(exit) = nvcc::main() {
        return exit;
    }
    let arguments = Arguments::parse();
    let terminal = Terminal::new(arguments.json);
    // A panic is stressd's own failure, and must not exit with a code that means something else.
    let ended =
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| execute(arguments, &terminal)));
    let exit = ended.unwrap_or_else(|_| Err(anyhow::anyhow!("stressd panicked"))).unwrap_or_else(
        |error| {
            let exit = Exit::of(&error);
            terminal.print_error(&error, exit);
            exit
        },
    );
    exit.code().into()
}

fn execute(arguments: Arguments, terminal: &Terminal) -> Result<Exit> {
    if let Command::Worker(role) = &arguments.command {
        let ended = match role {
            WorkerCommand::List => worker::list(),
            WorkerCommand::Calibrate { cubin } => worker::calibrate(cubin),
            WorkerCommand::Serve => worker::serve(),
            WorkerCommand::Once { job, limit } => worker::once(job, limit.map(Into::into)),
            WorkerCommand::Nvrtc { job } => worker::compile(job),
            WorkerCommand::Keep { command } => crate::target::command::keep(command),
        };
        return ended.map(|()| Exit::Clean);
    }
    let reloads = matches!(arguments.command, Command::Daemon(_));
    let app = App::new(arguments.config()?, terminal.clone(), reloads)?;
    match arguments.command {
        Command::Run(options) => run::run(&app, &options),
        Command::Exec(options) => exec::hunt(&app, &options),
        Command::Capture(options) => capture::capture(&app, &options),
        Command::Daemon(_) => daemon::serve(&app, &arguments),
        Command::Status(options) => daemon::status(&app, &options),
        Command::Replay { finding, trials, hardware, rerun } => {
            finding::replay(&app, &finding, trials, &hardware, &rerun)
        }
        Command::Minimize { finding, hardware, rerun } => {
            finding::minimize(&app, &finding, &hardware, &rerun)
        }
        Command::Report { finding, bundle, with_dump, with_capture } => finding::report(
            &app,
            &finding,
            bundle.as_deref(),
            finding::Extras { with_dump, with_capture },
        ),
        Command::Corpus(command) => corpus::execute(&app, command),
        Command::Sites(options) => sites::list(&app, &options),
        Command::Triage { core } => {
            coredump::require_dump(&core)?;
            let triage =
                coredump::triage(&core, &app.toolkit().cuda_gdb()?.path, &|| app.cancel.is_due())?;
            app.terminal.print(&triage, &triage)?;
            Ok(Exit::Clean)
        }
        Command::Trace(options) => trace::trace(&app, &options),
        Command::Watch(options) => watch::watch(&app, &options),
        Command::Selftest(options) => selftest::prove(&app, &options),
        Command::Bench(options) => bench::measure(&app, &options),
        Command::FetchCuda(options) => fetch::fetch(&app, &options),
        Command::Manual { folder } => manual::write(&folder).map(|()| Exit::Clean),
        Command::Doctor => doctor::examine(&app),
        Command::Nvcc { .. } | Command::Worker(_) => unreachable!("handled above"),
    }
}

impl App {
    fn new(config: Config, terminal: Terminal, reloads: bool) -> Result<App> {
        heap::share_between_threads();
        terminal.start_logging(&config.log);
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let (cancel, reload) = (Cancel::default(), Arc::new(AtomicBool::new(false)));
        for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
            let (mut signals, cancel) = (runtime.block_on(async { signal(kind) })?, cancel.clone());
            let reload = (reloads && kind == SignalKind::hangup()).then(|| reload.clone());
            runtime.spawn(async move {
                while signals.recv().await.is_some() {
                    match &reload {
                        Some(reload) => reload.store(true, Ordering::Relaxed),
                        None => cancel.signal(),
                    }
                }
            });
        }
        Ok(App { config: config.into(), terminal, cancel, reload, runtime })
    }

    fn corpus(&self) -> Corpus {
        Corpus::at(&self.config.corpus)
    }

    /// The tools for work that needs no driver.
    fn toolkit(&self) -> Toolkit {
        Toolkit::locate(self.config.tools.cuda.as_deref(), None)
    }

    fn session(&self, cancel: Cancel) -> Result<Session> {
        let sources = machine::sources(self.config.tools.kernels.as_deref())?;
        let machine = Machine::probe(&self.config, &cancel)?.into();
        let (config, runtime, events) =
            (self.config.clone(), self.runtime.handle().clone(), self.terminal.follow());
        Ok(Session { config, machine, sources, runtime, cancel, events })
    }

    /// Runs `work` on the first GPU of `choice`, and leaves no worker behind.
    fn on_one_gpu<T>(
        &self,
        choice: &str,
        work: impl FnOnce(&mut Executor, &Session) -> Result<T>,
    ) -> Result<T> {
        let session = self.session(self.cancel.clone())?;
        let gpu = &session.machine.select(choice)?[0];
        let lock = GpuLock::take(&self.config.gpu.lock_folder, &gpu.uuid)?;
        let mut executor = Executor::new(&session, &session.calibrated(gpu, &lock))?;
        let result = work(&mut executor, &session);
        let stopped = executor.stop();
        stopped.and(result)
    }
}
