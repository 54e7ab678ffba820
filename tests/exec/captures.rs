//! `capture`, `run --captures` and `exec --mode`. The fake worker acts for the replays.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::common::{Ran, Running, STRESSD, Signal, items, repository, tool, wait_until};
use crate::machine::{Found, KERNELS, Machine};

const CAPTURE: &str = "capture --json --out captures -- ./client k.ptx";
const RUN: &str = "run --json --seed 1 --minutes 0.05 --captures captures";
const SCATTER: &str = "extern \"C\" __global__ void scatter(int* to, const int* at, const int* from) {\n  int place = at[threadIdx.x];\n  int value = from[threadIdx.x];\n  to[place] = value;\n}\n";

fn only_capture(machine: &Machine) -> (std::path::PathBuf, Value) {
    let files = fs::read_dir(machine.path("captures")).unwrap().flatten().map(|it| it.path());
    let [file] = &Vec::from_iter(files.filter(|it| it.is_file()))[..] else { panic!() };
    (file.clone(), serde_json::from_slice(&fs::read(file).unwrap()).unwrap())
}

fn start_daemon(machine: &Machine) -> Running {
    machine.set("run.captures", json!(machine.path("captures")));
    machine.set("daemon.listen", json!("127.0.0.1:0"));
    machine.set("daemon.state", json!(machine.path("state")));
    machine.start("daemon", &[])
}

#[test]
fn each_kernel_is_captured_once_with_its_memory_or_is_named_with_the_reason() {
    let machine = Machine::new();
    let result = machine
        .run(&format!("{CAPTURE} launches=5 always corrupts cudnn_sdpa checksum"))
        .exits(0)
        .json();
    let [corrupts, closed] = items(&result["kernels"]) else { panic!("{result:#}") };
    assert!(items(&corrupts["captures"]).len() == 1 && corrupts["not_captured"].is_null());
    assert!(closed["not_captured"].to_string().contains("closed libraries"), "{closed}");
    let (file, capture) = only_capture(&machine);
    assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o77, 0);
    assert_eq!(
        (&capture["launches"][0]["grid"][0], &capture["program"]),
        (&48.into(), &"client".into())
    );
    let [region] = items(&capture["regions"]) else { panic!("{capture:#}") };
    assert!(
        region["bytes"] == 4
            && region["after"]["0"].is_string()
            && region["after"]["0"] != region["before"][0]
    );
}

#[test]
fn capturing_changes_no_result_and_says_what_it_could_not_do() {
    let machine = Machine::new();
    let script = "./client k.ptx launches=3 always corrupts checksum > printed";
    machine
        .start("capture --out captures -- sh -c", &[script])
        .finish()
        .exits(0)
        .prints("Nothing has been tested yet");
    assert_eq!(
        fs::read_to_string(machine.path("printed")).unwrap(),
        format!("checksum {}\n", 1234 + 3 * 48)
    );
    machine
        .run("capture --out b -- ./client k.ptx always corrupts")
        .exits(3)
        .prints("the command failed");
    machine
        .run("capture --out c -- ./client k.ptx launches=1 takes=2500 healthy")
        .exits(3)
        .prints("did not end within");
    machine.run("capture --out d -- true").exits(3).prints("launched no kernel");
    machine.run("capture --out k.ptx -- true").exits(2).logs("cannot store captures");
    machine.run("run --captures d").exits(2).logs("has no captures");
    machine.run("run --captures nowhere").exits(2).logs("cannot read the captures");
}

#[test]
fn a_clean_hunt_says_how_it_judged_and_a_damaged_capture_is_not_clean() {
    let machine = Machine::new();
    machine.run(&format!("{CAPTURE} healthy")).exits(0);
    let covered = &machine.run(RUN).exits(0).json()["gpus"][0]["workloads"][0];
    assert_eq!(covered["workload"], "healthy captured from client");
    assert!(
        covered["sites_stalled"] == 5 && covered["notes"].to_string().contains("bit for bit"),
        "{covered:#}"
    );
    let said = machine.run(&RUN.replace("--json ", "")).exits(0);
    said.prints("): no finding in the launches that were replayed");
    machine.set_bugs("deaf");
    machine.run(RUN).exits(3).prints("none of its stalls fired");
    machine.set_bugs("none");
    let (file, capture) = only_capture(&machine);
    fs::write(
        machine.path("captures/blobs").join(capture["module"]["rewritten"].as_str().unwrap()),
        "x",
    )
    .unwrap();
    machine.run(RUN).exits(3).prints("it is damaged");
    fs::write(file, "{\"version\": 2}").unwrap();
    machine.run(RUN).exits(3).prints("needs a newer stressd");
}

