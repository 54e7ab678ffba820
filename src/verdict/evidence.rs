//! What NVML, the driver and cuda-gdb say about a failure.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Any part may be absent; `missing` then says which and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Evidence {
    pub nvml: Option<NvmlTrace>,
    pub xids: Vec<u64>,
    pub triage: Option<Triage>,
    /// The last moments of one CTA that hung.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeline: Option<crate::trace::Trace>,
    pub missing: Vec<String>,
    /// The one of those that reading the coredump takes away.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why_dump_is_unread: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NvmlTrace {
    /// `ms` counts from the last progress, so the samples before the hang are negative.
    pub samples: Vec<NvmlSample>,
    pub verdict: NvmlVerdict,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NvmlSample {
    pub ms: i64,
    /// Percent of the time that a kernel ran.
    pub gpu: Option<u32>,
    /// Percent of the time that device memory was read or written.
    pub memory: Option<u32>,
    pub power_w: Option<u32>,
    pub sm_mhz: Option<u32>,
    pub gpm: Option<Gpm>,
}

/// How busy the arithmetic pipes were, in percent. Hopper and newer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpm {
    pub fp32: f32,
    pub integer: f32,
    pub tensor: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NvmlVerdict {
    /// A kernel runs all the time, with no memory traffic and no sign of arithmetic.
    HangSignature,
    /// The GPU is doing real work.
    Working,
    Idle,
    /// Too few samples, or no utilisation (as under MIG).
    Unknown,
}

/// What cuda-gdb read from a device coredump.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Triage {
    /// As cuda-gdb printed it; none for a dump that was asked for.
    pub exception: Option<String>,
    /// In the kernel's own file, if the instruction came from a header's wrapper.
    pub exception_at: Option<SourceLine>,
    /// That instruction. Its warp has run on since, and stands at another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub raised_by: Option<String>,
    pub kernel: Option<String>,
    pub grid: Option<[u32; 3]>,
    pub block: Option<[u32; 3]>,
    /// The resident warps by the place where they stand, the largest group first.
    pub groups: Vec<WarpGroup>,
    /// What cuda-gdb could not tell, and why.
    pub missing: Vec<String>,
}

impl Triage {
    /// A cuda-gdb that is too old for the dump cannot tell whether there was one.
    pub const UNKNOWN_EXCEPTION: &str = "unknown";

    pub fn shows_an_exception(&self) -> bool {
        self.exception.as_ref().is_some_and(|it| it != Self::UNKNOWN_EXCEPTION)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WarpGroup {
    /// The inline chain, innermost first. Empty with no line information.
    pub at: Vec<SourceLine>,
    /// The SASS at the program counter, or the barrier just before it that the warps wait at.
    pub instruction: Option<String>,
    pub count: u32,
    /// The first few of them.
    pub warps: Vec<WarpId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceLine {
    /// The file's name without its folder.
    pub file: String,
    pub line: u32,
    /// Of its inline chain, it is the line that the kernel's author would look at. None is marked
    /// where the paths do not tell a user's files from a library's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub own: bool,
    /// Of that line, where its file was at hand.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WarpId {
    pub cta: [u32; 3],
    pub warp: u32,
}

impl fmt::Display for SourceLine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

impl fmt::Display for Triage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let read = self.kernel.is_some() || self.exception.is_some();
        let absent = if read && self.exception_at.is_none() { "none" } else { "unknown" };
        write!(f, "Exception: {}", self.exception.as_deref().unwrap_or(absent))?;
        if let Some(at) = &self.exception_at {
            write!(f, ", at {at}")?;
        }
        self.raised_by.iter().try_for_each(|sass| write!(f, "\nRaised by: {sass}"))?;
        write!(f, "\nKernel:    {}", self.kernel.as_deref().unwrap_or("unknown"))?;
        if let (Some(grid), Some(block)) = (self.grid, self.block) {
            write!(f, ", grid {}, block {}", coordinates(grid), coordinates(block))?;
        }
        writeln!(f)?;
        for missing in &self.missing {
            writeln!(f, "Missing:   {missing}")?;
        }
        self.groups.iter().try_for_each(|group| write!(f, "\n{group}"))
    }
}

impl fmt::Display for WarpGroup {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let warps = |count: usize| if count == 1 { "warp" } else { "warps" };
        let mut chain = self.at.iter().rev();
        let place = chain.next().map_or("an unknown line".into(), SourceLine::to_string);
        writeln!(f, "{} {} at {place}", self.count, warps(self.count as usize))?;
        chain.try_for_each(|line| writeln!(f, "    in {line}"))?;
        let mut with_text = self.at.iter().filter(|line| !line.text.is_empty());
        with_text.try_for_each(|line| writeln!(f, "    {line}:  {}", line.text))?;
        if let Some(instruction) = &self.instruction {
            writeln!(f, "    {instruction}")?;
        }
        let by_cta = self.warps.chunk_by(|a, b| a.cta == b.cta).map(|ids| {
            let numbers: Vec<String> = ids.iter().map(|id| id.warp.to_string()).collect();
            format!("CTA {} {} {}", coordinates(ids[0].cta), warps(ids.len()), numbers.join(", "))
        });
        let unnamed = (self.count as usize).saturating_sub(self.warps.len());
        let more = (unnamed > 0).then(|| format!("and {unnamed} more"));
        writeln!(f, "    {}", by_cta.chain(more).collect::<Vec<_>>().join("; "))
    }
}

fn coordinates([x, y, z]: [u32; 3]) -> String {
    format!("({x},{y},{z})")
}
