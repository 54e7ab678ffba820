//! A finding's life on a fake GPU: from the first hit to its report, and to the day it is fixed.

mod common;

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;

use common::{Ran, Sandbox, Signal, items, names_in};
use serde_json::{Value, json};

/// A sandbox whose corpus has one complete finding.
struct Found {
    sandbox: Sandbox,
    id: String,
}

impl Found {
    fn by(bug: &str, workload: &str) -> Found {
        Found::within(Sandbox::with_gpus(bug), &format!("--workload {workload}"))
    }

    fn within(sandbox: Sandbox, options: &str) -> Found {
        let summary = sandbox.hunt(&format!("--seed 1 {options}")).exits(1).json();
        let [found] = items(&summary["findings"]) else { panic!("{summary:#}") };
        let id = found["id"].as_str().unwrap().to_owned();
        assert_eq!(found["path"], json!(sandbox.corpus().join(&id)));
        assert!(id.contains(found["kind"].as_str().unwrap()) && found["title"].is_string());
        assert_eq!([&found["new"], &found["minimised"]], [true, true]);
        Found { sandbox, id }
    }

    /// The quickest to find.
    fn fault() -> Found {
        Found::by("fault", "barrier-mismatch")
    }

    /// `ID` in `line` is the finding's.
    fn run(&self, line: &str) -> Ran {
        self.sandbox.run(&line.replace("ID", &self.id))
    }

    fn file(&self, name: &str) -> String {
        self.sandbox.read(self.sandbox.corpus().join(&self.id).join(name))
    }

    fn finding(&self) -> Value {
        serde_json::from_str(&self.file("finding.json")).unwrap()
    }

    fn hits_and_trials(&self, line: &str, exit: i32) -> Value {
        let replay = self.run(&format!("{line} --json")).exits(exit).json();
        json!([replay["hits"], replay["trials"]])
    }
}

#[test]
fn a_hang_is_dumped_shrunk_to_its_one_stall_and_explained() {
    let found = Found::by("hang", "phase-lap");
    assert_eq!(
        names_in(&found.sandbox.corpus().join(&found.id)),
        ["dump.nvcudmp", "finding.json", "report.html", "report.md", "repro.cu"]
    );
    let finding = found.finding();
    let minimal = &finding["minimal"];
    let [stall] = items(&minimal["case"]["plan"]["stalls"]) else { panic!("{minimal:#}") };
    assert!(stall["warps"] == 8 && stall["ns"].as_u64() >= Some(400), "{stall}");
    assert_eq!(minimal["case"]["params"], json!({ "k_tiles": 1, "m": 1 }));
    assert_eq!(minimal["rate"], json!({ "hits": 100, "trials": 100 }));
    let control = items(&finding["experiments"]).iter().find(|it| it["change"] == "no stall");
    assert_eq!(control.unwrap()["rate"]["hits"], 0);
    // This machine has no nvcc or cuda-gdb, and no NVML knows this GPU.
    let report = found.file("report.md");
    for text in ["not verified", "No NVML trace", "The coredump was not read", "// STALL"] {
        assert!(report.contains(text), "no {text:?} in {report}");
    }
    assert!(report.contains("its bug is planted") && !report.contains("suspect the card"));
    found.run("corpus show ID").exits(0).prints("warp 3").prints("100 of 100");

    let hangs = found.sandbox.worker_events("hang").len();
    assert_eq!(found.hits_and_trials("replay ID", 1), json!([100, 100]));
    assert_eq!(found.sandbox.worker_events("hang").len(), hangs + 1, "repeats are forced");

    // A wait that ends when it is given time is no hang.
    found.sandbox.set_bugs("slow");
    assert_eq!(found.hits_and_trials("replay ID --trials 30", 0), json!([0, 30]));
    found.sandbox.set_bugs("deaf");
    found.run("replay ID").exits(3).logs("its stall never fired");
    found.sandbox.set_bugs("wrong");
    found.run("replay ID").exits(1).prints("failed in another way");
}

