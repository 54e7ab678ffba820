//! `stressd triage`, with a stand-in for cuda-gdb.

mod common;

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use common::{Ran, Sandbox, items, names_in, repository, tool};
use object::read::elf::{ElfFile64, FileHeader};
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol};
use serde_json::json;

/// The header of a device coredump, and one empty section.
fn empty_dump() -> Vec<u8> {
    let mut dump = vec![0; 128];
    dump[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    // ET_CORE, EM_CUDA, and the place, size and number of the section headers.
    for (at, byte) in [(16, 4), (18, 190), (40, 64), (58, 64), (60, 1)] {
        dump[at] = byte;
    }
    dump
}

/// A cuda-gdb in `folder` that prints what the real one did for a dump, and then runs `last`.
fn add_debugger(sandbox: &Sandbox, folder: &str, version: &str, name: &str, last: &str) {
    let transcript = repository(&format!("tests/fixtures/coredumps/{name}.gdb.txt"));
    sandbox.write(&format!("{folder}/bin/cuda-gdb.txt"), fs::read(transcript).unwrap());
    let script = format!(
        "#!/bin/sh\n[ \"$1\" = --version ] && exec echo 'cuda-gdb {version}'\ncat \"$0.txt\"\n{last}\n"
    );
    let program = sandbox.write(&format!("{folder}/bin/cuda-gdb"), script);
    fs::set_permissions(program, fs::Permissions::from_mode(0o755)).unwrap();
}

fn triage_of(name: &str, last: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("core", empty_dump());
    add_debugger(&sandbox, "cuda", "13.1", name, last);
    sandbox.set("tools.cuda", "'cuda'");
    sandbox
}

/// What cuda-gdb 12.4 says of a module that a newer compiler has made.
const TOO_OLD: &str = "echo 'warning: CUDA ELF Image contains unknown ABI version: 8' >&2";

#[test]
fn triage_groups_the_warps_by_where_they_stand() {
    let sandbox = triage_of("hang_phase_lap.all_warps", "");
    sandbox.run("triage core").exits(0).prints("14 warps at").prints("(1,0,0) warp 3");
    let triage = sandbox.run("triage core --json").exits(0).json();
    assert_eq!([&triage["kernel"], &triage["grid"]], [&json!("pipeline"), &json!([8, 1, 1])]);
    assert!(names_in(&sandbox.path("tmp")).is_empty());
}

#[test]
fn triage_keeps_what_a_crashing_debugger_said() {
    let sandbox = triage_of("global_store", "kill -KILL $$");
    sandbox.run("triage core").exits(0).prints("Warp Illegal Address").prints("cuda-gdb crashed");
}

#[test]
fn triage_turns_to_another_debugger_only_if_the_first_cannot_read_the_dump() {
    let other_is_used = |name: &str, last: &str| {
        let sandbox = triage_of(name, last);
        let trace = format!("touch '{}'", sandbox.path("used").display());
        add_debugger(&sandbox, "cuda/cuda-12", "12.9", "shared_store", &trace);
        let triage = sandbox.run("triage core --json").exits(0).json();
        assert_eq!(triage["kernel"] == "shared_store", sandbox.path("used").exists(), "{triage}");
        triage["kernel"] == "shared_store"
    };
    assert!(other_is_used("global_store", "kill -ABRT $$"));
    assert!(other_is_used("global_store.12.4", TOO_OLD));
    assert!(!other_is_used("barrier_counts", ""));
}

#[test]
fn triage_keeps_a_named_exception_over_the_warps_of_a_debugger_that_is_too_old() {
    let sandbox = triage_of("global_store", "kill -KILL $$");
    add_debugger(&sandbox, "cuda/cuda-12", "12.4", "global_store.12.4", TOO_OLD);
    sandbox.run("triage core").exits(0).prints("Exception: Warp Illegal Address");
}

#[test]
fn triage_does_not_rule_out_an_exception_with_a_debugger_that_is_too_old() {
    let ran = triage_of("global_store.12.4", TOO_OLD).run("triage core").exits(0);
    ran.prints("Exception: unknown").prints("cuda-gdb is older than").prints("2 warps at");
}

#[test]
fn triage_tells_a_wrong_file_from_a_missing_debugger() {
    let sandbox = Sandbox::new();
    sandbox.write("core", empty_dump());
    sandbox.write("cut", &empty_dump()[..80]);
    sandbox.run("triage gone").exits(2).logs("gone");
    sandbox.run("triage stressd.toml").exits(2).logs("not a CUDA device coredump");
    sandbox.run("triage cut").exits(2).logs("cut short");
    sandbox.run("triage core").exits(3).logs("install conda-forge's cuda-gdb");
}

/// A dump that holds this cubin as the driver leaves it: the kernel's section and symbols have their
/// address, and its relocations are still listed.
fn dump_with(mut cubin: Vec<u8>, kernel: &str, address: u64) -> Vec<u8> {
    let elf = ElfFile64::<LittleEndian>::parse(&*cubin).unwrap();
    let code = elf.symbol_by_name(kernel).unwrap().section_index().unwrap();
    let sh_addr = elf.elf_header().e_shoff(LittleEndian) as usize + 64 * code.0 + 16;
    let (symbols, _) = elf.section_by_name(".symtab").unwrap().file_range().unwrap();
    let in_code = elf.symbols().filter(|symbol| symbol.section_index() == Some(code));
    let st_values = in_code.map(|symbol| symbols as usize + 24 * symbol.index().0 + 8);
    for at in Vec::from_iter(st_values.chain([sh_addr])) {
        cubin[at..at + 8].copy_from_slice(&address.to_le_bytes());
    }
    let mut head = empty_dump();
    // The one section's type, which is CUDBG_SHT_RELF_IMG, and its offset and size.
    head[68..72].copy_from_slice(&0x8000_0007_u32.to_le_bytes());
    head[88..104].copy_from_slice([128, cubin.len() as u64].map(u64::to_le_bytes).as_flattened());
    [head, cubin].concat()
}

#[test]
#[cfg_attr(not(feature = "system-tools"), ignore = "needs nvdisasm, which .ci/run fetches")]
fn triage_gives_the_line_and_instruction_of_warps_in_a_patched_kernel() {
    /// Where most warps of the transcript stand.
    const PC: u64 = 0x7f4e_7f7a_e1f0;
    let sandbox = triage_of("hang_phase_lap.all_warps", "");
    let nvdisasm = tool("cuda-gdb").unwrap().with_file_name("nvdisasm");
    symlink(nvdisasm, sandbox.path("cuda/bin/nvdisasm")).unwrap();
    let builder = Sandbox::new().with_all_tools();
    let mut nvcc = Command::new(tool("nvcc").unwrap());
    nvcc.args(["-cubin", "-arch=sm_90a", "-lineinfo", "-o"]).arg(builder.path("own.cubin"));
    Ran::of(nvcc.arg(repository("tests/programs/double_arrive.cu"))).exits(0);
    let listing = builder.run("sites own.cubin --json --emit patched.cubin").exits(0).json();
    let is_wanted = |site: &&serde_json::Value| site.to_string().contains("SYNC(SECOND_HALF)");
    let site = items(&listing["sites"]).iter().find(is_wanted).unwrap();

    let (patched, after_barrier) =
        (fs::read(builder.path("patched.cubin")).unwrap(), site["offset"].as_u64().unwrap() + 16);
    let kernel = site["function"].as_str().unwrap();
    sandbox.write("core", dump_with(patched, kernel, PC - after_barrier));
    let triage = sandbox.run("triage core --json").exits(0).json();
    let group = items(&triage["groups"]).iter().find(|group| group["count"] == 14).unwrap();
    assert_eq!(group["at"][0]["text"], "PAIR_SYNC(SECOND_HALF);", "{triage:#}");
    assert!(group["instruction"].as_str().unwrap().starts_with("BAR.SYNC"), "{triage:#}");
}
