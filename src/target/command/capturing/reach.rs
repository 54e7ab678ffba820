//! Finds the allocations that a launch can reach, from whatever in its parameters is an address.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::ops::Range;

use anyhow::{Result, bail, ensure};

use super::remote::DeviceView;
use crate::abi::capturing::MemoryKind;

/// Where the driver puts allocations. Most numbers are no address at a glance.
const ADDRESSES: Range<u64> = 1 << 32..1 << 57;
/// So much behind a pointer is searched for more, and as much again while it has some.
const WINDOW_BYTES: u64 = 4096;
const MAX_WINDOWS: u64 = 64;
/// An array of structs that hold tensor maps takes two steps.
const MAX_DEPTH: u32 = 3;
/// Data is only asked about if it is this close to a known address, since each question takes time.
const NEAR_BITS: u32 = 42;

#[derive(Default)]
struct Reach {
    /// The end of each allocation by its start.
    allocations: BTreeMap<u64, u64>,
    seen: HashSet<u64>,
    bytes: u64,
}

/// `variables` are the module's, which may hold pointers too. The ranges are in order.
pub fn allocations(
    view: &mut impl DeviceView,
    parameters: impl Iterator<Item = u64>,
    variables: &[Range<u64>],
    budget_bytes: u64,
) -> Result<Vec<Range<u64>>> {
    let (mut reach, mut open) = (Reach::default(), VecDeque::new());
    for address in parameters.filter(|it| ADDRESSES.contains(it)) {
        open.extend(reach.follow(view, address, true)?.map(|rest| (rest, 1)));
    }
    open.extend(variables.iter().map(|variable| (variable.clone(), 1)));
    while let Some((rest, depth)) = open.pop_front() {
        ensure!(
            reach.bytes <= budget_bytes,
            "it can reach more memory than a third of `gpu.memory_mib`, which a replay needs thrice"
        );
        let mut window = rest.start.next_multiple_of(8);
        for _ in (0..MAX_WINDOWS).take_while(|_| depth < MAX_DEPTH) {
            let mut words =
                vec![0_u64; (rest.end.saturating_sub(window).min(WINDOW_BYTES) / 8) as usize];
            if !words.is_empty() {
                view.read(window, bytemuck::cast_slice_mut(&mut words))?;
            }
            let is_near = |word: u64, known: &u64| word.abs_diff(*known) >> NEAR_BITS == 0;
            let known = || reach.allocations.keys().chain([&rest.start]);
            words.retain(|&word| ADDRESSES.contains(&word) && known().any(|it| is_near(word, it)));
            let before = open.len();
            for address in words {
                open.extend(reach.follow(view, address, false)?.map(|rest| (rest, depth + 1)));
            }
            if open.len() == before {
                break;
            }
            window += WINDOW_BYTES;
        }
    }
    Ok(reach.allocations.into_iter().map(|(start, end)| start..end).collect())
}

impl Reach {
    fn holding(&self, address: u64) -> Option<u64> {
        self.allocations.range(..=address).next_back().map(|it| *it.1).filter(|&end| address < end)
    }

    /// Returns what is left of its allocation from there, unless the address is none or has been followed.
    fn follow(
        &mut self,
        view: &mut impl DeviceView,
        address: u64,
        is_parameter: bool,
    ) -> Result<Option<Range<u64>>> {
        if !self.seen.insert(address) {
            return Ok(None);
        }
        let mut next = address;
        while self.holding(next).is_none() {
            let (range, kind) = match view.locate(next)? {
                Some((_, MemoryKind::ForeignMemory)) if is_parameter && next == address => {
                    bail!("it is given memory of the host or of another GPU, or managed memory")
                }
                Some(own @ (_, MemoryKind::OwnMemory)) if next == address => own,
                Some(mapping @ (_, MemoryKind::Mapping)) => mapping,
                _ => break,
            };
            ensure!(range.contains(&next), "the driver does not know the size of its memory");
            self.bytes += range.end - range.start;
            self.allocations.insert(range.start, range.end);
            // Nothing says in which mapping a tensor ends.
            next = if kind == MemoryKind::Mapping { range.end } else { break };
        }
        Ok(self.holding(address).map(|end| address..end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE: u64 = 0x7f00_0000_0000;
    const STEP: u64 = 1 << 20;

    /// Allocations of one step each, one after another, and the words in them that are not zero.
    struct Memory(Vec<MemoryKind>, BTreeMap<u64, u64>);

    impl DeviceView for Memory {
        fn locate(&mut self, address: u64) -> Result<Option<(Range<u64>, MemoryKind)>> {
            let index = address.wrapping_sub(BASE) / STEP;
            Ok(self.0.get(index as usize).map(|&kind| (at(index)..at(index + 1), kind)))
        }

        fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
            for (at, word) in (address..).step_by(8).zip(bytes.chunks_mut(8)) {
                word.copy_from_slice(&self.1.get(&at).unwrap_or(&0).to_le_bytes());
            }
            Ok(())
        }
    }

    fn at(index: u64) -> u64 {
        BASE + index * STEP
    }

    fn reached(memory: &mut Memory, parameters: &[u64]) -> Result<Vec<u64>> {
        let found = allocations(memory, parameters.iter().copied(), &[], 5 * STEP)?;
        Ok(found.iter().map(|range| (range.start - BASE) / STEP).collect())
    }

    #[test]
    fn pointers_are_followed_through_long_arrays_and_numbers_are_not() {
        let array = (0..1500).map(|index| (at(1) + 256 + 8 * index, at(3) + 16 * index));
        let words = array.chain([(at(1) + 256 + 8 * 1500, at(5)), (at(5), at(6)), (at(6), at(7))]);
        let mut memory = Memory(vec![MemoryKind::OwnMemory; 8], words.collect());
        assert_eq!(reached(&mut memory, &[7, at(1) + 256, at(90)]).unwrap(), [1, 3, 5, 6]);
    }

    #[test]
    fn a_tensor_may_go_on_in_the_next_mapping_but_not_in_the_next_allocation() {
        use MemoryKind::{Mapping, OwnMemory};
        let mut memory = Memory(vec![Mapping, Mapping, Mapping, OwnMemory, Mapping], [].into());
        assert_eq!(reached(&mut memory, &[at(1) + 8]).unwrap(), [1, 2]);
        assert_eq!(reached(&mut memory, &[at(3)]).unwrap(), [3]);
    }

    #[test]
    fn host_memory_and_too_much_memory_are_refused() {
        let mut memory = Memory(vec![MemoryKind::Mapping; 9], [(at(7), at(8))].into());
        memory.0[8] = MemoryKind::ForeignMemory;
        assert_eq!(reached(&mut memory, &[at(7)]).unwrap(), [7]);
        for (parameter, why) in [(at(8), "of the host"), (at(0), "gpu.memory_mib")] {
            assert!(reached(&mut memory, &[parameter]).unwrap_err().to_string().contains(why));
        }
    }
}
