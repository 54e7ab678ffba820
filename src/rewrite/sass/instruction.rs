//! What the patcher knows of an instruction, which is little more than its opcode. NVIDIA does not
//! document these numbers. They are what ptxas makes of our own code, and `tests/machine_code.rs` holds them
//! against nvdisasm.

use bytemuck::{Pod, Zeroable};

pub const INSTRUCTION_BYTES: usize = 16;
/// It leaves an operand in a cache for the next instruction.
const REUSE: u128 = 0xf << 122;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct MachineInstruction(pub u128);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionKind {
    Sync(&'static str),
    Access(&'static str),
    /// What follows may run with other lanes, or not at all.
    Branch,
    Other,
}

pub fn decode(bytes: &[u8]) -> impl Iterator<Item = MachineInstruction> {
    bytes.chunks_exact(INSTRUCTION_BYTES).map(bytemuck::pod_read_unaligned)
}

impl MachineInstruction {
    pub fn bits(self, first: u32, count: u32) -> u32 {
        (self.0 >> first & ((1 << count) - 1)) as u32
    }

    /// With the kinds of its operands, in its top three bits.
    pub fn opcode(self) -> u32 {
        self.bits(0, 12)
    }

    pub fn operation(self) -> u32 {
        self.bits(0, 9)
    }

    pub fn destination(self) -> u32 {
        self.bits(16, 8)
    }

    pub fn is_guarded(self) -> bool {
        self.bits(12, 4) != 7
    }

    pub fn never_runs(self) -> bool {
        self.bits(12, 4) == 0xf
    }

    pub fn reuses(self) -> bool {
        self.0 & REUSE != 0
    }

    pub fn without_reuse(self) -> MachineInstruction {
        MachineInstruction(self.0 & !REUSE)
    }

    pub fn kind(self) -> InstructionKind {
        match self.opcode() {
            0xb1d | 0x31d | 0x51d | 0x91d => InstructionKind::Sync("BAR"),
            0x5a7 | 0x9a7 | 0x5b2 | 0x9b1 => InstructionKind::Sync("SYNCS"),
            0x9b0 => InstructionKind::Sync("ARRIVES"),
            0x9c7 => InstructionKind::Sync("UCGABAR_ARV"),
            0xdc7 => InstructionKind::Sync("UCGABAR_WAIT"),
            0x82d => InstructionKind::Sync("PREEXIT"),
            0x82e => InstructionKind::Sync("ACQBULK"),
            0x3b4 | 0x5b4 => InstructionKind::Sync("UTMALDG"),
            0x3b5 => InstructionKind::Sync("UTMASTG"),
            0x3b6 => InstructionKind::Sync("UTMAREDG"),
            0x3ba => InstructionKind::Sync("UBLKCP"),
            0x3bb => InstructionKind::Sync("UBLKRED"),
            0x9c5 => InstructionKind::Sync("WARPGROUP"),
            0x91a => InstructionKind::Sync("DEPBAR"),
            0x3e9 => InstructionKind::Sync("UTCBAR"),
            0x9e7 => InstructionKind::Sync("UTCCP"),
            0x3ca => InstructionKind::Sync("UGETNEXTWORKID"),
            0x980 => InstructionKind::Access("LD"),
            0x381 | 0x981 | 0x97e => InstructionKind::Access("LDG"),
            0x984 => InstructionKind::Access("LDS"),
            0x83b => InstructionKind::Access("LDSM"),
            0xfae => InstructionKind::Access("LDGSTS"),
            0x9ee => InstructionKind::Access("LDTM"),
            0x985 => InstructionKind::Access("ST"),
            0x986 | 0x97f => InstructionKind::Access("STG"),
            0x388 | 0x988 => InstructionKind::Access("STS"),
            0xdbd => InstructionKind::Access("STAS"),
            0x844 => InstructionKind::Access("STSM"),
            0x98a | 0x9a2 | 0x38b => InstructionKind::Access("ATOM"),
            0x9a8 | 0x9a3 | 0x3a8 | 0x3a9 => InstructionKind::Access("ATOMG"),
            0x38c | 0x98c | 0xf8c | 0x38d | 0x58d => InstructionKind::Access("ATOMS"),
            0x98e | 0x9a6 => InstructionKind::Access("RED"),
            0xdbe => InstructionKind::Access("REDAS"),
            0x9a4 => InstructionKind::Access("LDGMC"),
            0xb99 | 0xf99 | 0x99a => InstructionKind::Access("SULD"),
            0xb9d | 0xf9d | 0x99e => InstructionKind::Access("SUST"),
            0x947 | 0x547 | 0x94d | 0x950 => InstructionKind::Branch,
            _ => InstructionKind::Other,
        }
    }

    /// Of `S2R`, `CS2R` and their uniform forms.
    fn special_register(self) -> Option<u32> {
        matches!(self.opcode(), 0x919 | 0x9c3 | 0x805 | 0x8cb).then(|| self.bits(72, 8))
    }

    /// `SR_VIRTID` or `SR_VIRTUALSMID`.
    pub fn reads_sm_id(self) -> bool {
        matches!(self.special_register(), Some(0x03 | 0x43))
    }

    pub fn reads_a_clock(self) -> bool {
        matches!(self.special_register(), Some(0x50..=0x53))
    }

    /// A load of global memory that is neither plain nor `.CONSTANT`.
    pub fn is_ordered_load(self) -> bool {
        matches!(self.kind(), InstructionKind::Access("LD" | "LDG"))
            && !matches!(self.bits(77, 4), 0 | 4)
    }

    /// `CALL.ABS`, as of `printf`, `assert` or a function that was compiled separately.
    pub fn calls_another_section(self) -> bool {
        self.operation() == 0x143
    }

    /// A plain `NANOSLEEP`, whose lanes wake by a timer of their own.
    pub fn sleeps(self) -> bool {
        self.operation() == 0x15d && !self.sleeps_on_an_mbarrier()
    }

    /// `WARPSYNC.COLLECTIVE`: the lanes must stay as they are until `ENDCOLLECTIVE`.
    pub fn begins_collective(self) -> bool {
        self.operation() == 0x148 && self.bits(86, 1) == 1
    }

    pub fn ends_collective(self) -> bool {
        self.opcode() == 0x91b
    }

    /// `NANOSLEEP.SYNCS`, which is one `try_wait` together with the next instruction.
    pub fn sleeps_on_an_mbarrier(self) -> bool {
        self.operation() == 0x15d && self.bits(84, 1) == 1
    }

    /// ptxas has never been seen to use UR0 to UR3, but NVIDIA does not promise that.
    pub fn writes_scratch_register(self) -> bool {
        // Up to 0x05c they are `ELECT` and Blackwell's uniform arithmetic on floats.
        let writes_uniform = matches!(
            self.operation(),
            0x02f | 0x04a | 0x050 | 0x051 | 0x054..=0x056 | 0x05a..=0x05c | 0x082 | 0x083
                | 0x085..=0x087 | 0x090..=0x092 | 0x096 | 0x097 | 0x099..=0x09b | 0x0a4..=0x0a6
                | 0x0b9 | 0x0bb | 0x0bd..=0x0bf | 0x0ca | 0x0cb | 0x1ac | 0x1c2..=0x1c4
        ) || self.opcode() == 0x5e3;
        writes_uniform && self.destination() < 4
    }
}
