//! The exact check: fills a problem's inputs, and compares every output with what they must give.

use anyhow::Result;

use super::areas::{Area, Buffers};
use super::driver::argument;
use super::harness::{DOTS_BYTES, Harness, THREADS};
use crate::recipe::{
    self, Addend, Buffer, COLUMN_CLASSES, Dtype, GUARD_BYTES, Inputs, Launch, Order, Problem,
    ROW_CLASSES,
};

#[repr(C)]
pub(super) struct Matrix {
    base: u64,
    /// dtype, element_bytes, row_major, ld, batch_stride, offset, rows, columns, batches, parts.
    fields: [u32; 10],
}

#[repr(C)]
struct Expected {
    dots: u64,
    inputs: [Inputs; 2],
    alpha: i32,
    beta: i32,
    /// a_batched, b_batched, c_batched, bias, relu, in_place, row_scales.
    flags: [u32; 7],
    slack: f32,
}

impl Matrix {
    pub(super) fn at(base: u64, matrix: recipe::Matrix) -> Matrix {
        let recipe::Matrix { layout, rows, columns, batches } = matrix;
        let recipe::Layout { dtype, order, ld, batch_stride, offset } = layout;
        let row_major = (order == Order::RowMajor).into();
        let is_wide = matches!(dtype, Dtype::F64 | Dtype::C32 | Dtype::C64);
        Matrix {
            base,
            fields: [
                if is_wide { Dtype::F32 } else { dtype } as u32,
                dtype.bytes() / dtype.parts(),
                row_major,
                ld,
                batch_stride,
                offset,
                rows,
                columns,
                batches,
                dtype.parts(),
            ],
        }
    }
}

impl Harness {
    /// `operand` is an index into [`Buffer::INPUTS`].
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

    pub(super) fn fill_inputs(
        &mut self,
        Buffers { job, areas, base }: &Buffers,
        problem: &Problem,
    ) -> Result<()> {
        self.stream.set(self.dots(), 0, 2 * DOTS_BYTES)?;
        for set in 0..areas.inputs[0].1.copies {
            let inputs = Inputs::for_launch(problem, job.data_seed, set);
            for (operand, (buffer, area)) in (0..).zip(areas.inputs) {
                if let Some(matrix) = problem.matrix(buffer) {
                    self.fill(base + area.buffer(set), matrix, inputs, operand)?;
                }
            }
            if problem.slack().is_none() {
                continue;
            }
            let grid = [problem.m.min(ROW_CLASSES), problem.n.min(COLUMN_CLASSES), 1];
            let dots = self.dots() + u64::from(set) * DOTS_BYTES;
            let shape = Launch::new("reference", grid, THREADS, Vec::new());
            // SAFETY: these are the parameters of `reference`.
            unsafe { self.launch(self.stream, &shape, &mut [argument(&inputs), argument(&dots)]) }?;
        }
        Ok(())
    }

    /// Where the copies of D in `area` start as C.
    pub(super) fn fill_outputs(
        &mut self,
        Buffers { job, base, .. }: &Buffers,
        problem: &Problem,
        area: Area,
    ) -> Result<()> {
        if problem.c == Addend::InPlace {
            for launch in 0..area.copies {
                let inputs = Inputs::for_launch(problem, job.data_seed, launch);
                self.fill(base + area.buffer(launch), problem.output(), inputs, 2)?;
            }
        }
        Ok(())
    }

    pub(super) fn compare_exactly(
        &mut self,
        Buffers { job, areas, base }: &Buffers,
        problem: &Problem,
    ) -> Result<()> {
        let Some(slack) = problem.slack() else { return Ok(()) };
        let burst = job.conditions.burst;
        let batched = |buffer| problem.matrix(buffer).is_none_or(|matrix| matrix.batches > 1);
        let in_place = problem.c == Addend::InPlace;
        let flags = [
            batched(Buffer::A),
            batched(Buffer::B),
            batched(Buffer::C),
            problem.bias.is_some(),
            problem.is_clamped(),
            in_place,
            problem.has_row_scales(),
        ];
        let expected = Expected {
            dots: self.dots(),
            inputs: [0, 1].map(|launch| Inputs::for_launch(problem, job.data_seed, launch)),
            alpha: problem.alpha,
            beta: problem.beta,
            flags: flags.map(u32::from),
            slack,
        };
        let d = Matrix::at(base + areas.d().buffer(0), problem.output());
        let stride = areas.d().stride;
        let elements = ((stride - GUARD_BYTES) / u64::from(problem.d.dtype.bytes())) as u32;
        let (summary, tallies) = (self.summary(), self.tallies());
        let mut arguments = [
            argument(&d),
            argument(&stride),
            argument(&elements),
            argument(&expected),
            argument(&summary),
            argument(&tallies),
        ];
        // SAFETY: these are the parameters of `compare`.
        unsafe {
            self.launch(
                self.stream,
                &self.striding("compare", elements.into(), burst),
                &mut arguments,
            )
        }
    }
}
