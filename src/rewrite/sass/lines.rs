//! The source lines of a cubin that was built with `-lineinfo`. Its table is DWARF's, with one more
//! instruction of NVIDIA's, which names the earlier row that the next rows were inlined at.

use std::collections::{BTreeMap, HashMap};

use gimli::{
    DebugLine, DebugLineOffset, EndianSlice, LineInstruction, LineProgramHeader, LineRow,
    LittleEndian, Reader,
};

use super::cubin::Cubin;
use crate::case::Frame;
use crate::rewrite::{SourceFile, SourceLines};

const INLINED_AT: gimli::DwLne = gimli::DwLne(0x90);
/// Real chains through CUTLASS reach about 30.
const MAX_DEPTH: usize = 64;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

struct Row {
    file: usize,
    line: u32,
    /// The index of an earlier row.
    caller: Option<usize>,
}

pub struct CubinLines<'a> {
    lookup: &'a dyn Fn(&str) -> SourceFile,
    paths: Vec<String>,
    files: HashMap<usize, SourceLines>,
    rows: Vec<Row>,
    /// By the section of the code in the high half and its offset in the low one, the row from there on.
    places: BTreeMap<u64, Option<usize>>,
}

impl<'a> CubinLines<'a> {
    pub fn of(cubin: &Cubin, lookup: &'a dyn Fn(&str) -> SourceFile) -> CubinLines<'a> {
        let (paths, files, rows, places) = Default::default();
        let mut lines = CubinLines { lookup, paths, files, rows, places };
        let (table, mut at) = (relocated(cubin).unwrap_or_default(), 0);
        // What follows a damaged part has no lines, and has its sites all the same.
        while let Ok(bytes) = lines.read_program(&table, at) {
            at += bytes;
        }
        lines
    }

    /// Returns its length.
    fn read_program(&mut self, table: &[u8], at: usize) -> gimli::Result<usize> {
        let mut program =
            DebugLine::new(table, LittleEndian).program(DebugLineOffset(at), 8, None, None)?;
        let header = program.header().clone();
        let (mut instructions, mut row) = (header.instructions(), LineRow::new(&header));
        let (mut first_row, mut caller, mut files) = (self.rows.len(), None, HashMap::new());
        while let Some(instruction) = instructions.next_instruction(&header)? {
            if let LineInstruction::UnknownExtended(INLINED_AT, mut operands) = instruction {
                // Rows count from 1 in each sequence, and 0 is no caller.
                let number = (operands.read_uleb128()? as usize).checked_sub(1);
                caller = number
                    .and_then(|it| it.checked_add(first_row))
                    .filter(|&it| it < self.rows.len());
            } else if row.execute(instruction, &mut program)? {
                let file = *files.entry(row.file_index()).or_insert_with(|| {
                    self.paths.push(path(&header, row.file_index()).unwrap_or("?".into()));
                    self.paths.len() - 1
                });
                let line = row.line().map_or(0, |line| line.get() as u32);
                self.places.insert(row.address(), (!row.end_sequence()).then_some(self.rows.len()));
                self.rows.push(Row { file, line, caller });
                if row.end_sequence() {
                    (first_row, caller) = (self.rows.len(), None);
                }
                row.reset(&header);
            }
        }
        Ok(header.unit_length() + usize::from(header.format().initial_length_size()))
    }

    /// The inline chain of an instruction, innermost first.
    pub fn frames(&mut self, section: usize, offset: usize) -> Vec<Frame> {
        let start = (section as u64) << 32;
        let own = self.places.range(start..=start + offset as u64).next_back().and_then(|it| *it.1);
        let chain = std::iter::successors(own, |&row| self.rows[row].caller).take(MAX_DEPTH);
        let frame = |&Row { file, line, .. }: &Row| {
            let source = || SourceLines::new((self.lookup)(&self.paths[file]));
            self.files.entry(file).or_insert_with(source).frame(line)
        };
        chain.map(|row| &self.rows[row]).filter(|row| row.line > 0).map(frame).collect()
    }
}

/// The table with each sequence at the place of its code.
fn relocated(cubin: &Cubin) -> Option<Vec<u8>> {
    let section = cubin.section_named(".debug_line")?;
    let mut table = cubin.sections[section].data.to_vec();
    for (_, relocation) in cubin.relocations().filter(|(changed, _)| *changed == section) {
        let symbol = cubin.symbols.get(relocation.symbol as usize)?;
        let address: &mut [u8; 8] =
            table.get_mut(relocation.offset as usize..)?.first_chunk_mut()?;
        let parts = [u64::from_le_bytes(*address), symbol.value, relocation.addend];
        *address = parts
            .into_iter()
            .fold(u64::from(symbol.section) << 32, u64::wrapping_add)
            .to_le_bytes();
    }
    Some(table)
}

fn path(header: &LineProgramHeader<Bytes>, file: u64) -> Option<String> {
    let text = |value| match value {
        gimli::AttributeValue::<Bytes>::String(text) => Some(text.to_string_lossy().into_owned()),
        _ => None,
    };
    let file = header.file(file)?;
    let folder = file.directory(header).and_then(text).unwrap_or_default();
    Some(std::path::Path::new(&folder).join(text(file.path_name())?).display().to_string())
}
