//! Runs the real binary in a sandbox: a folder with its own corpus, config, home, cache and state.

// Each test binary uses its own part of this.
#![allow(dead_code, unused_imports)]

pub mod corpora;
mod process;
mod tools;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use nix::sys::signal::Signal;
pub use process::{Ran, Running, wait_until};
use serde_json::{Value, json};
use tempfile::TempDir;
pub use tools::{fake_worker, tool};

pub const STRESSD: &str = env!("CARGO_BIN_EXE_stressd");

/// A file or folder of this repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The one line of a page in `docs/` that starts so.
#[track_caller]
pub fn manual_line(page: &str, start: &str) -> String {
    let text = fs::read_to_string(repository("docs").join(page)).unwrap();
    let lines = Vec::from_iter(text.lines().filter(|line| line.starts_with(start)));
    assert_eq!(lines.len(), 1, "lines of {page} that start with `{start}`");
    lines[0].into()
}

/// The names in a folder, in order.
pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> =
        entries.map(|entry| entry.file_name().display().to_string()).collect();
    names.sort();
    names
}

/// The items of a JSON array.
#[track_caller]
pub fn items(array: &Value) -> &[Value] {
    array.as_array().unwrap_or_else(|| panic!("not an array: {array}"))
}

pub struct Sandbox {
    root: TempDir,
    settings: RefCell<BTreeMap<String, String>>,
}

impl Sandbox {
    /// With the real worker, and no GPU visible. Its tools are NVRTC, ptxas and cuBLASLt alone,
    /// since building a reproducer takes seconds: see [`Sandbox::with_all_tools`].
    pub fn new() -> Sandbox {
        let sandbox = Sandbox { root: TempDir::new().unwrap(), settings: RefCell::default() };
        for folder in ["home", "tmp", "state", "runtime", "cache/stressd", "worker", "lib"] {
            fs::create_dir_all(sandbox.path(folder)).unwrap();
        }
        symlink(tools::compiled_kernels(), sandbox.path("cache/stressd/kernels")).unwrap();
        sandbox.set("corpus", json!(sandbox.corpus()));
        sandbox.set("tools.cuda", json!(tools::compiler_only()));
        sandbox.set("run.compile_threads", 1);
        sandbox.set("gpu.lock_folder", json!(sandbox.path("runtime")));
        sandbox
    }

    /// With one fake GPU for each of `bugs`, such as `"none,hang"`: see `examples/fake_worker.rs`.
    pub fn with_gpus(bugs: &str) -> Sandbox {
        let sandbox = Sandbox::new();
        sandbox.set_bugs(bugs);
        sandbox.set("tools.worker", json!([tools::fake_worker(), sandbox.path("worker")]));
        // To claim an SM count, stressd must find a driver. The fake worker never loads it.
        symlink(tools::fake_worker(), sandbox.path("lib/libcuda.so.1")).unwrap();
        // A real NVML would know none of these GPUs. This one does not load.
        sandbox.write("lib/libnvidia-ml.so.1", "");
        sandbox
    }

    /// Those that a driver for this version of CUDA runs, such as 12080.
    pub fn with_tools_for(self, cuda: u32) -> Sandbox {
        if cuda < 13000 {
            self.set("tools.cuda", json!(tools::for_older_drivers()));
        }
        self
    }

    /// Also nvcc and cuda-gdb, as far as this machine has them.
    pub fn with_all_tools(self) -> Sandbox {
        self.set("tools.cuda", "''");
        self
    }

    /// Gives it a toolkit of its own, whose nvcc makes this shell script of every reproducer.
    pub fn build_reproducers_as(&self, script: &str) {
        fs::create_dir_all(self.path("cuda/bin")).unwrap();
        for name in ["bin/ptxas", "lib"] {
            symlink(tools::compiler_only().join(name), self.path("cuda").join(name)).unwrap();
        }
        self.write("cuda/bin/repro", format!("#!/bin/sh\n{script}\n"));
        let nvcc =
            r#"[ "$1" = --version ] && exec "${0%/*}/ptxas" "$1"; install "${0%/*}/repro" repro"#;
        self.write("cuda/nvcc", format!("#!/bin/sh\n{nvcc}\n"));
        // A file that this process has written may still be open in another test's child.
        Ran::of(self.program("install").args(["cuda/nvcc", "cuda/bin/nvcc"])).exits(0);
        self.set("tools.cuda", json!(self.path("cuda")));
    }

