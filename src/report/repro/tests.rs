//! Reproducers are built with the real nvcc. Where a test runs one, `fake_runtime.cpp` takes the
//! GPU's place, so what is tested is the host code.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use arbitrary::Unstructured;
use tempfile::TempDir;

use super::*;
use crate::case::{CoRunner, Conditions, Params, Pick, Site, Stall, Visits};
use crate::recipe::AlgoConfig;
use crate::report::examples::{self, HOSTILE};
use crate::toolkit::{Finished, Toolkit, run_bounded};
use crate::verdict::Hang;
use crate::workload;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const DEADLINE: Duration = Duration::from_secs(300);

struct Example {
    case: Case,
    failure: Failure,
    sources: Sources,
    ptx: Option<PtxFallback>,
    title: &'static str,
}

fn stuck() -> Failure {
    examples::hang().first.failure
}

fn wrong() -> Failure {
    examples::wrong_result().first.failure
}

fn fault() -> Failure {
    examples::fault().first.failure
}

fn unfused_hang() -> Failure {
    Failure::Hang(Hang { waits: vec![], launch: None, forced: false })
}

/// `params` is as a report prints them.
fn example(workload: &str, params: &str, failure: Failure) -> Example {
    let pairs = params.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    let params =
        pairs.fold(Params::default(), |params, (name, value)| match value.parse::<i64>() {
            Ok(number) => params.with(name, number),
            Err(_) => params.with(name, value),
        });
    let case = Case::plain(workload, params);
    Example { case, failure, sources: Sources::default(), ptx: None, title: "A title" }
}

impl Example {
    fn under(mut self, change: impl FnOnce(&mut Conditions)) -> Example {
        change(&mut self.case.conditions);
        self
    }

    /// Stalls warp 3 before the line with this text, whose number is out of date.
    fn stalled(mut self, line: &str, change: impl FnOnce(&mut Stall)) -> Example {
        let function = self.case.workload.replace('-', "_");
        let site = Arc::new(Site { function, ..Site::example("mbarrier.try_wait", 1, line) });
        let visits = Visits { skip: 1, count: 1 };
        let mut stall =
            Stall { site, launches: Pick::ALL, ctas: Pick::ALL, warps: 8, visits, ns: 800 };
        change(&mut stall);
        self.case.plan.stalls.push(stall);
        self
    }

    fn pinned(self) -> Example {
        self.pinned_to(15, 1)
    }

    fn pinned_to(mut self, tile: u32, splits: i32) -> Example {
        let config = AlgoConfig { tile, splits, ..AlgoConfig::default() };
        self.case.params = workload::named("cublaslt").unwrap().pin(&self.case.params, &config);
        self
    }

    fn print_with(
        &self,
        change: impl FnOnce(&mut Recipe),
    ) -> anyhow::Result<(String, Vec<String>)> {
        let device = Device::h100();
        let mut recipe = workload::recipe_for(&self.case, &device)?;
        change(&mut recipe);
        let repro = Repro {
            title: self.title,
            case: &self.case,
            kind: crate::verdict::Signature::of("", &self.failure).kind,
            failure: &self.failure,
            rate: Rate { hits: 97, trials: 100 },
            recipe: &recipe,
            sources: &self.sources,
            device: &device,
            ptx: self.ptx.as_ref(),
        };
        Ok((reproducer(&repro)?, nvcc_arguments(&repro)))
    }

    fn text(&self) -> String {
        self.print_with(|_| ()).unwrap().0
    }

    fn build_with(&self, change: impl FnOnce(&mut Recipe), more: &[&str]) -> Program {
        let (text, arguments) = self.print_with(change).unwrap();
        assert_eq!(text.lines().nth(1).unwrap(), format!("// nvcc {}", arguments.join(" ")));
        let folder = TempDir::new().unwrap();
        std::fs::write(folder.path().join("repro.cu"), &text).unwrap();
        let mut nvcc = Toolkit::locate(None, None).nvcc_command().unwrap();
        nvcc.args(arguments).args(more).current_dir(folder.path());
        let built = run_bounded(nvcc, DEADLINE, &|| false).unwrap();
        assert!(
            built.status.unwrap().success() && built.stderr.is_empty(),
            "{text}{}",
            built.stderr
        );
        Program(folder)
    }

