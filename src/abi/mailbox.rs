//! What rewritten kernels write. The *state* is device memory, zeroed before a burst. The *mailbox* is
//! host memory, which stays readable while the GPU hangs and after it has faulted.

use std::mem::offset_of;

use serde::{Deserialize, Serialize};

use super::SiteId;
use super::shared::shared_struct;
use super::slot::{Fuses, PLANS};
use crate::case::{Plan, Site};

/// Word 0 of the state says that a fuse has blown, and this one that one has forced its wait.
pub const STATE_FORCED: usize = 4;
/// A byte for each stall, set if it fired.
pub const STATE_FIRED: usize = 64;
/// A byte for each site up to this many, set if its wait lasted a quarter of a beat.
pub const STATE_CLOSE: usize = STATE_FIRED + Plan::MAX_STALLS;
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
pub const RECORD_BYTES: usize = size_of::<FuseRecord>();
pub const MAILBOX_BYTES: usize = MAILBOX_RECORDS + RECORD_BYTES * RECORDS;

const _: () =
    assert!(offset_of!(MailboxHead, started) == 0, "kernels store it at the address itself");
const _: () = assert!(size_of::<MailboxHead>() <= MAILBOX_RECORDS);
const _: () = assert!(MAILBOX_RECORDS.is_multiple_of(16), "a record is stored as one vector");
const _: () = assert!(STATE_CLOSE + CLOSE_SITES <= STATE_VISITS);
const _: () =
    assert!(RECORDS.is_power_of_two() && VISIT_COUNTERS.is_power_of_two(), "they are masks");

/// The mailbox of a user's kernel goes on with a word for each slot: one more than the launch number in
/// its header, once a stall of it has fired.
pub const MAILBOX_STALLED: usize = MAILBOX_BYTES;
/// And with a byte for each index that a stall can have, set if one with that index fired.
pub const MAILBOX_FIRED: usize = MAILBOX_STALLED + 4 * PLANS;
pub const PROGRAM_MAILBOX_BYTES: usize = 48 << 10;
pub const FIRED_INDEXES: usize = PROGRAM_MAILBOX_BYTES - MAILBOX_FIRED;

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
    pub fn at(&self, site: &Site, has_parity: bool) -> StuckWait {
        let StuckWait { launch, cta, warp, address, parity, .. } = *self;
        let parity = parity.filter(|_| has_parity);
        StuckWait { site: site.clone(), launch, cta, warp, address, parity }
    }
}

/// `site | warp << 16 | parity << 21 | launch << 22`, the CTA, the address, and the time; or in
/// a user's program, the beats that it has waited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FuseRecord(pub [u32; 4]);

impl FuseRecord {
    pub fn wait(self) -> Option<StuckWait<SiteId>> {
        let [who, cta, address, _] = self.0;
        let (site, warp, parity) = (who as SiteId, who >> 16 & 31, Some(who >> 21 & 1));
        (site != 0).then_some(StuckWait { site, launch: who >> 22, cta, warp, address, parity })
    }

    /// The waits that were renewed between two looks at the mailbox, and so stand now.
    pub fn renewed(before: &[FuseRecord], now: &[FuseRecord]) -> Vec<StuckWait<SiteId>> {
        before
            .iter()
            .zip(now)
            .filter(|(before, now)| before != now)
            .filter_map(|(_, now)| now.wait())
            .collect()
    }

    /// The waits that stood when one was forced. Records stop there, so an older one is of a wait
    /// that was only slow.
    pub fn standing_when_forced(records: &[FuseRecord], fuses: Fuses) -> Vec<StuckWait<SiteId>> {
        let written = || records.iter().filter(|record| record.wait().is_some());
        // The clock wraps, so times are compared by their difference.
        let age = |record: &FuseRecord, at: u32| at.wrapping_sub(record.0[3]).cast_signed();
        let newest = written()
            .reduce(|a, b| if age(a, b.0[3]) > 0 { b } else { a })
            .map_or(0, |last| last.0[3]);
        let recent =
            |record: &&FuseRecord| age(record, newest).cast_unsigned() <= fuses.beat_ns / 2 * 3;
        written().filter(recent).filter_map(|record| record.wait()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::calibration::Timing;

    #[test]
    fn a_wait_that_was_only_slow_is_left_out() {
        let record =
            |site: u32, time: u32| FuseRecord([site | 3 << 16 | 1 << 21 | 2 << 22, 40, 1024, time]);
        let records = [
            record(1, u32::MAX - 2_000_000),
            FuseRecord::default(),
            record(2, 100),
            record(3, u32::MAX - 9),
        ];
        let sites =
            |waits: Vec<StuckWait<SiteId>>| waits.iter().map(|wait| wait.site).collect::<Vec<_>>();
        assert_eq!(
            sites(FuseRecord::standing_when_forced(&records, Fuses::forcing(Timing::ASSUMED))),
            [2, 3]
        );
        let later = [records[0], records[1], record(2, 900), records[3]];
        let expected =
            StuckWait { site: 2, launch: 2, cta: 40, warp: 3, address: 1024, parity: Some(1) };
        assert_eq!(FuseRecord::renewed(&records, &later), [expected]);
    }
}