#[test]
fn a_finding_keeps_its_capture_and_runs_elsewhere_only_with_consent() {
    let machine = Machine::new();
    machine.run(&format!("{CAPTURE} healthy")).exits(0);
    machine.set_bugs("wrong");
    let found =
        Found::in_summary(machine.run("run --json --seed 1 --minutes 0.4 --captures captures"));
    let [stall] = &items(&found.finding()["minimal"]["case"]["plan"]["stalls"]).to_vec()[..] else {
        panic!()
    };
    assert_eq!((&stall["warps"], &stall["site"]["opcode"]), (&8.into(), &"bar.sync".into()));
    let report = found.file("report.md");
    for text in ["the pointer at byte 0 of parameter 0", "7 has become 4"] {
        assert!(report.contains(text), "no {text} in {report}");
    }
    assert_eq!(
        fs::metadata(found.folder.join("capture.tar")).unwrap().permissions().mode() & 0o77,
        0
    );

    assert!(!report.contains("other input data"), "{report}");
    let nvcc = tool("nvcc").unwrap();
    let mut build = Command::new(&nvcc);
    build.arg("-L").arg(nvcc.with_file_name("../lib")).arg(found.folder.join("repro.cu"));
    Ran::of(build.args(["-std=c++17", "-ldl", "-o"]).arg(machine.path("repro"))).exits(0);

    fs::remove_dir_all(machine.path("captures")).unwrap();
    machine.run("replay healthy").exits(1);
    machine.run("corpus check").exits(1);
    machine.run("replay healthy -- ./client k.ptx healthy").exits(1).prints("captured anew");
    machine.run("replay healthy -- ./client k.ptx lingers").exits(3).logs("no launch like");
    let packed = |flag| {
        machine.run(&format!("report healthy --json --bundle b.tar.gz {flag}")).exits(0).json()["bundled"].to_string()
    };
    assert!(!packed("").contains("capture.tar") && !packed("").contains("repro.data"));
    assert!(packed("--with-capture").contains("capture.tar"));

    let elsewhere = Machine::new();
    elsewhere.run(&format!("corpus merge {}", found.folder.display())).exits(0);
    elsewhere.run("replay healthy").exits(3).logs("--allow-command");
    elsewhere.run("replay healthy --allow-command").exits(0).prints("0 of");
}

#[test]
fn a_reproducer_that_needs_other_stalls_is_stored_with_those() {
    // These are the sites of the first two CTAs' rows.
    const FAILS_IF_CTA_1_ALONE_STALLS: &str = "site() { od -An -tu2 -N2 -j$1 repro.data; }
        [ $(site 48) = 0 ] && [ $(site 80) != 0 ] && hits=20; echo ${hits:-0} of 20 trials failed";
    let machine = Machine::new();
    machine.run(&format!("{CAPTURE} healthy")).exits(0);
    machine.set_bugs("wrong");
    machine.build_reproducers_as(FAILS_IF_CTA_1_ALONE_STALLS);
    let found =
        Found::in_summary(machine.run("run --json --seed 1 --minutes 0.4 --captures captures"));
    let finding = found.finding();
    let (stall, reproducer) =
        (&finding["minimal"]["case"]["plan"]["stalls"][0], &finding["reproducer"]);
    assert_eq!(stall["ctas"], json!({ "first": 0, "every": 1 }));
    assert_eq!(reproducer["stall_ctas"], json!([{ "first": 1, "every": 2 }]), "{reproducer}");
    let named = format!("//   {} ns for warp 3 of one CTA in 2 from 1", reproducer["stall_ns"][0]);
    assert!(found.file("repro.cu").contains(&named), "{}", found.file("repro.cu"));
    let mut by_hand = Command::new("sh");
    by_hand.args(["-c", FAILS_IF_CTA_1_ALONE_STALLS]).current_dir(&found.folder);
    Ran::of(&mut by_hand).prints("20 of 20");
}

#[test]
fn a_reproducer_that_faults_in_place_of_its_failure_keeps_to_the_budget() {
    let machine = Machine::new();
    machine.run(&format!("{CAPTURE} healthy")).exits(0);
    machine.set_bugs("wrong");
    let runs = machine.path("reproducer-runs");
    machine.build_reproducers_as(&format!(
        "echo >> {runs:?}; echo the GPU faulted with error 700; echo 0 of 1 trials failed"
    ));
    let hunt = "run --json --seed 1 --minutes 0.4 --max-faults 3 --captures captures";
    let reproducer = &Found::in_summary(machine.run(hunt)).finding()["reproducer"];
    assert!(reproducer.to_string().contains("`--max-faults` allowed no more"), "{reproducer}");
    assert_eq!(fs::read_to_string(runs).unwrap().lines().count(), 3);
}

