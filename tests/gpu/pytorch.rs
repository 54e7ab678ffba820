//! `stressd exec` and `stressd trace` on the Python programs of `tests/programs`. `python3` must have
//! PyTorch 2.11 and its Triton.

use super::*;

/// A compiled model sums some gradients with atomics, in any order.
const LOSS_TOLERANCE: f64 = 2e-3;

/// Every run that came to its end has the losses of a plain one.
fn trains_as_without_stressd(mode: &str, exit: i32) -> Value {
    let bench = Bench::with_programs();
    let mut plain = Command::new("python3");
    Ran::of(plain.args(["train.py", mode, "losses"]).current_dir(&bench.0)).exits(0);
    let command = format!("-- python3 train.py {mode} losses");
    let runs = || -> Vec<Vec<f64>> {
        let losses = |line: &str| line.split(' ').map(|loss| loss.parse().unwrap()).collect();
        read(bench.0.path(), "losses").lines().map(losses).collect()
    };

    let summary = bench.run(&format!("exec --gpu 0 --runs 1 {command}")).exits(exit).json();
    let after_exec = runs().len();
    let count = |field: &str| summary[field].as_u64().unwrap() as usize;
    assert_eq!(after_exec, 1 + count("controls") + count("runs"), "{summary:#}");
    assert!(summary["kernels"].to_string().contains("cudnn_generated"), "{summary:#}");
    assert_eq!(summary["notes"], json!([]));
    let traced = bench.run(&format!("trace --gpu 0 {command}")).exits(exit).json();
    assert!(
        exit != 0 || traced["not_traced"].to_string().contains("cudnn_generated"),
        "{traced:#}"
    );

    let runs = runs();
    assert!(runs.len() > after_exec && runs.iter().all(|run| run.len() == runs[0].len()));
    let pairs = runs.iter().flat_map(|run| run.iter().zip(&runs[0]));
    let furthest = pairs.map(|(loss, plain)| (loss / plain - 1.0).abs()).max_by(f64::total_cmp);
    println!("{mode}: {} runs, losses within {furthest:?} of the plain one's", runs.len() - 1);
    assert!(furthest.unwrap() <= LOSS_TOLERANCE, "{runs:?}");
    summary
}

#[test]
#[ignore = "needs a Hopper GPU and PyTorch"]
fn eager_training_keeps_its_losses_and_is_called_untested() {
    assert_eq!(trains_as_without_stressd("eager", 3)["stalled_launches"], 0);
}

#[test]
#[ignore = "needs a Hopper GPU and PyTorch"]
fn compiled_training_keeps_its_losses_and_is_told_what_checked_them() {
    let summary = trains_as_without_stressd("compiled", 0);
    assert_eq!(summary["checked_by"], json!(["exit-status", "non-finite"]));
    let share = |of: &str| summary["stalled_share"][of].as_f64().unwrap();
    assert!([share("launches"), share("gpu_time")].iter().all(|it| (0.02..0.9).contains(it)));
}

#[test]
#[ignore = "needs a Hopper GPU and PyTorch"]
fn a_wgmma_race_is_found_and_its_fix_passes() {
    let bench = Bench::with_programs();
    let exec =
        |mode| bench.run(&format!("exec --gpu 0 --runs 2 -- python3 wgmma_refill.py {mode}"));
    let summary = exec("racy").exits(1).json();
    assert!(summary["findings"][0]["title"].to_string().contains("refill"), "{summary:#}");
    exec("fixed").exits(0);
}

#[test]
#[ignore = "needs a GPU and PyTorch"]
fn tritons_spin_lock_keeps_working_and_has_a_fuse() {
    let bench = Bench::with_programs();
    let exec = |mode| {
        bench.run(&format!("exec --gpu 0 --force-waits --runs 2 -- python3 triton_lock.py {mode}"))
    };
    exec("free").exits(0);
    let found = &exec("held").exits(1).json()["findings"][0];
    let is_at_the_lock = found["title"].to_string().contains("atomic_cas");
    assert!(found["kind"] == "hang" && is_at_the_lock, "{found:#}");
}
