//! What a finding's evidence shows, in sentences. It knows kinds of failure, and no workload.

mod capture;
mod hang;
pub(super) mod leads;
pub(super) mod program;
pub(super) mod sides;
mod wrong_result;

use std::collections::{BTreeMap, BTreeSet};

use super::render::{code, one_line};
use crate::case::{Case, Site, Stall, Value};
use crate::finding::{Finding, Variation};
use crate::recipe::{Activation, Addend, Algorithm, Layout, Order, Problem, Recipe, Step};
use crate::verdict::{Failure, Fault, HardwareError, SourceLine};
use crate::workload::{self, Sources};

/// Lists within a sentence stop after this many items.
const LISTED: usize = 4;

/// Plain-text paragraphs, with code in backticks.
pub fn explain(finding: &Finding, recipe: Option<&Recipe>) -> Vec<String> {
    let mut paragraphs = account(finding, recipe);
    if hardware_error(finding).is_none() {
        paragraphs.extend(program::to_paste(finding));
    }
    paragraphs.extend(what_matters(finding));
    paragraphs.extend(workaround(finding));
    paragraphs.push(format!("Not covered: {}", limits(finding).join(" ")));
    paragraphs.iter().map(|paragraph| one_line(paragraph)).collect()
}

/// What failed, how, and what brought it on.
pub(super) fn account(finding: &Finding, recipe: Option<&Recipe>) -> Vec<String> {
    let mut paragraphs = vec![opening(finding, recipe)];
    match finding.failure() {
        Failure::Hang(hang) => paragraphs.extend(hang::evidence(finding, hang)),
        Failure::Fault(fault) => paragraphs.push(exception(finding, fault)),
        Failure::WrongResult(wrong) if finding.capture.is_some() => {
            paragraphs.push(capture::evidence(wrong))
        }
        Failure::WrongResult(wrong) => paragraphs.extend(wrong_result::evidence(wrong, recipe)),
        Failure::Command(failure) => paragraphs.push(program::evidence(failure)),
    }
    // No stall brings on an error of the hardware.
    paragraphs.extend(hardware_error(finding).map(of_the_card).or_else(|| stalls(finding)));
    paragraphs.extend(finding.case().plan.closed_kernel().map(through_the_sanitizer));
    paragraphs.extend(sides::account(finding));
    paragraphs.extend(leads::leads(finding));
    if let Failure::Hang(hang) = finding.failure() {
        paragraphs.extend(hang::reading(finding, hang));
    }
    paragraphs
}

fn through_the_sanitizer(symbol: &str) -> String {
    format!(
        "{} was stalled as a closed kernel: NVIDIA's Sanitizer API put a call before each of its accesses \
         and barriers, which makes it many times slower. It may need that slowness as well as the stall. The \
         offset holds only for this build of the kernel.",
        code(crate::case::short_name(symbol))
    )
}

fn opening(finding: &Finding, recipe: Option<&Recipe>) -> String {
    let mut text = match (&finding.program, &finding.capture) {
        (Some(program), _) => program::opening(finding, program),
        (_, Some(origin)) => capture::opening(finding, origin),
        _ => workload_opening(finding, recipe),
    };
    let rate = finding.minimal.as_ref().map(|minimal| minimal.rate).unwrap_or_default();
    if rate.trials > 0 {
        text += &format!(" Failed trials of the minimal case: {rate}.");
    }
    if seen_once(finding) {
        text += " This failure was seen once, and has not been repeated.";
    }
    text
}

fn workload_opening(finding: &Finding, recipe: Option<&Recipe>) -> String {
    let case = finding.case();
    let dumped = finding.evidence.triage.as_ref().and_then(|triage| triage.kernel.as_ref());
    let launched = recipe.into_iter().flat_map(Recipe::launches).map(|launch| &launch.kernel);
    let kernels: BTreeSet<&String> =
        dumped.map_or_else(|| launched.collect(), |name| [name].into());
    let kernels = match kernels.len() {
        0 => String::new(),
        count => format!(", in {} {}", noun(count, "kernel"), list(kernels.iter().map(code))),
    };
    let mut text = format!(
        "The workload {} failed on {}{kernels}, with {}.",
        code(&case.workload),
        finding.device.name,
        case.conditions
    );
    if let Some(recipe) = recipe
        && let Ok(computed) = recipe.problem()
    {
        text += &format!(" It computes {}.", problem(computed));
        text += &library_call(finding, recipe).unwrap_or_default();
    }
    text
}

