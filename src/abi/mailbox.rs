//! What rewritten kernels write. The *state* is device memory, zeroed before a burst. The *mailbox* is
//! host memory, which stays readable while the GPU hangs and after it has faulted.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::mem::offset_of;

use serde::{Deserialize, Serialize};

use super::SiteId;
use super::shared::shared_struct;
use super::slot::PLANS;
use super::table::SiteInfo;
use crate::case::Site;

/// Word 0 of the state says that a fuse has blown, and this one that one has forced its wait.
pub const STATE_FORCED: usize = 4;
/// A byte for each site below [`CLOSE_SITES`], set if its wait lasted a quarter of a beat, and one for
/// all others.
pub const STATE_CLOSE: usize = 64;
pub const CLOSE_SITES: usize = 512;
/// Visits counted across calls, since a `.func` keeps no registers: a word for each hashed warp.
pub const STATE_VISITS: usize = 2048;
pub const VISIT_COUNTERS: usize = 4096;
pub const STATE_BYTES: usize = STATE_VISITS + 4 * VISIT_COUNTERS;

shared_struct! {
    /// The GPU writes the first two words, and the shim the rest.
    MailboxHead {
        /// One more than the launch that started last.
        started: u32,
        /// A wait was forced.
        forced: u32,
        /// The launches that the host has made.
        queued: u32,
        /// The most that any of them has had.
        ctas: u32,
        threads: u32,
    }
}

pub const MAILBOX_FORCED: usize = offset_of!(MailboxHead, forced);
/// The records of blown fuses, one for each hashed warp.
pub const MAILBOX_RECORDS: usize = 64;
pub const RECORDS: usize = 2048;
/// `site | warp << 16 | parity << 21 | launch << 22`, the CTA, the address, and the beats so far.
pub const RECORD_BYTES: usize = 16;

const _: () =
    assert!(offset_of!(MailboxHead, started) == 0, "kernels store it at the address itself");
const _: () = assert!(size_of::<MailboxHead>() <= MAILBOX_RECORDS);
const _: () = assert!(MAILBOX_RECORDS.is_multiple_of(16), "a record is stored as one vector");
const _: () = assert!(STATE_CLOSE + CLOSE_SITES < STATE_VISITS);
const _: () =
    assert!(RECORDS.is_power_of_two() && VISIT_COUNTERS.is_power_of_two(), "they are masks");

/// Its *marks* begin with a word for each slot: one more than the launch number in its header, once a
/// stall of it has fired.
pub const MAILBOX_STALLED: usize = MAILBOX_RECORDS + RECORD_BYTES * RECORDS;
/// They go on with a byte for each index that a stall can have, set if one with that index fired.
pub const MAILBOX_FIRED: usize = MAILBOX_STALLED + 4 * PLANS;
pub const MAILBOX_BYTES: usize = 48 << 10;
pub const FIRED_INDEXES: usize = MAILBOX_BYTES - MAILBOX_FIRED;
/// Of the mark with which patched machine code says that a stall fired.
pub const PATCHED_MARK_BYTES: usize = 4;

/// `S` is a [`Site`] in a finding, and the site's number on the way from the worker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StuckWait<S = Site> {
    pub site: S,
    pub launch: u32,
    pub cta: u32,
    pub warp: u32,
    /// An mbarrier's address in shared memory, or the low half of a polled address.
    pub address: u32,
    /// The phase parity that an mbarrier wait asked for.
    pub parity: Option<u32>,
}

impl<S> StuckWait<S> {
    /// A fuse records a parity whether or not its wait has one.
    pub fn at(&self, SiteInfo { site, has_parity, .. }: &SiteInfo) -> StuckWait {
        let StuckWait { launch, cta, warp, address, parity, .. } = *self;
        let parity = parity.filter(|_| *has_parity);
        StuckWait { site: Site::clone(site), launch, cta, warp, address, parity }
    }
}

/// A wait stands while its record has been renewed within so many looks at the mailbox.
const RENEWED_WITHIN: u64 = 5;
/// A hang keeps at most so many of its waits.
pub const MAX_WAITS: usize = 64;

