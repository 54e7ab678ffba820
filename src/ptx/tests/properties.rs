//! What holds for any input: no panic, every statement kept in order, and time that grows linearly.

use std::fmt::Write;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::super::*;
use super::TRITON;

const HEAD: &str = ".version 8.0\n.target sm_90a\n.address_size 64\n.file 1 \"k.cu\"\n";

fn rewrite_for(delivery: Delivery, density: Density, ptx: &str) -> Result<Rewritten, PtxError> {
    let source = &|path: &str| SourceFile { name: path.into(), text: None, library: false };
    rewrite(
        ptx,
        &Options { delivery, density: &|_| density, max_registers: &BTreeMap::new(), source },
    )
}

/// An entry's header may get one more parameter, so it counts by its name.
fn statements(ptx: &str) -> Vec<(StatementKind, &str)> {
    let all = statement::split(ptx).unwrap().into_iter();
    all.map(|found| match found.kind {
        StatementKind::Header => (found.kind, function_name(found.text)),
        _ => (found.kind, found.text.trim_end()),
    })
    .collect()
}

/// Returns whether it could be rewritten.
#[track_caller]
fn check(rng: &mut Rng, ptx: &str) -> bool {
    let densities = [Density::Full, Density::Full, Density::SyncOnly, Density::FusesOnly];
    let density = densities[rng.usize(..densities.len())];
    let traced = [Delivery::TracedRing, Delivery::TracedWaits][rng.usize(..2)];
    let [by_parameter, by_ring, by_traced_ring] = [Delivery::Parameter, Delivery::Ring, traced]
        .map(|delivery| {
            let Ok(rewritten) = rewrite_for(delivery, density, ptx) else { return false };
            let mut kept = statements(&rewritten.ptx).into_iter();
            let lost = statements(ptx).into_iter().find(|original| !kept.any(|it| it == *original));
            assert_eq!(lost, None, "{delivery:?} {density:?}\n{ptx}");
            true
        });
    assert_eq!([by_parameter, by_traced_ring], [by_ring; 2], "{ptx}");
    by_ring
}

fn pick<'a>(rng: &mut Rng, choices: &'a str) -> &'a str {
    rng.choice(choices.split('|').collect::<Vec<_>>()).unwrap()
}

/// Labels repeat and branches go anywhere, so loops nest, overlap and share their heads.
fn random_body(rng: &mut Rng, depth: u32) -> String {
    const INSTRUCTIONS: &str = "bar.sync 0|ld.volatile.global.u32 %r1, [%rd1+8]|ld.shared.u32 %r2, [table]|\
        st.shared.v2.u32 [%r3], {%r1, %r2}|setp.eq.u32 %p1, %r1, 0|add.u32 %r3, %r3, 4|\
        mbarrier.try_wait.parity.shared.b64 %p1, [%r3], %r2|atom.global.cas.b32 %r1, [%rd1], 0, 1|\
        wgmma.fence.sync.aligned|wgmma.commit_group.sync.aligned|nanosleep.u32 20|ret|exit|\
        call (r), f0, (a)|call %rd2, (a), prototype|bra A|bra B|bra.uni A|bra C|brx.idx %r1, B";
    let mut body = String::new();
    for _ in 0..rng.usize(..25) {
        body += &match rng.usize(..12) {
            0 if depth < 3 => format!("{{ .reg .pred p; {} }}", random_body(rng, depth + 1)),
            1 | 2 => pick(rng, "A:|B:|C:").into(),
            3 => format!(
                ".loc 1 {} 1{}\n",
                rng.u32(..4),
                pick(rng, "|, function_name f, inlined_at 1 2 1")
            ),
            _ => format!("{}{};", pick(rng, "||@%p1 |@!%p1 "), pick(rng, INSTRUCTIONS)),
        };
        body += pick(rng, " |\n|\r\n\t| // bar.sync 1; }\n| /* { */ ");
    }
    body
}

