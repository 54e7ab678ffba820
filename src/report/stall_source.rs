//! A stall as a line of CUDA, for a reproducer and for a user's own kernel alike.

use crate::case::{Pick, Stall, Visits};

/// The shape of the launches that the line is for.
pub struct LaunchShape {
    /// Whether the grid and the block have more than one dimension.
    pub is_deep: [bool; 2],
    pub ctas: u32,
    pub warps: u32,
}

/// The stall's warps among so many, unless they are all of them.
fn some_warps(stall: &Stall, warps: u32) -> Option<u32> {
    let all = Stall::first_warps(warps);
    Some(stall.warps & all).filter(|&some| some != all)
}

/// It tests the CTA and the warp where some fail that, and then what `more` holds.
pub fn stall_line(stall: &Stall, shape: &LaunchShape, more: Vec<String>) -> String {
    let linear = |index: &str, size: &str, is_deep: bool| match is_deep {
        false => format!("{index}.x"),
        true => format!("({index}.x + {size}.x * ({index}.y + {size}.y * {index}.z))"),
    };
    let cta = linear("blockIdx", "gridDim", shape.is_deep[0]);
    let thread = linear("threadIdx", "blockDim", shape.is_deep[1]);
    let of_warps = some_warps(stall, shape.warps).map(|warps| match warps.is_power_of_two() {
        true => format!("{thread} / 32 == {}", warps.ilog2()),
        false => format!("({warps:#x} >> {thread} / 32 & 1)"),
    });
    let tests = pick_test(&cta, stall.ctas, shape.ctas).into_iter().chain(of_warps).chain(more);
    match Vec::from_iter(tests).join(" && ").as_str() {
        "" => format!("__nanosleep({});", stall.ns),
        tests => format!("if ({tests}) __nanosleep({});", stall.ns),
    }
}

/// The test for an index below `count`, if any fails it.
pub fn pick_test(index: &str, pick: Pick, count: u32) -> Option<String> {
    match pick {
        Pick::ALL => None,
        Pick { first: 0, .. } if count <= 1 => None,
        Pick { first, every: 0 } => Some(format!("{index} == {first}")),
        Pick { first, every: 1 } => Some(format!("{index} >= {first}")),
        Pick { first, every } if first < every => Some(format!("{index} % {every} == {first}")),
        Pick { first, every } => {
            Some(format!("{index} >= {first} && {index} % {every} == {}", first % every))
        }
    }
}

/// It also counts the visit, in an `unsigned` that starts at 0.
pub fn visits_test(counter: &str, visits: Visits) -> String {
    match (visits.skip, visits.count) {
        (skip, 1) => format!("{counter}++ == {skip}"),
        (0, count) => format!("{counter}++ < {count}"),
        (skip, count) => format!("{counter}++ - {skip} < {count}"),
    }
}
