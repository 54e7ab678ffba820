//! Reads fat binaries. Each holds the same module for several GPUs, as cubins and as PTX.

use std::borrow::Cow;

use bytemuck::{Pod, Zeroable};

use super::{SassError, read_at};

const MAGIC: u32 = 0xba55_ed50;
const PTX: u16 = 1;
const CUBIN: u16 = 2;
const LZ4: u64 = 0x2000;
const ZSTD: u64 = 0x8000;
/// It is built for `sm_90a` or the like, and runs on no later GPU.
const SPECIFIC: u64 = 0x10_0000;
pub const MAX_CUBIN_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FatbinHead {
    magic: u32,
    version: u16,
    head_bytes: u16,
    body_bytes: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct EntryHead {
    kind: u16,
    version: u16,
    head_bytes: u32,
    payload_bytes: u64,
    packed_bytes: u32,
    unused: [u32; 2],
    capability: u32,
    name: [u32; 2],
    flags: u64,
    unused_too: u64,
    unpacked_bytes: u64,
}

/// One cubin or PTX text of a fat binary, as it lies there.
#[derive(Clone, Copy)]
pub struct PackedImage<'a> {
    head: EntryHead,
    payload: &'a [u8],
}

pub fn is_fatbin(bytes: &[u8]) -> bool {
    bytes.starts_with(&MAGIC.to_le_bytes())
}

/// The images of each fat binary. A host program has them one after another, with zeros between.
pub fn fatbins(mut bytes: &[u8]) -> Result<Vec<Vec<PackedImage<'_>>>, SassError> {
    let mut all = Vec::new();
    while let Some(start) = bytes.iter().position(|&byte| byte != 0) {
        let head: FatbinHead = read_at(bytes, start as u64)?;
        if head.magic != MAGIC || usize::from(head.head_bytes) < size_of::<FatbinHead>() {
            return Err(SassError::Damaged);
        }
        let mut body;
        (body, bytes) = split(&bytes[start..], head.head_bytes.into(), head.body_bytes)?;
        let mut images = Vec::new();
        while !body.is_empty() {
            let (head, payload): (EntryHead, _);
            head = read_at(body, 0)?;
            if (head.head_bytes as usize) < size_of::<EntryHead>() {
                return Err(SassError::Damaged);
            }
            (payload, body) = split(body, head.head_bytes, head.payload_bytes)?;
            images
                .extend(matches!(head.kind, PTX | CUBIN).then_some(PackedImage { head, payload }));
        }
        all.push(images);
    }
    Ok(all)
}

/// The content that follows a head, and what follows that.
fn split(bytes: &[u8], head: u32, content: u64) -> Result<(&[u8], &[u8]), SassError> {
    let rest = bytes.get(head as usize..);
    rest.and_then(|rest| rest.split_at_checked(content as usize)).ok_or(SassError::Damaged)
}

/// The one that the driver takes for a GPU of this compute capability.
pub fn choose<'a>(images: &[PackedImage<'a>], capability: u32) -> Option<PackedImage<'a>> {
    let is_specific = |image: &PackedImage| image.head.flags & SPECIFIC != 0;
    let runs = |image: &&PackedImage| match is_specific(image) {
        true => image.capability() == capability,
        false if image.is_ptx() => image.capability() <= capability,
        false => image.capability() / 10 == capability / 10 && image.capability() <= capability,
    };
    images
        .iter()
        .filter(runs)
        .max_by_key(|it| (!it.is_ptx(), it.capability(), is_specific(it)))
        .copied()
}

/// What the driver takes of a module in any form.
pub fn image_for(module: Vec<u8>, capability: u32) -> Result<Vec<u8>, SassError> {
    if !is_fatbin(&module) {
        return Ok(module);
    }
    let image = choose(&fatbins(&module)?.concat(), capability).ok_or(SassError::Damaged)?;
    Ok(image.unpack()?.into())
}

impl<'a> PackedImage<'a> {
    pub fn is_ptx(&self) -> bool {
        self.head.kind == PTX
    }

    pub fn capability(&self) -> u32 {
        self.head.capability
    }

    pub fn unpack(&self) -> Result<Cow<'a, [u8]>, SassError> {
        let EntryHead { flags, packed_bytes, unpacked_bytes, .. } = self.head;
        if flags & (LZ4 | ZSTD) == 0 {
            return Ok(self.payload.into());
        } else if unpacked_bytes > MAX_CUBIN_BYTES {
            return Err(SassError::TooLarge);
        }
        let packed = self.payload.get(..packed_bytes as usize).ok_or(SassError::Damaged)?;
        let unpacked = match flags & ZSTD {
            0 => lz4_flex::block::decompress(packed, unpacked_bytes as usize).ok(),
            _ => zstd::bulk::decompress(packed, unpacked_bytes as usize).ok(),
        };
        let whole = unpacked.filter(|cubin| cubin.len() as u64 == unpacked_bytes);
        whole.map(Cow::Owned).ok_or(SassError::Damaged)
    }
}
