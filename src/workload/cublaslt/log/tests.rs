use super::*;
use crate::error::Exit;
use crate::recipe::{
    Addend, AlgoConfig, Algorithm, Buffer, Compute, Dtype, LtMatmul, Order, Problem,
};
use crate::workload::cublaslt::spelled_out;

const SAMPLE: &str = include_str!("../../../../tests/fixtures/cublaslt/pytorch-h200-13.1.log");

fn read(text: impl AsRef<[u8]>) -> Log {
    read_log(text.as_ref()).unwrap()
}

fn traces() -> Vec<&'static str> {
    SAMPLE.lines().filter(|line| line.contains("[Trace]")).collect()
}

/// The sample's call of this index with some text replaced.
fn edited(index: usize, edits: &[(&str, &str)]) -> String {
    edits.iter().fold(format!("{}\n", traces()[index]), |line, (from, to)| {
        assert!(line.contains(from), "{from}");
        line.replace(from, to)
    })
}

fn replayed(line: &str) -> (Problem, LtMatmul) {
    let (recipe, call) = spelled_out(&read(line).cases[0].params).unwrap();
    (recipe.problem().unwrap().clone(), call)
}

#[test]
fn all_seven_calls_replay_with_the_descriptors_that_were_logged() {
    let log = read(SAMPLE);
    assert_eq!((log.calls, log.cases.len(), log.skipped.len()), (7, 7, 0));
    for (LoggedCall { params, .. }, line) in log.cases.iter().zip(traces()) {
        let (recipe, call) = spelled_out(params).unwrap();
        for (name, it) in ["A", "B", "C", "D"].iter().zip(call.layouts(recipe.problem().unwrap())) {
            let (dtype, rows, cols, ld) = (&it.dtype.name[5..], it.rows, it.cols, it.ld);
            let descriptor = format!("{name}desc=[type={dtype} rows={rows} cols={cols} ld={ld}");
            assert!(line.contains(&descriptor), "{descriptor} is not in {line}");
        }
        let workspace = recipe.scratch.first().map_or(0, |scratch| scratch.bytes);
        assert!(line.contains(&format!("workSpaceSizeInBytes={workspace} ")));
        assert_eq!(recipe.problem().unwrap().bias.is_some(), line.contains("EPILOGUE_BIAS"));
    }
}

#[test]
fn algorithms_get_the_numbers_of_the_header() {
    let config = |id, tile, stages, splits, reduction, custom, cluster| {
        let rest = AlgoConfig::default();
        Algorithm::Pinned(AlgoConfig {
            id,
            tile,
            stages,
            splits,
            reduction,
            custom,
            cluster,
            ..rest
        })
    };
    let algorithms: Vec<_> = traces().iter().map(|line| replayed(line).1.algorithm).collect();
    assert_eq!(
        algorithms,
        [
            config(21, 15, 12, 16, 2, 0, 0),
            config(21, 15, 12, 10, 1, 0, 0),
            config(66, 13, 35, 25, 2, 3, 5),
            config(66, 24, 35, 1, 0, 7, 5),
            config(23, 11, 13, 1, 0, 0, 0),
            config(66, 59, 36, 1, 0, 2, 7),
            config(21, 15, 24, 1, 0, 0, 0),
        ]
    );
    assert_eq!(enumerations::TILES.number("MATMUL_TILE_512x1024"), Some(634));
}

#[test]
fn prefixes_wrapping_and_other_output_change_nothing() {
    let each_line = |wrap: fn(&str) -> String| SAMPLE.lines().map(wrap).collect::<String>();
    let variants = [
        format!("\u{feff}{SAMPLE}").into_bytes(),
        each_line(|line| format!("{line}\r\n\r\n")).into(),
        each_line(|line| format!("{line}\r")).into(),
        each_line(|line| format!("Dec 25 10:55:25 gpu7 python[797]: {line}\n")).into(),
        each_line(|line| format!("\x1b[36m(Worker pid=7)\x1b[0m 40%|██\r{line}\nloss=0.1\n"))
            .into(),
        each_line(|line| format!("{{\"log\":\"{line}\\n\",\"stream\":\"stdout\"}}\n")).into(),
        serde_json::to_vec(SAMPLE).unwrap(),
        SAMPLE
            .lines()
            .flat_map(|line| [b"\xff\xfe\0", line.as_bytes(), b"\xc3\n"].concat())
            .collect(),
        SAMPLE.trim_end().into(),
    ];
    for (index, variant) in variants.iter().enumerate() {
        assert_eq!(read(variant), read(SAMPLE), "variant {index}");
    }
}

