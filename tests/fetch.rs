//! `stressd fetch-cuda` on a machine with no conda client. Fakes play cargo and the clients.

mod common;

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use common::{Ran, Sandbox, names_in};

/// It acts as the program that it is named after, and fails if `$HOME/NAME-fails` exists.
const FAKE: &str = r#"#!/bin/sh
name=${0##*/}
[ "$2 $3" = 'pip --version' ] && exit
case "$name $1" in
'ptxas --version' | 'cuda-gdb --version') exec cat "$0.version" ;;
'ptxas --help') exec cat "$0.targets" ;;
'nvidia-smi --query-gpu=compute_cap') exec cat "$HOME/gpus" ;;
esac
printf '%s ' "$name" >>"$HOME/calls"
echo "$@" >>"$HOME/arguments"
[ -e "$HOME/$name-fails" ] && exit 1
for word; do
    case $last in --root | --prefix | --target) folder=$word ;; esac
    last=$word
done
case $name in
cargo) makes='bin/cx' ;;
cx) makes='bin/micromamba' ;;
*) makes='bin/nvcc bin/ptxas lib/libnvrtc.so.13 lib/libcublasLt.so.13' ;;
esac
case $folder in */cuda-gdb) makes='bin/cuda-gdb' ;; esac
mkdir -p "$folder/bin" "$folder/lib"
for file in $makes; do cp "$0" "$folder/$file"; done
case $* in
*=13.0*) release=13.0 targets="'sm_90','sm_120'" ;;
*) release=13.5 targets="'sm_90','sm_107','sm_120'" ;;
esac
case $makes in *ptxas*)
    echo "Cuda compilation tools, release $release, V$release.1" >"$folder/bin/ptxas.version"
    echo "$targets" >"$folder/bin/ptxas.targets"
    ;;
esac
"#;

struct Machine(Sandbox);

impl Machine {
    fn with(clients: &[&str]) -> Machine {
        let sandbox = Sandbox::new();
        let script = sandbox.write("bin/fake", FAKE);
        for name in
            "bash cat chmod cp flock ln ls mkdir mv realpath rm timeout touch uname".split(' ')
        {
            symlink(which::which(name).unwrap(), sandbox.path("bin").join(name)).unwrap();
        }
        for name in clients {
            // By another process: a file that this one has open for writing cannot be run.
            Ran::of(Command::new("install").arg(&script).arg(sandbox.path("bin").join(name)))
                .exits(0);
        }
        Machine(sandbox)
    }

    /// A whole toolkit, which `fetch_for` is told of.
    fn install_toolkit(&self, release: &str, targets: &str) {
        for name in ["nvcc", "ptxas", "cuda-gdb"] {
            let program = self.0.path("cuda/bin").join(name);
            Ran::of(Command::new("install").arg("-D").arg(self.0.path("bin/fake")).arg(program))
                .exits(0);
        }
        self.0.write("cuda/bin/ptxas.version", format!("release {release}, V{release}.1\n"));
        self.0.write("cuda/bin/ptxas.targets", targets);
        self.0.write("cuda/bin/cuda-gdb.version", format!("NVIDIA (R) cuda-gdb {release}\n"));
        for name in ["nvrtc", "cublasLt"] {
            self.0.write(&format!("cuda/lib64/lib{name}.so.{}", &release[..2]), "");
        }
    }

    /// `gpus` has a compute capability on each line. Returns what the clients were asked for.
    #[track_caller]
    fn fetch_for(&self, gpus: &str, options: &str) -> String {
        self.0.write("home/gpus", gpus);
        self.0.write("home/arguments", "");
        let mut fetch = self.0.command(&format!("fetch-cuda {options}"));
        fetch.env("PATH", self.0.path("bin")).env("CUDA_HOME", self.0.path("cuda"));
        Ran::of(fetch.env_remove("CUDA_PATH").env_remove("CONDA_PREFIX")).exits(0);
        self.0.read("home/arguments")
    }

    /// `--into` makes it overlook the toolkits of the real machine.
    #[track_caller]
    fn fetch_into(&self, folder: &str, expected_calls: &str) -> Ran {
        self.0.write("home/calls", "");
        let mut fetch = self.0.command(&format!("fetch-cuda 13 --into {folder}"));
        let ran = Ran::of(fetch.env("PATH", self.0.path("bin")));
        assert_eq!(self.0.read("home/calls").trim(), expected_calls, "{ran:?}");
        ran
    }
}

#[test]
fn cargo_alone_is_enough_and_builds_a_client_only_once() {
    let machine = Machine::with(&["cargo"]);
    machine.fetch_into("first", "cargo cx micromamba micromamba").exits(0);
    assert_eq!(names_in(&machine.0.path("first")), ["cuda-13", "cuda-gdb", "store"]);
    assert_eq!(names_in(&machine.0.path("cache/stressd/client")), ["lock", "micromamba"]);
    machine.fetch_into("first", "").exits(0);
    machine.fetch_into("second", "micromamba micromamba").exits(0);
}

