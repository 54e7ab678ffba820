//! Does for a job's closed kernels what `plans` does for rewritten ones. `shim/sanitizer.h` has NVIDIA's
//! Sanitizer API patch them, and asks here for the slot of each launch.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::sync::Mutex;

use anyhow::Result;
use bytemuck::{bytes_of, cast_slice};

use super::driver::{DeviceMemory, HostMemory, Stream};
use crate::abi::mailbox::{MAILBOX_BYTES, MailboxReader};
use crate::abi::sanitizer::{CALLS_VARIABLE, CLOSED_STATE_BYTES, LIBRARY_VARIABLE, sites_of};
use crate::abi::slot::{Burst, PLANS, SlotAddresses, SlotHeader};
use crate::case::{Invalid, Plan};
use crate::protocol::{ClosedKernel, ClosedWork, Job, Refusal, Report};
use crate::sync::lock;

/// Of one call. Those after them are left alone.
const SURVEYED_KERNELS: usize = 4;
const SLOT_BYTES: usize = size_of::<SlotHeader>();
const MAX_ROW_BYTES: usize = 8 << 20;
const SLOTS_AT: usize = SURVEYED_KERNELS * CLOSED_STATE_BYTES;

/// `struct sanitizer_launch`.
#[repr(C)]
struct SanitizerLaunch {
    handles: [*const c_void; 5],
    name: *const c_char,
    grid: [u32; 3],
    block: [u32; 3],
}

unsafe extern "C" {
    fn stressd_subscribe(
        library: *const c_char,
        calls: *const c_char,
        choose: unsafe extern "C" fn(&SanitizerLaunch) -> u64,
        note: unsafe extern "C" fn(*const c_char),
    );
    fn stressd_patch_loads(patches: c_int);
}

/// What the API's callbacks share with the job. They come inside its launches.
struct Choosing {
    /// The burst's launch that is being queued. At any other time the kernels are the harness's.
    launch: Option<u32>,
    work: Option<ClosedWork>,
    slots: u64,
    kernels: Vec<ClosedKernel>,
    /// The first that there was. It is kept, since a module that was refused is not tried again.
    trouble: Option<String>,
}

static CHOOSING: Mutex<Choosing> =
    Mutex::new(Choosing { launch: None, work: None, slots: 0, kernels: Vec::new(), trouble: None });

/// If the supervisor has asked for it. It must come before the driver starts.
pub fn subscribe() {
    let path = |variable| CString::new(std::env::var_os(variable)?.into_vec()).ok();
    if let Some((library, calls)) = path(LIBRARY_VARIABLE).zip(path(CALLS_VARIABLE)) {
        // SAFETY: the types are those of `shim/for_worker.c`, and both strings are leaked, so they last.
        unsafe { stressd_subscribe(library.into_raw(), calls.into_raw(), choose, note) }
    }
}

/// A library does not tell which of its modules a call will use, so all that a job loads are patched.
pub fn patch_modules_of(job: &Job) {
    // SAFETY: it sets a flag, which only this thread's calls of the driver read.
    unsafe { stressd_patch_loads(job.closed.is_some().into()) }
}

/// # Safety
/// The launch's name must be a string.
unsafe extern "C" fn choose(launch: &SanitizerLaunch) -> u64 {
    // SAFETY: the caller has it from the API, and has checked that it is not null.
    let symbol = unsafe { CStr::from_ptr(launch.name) }.to_string_lossy();
    let volume = |sides: [u32; 3]| sides.into_iter().fold(1, u32::saturating_mul);
    lock(&CHOOSING).slot(&symbol, (volume(launch.grid), volume(launch.block).div_ceil(32)))
}

/// # Safety
/// `trouble` must be a string.
unsafe extern "C" fn note(trouble: *const c_char) {
    // SAFETY: the caller has formatted it, or has it from a `dlopen` that failed.
    let trouble = unsafe { CStr::from_ptr(trouble) }.to_string_lossy();
    lock(&CHOOSING).trouble.get_or_insert(trouble.into());
}

impl Choosing {
    fn slot(&mut self, symbol: &str, geometry: (u32, u32)) -> u64 {
        let Some((launch, work)) = self.launch.zip(self.work.as_ref()) else { return 0 };
        let known = self.kernels.iter().position(|kernel| kernel.symbol == symbol);
        let number = known.unwrap_or(self.kernels.len());
        let new = || ClosedKernel { symbol: symbol.into(), geometry, sites: Vec::new() };
        self.kernels.extend(known.is_none().then(new));
        let slot = match work {
            ClosedWork::Survey => Some(number).filter(|&number| number < SURVEYED_KERNELS),
            ClosedWork::Stall(stalled) => (stalled == symbol).then_some(launch as usize),
        };
        slot.map_or(0, |slot| self.slots + (SLOT_BYTES * slot) as u64)
    }
}

