//! `stressd nvcc` with the real nvcc. No kernel runs, but what it builds links and starts.

mod common;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use common::{Ran, Sandbox, names_in, repository, tool};
use object::{Object, ObjectSection, ObjectSymbol};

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
    // The PTX for the driver to assemble is the only one with its line breaks. Two builds have sites.
    assert_eq!(
        count(&sandbox, "main", "\n.weak .global .align 16 .u32 __stressd_sites__Z1kPi["),
        2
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
    for name in ["waits.cu", "nested_waits.cu", "triton_matmul.ptx"] {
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

fn cc(sandbox: &Sandbox, fixture: &str, arguments: &str) {
    let mut cc = sandbox.program("cc");
    cc.arg(repository("tests/fixtures/loading").join(fixture));
    Ran::of(cc.arg("-fPIC").args(arguments.split(' '))).exits(0);
}

fn script(sandbox: &Sandbox, name: &str, text: &str) -> PathBuf {
    let path = sandbox.write(name, format!("#!/bin/sh\n{text}\n"));
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}

/// For the linker, so that `./main` writes down what its runtime is given.
fn spy(sandbox: &Sandbox) -> &'static str {
    cc(sandbox, "registering_runtime.c", "-c -o spy.o");
    "spy.o -Xlinker --wrap=__cudaRegisterFatBinary"
}

/// Runs `./main` as `exec` would, with a letter for `usual` and for keys. Programs outlive releases,
/// so the folder's layout is spelled out. Returns the fat binaries that have kernels, and the listings.
fn registered(
    sandbox: &Sandbox,
    wanted: &[(&str, &str)],
) -> (Vec<Vec<u8>>, BTreeMap<String, String>) {
    let mut main = sandbox.program("./main");
    let _ = fs::remove_dir_all(sandbox.path("run"));
    fs::create_dir_all(sandbox.path("run/loaded")).unwrap();
    for (name, letter) in wanted {
        sandbox.write(&format!("run/wanted/{name}"), letter);
        main.env("STRESSD_BUILDS_V1", sandbox.path("run"));
    }
    Ran::of(&mut main).exits(0).prints("host code ran");
    let files = (0..).map_while(|count| fs::read(sandbox.path(&format!("fatbin{count}"))).ok());
    let fatbins = files.filter(|fatbin| String::from_utf8_lossy(fatbin).contains(".text._Z"));
    let listed = |key: String| (key.clone(), sandbox.read(format!("run/loaded/{key}")));
    (fatbins.collect(), names_in(&sandbox.path("run/loaded")).into_iter().map(listed).collect())
}

/// The code of `_Z1kPi` in each of a fat binary's cubins.
fn code_in(fatbin: &[u8]) -> Vec<&[u8]> {
    let starts = (0..fatbin.len()).filter(|&at| fatbin[at..].starts_with(b"\x7fELF"));
    let cubins = starts.map(|at| object::File::parse(&fatbin[at..]).unwrap());
    cubins.map(|it| it.section_by_name(".text._Z1kPi").unwrap().data().unwrap()).collect()
}

#[test]
fn a_program_registers_the_build_that_its_run_wants() {
    let sandbox = sandbox();
    let targets =
        "-gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=[sm_90,compute_90]";
    let (compile, spy) = (format!("{targets} -no-compress -c main.cu"), spy(&sandbox));
    build(
        &sandbox,
        &format!("{compile} -Xcompiler -Wall,-Wextra,-Wcast-qual,-Werror,-fdata-sections"),
    );
    build(&sandbox, &format!("main.o {spy} -Xlinker --gc-sections,-s -o main"));
    let (alone, listings) = registered(&sandbox, &[]);
    assert!(listings.is_empty());
    let [all, sync, untouched] = ["a", "s", "u"].map(|letter| {
        let (mut fatbins, listings) = registered(&sandbox, &[("usual", letter)]);
        assert_eq!(
            (fatbins.len(), Vec::from_iter(listings.into_values())),
            (1, vec!["asu\n_Z1kPi\n\n".into()])
        );
        fatbins.remove(0)
    });
    assert!(alone[0] == all);
    let sites_in_ptx = |fatbin: &[u8]| String::from_utf8_lossy(fatbin).matches("nanosleep").count();
    assert!(sites_in_ptx(&all) > sites_in_ptx(&sync) && sites_in_ptx(&sync) > 0);
    for target in 0..2 {
        let [all, sync, untouched] = [&all, &sync, &untouched].map(|it| code_in(it)[target].len());
        assert!(all > sync && sync > untouched, "{all}, {sync} and {untouched} bytes");
    }

    // Tools that read the program find one build, as ever.
    let program = fs::read(sandbox.path("main")).unwrap();
    let program = object::File::parse(&*program).unwrap();
    let of_nvcc = program.section_by_name(".nv_fatbin").unwrap().data().unwrap();
    let holds = |fatbin: &[u8]| of_nvcc.windows(fatbin.len()).any(|part| part == fatbin);
    assert!(holds(&all) && !holds(&sync) && !holds(&untouched));

    let mut plain = sandbox.program(tool("nvcc").unwrap().to_str().unwrap());
    Ran::of(plain.args(compile.split(' '))).exits(0);
    build(&sandbox, &format!("main.o {spy} -o main"));
    let (plain, listings) = registered(&sandbox, &[("usual", "a")]);
    assert!(code_in(&plain[0]) == code_in(&untouched) && listings.is_empty());
    assert!(!String::from_utf8_lossy(&untouched).contains("__stressd_"));
}

#[test]
fn each_unit_of_a_library_has_a_key_and_a_build_of_its_own() {
    let sandbox = sandbox();
    sandbox.write("a.cu", MAIN.replace("int main", "void run"));
    sandbox.write("b.cu", "__global__ void barrier() { __syncthreads(); }\n");
    sandbox.write("main.cpp", "void run(int, char**);\nint main() { run(1, 0); }\n");
    let library = format!(
        "-no-compress -shared -Xcompiler -fPIC,-fvisibility=default,-O2 a.cu b.cu {} -o lib/libk.so",
        spy(&sandbox)
    );
    build(&sandbox, &library);
    Ran::of(sandbox.program("g++").args(["main.cpp", "-Llib", "-lk", "-o", "main"])).exits(0);
    let have_sites = |wanted: &[(&str, &str)]| -> Vec<bool> {
        let fatbins = registered(&sandbox, wanted).0;
        fatbins.iter().map(|it| String::from_utf8_lossy(it).contains("__stressd_")).collect()
    };
    let listings = registered(&sandbox, &[("usual", "a")]).1;
    let key = |listing: &str| listings.iter().find(|(_, it)| *it == listing).unwrap().0.as_str();
    let (a, b) = (key("asu\n_Z1kPi\n\n"), key("au\n_Z7barrierv\n\n"));
    assert_eq!(have_sites(&[("usual", "u"), (a, "a")]), [true, false]);
    assert_eq!(have_sites(&[("usual", "u"), (b, "s")]), [false, true]);

    // A finding's keys outlive a rebuild, but for those of the units that have changed.
    sandbox.write("b.cu", "__global__ void barrier() { __syncthreads(); __threadfence(); }\n");
    build(&sandbox, &library);
    let rebuilt = registered(&sandbox, &[("usual", "a")]).1;
    assert_eq!((rebuilt.len(), rebuilt.contains_key(a), rebuilt.contains_key(b)), (2, true, false));
}

#[test]
fn relocatable_code_says_that_it_has_one_build() {
    let sandbox = sandbox();
    build(
        &sandbox,
        &format!("-arch=sm_90 -no-compress -rdc=true main.cu {} -o main", spy(&sandbox)),
    );
    let (fatbins, listings) = registered(&sandbox, &[("usual", "u")]);
    assert!(String::from_utf8_lossy(&fatbins[0]).contains("__stressd_sites_"));
    assert_eq!(Vec::from_iter(listings.into_values()), ["a\n_Z1kPi\n\n"]);
}

#[test]
fn flags_in_nvccs_variables_count_once() {
    let sandbox = sandbox();
    sandbox.write(
        "k.cu",
        "__global__ void BEFORE() { __syncthreads(); }\n__global__ void AFTER() {}\n",
    );
    let mut nvcc = sandbox.command("nvcc -cubin k.cu");
    nvcc.env("NVCC_PREPEND_FLAGS", " -ccbin=g++ -DBEFORE=a")
        .env("NVCC_APPEND_FLAGS", "-DAFTER=b -G");
    assert_eq!(Ran::of(&mut nvcc).exits(0).stderr, "");
    assert_eq!(rewritten_in(&sandbox, "k.cubin"), ["_Z1av", "_Z1bv"]);
}

#[test]
fn the_native_target_gets_sites_however_it_is_asked_for() {
    let sandbox = sandbox();
    sandbox.write("k.cu", "__global__ void k() { __syncthreads(); }\n");
    sandbox.run("nvcc -arch=native -cubin k.cu").exits(0).logs("its default target is used");
    assert_eq!(rewritten_in(&sandbox, "k.cubin"), ["_Z1kv"]);

    cc(&sandbox, "one_gpu_driver.c", "-shared -o lib/libcuda.so.1");
    for (option, variable) in
        [("-arch=native", ""), ("--gpu-architecture native", ""), ("", "-O2 -arch=native")]
    {
        let mut nvcc = sandbox.command(&format!("nvcc {option} -Xptxas -v -cubin k.cu"));
        let ran = Ran::of(nvcc.env("NVCC_APPEND_FLAGS", variable)).exits(0).logs("for 'sm_90'");
        assert!(!ran.stderr.contains("warning"), "{}", ran.stderr);
        assert_eq!(rewritten_in(&sandbox, "k.cubin"), ["_Z1kv"]);
    }
    build(&sandbox, "-arch=native -ptx k.cu");
    assert!(count(&sandbox, "k.ptx", "__stressd_") > 0 && count(&sandbox, "k.ptx", "sm_90") > 0);
}

#[test]
fn a_build_that_goes_past_stressd_says_so() {
    let sandbox = sandbox();
    sandbox.write("k.cu", "__global__ void k() { __syncthreads(); }\n");
    sandbox.write("native.rsp", "-arch=native");
    sandbox.run("nvcc --options-file native.rsp -cubin k.cu").exits(0).logs("added no sites");
    let real = tool("nvcc").unwrap();
    let quiet =
        script(&sandbox, "quiet/nvcc", &format!("exec '{}' \"$@\" 2>/dev/null", real.display()));
    Ran::of(sandbox.command("nvcc").arg(quiet).args(["-cubin", "k.cu"]))
        .exits(0)
        .logs("added no sites");
    sandbox.run("nvcc --optix-ir k.cu").exits(0).logs("OptiX IR is not rewritten");
    for arguments in ["--dryrun -c k.cu", "-E k.cu", "-M k.cu"] {
        let ran = sandbox.run(&format!("nvcc {arguments}")).exits(0);
        assert!(!ran.stderr.contains("stressd: warning"), "{arguments}");
    }
}

#[test]
#[cfg_attr(not(feature = "system-tools"), ignore = "needs ccache, which .ci/run installs")]
fn behind_a_ccache_link_a_traced_build_is_traced() {
    let sandbox = sandbox();
    sandbox.write("k.cu", "__global__ void k() { __syncthreads(); }\n");
    symlink(which::which("ccache").unwrap(), sandbox.path("lib/nvcc")).unwrap();
    let path = std::env::var("PATH").unwrap();
    let real = tool("nvcc").unwrap().with_file_name("");
    let path = format!("{}:{}:{path}", sandbox.path("lib").display(), real.display());
    let [untraced, traced] = ["0", "1"].map(|mode| {
        let mut nvcc = sandbox.command("nvcc -no-compress -c k.cu -o k.o");
        assert_eq!(Ran::of(nvcc.env("PATH", &path).env("STRESSD_TRACE", mode)).exits(0).stderr, "");
        assert!(count(&sandbox, "k.o", "__stressd_sites_") > 0);
        fs::metadata(sandbox.path("k.o")).unwrap().len()
    });
    assert!(untraced + 1000 < traced, "{untraced} and {traced} bytes");
}
