//! Where a trial's buffers lie in the worker's one allocation.

use std::ops::Range;

use crate::case::Conditions;
use crate::protocol::Job;
use crate::recipe::{Buffer, GUARD_BYTES, INPUT_SETS, Problem, Recipe};

/// Equal buffers one after another, each with a guard zone before and after it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Area {
    /// The offset of the first guard zone.
    pub start: u64,
    pub stride: u64,
    pub copies: u32,
}

impl Area {
    /// The offset of one buffer, which is on a 1024-byte boundary.
    pub fn buffer(self, copy: u32) -> u64 {
        self.start + self.stride * u64::from(copy % self.copies) + GUARD_BYTES
    }

    pub fn bytes(self) -> u64 {
        self.stride * u64::from(self.copies)
    }
}

/// The number of the launch that the others are compared with, which is not one of the burst.
pub const CONTROL: u32 = u32::MAX;

/// The same for a problem, which has a control for each input set.
pub fn control_of(set: u32) -> u32 {
    CONTROL - (INPUT_SETS - 1) + set
}

/// The inverse of [`control_of`].
fn set_of_control(launch: u32) -> Option<u32> {
    launch.checked_sub(control_of(0))
}

/// A trial's buffers: `areas` from the address `base`.
pub struct Buffers<'a> {
    pub job: &'a Job,
    pub areas: Areas,
    pub base: u64,
}

/// The inputs come first, so that they stay in place while bursts of other lengths follow.
pub struct Areas {
    /// With a copy for each input set. One that the problem lacks is empty.
    pub inputs: [(Buffer, Area); Buffer::INPUTS.len()],
    /// Each snapshot as it is, and as the control left it.
    pub kept: Vec<Area>,
    /// D first, with a copy for each launch.
    pub outputs: [(Buffer, Area); Buffer::OUTPUTS.len()],
    /// Likewise.
    pub snapshots: Vec<Area>,
    /// A copy for each stream.
    pub scratch: Vec<Area>,
    /// The outputs again, with a copy for each input set, if the problem needs controls.
    pub controls: [(Buffer, Area); Buffer::OUTPUTS.len()],
    /// A copy for each input set's control, and then for each launch.
    pub pointer_arrays: Area,
    pub bytes: u64,
}

pub fn area_of(areas: &[(Buffer, Area)], buffer: Buffer) -> Option<Area> {
    areas.iter().find(|(held, _)| *held == buffer).map(|(_, area)| *area)
}

impl Areas {
    pub fn of(recipe: &Recipe, conditions: &Conditions) -> Areas {
        let mut end = 0;
        let mut next = |bytes: Option<u64>, copies: u32| {
            let stride =
                bytes.map_or(0, |bytes| bytes.next_multiple_of(GUARD_BYTES) + 2 * GUARD_BYTES);
            let area = Area { start: end, stride, copies };
            end += area.bytes();
            area
        };
        let size = |buffer| recipe.matrix(buffer).map(|matrix| matrix.bytes());
        let sets = INPUT_SETS.min(conditions.burst);
        let inputs = Buffer::INPUTS.map(|buffer| (buffer, next(size(buffer), sets)));
        let snapshots = || recipe.snapshots().iter().map(|snapshot| Some(snapshot.bytes.into()));
        let kept = snapshots().map(|bytes| next(bytes, 2)).collect();
        let outputs = Buffer::OUTPUTS.map(|buffer| (buffer, next(size(buffer), conditions.burst)));
        let snapshots = snapshots().map(|bytes| next(bytes, conditions.burst)).collect();
        let scratch = recipe
            .scratch
            .iter()
            .map(|scratch| next(Some(scratch.bytes), conditions.streams))
            .collect();
        let is_controlled = recipe.problem().is_ok_and(Problem::needs_control);
        let controls = Buffer::OUTPUTS
            .map(|buffer| (buffer, next(size(buffer).filter(|_| is_controlled), sets)));
        let pointer_arrays = next(recipe.pointer_array_bytes(), INPUT_SETS + conditions.burst);
        Areas { inputs, kept, outputs, snapshots, scratch, controls, pointer_arrays, bytes: end }
    }

    pub fn d(&self) -> Area {
        self.outputs[0].1
    }

    /// The offsets of all that a burst may write.
    pub fn written(&self) -> Range<u64> {
        self.d().start..self.controls[0].1.start
    }

    /// The offsets of the controls' outputs.
    pub fn written_by_controls(&self) -> Range<u64> {
        self.written().end..self.pointer_arrays.start
    }

    /// The offset of a launch's four arrays of addresses, which lie one after another.
    pub fn pointer_arrays_of(&self, launch: u32) -> u64 {
        self.pointer_arrays.buffer(set_of_control(launch).unwrap_or_else(|| INPUT_SETS + launch))
    }

