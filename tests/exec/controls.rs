//! A control that fails: whose doing that is, and how the hunt goes on.

use serde_json::json;

use crate::common::items;
use crate::machine::{Found, Machine};

/// It fails in about one run of five, whatever that run is given.
const FLAKY: &str = "echo >> runs; [ $(( $(wc -l < runs | cksum | cut -d' ' -f1) % 5 )) != 0 ]";

#[test]
fn a_part_of_stressd_that_breaks_the_command_is_left_out_and_named() {
    for (test, part) in [
        ("echo $LD_PRELOAD | grep -q stressd", "what NVRTC compiles"),
        ("[ $TRITON_PTXAS_PATH ]", "Triton's kernels are not stalled"),
        ("[ $CUDA_COREDUMP_PIPE ]", "no coredump"),
    ] {
        let machine = Machine::new();
        let script = format!("{test} && exit 7; ./client k.ptx corrupts");
        let found = Found::in_summary(machine.start_script("--json --runs 2", &script).finish());
        let notes = found.summary["notes"].to_string();
        assert!(notes.contains("stressd made the command fail") && notes.contains(part), "{notes}");
        found.is_minimal("wrong-result", "corrupts");
        machine.run(&format!("replay {} --trials 2", found.id)).exits(1).prints("2 of 2");
    }
}

#[test]
fn a_fault_that_a_part_of_stressd_causes_is_no_finding() {
    let machine = Machine::new();
    let script =
        "echo $LD_PRELOAD | grep -q stressd && bug='always faults'; ./client k.ptx $bug healthy";
    machine.start_script("--runs 1", script).finish().exits(0).prints("what NVRTC compiles");
    machine.has_no_findings();
}

#[test]
fn a_fault_that_comes_while_another_failure_is_repeated_is_a_finding() {
    // The first fails as a control, and the second under stalls.
    for (fails, faults) in [(1, 3), (3, 5)] {
        let script = format!(
            "echo >> runs; n=$(wc -l < runs); [ $n = {faults} ] && exec ./client k.ptx always faults; \
             ./client k.ptx healthy; [ $n != {fails} ]"
        );
        let summary =
            Machine::new().start_script("--json --runs 2", &script).finish().exits(1).json();
        assert!(items(&summary["findings"]).iter().any(|it| it["kind"] == "fault"), "{summary:#}");
    }
}

#[test]
fn a_race_that_only_some_untouched_runs_show_is_found() {
    let machine = Machine::new();
    machine.add_module("hidden", "untouched");
    let script = "./client k.ptx from=hidden.ptx hidden || { echo >> runs; [ $(($(wc -l < runs) % 2)) = 1 ]; }";
    let found = Found::in_summary(machine.start_script("--json --runs 40", script).finish());
    assert!(found.file("report.md").contains("sites hide that"), "{}", found.file("report.md"));
}

#[test]
fn a_command_that_the_shim_breaks_is_not_blamed() {
    let (machine, script) = (Machine::new(), "./client k.ptx healthy; [ ! $STRESSD_EXEC_SOCKET ]");
    let ran = machine.start_script("", script).finish().exits(3);
    ran.prints("stressd makes the command fail").prints("0 of 6 with stressd left out");
    let traced = machine.start("trace -- sh -c", &[script]).finish();
    traced.exits(3).logs("stressd makes the command fail");
    machine.has_no_findings();
}

#[test]
fn a_command_that_always_fails_is_refused_once_it_has_failed_with_nothing_of_stressds() {
    let machine = Machine::new();
    machine.add_module("plain", "corrupt");
    let ran = machine.exec("", "from=plain.ptx always plain").exits(3);
    ran.prints("also without stressd").prints("2 of 2 with untouched kernels");
    machine.exec("", "always corrupts").exits(3).prints("no untouched build of them");
    machine.has_no_findings();
}

