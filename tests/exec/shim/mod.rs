//! The shim, on the strict mock of `tests/fixtures/shim`. `program.c` has the scenarios.

mod faults;
mod lifetimes;
mod listener;
mod timing;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde::Deserialize;

use crate::common::{Ran, repository};
use crate::machine::Machine;

/// The folder of the mock and its program.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("shim");
    fs::create_dir_all(&folder).unwrap();
    let library = "-shared -Wl,-Bsymbolic,-soname,libcuda.so.1 -o libcuda.so.1";
    for (sources, flags) in
        [("resources.c streams.c", library), ("program.c", "libcuda.so.1 -o program")]
    {
        let mut cc = Command::new("cc");
        cc.args("-O1 -fPIC -pthread -Wall -Wextra -Wno-unused-parameter -Werror".split(' '));
        cc.args(sources.split(' ').map(|name| repository("tests/fixtures/shim").join(name)));
        Ran::of(cc.args(flags.split(' ')).current_dir(&folder)).exits(0);
    }
    folder
});

fn machine() -> Machine {
    let machine = Machine::new();
    fs::remove_file(machine.path("lib/libcuda.so.1")).unwrap();
    symlink(BUILT.join("libcuda.so.1"), machine.path("lib/libcuda.so.1")).unwrap();
    symlink(BUILT.join("program"), machine.path("program")).unwrap();
    machine
}

fn exec(machine: &Machine, scenario: &str) -> Ran {
    machine.run(&format!("exec --json --seed 1 --runs 1 -- ./program {scenario}"))
}

/// What the mock had counted at the end of a run.
#[derive(Debug, Deserialize)]
struct Ledger {
    device_bytes: u64,
    device_buffers: u64,
    registered_buffers: u64,
    events: u64,
    records: u64,
    stalled_launches: u64,
    stale_plans: u64,
}

fn ledgers(machine: &Machine) -> Vec<Ledger> {
    machine.read("ledgers").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
