//! The PTX rewriter. It puts a stall site before each synchronising or racing instruction, and a
//! fuse on each wait. It only inserts: every original statement stays, in order.
//!
//! Sites go before each synchronising instruction, asynchronous copy, and shared or global access, in
//! entries and in `.func`s. Unrolled accesses of one source line share a site. A site compares a register
//! that the warp loaded once, counts the visit and may `nanosleep`, and each stall reports whether it fired.
//!
//! After one beat, about 1 ms, a fuse records its wait in host memory and cancels the stalls. It renews
//! that record on every beat, and forces the wait after 5 s of beats, so a hang ends even if stressd has
//! died. Once a hang is confirmed, its repeats force after 3 beats and cost no worker. `waits` finds the
//! waits, `module` ties a launch to its plan, and `toolkit::assemble` sees that a kernel keeps its nature.

mod asm_source;
mod flow;
mod function;
mod instruction;
mod lines;
mod module;
pub(super) mod snippets;
mod statement;
mod table;
#[cfg(test)]
mod tests;
mod waits;

use std::collections::{BTreeMap, BTreeSet};

use function::Insertion;
use instruction::Instruction;
use lines::LineTable;
use statement::{Statement, StatementKind, is_name_byte, significant};

use super::SourceFile;
use crate::abi::table::{Density, NumberedFunction, RING, SiteInfo};

pub const MAX_PTX_BYTES: usize = 256 << 20;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct PtxError(String);

impl PtxError {
    fn at(ptx: &str, offset: usize, problem: &str) -> PtxError {
        let line = 1 + ptx.as_bytes()[..offset].iter().filter(|&&byte| byte == b'\n').count();
        PtxError(format!("line {line}: {problem}"))
    }
}

/// What each warp can record for a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracing {
    Off,
    /// Its waits, arrivals and stalls.
    Everything,
    /// Its waits alone. It then gets no sites, which costs the kernel least.
    Waits,
}

#[derive(Clone, Copy)]
pub enum RegisterLimit {
    /// For an entry and all that it calls.
    WithCallees(u32),
    /// For the function's own code.
    Local(u32),
}

pub struct Options<'a> {
    pub tracing: Tracing,
    /// For the function of this name.
    pub density: &'a dyn Fn(&str) -> Density,
    /// For each function named, unless it has a limit of its own.
    pub max_registers: &'a BTreeMap<String, RegisterLimit>,
    /// Looks up a path from a `.file` directive.
    pub source: &'a dyn Fn(&str) -> SourceFile,
}

#[derive(Debug)]
pub struct Rewritten {
    pub ptx: String,
    /// Site `id` is at `id - 1`, once the tables have been given the bases of `functions`.
    pub sites: Vec<SiteInfo>,
    /// Those that have a table.
    pub functions: Vec<NumberedFunction>,
    /// The block size of each entry that declares one.
    pub threads: BTreeMap<String, u32>,
    /// What each function calls.
    pub calls: BTreeMap<String, BTreeSet<String>>,
}

struct Function<'a> {
    header: &'a Statement<'a>,
    name: &'a str,
    is_entry: bool,
    body_start: usize,
    body: &'a [Statement<'a>],
}

/// The `sm_90a` of `.target sm_90a`, if the text is PTX.
pub fn target(ptx: &str) -> Option<&str> {
    let targets = ptx.lines().find_map(|line| line.trim_start().strip_prefix(".target"))?;
    targets.split([' ', '\t', ',']).find(|word| word.starts_with("sm_"))
}

pub fn rewrite(ptx: &str, options: &Options) -> Result<Rewritten, PtxError> {
    check(ptx)?;
    let module = statement::split(ptx)?;
    let address_size = (module.iter())
        .find(|statement| statement.text.split_whitespace().take(2).eq([".address_size", "64"]))
        .ok_or_else(|| {
            PtxError("it has no `.address_size 64`, and only 64-bit PTX is rewritten".into())
        })?;
    let mut lines = LineTable::new(&module, options.source);
    let functions = functions(&module);
    let module::Additions { declarations, mut insertions, sites, numbered } =
        module::instrument(&functions, options, &mut lines);
    insertions.push((address_size.span.end, declarations));
    let mut threads = BTreeMap::new();
    for function in &functions {
        if let Some(limit) = options
            .max_registers
            .get(function.name)
            .filter(|_| !function.header.text.contains("maxnreg "))
        {
            let directive = match limit {
                RegisterLimit::WithCallees(most) => format!(".maxnreg {most}\n"),
                RegisterLimit::Local(most) => format!(".local_maxnreg {most}\n"),
            };
            insertions.push((function.header.span.end, directive));
        }
        threads
            .extend(block_size(function.header.text).map(|size| (function.name.to_owned(), size)));
    }
    let calls = functions.iter().map(|it| (it.name.to_owned(), module::callees(it))).collect();
    Ok(Rewritten { ptx: apply(ptx, insertions), sites, functions: numbered, threads, calls })
}

