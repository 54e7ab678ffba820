//! The memory that rewritten kernels share with the host. `snippets.rs` is the other side.
//!
//! Each launch has a *slot*: a header that points to rows of stalls, one row for each CTA. Slots
//! are uploaded before a burst, so nothing is queued between launches. A null slot means no stalls
//! and no fuses. The *state* is device memory, zeroed before a burst. The *mailbox* is host memory,
//! which stays readable while the GPU hangs and after it has faulted.

use std::collections::HashMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::calibration::Timing;
use crate::case::{Plan, Stall};
use crate::verdict::StuckWait;

/// A site's number in one build. 0 is no site.
pub type SiteId = u16;

/// State and mailbox addresses, `rows | launch << 16`, the offset to the rows, and the [`Fuses`].
pub const HEADER_WORDS: usize = 8;
/// `site | stall index << 16`, warp mask, nanoseconds, `skip | count << 16`.
const ENTRY_WORDS: usize = 4;
const ROW_WORDS: usize = ENTRY_WORDS * Plan::STALLS_PER_CTA;
/// Larger grids wrap around.
const MAX_ROWS: u32 = 4096;

/// Word 0 of the state says that a fuse has blown, and word 1 that one has forced its wait.
/// Then comes a byte for each stall, set if it fired.
pub const STATE_FIRED: usize = 64;
/// A byte for each site up to this many, set if its wait lasted a quarter of a beat.
pub const STATE_CLOSE: usize = STATE_FIRED + Plan::MAX_STALLS;
pub const CLOSE_SITES: usize = 512;
/// Visits counted across calls, since a `.func` keeps no registers: a word for each hashed warp.
pub const STATE_VISITS: usize = 2048;
pub const VISIT_COUNTERS: usize = 4096;
pub const STATE_BYTES: usize = STATE_VISITS + 4 * VISIT_COUNTERS;

/// Word 0 of the mailbox is one more than the launch that started last, and word 1 says that a
/// wait was forced. Then come the records of blown fuses, one for each hashed warp.
pub const MAILBOX_RECORDS: usize = 64;
pub const RECORDS: usize = 2048;
pub const MAILBOX_BYTES: usize = MAILBOX_RECORDS + 16 * RECORDS;

/// A kernel of a user's program has this many slots, which its launches take in turn, and then one
/// with no stalls. A record has room for just so many launch numbers.
pub const PLANS: usize = 1024;
/// Its mailbox goes on with a word for each slot: one more than the launch number in its header,
/// once a stall of it has fired.
pub const MAILBOX_STALLED: usize = MAILBOX_BYTES;
/// And with a byte for each index that a stall can have, set if one with that index fired.
pub const MAILBOX_FIRED: usize = MAILBOX_STALLED + 4 * PLANS;
pub const PROGRAM_MAILBOX_BYTES: usize = 48 << 10;
pub const FIRED_INDEXES: usize = PROGRAM_MAILBOX_BYTES - MAILBOX_FIRED;

/// Slots by `%gridid`, for code that cannot see the launch's parameters.
pub const RING_SLOTS: usize = 256;

/// A wait blows its fuse after one beat, and renews its record on every beat after that. Counting
/// beats, not time, keeps a context that was descheduled from being taken for a stuck one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fuses {
    pub beat_ns: u32,
    pub force_after_beats: u32,
}

impl Fuses {
    /// A hang stands long enough to be watched and dumped. After 5 s it ends by itself, even if
    /// nobody is left to kill the worker.
    pub fn in_place(Timing { beat_ns, .. }: Timing) -> Fuses {
        Fuses { beat_ns, force_after_beats: 0 }.forced_after(Duration::from_secs(5))
    }

    /// For repeats of a confirmed hang: it costs a few milliseconds and not a new process.
    pub fn forcing(Timing { beat_ns, .. }: Timing) -> Fuses {
        Fuses { beat_ns: beat_ns / 2, force_after_beats: 6 }
    }

    pub fn forced_after(self, time: Duration) -> Fuses {
        Fuses { force_after_beats: (time.as_nanos() / u128::from(self.beat_ns)) as u32, ..self }
    }
}

/// What a slot is made from.
pub struct Burst<'a> {
    pub stalls: &'a [Stall<SiteId>],
    pub launches: u32,
    pub ctas: u32,
    pub fuses: Fuses,
    pub state: u64,
    pub mailbox: u64,
}

