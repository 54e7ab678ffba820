//! Against `tests/fixtures/cublaslt/fake.c`, which computes nothing but records each matmul.

use super::*;
use crate::error::Exit;
use crate::recipe::{Algorithm, Compute, Layout, Order};

const WORKSPACE: u64 = 1 << 20;

fn fake(flags: &[&str]) -> anyhow::Result<Library> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("libcublasLt.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/cublaslt/fake.c");
    let mut cc = std::process::Command::new("cc");
    assert!(
        cc.args(["-shared", "-fPIC", source]).args(flags).arg("-o").arg(&path).status()?.success()
    );
    Library::load(&path)
}

fn problem() -> Problem {
    let layout = |ld| Layout::new(Dtype::F16, Order::ColumnMajor, ld);
    Problem::product([64, 8, 1024], layout(64), layout(1024), layout(64))
}

fn prepare(
    library: &mut Library,
    problem: &Problem,
    algorithm: Algorithm,
) -> Result<Prepared, Invalid> {
    library.prepare(problem, &LtMatmul::new(Compute::F16, algorithm), WORKSPACE).unwrap()
}

/// Alpha, beta, C, the bias, the algorithm's hidden setting and the count of heuristic queries.
fn run(library: &Library, prepared: &Prepared) -> Result<[u64; 6], LtError> {
    let mut record = [0; 6];
    let workspace = record.as_mut_ptr() as u64;
    let address = |buffer| match buffer {
        Buffer::C => 3,
        Buffer::D => 4,
        Buffer::Bias => 5,
        Buffer::Scratch(0) => workspace,
        _ => 0,
    };
    // SAFETY: the fake touches only the workspace, in which it writes six words.
    unsafe { library.enqueue(prepared, address, ptr::null_mut()) }.map(|()| record)
}

#[test]
fn a_missing_library_or_function_is_named() {
    let missing = Library::load(Path::new("/nonexistent/libcublasLt.so"));
    let partial = fake(&["-DcublasLtMatmulAlgoCheck=renamed"]);
    for (result, name) in [(missing, "/nonexistent"), (partial, "cublasLtMatmulAlgoCheck")] {
        let error = result.err().unwrap();
        assert_eq!(Exit::of(&error), Exit::CannotRun);
        assert!(error.to_string().contains(name), "{error}");
    }
}

#[test]
fn a_call_gets_its_scalars_and_addresses() {
    let mut library = fake(&[]).unwrap();
    let problem =
        Problem { alpha: 3, beta: -1, c: Addend::InPlace, bias: Some(Dtype::F16), ..problem() };
    let prepared = prepare(&mut library, &problem, Algorithm::Heuristic(0)).unwrap();
    assert_eq!(run(&library, &prepared).unwrap()[..4], [0x4200, 0xbc00, 4, 5]);
    assert_eq!([Dtype::F16, Dtype::F32, Dtype::I32].map(|dtype| scalar(0, dtype)), [0; 3]);
    assert_eq!([Dtype::F32, Dtype::I32].map(|dtype| scalar(1, dtype)), [0x3f80_0000, 1]);
    assert_eq!([Dtype::C32, Dtype::C64].map(|dtype| scalar(2, dtype)), [1 << 30, 1 << 62]);
}

#[test]
fn a_pinned_algorithm_runs_as_it_was_offered_from_one_query() {
    let mut library = fake(&[]).unwrap();
    let mut prepare = |algorithm| prepare(&mut library, &problem(), algorithm);
    let [first, second] =
        [0, 1].map(|rank| prepare(Algorithm::Heuristic(rank)).unwrap().algorithm());
    assert_eq!((first.id, first.splits, first.cluster, second.splits), (66, 4, 5, 1));
    assert!(prepare(Algorithm::Heuristic(2)).is_err());
    assert_eq!(prepare(Algorithm::OtherThan(first)).unwrap().algorithm(), second);
    let offered = prepare(Algorithm::Pinned(first)).unwrap();
    let built = prepare(Algorithm::Pinned(AlgoConfig { splits: 3, ..first })).unwrap();
    assert_eq!(run(&library, &offered).unwrap()[4..], [1, 1]);
    assert_eq!(run(&library, &built).unwrap()[4..], [0, 1]);

    let call =
        LtMatmul { allow_split_k: false, ..LtMatmul::new(Compute::F16, Algorithm::Heuristic(0)) };
    assert_eq!(library.prepare(&problem(), &call, WORKSPACE).unwrap().unwrap().algorithm(), second);
}

#[test]
fn a_shrunk_algorithm_must_still_be_vouched_for() {
    let mut library = fake(&[]).unwrap();
    let first = prepare(&mut library, &problem(), Algorithm::Heuristic(0)).unwrap().algorithm();
    let misaligned = Problem { a: Layout { offset: 1, ..problem().a }, ..problem() };
    for (problem, config, reason) in [
        (problem(), AlgoConfig { tile: 20, ..first }, "AlgoCheck"),
        (problem(), AlgoConfig { splits: 16, ..first }, "workspace"),
        (Problem { k: 100, ..problem() }, AlgoConfig { splits: 3, ..first }, "too short"),
        (misaligned, AlgoConfig { splits: 3, ..first }, "aligned"),
    ] {
        let error = prepare(&mut library, &problem, Algorithm::Pinned(config)).err().unwrap();
        assert!(error.0.contains(reason), "{error}");
    }
}

#[test]
fn configurations_beyond_the_heuristics_keep_to_the_capabilities() {
    let mut library = fake(&[]).unwrap();
    let mut seen = std::collections::HashSet::new();
    for seed in 0..300 {
        let beyond = Algorithm::Beyond { rank: seed % 8, seed };
        let [it, again] =
            [0; 2].map(|_| prepare(&mut library, &problem(), beyond).unwrap().algorithm());
        assert_eq!(it, again);
        assert!(
            [15, 17].contains(&it.tile) && it.stages == 0 && it.swizzle == 0 && it.custom <= 2,
            "{it:?}"
        );
        assert!(matches!((it.splits, it.reduction), (1, 0) | (2..=8, 2 | 4)), "{it:?}");
        seen.insert(it);
    }
    assert!(seen.len() > 50, "{}", seen.len());
}

#[test]
fn only_an_offered_algorithm_can_fail() {
    let mut library = fake(&["-DMATMUL_STATUS=13"]).unwrap();
    let offered = prepare(&mut library, &problem(), Algorithm::Heuristic(0)).unwrap();
    let beyond = prepare(&mut library, &problem(), Algorithm::Beyond { rank: 0, seed: 0 }).unwrap();
    assert!(matches!(run(&library, &offered), Err(LtError::Failed(_))));
    assert!(matches!(run(&library, &beyond), Err(LtError::Refused(_))));
}
