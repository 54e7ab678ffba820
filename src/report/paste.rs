//! A stall as a line that a user pastes into their own kernel, so that it fails without stressd.

use super::stall_source::{LaunchShape, stall_line};
use crate::case::{ProgramKernel, Stall};

/// With no sites around it, a sleep begins at another moment, so it gets this many times as long.
const MARGIN: u32 = 2;

/// It stalls every visit of every launch, since one line cannot count them.
pub fn line_to_paste(stall: &Stall, kernel: &ProgramKernel) -> String {
    let threads = kernel.block.into_iter().fold(1, u32::saturating_mul);
    // Other launches of the kernel may have a larger grid.
    let is_deep = [kernel.grid, kernel.block].map(|sides| sides[1..] != [1, 1]);
    let shape = LaunchShape { is_deep, ctas: u32::MAX, warps: threads.div_ceil(32) };
    stall_line(&Stall { ns: MARGIN * stall.ns, ..stall.clone() }, &shape, Vec::new())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::{Pick, Site, Visits};

    fn line(block: [u32; 3], change: impl Fn(&mut Stall)) -> String {
        let (site, visits) =
            (Site::example("bar.sync", 9, "sync();").into(), Visits { skip: 3, count: 50 });
        let mut stall =
            Stall { site, launches: Pick::only(3), ctas: Pick::ALL, warps: 2, visits, ns: 2000 };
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
