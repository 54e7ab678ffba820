//! What the shim says from inside a user's process, and what it is answered. An answer starts with its
//! length in bytes.

use std::io::{self, Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytemuck::Pod;

use super::shared::{shared_enum, shared_struct};

pub const HEARTBEAT: Duration = Duration::from_millis(20);
/// The slots that are renewed at a time.
pub const BANK: u32 = 256;
/// A mailbox is sent in pieces of this size, as they change. A kernel that is not rewritten has one.
pub const MAIL_PIECE_BYTES: usize = 256;
const MAX_MESSAGE_BYTES: u32 = 1 << 30;

shared_enum! {
    MessageKind {
        Hello = 1,
        Kernel = 2,
        Refill = 3,
        Mail = 4,
        Heartbeat = 5,
        Fault = 6,
        Unarmed = 7,
        Trace = 8,
        Time = 9,
    }
}

shared_struct! {
    MessageHead {
        kind: u32,
        /// A process numbers its kernels in the order in which it introduces them.
        kernel: u32,
        bytes: u32,
    }
}

shared_struct! {
    Settings {
        /// The host waits up to this long before each launch.
        gap_us: u32,
    }
}

shared_struct! {
    Shape {
        grid: [u32; 3],
        block: [u32; 3],
    }
}

shared_struct! {
    /// The kernel's name follows, and then each table after its size.
    IntroductionHead {
        uuid: [u8; 16],
        shape: Shape,
        error: u32,
    }
}

shared_enum! {
    LaunchTiming {
        Untimed = 0,
        /// Between marks, with the host waiting.
        TimedAlone = 1,
        /// Between events, with no wait.
        TimedInPassing = 2,
    }
}

shared_enum! {
    CoRunnerKind {
        NoCoRunner = 0,
        TakesSms = 1,
        TakesDram = 2,
        TakesL2 = 3,
    }
}

shared_struct! {
    /// The answer to a new kernel. The slots of a rewritten one follow.
    Orders {
        /// Those that are stalled, recorded or timed.
        first_launch: u32,
        launches: u32,
        slot_bytes: u32,
        trace_bytes: u32,
        /// A [`LaunchTiming`].
        timing: u32,
        /// A [`CoRunnerKind`].
        co_runner: u32,
        co_runner_warps: u32,
        /// Not 0 if it has no table, and is stalled through the [Sanitizer API](super::sanitizer).
        is_closed: u32,
    }
}

shared_struct! {
    /// What the host has done so far.
    Activity {
        launches: u32,
        calls_returned: u32,
        launches_since_sync: u32,
        /// Not 0 while a thread is inside a call that waits for the GPU, or polls it.
        waits_for_gpu: u32,
    }
}

shared_struct! {
    LaunchTime {
        ns: u64,
        /// Those that a co-runner read meanwhile.
        bytes: u64,
    }
}

pub enum Message {
    /// The process's id. The answer is [`Settings`].
    Hello(u32),
    /// The answer is [`Orders`].
    Kernel(Introduction),
    /// The answer is the slots of a bank, from this launch on.
    Refill {
        kernel: usize,
        first: u32,
    },
    /// A piece of a mailbox that has changed.
    Mail {
        kernel: usize,
        offset: usize,
        words: Box<[u32; MAIL_PIECE_BYTES / 4]>,
    },
    Heartbeat(Activity),
    /// The driver's error.
    Fault(u32),
    /// The driver's error when the kernel was given its slots.
    Unarmed {
        kernel: usize,
        error: u32,
    },
    /// The memory of its tracks.
    Trace {
        kernel: usize,
        tracks: Vec<u8>,
    },
    Time {
        kernel: usize,
        time: LaunchTime,
    },
}

pub struct Introduction {
    pub gpu: String,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// The driver's, when it was asked for the kernel's name and tables.
    pub error: u32,
    pub symbol: String,
    /// Its own, and then those of the functions that it calls.
    pub tables: Vec<Vec<u8>>,
}

pub fn read<T: Pod>(from: &mut impl Read) -> io::Result<T> {
    let mut value = T::zeroed();
    from.read_exact(bytemuck::bytes_of_mut(&mut value))?;
    Ok(value)
}

/// `None` once the process has gone.
pub fn receive(socket: &mut impl Read) -> Result<Option<Message>> {
    let Ok(MessageHead { kind, kernel, bytes }) = read(socket) else { return Ok(None) };
    ensure!(bytes <= MAX_MESSAGE_BYTES, "a message of {bytes} bytes");
    let mut payload = vec![0; bytes as usize];
    if socket.read_exact(&mut payload).is_err() {
        return Ok(None);
    }
    let (kernel, rest) = (kernel as usize, &mut payload.as_slice());
    Ok(Some(match kind.try_into().map_err(|kind| anyhow!("a message of kind {kind}"))? {
        MessageKind::Hello => Message::Hello(read(rest)?),
        MessageKind::Kernel => Message::Kernel(introduction(rest)?),
        MessageKind::Refill => Message::Refill { kernel, first: read(rest)? },
        MessageKind::Mail => {
            let offset = read::<u32>(rest)? as usize / 4;
            Message::Mail { kernel, offset, words: Box::new(read(rest)?) }
        }
        MessageKind::Heartbeat => Message::Heartbeat(read(rest)?),
        MessageKind::Fault => Message::Fault(read(rest)?),
        MessageKind::Unarmed => Message::Unarmed { kernel, error: read(rest)? },
        MessageKind::Trace => Message::Trace { kernel, tracks: payload },
        MessageKind::Time => Message::Time { kernel, time: read(rest)? },
    }))
}

pub fn introduction(rest: &mut &[u8]) -> Result<Introduction> {
    let IntroductionHead { uuid, shape: Shape { grid, block }, error } = read(rest)?;
    let symbol = std::ffi::CStr::from_bytes_until_nul(rest)?;
    *rest = &rest[symbol.count_bytes() + 1..];
    let mut tables = Vec::new();
    while !rest.is_empty() {
        let length: u32 = read(rest)?;
        tables.push(rest.split_off(..length as usize).context("a table is cut short")?.into());
    }
    let (gpu, symbol) = (crate::device::gpu_uuid(uuid), symbol.to_string_lossy().into());
    Ok(Introduction { gpu, grid, block, error, symbol, tables })
}

/// If the process has gone, the next [`receive`] says so.
pub fn answer<T: Pod>(socket: &mut impl Write, values: &[T]) {
    let bytes: &[u8] = bytemuck::cast_slice(values);
    let _ = socket.write_all(&[&(bytes.len() as u32).to_le_bytes(), bytes].concat());
}
