//! What rewritten kernels read. Each launch has a *slot*: a header that points to rows of stalls, one
//! row for each CTA. Slots are uploaded ahead of their launches, so nothing is queued between those. A
//! null slot means no stalls and no fuses.

use std::collections::HashMap;
use std::mem::offset_of;
use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};
use serde::{Deserialize, Serialize};

use super::SiteId;
use super::shared::shared_struct;
use crate::calibration::Timing;
use crate::case::{Conditions, Plan, Stall};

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
        /// Those that its warps record to.
        tracks: u32,
        /// With 1, a launch that starts after a fuse has blown gets no stalls, so that a chain of
        /// slow waits drains. Release 0.1.0 reads neither this nor what follows.
        drains: u32,
        /// Where its stalls are marked as fired, if not in the mailbox. A user's program may end
        /// at any time and so needs host memory, but device memory is quicker.
        marks: u64,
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
pub const TRACKS_AT: usize = offset_of!(SlotHeader, tracks);
pub const DRAINS_AT: usize = offset_of!(SlotHeader, drains);
pub const MARKS_AT: usize = offset_of!(SlotHeader, marks);
pub const ENTRY_BYTES: usize = size_of::<Entry>();
pub const ROW_BYTES: usize = ENTRY_BYTES * Plan::STALLS_PER_CTA;

pub const HEADER_WORDS: usize = size_of::<SlotHeader>() / 4;
const ROW_WORDS: usize = ROW_BYTES / 4;

/// A kernel has this many slots, which its launches take in turn, and then one
/// with no stalls. A record has room for just so many launch numbers.
pub const PLANS: usize = 1024;

const _: () = assert!(Conditions::MAX_BURST as usize <= PLANS);
// Kernels load these as vectors.
const _: () = assert!(offset_of!(SlotHeader, addresses.state) == 0 && MAILBOX_AT == 8);
const _: () =
    assert!(LAUNCH_AT == ROWS_AT + 2 && offset_of!(SlotHeader, bytes_to_rows) == ROWS_AT + 4);
const _: () = assert!(ENTRY_BYTES == 16 && Plan::STALLS_PER_CTA == 2);
const _: () = assert!(HEADER_WORDS.is_multiple_of(4));
const _: () = assert!(PLANS.is_power_of_two() && RING_SLOTS.is_power_of_two(), "they are masks");

/// The launch number of a slot that any launch may take. A fuse then records the one that started last.
pub const UNNUMBERED: u16 = u16::MAX;

/// A ring holds slots by `%gridid`. An entry's has a second lap, for its launches' claims.
pub const RING_SLOTS: usize = 256;
pub const RING_BYTES: usize = 2 * 8 * RING_SLOTS;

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

/// The slot of one launch.
#[derive(Clone)]
pub struct Slot {
    pub header: SlotHeader,
    rows: Vec<u32>,
}

impl Slot {
    /// With its rows right behind it, and no addresses.
    pub fn new(launch: u32, rows: u32, Fuses { beat_ns, force_after_beats }: Fuses) -> Slot {
        let (launch, bytes_to_rows) = (launch as u16, size_of::<SlotHeader>() as u32);
        let header =
            SlotHeader { launch, bytes_to_rows, beat_ns, force_after_beats, ..Default::default() };
        Slot { header, rows: vec![0; ROW_WORDS * rows as usize] }
    }

    /// `index` is the byte that says that it fired. A row that is full takes no more.
    pub fn add<S>(&mut self, row: u32, site: SiteId, index: usize, stall: &Stall<S>) {
        self.header.rows = (self.rows.len() / ROW_WORDS) as u16;
        let row = &mut self.rows[ROW_WORDS * row as usize..][..ROW_WORDS];
        let mut entries = cast_slice_mut::<_, Entry>(row).iter_mut();
        if let Some(free) = entries.find(|entry| (entry.site, entry.index) == (0, 0)) {
            let Stall { warps, ns, visits, .. } = *stall;
            let (skipped_visits, visits) = (visits.skip, visits.count);
            *free = Entry { site, index: index as u16, warps, ns, skipped_visits, visits };
        }
    }

    pub fn words(&self) -> Vec<u32> {
        [cast_slice(&[self.header]), self.rows.as_slice()].concat()
    }
}

/// The slots of a plan whose launches are all known ahead.
pub struct Burst<'a> {
    pub stalls: &'a [Stall<SiteId>],
    pub launches: u32,
    pub ctas: u32,
    pub fuses: Fuses,
    pub addresses: SlotAddresses,
    pub marks: u64,
}