/// What the library's maintainers look for first.
fn library_call(finding: &Finding, recipe: &Recipe) -> Option<String> {
    let Step::LtMatmul(call) = recipe.steps.first()? else { return None };
    let version = finding.sightings.first()?.environment.libraries.get("cuBLASLt")?;
    let algorithm = match call.algorithm {
        Algorithm::Heuristic(rank) => format!("heuristic result {rank}"),
        Algorithm::Pinned(config) => {
            let set = config.attributes().into_iter().filter(|set| set.value != 0).map(|set| {
                format!(
                    ", {} {}",
                    set.key.name.trim_start_matches("CUBLASLT_ALGO_CONFIG_"),
                    set.value
                )
            });
            format!("algorithm {}", code(format!("ID {}{}", config.id, set.collect::<String>())))
        }
        _ => "an algorithm that was not recorded".into(),
    };
    let options: String = call.options(recipe.problem().ok()?).map(|it| code(it) + ", ").collect();
    Some(format!(
        " The call is {} of cuBLASLt {version}, with {}, {options}a workspace of {} bytes and {algorithm}.",
        code("cublasLtMatmul"),
        code(call.compute.cuda().name),
        recipe.scratch.first().map_or(0, |scratch| scratch.bytes)
    ))
}

/// The workload and its parameters. Of dozens, those at their simplest are left out.
pub fn parameters(case: &Case) -> String {
    let knobs = workload::named(&case.workload).map_or(&[][..], |workload| workload.knobs());
    let says_nothing = |(name, value): &(&str, &Value)| {
        let knob = knobs.iter().find(|knob| knob.name == *name);
        let simplest = knob.map(|knob| knob.simplest().unwrap_or(0_i64.into()));
        !["m", "n", "k", "input", "output", "algo_id"].contains(name)
            && simplest.as_ref() == Some(value)
    };
    let left_out: Vec<&str> =
        case.params.iter().filter(says_nothing).map(|(name, _)| name).collect();
    if left_out.len() <= LISTED {
        return format!("{} {}", case.workload, case.params).trim().into();
    }
    let kept = left_out.iter().fold(case.params.clone(), |params, name| params.without(name));
    format!("{} {kept} (and {} more at their defaults)", case.workload, left_out.len())
}

pub(super) fn seen_once(finding: &Finding) -> bool {
    use crate::finding::Reproducer::Verified;
    // A program's plan is shrunk only by runs that fail again.
    let was_shrunk = finding.program.is_some() && !finding.case().plan.stalls.is_empty();
    finding.hits() <= 1
        && !was_shrunk
        && finding.leads.as_ref().is_none_or(|leads| leads.stalled_runs.hits <= 1)
        && finding.minimal.as_ref().is_none_or(|minimal| minimal.rate.hits == 0)
        && finding.experiments.iter().all(|experiment| experiment.rate.hits == 0)
        && !matches!(finding.reproducer, Some(Verified { .. }))
}

pub(super) fn formula(problem: &Problem) -> String {
    let times = |factor: i32| if factor == 1 { String::new() } else { format!("{factor} * ") };
    let product = if problem.extras.scales.is_some() { "scaled(A) * scaled(B)" } else { "A * B" };
    let mut sum = format!("{}{product}", times(problem.alpha));
    if problem.c != Addend::None && problem.beta != 0 {
        sum += &format!(" + {}C", times(problem.beta));
    }
    if problem.bias.is_some() {
        sum += " + bias";
    }
    match problem.extras.activation {
        Some(Activation::Gelu) => format!("D = gelu({sum})"),
        Some(Activation::ReluGradient) => format!("D = drelu({sum}, aux)"),
        Some(Activation::GeluGradient) => format!("D = dgelu({sum}, aux)"),
        None if problem.relu => format!("D = relu({sum})"),
        None => format!("D = {sum}"),
    }
}

fn problem(problem: &Problem) -> String {
    let Problem { m, n, k, batch, a, b, d, .. } = problem;
    let batches = if *batch > 1 { format!(" in batches of {batch}") } else { String::new() };
    let layout = |layout: &Layout| {
        let order = if layout.order == Order::RowMajor { "row" } else { "column" };
        format!("{:?} {order}-major", layout.dtype).to_lowercase()
    };
    let [a, b, d] = [a, b, d].map(layout);
    format!("{} for m={m} n={n} k={k}{batches} (A {a}, B {b}, D {d})", code(formula(problem)))
}

