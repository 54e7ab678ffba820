//! The command's children are followed, and none of them is left running.

use std::fs;

use crate::common::{Running, Signal, names_in, wait_until};
use crate::machine::{Found, Machine};

/// A plain child, and one that leaves its session, is orphaned and ignores polite signals.
const CHILDREN: &str = "sleep 300 & echo $! >> pids
    (trap '' TERM INT HUP; setsid sleep 300 >/dev/null 2>&1 & echo $! >> pids)
    echo $$ >> pids";

/// Those that the scripts noted.
fn alive(machine: &Machine) -> Vec<String> {
    let runs = |pid: &&str| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat"));
        stat.is_ok_and(|stat| !stat.contains(") Z "))
    };
    machine.read("pids").lines().filter(runs).map(Into::into).collect()
}

/// Returns once a server has launched kernels under stalls, in the run after its control.
fn serving(machine: &Machine) -> Running {
    let script = format!(
        "{CHILDREN}; ./client k.ptx healthy; echo $$ >> served; exec ./client k.ptx healthy sleep=5 again"
    );
    ["served", "pids"].iter().for_each(|file| drop(machine.write(file, "")));
    let mut running = machine.start_script("--json --control-seconds 0.5", &script);
    running.wait_for_log("under stalls");
    // The control has gone by now, so a live process that has served is of the stalled run.
    running.wait_for("a stalled run", |_| {
        let alive = alive(machine);
        alive.len() == 3 && machine.read("served").lines().any(|pid| alive.contains(&pid.into()))
    });
    running
}

#[test]
fn nothing_is_left_after_a_normal_end() {
    let machine = Machine::new();
    let script = format!("{CHILDREN}; ./client k.ptx healthy");
    machine.start_script("--runs 2", &script).finish().exits(0);
    assert_eq!(machine.read("pids").lines().count(), 4 * 3);
    assert_eq!((alive(&machine), names_in(&machine.path("tmp"))), (vec![], vec![]));
}

#[test]
fn ctrl_c_ends_a_server_with_a_summary_and_leaves_nothing() {
    let machine = Machine::new();
    let summary = serving(&machine).stop(Signal::SIGINT).exits(0).json();
    assert!(summary["interrupted"] == true && summary["stalled_launches"].as_u64() > Some(0));
    assert_eq!((alive(&machine), names_in(&machine.path("tmp"))), (vec![], vec![]));
}

#[test]
fn nothing_outlives_a_killed_stressd() {
    let machine = Machine::new();
    assert_eq!(serving(&machine).stop(Signal::SIGKILL).code, None);
    wait_until("the command's end", || alive(&machine).is_empty());
}

#[test]
fn a_bug_in_one_of_several_children_is_found() {
    let script = "./client k.ptx healthy & ./client k.ptx corrupts; code=$?; wait; exit $code";
    let machine = Machine::new();
    let found = Found::in_summary(machine.start_script("--json --runs 3", script).finish());
    found.is_minimal("wrong-result", "corrupts");
}

#[test]
fn a_signal_to_the_keeper_leaves_nothing_either() {
    let machine = Machine::new();
    let script = format!("{CHILDREN}; ./client k.ptx healthy sleep=200; kill $PPID");
    machine.start_script("--runs 1", &script).finish().exits(0);
    assert!(alive(&machine).is_empty());
}

#[test]
#[cfg_attr(not(feature = "system-tools"), ignore = "needs ctest")]
fn a_bug_is_found_in_a_test_that_ctest_starts() {
    let machine = Machine::new();
    machine.write("build/CTestTestfile.cmake", "add_test(kernel ../client ../k.ptx corrupts)\n");
    let hunt = machine.run("exec --json --seed 1 --runs 4 -- ctest --test-dir build");
    let found = Found::in_summary(hunt);
    assert!(machine.read(found.folder.join("report.md")).contains("corrupts"));
}
