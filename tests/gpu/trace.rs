//! `stressd trace` on a workload and on the programs of `tests/programs`.

use super::*;

/// Each role's row of this kind at the line that has this text.
fn rows<'a>(kernel: &'a Value, kind: &str, text: &str) -> Vec<&'a Value> {
    let all = items(&kernel["roles"]).iter().flat_map(|role| items(&role["rows"]));
    let is_it = |row: &&Value| row["kind"] == kind && row["at"]["text"].to_string().contains(text);
    let found: Vec<&Value> = all.filter(is_it).collect();
    assert!(!found.is_empty(), "no {kind} at {text}: {kernel:#}");
    found
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn trace_shows_a_stalled_producer_as_that_much_wait() {
    let bench = Bench::with_programs();
    let mut nvcc = bench.command("nvcc -arch=sm_90a handover.cu -o handover");
    Ran::of(nvcc.env("STRESSD_TRACE", "1")).exits(0);
    let source = read(bench.0.path(), "handover.cu");
    let line = 1 + source.lines().position(|line| line.contains("// the producer")).unwrap();
    let stall = format!("--stall handover.cu:{line},warp=0,ns=20000,visits=4");
    let traced = bench.run(&format!("trace --gpu 0 --force-waits {stall} -- ./handover")).exits(0);
    let kernel = &traced.json()["kernels"][0];
    let ns = |kind, text| rows(kernel, kind, text)[0]["per_warp_ns"].as_f64().unwrap();
    let (slept, waited) = (ns("stall", "the producer"), ns("wait", "the consumers"));
    println!("the producer slept {slept} ns, and each consumer waited {waited} ns");
    // `nanosleep` gives up to twice what it is asked for.
    assert!((40_000.0..=165_000.0).contains(&slept) && (waited / slept - 1.0).abs() <= 0.1);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn trace_costs_the_tma_gemm_little() {
    let bench = Bench::new();
    let traced = bench.run("trace --gpu 0 --workload tma --out tma.json").exits(0).json();
    let kernel = &traced["kernels"][0];
    let ns = |field: &str| kernel["overhead"][field].as_f64().unwrap();
    println!("tma: {} ns traced, {} ns untouched", ns("traced_ns"), ns("untraced_ns"));
    assert!(ns("traced_ns") <= 1.15 * ns("untraced_ns"), "{kernel:#}");
    assert!(kernel["dropped_events"] == 0 && kernel["untraced_warps"] == 0, "{kernel:#}");
    let waits = |kernel: &Value| -> u64 {
        let waits = rows(kernel, "wait", "try_wait(&full[stage], lap)");
        waits.iter().map(|row| row["count"].as_u64().unwrap()).sum()
    };
    let (tiles, steps_of_k, consumer_warps) = (32 * 16, 64, 8);
    assert_eq!(waits(kernel), tiles * steps_of_k * consumer_warps, "{kernel:#}");
    let halved = bench.run("trace --gpu 0 --workload tma --param k=2048").exits(0).json();
    assert_eq!(2 * waits(&halved["kernels"][0]), waits(kernel), "{halved:#}");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn trace_under_pressure_tells_what_bounds_a_kernel() {
    let bench = Bench::with_programs();
    bench.build(["bounds.cu -o bounds".into()]);
    for (mode, expected) in [("copy", "dram"), ("l2", "l2"), ("fma", "neither")] {
        let result = bench.run(&format!("trace --gpu 0 --pressure -- ./bounds {mode}")).exits(0);
        let result = result.json();
        println!("{mode}: {} {}", result["sensitive_to"], result["pressure"]);
        assert_eq!(result["sensitive_to"], expected);
    }
}
