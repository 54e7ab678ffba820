//! The host side of `kernels/harness.cu`: inputs and poison before a burst, comparison after it.

use std::ffi::c_void;
use std::iter::once;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::areas::Buffers;
use super::driver::{DeviceMemory, DriverModule, HostMemory, Stream, argument};
use super::mapped_capture::MappedCapture;
use crate::case::{CoRunner, Conditions};
use crate::device::Device;
use crate::protocol::Job;
use crate::recipe::{
    Addend, Buffer, COLUMN_CLASSES, GUARD_BYTES, Inputs, Launch, Likeness, Matrix, POISON, Problem,
    ROW_CLASSES, Recipe, ResultCheck, ScratchKind,
};
use crate::verdict::{ErrorClass, WrongElement, WrongResult};

pub const THREADS: u32 = 256;
pub const DOTS_BYTES: u64 = 4 * (ROW_CLASSES * COLUMN_CLASSES) as u64;
/// `compared`, `started_ns` and `ended_ns`, then a byte for each launch.
const SUMMARY_BYTES: usize = 24 + Conditions::MAX_BURST as usize;
const SAMPLES: usize = 32;
const TALLY_WORDS: usize = 8 + 32 + 6 * SAMPLES;
const TALLY_BYTES: u64 = 4 * TALLY_WORDS as u64;
/// The recipe's own check, and one for each output that is compared with a control.
const MAX_COMPARISONS: u64 = 1 + Buffer::OUTPUTS.len() as u64;
/// Well over the L2 cache of any GPU, so that the co-runner reaches device memory.
const CO_RUNNER_BYTES: u64 = 256 << 20;
const CO_RUNNER_NS_A_LAUNCH: u32 = 250_000;

pub struct Harness {
    module: DriverModule,
    device: Device,
    pub(super) stream: Stream,
    /// The reference's dot products, then the summary, then a tally for each comparison and launch.
    results: DeviceMemory,
    downloaded: HostMemory,
    co_runner_buffer: DeviceMemory,
    pub(super) captured: Option<MappedCapture>,
    /// The recipe, module, seed and number of input sets whose inputs and expected result are in place.
    filled: Option<(Recipe, Option<PathBuf>, u32, u32)>,
}

impl Harness {
    pub fn load(cubin: &Path, device: &Device, stream: Stream) -> Result<Harness> {
        let mut results = DeviceMemory::default();
        let tallies = MAX_COMPARISONS * u64::from(Conditions::MAX_BURST);
        results.reserve(2 * DOTS_BYTES + SUMMARY_BYTES as u64 + TALLY_BYTES * tallies)?;
        let mut module = DriverModule::load(cubin)?;
        // Loading a kernel waits for the GPU, which must not happen while a burst is on it.
        let comparisons = ["compare", "compare_output", "compare_with_control", "compare_pages"];
        for kernel in comparisons.into_iter().chain(["check_guards", "stamp", "co_run"]) {
            module.kernel(kernel, device.shared_per_cta)?;
        }
        let (downloaded, co_runner_buffer) =
            (HostMemory::new(SUMMARY_BYTES)?, DeviceMemory::default());
        Ok(Harness {
            module,
            device: device.clone(),
            stream,
            results,
            downloaded,
            co_runner_buffer,
            captured: None,
            filled: None,
        })
    }

    /// After a failure, or when the buffers have moved, the inputs cannot be trusted.
    pub fn forget_inputs(&mut self) {
        self.filled = None;
    }

    pub(super) fn dots(&self) -> u64 {
        self.results.address
    }

    pub(super) fn summary(&self) -> u64 {
        self.results.address + 2 * DOTS_BYTES
    }

    pub(super) fn tallies(&self) -> u64 {
        self.summary() + SUMMARY_BYTES as u64
    }