fn exception(finding: &Finding, fault: &Fault) -> String {
    let mut text = format!("The driver returned {}", code(&fault.error));
    if let Some(launch) = fault.launch.filter(|_| finding.case().conditions.burst > 1) {
        text += &format!(" after launch {launch} of the burst had started");
    }
    text += ".";
    let triage = finding.evidence.triage.as_ref();
    if let Some(exception) = triage.and_then(|triage| triage.exception.as_ref()) {
        let at = triage.and_then(|triage| triage.exception_at.as_ref());
        let at = at.map(|line| format!(" at {}", quoted_line(finding, line))).unwrap_or_default();
        text += &format!(" In the coredump, cuda-gdb names the exception {}{at}.", code(exception));
        let sass = triage.and_then(|triage| triage.raised_by.as_ref());
        text.extend(sass.map(|sass| format!(" It was raised by {}.", code(sass))));
    }
    if !finding.evidence.xids.is_empty() {
        let xids: BTreeSet<u64> = finding.evidence.xids.iter().copied().collect();
        text += &format!(" NVML reported Xid {}.", list(xids.iter().map(u64::to_string)));
    }
    text
}

pub(super) fn hardware_error(finding: &Finding) -> Option<HardwareError> {
    match finding.failure() {
        Failure::Fault(fault) => fault.hardware_error(),
        _ => None,
    }
}

fn of_the_card(error: HardwareError) -> String {
    let meaning = match error {
        HardwareError::Ecc => {
            "The GPU's memory had an error that ECC could not correct. This points to the card, and not to the program."
        }
        HardwareError::NvLink => {
            "An NVLink had an error that could not be corrected. This points to the card or its links, and not to the program."
        }
        HardwareError::Contained => {
            "The GPU contained an error. This points to the card, and not to the program, unless that accesses a peer GPU's memory over NVLink, where an invalid access gives the same error."
        }
    };
    format!(
        "{meaning} Look at `nvidia-smi -q` and at the Xids in the system's log, and try another GPU."
    )
}

fn stalls(finding: &Finding) -> Option<String> {
    let stalls = &finding.case().plan.stalls;
    let sentence = |stall: &Stall| {
        let (who, site) = (stall.who(), quoted_site(&stall.site));
        format!(
            "{} ns for {who}, on {} to the {} at {site}",
            stall.ns,
            stall.visits,
            code(&stall.site.opcode)
        )
    };
    let mut text = match stalls.as_slice() {
        [] => return None,
        [stall] => format!("One stall brought it on: {}.", sentence(stall)),
        few if few.len() <= LISTED => {
            let each: Vec<String> = few.iter().map(sentence).collect();
            format!("{} stalls brought it on: {}.", few.len(), each.join("; "))
        }
        many => format!("It ran with {} stalls, not narrowed to those that matter.", many.len()),
    };
    text += &match finding.control().filter(|rate| rate.trials > 0) {
        Some(rate) if rate.hits == 0 => format!(" With no stall it never failed: {rate}."),
        Some(rate) => format!(" It also fails with no stall: {rate}."),
        None => " How often it fails with no stall was not measured.".into(),
    };
    Some(
        text + " A stall only sleeps before an instruction. The hardware may hold a warp back in \
                the same way, so a correct kernel passes with any stall.",
    )
}

/// Such as "m=2, not 1; other input data (40 of 40 each)". Those with one rate stand together.
pub(super) fn changes(experiments: &[&Variation]) -> String {
    let mut by_rate: BTreeMap<(u32, u32), Vec<&str>> = BTreeMap::new();
    for Variation { change, rate, .. } in experiments {
        by_rate.entry((rate.hits, rate.trials)).or_default().push(change);
    }
    let groups = by_rate.iter().map(|((hits, trials), changes)| {
        let each = if changes.len() > 1 { " each" } else { "" };
        format!("{} ({hits} of {trials}{each})", changes.join("; "))
    });
    groups.collect::<Vec<_>>().join(". Also: ")
}

fn what_matters(finding: &Finding) -> Option<String> {
    let tried = finding.experiments.iter();
    let tried = tried.filter(|tried| tried.rate.trials > 0 && !tried.is_control);
    let (failing, passing): (Vec<_>, Vec<_>) = tried.partition(|tried| tried.rate.hits > 0);
    let sentences = [
        (!passing.is_empty()).then(|| format!("It was not seen with: {}.", changes(&passing))),
        (!failing.is_empty()).then(|| format!("It still failed with: {}.", changes(&failing))),
    ];
    let text = sentences.into_iter().flatten().collect::<Vec<_>>().join(" ");
    (!text.is_empty()).then(|| format!("One thing was changed at a time. {text}"))
}

