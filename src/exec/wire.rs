//! What the driver's stand-in says from inside a user's process. `standin/supervisor.c` is the other
//! side. A message is its kind, a kernel's number and its length, and an answer is its length.

use std::io::{self, Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::ptx::abi::{PLANS, PROGRAM_MAILBOX_BYTES, STATE_BYTES};
use crate::verdict::Fault;

pub const PULSE: Duration = Duration::from_millis(20);
/// The slots that are renewed at a time.
pub const BANK: u32 = 256;
const MAX_MESSAGE_BYTES: u32 = 1 << 30;

pub enum Message {
    /// The process's id. The answer is [`settings`].
    Hello(u32),
    /// The answer is `struct orders` of `standin/kernel.h`, and the slots if it is rewritten.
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
        words: Vec<u32>,
    },
    Pulse(Activity),
    /// The name of a device fault.
    Fault(String),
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
    /// Of one launch, with the bytes that a co-runner read meanwhile.
    Time {
        kernel: usize,
        ns: u64,
        bytes: u64,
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    pub launches: u32,
    pub calls_returned: u32,
    pub launches_since_sync: u32,
    /// A thread is inside a call that waits for the GPU, or polls it.
    pub waits_for_gpu: bool,
}

fn words<const N: usize>(from: &mut impl Read) -> io::Result<[u32; N]> {
    let mut words = [[0; 4]; N];
    from.read_exact(words.as_flattened_mut())?;
    Ok(words.map(u32::from_ne_bytes))
}

/// `None` once the process has gone.
pub fn receive(line: &mut impl Read) -> Result<Option<Message>> {
    let Ok([kind, kernel, length]) = words(line) else { return Ok(None) };
    ensure!(length <= MAX_MESSAGE_BYTES, "a message of {length} bytes");
    let mut payload = vec![0; length as usize];
    if line.read_exact(&mut payload).is_err() {
        return Ok(None);
    }
    let (kernel, rest) = (kernel as usize, &mut payload.as_slice());
    Ok(Some(match kind {
        1 => Message::Hello(words::<1>(rest)?[0]),
        2 => Message::Kernel(introduction(rest)?),
        3 => Message::Refill { kernel, first: words::<1>(rest)?[0] },
        4 => {
            let offset = words::<1>(rest)?[0] as usize / 4;
            let words = rest.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word)).collect();
            Message::Mail { kernel, offset, words }
        }
        5 => {
            let [launches, calls_returned, launches_since_sync, waits] = words(rest)?;
            Message::Pulse(Activity {
                launches,
                calls_returned,
                launches_since_sync,
                waits_for_gpu: waits != 0,
            })
        }
        6 => {
            let [error] = words(rest)?;
            Message::Fault(Fault::of(error, None).context("an error that is no fault")?.error)
        }
        7 => Message::Unarmed { kernel, error: words::<1>(rest)?[0] },
        8 => Message::Trace { kernel, tracks: payload },
        9 => {
            let [ns, ns_high, bytes, bytes_high] = words(rest)?.map(u64::from);
            Message::Time { kernel, ns: ns | ns_high << 32, bytes: bytes | bytes_high << 32 }
        }
        _ => bail!("a message of kind {kind}"),
    }))
}

fn introduction(rest: &mut &[u8]) -> Result<Introduction> {
    let mut uuid = [0; 16];
    rest.read_exact(&mut uuid)?;
    let (grid, block, [error]) = (words(rest)?, words(rest)?, words(rest)?);
    let symbol = std::ffi::CStr::from_bytes_until_nul(rest)?;
    *rest = &rest[symbol.count_bytes() + 1..];
    let mut tables = Vec::new();
    while !rest.is_empty() {
        let [length] = words(rest)?;
        tables.push(rest.split_off(..length as usize).context("a table is cut short")?.into());
    }
    let (gpu, symbol) = (crate::device::gpu_uuid(uuid), symbol.to_string_lossy().into());
    Ok(Introduction { gpu, grid, block, error, symbol, tables })
}

/// `struct settings` of `standin/standin.h`, and then the driver's errors that are faults.
pub fn settings(gap_us: u32) -> Vec<u32> {
    let sizes = [PROGRAM_MAILBOX_BYTES, STATE_BYTES, PLANS].map(|size| size as u32);
    [&[gap_us, PULSE.as_micros() as u32][..], &sizes, &[BANK], &Vec::from_iter(Fault::codes())]
        .concat()
}

/// If the process has gone, the next [`receive`] says so.
pub fn answer(line: &mut impl Write, words: &[u32]) {
    let all = std::iter::once(4 * words.len() as u32).chain(words.iter().copied());
    let _ = line.write_all(&all.flat_map(u32::to_ne_bytes).collect::<Vec<u8>>());
}
