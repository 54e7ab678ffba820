//! The command line. Results go to stdout, and progress and logs to stderr.

mod arguments;
mod bench;
mod capture;
mod corpus;
mod daemon;
mod details;
mod doctor;
mod exec;
mod fetch;
mod finding;
mod flags;
mod journald;
mod manual;
mod nvcc;
mod run;
mod selftest;
mod show;
mod signals;
mod sites;
mod terminal;
mod trace;
mod watch;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use clap::Parser;
use tokio::runtime::Runtime;

use arguments::{Arguments, Command, CorpusCommand, WorkerCommand};
use signals::Signals;
use terminal::Terminal;

use crate::cancel::Cancel;
use crate::config::Config;
use crate::corpus::Corpus;
use crate::error::Exit;
use crate::findings::bundle::Extras;
use crate::machine::{self, GpuLock, Machine, Session};
use crate::target::worker::Executor;
use crate::toolkit::Toolkit;
use crate::{coredump, heap, worker};

/// What every command has.
struct App {
    config: Arc<Config>,
    terminal: Terminal,
    cancel: Cancel,
    signals: Arc<Signals>,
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
            WorkerCommand::Spin { cubin } => worker::spin(cubin),
            WorkerCommand::Serve => worker::serve(),
            WorkerCommand::Once { job, limit } => worker::once(job, limit.map(Into::into)),
            WorkerCommand::Nvrtc { job } => worker::compile(job),
            WorkerCommand::Keep { command } => crate::target::command::keep(command),
        };
        return ended.map(|()| Exit::Clean);
    }
    output_of(&arguments.command).map(crate::corpus::require_no_stored_file).transpose()?;
    let reloads = matches!(arguments.command, Command::Daemon(_));
    let app = App::new(arguments.config()?, terminal.clone(), reloads)?;
    match arguments.command {
        Command::Run(options) => run::run(&app, &options),
        Command::Exec(options) => exec::hunt(&app, &options),
        Command::Capture(options) => capture::capture(&app, &options),
        Command::Daemon(_) => daemon::serve(&app, &|| arguments.config()),
        Command::Status(options) => daemon::status(&app, &options),
        Command::Replay { finding, trials, hardware, rerun } => {
            finding::replay(&app, &finding, trials, &hardware, &rerun)
        }
        Command::Minimize { finding, hardware, rerun } => {
            finding::minimize(&app, &finding, &hardware, &rerun)
        }
        Command::Report { finding, bundle, with_dump, with_capture } => {
            finding::report(&app, &finding, bundle.as_deref(), Extras { with_dump, with_capture })
        }
        Command::Corpus(command) => corpus::execute(&app, command),
        Command::Sites(options) => sites::list(&app, &options),
        Command::Triage { core } => {
            coredump::require_dump(&core)?;
            let triage = coredump::triage(&core, &app.toolkit(), &|| app.cancel.is_due())?;
            app.terminal.print(&triage, &triage)?;
            Ok(Exit::Clean)
        }
        Command::Trace(options) => trace::trace(&app, &options),
        Command::Watch(options) => {
            app.signals.let_finish();
            watch::watch(&app, &options)
        }
        Command::Selftest(options) => selftest::prove(&app, &options),
        Command::Bench(options) => bench::measure(&app, &options),
        Command::FetchCuda(options) => fetch::fetch(&app, &options),
        Command::Manual { folder } => manual::write(&folder).map(|()| Exit::Clean),
        Command::Doctor => doctor::examine(&app),
        Command::Nvcc { .. } | Command::Worker(_) => unreachable!("handled above"),
    }
}

/// The file that the user wants written.
fn output_of(command: &Command) -> Option<&Path> {
    match command {
        Command::Report { bundle, .. } => bundle.as_deref(),
        Command::Corpus(CorpusCommand::Check { junit, .. }) => junit.as_deref(),
        Command::Exec(options) => options.junit.as_deref(),
        Command::Sites(options) => options.emit.as_deref(),
        Command::Trace(options) => options.out.as_deref(),
        _ => None,
    }
}

impl App {
    fn new(config: Config, terminal: Terminal, reloads: bool) -> Result<App> {
        heap::share_between_threads();
        terminal.start_logging(&config.log);
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let cancel = Cancel::default();
        let signals = Signals::listen(&runtime, &cancel, &terminal, reloads)?;
        Ok(App { config: config.into(), terminal, cancel, signals, runtime })
    }

    fn corpus(&self) -> Corpus {
        Corpus::at(&self.config.corpus).until(&self.cancel)
    }

    /// The tools for work that needs no driver.
    fn toolkit(&self) -> Toolkit {
        Toolkit::locate(self.config.tools.cuda.as_deref(), None)
    }

    fn session(&self, cancel: Cancel) -> Result<Session> {
        self.signals.let_finish();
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
