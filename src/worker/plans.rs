//! Does for the worker's kernels what the shim does for a program's: uploads their slots, fills in
//! their tables, and reads what they report.

use anyhow::Result;
use bytemuck::{bytes_of, cast_slice};

use super::driver::{DeviceMemory, DriverModule, HostMemory, Stream};
use crate::abi::SiteId;
use crate::abi::machine_code::MAILBOXES_AT;
use crate::abi::mailbox::{
    CLOSE_SITES, MAILBOX_BYTES, MAILBOX_FIRED, MAILBOX_STALLED, MailboxHead, MailboxReader,
    STATE_BYTES, STATE_CLOSE,
};
use crate::abi::slot::{Burst, PLANS, RING_BYTES, SlotAddresses, SlotHeader};
use crate::abi::table::{NumberedFunction, ring_symbol, table_symbol};
use crate::case::{Invalid, Plan, Stall};
use crate::protocol::Job;

const MAX_ROW_BYTES: usize = 8 << 20;
const HEADERS_BYTES: usize = PLANS * SLOT_BYTES;
const MAX_SLOT_BYTES: usize = HEADERS_BYTES + MAX_ROW_BYTES;
const MAX_FUNCTIONS: usize = 4096;
const SLOT_BYTES: usize = size_of::<SlotHeader>();
const HEAD_WORDS: usize = size_of::<MailboxHead>() / 4;
const FILLED: usize = NumberedFunction::FILLED.end - NumberedFunction::FILLED.start;
const MARKS_BYTES: usize = MAILBOX_FIRED - MAILBOX_STALLED + Plan::MAX_STALLS;
/// The marks, and the state up to the end of its close waits.
const DOWNLOADED_BYTES: usize = MARKS_BYTES + STATE_CLOSE + CLOSE_SITES;

/// Only machine code uses its marks. Those of other kernels are in device memory.
#[derive(Clone, Copy)]
pub struct Mailbox(HostMemory);

impl Mailbox {
    pub fn new() -> Result<Mailbox> {
        let for_machine_code = HostMemory::at(MAILBOXES_AT, MAILBOX_BYTES);
        Ok(Mailbox(for_machine_code.map_or_else(|| HostMemory::new(MAILBOX_BYTES), Ok)?))
    }

    pub fn read_records(self, reader: &mut MailboxReader, look: u64) {
        reader.update(0, &self.0.read::<{ MAILBOX_STALLED / 4 }>(0), look);
    }
}

pub struct Plans {
    /// The marks, the state, and the slots.
    on_device: DeviceMemory,
    slots: HostMemory,
    heads: HostMemory,
    downloaded: HostMemory,
    mailbox: Mailbox,
}

/// The tables of a job's functions, with the rings of those that are entries.
pub struct Tables<'a>(Vec<(&'a NumberedFunction, u64, Option<u64>)>);

impl<'a> Tables<'a> {
    pub fn find(job: &'a Job, module: &mut DriverModule) -> Result<Tables<'a>> {
        Invalid::unless(job.functions.len() <= MAX_FUNCTIONS, "it has over 4,096 functions")?;
        let find = |function: &'a NumberedFunction| {
            let has_ring = function.is_entry && !job.is_machine_code;
            let ring = has_ring.then(|| module.variable(&ring_symbol(&function.name)));
            Ok((function, module.variable(&table_symbol(&function.name))?, ring.transpose()?))
        };
        job.functions.iter().map(find).collect::<Result<_>>().map(Tables)
    }
}

impl Plans {
    pub fn new(mailbox: Mailbox) -> Result<Plans> {
        let mut on_device = DeviceMemory::default();
        on_device.reserve((MARKS_BYTES + STATE_BYTES + MAX_SLOT_BYTES) as u64)?;
        Ok(Plans {
            on_device,
            slots: HostMemory::new(MAX_SLOT_BYTES)?,
            heads: HostMemory::new(FILLED * MAX_FUNCTIONS)?,
            downloaded: HostMemory::new(DOWNLOADED_BYTES)?,
            mailbox,
        })
    }