    /// Comparison 0 is the recipe's own check, and the rest are those of [`Problem::controlled`].
    pub(super) fn tally(&self, comparison: u32, burst: u32, launch: u32) -> u64 {
        self.tallies() + TALLY_BYTES * u64::from(comparison * burst + launch)
    }

    /// # Safety
    /// `arguments` must be those of the kernel in `harness.cu`.
    pub(super) unsafe fn launch(
        &mut self,
        stream: Stream,
        shape: &Launch,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let kernel = self.module.kernel(&shape.kernel, self.device.shared_per_cta)?;
        // SAFETY: the caller vouches for the arguments.
        Ok(unsafe { stream.launch(kernel, shape, arguments) }?)
    }

    /// Enough CTAs to fill the GPU when `rows` of the grid each stride over `elements`.
    pub(super) fn striding(&self, kernel: &str, elements: u64, rows: u32) -> Launch {
        let wanted = elements
            .div_ceil(u64::from(4 * THREADS))
            .min((16 * self.device.sms).div_ceil(rows).into());
        Launch::new(kernel, [wanted.max(1) as u32, rows, 1], THREADS, Vec::new())
    }

    /// Queues the inputs, unless they are in place. Returns whether the control must now be run.
    pub fn load_inputs(&mut self, buffers: &Buffers) -> Result<bool> {
        let Buffers { job, areas, base } = buffers;
        if job.recipe.captured_memory().is_some() {
            return Ok(false);
        }
        let is_in_place = |(recipe, cubin, seed, sets): &(Recipe, _, _, _)| match &recipe.check {
            ResultCheck::Exact(problem) => {
                (Ok(problem), *seed, *sets)
                    == (job.recipe.problem(), job.data_seed, areas.inputs[0].1.copies)
            }
            _ => (recipe, cubin) == (&job.recipe, &job.cubin),
        };
        if self.filled.as_ref().is_some_and(is_in_place) {
            return Ok(false);
        }
        self.filled = None;
        self.stream.set(*base, POISON, areas.written().start)?;
        match &job.recipe.check {
            ResultCheck::Exact(problem) => self.fill_inputs(buffers, problem)?,
            _ => self.load_snapshots(buffers)?,
        }
        let sets = areas.inputs[0].1.copies;
        self.filled = Some((job.recipe.clone(), job.cubin.clone(), job.data_seed, sets));
        Ok(job.recipe.problem().is_err())
    }

    /// Queues all else that comes before the burst, or before its control.
    pub fn prepare(&mut self, buffers: &Buffers) -> Result<()> {
        let Buffers { job, areas, base } = buffers;
        let conditions = &job.conditions;
        if conditions.co_runner == CoRunner::Bandwidth {
            self.co_runner_buffer.reserve(CO_RUNNER_BYTES)?;
        }
        let comparisons = 1 + controlled(&job.recipe).count() as u32;
        let end = self.tally(comparisons, conditions.burst, 0);
        self.stream.set(self.summary(), 0, end - self.summary())?;
        let written = areas.written();
        self.stream.set(base + written.start, POISON, written.end - written.start)?;
        for (scratch, area) in job.recipe.scratch.iter().zip(&areas.scratch) {
            if scratch.kind == ScratchKind::Zeroed || !conditions.dirty_workspace {
                (0..area.copies).try_for_each(|copy| {
                    self.stream.set(base + area.buffer(copy), 0, scratch.bytes)
                })?;
            }
        }
        match &job.recipe.check {
            ResultCheck::Exact(problem) => self.fill_outputs(buffers, problem, areas.d()),
            ResultCheck::SameAsControl(_) => self.restore_snapshots(buffers),
            ResultCheck::SameAsCapture(_) => Ok(()),
        }
    }

