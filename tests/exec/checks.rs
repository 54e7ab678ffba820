//! What checks a command's results, and what the verdict says that it rests on.

use serde_json::json;

use crate::common::items;
use crate::machine::{Found, Machine};

#[test]
fn a_script_that_checks_nothing_is_never_just_clean() {
    let machine = Machine::new();
    let ran = machine.exec("--runs 2", "healthy loss").exits(0);
    let ran = ran.prints("only the command's exit status checked").prints("add --same-output");
    assert!(!ran.stdout.contains("clean"), "{}", ran.stdout);
    let summary = machine.exec("--json --runs 1", "healthy loss").exits(0).json();
    assert_eq!(summary["checked_by"], json!(["exit-status", "non-finite"]));
    assert!(summary["conclusion"].to_string().contains("only the command's exit status"));
    let endless = machine.exec("--runs 1 --control-seconds 0.5", "healthy sleep=5 again");
    endless.exits(0).prints("NOTHING CHECKED THE RESULTS");
}

#[test]
fn a_nan_under_stalls_is_a_finding_and_one_in_every_control_is_named() {
    let machine = Machine::new();
    let found = machine.find("", "corrupts loss");
    assert!(found.is_minimal("wrong-result", "corrupts").file("report.md").contains("loss nan"));
    let worse = format!("replay {} --trials 3 -- ./client k.ptx always corrupts loss", found.id);
    machine.run(&worse).exits(1).prints("fails with no stalls");
    let always = machine.exec("--runs 1", "always corrupts loss").exits(0);
    always.prints("EVERY CONTROL PRINTED A NaN").prints("step 1 loss nan");
}

#[test]
fn an_infinity_that_only_a_cold_start_prints_is_no_failure() {
    let script = "[ -e warm ] || echo triton_mm inf ms; touch warm; ./client k.ptx healthy";
    let summary = Machine::new().start_script("--json --runs 2", script).finish().exits(0).json();
    assert_eq!((&summary["notes"], &summary["controls"]), (&json!([]), &json!(2)));
}

#[test]
fn a_line_that_matches_fail_on_is_a_failure() {
    let (machine, script) = (Machine::new(), "./client k.ptx corrupts; true");
    let hunt = |options| machine.start_script(options, script).finish();
    hunt("--runs 2 --fail-on mismatch").exits(0).prints("no match for --fail-on");
    let found = Found::in_summary(hunt("--json --runs 2 --fail-on wrong.results$"));
    assert!(found.is_minimal("wrong-result", "corrupts").file("report.md").contains("client: "));
    machine.run(&format!("replay {} --trials 2", found.id)).exits(1).prints("2 of 2");
    hunt("--fail-on (").exits(2).logs("--fail-on").logs("unclosed group");
}

#[test]
fn same_output_passes_times_and_rounding_and_catches_a_checksum() {
    let machine = Machine::new();
    machine.exec("--runs 3", "corrupts checksum").exits(0);
    let found = machine.find("--same-output", "corrupts checksum");
    assert!(found.is_minimal("wrong-result", "corrupts").file("report.md").contains("1234"));
    let script = "./client k.ptx healthy loss; echo pid $$";
    let ran = machine.start_script("--same-output --runs 6", script).finish().exits(0);
    ran.prints("same output as the controls but for")
        .prints("after `pid` vary between the controls");
    let ran =
        machine.start_script("--same-output --runs 1", "./client k.ptx healthy; echo wrong $$");
    ran.finish().exits(0).prints("only the command's exit status checked");
    machine.exec("--same-output --runs 1", "healthy").exits(0).prints("NO OUTPUT WAS COMPARED");
    machine.exec("--same-output --tolerance -1", "healthy").exits(2).logs("from 0 to below 1");
}

#[test]
fn a_field_that_only_later_controls_show_to_vary_leaves_no_finding() {
    let machine = Machine::new();
    let script =
        "echo >> runs; ./client k.ptx healthy checksum; echo epoch $(( $(wc -l < runs) / 5 ))";
    let ran = machine.start_script("--same-output --runs 6", script).finish().exits(0);
    ran.prints("A later control differed").prints("`epoch`");
    machine.has_no_findings();
}

#[test]
fn the_verdict_gives_the_stalled_shares_and_ranks_the_missed_kernels_by_time() {
    let machine = Machine::new();
    let pytorch = "_ZN2at6native6kernelILi4EEEvv";
    let steps =
        format!("launches=4 takes=10 healthy takes=5 {pytorch} takes=25 cudnn_sdpa takes=0 mine");
    let summary = machine.exec("--json --runs 3", &steps).exits(0).json();
    let share = |of: &str| summary["stalled_share"][of].as_f64().unwrap();
    assert!((0.2..=0.25).contains(&share("launches")), "{summary:#}");
    assert!((0.15..0.35).contains(&share("gpu_time")), "{summary:#}");
    let names: Vec<_> = items(&summary["kernels"]).iter().map(|it| &it["name"]).collect();
    assert_eq!(names, ["cudnn_sdpa", "healthy", "at::native::kernel", "mine"]);
    for (at, step) in [(0, "--cublaslt-log"), (2, "stressd nvcc"), (3, "stressd nvcc")] {
        assert!(summary["kernels"][at]["to_reach_it"].to_string().contains(step), "{summary:#}");
    }
    let text = machine.exec("--runs 1", &steps).exits(0);
    text.prints("of the GPU's time").prints("[1]  cudnn_sdpa").prints("[2]  mine");
}