#[test]
fn the_daemon_soaks_the_captures_that_its_config_names() {
    let machine = Machine::new();
    machine.run(&format!("{CAPTURE} healthy")).exits(0);
    machine.set_bugs("wrong");
    let mut daemon = start_daemon(&machine);
    daemon.wait_for_log("found: Wrong result in healthy captured from client");
    daemon.stop(Signal::SIGTERM).exits(1);
    machine.run("corpus list").exits(0).prints("healthy");
}

#[test]
fn a_run_must_reach_every_capture_and_a_daemons_round_need_not() {
    let machine = Machine::new();
    machine.run(&format!("{CAPTURE} healthy")).exits(0);
    let (file, _) = only_capture(&machine);
    for copy in 0..2000 {
        fs::copy(&file, file.with_file_name(format!("{copy:016x}.json"))).unwrap();
    }
    machine.run(RUN).exits(3).prints("of the captures; give it more --minutes");

    machine.set("run.minutes", 0.05);
    let mut daemon = start_daemon(&machine);
    daemon.wait_for("a second round", |it| it.stderr().matches("starting a round").count() > 1);
    assert!(!daemon.stderr().contains("--minutes"), "{}", daemon.stderr());
    let in_flight = machine.path(&format!("state/in-flight/{}.json", machine.gpu_uuids()[0]));
    wait_until("the round's command is on record", || {
        fs::read_to_string(&in_flight).is_ok_and(|record| record.contains(" --captures "))
    });
    daemon.stop(Signal::SIGTERM);
}

#[test]
fn a_difference_in_a_kernel_whose_threads_share_nothing_is_listed_and_is_no_finding() {
    let machine = Machine::new();
    machine.rebuild(SCATTER);
    machine.set_bugs("wrong");
    let ran = machine.exec("--mode replay", "scatter").exits(0);
    ran.prints("DEPENDS ON TIMING: its results differ under the stall").prints("as in a scatter");
    machine.has_no_findings();
}

#[test]
fn a_late_store_is_a_finding_only_if_another_kind_of_access_has_overtaken_it() {
    let machine = Machine::new();
    machine.set_bugs("overwrite");
    let replay = || machine.exec("--mode replay", "corrupts");
    replay().exits(0).prints("DEPENDS ON TIMING").prints("only the order of stores");
    machine.set_bugs("wrong");
    let said =
        replay().exits(1).prints("The late side: warp 3 of every CTA writes at kernels.cu:44");
    said.prints("The other side: another warp of the same CTA reads at kernels.cu:46");
}

#[test]
fn a_race_that_only_the_command_can_judge_gets_both_sides_from_its_capture() {
    let machine = Machine::new();
    let last_line = "BUG(corrupt);\n  values[threadIdx.x] = staged[127 - threadIdx.x];";
    machine.rebuild(
        &KERNELS.replace(last_line, &format!("{last_line} *values = atomicAdd(values, 1);")),
    );
    machine.set_bugs("wrong-in-2");
    let report =
        machine.find("", "corrupts").is_minimal("wrong-result", "corrupts").file("report.md");
    assert!(report.contains("A trial is a whole run"), "{report}");
    assert!(
        report.contains("writes at kernels.cu:44") && report.contains("reads at kernels.cu:46")
    );
}

#[test]
fn a_graphs_kernels_are_captured_between_its_steps_and_each_node_runs_once_a_launch() {
    let machine = Machine::new();
    let nodes = "node=healthy always node=corrupts node=corrupts node=cudnn_sdpa";
    let script = format!("./client k.ptx launches=3 {nodes} graph checksum > printed");
    let result =
        machine.start("capture --json --out c -- sh -c", &[&script]).finish().exits(0).json();
    let printed = fs::read_to_string(machine.path("printed")).unwrap();
    assert_eq!(printed, format!("checksum {}\n", 1234 + 3 * 2 * 48));
    let pages_written = |kernel: &Value| {
        let id = kernel["captures"][0].as_str()?;
        let file = fs::read(machine.path(&format!("c/{id}.json"))).unwrap();
        Some(
            serde_json::from_slice::<Value>(&file).unwrap()["regions"][0]["after"]
                .as_object()?
                .len(),
        )
    };
    let written = Vec::from_iter(items(&result["kernels"]).iter().map(pages_written));
    assert_eq!(written, [Some(1), None, Some(0)], "{result:#}");
}

