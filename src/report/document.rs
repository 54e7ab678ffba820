//! What a report says, in no format: `report.md` and `report.html` print the same sections.

use std::collections::HashSet;

use serde::Serialize;

use super::explain::{
    account, cards, changes, hardware_error, limits, parameters, program, quoted_line, quoted_site,
    seen_once, sides, workaround,
};
use super::figures::{self, Figure};
use super::render::shortened;
use super::render::{code, render};
use super::trace::Moments;
use crate::finding::{Finding, PastedLine, Reproducer, Variation};
use crate::recipe::Recipe;
use crate::verdict::{Failure, FailureKind, Rate, WarpGroup};
use crate::workload;

pub struct Context<'a> {
    pub finding: &'a Finding,
    pub recipe: Option<&'a Recipe>,
    /// The names of the files in the finding's folder.
    pub attachments: &'a [String],
    /// The text of `repro.cu`.
    pub repro: Option<&'a str>,
    /// The shipped, known library bug that it matches, and whether that is publicly reported.
    pub known_bug: Option<&'a str>,
}

fn whether_known(context: &Context) -> Option<String> {
    match context.known_bug {
        Some(bug) => {
            Some(format!("This matches a known library bug, and is no sign of a bad card: {bug}"))
        }
        None => context.recipe.is_some_and(Recipe::calls_a_library).then(|| {
            "This matches none of the library bugs that stressd knows, so it knows of no public report."
                .into()
        }),
    }
}

pub fn markdown(context: &Context) -> anyhow::Result<String> {
    render("report.md", Document::of(context))
}

pub fn html(context: &Context) -> anyhow::Result<String> {
    render("report.html", Document::of(context))
}

/// A table stops after this many rows; `finding.json` has them all.
const MAX_ROWS: usize = 64;
/// More changes that made no difference would hide those that did, and become one sentence.
const MAX_IDLE_ROWS: usize = 8;
/// NVIDIA's container images set a variable of several thousand characters.
const MAX_VALUE_CHARS: usize = 80;

