//! `selftest` and `bench` on fake GPUs: above all, that neither passes without having seen it.

mod common;

use common::{Sandbox, Signal, items};

const PHASE_LAP: &str = "selftest --seed 1 --specimen phase-lap";

#[test]
fn a_specimen_that_is_found_and_a_clean_twin_pass() {
    let sandbox = Sandbox::with_gpus("specimen");
    let proof = sandbox.run(&format!("{PHASE_LAP} --json")).exits(0).json();
    let [row] = items(&proof["specimens"]) else { panic!("{proof:#}") };
    assert_eq!([&row["kind"], &row["twin"]], ["hang", "clean"]);
    assert_eq!([&row["unstalled"]["hits"], &row["unstalled"]["trials"]], [0, 100]);
    assert!(proof["findings"][0]["path"].as_str().unwrap().contains(".selftest"));
    assert!(items(&sandbox.run("corpus list --json").json()["findings"]).is_empty());
}

#[test]
fn a_flagged_twin_fails() {
    Sandbox::with_gpus("wrong").run(PHASE_LAP).exits(4).prints("FLAGGED");
}

#[test]
fn a_wait_that_is_only_slow_is_neither_a_hit_nor_the_end_of_the_search() {
    let proof = Sandbox::with_gpus("slow").run(&format!("{PHASE_LAP} --json")).exits(4).json();
    let row = &proof["specimens"][0];
    assert!(row["found"] == false && row["seconds"].as_f64() >= Some(20.0), "{row:#}");
}

#[test]
fn a_fault_is_provoked_only_if_asked_for() {
    let sandbox = Sandbox::with_gpus("fault");
    sandbox.run("selftest --specimen barrier-mismatch").exits(3).prints("--faults");
    assert!(sandbox.worker_events("fault").is_empty());
    sandbox.run("selftest --specimen gemm").exits(2).logs("phase-lap");
}

#[test]
fn bench_gives_no_count_of_false_alarms_for_launches_that_did_not_run() {
    let sandbox = Sandbox::with_gpus("deaf");
    let mut running = sandbox.start("bench --only false-alarms --json");
    running.wait_for_log("searching");
    let measured = running.stop(Signal::SIGINT).exits(3).json();
    assert!(items(&measured["figures"]).is_empty(), "{measured:#}");
}

#[test]
fn bench_takes_up_every_group_and_names_those_that_a_signal_left() {
    let sandbox = Sandbox::with_gpus("specimen");
    let mut running = sandbox.start("bench --json");
    running.wait_for_log("measuring specimens");
    let measured = running.stop(Signal::SIGINT).exits(3).json();
    assert_eq!(measured["figures"][0]["group"], "calibration", "{measured:#}");
    assert_eq!(items(&measured["not_measured"]).len(), 11, "{measured:#}");
}

#[test]
fn bench_puts_each_figure_beside_its_baseline() {
    let measured =
        Sandbox::with_gpus("none").run("bench --only launch-rate --json").exits(0).json();
    let beside = items(&measured["figures"]).iter().map(|figure| &figure["baselines"][0]["name"]);
    assert!(beside.eq(&["a bare launch loop"; 2]), "{measured:#}");
}

#[test]
fn bench_sets_the_specimens_against_plain_repetition_and_names_a_tool_that_did_not_run() {
    let line = "bench --json --seed 1 --faults --only specimens --specimen phase-lap";
    let measured = Sandbox::with_gpus("specimen").run(line).exits(0).json();
    let found = &measured["figures"][0];
    let [plain] = items(&found["baselines"]) else { panic!("{measured:#}") };
    assert!(found["value"] == 1.0 && plain["value"] == 0.0, "{found:#}");
    assert!(found["notes"].to_string().contains("racecheck was not run"), "{found:#}");
}

#[test]
fn a_default_run_is_no_pass_with_an_alarm_or_with_no_launch() {
    let sandboxes = ["wrong", "refuse"].map(Sandbox::with_gpus);
    let [alarmed, idle] =
        sandboxes.each_ref().map(|it| it.start("bench --seed 1 --only default-run --json"));
    let measured = idle.finish().exits(3).json();
    assert!(items(&measured["figures"]).is_empty(), "{measured:#}");
    assert_eq!(measured["not_measured"][0]["reason"], "no launch ran");
    alarmed.finish().exits(1).prints("in the correct workloads").prints("Wrong result in");
}
