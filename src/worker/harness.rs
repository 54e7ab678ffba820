//! The host side of `kernels/harness.cu`: inputs and poison before a burst, comparison after it.

use std::ffi::c_void;
use std::path::Path;

use anyhow::{Result, ensure};

use super::areas::Areas;
use super::driver::{DeviceMemory, DriverModule, HostMemory, Stream, argument};
use crate::case::{CoRunner, Conditions};
use crate::device::Device;
use crate::protocol::Job;
use crate::recipe::{
    self, Addend, Buffer, COLUMN_CLASSES, GUARD_BYTES, Inputs, Launch, Order, POISON, Problem,
    ROW_CLASSES, ScratchKind,
};
use crate::verdict::{ErrorClass, WrongElement, WrongResult};

const THREADS: u32 = 256;
const DOTS_BYTES: u64 = 4 * (ROW_CLASSES * COLUMN_CLASSES) as u64;
/// `compared`, `started_ns` and `ended_ns`, then a byte for each launch.
const SUMMARY_BYTES: usize = 24 + Conditions::MAX_BURST as usize;
const SAMPLES: usize = 32;
const TALLY_WORDS: usize = 8 + 32 + 6 * SAMPLES;
const TALLY_BYTES: u64 = 4 * TALLY_WORDS as u64;
/// Well over the L2 cache of any GPU, so that the co-runner reaches device memory.
const CO_RUNNER_BYTES: u64 = 256 << 20;
const CO_RUNNER_NS_A_LAUNCH: u32 = 250_000;

#[repr(C)]
struct Matrix {
    base: u64,
    /// dtype, element_bytes, row_major, ld, batch_stride, offset, rows, columns, batches.
    fields: [u32; 9],
}

#[repr(C)]
struct Expected {
    dots: u64,
    inputs: [Inputs; 2],
    alpha: i32,
    beta: i32,
    /// a_batched, b_batched, c_batched, bias, relu, in_place.
    flags: [u32; 6],
}

impl Matrix {
    fn at(base: u64, matrix: recipe::Matrix) -> Matrix {
        let recipe::Matrix { layout, rows, columns, batches } = matrix;
        let recipe::Layout { dtype, order, ld, batch_stride, offset } = layout;
        let row_major = (order == Order::RowMajor).into();
        Matrix {
            base,
            fields: [
                dtype as u32,
                dtype.bytes(),
                row_major,
                ld,
                batch_stride,
                offset,
                rows,
                columns,
                batches,
            ],
        }
    }
}

/// A trial's buffers: `areas` from the address `base`.
pub struct Buffers<'a> {
    pub job: &'a Job,
    pub areas: Areas,
    pub base: u64,
}

pub struct Harness {
    module: DriverModule,
    device: Device,
    stream: Stream,
    /// The reference's dot products, then the summary, then a tally for each launch.
    results: DeviceMemory,
    downloaded: HostMemory,
    co_runner_buffer: DeviceMemory,
    /// The problem, seed and number of input sets whose inputs and reference are in place.
    filled: Option<(Problem, u32, u32)>,
}

