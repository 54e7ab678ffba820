//! What each warp of a patched kernel runs first. Every register is free there, so it is ordinary
//! code: the PTX rewriter's own way to a launch's slot, as ptxas has assembled it.
//!
//! It reads the table's address from two lane masks, which become constants, and gives its results to two
//! sleeps, which become moves to UR0 and UR1. Marked constants would not do, since ptxas folds them.

use super::SassError;
use super::assembler::{ALL_SCOREBOARDS, Assembler};
use super::attributes::Attributes;
use super::cubin::Cubin;
use super::instruction::{INSTRUCTION_BYTES, MachineInstruction, decode};
use super::trampolines::skip_comparisons_unless_stalled;
use crate::abi::machine_code::{
    BitField, COUNT, INDEX, LAUNCH, LONGEST_NS, MAILBOX, MAILBOX_STRIDE, MAILBOXES_AT, MARKS,
    SHORTER, SITE, SKIP,
};
use crate::abi::mailbox::{MAILBOX_STALLED, STATE_BYTES, STATE_VISITS};
use crate::abi::table::SLOTS;
use crate::rewrite::ptx::snippets::{self, ENTRY, HEADER, SCRATCH, SlotFrom, WHO};

const S2R: u32 = 0x919;
/// `SR_EQMASK`, and after it `SR_LTMASK`.
const FIRST_LANE_MASK: u32 = 0x38;
const NANOSLEEP: u32 = 0x35d;
/// `CALL`, `RET` and `BRX`, which go by absolute offsets; and `EXIT`.
const UNMOVABLE: [u32; 5] = [0x143, 0x144, 0x150, 0x149, 0x14d];
const EXIT: u32 = 0x94d;
/// More could lower a kernel's occupancy.
const MAX_REGISTERS: u32 = 32;

pub fn prologue_ptx() -> String {
    let from = SlotFrom { ring: "sd_rings", table: "sd_table" };
    let (claim, count, rebase) =
        (snippets::claim(from), snippets::count_launch(from), snippets::rebase(from, "sub"));
    let put = |to: &str, field: BitField, from: &str| {
        format!(
            "min.u32 sd_a, {from}, {}; mad.lo.u32 {to}, sd_a, {}, {to};",
            field.most(),
            1_u32 << field.first
        )
    };
    let fields = [
        put("sd_e4", SKIP, "sd_c"),
        put("sd_e4", SITE, "sd_e0"),
        put("sd_e4", MAILBOX, "sd_e6"),
        put("sd_e5", INDEX, "sd_b"),
        put("sd_e5", LAUNCH, "sd_e7"),
        put("sd_e5", SHORTER, "sd_e2"),
        put("sd_e5", COUNT, "sd_d"),
    ];
    let (no_site, launches) = (SITE.mask(), LAUNCH.most());
    // It has no functions to count visits for, so its ring takes their room in the state. Its stalls
    // cannot write a launch's number, so each launch clears the word of a later one.
    format!(
        ".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry prologue()\n{{{SCRATCH}
    .reg .b64 sd_table, sd_rings; .reg .b32 sd_first, sd_second;
    mov.u32 sd_a, %lanemask_eq; mov.u32 sd_b, %lanemask_lt; mov.b64 sd_table, {{sd_a, sd_b}};
    ld.global.u64 sd_rings, [sd_table+{SLOTS}]; sub.u64 sd_rings, sd_rings, {to_ring};
    mov.u32 sd_first, {no_site}; mov.u32 sd_second, 0;{claim}
    setp.eq.u64 sd_p, sd_slot, 0; @sd_p bra.uni sd_done;{HEADER}{WHO}{count}
    add.u32 sd_a, sd_a, {ahead}; and.b32 sd_a, sd_a, {launches}; mad.wide.u32 sd_at, sd_a, 4, sd_mail;
    @sd_p st.volatile.global.u32 [sd_at+{MAILBOX_STALLED}], 0;
    shr.u32 sd_d, sd_rows, 16; and.b32 sd_rows, sd_rows, 65535; setp.eq.u32 sd_p, sd_rows, 0; @sd_p bra.uni sd_done;{ENTRY}
    and.b32 sd_e7, sd_d, {launches};
    sub.u64 sd_at, sd_mail, {MAILBOXES_AT}; and.b64 sd_ring, sd_at, {outside}; setp.eq.and.u64 sd_q, sd_ring, 0, sd_q;
    cvt.u32.u64 sd_e6, sd_at; shr.u32 sd_e6, sd_e6, {stride_bits};
    shr.u32 sd_b, sd_e0, 16; setp.lt.and.u32 sd_q, sd_b, {MARKS}, sd_q; and.b32 sd_e0, sd_e0, 65535;{rebase} sub.u32 sd_e0, sd_e0, 1;
    and.b32 sd_c, sd_e3, 65535; shr.u32 sd_d, sd_e3, 16;
    min.u32 sd_e2, sd_e2, {LONGEST_NS}; clz.b32 sd_e2, sd_e2; sub.u32 sd_e2, sd_e2, {longest_zeros};
    mov.u32 sd_e4, 0; mov.u32 sd_e5, 0;
    {fields}
    selp.b32 sd_first, sd_e4, sd_first, sd_q; mov.u32 sd_second, sd_e5;
    sd_done:
    nanosleep.u32 sd_first; nanosleep.u32 sd_second;
    ret;
}}
",
        to_ring = STATE_BYTES - STATE_VISITS,
        ahead = launches / 2,
        stride_bits = MAILBOX_STRIDE.ilog2(),
        outside = !(u64::from(MAILBOX.most()) * MAILBOX_STRIDE),
        longest_zeros = LONGEST_NS.leading_zeros(),
        fields = fields.join("\n    "),
    )
}

