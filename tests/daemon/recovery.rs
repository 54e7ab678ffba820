//! What is left after a kill, a crash of the machine or a full disk, and how the daemon goes on.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::common::{Ran, Sandbox, Signal, wait_until};
use crate::service::{Service, finding_folders, live_workers, sandbox};

fn finding(folder: &Path) -> Value {
    serde_json::from_slice(&fs::read(folder.join("finding.json")).unwrap()).unwrap()
}

fn assert_whole(folder: &Path) {
    assert!(finding(folder)["first"]["case"].is_object());
    for (name, end) in [("report.html", "</html>"), ("dump.nvcudmp", "dump"), ("repro.cu", "}")] {
        let text = fs::read_to_string(folder.join(name));
        assert!(text.iter().all(|text| text.trim_end().ends_with(end)), "{name}: {text:?}");
    }
}

/// Kills a daemon that has stored a hang and is still minimising it.
fn kill_while_minimising(sandbox: &Sandbox) {
    let hold = sandbox.write("worker/hold-dump", "");
    let mut service = Service::start(sandbox);
    service.running.wait_for("a dump", |_| !sandbox.worker_events("dumping").is_empty());
    sandbox.set_bugs("mute");
    fs::remove_file(hold).unwrap();
    service.running.wait_for_log("minimising");
    service.running.stop(Signal::SIGKILL);
    sandbox.set_bugs("hang");
    assert!(finding(&finding_folders(sandbox)[0])["reproducer"].is_null());
}

fn in_flight(sandbox: &Sandbox) -> PathBuf {
    sandbox.path(&format!("state/in-flight/{}.json", sandbox.gpu_uuids()[0]))
}

/// Makes what the last daemon left in flight look as it would after a reboot.
fn reboot(sandbox: &Sandbox, boot: &str) -> Value {
    let mut record: Value = serde_json::from_str(&sandbox.read(in_flight(sandbox))).unwrap();
    record["boot"] = json!(boot);
    fs::write(in_flight(sandbox), record.to_string()).unwrap();
    record
}

#[test]
fn a_restart_finishes_an_interrupted_finding_and_announces_it_once() {
    let sandbox = sandbox("hang", "phase-lap");
    sandbox.set("daemon.on_finding", json!(["sh", "-c", "cat >> tickets"]));
    kill_while_minimising(&sandbox);
    assert!(!sandbox.path("tickets").exists());

    let mut service = Service::start(&sandbox);
    service.running.wait_for_log("starting a round");
    service.running.wait_for_log("searching");
    let [folder] = &finding_folders(&sandbox)[..] else { panic!("not one finding") };
    assert!(finding(folder)["minimal"]["complete"] == true && folder.join("report.html").exists());
    assert_eq!(service.status()["crashes"], json!([]));
    service.stop().exits(1).logs("the last daemon was killed").logs("taking up phase-lap-hang-");

    let mut service = Service::start(&sandbox);
    service.running.wait_for_log("found again");
    let log = service.stop().stderr;
    assert!(!log.contains("taking up") && !log.contains("was killed"), "{log}");
    assert_eq!(sandbox.read("tickets").lines().count(), 1);
}

#[test]
fn a_case_that_the_machine_died_under_is_reported_and_not_run_again() {
    let sandbox = sandbox("hang", "phase-lap");
    kill_while_minimising(&sandbox);
    let first = reboot(&sandbox, "the first");
    // One crash leaves a record for each GPU of the machine.
    let mut neighbour = first.clone();
    neighbour["uuid"] = json!("GPU-neighbour");
    sandbox.write("state/in-flight/GPU-neighbour.json", neighbour.to_string());

    sandbox.set_bugs("mute");
    let mut service = Service::start(&sandbox);
    service.running.wait_for_log("The machine went down");
    service.running.wait_for("the cases", |_| {
        let text = fs::read_to_string(in_flight(&sandbox)).unwrap_or_default();
        serde_json::from_str::<Value>(&text).is_ok_and(|record| record["cases"][3].is_object())
    });
    assert!(!service.running.stop(Signal::SIGKILL).stderr.contains("taking up"));
    let second = reboot(&sandbox, "the second");
    assert!(second["command"] != first["command"] && second["cases"][0]["plan"].is_object());

    sandbox.set_bugs("none");
    let mut service = Service::start(&sandbox);
    service.wait_for_state(0, "backing-off");
    let status = sandbox.run(&format!("status --listen {}", service.address)).exits(4);
    let status = status.prints("phase-lap is left out: it was running during 2 crashes");
    status.prints("minimising phase-lap-hang-").prints(second["command"].as_str().unwrap());
    assert_eq!(service.metric("stressd_crashes", ""), 3.0);

    fs::remove_dir_all(sandbox.path("state/crashes")).unwrap();
    service.wait_for_more_trials(0);
    service.wait_for("no crashes", |status| status["crashes"] == json!([]));
}

