//! A finding of `exec` afterwards: replayed, fixed, reported, and taken to another machine.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::common::Ran;
use crate::machine::{Found, KERNELS, Machine};

fn hits_and_trials(ran: &Ran) -> Value {
    json!([ran.json()["hits"], ran.json()["trials"]])
}

#[test]
fn replay_follows_moved_lines_and_sees_a_fix() {
    let machine = Machine::new();
    let id = machine.find("", "corrupts").id;
    let replay = |options: &str| machine.run(&format!("replay {id} --trials 6 {options}"));
    assert_eq!(hits_and_trials(&replay("--json").exits(1)), json!([6, 6]));
    machine.run("corpus check").exits(1).prints(&id);

    machine.rebuild(&KERNELS.replace("\nextern", "\n// A new comment.\n\nextern"));
    assert_eq!(hits_and_trials(&replay("--json").exits(1)), json!([6, 6]));

    // The stalled line is gone, and the bug is not.
    machine
        .rebuild(&KERNELS.replace("staged[threadIdx.x] = value;", "staged[threadIdx.x] = -value;"));
    replay("").exits(1);

    machine.rebuild(&KERNELS.replace("BUG(corrupt);", "__syncthreads();"));
    replay("").exits(0).prints("0 of 6");
    machine.run("corpus check").exits(0).prints("0 of ");

    // A build with plain nvcc shows nothing, fixed or not.
    machine.write("k.ptx", "// not rewritten");
    replay("").exits(3).logs("stressd nvcc");
    fs::remove_file(machine.path("client")).unwrap();
    replay("").exits(3).logs("./client");
}

#[test]
fn a_stall_that_fails_in_two_runs_of_three_is_replaced_by_one_that_always_does() {
    let script = "echo >> runs; [ $(($(wc -l < runs) % 3)) = 0 ] && export FAKE_ENOUGH_NS=20000
        exec ./client k.ptx corrupts";
    let machine = Machine::new();
    let found =
        Found::in_summary(machine.start_script("--json --mode runs --runs 4", script).finish());
    let finding = found.is_minimal("wrong-result", "corrupts").finding();
    assert_eq!(finding["minimal"]["case"]["plan"]["stalls"][0]["ns"], 64_000);
}

#[test]
fn a_second_hunt_and_minimize_keep_to_the_one_finding() {
    let machine = Machine::new();
    let id = machine.find("", "corrupts").id;
    let again =
        Found::in_summary(machine.run("exec --json --seed 2 --runs 4 -- ./client k.ptx corrupts"));
    assert_eq!((&again.id, &again.summary["findings"][0]["new"]), (&id, &json!(false)));
    machine.run(&format!("minimize {id}")).exits(1);
    again.is_minimal("wrong-result", "corrupts");
    assert_eq!(machine.run("corpus list --json").json()["findings"].as_array().unwrap().len(), 1);
}

#[test]
fn a_finding_from_elsewhere_runs_its_command_only_when_allowed() {
    let (there, here) = (Machine::new(), Machine::new());
    let script = "touch ran; ./client k.ptx corrupts";
    let id = Found::in_summary(there.start_script("--json --runs 4", script).finish()).id;
    here.run(&format!("corpus merge {}", there.corpus().display())).exits(0);
    drop(there);

    here.run(&format!("replay {id}")).exits(3).logs("--allow-command").logs(script);
    here.run(&format!("minimize {id}")).exits(3).logs("--allow-command");
    here.run("corpus check").exits(3).prints("--allow-command");
    here.run(&format!("report {id}")).exits(0).prints(script);
    here.run(&format!("replay {id} --trials 2 -- ./client k.ptx corrupts")).exits(1);
    assert!(!here.path("ran").exists());

    here.run(&format!("replay {id} --trials 2 --allow-command")).exits(1).prints("2 of 2");
    assert!(here.path("ran").exists());
    here.run("corpus check --allow-command").exits(1);
}

#[test]
fn arguments_stay_text_in_the_command_the_reports_and_the_bundle() {
    let machine = Machine::new();
    let odd = [
        "two words",
        "it's \"so\"",
        "$(touch made) `touch made`",
        "<b>bold</b> [a](b) | ```",
        "",
        "--json",
        "é\nx",
    ];
    let script = r#"printf '[%s]' "$@" | tee arguments; ./client k.ptx corrupts"#;
    let words = [&[script, "sh"][..], &odd].concat();
    let found =
        Found::in_summary(machine.start("exec --json --seed 1 --runs 4 -- sh -c", &words).finish());
    let expected: String = odd.iter().map(|word| format!("[{word}]")).collect();
    assert_eq!(machine.read("arguments"), expected);
    assert_eq!(found.finding()["program"]["command"], json!([&["sh", "-c"][..], &words].concat()));
    let page = found.file("report.html");
    assert!(page.contains("&lt;b&gt;bold") && !page.contains("<b>bold"), "{page}");

    machine.write("arguments", "");
    machine.run(&format!("replay {} --trials 1", found.id)).exits(1);
    assert_eq!(machine.read("arguments"), expected);
    assert!(!machine.path("made").exists());

    machine.run(&format!("report {} --bundle out.tar.gz", found.id)).exits(0);
    let listed = Ran::of(Command::new("tar").arg("tzf").arg(machine.path("out.tar.gz"))).exits(0);
    listed.prints("finding.json").prints("report.md").prints("report.html");
}

#[test]
fn a_replay_that_never_reaches_the_commands_check_is_not_a_fix() {
    let machine = Machine::new();
    let id = machine.find("", "corrupts").id;
    machine.set("run.minutes", 0.02);
    let replay =
        machine.run(&format!("replay {id} --trials 2 -- ./client k.ptx corrupts sleep=60000"));
    replay.exits(3).logs("never checked its result");
}