impl Burst<'_> {
    /// What goes at the start of a kernel's slots, and what goes behind the last: the slot with no
    /// stalls, and all rows. Launches with the same stalls share theirs. With no stalls at all, no launch
    /// has a slot of its own. `None` if the second part takes more than `max_words`.
    pub fn slots(&self, max_words: usize) -> Option<(Vec<SlotHeader>, Vec<u32>)> {
        let idle = Burst { stalls: &[], ctas: 1, ..*self }.slot(UNNUMBERED.into());
        let (mut headers, mut behind) = (Vec::new(), idle.words());
        let mut shared: HashMap<Vec<usize>, (SlotHeader, usize)> = HashMap::new();
        for launch in (0..self.launches).filter(|_| !self.stalls.is_empty()) {
            let &mut (header, rows_at) = shared.entry(self.active(launch)).or_insert_with(|| {
                let (Slot { header, rows }, rows_at) = (self.slot(launch), behind.len());
                behind.extend(&rows[..ROW_WORDS * usize::from(header.rows)]);
                (header, rows_at)
            });
            let bytes_to_rows = 4 * (HEADER_WORDS * (PLANS - headers.len()) + rows_at) as u32;
            headers.push(SlotHeader { launch: launch as u16, bytes_to_rows, ..header });
            if behind.len() > max_words {
                return None;
            }
        }
        Some((headers, behind))
    }

    pub fn slot(&self, launch: u32) -> Slot {
        let rows = self.ctas.clamp(1, Plan::MAX_ROWS);
        let mut slot = Slot::new(launch, rows, self.fuses);
        (slot.header.addresses, slot.header.marks) = (self.addresses, self.marks);
        slot.header.drains = 1;
        for index in self.active(launch) {
            let stall = &self.stalls[index];
            stall.ctas.below(rows).for_each(|cta| slot.add(cta, stall.site, index, stall));
        }
        slot
    }

    fn active(&self, launch: u32) -> Vec<usize> {
        (0..self.stalls.len())
            .filter(|&index| self.stalls[index].launches.contains(launch))
            .collect()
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
            addresses: SlotAddresses { state: 7 << 32 | 8, mailbox: 9 },
            marks: 10,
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
        let (mut headers, behind) = burst(&stalls).slots(usize::MAX).unwrap();
        headers.resize(PLANS, SlotHeader::default());
        let words = [cast_slice(&headers), behind.as_slice()].concat();
        assert_eq!(behind[..5], [8, 7, 9, 0, 0xffff << 16], "any other launch has no rows");
        assert_eq!(words[..5], [8, 7, 9, 0, 0], "launch 0 has no rows");
        assert_eq!(words[8..12], [0, 1, 10, 0]);
        assert_eq!(words[3 * HEADER_WORDS + 4], 3 | 3 << 16);
        assert_eq!(row(&words, 3, 2), [5, 4, 500, 2 | 3 << 16, 6 | 1 << 16, 4, 500, 2 | 3 << 16]);
        assert_eq!([row(&words, 1, 0)[0], row(&words, 1, 0)[4]], [6 | 1 << 16, 7 | 2 << 16]);
        assert_eq!(behind.len(), HEADER_WORDS + 4 * ROW_WORDS, "launches 1 and 3 share rows");
        assert_eq!(row(&burst(&stalls).slot(3).words(), 0, 2), row(&words, 3, 2));
        assert_eq!(burst(&stalls).slots(40), None);
        assert_eq!(burst(&[]).slots(40).unwrap().0, []);
    }

    #[test]
    fn a_users_kernel_has_the_slot_that_release_0_1_0_built_it_for() {
        let mut slot = Slot::new(0x1_0003, 2, Fuses { beat_ns: 70, force_after_beats: 80 });
        slot.header.tracks = 90;
        assert_eq!(slot.words()[..12], [0, 0, 0, 0, 3 << 16, 48, 70, 80, 90, 0, 0, 0]);
        slot.add(1, 5, 6, &stall(0, Pick::ALL, Pick::ALL));
        assert_eq!(slot.words()[4], 2 | 3 << 16);
        assert_eq!(row(&slot.words(), 0, 1), [5 | 6 << 16, 4, 500, 2 | 3 << 16, 0, 0, 0, 0]);
    }
}
