//! Looks for both sides of a finding's race in a worker, and for the source lines around them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use crate::case::{Case, Frame, Site};
use crate::finding::{Finding, Sides};
use crate::minimize::{Seen, SideSearch};
use crate::target::worker::Executor;
use crate::target::{Outcome, Prober};
use crate::toolkit::user_source;
use crate::verdict::Rate;

/// Above and below each side.
const CONTEXT_LINES: u32 = 2;
const MAX_LINE_CHARS: usize = 160;

/// Lends `ask` a search whose trials the prober makes. A failure of any kind counts.
pub fn search<T>(
    prober: &mut Prober<Executor>,
    rate: Rate,
    sites: &[Arc<Site>],
    ask: impl FnOnce(SideSearch) -> T,
) -> T {
    let mut trial = |case: &Case| {
        let trial = prober.repeat(case)?;
        Some(Seen { has_failed: matches!(trial.outcome, Outcome::Failed(_)), fired: trial.fired })
    };
    ask(SideSearch::new(rate, sites, &mut trial))
}

/// It takes hundreds of hits, so those must be cheap.
pub fn of(finding: &Finding, sites: &[Arc<Site>], prober: &mut Prober<Executor>) -> Option<Sides> {
    let minimal = finding.minimal.as_ref().filter(|_| !prober.budget.every_hit)?;
    of_case(&minimal.case, minimal.rate, sites, prober)
}

pub fn of_case(
    case: &Case,
    rate: Rate,
    sites: &[Arc<Site>],
    prober: &mut Prober<Executor>,
) -> Option<Sides> {
    let (_, warps) = prober.target.recipe(case).ok()?.geometry();
    let sides = search(prober, rate, sites, |search| search.sides(case, warps))?;
    let source = |file: &str| match case.capture_id() {
        Some(_) => user_source(Path::new(""), file).text,
        None => prober.target.compiler.sources.get(file).map(str::to_owned),
    };
    Some(Sides { excerpt: excerpt(&sides, &source), ..sides })
}

/// A file that is gone, or has changed at that line, is left out.
fn excerpt(sides: &Sides, source: &dyn Fn(&str) -> Option<String>) -> Vec<String> {
    let overtaker = sides.overtaker.iter().map(|it| (&it.site, "overtakes it"));
    let mut marks: BTreeMap<&str, Vec<(&Frame, &str)>> = BTreeMap::new();
    for (site, mark) in [(&*sides.late.site, "comes late")].into_iter().chain(overtaker) {
        site.own_frame()
            .into_iter()
            .for_each(|at| marks.entry(&at.file).or_default().push((at, mark)));
    }
    let mut lines = Vec::new();
    for (file, marks) in marks {
        let text = source(file).unwrap_or_default();
        let numbered = || (1_u32..).zip(text.lines());
        let is_there = |at: &Frame| {
            numbered().any(|(n, line)| n == at.line && (at.is_asm() || line.trim() == at.text))
        };
        if !marks.iter().all(|(at, _)| is_there(at)) {
            continue;
        }
        lines.push(file.rsplit('/').next().unwrap_or(file).into());
        let mut last = None;
        for (number, line) in numbered()
            .filter(|(n, _)| marks.iter().any(|(at, _)| at.line.abs_diff(*n) <= CONTEXT_LINES))
        {
            lines.extend(
                last.replace(number).filter(|last| last + 1 < number).map(|_| "  ...".into()),
            );
            let here = marks
                .iter()
                .filter(|(at, _)| at.line == number)
                .map(|(_, mark)| format!("  <-- {mark}"));
            let line: String = line.chars().take(MAX_LINE_CHARS).collect();
            lines.push(format!("{number:>5}  {line}{}", String::from_iter(here)).trim_end().into());
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::examples;

    #[test]
    fn an_excerpt_marks_both_lines_unless_the_file_has_changed() {
        let sides = examples::sides(("LDS", 9), ("STS", 1));
        let text = (1..=10).map(|line| format!("  line_{line}();\r\n")).collect::<String>();
        let expected = [
            "kernel.cu",
            "    1    line_1();  <-- overtakes it",
            "    2    line_2();",
            "    3    line_3();",
            "  ...",
            "    7    line_7();",
            "    8    line_8();",
            "    9    line_9();  <-- comes late",
            "   10    line_10();",
        ];
        assert_eq!(excerpt(&sides, &|_| Some(text.clone())), expected);
        assert!(excerpt(&sides, &|_| Some(format!("\n{text}"))).is_empty());
        assert!(excerpt(&sides, &|_| None).is_empty());
    }
}
