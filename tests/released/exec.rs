//! A finding and a program of release 0.1.0, which named a multi-line `asm` by another line.

use std::fs;

use serde_json::json;

use crate::common::repository;
use crate::machine::Machine;

const ID: &str = "hangs-of-client-hang-20b3a262";

fn released(name: &str) -> String {
    fs::read_to_string(repository("tests/fixtures/releases/0.1.0/exec").join(name)).unwrap()
}

#[test]
fn its_finding_fails_again_in_its_own_build_and_in_a_new_one() {
    let machine = Machine::new();
    machine.write(&format!("corpus/{ID}/finding.json"), released("finding.json"));
    machine.run(&format!("report {ID}")).exits(0).prints("kernels.cu:16");
    let fails_with_its_own_stall = || {
        let replay = format!("replay {ID} --trials 2 --json -- ./client k.ptx hangs");
        let replay = machine.run(&replay).exits(1).json();
        let seen = ["hits", "trials", "other_failures", "note"].map(|field| &replay[field]);
        assert_eq!(json!(seen), json!([2, 2, 0, null]));
    };
    machine.write("k.ptx", released("k.ptx"));
    fails_with_its_own_stall();
    machine.rebuild(&released("kernels.cu"));
    fails_with_its_own_stall();
    machine.rebuild(&format!("\n\n{}", released("kernels.cu")));
    fails_with_its_own_stall();
}

#[test]
fn a_new_finding_names_the_call_of_the_wait_and_the_start_of_the_asm() {
    let machine = Machine::new();
    machine.rebuild(&released("kernels.cu"));
    let found = machine.find("", "hangs");
    let title = &found.summary["findings"][0]["title"];
    assert_eq!(title, "Hang in hangs of client at while (!has_ended(barrier)) {}");
    assert!(found.file("report.md").contains("kernels.cu:14 ("), "{}", found.file("report.md"));
}