    /// The offset of the first element that launch `launch` finds in `buffer`, if there is one.
    pub fn first_element(&self, recipe: &Recipe, buffer: Buffer, launch: u32) -> Option<u64> {
        let buffer = match buffer {
            Buffer::Scratch(index) => return Some(self.scratch.get(index)?.buffer(launch)),
            Buffer::Snapshot(index) if launch == CONTROL => {
                return Some(self.kept.get(index)?.buffer(1));
            }
            Buffer::Snapshot(index) => return Some(self.snapshots.get(index)?.buffer(launch)),
            Buffer::C if recipe.matrix(buffer).is_none() => Buffer::D,
            matrix => matrix,
        };
        let layout = recipe.matrix(buffer)?.layout;
        let outputs = if set_of_control(launch).is_some() { &self.controls } else { &self.outputs };
        let area = area_of(&self.inputs, buffer).or_else(|| area_of(outputs, buffer))?;
        Some(area.buffer(launch) + u64::from(layout.offset) * u64::from(layout.dtype.bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recipe::{
        Activation, Dtype, Layout, Order, Problem, ResultCheck, Scratch, ScratchKind, Snapshot,
    };

    #[test]
    fn each_launch_has_its_own_output_and_shares_inputs_and_scratch_in_turn() {
        let layout = Layout::new(Dtype::F16, Order::RowMajor, 40);
        let recipe = Recipe {
            scratch: vec![Scratch { name: "locks".into(), bytes: 12, kind: ScratchKind::Zeroed }],
            ..Recipe::without_steps(Problem::product(
                [30, 33, 37],
                layout,
                layout,
                Layout { offset: 3, ..layout },
            ))
        };
        let conditions = Conditions { burst: 6, streams: 3, ..Conditions::default() };
        let areas = Areas::of(&recipe, &conditions);
        let at = |buffer, launch| areas.first_element(&recipe, buffer, launch).unwrap();
        assert_eq!(at(Buffer::D, 5) - at(Buffer::D, 4), 3072 + 2 * GUARD_BYTES);
        assert_eq!(at(Buffer::D, 0) % 1024, 6);
        assert_eq!(at(Buffer::C, 1), at(Buffer::D, 1));
        assert!(at(Buffer::A, 0) == at(Buffer::A, 2) && at(Buffer::A, 0) != at(Buffer::A, 1));
        assert!(
            at(Buffer::Scratch(0), 1) == at(Buffer::Scratch(0), 4)
                && at(Buffer::Scratch(0), 0) != at(Buffer::Scratch(0), 2)
        );
        assert_eq!(areas.first_element(&recipe, Buffer::Bias, 0), None);
        assert!(areas.bytes <= recipe.device_bytes(&conditions));
    }

    #[test]
    fn a_problems_controls_read_each_input_set_and_write_apart_from_the_burst() {
        let layout = Layout::new(Dtype::F16, Order::ColumnMajor, 40);
        let mut problem = Problem::product([40, 33, 37], layout, layout, layout);
        let conditions = Conditions { burst: 3, ..Conditions::default() };
        let exact = Areas::of(&Recipe::without_steps(problem.clone()), &conditions);
        assert!(exact.written_by_controls().is_empty() && exact.written().end == exact.bytes);

        (problem.extras.activation, problem.extras.aux) = (Some(Activation::Gelu), Some(layout));
        let recipe = Recipe::without_steps(problem);
        let areas = Areas::of(&recipe, &conditions);
        assert!(areas.bytes <= recipe.device_bytes(&conditions));
        let at = |buffer, launch| areas.first_element(&recipe, buffer, launch).unwrap();
        let mut places = std::collections::HashSet::new();
        for set in 0..INPUT_SETS {
            assert_eq!(at(Buffer::A, control_of(set)), at(Buffer::A, set));
            for output in [Buffer::D, Buffer::AuxOutput] {
                let [own, control] = [set, control_of(set)].map(|launch| at(output, launch));
                assert!(areas.written().contains(&own));
                assert!(areas.written_by_controls().contains(&control));
                places.extend([own, control]);
            }
        }
        assert_eq!(places.len(), 8);
    }

    #[test]
    fn the_control_and_each_launch_have_their_own_copy_of_a_snapshot() {
        let snapshots = [10, 5000].map(|bytes| Snapshot { file: "any".into(), bytes });
        let check = ResultCheck::SameAsControl(snapshots.into());
        let recipe = Recipe { check, ..Job::health_check("any".into()).recipe };
        let places = |burst| {
            let conditions = Conditions { burst, ..Conditions::default() };
            let areas = Areas::of(&recipe, &conditions);
            assert!(areas.bytes <= recipe.device_bytes(&conditions));
            assert_eq!(areas.first_element(&recipe, Buffer::D, 0), None);
            [CONTROL, 0, 1].map(|at| areas.first_element(&recipe, Buffer::Snapshot(1), at).unwrap())
        };
        let [control, first, second] = places(3);
        assert!(control + 5000 < first && second - first == 5120 + 2 * GUARD_BYTES);
        assert_eq!(places(9)[0], control, "it outlasts a change of burst");
    }
}
