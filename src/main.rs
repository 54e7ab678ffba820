//! stressd finds GPU hangs, faults and wrong results, and turns them into bug reports.
//! `docs/architecture.md` is the map of this code.

mod abi;
mod calibration;
mod campaign;
mod cancel;
mod case;
mod cli;
mod config;
mod coredump;
mod corpus;
mod daemon;
mod device;
mod error;
mod exec;
mod files;
mod finding;
mod heap;
mod known;
mod minimize;
mod protocol;
mod ptx;
mod recipe;
mod report;
mod search;
mod supervisor;
mod sync;
mod telemetry;
mod toolkit;
mod trace;
mod verdict;
mod watch;
mod worker;
mod workload;

fn main() -> std::process::ExitCode {
    cli::main()
}
