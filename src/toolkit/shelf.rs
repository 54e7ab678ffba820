//! Folders in the cache whose files are of use only together, such as a compile cache and the instrumented builds
//! of its cubins. Each is locked while it is in use, and goes whole or not at all.

use std::fs::{self, DirBuilder, File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, SystemTime};

use nix::unistd::geteuid;

/// Its time is that of the shelf's last use.
const LOCK: &str = "lock";
/// A shelf is locked by one process alone only while that renames or tidies it.
const TRIES: (u32, Duration) = (100, Duration::from_millis(20));

/// A shelf that this process has locked.
pub struct Shelf {
    pub path: PathBuf,
    lock: File,
}

/// They hold code that their user's programs run, so each user of a cache has their own.
fn shelves_in(cache: &Path) -> PathBuf {
    cache.join(format!("compilers-{}", geteuid()))
}

impl Shelf {
    /// For use beside other processes. It is made if it is not there.
    pub fn share(cache: &Path, name: &str) -> io::Result<Shelf> {
        let (shelves, mut private) = (shelves_in(cache), DirBuilder::new());
        private.recursive(true).mode(0o700).create(&shelves)?;
        let found = shelves.metadata()?;
        if found.uid() != geteuid().as_raw() || found.mode() & 0o022 != 0 {
            return Err(io::Error::other(format!("others can write to {}", shelves.display())));
        }
        for _ in 0..TRIES.0 {
            private.create(shelves.join(name))?;
            match Shelf::lock(shelves.join(name), File::try_lock_shared)? {
                Some(shelf) => return shelf.lock.set_modified(SystemTime::now()).map(|()| shelf),
                None => thread::sleep(TRIES.1),
            }
        }
        Err(io::Error::other("another process keeps it locked"))
    }

    /// `None` if it is in use, or gone.
    pub fn take(path: &Path) -> io::Result<Option<Shelf>> {
        Shelf::lock(path.into(), File::try_lock)
    }

    fn lock(
        path: PathBuf,
        how: fn(&File) -> Result<(), TryLockError>,
    ) -> io::Result<Option<Shelf>> {
        let lock = match File::options().read(true).append(true).create(true).open(path.join(LOCK))
        {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            lock => lock?,
        };
        match how(&lock) {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        // It may have been discarded between the opening and the locking.
        let is_there =
            path.join(LOCK).metadata().ok().map(|it| it.ino()) == Some(lock.metadata()?.ino());
        Ok(is_there.then_some(Shelf { path, lock }))
    }

    /// For one that was [taken](Shelf::take). It first loses its name, so that whatever a kill
    /// leaves of it is never used again.
    pub fn discard(self) -> io::Result<()> {
        let nameless = self.path.with_file_name(format!("discarded-{:016x}", fastrand::u64(..)));
        fs::rename(&self.path, &nameless)?;
        drop(self);
        match fs::remove_dir_all(nameless) {
            // Another process that prunes has found it.
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty) =>
            {
                Ok(())
            }
            removed => removed,
        }
    }
}

impl Drop for Shelf {
    /// A child that has been forked and has not yet started its program holds the file too.
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

/// Each shelf of this user, and when it was last used.
pub fn all_in(cache: &Path) -> Vec<(PathBuf, SystemTime)> {
    let used = |path: &Path| path.join(LOCK).metadata().and_then(|lock| lock.modified());
    let entries = fs::read_dir(shelves_in(cache)).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    folders.map(|it| (it.path(), used(&it.path()).unwrap_or(SystemTime::UNIX_EPOCH))).collect()
}

/// The regular files at any depth, as far as they last while they are listed. No link is followed.
pub fn files_in(folder: &Path) -> Vec<(PathBuf, Metadata)> {
    let (mut files, mut due) = (Vec::new(), vec![folder.to_owned()]);
    while let Some(folder) = due.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            match entry.metadata() {
                Ok(found) if found.is_dir() => due.push(entry.path()),
                Ok(found) if found.is_file() => files.push((entry.path(), found)),
                _ => {}
            }
        }
    }
    files
}
