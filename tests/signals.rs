//! A signal ends a command within 2 s, also one that waits for something which never comes.

mod common;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use common::corpora::FAULT;
use common::{Running, STRESSD, Sandbox, Signal};
use nix::pty::openpty;
use nix::sys::stat::Mode;
use nix::sys::termios::{FlowArg, tcflow};
use nix::unistd::ttyname;

#[track_caller]
fn assert_ends_in_time(mut running: Running, signal: Signal) {
    running.wait_for("its handler", |running| {
        let status = fs::read_to_string(format!("/proc/{}/status", running.pid())).unwrap();
        let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
        u64::from_str_radix(caught.trim(), 16).unwrap() >> (signal as u64 - 1) & 1 == 1
    });
    // For it to reach the call that blocks.
    std::thread::sleep(Duration::from_millis(200));
    let signalled = Instant::now();
    running.stop(signal).exits(3).logs("interrupted");
    assert!(signalled.elapsed() < Duration::from_secs(2), "{:?}", signalled.elapsed());
}

#[test]
fn while_it_waits_on_a_pipe() {
    let sandbox = Sandbox::new();
    sandbox.copy_finding(FAULT, "corpus/bug", |_| {});
    for name in ["unopened.ptx", "silent.log"] {
        nix::unistd::mkfifo(&sandbox.path(name), Mode::S_IRWXU).unwrap();
    }
    let _writer = File::options().read(true).write(true).open(sandbox.path("silent.log")).unwrap();
    for (line, signal) in [
        ("sites unopened.ptx", Signal::SIGINT),
        ("run --cublaslt-log silent.log", Signal::SIGTERM),
        ("report bug --bundle unopened.ptx", Signal::SIGTERM),
    ] {
        assert_ends_in_time(sandbox.start(line), signal);
    }
}

#[test]
fn while_another_holds_the_corpus() {
    let sandbox = Sandbox::new();
    sandbox.copy_finding(FAULT, "corpus/bug", |_| {});
    let held = File::open(sandbox.corpus()).unwrap();
    held.lock().unwrap();
    for line in ["corpus merge corpus", "corpus prune", "corpus mute bug"] {
        assert_ends_in_time(sandbox.start(line), Signal::SIGINT);
    }
}

#[test]
fn while_it_downloads() {
    let sandbox = Sandbox::new();
    let bash = sandbox.write("bin/bash", "#!/bin/sh\necho $$ >pid\nexec /bin/sleep 60\n");
    fs::set_permissions(bash, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let mut running =
        Running::start(sandbox.command("fetch-cuda").env("PATH", sandbox.path("bin")));
    running.wait_for("the script", |_| sandbox.path("pid").exists());
    assert_ends_in_time(running, Signal::SIGTERM);
    assert!(!fs::exists(format!("/proc/{}", sandbox.read("pid").trim())).unwrap());
}

#[test]
fn while_nobody_takes_the_result_of_work_on_a_gpu() {
    let sandbox = Sandbox::with_gpus("none");
    sandbox.copy_finding(FAULT, "corpus/bug", |_| {});
    nix::unistd::mkfifo(&sandbox.path("out.xml"), Mode::S_IRWXU).unwrap();
    let mut running = sandbox.start("corpus check --junit out.xml");
    running.wait_for("a worker", |_| !sandbox.worker_events("start").is_empty());
    assert_ends_in_time(running, Signal::SIGTERM);
}

#[test]
fn while_a_hunt_waits_to_store_its_hit() {
    let sandbox = Sandbox::with_gpus("wrong");
    fs::create_dir(sandbox.corpus()).unwrap();
    let held = File::open(sandbox.corpus()).unwrap();
    held.lock().unwrap();
    let mut running = sandbox.start("run --workload refill-race --seed 1");
    running.wait_for("its wait for the lock", |running| {
        let open = fs::read_dir(format!("/proc/{}/fd", running.pid())).into_iter().flatten();
        let corpus = sandbox.corpus().canonicalize().ok();
        running.stderr().contains("searching")
            && open.flatten().any(|file| fs::read_link(file.path()).ok() == corpus)
    });
    let signalled = Instant::now();
    running.stop(Signal::SIGTERM).exits(4).logs("another writer holds it");
    assert!(signalled.elapsed() < Duration::from_secs(2), "{:?}", signalled.elapsed());
}

#[test]
fn while_nobody_reads_the_logs_of_a_hunt() {
    let sandbox = Sandbox::with_gpus("none");
    nix::unistd::mkfifo(&sandbox.path("logs"), Mode::S_IRWXU).unwrap();
    let mut pipe = File::options();
    pipe.read(true).write(true).custom_flags(nix::libc::O_NONBLOCK);
    let mut pipe = pipe.open(sandbox.path("logs")).unwrap();
    let script = "exec \"$0\" --config stressd.toml run --json --workload gemm --seed 1 2>logs";
    let mut running = Running::start(sandbox.program("sh").args(["-c", script, STRESSD]));
    running.wait_for("a trial", |_| !sandbox.worker_events("busy").is_empty());
    while pipe.write(b".").is_ok() {}
    // It logs that it cannot count its trials, as it stops.
    sandbox.write("corpus/.trials.json", "{");
    std::thread::sleep(Duration::from_millis(500));
    let signalled = Instant::now();
    let summary = running.stop(Signal::SIGTERM).exits(0).json();
    assert!(signalled.elapsed() < Duration::from_secs(2), "{:?}", signalled.elapsed());
    assert_eq!(summary["interrupted"], true);
}

#[test]
fn while_its_terminal_is_paused() {
    let (sandbox, terminal) = (Sandbox::with_gpus("none"), openpty(None, None).unwrap());
    let script = "exec \"$0\" --config stressd.toml run --workload gemm --seed 1 2>\"$1\"";
    let mut command = sandbox.program("sh");
    command.args(["-c", script, STRESSD]).arg(ttyname(&terminal.slave).unwrap());
    let mut running = Running::start(command.env("TERM", "xterm"));
    running.wait_for("a trial", |_| !sandbox.worker_events("busy").is_empty());
    tcflow(&terminal.slave, FlowArg::TCOOFF).unwrap();
    // For the progress line to be drawn again.
    std::thread::sleep(Duration::from_millis(500));
    let signalled = Instant::now();
    running.stop(Signal::SIGTERM).exits(3);
    assert!(signalled.elapsed() < Duration::from_secs(2), "{:?}", signalled.elapsed());
}