#[test]
fn a_wrong_result_is_placed_and_a_second_run_only_counts_it() {
    let found = Found::by("wrong", "refill-race");
    let before = found.finding();
    assert_eq!(before["signature"]["kind"], "wrong-result");
    assert!(
        found.file("report.md").contains("32 of 256") && found.file("report.html").contains("<svg")
    );

    let mut running = found.sandbox.start("run --json --seed 2 --workload refill-race");
    running.wait_for_log("found: ");
    let again = &running.stop(Signal::SIGTERM).exits(1).json()["findings"][0];
    assert_eq!([&again["id"], &again["new"]], [&json!(found.id), &json!(false)]);
    let after = found.finding();
    let hits = |finding: &Value| finding["sightings"][0]["hits"].as_u64().unwrap();
    assert_eq!(hits(&after), hits(&before) + again["hits"].as_u64().unwrap());
    assert_eq!([&after["first"], &after["minimal"]], [&before["first"], &before["minimal"]]);
    assert_eq!(items(&found.run("corpus list --json").exits(0).json()["findings"]).len(), 1);
}

#[test]
fn a_library_bug_gets_its_algorithm_its_log_and_its_workarounds() {
    let found = Found::by("library", "cublaslt");
    let finding = found.finding();
    assert_eq!(finding["minimal"]["case"]["params"]["splits"], 2);
    let shown = found.run("corpus show ID").exits(0).prints("`cublasLtMatmul` of cuBLASLt 1");
    assert!(!shown.prints("algorithm `ID 21, TILE_ID 15").stdout.contains("_pad=0"));
    assert!(found.file("cublaslt.log").contains("cublasLtMatmul"));
    assert!(found.file("repro.cu").contains("CUBLASLT_ALGO_CONFIG_SPLITK_NUM) == 2"));
    for (change, cures) in [
        ("a sync after each call", false),
        ("NVIDIA_TF32_OVERRIDE=0", false),
        ("the next algorithm", true),
        ("no split-K", true),
    ] {
        let row =
            items(&finding["workarounds"]).iter().find(|row| row["change"] == change).unwrap();
        assert!(row["rate"]["trials"].as_u64() >= Some(20) && row["relative_time"].is_number());
        assert_eq!(row["rate"]["hits"] == 0, cures, "{row}");
        assert_eq!(row["is_control"] == true, change.contains("first choice"), "{row}");
    }
}

#[test]
fn a_muted_bug_does_not_cover_for_errors_that_do_not_repeat() {
    let found = Found::by("library", "cublaslt");
    found.run("corpus mute ID").exits(0);
    found.sandbox.set_bugs("flaky");
    let mut running = found.sandbox.start("run --json --workload cublaslt");
    running.wait_for_log("did not repeat");
    let summary = running.stop(Signal::SIGTERM).exits(1).json();
    assert!(summary["findings"][0]["stray_hits"].as_u64() > Some(0), "{summary:#}");
}

#[test]
fn minimize_keeps_a_verified_reproducer_that_it_cannot_replace() {
    let found = Found::fault();
    let mut finding = found.finding();
    let rate = json!({ "hits": 3, "trials": 3 });
    finding["reproducer"] =
        json!({ "status": "verified", "rate": rate, "stall_ns": [], "from_ptx": false });
    let folder = found.sandbox.corpus().join(&found.id);
    fs::write(folder.join("finding.json"), finding.to_string()).unwrap();
    fs::write(folder.join("repro.cu"), "// the verified one").unwrap();
    found.run("minimize ID").exits(1).logs("stays as it was");
    assert_eq!((found.finding(), &*found.file("repro.cu")), (finding, "// the verified one"));
}

#[test]
fn a_report_names_the_gpu_on_which_its_case_was_last_measured() {
    let found = Found::fault();
    found.sandbox.set_bugs("none,fault");
    found.run("minimize ID --gpu 1").exits(1);
    let sightings = &found.finding()["sightings"];
    assert!(items(sightings).len() == 2 && sightings[0].to_string().contains("GPU-00000001"));
}

