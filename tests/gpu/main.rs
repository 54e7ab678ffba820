//! The tests that need a GPU: `scripts/gpu-tests` runs them, and `cargo test` shows them as ignored.
//!
//! They run from prebuilt files, so they read nothing of the repository. Each run has a time limit
//! and a small budget of device exceptions, and each planted hang ends by its fuse's last resort.

mod bench;
mod capture;
mod cublaslt;
mod exec;
mod libraries;
mod module;
#[allow(dead_code, reason = "the other tests use the rest")]
#[path = "../common/process.rs"]
mod process;
mod pytorch;
mod trace;
mod watch;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nix::sys::signal::Signal;
use process::{Ran, Running};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A workload, its file, and the comment at the barrier to take out.
const MUTATIONS: &str = include_str!("mutations.tsv");
const KERNELS: [(&str, &str); 3] = [
    ("gemm.cu", include_str!("../../kernels/gemm.cu")),
    ("splitk.cu", include_str!("../../kernels/splitk.cu")),
    ("tma.cu", include_str!("../../kernels/tma.cu")),
];
const LOG: &str = include_str!("../fixtures/cublaslt/pytorch-h200-13.1.log");
const HIDE_GPM: &str = "hide_gpm.so";
const CONFIG: &str = "corpus = 'corpus'\n[minimize]\nmax_faults = 3\nmax_unfused_hangs = 1\n";

/// A working folder with a config and a corpus.
struct Bench(TempDir);

impl Bench {
    fn new() -> Bench {
        let bench = Bench(TempDir::new().unwrap());
        fs::write(bench.path("stressd.toml"), CONFIG).unwrap();
        bench
    }

    /// stressd sees the GPU as NVML shows one before Hopper.
    fn without_gpm() -> Bench {
        let bench = Bench::new();
        fs::write(bench.path("hide_gpm.c"), include_str!("hide_gpm.c")).unwrap();
        let flags = ["-shared", "-fPIC", "hide_gpm.c", "-o", HIDE_GPM];
        Ran::of(Command::new("cc").args(flags).current_dir(&bench.0)).exits(0);
        bench
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(stressd());
        command.args(["--config", "stressd.toml", "--json"]).args(line.split_whitespace());
        command.current_dir(&self.0);
        command.envs(self.path(HIDE_GPM).exists().then(|| ("LD_AUDIT", self.path(HIDE_GPM))));
        command
    }

    fn start(&self, line: &str) -> Running {
        Running::start(&mut self.command(line))
    }

    fn run(&self, line: &str) -> Ran {
        self.start(line).finish()
    }

    /// Where `doctor` finds a tool or a library.
    fn tool(&self, name: &str) -> PathBuf {
        let doctor = self.run("doctor").json();
        let check = items(&doctor["checks"]).iter().find(|check| check["name"] == name).unwrap();
        check["detail"].as_str().unwrap().split_once(" at ").unwrap().1.into()
    }

    fn hunt(&self, workload: &str, kind: &str, options: &str) -> (PathBuf, Value) {
        self.hunt_with(&format!("--workload {workload} {options}"), kind)
    }

    /// Stops once the first finding is complete, and returns its folder and its `finding.json`.
    fn hunt_with(&self, options: &str, kind: &str) -> (PathBuf, Value) {
        let started = Instant::now();
        let mut running = self.start(&format!("run --gpu 0 --minutes 0.6 {options}"));
        running.wait_for_log("found: ");
        let first_hit = started.elapsed();
        running.wait_for("a report", |_| {
            let mut folders = fs::read_dir(self.path("corpus")).unwrap().flatten();
            folders.any(|folder| folder.path().join("report.html").exists())
        });
        println!(
            "{options}: first hit after {first_hit:.1?}, report after {:.1?}",
            started.elapsed()
        );
        let summary = running.stop(Signal::SIGTERM).exits(1).json();
        let [found] = items(&summary["findings"]) else { panic!("{summary:#}") };
        let folder = self.path(found["path"].as_str().unwrap());
        let finding: Value = serde_json::from_str(&read(&folder, "finding.json")).unwrap();
        let complete = found["minimised"] == true && found["reproducer_verified"] == true;
        assert!(found["kind"] == kind && complete, "{}", read(&folder, "report.md"));
        (folder, finding)
    }

