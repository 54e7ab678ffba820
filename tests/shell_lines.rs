//! The manual's lines for other programs than stressd, taken from its pages and given to a shell.

mod common;

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use common::{Ran, STRESSD, Sandbox, manual_line, tool};

/// It stops at the first line that fails, and has stressd and nvcc on its `PATH`.
fn shell(sandbox: &Sandbox, lines: &[&str]) -> Command {
    let nvcc = tool("nvcc").unwrap();
    let folders = [Path::new(STRESSD), &nvcc].map(|it| it.parent().unwrap().display().to_string());
    let mut bash = sandbox.program("bash");
    bash.env("PATH", format!("{}:{}", folders.join(":"), env::var("PATH").unwrap()));
    // nvcc looks in `lib64`, and the wheels have `lib`.
    bash.env("LIBRARY_PATH", nvcc.with_file_name("../lib"));
    bash.args(["-exc", &lines.join("\n")]);
    bash
}

fn project(build_file: &str, text: &str) -> Sandbox {
    let sandbox = Sandbox::new().with_all_tools();
    sandbox.write(build_file, text);
    sandbox.write(
        "app.cu",
        "__global__ void k(volatile int* flag) {\n  while (!*flag) {}\n}\nint main() {}\n",
    );
    sandbox
}

#[track_caller]
fn starts_and_has_sites(sandbox: &Sandbox, program: &str) {
    Ran::of(&mut sandbox.program(program)).exits(0);
    let built = fs::read(sandbox.path(program)).unwrap();
    assert!(String::from_utf8_lossy(&built).contains("__stressd_sites__Z1kPVi"));
    let listed = sandbox.run(&format!("sites {program}")).exits(0).prints("sites already");
    assert!(!listed.stdout.contains("Sites: 0"), "{listed:?}");
}

#[test]
#[cfg_attr(not(feature = "system-tools"), ignore = "needs cmake and make")]
fn a_cmake_project_is_built_through_stressd() {
    let sandbox = project(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.18)\nset(CMAKE_CUDA_ARCHITECTURES 90)\n\
         project(app CUDA)\nadd_executable(app app.cu)\n",
    );
    Ran::of(&mut shell(&sandbox, &[&manual_line("hunt.md", "cmake "), "cmake --build build"]))
        .exits(0);
    starts_and_has_sites(&sandbox, "build/app");
}

#[test]
#[cfg_attr(not(feature = "system-tools"), ignore = "needs make")]
fn a_makefile_is_built_through_stressd() {
    let sandbox = project("Makefile", "NVCC = nvcc\napp: app.cu\n\t$(NVCC) -arch=sm_90 $< -o $@\n");
    Ran::of(&mut shell(&sandbox, &[&manual_line("hunt.md", "make ")])).exits(0);
    starts_and_has_sites(&sandbox, "./app");
}

#[test]
fn the_variables_of_the_watch_reach_the_shells_next_program() {
    let sandbox = Sandbox::new();
    let lines = [&manual_line("watch.md", "eval "), "printenv CUDA_COREDUMP_PIPE"];
    Ran::of(&mut shell(&sandbox, &lines)).exits(0).prints("/stressd-watch/pipe.%p\n");
}

#[test]
#[cfg_attr(not(feature = "system-tools"), ignore = "needs rsync")]
fn stressd_and_its_tools_work_where_rsync_puts_them() {
    let sandbox = Sandbox::new();
    let mut fetch = Command::new(STRESSD);
    // With no deadline, since it may download.
    fetch.args(["fetch-cuda", "13", "--into"]).arg(sandbox.path("stressd-cuda"));
    assert!(fetch.status().unwrap().success());
    // The other machine is the sandbox's home folder.
    let ssh = sandbox.write("ssh", "shift; cd && exec \"$@\"\n");
    let mut copy = shell(&sandbox, &[&manual_line("install.md", "rsync "), "rm -r stressd-cuda"]);
    Ran::of(copy.env("RSYNC_RSH", format!("sh '{}'", ssh.display()))).exits(0);

    let there = |line: &str| {
        let mut stressd = Command::new(sandbox.path("home/bin/stressd"));
        stressd.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", sandbox.path("home"));
        Ran::of(stressd.current_dir(sandbox.path("home")).args(line.split(' ')))
    };
    there("doctor").prints("/home/bin/stressd-cuda/");
    there("run --dry-run --workload gemm --variants 1").exits(0).prints("gemm: ");
}