impl Harness {
    pub fn load(cubin: &Path, device: &Device, stream: Stream) -> Result<Harness> {
        let mut results = DeviceMemory::default();
        results.reserve(
            2 * DOTS_BYTES + SUMMARY_BYTES as u64 + TALLY_BYTES * u64::from(Conditions::MAX_BURST),
        )?;
        let mut module = DriverModule::load(cubin)?;
        // Loading a kernel waits for the GPU, which must not happen while a burst is on it.
        for kernel in ["compare", "check_guards", "stamp", "co_run"] {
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
            filled: None,
        })
    }

    /// After a failure, or when the buffers have moved, the inputs cannot be trusted.
    pub fn forget_inputs(&mut self) {
        self.filled = None;
    }

    fn summary(&self) -> u64 {
        self.results.address + 2 * DOTS_BYTES
    }

    fn tallies(&self) -> u64 {
        self.summary() + SUMMARY_BYTES as u64
    }

    /// # Safety
    /// `arguments` must be those of the kernel in `harness.cu`.
    unsafe fn launch(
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
    fn striding(&self, kernel: &str, elements: u64, rows: u32) -> Launch {
        let wanted = elements
            .div_ceil(u64::from(4 * THREADS))
            .min((16 * self.device.sms).div_ceil(rows).into());
        Launch::new(kernel, [wanted.max(1) as u32, rows, 1], THREADS, Vec::new())
    }

    /// `operand` is 0 to 3 for A, B, C and the bias.
    fn fill(
        &mut self,
        base: u64,
        matrix: recipe::Matrix,
        inputs: Inputs,
        operand: u32,
    ) -> Result<()> {
        let shape = self.striding("fill", matrix.elements(), 1);
        let (elements, matrix) = (matrix.elements() as u32, Matrix::at(base, matrix));
        let mut arguments =
            [argument(&matrix), argument(&elements), argument(&inputs), argument(&operand)];
        // SAFETY: these are the parameters of `fill`.
        unsafe { self.launch(self.stream, &shape, &mut arguments) }
    }

    fn fill_inputs(&mut self, Buffers { job, areas, base }: &Buffers, sets: u32) -> Result<()> {
        let problem = &job.recipe.problem;
        self.stream.set(*base, POISON, areas.outputs.start)?;
        self.stream.set(self.results.address, 0, 2 * DOTS_BYTES)?;
        for set in 0..sets {
            let inputs = Inputs::for_launch(problem, job.data_seed, set);
            for (operand, (buffer, area)) in (0..).zip(areas.inputs) {
                if let Some(matrix) = problem.matrix(buffer) {
                    self.fill(base + area.buffer(set), matrix, inputs, operand)?;
                }
            }
            let grid = [problem.m.min(ROW_CLASSES), problem.n.min(COLUMN_CLASSES), 1];
            let dots = self.results.address + u64::from(set) * DOTS_BYTES;
            let shape = Launch::new("reference", grid, THREADS, Vec::new());
            // SAFETY: these are the parameters of `reference`.
            unsafe { self.launch(self.stream, &shape, &mut [argument(&inputs), argument(&dots)]) }?;
        }
        Ok(())
    }

    /// Queues all that comes before the burst.
    pub fn prepare(&mut self, buffers: &Buffers) -> Result<()> {
        let Buffers { job, areas, base } = buffers;
        let (problem, conditions) = (&job.recipe.problem, &job.conditions);
        if conditions.co_runner == CoRunner::Bandwidth {
            self.co_runner_buffer.reserve(CO_RUNNER_BYTES)?;
        }
        let wanted = (problem.clone(), job.data_seed, areas.inputs[0].1.copies);
        if self.filled.take().as_ref() != Some(&wanted) {
            self.fill_inputs(buffers, wanted.2)?;
        }
        self.filled = Some(wanted);
        self.stream.set(
            self.summary(),
            0,
            SUMMARY_BYTES as u64 + TALLY_BYTES * u64::from(conditions.burst),
        )?;
        self.stream.set(base + areas.outputs.start, POISON, areas.bytes - areas.outputs.start)?;
        for (scratch, area) in job.recipe.scratch.iter().zip(&areas.scratch) {
            if scratch.kind == ScratchKind::Zeroed || !conditions.dirty_workspace {
                (0..area.copies).try_for_each(|copy| {
                    self.stream.set(base + area.buffer(copy), 0, scratch.bytes)
                })?;
            }
        }
        if problem.c == Addend::InPlace {
            for launch in 0..conditions.burst {
                let inputs = Inputs::for_launch(problem, job.data_seed, launch);
                self.fill(base + areas.outputs.buffer(launch), problem.output(), inputs, 2)?;
            }
        }
        Ok(())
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
    pub fn compare(&mut self, Buffers { job, areas, base }: &Buffers) -> Result<()> {
        self.stamp(self.summary() + 16)?;
        let (problem, burst) = (&job.recipe.problem, job.conditions.burst);
        let batched = |buffer| problem.matrix(buffer).is_none_or(|matrix| matrix.batches > 1);
        let in_place = problem.c == Addend::InPlace;
        let flags = [
            batched(Buffer::A),
            batched(Buffer::B),
            batched(Buffer::C),
            problem.bias.is_some(),
            problem.relu,
            in_place,
        ];
        let expected = Expected {
            dots: self.results.address,
            inputs: [0, 1].map(|launch| Inputs::for_launch(problem, job.data_seed, launch)),
            alpha: problem.alpha,
            beta: problem.beta,
            flags: flags.map(u32::from),
        };
        let d = Matrix::at(base + areas.outputs.buffer(0), problem.output());
        let stride = areas.outputs.stride;
        let elements = ((stride - GUARD_BYTES) / u64::from(problem.d.dtype.bytes())) as u32;
        let (summary, tallies) = (self.summary(), self.tallies());
        let results = [argument(&summary), argument(&tallies)];
        let mut arguments = [
            argument(&d),
            argument(&stride),
            argument(&elements),
            argument(&expected),
            results[0],
            results[1],
        ];
        // SAFETY: these are the parameters of `compare`.
        unsafe {
            self.launch(
                self.stream,
                &self.striding("compare", elements.into(), burst),
                &mut arguments,
            )
        }?;
        let shape = Launch::new("check_guards", [1; 3], GUARD_BYTES as u32, Vec::new());
        for (scratch, area) in job.recipe.scratch.iter().zip(&areas.scratch) {
            for copy in 0..area.copies {
                let (buffer, last) = (base + area.buffer(copy), burst - 1);
                let mut arguments = [
                    argument(&buffer),
                    argument(&scratch.bytes),
                    argument(&last),
                    results[0],
                    results[1],
                ];
                // SAFETY: these are the parameters of `check_guards`.
                unsafe { self.launch(self.stream, &shape, &mut arguments) }?;
            }
        }
        Ok(self.stream.copy(self.downloaded.address, summary, SUMMARY_BYTES)?)
    }

    /// Once the stream is done: how long the burst took, and what was wrong.
    pub fn verdict(&self, job: &Job) -> Result<(u64, Option<WrongResult>)> {
        let (problem, burst) = (&job.recipe.problem, job.conditions.burst);
        let [compared, started, ended] = [0, 2, 4].map(|word| {
            let [low, high] = self.downloaded.read(word);
            u64::from(high) << 32 | u64::from(low)
        });
        let outputs = problem.outputs() * u64::from(burst);
        ensure!(compared == outputs, "the comparison saw {compared} of {outputs} outputs");
        let failed =
            self.downloaded.read::<{ Conditions::MAX_BURST as usize / 4 }>(6).map(u32::to_le_bytes);
        let mut failed = (0..burst).filter(|&launch| failed.as_flattened()[launch as usize] != 0);
        let burst_ns = ended.saturating_sub(started);
        let Some(launch) = failed.next() else { return Ok((burst_ns, None)) };
        self.stream.copy(
            self.downloaded.address,
            self.tallies() + u64::from(launch) * TALLY_BYTES,
            4 * TALLY_WORDS,
        )?;
        self.stream.synchronize()?;
        let mut wrong =
            read_tally(&self.downloaded.read(0), problem, launch, 1 + failed.count() as u32);
        wrong.classify(problem, &Inputs::for_launch(problem, job.data_seed, launch));
        Ok((burst_ns, Some(wrong)))
    }
}

fn read_tally(
    words: &[u32; TALLY_WORDS],
    problem: &Problem,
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
    // An output that starts as C can be miscomputed to that very value by chance.
    let by_chance = problem.c == Addend::InPlace && unwritten <= wrong / 2;
    let samples = words[40..].as_chunks().0.iter().take(sampled as usize);
    let mut elements: Vec<WrongElement> = samples
        .map(|&[batch, row, column, expected, got, unwritten]| WrongElement {
            batch,
            row,
            column,
            expected: expected.cast_signed().into(),
            got: Some(f64::from(f32::from_bits(got))).filter(|got| got.is_finite()),
            unwritten: unwritten != 0 && !by_chance,
        })
        .collect();
    elements.sort_by_key(|element| (element.batch, element.row, element.column));
    WrongResult {
        class: ErrorClass::WrongValues,
        launch,
        wrong_launches,
        outputs: problem.outputs(),
        wrong: wrong.into(),
        unwritten: if by_chance { 0 } else { unwritten.into() },
        out_of_bounds: out_of_bounds.into(),
        rows: [(!not_first_row).min(last_row), last_row],
        columns: [(!not_first_column).min(last_column), last_column],
        elements,
        map: words[8..40].to_vec(),
        missing_tail: None,
    }
}
