//! In place of `stressd exec`, for what no summary shows: each message of the shim.

use std::io::{Read, Write};
use std::os::unix::fs::symlink;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread;

use super::{BUILT, Ledger, ledgers, machine};
use crate::common::Ran;

/// The bytes of an introduction before the kernel's name.
const BEFORE_NAME: usize = 44;

#[derive(Debug, Default)]
pub struct Kernel {
    pub name: String,
    pub queued: u32,
    pub times_ns: Vec<u64>,
}

#[derive(Debug, Default)]
pub struct Heard {
    pub kernels: Vec<Kernel>,
    pub faults: Vec<u32>,
}

impl Heard {
    #[track_caller]
    pub fn kernel(&self, name: &str) -> &Kernel {
        let found = self.kernels.iter().find(|kernel| kernel.name == name);
        found.unwrap_or_else(|| panic!("no {name} in {self:?}"))
    }
}

/// Runs a scenario of one process, and gives each kernel that `enum launch_timing` and no plans.
pub fn listen(scenario: &str, timing: u32) -> (Heard, Ledger) {
    let machine = machine();
    let front = machine.path("front");
    std::fs::create_dir(&front).unwrap();
    symlink(Path::new(env!("OUT_DIR")).join("libcuda.so.1"), front.join("libcuda.so.1")).unwrap();
    symlink(BUILT.join("libcuda.so.1"), front.join(env!("SHIM_DRIVER"))).unwrap();
    let listener = UnixListener::bind(machine.path("socket")).unwrap();
    let attendant = thread::spawn(move || attend(listener.accept().unwrap().0, timing));
    let mut program = machine.program(machine.path("program").to_str().unwrap());
    program.args(scenario.split(' ')).env("LD_LIBRARY_PATH", front);
    Ran::of(program.env("STRESSD_EXEC_SOCKET", machine.path("socket"))).exits(0);
    (attendant.join().unwrap(), ledgers(&machine).remove(0))
}

fn attend(mut socket: UnixStream, timing: u32) -> Heard {
    let word = |bytes: &[u8], at: usize| u32::from_ne_bytes(bytes.as_chunks().0[at]);
    let (mut heard, mut header) = (Heard::default(), [0; 12]);
    while socket.read_exact(&mut header).is_ok() {
        let mut payload = vec![0; word(&header, 2) as usize];
        socket.read_exact(&mut payload).unwrap();
        let kernel = word(&header, 1) as usize;
        let mut answer = |words: &[u32]| {
            let all = [4 * words.len() as u32].into_iter().chain(words.iter().copied());
            socket.write_all(&all.flat_map(u32::to_ne_bytes).collect::<Vec<u8>>()).unwrap();
        };
        match word(&header, 0) {
            1 => answer(&[0]),
            2 => {
                assert_eq!(kernel, heard.kernels.len());
                let name = std::ffi::CStr::from_bytes_until_nul(&payload[BEFORE_NAME..]).unwrap();
                let name = name.to_str().unwrap().into();
                heard.kernels.push(Kernel { name, ..Kernel::default() });
                answer(&[0, u32::MAX, 0, 0, timing, 0, 0, 0]);
            }
            4 if word(&payload, 0) == 0 => heard.kernels[kernel].queued = word(&payload, 3),
            6 => heard.faults.push(word(&payload, 0)),
            9 => heard.kernels[kernel].times_ns.push(u64::from_ne_bytes(payload.as_chunks().0[0])),
            _ => {}
        }
    }
    heard
}
