//! Encodes the few instructions that the patcher adds. `stall` is the cycles before the next one issues.

use super::instruction::{INSTRUCTION_BYTES, MachineInstruction};

/// What one uniform instruction needs before another takes its result, and before a branch or a store does.
pub const TO_UNIFORM: u32 = 4;
pub const TO_OTHERS: u32 = 13;
pub const ALL_SCOREBOARDS: u32 = 0x3f;
pub const ALIGNMENT: usize = 128;
const NO_SCOREBOARD: u32 = 7;

/// The truth tables of `ULOP3`, whose operands are a register, a constant and a register.
pub const AND: u32 = 0xc0;
pub const XOR: u32 = 0x3c;
pub const AND_THEN_OR: u32 = 0xea;

pub struct Assembler {
    pub capability: u32,
    pub code: Vec<MachineInstruction>,
}

#[derive(Clone, Copy)]
struct Control {
    stall: u32,
    sets_when_written: u32,
    sets_when_read: u32,
    waits: u32,
}

fn after(stall: u32) -> Control {
    Control { stall, sets_when_written: NO_SCOREBOARD, sets_when_read: NO_SCOREBOARD, waits: 0 }
}

impl Control {
    fn bits(self) -> u128 {
        // ptxas asks to go on with the same warp after a short stall, and nvdisasm holds it to that.
        let stays = u32::from((1..12).contains(&self.stall));
        let scoreboards = self.sets_when_written | self.sets_when_read << 3 | self.waits << 6;
        u128::from(self.stall | stays << 4 | scoreboards << 5) << 105
    }
}

/// With no guard. `operands` go to the destination's field, the first source's, and the constant's.
fn encode(opcode: u32, operands: [u32; 3], modifiers: u32, control: Control) -> MachineInstruction {
    let words =
        [0x7000 | opcode | operands[0] << 16 | operands[1] << 24, operands[2], modifiers, 0];
    MachineInstruction(bytemuck::cast::<_, u128>(words) | control.bits())
}

impl Assembler {
    /// The offset of the next instruction.
    pub fn here(&self) -> usize {
        self.code.len() * INSTRUCTION_BYTES
    }

    pub fn pad(&mut self) {
        while !self.here().is_multiple_of(ALIGNMENT) {
            self.wait(0, 0);
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        // The instruction cache reads ahead, and ptxas pads for that too.
        (0..8).for_each(|_| self.wait(0, 0));
        self.pad();
        bytemuck::cast_slice(&self.code).to_vec()
    }

    /// `URZ`.
    pub fn zero(&self) -> u32 {
        if self.capability >= 100 { 0xff } else { 0x3f }
    }

    fn put(&mut self, opcode: u32, operands: [u32; 3], modifiers: u32, stall: u32) {
        self.code.push(encode(opcode, operands, modifiers, after(stall)));
    }

    fn aimed(&self, branch: MachineInstruction, from: usize, to: isize) -> MachineInstruction {
        let words = (to as i128 - (from + INSTRUCTION_BYTES) as i128) / 4;
        let (low, rest) =
            if self.capability >= 90 { (words & 0xff, words >> 8) } else { (0, words) };
        MachineInstruction(branch.0 | (low << 16 | (rest & ((1 << 48) - 1)) << 34) as u128)
    }

    /// A `BRA` for the offset `from`.
    pub fn branch(&self, from: usize, to: usize) -> MachineInstruction {
        self.aimed(encode(0x947, [0; 3], 0x0380_0000, after(5)), from, to as isize)
    }

    pub fn jump(&mut self, to: usize) {
        self.code.push(self.branch(self.here(), to));
    }

    /// `BRXU UR2`: to `to` plus the 64 bits of UR2 and UR3. It needs no predicate, and splits no warp.
    pub fn branch_by_ur2(&self, from: usize, to: isize) -> MachineInstruction {
        self.aimed(encode(0x958, [0, 2, 0], 0x0b80_0000, after(5)), from, to)
    }

    pub fn jump_by_ur2(&mut self, to: isize) {
        self.code.push(self.branch_by_ur2(self.here(), to));
    }

    pub fn wait(&mut self, stall: u32, scoreboards: u32) {
        self.code.push(encode(0x918, [0; 3], 0, Control { waits: scoreboards, ..after(stall) }));
    }

    pub fn set(&mut self, to: u32, value: u32, stall: u32) {
        self.put(0x882, [to, 0, value], 0, stall);
    }

    pub fn add(&mut self, to: u32, from: u32, value: u32, stall: u32) {
        self.put(0x890, [to, from, value], 0x0fff_e000 | self.zero(), stall);
    }

    pub fn logic(&mut self, table: u32, to: u32, [from, value, other]: [u32; 3], stall: u32) {
        self.put(0x892, [to, from, value], 0x0f8e_0000 | table << 8 | other, stall);
    }

    pub fn mask(&mut self, to: u32, from: u32, value: u32, stall: u32) {
        self.logic(AND, to, [from, value, self.zero()], stall);
    }

    pub fn shift_left(&mut self, to: u32, from: u32, bits: u32) {
        self.put(0x899, [to, from, bits], 0x0800_0600 | self.zero(), TO_UNIFORM);
    }

    pub fn shift_right(&mut self, to: u32, from: u32, bits: u32) {
        self.put(0x899, [to, self.zero(), bits], 0x0801_1600 | from, TO_UNIFORM);
    }

    /// By 32 or more that gives 0, so it also compares with no predicate.
    pub fn shift_value_right(&mut self, to: u32, value: u32, by: u32, stall: u32) {
        self.put(0x499, [to, self.zero(), value], 0x0801_1600 | by, stall);
    }

    /// `STG.E [UR2], R1`, and a wait until it has read its address. R1 is the stack pointer, which is never 0.
    pub fn store_mark(&mut self) {
        const SCOREBOARD: u32 = 5;
        let control = Control { sets_when_read: SCOREBOARD, ..after(4) };
        self.code.push(encode(0x986, [0, 0xff, 1], 0x0810_0902, control));
        self.wait(2, 1 << SCOREBOARD);
    }

    /// `NANOSLEEP.WARP UR2`. A plain sleep in a divergent branch would let the warp's other lanes run,
    /// which ptxas has not allowed for: they would overwrite its uniform registers.
    pub fn sleep_by_ur2(&mut self) {
        self.put(0xd5d, [0, 0, 2], 0x0ba0_0000, 8);
    }

    /// `MOV`, in the place of an instruction that had the same destination and waited for `waits`.
    pub fn set_register(&mut self, to: u32, value: u32, waits: u32) {
        self.code.push(encode(0x802, [to, 0, value], 0xf00, Control { waits, ..after(8) }));
    }

    /// `R2UR`, on scoreboard 0.
    pub fn copy_to_uniform(&mut self, to: u32, from: u32) {
        let opcode = if self.capability >= 90 { 0x2ca } else { 0x3c2 };
        self.code.push(encode(
            opcode,
            [to, from, 0],
            0x000e_0000,
            Control { sets_when_written: 0, ..after(2) },
        ));
    }
}
