//! The requests that a capture makes of the shim, whose launching thread waits meanwhile.

use std::io::{Read, Write};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytemuck::bytes_of;

use crate::abi::capturing::{MemoryKind, OfferedLaunch, Request, RequestKind, Response};
use crate::abi::wire::{self, Introduction};
use crate::capture::{CapturedLaunch, Parameter};
use crate::rewrite::sass::fatbin::MAX_CUBIN_BYTES;

const NOT_READY: u32 = 600;
/// The driver allows a kernel 32 KiB in all.
const MAX_PARAMETER_BYTES: u32 = 1 << 15;

/// A process's memory, as far as following pointers needs it.
pub trait DeviceView {
    /// The allocation that holds this address. One of foreign memory has no range.
    fn locate(&mut self, address: u64) -> Result<Option<(Range<u64>, MemoryKind)>>;

    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<()>;
}

pub struct Remote<S>(pub S);

pub struct Offer {
    pub head: OfferedLaunch,
    pub kernel: Introduction,
    pub launch: CapturedLaunch,
}

impl<S: Read + Write> Remote<S> {
    pub fn offer(&mut self) -> Result<Offer> {
        let head: OfferedLaunch = wire::read(&mut self.0)?;
        let kernel =
            wire::introduction(&mut self.bytes(head.introduction_bytes.into())?.as_slice())?;
        let parameter = |_| {
            let bytes: u32 = wire::read(&mut self.0)?;
            ensure!(bytes <= MAX_PARAMETER_BYTES, "it has a parameter of {bytes} bytes");
            self.bytes(bytes.into()).map(Parameter)
        };
        let launch = CapturedLaunch {
            parameters: (0..head.parameters).map(parameter).collect::<Result<_>>()?,
            kernel: kernel.symbol.clone(),
            grid: head.shape.grid,
            block: head.shape.block,
            shared_bytes: head.shared_bytes,
            cluster: head.cluster.map(|side| side.max(1)),
            cooperative: head.cooperative != 0,
            dependent: head.dependent != 0,
        };
        Ok(Offer { head, kernel, launch })
    }

    fn bytes(&mut self, count: u64) -> Result<Vec<u8>> {
        ensure!(count <= MAX_CUBIN_BYTES, "its module is larger than the limit of 1 GiB");
        let mut bytes = vec![0; count as usize];
        self.0.read_exact(&mut bytes).context(ENDED)?;
        Ok(bytes)
    }

    fn ask(
        &mut self,
        kind: RequestKind,
        address: u64,
        bytes: usize,
        text: &str,
    ) -> Result<Response> {
        let request = Request { address, bytes: bytes as u32, kind: kind as u32 };
        self.0.write_all(&[bytes_of(&request), text.as_bytes()].concat()).context(ENDED)?;
        wire::read(&mut self.0).context(ENDED)
    }

    /// It is empty if the shim has none.
    pub fn module(&mut self, kind: RequestKind) -> Result<Vec<u8>> {
        let Response { bytes, .. } = self.ask(kind, 0, 0, "")?;
        self.bytes(bytes)
    }

    pub fn variable(&mut self, name: &str) -> Result<Option<Range<u64>>> {
        let found = self.ask(RequestKind::FindVariable, 0, name.len(), name)?;
        Ok((found.error == 0).then(|| found.address..found.address + found.bytes))
    }

    /// Returns whether the launch's stream has become idle in time.
    pub fn drain(&mut self, limit: Duration) -> Result<bool> {
        match self.ask(RequestKind::Drain, 0, limit.as_millis() as usize, "")?.error {
            NOT_READY => Ok(false),
            error => refused("wait for it", error).map(|()| true),
        }
    }

    pub fn launch(&mut self) -> Result<()> {
        refused("launch it", self.ask(RequestKind::MakeLaunch, 0, 0, "")?.error)
    }
}

const ENDED: &str = "the program ended while it was captured";

fn refused(what: &str, error: u32) -> Result<()> {
    ensure!(error == 0, "the driver would not {what} (error {error})");
    Ok(())
}

impl<S: Read + Write> DeviceView for Remote<S> {
    fn locate(&mut self, address: u64) -> Result<Option<(Range<u64>, MemoryKind)>> {
        let Response { address, bytes, error, memory } =
            self.ask(RequestKind::Locate, address, 0, "")?;
        let kind = memory.try_into().map_err(|kind| anyhow!("memory of kind {kind}"))?;
        Ok((error == 0).then(|| (address..address + bytes, kind)))
    }

    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let Response { error, .. } = self.ask(RequestKind::ReadMemory, address, bytes.len(), "")?;
        refused("read its memory", error)?;
        self.0.read_exact(bytes).context(ENDED)
    }
}
