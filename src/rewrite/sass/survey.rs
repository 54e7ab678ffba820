//! Decides which functions of a cubin are patched, and numbers their sites.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::attributes::Attributes;
use super::cubin::{Cubin, Symbol};
use super::instruction::decode;
use super::lines::CubinLines;
use super::{SassError, SassOptions, sites};
use crate::abi::closed::is_closed_kernel;
use crate::abi::machine_code::SITE;
use crate::abi::table::{LeftAlone, PREFIX, SiteInfo, Table};
use crate::case::Site;

const CAPABILITIES: std::ops::Range<u32> = 80..130;
/// The sites of functions that kernels call are numbered from here on, once for the whole module.
const FIRST_CALLEE_SITE: usize = 4096;

/// A cubin whose sites have been chosen.
pub struct Survey<'a> {
    pub(super) cubin: Cubin<'a>,
    pub(super) attributes: Attributes,
    pub functions: Vec<SurveyedFunction>,
}

/// A kernel, or a function that separate compilation has left in a section of its own.
pub struct SurveyedFunction {
    pub symbol: String,
    pub is_entry: bool,
    /// A kernel's sites do not name their function.
    pub table: Table,
    /// Those with sites that a kernel may come to.
    pub(super) calls: BTreeSet<String>,
    pub first_site: usize,
    /// Of its symbol.
    pub(super) number: usize,
}

impl<'a> Survey<'a> {
    pub fn of(bytes: &'a [u8], options: &SassOptions) -> Result<Survey<'a>, SassError> {
        let cubin = Cubin::read(bytes)?;
        refuse_unless_patchable(&cubin)?;
        let attributes = Attributes::of(&cubin);
        let lines = CubinLines::of(&cubin, options.source);
        let functions =
            Surveyor { cubin: &cubin, attributes: &attributes, options, lines }.functions()?;
        Ok(Survey { cubin, attributes, functions })
    }

    pub fn capability(&self) -> u32 {
        self.cubin.capability()
    }
}

/// It reads names, and no code.
fn refuse_unless_patchable(cubin: &Cubin) -> Result<(), SassError> {
    let mut functions = cubin.symbols.iter().filter(|symbol| symbol.is_function());
    if functions.any(|symbol| is_closed_kernel(cubin.name_of(symbol))) {
        Err(SassError::Closed)
    } else if cubin.symbols.iter().any(|symbol| cubin.name_of(symbol).starts_with(PREFIX)) {
        Err(SassError::RewrittenAlready)
    } else if !CAPABILITIES.contains(&cubin.capability()) {
        Err(SassError::Unsupported(cubin.capability()))
    } else if !cubin.is_linked() {
        Err(SassError::NotLinked)
    } else {
        Ok(())
    }
}

struct Surveyor<'s> {
    cubin: &'s Cubin<'s>,
    attributes: &'s Attributes,
    options: &'s SassOptions<'s>,
    lines: CubinLines<'s>,
}

