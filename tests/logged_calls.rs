//! `run --cublaslt-log` on fake GPUs: the answer about the log's own calls, and what stands apart.

mod common;

use std::fs;

use common::{Ran, Sandbox, Signal, items, repository};
use serde_json::{Value, json};

/// Seven calls, of which the first three split K. The third, fourth and sixth have algorithm 66.
fn sample() -> String {
    fs::read_to_string(repository("tests/fixtures/cublaslt/pytorch-h200-13.1.log")).unwrap()
}

fn with_log(bugs: &str, log: &str) -> Sandbox {
    let sandbox = Sandbox::with_gpus(bugs);
    sandbox.write("calls.log", log);
    sandbox
}

/// Until each GPU has answered some dozens of trials.
fn replay(sandbox: &Sandbox, options: &str) -> Ran {
    sandbox.write("worker/events", "");
    let gpus = sandbox.gpu_uuids().len();
    let mut running = sandbox.start(&format!("run --seed 1 --cublaslt-log calls.log {options}"));
    running.wait_for("trials", |_| sandbox.worker_events("busy").len() >= gpus);
    running.stop(Signal::SIGTERM)
}

/// Until a finding has had more hits than a few episodes give.
fn replay_past_a_finding(sandbox: &Sandbox, options: &str) -> Ran {
    let hits = || {
        let listed = sandbox.run("corpus list --json").json();
        items(&listed["findings"]).iter().filter_map(|found| found["hits"].as_u64()).sum::<u64>()
    };
    let before = hits();
    let mut running = sandbox.start(&format!("run --seed 1 --cublaslt-log calls.log {options}"));
    running.wait_for("more hits", |_| hits() > before + 40);
    running.stop(Signal::SIGTERM)
}

#[track_caller]
fn begins(ran: Ran, headline: &str) -> Ran {
    assert_eq!(ran.stdout.lines().next(), Some(headline), "{}", ran.stdout);
    ran
}

fn exceptions(summary: &Value) -> Value {
    let each = items(&summary["your_calls"]["exceptions"]).iter();
    each.map(|call| json!([call["number"], call["status"]])).collect()
}

#[test]
fn calls_that_pass_with_their_algorithms_are_the_first_line() {
    let sandbox = with_log("none", &sample().repeat(2));
    begins(replay(&sandbox, "").exits(0), "Your 14 calls: passed");
    let summary = replay(&sandbox, "--json").exits(0).json();
    assert_eq!([&summary["calls"], &summary["gpus"][0]["replayed"]["as_logged"]], [14, 7]);
    let answer = json!({
        "verdict": "passed", "passed": 14, "passed_with_another_algorithm": 0, "failed": 0,
        "passed_against_a_control": 0,
        "not_run": 0, "skipped": 0, "exceptions": [], "other_failures": [],
    });
    assert_eq!(summary["your_calls"], answer);
}

#[test]
fn calls_that_fail_on_one_gpu_are_named_with_their_finding() {
    let sandbox = with_log("none,library", &sample());
    let summary = replay_past_a_finding(&sandbox, "--json --logged-only").exits(1).json();
    let (answer, id) = (&summary["your_calls"], &summary["findings"][0]["id"]);
    assert_eq!(exceptions(&summary), json!([[1, "failed"], [2, "failed"], [3, "failed"]]));
    assert_eq!([&answer["verdict"], &answer["other_failures"]], [&json!("failed"), &json!([])]);
    let first = &answer["exceptions"][0];
    assert_eq!([&first["finding"], &first["gpus"]], [id, &json!([1])]);
    assert_eq!(first["params"]["k"], 2816);

    sandbox.set_bugs("library");
    begins(replay(&sandbox, "").exits(1), "Your 7 calls: 3 FAILED, 4 passed")
        .prints("Call 1 FAILED on GPU 0: in ")
        .prints("k=2816")
        .prints(&format!("See {}", id.as_str().unwrap()));
}