/// The host's copy of a mailbox, which it renews piece by piece.
pub struct MailboxReader {
    words: Vec<u32>,
    /// The look at which each record last changed.
    renewed: HashMap<usize, u64>,
    /// The launches in which a stall has fired.
    pub stalled_launches: u64,
    /// Of a mark that says that a stall has fired.
    mark_bytes: usize,
    /// It has no fuses, and the room of their records holds its survey.
    is_closed: bool,
}

/// A fused wait that has outlasted a beat, and has not ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Standing {
    pub wait: StuckWait<SiteId>,
    pub beats: u32,
}

impl MailboxReader {
    pub fn new(bytes: usize) -> MailboxReader {
        let (words, renewed) = (vec![0; bytes / 4], HashMap::new());
        MailboxReader { words, renewed, stalled_launches: 0, mark_bytes: 1, is_closed: false }
    }

    pub fn of_machine_code() -> MailboxReader {
        MailboxReader { mark_bytes: PATCHED_MARK_BYTES, ..MailboxReader::new(MAILBOX_BYTES) }
    }

    pub fn of_closed_kernel() -> MailboxReader {
        MailboxReader { is_closed: true, ..MailboxReader::new(MAILBOX_BYTES) }
    }

    /// That of a [closed kernel](super::sanitizer). Any other's is empty.
    pub fn survey(&self) -> &[u8] {
        let bytes: &[u8] = bytemuck::cast_slice(&self.words);
        if self.is_closed { &bytes[MAILBOX_RECORDS..MAILBOX_STALLED] } else { &[] }
    }

    /// The stalls with an index below this can say that they fired.
    pub fn fired_indexes(&self) -> usize {
        FIRED_INDEXES / self.mark_bytes
    }

    /// Takes in what lay at this word at the host's `look`, which counts up.
    pub fn update(&mut self, first_word: usize, words: &[u32], look: u64) {
        let old = self.words.iter_mut().enumerate().skip(first_word);
        for ((at, old), &new) in old.zip(words).filter(|((_, old), new)| **old != **new) {
            *old = new;
            match 4 * at {
                byte @ MAILBOX_RECORDS..MAILBOX_STALLED if !self.is_closed => {
                    _ = self.renewed.insert((byte - MAILBOX_RECORDS) / RECORD_BYTES, look)
                }
                MAILBOX_STALLED..MAILBOX_FIRED if new != 0 => self.stalled_launches += 1,
                _ => {}
            }
        }
    }

    pub fn head(&self) -> MailboxHead {
        bytemuck::cast_slice(&self.words[..size_of::<MailboxHead>() / 4])[0]
    }

    pub fn last_launch(&self) -> Option<u32> {
        self.head().started.checked_sub(1)
    }

    pub fn was_forced(&self) -> bool {
        self.head().forced != 0
    }

    pub fn has_fired(&self, index: usize) -> bool {
        let bytes: &[u8] = bytemuck::cast_slice(&self.words);
        let marks = bytes.get(MAILBOX_FIRED..).unwrap_or_default();
        marks.chunks(self.mark_bytes).nth(index).is_some_and(|mark| mark.iter().any(|&it| it != 0))
    }

    /// The most that any wait has lasted, whether or not it still stands.
    pub fn most_beats(&self) -> u32 {
        self.renewed.keys().filter_map(|&at| self.record(at)).map(|it| it.beats).fold(0, u32::max)
    }

    /// The oldest first. Records stop when a wait is forced, so then the latest ones count, but for
    /// those of a wait that may only have been slow: a short one, or a shortish one of an earlier launch.
    pub fn standing(&self, look: u64) -> Vec<Standing> {
        let latest = self.renewed.values().copied().fold(0, u64::max);
        let now = if self.was_forced() { latest } else { look };
        let recent =
            self.renewed.iter().filter(|(_, at)| now.saturating_sub(**at) <= RENEWED_WITHIN);
        let mut waits: Vec<Standing> = recent.filter_map(|(&at, _)| self.record(at)).collect();
        waits.sort_by_key(|it| (Reverse(it.beats), it.wait.launch, it.wait.cta, it.wait.warp));
        if let Some(oldest) = waits.first().cloned().filter(|_| self.was_forced()) {
            let has_followed = |it: &Standing| it.beats > 1 && it.wait.launch >= oldest.wait.launch;
            waits.retain(|it| it.beats > oldest.beats / 2 || has_followed(it));
        }
        waits
    }

