//! What a replay must know of a cubin: its variables, and what its kernels do.

use std::collections::BTreeSet;

use super::SassError;
use super::cubin::Cubin;
use super::instruction::{InstructionKind, decode};
use super::survey::reachable;
use crate::capture::{KernelTraits, Rule};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    pub name: String,
    pub is_writable: bool,
}

/// The `__device__` and `__constant__` variables of the program's own, but for those that start with an
/// address. The driver fills that in anew in each process.
pub fn variables(cubin: &[u8]) -> Result<Vec<Variable>, SassError> {
    let cubin = Cubin::read(cubin)?;
    let sections =
        [".nv.global", ".nv.global.init", ".nv.constant3"].map(|it| cubin.section_named(it));
    let relocated =
        BTreeSet::from_iter(cubin.relocations().map(|(section, it)| (section, it.offset)));
    let variables = cubin.symbols.iter().filter_map(|symbol| {
        let (name, section) = (cubin.name_of(symbol), usize::from(symbol.section));
        let kind = sections.iter().position(|it| *it == Some(section))?;
        let end = symbol.value.saturating_add(symbol.bytes);
        let is_relocated =
            relocated.range((section, symbol.value)..(section, end)).next().is_some();
        // Those of one byte in namespaces are C++'s empty tags, of which headers define dozens.
        let is_own = !["$", "__stressd", "__unnamed"].iter().any(|start| name.starts_with(start))
            && symbol.bytes > u64::from(name.starts_with("_ZN"));
        (is_own && !is_relocated).then(|| Variable { name: name.into(), is_writable: kind < 2 })
    });
    Ok(variables.collect())
}

/// Of these kernels and all that they call.
pub fn traits_of(cubin: &[u8], kernels: &[&str]) -> Result<KernelTraits, SassError> {
    let (cubin, mut traits) = (Cubin::read(cubin)?, KernelTraits::default());
    let references = cubin.references();
    let own =
        cubin.symbols.iter().filter(|it| it.is_entry() && kernels.contains(&cubin.name_of(it)));
    let sections = own.flat_map(|symbol| {
        reachable(&references, symbol.section.into()).into_iter().chain([symbol.section.into()])
    });
    let code = sections.filter_map(|at| cubin.sections.get(at)).filter(|it| it.is_code());
    for instruction in code.flat_map(|section| decode(&section.data)) {
        traits.reads_sm_id |= instruction.reads_sm_id();
        traits.reads_a_clock |= instruction.reads_a_clock();
        traits.polls |= instruction.is_ordered_load();
        let (InstructionKind::Sync(name) | InstructionKind::Access(name)) = instruction.kind()
        else {
            continue;
        };
        traits.reduces |= Rule::only_reorders(name);
        traits.takes_tickets |= name.starts_with("ATOM");
        traits.cooperates |=
            !["LDG", "STG", "LD", "ST", "SULD", "SUST", "RED", "DEPBAR"].contains(&name);
    }
    Ok(traits)
}
