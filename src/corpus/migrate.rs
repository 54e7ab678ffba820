//! Release 0.1.0 stored some of a finding's state only as sentences for people. These are those
//! sentences, whatever today's are.

use crate::finding::Finding;
use crate::verdict::{CommandCheck, Failure};

pub fn read_sentences(finding: &mut Finding) {
    let cut_short = "The run ended before all was measured; `stressd minimize` completes it";
    finding.is_cut_short |= finding.not_covered.iter().any(|gap| gap == cut_short);
    for tried in &mut finding.experiments {
        tried.is_control |= tried.change == "no stall";
    }
    for tried in &mut finding.workarounds {
        tried.is_control |= tried.change == "the heuristics' first choice";
    }
    let evidence = &mut finding.evidence;
    let unread = evidence.missing.iter().find(|it| it.starts_with("The coredump was not read"));
    evidence.why_dump_is_unread = evidence.why_dump_is_unread.take().or(unread.cloned());
    let minimal = finding.minimal.iter_mut().map(|minimal| &mut minimal.failure);
    for failure in minimal.chain([&mut finding.first.failure]) {
        if let Failure::Command(failure) = failure
            && failure.symptom == "its output differs"
        {
            failure.check = CommandCheck::Output;
        }
    }
}
