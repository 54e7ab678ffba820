//! `stressd sites` on machine code, with nvdisasm as the judge of what it writes.

mod common;

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use common::{Ran, Sandbox, items, repository, tool};
use regex::Regex;

const ARCHES: [&str; 4] = ["sm_80", "sm_90a", "sm_100a", "sm_120"];

fn build(sandbox: &Sandbox, source: &str, options: &str) {
    let (nvcc, source) = (tool("nvcc").unwrap(), repository(source));
    let mut command = Command::new(&nvcc);
    command.arg("-L").arg(nvcc.with_file_name("../lib")).arg(source).args(options.split(' '));
    Ran::of(command.current_dir(sandbox.path(""))).exits(0);
}

/// For each function its instructions, with the offsets of labels in their place.
fn disassembled(sandbox: &Sandbox, cubin: &str) -> BTreeMap<String, Vec<String>> {
    let mut nvdisasm = Command::new(tool("cuda-gdb").unwrap().with_file_name("nvdisasm"));
    let text = Ran::of(nvdisasm.args(["-c", "-ndf"]).arg(sandbox.path(cubin))).exits(0).stdout;
    let [instruction, label] =
        [r"^\s*/\*[0-9a-f]+\*/\s+(.*?) ?;", r"`\((\.L_x_\d+)\)"].map(|it| Regex::new(it).unwrap());
    let function = |section: &str| {
        let (mut code, mut labels) = (Vec::new(), BTreeMap::new());
        for line in section.lines() {
            code.extend(instruction.captures(line).map(|found| found[1].replace(".reuse", "")));
            labels.extend(line.strip_suffix(':').map(|name| (name, 16 * code.len())));
        }
        let offset = |found: &regex::Captures| format!("@{}", labels[&found[1]]);
        let code = code.iter().map(|text| label.replace_all(text, offset).into());
        (section.split([',', ' ']).next().unwrap().to_owned(), code.collect())
    };
    text.split("\t.section\t.text.").skip(1).map(function).collect()
}

/// Of the branch at this index, while UR2 is 0.
fn target(code: &[String], at: usize) -> usize {
    match code[at].strip_prefix("BRXU UR2 0x") {
        Some(distance) => at + 1 + usize::from_str_radix(distance, 16).unwrap() / 16,
        None => code[at].strip_prefix("BRA @").unwrap().parse::<usize>().unwrap() / 16,
    }
}

/// Returns the number of its sites.
fn check_patch(sandbox: &Sandbox, cubin: &str) -> usize {
    let listing =
        sandbox.run(&format!("sites {cubin} --json --emit patched.cubin")).exits(0).json();
    assert_eq!(listing["left_alone"], serde_json::json!([]));
    let (before, after) = (disassembled(sandbox, cubin), disassembled(sandbox, "patched.cubin"));
    let scratch = Regex::new(
        r"^(NOP|BRXU UR2|(UMOV|UIADD3|ULOP3\.LUT|USHF\S*) UR[0-3],|NANOSLEEP\.WARP UR2$|STG\.E \[(RZ\.U32\+)?UR2\], R1$)",
    )
    .unwrap();
    let names_scratch = Regex::new(r"\bUR[0-3]\b").unwrap();
    for (function, own) in &before {
        let (patched, mut restored) = (&after[function], after[function][..own.len()].to_vec());
        let mut added: BTreeMap<usize, &String> =
            patched.iter().enumerate().skip(own.len()).collect();
        for site in items(&listing["sites"]).iter().filter(|site| site["function"] == **function) {
            let at = site["offset"].as_u64().unwrap() as usize / 16;
            let moved = target(patched, at) + 6;
            let keeps_ur2 = patched[0] != own[0]
                && !own.iter().any(|it| it.contains("CALL.ABS") || it.contains("NANOSLEEP "));
            assert_eq!(patched[at].starts_with("BRXU"), keeps_ur2, "{function} of {cubin}");
            restored[at] = added.remove(&moved).unwrap().clone();
            assert!(restored[at].contains(site["opcode"].as_str().unwrap()), "{site}");
            assert_eq!(*added.remove(&(moved + 1)).unwrap(), format!("BRA @{}", 16 * (at + 1)));
        }
        if patched[0] != own[0] {
            let prologue = Vec::from_iter(added.split_off(&target(patched, 0)).into_values());
            let end = prologue.iter().position(|it| *it == "BRA @16").unwrap();
            restored[0] = prologue[end - 1].clone();
            let results =
                prologue.iter().filter(|it| names_scratch.is_match(it) && !scratch.is_match(it));
            assert!(results.map(|it| &it[..8]).eq(["R2UR UR0", "R2UR UR1"]), "{prologue:#?}");
            let table = format!("(__stressd_sites_{function})");
            assert_eq!(prologue.iter().filter(|it| it.contains(&table)).count(), 2);
        }
        assert_eq!(&restored, own, "{function} of {cubin}");
        added
            .values()
            .for_each(|it| assert!(scratch.is_match(it), "{it} touches the kernel's state"));
    }
    items(&listing["sites"]).len()
}

