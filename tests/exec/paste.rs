//! The line to paste.

use std::fs;

use object::{Object, ObjectSection};

use crate::common::{Ran, tool};
use crate::machine::{Found, KERNELS, Machine, line_of};

fn hunt(kernel: &str, with_a_line: &str) -> (Machine, Found) {
    let machine = Machine::new().with_all_tools();
    let found = Found::in_summary(machine.hunt_in_its_own_build(kernel, with_a_line));
    (machine, found)
}

fn code_of_corrupts(file: &[u8]) -> Vec<u8> {
    let start = (0..file.len()).find(|&at| file[at..].starts_with(b"\x7fELF")).unwrap();
    let cubin = object::File::parse(&file[start..]).unwrap();
    cubin.section_by_name(".text.corrupts").unwrap().data().unwrap().into()
}

#[test]
fn the_line_that_is_given_was_run_as_the_users_own_build_of_it() {
    let (machine, found) = hunt("corrupts", "exit 1");
    let (pasted, report) = (&found.finding()["leads"]["to_paste"], found.file("report.md"));
    let (code, line) =
        (pasted["code"].as_str().unwrap(), line_of(KERNELS, "the stall of corrupts"));
    assert!(code.starts_with("if (threadIdx.x / 32 == 2) __nanosleep(") && report.contains(code));
    assert!(pasted["above"]["line"] == line && report.contains("3 of 3"), "{report}");
    assert!(found.summary["findings"][0]["to_paste"].to_string().contains(code));

    let mut lines = Vec::from_iter(KERNELS.lines());
    lines.insert(line - 1, code);
    machine.write("pasted.cu", lines.join("\n"));
    let mut nvcc = machine.program(tool("nvcc").unwrap().to_str().unwrap());
    Ran::of(nvcc.args("-arch=sm_90a -lineinfo -cubin pasted.cu".split(' '))).exits(0);
    let code_in = |name| code_of_corrupts(&fs::read(machine.path(name)).unwrap());
    assert!(code_in("tried") == code_in("pasted.cubin"));
}

#[test]
fn a_line_with_which_the_command_passes_is_not_given() {
    let (machine, found) = hunt("corrupts", "exit 0");
    assert!(machine.path("tried").exists());
    found.is_minimal("wrong-result", "corrupts");
}

#[test]
fn a_line_with_which_the_command_hangs_is_given() {
    for kernel in ["freezes", "hangs"] {
        let (_machine, found) = hunt(kernel, "exec ./client k.ptx always freezes");
        let report = found.file("report.md");
        assert!(report.contains("if (threadIdx.x / 32 == 2) __nanosleep("), "{report}");
    }
}

#[test]
fn a_line_with_which_the_command_is_only_slow_is_not_given_for_a_hang() {
    let (machine, found) = hunt("freezes", "exec ./client k.ptx launches=1 takes=800 healthy");
    assert!(machine.path("tried").exists());
    found.is_minimal("hang", "freezes");
}
