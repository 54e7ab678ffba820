//! A user's own command, as a finding of `stressd exec` stores it.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Builds;

/// It runs in the environment of whoever replays it: variables can hold secrets, and are not stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// The program and its arguments. No shell reads them.
    pub command: Vec<String>,
    pub folder: String,
    pub same_output: bool,
    /// The share by which a decimal of that output may differ. Release 0.1.0 stored none, and allowed none.
    #[serde(default)]
    pub tolerance: Option<f64>,
    /// A line of output with a match for this pattern is a failure.
    #[serde(default)]
    pub fail_on: Option<String>,
    pub force_waits: bool,
    pub timeout: Option<Duration>,
    /// The kernel that its stalls are in, or else the one that failed.
    pub kernel: Option<ProgramKernel>,
    /// Those that it failed with. The exceptions are modules that fail by themselves in another build.
    #[serde(default)]
    pub builds: Builds,
    #[serde(default)]
    pub without: BTreeSet<Part>,
    /// Modules that come as machine code are patched. Release 0.1.0 patched none.
    #[serde(default)]
    pub patches: bool,
    /// The kernels of NVIDIA's closed libraries are stalled too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stalls_libraries: bool,
    /// The id of the one test that pytest runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub test: Option<String>,
}

/// A part of what stressd puts into a command's environment. One that breaks the command is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    /// The library in front of the driver. Without it nothing is stalled or watched.
    Shim,
    /// The ptxas that Triton is given, and the caches of Triton and Inductor.
    Triton,
    /// The preloaded library that sees what NVRTC compiles, and the caches of NVRTC's users.
    Nvrtc,
    Coredumps,
    /// The plugin that a command which is pytest gets.
    Pytest,
}

impl Part {
    pub const ALL: [Part; 5] =
        [Part::Shim, Part::Triton, Part::Nvrtc, Part::Coredumps, Part::Pytest];

    /// What a hunt lacks without it.
    pub fn loss(self) -> &'static str {
        match self {
            Part::Shim => "Nothing is stalled or watched",
            Part::Triton => "Triton's kernels are not stalled",
            Part::Nvrtc => "The cubins that NVRTC compiles are not stalled",
            Part::Coredumps => "Findings have no coredump",
            Part::Pytest => "Findings name no test",
        }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Part::Shim => "its libcuda.so.1, which it puts in front of the driver",
            Part::Triton => "its ptxas and its compile caches for Triton",
            Part::Nvrtc => "the library that it preloads to see what NVRTC compiles",
            Part::Coredumps => "the driver's coredumps, which it switches on",
            Part::Pytest => "its plugin for pytest",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProgramKernel {
    pub symbol: String,
    /// A hash of its sites that stays the same when lines only move.
    pub code: String,
    /// Of its first launch.
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// Its stall must come after the start of its source line, and did not fail before that line.
    pub stalls_inside_a_line: bool,
}

impl Program {
    /// The `workload` of its cases.
    pub const WORKLOAD: &str = "exec";
}

/// As it could be typed into a shell.
impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self.command.iter().map(String::as_str);
        f.write_str(&shlex::try_join(words).unwrap_or_else(|_| format!("{:?}", self.command)))
    }
}