/// It suits every cubin of the same major compute capability.
pub struct Prologue {
    pub capability: u32,
    pub registers: u32,
    /// From its second instruction to the last before its `EXIT`.
    code: Vec<MachineInstruction>,
}

fn lane_mask(instruction: MachineInstruction) -> Option<usize> {
    let half = instruction.bits(72, 8).wrapping_sub(FIRST_LANE_MASK);
    (instruction.opcode() == S2R && half < 2).then_some(half as usize)
}

impl Prologue {
    /// Takes what ptxas made of [`prologue_ptx`]. Another ptxas may make something that cannot be moved.
    pub fn of(cubin: &[u8]) -> Result<Prologue, SassError> {
        let cubin = Cubin::read(cubin)?;
        let text = cubin.section_named(".text.prologue").ok_or(SassError::OddPrologue)?;
        let whole = Vec::from_iter(decode(&cubin.sections[text].data));
        let end = whole.iter().position(|it| it.opcode() == EXIT && !it.is_guarded());
        let end = end.filter(|&end| end > 3).ok_or(SassError::OddPrologue)?;
        let (code, results) = (&whole[1..end], &whole[end - 2..end]);
        let is_sleep = |it: &MachineInstruction| it.opcode() == NANOSLEEP && !it.is_guarded();
        let is_odd = |it: &MachineInstruction| {
            UNMOVABLE.contains(&it.operation()) || it.writes_scratch_register()
        };
        let mut halves: Vec<usize> = code.iter().copied().filter_map(lane_mask).collect();
        halves.sort_unstable();
        let registers = Attributes::of(&cubin).registers.values().map(|it| it.get(&cubin)).max();
        // Behind its end there is a branch to itself and padding, and nothing that it could come back from.
        let is_as_expected = halves == [0, 1]
            && whole[0].destination() == 1
            && results.iter().all(is_sleep)
            && code.iter().filter(|it| it.operation() == NANOSLEEP & 0x1ff).count() == 2
            && !code.iter().any(is_odd)
            && whole.iter().skip(end + 2).all(|it| it.opcode() == 0x918);
        let registers = registers.filter(|&count| is_as_expected && count <= MAX_REGISTERS);
        let (capability, code) = (cubin.capability(), code.to_vec());
        Ok(Prologue { capability, registers: registers.ok_or(SassError::OddPrologue)?, code })
    }

    /// Returns the offsets of the instructions that take the two halves of the table's address. Each
    /// instruction keeps its place until the results, so its branches still hold.
    pub(super) fn add(&self, out: &mut Assembler) -> [usize; 2] {
        let own = out.code[0].without_reuse();
        out.code[0] = out.branch(0, out.here());
        let (code, results) = self.code.split_at(self.code.len() - 2);
        let mut table_at = [0; 2];
        for &instruction in code {
            match lane_mask(instruction) {
                Some(half) => {
                    table_at[half] = out.here();
                    out.set_register(instruction.destination(), 0, instruction.bits(116, 6));
                }
                None => out.code.push(instruction),
            }
        }
        out.wait(15, ALL_SCOREBOARDS);
        (0..).zip(results).for_each(|(to, sleep)| out.copy_to_uniform(to, sleep.bits(32, 8)));
        out.wait(15, ALL_SCOREBOARDS);
        skip_comparisons_unless_stalled(out);
        out.code.push(own);
        out.jump(INSTRUCTION_BYTES);
        table_at
    }
}

#[cfg(test)]
impl Prologue {
    /// Its inputs and its results, with nothing between them.
    pub fn example() -> Prologue {
        let input = |half: u32| u128::from(S2R) | u128::from(FIRST_LANE_MASK + half) << 72;
        let code = [input(0), input(1), NANOSLEEP.into(), NANOSLEEP.into()];
        Prologue { capability: 90, registers: 24, code: code.map(MachineInstruction).into() }
    }
}
