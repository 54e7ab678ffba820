//! What holds for any input: no panic, every statement kept in order, and time that grows linearly.

use std::fmt::Write;
use std::time::{Duration, Instant};

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::{BoxedStrategy, Strategy, any};
use proptest::sample::{Index, select};
use proptest::strategy::Union;

use super::super::*;
use super::TRITON;
use crate::properties::for_all;

const HEAD: &str = ".version 8.0\n.target sm_90a\n.address_size 64\n.file 1 \"k.cu\"\n";

fn rewrite_for(tracing: Tracing, density: Density, ptx: &str) -> Result<Rewritten, PtxError> {
    let source = &|path: &str| SourceFile { name: path.into(), text: None, library: false };
    rewrite(
        ptx,
        &Options { tracing, density: &|_| density, max_registers: &BTreeMap::new(), source },
    )
}

/// A header may get a register limit, so it counts by its name.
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
fn check((density, traced): (Density, Tracing), ptx: &str) -> bool {
    let [untraced, traced] = [Tracing::Off, traced].map(|tracing| {
        let Ok(rewritten) = rewrite_for(tracing, density, ptx) else { return false };
        let mut kept = statements(&rewritten.ptx).into_iter();
        let lost = statements(ptx).into_iter().find(|original| !kept.any(|it| it == *original));
        assert_eq!(lost, None, "{tracing:?} {density:?}\n{ptx}");
        true
    });
    assert_eq!(untraced, traced, "{ptx}");
    untraced
}

fn forms() -> impl Strategy<Value = (Density, Tracing)> {
    let densities = &[Density::Full, Density::Full, Density::SyncOnly, Density::FusesOnly];
    (select(densities), select(&[Tracing::Everything, Tracing::Waits]))
}

fn one_of(choices: &'static str) -> impl Strategy<Value = &'static str> + Clone {
    select(Vec::from_iter(choices.split('|')))
}

/// Labels repeat and branches go anywhere, so loops nest, overlap and share their heads.
fn bodies(depth: u32) -> BoxedStrategy<String> {
    const INSTRUCTIONS: &str = "bar.sync 0|ld.volatile.global.u32 %r1, [%rd1+8]|ld.shared.u32 %r2, [table]|\
        st.shared.v2.u32 [%r3], {%r1, %r2}|setp.eq.u32 %p1, %r1, 0|add.u32 %r3, %r3, 4|\
        mbarrier.try_wait.parity.shared.b64 %p1, [%r3], %r2|atom.global.cas.b32 %r1, [%rd1], 0, 1|\
        wgmma.fence.sync.aligned|wgmma.commit_group.sync.aligned|nanosleep.u32 20|ret|exit|\
        call (r), f0, (a)|call %rd2, (a), prototype|bra A|bra B|bra.uni A|bra C|brx.idx %r1, B";
    let instruction = (one_of("||@%p1 |@!%p1 "), one_of(INSTRUCTIONS));
    let place = (0..4, one_of("|, function_name f, inlined_at 1 2 1"));
    let mut statements = vec![
        (8, instruction.prop_map(|(guard, text)| format!("{guard}{text};")).boxed()),
        (2, one_of("A:|B:|C:").prop_map(String::from).boxed()),
        (1, place.prop_map(|(line, rest)| format!(".loc 1 {line} 1{rest}\n")).boxed()),
    ];
    if depth < 3 {
        let scope = bodies(depth + 1).prop_map(|body| format!("{{ .reg .pred p; {body} }}"));
        statements.push((1, scope.boxed()));
    }
    let between = one_of(" |\n|\r\n\t| // bar.sync 1; }\n| /* { */ ");
    let spaced = (Union::new_weighted(statements), between).prop_map(|(text, gap)| text + gap);
    vec(spaced, 0..25).prop_map(|statements| statements.concat()).boxed()
}

#[test]
fn any_control_flow_is_rewritten_and_keeps_its_statements_in_order() {
    let heads = one_of(
        ".entry N()|.visible .entry N(.param .u64 a) .maxntid 64|.entry N|.func (.param .b32 r) N(.param .b32 a)",
    );
    let mut waits = 0;
    for_all(300, (vec((heads, bodies(0)), 1..4), forms()), |(functions, form)| {
        let mut ptx = String::from(HEAD);
        for (index, (head, body)) in functions.into_iter().enumerate() {
            writeln!(ptx, "{}\n{{\n{body}\n}}", head.replace('N', &format!("f{index}"))).unwrap();
        }
        assert!(check(form, &ptx), "{ptx}");
        let fused = rewrite_for(Tracing::Off, Density::FusesOnly, &ptx).unwrap();
        waits += fused.ptx.matches("stressd: fuse").count();
    });
    assert!(waits >= 5, "only {waits} waits were drawn");
}

#[test]
fn damaged_ptx_never_panics_and_keeps_its_statements_in_order() {
    let pieces = one_of(
        "{|}|;|L:|@p bra L;|\"|//|/*|é|.entry|.func|(|)|ret;|\n|@|brx.idx a, L;|call;|.loc 9 0 0",
    );
    let damage = (any::<Index>(), any::<Index>(), option::of(pieces));
    let mut rewritten_ones = 0;
    for_all(150, (vec(damage, 1..4), forms()), |(damages, form)| {
        let mut lines: Vec<&str> =
            TRITON.lines().filter(|line| !line.contains("mov.b32")).collect();
        for (line, end, piece) in damages {
            let at = line.index(lines.len());
            match piece {
                Some(piece) => lines.insert(at, piece),
                None => lines[at] = lines[at].get(..end.index(lines[at].len() + 1)).unwrap_or(""),
            }
        }
        rewritten_ones += usize::from(check(form, &lines.join("\n")));
    });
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
        let sites = rewrite_for(Tracing::Off, Density::Full, &ptx).unwrap().sites;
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
    let refusal = rewrite_for(Tracing::Off, Density::Full, &ptx).unwrap_err();
    assert_eq!(refusal.to_string(), "it is larger than the limit of 256 MiB");
    assert!(start.elapsed() < Duration::from_secs(2));
}
