//! The daemon as one user of a GPU among others.

use std::time::Duration;
use std::{env, fs, thread};

use serde_json::{Value, json};

use crate::common::wait_until;
use crate::service::{Service, finding_folders, live_workers, nvml_for, sandbox};

/// As NVML gives them in a container: no process here has them.
const OWN_WORKER: u32 = 9_000_001;
const SECOND_WORKER: u32 = 9_000_002;
const TENANT: u32 = 9_000_003;

#[test]
fn it_leaves_a_gpu_to_a_compute_process_and_not_to_its_own_worker_or_a_desktop() {
    let sandbox = sandbox("none,none", "phase-lap");
    sandbox.set("daemon.idle_seconds", 0.5);
    let nvml = nvml_for(&sandbox);
    nvml.set_processes(0, &[TENANT], &[]);
    nvml.set_processes(1, &[], &[TENANT]);
    let mut service = Service::with_nvml(&sandbox, &nvml);
    service.wait_for_state(1, "testing");
    nvml.set_processes(1, &[OWN_WORKER], &[TENANT]);
    assert!(service.wait_for_state(0, "paused").contains("another process"));
    assert_eq!(sandbox.worker_events("start").len(), 1);
    service.assert_health(503, "GPU 0 has not ended a trial yet: another process");
    assert_eq!(service.metric("stressd_problems", ""), 0.0);

    nvml.set_processes(0, &[], &[]);
    service.wait_for_more_trials(0);
    nvml.set_processes(0, &[OWN_WORKER, TENANT], &[]);
    service.wait_for_state(0, "paused");
    service.assert_health(200, "1 testing, 1 paused");
    assert_eq!(live_workers(&sandbox).len(), 1, "a paused GPU keeps no context");
    let pauses = ["gpu=\"0\"", "gpu=\"1\""].map(|gpu| service.metric("stressd_pauses_total", gpu));
    assert_eq!(pauses, [2.0, 0.0]);
    service.stop().exits(0);
}

#[test]
fn its_second_worker_is_no_tenant_and_hides_none() {
    let sandbox = sandbox("none", "phase-lap");
    sandbox.set("run.workloads", json!(["phase-lap", "cublaslt"]));
    let nvml = nvml_for(&sandbox);
    // To claim an SM count, stressd must also find the sandbox's driver.
    let libraries = env::join_paths([nvml.variables()[0].1, &sandbox.path("lib")]).unwrap();
    let mut daemon = sandbox.command("daemon");
    let mut service = Service::of(daemon.envs(nvml.variables()).env("LD_LIBRARY_PATH", libraries));
    wait_until("a second worker", || !sandbox.worker_events("warm-up").is_empty());
    nvml.set_processes(0, &[OWN_WORKER, SECOND_WORKER], &[]);
    // Longer than a tenant takes to be noticed.
    thread::sleep(Duration::from_secs(4));
    service.wait_for_more_trials(0);
    assert_eq!(service.metric("stressd_pauses_total", "gpu=\"0\""), 0.0);
    nvml.set_processes(0, &[OWN_WORKER, SECOND_WORKER, TENANT], &[]);
    service.wait_for_state(0, "paused");
    assert!(live_workers(&sandbox).is_empty());
}

#[test]
fn a_pause_does_not_make_a_failing_gpu_healthy() {
    let sandbox = sandbox("none", "phase-lap");
    let nvml = nvml_for(&sandbox);
    let mut service = Service::with_nvml(&sandbox, &nvml);
    service.wait_for_more_trials(0);
    sandbox.set_bugs("crash");
    service.wait_for_state(0, "backing-off");
    assert_eq!(service.metric("stressd_problems", ""), 1.0);
    nvml.set_temperature(0, 91);
    service.wait_for_state(0, "paused");
    service.assert_health(503, "GPU 0 has not ended a trial since it last failed");
    service.stop().exits(3);
}

