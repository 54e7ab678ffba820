//! What stressd puts into a command's environment, in parts that can be left out one by one.

use std::ffi::OsString;
use std::fmt;

pub type Variables = Vec<(&'static str, OsString)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// The library in front of the driver. Without it nothing is stalled or watched.
    Shim,
    /// The ptxas that Triton is given, and the caches of Triton and Inductor.
    Triton,
    /// The preloaded library that sees what NVRTC compiles, and the caches of NVRTC's users.
    Nvrtc,
    Coredumps,
}

impl Part {
    pub const ALL: [Part; 4] = [Part::Shim, Part::Triton, Part::Nvrtc, Part::Coredumps];
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Part::Shim => "its libcuda.so.1, which it puts in front of the driver",
            Part::Triton => "its ptxas and its compile caches for Triton",
            Part::Nvrtc => "the library that it preloads to see what NVRTC compiles",
            Part::Coredumps => "the driver's coredumps, which it switches on",
        })
    }
}