#[test]
fn a_call_at_the_edge_of_a_chunk_is_read_once() {
    let line = traces()[0];
    for edge in [CHUNK_BYTES - CALL_BYTES, CHUNK_BYTES] {
        for before in [0, 36, 37, 45, 300, line.len()] {
            assert_eq!(read("x".repeat(edge - before) + line), read(line), "{edge} - {before}");
        }
    }
}

#[test]
fn a_cut_line_is_whole_or_skipped_and_never_misread() {
    let (first, last) = (traces()[0], traces()[2]);
    let whole = read(format!("{first}\n{last}"));
    for cut in last.find(" A=").unwrap()..last.len() {
        let log = read(format!("{first}\n{}", &last[..cut]));
        let skipped = log.skipped.get("the line is cut short or damaged") == Some(&1);
        assert!(log == whole || (skipped && log.cases == whole.cases[..1]), "{cut}");
    }
}

#[test]
fn repeats_at_other_addresses_are_folded() {
    let moved = SAMPLE.replace("=0X7FA2", "=0X7FB3").replace("=0x7fa2", "=0x7fb3");
    let log = read(format!("{SAMPLE}{moved}"));
    let twice = read(SAMPLE).cases.into_iter().map(|call| LoggedCall { times: 2, ..call });
    assert_eq!((log.calls, log.cases), (14, twice.collect()));
}

#[test]
fn distinct_calls_past_the_limit_are_counted() {
    let line = traces()[0];
    let text: String =
        (0..MAX_CASES + 3).map(|i| line.replace("=491520", &format!("={i}")) + "\n").collect();
    let log = read(text);
    assert_eq!((log.cases.len(), log.skipped.into_values().sum::<u64>()), (MAX_CASES, 3));
}

#[test]
fn options_reach_the_recipe() {
    let options = "pointerMode=MODE_DEVICE epilogue=EPILOGUE_RELU_BIAS biasPointer=0x400 \
                   amaxDPointer=0x400 fastAccumulationFlag=1 biasDataType=14 transa";
    let (problem, call) = replayed(&edited(5, &[("transa", options), ("beta=0", "beta=?")]));
    assert_eq!((problem.bias, problem.relu, problem.beta), (Some(Dtype::Bf16), true, 1));
    assert!(call.fast_accumulation && matches!(problem.c, Addend::Separate(_)));

    let edits =
        [("A=0X7FA28E000000", "A=0X7FA28E000018"), ("ld=2816", "ld=9000"), ("beta=0", "beta=0.5")];
    let (problem, call) = replayed(&edited(0, &edits));
    assert_eq!((problem.a.ld, call.layouts(&problem)[0].alignment), (9000, 8));
    assert_eq!(
        (problem.c, call.compute, call.sm_count_target),
        (Addend::InPlace, Compute::Tf32, 132)
    );

    let (problem, call) = replayed(&edited(2, &[("ld=64]", "ld=32768 order=ORDER_ROW]")]));
    assert_eq!((problem.a.order, problem.d.order), (Order::RowMajor, Order::RowMajor));
    assert_eq!(call.stated_orders, [Order::RowMajor, Order::ColumnMajor]);

    let no_algorithm = ("algoId=21 tile=MATMUL_TILE_64x64 stages=MATMUL_STAGES_128x6", "");
    assert_eq!(replayed(&edited(6, &[no_algorithm])).1.algorithm, Algorithm::Heuristic(0));
}

#[test]
fn shared_and_interleaved_batches_replay() {
    let edits = [(" stridedBatchOffset=19200", ""), ("ld=64 ", "ld=512 "), ("=6400", "=64")];
    let (problem, _) = replayed(&edited(4, &edits));
    let strides = [problem.a, problem.b, problem.d].map(|layout| layout.batch_stride);
    assert_eq!((problem.batch, strides), (8, [0, 512 * 100 + 64, 30_000]));
}

/// Every attribute that the replay of `line` sets by name, or to a number, as a log has it.
fn set_by_replay(line: &str) -> Vec<String> {
    let (problem, call) = replayed(line);
    let layouts = call.layouts(&problem).into_iter().flat_map(|layout| layout.attributes);
    let attributes = call.operation(&problem).into_iter().chain(layouts);
    attributes.map(|set| set.symbol.map_or(set.value.to_string(), String::from)).collect()
}

