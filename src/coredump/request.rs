//! Asks the driver of a running process for a dump.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::fcntl::OFlag;

/// The requests to try in turn: one byte is enough for some drivers, and others want a mebibyte.
const REQUEST_BYTES: [usize; 2] = [1, 1 << 20];
const POLL: Duration = Duration::from_millis(2);

/// Says whether the dump has begun. Each request has `limit` to be written, and then `begins` waits
/// for the dump, which only the caller can see.
pub fn request(pipe: &Path, limit: Duration, mut begins: impl FnMut() -> bool) -> Result<bool> {
    for bytes in REQUEST_BYTES {
        write_request(pipe, bytes, limit)?;
        if begins() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Writes as much of it to the driver's pipe as that takes within `limit`.
fn write_request(pipe: &Path, bytes: usize, limit: Duration) -> Result<()> {
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOFOLLOW;
    let mut pipe = File::options().write(true).custom_flags(flags.bits()).open(pipe)?;
    ensure!(pipe.metadata()?.file_type().is_fifo(), "it is no pipe");
    let (request, deadline) = (vec![b'1'; bytes], Instant::now() + limit);
    let mut rest = request.as_slice();
    while !rest.is_empty() && Instant::now() < deadline {
        match pipe.write(rest) {
            Ok(written) => rest = &rest[written..],
            Err(error) if error.kind() == ErrorKind::WouldBlock => thread::sleep(POLL),
            // The driver has read all that it wants.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
