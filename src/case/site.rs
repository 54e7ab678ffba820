//! A place in a kernel, named so that it outlives a rebuild.
//!
//! A site is stored by its inline chain, opcode and source text. Compilers misplace inline assembly: nvcc
//! puts it on the line of its last operand, and newer Tritons count its lines on from the Python line. So
//! a site is put at the start of the statement, and also keeps the compiler's chain, by which it is
//! matched with a coredump and with findings that hold only that one.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::short_name;

/// One source line of an inline chain.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub file: String,
    pub line: u32,
    /// The line's text, trimmed; empty if the file was not at hand. An `asm` statement of several
    /// lines is at its first, and its text is the whole of it in short.
    pub text: String,
    /// How many earlier lines of the file have the same text.
    pub nth: u32,
    /// The line is in a header of wrappers or in a library, not in the kernel's own code.
    pub library: bool,
}

/// Parts of the paths of headers that wrap an instruction or a few, for any kernel to use.
const PRIMITIVES: [&str; 13] = [
    "/cutlass/arch/",
    "/cutlass/pipeline/",
    "/cutlass/barrier.h",
    "/cutlass/semaphore.h",
    "/cute/",
    "/cub/thread/",
    "/cuda/std/",
    "/cuda/__",
    "/cooperative_groups",
    "/crt/",
    "_intrinsics.h",
    "_functions.h",
    "/triton/language/",
];
/// Every CUTLASS kernel is inlined into one line of this header.
const LAUNCHER: &str = "/cutlass/device_kernel.h";

impl Frame {
    /// The line of a chain that the kernel's author would look at: the innermost in the user's code.
    /// In a library's own kernel it is the innermost that does more than wrap an instruction.
    pub fn own(chain: &[Frame]) -> Option<&Frame> {
        let uses_primitives = |frame: &&Frame| {
            !frame.is_asm() && !PRIMITIVES.iter().any(|part| frame.file.contains(part))
        };
        let users = chain.iter().find(|frame| !frame.library);
        users.or_else(|| without_launcher(chain).iter().find(uses_primitives)).or(chain.first())
    }

    pub fn is_asm(&self) -> bool {
        let mut words = self.text.split(|c: char| !c.is_alphanumeric() && c != '_');
        words.next().is_some_and(|first| first.trim_matches('_') == "asm")
    }

    /// Lines may have moved, so only one with no text goes by its number.
    fn is_same_line(&self, other: &Frame) -> bool {
        match self.text.is_empty() {
            true => self.line == other.line && self.file == other.file,
            false => self.text == other.text,
        }
    }
}

fn without_launcher(chain: &[Frame]) -> &[Frame] {
    match chain {
        [kernel @ .., last] if !kernel.is_empty() && last.file.ends_with(LAUNCHER) => kernel,
        _ => chain,
    }
}

/// All copies of one instruction that the compiler made by unrolling are one site.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    /// The entry or `.func` that holds it.
    pub function: String,
    /// The instruction's name and state space, such as `ld.shared` or `mbarrier.try_wait`; in
    /// machine code its name alone, such as `LDS`.
    pub opcode: String,
    /// The inline chain, innermost first. Empty for PTX with no line information.
    pub frames: Vec<Frame>,
    /// How many earlier sites of the function have the same opcode and frames.
    pub ordinal: u32,
    /// The chain as the compiler gives it, where inline assembly has made that another. A coredump has
    /// these lines, and so has a site that was stored without this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compiled_frames: Option<Vec<Frame>>,
    /// Of the instruction in its kernel, if that came as machine code. Each copy is then a site of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offset: Option<u32>,
    /// Its kernel is a closed one, which is stalled through NVIDIA's Sanitizer API.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_closed: bool,
}

impl Site {
    pub fn own_frame(&self) -> Option<&Frame> {
        Frame::own(&self.frames)
    }

    /// The line in the function's own body, where a reproducer puts the stall.
    pub fn outermost(&self) -> Option<&Frame> {
        without_launcher(&self.frames).last()
    }