#[derive(Serialize)]
pub(super) struct Document {
    id: String,
    title: String,
    kind: FailureKind,
    /// What a reader must know before all else.
    notices: Vec<String>,
    /// Names and values.
    headlines: Vec<(&'static str, String)>,
    sections: Vec<(&'static str, Vec<Block>)>,
}

#[derive(Serialize)]
#[serde(tag = "type", content = "value", rename_all = "lowercase")]
enum Block {
    Text(String),
    List(Vec<String>),
    Table {
        head: Vec<&'static str>,
        rows: Vec<Vec<Cell>>,
    },
    Commands(String),
    /// A file, folded away.
    Listing {
        name: &'static str,
        text: String,
    },
    /// Markdown leaves it out.
    Figure(Figure),
    /// What Markdown shows in place of a figure. HTML shows it only on a narrow screen.
    Fallback {
        head: Vec<&'static str>,
        rows: Vec<Vec<Cell>>,
    },
}

#[derive(Serialize)]
struct Cell {
    text: String,
    /// The low end, the estimate and the high end of a rate, in percent.
    bar: Option<[f64; 3]>,
}

impl From<String> for Cell {
    fn from(text: String) -> Cell {
        Cell { text, bar: None }
    }
}

impl From<Rate> for Cell {
    fn from(rate: Rate) -> Cell {
        let (low, high) = rate.interval();
        let bar = [low, rate.estimate(), high].map(|share| (share.min(1.0) * 100.0).round());
        Cell { text: rate.to_string(), bar: (rate.trials > 0).then_some(bar) }
    }
}

fn table<const N: usize>(
    head: [&'static str; N],
    rows: impl IntoIterator<Item = [Cell; N]>,
) -> Option<Block> {
    let rows: Vec<Vec<Cell>> = rows.into_iter().take(MAX_ROWS).map(Vec::from).collect();
    (!rows.is_empty()).then(|| Block::Table { head: head.into(), rows })
}

fn text(text: impl Into<String>) -> Option<Block> {
    Some(Block::Text(text.into()))
}

impl Document {
    pub(super) fn of(context: &Context) -> Document {
        let finding = context.finding;
        let sections = [
            ("Summary", account(finding, context.recipe).into_iter().map(text).collect()),
            ("The two sides", two_sides(finding)),
            (
                "Steps to reproduce",
                if finding.program.is_some() { program_steps(context) } else { steps(context) },
            ),
            ("Evidence", evidence(context)),
            ("What matters", what_matters(finding)),
            ("Workarounds", workarounds(finding)),
            ("Environment", vec![environment(finding)]),
            ("Where it was seen", sightings(context)),
            ("Not covered", vec![Some(Block::List(limits(finding)))]),
            ("Files", files(context)),
        ];
        let sections = sections
            .into_iter()
            .map(|(title, blocks)| (title, blocks.into_iter().flatten().collect::<Vec<_>>()))
            .filter(|(_, blocks)| !blocks.is_empty());
        let notices = [
            whether_known(context),
            seen_once(finding).then(|| "Seen once, and not repeated.".into()),
            finding.muted.as_ref().map(|reason| format!("Muted: {reason}")),
        ];
        Document {
            id: finding.id(),
            title: finding.title(),
            kind: finding.signature.kind,
            notices: notices.into_iter().flatten().collect(),
            headlines: headlines(finding),
            sections: sections.collect(),
        }
    }
}

fn minimal_rate(finding: &Finding) -> Rate {
    finding.minimal.as_ref().map(|minimal| minimal.rate).unwrap_or_default()
}

fn headlines(finding: &Finding) -> Vec<(&'static str, String)> {
    let reproducer = match finding.reproducer {
        Some(Reproducer::Verified { rate, .. }) => {
            format!("verified, {} of {} failed", rate.hits, rate.trials)
        }
        Some(Reproducer::NotVerified { .. }) => "not verified".into(),
        None => {
            program::pasted_line(finding).map_or("none".into(), |PastedLine { rate, .. }| {
                format!("a line to paste, with which {} of {} failed", rate.hits, rate.trials)
            })
        }
    };
    // The summary has the interval.
    let failed = match minimal_rate(finding) {
        Rate { trials: 0, .. } => "not measured".into(),
        Rate { hits, trials } => format!("{hits} of {trials}"),
    };
    vec![
        ("GPU", format!("{} ({})", finding.device.name, finding.device.arch())),
        ("Failed trials", failed),
        ("Reproducer", reproducer),
    ]
}

fn two_sides(finding: &Finding) -> Vec<Option<Block>> {
    let excerpt =
        finding.sides.iter().map(|sides| sides.excerpt.join("\n")).find(|it| !it.is_empty());
    let rows = (1..)
        .zip(sides::order(finding))
        .map(|(step, [late, other])| [step.to_string(), late, other].map(Cell::from));
    vec![
        excerpt.map(Block::Commands),
        table(["Order", "The late side", "The other side"], rows),
        sides::callers(finding).map(Block::Commands),
    ]
}

fn steps(context: &Context) -> Vec<Option<Block>> {
    let finding = context.finding;
    let mut blocks = Vec::new();
    if let Some(repro) = context.repro {
        let lines = repro.lines().take(8).filter(|line| line.starts_with("// nvcc "));
        let build = lines.map(|line| line["// ".len()..].to_owned()).reduce(|a, b| a + " && " + &b);
        let build = build.unwrap_or("nvcc repro.cu -o repro".into());
        blocks.push(text(
            "`repro.cu` needs only the CUDA toolkit. It checks its own result, ends by itself, and \
             exits with 1 if a trial failed.",
        ));
        blocks.push(finding.capture.as_ref().and_then(|_| text(program_data(finding))));
        blocks.push(finding.case().plan.closed_kernel().and_then(|_| {
            text(
                "It stalls the kernel through NVIDIA's Sanitizer API. If `libsanitizer-public.so` is \
                 not in `/usr/local/cuda`, set `SANITIZER_API` to its path.",
            )
        }));
        blocks.push(Some(Block::Commands(format!("{build}\n./repro"))));
    }
    blocks.push(match &finding.reproducer {
        Some(Reproducer::Verified { rate, from_ptx, .. }) => {
            let ptx = " The kernel failed only as the PTX that stressd instrumented, and not when \
                built from its source, so keep `repro.ptx` in the working folder.";
            let ptx = if *from_ptx { ptx } else { "" };
            text(format!("It was built and run in a fresh process. Failed trials: {rate}.{ptx}"))
        }
        Some(Reproducer::NotVerified { reason }) => {
            text(format!("The reproducer is not verified ({reason})."))
        }
        None => None,
    });
    let case = finding.case();
    let which = if finding.minimal.is_some() { "minimal case" } else { "case" };
    let replay = code(format!("stressd replay {}", finding.id()));
    blocks.push(text(match finding.capture {
        Some(_) => format!(
            "With stressd, {replay} replays the launch under the stalls of the {which}. To test a \
             fix, add `--` and the program's command, whose launch is then captured anew."
        ),
        None => format!(
            "With stressd, {replay} runs the {which}: {}, with data seed {} and {}.",
            code(parameters(case)),
            case.data_seed,
            case.conditions
        ),
    }));
    blocks.push(context.repro.map(|text| Block::Listing { name: "repro.cu", text: text.into() }));
    blocks
}

fn program_data(finding: &Finding) -> String {
    let memory = match finding.reproducer {
        Some(Reproducer::Verified { program_data_bytes: Some(0), .. }) => {
            "None of the program's data is left in that".into()
        }
        Some(Reproducer::Verified { program_data_bytes: Some(bytes), .. }) => {
            format!("{bytes} bytes of that are still the program's own data")
        }
        _ => "That is the program's own data".into(),
    };
    format!(
        "It loads the program's compiled kernels from `repro.module`, and their memory from `repro.data`. \
         {memory}. `repro.cu` itself has the launch's parameters."
    )
}

fn program_steps(context: &Context) -> Vec<Option<Block>> {
    let finding = context.finding;
    let mut blocks = Vec::new();
    if let Some(pasted) = program::pasted_line(finding) {
        let place = program::place(pasted);
        blocks
            .push(text(format!("To see it without stressd, put this line {place}, and rebuild.")));
        blocks.push(Some(Block::Commands(pasted.code.clone())));
        blocks.push(text(format!(
            "The kernel was built with that line and with nothing of stressd's. Failed runs: {}. A \
             hang that it brings on does not end by itself.",
            pasted.rate
        )));
    }
    for leads in finding.leads.iter().filter(|leads| !leads.instructions.is_empty()) {
        blocks.push(text(
            "The kernel has no source lines, which a build with `-lineinfo` would give it. The stall \
             comes just before the marked instruction.",
        ));
        blocks.push(Some(Block::Commands(leads.instructions.join("\n"))));
    }
    let replay = code(format!("stressd replay {}", finding.id()));
    let plan = match finding.minimal {
        Some(_) => "the stored plan",
        None if context.attachments.iter().any(|name| name == "plan.json") => {
            "the plan that failed"
        }
        None => "fresh plans",
    };
    blocks.push(text(format!(
        "With stressd, {replay} runs this command under {plan}, also after a rebuild:"
    )));
    blocks.push(finding.program.as_ref().map(|program| Block::Commands(program.to_string())));
    let test = finding.program.as_ref().and_then(|program| program.test.as_ref());
    blocks.push(test.and_then(|test| text(format!("Of its tests, it runs only {}.", code(test)))));
    blocks
}

fn evidence(context: &Context) -> Vec<Option<Block>> {
    let finding = context.finding;
    let (mut blocks, mut places) = (Vec::new(), HashSet::new());
    match finding.failure() {
        Failure::Hang(hang) => blocks.push(table(
            ["Launch", "CTA", "Warp", "Waits at", "Address", "Parity"],
            // The summary lists the other CTAs that wait at the same place.
            hang.waits.iter().filter(|wait| places.insert((&wait.site, wait.warp))).take(8).map(
                |wait| {
                    [
                        wait.launch.to_string(),
                        wait.cta.to_string(),
                        wait.warp.to_string(),
                        quoted_site(&wait.site),
                        format!("{:#x}", wait.address),
                        wait.parity.map(|parity| parity.to_string()).unwrap_or_default(),
                    ]
                    .map(Cell::from)
                },
            ),
        )),
        Failure::WrongResult(wrong) if finding.capture.is_some() => {
            let values = wrong.buffer.iter().flat_map(|buffer| buffer.values.clone());
            let rows = values
                .map(|(offset, expected, got)| [offset.to_string(), expected, got].map(Cell::from));
            blocks.push(table(["Byte of the buffer", "Expected", "Got"], rows));
        }
        Failure::WrongResult(wrong) => {
            blocks.push(figures::wrong_elements(wrong, context.recipe).map(Block::Figure));
            let rows = wrong.elements.iter().take(8).map(|element| {
                let got = match element.got {
                    _ if element.unwritten => "never written".into(),
                    Some(value) if value.abs() < 1e15 => value.to_string(),
                    Some(value) => format!("{value:e}"),
                    None => "NaN or infinite".into(),
                };
                let [batch, row, column] =
                    [element.batch, element.row, element.column].map(|index| index.to_string());
                [batch, row, column, element.expected.to_string(), got].map(Cell::from)
            });
            blocks.push(table(["Batch", "Row", "Column", "Expected", "Got"], rows));
        }
        Failure::Command(failure) if !failure.output.is_empty() => {
            blocks.push(Some(Block::Listing {
                name: "What the command printed",
                text: failure.output.clone(),
            }));
        }
        Failure::Fault(_) | Failure::Command(_) => {}
    }
    let output = finding.leads.iter().map(|leads| leads.output.clone()).find(|it| !it.is_empty());
    blocks
        .push(output.map(|text| Block::Listing { name: "The end of the command's output", text }));
    if let Some(moments) = finding.evidence.timeline.as_ref().and_then(Moments::of) {
        blocks.push(text(moments.summary()));
        blocks.push(Some(Block::Figure(Figure::Timeline(moments.timeline()))));
        let rows = moments.rows().into_iter().map(|row| row.map(Cell::from).into());
        blocks.push(Some(Block::Fallback { head: Moments::HEAD.into(), rows: rows.collect() }));
    }
    let row = |group: &WarpGroup| {
        let chain: Vec<String> = group.at.iter().map(|at| quoted_line(finding, at)).collect();
        let instruction = group.instruction.as_ref().map(code).unwrap_or_default();
        [group.count.to_string(), chain.join(", called from "), instruction].map(Cell::from)
    };
    let groups = finding.evidence.triage.iter().flat_map(|triage| &triage.groups);
    blocks.push(table(["Warps in the coredump", "Stand at", "Instruction"], groups.map(row)));
    blocks.push(finding.evidence.nvml.as_ref().and_then(figures::nvml).map(Block::Figure));
    blocks
}

fn what_matters(finding: &Finding) -> Vec<Option<Block>> {
    let mut blocks = Vec::new();
    if !finding.experiments.is_empty() {
        let base = minimal_rate(finding);
        let is_idle = |tried: &&Variation| {
            let ((low, high), (base_low, base_high)) = (tried.rate.interval(), base.interval());
            tried.rate.hits > 0 && low <= base_high && base_low <= high
        };
        let (mut idle, mut rows): (Vec<_>, Vec<_>) = finding.experiments.iter().partition(is_idle);
        if idle.len() <= MAX_IDLE_ROWS {
            rows.append(&mut idle);
        }
        rows.sort_by_key(|tried| tried.rate.trials == 0);
        let unchanged = [String::from("nothing").into(), base.into()];
        let changed = rows.iter().map(|tried| [tried.change.clone().into(), tried.rate.into()]);
        blocks.push(text("Each row changes one thing in the minimal case."));
        blocks.push(table(["Change", "Failed trials"], [unchanged].into_iter().chain(changed)));
        if !idle.is_empty() {
            blocks.push(text(format!("These made no clear difference: {}.", changes(&idle))));
        }
    }
    blocks.push(figures::stall_sweep(&finding.stall_sweep).map(Block::Figure));
    blocks
}

fn workarounds(finding: &Finding) -> Vec<Option<Block>> {
    let rows = finding.workarounds.iter().map(|tried| {
        let result = match &tried.not_tried {
            Some(reason) => format!("not tried: {reason}").into(),
            None => tried.rate.into(),
        };
        let time = tried.relative_time.map(|time| format!("{time:.2}x")).unwrap_or_default();
        [tried.change.clone().into(), result, time.into()]
    });
    vec![workaround(finding).and_then(text), table(["Change", "Failed trials", "Time"], rows)]
}

fn environment(finding: &Finding) -> Option<Block> {
    let environment = &finding.sightings.first()?.environment;
    let fixed = [
        ("GPU", &environment.gpu),
        ("Compute capability", &environment.capability),
        ("Driver", &environment.driver),
        ("CUDA", &environment.cuda),
        ("OS", &environment.os),
        ("stressd", &environment.stressd),
    ];
    let libraries = environment.libraries.iter().map(|(name, version)| (name.as_str(), version));
    let known = fixed.into_iter().chain(libraries).filter(|(_, value)| !value.is_empty());
    let variables = environment.variables.iter();
    let rows = (known.map(|(name, value)| [name.to_owned(), value.clone()])).chain(variables.map(
        |(name, value)| [code(name), code(shortened(&shorten_uuids(value), MAX_VALUE_CHARS))],
    ));
    let timing = (finding.device.calibration.as_ref())
        .map(|figures| [format!("Timing of {}", finding.device.name), figures.to_string()]);
    table(["Part", "Value"], rows.chain(timing).map(|row| row.map(Cell::from)))
}

/// Cuts each GPU's UUID to its first group, which tells cards apart and identifies none.
fn shorten_uuids(text: &str) -> String {
    static UUID: std::sync::LazyLock<regex::Regex> = std::sync::LazyLock::new(|| {
        regex::Regex::new("([[:xdigit:]]{8})(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}")
            .expect("the pattern is valid")
    });
    UUID.replace_all(text, "$1").into_owned()
}

fn sightings(context: &Context) -> Vec<Option<Block>> {
    let finding = context.finding;
    let rows = finding.sightings.iter().map(|sighting| {
        let day = |time: &str| time.chars().take("2000-01-01".len()).collect();
        let environment = &sighting.environment;
        [
            environment.gpu.clone(),
            code(environment.uuid.chars().take("GPU-01234567".len()).collect::<String>()),
            environment.driver.clone(),
            sighting.hits.to_string(),
            day(&sighting.first_seen),
            day(&sighting.last_seen),
        ]
        .map(Cell::from)
    });
    let workload = workload::named(&finding.signature.family);
    let planted = workload.is_ok_and(|workload| workload.planted_failure().is_some());
    // A library's kernels and a user's can fail on any card.
    let is_of_stock_kernels = finding.program.is_none()
        && finding.capture.is_none()
        && finding.edited_sources.is_empty()
        && !context.recipe.is_some_and(Recipe::calls_a_library);
    let verdict = match cards(finding) {
        _ if planted => {
            "This is a specimen, one of stressd's own test kernels: its bug is planted, and no \
             sign of a bad card."
                .into()
        }
        0 | 1 if hardware_error(finding).is_some() => {
            "One card has seen it, and the driver names an error of the hardware: suspect the card."
                .into()
        }
        0 | 1 if !is_of_stock_kernels && !finding.case().plan.stalls.is_empty() => {
            "One card has seen it. A failure that one stall brings on points to the code.".into()
        }
        0 | 1 if context.known_bug.is_some() => "The bug is known from other cards too.".into(),
        0 | 1 if is_of_stock_kernels => {
            "One card has seen it, in kernels that healthy cards pass. If other \
            cards of this model and driver pass `stressd replay`, suspect the card."
                .into()
        }
        0 | 1 => {
            "One card has seen it. Nothing so far points to that card rather than to the code."
                .into()
        }
        cards => format!("{cards} different cards have seen it, which points to software."),
    };
    vec![text(verdict), table(["GPU", "Card", "Driver", "Hits", "First seen", "Last seen"], rows)]
}

fn files(context: &Context) -> Vec<Option<Block>> {
    let names: Vec<String> = context.attachments.iter().map(code).collect();
    vec![(!names.is_empty()).then(|| Block::Text(names.join(", ")))]
}

#[cfg(test)]
mod tests;
