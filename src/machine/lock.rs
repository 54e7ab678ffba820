//! Keeps two stressd processes off one GPU, where each would disturb the other's timing and take the
//! other's hang for its own.

use std::fs::{File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::fcntl::OFlag;

use crate::error::CannotRun;

/// It dies with its process. The empty file stays, since removing it would let two hold a lock.
pub struct GpuLock(File);

impl GpuLock {
    pub fn take(folder: &Path, uuid: &str) -> Result<GpuLock, CannotRun> {
        GpuLock::try_take(folder, uuid)?.ok_or_else(|| {
            CannotRun(format!(
                "another stressd is using {uuid}: stop it (`systemctl stop stressd` if it is the \
                 service), or choose another GPU with --gpu"
            ))
        })
    }

    /// `None` if another has it.
    pub fn try_take(folder: &Path, uuid: &str) -> Result<Option<GpuLock>, CannotRun> {
        let path = folder.join(format!("stressd-{uuid}.lock"));
        let cannot = |error: io::Error| {
            CannotRun(format!("cannot lock {} ({error}): see `gpu.lock_folder`", path.display()))
        };
        let file = open(&path).map_err(cannot)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(GpuLock(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(cannot(error)),
        }
    }
}

/// The folder is everybody's, so the file may be another user's, which can be locked but not written.
fn open(path: &Path) -> io::Result<File> {
    match File::create_new(path) {
        Ok(file) => file.set_permissions(Permissions::from_mode(0o644)).map(|()| file),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
            File::options().read(true).custom_flags(flags.bits()).open(path)
        }
        Err(error) => Err(error),
    }
}

impl Drop for GpuLock {
    /// Closing is not enough while another thread's child, between fork and exec, has a copy.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
