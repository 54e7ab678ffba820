//! The check against a control: every launch starts from the same snapshots, and must leave in them
//! what a launch with no stalls has left.

use anyhow::{Context, Result};

use super::areas::Buffers;
use super::driver::argument;
use super::harness::Harness;
use crate::case::Invalid;
use crate::recipe::GUARD_BYTES;

impl Harness {
    /// Each goes into two buffers, one to keep and one for the control.
    pub(super) fn load_snapshots(&self, Buffers { job, areas, base }: &Buffers) -> Result<()> {
        for (snapshot, area) in job.recipe.snapshots().iter().zip(&areas.kept) {
            let name = snapshot.file.display();
            let bytes =
                std::fs::read(&snapshot.file).with_context(|| format!("cannot read {name}"))?;
            let problem = format!("{name} has {} bytes, not {}", bytes.len(), snapshot.bytes);
            Invalid::unless(bytes.len() == snapshot.bytes as usize, &problem)?;
            (0..2).try_for_each(|copy| self.stream.upload(base + area.buffer(copy), &bytes))?;
        }
        Ok(())
    }

    pub(super) fn restore_snapshots(&self, Buffers { job, areas, base }: &Buffers) -> Result<()> {
        let areas = areas.kept.iter().zip(&areas.snapshots);
        for (snapshot, (kept, own)) in job.recipe.snapshots().iter().zip(areas) {
            for launch in 0..own.copies {
                let (to, from) = (base + own.buffer(launch), base + kept.buffer(0));
                self.stream.copy(to, from, snapshot.bytes as usize)?;
            }
        }
        Ok(())
    }

    pub(super) fn compare_with_control(
        &mut self,
        Buffers { job, areas, base }: &Buffers,
    ) -> Result<()> {
        let areas = areas.kept.iter().zip(&areas.snapshots);
        for (index, (snapshot, (kept, own))) in
            (0_u32..).zip(job.recipe.snapshots().iter().zip(areas))
        {
            let [first, before, control] =
                [own.buffer(0), kept.buffer(0), kept.buffer(1)].map(|at| base + at);
            let (words, all_words) = (snapshot.bytes.div_ceil(4), (own.stride - GUARD_BYTES) / 4);
            let (summary, tallies) = (self.summary(), self.tallies());
            let mut arguments = [
                argument(&first),
                argument(&own.stride),
                argument(&before),
                argument(&control),
                argument(&words),
                argument(&index),
                argument(&summary),
                argument(&tallies),
            ];
            let shape = self.striding("compare_with_control", all_words, own.copies);
            // SAFETY: these are the parameters of `compare_with_control`.
            unsafe { self.launch(self.stream, &shape, &mut arguments) }?;
        }
        Ok(())
    }
}