#[test]
fn failures_of_nearby_calls_and_claimed_sm_counts_stand_apart_and_logged_only_has_none() {
    for (bug, seen_in, words) in [
        ("odd-n", "nearby-call", "Failures in nearby calls"),
        ("claimed", "claimed-sms", "Failures of your calls under a lower claimed SM count"),
    ] {
        let sandbox = with_log(bug, &sample());
        let summary = replay_past_a_finding(&sandbox, "--json").exits(1).json();
        let (answer, apart) = (&summary["your_calls"], &summary["your_calls"]["other_failures"][0]);
        assert_eq!([&answer["verdict"], &apart["seen_in"]], ["passed", seen_in], "{summary:#}");
        assert_eq!(apart["finding"], summary["findings"][0]["id"]);

        begins(replay_past_a_finding(&sandbox, "").exits(1), "Your 7 calls: passed").prints(words);

        sandbox.run("run --minutes 0.05 --cublaslt-log calls.log --logged-only").exits(0);
    }
    Sandbox::new().run("run --logged-only").exits(2).logs("--cublaslt-log");
}

#[test]
fn a_skipped_call_has_not_passed() {
    let sandbox = with_log("none", &sample().replace("EPILOGUE_BIAS", "EPILOGUE_SWISH"));
    let summary = replay(&sandbox, "--json").exits(0).json();
    let skipped = summary["skipped"].as_u64().unwrap();
    assert!(skipped > 0 && summary["your_calls"]["verdict"] == "incomplete", "{summary:#}");
    let headline = format!("Your 7 calls: {skipped} SKIPPED, {} passed", 7 - skipped);
    begins(replay(&sandbox, ""), &headline).prints("EPILOGUE_SWISH");
}

#[test]
fn the_answer_says_how_many_calls_had_no_exact_reference() {
    let sandbox = with_log("none", &sample().replace("EPILOGUE_BIAS", "EPILOGUE_GELU_BIAS"));
    begins(replay(&sandbox, "--logged-only").exits(0), "Your 7 calls: passed")
        .prints("In 2 of those that passed, an output has no exact reference");
}

#[test]
fn a_call_that_one_gpu_did_not_run_has_not_passed() {
    let sandbox = with_log("none,refuse", &sample());
    begins(replay(&sandbox, "--logged-only").exits(3), "Your 7 calls: NOT RUN")
        .prints("Call 7 was not run on GPU 1: the GPU is out of memory");
}

#[test]
fn another_algorithm_stands_in_for_a_refused_or_unknown_one_but_not_for_one_that_errs() {
    let sandbox = with_log("picky", &sample().replace("STAGES_128x6", "STAGES_7x7"));
    begins(
        replay(&sandbox, "").exits(0),
        "Your 7 calls: 4 passed with another algorithm, 3 passed",
    )
    .prints("Call 3 passed on GPU 0: this library refuses the logged algorithm")
    .prints("Call 7 passed on GPU 0: this stressd does not know the logged algorithm")
    .prints("3 replayed as logged, 4 with another algorithm");

    let ran = replay(&with_log("failing", &sample()), "--json").prints("EXECUTION_FAILED");
    assert_eq!(exceptions(&ran.json()), json!([[3, "not-run"], [4, "not-run"], [6, "not-run"]]));
    assert_eq!(ran.json()["your_calls"]["verdict"], "incomplete");
}

/// Calls that differ only in their workspace.
fn many_calls(count: usize, edit: fn(&str) -> String) -> String {
    let call = edit(sample().lines().find(|line| line.contains("[Trace]")).unwrap());
    (0..count).map(|index| call.replace("=491520", &format!("={index}")) + "\n").collect()
}

#[test]
fn a_log_whose_calls_were_not_all_reached_is_not_clean() {
    let ran = replay(&with_log("none", &many_calls(5000, str::to_owned)), "");
    let ran = ran.exits(3).prints("of the logged calls").prints("--json lists");
    assert!(ran.stdout.lines().next().unwrap().contains(" NOT RUN, "), "{}", ran.stdout);
}

#[test]
fn calls_that_all_fault_cause_no_more_exceptions_than_the_budget() {
    let sandbox = with_log("fault", &many_calls(40, |call| call.replace("2816", "2817")));
    let ran = sandbox.run("run --cublaslt-log calls.log --max-faults 6");
    ran.exits(1).prints(" NOT RUN").prints("give it more --max-faults");
    assert_eq!(sandbox.worker_events("fault").len(), 6);
}