#[test]
fn conda_is_asked_for_the_header_of_nvrtc_that_some_reproducers_include() {
    let machine = Machine::with(&["mamba"]);
    machine.fetch_into("tools", "mamba mamba").exits(0);
    assert!(machine.0.read("home/arguments").contains(" cuda-nvrtc-dev=13.0 "));
}

#[test]
fn the_sanitizer_api_is_fetched_only_when_it_is_asked_for_and_missing() {
    let machine = Machine::with(&["python3", "mamba"]);
    machine.fetch_into("tools", "python3 mamba").exits(0);
    machine.fetch_into("tools --sanitizer", "python3").exits(0);
    assert!(machine.0.read("home/arguments").ends_with(" nvidia-cuda-sanitizer-api==13.0.*\n"));
    machine.0.write("tools/sanitizer/nvidia/cu13/lib/libsanitizer-public.so", "");
    machine.fetch_into("tools --sanitizer", "").exits(0);
}

#[test]
fn nothing_is_built_where_a_conda_client_is_installed() {
    let machine = Machine::with(&["cargo", "python3", "mamba"]);
    machine.fetch_into("tools", "python3 mamba").exits(0);
}

#[test]
fn a_client_that_cannot_be_had_for_cuda_gdb_is_not_waited_for_again() {
    let machine = Machine::with(&["cargo", "python3"]);
    let failure = machine.0.write("home/cx-fails", "");
    machine.fetch_into("tools", "python3 cargo cx").exits(0).logs("no cuda-gdb");
    fs::remove_file(failure).unwrap();
    machine.fetch_into("tools", "").exits(0).logs("client/failed").logs("no cuda-gdb");
    fs::remove_file(machine.0.path("cache/stressd/client/failed")).unwrap();
    machine.fetch_into("tools", "cargo cx micromamba").exits(0);
}

#[test]
fn with_no_toolkit_it_cannot_run_and_tries_again_the_next_time() {
    Machine::with(&[]).fetch_into("tools", "").exits(3).logs("pip, uv, a conda client or cargo");
    let machine = Machine::with(&["cargo"]);
    let failure = machine.0.write("home/cargo-fails", "");
    machine.fetch_into("tools", "cargo").exits(3).logs("could not fetch CUDA 13");
    fs::remove_file(failure).unwrap();
    machine.fetch_into("tools", "cargo cx micromamba micromamba").exits(0);
}

#[test]
fn an_installed_toolkit_is_enough_only_if_it_builds_every_workload_for_each_gpu() {
    let installed = ["/usr/bin/nvcc", "/usr/local/cuda/bin/nvcc"];
    let has_its_own = installed.iter().any(|nvcc| fs::exists(nvcc).unwrap());
    for (release, gpus, is_enough) in [
        ("12.4", "9.0\n", true),
        ("12.4", "6.1\n9.0\n", true),
        ("12.4", "[N/A]\n", true),
        ("12.2", "9.0\n", false),
        ("12.4", "9.0\n12.0\n", false),
    ] {
        let machine = Machine::with(&["mamba", "nvidia-smi"]);
        machine.install_toolkit(release, "'sm_80','sm_90','sm_90a'");
        let asked = machine.fetch_for(gpus, "12");
        // A real toolkit of the machine that runs this test may make up for the fake one.
        let is_fetched = asked.contains("cuda-nvcc-impl=12.9") && asked.contains("cuda-gdb");
        assert!(
            if is_enough { asked.is_empty() } else { is_fetched || has_its_own },
            "{release} {gpus}: {asked}"
        );
    }
}

#[test]
fn a_gpu_that_is_newer_than_the_usual_toolkit_gets_the_newest_once() {
    let machine = Machine::with(&["python3", "mamba", "nvidia-smi"]);
    assert!(machine.fetch_for("12.0\n", "13 --into tools").contains("nvcc==13.0.*"));
    assert!(machine.fetch_for("10.7\n", "13 --into tools").contains("nvcc==13.5.*"));
    for gpus in ["10.7\n", "99.0\n"] {
        assert_eq!(machine.fetch_for(gpus, "13 --into tools"), "");
    }
}

#[test]
fn with_no_folder_it_fills_the_cache_and_then_fetches_nothing_more() {
    let Machine(sandbox) = Machine::with(&["micromamba"]);
    let calls_of_a_fetch = || {
        sandbox.write("home/calls", "");
        let mut fetch = sandbox.command("fetch-cuda");
        Ran::of(fetch.env("PATH", sandbox.path("bin")).env_remove("CUDA_PATH")).exits(0);
        sandbox.read("home/calls")
    };
    // The real machine may have a toolkit, and then it needs none.
    let has_fetched = !calls_of_a_fetch().is_empty();
    let cached = names_in(&sandbox.path("cache/stressd"));
    assert_eq!(cached.iter().any(|name| name.starts_with("cuda-")), has_fetched, "{cached:?}");
    assert_eq!(calls_of_a_fetch(), "");
}