    pub fn forget_the_last_job(&self) {
        self.mailbox.0.write(&[0; MAILBOX_BYTES / 4]);
        self.downloaded.write(&[0; DOWNLOADED_BYTES / 4]);
    }

    /// Queues all that the burst's launches need to number themselves from 0 and find their slots.
    pub fn upload(
        &self,
        job: &Job,
        stalls: &[Stall<SiteId>],
        Tables(tables): &Tables,
        stream: Stream,
    ) -> Result<()> {
        let marks = self.on_device.address;
        let state = marks + MARKS_BYTES as u64;
        let slots = state + STATE_BYTES as u64;
        let burst = Burst {
            stalls,
            launches: job.conditions.burst,
            ctas: job.recipe.ctas(),
            fuses: job.fuses,
            addresses: SlotAddresses { state, mailbox: self.mailbox.0.address },
            marks,
        };
        let parts = burst.slots(MAX_ROW_BYTES / 4);
        let (headers, behind) = parts.ok_or_else(|| Invalid("the plan is too large".into()))?;
        let has_stalls = !headers.is_empty();
        self.slots.write(&[&behind, cast_slice(&headers)].concat());
        stream.set(marks, 0, slots - marks)?;
        stream.copy(slots + HEADERS_BYTES as u64, self.slots.address, 4 * behind.len())?;
        if has_stalls {
            let from = self.slots.address + 4 * behind.len() as u64;
            stream.copy(slots, from, SLOT_BYTES * headers.len())?;
        }

        let head = |(function, ..): &(&NumberedFunction, _, _)| {
            let head = function.head(slots, headers.len() as u32, SLOT_BYTES as u32);
            cast_slice::<_, u32>(&bytes_of(&head)[NumberedFunction::FILLED]).to_vec()
        };
        self.heads.write(&Vec::from_iter(tables.iter().flat_map(head)));
        for (&(_, table, ring), head) in tables.iter().zip((self.heads.address..).step_by(FILLED)) {
            stream.copy(table + NumberedFunction::FILLED.start as u64, head, FILLED)?;
            // The launches of a graph may have the `%gridid`s of an earlier one.
            if let Some(ring) = ring.filter(|_| has_stalls) {
                stream.set(ring, 0, RING_BYTES as u64)?;
            }
        }
        Ok(())
    }

    pub fn download(&self, stream: Stream) -> Result<()> {
        Ok(stream.copy(self.downloaded.address, self.on_device.address, DOWNLOADED_BYTES)?)
    }

    /// Once the job's work has ended.
    pub fn read(&self, job: &Job) -> MailboxReader {
        if job.is_machine_code {
            let mut reader = MailboxReader::of_machine_code();
            reader.update(0, &self.mailbox.0.read::<{ MAILBOX_BYTES / 4 }>(0), 0);
            return reader;
        }
        let mut reader = MailboxReader::new(MAILBOX_STALLED + MARKS_BYTES);
        reader.update(0, &self.mailbox.0.read::<HEAD_WORDS>(0), 0);
        if reader.was_forced() {
            self.mailbox.read_records(&mut reader, 0);
        }
        reader.update(MAILBOX_STALLED / 4, &self.downloaded.read::<{ MARKS_BYTES / 4 }>(0), 0);
        reader
    }

    /// The waits that lasted a quarter of a beat.
    pub fn close_waits(&self) -> Vec<SiteId> {
        let marks = self.downloaded.read::<{ CLOSE_SITES / 4 }>((MARKS_BYTES + STATE_CLOSE) / 4);
        let sites = (0..).zip(cast_slice::<_, u8>(&marks));
        sites.filter(|(_, mark)| **mark != 0).map(|(site, _)| site).collect()
    }
}
