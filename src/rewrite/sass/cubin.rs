//! A cubin as an ELF file whose sections can grow. Its attributes name sections and symbols by
//! number, which an ELF library's writer would change, so here new ones only ever go at the end.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ffi::CStr;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice, pod_read_unaligned};

use super::{SassError, read_at};

const PROGBITS: u32 = 1;
const SYMTAB: u32 = 2;
const RELA: u32 = 4;
const NOBITS: u32 = 8;
const REL: u32 = 9;
/// The type of `.nv.info` sections.
pub const ATTRIBUTES: u32 = 0x7000_0000;
const WRITE: u64 = 1;
const ALLOC: u64 = 2;
const EXECUTE: u64 = 4;
const INFO_LINK: u64 = 0x40;
const LOAD: u32 = 1;
const READ_WRITE: u32 = 6;
const MACHINE: u16 = 190;
const EXECUTABLE: u16 = 2;
/// From here on, ELF keeps section numbers elsewhere.
const MAX_SECTIONS: usize = 0xff00;
const MAX_ALIGNMENT: u64 = 1 << 16;
const VARIABLES: &str = ".nv.global.init";

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ElfHead {
    ident: [u8; 16],
    kind: u16,
    machine: u16,
    version: u32,
    entry: u64,
    segments_at: u64,
    sections_at: u64,
    flags: u32,
    head_bytes: u16,
    segment_bytes: u16,
    segments: u16,
    section_bytes: u16,
    sections: u16,
    section_names: u16,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct SectionHead {
    name: u32,
    pub kind: u32,
    pub flags: u64,
    address: u64,
    offset: u64,
    bytes: u64,
    link: u32,
    pub info: u32,
    alignment: u64,
    entry_bytes: u64,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: u64,
    addresses: [u64; 2],
    file_bytes: u64,
    memory_bytes: u64,
    alignment: u64,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Symbol {
    name: u32,
    info: u8,
    other: u8,
    pub section: u16,
    pub value: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Relocation {
    pub offset: u64,
    pub kind: u32,
    pub symbol: u32,
    pub addend: u64,
}

pub struct Section<'a> {
    /// Its offset and size are those that it was read with.
    pub head: SectionHead,
    pub data: Cow<'a, [u8]>,
}

pub struct Cubin<'a> {
    head: ElfHead,
    segments: Vec<Segment>,
    pub sections: Vec<Section<'a>>,
    pub symbols: Vec<Symbol>,
    symbol_table: usize,
    /// The section of variables with initial values, once one has been added to it.
    variables: Option<usize>,
}

impl Symbol {
    pub fn is_function(&self) -> bool {
        self.info & 0xf == 2 && self.section != 0
    }

    pub fn is_entry(&self) -> bool {
        self.is_function() && self.other & 0x10 != 0
    }
}

impl Section<'_> {
    pub fn is_code(&self) -> bool {
        self.head.kind == PROGBITS && self.head.flags & EXECUTE != 0
    }
}

pub fn is_cubin(bytes: &[u8]) -> bool {
    bytes.starts_with(b"\x7fELF\x02\x01") && read_at(bytes, 18) == Ok(MACHINE)
}

fn table<T: Pod>(bytes: &[u8], at: u64, count: u16) -> Result<Vec<T>, SassError> {
    let item = |index| read_at(bytes, at.saturating_add(index * size_of::<T>() as u64));
    (0..count.into()).map(item).collect()
}

