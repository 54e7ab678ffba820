//! `--stall-libraries`, through the Sanitizer API of the machine's toolkit.

use regex::Regex;

use super::*;

const STALLED_CALLS: u64 = 10_000;

fn only_workload(summary: &Value) -> &Value {
    let [covered] = items(&summary["gpus"][0]["workloads"]) else { panic!("{summary:#}") };
    covered
}

/// Prints the rate, and returns the count.
fn stalled_launches(summary: &Value) -> u64 {
    let (covered, seconds) = (only_workload(summary), summary["seconds"].as_f64().unwrap());
    let [launches, stalled] =
        ["launches", "stalled_launches"].map(|it| covered[it].as_u64().unwrap());
    println!(
        "{}: {stalled} of {launches} launches stalled, {:.0} a second, in {} kernels at {} of {} sites",
        covered["workload"],
        stalled as f64 / seconds,
        covered["variants"],
        covered["sites_stalled"],
        covered["sites"]
    );
    stalled
}

#[test]
#[ignore = "needs a Hopper GPU and the Sanitizer API"]
fn a_specimen_that_is_loaded_as_a_closed_kernel_is_found_minimised_and_reproduced() {
    let bench = Bench::new();
    // The API's own delays are enough to show `refill-race`, which then is no finding.
    let (folder, finding) = bench.hunt("peer-read", "wrong-result", "--stall-libraries");
    let [stall] = items(&finding["minimal"]["case"]["plan"]["stalls"]) else {
        panic!("{finding:#}")
    };
    assert_eq!(stall["site"]["is_closed"], true, "{stall:#}");
    assert!(read(&folder, "repro.cu").contains("sanitizerPatchModule"));
    println!(
        "{stall}, minimal {}, reproducer {}",
        finding["minimal"]["rate"], finding["reproducer"]
    );
    let id = folder.file_name().unwrap().display();
    bench.run(&format!("replay {id} --gpu 0 --trials 20")).exits(1);
}

#[test]
#[ignore = "needs a Hopper GPU and the Sanitizer API"]
fn its_twin_is_clean_as_a_closed_kernel() {
    let line = "run --gpu 0 --minutes 0.1 --stall-libraries --workload peer-read-fixed";
    let summary = Bench::new().run(line).exits(0).json();
    let covered = only_workload(&summary);
    assert!(stalled_launches(&summary) >= 1000 && covered["sites_stalled"] == covered["sites"]);
}

#[test]
#[ignore = "needs a Hopper GPU and the Sanitizer API"]
fn a_race_in_a_programs_closed_kernel_is_found_and_its_fix_is_clean() {
    let bench = Bench::with_programs();
    // Its name alone makes it a closed kernel.
    for build in ["-o racy", "-DFIX -o fixed"] {
        let line = format!("-arch=sm_90a -Dshare_tiles=nvjet_tiles refill_race.cu {build}");
        let (nvcc, line) = (bench.tool("nvcc"), line.split(' '));
        let libraries = nvcc.ancestors().nth(2).unwrap().join("lib");
        let mut nvcc = Command::new(&nvcc);
        Ran::of(nvcc.args(line).env("LIBRARY_PATH", libraries).current_dir(&bench.0)).exits(0);
    }
    let exec = "exec --gpu 0 --mode runs --minutes 0.5 --runs 2 --same-output --stall-libraries";
    bench.run(&format!("{exec} -- ./fixed")).exits(0);
    let summary = bench.run(&format!("{exec} -- ./racy")).exits(1).json();
    let report = read(&bench.path(summary["findings"][0]["path"].as_str().unwrap()), "report.md");
    assert!(report.contains("was stalled as a closed kernel"), "{report}");
}

/// Whatever it finds must fail with no stall too, as the library's known bugs do.
#[test]
#[ignore = "needs a Hopper GPU and the Sanitizer API"]
fn ten_thousand_stalled_calls_of_cublaslt_give_no_false_alarm() {
    let bench = Bench::new();
    // Its time is for stalls, and not for shrinking those bugs.
    fs::write(bench.path("stressd.toml"), "corpus = 'corpus'\n[minimize]\nseconds = 1\n").unwrap();
    let ran = bench.run("run --gpu 0 --minutes 0.5 --seed 2 --stall-libraries --log-level debug");
    let summary = ran.json();
    for found in items(&summary["findings"]) {
        let report = read(&bench.path(found["path"].as_str().unwrap()), "report.md");
        assert!(!report.contains("was stalled as a closed kernel"), "{report}");
    }
    assert!(summary["gpus"][0]["error"].is_null(), "{summary:#}");
    assert_eq!(only_workload(&summary)["variants_left_out"], 0, "{summary:#}");
    assert!(stalled_launches(&summary) >= STALLED_CALLS);

    let splits = Regex::new(r" splits=([2-9]|\d\d)").unwrap();
    let stalled = ran.stderr.lines().filter(|line| line.contains("stalled a closed kernel"));
    let tf32_split_k =
        stalled.filter(|line| line.contains("compute=tf32") && splits.is_match(line)).count();
    println!("{tf32_split_k} stalled trials of TF32 split-K");
    assert!(tf32_split_k > 0);
}

#[test]
#[ignore = "needs a Hopper GPU, the Sanitizer API and PyTorch"]
fn cudnns_attention_and_a_product_of_pytorchs_are_stalled_with_no_false_alarm() {
    let bench = Bench::new();
    fs::write(bench.path("closed.py"), include_str!("../programs/closed.py")).unwrap();
    let line =
        "exec --gpu 0 --mode runs --runs 1 --no-patching --stall-libraries -- python3 closed.py";
    let summary = bench.run(line).exits(0).json();
    // The controls come first, then the survey, and last the run under stalls.
    let times = read(bench.0.path(), "times");
    for (column, name) in ["sdpa", "nvjet"].into_iter().enumerate() {
        let is_it = |kernel: &&Value| kernel["symbol"].as_str().unwrap().contains(name);
        let kernel = items(&summary["kernels"]).iter().find(is_it).unwrap();
        assert!(kernel["stalled_launches"].as_u64() >= Some(150), "{kernel:#}");
        let times = times.lines().map(|line| line.split(' ').nth(column).unwrap().parse().unwrap());
        println!("{kernel}\nµs a call, run by run: {:.0?}", times.collect::<Vec<f64>>());
    }
}
