//! A finding whose minimising did not come to its end.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::machine::{Found, Machine};

/// It hangs on in its run of this number, while the file `pause` is there.
fn script(pausing_run: u32, test: &str) -> String {
    format!(
        "echo >> runs; [ -e pause -a $(wc -l < runs) = {pausing_run} ] && touch paused && sleep 300; \
         ./client k.ptx healthy corrupts || {{ echo FAILED {test}; exit 1; }}"
    )
}

fn interrupted(machine: &Machine, script: &str) -> Found {
    machine.write("pause", "");
    machine.write("runs", "");
    let mut running = machine.start_script("--json", script);
    running.wait_for("the run that pauses", |_| machine.path("paused").exists());
    let found = Found::in_summary(running.stop(Signal::SIGINT));
    ["pause", "paused"].iter().for_each(|name| std::fs::remove_file(machine.path(name)).unwrap());
    found
}

#[test]
fn it_says_what_is_known_and_replays_the_plan_that_failed() {
    let machine = Machine::new();
    // Two controls, the first hit, and a control.
    let found = interrupted(&machine, &script(5, "test_a"));
    let (report, leads) =
        (found.file("report.md"), found.summary["findings"][0]["leads"].to_string());
    for part in [
        "1 of 1 runs under stalls",
        "0 of 3 with no stall",
        "`corrupts`",
        "`healthy`",
        "FAILED test_a",
    ] {
        assert!(report.contains(part) && leads.contains(part), "{part} in {leads} and {report}");
    }
    assert!(!report.contains("suspect the card"), "{report}");
    let replay = machine.run(&format!("replay {} --trials 3", found.id)).exits(1);
    replay.prints("3 of 3").prints("all the stalls of one that failed");
    assert_ne!(interrupted(&machine, &script(5, "test_b")).id, found.id);

    let plan = format!("{}/plan.json", found.folder.display());
    machine.write(&plan, format!("\u{feff}{}\r\n", machine.read(&plan)));
    machine.run(&format!("replay {} --trials 1", found.id)).exits(1);
    machine.write(&plan, "{");
    machine.run(&format!("replay {}", found.id)).exits(3).logs("plan.json").logs("damaged");
}

#[test]
fn it_names_the_kernel_that_it_was_narrowed_to_and_never_replaces_a_complete_one() {
    let (machine, script) = (Machine::new(), script(8, "test_a"));
    let early = interrupted(&machine, &script);
    let report = early.file("report.md");
    assert!(report.contains("Still suspected: the kernel `corrupts`"), "{report}");
    assert!(!report.contains("een once") && early.finding()["minimal"].is_null(), "{report}");

    let whole = Found::in_summary(machine.start_script("--json --runs 2", &script).finish());
    let minimal = whole.is_minimal("wrong-result", "corrupts").finding()["minimal"].clone();
    assert!(whole.id == early.id && !whole.folder.join("plan.json").exists());
    // Cut short before it has one stall, and then after.
    for pausing_run in [8, 15] {
        let again = interrupted(&machine, &self::script(pausing_run, "test_a"));
        assert_eq!(json!([again.id, again.finding()["minimal"]]), json!([whole.id, minimal]));
    }
}