#[test]
fn exec_replays_its_first_control_and_says_how_each_kernel_was_tested() {
    let machine = Machine::new();
    let summary = machine.exec("--json --runs 2", "healthy cudnn_sdpa").exits(0).json();
    let plain = machine.exec("--json --runs 2 --mode runs", "healthy cudnn_sdpa").exits(0).json();
    assert!(
        summary["runs"] == 2
            && summary["controls"] == plain["controls"]
            && plain["replay"].is_null()
    );
    let replay_of = |name: &str| {
        &items(&summary["kernels"]).iter().find(|kernel| kernel["name"] == name).unwrap()["replay"]
    };
    let (healthy, closed) = (replay_of("healthy"), replay_of("cudnn_sdpa"));
    assert!(healthy["stalled_replays"].as_u64() > Some(100) && healthy["compared"] == "exactly");
    assert!(closed["not_replayed"].to_string().contains("closed libraries"), "{closed}");
    let said = machine.exec("--runs 1", "healthy cudnn_sdpa").exits(0);
    said.prints("no finding in replays, and in whole runs no hang")
        .prints("1 of 2 kernels were captured");
    machine.exec("--mode replay", "always corrupts").exits(3).prints("--mode runs");
}

#[test]
fn a_kernel_with_a_finding_in_its_replays_gets_no_whole_runs() {
    let machine = Machine::new();
    machine.set_bugs("wrong");
    let found = Found::in_summary(machine.exec("--json", "healthy"));
    assert!(found.id.contains("healthy") && found.summary["runs"] == 0, "{:#}", found.summary);
    assert!(found.finding()["capture"].is_object());
}

#[test]
fn whole_runs_go_on_where_replays_cannot_be_made() {
    let machine = Machine::new();
    machine.set_bugs("crash");
    let said = machine.exec("--runs 1", "healthy").exits(0);
    said.prints("the replays ended early").prints("): no hang or fault; only the command's exit");
}

#[test]
fn the_command_is_asked_about_a_difference_that_replays_cannot_judge() {
    let machine = Machine::new();
    machine.rebuild(SCATTER);
    machine.set_bugs("wrong");
    machine.exec("--runs 2", "scatter").exits(0).prints("A whole run under such a stall passed");
}

#[test]
fn a_whole_runs_failure_that_shows_in_a_capture_is_minimised_there() {
    let machine = Machine::new();
    // The replays pass until the first run under stalls, which is the third.
    let script = "echo >> runs; [ $(wc -l < runs) = 3 ] && printf wrong > worker/bugs; ./client k.ptx corrupts";
    let found = Found::in_summary(machine.start_script("--json --runs 4", script).finish());
    let is_captured = found.finding()["capture"].is_object();
    assert!(is_captured && found.summary["runs"].as_u64() > Some(0), "{:#}", found.summary);
}

#[test]
fn a_difference_that_there_was_no_time_to_judge_is_neither_a_finding_nor_clean() {
    let machine = Machine::new();
    machine.set_bugs("overwrite");
    machine.write("worker/slow-after-wrong", "");
    machine.exec("--minutes 0.1", "corrupts").exits(3).prints("told from a scatter");
    machine.has_no_findings();
}

#[test]
fn a_muted_finding_of_the_replays_leaves_its_kernel_to_whole_runs() {
    let machine = Machine::new();
    machine.set_bugs("wrong");
    let muted = Found::in_summary(machine.exec("--json", "corrupts")).id;
    machine.run(&format!("corpus mute {muted} --reason known")).exits(0);
    let summary = machine.exec("--json --runs 2", "corrupts").json();
    assert!(summary["runs"] == 2 && summary["stalled_launches"].as_u64() > Some(0), "{summary:#}");
}

#[test]
fn a_broken_worker_loses_no_failure_of_a_whole_run() {
    let machine = Machine::new();
    let script = "echo >> runs; [ $(wc -l < runs) = 3 ] && printf crash > worker/bugs; ./client k.ptx corrupts";
    let found = Found::in_summary(machine.start_script("--json --runs 1", script).finish());
    assert!(found.summary["notes"].to_string().contains("the replays ended early"));
}

#[test]
fn what_goes_wrong_in_the_captured_run_is_kept() {
    let machine = Machine::new();
    machine.exec("--mode replay", "always faults").exits(1);
    machine.exec("--mode replay --runs 2", "healthy").exits(2).logs("for whole runs");
    let once = "./client k.ptx healthy; [ -e ran ] || { touch ran; echo out of luck; exit 7; }";
    let said = machine.start_script("--runs 1", once).finish().exits(0);
    said.prints("BUT THE RUN THAT WAS CAPTURED FAILED").prints("out of luck");
}

#[test]
fn a_sweep_is_hunted_by_replays_with_the_options_that_follow_it() {
    let machine = Machine::new();
    machine.set_bugs("wrong");
    let program = machine.write("flashinfer_kernels", "#!/bin/sh\n./client k.ptx corrupts\n");
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    let mut hunt = machine.program("bash");
    hunt.arg(repository("sweeps/hunt")).arg(program).args(["--config", "stressd.toml", "--json"]);
    hunt.env("STRESSD", STRESSD).envs([machine.nvml.variables()[1]]);
    let found = Found::in_summary(Ran::of(hunt.envs(machine.variables.clone())));
    assert_eq!(found.summary["runs"], 0);
}
