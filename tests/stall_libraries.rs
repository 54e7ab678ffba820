//! `stressd run --stall-libraries` on fake GPUs, whose closed kernel has six barriers.

mod common;

use common::{Ran, Sandbox, Signal, items};
use serde_json::Value;

fn sandbox(bugs: &str) -> Sandbox {
    let sandbox = Sandbox::with_gpus(bugs);
    // The fake worker never loads it.
    sandbox.install_sanitizer_api(&sandbox.path("lib/libcuda.so.1"));
    sandbox
}

/// Until its worker has answered some trials.
fn search(sandbox: &Sandbox, options: &str) -> Ran {
    let mut running = sandbox.start(&format!("run --json --seed 1 {options}"));
    running.wait_for("a trial", |_| !sandbox.worker_events("busy").is_empty());
    running.stop(Signal::SIGTERM)
}

fn finding_of(sandbox: &Sandbox, ran: Ran) -> (Value, String) {
    let summary = ran.exits(1).json();
    let [found] = items(&summary["findings"]) else { panic!("{summary:#}") };
    let file = |name| sandbox.read(format!("{}/{name}", found["path"].as_str().unwrap()));
    (serde_json::from_str(&file("finding.json")).unwrap(), file("report.md"))
}

#[test]
fn only_the_library_is_searched_and_its_sites_are_stalled() {
    let summary = search(&sandbox("none"), "--stall-libraries").exits(0).json();
    let [covered] = items(&summary["gpus"][0]["workloads"]) else { panic!("{summary:#}") };
    assert!(covered["workload"] == "cublaslt" && covered["stalled_launches"].as_u64() > Some(0));
    assert!(covered["sites"] == 6 && covered["sites_stalled"] == 6, "{covered:#}");
}

#[test]
fn a_failure_that_needs_a_stall_is_found_only_with_the_flag_and_is_minimised_and_replayed() {
    let sandbox = sandbox("wrong");
    search(&sandbox, "--workload cublaslt").exits(0);
    let (finding, report) = finding_of(&sandbox, sandbox.hunt("--stall-libraries --seed 1"));
    let [stall] = items(&finding["minimal"]["case"]["plan"]["stalls"]) else { panic!("{report}") };
    assert!(stall["warps"] == 1 << 3 && stall["site"]["offset"] == 32, "{stall:#}");
    assert_eq!(finding["needs"][0], "closed-stall", "it is not taken for a known bug");
    assert!(report.contains("-DCALLS repro.cu -o calls.cubin && nvcc "), "{report}");
    let id = &sandbox.run("corpus list --json").json()["findings"][0]["id"];
    let replay = format!("replay {} --trials 3", id.as_str().unwrap());
    sandbox.run(&replay).exits(1);
    sandbox.set_bugs("none");
    sandbox.run(&replay).exits(0);
    sandbox.set_bugs("unpatchable");
    sandbox.run(&replay).exits(3);
}

#[test]
fn a_fault_that_needs_no_stall_is_repeated_without_the_api_for_its_dump() {
    let sandbox = sandbox("fault");
    let (finding, report) =
        finding_of(&sandbox, sandbox.hunt("--stall-libraries --seed 1 --max-faults 6"));
    assert!(items(&finding["first"]["case"]["plan"]["stalls"]).is_empty(), "{report}");
    assert!(!sandbox.worker_events("dump").is_empty() && !report.contains("Sanitizer"), "{report}");
}

#[test]
fn without_a_working_api_the_search_goes_on_and_nothing_is_clean_or_blamed() {
    for (sandbox, why) in [
        (Sandbox::with_gpus("none"), "found no Sanitizer API"),
        (sandbox("unpatchable"), "it does not support this GPU"),
        (sandbox("mispatched"), "passes without that API"),
    ] {
        let summary = search(&sandbox, "--stall-libraries").exits(3).json();
        let gpu = &summary["gpus"][0];
        assert!(gpu["error"].as_str().unwrap().contains(why), "{summary:#}");
        assert!(gpu["workloads"][0]["launches"].as_u64() > Some(0), "{summary:#}");
        assert!(items(&summary["findings"]).is_empty(), "{summary:#}");
    }
}

#[test]
fn a_planted_hang_is_not_run_with_no_fuse() {
    let ran =
        sandbox("none").run("run --json --minutes 0.03 --stall-libraries --workload phase-lap");
    let summary = ran.exits(3).json();
    assert!(summary["trials"] == 0 && summary.to_string().contains("no fuse"), "{summary:#}");
}

#[test]
fn the_daemon_gives_it_the_rounds_that_its_config_asks_for() {
    let sandbox = sandbox("wrong");
    sandbox.set("run.workloads", "['cublaslt']");
    sandbox.set("run.minutes", 0.02);
    sandbox.set("daemon.stall_libraries_every", 2);
    let mut daemon = sandbox.start("daemon --listen 127.0.0.1:0");
    daemon.wait_for_log("found: ");
    let log = daemon.stop(Signal::SIGTERM).stderr;
    let rounds = log.split("found: ").next().unwrap().matches("starting a round").count();
    assert!(rounds >= 2 && rounds.is_multiple_of(2), "{log}");
}