#[test]
fn a_failure_that_sites_alone_bring_on_is_a_finding_in_its_kernel_and_the_hunt_goes_on() {
    let machine = Machine::new();
    for (name, effect) in [("a", "none"), ("b", "with_sites"), ("c", "none")] {
        machine.add_module(name, effect);
    }
    let steps = "hangs from=a.ptx a from=b.ptx b from=c.ptx c";
    let summary = machine.exec("--json --runs 3", steps).exits(1).json();
    let [timing, hang] = items(&summary["findings"]) else { panic!("{summary:#}") };
    assert_eq!(
        [&timing["title"], &hang["kind"]],
        ["Wrong result in b of client: exit status 1", "hang"]
    );
    let id = timing["id"].as_str().unwrap();
    let report = machine.run(&format!("report {id}")).exits(0).prints("depends on its timing");
    report.prints("rewriter is not ruled out").prints("0 of 6 with untouched kernels");
    let b = items(&summary["kernels"]).iter().find(|kernel| kernel["name"] == "b").unwrap();
    assert_eq!(
        b["not_stalled"],
        "the command fails once this kernel is instrumented, even with no stall"
    );

    let replay = || machine.run(&format!("replay {id} --trials 3"));
    replay().exits(1).prints("3 of 3");
    machine.add_module("b", "none");
    replay().exits(0).prints("0 of 3");
}

#[test]
fn a_kernel_that_fails_with_all_its_sites_is_still_stalled_at_fewer() {
    let machine = Machine::new();
    machine.add_module("dense", "with_all_sites");
    let found = machine.find("", "from=dense.ptx dense");
    let kernel = &found.summary["kernels"][0];
    assert!(kernel["sites"] == 1 && kernel["stalled_launches"].as_u64() > Some(50), "{kernel:#}");
}

#[test]
fn a_race_that_sites_hide_is_a_finding_by_the_exit_status_the_output_or_a_nan() {
    for (options, end) in [("", ""), ("--same-output", "checksum"), ("", "loss")] {
        let machine = Machine::new();
        machine.add_module("hidden", "untouched");
        let found = machine.find(options, &format!("from=hidden.ptx hidden {end}"));
        let report = found.file("report.md");
        assert!(
            report.contains("`hidden`") && report.contains("depends on its timing"),
            "{report}"
        );
        // Of two builds that each print one thing, only the user can tell which is right.
        assert!(end == "checksum" || report.contains("sites hide that"), "{report}");
        machine.run(&format!("replay {} --trials 2", found.id)).exits(1).prints("2 of 2");
    }
}

#[test]
fn a_command_that_fails_now_and_then_by_itself_is_hunted_and_leaves_no_finding() {
    for seed in 1..=3 {
        let machine = Machine::new();
        machine.write("runs", "\n".repeat(100 * seed));
        let script = format!("./client k.ptx launches=8 healthy; {FLAKY}");
        let ran = machine.start_script("--runs 25", &script).finish().exits(0);
        ran.prints("FAILS NOW AND THEN BY ITSELF").prints("runs under stalls: 25");
        machine.has_no_findings();
    }
}

#[test]
fn a_race_is_found_in_such_a_command_by_its_rate() {
    let machine = Machine::new();
    let script = format!("./client k.ptx corrupts && {{ {FLAKY}; }}");
    let found = Found::in_summary(machine.start_script("--json --runs 10", &script).finish());
    found.is_minimal("wrong-result", "corrupts");
    machine.run(&format!("replay {} --trials 10", found.id)).exits(1);
}

#[test]
fn a_command_that_starts_to_fail_by_itself_has_its_finding_taken_back() {
    let machine = Machine::new();
    // Its second run under stalls fails, and so do all from its 90th on.
    let script =
        "echo >> runs; n=$(wc -l < runs); ./client k.ptx healthy; [ $n != 4 -a $n -lt 90 ]";
    let ran = machine.start_script("--runs 30", script).finish().exits(3);
    ran.prints("fails with no stalls").logs("found: ");
    machine.has_no_findings();
}

#[test]
fn a_failure_in_a_run_that_got_no_stalls_is_no_finding() {
    let machine = Machine::new();
    // Its first run after the controls fails before it launches anything.
    let script = "echo >> runs; [ $(wc -l < runs) != 3 ] && ./client k.ptx healthy";
    machine.start_script("--runs 4", script).finish().exits(0).prints("now and then by itself");
    machine.has_no_findings();
}

#[test]
fn a_slow_start_is_waited_for_and_the_time_to_minimise_is_foretold() {
    let machine = Machine::new();
    // A third of its time is 6 s, and its first run takes longer than that to launch anything.
    let script = "[ -e warm ] || sleep 6.5; touch warm; ./client k.ptx healthy";
    let ran = machine.start_script("--json --runs 1 --minutes 0.3", script).finish().exits(0);
    assert_eq!(ran.logs("minimising a failure will take about").json()["notes"], json!([]));
}
