//! The code that a patched kernel gets. Its own instructions keep their offsets. Behind them come a
//! trampoline for each site, one stall routine, and the prologue.
//!
//! A site touches no register, predicate or barrier of the kernel, so the kernel need not be understood.
//! All that a warp knows of its stall lies in UR0 and UR1, and UR2 and UR3 are scratch. Between
//! sites they hold how far into a trampoline the warp may jump, so that one with no stall compares nothing.

use super::assembler::{ALIGNMENT, AND_THEN_OR, Assembler, TO_OTHERS, TO_UNIFORM, XOR};
use super::instruction::{INSTRUCTION_BYTES, MachineInstruction, decode};
use crate::abi::machine_code::{
    BitField, COUNT, INDEX, LAUNCH, LONGEST_NS, MAILBOX, MAILBOX_STRIDE, MAILBOXES_AT, SHORTER,
    SITE, SKIP,
};
use crate::abi::mailbox::{MAILBOX_FIRED, MAILBOX_STALLED};

/// So that a site's field in UR0 is also the offset of its trampoline.
const STRIDE: usize = 1 << SITE.first;
/// Where in a trampoline the stall routine returns to. The kernel's own instruction follows.
const RETURN: usize = 5 * INSTRUCTION_BYTES;
const MOVED: usize = RETURN + INSTRUCTION_BYTES;

const _: () = assert!(STRIDE == ALIGNMENT && MOVED + 2 * INSTRUCTION_BYTES == STRIDE);

/// `sites` are offsets, none of them 0, and are numbered from `first_site` on. Returns the offset that
/// each one's instruction now has.
pub fn add(out: &mut Assembler, sites: &[usize], first_site: usize, is_entry: bool) -> Vec<usize> {
    // A jump by a UR2 that other code has changed could land anywhere, and so could that of lanes which
    // wake while the others are in the stall routine.
    let keeps_ur2 =
        is_entry && !out.code.iter().any(|it| it.calls_another_section() || it.sleeps());
    out.pad();
    let (first, mut moved) = (out.here(), Vec::new());
    let stall = first + STRIDE * sites.len();
    for (number, &site) in (first_site as u32..).zip(sites) {
        let (at, index) = (out.here(), site / INSTRUCTION_BYTES);
        let own = out.code[index];
        out.code[index - 1] = out.code[index - 1].without_reuse();
        // Its guard goes with it, so this branch splits no warp.
        out.code[index] =
            if keeps_ur2 { out.branch_by_ur2(site, at as isize) } else { out.branch(site, at) };
        compare(out, number);
        out.shift_value_right(2, (stall - (at + MOVED)) as u32, 2, TO_OTHERS - 1);
        out.jump_by_ur2((at + MOVED) as isize);
        out.set(2, 0, TO_OTHERS);
        moved.push(out.here());
        out.code.push(own);
        out.jump(site + INSTRUCTION_BYTES);
    }
    stall_routine(out, first as isize - (STRIDE * first_site) as isize);
    moved
}

/// For the end of the prologue.
pub fn skip_comparisons_unless_stalled(out: &mut Assembler) {
    compare(out, SITE.most());
    out.shift_value_right(2, MOVED as u32, 2, TO_OTHERS);
}

/// Leaves 0 in UR2 if this is the warp's site, and else 128 or more.
fn compare(out: &mut Assembler, site: u32) {
    out.logic(XOR, 2, [0, site << SITE.first, out.zero()], TO_UNIFORM / 2);
    out.set(3, 0, TO_UNIFORM / 2);
    out.mask(2, 2, SITE.mask(), TO_UNIFORM);
}