    /// Those that stand, as a hang keeps them: in order of place, and one for each site at least.
    pub fn stuck_waits(&self, look: u64) -> Vec<StuckWait<SiteId>> {
        let mut waits: Vec<_> = self.standing(look).into_iter().map(|it| it.wait).collect();
        let place = |wait: &StuckWait<SiteId>| (wait.launch, wait.cta, wait.warp);
        waits.sort_by_key(place);
        let mut sites = HashSet::new();
        let (mut kept, repeats): (Vec<_>, Vec<_>) =
            waits.into_iter().partition(|wait| sites.insert(wait.site));
        kept.extend(repeats);
        kept.truncate(MAX_WAITS);
        kept.sort_by_key(place);
        kept
    }

    fn record(&self, at: usize) -> Option<Standing> {
        let words = &self.words[(MAILBOX_RECORDS + RECORD_BYTES * at) / 4..];
        let &[who, cta, address, beats] = words.first_chunk()?;
        let (site, warp, parity) = (who as SiteId, who >> 16 & 31, Some(who >> 21 & 1));
        // A record has only the low bits of its launch's number.
        let latest = self.last_launch().unwrap_or(0);
        let launch = latest.checked_sub(latest.wrapping_sub(who >> 22) % PLANS as u32);
        let wait =
            StuckWait { site, launch: launch.unwrap_or(who >> 22), cta, warp, address, parity };
        (site != 0).then_some(Standing { wait, beats })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(reader: &mut MailboxReader, at: u32, site: u32, beats: u32, look: u64) {
        let words = [site | 3 << 16 | 1 << 21 | 2 << 22, at, 1024, beats];
        reader.update(MAILBOX_RECORDS / 4 + 4 * at as usize, &words, look);
    }

    fn sites(reader: &MailboxReader, look: u64) -> Vec<SiteId> {
        reader.standing(look).iter().map(|it| it.wait.site).collect()
    }

    #[test]
    fn a_wait_stands_while_it_is_renewed_and_has_its_whole_launch_number() {
        let mut reader = MailboxReader::new(MAILBOX_BYTES);
        reader.update(0, &[3000], 0);
        record(&mut reader, 7, 1, 1, 0);
        record(&mut reader, 40, 2, 9, 8);
        let wait =
            StuckWait { site: 2, launch: 2050, cta: 40, warp: 3, address: 1024, parity: Some(1) };
        assert_eq!(reader.standing(9), [Standing { wait, beats: 9 }]);
        assert_eq!((sites(&reader, 5), sites(&reader, 99)), (vec![2, 1], vec![]));
    }

    #[test]
    fn once_a_wait_is_forced_one_that_was_only_slow_is_left_out() {
        let mut reader = MailboxReader::new(MAILBOX_BYTES);
        for (site, beats) in [(1, 1), (2, 2), (3, 6)] {
            record(&mut reader, site, site, beats, 0);
        }
        reader.update(MAILBOX_RECORDS / 4, &[4 | 1 << 22, 0, 0, 3], 0);
        reader.update(0, &[3, 1], 0);
        assert_eq!(sites(&reader, 99), [3, 2]);
    }

    #[test]
    fn a_hang_keeps_a_wait_of_each_site() {
        let mut reader = MailboxReader::new(MAILBOX_BYTES);
        (0..200).for_each(|at| record(&mut reader, at, 1 + at / 199, 4, 0));
        let ctas = reader.stuck_waits(0).into_iter().map(|wait| wait.cta);
        assert!(ctas.eq((0..63).chain([199])));
    }
}
