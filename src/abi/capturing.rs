//! What the shim and stressd say to each other around a launch that may be captured. Each such launch
//! has a connection of its own: the shim describes the launch, and then obeys until that is closed.

use super::shared::{shared_enum, shared_struct};
use super::wire::Shape;

pub const VARIABLE: &str = "STRESSD_CAPTURE_SOCKET";
/// The most that one request may read.
pub const MAX_READ_BYTES: u32 = 4 << 20;

shared_struct! {
    /// The kernel's introduction follows, and then each parameter after its size.
    OfferedLaunch {
        stream: u64,
        process: u32,
        /// Among all launches of the process.
        number: u32,
        /// Among the modules that it has loaded. 0 if the shim has no image of it.
        module: u32,
        shape: Shape,
        shared_bytes: u32,
        cluster: [u32; 3],
        cooperative: u32,
        dependent: u32,
        /// The driver's, when it was asked for the parameters.
        error: u32,
        introduction_bytes: u32,
        parameters: u32,
    }
}

shared_enum! {
    RequestKind {
        /// The allocation that holds an address.
        Locate = 1,
        /// The module's variable, whose name follows the request.
        FindVariable = 2,
        /// Its bytes follow the response.
        ReadMemory = 3,
        /// The module as the program gave it, and as the driver got it. They follow the response.
        GetOriginal = 4,
        GetInstrumented = 5,
        /// Waits for the launch's stream, at most `bytes` milliseconds.
        Drain = 6,
        MakeLaunch = 7,
    }
}

shared_struct! {
    Request {
        address: u64,
        bytes: u32,
        /// A [`RequestKind`].
        kind: u32,
    }
}

shared_enum! {
    MemoryKind {
        OwnMemory = 0,
        /// One mapping of a range that may go on in the next, as in PyTorch's expandable segments.
        Mapping = 1,
        /// Of the host or of a peer, or managed.
        ForeignMemory = 2,
    }
}

shared_struct! {
    Response {
        address: u64,
        bytes: u64,
        /// The driver's.
        error: u32,
        /// A [`MemoryKind`].
        memory: u32,
    }
}