    fn build(&self) -> Program {
        self.build_with(|_| (), &[])
    }

    fn build_on_fake(&self) -> Program {
        let fake = format!("{FIXTURES}/repro/fake_runtime.cpp");
        self.build_with(|_| (), &[&fake, "-lcublasLt", "-Xlinker", "--allow-multiple-definition"])
    }
}

struct Program(TempDir);

impl Program {
    fn run(&self, arguments: &[&str], variables: &[(&str, &str)]) -> Finished {
        let mut command = Command::new(self.0.path().join("repro"));
        command.args(arguments).envs(variables.iter().copied());
        run_bounded(command, Duration::from_secs(10), &|| false).unwrap()
    }

    /// Runs 5 trials, with a failure from call `from` of each process on. Returns what it printed.
    #[track_caller]
    fn check(&self, failure: &str, from: u32, [hits, trials]: [u32; 2], exit: i32) -> String {
        let ran = self.run(&["5"], &[("FAKE", failure), ("FAKE_FROM", &from.to_string())]);
        let result = (parse_hits(&ran.stdout), ran.status.unwrap().code());
        assert_eq!(result, (Some(Rate { hits, trials }), Some(exit)), "{}", ran.stdout);
        let lost = if matches!(failure, "fault" | "hang") { hits.max(1) } else { 0 };
        assert_eq!(lost_contexts(&ran.stdout), lost, "{}", ran.stdout);
        ran.stdout
    }
}

fn phase_lap() -> Example {
    example("phase-lap", "m=132 k_tiles=4", stuck()).stalled("await(&full, tile + 1);", |_| ())
}

#[test]
fn a_small_hang_is_a_short_file_with_its_stall_in_place() {
    let text = phase_lap().under(|it| it.burst = 2).text();
    assert!(text.lines().count() < 150, "{} lines:\n{text}", text.lines().count());
    assert!(text.contains(
        "      if (threadIdx.x / 32 == 3 && visits++ == 1) __nanosleep(800);  \
         // STALL before mbarrier.try_wait\n      await(&full, tile + 1);"
    ));
    assert!(!text.contains("FIXED") && !text.contains("cp_async") && !text.contains("#include \""));
}

#[test]
fn only_the_findings_own_kind_of_failure_is_a_hit() {
    phase_lap().under(|it| it.burst = 2).build_on_fake().check("stuck", 4, [3, 5], 1);
    let program = phase_lap().build_on_fake();
    program.check("none", 0, [0, 5], 0);
    assert!(program.check("stuck", 2, [3, 5], 1).contains("hung at line"));
    assert!(program.check("wrong", 0, [0, 5], 0).contains("the result is wrong"));
    assert!(program.check("fault", 1, [0, 1], 2).contains("cudaErrorIllegalInstruction"));
}

#[test]
fn a_wrong_result_in_a_burst_is_placed() {
    let program = example("refill-race", "m=40 k_tiles=3", wrong())
        .under(|it| (it.burst, it.streams, it.gap_us) = (4, 2, 3))
        .stalled("const float* column = &buffer[threadIdx.x];", |it| it.launches = Pick::only(1))
        .build_on_fake();
    program.check("none", 0, [0, 5], 0);
    let printed = program.check("wrong", 9, [3, 5], 1);
    assert!(printed.contains("launch 1: D[0, 0] should be") && printed.contains("10240 of 10240"));
    assert!(program.check("outside", 0, [5, 5], 1).contains("1 elements around them"));
}

fn in_a_closed_kernel(mut example: Example) -> Example {
    let site = crate::abi::sanitizer::sites_of("nvjet \"x\"", &[0, 0, 6]).remove(0).into();
    let (launches, ctas, visits) =
        (Pick::only(1), Pick { first: 1, every: 3 }, Visits { skip: 2, count: 5 });
    example.case.plan.stalls.push(Stall { site, launches, ctas, warps: 1 << 31, visits, ns: 800 });
    example.under(|it| it.burst = 2)
}

