//! The records of `.nv.info` sections: a kernel's registers, and lists of its instructions.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::cubin::{ATTRIBUTES, Cubin};
use super::read_at;

/// A record of this format has a size and then words. Every other has four bytes in all.
const WITH_WORDS: u8 = 4;
const REGISTERS: u8 = 0x2f;
/// These hold thread counts, parameters, stack sizes, masks and versions.
const WITH_NO_OFFSETS: [u8; 11] =
    [0x05, 0x0a, 0x0f, 0x10, 0x17, 0x1e, 0x29, 0x36, 0x37, 0x3d, 0x45];

/// Of a list whose items begin with an offset that can follow its instruction to a trampoline: that of
/// cooperative groups, of warp-wide instructions, of unused loaded bytes, or of mbarriers.
fn words_an_item(attribute: u8) -> Option<usize> {
    match attribute {
        0x28 | 0x31 => Some(1),
        0x44 => Some(2),
        0x39 => Some(4),
        _ => None,
    }
}

/// Where a word lies: its section, and its offset there.
#[derive(Clone, Copy)]
pub struct Word(usize, usize);

impl Word {
    pub fn get(self, cubin: &Cubin) -> u32 {
        read_at(&cubin.sections[self.0].data, self.1 as u64).unwrap_or_default()
    }

    pub fn set(self, cubin: &mut Cubin, value: u32) {
        cubin.sections[self.0].data.to_mut()[self.1..][..4].copy_from_slice(&value.to_le_bytes());
    }
}

#[derive(Default)]
pub struct Attributes {
    /// By the kernel's symbol.
    pub registers: HashMap<u32, Word>,
    /// By the section of code, the words that name one of its instructions and may be changed.
    pub offsets: HashMap<usize, Vec<Word>>,
    /// Each section with an offset that something else names, so that the instruction there must stay.
    pub pinned: HashSet<(usize, u32)>,
}

impl Attributes {
    pub fn of(cubin: &Cubin) -> Attributes {
        let relocated = cubin.relocations().map(|(code, it)| (code, it.offset as u32 & !15));
        let mut all = Attributes { pinned: relocated.collect(), ..Attributes::default() };
        for (index, section) in
            cubin.sections.iter().enumerate().filter(|it| it.1.head.kind == ATTRIBUTES)
        {
            let code = section.head.info as usize;
            for (attribute, bytes) in records(&section.data) {
                let mut words = bytes.step_by(4).map(|at| Word(index, at));
                if attribute == REGISTERS {
                    all.registers.extend(words.next().map(|it| it.get(cubin)).zip(words.next()));
                } else if let Some(step) = words_an_item(attribute) {
                    all.offsets.entry(code).or_default().extend(words.step_by(step));
                } else if !WITH_NO_OFFSETS.contains(&attribute) {
                    all.pinned
                        .extend(words.map(|word| (code, word.get(cubin))).filter(|it| it.1 > 0));
                }
            }
        }
        all
    }
}

/// Those that have words, each with the place of its whole ones.
fn records(data: &[u8]) -> Vec<(u8, Range<usize>)> {
    let (mut all, mut at) = (Vec::new(), 0);
    while let Some(&[format, attribute, low, high]) = data.get(at..at + 4) {
        at += 4;
        let bytes = if format == WITH_WORDS { u16::from_le_bytes([low, high]).into() } else { 0 };
        if bytes > 0 && at + bytes <= data.len() {
            all.push((attribute, at..at + bytes / 4 * 4));
        }
        at += bytes;
    }
    all
}
