//! Gives each function of a module its table, and each entry a ring in which the warps of a launch
//! agree on its number, and so on its slot. Entries keep their parameters, and with nobody to fill in
//! their tables they run as before.
//!
//! The warps agree through `%gridid` and one compare-and-swap, so nothing is queued between launches and
//! graphs need no special care. On several streams, launches are numbered in the order in which they
//! start, and two that start together may share a plan.

use std::collections::BTreeSet;

use super::function::{Insertion, Instrumenter};
use super::instruction::Instruction;
use super::lines::LineTable;
use super::snippets::recording::Recorder;
use super::snippets::{self, SlotFrom};
use super::statement::StatementKind;
use super::{Function, Options, Tracing, table};
use crate::abi::SiteId;
use crate::abi::table::{
    Density, NumberedFunction, RING, SiteInfo, Table, ring_symbol, table_symbol,
};

/// The name of the table that stands for the target of an indirect call: it calls every `.func`.
const ANY_FUNC: &str = "0";

#[derive(Default)]
pub struct Additions {
    pub declarations: String,
    pub insertions: Vec<Insertion>,
    pub sites: Vec<SiteInfo>,
    pub numbered: Vec<NumberedFunction>,
}

pub fn instrument<'a>(
    functions: &'a [Function<'a>],
    options: &Options,
    lines: &mut LineTable<'a>,
) -> Additions {
    let Additions { mut insertions, mut sites, mut numbered, .. } = Additions::default();
    let mut declarations = snippets::ring(".weak ", RING, 1);
    let (mut calls_indirectly, is_traced) = (false, options.tracing != Tracing::Off);
    let densest =
        if options.tracing == Tracing::Waits { Density::FusesOnly } else { Density::Full };
    for function in functions {
        let (name, is_entry) = (function.name, function.is_entry);
        let (own_ring, table) = (ring_symbol(name), table_symbol(name));
        let slot = SlotFrom { ring: if is_entry { &own_ring } else { RING }, table: &table };
        let (density, mut own_sites) = ((options.density)(name).max(densest), Vec::new());
        let recorder = is_traced.then_some(Recorder { slot, is_entry });
        let is_touched = density != Density::Untouched;
        let inner = match is_touched {
            true => Instrumenter::new(name, function.body, slot, density, lines, &mut own_sites)
                .run(recorder),
            false => Vec::new(),
        };
        let calls = callees(function);
        calls_indirectly |= calls.contains(ANY_FUNC);
        let has_code = is_touched && (is_entry || !inner.is_empty() || !calls.is_empty());
        // A `.func` that has lost its sites keeps a table, which says so.
        if has_code {
            let publishes_to = (is_entry && !calls.is_empty()).then_some(RING);
            let ids = 1..own_sites.len() as u16 + 1;
            let frame = snippets::Function { slot, is_entry, sites: ids, publishes_to, recorder };
            insertions.extend(function.framed(inner, &frame));
        } else if is_entry || density == Density::Full {
            continue;
        }
        let table = Table::new(own_sites, density, is_traced);
        let is_shared = function.header.text.starts_with(".weak");
        declarations += &table::declare(&table, name, is_entry, is_shared, &calls);
        if is_entry {
            declarations += &snippets::ring(".weak ", &own_ring, 2);
        }
        let site_base = SiteId::try_from(sites.len()).unwrap_or(SiteId::MAX);
        numbered.push(NumberedFunction { name: name.into(), is_entry, site_base });
        sites.extend(table.sites);
    }
    if calls_indirectly {
        let funcs = functions.iter().filter(|function| !function.is_entry);
        let funcs = funcs.map(|function| function.name.to_owned()).collect();
        let no_sites = Table::new(Vec::new(), Density::Full, is_traced);
        declarations += &table::declare(&no_sites, ANY_FUNC, false, true, &funcs);
    }
    Additions { declarations: declarations + "\n", insertions, sites, numbered }
}

/// In `call (results), target, (arguments), prototype`, only an indirect call has the last part.
pub fn callees(function: &Function) -> BTreeSet<String> {
    let statements =
        function.body.iter().filter(|statement| statement.kind == StatementKind::Instruction);
    let calls = statements.map(|statement| Instruction::parse(statement.text));
    let target = |call: Instruction| {
        let mut names = call.operands().into_iter().filter(|operand| !operand.starts_with('('));
        let target = names.next()?;
        Some(if names.next().is_some() { ANY_FUNC.into() } else { target })
    };
    calls.filter(|instruction| instruction.name() == "call").filter_map(target).collect()
}
