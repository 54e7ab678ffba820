//! `stressd nvcc` with the real nvcc. No kernel runs, but what it builds links and starts.

mod common;

use std::fs;
use std::process::Command;

use common::{Ran, Sandbox, names_in, repository, tool};
use object::{Object, ObjectSymbol};

const MAIN: &str = "#include <cstdio>\n\
    __global__ void k(int* p) { __syncthreads(); p[0] = p[1]; }\n\
    int main(int argc, char**) { if (argc > 1) k<<<1, 1>>>(nullptr); puts(\"host code ran\"); }\n";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new().with_all_tools();
    sandbox.write("main.cu", MAIN);
    sandbox
}

/// A build that has nothing to say.
#[track_caller]
fn build(sandbox: &Sandbox, arguments: &str) {
    let ran = sandbox.run(&format!("nvcc {arguments}")).exits(0);
    assert_eq!((&*ran.stdout, &*ran.stderr), ("", ""));
    assert!(names_in(&sandbox.path("tmp")).is_empty());
}

fn count(sandbox: &Sandbox, file: &str, text: &str) -> usize {
    String::from_utf8_lossy(&fs::read(sandbox.path(file)).unwrap()).matches(text).count()
}

/// The functions of a cubin that have a table of sites.
fn rewritten_in(sandbox: &Sandbox, cubin: &str) -> Vec<String> {
    let bytes = fs::read(sandbox.path(cubin)).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let tables = file.symbols().filter_map(|it| it.name().ok()?.strip_prefix("__stressd_sites_"));
    let mut names: Vec<String> = tables.map(Into::into).collect();
    names.sort();
    names
}

#[test]
fn every_image_of_a_program_is_rewritten_and_its_host_code_runs() {
    let sandbox = sandbox();
    sandbox.write(
        "targets.rsp",
        "-gencode arch=compute_80,code=[sm_80,sm_86] -gencode arch=compute_90,code=compute_90",
    );
    fs::create_dir(sandbox.path("kept")).unwrap();
    build(
        &sandbox,
        "--options-file targets.rsp --threads 2 -no-compress -MD -MF main.d \
         --keep --keep-dir kept -c main.cu",
    );
    build(&sandbox, "main.o -o main");
    Ran::of(&mut sandbox.program("./main")).exits(0).prints("host code ran");
    assert!(sandbox.read("main.d").starts_with("main.o : main.cu"));
    for target in ["80", "86"] {
        let cubin = format!("kept/main.compute_80.sm_{target}.cubin");
        assert_eq!(rewritten_in(&sandbox, &cubin), ["_Z1kPi"]);
    }
    // The PTX for the driver to assemble is the only one with its line breaks.
    assert_eq!(
        count(&sandbox, "main", "\n.weak .global .align 16 .u32 __stressd_sites__Z1kPi["),
        1
    );
}

#[test]
fn ptx_and_debug_builds_are_rewritten_once() {
    let sandbox = sandbox();
    build(&sandbox, "-ptx main.cu");
    assert!(
        count(&sandbox, "main.ptx", "__stressd_") > 0 && count(&sandbox, "main.ptx", ".loc") > 0
    );
    build(&sandbox, "-cubin -maxrregcount 40 main.ptx");
    build(&sandbox, "-G -Werror all-warnings -arch=sm_90 -cubin main.cu -o debug.cubin");
    for cubin in ["main.cubin", "debug.cubin"] {
        assert_eq!(rewritten_in(&sandbox, cubin), ["_Z1kPi"]);
    }
}

#[test]
fn relocatable_code_links_into_a_library() {
    let sandbox = sandbox();
    // One template in two units, which name its file in two ways.
    sandbox.write(
        "include/shared.h",
        "__device__ int wait(volatile int*);\n\
         template <int N> __global__ void __launch_bounds__(1024, 2) k(int* p) { p[N] = wait(p); }\n",
    );
    sandbox.write("a.cu", "#include \"include/shared.h\"\nvoid a() { k<1><<<1, 1>>>(0); }\n");
    sandbox.write(
        "folder/with/a/long/name/b.cu",
        "#include \"../../../../../include/shared.h\"\nvoid b() { k<1><<<1, 1>>>(0); }\n\
         __device__ int wait(volatile int* flag) { while (!*flag) {} return flag[1]; }\n",
    );
    build(&sandbox, "-arch=sm_90 -dc -Xcompiler -fPIC a.cu folder/with/a/long/name/b.cu");
    build(&sandbox, "-arch=sm_90 -dlink -cubin a.o b.o -o linked.cubin");
    assert_eq!(rewritten_in(&sandbox, "linked.cubin"), ["_Z1kILi1EEvPi", "_Z4waitPVi"]);
    build(&sandbox, "-arch=sm_90 -shared a.o b.o -o libk.so");
}

