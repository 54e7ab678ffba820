//! The fake driver runs no PTX, so nothing is ever recorded here: `tests/gpu` has real traces.

use crate::machine::Machine;

#[test]
fn a_trace_that_recorded_nothing_says_how_to_build_and_keeps_the_old_file() {
    let machine = Machine::new();
    machine.write("old.json", "kept");
    let ran = machine.run("trace --out old.json -- ./client k.ptx healthy");
    assert_eq!(ran.exits(3).logs("STRESSD_TRACE=1 stressd nvcc").stdout, "");
    assert_eq!(machine.read("old.json"), "kept");
}

#[test]
fn a_stall_at_a_line_with_no_site_is_refused() {
    let ran =
        Machine::new().run("trace --stall kernels.cu:1,warp=0,ns=500 -- ./client k.ptx healthy");
    ran.exits(2).logs("no kernel has a site at kernels.cu:1");
}
