//! `stressd daemon` and `stressd status`.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;

use super::App;
use super::flags::Hardware;
use crate::config::{Config, WorkloadName};
use crate::daemon;
use crate::error::Exit;

#[derive(clap::Args)]
pub struct DaemonArgs {
    /// Built-in workloads, or specimens (kernels with a planted bug)
    /// [default: gemm,splitk,tma,cublaslt]
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = WorkloadName::parse)]
    workload: Vec<WorkloadName>,
    /// Known bugs of a vendor's library do not count as failures
    #[arg(long)]
    allow_known: bool,
    /// Where to serve the page, /metrics and /healthz [default: 127.0.0.1:9477]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// The folder for the state that the daemon keeps across restarts [default: stressd-state]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    #[command(flatten)]
    pub hardware: Hardware,
}

#[derive(clap::Args)]
pub struct StatusArgs {
    /// Where the daemon listens [default: 127.0.0.1:9477]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
}

impl DaemonArgs {
    pub fn apply(&self, config: &mut Config) {
        if !self.workload.is_empty() {
            config.run.workloads.clone_from(&self.workload);
        }
        config.run.allow_known |= self.allow_known;
        let settings = &mut config.daemon;
        settings.listen = self.listen.unwrap_or(settings.listen);
        settings.state = self.state.as_ref().unwrap_or(&settings.state).clone();
        // `all` is the flag's default, so it leaves the choice to the file.
        if self.hardware.gpu != "all" {
            settings.gpus.clone_from(&self.hardware.gpu);
        }
    }
}

pub fn serve(app: &App, read_config: &dyn Fn() -> Result<Config>) -> Result<Exit> {
    app.signals.let_finish();
    let daemon = daemon::Daemon {
        runtime: app.runtime.handle().clone(),
        stop: app.cancel.clone(),
        reload: &app.signals.reload,
        read_config,
    };
    let status = daemon.serve(app.config.clone())?;
    app.terminal.print(&status, &status.headline())?;
    Ok(status.exit())
}

pub fn status(app: &App, options: &StatusArgs) -> Result<Exit> {
    let status = daemon::fetch_status(options.listen.unwrap_or(app.config.daemon.listen))?;
    app.terminal.print(&status, &status)?;
    Ok(status.exit())
}