#[test]
fn a_closed_kernels_reproducer_builds_by_its_two_lines_and_stops_without_the_api() {
    for example in [
        example("cublaslt", "m=8 n=8 k=8", fault()),
        example("refill-race", "m=4 k_tiles=2", wrong()),
        example("early-flag", "", wrong()),
    ] {
        let (text, folder) = (in_a_closed_kernel(example).text(), TempDir::new().unwrap());
        assert!(text.matches("stalled_launch = i;").count() == 1 && !text.contains("gives_up"));
        assert!(
            text.contains("{ {1, 0}, {1, 3}, 3, 2147483648u, 800, 2, 5},")
                && !text.contains("// STALL"),
            "{text}"
        );
        std::fs::write(folder.path().join("repro.cu"), &text).unwrap();
        for line in text.lines().filter_map(|line| line.strip_prefix("// nvcc ")) {
            let mut nvcc = Toolkit::locate(None, None).nvcc_command().unwrap();
            nvcc.args(line.split(' ')).current_dir(folder.path());
            let built = run_bounded(nvcc, DEADLINE, &|| false).unwrap();
            assert!(built.status.unwrap().success() && built.stderr.is_empty(), "{}", built.stderr);
        }
        assert!(folder.path().join("calls.cubin").exists());
        let ran = Program(folder).run(&[], &[("SANITIZER_API", "/no/such/library.so")]);
        assert!(
            ran.status.unwrap().code() == Some(2) && ran.stderr.contains("/no/such/library.so"),
            "{}",
            ran.stderr
        );
    }
}

#[test]
fn a_fault_takes_a_new_process_and_stops_after_three() {
    let program =
        example("burst-overlap", "m=2 k=8", fault()).under(|it| it.burst = 8).build_on_fake();
    program.check("none", 0, [0, 5], 0);
    program.check("fault", 0, [3, 3], 1);
    program.check("fault", 11, [2, 5], 1);
}

#[test]
fn a_librarys_hang_is_ended_and_not_repeated() {
    let program = example("cublaslt", "m=8 n=8 k=8", unfused_hang()).build_on_fake();
    program.check("hang", 1, [1, 2], 1);
}

#[test]
fn a_library_call_is_checked_exactly_and_again_in_fp64() {
    let plain = "input=fp16 output=fp32 m=40 n=33 k=9 a_transposed=1 workspace=4096";
    let full = "input=fp16 output=fp16 m=33 n=2 k=1100 batch=2 epilogue=relu-bias alpha=2 beta=-1 \
                b_shared=1 a_offset=8 d_offset=1 d_pad=3 d_gap=5 no_tf32=1";
    for (params, burst) in [
        (plain.into(), 1),
        // Too large for a plain loop over K for each output.
        (plain.replace("k=9", "k=800"), 1),
        (format!("{full} c=separate c_shared=1"), 1),
        (format!("{full} c=in-place"), 3),
    ] {
        let program = example("cublaslt", &params, wrong())
            .pinned()
            .under(|it| it.burst = burst)
            .build_on_fake();
        assert!(program.check("none", 0, [0, 5], 0).contains("as heuristic result 3"));
        assert!(program.check("unwritten", 0, [5, 5], 1).contains("as before the launch"));
        let printed = program.check("wrong", 0, [5, 5], 1);
        let after = |words| printed.split(words).nth(1).unwrap().split_whitespace().next().unwrap();
        assert_eq!(after("should be "), after("input arrays gives "), "{printed}");
    }
}

fn library_call(params: &str, failure: Failure, burst: u32) -> Example {
    example("cublaslt", params, failure).pinned().under(|it| it.burst = burst)
}

#[test]
fn an_output_with_no_exact_reference_is_compared_with_a_control() {
    let call = |more: &str, burst| {
        let params = format!("input=fp16 output=fp16 m=35 n=3 k=40 workspace=64 {more}");
        library_call(&params, wrong(), burst).build_on_fake()
    };
    let gelu = call("epilogue=gelu-aux-bias aux_pad=1", 1);
    gelu.check("none", 0, [0, 5], 0);
    assert!(gelu.check("race", 4, [3, 5], 1).contains("aux[0, 0, 0] is"));
    assert!(gelu.check("wrong", 0, [5, 5], 1).contains("before GELU"));
    let mask = call("epilogue=relu-aux c=in-place beta=1", 3);
    mask.check("none", 0, [0, 5], 0);
    for program in [gelu, mask] {
        assert!(program.check("no-aux", 0, [5, 5], 1).contains("in the control"));
        assert!(program.check("outside", 0, [5, 5], 1).contains("a write went outside aux"));
    }
}

