//! What differs for a closed kernel, into which NVIDIA's Sanitizer API puts calls of
//! `kernels/library_stalls.cu`. It has the same slots and marks, but no table and no fuses.
//!
//! A call is told only its address, and nobody may read the kernel's code. So a site's number is its
//! instruction's place in the kernel, and a launch with no stalls makes a *survey*: it writes the kind of
//! each instruction that it comes to where the mailbox of another kernel has the records of its fuses.

use std::collections::BTreeMap;
use std::mem::offset_of;

use super::SiteId;
use super::mailbox::{MAILBOX_FIRED, MAILBOX_RECORDS, MAILBOX_STALLED};
use super::slot::{Entry, PLANS, SlotHeader};
use crate::case::Site;

/// A process that has these two subscribes to the API. They name its library, and the cubin of the calls.
pub const LIBRARY_VARIABLE: &str = "STRESSD_SANITIZER_LIBRARY";
pub const CALLS_VARIABLE: &str = "STRESSD_SANITIZER_CALLS";
pub const CALLS_FILE: &str = "library_stalls.cu";

const INSTRUCTION_BYTES: u32 = 16;
/// The places of a longer kernel wrap around, so that one site stands for several instructions.
pub const PLACES: usize = MAILBOX_STALLED - MAILBOX_RECORDS;
/// One for each warp that a GPU can hold at once.
const VISIT_COUNTERS: usize = 256 * 64;
/// Its state is a copy of the survey, which spares the host's memory, and then the counters.
pub const CLOSED_STATE_BYTES: usize = PLACES + 8 * VISIT_COUNTERS;

const _: () = assert!(PLACES.is_power_of_two() && PLACES < SiteId::MAX as usize);

/// Added to the kind of an access that writes.
const WRITES: u8 = 0x80;
/// Each with its `Sanitizer_InstructionId`, its name, and whether it is an access.
const KINDS: [(u8, &str, bool); 13] = [
    (3, "global", true),
    (4, "shared", true),
    (6, "barrier", false),
    (13, "mbarrier", false),
    (14, "cp.async", true),
    (16, "cp.async.wait_group", false),
    (17, "remote", true),
    (19, "matrix", true),
    (21, "barrier.cluster.arrive", false),
    (22, "barrier.cluster.wait", false),
    (24, "wgmma.wait_group", false),
    (25, "wgmma.fence", false),
    (30, "cp.async.bulk", false),
];

/// What [`CALLS_FILE`] must be told of the memory that it reads and writes.
pub fn defines() -> BTreeMap<String, i64> {
    let defines = [
        ("SLOT_BYTES", size_of::<SlotHeader>()),
        ("SLOT_ROWS_AT", offset_of!(SlotHeader, rows)),
        ("ENTRY_BYTES", size_of::<Entry>()),
        ("PLANS", PLANS),
        ("PLACES", PLACES),
        ("VISIT_COUNTERS", VISIT_COUNTERS),
        ("MAILBOX_SURVEY", MAILBOX_RECORDS),
        ("MAILBOX_STALLED", MAILBOX_STALLED),
        ("MAILBOX_FIRED", MAILBOX_FIRED),
        ("WRITES", WRITES.into()),
    ];
    defines.map(|(name, value)| (name.into(), value as i64)).into()
}

/// `None` unless it is a site of a closed kernel.
pub fn number_of(site: &Site) -> Option<SiteId> {
    let place = site.offset.filter(|_| site.is_closed)? / INSTRUCTION_BYTES;
    Some((place as usize % PLACES + 1) as SiteId)
}

/// The sites that a survey shows. Each kind of access has one for each run of its instructions, since
/// an unrolled loop has hundreds that are alike.
pub fn sites_of(kernel: &str, survey: &[u8]) -> Vec<Site> {
    let mut last = 0;
    let site = |(place, &mark): (u32, &u8)| {
        let &(_, name, is_access) = KINDS.iter().find(|(kind, ..)| *kind == mark & !WRITES)?;
        if std::mem::replace(&mut last, mark) == mark && is_access {
            return None;
        }
        let opcode = match (is_access && !name.contains('.'), mark & WRITES) {
            (false, _) => name.into(),
            (true, 0) => format!("ld.{name}"),
            (true, _) => format!("st.{name}"),
        };
        // With its place as its ordinal, no other instruction is ever taken for it.
        let (function, offset) = (kernel.into(), Some(place * INSTRUCTION_BYTES));
        Some(Site { function, opcode, ordinal: place, offset, is_closed: true, ..Site::default() })
    };
    (0..).zip(survey).filter(|(_, mark)| **mark != 0).filter_map(site).collect()
}

#[cfg(test)]
pub fn kinds() -> impl Iterator<Item = u8> {
    KINDS.into_iter().map(|(kind, ..)| kind)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_survey_gives_every_wait_and_the_first_of_each_run_of_accesses() {
        let sites = sites_of("k", &[0, 4, 0, 4, 4 | WRITES, 6, 6, 4, 99, 14]);
        let expected = [
            "ld.shared at offset 0x10 of k",
            "st.shared at offset 0x40 of k",
            "barrier at offset 0x50 of k",
            "barrier at offset 0x60 of k",
            "ld.shared at offset 0x70 of k",
            "cp.async at offset 0x90 of k",
        ];
        assert_eq!(Vec::from_iter(sites.iter().map(Site::to_string)), expected);
        assert_eq!(Vec::from_iter(sites.iter().filter_map(number_of)), [2, 5, 6, 7, 8, 10]);
        assert_eq!(sites[2].find_in(sites[3..].iter()), None);
        assert_eq!(number_of(&Site { is_closed: false, ..sites[0].clone() }), None);
    }

    #[test]
    fn the_calls_and_the_subscriber_have_the_same_kinds() {
        let calls = regex::Regex::new(r"(?m)^CALL\((\d+),").unwrap();
        let calls = calls.captures_iter(include_str!("../../kernels/library_stalls.cu"));
        assert!(calls.map(|call| call[1].parse::<u8>().unwrap()).eq(kinds()));
        let listed = Vec::from_iter(kinds().map(|kind| kind.to_string())).join(", ");
        assert!(include_str!("../../shim/sanitizer.h").contains(&format!("{{{listed}}}")));
    }
}
