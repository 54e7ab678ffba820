//! What release 0.1.0 stored: findings of `run` from real and from fake GPUs, one that was cut short,
//! the daemon's state, a calibration and a config with every key.

use std::fs::{self, File};

use flate2::read::GzDecoder;
use serde_json::{Value, json};

use crate::common::{Sandbox, items, names_in, repository};
use crate::service::{self, Service};

const RELEASE: &str = "tests/fixtures/releases/0.1.0";
const HANG: &str = "phase-lap-hang-64047e63";

/// Into the sandbox's folder `stored`.
fn unpack(sandbox: &Sandbox) {
    let packed = File::open(repository(RELEASE).join("stored.tar.gz")).unwrap();
    tar::Archive::new(GzDecoder::new(packed)).unpack(sandbox.path("stored")).unwrap();
}

fn take(sandbox: &Sandbox, stored: &str, to: &str) {
    fs::rename(sandbox.path("stored").join(stored), sandbox.path(to)).unwrap();
}

fn finding(sandbox: &Sandbox, id: &str) -> Value {
    serde_json::from_str(&sandbox.read(format!("corpus/{id}/finding.json"))).unwrap()
}

/// The path of the first value of `old` that `new` lacks or has changed.
fn first_loss(old: &Value, new: &Value) -> Option<String> {
    let below = |name: String, old, new| first_loss(old, new).map(|path| format!("/{name}{path}"));
    match (old, new) {
        (Value::Object(fields), _) => {
            fields.iter().find_map(|(name, old)| below(name.clone(), old, &new[name]))
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            (0..old.len()).find_map(|at| below(at.to_string(), &old[at], &new[at]))
        }
        _ => (old != new).then(String::new),
    }
}

#[test]
fn each_finding_keeps_its_id_and_every_value_when_it_is_written_again() {
    let sandbox = Sandbox::new();
    unpack(&sandbox);
    let ids = names_in(&sandbox.path("stored/corpus"));
    // A merge names each folder by the id that it computes.
    let merged = sandbox.run("corpus merge stored/corpus --json").exits(0).json();
    assert_eq!((ids.len(), &merged["skipped"]), (11, &json!([])));
    for id in ids {
        sandbox.run(&format!("corpus mute {id}")).exits(0);
        sandbox.run(&format!("corpus mute {id} --undo")).exits(0);
        let old = sandbox.read(format!("stored/corpus/{id}/finding.json"));
        let old: Value = serde_json::from_str(&old).unwrap();
        assert_eq!(first_loss(&old, &finding(&sandbox, &id)), None, "{id}");
        sandbox.run(&format!("report {id}")).exits(0).prints(&id);
    }
}

#[test]
fn what_it_stored_as_sentences_is_read_as_state() {
    let sandbox = Sandbox::new();
    unpack(&sandbox);
    let shown = |folder: &str| {
        sandbox.run(&format!("corpus show stored/{folder} --json")).exits(0).json()["finding"]
            .take()
    };
    let controls = |rows: &Value| {
        let controls = items(rows).iter().filter(|row| row["is_control"] == true);
        Value::from_iter(controls.map(|row| row["change"].clone()))
    };
    let (whole, cut) = (shown(&format!("corpus/{HANG}")), shown(&format!("cut-short/{HANG}")));
    assert_eq!([&whole["is_cut_short"], &cut["is_cut_short"]], [&json!(null), &json!(true)]);
    assert_eq!(controls(&whole["experiments"]), json!(["no stall"]));
    assert!(
        items(&whole["evidence"]["missing"]).contains(&whole["evidence"]["why_dump_is_unread"])
    );
    let library = shown("corpus/cublaslt-fault-7310e634");
    assert_eq!(controls(&library["workarounds"]), json!(["the heuristics' first choice"]));
}

#[test]
fn its_findings_fail_again() {
    for (bug, id) in [("hang", HANG), ("wrong", "gemm-wrong-result"), ("fault", "gemm-fault")] {
        let sandbox = Sandbox::with_gpus(bug);
        unpack(&sandbox);
        take(&sandbox, "corpus", "corpus");
        let replay = sandbox.run(&format!("replay {id} --trials 2 --json")).exits(1).json();
        assert_eq!([&replay["hits"], &replay["other_failures"]], [2, 0], "{id}");
    }
}

#[test]
fn the_daemon_takes_up_the_finding_that_was_cut_short_and_announces_it() {
    let sandbox = service::sandbox("hang", "phase-lap");
    sandbox.set("daemon.on_finding", json!(["sh", "-c", "cat > ticket.new; mv ticket.new ticket"]));
    unpack(&sandbox);
    take(&sandbox, "cut-short", "corpus");
    // A daemon takes up only what its own GPU has found.
    let uuid = finding(&sandbox, HANG)["sightings"][0]["environment"]["uuid"].clone();
    let file = format!("corpus/{HANG}/finding.json");
    sandbox
        .write(&file, sandbox.read(&file).replace(uuid.as_str().unwrap(), &sandbox.gpu_uuids()[0]));
    take(&sandbox, "state/unannounced", "state/unannounced");
    let mut service = Service::start(&sandbox);
    service.running.wait_for_log(&format!("taking up {HANG}"));
    service.running.wait_for("a ticket", |_| sandbox.path("ticket").exists());
    service.running.wait_for_log("searching");
    service.stop();
    assert!(sandbox.read("ticket").contains(HANG));
    assert_eq!(finding(&sandbox, HANG)["minimal"]["complete"], true);
}

#[test]
fn the_daemon_knows_of_its_crashes_and_of_a_gpu_that_is_out_of_use() {
    let sandbox = service::sandbox("none", "phase-lap");
    unpack(&sandbox);
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let [name] = &names_in(&sandbox.path("stored/state/out-of-use"))[..] else { panic!() };
    let record =
        sandbox.read(format!("stored/state/out-of-use/{name}")).replace("BOOT", boot.trim());
    sandbox.write(&format!("state/out-of-use/{}.json", sandbox.gpu_uuids()[0]), record);
    take(&sandbox, "state/crashes", "state/crashes");
    take(&sandbox, "state/in-flight", "state/in-flight");
    let mut service = Service::start(&sandbox);
    assert!(service.wait_for_state(0, "out-of-use").contains("Xid 79"));
    let status = service.wait_for("both crashes", |status| items(&status["crashes"]).len() == 2);
    let names_it = |crash: &Value| crash["summary"].to_string().contains(HANG);
    assert!(items(&status["crashes"]).iter().all(names_it), "{status:#}");
}

#[test]
fn its_calibration_is_not_measured_again() {
    let sandbox = Sandbox::with_gpus("specimen");
    unpack(&sandbox);
    let file = format!("cache/stressd/calibration-{}.json", sandbox.gpu_uuids()[0]);
    take(&sandbox, "calibration.json", &file);
    sandbox.run("selftest --seed 1 --specimen phase-lap").exits(0);
    assert!(sandbox.worker_events("calibrate").is_empty());
}

#[test]
fn its_config_is_taken() {
    let sandbox = Sandbox::new();
    fs::copy(repository(RELEASE).join("stressd.toml"), sandbox.path("stressd.toml")).unwrap();
    unpack(&sandbox);
    take(&sandbox, "corpus", "stressd-corpus");
    sandbox.run("corpus list").exits(0).prints(HANG);
}
