//! What is said of a failure in a user's own program, where a workload's finding has its problem.

use super::super::render::code;
use super::quoted;
use crate::case::{Build, Program, short_name};
use crate::finding::{Finding, PastedLine};
use crate::verdict::CommandFailure;

pub fn opening(finding: &Finding, program: &Program) -> String {
    let mut text = format!("The command {} failed on {}", code(program), finding.device.name);
    let case = finding.case();
    if let Some(kernel) = &program.kernel {
        let [grid, block] = [kernel.grid, kernel.block].map(|[x, y, z]| format!("({x},{y},{z})"));
        let how = if case.plan.stalls.is_empty() { "in" } else { "under a stall in" };
        let name = code(short_name(&kernel.symbol));
        text += &format!(
            ", {how} the kernel {name} (first launched with grid {grid} and block {block})"
        );
    }
    if program.builds.usual == Build::SyncSites && !case.plan.stalls.is_empty() {
        text += &format!(", among {}", program.builds.usual);
    }
    if case.conditions.gap_us > 0 {
        text += &format!(", with up to {} µs before each launch", case.conditions.gap_us);
    }
    text + match (&finding.minimal, case.plan.stalls.is_empty()) {
        (None, _) => ". Every launch had stalls of its own.",
        (Some(_), true) => ". It needs no stall.",
        (Some(_), false) => ". A trial is a whole run, and each kernel's launches count from 0.",
    }
}

pub fn evidence(CommandFailure { symptom, .. }: &CommandFailure) -> String {
    format!("No kernel hung or faulted, but the command went wrong: {symptom}.")
}

pub fn pasted_line(finding: &Finding) -> Option<&PastedLine> {
    finding.leads.as_ref()?.to_paste.as_ref()
}

/// Where a line goes.
pub fn place(PastedLine { above, .. }: &PastedLine) -> String {
    format!("just above {}", quoted(code(format!("{}:{}", above.file, above.line)), &above.text))
}

pub fn to_paste(finding: &Finding) -> Vec<String> {
    let sentence = |line: &PastedLine| {
        format!("To see it without stressd, put {} {}.", code(&line.code), place(line))
    };
    pasted_line(finding).into_iter().map(sentence).collect()
}