#[test]
#[cfg_attr(not(feature = "system-tools"), ignore = "needs nvdisasm, which .ci/run fetches")]
fn a_patched_kernel_keeps_each_instruction_and_its_sites_touch_only_the_scratch_registers() {
    let sandbox = Sandbox::new().with_all_tools();
    for arch in ARCHES {
        let on_hopper =
            ["phase_lap", "peer_read", "early_read"].into_iter().filter(|_| arch != "sm_80");
        for program in on_hopper.chain(["refill_race", "semaphore_reset"]) {
            let cubin = format!("{program}-{arch}.cubin");
            build(
                &sandbox,
                &format!("tests/programs/{program}.cu"),
                &format!("-cubin -arch={arch} -o {cubin}"),
            );
            assert!(check_patch(&sandbox, &cubin) >= 5, "{cubin}");
        }
    }
}

#[test]
#[cfg_attr(not(feature = "system-tools"), ignore = "needs nvdisasm, which .ci/run fetches")]
fn a_function_that_was_compiled_separately_gets_sites_too() {
    let sandbox = Sandbox::new().with_all_tools();
    for arch in ARCHES {
        for (source, object) in [("early_flag", "a.o"), ("early_flag_publish", "b.o")] {
            build(
                &sandbox,
                &format!("tests/programs/{source}.cu"),
                &format!("-dc -arch={arch} -o {object}"),
            );
        }
        sandbox.run("sites a.o").exits(2).logs("still to be linked");
        let mut link = Command::new(tool("nvcc").unwrap());
        link.args([
            "-dlink",
            "-cubin",
            "-cudadevrt=none",
            "-arch",
            arch,
            "a.o",
            "b.o",
            "-o",
            "linked.cubin",
        ]);
        Ran::of(link.current_dir(sandbox.path(""))).exits(0);
        check_patch(&sandbox, "linked.cubin");
        sandbox
            .run("sites linked.cubin")
            .exits(0)
            .prints("ATOM at offset 0x")
            .prints(" of publish");
    }
}

#[test]
fn a_program_a_library_and_a_fat_binary_list_the_same_sites_by_their_lines() {
    let sandbox = Sandbox::new().with_all_tools();
    let listings =
        ["-o program", "-shared -Xcompiler=-fPIC -o program", "-fatbin -o program"].map(|form| {
            build(
                &sandbox,
                "tests/programs/peer_read.cu",
                &format!("-arch=sm_90a -lineinfo {form}"),
            );
            sandbox.run("sites program --json").exits(0).json()["sites"].take()
        });
    assert!(listings.iter().all(|sites| *sites == listings[0]));
    sandbox.run("sites program").exits(0).prints("UCGABAR_WAIT at peer_read.cu:");
    sandbox.run("sites program --kernel nothing").exits(2).logs("--kernel");
    sandbox.run("sites program --arch sm_80").exits(2).logs("but for sm_90");
    fs::rename(sandbox.path("program"), sandbox.path("libcublas.so.13")).unwrap();
    sandbox.run("sites libcublas.so.13").exits(2).logs("closed libraries");
}

#[test]
#[cfg_attr(not(feature = "system-tools"), ignore = "needs nvdisasm, which .ci/run fetches")]
fn a_read_beside_an_asynchronous_copy_and_a_surface_get_sites() {
    let sandbox = Sandbox::new().with_all_tools();
    for arch in ARCHES {
        build(
            &sandbox,
            "tests/fixtures/machine_code/accesses.cu",
            &format!("-cubin -arch={arch} -o a.cubin"),
        );
        let (listing, code) = (
            sandbox.run("sites a.cubin --json").exits(0).json(),
            disassembled(&sandbox, "a.cubin"),
        );
        let instruction = |site: &serde_json::Value| {
            code[site["function"].as_str().unwrap()][site["offset"].as_u64().unwrap() as usize / 16]
                .clone()
        };
        let sites = Vec::from_iter(items(&listing["sites"]).iter().map(instruction));
        for start in ["LDS R", "SULD", "SUST"] {
            assert!(sites.iter().any(|it| it.starts_with(start)), "{start} in {sites:#?}");
        }
    }
}

#[test]
fn a_file_that_is_cut_short_is_bad_input() {
    let sandbox = Sandbox::new().with_all_tools();
    for form in ["-cubin -o whole", "-fatbin -o whole", "-o whole"] {
        build(&sandbox, "tests/programs/peer_read.cu", &format!("-arch=sm_90a {form}"));
        let whole = fs::read(sandbox.path("whole")).unwrap();
        for end in [4, 19, 70, whole.len() / 2, whole.len() - 1] {
            sandbox.write("cut", &whole[..end]);
            sandbox.run("sites cut").exits(2).logs("damaged or cut short");
        }
    }
}
