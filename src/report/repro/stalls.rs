//! A plan's stalls as lines of the kernel's source.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};

use super::source::{CodeLine, code_of, names, opened};
use crate::case::{Case, Frame};
use crate::recipe::Recipe;
use crate::report::render::comment;
use crate::report::stall_source::{LaunchShape, pick_test, stall_line, visits_test};

/// The parameter that a kernel gains if a stall picks some launches of the burst.
const LAUNCH: &str = "launch_index";

pub struct Stalled {
    pub text: String,
    /// The kernels that now take the launch's index as their last argument.
    pub counting_launches: BTreeSet<String>,
}

/// `lines` are those of `original` that are compiled.
pub fn insert(
    original: &str,
    lines: &[CodeLine],
    case: &Case,
    recipe: &Recipe,
) -> anyhow::Result<Stalled> {
    let mut texts: Vec<String> = lines.iter().map(|line| line.text.clone()).collect();
    let mut above = vec![String::new(); lines.len()];
    let mut counting_launches = BTreeSet::new();
    let has_a_deep_grid = recipe.launches().any(|launch| launch.grid[1..] != [1, 1]);
    let shape = LaunchShape {
        is_deep: [has_a_deep_grid, false],
        ctas: recipe.ctas(),
        warps: recipe.warps(),
    };
    for (index, stall) in case.plan.stalls.iter().enumerate() {
        let at =
            (stall.site.as_compiled().outermost().and_then(|frame| number_in(original, frame)))
                .and_then(|number| lines.iter().position(|line| line.number == number))
                .with_context(|| format!("the kernel's source has no line for {}", stall.site))?;
        let at = start_of_statement(lines, at);
        let blocks = enclosing_blocks(&lines[..at]);
        let body =
            *blocks.first().with_context(|| format!("{} is in no function's body", stall.site))?;

        let mut tests = Vec::new();
        if let Some(test) = pick_test(LAUNCH, stall.launches, case.conditions.burst) {
            let is_entry = recipe.launches().any(|launch| launch.kernel == stall.site.function);
            ensure!(
                is_entry && texts[body].contains(") {"),
                "{} cannot tell launches apart",
                stall.site
            );
            if counting_launches.insert(stall.site.function.clone()) {
                texts[body] = texts[body].replacen(") {", &format!(", int {LAUNCH}) {{"), 1);
            }
            tests.push(test);
        }
        // Outside a loop the line runs once, and the visits were those of a loop in what it calls.
        let is_loop = |&block: &usize| {
            ["for", "while", "do"].iter().any(|word| names(&lines[block].text).contains(*word))
        };
        if blocks.iter().any(is_loop) {
            let counter =
                if index == 0 { "visits".into() } else { format!("visits_{}", index + 1) };
            above[body + 1].insert_str(0, &format!("  unsigned {counter} = 0;\n"));
            tests.push(visits_test(&counter, stall.visits));
        }

        let indent = &lines[at].text[..lines[at].text.len() - lines[at].text.trim_start().len()];
        let indent = if indent.is_empty() { "  " } else { indent };
        let note = comment(&format!("STALL before {}", stall.site.opcode));
        above[at] += &format!("{indent}{}  // {note}\n", stall_line(stall, &shape, tests));
    }
    let text = above.iter().zip(&texts).map(|(above, text)| format!("{above}{text}\n")).collect();
    Ok(Stalled { text, counting_launches })
}

/// The line's number now: lines may have moved since the site was stored.
fn number_in(original: &str, frame: &Frame) -> Option<u32> {
    let alike = (1..).zip(original.lines()).filter(|(_, text)| text.trim() == frame.text);
    let alike: Vec<u32> = alike.map(|(number, _)| number).collect();
    match alike[..] {
        _ if frame.text.is_empty() => Some(frame.line),
        [only] => Some(only),
        _ => alike.get(frame.nth as usize).copied(),
    }
}

/// Goes up past continued lines and pragmas, where no statement can be put.
fn start_of_statement(lines: &[CodeLine], at: usize) -> usize {
    let continues = |line: &&CodeLine| {
        let code = code_of(&line.text);
        code.starts_with("#pragma")
            || !(code.is_empty() || code.starts_with('#') || code.ends_with([';', '{', '}']))
    };
    at - lines[..at].iter().rev().take_while(continues).count()
}

/// The lines that open the blocks which are still open after `lines`, outermost first.
fn enclosing_blocks(lines: &[CodeLine]) -> Vec<usize> {
    let mut blocks = Vec::new();
    for (index, line) in lines.iter().enumerate() {
        blocks.resize(blocks.len().saturating_add_signed(opened(&line.text)), index);
    }
    blocks
}