/// The cheapest change under which it was not seen.
pub(super) fn workaround(finding: &Finding) -> Option<String> {
    let tried = || finding.workarounds.iter().filter(|tried| tried.rate.trials > 0);
    let cost = |time: Option<f64>| time.unwrap_or(f64::INFINITY);
    let cures = || tried().filter(|tried| tried.rate.hits == 0);
    let control = cures().find(|cure| cure.is_control);
    let cheapest = cures().min_by(|a, b| cost(a.relative_time).total_cmp(&cost(b.relative_time)));
    let best = control.or(cheapest);
    let Some(best) = best else {
        return tried().next().map(|_| "None of the workarounds that were tried helped.".into());
    };
    let time = best.relative_time.map(|time| format!(" A call then took {time:.2}x as long."));
    let caveat = control.map(|_| {
        " The changes that let the library choose its algorithm again may pass for that \
         reason alone."
    });
    Some(format!(
        "Workaround: {}. Failed trials with it: {}.{}{}",
        best.change,
        best.rate,
        time.unwrap_or_default(),
        caveat.unwrap_or_default()
    ))
}

/// What was not measured and what evidence is missing, a sentence each.
pub(super) fn limits(finding: &Finding) -> Vec<String> {
    let evidence = &finding.evidence;
    let stated = (finding.not_covered.iter())
        .chain(&evidence.missing)
        .chain(evidence.triage.iter().flat_map(|triage| &triage.missing));
    let mut limits: Vec<String> =
        stated.map(|limit| format!("{}.", limit.trim_end_matches('.'))).collect();
    let says = |words: &str| limits.iter().any(|limit| limit.contains(words));
    match &finding.minimal {
        None if !says("not minimised") => limits.push("The case was not minimised.".into()),
        Some(minimal) if !minimal.complete && !says("cut short") => {
            limits.push("Minimising was cut short, so a smaller case may fail too.".into());
        }
        _ => {}
    }
    let dumpable = matches!(finding.failure(), Failure::Hang(_) | Failure::Fault(_));
    if dumpable && evidence.triage.is_none() && evidence.missing.is_empty() {
        limits.push("No coredump was read.".into());
    }
    if cards(finding) <= 1 {
        limits.push("It was seen on one GPU only.".into());
    }
    limits.push("This report shows where the failure appeared; it does not prove a cause.".into());
    limits
}

/// How many different GPUs saw it.
pub(super) fn cards(finding: &Finding) -> usize {
    let uuids = finding.sightings.iter().map(|sighting| &sighting.environment.uuid);
    uuids.collect::<BTreeSet<_>>().len()
}

/// A place and its text, without the line's comment.
fn quoted(place: impl std::fmt::Display, text: &str) -> String {
    match text.split("//").next().unwrap_or_default().trim() {
        "" => place.to_string(),
        text => format!("{place} ({})", code(text)),
    }
}