fn check(ptx: &str) -> Result<(), PtxError> {
    let capability =
        |target: &str| target[3..].trim_end_matches(char::is_alphabetic).parse::<u32>().ok();
    let problem = if ptx.len() > MAX_PTX_BYTES {
        "it is larger than the limit of 256 MiB"
    } else if ptx.contains(RING) {
        "it has been rewritten already"
    } else {
        match target(ptx).and_then(capability) {
            None => "it is not PTX: there is no `.target sm_NN` line",
            Some(..70) => "stalls need `nanosleep`, and so a target of sm_70 or later",
            Some(_) => return Ok(()),
        }
    };
    Err(PtxError(problem.into()))
}

fn functions<'a>(module: &'a [Statement<'a>]) -> Vec<Function<'a>> {
    let mut functions = Vec::new();
    let (mut depth, mut opened) = (0, 0);
    for (index, statement) in module.iter().enumerate() {
        match statement.kind {
            StatementKind::Open if depth == 0 => (depth, opened) = (1, index),
            StatementKind::Open => depth += 1,
            StatementKind::Close => depth -= 1,
            _ => {}
        }
        let header = opened
            .checked_sub(1)
            .map(|before| &module[before])
            .filter(|found| found.kind == StatementKind::Header);
        if let Some(header) =
            header.filter(|_| statement.kind == StatementKind::Close && depth == 0)
        {
            let (name, is_entry) = (function_name(header.text), header.text.contains(".entry"));
            let (body_start, body) = (module[opened].span.end, &module[opened + 1..index]);
            functions.push(Function { header, name, is_entry, body_start, body });
        }
    }
    functions
}

/// The first word that is no directive and stands outside the brackets of a return value.
fn function_name(header: &str) -> &str {
    let mut depth = 0;
    let start = significant(header).find(|&(offset, byte)| {
        depth += i32::from(byte == b'(') - i32::from(byte == b')');
        let inside_word = |before: &u8| *before == b'.' || is_name_byte(*before);
        depth == 0
            && is_name_byte(byte)
            && !header.as_bytes()[..offset].last().is_some_and(inside_word)
    });
    let rest = &header[start.map_or(header.len(), |(offset, _)| offset)..];
    &rest[..rest.bytes().take_while(|&byte| is_name_byte(byte)).count()]
}

impl Function<'_> {
    /// The code of its sites and fuses, between its prologue and an epilogue before each return.
    fn framed(&self, inner: Vec<Insertion>, frame: &snippets::Function) -> Vec<Insertion> {
        let returns = self.body.iter().filter(|statement| {
            statement.kind == StatementKind::Instruction
                && Instruction::parse(statement.text).leaves_function()
        });
        let epilogues = returns.map(|statement| (statement.span.start, snippets::epilogue(frame)));
        let prologue = (self.body_start, snippets::prologue(frame));
        [prologue].into_iter().chain(inner).chain(epilogues).collect()
    }
}

fn block_size(header: &str) -> Option<u32> {
    let (_, sides) = header.split_once(".reqntid").or_else(|| header.split_once(".maxntid"))?;
    let sides = sides.split([',', ' ', '\t', '\r', '\n']).filter(|side| !side.is_empty());
    sides.map_while(|side| side.parse::<u32>().ok()).reduce(u32::saturating_mul)
}

fn apply(ptx: &str, mut insertions: Vec<Insertion>) -> String {
    // The sort is stable, so insertions at one place keep the order in which they were made.
    insertions.sort_by_key(|&(offset, _)| offset);
    let mut out = String::with_capacity(
        ptx.len() + insertions.iter().map(|(_, text)| text.len()).sum::<usize>(),
    );
    let mut copied = 0;
    for (offset, text) in &insertions {
        out += &ptx[copied..*offset];
        out += text;
        copied = *offset;
    }
    out + &ptx[copied..]
}
