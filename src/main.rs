//! stressd finds GPU hangs, faults and wrong results, and turns them into bug reports.
//! `docs/architecture.md` is the map of this code.

mod abi;
mod bench;
mod calibration;
mod cancel;
mod capture;
mod capture_store;
mod case;
mod cli;
mod config;
mod coredump;
mod corpus;
mod daemon;
mod device;
mod error;
mod files;
mod finding;
mod findings;
mod heap;
mod hunt;
mod known;
mod machine;
mod minimize;
#[cfg(test)]
mod properties;
mod protocol;
mod recipe;
mod report;
mod rewrite;
mod search;
mod selftest;
mod supervisor;
mod sync;
mod target;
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
