//! A user's own command, as a finding of `stressd exec` stores it.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// It runs in the environment of whoever replays it: variables can hold secrets, and are not stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// The program and its arguments. No shell reads them.
    pub command: Vec<String>,
    pub folder: String,
    pub same_output: bool,
    pub force_waits: bool,
    pub timeout: Option<Duration>,
    /// The kernel that its stalls are in, or else the one that failed.
    pub kernel: Option<ProgramKernel>,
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
