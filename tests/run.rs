//! `stressd run` on fake GPUs: verdicts, exit codes, signals, and workers that misbehave.

mod common;

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use common::{Ran, Running, Sandbox, Signal, items, names_in, wait_until};
use serde_json::{Value, json};

/// Starts a long run, and waits until its first GPU has answered some trials.
fn searching(sandbox: &Sandbox, options: &str) -> Running {
    let mut running = sandbox.start(&format!("run --minutes 10 --seed 1 {options}"));
    running.wait_for("a trial", |_| !sandbox.worker_events("busy").is_empty());
    running
}

fn is_alive(pid: u32) -> bool {
    let status = fs::read_to_string(Path::new("/proc").join(pid.to_string()).join("status"));
    status.is_ok_and(|status| !status.contains("zombie"))
}

#[track_caller]
fn assert_nothing_is_left(sandbox: &Sandbox) {
    assert!(!sandbox.worker_events("start").into_iter().any(is_alive));
    assert_eq!(names_in(&sandbox.path("tmp")), [""; 0]);
}

fn verdicts(summary: &Value) -> Vec<&Value> {
    items(&summary["gpus"]).iter().map(|gpu| &gpu["verdict"]).collect()
}

#[test]
fn a_healthy_gpu_is_clean_and_the_run_ends_on_time() {
    let sandbox = Sandbox::with_gpus("none");
    // Compiling is not what is timed here.
    sandbox.run("run --dry-run --workload phase-lap").exits(0);
    let summary = sandbox.run("run --json --minutes 0.1 --workload phase-lap").exits(0).json();
    assert!((3.0..20.0).contains(&summary["seconds"].as_f64().unwrap()), "{summary:#}");
    assert_eq!([&summary["interrupted"], &summary["findings"]], [&json!(false), &json!([])]);
    let [gpu] = items(&summary["gpus"]) else { panic!("{summary:#}") };
    assert_eq!([&gpu["verdict"], &gpu["skipped"]], [&json!("clean"), &json!([])]);
    assert!(gpu["uuid"].as_str().unwrap().starts_with("GPU-"));
    assert!(summary["trials"] == gpu["trials"] && gpu["trials"].as_u64() > Some(0));
    assert!(summary["launches"].as_u64() >= summary["trials"].as_u64());
    let covered = &gpu["workloads"][0];
    assert!(covered["workload"] == "phase-lap" && covered["sites_stalled"].as_u64() > Some(0));
    assert_eq!(common::names_in(&sandbox.corpus()), [".trials.json"]);
    assert_nothing_is_left(&sandbox);
}

#[test]
fn a_signal_ends_the_run_within_two_seconds_with_its_summary() {
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let seconds_to_end = || {
            let sandbox = Sandbox::with_gpus("none").with_cold_cache();
            let running = searching(&sandbox, "");
            let signalled = Instant::now();
            let ran = running.stop(signal);
            let took = signalled.elapsed();
            ran.exits(0).prints("Interrupted after").prints("): clean").prints("sites stalled");
            assert_nothing_is_left(&sandbox);
            took
        };
        // A busy machine may delay one try, but not all.
        assert!((0..4).any(|_| seconds_to_end() < Duration::from_secs(2)));
    }
}

#[test]
fn a_run_that_is_interrupted_before_any_answer_is_not_clean() {
    let sandbox = Sandbox::with_gpus("mute");
    let mut running = sandbox.start("run --json --workload phase-lap");
    running.wait_for("a worker", |_| !sandbox.worker_events("start").is_empty());
    let summary = running.stop(Signal::SIGINT).exits(3).json();
    assert_eq!(
        [&summary["interrupted"], verdicts(&summary)[0]],
        [&json!(true), &json!("not-tested")]
    );
    assert_nothing_is_left(&sandbox);
}

#[test]
fn a_finding_survives_a_signal_and_the_next_run_completes_it() {
    let sandbox = Sandbox::with_gpus("hang");
    let mut running = sandbox.start("run --json --seed 1 --workload phase-lap");
    running.wait_for_log("found: ");
    let summary = running.stop(Signal::SIGTERM).exits(1).json();
    let folder = Path::new(summary["findings"][0]["path"].as_str().unwrap());
    assert!(folder.join("dump.nvcudmp").exists() && folder.join("report.md").exists());
    assert_nothing_is_left(&sandbox);

    let cut_short = || sandbox.read(folder.join("report.md")).contains("The run ended before");
    let mut running = sandbox.start("run --seed 1 --workload phase-lap");
    running.wait_for("a complete report", |_| !cut_short());
    running.stop(Signal::SIGTERM).exits(1);
    sandbox.run(&format!("minimize {}", folder.display())).exits(1).prints("100 of 100");
    assert!(!cut_short());
}