#[test]
fn a_reproducer_that_was_not_seen_to_fail_is_not_called_verified() {
    let sandbox = Sandbox::with_gpus("fault").with_all_tools();
    let found = Found::within(sandbox, "--workload barrier-mismatch");
    let reproducer = &found.finding()["reproducer"];
    assert_eq!(reproducer["status"], "not-verified");
    let reason = reproducer["reason"].as_str().unwrap();
    assert!(reason.starts_with("it builds, but") && reason.contains("cudaError"), "{reason}");
}

#[test]
fn check_tells_failing_from_fixed_from_untested_also_in_junit() {
    let found = Found::fault();
    let check = |bug: &str, exit: i32, status: &str| {
        found.sandbox.set_bugs(bug);
        let result = found.run("corpus check --json --junit out.xml").exits(exit).json();
        assert_eq!(result["findings"][0]["verdict"]["status"], status);
        let xml = found.sandbox.read("out.xml");
        let junit = roxmltree::Document::parse(&xml).unwrap();
        ["testcase", "failure", "skipped"]
            .map(|tag| junit.descendants().filter(|node| node.has_tag_name(tag)).count())
    };
    assert_eq!(check("fault", 1, "still-fails"), [1, 1, 0]);
    assert_eq!(check("refuse", 3, "cannot-run"), [1, 0, 1]);
    assert_eq!(check("crash", 4, "cannot-run"), [1, 0, 1]);
    assert_eq!(check("none", 0, "not-seen"), [1, 0, 0]);
    found.run("corpus check").exits(0).prints("0 of 100, so its rate is below 3.7%");
    found.run("corpus check --corpus tmp").exits(3).logs("nothing was checked");

    let stored = found.file("finding.json");
    assert_eq!(found.hits_and_trials("minimize ID", 0), json!([0, 100]));
    assert_eq!(found.file("finding.json"), stored);
}

