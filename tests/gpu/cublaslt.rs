//! cuBLASLt's calls that go beyond an exact product, and its known bugs.

use super::*;

const INFERENCE: &str = include_str!("../programs/inference.py");
/// No tile divides these, and a column of a mask has padding.
const M: u32 = 392;
const N: u32 = 264;
const K: u32 = 1040;

/// An epilogue by its name and its number, and the attribute that points to its further output.
type Output = (&'static str, u32, u32);
const BIAS_GRADIENT: Output = ("BGRADA", 256, 8);
const GELU_INPUT: Output = ("GELU_AUX", 160, 11);
const RELU_MASK: Output = ("RELU_AUX", 130, 11);

/// A line of a log that names no algorithm. `types` are those of A and B, of C and of D.
fn call(types: [&str; 3], batch: &str, operation: &str) -> String {
    let [input, c, d] = types;
    // The matrices of an fp8 output go by 16 elements.
    let m = if d.contains("8F") { M.next_multiple_of(16) } else { M };
    let layout = |dtype: &str, [rows, cols]: [u32; 2], is_transposed: bool| {
        let [rows, cols] = if is_transposed { [cols, rows] } else { [rows, cols] };
        let batch = batch.replace("PACKED", &(rows * cols).to_string());
        format!("[type={dtype} rows={rows} cols={cols} ld={rows} {batch}]")
    };
    let a = layout(input, [m, K], operation.contains("transa"));
    let b = layout(input, [K, N], operation.contains("transb"));
    let [c, d] = [c, d].map(|dtype| layout(dtype, [m, N], false));
    let compute = if input.ends_with("64F") { "64F" } else { "32F" };
    format!(
        "[Trace][cublasLtMatmul] A=0X100 Adesc={a} B=0X100 Bdesc={b} C=0X100 Cdesc={c} D=0X100 \
         Ddesc={d} computeDesc=[computeType=COMPUTE_{compute} {operation}] algo=[] workSpace=0X100 \
         workSpaceSizeInBytes=33554432 beta=0 outOfPlace=0 stream=0X0\n"
    )
}

fn with_epilogue(name: &str, batch: &str) -> String {
    let transposed = if name == "BGRADB" { "transb=OP_T" } else { "" };
    call(["R_16F"; 3], batch, &format!("{transposed} epilogue=EPILOGUE_{name} epilogueAuxLd=512"))
}

fn with_scales(a: &str, b: &str) -> String {
    let operation = format!("transa=OP_T aScaleMode={a}_32F bScaleMode={b}_32F");
    call(["R_8F_E4M3", "R_16BF", "R_16BF"], "", &operation)
}

fn one_of_each_kind() -> Vec<String> {
    let strided = "batchCount=3 stridedBatchOffset=PACKED";
    let arrays = "batchCount=3 batchMode=POINTER_ARRAY";
    let epilogues = "GELU GELU_BIAS GELU_AUX GELU_AUX_BIAS RELU_AUX RELU_AUX_BIAS DRELU DRELU_BGRAD \
                     DGELU DGELU_BGRAD BGRADA BGRADB";
    let amax = "transa=OP_T amaxDPointer=0x100";
    let aux_amax = "epilogue=EPILOGUE_GELU_AUX_BIAS epilogueAuxLd=512 epilogueAuxAmaxPointer=0x100";
    let mut calls = Vec::from_iter(epilogues.split(' ').map(|name| with_epilogue(name, "")));
    calls.extend([
        with_epilogue("RELU_AUX_BIAS", strided),
        with_epilogue("DGELU_BGRAD", strided),
        with_scales("OUTER_VEC", "OUTER_VEC"),
        with_scales("VEC128", "VEC128"),
        with_scales("VEC128", "BLK128x128"),
        with_scales("BLK128x128", "VEC128"),
        call(["R_8F_E4M3", "R_16BF", "R_8F_E4M3"], "", amax),
        call(["R_8F_E4M3", "R_16F", "R_8F_E4M3"], "", &format!("{amax} {aux_amax}")),
        call(["R_16BF"; 3], arrays, ""),
        call(["R_64F"; 3], arrays, ""),
        call(["R_64F"; 3], "", "epilogue=EPILOGUE_BIAS"),
        call(["C_32F"; 3], strided, "transa=OP_C"),
        call(["C_64F"; 3], "", "transb=OP_C"),
    ]);
    calls
}

/// What `calls.log` holds must all pass, and so many times against a control.
fn passes(bench: &Bench, calls: usize, against_a_control: usize) {
    let ran =
        bench.run("run --gpu 0 --minutes 0.15 --seed 1 --logged-only --cublaslt-log calls.log");
    let summary = ran.json();
    let answer = &summary["your_calls"];
    assert!(answer["verdict"] == "passed" && answer["passed"] == calls, "{summary:#}");
    assert_eq!(answer["passed_against_a_control"], against_a_control);
    println!("{calls} calls passed in {} launches", summary["gpus"][0]["workloads"][0]["launches"]);
    ran.exits(0);
}

#[test]
fn no_kind_of_call_is_skipped() {
    let (bench, calls) = (Bench::new(), one_of_each_kind());
    fs::write(bench.path("calls.log"), calls.concat()).unwrap();
    let summary = bench.run("run --dry-run --cublaslt-log calls.log").exits(0).json();
    assert!(summary["distinct_calls"] == calls.len() && summary["skipped"] == 0, "{summary:#}");
}

#[test]
#[ignore = "needs a Hopper GPU and PyTorch"]
fn a_pytorch_log_with_gelu_and_row_wise_scales_replays_with_no_call_skipped() {
    let bench = Bench::new();
    let mut python = Command::new("python3");
    python.envs([("CUBLASLT_LOG_LEVEL", "2"), ("CUBLASLT_LOG_FILE", "calls.log")]);
    Ran::of(python.args(["-c", INFERENCE]).current_dir(&bench.0)).exits(0);
    let log = read(bench.0.path(), "calls.log");
    print!("{log}");
    let count = |text| log.matches(text).count();
    assert_eq!([count("EPILOGUE_GELU_BIAS"), count("aScaleMode=OUTER_VEC_32F")], [1, 2]);
    passes(&bench, 3, 1);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn every_kind_of_call_passes() {
    let (bench, calls) = (Bench::new(), one_of_each_kind());
    fs::write(bench.path("calls.log"), calls.concat()).unwrap();
    // Row scales, real types in arrays and fp64 have an exact reference.
    passes(&bench, calls.len(), calls.len() - 4);
}

/// Hunts in one call, with the library of `spoil_cublaslt.c`.
fn a_planted_bug_is_reproduced((name, epilogue, attribute): Output, by: &str, says: [&str; 2]) {
    let bench = Bench::new();
    fs::write(bench.path("calls.log"), with_epilogue(name, "")).unwrap();
    fs::write(bench.path("spoil.c"), include_str!("spoil_cublaslt.c")).unwrap();
    let (real, spoiled) = (bench.tool("cuBLASLt"), bench.path("libspoiled.so"));
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "spoil.c"]).arg(&real).arg("-o").arg(&spoiled);
    cc.arg(format!("-Wl,-rpath,{}", real.parent().unwrap().display()));
    cc.args([
        format!("-DEPILOGUE={epilogue}"),
        format!("-DOUTPUT={attribute}"),
        format!("-DBY=\"{by}\""),
    ]);
    Ran::of(cc.current_dir(&bench.0)).exits(0);
    let options = "--seed 1 --logged-only --cublaslt-log calls.log --cublaslt-lib";
    let (folder, finding) =
        bench.hunt_with(&format!("{options} {}", spoiled.display()), "wrong-result");
    let report = read(&folder, "report.md");
    report.lines().filter(|line| line.contains(says[1])).for_each(|line| println!("{line}"));
    assert!(says.iter().all(|text| report.contains(text)), "{report}");
    let side = |name: &str| finding["minimal"]["case"]["params"][name].as_u64().unwrap_or(1);
    assert!(side("m") * side("n") * side("k") < u64::from(M * N), "{report}");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn a_bias_gradient_that_differs_from_its_control_is_reproduced() {
    let says = ["wrong values", "`bias_gradient` has no exact reference"];
    a_planted_bug_is_reproduced(BIAS_GRADIENT, "race", says);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn an_auxiliary_output_that_is_never_written_is_reproduced() {
    let says = ["outputs never written", "`aux` has no exact reference"];
    a_planted_bug_is_reproduced(GELU_INPUT, "omission", says);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn a_write_outside_a_mask_is_reproduced() {
    let says = ["writes outside its buffers", "`aux` has no exact reference"];
    a_planted_bug_is_reproduced(RELU_MASK, "overrun", says);
}

#[test]
#[ignore = "needs a Hopper GPU, and cuBLASLt 13.1.0"]
fn an_empty_corpus_gets_the_two_public_bugs_and_they_are_known() {
    let ids = ["cublaslt-wrong-result-a6e03150", "cublaslt-wrong-result-51b8aba5"];
    let (bench, started) = (Bench::new(), Instant::now());
    let mut running =
        bench.start("run --gpu 0 --minutes 1.5 --seed 1 --workload cublaslt --allow-known");
    let is_reported = |folder: PathBuf| folder.join("report.html").exists();
    running.wait_for("both reports, and no finding without one", |_| {
        let folders = fs::read_dir(bench.path("corpus")).into_iter().flatten().flatten();
        let mut findings =
            folders.map(|it| it.path()).filter(|it| it.join("finding.json").exists());
        ids.iter().all(|id| is_reported(bench.path("corpus").join(id))) && findings.all(is_reported)
    });
    println!("both were reported after {:.1?}", started.elapsed());
    let ran = running.stop(Signal::SIGTERM);
    let summary = ran.json();
    for id in ids {
        let found = items(&summary["findings"]).iter().find(|found| found["id"] == id);
        assert!(found.is_some_and(|found| found["known_library_bug"] == true), "{summary:#}");
    }
    // The signal may have cut short the work on a later finding, which has no label until it is minimised.
    let is_known = |found: &Value| found["known_library_bug"] == true;
    let mut minimised = items(&summary["findings"]).iter().filter(|it| it["minimised"] == true);
    assert!(minimised.all(is_known), "{summary:#}");
    ran.exits(i32::from(!items(&summary["findings"]).iter().all(is_known)));
}