    /// Writes the workload's kernel, without one barrier, into the folder `edited`.
    fn mutate(&self, workload: &str) {
        let mut rows = MUTATIONS.lines().map(|row| row.split('\t').collect::<Vec<_>>());
        let row = rows.find(|row| row[0] == workload).unwrap();
        let (file, source) = KERNELS.into_iter().find(|(file, _)| *file == row[1]).unwrap();
        let (barriers, rest): (Vec<_>, Vec<_>) =
            source.lines().partition(|line| line.contains(row[2]));
        let is_barrier = |line: &str| line.contains("__syncthreads()") || line.contains("barrier(");
        assert!(matches!(barriers[..], [line] if is_barrier(line)), "{row:?} names {barriers:?}");
        fs::create_dir_all(self.path("edited")).unwrap();
        fs::write(self.path("edited").join(file), rest.join("\n")).unwrap();
    }
}

fn stressd() -> String {
    env::var("STRESSD").unwrap_or(env!("CARGO_BIN_EXE_stressd").into())
}

fn read(folder: &Path, name: &str) -> String {
    fs::read_to_string(folder.join(name)).unwrap()
}

fn items(array: &Value) -> &[Value] {
    array.as_array().unwrap_or_else(|| panic!("not an array: {array}"))
}

fn share(rate: &Value) -> f64 {
    rate["hits"].as_f64().unwrap() / rate["trials"].as_f64().unwrap()
}

#[test]
fn each_mutation_takes_out_one_barrier_and_still_compiles() {
    let bench = Bench::new();
    ["gemm", "splitk", "tma"].iter().for_each(|workload| bench.mutate(workload));
    bench
        .run("run --dry-run --seed 1 --variants 1 --workload gemm,splitk,tma --kernels edited")
        .exits(0);
}

