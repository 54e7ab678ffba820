//! The commands and flags. Programs rely on them: none is ever removed or changes its meaning.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Parser, Subcommand, value_parser};

use super::bench::BenchArgs;
use super::details;
use super::exec::{ExecArgs, Rerun};
use super::flags::{Hardware, minutes};
use super::selftest::SelftestArgs;
use crate::capture_store::CaptureStore;
use crate::config::{Config, LogFormat, WorkloadName};
use crate::device::Device;
use crate::error::BadInput;
use crate::files;

const MAX_CONFIG_BYTES: u64 = 1 << 20;

const EXIT_CODES: &str = "Exit codes:
  0  clean
  1  at least one failure that is not muted
  2  bad arguments, config or input file
  3  cannot run here, or nothing was tested
  4  stressd failed, or a GPU stopped answering";

/// Finds GPU hangs, faults and wrong results, and turns them into bug reports.
#[derive(Parser)]
#[command(version, after_help = EXIT_CODES)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Settings that differ from the defaults in config/stressd.toml
    #[arg(long, global = true, value_name = "FILE", help_heading = "Common options")]
    config: Option<PathBuf>,
    /// Where findings are stored [default: stressd-corpus]
    #[arg(long, global = true, value_name = "DIR", help_heading = "Common options")]
    corpus: Option<PathBuf>,
    /// Print the result as one JSON object
    #[arg(long, global = true, help_heading = "Common options")]
    pub json: bool,
    /// The form of the logs on stderr [default: text]
    #[arg(
        long,
        global = true,
        ignore_case = true,
        value_name = "FORMAT",
        help_heading = "Common options"
    )]
    log_format: Option<LogFormat>,
    /// error, warn, info, debug or trace [default: info]
    #[arg(long, global = true, value_name = "LEVEL", help_heading = "Common options")]
    log_level: Option<tracing::Level>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Test the GPU with stressd's own kernels and cuBLASLt, and minimise and store each failure
    #[command(after_long_help = details::RUN)]
    Run(RunArgs),
    /// Hunt in your own program: run it again and again, with short sleeps (stalls) in chosen warps
    #[command(after_long_help = details::EXEC)]
    Exec(ExecArgs),
    /// Run your program once and store its launches, for `run --captures` to hunt in
    #[command(after_long_help = details::CAPTURE)]
    Capture(super::capture::CaptureArgs),
    /// Hunt until stopped, as a service with a status page and metrics
    #[command(after_long_help = details::DAEMON)]
    Daemon(super::daemon::DaemonArgs),
    /// Show what the daemon is doing
    Status(super::daemon::StatusArgs),
    /// Run a stored failure (a finding) again, and measure how often it fails
    #[command(after_long_help = details::REPLAY)]
    Replay {
        /// An id, the start of one, or a finding's folder
        finding: String,
        /// How many times to run it [default: 100, or 20 runs of a program; more for a rare failure]
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
        trials: Option<u32>,
        #[command(flatten)]
        hardware: Hardware,
        #[command(flatten)]
        rerun: Rerun,
    },
    /// Look for a smaller case of a finding, and write its evidence, reproducer and reports again
    Minimize {
        /// An id, the start of one, or a finding's folder
        finding: String,
        #[command(flatten)]
        hardware: Hardware,
        #[command(flatten)]
        rerun: Rerun,
    },
    /// Print a finding's bug report, and renew report.md and report.html (needs no GPU)
    Report {
        /// An id, the start of one, or a finding's folder
        finding: String,
        /// Pack the finding to send it, with no host name, user name or home path
        #[arg(long, value_name = "OUT.tar.gz")]
        bundle: Option<PathBuf>,
        /// Also pack the coredump of a kernel that is not built in. It can hold that kernel's data
        #[arg(long, requires = "bundle")]
        with_dump: bool,
        /// Also pack a captured launch and its reproducer's files, which are your code and data
        #[arg(long, requires = "bundle")]
        with_capture: bool,
    },
    /// List, check, merge, mute and prune stored findings
    #[command(subcommand)]
    Corpus(CorpusCommand),
    /// Build a program as nvcc would, with source lines and timeouts on waits for `exec` (needs no GPU)
    #[command(after_long_help = details::NVCC)]
    Nvcc {
        /// nvcc's own arguments. The first may be the path of the nvcc to use
        #[arg(trailing_var_arg = true, allow_hyphen_values = true, value_name = "ARGS")]
        arguments: Vec<std::ffi::OsString>,
    },
    /// List where the kernels of a source file or a binary can be stalled (sites), and which waits
    /// get a timeout (fuses) (needs no GPU)
    #[command(after_long_help = details::SITES)]
    Sites(SitesArgs),
    /// Show where a kernel's warps wait, or whether it is bound by bandwidth
    #[command(after_long_help = details::TRACE)]
    Trace(super::trace::TraceArgs),
    /// Explain a device coredump (needs no GPU)
    Triage { core: PathBuf },
    /// Watch other processes' use of the GPUs for hangs. It launches nothing
    #[command(after_long_help = details::WATCH)]
    Watch(super::watch::WatchArgs),
    /// Prove on this GPU that stressd finds each kind of bug that it claims to
    #[command(after_long_help = details::SELFTEST)]
    Selftest(SelftestArgs),
    /// Measure stressd's speed and overheads, each beside its baseline
    #[command(after_long_help = details::BENCH)]
    Bench(BenchArgs),
    /// Say what this machine has, and what is missing
    Doctor,
    /// Download the CUDA tools that this machine lacks, or that another will need
    FetchCuda(super::fetch::FetchArgs),
    /// Write the man pages and shell completions, for a package
    #[command(hide = true)]
    Manual { folder: PathBuf },
    #[command(subcommand, hide = true)]
    Worker(WorkerCommand),
}