pub(super) fn quoted_site(site: &Site) -> String {
    let Some(own) = site.own_frame() else { return site.place_in_function() };
    let caller = site.outermost().filter(|outer| *outer != own);
    let caller = caller.map(|outer| format!(", called from {}", quoted(outer, &outer.text)));
    quoted(own, &own.text) + &caller.unwrap_or_default()
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// A line that cuda-gdb named, with its text if the file is one of the kernels'.
pub(super) fn quoted_line(finding: &Finding, at: &SourceLine) -> String {
    let sources = Sources { edited: finding.edited_sources.clone() };
    // A user's file may have the name of a built-in one.
    let is_ours = finding.program.is_none() && finding.capture.is_none();
    let file = sources.files().find(|(name, _)| is_ours && file_name(name) == at.file);
    let text = file.and_then(|(_, text)| text.lines().nth((at.line as usize).checked_sub(1)?));
    quoted(format!("{}:{}", at.file, at.line), text.unwrap_or(&at.text))
}

pub(super) fn noun(count: usize, singular: &str) -> String {
    if count == 1 { singular.into() } else { format!("{singular}s") }
}

/// "a, b and c", cut short after [`LISTED`] items.
fn list(items: impl IntoIterator<Item = String>) -> String {
    let mut items: Vec<String> = items.into_iter().collect();
    let last = match items.len().saturating_sub(LISTED) {
        0 | 1 => items.pop().unwrap_or_default(),
        _ => format!("{} more", items.split_off(LISTED).len()),
    };
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}

/// Such as "warp 3" or "warps 0-2 and 4-7".
pub(super) fn numbered(singular: &str, numbers: &BTreeSet<u32>) -> String {
    let numbers: Vec<u32> = numbers.iter().copied().collect();
    let runs = numbers.chunk_by(|a, b| b - a == 1).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    format!("{} {}", noun(numbers.len(), singular), list(runs))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::examples;

    fn check(finding: &Finding, expected: &[&str]) -> String {
        let text = explain(finding, None).join("\n");
        for part in expected {
            assert!(text.contains(part), "{part:?} is not in:\n{text}");
        }
        assert!(!text.contains("caused by"));
        text
    }

    #[test]
    fn a_hang_says_who_waits_where_and_what_brought_it_on() {
        check(
            &examples::hang(),
            &[
                "Warp 3 of CTAs 0-1 waits at kernel.cu:34 (`wait(&full, parity);`)",
                "parity 0 of the mbarrier at shared address 0x2400",
                "warps 0-2 and 4-7 of CTA 0) at kernel.cu:32",
                "have gone past it",
                "400 ns for warp 3 of every CTA, on visit 1",
                "With no stall it never failed: 0 of 2000",
                "It was not seen with: tiles=1, not 2 (0 of 200)",
            ],
        );
    }

    #[test]
    fn a_lapped_phase_is_named_only_if_the_next_arrival_or_copy_was_seen_to_overtake_the_wait() {
        let mut finding = examples::hang();
        assert!(!check(&finding, &["never came"]).contains("completes twice"));
        for (other, is_lapped) in
            [("cp.async.bulk", true), ("mbarrier.arrive", true), ("st.shared", false)]
        {
            let mut sides = examples::sides(("", 0), (other, 30));
            sides.late = finding.case().plan.stalls[0].clone();
            finding.sides = Some(sides);
            assert_eq!(check(&finding, &[]).contains("completes twice"), is_lapped, "{other}");
        }
    }

    #[test]
    fn a_lapped_phase_is_not_suggested_alone_if_another_warp_was_late() {
        let mut finding = examples::hang();
        finding.minimal.as_mut().unwrap().case.plan.stalls[0].warps = 1;
        let text = check(&finding, &["never came"]);
        assert!(!text.contains("the one that was stalled"));
    }

    #[test]
    fn a_failure_seen_once_says_so_and_what_is_missing() {
        let finding = examples::fault();
        check(
            &finding,
            &["seen once", "`Warp Illegal Instruction` at inputs.cuh:4 (`#pragma once`)", "Xid 13"],
        );
        check(&finding, &["not minimised", "cuda-gdb crashed before it listed the warps."]);
        assert!(!check(&examples::hang(), &[]).contains("seen once"));
    }

    #[test]
    fn an_error_of_the_hardware_is_laid_to_the_card_and_to_no_stall() {
        for (code, is_the_cards) in
            [(214, true), (220, true), (226, true), (714, false), (721, false)]
        {
            let (mut finding, fault) = (examples::hang(), Fault::of(code, None).unwrap());
            assert_eq!(fault.points_to_hardware(), is_the_cards);
            finding.minimal.as_mut().unwrap().failure = Failure::Fault(fault);
            let text = check(&finding, &[]);
            assert_eq!(text.contains("This points to the card"), is_the_cards, "{text}");
            assert_eq!(text.contains("brought it on"), !is_the_cards, "{text}");
        }
    }

    #[test]
    fn no_switch_is_credited_where_choosing_again_cures_it() {
        let mut finding = examples::wrong_result();
        let mut control = finding.workarounds[0].clone();
        (control.change, control.is_control) = ("the heuristics' first choice".into(), true);
        finding.workarounds.push(control);
        check(&finding, &["Workaround: the heuristics' first choice.", "for that reason alone"]);
    }

    #[test]
    fn a_wrong_result_says_how_many_where_and_the_cheapest_workaround() {
        check(
            &examples::wrong_result(),
            &[
                "11904 of 16000 outputs are wrong",
                "rows 256-999 and columns 0-15",
                "None of them was written",
                "D[256, 0] should be -12 and was never written",
                "Workaround: the next algorithm.",
            ],
        );
    }
}
