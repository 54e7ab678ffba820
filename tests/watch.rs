//! `stressd watch` against an NVML that replays what a real GPU showed.

mod common;
mod fake_nvml;

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;

use common::*;
use fake_nvml::{FakeNvml, recorded};
use serde_json::{Value, json};

const UUIDS: [&str; 7] = ["GPU-a0", "GPU-a1", "GPU-b2", "GPU-b3", "GPU-b4", "GPU-b5", "GPU-b6"];

fn machine(gpus: usize) -> (Sandbox, FakeNvml) {
    (Sandbox::new(), FakeNvml::with_gpus(&UUIDS[..gpus]))
}

fn watch(sandbox: &Sandbox, nvml: &FakeNvml, options: &str) -> Running {
    Running::start(sandbox.command(&format!("watch {options}")).envs(nvml.variables()))
}

fn steady(power_w: u32, [fp32, integer]: [f32; 2]) -> [Value; 1] {
    let gpm = json!({ "fp32": fp32, "integer": integer, "tensor": 0 });
    [json!({ "ms": 0, "gpu": 100, "memory": 0, "power_w": power_w, "sm_mhz": 1980, "gpm": gpm })]
}

fn column(result: &Value, list: &str, field: &str) -> Value {
    result[list].as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

/// The pipe of a program that was started with the printed variables, as the driver makes it.
fn open_pipe(sandbox: &Sandbox, pid: u32) -> (File, String) {
    let variables = sandbox.run("watch --variables --json").exits(0).json()["variables"].clone();
    let expanded = |name: &str| {
        variables[name].as_str().unwrap().replace("%p", &pid.to_string()).replace("%t", "1")
    };
    let pipe = expanded("CUDA_COREDUMP_PIPE");
    nix::unistd::mkfifo(pipe.as_str(), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let reader = File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(pipe);
    (reader.unwrap(), expanded("CUDA_COREDUMP_FILE"))
}

fn was_written(mut pipe: &File) -> bool {
    pipe.read(&mut [0]).is_ok_and(|bytes| bytes > 0)
}

/// The least that passes for a device coredump: its ELF header, and one empty section.
fn empty_dump() -> [u8; 128] {
    let mut dump = [0; 128];
    dump[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    for (at, value) in [(16, 4), (18, 190), (20, 1), (40, 64), (52, 64), (58, 64), (60, 1)] {
        dump[at] = value;
    }
    dump
}

#[test]
fn both_recorded_hangs_are_flagged_and_no_healthy_load() {
    let (sandbox, nvml) = machine(7);
    let loads = "hang_one_cta hang_all_ctas idle \
                 healthy_fma_loop healthy_gemm_in_l2 healthy_gemm_8192 healthy_copy";
    loads.split(' ').enumerate().for_each(|(gpu, load)| nvml.play(gpu, &recorded(load)));
    nvml.set_processes(0, &[4_200_001], &[4_200_001, 4_200_002]);
    nvml.raise_xid(0, 31);
    let mut running = watch(&sandbox, &nvml, "--json");
    running.wait_for("two hangs", |running| running.stderr().matches("found a hang").count() == 2);
    nvml.play(1, &recorded("idle"));
    running.wait_for_log("the hang has ended");
    let result = running.stop(Signal::SIGINT).exits(1).json();

    let verdicts = json!(["hang", "hang", "clean", "clean", "clean", "clean", "clean"]);
    assert_eq!(column(&result, "gpus", "verdict"), verdicts);
    assert_eq!(column(&result, "gpus", "doubtful"), json!([0, 0, 0, 0, 0, 0, 0]));
    assert_eq!(column(&result, "hangs", "ended"), json!([false, true]));
    assert_eq!(result["gpus"][0]["xids"], json!([{ "xid": 31, "count": 1, "fatal": false }]));
    let path = result["hangs"][0]["path"].as_str().unwrap();
    let record: Value = serde_json::from_str(&sandbox.read(path)).unwrap();
    assert_eq!((&record["version"], &record["confidence"]), (&json!(1), &json!("medium")));
    assert_eq!(record["processes"], json!([{ "pid": 4_200_001, "name": null, "memory_mib": 512 }]));
    assert_eq!(record["xids"], json!([31]));
    let trace = record["trace"].as_array().unwrap();
    assert!(trace[0]["ms"].as_i64() <= Some(0) && trace.last().unwrap()["gpu"] == 100);
}

#[test]
fn the_pipes_tell_a_hang_from_a_small_kernel_and_no_pipe_is_written_unasked() {
    let (sandbox, nvml) = machine(2);
    nvml.play(0, &steady(124, [0.5, 0.3]));
    nvml.play(1, &steady(122, [0.0, 0.0]));
    let (pipe, _) = open_pipe(&sandbox, std::process::id());
    nvml.set_processes(1, &[std::process::id()], &[]);

    let mut running = watch(&sandbox, &nvml, "--gpu gpu-a0 --after 1");
    running.wait_for_log("a hang or light work");
    running.stop(Signal::SIGTERM).exits(0).prints("GPU 0: no hang in");
    let ran = watch(&sandbox, &nvml, "--gpu 1 --after 1 --once").finish().exits(1);
    ran.prints("high confidence").prints("122 W of a limit of 700 W, pipes at 0.0% fp32");
    assert!(!was_written(&pipe));
}

#[test]
fn a_dump_is_asked_only_of_the_process_on_the_hung_gpu() {
    let (sandbox, nvml) = machine(2);
    let (hung, healthy) = (std::process::id(), std::os::unix::process::parent_id());
    let ((pipe, file), (bystander, _)) = (open_pipe(&sandbox, hung), open_pipe(&sandbox, healthy));
    nvml.play(0, &steady(122, [0.0, 0.0]));
    nvml.set_processes(1, &[healthy], &[]);

    nvml.set_processes(0, &[hung, healthy], &[]);
    let shared = watch(&sandbox, &nvml, "--dump --once --after 1").finish().exits(1);
    shared.logs("export CUDA_COREDUMP_PIPE=").prints("a dump: several processes use the GPU");
    assert!(!was_written(&pipe));

    nvml.set_processes(0, &[hung], &[]);
    let running = watch(&sandbox, &nvml, "--dump --once --after 1 --json");
    wait_until("the request", || was_written(&pipe));
    fs::write(&file, empty_dump()).unwrap();
    let result = running.finish().exits(1).json();
    let dump = &result["hangs"][0]["dump"];
    assert_eq!(dump["pid"], hung, "{result}");
    assert_eq!(sandbox.path(dump["path"].as_str().unwrap()).to_str(), Some(file.as_str()));
    assert!(!was_written(&bystander));
}

#[test]
fn a_dump_is_asked_for_by_hand_as_the_manual_says() {
    let (sandbox, _nvml) = machine(1);
    let (pipe, _) = open_pipe(&sandbox, 77);
    let manual = fs::read_to_string(repository("docs/watch.md")).unwrap();
    let line = manual.split('`').find(|code| code.starts_with("echo ")).unwrap();
    Ran::of(sandbox.program("sh").args(["-c", &line.replace("PID", "77")])).exits(0);
    assert!(was_written(&pipe));
}

#[test]
fn a_gpu_that_is_blocked_lost_or_faulty_fails_the_watch_and_hides_no_hang() {
    let (sandbox, nvml) = machine(5);
    nvml.set_lost(4, true);
    let mut running = watch(&sandbox, &nvml, "--json --after 1");
    running.wait_for_log("watching Fake H100 (GPU-b3)");
    nvml.set_blocked(0, true);
    nvml.set_lost(1, true);
    nvml.raise_xid(2, 79);
    nvml.play(3, &recorded("hang_all_ctas"));
    for log in ["NVML has not answered for", "cannot read the GPU's", "Xid 79", "found a hang"] {
        running.wait_for_log(log);
    }
    nvml.set_lost(1, false);
    running.wait_for_log("NVML answers again");
    let result = running.stop(Signal::SIGTERM).exits(4).json();
    let verdicts = json!(["failed", "failed", "failed", "hang", "failed"]);
    assert_eq!(column(&result, "gpus", "verdict"), verdicts);
}

#[test]
fn a_watch_that_could_not_have_seen_a_hang_is_not_clean() {
    let (sandbox, nvml) = machine(1);
    watch(&sandbox, &nvml, "--minutes 0.005 --after 60").finish().exits(3).prints("too briefly");
    nvml.play(0, &[json!({ "ms": 0, "power_w": 121 })]);
    let mut running = watch(&sandbox, &nvml, "--after 1");
    running.wait_for_log("as under MIG");
    running.stop(Signal::SIGTERM).exits(3).prints("GPU 0: not watched");
    watch(&sandbox, &FakeNvml::with_gpus(&[]), "").finish().exits(3).logs("NVML sees no GPU");
    assert!(!sandbox.path("stressd-watch").exists());
}

#[test]
fn bad_options_are_refused_at_once() {
    let (sandbox, nvml) = machine(2);
    for (options, complaint) in [
        ("--gpu 2", "NVML sees 0 (GPU-a0), 1 (GPU-a1)"),
        ("--gpu GPU-a", "does not name one GPU"),
        ("--after nan", "expected seconds from 1"),
        ("--out stressd.toml/records", "cannot write to"),
        ("--dump --out 100%", "no `%`"),
    ] {
        watch(&sandbox, &nvml, options).finish().exits(2).logs(complaint);
    }
}

#[test]
fn a_shell_reads_the_variables_back_as_they_are() {
    let (sandbox, folder) = (Sandbox::new(), "it's $(a) `b` \\ \"c\"");
    let exports = Ran::of(sandbox.command("watch --variables --out").arg(folder)).exits(0).stdout;
    let script = format!("{exports}printenv CUDA_COREDUMP_PIPE");
    let pipe = format!("/{folder}/pipe.%p\n");
    Ran::of(Command::new("sh").args(["-c", &script])).exits(0).prints(&pipe);
}

#[test]
#[cfg_attr(not(feature = "system-tools"), ignore = "needs py-spy, which .ci/run fetches")]
fn a_hung_python_process_is_recorded_with_its_command_line_and_its_stack() {
    let (sandbox, nvml) = machine(1);
    let tools = repository("target/linters/bin");
    // Any library will do under the driver's name. The process lets any other of its user read it.
    let driver = sandbox.path("libcuda.so.1");
    fs::copy(nvml.variables()[0].1.join("libnvidia-ml.so.1"), &driver).unwrap();
    let script = "import ctypes, sys, time\nctypes.CDLL(sys.argv[1])\nctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)\n\
                  def train_step():\n    print('ready', file=sys.stderr)\n    time.sleep(60)\ntrain_step()\n";
    let mut python = Command::new(tools.join("python3"));
    let mut job = Running::start(python.arg(sandbox.write("train.py", script)).arg(&driver));
    job.wait_for_log("ready");
    nvml.play(0, &recorded("hang_one_cta"));
    nvml.set_processes(0, &[job.pid()], &[]);
    let watch_with = |path: &std::path::Path| {
        Ran::of(sandbox.command("watch --once").envs(nvml.variables()).env("PATH", path)).exits(1)
    };
    watch_with(&tools).prints("train.py /").prints("train_step (train.py:6)");
    watch_with(&sandbox.path("none")).prints("a Python stack: py-spy is not installed");
}