#[test]
fn units_that_each_call_through_a_pointer_link() {
    let sandbox = sandbox();
    for name in ["a", "much_longer_name"] {
        let source = "__device__ void NAME() { __syncthreads(); }\n\
                      __global__ void call_NAME(void (**f)()) { f[1] = NAME; f[threadIdx.x](); }\n";
        sandbox.write(&format!("{name}.cu"), source.replace("NAME", name));
    }
    build(&sandbox, "-arch=sm_90 -dc a.cu much_longer_name.cu");
    build(&sandbox, "-arch=sm_90 -dlink a.o much_longer_name.o");
}

#[test]
fn a_function_keeps_within_the_registers_that_the_linker_allows_it() {
    let sandbox = sandbox();
    sandbox.write("f.cu", "__device__ void f(volatile int* flag) { while (!*flag) {} }\n");
    sandbox.write(
        "k.cu",
        "__device__ void f(volatile int*);\n__global__ void __maxnreg__(32) k(int* p) { f(p); }\n",
    );
    build(&sandbox, "-arch=sm_90 -dc f.cu k.cu");
    build(&sandbox, "-arch=sm_90 -dlink -cubin f.o k.o -o linked.cubin");
    assert_eq!(rewritten_in(&sandbox, "linked.cubin"), ["_Z1fPVi", "_Z1kPi"]);

    // In older PTX, a function cannot be given a limit.
    let mut nvcc = sandbox.program(tool("nvcc").unwrap().to_str().unwrap());
    Ran::of(nvcc.args(["-arch=sm_90", "-rdc=true", "-ptx", "f.cu"])).exits(0);
    let version = regex::Regex::new(r"\.version \S+").unwrap();
    sandbox.write("f.ptx", &*version.replace(&sandbox.read("f.ptx"), ".version 8.0"));
    sandbox.run("nvcc -arch=sm_90 -dc f.ptx").exits(0).logs("`_Z1fPVi` has no sites");
    build(&sandbox, "-arch=sm_90 -dlink -cubin f.o k.o -o linked.cubin");
    // Its table stays, to say that it has lost them.
    assert_eq!(rewritten_in(&sandbox, "linked.cubin"), ["_Z1fPVi", "_Z1kPi"]);
}

#[test]
fn a_relocatable_function_beside_its_caller_keeps_its_sites_and_the_occupancy() {
    let sandbox = sandbox();
    sandbox.write(
        "k.cu",
        "__device__ __noinline__ void f(volatile int* flag) { while (!*flag) {} }\n\
         __global__ void k(int* p) { f(p); }\n",
    );
    build(&sandbox, "-arch=sm_90 -dc k.cu");
    let log = sandbox.run("nvcc -arch=sm_90 -dlink -Xnvlink -v k.o").exits(0).stderr;
    let registers = log.split_once("used ").unwrap().1.split(' ').next().unwrap();
    assert!(registers.parse::<u32>().unwrap() <= 32, "{log}");
}

#[test]
fn the_arguments_the_output_and_the_exit_code_are_nvccs() {
    let sandbox = sandbox();
    sandbox.write("slip.cu", "__global__ void k() { slip }\n");
    sandbox
        .write("slip.ptx", ".version 8.0\n.target sm_75\n.address_size 64\n.entry k() { slip; }\n");
    let nvcc = tool("nvcc").unwrap();
    for arguments in
        ["--version", "--help", "-h", "--json", "", "gone.cu", "-cubin slip.cu", "-cubin slip.ptx"]
    {
        let real =
            Ran::of(sandbox.program(nvcc.to_str().unwrap()).args(arguments.split_whitespace()));
        let ours = Ran::of(sandbox.bare_command().arg("nvcc").args(arguments.split_whitespace()));
        let stderr = ours.stderr.lines().filter(|line| !line.starts_with("stressd: warning"));
        assert!(stderr.eq(real.stderr.lines()), "{arguments}: {}", ours.stderr);
        assert_eq!((ours.code, ours.stdout), (real.code, real.stdout), "{arguments}");
    }
}

#[test]
fn it_serves_as_a_launcher_and_ptxas_speaks_once() {
    let sandbox = sandbox();
    for command in [&["nvcc"][..], &[]] {
        let mut launcher = sandbox.bare_command();
        launcher.args(command).arg(tool("nvcc").unwrap());
        let ran = Ran::of(launcher.args(["-Xptxas", "-v", "-fatbin", "-no-compress", "main.cu"]));
        assert_eq!(ran.exits(0).stderr.matches("Compiling entry function").count(), 1);
        assert!(count(&sandbox, "main.fatbin", "__stressd_sites_") > 0);
    }
}