    /// Starts the co-runner on `side`, if there is one, and notes the time.
    pub fn begin(&mut self, conditions: &Conditions, side: Stream) -> Result<()> {
        let co_runner = conditions.co_runner;
        if co_runner != CoRunner::None {
            let holds_sms = co_runner == CoRunner::Sms;
            let mut shape =
                Launch::new("co_run", [(self.device.sms / 2).max(1), 1, 1], 1024, Vec::new());
            shape.shared_bytes = if holds_sms { self.device.shared_per_cta } else { 0 };
            let buffer = if holds_sms { 0 } else { self.co_runner_buffer.address };
            let (summary, vectors) = (self.summary(), (CO_RUNNER_BYTES / 16) as u32);
            let limit_ns = CO_RUNNER_NS_A_LAUNCH * (conditions.burst + 8).min(200);
            side.after(self.stream)?;
            // SAFETY: these are the parameters of `co_run`.
            unsafe {
                self.launch(
                    side,
                    &shape,
                    &mut [
                        argument(&summary),
                        argument(&buffer),
                        argument(&vectors),
                        argument(&limit_ns),
                    ],
                )
            }?;
        }
        self.stamp(self.summary() + 8)
    }

    fn stamp(&mut self, address: u64) -> Result<()> {
        // SAFETY: this is the parameter of `stamp`.
        unsafe {
            self.launch(
                self.stream,
                &Launch::new("stamp", [1; 3], 1, Vec::new()),
                &mut [argument(&address)],
            )
        }
    }

    /// Queues all that comes after the burst. Noting the time also stops the co-runner.
    pub fn compare(&mut self, buffers: &Buffers) -> Result<()> {
        let Buffers { job, areas, base } = buffers;
        self.stamp(self.summary() + 16)?;
        match &job.recipe.check {
            ResultCheck::Exact(problem) => {
                self.compare_exactly(buffers, problem)?;
                self.compare_controlled(buffers, problem)?
            }
            ResultCheck::SameAsControl(_) => self.compare_with_control(buffers)?,
            ResultCheck::SameAsCapture(memory) => {
                self.compare_pages(memory, job.conditions.burst - 1, false)?
            }
        }
        let (summary, tallies, burst) = (self.summary(), self.tallies(), job.conditions.burst);
        let shape = Launch::new("check_guards", [1; 3], GUARD_BYTES as u32, Vec::new());
        for (scratch, area) in job.recipe.scratch.iter().zip(&areas.scratch) {
            for copy in 0..area.copies {
                let (buffer, last) = (base + area.buffer(copy), burst - 1);
                let mut arguments = [
                    argument(&buffer),
                    argument(&scratch.bytes),
                    argument(&last),
                    argument(&summary),
                    argument(&tallies),
                ];
                // SAFETY: these are the parameters of `check_guards`.
                unsafe { self.launch(self.stream, &shape, &mut arguments) }?;
            }
        }
        Ok(self.stream.copy(self.downloaded.address, summary, SUMMARY_BYTES)?)
    }

    /// Once the stream is done: how long the burst took, and what was wrong.
    pub fn verdict(&self, job: &Job) -> Result<(u64, Option<WrongResult>)> {
        let (recipe, burst) = (&job.recipe, job.conditions.burst);
        let [compared, started, ended] = [0, 2, 4].map(|word| {
            let [low, high] = self.downloaded.read(word);
            u64::from(high) << 32 | u64::from(low)
        });
        let in_controls: u64 = controlled(recipe).map(|(_, matrix, _)| matrix.numbers()).sum();
        let is_predicted = recipe.problem().map_or(true, |problem| problem.slack().is_some());
        let outputs = if is_predicted { outputs_of(recipe) + in_controls } else { in_controls };
        let outputs = outputs * u64::from(burst);
        ensure!(compared == outputs, "the comparison saw {compared} of {outputs} outputs");
        let failed =
            self.downloaded.read::<{ Conditions::MAX_BURST as usize / 4 }>(6).map(u32::to_le_bytes);
        let mut failed = (0..burst).filter(|&launch| failed.as_flattened()[launch as usize] != 0);
        let burst_ns = ended.saturating_sub(started);
        let Some(launch) = failed.next() else { return Ok((burst_ns, None)) };
        let wrong_launches = 1 + failed.count() as u32;
        for (comparison, output) in (0..).zip(once(None).chain(controlled(recipe).map(Some))) {
            let tally = self.tally(comparison, burst, launch);
            self.stream.copy(self.downloaded.address, tally, 4 * TALLY_WORDS)?;
            self.stream.synchronize()?;
            let mut wrong =
                read_tally(&self.downloaded.read(0), recipe, output, launch, wrong_launches);
            if wrong.wrong + wrong.out_of_bounds > 0 {
                let inputs =
                    |problem| (problem, Inputs::for_launch(problem, job.data_seed, launch));
                wrong.classify(recipe.problem().ok().filter(|_| output.is_none()).map(inputs));
                return Ok((burst_ns, Some(wrong)));
            }
        }
        bail!("launch {launch} is marked as wrong, but no comparison counted anything")
    }
}

