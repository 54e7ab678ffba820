//! `stressd capture`, and the hunt in what it stores.

use super::exec::{BUGGY, check_each};
use super::*;

const ONLY_IN_GRAPHS: &str = "empty_count";
/// It overwrites a batch of indices in shared memory with no barrier after their last read.
const PYTORCHS_OWN_RACE: &str = "embedding_backward_feature_kernel";

fn beside_pytorchs_own_race(summary: &Value) -> Vec<&Value> {
    let is_other = |found: &&Value| !found["title"].to_string().contains(PYTORCHS_OWN_RACE);
    items(&summary["findings"]).iter().filter(is_other).collect()
}

/// The summary of a hunt in the launches of one run.
fn replays(bench: &Bench, command: &str) -> Value {
    let hunt = format!("exec --gpu 0 --mode replay --minutes 3 --max-faults 8 -- {command}");
    let ran = bench.run(&hunt);
    let summary = ran.json();
    ran.exits(i32::from(!items(&summary["findings"]).is_empty()));
    let replayed = items(&summary["gpus"][0]["workloads"]);
    let stalled: u64 = replayed.iter().map(|it| it["stalled_launches"].as_u64().unwrap()).sum();
    println!(
        "{command}: {} kernels, {stalled} stalled replays in {} s",
        replayed.len(),
        summary["seconds"]
    );
    summary
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn replays_find_the_programs_races_and_their_reproducers_fail_by_hand() {
    let bench = Bench::with_programs();
    // The first one's atomics take a flag, so its differences are only listed.
    let programs = || BUGGY.iter().filter(|it| !["early_flag", ONLY_IN_GRAPHS].contains(&it.name));
    bench.build(programs().map(|program| program.build("")));
    let nvcc = bench.tool("nvcc");
    check_each(programs(), |program| {
        let summary = replays(&bench, &format!("./{}", program.name));
        let found = items(&summary["findings"]).iter().find(|it| it["kind"] == program.kind);
        let folder = bench.path(found.unwrap()["path"].as_str().unwrap());
        assert!(found.unwrap()["reproducer_verified"] == true, "{}", read(&folder, "report.md"));
        let empty = TempDir::new().unwrap();
        for name in ["repro.cu", "repro.module", "repro.data"] {
            fs::copy(folder.join(name), empty.path().join(name)).unwrap();
        }
        let mut build = Command::new(&nvcc);
        Ran::of(build.args("-std=c++17 repro.cu -ldl -o repro".split(' ')).current_dir(&empty))
            .exits(0);
        Ran::of(Command::new(empty.path().join("repro")).current_dir(&empty)).exits(1);
    });
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn replays_pass_the_fixes() {
    let bench = Bench::with_programs();
    let programs = || BUGGY.iter().filter(|it| it.name != ONLY_IN_GRAPHS);
    bench.build(programs().map(|program| program.build("-DFIX")));
    check_each(programs(), |program| {
        let summary = replays(&bench, &format!("./{}", program.name));
        assert!(items(&summary["findings"]).is_empty(), "{summary:#}");
    });
}

#[test]
#[ignore = "needs a Hopper GPU and PyTorch"]
fn replays_find_the_one_race_of_a_pytorch_script() {
    let summary = replays(&Bench::with_programs(), "python3 triton_race.py racy");
    let [found] = beside_pytorchs_own_race(&summary)[..] else { panic!("{summary:#}") };
    assert!(found["title"].to_string().contains("centre_and_mirror") && found["minimised"] == true);
}

#[test]
#[ignore = "needs a Hopper GPU and PyTorch"]
fn replays_cover_pytorch_training_with_no_false_alarm() {
    check_each(["eager", "compiled"], |mode| {
        let summary = replays(&Bench::with_programs(), &format!("python3 train.py {mode} losses"));
        assert!(beside_pytorchs_own_race(&summary).is_empty(), "{summary:#}");
        let (replayed, skipped) =
            (&summary["gpus"][0]["workloads"], &summary["gpus"][0]["skipped"]);
        let open = items(skipped).iter().filter(|it| !it["reason"].to_string().contains("closed"));
        assert!(9 * open.count() <= items(replayed).len(), "{skipped:#}");
    });
}