#[test]
fn a_dump_in_progress_is_finished_before_a_signal_takes_effect() {
    let sandbox = Sandbox::with_gpus("fault");
    let hold = sandbox.write("worker/hold-dump", "");
    let mut running = sandbox.start("run --json --seed 1 --workload barrier-mismatch");
    running.wait_for("a dump", |_| !sandbox.worker_events("dumping").is_empty());
    running.signal(Signal::SIGINT);
    // Longer than a signal otherwise takes.
    std::thread::sleep(Duration::from_millis(2500));
    assert!(is_alive(running.pid()));
    fs::remove_file(hold).unwrap();
    let summary = running.finish().exits(1).json();
    let folder = Path::new(summary["findings"][0]["path"].as_str().unwrap());
    assert_eq!(sandbox.read(folder.join("dump.nvcudmp")), "not a real dump");
}

#[test]
fn a_killed_supervisor_takes_its_worker_along() {
    let sandbox = Sandbox::with_gpus("none");
    assert_eq!(searching(&sandbox, "--workload phase-lap").stop(Signal::SIGKILL).code, None);
    wait_until("the worker's end", || !sandbox.worker_events("start").into_iter().any(is_alive));
}

#[test]
fn workers_that_keep_crashing_or_babbling_are_an_error_and_no_finding() {
    for (bug, cause) in [
        ("crash", "the worker ended (exit status: 9)"),
        ("babble", "this is not the protocol"),
        ("blind", "failed its health check"),
        ("deaf", "fired, so its timing was not tested"),
    ] {
        let sandbox = Sandbox::with_gpus(bug);
        let line = "--json --workload phase-lap";
        let ran = match bug {
            "deaf" => searching(&sandbox, line).stop(Signal::SIGTERM),
            _ => sandbox.run(&format!("run {line}")),
        };
        let summary = ran.exits(4).prints(cause).json();
        assert_eq!([verdicts(&summary)[0], &summary["findings"]], [&json!("error"), &json!([])]);
        assert_nothing_is_left(&sandbox);
    }
}

#[test]
fn one_lost_worker_is_replaced() {
    let sandbox = Sandbox::with_gpus("crash-once");
    searching(&sandbox, "--workload phase-lap")
        .stop(Signal::SIGTERM)
        .exits(0)
        .logs("starting another");
    assert_eq!(sandbox.worker_events("start").len(), 2);
}

#[test]
fn a_second_worker_warms_up_the_librarys_calls_where_there_is_room_for_it() {
    for (bug, memory_mib, warms_up) in
        [("none", 2048, true), ("none", 2047, false), ("exclusive", 2048, false)]
    {
        let sandbox = Sandbox::with_gpus(bug);
        sandbox.set("gpu.memory_mib", memory_mib);
        let mut running = searching(&sandbox, "--json --workload phase-lap,cublaslt");
        running.wait_for("another worker", |_| sandbox.worker_events("busy").len() > 2);
        let summary = running.stop(Signal::SIGTERM).exits(0).json();
        let first = sandbox.worker_events("start")[0];
        let warm_ups = sandbox.worker_events("warm-up");
        assert!(warm_ups.is_empty() != warms_up && !warm_ups.contains(&first));
        let covered = items(&summary["gpus"][0]["workloads"]);
        assert!(covered.len() == 2 && !summary.to_string().contains("warmed_up"), "{summary:#}");
        assert_nothing_is_left(&sandbox);
    }
}

#[test]
fn a_gpu_that_refuses_everything_is_not_clean() {
    let sandbox = Sandbox::with_gpus("refuse");
    let summary =
        searching(&sandbox, "--json --workload phase-lap").stop(Signal::SIGTERM).exits(3).json();
    let skipped = json!([{ "workload": "phase-lap", "reason": "the GPU is out of memory" }]);
    assert_eq!(summary["gpus"][0]["skipped"], skipped);
}

#[test]
fn a_hang_with_no_fuse_is_caught_by_the_deadline_and_its_repeats_are_limited() {
    let sandbox = Sandbox::with_gpus("freeze");
    sandbox.set("hang.deadline_seconds", 0.5);
    sandbox.set("minimize.max_unfused_hangs", 5);
    let summary = sandbox.run("run --json --seed 1 --workload burst-overlap").exits(1).json();
    assert_eq!(summary["findings"][0]["kind"], "hang");
    // The fifth is spent on the timeline, which no worker runs.
    assert_eq!(sandbox.worker_events("hang").len(), 4);
    assert!(!sandbox.worker_events("dump").is_empty());
    assert_nothing_is_left(&sandbox);
}

