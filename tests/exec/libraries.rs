//! `exec --stall-libraries`, on the fake Sanitizer API of `tests/fixtures/exec/sanitizer.c`.

use serde_json::Value;

use crate::common::items;
use crate::machine::Machine;

const OPTIONS: &str = "--json --mode runs --runs 3 --stall-libraries";

fn machine(manner: &str) -> Machine {
    let mut machine = Machine::new();
    machine.install_sanitizer_api(&machine.path("lib/libcuda.so.1"));
    machine.variables.push(("FAKE_SANITIZER", manner.into()));
    machine
}

fn row<'a>(summary: &'a Value, symbol: &str) -> &'a Value {
    items(&summary["kernels"]).iter().find(|kernel| kernel["symbol"] == symbol).unwrap()
}

#[test]
fn a_closed_kernel_is_stalled_only_when_that_is_asked_for() {
    let (machine, steps) = (machine(""), "launches=1500 nvjet_sound unknown");
    let summary = machine.exec(OPTIONS, steps).exits(0).json();
    let closed = row(&summary, "nvjet_sound");
    assert!(closed["sites"] == 6 && closed["sites_stalled"] == 6, "{summary:#}");
    assert!(closed["stalled_launches"].as_u64() > Some(2000), "{summary:#}");
    assert_eq!(row(&summary, "unknown")["stalled_launches"], 0);
    let summary = machine.exec("--json --mode runs --runs 1", steps).exits(3).json();
    assert_eq!(row(&summary, "nvjet_sound")["stalled_launches"], 0);
}

#[test]
fn a_race_in_a_closed_kernel_is_minimised_and_replayed() {
    let machine = machine("");
    let found = machine.find("--stall-libraries", "launches=40 nvjet_sound nvjet_racy");
    let (finding, report) = (found.finding(), found.file("report.md"));
    let [stall] = items(&finding["minimal"]["case"]["plan"]["stalls"]) else { panic!("{report}") };
    assert!(stall["warps"] == 1 << 2 && stall["site"]["function"] == "nvjet_racy", "{stall:#}");
    assert!(report.contains("`barrier` at offset 0x20 of nvjet_racy"), "{report}");
    assert!(report.contains("was stalled as a closed kernel"), "{report}");
    machine.run(&format!("replay {} --trials 2", found.id)).exits(1);
}

#[test]
fn a_fault_under_a_closed_kernels_stall_says_why_it_has_no_dump() {
    let machine = machine("");
    let found = machine.find("--stall-libraries", "launches=40 nvjet_faulty");
    let report = found.file("report.md");
    assert!(report.contains("writes none while NVIDIA's Sanitizer API is in use"), "{report}");
}

#[test]
fn a_fault_in_an_open_kernel_is_repeated_without_the_api_for_its_dump() {
    let machine = machine("");
    machine.add_module("open", "fault");
    let found =
        machine.find("--mode runs --stall-libraries", "launches=40 nvjet_sound from=open.ptx open");
    assert!(found.folder.join("dump.nvcudmp").exists(), "{}", found.file("report.md"));
}

#[test]
fn without_a_working_api_the_rest_is_tested_and_nothing_is_clean_or_blamed() {
    for (machine, why) in [
        (Machine::new(), "found no Sanitizer API"),
        (machine("refuses"), "refused sanitizerAddPatchesFromFile"),
        (machine("corrupts"), "may be the API's doing"),
    ] {
        machine.add_module("open", "none");
        let summary =
            machine.exec(OPTIONS, "launches=40 nvjet_sound from=open.ptx open").exits(3).json();
        let text = summary.to_string();
        assert!(
            text.contains("NO LIBRARY'S KERNEL WAS STALLED") && text.contains(why),
            "{summary:#}"
        );
        assert!(row(&summary, "open")["stalled_launches"].as_u64() > Some(0), "{summary:#}");
        machine.has_no_findings();
    }
}
