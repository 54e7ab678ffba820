//! Writes a finding's reports into its folder. It needs no GPU.

use std::sync::LazyLock;

use anyhow::Result;
use regex::Regex;

use crate::corpus::{self, Stored};
use crate::known;
use crate::report::{self, Context};
use crate::verdict::{Evidence, Triage};
use crate::workload::recipe_for;

pub struct Reports {
    pub markdown: String,
    pub html: String,
}

/// `attachments` are the files that the reports may mention.
pub fn render(Stored { folder, finding }: &Stored, attachments: &[String]) -> Result<Reports> {
    let recipe = recipe_for(finding.case(), &finding.device).ok();
    let repro = corpus::read_attachment(folder, "repro.cu")?
        .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let known_bug = known::library_bug(finding);
    let context = Context {
        finding,
        recipe: recipe.as_ref(),
        attachments,
        repro: repro.as_deref(),
        known_bug: known_bug.as_deref(),
    };
    Ok(Reports { markdown: report::markdown(&context)?, html: report::html(&context)? })
}

pub fn write(stored: &Stored) -> Result<Reports> {
    let reports = render(stored, &corpus::evidence_files(&stored.folder))?;
    corpus::attach(&stored.folder, "report.md", reports.markdown.as_bytes())?;
    match stored.finding.evidence.timeline.as_ref().map(report::timeline_svg) {
        Some(Ok(figure)) => corpus::attach(&stored.folder, "report.svg", figure.as_bytes())?,
        // An earlier case may have had one.
        _ => drop(std::fs::remove_file(stored.folder.join("report.svg"))),
    }
    corpus::attach(&stored.folder, "report.html", reports.html.as_bytes())?;
    Ok(reports)
}

/// A tool's message as a finding may store it: short, and with file names but no folders.
pub fn without_paths(message: &str) -> String {
    static FOLDERS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(^|[\s"'`(])/([^\s/]+/)+"#).expect("a valid pattern"));
    FOLDERS.replace_all(message, "$1").chars().take(500).collect()
}

pub fn no_timeline(error: &anyhow::Error) -> String {
    format!("It has no timeline: {}", without_paths(&format!("{error:#}")))
}

/// Keeps what was read of a coredump, or else why nothing was.
pub fn note_triage(evidence: &mut Evidence, read: Result<Triage>) {
    let before = evidence.why_dump_is_unread.take();
    evidence.missing.retain(|missing| Some(missing) != before.as_ref());
    match read.map_err(|error| without_paths(&format!("{error:#}"))) {
        Ok(triage) => evidence.triage = Some(triage),
        Err(why) => evidence.why_dump_is_unread = Some(format!("The coredump was not read: {why}")),
    }
    evidence.missing.extend(evidence.why_dump_is_unread.clone());
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_stored_message_keeps_file_names_and_loses_folders() {
        let message = "cannot start /home/ann/cuda/bin/nvcc: run scripts/fetch-cuda";
        assert_eq!(super::without_paths(message), "cannot start nvcc: run scripts/fetch-cuda");
    }
}
