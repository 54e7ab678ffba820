//! The check against a capture: its memory lies at its old addresses, and each launch must leave in it
//! what the program's own launch did. What a launch wrote is restored before the next.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable, cast_slice};

use super::driver::{DeviceMemory, DriverModule, Stream, argument};
use super::harness::Harness;
use super::mapping::Mapping;
use crate::capture::{Blob, Capture, PAGE_BYTES, RegionPlace};
use crate::capture_store::CaptureStore;
use crate::case::Invalid;
use crate::recipe::{CapturedMemory, Launch};

const THREADS: u32 = 1024;

/// Mirrors `Page` in `harness.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Page {
    own: u64,
    before: u64,
    after: u64,
    words: u32,
    region: u32,
    first_word: u32,
    padding: u32,
}

pub struct MappedCapture {
    id: String,
    capture: Capture,
    _mappings: Vec<Mapping>,
    /// Each distinct page once.
    _kept: DeviceMemory,
    /// Those that the program's launch changed come first. The addresses of variables are still 0.
    pages: Vec<Page>,
    written: u32,
    constants: Vec<(String, Vec<u8>)>,
    table: DeviceMemory,
    /// The addresses of the variables that `table` was made for.
    bound_to: Option<Vec<u64>>,
}

impl MappedCapture {
    fn load(memory: &CapturedMemory, stream: Stream) -> Result<MappedCapture> {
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
    fn bind(&mut self, module: &mut DriverModule, stream: Stream) -> Result<()> {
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

impl Harness {
    /// Queues all that makes the memory what the program's launch found.
    pub fn restore_capture(
        &mut self,
        memory: &CapturedMemory,
        module: &mut DriverModule,
    ) -> Result<()> {
        // Two captures of one program share their addresses, so the last one goes first.
        let mapped = self.captured.take().filter(|mapped| mapped.id == memory.id);
        let mapped = mapped.map_or_else(|| MappedCapture::load(memory, self.stream), Ok)?;
        let mapped = self.captured.insert(mapped);
        mapped.bind(module, self.stream)?;
        let (table, pages) = (mapped.table.address, mapped.pages.len() as u32);
        if pages > 0 {
            let shape = Launch::new("restore_pages", [pages, 1, 1], THREADS, Vec::new());
            // SAFETY: this is the parameter of `restore_pages`.
            unsafe { self.launch(self.stream, &shape, &mut [argument(&table)]) }?;
        }
        Ok(())
    }

    /// Queues the comparison of one launch in the pages that it should write, or else in all others.
    pub fn compare_pages(
        &mut self,
        memory: &CapturedMemory,
        launch: u32,
        are_written: bool,
    ) -> Result<()> {
        let mapped = self.captured.as_ref().context("no capture is mapped")?;
        let pages =
            if are_written { 0..mapped.written } else { mapped.written..mapped.pages.len() as u32 };
        if pages.is_empty() {
            return Ok(());
        }
        let table = mapped.table.address + u64::from(pages.start) * size_of::<Page>() as u64;
        let (regions, counts) = (mapped.capture.regions.len() as u32, u32::from(are_written));
        let (summary, tallies) = (self.summary(), self.tallies());
        let tolerance = memory.tolerance_percent as f32 / 100.0;
        let mut arguments = [
            argument(&table),
            argument(&regions),
            argument(&tolerance),
            argument(&counts),
            argument(&launch),
            argument(&summary),
            argument(&tallies),
        ];
        let shape = Launch::new("compare_pages", [pages.len() as u32, 1, 1], THREADS, Vec::new());
        // SAFETY: these are the parameters of `compare_pages`.
        unsafe { self.launch(self.stream, &shape, &mut arguments) }
    }
}
