//! What differs for a kernel whose machine code was patched. It has the same table, slots and mailbox, but its
//! sites have only two uniform registers for all that they know, and can store only one value.
//!
//! So its mailbox must lie at one of a few addresses, its marks are whole words, and a stall is as long
//! as the power of two below it. `nanosleep` rounds in that way too.

use super::mailbox::{FIRED_INDEXES, MAILBOX_BYTES, PATCHED_MARK_BYTES, STATE_BYTES, STATE_VISITS};
use super::slot::{PLANS, RING_BYTES};

/// Bits of a register.
#[derive(Clone, Copy)]
pub struct BitField {
    pub first: u32,
    bits: u32,
}

impl BitField {
    pub const fn most(self) -> u32 {
        (1 << self.bits) - 1
    }

    pub const fn mask(self) -> u32 {
        self.most() << self.first
    }

    const fn then(self, bits: u32) -> BitField {
        BitField { first: self.first + self.bits, bits }
    }
}

/// UR0 has the visits still to skip, the site from 0, and the number of the mailbox.
pub const SKIP: BitField = BitField { first: 0, bits: 7 };
pub const SITE: BitField = SKIP.then(13);
pub const MAILBOX: BitField = SITE.then(12);
/// UR1 has the words of the two marks, how often to halve [`LONGEST_NS`], and the visits still to stall on.
pub const INDEX: BitField = BitField { first: 0, bits: 12 };
pub const LAUNCH: BitField = INDEX.then(9);
pub const SHORTER: BitField = LAUNCH.then(4);
pub const COUNT: BitField = SHORTER.then(7);
pub const LONGEST_NS: u32 = 1 << 17;

/// Far from where Linux, CUDA and the sanitizers put anything. A kernel whose mailbox is elsewhere is not stalled.
pub const MAILBOXES_AT: u64 = 0x3d5d_0000_0000;
pub const MAILBOX_STRIDE: u64 = 1 << 16;
/// A stall with a higher index does not fire.
pub const MARKS: usize = FIRED_INDEXES / PATCHED_MARK_BYTES;

const _: () = assert!(MAILBOX.then(0).first == 32 && COUNT.then(0).first == 32);
const _: () = assert!(MAILBOX_BYTES as u64 <= MAILBOX_STRIDE && MAILBOXES_AT as u32 == 0);
const _: () = assert!(MARKS <= INDEX.most() as usize);
const _: () = assert!(PLANS.is_multiple_of(LAUNCH.most() as usize + 1));
// It finds its ring from its slots, which follow the state where there are no tracks.
const _: () = assert!(STATE_VISITS + RING_BYTES <= STATE_BYTES);
