//! Two findings of one id become one.

use anyhow::Result;

use super::Stored;
use super::writer::Writer;
use crate::finding::{Finding, Sighting};

/// Keeps the better case in `ours.folder`, with its own evidence and attachments, and the sightings
/// of both as `count` adds them up. Whether it is muted stays this corpus's decision.
pub fn join(
    writer: &Writer,
    ours: Stored,
    theirs: Stored,
    count: fn(&mut Finding, Sighting),
) -> Result<Stored> {
    let adopt = theirs.finding.merit() > ours.finding.merit();
    let same = same_investigation(&ours.finding, &theirs.finding);
    let muted = ours.finding.muted.clone();
    // The kept finding's sightings stay in front: its evidence comes from the first of them.
    let (kept, other) = match adopt {
        true => (theirs.finding, ours.finding),
        false => (ours.finding, theirs.finding),
    };
    let mut joined = Stored { folder: ours.folder, finding: Finding { muted, ..kept } };
    for sighting in other.sightings {
        count(&mut joined.finding, sighting);
    }
    if adopt {
        writer.save_with_attachments(&joined, &theirs.folder)?;
    } else {
        writer.save(&joined)?;
        if same {
            writer.fill_in_attachments(&joined.folder, &theirs.folder)?;
        }
    }
    Ok(joined)
}

/// Whether the attachments of either describe the other too.
fn same_investigation(a: &Finding, b: &Finding) -> bool {
    a.first.case == b.first.case
        && a.case() == b.case()
        && a.evidence == b.evidence
        && a.reproducer == b.reproducer
}
