//! The check against a capture: its memory lies at its old addresses, and each launch must leave in it
//! what the program's own launch did. What a launch wrote is restored before the next.

use anyhow::{Context, Result};

use super::driver::{DriverModule, argument};
use super::harness::Harness;
use super::mapped_capture::{MappedCapture, Page};
use crate::recipe::{CapturedMemory, Launch};

const THREADS: u32 = 1024;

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