#[test]
fn what_cannot_be_rewritten_is_built_as_it_is_with_a_warning() {
    let sandbox = sandbox();
    let ptx = ".version 8.0\n.target sm_80\n.address_size 64\n.entry k() { bar.sync 0; ret; }\n";
    for (ptx, cause) in [
        (ptx.replace("sm_80", "sm_60"), "sm_70 or later"),
        (ptx.replace("bar.sync 0", ".reg .b64 sd_site"), "ptxas would fail"),
    ] {
        sandbox.write("k.ptx", &ptx);
        sandbox.run("nvcc -arch=sm_80 -cubin k.ptx").exits(0).logs("stressd: warning").logs(cause);
        assert!(rewritten_in(&sandbox, "k.cubin").is_empty() && sandbox.read("k.ptx") == ptx);
    }
    sandbox.run("nvcc -arch=sm_90 -dlto -dc main.cu").exits(0).logs("-dlto are not rewritten");
}

#[test]
fn kernels_on_cccl_keep_their_sites() {
    let sandbox = sandbox();
    let waits = fs::read_to_string(repository("tests/fixtures/ptx/waits.cu")).unwrap();
    sandbox.write("cccl.cu", format!(
        "{waits}\n#include <cub/block/block_scan.cuh>\n\
         extern \"C\" __global__ void scan(int* p) {{\n  using Scan = cub::BlockScan<int, 256>;\n  \
         __shared__ Scan::TempStorage storage;\n  Scan(storage).InclusiveSum(p[threadIdx.x], p[threadIdx.x]);\n}}\n"
    ));
    build(&sandbox, "-arch=sm_90 -w -cubin cccl.cu");
    let rewritten = rewritten_in(&sandbox, "cccl.cubin");
    for kernel in
        ["library_barrier", "grid_barrier", "poll_with_barrier", "scan", "_Z8wait_forPVii"]
    {
        assert!(rewritten.contains(&kernel.into()), "{kernel}: {rewritten:?}");
    }
}

#[test]
fn traced_builds_of_every_kind_of_wait_assemble() {
    let sandbox = sandbox();
    for name in ["waits.cu", "triton_matmul.ptx"] {
        sandbox.write(name, fs::read(repository("tests/fixtures/ptx").join(name)).unwrap());
        let line = format!("nvcc -arch=sm_90a -w -cubin {name} -o traced.cubin");
        let [untraced, off, waits, all] = ["0", "Off", "waits", "1"].map(|mode| {
            let ran = Ran::of(sandbox.command(&line).env("STRESSD_TRACE", mode)).exits(0);
            assert!(!ran.stderr.contains("stressd: warning"), "{name} with {mode}: {}", ran.stderr);
            assert!(!rewritten_in(&sandbox, "traced.cubin").is_empty(), "{name} with {mode}");
            fs::metadata(sandbox.path("traced.cubin")).unwrap().len()
        });
        assert_eq!(off, untraced, "{name}");
        assert!(untraced < all && waits < all, "{name}: {untraced}, {waits} and {all} bytes");
    }
}

#[test]
#[cfg_attr(
    not(feature = "system-tools"),
    ignore = "needs CUTLASS's headers, which .ci/run fetches"
)]
fn a_cutlass_gemm_keeps_its_sites_its_registers_and_its_wgmma() {
    let sandbox = sandbox();
    let mut nvcc: Command = sandbox.command(
        "nvcc -std=c++17 -O3 -DNDEBUG -arch=sm_90a --expt-relaxed-constexpr -w -Xptxas -v -cubin -o gemm.cubin",
    );
    nvcc.arg("-I").arg(repository("target/cutlass/cutlass_library/source/include"));
    // It takes longer than `Ran` waits on a busy machine.
    let built = nvcc.arg(repository("tests/programs/cutlass_gemm.cu")).output().unwrap();
    let log = String::from_utf8_lossy(&built.stderr);
    assert!(built.status.success() && log.contains("Used 168 registers"), "{log}");
    assert!(!log.contains("stressd: warning") && !log.contains("Performance Loss"), "{log}");
    assert_eq!(log.matches(" 0 bytes spill stores").count(), log.matches("spill stores").count());
    assert!(rewritten_in(&sandbox, "gemm.cubin").iter().any(|name| name.contains("GemmUniversal")));
}