    /// Gives it a toolkit of its own, with this file as NVIDIA's Sanitizer API.
    pub fn install_sanitizer_api(&self, library: &Path) {
        fs::create_dir_all(self.path("cuda/compute-sanitizer")).unwrap();
        for name in ["bin", "lib"] {
            symlink(tools::compiler_only().join(name), self.path("cuda").join(name)).unwrap();
        }
        symlink(library, self.path("cuda/compute-sanitizer/libsanitizer-public.so")).unwrap();
        self.set("tools.cuda", json!(self.path("cuda")));
    }

    /// All sandboxes share their compiled kernels, but for one that asks for this.
    pub fn with_cold_cache(self) -> Sandbox {
        fs::remove_file(self.path("cache/stressd/kernels")).unwrap();
        self
    }

    /// Sets a dotted key of the config to a TOML value.
    pub fn set(&self, key: &str, value: impl Display) {
        let mut settings = self.settings.borrow_mut();
        settings.insert(key.into(), value.to_string());
        let lines: Vec<String> =
            settings.iter().map(|(key, value)| format!("{key} = {value}\n")).collect();
        self.write("stressd.toml", lines.concat());
    }

    /// It takes effect at once, also under a running stressd.
    pub fn set_bugs(&self, bugs: &str) {
        fs::rename(self.write("worker/bugs.new", bugs), self.path("worker/bugs")).unwrap();
    }

    /// The process ids of the fake workers, for each time so far that they noted this event.
    pub fn worker_events(&self, event: &str) -> Vec<u32> {
        let events = fs::read_to_string(self.path("worker/events")).unwrap_or_default();
        events.lines().filter_map(|line| line.strip_prefix(event)?.trim().parse().ok()).collect()
    }

    /// Of the fake GPUs, in order.
    pub fn gpu_uuids(&self) -> Vec<String> {
        let listed =
            Ran::of(Command::new(tools::fake_worker()).arg(self.path("worker")).arg("list"));
        let gpus = listed.json()["gpus"].as_array().cloned().unwrap();
        gpus.iter().map(|gpu| gpu["uuid"].as_str().unwrap().into()).collect()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn corpus(&self) -> PathBuf {
        self.path("corpus")
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub fn read(&self, name: impl AsRef<Path>) -> String {
        let path = self.root.path().join(name);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }

    /// The binary in the sandbox's folder and environment, with no arguments.
    pub fn bare_command(&self) -> Command {
        self.program(STRESSD)
    }

    /// Any program in the sandbox's folder and environment.
    pub fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.root.path()).env("CUDA_VISIBLE_DEVICES", "");
        command.env("CUDA_PATH", tools::fetched());
        for (variable, folder) in [
            ("HOME", "home"),
            ("LD_LIBRARY_PATH", "lib"),
            ("TMPDIR", "tmp"),
            ("XDG_CACHE_HOME", "cache"),
            ("XDG_STATE_HOME", "state"),
            ("XDG_RUNTIME_DIR", "runtime"),
        ] {
            command.env(variable, self.path(folder));
        }
        for of_systemd in
            ["CACHE_DIRECTORY", "STATE_DIRECTORY", "RUNTIME_DIRECTORY", "NOTIFY_SOCKET"]
        {
            command.env_remove(of_systemd);
        }
        command
    }

    /// With the sandbox's config, and `line` split at spaces. Relative paths are in the sandbox.
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.bare_command();
        command.arg("--config").arg(self.path("stressd.toml")).args(line.split_whitespace());
        command
    }

    pub fn start(&self, line: &str) -> Running {
        Running::start(&mut self.command(line))
    }

    pub fn run(&self, line: &str) -> Ran {
        self.start(line).finish()
    }

    /// Runs until stressd has finished its work on the first finding, and returns the `--json`
    /// result. No test has to guess how long that takes on a busy machine.
    pub fn hunt(&self, options: &str) -> Ran {
        let mut running = self.start(&format!("run --json --minutes 10 {options}"));
        running.wait_for("a report", |_| {
            let mut folders = fs::read_dir(self.corpus()).into_iter().flatten().flatten();
            folders.any(|folder| folder.path().join("report.html").exists())
        });
        running.stop(Signal::SIGTERM)
    }
}
