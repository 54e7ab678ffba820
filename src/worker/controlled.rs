//! The check of a problem's outputs that have no exact reference, against those of its controls.

use anyhow::{Context, Result};

use super::areas::{Buffers, area_of};
use super::driver::argument;
use super::exact::Matrix;
use super::harness::Harness;
use crate::recipe::{self, CONTROL_POISON, GUARD_BYTES, Problem};

#[repr(C)]
struct Likeness {
    mask_bits: u32,
    typical: f32,
}

impl Likeness {
    fn of(likeness: recipe::Likeness) -> Likeness {
        let (mask_bits, typical) = match likeness {
            recipe::Likeness::Equal => (0, 0.0),
            recipe::Likeness::Mask { bits } => (bits, 0.0),
            recipe::Likeness::Rounded { typical } => (0, typical),
        };
        Likeness { mask_bits, typical }
    }
}

impl Harness {
    /// Queues the fresh outputs of all controls.
    pub fn prepare_controls(&mut self, buffers: &Buffers, problem: &Problem) -> Result<()> {
        let Buffers { areas, base, .. } = buffers;
        let outputs = areas.written_by_controls();
        self.stream.set(base + outputs.start, CONTROL_POISON, outputs.end - outputs.start)?;
        self.fill_outputs(buffers, problem, areas.controls[0].1)
    }

    /// Queues zeros for the scratch of `launch`, so that a burst differs if it reads a dirty one.
    pub fn clean_scratch(&self, Buffers { job, areas, base }: &Buffers, launch: u32) -> Result<()> {
        for (scratch, area) in job.recipe.scratch.iter().zip(&areas.scratch) {
            self.stream.set(base + area.buffer(launch), 0, scratch.bytes)?;
        }
        Ok(())
    }

    pub(super) fn compare_controlled(
        &mut self,
        Buffers { job, areas, base }: &Buffers,
        problem: &Problem,
    ) -> Result<()> {
        let burst = job.conditions.burst;
        for (comparison, (buffer, matrix, likeness)) in (1..).zip(problem.controlled()) {
            let both = area_of(&areas.outputs, buffer).zip(area_of(&areas.controls, buffer));
            let (own, controls) = both.with_context(|| format!("{buffer:?} is no output"))?;
            let (output, controls) =
                (Matrix::at(base + own.buffer(0), matrix), base + controls.buffer(0));
            let dtype = matrix.layout.dtype;
            let numbers = (own.stride - GUARD_BYTES) / u64::from(dtype.bytes() / dtype.parts());
            let likeness = Likeness::of(likeness);
            let (summary, tallies) = (self.summary(), self.tally(comparison, burst, 0));
            let mut arguments = [
                argument(&output),
                argument(&controls),
                argument(&own.stride),
                argument(&numbers),
                argument(&likeness),
                argument(&summary),
                argument(&tallies),
            ];
            let shape = self.striding("compare_output", numbers, burst);
            // SAFETY: these are the parameters of `compare_output`.
            unsafe { self.launch(self.stream, &shape, &mut arguments) }?;
        }
        Ok(())
    }
}
