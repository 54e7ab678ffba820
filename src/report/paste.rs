//! A stall as a line that a user pastes into their own kernel, so that it fails without stressd.

use super::stall_source::{LaunchShape, some_warps, stall_line, visits_test};
use crate::case::{Frame, Pick, ProgramKernel, Stall};

pub struct Paste<'a> {
    /// It goes just `above` or `below` this line.
    pub at: &'a Frame,
    pub side: &'static str,
    pub line: String,
    /// A counter that the line needs at the start of its function.
    pub counter: Option<&'static str>,
}

/// The line stalls every launch, and unless the stall skips some, every visit.
pub fn paste<'a>(stall: &'a Stall, kernel: &ProgramKernel) -> Option<Paste<'a>> {
    let at = stall.site.own_frame()?;
    let side = if kernel.stalls_inside_a_line { "below" } else { "above" };
    let threads = kernel.block.into_iter().fold(1, u32::saturating_mul);
    let warps = threads.div_ceil(32);
    if at.file.ends_with(".py") {
        let line = triton(some_warps(stall, warps), stall.ctas, stall.ns);
        return Some(Paste { at, side, line, counter: None });
    }
    // Other launches of the kernel may have a larger grid.
    let is_deep = [kernel.grid, kernel.block].map(|sides| sides[1..] != [1, 1]);
    let shape = LaunchShape { is_deep, ctas: u32::MAX, warps };
    let counter = (stall.visits.skip > 0).then_some("unsigned visits = 0;");
    let of_visits = counter.map(|_| visits_test("visits", stall.visits));
    Some(Paste { at, side, line: stall_line(stall, &shape, Vec::from_iter(of_visits)), counter })
}

/// Triton has no word for a warp or for a sleep.
fn triton(warps: Option<u32>, ctas: Pick, ns: u32) -> String {
    let (warps, Pick { first, every }) = (warps.unwrap_or(u32::MAX), ctas);
    let cta = match every {
        0 | 1 => String::new(),
        _ => format!(
            " mov.u32 $0, %ctaid.x; rem.u32 $0, $0, {every}; setp.eq.and.u32 p, $0, {first}, p;"
        ),
    };
    format!(
        "tl.inline_asm_elementwise(\"{{ .reg .pred p; mov.u32 $0, %tid.x; shr.u32 $0, $0, 5; \
         shr.u32 $0, {warps:#x}, $0; and.b32 $0, $0, 1; setp.ne.u32 p, $0, 0;{cta} @p nanosleep.u32 {ns}; }}\", \
         \"=r\", [], dtype=tl.int32, is_pure=False, pack=1)"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::{Site, Visits};

    fn line(block: [u32; 3], change: impl Fn(&mut Stall)) -> String {
        let (site, visits) =
            (Site::example("bar.sync", 9, "sync();").into(), Visits { skip: 0, count: 50 });
        let mut stall =
            Stall { site, launches: Pick::only(3), ctas: Pick::ALL, warps: 2, visits, ns: 4000 };
        change(&mut stall);
        let kernel = ProgramKernel {
            symbol: "k".into(),
            code: String::new(),
            grid: [8, 1, 1],
            block,
            stalls_inside_a_line: false,
        };
        paste(&stall, &kernel).unwrap().line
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
            line([256, 1, 1], |stall| (stall.ctas, stall.warps, stall.visits.skip) =
                (Pick { first: 1, every: 2 }, 0xf0, 3)),
            "if (blockIdx.x % 2 == 1 && (0xf0 >> threadIdx.x / 32 & 1) && visits++ - 3 < 50) __nanosleep(4000);"
        );
    }
}