#[derive(Args)]
pub struct RunArgs {
    /// How long to run, minimising included; it may be a fraction [default: 10]
    #[arg(long, value_name = "M", value_parser = minutes, allow_negative_numbers = true)]
    minutes: Option<Duration>,
    /// Built-in workloads, or specimens (kernels with a planted bug)
    /// [default: gemm,splitk,tma,cublaslt]
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = WorkloadName::parse)]
    workload: Vec<WorkloadName>,
    /// The same seed gives the same cases [default: random]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Replay the matmuls of a CUBLASLT_LOG_LEVEL log, and try similar ones
    #[arg(long, value_name = "FILE", conflicts_with = "workload")]
    pub cublaslt_log: Option<PathBuf>,
    /// With --cublaslt-log: try no similar calls, and claim no lower SM count
    #[arg(long, requires = "cublaslt_log")]
    pub logged_only: bool,
    /// Hunt in the launches that `stressd capture` stored there. It runs their code
    #[arg(long, value_name = "DIR", conflicts_with_all = ["workload", "cublaslt_log", "dry_run"])]
    captures: Option<PathBuf>,
    /// Stall warps inside cuBLASLt's closed kernels, through NVIDIA's Sanitizer API. Other workloads
    /// run only if named, and then as closed kernels
    #[arg(long, conflicts_with_all = ["captures", "dry_run"])]
    pub stall_libraries: bool,
    /// Known bugs of a vendor's library do not fail the run
    #[arg(long)]
    allow_known: bool,
    /// Generate and compile cases, with no GPU
    #[arg(long)]
    pub dry_run: bool,
    /// With --dry-run: sm_80, sm_90a, sm_100a or sm_120a [default: sm_90a]
    #[arg(long, requires = "dry_run", value_parser = profile)]
    pub arch: Option<Device>,
    /// With --dry-run: the kernel variants to draw for each workload
    #[arg(long, value_name = "N", requires = "dry_run", default_value = "2", value_parser = value_parser!(u64).range(1..=10_000))]
    pub variants: u64,
    #[command(flatten)]
    pub hardware: Hardware,
}

#[derive(Subcommand)]
pub enum CorpusCommand {
    /// One line for each finding
    List,
    /// Explain one finding
    Show { finding: String },
    /// Replay every finding, as after a driver upgrade, and say which still fail
    #[command(after_long_help = details::CHECK)]
    Check {
        /// Also write the verdicts as JUnit XML
        #[arg(long, value_name = "OUT.xml")]
        junit: Option<PathBuf>,
        /// Let findings run their stored commands and captures, even those never run on this machine
        #[arg(long)]
        allow_command: bool,
        #[command(flatten)]
        hardware: Hardware,
    },
    /// Add the findings of other corpus folders to this one, keeping which GPU and driver saw what
    #[command(after_long_help = details::MERGE)]
    Merge {
        #[arg(required = true, value_name = "DIR")]
        others: Vec<PathBuf>,
    },
    /// Show each finding by GPU, driver and library, to tell a bad card from a bug of the software
    #[command(after_long_help = details::COMPARE)]
    Compare {
        /// Show only this one, with a row for every card
        finding: Option<String>,
    },
    /// Stop a finding from making stressd exit with 1. It is still counted and listed
    Mute {
        finding: String,
        #[arg(long, default_value = "no reason given")]
        reason: String,
        /// Unmute it, so that it makes stressd exit with 1 again
        #[arg(long, conflicts_with = "reason")]
        undo: bool,
    },
    /// Delete old dumps and compiled kernels, down to the quotas. Cases and reproducers stay
    #[command(after_long_help = details::PRUNE)]
    Prune {
        /// The disk space that stored findings may take [default: 2048]
        #[arg(long, value_name = "MIB")]
        corpus_mib: Option<u32>,
        /// The disk space that compiled kernels may take [default: 1024]
        #[arg(long, value_name = "MIB")]
        cache_mib: Option<u32>,
    },
}