impl<'a> Cubin<'a> {
    pub fn read(bytes: &'a [u8]) -> Result<Cubin<'a>, SassError> {
        let head: ElfHead =
            read_at(bytes, 0).ok().filter(|_| is_cubin(bytes)).ok_or(SassError::Damaged)?;
        if head.sections == 0 {
            return Err(SassError::TooManySections);
        }
        let section = |head: SectionHead| {
            let data = match head.kind {
                NOBITS => Some(&[][..]),
                _ => bytes.get(head.offset as usize..).and_then(|it| it.get(..head.bytes as usize)),
            };
            let data =
                data.filter(|_| head.alignment <= MAX_ALIGNMENT).ok_or(SassError::Damaged)?;
            Ok(Section { head, data: data.into() })
        };
        let heads = table(bytes, head.sections_at, head.sections)?;
        let sections: Vec<Section> = heads.into_iter().map(section).collect::<Result<_, _>>()?;
        let symbol_table =
            sections.iter().position(|it| it.head.kind == SYMTAB).ok_or(SassError::Damaged)?;
        // Some sections of a Blackwell cubin share their bytes with one other.
        let content: usize =
            sections.iter().map(|it| it.data.len() + it.head.alignment as usize).sum();
        let names = [head.section_names.into(), sections[symbol_table].head.link as usize];
        if content > 16 * bytes.len()
            || names.iter().any(|&at| at >= sections.len() || at == symbol_table)
        {
            return Err(SassError::Damaged);
        }
        let symbols = sections[symbol_table].data.chunks_exact(size_of::<Symbol>());
        let symbols = symbols.map(pod_read_unaligned).collect();
        let segments = table(bytes, head.segments_at, head.segments)?;
        Ok(Cubin { head, segments, sections, symbols, symbol_table, variables: None })
    }

    pub fn capability(&self) -> u32 {
        // CUDA 12.8 moved it.
        if self.head.ident[8] >= 8 { self.head.flags >> 8 & 0xff } else { self.head.flags & 0xff }
    }

    /// One that is still to be linked does not know its callees.
    pub fn is_linked(&self) -> bool {
        self.head.kind == EXECUTABLE
    }

    fn text_at(&self, section: usize, offset: u32) -> &str {
        let bytes = self.sections[section].data.get(offset as usize..).unwrap_or_default();
        CStr::from_bytes_until_nul(bytes).ok().and_then(|it| it.to_str().ok()).unwrap_or_default()
    }

    fn symbol_names(&self) -> usize {
        self.sections[self.symbol_table].head.link as usize
    }

    pub fn name_of(&self, symbol: &Symbol) -> &str {
        self.text_at(self.symbol_names(), symbol.name)
    }

    pub fn section_named(&self, name: &str) -> Option<usize> {
        let names = self.head.section_names.into();
        self.sections.iter().position(|section| self.text_at(names, section.head.name) == name)
    }

    /// Each with the section that it changes.
    pub fn relocations(&self) -> impl Iterator<Item = (usize, Relocation)> {
        self.sections.iter().flat_map(|Section { head, data }| {
            let entry_bytes = if head.kind == REL { 16 } else { size_of::<Relocation>() };
            let data = if matches!(head.kind, REL | RELA) { &**data } else { &[] };
            data.chunks_exact(entry_bytes).map(|entry| {
                let mut relocation = Relocation::zeroed();
                bytemuck::bytes_of_mut(&mut relocation)[..entry.len()].copy_from_slice(entry);
                (head.info as usize, relocation)
            })
        })
    }

    /// For each section, those whose addresses it holds.
    pub fn references(&self) -> HashMap<usize, Vec<usize>> {
        let mut all: HashMap<usize, Vec<usize>> = HashMap::new();
        for (section, relocation) in self.relocations() {
            let symbol = self.symbols.get(relocation.symbol as usize);
            all.entry(section).or_default().extend(symbol.map(|it| usize::from(it.section)));
        }
        all
    }

    /// For each section that has one, the section that takes more of its relocations.
    pub fn relocation_sections(&self) -> impl Iterator<Item = (usize, usize)> {
        let all = self.sections.iter().zip(0..).filter(|(section, _)| section.head.kind == RELA);
        all.map(|(section, index)| (section.head.info as usize, index))
    }

    fn add_text(&mut self, section: usize, text: &str) -> u32 {
        let data = self.sections[section].data.to_mut();
        let offset = data.len() as u32;
        data.extend(text.bytes().chain([0]));
        offset
    }

    /// In the file it goes where `head.offset` was.
    fn add_section(&mut self, name: &str, head: SectionHead) -> usize {
        let name = self.add_text(self.head.section_names.into(), name);
        self.sections.push(Section { head: SectionHead { name, ..head }, data: Cow::default() });
        self.sections.len() - 1
    }

    pub fn add_relocation_section(&mut self, code: usize, kernel: &str) -> usize {
        let SectionHead { offset, bytes, .. } = self.sections[self.symbol_table].head;
        let head = SectionHead {
            kind: RELA,
            flags: INFO_LINK,
            offset: offset + bytes,
            link: self.symbol_table as u32,
            info: code as u32,
            alignment: 8,
            entry_bytes: size_of::<Relocation>() as u64,
            ..SectionHead::default()
        };
        self.add_section(&format!(".rela.text.{kernel}"), head)
    }

    fn add_symbol(&mut self, name: &str, symbol: Symbol) -> u32 {
        let name = self.add_text(self.symbol_names(), name);
        self.symbols.push(Symbol { name, ..symbol });
        self.symbols.len() as u32 - 1
    }

    /// A `__device__` variable that the host can look up. Returns the number of its symbol.
    pub fn add_variable(&mut self, name: &str, content: &[u8]) -> u32 {
        const GLOBAL_OBJECT: u8 = 0x11;
        let section = self.variables.or_else(|| self.section_named(VARIABLES));
        let section = section.unwrap_or_else(|| self.add_variables_section());
        self.variables = Some(section);
        let Section { head, data } = &mut self.sections[section];
        head.alignment = head.alignment.max(16);
        let (data, bytes) = (data.to_mut(), content.len() as u64);
        data.resize(data.len().next_multiple_of(16), 0);
        let (section, value) = (section as u16, data.len() as u64);
        data.extend(content);
        self.add_symbol(
            name,
            Symbol { info: GLOBAL_OBJECT, section, value, bytes, ..Symbol::default() },
        )
    }

    /// Behind the code, as ptxas has it.
    fn add_variables_section(&mut self) -> usize {
        const LOCAL_SECTION: u8 = 3;
        let code = self.sections.iter().filter(|it| it.is_code());
        let offset = code.map(|it| it.head.offset + it.head.bytes).fold(0, u64::max);
        let head =
            SectionHead { kind: PROGBITS, flags: WRITE | ALLOC, offset, ..SectionHead::default() };
        let section = self.add_section(VARIABLES, head);
        self.add_symbol(
            VARIABLES,
            Symbol { info: LOCAL_SECTION, section: section as u16, ..Symbol::default() },
        );
        if self.segments.iter().all(|segment| segment.flags != READ_WRITE) {
            self.segments.push(Segment {
                kind: LOAD,
                flags: READ_WRITE,
                alignment: 8,
                ..Segment::default()
            });
        }
        section
    }

    pub fn write(mut self) -> Result<Vec<u8>, SassError> {
        if self.sections.len() >= MAX_SECTIONS {
            return Err(SassError::TooManySections);
        }
        let Section { head, data } = &mut self.sections[self.symbol_table];
        // Newer cubins mix local and global symbols, and say that all are local.
        if head.info as usize * size_of::<Symbol>() == data.len() {
            head.info = self.symbols.len() as u32;
        }
        *data = cast_slice(&self.symbols).to_vec().into();

        let mut heads: Vec<SectionHead> = self.sections.iter().map(|it| it.head).collect();
        let mut order: Vec<usize> = (1..heads.len()).collect();
        // One that is new has no size yet, and so goes before the one whose place it takes.
        order
            .sort_by_key(|&at| (heads[at].offset, heads[at].kind == NOBITS || heads[at].bytes > 0));
        let mut out = vec![0; size_of::<ElfHead>()];
        for at in order {
            let (head, data) = (&mut heads[at], &self.sections[at].data);
            out.resize(out.len().next_multiple_of(head.alignment.max(1) as usize), 0);
            head.offset = out.len() as u64;
            head.bytes = if head.kind == NOBITS { head.bytes } else { data.len() as u64 };
            out.extend_from_slice(data);
        }
        out.resize(out.len().next_multiple_of(8), 0);
        let sections_at = out.len() as u64;
        out.extend(cast_slice(&heads));
        let segments_at = if self.segments.is_empty() { 0 } else { out.len() as u64 };
        for &segment in &self.segments {
            out.extend(bytes_of(&self.moved(segment, &heads, segments_at)));
        }
        let (sections, segments) = (heads.len() as u16, self.segments.len() as u16);
        let head = ElfHead { sections_at, segments_at, sections, segments, ..self.head };
        out[..size_of::<ElfHead>()].copy_from_slice(bytes_of(&head));
        Ok(out)
    }

    /// A segment covers the sections that it did, wherever `heads` have them now.
    fn moved(&self, segment: Segment, heads: &[SectionHead], segments_at: u64) -> Segment {
        if segment.offset == self.head.segments_at {
            let bytes = (self.segments.len() * size_of::<Segment>()) as u64;
            return Segment {
                offset: segments_at,
                file_bytes: bytes,
                memory_bytes: bytes,
                ..segment
            };
        }
        let is_writable = segment.flags == READ_WRITE;
        let old_end = segment.offset.saturating_add(segment.file_bytes);
        let covered = self.sections.iter().zip(heads).filter(|(Section { head, .. }, _)| {
            let is_within = (segment.offset..old_end).contains(&head.offset);
            let flags = head.flags & !(EXECUTE | INFO_LINK);
            if is_writable { flags == WRITE | ALLOC } else { flags == ALLOC && is_within }
        });
        let places =
            covered.map(|(section, head)| (head.offset, head.offset + section.data.len() as u64));
        let (offset, end) = places.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or_default();
        let beyond_the_file = segment.memory_bytes.saturating_sub(segment.file_bytes);
        let (file_bytes, memory_bytes) =
            (end - offset, (end - offset).saturating_add(beyond_the_file));
        Segment { offset, file_bytes, memory_bytes, ..segment }
    }
}