#[test]
fn arrays_of_pointers_lead_to_each_matrix() {
    let params = "input=fp16 output=fp32 m=9 n=5 k=7 batch=3 pointer_arrays=1 b_shared=1";
    let program = library_call(params, wrong(), 2).build_on_fake();
    program.check("none", 0, [0, 5], 0);
    program.check("wrong", 0, [5, 5], 1);
}

#[test]
fn scales_gradients_and_wide_types_build() {
    let fp8 = "input=e4m3 a_transposed=1 output";
    for (params, failure, burst) in [
        (format!("{fp8}=bf16 scales=outer-vectors epilogue=gelu-bias"), wrong(), 2),
        (format!("{fp8}=fp32 scales=vec32"), wrong(), 1),
        (format!("{fp8}=e4m3 c=separate epilogue=gelu-aux amax=both"), fault(), 2),
        ("input=bf16 output=bf16 epilogue=drelu-bgrad batch=2".into(), wrong(), 2),
        ("input=fp64 output=fp64 compute=64f epilogue=gelu".into(), wrong(), 1),
        ("input=complex-fp64 output=complex-fp64 compute=64f c=in-place beta=2".into(), wrong(), 1),
        ("input=complex-fp32 output=complex-fp32".into(), fault(), 1),
    ] {
        library_call(&format!("m=32 n=16 k=256 {params}"), failure, burst).build();
    }
}

#[test]
fn the_algorithm_is_chosen_as_the_worker_chooses_it() {
    let call = |more: &str| {
        example("cublaslt", &format!("input=fp16 output=fp32 m=8 n=8 k=8 {more}"), wrong())
    };
    for (example, library, says) in [
        // What the heuristics offer need not be buildable from its attributes.
        (call("").pinned_to(14, -2), "no-init", "as heuristic result 0"),
        (call("").pinned_to(20, 1), "none", "accepts this algorithm"),
        (call("no_split_k=1"), "none", "as heuristic result 3"),
    ] {
        let printed = example.build_on_fake().check(library, 0, [0, 5], 0);
        assert!(printed.contains(says), "{printed}");
    }
}

#[test]
fn the_claimed_count_reaches_the_runtime_and_the_real_cublaslt() {
    let claiming =
        example("cublaslt", "m=8 n=8 k=8", wrong()).under(|it| it.claimed_sms = Some(18));
    assert!(claiming.text().contains("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=14."));
    let program = claiming.build();
    let folder = program.0.path().to_str().unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-o", "libcuda.so.1", &format!("{FIXTURES}/repro/fake_driver.c")]);
    assert!(cc.current_dir(folder).status().unwrap().success());
    let ran = program.run(&[], &[("LD_LIBRARY_PATH", folder)]);
    for asker in ["repro", "libcublasLt.so"] {
        let mut lines = ran.stdout.lines().filter(|line| line.starts_with(asker)).peekable();
        assert!(
            lines.peek().is_some() && lines.all(|line| line.ends_with(" sees 18 SMs")),
            "{}",
            ran.stdout
        );
    }
    // That driver has no GPU to offer.
    let ending = (parse_hits(&ran.stdout), ran.status.unwrap().code());
    assert_eq!(ending, (Some(Rate::default()), Some(2)));
}

