//! Modules that come as machine code, from a plain nvcc.

use super::*;
use crate::coredump::instructions_around;

const MIRROR: &str = "extern \"C\" __global__ void NAME(int* p) {\n  __shared__ int s[64];\n  \
    s[threadIdx.x] = *p;\n  __syncthreads();\n  p[threadIdx.x] = s[63 - threadIdx.x];\n}\n";

impl Machine {
    fn that_patches(wanted: Option<&str>) -> Machine {
        let (mut machine, wanted) = (Machine::new(), wanted.map(|it| Regex::new(it).unwrap()));
        machine
            .compilers
            .patch(&machine.toolkit, &[90], wanted.as_ref(), &Cancel::default())
            .unwrap();
        fs::write(machine.path("k.cu"), MIRROR).unwrap();
        machine
    }

    /// With a plain nvcc, to the file that the client loads.
    fn build(&self, kernel: &str, options: &str) {
        let nvcc = self.toolkit.nvcc().unwrap().path.display();
        self.shell(&format!("'{nvcc}' -DNAME={kernel} -lineinfo {options} k.cu -o kept"));
    }

    fn loads_the_original(&self, load: &str) {
        self.shell(&format!("{load} && cmp kept loaded"));
    }
}

#[test]
fn machine_code_is_patched_in_whichever_form_it_is_loaded() {
    let machine = Machine::that_patches(None);
    let two = "-gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90a,code=sm_90a";
    for (options, function) in [
        ("-cubin -arch=sm_90", "cuModuleLoadData"),
        ("-cubin -arch=sm_90a", "cuModuleLoad"),
        (
            &format!("-fatbin {two} --compress-mode=size -Xfatbin=-compress-all"),
            "cuLibraryLoadData",
        ),
        (&format!("-fatbin {two} --compress-mode=speed -Xfatbin=-compress-all"), "cuModuleLoad"),
        ("-fatbin -arch=sm_90", "wrapped"),
    ] {
        machine.build("k", options);
        machine.shell(&format!("./opening load {function}"));
        let table = machine.loaded_table("k");
        let lines = table.sites.iter().map(|it| (&*it.site.opcode, it.site.frames[0].line));
        let expected = [("LDG", 3), ("STS", 3), ("BAR", 4), ("LDS", 5), ("STG", 5)];
        assert_eq!(
            (Vec::from_iter(lines), &*machine.warnings()),
            (expected.into(), ""),
            "{options}"
        );
    }
    let in_build = |usual| Builds { usual, ..Builds::default() };
    let [module] = &machine.run(LOAD, &in_build(Build::SyncSites))[..] else { panic!() };
    assert_eq!((&module.kernels, module.builds.len()), (&vec!["k".into()], 3));
    assert_eq!(machine.loaded_table("k").sites.len(), 1);
    machine.run(&format!("{LOAD} && cmp kept loaded"), &in_build(Build::Untouched));
    machine.loads_the_original("./opening load chosen");

    machine.shell(LOAD);
    let site = machine.loaded_table("k").sites_in("k").remove(2).site;
    let (cubins, cuda_gdb) =
        (machine.compilers.patched_cubins_with("k"), machine.toolkit.cuda_gdb());
    if let Ok(cuda_gdb) = cuda_gdb {
        let around = instructions_around(&site, &cubins[0], &cuda_gdb.path, &|| false).unwrap();
        let marked = Vec::from_iter(around.iter().filter(|line| line.starts_with("->")));
        assert!(marked.len() == 1 && marked[0].contains("BAR.SYNC"), "{around:#?}");
        assert!(around.concat().contains("LDS") && !around.concat().contains("UR2"), "{around:#?}");
    }
}

#[test]
fn a_fat_binary_that_the_driver_would_compile_is_rewritten_as_ptx() {
    let machine = Machine::that_patches(None);
    machine.build("k", "-fatbin -arch=sm_80");
    machine.shell(LOAD);
    assert!(machine.is_rewritten("loaded") && fs::read_to_string(machine.path("loaded")).is_ok());
    machine.build("k", "-fatbin -gencode=arch=compute_80,code=sm_80");
    machine.loads_the_original(LOAD);
}

#[test]
fn closed_machine_code_is_neither_patched_nor_kept() {
    let machine = Machine::that_patches(None);
    machine.build("k", "-fatbin -arch=sm_90");
    machine.shell(
        "cp opening libcublasLt.so.13 && echo '.globl image; .section .rodata; .balign 8; image: .incbin \"kept\"' > i.s && \
         cc -shared i.s -o libcudnn_ops.so.9",
    );
    machine.loads_the_original("./libcublasLt.so.13 load cuLibraryLoadData");
    machine.loads_the_original("IMAGE_IN=./libcudnn_ops.so.9 ./opening load cuLibraryLoadData");
    for arch in ["sm_90", "sm_80"] {
        machine.build("nvjet_tst_64x8", &format!("-fatbin -arch={arch}"));
        machine.loads_the_original(LOAD);
    }
    machine.build("nvjet_tst_64x8", "-ptx -arch=sm_90");
    machine.loads_the_original(LOAD);
    machine.build("k", "-ptx -arch=sm_90");
    machine.shell("echo '.byte 0' >> i.s && cc -shared i.s -o libcudnn_ops.so.9");
    machine.loads_the_original("IMAGE_IN=./libcudnn_ops.so.9 ./opening load cuLibraryLoadData");
    let kept = machine
        .shell("find $STRESSD_PATCHED $STRESSD_STASH -name '*-90.*' ! -name 'prologue*' -size +0 -o -name '*.job'");
    assert_eq!((&*kept.stdout, &*machine.warnings()), (&[][..], ""));
}

#[test]
fn a_module_is_left_alone_if_it_is_unwanted_or_damaged_or_for_gpus_of_several_kinds() {
    let machine = Machine::that_patches(Some("^k$"));
    machine.build("other", "-cubin -arch=sm_90");
    machine.loads_the_original(LOAD);
    assert_eq!(machine.warnings(), "");
    machine.build("k", "-fatbin -arch=sm_90");
    machine.loads_the_original("UNLIKE_GPUS=1 ./opening load cuLibraryLoadData");
    assert!(machine.warnings().contains("GPUs of several kinds"));
    machine.loads_the_original(&format!(
        "printf 'zzzz' | dd of=kept bs=1 seek=24 conv=notrunc && {LOAD}"
    ));
    assert!(machine.warnings().contains("not patched, since it is damaged"));
}