#[test]
fn no_trial_gets_more_gpu_memory_than_the_cap_or_than_half_of_the_gpu() {
    let sandbox = sandbox("library", "cublaslt");
    let stored_by_a_daemon = |cap_mib: u32| {
        sandbox.set("gpu.memory_mib", cap_mib);
        let _ = fs::remove_dir_all(sandbox.corpus());
        let mut service = Service::start(&sandbox);
        service.running.wait_for_log("the new finding is in");
        service.stop();
        let path = finding_folders(&sandbox)[0].join("finding.json");
        (serde_json::from_str::<Value>(&sandbox.read(&path)).unwrap(), path)
    };
    assert_eq!(stored_by_a_daemon(60 << 10).0["device"]["memory_budget"], 40_u64 << 30);
    let (mut finding, path) = stored_by_a_daemon(1024);
    assert_eq!(finding["device"]["memory_budget"], 1 << 30);

    // Its output alone now takes 1.5 to 6 GiB, by its type.
    let params = &mut finding["minimal"]["case"]["params"];
    (params["m"], params["n"], params["batch"]) = (json!(40_000), json!(40_000), json!(1));
    fs::write(&path, finding.to_string()).unwrap();
    let replay = format!("replay {} --trials 1", path.display());
    let started = sandbox.worker_events("start");
    sandbox.run(&replay).exits(3).logs("more GPU memory than `gpu.memory_mib` allows");
    assert_eq!(sandbox.worker_events("start"), started);
    sandbox.set("gpu.memory_mib", 30 << 10);
    sandbox.run(&replay).exits(1);
}

#[test]
fn it_rests_a_hot_gpu() {
    let sandbox = sandbox("none", "phase-lap");
    let nvml = nvml_for(&sandbox);
    let mut service = Service::with_nvml(&sandbox, &nvml);
    service.wait_for_state(0, "testing");
    nvml.set_temperature(0, 91);
    assert!(service.wait_for_state(0, "paused").contains("88 °C"));
    assert!(live_workers(&sandbox).is_empty());
    nvml.set_temperature(0, 60);
    service.wait_for_more_trials(0);
}

#[test]
fn two_processes_never_share_a_gpu_and_may_share_a_corpus() {
    let sandbox = sandbox("wrong,wrong", "refill-race");
    let mut first = Service::of(&mut sandbox.command("daemon --gpu 0"));
    let status = first.wait_for("a finding", |status| status["findings"][0]["minimised"] == true);
    let id = status["findings"][0]["id"].as_str().unwrap();
    for line in ["run --gpu 0", &format!("replay {id}"), &format!("minimize {id}")] {
        sandbox.run(line).exits(3).logs("another stressd is using");
    }
    sandbox.run("daemon --gpu 1").exits(3).logs("its own --state");

    let mut second = Service::of(&mut sandbox.command("daemon --state second"));
    assert!(second.wait_for_state(0, "paused").contains("another stressd"));
    second.running.wait_for_log("found again");
    first.stop().exits(1);
    second.wait_for_more_trials(0);
    second.stop().exits(1);
    let listed = sandbox.run("corpus list --json").exits(0).json();
    assert_eq!(listed["findings"].as_array().unwrap().len(), 1);
}

#[test]
fn a_known_fault_does_not_get_a_new_budget_with_each_round() {
    let sandbox = sandbox("fault", "barrier-mismatch");
    sandbox.set("minimize.max_faults", 5);
    let mut service = Service::start(&sandbox);
    assert!(service.wait_for_state(0, "paused").contains("left out"));
    thread::sleep(Duration::from_millis(1500));
    assert!(sandbox.worker_events("fault").len() <= 5);
    let status = sandbox.run(&format!("status --listen {}", service.address));
    status.exits(1).prints("barrier-mismatch is left out: within the last hour, a finding");
}

#[test]
fn rounds_follow_each_other_with_fresh_seeds_and_keep_the_quota() {
    let sandbox = sandbox("hang", "phase-lap");
    sandbox.hunt("--seed 1").exits(1);
    let dump = finding_folders(&sandbox)[0].join("dump.nvcudmp");
    fs::write(&dump, vec![0; 2 << 20]).unwrap();
    sandbox.set_bugs("none");
    sandbox.set("quota.corpus_mib", 1);
    sandbox.set("run.minutes", json!(0.02));
    let mut service = Service::start(&sandbox);
    wait_until("the dump to go", || !dump.exists());
    let seed = service.wait_for("a round", |status| status["gpus"][0]["seed"].is_u64());
    let status =
        service.wait_for("another", |status| status["gpus"][0]["seed"] != seed["gpus"][0]["seed"]);
    assert_eq!(status["findings"][0]["minimised"], true);
}