#[derive(Args)]
pub struct SitesArgs {
    /// A .cu or .ptx file, a cubin, a fat binary, a program or a shared library
    pub file: PathBuf,
    /// Write the rewritten PTX or cubin. Unless stressd gives it stalls, it runs as the original does
    #[arg(long, value_name = "OUT")]
    pub emit: Option<PathBuf>,
    /// List only the kernels whose name or symbol matches, and of machine code patch only those
    #[arg(long, value_name = "REGEX")]
    pub kernel: Option<regex::Regex>,
    /// The target that a .cu file is compiled for, or the GPU whose machine code is taken from a file with several
    #[arg(long, default_value = "sm_90a", value_parser = arch)]
    pub arch: String,
    /// A macro for a .cu file
    #[arg(short = 'D', value_name = "NAME[=VALUE]")]
    pub defines: Vec<String>,
    /// A folder of headers for a .cu file
    #[arg(short = 'I', value_name = "DIR")]
    pub includes: Vec<PathBuf>,
    /// The C++ dialect of a .cu file, also as nvcc spells it: -std=c++20
    #[arg(short, long, value_name = "c++NN", value_parser = dialect)]
    pub std: Option<String>,
    /// More options for nvcc, such as --extended-lambda. Paths in them must be absolute
    #[arg(last = true, value_name = "NVCC_OPTION")]
    pub nvcc: Vec<String>,
}

#[derive(Subcommand)]
pub enum WorkerCommand {
    List,
    Calibrate { cubin: PathBuf },
    Spin { cubin: PathBuf },
    Serve,
    Once { job: PathBuf, limit: Option<humantime::Duration> },
    Nvrtc { job: PathBuf },
    Keep { command: Vec<String> },
}

fn profile(arch: &str) -> Result<Device, &'static str> {
    Device::profile_for(arch).ok_or("expected sm_80, sm_90a, sm_100a or sm_120a")
}

/// nvcc's `-std=c++20` reads as `-s` with the value `td=c++20`.
fn dialect(text: &str) -> Result<String, &'static str> {
    let dialect = text.strip_prefix("td=").unwrap_or(text);
    let year = dialect.strip_prefix("c++").and_then(|year| year.parse::<u8>().ok());
    year.map(|_| dialect.into()).ok_or("expected a dialect such as c++20")
}

fn arch(text: &str) -> Result<String, &'static str> {
    let arch = text.to_ascii_lowercase();
    let number = arch.strip_prefix("sm_").map(|rest| rest.trim_end_matches(['a', 'f']));
    number
        .and_then(|number| number.parse::<u16>().ok())
        .map(|_| arch.clone())
        .ok_or("expected a target such as sm_90a")
}

impl Arguments {
    /// The defaults, then the file, then the flags.
    pub fn config(&self) -> Result<Config> {
        let mut config = match &self.config {
            Some(path) => {
                Config::parse(&files::read_text(path, MAX_CONFIG_BYTES)?).map_err(|error| {
                    BadInput(format!("{}: {}", path.display(), error.to_string().trim_end()))
                })?
            }
            None => Config::parse("")?,
        };
        config.corpus = self.corpus.clone().unwrap_or(config.corpus);
        config.log.format = self.log_format.unwrap_or(config.log.format);
        config.log.level = self.log_level.unwrap_or(config.log.level);
        if let Command::Run(run) = &self.command {
            config.run.length = run.minutes.unwrap_or(config.run.length);
            config.run.allow_known |= run.allow_known;
            if !run.workload.is_empty() {
                config.run.workloads.clone_from(&run.workload);
            }
            let has_other_work =
                !run.workload.is_empty() || run.cublaslt_log.is_some() || run.stall_libraries;
            config.run.captures =
                run.captures.clone().or(config.run.captures.filter(|_| !has_other_work));
        }
        if let Command::Exec(exec) = &self.command {
            config.run.length = exec.minutes.unwrap_or(config.run.length);
            config.minimize.max_faults = exec.max_faults.unwrap_or(config.minimize.max_faults);
        }
        if let Command::Daemon(daemon) = &self.command {
            daemon.apply(&mut config);
        }
        if let Command::Run(RunArgs { hardware, .. })
        | Command::Daemon(super::daemon::DaemonArgs { hardware, .. })
        | Command::Replay { hardware, .. }
        | Command::Minimize { hardware, .. }
        | Command::Selftest(SelftestArgs { hardware, .. })
        | Command::Bench(BenchArgs { selftest: SelftestArgs { hardware, .. }, .. })
        | Command::Corpus(CorpusCommand::Check { hardware, .. }) = &self.command
        {
            config.minimize.max_faults = hardware.max_faults.unwrap_or(config.minimize.max_faults);
            config.tools.cublaslt = hardware.cublaslt_lib.clone().or(config.tools.cublaslt);
            config.tools.kernels = hardware.kernels.clone().or(config.tools.kernels);
        }
        let hunts = matches!(self.command, Command::Run(_) | Command::Daemon(_));
        if let Some(folder) = config.run.captures.as_mut().filter(|_| hunts) {
            if CaptureStore(folder.clone()).ids()?.is_empty() {
                Err(BadInput(format!(
                    "{} has no captures: `stressd capture --out` makes them",
                    folder.display()
                )))?;
            }
            *folder = std::path::absolute(&folder)?;
        }
        if let Some(library) = &mut config.tools.cublaslt {
            let found = library.canonicalize().ok().filter(|path| path.is_file());
            *library = found.ok_or_else(|| {
                BadInput(format!("the cuBLASLt to test, {}, is not a file", library.display()))
            })?;
        }
        Ok(config)
    }
}
