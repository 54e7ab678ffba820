//! Made-up findings of each kind, for this module's tests.

use std::sync::Arc;

use crate::case::{Case, Need, Params, Pick, Site, Stall, Visits};
use crate::device::Device;
use crate::finding::{
    Environment, Finding, Minimal, Observation, Overtaker, Reproducer, Sides, Sighting, SweepCell,
    Variation, Workaround,
};
use crate::recipe::{Dtype, Layout, Order, Problem, Recipe};
use crate::verdict::{
    ErrorClass, Evidence, Failure, Fault, Hang, NvmlSample, NvmlTrace, NvmlVerdict, Rate,
    SourceLine, StuckWait, Triage, WarpGroup, WarpId, WrongElement, WrongResult,
};

pub const HOSTILE: &str = "\"'><script>x</script><img src=\"x\"/> ]]> &x; | ``` */ {{ x }} \x1b[2J\0\r\n# evil\n#error evil \\";

pub const UUID: &str = "GPU-1b2c3d4e-5f60-7182-93a4-b5c6d7e8f901";

fn rate(hits: u32, trials: u32) -> Rate {
    Rate { hits, trials }
}

fn sighting(uuid: &str) -> Sighting {
    let environment = Environment {
        gpu: "NVIDIA H100 80GB HBM3".into(),
        uuid: uuid.into(),
        capability: "9.0".into(),
        driver: "580.95.05".into(),
        cuda: "13.0".into(),
        libraries: [("NVRTC".into(), "13.0".into())].into(),
        os: "Ubuntu 24.04".into(),
        variables: [("CUDA_VISIBLE_DEVICES".into(), uuid.into())].into(),
        stressd: "0.1.0".into(),
    };
    let time = || String::from("2026-01-02T03:04:05Z");
    Sighting {
        environment,
        hits: 1,
        first_seen: time(),
        last_seen: time(),
        failing_shipped_cases: Default::default(),
    }
}

fn finding(case: Case, failure: Failure, evidence: Evidence, rate: Option<Rate>) -> Finding {
    let minimal = rate.map(|rate| Minimal {
        case: case.clone(),
        failure: failure.clone(),
        rate,
        complete: true,
    });
    let first = Observation { case, failure };
    Finding { minimal, ..Finding::new(first, Device::h100(), evidence, sighting(UUID)) }
}

pub fn hang() -> Finding {
    let site = Site::example("mbarrier.try_wait", 34, "wait(&full, parity);  // the tile");
    let mut case = Case::plain("pipeline", Params::default().with("tiles", 2_u32));
    case.plan.stalls.push(Stall {
        site: Arc::new(site.clone()),
        launches: Pick::ALL,
        ctas: Pick::ALL,
        warps: 1 << 3,
        visits: Visits { skip: 0, count: 1 },
        ns: 400,
    });
    let wait = |cta| StuckWait {
        site: site.clone(),
        launch: 0,
        cta,
        warp: 3,
        address: 0x2400,
        parity: Some(0),
    };
    let failure =
        Failure::Hang(Hang { waits: vec![wait(0), wait(1)], launch: Some(0), forced: false });
    let group = |line, instruction: &str, warps: &[u32]| WarpGroup {
        at: vec![SourceLine { file: "kernel.cu".into(), line, own: false, text: String::new() }],
        instruction: Some(instruction.into()),
        count: 2 * warps.len() as u32,
        warps: warps.iter().map(|&warp| WarpId { cta: [0; 3], warp }).collect(),
    };
    let groups = vec![group(32, "BAR.SYNC 0x0", &[0, 1, 2, 4, 5, 6, 7]), group(34, "NOP", &[3])];
    let sample = |step: i64| NvmlSample {
        ms: step * 100,
        gpu: Some(if step < 3 { 60 } else { 100 }),
        memory: Some(if step < 3 { 12 } else { 0 }),
        power_w: Some(if step < 2 { 240 } else { 122 }),
        ..NvmlSample::default()
    };
    let evidence = Evidence {
        nvml: Some(NvmlTrace {
            samples: (-4..9).map(sample).collect(),
            verdict: NvmlVerdict::HangSignature,
        }),
        triage: Some(Triage { kernel: Some("pipeline".into()), groups, ..Triage::default() }),
        ..Evidence::default()
    };
    let mut finding = finding(case, failure, evidence, Some(rate(97, 100)));
    finding.sightings.push(sighting("GPU-99887766-5f60-7182-93a4-b5c6d7e8f901"));
    finding.experiments =
        [("no stall", 0, 2000), ("tiles=1, not 2", 0, 200), ("warp 1, not 3", 21, 40)]
            .map(|(change, hits, trials)| Variation {
                change: change.into(),
                rate: rate(hits, trials),
                is_control: trials == 2000,
            })
            .into();
    let barrier = Site::example("bar.sync", 32, "__syncthreads();");
    for (ns, hits) in [(100, 0), (200, 3), (400, 12), (1600, 20), (25_600, 20)] {
        finding.stall_sweep.push(SweepCell { site: site.clone(), ns, rate: rate(hits, 20) });
        finding.stall_sweep.push(SweepCell { site: barrier.clone(), ns, rate: rate(0, 20) });
    }
    finding.reproducer = Some(Reproducer::Verified {
        rate: rate(20, 20),
        stall_ns: vec![800],
        stall_ctas: vec![Pick::ALL],
        from_ptx: false,
        program_data_bytes: None,
    });
    finding
}

