//! Decides where a kernel's machine code gets its sites.

use super::instruction::{INSTRUCTION_BYTES, InstructionKind, MachineInstruction};
use crate::abi::table::Density;

/// At most `room`, each with its offset and its name. `is_pinned` says that the instruction at an offset must stay.
pub fn find(
    code: &[MachineInstruction],
    density: Density,
    room: usize,
    is_pinned: impl Fn(usize) -> bool,
) -> Vec<(usize, &'static str)> {
    let (mut sites, mut is_collective) = (Vec::new(), false);
    // Of the accesses between two syncs or branches, the first of each opcode stands for the others.
    let mut covered: Vec<u32> = Vec::new();
    for (index, pair) in (1..).zip(code.windows(2)) {
        let (before, instruction, offset) = (pair[0], pair[1], index * INSTRUCTION_BYTES);
        is_collective =
            instruction.begins_collective() || is_collective && !instruction.ends_collective();
        let kind = instruction.kind();
        if matches!(kind, InstructionKind::Sync(_) | InstructionKind::Branch) {
            covered.clear();
        }
        let name = match kind {
            // ptxas puts such a load of shared memory before an asynchronous copy.
            _ if instruction.never_runs() => continue,
            InstructionKind::Sync(name) => name,
            InstructionKind::Access(name)
                if density == Density::Full && !covered.contains(&instruction.opcode()) =>
            {
                name
            }
            _ => continue,
        };
        if !(is_collective
            || before.sleeps_on_an_mbarrier()
            || instruction.reuses()
            || is_pinned(offset))
        {
            covered.push(instruction.opcode());
            sites.push((offset, name));
        }
    }
    // Those at synchronisation are the ones to keep.
    match sites.len() > room && density == Density::Full {
        true => find(code, Density::SyncOnly, room, is_pinned),
        false => sites.into_iter().take(room).collect(),
    }
}
