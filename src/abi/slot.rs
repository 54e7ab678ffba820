//! What rewritten kernels read. Each launch has a *slot*: a header that points to rows of stalls, one
//! row for each CTA. Slots are uploaded ahead of their launches, so nothing is queued between those. A
//! null slot means no stalls and no fuses.

use std::collections::HashMap;
use std::mem::offset_of;
use std::time::Duration;

use bytemuck::{cast, cast_slice_mut};
use serde::{Deserialize, Serialize};

use super::SiteId;
use super::shared::shared_struct;
use crate::calibration::Timing;
use crate::case::{Plan, Stall};

shared_struct! {
    /// Only the process that launches the kernel knows them.
    SlotAddresses {
        state: u64,
        mailbox: u64,
    }
}

shared_struct! {
    SlotHeader {
        addresses: SlotAddresses,
        /// 0 with no stall, which spares each warp a load.
        rows: u16,
        /// The low half of its number.
        launch: u16,
        /// From the header's start.
        bytes_to_rows: u32,
        beat_ns: u32,
        force_after_beats: u32,
    }
}

shared_struct! {
    /// One stall of a row. Site 0 makes it empty.
    Entry {
        site: u16,
        /// Of the byte that says that it fired.
        index: u16,
        warps: u32,
        ns: u32,
        skipped_visits: u16,
        visits: u16,
    }
}

pub const MAILBOX_AT: usize = offset_of!(SlotHeader, addresses.mailbox);
pub const ROWS_AT: usize = offset_of!(SlotHeader, rows);
pub const LAUNCH_AT: usize = offset_of!(SlotHeader, launch);
pub const BEAT_AT: usize = offset_of!(SlotHeader, beat_ns);
pub const FORCE_AFTER_AT: usize = offset_of!(SlotHeader, force_after_beats);
/// The header of a user's kernel goes on with the number of tracks that its warps record to.
pub const TRACKS_AT: usize = size_of::<SlotHeader>();
pub const ENTRY_BYTES: usize = size_of::<Entry>();
pub const ROW_BYTES: usize = ENTRY_BYTES * Plan::STALLS_PER_CTA;

pub const HEADER_WORDS: usize = size_of::<SlotHeader>() / 4;
const LONG_HEADER_WORDS: usize = HEADER_WORDS + 4;
const ROW_WORDS: usize = ROW_BYTES / 4;
/// Larger grids wrap around.
const MAX_ROWS: u32 = 4096;

/// A kernel of a user's program has this many slots, which its launches take in turn, and then one
/// with no stalls. A record has room for just so many launch numbers.
pub const PLANS: usize = 1024;

// Kernels load these as vectors.
const _: () = assert!(offset_of!(SlotHeader, addresses.state) == 0 && MAILBOX_AT == 8);
const _: () =
    assert!(LAUNCH_AT == ROWS_AT + 2 && offset_of!(SlotHeader, bytes_to_rows) == ROWS_AT + 4);
const _: () = assert!(ENTRY_BYTES == 16 && Plan::STALLS_PER_CTA == 2);
const _: () = assert!(HEADER_WORDS.is_multiple_of(4) && LONG_HEADER_WORDS.is_multiple_of(4));
const _: () = assert!(PLANS.is_power_of_two() && RING_SLOTS.is_power_of_two(), "they are masks");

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
        let addresses = SlotAddresses { state: self.state, mailbox: self.mailbox };
        let rows = if has_rows { self.row_count() as u16 } else { 0 };
        cast(SlotHeader { addresses, rows, ..SlotHeader::new(launch, words_to_rows, self.fuses) })
    }

    fn rows(&self, active: &[usize]) -> Vec<u32> {
        let mut rows = vec![0; ROW_WORDS * self.row_count() as usize];
        for &index in active {
            let stall = &self.stalls[index];
            for cta in stall.ctas.below(self.row_count()) {
                add_to_row(&mut rows, cta, stall.site, index, stall);
            }
        }
        rows
    }
}

impl SlotHeader {
    fn new(launch: u32, words_to_rows: usize, Fuses { beat_ns, force_after_beats }: Fuses) -> Self {
        let (launch, bytes_to_rows) = (launch as u16, 4 * words_to_rows as u32);
        SlotHeader { launch, bytes_to_rows, beat_ns, force_after_beats, ..SlotHeader::default() }
    }
}

/// A row that is full takes no more.
fn add_to_row<S>(rows: &mut [u32], row: u32, site: SiteId, index: usize, stall: &Stall<S>) {
    let row: &mut [Entry] = cast_slice_mut(&mut rows[ROW_WORDS * row as usize..][..ROW_WORDS]);
    if let Some(free) = row.iter_mut().find(|entry| (entry.site, entry.index) == (0, 0)) {
        let Stall { warps, ns, visits, .. } = *stall;
        let (skipped_visits, visits) = (visits.skip, visits.count);
        *free = Entry { site, index: index as u16, warps, ns, skipped_visits, visits };
    }
}

/// A slot of a user's kernel: a header with its rows right behind it. Its two addresses are left for
/// the process to fill in.
pub struct Slot {
    header: SlotHeader,
    tracks: u32,
    rows: Vec<u32>,
}

impl Slot {
    pub fn new(launch: u32, rows: u32, fuses: Fuses, tracks: u32) -> Slot {
        let header = SlotHeader::new(launch, LONG_HEADER_WORDS, fuses);
        Slot { header, tracks, rows: vec![0; ROW_WORDS * rows as usize] }
    }

    /// `index` is the byte that says that it fired.
    pub fn add<S>(&mut self, row: u32, site: SiteId, index: usize, stall: &Stall<S>) {
        self.header.rows = (self.rows.len() / ROW_WORDS) as u16;
        add_to_row(&mut self.rows, row, site, index, stall);
    }

    pub fn words(&self) -> Vec<u32> {
        let header: [u32; HEADER_WORDS] = cast(self.header);
        [&header[..], &[self.tracks, 0, 0, 0], &self.rows].concat()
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
    fn a_users_kernel_has_the_slot_that_release_0_1_0_built_it_for() {
        let mut slot = Slot::new(0x1_0003, 2, Fuses { beat_ns: 70, force_after_beats: 80 }, 90);
        assert_eq!(slot.words()[..12], [0, 0, 0, 0, 3 << 16, 48, 70, 80, 90, 0, 0, 0]);
        slot.add(1, 5, 6, &stall(0, Pick::ALL, Pick::ALL));
        assert_eq!(slot.words()[4], 2 | 3 << 16);
        assert_eq!(row(&slot.words(), 0, 1), [5 | 6 << 16, 4, 500, 2 | 3 << 16, 0, 0, 0, 0]);
    }
}