/// `origin` is where the trampoline of site 0 is, or would be.
fn stall_routine(out: &mut Assembler, origin: isize) {
    let back = |out: &mut Assembler| {
        out.set(3, 0, 2);
        out.mask(2, 0, SITE.mask(), TO_OTHERS);
        out.jump_by_ur2(origin + RETURN as isize);
    };
    unless_zero(out, 0, SKIP, |out| {
        out.add(0, 0, (1_u32 << SKIP.first).wrapping_neg(), TO_UNIFORM);
        back(out);
    });
    unless_zero(out, 1, COUNT, |out| {
        out.add(1, 1, (1_u32 << COUNT.first).wrapping_neg(), TO_UNIFORM);
        mark(out, MAILBOX_FIRED, INDEX);
        mark(out, MAILBOX_STALLED, LAUNCH);
        extract(out, 2, 1, SHORTER, 0);
        out.shift_value_right(2, LONGEST_NS, 2, TO_OTHERS);
        out.sleep_by_ur2();
    });
    back(out);
}

/// Puts a field of UR0 or UR1 into another register, from the bit `first` on.
fn extract(out: &mut Assembler, to: u32, from: u32, field: BitField, first: u32) {
    out.mask(to, from, field.mask(), TO_UNIFORM);
    match field.first.checked_sub(first) {
        Some(0) => {}
        Some(bits) => out.shift_right(to, to, bits),
        None => out.shift_left(to, to, first - field.first),
    }
}

fn unless_zero(
    out: &mut Assembler,
    register: u32,
    field: BitField,
    block: impl Fn(&mut Assembler),
) {
    let mut measured = Assembler { capability: out.capability, code: Vec::new() };
    block(&mut measured);
    extract(out, 2, register, field, 5);
    out.shift_value_right(2, measured.here() as u32, 2, TO_OTHERS);
    out.jump_by_ur2((out.here() + INSTRUCTION_BYTES) as isize);
    block(out);
}

/// Sets the word of the mailbox that this field of UR1 counts from `start`.
fn mark(out: &mut Assembler, start: usize, word: BitField) {
    extract(out, 3, 0, MAILBOX, MAILBOX_STRIDE.ilog2());
    extract(out, 2, 1, word, 2);
    out.logic(AND_THEN_OR, 2, [2, u32::MAX, 3], TO_UNIFORM);
    out.add(2, 2, MAILBOXES_AT as u32 + start as u32, 2);
    out.set(3, (MAILBOXES_AT >> 32) as u32, TO_OTHERS);
    out.store_mark();
}

/// A trampoline in the code of a patched kernel, as a coredump has that.
pub struct Trampoline {
    pub site: usize,
    pub offsets: std::ops::Range<usize>,
    pub moved: usize,
}

/// In the order of their sites. All code behind the first is stressd's.
pub fn trampolines_in(code: &[u8]) -> Vec<Trampoline> {
    let code = Vec::from_iter(decode(code));
    let in_each_encoding = [80, 90, 100].map(|capability| trampolines_for(&code, capability));
    in_each_encoding.into_iter().max_by_key(Vec::len).unwrap_or_default()
}

fn trampolines_for(code: &[MachineInstruction], capability: u32) -> Vec<Trampoline> {
    let mut out = Assembler { capability, code: Vec::new() };
    compare(&mut out, 0);
    let per_trampoline = STRIDE / INSTRUCTION_BYTES;
    // Only the first instruction has the site's number.
    let first =
        code.chunks_exact(per_trampoline).position(|it| it[1..].starts_with(&out.code[1..]));
    let Some(first) = first.map(|block| block * STRIDE) else { return Vec::new() };
    // Sites have their trampolines in the order of the code.
    let mut found = Vec::new();
    for site in (0..first).step_by(INSTRUCTION_BYTES) {
        let at = first + STRIDE * found.len();
        let branches = [out.branch(site, at), out.branch_by_ur2(site, at as isize)];
        if site > 0 && branches.contains(&code[site / INSTRUCTION_BYTES]) {
            found.push(Trampoline { site, offsets: at..at + STRIDE, moved: at + MOVED });
        }
    }
    found
}