#[test]
fn the_calls_of_inference_replay_with_their_epilogues_scales_and_types() {
    let text = include_str!("../../../../tests/fixtures/cublaslt/pytorch-inference-h100-13.1.log");
    let log = read(text);
    assert_eq!((log.calls, log.cases.len(), log.skipped.len()), (8, 8, 0));
    let option = regex::Regex::new(r"(?:epilogue|ScaleMode)=(\w+)").unwrap();
    for line in text.lines() {
        let set = set_by_replay(line);
        for logged in option.captures_iter(line) {
            assert!(set.iter().any(|name| name.ends_with(&logged[1])), "{set:?}: {line}");
        }
        let (problem, call) = replayed(line);
        assert!(
            line.contains(&format!("scaleType={}", &call.scale_type(&problem).cuda().name[5..]))
        );
    }
    let slacks = Vec::from_iter(text.lines().map(|line| replayed(line).0.slack()));
    let exact = Some(0.0);
    assert_eq!(slacks, [Some(0.25), exact, exact, exact, None, exact, None, None]);
}

#[test]
fn each_epilogue_replays_as_itself_and_has_all_its_outputs_checked() {
    use Buffer::{AuxOutput, BiasGradient, D};
    for (name, controlled) in [
        ("GELU", &[D][..]),
        ("GELU_BIAS", &[D]),
        ("GELU_AUX", &[D, AuxOutput]),
        ("GELU_AUX_BIAS", &[D, AuxOutput]),
        ("RELU_AUX", &[AuxOutput]),
        ("RELU_AUX_BIAS", &[AuxOutput]),
        ("DRELU", &[D]),
        ("DRELU_BGRAD", &[D, BiasGradient]),
        ("DGELU", &[D]),
        ("DGELU_BGRAD", &[D, BiasGradient]),
        ("BGRADA", &[BiasGradient]),
        ("BGRADB", &[BiasGradient]),
    ] {
        let epilogue = format!("epilogue=EPILOGUE_{name} epilogueAuxLd=640 smCountTarget");
        let line = edited(4, &[("smCountTarget", &epilogue)]);
        let (problem, set) = (replayed(&line).0, set_by_replay(&line));
        assert_eq!(set[0], format!("CUBLASLT_EPILOGUE_{name}"));
        assert_eq!(Vec::from_iter(problem.controlled().map(|it| it.0)), controlled, "{name}");
        let has_aux = name.contains("AUX") || name.starts_with('D');
        assert_eq!(set.windows(2).any(|pair| pair == ["640", "64000"]), has_aux, "{set:?}");
        if let Some(gradient) = problem.matrix(BiasGradient) {
            assert_eq!(gradient.rows, if name == "BGRADB" { 100 } else { 300 });
            assert!(set.contains(&gradient.layout.batch_stride.to_string()), "{set:?}");
        }
    }
}

#[test]
fn arrays_of_pointers_conjugates_and_amaxes_replay() {
    let arrays = edited(4, &[("batchCount=8", "batchCount=8 batchMode=POINTER_ARRAY")]);
    let (problem, call) = replayed(&arrays);
    assert!(call.pointer_arrays && !problem.needs_control());
    assert_eq!(call.layouts(&problem).map(|layout| layout.alignment), [256; 4]);
    assert_eq!(set_by_replay(&arrays).iter().filter(|it| it.ends_with("_ARRAY")).count(), 4);

    let conjugated = |dtype| set_by_replay(&edited(0, &[("R_32F", dtype), ("OP_T", "OP_C")]));
    assert_eq!([&conjugated("C_32F")[0], &conjugated("R_32F")[0]], ["CUBLAS_OP_C", "CUBLAS_OP_T"]);

    let options = "epilogue=EPILOGUE_GELU_AUX epilogueAuxLd=512 amaxDPointer=0x400 \
                   epilogueAuxAmaxPointer=0x400 transa";
    let fp8 = edited(5, &[("Ddesc=[type=R_16BF", "Ddesc=[type=R_8F_E4M3"), ("transa", options)]);
    assert_eq!(replayed(&fp8).0.extras.amax, [true, true]);
    let wide_aux = replayed(&fp8.replace("transa", "epilogueAuxDataType=14 transa")).0.extras;
    assert_eq!((wide_aux.amax, wide_aux.aux.unwrap().dtype), ([true, false], Dtype::Bf16));
}

