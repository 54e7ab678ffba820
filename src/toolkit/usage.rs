//! What each function of an assembled module uses, from ptxas's log and the cubin.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use object::{Object, ObjectKind, ObjectSection, ObjectSymbol, SymbolIndex};
use regex::Regex;

use super::locate::numbers;
use crate::rewrite::sass::INSTRUCTION_BYTES;

const NOTICE: &str = "Potential Performance Loss";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub is_entry: bool,
    pub registers: u32,
    pub spill_bytes: u32,
    /// That wgmma is serialised, or `setmaxnreg` ignored.
    pub notices: usize,
    /// Of machine code. 0 if the cubin cannot be read.
    pub instructions: u64,
}

pub struct ModuleUsage {
    /// Its `.func`s are listed only if it is relocatable. Otherwise each is part of its callers.
    pub functions: BTreeMap<String, Usage>,
    pub relocatable: bool,
    /// The most that an SM of its target holds.
    pub warps_per_sm: u32,
}

impl ModuleUsage {
    /// `log` is what `ptxas -v` printed.
    pub fn of(cubin: &Path, log: &str) -> ModuleUsage {
        static ENTRY: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(
                r"(?s)entry function '([^']+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers",
            )
            .expect("a valid pattern")
        });
        let cubin = fs::read(cubin).unwrap_or_default();
        let cubin = object::File::parse(&*cubin).ok();
        let linked_later = cubin.as_ref().and_then(registers_in);
        let relocatable = linked_later.is_some();
        let mut functions: BTreeMap<String, Usage> = BTreeMap::new();
        for (name, registers) in linked_later.into_iter().flatten() {
            functions.insert(name, Usage { registers, ..Usage::default() });
        }
        for found in ENTRY.captures_iter(log) {
            let [registers, spill_bytes] = [3, 2].map(|group| found[group].parse().unwrap_or(0));
            let usage = Usage { is_entry: true, registers, spill_bytes, ..Usage::default() };
            functions.insert(found[1].into(), usage);
        }
        for notice in log.lines().filter(|line| line.contains(NOTICE)) {
            let named = notice.split('\'').find(|word| functions.contains_key(*word));
            let blamed =
                functions.iter_mut().filter(|(name, _)| named.is_none_or(|it| it == *name));
            blamed.for_each(|(_, usage)| usage.notices += 1);
        }
        for code in cubin.iter().flat_map(|cubin| cubin.sections()) {
            let name = code.name().ok().and_then(|name| name.strip_prefix(".text."));
            if let Some(usage) = name.and_then(|name| functions.get_mut(name)) {
                usage.instructions = code.size() / INSTRUCTION_BYTES as u64;
            }
        }
        ModuleUsage { functions, relocatable, warps_per_sm: warps_per_sm(log) }
    }
}

/// As ptxas limits `.minnctapersm` on each target. The largest number is the careful one for a
/// target that is unknown, since it leaves a thread the fewest registers.
fn warps_per_sm(log: &str) -> u32 {
    let target = log.split_once("' for 'sm_").map_or("", |(_, target)| target);
    match numbers(target.lines().next().unwrap_or_default()).first() {
        Some(75 | 107) => 32,
        Some(86..=89 | 101 | 110 | 120 | 121) => 48,
        _ => 64,
    }
}

/// The registers of each function, if the cubin is relocatable. The log has only those of entries.
fn registers_in(file: &object::File) -> Option<Vec<(String, u32)>> {
    const SIZED: u8 = 4;
    const REGISTER_COUNT: u8 = 0x2f;
    if file.kind() != ObjectKind::Relocatable {
        return None;
    }
    let section = file.section_by_name(".nv.info");
    let mut attributes = section.and_then(|section| section.data().ok()).unwrap_or_default();
    let mut registers = Vec::new();
    while let [format, attribute, low, high, ref rest @ ..] = *attributes {
        let size = if format == SIZED { u16::from_le_bytes([low, high]).into() } else { 0 };
        let Some((value, rest)) = rest.split_at_checked(size) else { break };
        if let (REGISTER_COUNT, &[symbol, count]) = (attribute, value.as_chunks().0) {
            let symbol = file.symbol_by_index(SymbolIndex(u32::from_le_bytes(symbol) as usize));
            let name = symbol.and_then(|symbol| symbol.name().map(String::from));
            registers.extend(name.map(|name| (name, u32::from_le_bytes(count))));
        }
        attributes = rest;
    }
    Some(registers)
}