/// The kernels that `queue` launches are the job's, in this launch of its burst.
pub fn as_launch<T>(launch: u32, queue: impl FnOnce() -> T) -> T {
    lock(&CHOOSING).launch = Some(launch);
    let queued = queue();
    lock(&CHOOSING).launch = None;
    queued
}

/// It takes no memory until a job needs it.
#[derive(Default)]
pub struct ClosedPlans {
    /// A state for each kernel, and then the slots.
    on_device: DeviceMemory,
    mailboxes: Vec<HostMemory>,
}

impl ClosedPlans {
    pub fn upload(&mut self, job: &Job, work: &ClosedWork, stream: Stream) -> Result<()> {
        self.on_device.reserve((SLOTS_AT + PLANS * SLOT_BYTES + MAX_ROW_BYTES) as u64)?;
        while self.mailboxes.len() < SURVEYED_KERNELS {
            self.mailboxes.push(HostMemory::new(MAILBOX_BYTES)?);
        }
        self.mailboxes.iter().for_each(|mailbox| mailbox.write(&[0; MAILBOX_BYTES / 4]));
        let slots = self.on_device.address + SLOTS_AT as u64;
        stream.set(self.on_device.address, 0, SLOTS_AT as u64)?;
        let addresses = |kernel: usize| SlotAddresses {
            state: self.on_device.address + (kernel * CLOSED_STATE_BYTES) as u64,
            mailbox: self.mailboxes[kernel].address,
        };
        if *work == ClosedWork::Survey {
            for kernel in 0..SURVEYED_KERNELS {
                let idle = SlotHeader { addresses: addresses(kernel), ..SlotHeader::default() };
                stream.upload(slots + (SLOT_BYTES * kernel) as u64, bytes_of(&idle))?;
            }
        } else {
            let burst = Burst {
                stalls: &job.stalls,
                launches: job.conditions.burst,
                ctas: Plan::rows_for_any_grid(&job.stalls),
                fuses: job.fuses,
                addresses: addresses(0),
                marks: 0,
            };
            let parts = burst.slots(MAX_ROW_BYTES / 4).filter(|(headers, _)| !headers.is_empty());
            let (headers, behind) = parts.ok_or_else(|| Invalid("the plan is too large".into()))?;
            stream.upload(slots, cast_slice(&headers))?;
            stream.upload(slots + (PLANS * SLOT_BYTES) as u64, cast_slice(&behind))?;
        }
        // The burst's other streams, and a first call, must not start before it.
        stream.synchronize()?;
        let mut choosing = lock(&CHOOSING);
        (choosing.work, choosing.slots, choosing.kernels) = (Some(work.clone()), slots, Vec::new());
        Ok(())
    }

    /// Once the job's work has ended. It is a refusal if the API has kept the job from testing anything.
    pub fn read(&self, job: &Job, report: &mut Report) -> Result<(), Refusal> {
        let mut choosing = lock(&CHOOSING);
        let Some(work) = choosing.work.take() else { return Ok(()) };
        let mailbox = |kernel: usize| {
            let mut reader = MailboxReader::of_closed_kernel();
            reader.update(0, &self.mailboxes[kernel].read::<{ MAILBOX_BYTES / 4 }>(0), 0);
            reader
        };
        report.closed_kernels = std::mem::take(&mut choosing.kernels);
        if work == ClosedWork::Survey {
            for (number, kernel) in (0..SURVEYED_KERNELS).zip(&mut report.closed_kernels) {
                kernel.sites = sites_of(&kernel.symbol, mailbox(number).survey());
            }
        } else {
            let marks = mailbox(0);
            report.fired = (0..job.stalls.len()).filter(|&index| marks.has_fired(index)).collect();
        }
        let has_sites = report.closed_kernels.iter().any(|kernel| !kernel.sites.is_empty());
        let silence = "NVIDIA's Sanitizer API showed no instruction of its kernels";
        match choosing.trouble.as_deref().or((work == ClosedWork::Survey).then_some(silence)) {
            Some(why) if !has_sites && report.fired.is_empty() => {
                Err(Refusal::NoSanitizer(why.into()))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choosing(work: ClosedWork) -> Choosing {
        let (launch, work) = (Some(3), Some(work));
        Choosing { launch, work, slots: 4800, kernels: Vec::new(), trouble: None }
    }

    #[test]
    fn a_survey_gives_each_kernel_a_slot_and_a_plan_gives_one_to_each_launch_of_its_kernel() {
        let mut survey = choosing(ClosedWork::Survey);
        let slots = ["a", "b", "a", "c", "d", "e"].map(|symbol| survey.slot(symbol, (1, 1)));
        assert_eq!((slots, survey.kernels.len()), ([4800, 4848, 4800, 4896, 4944, 0], 5));
        let mut stalled = choosing(ClosedWork::Stall("b".into()));
        assert_eq!(["a", "b"].map(|symbol| stalled.slot(symbol, (1, 1))), [0, 4944]);
        stalled.launch = None;
        assert_eq!(stalled.slot("b", (1, 1)), 0, "between launches it is the harness's");
    }
}
