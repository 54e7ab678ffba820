//! A stall as a line that a user pastes into their own kernel, so that it fails without stressd.

use std::time::Duration;

use super::stall_source::{LaunchShape, stall_line};
use crate::case::{ProgramKernel, Stall};

/// With no sites around it, a sleep begins at another moment, so it gets this many times as long.
const MARGIN: u32 = 2;
/// A turn of a loop in which warps wait for each other is taken to last at least this long.
const SHORTEST_TURN_NS: u32 = 500;

/// It stalls every visit of every launch, since one line cannot count them.
pub fn line_to_paste(stall: &Stall, kernel: &ProgramKernel) -> String {
    let threads = kernel.block.into_iter().fold(1, u32::saturating_mul);
    // Other launches of the kernel may have a larger grid.
    let is_deep = [kernel.grid, kernel.block].map(|sides| sides[1..] != [1, 1]);
    let shape = LaunchShape { is_deep, ctas: u32::MAX, warps: threads.div_ceil(32) };
    stall_line(&Stall { ns: MARGIN * stall.ns, ..stall.clone() }, &shape, Vec::new())
}

/// How long work that takes `usual` could take with the line in a loop, and still be only slow.
pub fn slowed_by_line(usual: Duration, stall: &Stall) -> Duration {
    usual * (1 + MARGIN * stall.ns / SHORTEST_TURN_NS)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::{Pick, Site, Visits};

    fn stall() -> Stall {
        let (site, visits) =
            (Site::example("bar.sync", 9, "sync();").into(), Visits { skip: 3, count: 50 });
        Stall { site, launches: Pick::only(3), ctas: Pick::ALL, warps: 2, visits, ns: 2000 }
    }

    #[test]
    fn a_loop_that_sleeps_in_every_turn_is_only_slow() {
        let (turns, stall) = (10_000, Stall { ns: 50_000, ..stall() });
        let (turn, sleep) = (Duration::from_micros(1), Duration::from_micros(100));
        let allowed = slowed_by_line(turns * turn, &stall);
        assert!((turns * (turn + sleep)..Duration::from_secs(3)).contains(&allowed));
    }

    fn line(block: [u32; 3], change: impl Fn(&mut Stall)) -> String {
        let mut stall = stall();
        change(&mut stall);
        let kernel = ProgramKernel {
            symbol: "k".into(),
            code: String::new(),
            grid: [8, 1, 1],
            block,
            stalls_inside_a_line: false,
        };
        line_to_paste(&stall, &kernel)
    }

    #[test]
    fn the_line_tests_only_what_the_stall_needs() {
        assert_eq!(line([256, 1, 1], |_| {}), "if (threadIdx.x / 32 == 1) __nanosleep(4000);");
        assert_eq!(line([64, 1, 1], |stall| stall.warps = 7), "__nanosleep(4000);");
        assert!(
            line([8, 8, 2], |_| {})
                .contains("blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) / 32 == 1")
        );
        assert_eq!(
            line([256, 1, 1], |stall| (stall.ctas, stall.warps) =
                (Pick { first: 1, every: 2 }, 0xf0)),
            "if (blockIdx.x % 2 == 1 && (0xf0 >> threadIdx.x / 32 & 1)) __nanosleep(4000);"
        );
    }
}
