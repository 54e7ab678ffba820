//! Follows `.file` and `.loc` to give each instruction its inline chain, with source text.

use std::collections::HashMap;

use super::asm_source;
use super::statement::{Statement, StatementKind};
use crate::case::Frame;
use crate::rewrite::{SourceFile, SourceLines};

/// PTX is ASCII, so a `.file` has the other bytes of its path in octal.
fn unescape(path: &str) -> String {
    let mut parts = path.split('\\');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let escaped = part.get(..3).and_then(|digits| u8::from_str_radix(digits, 8).ok());
        bytes.push(escaped.unwrap_or(b'\\'));
        bytes.extend(part.bytes().skip(escaped.map_or(0, |_| 3)));
    }
    String::from_utf8_lossy(&bytes).into()
}

/// A line with the chain of calls that it was inlined through. Equal chains are equal values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Chain(usize);

/// Where an instruction comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SourcePlace {
    pub chain: Chain,
    /// By every `.loc`. Newer Tritons put some inside inline assembly, which count its lines on from
    /// the Python line, and do not set the line back after it.
    as_compiled: Option<Chain>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Link {
    file: u32,
    line: u32,
    caller: Option<Chain>,
}

/// Real chains through CUTLASS reach about 30.
const MAX_DEPTH: usize = 64;

#[derive(Default)]
struct Chains {
    links: Vec<Link>,
    known: HashMap<Link, Chain>,
}

/// Follows a series of `.loc` directives.
#[derive(Default)]
struct Cursor {
    /// `inlined_at` names a file, line and column, and means the latest `.loc` there.
    latest: HashMap<[u32; 3], Chain>,
    current: Option<Chain>,
}

pub struct LineTable<'a> {
    lookup: &'a dyn Fn(&str) -> SourceFile,
    paths: HashMap<u32, &'a str>,
    files: HashMap<u32, SourceLines>,
    chains: Chains,
    outside_asm: Cursor,
    as_compiled: Cursor,
}

impl<'a> LineTable<'a> {
    pub fn new(module: &[Statement<'a>], lookup: &'a dyn Fn(&str) -> SourceFile) -> LineTable<'a> {
        let directives =
            module.iter().filter(|statement| statement.kind == StatementKind::Directive);
        let paths = directives.filter_map(|directive| {
            let mut parts = directive.text.strip_prefix(".file")?.split('"');
            Some((parts.next()?.trim().parse().ok()?, parts.next()?))
        });
        let (files, chains, outside_asm, as_compiled) = Default::default();
        LineTable { lookup, paths: paths.collect(), files, chains, outside_asm, as_compiled }
    }

    pub fn begin_function(&mut self) {
        (self.outside_asm.current, self.as_compiled.current) = (None, None);
    }

    pub fn see(&mut self, statement: &Statement) {
        let Some(rest) = statement.text.strip_prefix(".loc") else { return };
        let Some(here) = position(rest) else { return };
        let caller = rest.split_once("inlined_at").and_then(|(_, at)| position(at));
        self.as_compiled.go_to(here, caller, &mut self.chains);
        if !statement.in_asm {
            self.outside_asm.go_to(here, caller, &mut self.chains);
        }
    }

    pub fn place(&self) -> Option<SourcePlace> {
        let as_compiled = self.as_compiled.current;
        Some(SourcePlace { chain: self.outside_asm.current.or(as_compiled)?, as_compiled })
    }

    /// The chain of an instruction here, innermost first; and if the compiler names another, that one.
    pub fn frames(&mut self, opcode: &str, in_asm: bool) -> (Vec<Frame>, Option<Vec<Frame>>) {
        let links = self.chains.links_of(self.place().map(|place| place.chain));
        let mut frames: Vec<Frame> = links.iter().map(|&link| self.frame(link)).collect();
        if let Some((link, frame)) = links.first().zip(frames.first_mut()).filter(|_| in_asm)
            && let Some(asm) =
                asm_source::around(&self.files[&link.file].lines, link.line as usize - 1, opcode)
        {
            (frame.line, frame.text) = (asm.start as u32 + 1, asm.text);
        }
        let links = self.chains.links_of(self.as_compiled.current);
        let as_compiled: Vec<Frame> = links.into_iter().map(|link| self.frame(link)).collect();
        let differs = as_compiled != frames;
        (frames, differs.then_some(as_compiled))
    }

    fn frame(&mut self, link: Link) -> Frame {
        let file = self.files.entry(link.file).or_insert_with(|| {
            SourceLines::new((self.lookup)(&unescape(self.paths.get(&link.file).unwrap_or(&"?"))))
        });
        file.frame(link.line)
    }
}

impl Cursor {
    fn go_to(&mut self, here: [u32; 3], caller: Option<[u32; 3]>, chains: &mut Chains) {
        let caller =
            caller.map(|at| self.latest.get(&at).copied().unwrap_or_else(|| chains.of(at, None)));
        let chain = chains.of(here, caller);
        self.latest.insert(here, chain);
        // Line 0 marks code that the compiler merged from several lines.
        self.current = if here[1] == 0 { caller } else { Some(chain) };
    }
}

impl Chains {
    fn of(&mut self, [file, line, _column]: [u32; 3], caller: Option<Chain>) -> Chain {
        let link = Link { file, line, caller };
        *self.known.entry(link).or_insert_with(|| {
            self.links.push(link);
            Chain(self.links.len() - 1)
        })
    }

    /// Innermost first.
    fn links_of(&self, chain: Option<Chain>) -> Vec<Link> {
        let links = std::iter::successors(chain.map(|chain| self.links[chain.0]), |link| {
            Some(self.links[link.caller?.0])
        });
        links.take(MAX_DEPTH).filter(|link| link.line > 0).collect()
    }
}

fn position(text: &str) -> Option<[u32; 3]> {
    let mut numbers =
        text.split([' ', '\t', ',', '\r']).filter(|word| !word.is_empty()).map(str::parse);
    Some([numbers.next()?.ok()?, numbers.next()?.ok()?, numbers.next()?.ok()?])
}
