//! Where a trial's buffers lie in the worker's one allocation.

use crate::case::Conditions;
use crate::protocol::Job;
use crate::recipe::{Buffer, GUARD_BYTES, INPUT_SETS, Recipe};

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

/// A trial's buffers: `areas` from the address `base`.
pub struct Buffers<'a> {
    pub job: &'a Job,
    pub areas: Areas,
    pub base: u64,
}

/// The inputs come first, so that they stay in place while bursts of other lengths follow.
pub struct Areas {
    /// A, B, C and the bias, with a copy for each input set. One that the problem lacks is empty.
    pub inputs: [(Buffer, Area); 4],
    /// Each snapshot as it is, and as the control left it.
    pub kept: Vec<Area>,
    /// A copy for each launch.
    pub outputs: Area,
    /// Likewise.
    pub snapshots: Vec<Area>,
    /// A copy for each stream.
    pub scratch: Vec<Area>,
    pub bytes: u64,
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
        let inputs = [Buffer::A, Buffer::B, Buffer::C, Buffer::Bias]
            .map(|buffer| (buffer, next(size(buffer), sets)));
        let snapshots = || recipe.snapshots().iter().map(|snapshot| Some(snapshot.bytes.into()));
        let kept = snapshots().map(|bytes| next(bytes, 2)).collect();
        let outputs = next(size(Buffer::D), conditions.burst);
        let snapshots = snapshots().map(|bytes| next(bytes, conditions.burst)).collect();
        let scratch = recipe
            .scratch
            .iter()
            .map(|scratch| next(Some(scratch.bytes), conditions.streams))
            .collect();
        Areas { inputs, kept, outputs, snapshots, scratch, bytes: end }
    }

    /// The offset of the first element that launch `launch` finds in `buffer`, if there is one.
    pub fn first_element(&self, recipe: &Recipe, buffer: Buffer, launch: u32) -> Option<u64> {
        let (buffer, area) = match buffer {
            Buffer::Scratch(index) => return Some(self.scratch.get(index)?.buffer(launch)),
            Buffer::Snapshot(index) if launch == CONTROL => {
                return Some(self.kept.get(index)?.buffer(1));
            }
            Buffer::Snapshot(index) => return Some(self.snapshots.get(index)?.buffer(launch)),
            Buffer::C if recipe.matrix(buffer).is_some() => self.inputs[2],
            Buffer::C | Buffer::D => (Buffer::D, self.outputs),
            input => *self.inputs.iter().find(|(held, _)| *held == input)?,
        };
        let layout = recipe.matrix(buffer)?.layout;
        Some(area.buffer(launch) + u64::from(layout.offset) * u64::from(layout.dtype.bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recipe::{
        Dtype, Layout, Order, Problem, ResultCheck, Scratch, ScratchKind, Snapshot,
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
