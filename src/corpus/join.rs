//! Two findings of one id become one.

use anyhow::Result;

use super::Stored;
use super::writer::Writer;
use crate::finding::Finding;

/// Where the second of two findings comes from.
#[derive(Clone, Copy)]
pub enum Arrival {
    /// From this corpus, where it had another id and hits of its own.
    Renamed,
    /// From another corpus, which may have counted the same hits.
    Merged,
    /// It is a copy of the first, and has been worked on since.
    Reworked,
}

impl Arrival {
    /// Newer work on a finding was asked for, so it need only have come as far.
    pub fn replaces(self, ours: &Finding, theirs: &Finding) -> bool {
        match self {
            Arrival::Reworked => theirs.progress() >= ours.progress(),
            Arrival::Renamed | Arrival::Merged => theirs.merit() > ours.merit(),
        }
    }
}

/// Keeps the better case in `ours.folder`, with its own evidence and attachments, and the sightings
/// of both. Whether it is muted stays this corpus's decision.
pub fn join(writer: &Writer, ours: Stored, theirs: Stored, arrival: Arrival) -> Result<Stored> {
    let adopt = arrival.replaces(&ours.finding, &theirs.finding);
    let same = same_investigation(&ours.finding, &theirs.finding);
    let muted = ours.finding.muted.clone();
    // The kept finding's sightings stay in front: its evidence comes from the first of them.
    let (kept, other) = match adopt {
        true => (theirs.finding, ours.finding),
        false => (ours.finding, theirs.finding),
    };
    let mut joined = Stored { folder: ours.folder, finding: Finding { muted, ..kept } };
    for sighting in other.sightings {
        match arrival {
            Arrival::Renamed => joined.finding.count_hits(sighting),
            Arrival::Merged | Arrival::Reworked => joined.finding.merge_hits(sighting),
        }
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
