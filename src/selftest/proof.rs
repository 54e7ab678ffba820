//! What a self-test showed: the object that `--json` prints, and the table for people.

use std::fmt;

use serde::Serialize;

use crate::case::Case;
use crate::error::Exit;
use crate::hunt::summary::{SkippedWorkload, Summary};
use crate::verdict::{FailureKind, Rate};

#[derive(Serialize)]
pub struct Proof {
    #[serde(flatten)]
    pub summary: Summary,
    pub specimens: Vec<Row>,
    /// The same, built as they are and then patched as machine code.
    pub patched: Vec<Row>,
    /// Why the check failed that comes before those.
    pub patching_is_off: Option<String>,
}

#[derive(Serialize)]
pub struct Row {
    pub name: &'static str,
    pub bug: &'static str,
    /// It is meant to pass unless a warp is stalled.
    pub needs_stall: bool,
    pub found: bool,
    pub kind: Option<FailureKind>,
    /// To the first hit, once compiled; or those of the whole search.
    pub seconds: f64,
    pub launches: u64,
    /// The trials of the first hit's case without its stalls.
    pub unstalled: Option<Rate>,
    pub twin: Twin,
    pub twin_launches: u64,
    /// Why a case did not run, if any did not.
    pub refused: Option<String>,
    /// That of the first hit.
    #[serde(skip)]
    pub case: Option<Case>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Twin {
    Clean,
    Flagged,
    NotTested,
}

impl Row {
    pub fn holds(&self) -> bool {
        self.found && self.twin == Twin::Clean
    }
}

/// The specimens that were found, and the fixed versions that were flagged.
fn tally(rows: &[Row]) -> (usize, usize) {
    let flagged = rows.iter().filter(|row| row.twin == Twin::Flagged);
    (rows.iter().filter(|row| row.found).count(), flagged.count())
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Row { name, seconds, launches, twin_launches, .. } = self;
        let found = self.kind.map_or("MISSED".into(), |kind| kind.to_string());
        let unstalled = self
            .unstalled
            .map_or("-".into(), |Rate { hits, trials }| format!("{hits} of {trials}"));
        let twin = match self.twin {
            Twin::Clean => format!("clean in {twin_launches} launches"),
            Twin::Flagged => "FLAGGED".into(),
            Twin::NotTested => "NOT TESTED".into(),
        };
        writeln!(f, "{name:<18}{found:<14}{seconds:>7.3}{launches:>10}{unstalled:>13}  {twin}")?;
        self.refused.iter().try_for_each(|reason| writeln!(f, "  some cases did not run: {reason}"))
    }
}

impl fmt::Display for Proof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Proof { summary, specimens, patched, patching_is_off } = self;
        for gpu in &summary.gpus {
            writeln!(f, "GPU {}, {} ({})", gpu.index, gpu.name, gpu.uuid)?;
        }
        writeln!(
            f,
            "specimen          found as      seconds  launches    no stalls  with the bug fixed"
        )?;
        specimens.iter().try_for_each(|row| row.fmt(f))?;
        if !patched.is_empty() {
            writeln!(f, "and patched as machine code, with no fuses:")?;
        }
        patched.iter().try_for_each(|row| row.fmt(f))?;
        if let Some(why) = patching_is_off {
            writeln!(f, "Machine code is not patched on this GPU, since its check failed: {why}")?;
        }
        for SkippedWorkload { workload, reason } in summary.gpus.iter().flat_map(|gpu| &gpu.skipped)
        {
            writeln!(f, "{workload} was not run: {reason}")?;
        }
        let verdict = match summary.exit() {
            Exit::Clean => "Passed",
            Exit::Failed => "FAILED",
            _ if summary.interrupted => "INTERRUPTED",
            _ => "NOT TESTED",
        };
        let (found, flagged) = tally(specimens);
        writeln!(
            f,
            "\n{verdict}, with seed {}: {found} of {} specimens found, and {flagged} of \
             their fixed versions flagged.",
            summary.seed,
            specimens.len()
        )?;
        if !patched.is_empty() {
            let (found, flagged) = tally(patched);
            writeln!(
                f,
                "As machine code: {found} of {} found, and {flagged} flagged.",
                patched.len()
            )?;
        }
        let folder = summary.findings.first().and_then(|found| found.path.parent());
        folder.iter().try_for_each(|folder| writeln!(f, "The findings are in {}", folder.display()))
    }
}