#[test]
fn a_fault_causes_no_more_exceptions_than_its_budget() {
    let sandbox = Sandbox::with_gpus("fault");
    let ran = sandbox.run("run --seed 1 --workload barrier-mismatch --max-faults 12");
    ran.exits(1).prints("has used up `--max-faults`").prints("findings: 1");
    assert_eq!(sandbox.worker_events("fault").len(), 12);
    // The first case and the minimal one.
    assert_eq!(sandbox.worker_events("dump").len(), 2);
}

#[test]
fn a_fault_that_the_search_can_steer_around_does_not_end_its_workload() {
    let sandbox = Sandbox::with_gpus("misaligned");
    let mut running = sandbox.start("run --json --seed 1 --workload cublaslt");
    running.wait_for("a report", |_| {
        let folders = names_in(&sandbox.corpus());
        folders.iter().any(|id| sandbox.corpus().join(id).join("report.html").exists())
    });
    // Each claimed SM count has a worker of its own, and lasts for hundreds of trials.
    let busy = sandbox.worker_events("busy").len();
    running.wait_for("more of the search", |_| sandbox.worker_events("busy").len() > busy + 12);
    let summary = running.stop(Signal::SIGTERM).exits(1).prints("were left out").json();
    assert_eq!(summary["gpus"][0]["workloads"][0]["stopped_early"], false, "{summary:#}");
    assert_eq!(summary["findings"][0]["minimised"], true);
    assert!(sandbox.worker_events("fault").len() < 30);
}

#[test]
fn over_several_gpus_the_worst_verdict_decides_and_stops_no_other() {
    for (bugs, exit, expected) in [
        ("fault,crash", 4, ["findings", "error"]),
        ("refuse,fault", 1, ["not-tested", "findings"]),
        ("none,refuse", 3, ["clean", "not-tested"]),
    ] {
        let sandbox = Sandbox::with_gpus(bugs);
        let mut running = sandbox.start("run --json --seed 1 --workload barrier-mismatch");
        let lasting = bugs.matches("none").count() + bugs.matches("refuse").count();
        running.wait_for("every verdict", |running| {
            sandbox.worker_events("busy").len() >= lasting
                && (!bugs.contains("fault") || running.stderr().contains("found: "))
                && (!bugs.contains("crash") || running.stderr().contains("in a row"))
        });
        assert_eq!(verdicts(&running.stop(Signal::SIGTERM).exits(exit).json()), expected);
    }
}

#[test]
fn only_the_chosen_gpu_is_used() {
    let sandbox = Sandbox::with_gpus("crash,none");
    for choice in ["1", "gpu-00000001"] {
        fs::write(sandbox.path("worker/events"), "").unwrap();
        let running = searching(&sandbox, &format!("--json --workload phase-lap --gpu {choice}"));
        let summary = running.stop(Signal::SIGTERM).exits(0).json();
        assert!(matches!(items(&summary["gpus"]), [gpu] if gpu["index"] == 1), "{summary:#}");
    }
}

#[test]
fn logs_can_be_json_lines() {
    let sandbox = Sandbox::with_gpus("crash");
    let ran = sandbox.run("run --workload phase-lap --log-format json --log-level warn").exits(4);
    let lines = ran.stderr.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let levels: Vec<Value> = lines.map(|line| line["level"].clone()).collect();
    assert!(levels.contains(&json!("ERROR")) && !levels.contains(&json!("INFO")), "{levels:?}");
}

/// Until the search has gone on from its first finding, which must be the library's and the only one.
fn hunt_beside_the_library(bug: &str, memory_mib: u32) -> Ran {
    let sandbox = Sandbox::with_gpus(bug);
    sandbox.set("gpu.memory_mib", memory_mib);
    sandbox.set("minimize.seconds", 8);
    let mut running = searching(&sandbox, "--json --log-level debug --workload phase-lap,cublaslt");
    running.wait_for("the search", |it| it.stderr().matches("searching").count() > 1);
    let ran = running.stop(Signal::SIGTERM).exits(1);
    let summary = ran.json();
    let [found] = items(&summary["findings"]) else { panic!("{summary:#}") };
    assert!(found["minimised"] == true && found["title"].to_string().contains("cublaslt"));
    assert_nothing_is_left(&sandbox);
    ran
}

#[test]
fn the_search_goes_on_beside_the_work_on_a_library_bug_that_always_shows() {
    for (bug, memory_mib, goes_on) in
        [("library", 3072, true), ("library", 3071, false), ("half-library", 3072, false)]
    {
        let log = hunt_beside_the_library(bug, memory_mib).stderr;
        let (_, work) = log.split_once("minimising cublaslt").unwrap();
        let (work, _) = work.split_once("the minimal case fails").unwrap();
        assert_eq!(work.contains("trial workload=\"phase-lap\""), goes_on, "{bug}");
    }
}

#[test]
fn a_fault_beside_that_work_is_no_finding_unless_it_comes_again() {
    hunt_beside_the_library("crowded", 3072).prints("A case failed beside the work on a finding");
}