fn controlled(recipe: &Recipe) -> impl Iterator<Item = (Buffer, Matrix, Likeness)> {
    recipe.problem().into_iter().flat_map(Problem::controlled)
}

/// Those of one launch: the elements of D, or the words of all snapshots or written pages.
fn outputs_of(recipe: &Recipe) -> u64 {
    let words = recipe.snapshots().iter().map(|snapshot| u64::from(snapshot.bytes.div_ceil(4)));
    let words = words.chain(recipe.captured_memory().map(|memory| memory.written_words));
    recipe.problem().map_or_else(|_| words.sum(), |problem| problem.outputs())
}

fn read_tally(
    words: &[u32; TALLY_WORDS],
    recipe: &Recipe,
    controlled: Option<(Buffer, Matrix, Likeness)>,
    launch: u32,
    wrong_launches: u32,
) -> WrongResult {
    let [
        wrong,
        unwritten,
        out_of_bounds,
        not_first_row,
        last_row,
        not_first_column,
        last_column,
        sampled,
        ..,
    ] = *words;
    // An output that does not start as poison can be miscomputed to its old value by chance.
    // So can a byte of a mask, to poison.
    let starts_as_poison = recipe.problem().is_ok_and(|problem| problem.c != Addend::InPlace);
    let is_mask = matches!(controlled, Some((.., Likeness::Mask { .. })));
    let by_chance = (is_mask || !starts_as_poison) && unwritten <= wrong / 2;
    let value = |bits: u32| match &recipe.check {
        ResultCheck::Exact(_) => f64::from(f32::from_bits(bits)),
        _ => f64::from(bits.cast_signed()),
    };
    let samples = words[40..].as_chunks().0.iter().take(sampled as usize);
    let mut elements: Vec<WrongElement> = samples
        .map(|&[batch, row, column, expected, got, unwritten]| WrongElement {
            batch,
            row,
            column,
            expected: match controlled {
                Some(_) => value(expected).round() as i64,
                None => expected.cast_signed().into(),
            },
            control: controlled.map(|_| value(expected)).filter(|value| value.is_finite()),
            got: Some(value(got)).filter(|got| got.is_finite()),
            unwritten: unwritten != 0 && !by_chance,
        })
        .collect();
    elements.sort_by_key(|element| (element.batch, element.row, element.column));
    WrongResult {
        class: ErrorClass::WrongValues,
        launch,
        wrong_launches,
        outputs: controlled.map_or_else(|| outputs_of(recipe), |(_, matrix, _)| matrix.numbers()),
        wrong: wrong.into(),
        unwritten: if by_chance { 0 } else { unwritten.into() },
        out_of_bounds: out_of_bounds.into(),
        rows: [(!not_first_row).min(last_row), last_row],
        columns: [(!not_first_column).min(last_column), last_column],
        elements,
        map: words[8..40].to_vec(),
        missing_tail: None,
        buffer: None,
        controlled_output: controlled.map(|(buffer, ..)| buffer),
    }
}
