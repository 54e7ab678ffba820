//! Bad arguments and config, a machine that lacks something, and `doctor`.

mod common;

use common::{Ran, Sandbox, items, repository};
use serde_json::{Value, json};

#[test]
fn a_bad_argument_exits_with_2_and_says_what_is_expected() {
    let sandbox = Sandbox::with_gpus("none");
    sandbox.write("file", "");
    for (line, cause) in [
        ("fly", "unrecognized subcommand"),
        ("run --minutes 0", "above 0"),
        ("run --minutes -1", "above 0"),
        ("run --minutes 1,5", "such as 30 or 0.5"),
        ("run --minutes inf", "up to"),
        ("run --workload gem", "no workload is called `gem`"),
        ("run --gpu 7", "does not name one GPU; CUDA sees 0 (GPU-"),
        ("run --arch sm_90a", "--dry-run"),
        ("run --dry-run --arch sm_70", "expected sm_80"),
        ("run --max-faults 0", "--max-faults"),
        ("run --cublaslt-lib gone.so", "gone.so, is not a file"),
        ("run --kernels tmp", "holds no kernel file"),
        ("run --corpus file/below", "cannot store findings in file/below"),
        ("replay gone", "gone"),
        ("replay gone --trials 0", "--trials"),
        ("minimize gone", "gone"),
        ("report gone", "gone"),
        ("trace", "required"),
        ("trace gone", "gone"),
        ("trace --workload tma --param stages", "NAME=VALUE"),
        ("trace --workload tma --stall tma.cu:9", "FILE:LINE,warp=W,ns=N"),
        ("trace --workload tma --stall tma.cu:9,warp=32,ns=100", "from 0 to 31"),
        ("trace --workload tma --stall tma.cu:9,warp=0,ns=900000", "from 1 to 200000"),
        ("trace --workload tma --out tmp", "it is a folder"),
        ("trace --workload tma --out gone/tma.json", "cannot write gone/tma.json"),
        ("corpus show gone", "gone"),
        ("corpus mute gone", "gone"),
        ("corpus merge gone", "no such folder"),
    ] {
        assert_eq!(sandbox.run(line).exits(2).logs(cause).stdout, "", "{line}");
    }
    assert!(sandbox.worker_events("start").is_empty() && !sandbox.corpus().exists());
}

#[test]
fn the_help_lists_the_commands_and_explains_each() {
    let sandbox = Sandbox::new();
    sandbox.run("--help").exits(0).prints("\n  selftest ");
    sandbox.run("help bench").exits(0).prints("the groups' methods");
    sandbox.run("help nvcc").exits(0).prints("Usage: stressd nvcc");
}

#[test]
fn a_bad_config_exits_with_2_and_names_the_place() {
    let sandbox = Sandbox::new();
    let with = |file| Ran::of(sandbox.bare_command().args(["corpus", "list", "--config", file]));
    for (text, place, cause) in [
        (&b"[run]\r\nminuets = 3\r\n"[..], "line 2, column 1", "unknown field `minuets`"),
        (b"\n[run]\nminutes = \"ten\"", "line 3, column 11", "invalid type"),
        (b"version = 9", "line 1, column 11", "version 1"),
        (b"[run", "line 1", "expected"),
        (b"\xff\xfe[\0r\0", "mine.toml", "UTF-8"),
        (&vec![b'#'; 2 << 20], "mine.toml", "larger than the limit of 1 MiB"),
    ] {
        sandbox.write("mine.toml", text);
        with("mine.toml").exits(2).logs("mine.toml").logs(place).logs(cause);
    }
    with("gone.toml").exits(2).logs("cannot read gone.toml");
}

#[test]
fn a_flag_wins_over_the_config_and_the_config_over_the_defaults() {
    let sandbox = Sandbox::new();
    let list = |more: &[&str]| Ran::of(sandbox.bare_command().args(["corpus", "list"]).args(more));
    sandbox.write("mine.toml", "\u{feff}corpus = \"from-file\"\r\n");
    list(&[]).exits(0).prints("in stressd-corpus");
    list(&["--config", repository("config/stressd.toml").to_str().unwrap()])
        .prints("stressd-corpus");
    list(&["--config", "mine.toml"]).exits(0).prints("in from-file");
    list(&["--config", "mine.toml", "--corpus", "from-flag"]).exits(0).prints("in from-flag");
}

#[test]
fn with_no_driver_or_gpu_a_run_exits_with_3() {
    let ran = Sandbox::new().run("run --json").exits(3);
    let error = ran.json();
    assert_eq!(error["exit_code"], 3);
    let message = error["error"].as_str().unwrap();
    // A machine that has a driver shows the sandbox no GPU.
    assert!(message.contains("install") || message.contains("CUDA_VISIBLE_DEVICES"), "{message}");
    ran.logs(message);
    Sandbox::with_gpus("").run("run").exits(3).logs("CUDA sees no GPU");
}

#[test]
fn with_no_compiler_the_message_says_what_to_install() {
    let sandbox = Sandbox::with_gpus("none");
    sandbox.set("tools.cuda", json!(sandbox.path("tmp")));
    sandbox.write("kernel.cu", "");
    sandbox.run("run").exits(3).logs("install the wheels nvidia-cuda-nvrtc");
    sandbox.run("run --dry-run").exits(3).logs("install the wheels nvidia-cuda-nvrtc");
    sandbox.run("sites kernel.cu").exits(3).logs("install the wheel nvidia-cuda-nvcc");
}

fn check<'a>(doctor: &'a Value, name: &str) -> &'a Value {
    items(&doctor["checks"]).iter().find(|check| check["name"] == name).unwrap()
}

#[test]
fn doctor_is_content_without_the_optional_tools() {
    let sandbox = Sandbox::with_gpus("none,none");
    let doctor = sandbox.run("doctor --json").exits(0).json();
    assert_eq!(doctor["ready"], true);
    for (name, ok) in [("GPU 0", true), ("GPU 1", true), ("ptxas", true), ("nvcc", false)] {
        assert_eq!(check(&doctor, name)["ok"], ok, "{doctor:#}");
    }
    assert_eq!(sandbox.worker_events("start").len(), 2);
    assert!(!sandbox.corpus().exists());
    sandbox.run("doctor").exits(0).prints("reproducers are not verified");
}

#[test]
fn doctor_names_a_missing_driver_and_a_gpu_that_fails_its_health_check() {
    let doctor = Sandbox::new().run("doctor --json").exits(3).json();
    assert_eq!([&doctor["ready"], &check(&doctor, "driver")["ok"]], [false, false]);
    assert_eq!(check(&doctor, "NVRTC")["ok"], true);
    Sandbox::with_gpus("none,blind").run("doctor").exits(4).prints("failed its health check");
}

#[test]
fn an_error_that_is_newer_than_stressd_gets_the_drivers_name_or_its_number() {
    for (code, name) in [(919, "CUDA_ERROR_FABRIC_NOT_READY"), (12345, "CUDA error 12345")] {
        let sandbox = Sandbox::new();
        let mut cc = sandbox.program("cc");
        cc.arg(repository("tests/fixtures/loading/newer_driver.c")).arg(format!("-DERROR={code}"));
        Ran::of(cc.args(["-shared", "-fPIC", "-o", "lib/libcuda.so"])).exits(0);
        sandbox.run("doctor").exits(3).prints(&format!("does not start ({name})"));
    }
}