impl Burst<'_> {
    /// A header for each launch, then the rows; launches with the same stalls share theirs.
    /// `None` if that takes more than `max_words`.
    pub fn slots(&self, max_words: usize) -> Option<Vec<u32>> {
        let mut words = vec![0; HEADER_WORDS * self.launches as usize];
        let mut tables: HashMap<Vec<usize>, usize> = HashMap::new();
        for launch in 0..self.launches {
            let active = self.active(launch);
            let has_rows = !active.is_empty();
            let table = *tables.entry(active).or_insert_with_key(|active| {
                let start = words.len();
                if has_rows {
                    words.extend(self.rows(active));
                }
                start
            });
            let at = HEADER_WORDS * launch as usize;
            words[at..at + HEADER_WORDS].copy_from_slice(&self.header(
                launch,
                has_rows,
                table - at,
            ));
            if words.len() > max_words {
                return None;
            }
        }
        Some(words)
    }

    /// One launch's header with its rows right behind it.
    pub fn slot(&self, launch: u32) -> Vec<u32> {
        [&self.header(launch, true, HEADER_WORDS)[..], &self.rows(&self.active(launch))].concat()
    }

    fn row_count(&self) -> u32 {
        self.ctas.clamp(1, MAX_ROWS)
    }

    fn active(&self, launch: u32) -> Vec<usize> {
        (0..self.stalls.len())
            .filter(|&index| self.stalls[index].launches.contains(launch))
            .collect()
    }

    fn header(&self, launch: u32, has_rows: bool, words_to_rows: usize) -> [u32; HEADER_WORDS] {
        let Burst { state, mailbox, fuses, .. } = *self;
        let rows = if has_rows { self.row_count() } else { 0 };
        [
            state as u32,
            (state >> 32) as u32,
            mailbox as u32,
            (mailbox >> 32) as u32,
            rows | launch << 16,
            4 * words_to_rows as u32,
            fuses.beat_ns,
            fuses.force_after_beats,
        ]
    }

    fn rows(&self, active: &[usize]) -> Vec<u32> {
        let mut rows = vec![0; ROW_WORDS * self.row_count() as usize];
        for &index in active {
            let stall = &self.stalls[index];
            for cta in stall.ctas.below(self.row_count()) {
                let row = &mut rows[ROW_WORDS * cta as usize..][..ROW_WORDS];
                if let Some(free) = row.chunks_exact_mut(ENTRY_WORDS).find(|entry| entry[0] == 0) {
                    free.copy_from_slice(&entry(stall.site, index, stall));
                }
            }
        }
        rows
    }
}

fn entry<S>(site: SiteId, index: usize, stall: &Stall<S>) -> [u32; ENTRY_WORDS] {
    let window = u32::from(stall.visits.skip) | u32::from(stall.visits.count) << 16;
    [u32::from(site) | (index as u32) << 16, stall.warps, stall.ns, window]
}

/// The header of a user's kernel goes on with the number of tracks that its warps record to.
pub const TRACKS_WORD: usize = HEADER_WORDS;
const LONG_HEADER_WORDS: usize = HEADER_WORDS + 4;

/// A slot of a user's kernel: a header with its rows right behind it. Its two addresses are left for
/// the process to fill in.
pub struct Slot(pub Vec<u32>);

impl Slot {
    pub fn new(launch: u32, rows: u32, fuses: Fuses, tracks: u32) -> Slot {
        let (offset, Fuses { beat_ns, force_after_beats }) = (4 * LONG_HEADER_WORDS as u32, fuses);
        let mut words = vec![0, 0, 0, 0, launch << 16, offset, beat_ns, force_after_beats, tracks];
        words.resize(LONG_HEADER_WORDS + ROW_WORDS * rows as usize, 0);
        Slot(words)
    }

    /// `index` is the byte that says that it fired.
    pub fn add<S>(&mut self, row: u32, site: SiteId, index: usize, stall: &Stall<S>) {
        let (header, rows) = self.0.split_at_mut(LONG_HEADER_WORDS);
        // With no stall it has no rows, which spares each warp a load.
        header[4] |= (rows.len() / ROW_WORDS) as u32;
        let row = &mut rows[ROW_WORDS * row as usize..][..ROW_WORDS];
        if let Some(free) = row.chunks_exact_mut(ENTRY_WORDS).find(|entry| entry[0] == 0) {
            free.copy_from_slice(&entry(site, index, stall));
        }
    }
}

/// `site | warp << 16 | parity << 21 | launch << 22`, the CTA, the address, and the time; or in
/// a user's program, the beats that it has waited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record(pub [u32; 4]);