#[test]
fn the_generated_kernels_build_under_every_condition() {
    example("tma", "m=200 n=70 k=300", stuck())
        .under(|it| (it.burst, it.streams, it.graph, it.co_runner) = (4, 2, true, CoRunner::Sms))
        .stalled("release(&empty[(slot - 1) % STAGES]);", |it| {
            it.ctas = Pick { first: 3, every: 2 }
        })
        .build();
    let mut outside = wrong();
    if let Failure::WrongResult(wrong) = &mut outside {
        wrong.class = ErrorClass::OutOfBounds;
    }
    example("splitk", "m=200 n=70 k=300 splits=3", outside)
        .under(|it| it.co_runner = CoRunner::Bandwidth)
        .stalled(
            "store_release(&turns[tile], STREAM_K ? last % tile_trips : (share + 1) % shares);",
            |it| it.warps = 3,
        )
        .build();
    let mut rewritten = example("gemm", "m=9 n=9 k=9", wrong())
        .under(|it| (it.burst, it.sync_each) = (2, true))
        .stalled("a line that the PTX needs no place for", |_| ());
    rewritten.ptx =
        Some(PtxFallback { slot: (0..32).collect(), slot_words: 16, functions: functions("gemm") });
    rewritten.build();
    example("barrier-mismatch", "m=1 k=5", fault()).build();
    example("semaphore-reset", "", stuck()).under(|it| it.burst = 3).build();
}

fn functions(name: &str) -> Vec<NumberedFunction> {
    let function = |is_entry| NumberedFunction { name: name.into(), is_entry, site_base: 3 };
    vec![function(true), function(false)]
}

#[test]
fn every_workload_prints_whatever_it_draws() {
    for workload in workload::all() {
        let mut failures = [stuck(), wrong(), fault(), unfused_hang()].into_iter().cycle();
        crate::properties::for_all(4, proptest::collection::vec(0..=u8::MAX, 512), |bytes| {
            let [mut variant, mut shape] = [&bytes[..64], &bytes[64..]].map(Unstructured::new);
            let mut drawn = example(workload.name(), "", failures.next().unwrap());
            drawn.case.params = workload.draw(&mut variant, &mut shape, &Device::h100()).unwrap();
            let drawn = if workload.name() == "cublaslt" { drawn.pinned() } else { drawn };
            assert!(drawn.text().contains("int main("));
        });
    }
}

#[test]
fn no_text_of_a_finding_becomes_host_code() {
    let mut hostile = phase_lap().stalled("await(&full, 0);", |stall| {
        Arc::make_mut(&mut stall.site).opcode = HOSTILE.into();
    });
    hostile.title = HOSTILE;
    let file = "specimens/phase_lap.cu";
    let on_host = "// )\";\n#ifndef __CUDA_ARCH__\n#error evil\n#endif\n";
    let edited = format!("{}{on_host}", hostile.sources.get(file).unwrap());
    hostile.sources.edited.insert(file.into(), edited.clone());
    hostile.build_on_fake().check("none", 0, [0, 5], 0);

    hostile.sources.edited.insert(file.into(), format!("#endif\n#error evil\n#if 0\n{edited}"));
    hostile.ptx =
        Some(PtxFallback { slot: vec![1; 8], slot_words: 8, functions: functions(HOSTILE) });
    hostile.build_with(|recipe| recipe.env = [(HOSTILE.into(), HOSTILE.into())].into(), &[]);

    let named =
        example("splitk", "", wrong()).print_with(|recipe| recipe.scratch[0].name = HOSTILE.into());
    assert!(format!("{:#}", named.unwrap_err()).contains("is no C++ name"));
}

#[test]
fn a_stall_whose_line_is_gone_is_an_error() {
    let error = phase_lap().stalled("gone();", |_| ()).print_with(|_| ()).unwrap_err();
    assert!(error.to_string().contains("has no line for"));
}

#[test]
fn the_default_run_misses_once_in_a_hundred_at_most() {
    let trials = |hits, trials| default_trials(Rate { hits, trials });
    assert_eq!(
        [trials(100, 100), trials(10, 1000), trials(0, 50), trials(0, 0)],
        [20, 845, 1_000_000, 1_000_000]
    );
}

#[test]
fn a_stop_for_the_reproducers_own_reasons_loses_no_context() {
    assert_eq!(lost_contexts("stopped at line 90: out of time\n0 of 4 trials failed\n"), 0);
}

#[test]
fn only_the_last_line_is_a_result() {
    assert_eq!(parse_hits("x\r\n3 of 20 trials failed\r\n"), Some(Rate { hits: 3, trials: 20 }));
    assert_eq!(
        ["3 of 20 trials failed\nKilled", "9 of 2 trials failed", ""].map(parse_hits),
        [None; 3]
    );
}