pub fn fault() -> Finding {
    let failure = Fault { error: "CUDA_ERROR_ILLEGAL_INSTRUCTION".into(), launch: Some(0) };
    let triage = Triage {
        exception: Some("Warp Illegal Instruction".into()),
        exception_at: Some(SourceLine {
            file: "inputs.cuh".into(),
            line: 4,
            own: false,
            text: String::new(),
        }),
        missing: vec!["cuda-gdb crashed before it listed the warps".into()],
        ..Triage::default()
    };
    let evidence = Evidence { xids: vec![13], triage: Some(triage), ..Evidence::default() };
    finding(Case::plain("gemm", Params::default()), Failure::Fault(failure), evidence, None)
}

/// The problem of [`wrong_result`], with no steps.
pub fn recipe() -> Recipe {
    let layout = |ld| Layout::new(Dtype::F16, Order::ColumnMajor, ld);
    Recipe::without_steps(Problem::product(
        [1000, 16, 2048],
        layout(1000),
        layout(2048),
        layout(1000),
    ))
}

pub fn wrong_result() -> Finding {
    let mut case = Case::plain("cublaslt", Params::default().with("m", 1000_u32));
    case.conditions.claimed_sms = Some(18);
    let element = |column| WrongElement {
        batch: 0,
        row: 256,
        column,
        expected: -12,
        control: None,
        got: None,
        unwritten: true,
    };
    let failure = Failure::WrongResult(WrongResult {
        class: ErrorClass::Unwritten,
        launch: 0,
        wrong_launches: 1,
        outputs: 16_000,
        wrong: 11_904,
        unwritten: 11_904,
        out_of_bounds: 0,
        rows: [256, 999],
        columns: [0, 15],
        elements: (0..3).map(element).collect(),
        map: (0..32).map(|row| if row < 8 { 0 } else { 0x5555_5555 }).collect(),
        missing_tail: None,
        buffer: None,
        controlled_output: None,
    });
    let mut finding = finding(case, failure, Evidence::default(), Some(rate(20, 20)));
    finding.needs.insert(Need::ClaimedSms);
    let tried = |change: &str, hits, time| Workaround {
        change: change.into(),
        rate: rate(hits, 50),
        relative_time: Some(time),
        not_tried: None,
        is_control: false,
    };
    finding.workarounds = vec![
        tried("no workspace", 0, 2.4),
        tried("the next algorithm", 0, 1.1),
        tried("a sync after each call", 50, 1.0),
    ];
    finding.reproducer = Some(Reproducer::NotVerified { reason: "nvcc was not found".into() });
    finding
}

/// Each is an opcode and its line. Warp 3 comes late, and warp 0 of its CTA overtakes it.
pub fn sides(late: (&str, u32), other: (&str, u32)) -> Sides {
    let site = |(opcode, line)| Site::example(opcode, line, &format!("line_{line}();"));
    let (warp, is_in_the_same_cta) = (Some(0), Some(true));
    Sides {
        late: hang().case().plan.stalls[0].at(site(late).into()),
        overtaker: Some(Overtaker {
            site: site(other),
            warp,
            is_in_the_same_cta,
            passed_trials: 21,
        }),
        excerpt: Vec::new(),
    }
}
