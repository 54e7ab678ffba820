//! What the summary's text says of the replays of each kernel.

use std::collections::BTreeMap;
use std::fmt;

use super::{KernelSummary, KernelTable};
use crate::hunt::command::replaying::{Compared, ReplayedKernel};

pub const REPLAY_COLUMNS: &str = "   replays  compared";
/// The kernels that are named for each reason why they were not replayed.
const NAMED: usize = 5;

pub fn replay_columns(replay: &ReplayedKernel) -> String {
    let compared = match replay.compared.filter(|_| replay.not_replayed.is_none()) {
        Some(Compared::Exactly) => "exactly",
        Some(Compared::BeyondRounding) => "roughly",
        Some(Compared::NotAtAll) => "no",
        None => "-",
    };
    format!("{:>10}{compared:>10}", replay.stalled_replays)
}

impl KernelTable {
    /// Those in whose replays a stall has fired.
    pub fn replayed(&self) -> impl Iterator<Item = &ReplayedKernel> {
        self.0.iter().flat_map(|row| &row.replay).filter(|replay| replay.not_replayed.is_none())
    }

    pub fn write_replays_in_brief(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |how| self.replayed().filter(|replay| replay.compared == Some(how)).count();
        let replays: u64 = self.replayed().map(|replay| replay.stalled_replays).sum();
        match self.replayed().count() {
            0 => Ok(()),
            replayed => writeln!(
                f,
                "  {replayed} of {} kernels were captured and replayed under stalls, {replays} times in all. \
                 Their results were compared\n  with the program's own exactly for {}, roughly for {} that add \
                 in any order, and not for {} in which order may be meant to matter.",
                self.0.len(),
                count(Compared::Exactly),
                count(Compared::BeyondRounding),
                count(Compared::NotAtAll)
            ),
        }
    }
}

/// Of the kernels that were stalled in some way. The others have their reasons in a table of their own.
pub fn write_replay_notes(f: &mut fmt::Formatter<'_>, stalled: &[&KernelSummary]) -> fmt::Result {
    let mut by_reason: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (name, replay) in
        stalled.iter().filter_map(|it| Some((&it.distinct_name, it.replay.as_ref()?)))
    {
        if let Some(timing) = &replay.depends_on_timing {
            writeln!(f, "  {name} DEPENDS ON TIMING: {timing}.")?;
        }
        if replay.has_a_finding {
            writeln!(
                f,
                "  {name} has a finding in its replays, so whole runs leave it alone from then on."
            )?;
        }
        replay.not_replayed.iter().for_each(|why| by_reason.entry(why).or_default().push(name));
    }
    by_reason.into_iter().try_for_each(|(why, names)| {
        let more = if names.len() > NAMED { " and more" } else { "" };
        writeln!(
            f,
            "  Not replayed, since {why}: {}{more}",
            names[..names.len().min(NAMED)].join(", ")
        )
    })
}