impl Record {
    pub fn wait(self) -> Option<StuckWait<SiteId>> {
        let [who, cta, address, _] = self.0;
        let (site, warp, parity) = (who as SiteId, who >> 16 & 31, Some(who >> 21 & 1));
        (site != 0).then_some(StuckWait { site, launch: who >> 22, cta, warp, address, parity })
    }

    /// The waits that were renewed between two looks at the mailbox, and so stand now.
    pub fn renewed(before: &[Record], now: &[Record]) -> Vec<StuckWait<SiteId>> {
        before
            .iter()
            .zip(now)
            .filter(|(before, now)| before != now)
            .filter_map(|(_, now)| now.wait())
            .collect()
    }

    /// The waits that stood when one was forced. Records stop there, so an older one is of a wait
    /// that was only slow.
    pub fn standing_when_forced(records: &[Record], fuses: Fuses) -> Vec<StuckWait<SiteId>> {
        let written = || records.iter().filter(|record| record.wait().is_some());
        // The clock wraps, so times are compared by their difference.
        let age = |record: &Record, at: u32| at.wrapping_sub(record.0[3]).cast_signed();
        let newest = written()
            .reduce(|a, b| if age(a, b.0[3]) > 0 { b } else { a })
            .map_or(0, |last| last.0[3]);
        let recent =
            |record: &&Record| age(record, newest).cast_unsigned() <= fuses.beat_ns / 2 * 3;
        written().filter(recent).filter_map(|record| record.wait()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::{Pick, Visits};

    fn stall(site: SiteId, launches: Pick, ctas: Pick) -> Stall<SiteId> {
        Stall { site, launches, ctas, warps: 4, visits: Visits { skip: 2, count: 3 }, ns: 500 }
    }

    fn burst(stalls: &[Stall<SiteId>]) -> Burst<'_> {
        Burst {
            stalls,
            launches: 4,
            ctas: 3,
            fuses: Fuses::forcing(Timing::ASSUMED),
            state: 7 << 32 | 8,
            mailbox: 9,
        }
    }

    /// The two entries that a kernel finds for `cta` through the header of `launch`.
    fn row(words: &[u32], launch: usize, cta: usize) -> &[u32] {
        let slot = &words[HEADER_WORDS * launch..];
        &slot[slot[5] as usize / 4 + ROW_WORDS * cta..][..ROW_WORDS]
    }

    #[test]
    fn each_launch_finds_its_own_stalls() {
        let odd = Pick { first: 1, every: 2 };
        let stalls =
            [stall(5, odd, Pick::only(2)), stall(6, odd, Pick::ALL), stall(7, odd, Pick::ALL)];
        let words = burst(&stalls).slots(usize::MAX).unwrap();
        assert_eq!(words[..5], [8, 7, 9, 0, 0], "launch 0 has no rows");
        assert_eq!(words[3 * HEADER_WORDS + 4], 3 | 3 << 16);
        assert_eq!(row(&words, 3, 2), [5, 4, 500, 2 | 3 << 16, 6 | 1 << 16, 4, 500, 2 | 3 << 16]);
        assert_eq!([row(&words, 1, 0)[0], row(&words, 1, 0)[4]], [6 | 1 << 16, 7 | 2 << 16]);
        assert_eq!(words.len(), 4 * HEADER_WORDS + 3 * ROW_WORDS, "launches 1 and 3 share rows");
        assert_eq!(row(&burst(&stalls).slot(3), 0, 2), row(&words, 3, 2));
        assert_eq!(burst(&stalls).slots(40), None);
    }

    #[test]
    fn a_wait_that_was_only_slow_is_left_out() {
        let record =
            |site: u32, time: u32| Record([site | 3 << 16 | 1 << 21 | 2 << 22, 40, 1024, time]);
        let records = [
            record(1, u32::MAX - 2_000_000),
            Record::default(),
            record(2, 100),
            record(3, u32::MAX - 9),
        ];
        let sites =
            |waits: Vec<StuckWait<SiteId>>| waits.iter().map(|wait| wait.site).collect::<Vec<_>>();
        assert_eq!(
            sites(Record::standing_when_forced(&records, Fuses::forcing(Timing::ASSUMED))),
            [2, 3]
        );
        let later = [records[0], records[1], record(2, 900), records[3]];
        let expected =
            StuckWait { site: 2, launch: 2, cta: 40, warp: 3, address: 1024, parity: Some(1) };
        assert_eq!(Record::renewed(&records, &later), [expected]);
    }
}