impl Surveyor<'_> {
    fn functions(mut self) -> Result<Vec<SurveyedFunction>, SassError> {
        let cubin = self.cubin;
        let [entries, callees] = self.by_section()?;
        let mut others = (0..cubin.sections.len())
            .filter(|at| cubin.sections[*at].is_code() && !entries.contains_key(at));
        let callees_use_scratch = others.any(|section| self.uses_scratch(section));
        let mut obstacles = BTreeMap::new();
        let is_wanted =
            |number: usize| (self.options.is_wanted)(cubin.name_of(&cubin.symbols[number]));
        for (&section, &number) in
            entries.iter().filter(|it| !callees.is_empty() || is_wanted(*it.1))
        {
            let uses_scratch = callees_use_scratch || self.uses_scratch(section);
            let unusual = (!self.starts_as_usual(number)).then_some(LeftAlone::Unusual);
            obstacles.insert(
                section,
                uses_scratch.then_some(LeftAlone::UsesScratchRegisters).or(unusual),
            );
        }

        // Any kernel may call a function by its address, so each must then say where its warps stall.
        let (mut all, mut next) = (Vec::new(), FIRST_CALLEE_SITE);
        let may_patch_callees = obstacles.values().all(Option::is_none)
            && entries.values().any(|&number| is_wanted(number));
        for (&section, &number) in callees.iter().filter(|_| may_patch_callees) {
            let callee = self.function(number, next, SITE.most() as usize - next);
            next += callee.table.sites.len();
            all.extend((!callee.table.sites.is_empty()).then_some((section, callee)));
        }
        let (references, with_sites) = (cubin.references(), all.len());
        let room = if all.is_empty() { SITE.most() as usize } else { FIRST_CALLEE_SITE };
        for (section, obstacle) in obstacles {
            let number = entries[&section];
            if with_sites == 0 && !is_wanted(number) {
                continue;
            }
            let mut kernel = self.function(number, 0, if obstacle.is_some() { 0 } else { room });
            let reached = reachable(&references, section);
            let called = all[..with_sites].iter().filter(|(section, _)| reached.contains(section));
            kernel.calls = called.map(|(_, callee)| callee.symbol.clone()).collect();
            let is_empty = kernel.table.sites.is_empty() && with_sites == 0;
            kernel.table.left_alone = obstacle.or(is_empty.then_some(LeftAlone::NoSites));
            all.push((section, kernel));
        }
        Ok(all.into_iter().map(|(_, function)| function).collect())
    }

    /// For the sections of kernels, and for those of other functions, the number of each one's symbol.
    fn by_section(&self) -> Result<[BTreeMap<usize, usize>; 2], SassError> {
        let (mut entries, mut callees) = (BTreeMap::new(), BTreeMap::new());
        for (number, symbol) in self.cubin.symbols.iter().enumerate() {
            let section = usize::from(symbol.section);
            let is_code = self.cubin.sections.get(section).is_some_and(|it| it.is_code());
            if symbol.is_entry() && (!is_code || entries.insert(section, number).is_some()) {
                return Err(SassError::Damaged);
            } else if symbol.is_function() && is_code && symbol.value == 0 {
                callees.insert(section, number);
            }
        }
        callees.retain(|section, _| !entries.contains_key(section));
        Ok([entries, callees])
    }

    fn uses_scratch(&self, section: usize) -> bool {
        decode(&self.cubin.sections[section].data).any(|it| it.writes_scratch_register())
    }

    /// ptxas begins every kernel by setting its stack pointer.
    fn starts_as_usual(&self, number: usize) -> bool {
        let Symbol { section, value, .. } = self.cubin.symbols[number];
        let first = decode(&self.cubin.sections[usize::from(section)].data).next();
        first.is_some_and(|it| it.destination() == 1 && !it.is_guarded())
            && value == 0
            && !self.attributes.pinned.contains(&(section.into(), 0))
            && self.attributes.registers.contains_key(&(number as u32))
    }

    /// With at most `room` sites.
    fn function(&mut self, number: usize, first_site: usize, room: usize) -> SurveyedFunction {
        let own = &self.cubin.symbols[number];
        let (symbol, section, is_entry) =
            (self.cubin.name_of(own), usize::from(own.section), own.is_entry());
        let code = Vec::from_iter(decode(&self.cubin.sections[section].data));
        let is_pinned = |offset: usize| self.attributes.pinned.contains(&(section, offset as u32));
        let mut namesakes = HashMap::new();
        let describe = |(offset, opcode): (usize, &str)| {
            let (opcode, frames) = (opcode.to_owned(), self.lines.frames(section, offset));
            let count = namesakes.entry((opcode.clone(), frames.clone()));
            let ordinal = *count.and_modify(|it| *it += 1).or_insert(0);
            let (function, offset) =
                (if is_entry { "" } else { symbol }.into(), Some(offset as u32));
            let site = Site { function, opcode, frames, ordinal, offset, ..Site::default() };
            SiteInfo { site: site.into(), copies: 1, fuse: None, has_parity: false }
        };
        let density = self.options.density;
        let sites =
            sites::find(&code, density, room, is_pinned).into_iter().map(describe).collect();
        let table = Table { is_machine_code: true, ..Table::new(sites, density, false) };
        SurveyedFunction {
            symbol: symbol.into(),
            is_entry,
            table,
            calls: BTreeSet::new(),
            first_site,
            number,
        }
    }
}

pub(super) fn reachable(references: &HashMap<usize, Vec<usize>>, from: usize) -> BTreeSet<usize> {
    let (mut seen, mut open) = (BTreeSet::new(), vec![from]);
    while let Some(section) = open.pop() {
        open.extend(
            references.get(&section).into_iter().flatten().filter(|&&next| seen.insert(next)),
        );
    }
    seen
}
