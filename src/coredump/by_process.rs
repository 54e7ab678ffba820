//! Dumps of processes whose output stressd does not read. They share a folder, in which each has a
//! pipe and a file by its id, and only the file shows how far a dump is.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};

use super::{DumpDialect, request};

const POLL: Duration = Duration::from_millis(100);
/// For each of the two requests.
const START_DEADLINE: Duration = Duration::from_secs(5);
const EXCEPTION_DEADLINE: Duration = Duration::from_secs(1);
const FINISH_DEADLINE: Duration = Duration::from_secs(120);

pub fn variables(
    dialect: DumpDialect,
    folder: &Path,
    on_exception: bool,
) -> Vec<(&'static str, OsString)> {
    let (file, pipe) = (folder.join("dump.%p.%t.nvcudmp"), folder.join("pipe.%p"));
    let mut variables = dialect.variables(&file, &pipe, on_exception);
    variables.retain(|(name, _)| *name != "CUDA_COREDUMP_SHOW_PROGRESS");
    variables
}

/// Asks the process for a dump, and returns that once it is whole.
pub fn take(folder: &Path, pid: u32) -> Result<PathBuf> {
    let before = dumps_of(folder, pid);
    let new = || dumps_of(folder, pid).into_iter().find(|dump| !before.contains(dump));
    let pipe = folder.join(format!("pipe.{pid}"));
    let has_begun = request(&pipe, START_DEADLINE, || within(START_DEADLINE, new).is_some())
        .with_context(|| format!("cannot write to {}", pipe.display()))?;
    ensure!(has_begun, "the driver wrote no dump");
    once_whole(new)
}

/// The dump that a device exception has made the process begin.
pub fn of_exception(folder: &Path, pid: u32) -> Result<PathBuf> {
    let dump = || dumps_of(folder, pid).pop();
    within(EXCEPTION_DEADLINE, dump).context("the driver wrote no dump")?;
    once_whole(dump)
}

/// Whether the process has begun a dump.
pub fn has_begun(folder: &Path, pid: u32) -> bool {
    !dumps_of(folder, pid).is_empty()
}

fn once_whole(look: impl Fn() -> Option<(PathBuf, u64, SystemTime)>) -> Result<PathBuf> {
    let mut last = None;
    let whole = within(FINISH_DEADLINE, || {
        let earlier = std::mem::replace(&mut last, look());
        let settled = earlier.filter(|dump| Some(dump) == last.as_ref());
        settled.map(|(path, ..)| path).filter(|path| super::require_dump(path).is_ok())
    });
    whole.context("the driver did not finish the dump")
}

/// Each with its size and time.
fn dumps_of(folder: &Path, pid: u32) -> Vec<(PathBuf, u64, SystemTime)> {
    let start = format!("dump.{pid}.");
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(start.as_bytes()))
        .filter_map(|entry| {
            let file = entry.metadata().ok()?;
            Some((entry.path(), file.len(), file.modified().ok()?))
        })
        .collect()
}

fn within<T>(limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    (0..limit.as_millis() / POLL.as_millis()).find_map(|_| {
        thread::sleep(POLL);
        look()
    })
}
