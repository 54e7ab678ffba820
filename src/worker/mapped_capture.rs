//! A capture's memory on the GPU, at its old addresses, with a table of its pages.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use bytemuck::{Pod, Zeroable, cast_slice};

use super::driver::{DeviceMemory, DriverModule, Stream};
use super::mapping::Mapping;
use crate::capture::{Blob, Capture, PAGE_BYTES, RegionPlace};
use crate::capture_store::CaptureStore;
use crate::case::Invalid;
use crate::recipe::CapturedMemory;

/// Mirrors `Page` in `harness.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Page {
    own: u64,
    before: u64,
    after: u64,
    words: u32,
    region: u32,
    first_word: u32,
    padding: u32,
}

pub struct MappedCapture {
    pub id: String,
    pub capture: Capture,
    _mappings: Vec<Mapping>,
    /// Each distinct page once.
    _kept: DeviceMemory,
    /// Those that the program's launch changed come first. The addresses of variables are still 0.
    pub(super) pages: Vec<Page>,
    pub written: u32,
    constants: Vec<(String, Vec<u8>)>,
    pub table: DeviceMemory,
    /// The addresses of the variables that `table` was made for.
    bound_to: Option<Vec<u64>>,
}

impl MappedCapture {
    pub fn load(memory: &CapturedMemory, stream: Stream) -> Result<MappedCapture> {
        let store = CaptureStore(memory.store.clone());
        let capture = store.read(&memory.id)?;
        let (reserved, backed) = capture.mappings();
        let map = |span: Range<u64>| {
            Mapping::at(span.clone(), backed.iter().filter(|it| span.contains(&it.start)), stream)
        };
        let mappings = reserved.into_iter().map(map).collect::<Result<_>>()?;

        let (mut pages, mut constants, mut offsets) = (Vec::new(), Vec::new(), HashMap::new());
        let mut offset_of = |blob: Blob| {
            let next = offsets.len() as u64 * PAGE_BYTES;
            *offsets.entry(blob).or_insert(next)
        };
        for (number, region) in (0..).zip(&capture.regions) {
            if let RegionPlace::Constant(name) = &region.place {
                let parts = region.before.iter().map(|&blob| store.blob(blob));
                constants.push((name.clone(), parts.collect::<Result<Vec<_>, _>>()?.concat()));
                continue;
            }
            for (page, &before) in (0..).zip(&region.before) {
                let first_byte = u64::from(page) * PAGE_BYTES;
                pages.push(Page {
                    own: region.addresses().map_or(0, |it| it.start + first_byte),
                    before: offset_of(before),
                    after: offset_of(region.page_after(page)),
                    words: region.page_bytes(page).div_ceil(4) as u32,
                    region: number,
                    first_word: (first_byte / 4) as u32,
                    padding: 0,
                });
            }
        }
        let is_written = |page: &Page| {
            let number = (4 * u64::from(page.first_word) / PAGE_BYTES) as u32;
            capture.regions[page.region as usize].after.contains_key(&number)
        };
        pages.sort_by_key(|page| !is_written(page));
        let written = pages.partition_point(is_written) as u32;

        let (mut kept, mut table) = <(DeviceMemory, DeviceMemory)>::default();
        kept.reserve(offsets.len() as u64 * PAGE_BYTES)?;
        table.reserve(size_of_val(&*pages) as u64)?;
        for (blob, offset) in offsets {
            let mut content = store.blob(blob)?;
            Invalid::unless(
                content.len() as u64 <= PAGE_BYTES,
                "it is damaged: a page is too long",
            )?;
            content.resize(content.len().next_multiple_of(4), 0);
            stream.upload(kept.address + offset, &content)?;
        }
        for page in &mut pages {
            (page.before, page.after) = (kept.address + page.before, kept.address + page.after);
        }
        let (id, _mappings, _kept, bound_to) = (memory.id.clone(), mappings, kept, None);
        Ok(MappedCapture {
            id,
            capture,
            _mappings,
            _kept,
            pages,
            written,
            constants,
            table,
            bound_to,
        })
    }

    /// Each build of a module has its own variables.
    pub fn bind(&mut self, module: &mut DriverModule, stream: Stream) -> Result<()> {
        let mut address_of = |name: &str, bytes: u64| {
            let found = module.sized_variable(name).ok().filter(|(_, size)| *size == bytes);
            let missing =
                || Invalid(format!("its module has no variable `{name}` of {bytes} bytes"));
            found.map(|(address, _)| address).ok_or_else(missing)
        };
        for (name, content) in &self.constants {
            stream.upload(address_of(name, content.len() as u64)?, content)?;
        }
        let starts = self.capture.regions.iter().map(|region| match &region.place {
            RegionPlace::Variable(name) => address_of(name, region.bytes),
            _ => Ok(0),
        });
        let starts: Vec<u64> = starts.collect::<Result<_, _>>()?;
        if self.bound_to.as_ref() != Some(&starts) && !self.pages.is_empty() {
            let bound = |page: &Page| match page.own {
                0 => Page {
                    own: starts[page.region as usize] + 4 * u64::from(page.first_word),
                    ..*page
                },
                _ => *page,
            };
            stream.upload(
                self.table.address,
                cast_slice(&Vec::from_iter(self.pages.iter().map(bound))),
            )?;
            self.bound_to = Some(starts);
        }
        Ok(())
    }
}
