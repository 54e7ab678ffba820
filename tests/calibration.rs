//! Calibration on fake GPUs: when it is measured, and where its figures go.

mod common;

use std::fs;

use common::{Sandbox, items};
use serde_json::Value;

#[test]
fn it_is_measured_once_and_again_for_a_damaged_file_or_another_driver() {
    let sandbox = Sandbox::with_gpus("none");
    // It takes the GPU, and runs nothing.
    let measurements = || {
        sandbox.run("selftest --specimen barrier-mismatch").exits(3);
        sandbox.worker_events("calibrate").len()
    };
    assert_eq!([measurements(), measurements()], [1, 1]);
    let file = format!("cache/stressd/calibration-{}.json", sandbox.gpu_uuids()[0]);
    let good = sandbox.read(&file);
    let others = [
        good[..good.len() / 2].to_owned(),
        good.replace("CUDA 13.0", "CUDA 12.8"),
        good.replace(r#""version":1"#, r#""version":0"#),
        good.replace(r#""timer_step_ns":32"#, r#""timer_step_ns":0"#),
    ];
    for (before, other) in (1..).zip(others) {
        sandbox.write(&file, other);
        assert_eq!((measurements(), sandbox.read(&file)), (before + 1, good.clone()));
    }
}

#[test]
fn bench_measures_afresh() {
    let sandbox = Sandbox::with_gpus("none");
    let limits = || {
        let measured = sandbox.run("bench --only calibration --json").exits(0).json();
        let [.., stall, beat] = items(&measured["figures"]) else { panic!("{measured:#}") };
        [stall, beat].map(|figure| figure["value"].as_f64().unwrap())
    };
    assert_eq!(limits(), [100.0, 1000.0]);
    sandbox.write("worker/timer-step", "1024");
    assert_eq!(limits(), [400.0, 2000.0]);
}

#[test]
fn a_coarse_timer_sets_the_limits_of_every_trial_and_is_recorded_with_a_finding() {
    let sandbox = Sandbox::with_gpus("hang");
    sandbox.write("worker/timer-step", "1024");
    let summary = sandbox.hunt("--seed 1 --workload phase-lap").exits(1).json();
    let folder = sandbox.path(summary["findings"][0]["path"].as_str().unwrap());
    let finding: Value = serde_json::from_str(&sandbox.read(folder.join("finding.json"))).unwrap();
    assert_eq!(finding["device"]["calibration"]["timer_step_ns"], 1024);
    assert!(sandbox.read(folder.join("report.md")).contains("shortest stall 400 ns"));
    assert!(sandbox.worker_events("too-fine").is_empty());
}

#[test]
fn a_gpu_that_cannot_be_calibrated_is_tested_all_the_same() {
    let sandbox = Sandbox::with_gpus("specimen");
    sandbox.write("worker/timer-step", "0");
    sandbox.run("selftest --seed 1 --specimen phase-lap").exits(0).logs("cannot calibrate");
    sandbox.run("bench --only calibration").exits(4).prints("make no sense");
    let file = format!("cache/stressd/calibration-{}.json", sandbox.gpu_uuids()[0]);
    assert!(!fs::exists(sandbox.path(&file)).unwrap());
}