    /// The site as the compiler's own line information names it.
    pub fn as_compiled(&self) -> Cow<'_, Site> {
        if self.compiled_frames.is_none() && (self.ordinal == 0 || self.frames.is_empty()) {
            return Cow::Borrowed(self);
        }
        let mut site = Site { ordinal: 0, ..self.clone() };
        site.frames = site.compiled_frames.take().unwrap_or(site.frames);
        Cow::Owned(site)
    }

    /// Whether both are one instruction by the compiler's lines, whatever else they are called.
    pub fn is_compiled_as(&self, other: &Site) -> bool {
        self.opcode == other.opcode
            && !self.frames.is_empty()
            && self.as_compiled().has_chain_of(&other.as_compiled(), false)
    }

    fn has_chain_of(&self, other: &Site, tells_repeats_apart: bool) -> bool {
        other.frames.len() == self.frames.len()
            && other.ordinal == self.ordinal
            && (self.frames.iter().zip(&other.frames)).all(|(a, b)| {
                a.is_same_line(b) && (!tells_repeats_apart || a.library || a.nth == b.nth)
            })
    }

    /// A fused wait that is not on an mbarrier polls memory.
    pub fn is_on_an_mbarrier(&self) -> bool {
        self.opcode.starts_with("mbarrier")
    }

    /// Finds this site among those of another build. Lines may have moved, and if the code around
    /// it changed, the one site left with the same opcode and own line is taken.
    pub fn find_in<'a>(&self, sites: impl Iterator<Item = &'a Site> + Clone) -> Option<usize> {
        let same_own_line = |a: &Site, b: &Site| {
            a.own_frame().zip(b.own_frame()).is_some_and(|(a, b)| a.is_same_line(b))
        };
        let rules: [fn(&Site, &Site) -> bool; 4] = [
            |a, b| a == b,
            |a, b| a.has_chain_of(b, true),
            |a, b| a.has_chain_of(b, false),
            same_own_line,
        ];
        let only = |is_it: &dyn Fn(&Site) -> bool| {
            let mut matches = sites.clone().enumerate().filter(|(_, other)| {
                other.opcode == self.opcode && other.function == self.function && is_it(other)
            });
            let (index, _) = matches.next()?;
            matches.next().is_none().then_some(index)
        };
        let compiled = self.as_compiled();
        let by_rule = rules.into_iter().find_map(|rule| {
            only(&|other| rule(self, other))
                .or_else(|| only(&|other| rule(&compiled, &other.as_compiled())))
        });
        // The compiler's lines may make one site of several, and then any of those is a part of it.
        let is_part = |other: &Site| *other.as_compiled() == *compiled;
        by_rule.or_else(|| sites.clone().position(is_part))
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.file.rsplit('/').next().unwrap_or(&self.file);
        write!(f, "{name}:{}", self.line)
    }
}

impl Site {
    /// Where it is, for a site with no source line.
    pub fn place_in_function(&self) -> String {
        match self.offset {
            Some(offset) => format!("offset {offset:#x} of {}", short_name(&self.function)),
            None => format!("#{} in {}", self.ordinal, self.function),
        }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.own_frame(), self.outermost()) {
            (Some(own), Some(outer)) if own != outer => {
                write!(f, "{} at {own} (from {outer})", self.opcode)
            }
            (Some(own), _) => write!(f, "{} at {own}", self.opcode),
            _ if self.offset.is_some() => {
                write!(f, "{} at {}", self.opcode, self.place_in_function())
            }
            _ => write!(f, "{} {}", self.opcode, self.place_in_function()),
        }
    }
}

#[cfg(test)]
impl Site {
    /// A site on one line of `kernel.cu`.
    pub fn example(opcode: &str, line: u32, text: &str) -> Site {
        let frame =
            Frame { file: "kernel.cu".into(), line, text: text.into(), nth: 0, library: false };
        let (function, opcode) = ("kernel".into(), opcode.into());
        Site {
            function,
            opcode,
            frames: vec![frame],
            ordinal: 0,
            compiled_frames: None,
            offset: None,
            is_closed: false,
        }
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
    fn a_librarys_own_kernel_is_shown_where_it_uses_its_primitives() {
        let shown = |chain: &[(&str, &str)]| {
            let frame = |(line, &(file, text)): (u32, &(&str, &str))| {
                let file = format!("/include/{file}");
                Frame { file, line, text: text.into(), nth: 0, library: true }
            };
            let frames = (1..).zip(chain).map(frame).collect();
            Site { frames, ..Site::example("wait", 0, "") }.to_string()
        };
        let cutlass = [
            ("cutlass/arch/barrier.h", "ClusterBarrier::wait(barrier, phase);"),
            ("cutlass/pipeline/pipeline.hpp", "full[stage].wait(phase);"),
            ("cutlass/gemm/collective/mma.hpp", "pipeline.consumer_wait(state);"),
            ("cutlass/gemm/kernel/gemm.hpp", "mainloop.mma(pipeline);"),
            ("cutlass/device_kernel.h", "op(params, smem);"),
        ];
        assert_eq!(shown(&cutlass), "wait at mma.hpp:3 (from gemm.hpp:4)");
        let wrapped = [("sort.cuh", "asm volatile(\"ld;\");"), ("sort.cuh", "while (!load(p));")];
        assert_eq!(shown(&wrapped), "wait at sort.cuh:2");
    }

    #[test]
    fn a_site_is_found_after_lines_move() {
        let rebuilt = [barrier(20, 0), barrier(31, 1)];
        assert_eq!(barrier(20, 1).find_in(rebuilt.iter()), Some(1));
    }

    #[test]
    fn a_site_is_found_after_a_line_like_its_own_is_deleted() {
        assert_eq!(barrier(30, 1).find_in([barrier(29, 0)].iter()), Some(0));
    }

    #[test]
    fn a_site_whose_line_is_gone_is_not_guessed() {
        let rebuilt = [Site::example("bar.sync", 20, "named_barrier(1);")];
        assert_eq!(barrier(20, 0).find_in(rebuilt.iter()), None);
        assert_eq!(barrier(40, 2).find_in([barrier(5, 0), barrier(9, 1)].iter()), None);
    }
}