#[test]
fn a_finding_that_cannot_be_read_is_not_taken_for_none() {
    let sandbox = sandbox("none", "phase-lap");
    sandbox.write("corpus/notes/todo.txt", "a folder of the operator's");
    let mut service = Service::start(&sandbox);
    service.wait_for_more_trials(0);
    service.assert_health(200, "findings: 0");
    let damaged = sandbox.write("corpus/gemm-hang-1234/finding.json", "{");
    service.wait_for("the damage", |status| status["problems"][0].is_string());
    service.assert_health(503, "gemm-hang-1234 cannot be read");
    fs::remove_dir_all(damaged.parent().unwrap()).unwrap();
    service.wait_for("its end", |status| status["problems"] == json!([]));
}

/// Each kill comes at a random time after a random line of the log, so that on a machine of any
/// speed the kills spread over starting, searching, storing, minimising and reporting.
fn kill_often(kills: u32, seed: u64) -> u32 {
    let sandbox = sandbox("hang", "phase-lap");
    sandbox.set("minimize.seconds", 0.5);
    let (mut rng, mut stored, mut checked) = (fastrand::Rng::with_seed(seed), 0, 0);
    let steps = ["listening", "starting a", "minimising", "confirming", "verifying", "matters"];
    for _ in 0..kills {
        let (step, mut running) = (steps[rng.usize(..steps.len())], sandbox.start("daemon"));
        let finished = || finding_folders(&sandbox).iter().any(|it| it.join("report.md").exists());
        running.wait_for(step, |running| running.stderr().contains(step) || finished());
        thread::sleep(Duration::from_micros(rng.u64(..30_000)));
        assert_eq!(running.stop(Signal::SIGKILL).code, None);
        wait_until("the worker to end", || live_workers(&sandbox).is_empty());
        let folders = finding_folders(&sandbox);
        assert!(folders.len() >= stored, "a finding was lost");
        folders.iter().for_each(|folder| assert_whole(folder));
        checked += u32::from(!folders.is_empty());
        stored = folders.len();
        if finished() {
            assert_eq!(sandbox.run("corpus list --json").exits(0).json()["skipped"], json!([]));
            fs::remove_dir_all(sandbox.corpus()).unwrap();
            stored = 0;
        }
    }
    checked
}

#[test]
fn two_hundred_kills_leave_every_finding_whole_and_no_worker() {
    let lanes = [1, 2, 3, 4].map(|seed| thread::spawn(move || kill_often(50, seed)));
    let with_a_finding: u32 = lanes.into_iter().map(|lane| lane.join().unwrap()).sum();
    assert!(with_a_finding >= 100, "{with_a_finding}");
}

#[test]
#[cfg_attr(not(feature = "system-tools"), ignore = "needs unshare and user namespaces")]
fn a_full_disk_loses_no_finding_and_is_told_until_there_is_room() {
    let sandbox = sandbox("hang", "phase-lap");
    fs::create_dir(sandbox.path("disk")).unwrap();
    let daemon = sandbox.command("daemon --corpus disk/corpus --state disk/state");
    // The small disk exists only for the daemon, and goes with it.
    let mut command = Command::new("unshare");
    command.args([
        "-Urm",
        "sh",
        "-c",
        "mount -t tmpfs -o size=24m tmpfs disk && exec \"$@\"",
        "sh",
    ]);
    command.arg(daemon.get_program()).args(daemon.get_args()).current_dir(sandbox.path(""));
    command.envs(daemon.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let mut service = Service::of(&mut command);
    let disk = PathBuf::from(format!("/proc/{}/cwd/disk", service.running.pid()));

    service.running.wait_for_log("minimising");
    fs::write(disk.join("ballast"), vec![0; 24 << 20]).unwrap_err();
    service.wait_for("the cause", |status| status["problems"].to_string().contains("is full"));
    service.assert_health(503, "GPU 0 is backing off");
    assert!(live_workers(&sandbox).is_empty());
    let mut list = sandbox.command("corpus list --json --corpus");
    let listed = Ran::of(list.arg(disk.join("corpus"))).exits(0).json();
    assert_eq!(listed["skipped"], json!([]));
    assert_whole(Path::new(listed["findings"][0]["path"].as_str().unwrap()));

    fs::remove_file(disk.join("ballast")).unwrap();
    service.running.wait_for_log("found again");
    service.wait_for("the finding", |status| status["findings"][0]["minimised"] == true);
    service.assert_health(200, "findings: 1");
}