#[test]
fn what_cannot_be_checked_is_skipped_with_its_reason() {
    for (index, edit, reason) in [
        (3, ("EPILOGUE_BIAS", "EPILOGUE_SWISH"), "epilogue=EPILOGUE_SWISH"),
        (5, ("transa", "aScaleMode=VEC32_UE8M0 transa"), "VEC32_UE8M0 x SCALAR_32F"),
        (5, ("transa", "dOutScaleMode=VEC32_UE8M0 transa"), "dOutScaleMode=VEC32_UE8M0"),
        (0, ("R_32F", "R_4F_E2M1"), "R_4F_E2M1 x R_4F_E2M1"),
        (4, ("=6400", "=6400 batchMode=POINTER_ARRAY"), "only some of the matrices"),
        (0, ("rows=2816 cols=32", "rows=2817 cols=32"), "disagree"),
        (0, ("ld=2816", "ld=2000000000"), "2^31"),
    ] {
        let log = read(edited(index, &[edit]).repeat(2) + traces()[1]);
        let skipped = Vec::from_iter(log.skipped);
        assert!(matches!(&skipped[..], [(text, 2)] if text.contains(reason)), "{skipped:?}");
        assert_eq!((log.calls, log.cases.len()), (3, 1));
    }
}

#[test]
fn an_algorithm_with_an_unknown_name_is_left_to_the_heuristics() {
    for edit in [("TILE_64x64", "TILE_7x7"), ("STAGES_32x6", "STAGES_7x7")] {
        let line = edited(0, &[edit]);
        assert!(read(&line).cases[0].has_unknown_algorithm);
        let (problem, call) = replayed(&line);
        assert_eq!((problem, call.algorithm), (replayed(traces()[0]).0, Algorithm::Heuristic(0)));
    }
    assert!(read(SAMPLE).cases.iter().all(|call| !call.has_unknown_algorithm));
}

fn folded(text: &str, width: usize) -> Vec<u8> {
    let pieces = text.lines().flat_map(|line| line.as_bytes().chunks(width));
    pieces.flat_map(|piece| [piece, b"\r\n"].concat()).collect()
}

#[test]
fn a_log_with_no_usable_call_names_the_cause() {
    let api_only: String = SAMPLE.lines().filter(|line| !line.contains("[Trace]")).collect();
    let error_line = "[2026-12-25 10:55:25][cublasLt][797][Error][cublasLtMatmul] Unsupported\n";
    let utf_16 = |bytes: fn(u16) -> [u8; 2]| SAMPLE.encode_utf16().flat_map(bytes).collect();
    let mut gzip = Vec::new();
    flate2::read::GzEncoder::new(SAMPLE.as_bytes(), Default::default())
        .read_to_end(&mut gzip)
        .unwrap();
    let logs: [(Vec<u8>, &str); 13] = [
        (Vec::new(), "is empty"),
        ("\r\n".into(), "is empty"),
        (error_line.into(), "level 1"),
        ((api_only + error_line).into(), "no `[Trace]` line"),
        ("loss=0.3\n".into(), "no `[Trace]` line"),
        (edited(0, &[("R_32F", "C_8I")]).into(), "C_8I x C_8I"),
        (gzip, "is compressed"),
        (zstd::encode_all(SAMPLE.as_bytes(), 0).unwrap(), "is compressed"),
        (utf_16(u16::to_le_bytes), "is UTF-16"),
        (utf_16(u16::to_be_bytes), "is UTF-16"),
        (SAMPLE.replace(" ld=", " \nld=").into(), "are wrapped"),
        (folded(SAMPLE, 80), "are wrapped"),
        (folded(SAMPLE, 40), "are wrapped"),
    ];
    for (log, cause) in logs {
        let error = read_log(&log[..]).unwrap_err();
        assert_eq!(Exit::of(&error), Exit::BadInput);
        assert!(error.to_string().contains(cause), "{cause}: {error}");
    }
}

#[test]
fn a_wrapped_line_among_whole_ones_is_skipped_as_such_and_a_cut_one_is_not() {
    let (wrapped, cut) = (traces()[0].replace(" algo=", "\nalgo="), &traces()[1][..200]);
    let log = read(format!("{wrapped}\n{cut}\n{}", traces()[2]));
    let reasons = ["the line is cut short or damaged", "the line is wrapped"];
    assert_eq!(log.skipped, reasons.map(|reason| (reason.into(), 1)).into());
    assert_eq!(log.cases[0].number, 3);
}

#[test]
fn extreme_numbers_never_panic_or_give_an_invalid_case() {
    let number = regex::Regex::new(r"=\d+\b").unwrap();
    for line in [traces()[2], traces()[4]] {
        for found in number.find_iter(line) {
            for extreme in ["=0", "=-1", "=2147483647", "=-9223372036854775808", "=é"] {
                let log =
                    read(format!("{}\n{}", traces()[0], line.replace(found.as_str(), extreme)));
                assert_eq!(log.cases.len() + log.skipped.len(), 2);
            }
        }
    }
}