#[test]
fn a_check_that_is_interrupted_at_start_up_is_untested_and_no_failure_of_stressd() {
    let Found { sandbox, .. } = Found::fault();
    let asked = sandbox.path("asked");
    sandbox.set("tools.worker", json!(["/bin/sh", "-c", r#": >"$0"; exec /bin/sleep 60"#, asked]));
    let mut running = sandbox.start("corpus check");
    running.wait_for("the question for the GPUs", |_| asked.exists());
    running.stop(Signal::SIGINT).exits(3).prints("interrupted");
}

#[test]
fn a_muted_finding_is_counted_and_fails_nothing() {
    let found = Found::fault();
    let run = "run --json --seed 1 --workload barrier-mismatch --max-faults 3";
    found.run("corpus mute BARRIER --reason ticket-12").exits(0);
    assert_eq!(found.finding()["muted"], "ticket-12");
    found.run("corpus list").exits(0).prints("[muted]");
    let hit = &found.run(run).exits(0).json()["findings"][0];
    assert_eq!([&hit["muted"], &hit["hits"]], [&json!(true), &json!(3)]);
    found.run("corpus check").exits(0).prints("still fails, muted");
    found.run("corpus mute ID --undo").exits(0);
    found.run(run).exits(1);
    assert_eq!(found.hits_and_trials("replay ID --max-faults 4", 1), json!([4, 4]));
}

#[test]
fn merging_keeps_which_gpu_saw_what_and_skips_what_it_cannot_read() {
    let (ours, theirs) = (Found::fault(), Found::fault());
    let newer = json!({ "version": 99 }).to_string();
    theirs.sandbox.write("corpus/newer/finding.json", &newer);
    theirs.sandbox.write("corpus/damaged/finding.json", &theirs.file("finding.json")[..200]);
    theirs.run("corpus list").exits(0).prints(&theirs.id).logs("newer").logs("damaged");
    theirs.run("corpus show corpus/newer").exits(2).logs("99");
    assert_eq!(theirs.sandbox.read("corpus/newer/finding.json"), newer);

    let merge = format!("corpus merge --json {}", theirs.sandbox.corpus().display());
    let merged = ours.run(&merge).exits(0).json();
    assert_eq!((&merged["joined"], items(&merged["skipped"]).len()), (&json!([ours.id]), 2));
    let sightings = ours.finding()["sightings"].clone();
    let [own, other] = items(&sightings) else { panic!("{sightings:#}") };
    assert_ne!(own["environment"]["uuid"], other["environment"]["uuid"]);
    assert_eq!(*other, theirs.finding()["sightings"][0]);
    ours.run(&merge).exits(0);
    assert_eq!(ours.finding()["sightings"], sightings, "a second merge counts nothing twice");

    let added = ours.run(&format!("{merge} --corpus fleet")).exits(0).json();
    assert_eq!(added["added"], json!([ours.id]));
    assert_eq!(ours.sandbox.read(format!("fleet/{}/repro.cu", ours.id)), theirs.file("repro.cu"));
}

fn unpack(found: &Found, bundle: &str) -> BTreeMap<String, String> {
    let file = fs::File::open(found.sandbox.path(bundle)).unwrap();
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(file));
    let entries = archive.entries().unwrap().map(Result::unwrap);
    let files = entries.filter(|entry| entry.header().entry_type().is_file()).map(|mut entry| {
        let mut text = String::new();
        entry.read_to_string(&mut text).unwrap();
        let path = entry.path().unwrap();
        (path.strip_prefix(&found.id).unwrap().display().to_string(), text)
    });
    files.collect()
}

#[test]
fn a_report_needs_no_gpu_and_its_bundle_holds_no_home_path() {
    let found = Found::fault();
    found.sandbox.set("tools.worker", "[]");
    found.sandbox.set("tools.cuda", "'tmp'");
    let home = found.sandbox.path("home").display().to_string();
    let hostile = "<script>alert(1)</script>";
    let mut finding = found.finding();
    finding["not_covered"] = json!([format!("{hostile} in {home}/kernel.cu")]);
    found.sandbox.write(&format!("corpus/{}/finding.json", found.id), finding.to_string());

    let printed = found.run("report corpus/ID/").exits(0).prints("Fake H100").prints("nvcc ");
    assert_eq!(printed.stdout.trim_end(), found.file("report.md").trim_end());
    let page = found.file("report.html");
    assert!(page.contains("alert(1)") && !page.contains(hostile));

    found.run("report ID --bundle bug.tar.gz").exits(0).prints("Wrote bug.tar.gz");
    let files = unpack(&found, "bug.tar.gz");
    assert_eq!(
        Vec::from_iter(files.keys().cloned()),
        names_in(&found.sandbox.corpus().join(&found.id))
    );
    assert!(files["finding.json"].contains("/kernel.cu"));
    assert!(files.values().all(|text| !text.contains(&home)));
    found.run("report ID --bundle gone/bug.tar.gz").exits(2).logs("cannot write gone/bug.tar.gz");
}

#[test]
fn an_edited_kernel_runs_only_from_the_users_folder_and_its_dump_is_packed_only_if_asked() {
    let sandbox = Sandbox::with_gpus("fault");
    let file = "specimens/barrier_mismatch.cu";
    let kernel = fs::read_to_string(common::repository("kernels").join(file)).unwrap();
    sandbox.write(&format!("edited/{file}"), kernel + "// mine\n");
    let found = Found::within(sandbox, "--workload barrier-mismatch --kernels edited");
    found.run("replay ID").exits(3).logs("--kernels");
    found.sandbox.write("others/gemm.cu", "// mine too\n");
    found.run("replay ID --kernels others").exits(3).logs(file);
    assert_eq!(found.hits_and_trials("replay ID --kernels edited --trials 2", 1), json!([2, 2]));
    for (flag, packed) in [("", false), ("--with-dump", true)] {
        found.run(&format!("report ID --bundle bug.tar.gz {flag}")).exits(0);
        assert_eq!(unpack(&found, "bug.tar.gz").contains_key("dump.nvcudmp"), packed);
    }
}
