//! Keeps the cache of compiled kernels within its quota, while other processes use it.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;

use super::locate::SearchRoots;
use super::shelf::{self, Shelf};
use crate::files::Pruned;

pub const KERNELS: &str = "kernels";
/// A build that was used this recently may be on its way to a worker.
const IN_USE: Duration = Duration::from_secs(120);

/// Marks a cached file as just used, and says whether it is still there.
pub fn touch(file: &Path) -> bool {
    let now = &TimeSpec::UTIME_NOW;
    utimensat(AT_FDCWD, file, now, now, UtimensatFlags::FollowSymlink) != Err(Errno::ENOENT)
}

/// Deletes the builds that have gone unused the longest, until the rest take at most `limit` bytes
/// or are in use. The CUDA tools that lie beside them are not counted.
pub fn prune_cache(limit: u64) -> Result<Pruned> {
    match SearchRoots::current().caches().first() {
        Some(cache) => prune_cache_at(cache, limit),
        None => Ok(Pruned::to(limit)),
    }
}

pub fn prune_cache_at(cache: &Path, limit: u64) -> Result<Pruned> {
    prune(cache, limit).with_context(|| format!("cannot prune {}", cache.display()))
}

/// Files that go together.
struct Unit {
    used: SystemTime,
    /// Each with its size.
    files: Vec<(PathBuf, u64)>,
    shelf: Option<PathBuf>,
}

fn prune(cache: &Path, limit: u64) -> std::io::Result<Pruned> {
    let mut units = builds_in(&cache.join(KERNELS))?;
    for (path, used) in shelf::all_in(cache) {
        let files = shelf::files_in(&path).into_iter().map(|(path, it)| (path, it.len())).collect();
        units.push(Unit { used, files, shelf: Some(path) });
    }
    units.sort_by_key(|unit| unit.used);
    let size = |files: &[(PathBuf, u64)]| files.iter().map(|(_, bytes)| bytes).sum::<u64>();
    let mut pruned =
        Pruned { bytes: units.iter().map(|it| size(&it.files)).sum(), ..Pruned::to(limit) };
    for Unit { used, files, shelf } in units {
        if pruned.fits() {
            break;
        }
        match shelf {
            Some(path) => {
                let Some(shelf) = Shelf::take(&path)? else { continue };
                shelf.discard()?;
                pruned.bytes -= size(&files);
                pruned.freed += size(&files);
                pruned.removed += files.len() as u64;
            }
            None if used.elapsed().unwrap_or_default() < IN_USE => {}
            None => files.iter().try_for_each(|(path, bytes)| pruned.remove(path, *bytes))?,
        }
    }
    Ok(pruned)
}

fn builds_in(folder: &Path) -> std::io::Result<Vec<Unit>> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    // The files of one build share their stem, and go together.
    let mut builds = BTreeMap::<PathBuf, (SystemTime, Vec<(PathBuf, u64)>)>::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let file = match path.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            file => file?,
        };
        if file.is_file() {
            let build = builds.entry(path.with_extension(""));
            let (used, files) = build.or_insert((SystemTime::UNIX_EPOCH, Vec::new()));
            *used = file.modified()?.max(*used);
            files.push((path, file.len()));
        }
    }
    Ok(builds.into_values().map(|(used, files)| Unit { used, files, shelf: None }).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_builds_go_in_the_order_of_their_last_use_but_none_in_use() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(KERNELS).join(name);
        fs::create_dir(path("")).unwrap();
        for (name, hours) in
            [("a.ptx", 9), ("a.cubin", 9), ("b.ptx", 8), ("b.cubin", 1), ("c.ptx", 5), (".tmp1", 7)]
        {
            fs::write(path(name), [0; 100]).unwrap();
            let then = SystemTime::now() - Duration::from_secs(hours * 3600);
            fs::File::open(path(name)).unwrap().set_modified(then).unwrap();
        }
        assert!(touch(&path("a.cubin")) && !touch(&path("d.cubin")));
        assert_eq!(prune(folder.path(), 600).unwrap().removed, 0);
        assert!(prune(folder.path(), 400).unwrap().fits());
        assert!(!path("c.ptx").exists() && !path(".tmp1").exists() && path("b.ptx").exists());
        let rest = prune(folder.path(), 0).unwrap();
        assert_eq!((rest.bytes, rest.freed, rest.removed, rest.fits()), (200, 200, 2, false));
        assert!(path("a.ptx").exists());
    }

    #[test]
    fn shelves_go_whole_and_the_oldest_first_but_none_in_use() {
        let cache = tempfile::tempdir().unwrap();
        let [in_use, old, new] = [("a", 9), ("b", 8), ("c", 1)].map(|(name, hours)| {
            let shelf = Shelf::share(cache.path(), name).unwrap();
            fs::create_dir(shelf.path.join("deep")).unwrap();
            fs::write(shelf.path.join("deep/cubin"), [0; 50]).unwrap();
            fs::write(shelf.path.join("build"), [0; 50]).unwrap();
            let then = SystemTime::now() - Duration::from_secs(hours * 3600);
            fs::File::open(shelf.path.join("lock")).unwrap().set_modified(then).unwrap();
            shelf
        });
        let [old, new] = [old, new].map(|shelf| shelf.path.clone());
        assert_eq!(prune(cache.path(), 299).unwrap().freed, 100);
        assert!(!old.exists() && new.join("build").exists());
        assert_eq!(prune(cache.path(), 0).unwrap().bytes, 100);
        assert!(in_use.path.join("deep/cubin").exists() && shelf::all_in(cache.path()).len() == 1);
    }
}
