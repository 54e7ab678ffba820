//! A place in a kernel, named so that it outlives a rebuild.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One source line of an inline chain.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub file: String,
    pub line: u32,
    /// The line's text, trimmed; empty if the file was not at hand.
    pub text: String,
    /// How many earlier lines of the file have the same text.
    pub nth: u32,
    /// The line is in a header of wrappers or in a library, not in the kernel's own code.
    pub library: bool,
}

/// All copies of one instruction that the compiler made by unrolling are one site.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    /// The entry or `.func` that holds it.
    pub function: String,
    /// The instruction's name and state space, such as `ld.shared` or `mbarrier.try_wait`.
    pub opcode: String,
    /// The inline chain, innermost first. Empty for PTX with no line information.
    pub frames: Vec<Frame>,
    /// With no frames: how many earlier sites of the function have the same opcode.
    pub ordinal: u32,
}

impl Site {
    /// The innermost line of the kernel's own code: the one that its author would look at.
    pub fn own_frame(&self) -> Option<&Frame> {
        self.frames.iter().find(|frame| !frame.library).or(self.frames.first())
    }

    /// The line in the function's own body, where a reproducer puts the stall.
    pub fn outermost(&self) -> Option<&Frame> {
        self.frames.last()
    }

    /// A fused wait that is not on an mbarrier polls memory.
    pub fn is_on_an_mbarrier(&self) -> bool {
        self.opcode.starts_with("mbarrier")
    }

    /// Finds this site among those of another build. Lines may have moved, and if the code around
    /// it changed, the one site left with the same opcode and own line is taken.
    pub fn find_in<'a>(&self, sites: impl Iterator<Item = &'a Site> + Clone) -> Option<usize> {
        let same_line = |a: &Frame, b: &Frame| {
            if a.text.is_empty() { a.line == b.line && a.file == b.file } else { a.text == b.text }
        };
        let same_chain = |other: &Site, count_twins: bool| {
            other.frames.len() == self.frames.len()
                && other.ordinal == self.ordinal
                && (self.frames.iter().zip(&other.frames))
                    .all(|(a, b)| same_line(a, b) && (!count_twins || a.library || a.nth == b.nth))
        };
        let same_own_line = |other: &Site| {
            self.own_frame().zip(other.own_frame()).is_some_and(|(a, b)| same_line(a, b))
        };
        let rules: [&dyn Fn(&Site) -> bool; 4] = [
            &|other| other == self,
            &|other| same_chain(other, true),
            &|other| same_chain(other, false),
            &same_own_line,
        ];
        rules.into_iter().find_map(|rule| {
            let mut matches = sites.clone().enumerate().filter(|(_, other)| {
                other.opcode == self.opcode && other.function == self.function && rule(other)
            });
            let (index, _) = matches.next()?;
            matches.next().is_none().then_some(index)
        })
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.file.rsplit('/').next().unwrap_or(&self.file);
        write!(f, "{name}:{}", self.line)
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.own_frame(), self.outermost()) {
            (Some(own), Some(outer)) if own != outer => {
                write!(f, "{} at {own} (from {outer})", self.opcode)
            }
            (Some(own), _) => write!(f, "{} at {own}", self.opcode),
            _ => write!(f, "{} #{} in {}", self.opcode, self.ordinal, self.function),
        }
    }
}

#[cfg(test)]
impl Site {
    /// A site on one line of `kernel.cu`.
    pub fn example(opcode: &str, line: u32, text: &str) -> Site {
        let frame =
            Frame { file: "kernel.cu".into(), line, text: text.into(), nth: 0, library: false };
        Site { function: "kernel".into(), opcode: opcode.into(), frames: vec![frame], ordinal: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn barrier(line: u32, nth: u32) -> Site {
        let mut site = Site::example("bar.sync", line, "__syncthreads();");
        site.frames[0].nth = nth;
        site
    }

    #[test]
    fn a_site_is_found_after_lines_move() {
        let rebuilt = [barrier(20, 0), barrier(31, 1)];
        assert_eq!(barrier(20, 1).find_in(rebuilt.iter()), Some(1));
    }

    #[test]
    fn a_site_is_found_after_its_twin_is_deleted() {
        assert_eq!(barrier(30, 1).find_in([barrier(29, 0)].iter()), Some(0));
    }

    #[test]
    fn a_site_whose_line_is_gone_is_not_guessed() {
        let rebuilt = [Site::example("bar.sync", 20, "named_barrier(1);")];
        assert_eq!(barrier(20, 0).find_in(rebuilt.iter()), None);
        assert_eq!(barrier(40, 2).find_in([barrier(5, 0), barrier(9, 1)].iter()), None);
    }
}