#[test]
#[ignore = "needs a Hopper GPU or newer"]
fn the_healthy_kernels_are_clean_until_ctrl_c() {
    let bench = Bench::new();
    let mut running = bench.start("run --gpu 0 --minutes 0.5 --workload gemm,splitk,tma");
    running.wait_for_log("searching");
    thread::sleep(Duration::from_secs(8));
    let signalled = Instant::now();
    let summary = running.stop(Signal::SIGINT).exits(0).json();
    assert!(signalled.elapsed() < Duration::from_secs(2) && summary["interrupted"] == true);
    for covered in items(&summary["gpus"][0]["workloads"]) {
        let count = |field: &str| covered[field].as_u64().unwrap();
        assert!(
            count("launches") >= 1000 && 2 * count("sites_stalled") >= count("sites"),
            "{covered:#}"
        );
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn selftest_finds_every_specimen_and_no_twin() {
    let proof = Bench::new().run("selftest --gpu 0 --faults").exits(0).json();
    let rows = items(&proof["specimens"]);
    rows.iter().for_each(|row| println!("{row}"));
    assert_eq!(rows.len(), 14);
    assert!(rows.iter().all(|row| row["found"] == true && row["twin"] == "clean"), "{proof:#}");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn selftest_passes_without_gpm() {
    Bench::without_gpm().run("selftest --gpu 0").exits(0);
}

#[test]
#[ignore = "needs a Hopper GPU or newer"]
fn the_fixed_twins_are_clean() {
    let twins = "phase-lap-fixed,refill-race-fixed,barrier-mismatch-fixed";
    Bench::new().run(&format!("run --gpu 0 --minutes 0.07 --workload {twins}")).exits(0);
}

fn a_missing_barrier_is_found(workload: &str) {
    let (bench, started) = (Bench::new(), Instant::now());
    bench.mutate(workload);
    let mut running = bench.start(&format!(
        "run --gpu 0 --minutes 0.3 --seed 1 --workload {workload} --kernels edited"
    ));
    running.wait_for_log("found: ");
    println!("{workload}: first hit after {:.1?}", started.elapsed());
    running.stop(Signal::SIGTERM).exits(1);
}

#[test]
#[ignore = "needs a GPU"]
fn gemm_without_a_barrier_fails() {
    a_missing_barrier_is_found("gemm");
}

#[test]
#[ignore = "needs a GPU"]
fn splitk_without_a_barrier_fails() {
    a_missing_barrier_is_found("splitk");
}

#[test]
#[ignore = "needs a Hopper GPU or newer"]
fn tma_without_a_barrier_fails() {
    a_missing_barrier_is_found("tma");
}

#[test]
#[ignore = "needs a Hopper GPU or newer"]
fn a_hang_is_confirmed_dumped_shrunk_and_reproduced() {
    let bench = Bench::new();
    // A forced wait can end in an exception, which the usual budget allows for.
    let (folder, finding) = bench.hunt("phase-lap", "hang", "--max-faults 10");
    let (evidence, report) = (&finding["evidence"], read(&folder, "report.md"));
    assert_eq!(evidence["nvml"]["verdict"], "hang-signature", "{report}");
    assert_eq!(items(&finding["minimal"]["case"]["plan"]["stalls"]).len(), 1, "{report}");
    assert!(share(&finding["reproducer"]["rate"]) >= 0.9, "{report}");
    assert!(read(&folder, "repro.cu").lines().count() < 150);

    let triage = bench.run(&format!("triage {}/dump.nvcudmp", folder.display())).exits(0).json();
    assert_eq!(triage, evidence["triage"]);
    assert!(triage["groups"].to_string().contains("phase_lap.cu"), "{triage:#}");
    let replay = bench.run("replay phase-lap --gpu 0 --trials 100").exits(1).json();
    assert!(replay["trials"] == 100 && share(&replay) >= 0.9, "{replay:#}");
}

#[test]
#[ignore = "needs a GPU"]
fn a_wrong_result_is_shrunk_and_reproduced() {
    let bench = Bench::new();
    let (folder, finding) = bench.hunt("refill-race", "wrong-result", "");
    assert!(share(&finding["reproducer"]["rate"]) >= 0.9, "{}", read(&folder, "report.md"));
    bench.run("corpus check --gpu 0").exits(1).prints("still-fails");
}

#[test]
#[ignore = "needs a Hopper GPU or newer"]
fn a_fault_is_dumped_shrunk_and_reproduced() {
    let bench = Bench::new();
    let (folder, finding) = bench.hunt("barrier-mismatch", "fault", "--max-faults 16");
    let (triage, report) = (&finding["evidence"]["triage"], read(&folder, "report.md"));
    assert!(triage["exception"].is_string() && triage["kernel"] == "barrier_mismatch", "{report}");
    assert!(share(&finding["reproducer"]["rate"]) >= 0.9, "{report}");
}

#[test]
#[ignore = "needs a Hopper GPU or newer"]
fn every_matmul_of_a_pytorch_log_replays() {
    let bench = Bench::new();
    fs::write(bench.path("calls.log"), LOG).unwrap();
    let ran = bench.run("run --gpu 0 --minutes 0.1 --seed 1 --cublaslt-log calls.log");
    // The search near these calls can meet a real bug of the library.
    assert!(matches!(ran.code, Some(0 | 1)), "{ran:?}");
    let replayed = &ran.json()["gpus"][0]["replayed"];
    let count = |field: &str| replayed[field].as_u64().unwrap();
    let ran_in_all = count("as_logged") + count("with_another_algorithm");
    assert_eq!((ran_in_all, &replayed["refused"]), (7, &json!({})), "{replayed:#}");
}