#[test]
fn any_control_flow_is_rewritten_and_keeps_its_statements_in_order() {
    let mut rng = Rng::with_seed(11);
    let mut waits = 0;
    for _ in 0..300 {
        let mut ptx = String::from(HEAD);
        for index in 0..rng.usize(1..4) {
            let head = pick(
                &mut rng,
                ".entry N()|.visible .entry N(.param .u64 a) .maxntid 64|.entry N|.func (.param .b32 r) N(.param .b32 a)",
            );
            let (head, body) = (head.replace('N', &format!("f{index}")), random_body(&mut rng, 0));
            writeln!(ptx, "{head}\n{{\n{body}\n}}").unwrap();
        }
        assert!(check(&mut rng, &ptx), "{ptx}");
        let fused = rewrite_for(Delivery::Ring, Density::FusesOnly, &ptx).unwrap();
        waits += fused.ptx.matches("stressd: fuse").count();
    }
    assert!(waits >= 5, "only {waits} waits were drawn");
}

#[test]
fn damaged_ptx_never_panics_and_keeps_its_statements_in_order() {
    const PIECES: &str =
        "{|}|;|L:|@p bra L;|\"|//|/*|é|.entry|.func|(|)|ret;|\n|@|brx.idx a, L;|call;|.loc 9 0 0";
    let mut rng = Rng::with_seed(7);
    let mut rewritten_ones = 0;
    for _ in 0..150 {
        let mut lines: Vec<&str> =
            TRITON.lines().filter(|line| !line.contains("mov.b32")).collect();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..lines.len());
            match rng.bool() {
                true => lines[at] = &lines[at][..rng.usize(..=lines[at].len())],
                false => lines.insert(at, pick(&mut rng, PIECES)),
            }
        }
        rewritten_ones += usize::from(check(&mut rng, &lines.join("\n")));
    }
    assert!(rewritten_ones > 50);
}

/// About 3 kB: a wait, a loop, and the long operand lists that make real PTX large.
fn stage(index: usize) -> String {
    let registers: Vec<String> = (0..128).map(|register| format!("%f{register}")).collect();
    let wgmma = format!(
        "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {{{}}}, %rd1, %rd2;\n",
        registers.join(", ")
    );
    format!(
        ".loc 1 {line} 1\nL{index}: bar.sync 0;\n\
         {{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%r1], %r2; @!p bra W; }}\n\
         ld.shared.u32 %r3, [%r4];\n@%p2 bra S{index};\nst.global.u32 [%rd3], %r3;\nS{index}:\n\
         wgmma.fence.sync.aligned;\n{}wgmma.commit_group.sync.aligned;\n@%p1 bra L{index};\n",
        wgmma.repeat(4),
        line = index + 1,
    )
}

/// The clock ticks for which this thread has run. Unlike the wall clock, they ignore other load.
fn ticks() -> u64 {
    let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
    let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    times.map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

/// Ten times the input takes ten times as long, where a quadratic step would take a hundred.
fn check_linear(module: impl Fn(usize) -> String) {
    let [small, large] = [5_000_000, 50_000_000].map(|bytes: usize| {
        let stages = bytes.div_ceil(stage(0).len());
        let (ptx, start) = (module(stages), ticks());
        let sites = rewrite_for(Delivery::Ring, Density::Full, &ptx).unwrap().sites;
        assert!(ptx.len() >= bytes && sites.len() > 2 * stages);
        ticks() - start
    });
    assert!(large <= 25 * small.max(1), "{small} ticks for 5 MB, and {large} for 50 MB");
}

#[test]
fn time_grows_linearly_with_the_number_of_functions() {
    let function = |first: usize| {
        let body: String = (first..first + 8).map(stage).collect();
        format!(".entry k{first}()\n{{\n{body}ret;\n}}\n")
    };
    check_linear(|stages| {
        (0..stages).step_by(8).map(function).fold(HEAD.into(), |all, it| all + &it)
    });
}

#[test]
fn time_grows_linearly_with_the_size_of_one_function() {
    check_linear(|stages| {
        let body: String = (0..stages).map(stage).collect();
        format!("{HEAD}.entry k()\n{{\nTOP:\n{body}@%p3 bra TOP;\nret;\n}}\n")
    });
}

#[test]
fn input_past_the_limit_is_refused_unread() {
    let ptx = String::from(HEAD) + &"ret;".repeat(MAX_PTX_BYTES / 4);
    let start = Instant::now();
    let refusal = rewrite_for(Delivery::Ring, Density::Full, &ptx).unwrap_err();
    assert_eq!(refusal.to_string(), "it is larger than the limit of 256 MiB");
    assert!(start.elapsed() < Duration::from_secs(2));
}
