//! Keeps the end of the log of a command's cuBLASLt calls, in the form that `run --cublaslt-log` reads.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use nix::fcntl::{FallocateFlags, fallocate};

const KEPT_BYTES: u64 = 1 << 20;

/// The library puts its process's id in place of `%i`.
pub fn variables(folder: &Path) -> [(&'static str, OsString); 2] {
    [("CUBLASLT_LOG_LEVEL", "2".into()), ("CUBLASLT_LOG_FILE", folder.join("cublaslt.%i").into())]
}

fn logs(folder: &Path) -> impl Iterator<Item = (PathBuf, u64)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let logs =
        entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"cublaslt."));
    logs.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.len())))
}

/// Frees the disk under all but the end of each log, since a server would write without end.
pub fn trim(folder: &Path) {
    let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    for (path, bytes) in logs(folder).filter(|(_, bytes)| *bytes > KEPT_BYTES) {
        if let Ok(file) = File::options().write(true).open(path) {
            let _ = fallocate(&file, hole, 0, (bytes - KEPT_BYTES).cast_signed());
        }
    }
}

/// The last lines of this process's log, or else of the longest.
pub fn tail(folder: &Path, pid: Option<u32>) -> Option<Vec<u8>> {
    let own = pid.map(|pid| folder.join(format!("cublaslt.{pid}")));
    let (path, bytes) =
        logs(folder).max_by_key(|(path, bytes)| (Some(path) == own.as_ref(), *bytes))?;
    let (mut log, mut tail) = (BufReader::new(File::open(path).ok()?), Vec::new());
    if bytes > KEPT_BYTES {
        log.seek(SeekFrom::Start(bytes - KEPT_BYTES)).and_then(|_| log.skip_until(b'\n')).ok()?;
    }
    log.read_to_end(&mut tail).ok().filter(|&bytes| bytes > 0).map(|_| tail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_is_whole_lines_of_the_process_that_failed() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("cublaslt.7"), "a long line\n".repeat(200_000) + "last\n")
            .unwrap();
        fs::write(folder.path().join("cublaslt.8"), "other\n").unwrap();
        trim(folder.path());
        let tail_of = |pid| String::from_utf8(tail(folder.path(), pid).unwrap()).unwrap();
        assert_eq!(tail_of(Some(8)), "other\n");
        let longest = tail_of(None);
        assert!(longest.starts_with("a long line\n") && longest.ends_with("line\nlast\n"));
        assert!(longest.len() as u64 <= KEPT_BYTES);
    }
}
