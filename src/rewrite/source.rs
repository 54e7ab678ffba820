//! The source files that a module names, and their lines as a site stores them.

use std::collections::HashMap;

use crate::case::Frame;

/// What the caller knows of a file that the PTX names.
pub struct SourceFile {
    /// The name to store, which should hold no path of this machine.
    pub name: String,
    pub text: Option<String>,
    pub library: bool,
}

pub struct SourceLines {
    source: SourceFile,
    /// Each line's trimmed text.
    pub lines: Vec<String>,
    /// For each line, how many earlier ones have the same text.
    repeats: Vec<u32>,
}

impl SourceLines {
    pub fn new(source: SourceFile) -> SourceLines {
        let text = source.text.as_deref().unwrap_or_default();
        let lines: Vec<String> = text.lines().map(|line| line.trim().into()).collect();
        let mut seen: HashMap<&str, u32> = HashMap::new();
        let repeats = (lines.iter())
            .map(|line| *seen.entry(line).and_modify(|count| *count += 1).or_insert(0))
            .collect();
        SourceLines { source, lines, repeats }
    }

    /// Lines count from 1.
    pub fn frame(&self, line: u32) -> Frame {
        let index = (line as usize).wrapping_sub(1);
        Frame {
            file: self.source.name.clone(),
            line,
            text: self.lines.get(index).cloned().unwrap_or_default(),
            nth: self.repeats.get(index).copied().unwrap_or_default(),
            library: self.source.library,
        }
    }
}
