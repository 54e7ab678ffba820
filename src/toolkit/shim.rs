//! Puts the shim of `shim/libcuda.c` in front of the driver, for a child process.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, iter};

use anyhow::Context;

use super::run_bounded;
use crate::error::CannotRun;

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcuda.so.1"));
const LDCONFIG_DEADLINE: Duration = Duration::from_secs(10);
const SONAME: &str = "libcuda.so.1";
/// The name under which the shim depends on the real driver.
const DRIVER_LINK: &str = env!("SHIM_DRIVER");

/// Writes the shim into `folder`, and returns the variables under which a child is told that
/// each GPU has `claimed_sms` SMs at most. Children that already run from `folder` are not disturbed.
pub fn variables(folder: &Path, claimed_sms: u32) -> anyhow::Result<Vec<(&'static str, OsString)>> {
    install(folder, claimed_sms, &env::var_os("LD_LIBRARY_PATH").unwrap_or_default())
}

/// Writes the shim into `folder`, and returns the `LD_LIBRARY_PATH` under which a child gets it.
pub fn library_path(folder: &Path) -> anyhow::Result<OsString> {
    put_in_front(folder, &env::var_os("LD_LIBRARY_PATH").unwrap_or_default())
}

fn install(
    folder: &Path,
    claimed_sms: u32,
    library_path: &OsStr,
) -> anyhow::Result<Vec<(&'static str, OsString)>> {
    Ok(vec![
        ("LD_LIBRARY_PATH", put_in_front(folder, library_path)?),
        ("STRESSD_CLAIMED_SMS", claimed_sms.to_string().into()),
    ])
}

fn put_in_front(folder: &Path, library_path: &OsStr) -> anyhow::Result<OsString> {
    // An empty entry would be the working directory.
    let searched: Vec<PathBuf> =
        env::split_paths(library_path).filter(|entry| !entry.as_os_str().is_empty()).collect();
    let driver = find_driver(&searched)?;
    let folder = std::path::absolute(folder)?;
    let failed = || format!("cannot put the shim in {}", folder.display());
    write(&folder, &driver).with_context(failed)?;
    env::join_paths(iter::once(&folder).chain(&searched)).with_context(failed)
}

/// Each file is renamed into place, since a running child has the last one mapped.
fn write(folder: &Path, driver: &Path) -> std::io::Result<()> {
    fs::create_dir_all(folder)?;
    let staging = tempfile::tempdir_in(folder)?;
    symlink(driver, staging.path().join(DRIVER_LINK))?;
    fs::write(staging.path().join(SONAME), SHIM)?;
    symlink(SONAME, staging.path().join("libcuda.so"))?;
    [DRIVER_LINK, SONAME, "libcuda.so"]
        .iter()
        .try_for_each(|name| fs::rename(staging.path().join(name), folder.join(name)))
}

/// The driver that the loader would find, without loading it into this process.
fn find_driver(searched: &[PathBuf]) -> anyhow::Result<PathBuf> {
    // Where a shim is in force already, its link leads to the driver.
    let listed = searched.iter().flat_map(|folder| [DRIVER_LINK, SONAME].map(|it| folder.join(it)));
    let multiarch = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let defaults = [&multiarch, "/usr/lib64", "/usr/lib"].map(|it| Path::new(it).join(SONAME));
    let driver = listed
        .chain(iter::once_with(cached_drivers).flatten())
        .chain(defaults)
        .find(|path| is_for_this_machine(path))
        .ok_or_else(|| {
            CannotRun(format!(
                "found no {SONAME}; install the NVIDIA driver, or add its folder to LD_LIBRARY_PATH"
            ))
        })?;
    Ok(driver.canonicalize()?)
}

fn cached_drivers() -> Vec<PathBuf> {
    let ldconfig = which::which("ldconfig").unwrap_or_else(|_| "/sbin/ldconfig".into());
    let mut command = Command::new(ldconfig);
    command.arg("-p");
    let listing = run_bounded(command, LDCONFIG_DEADLINE, &|| false);
    listing.map(|listing| drivers_in(&listing.stdout)).unwrap_or_default()
}

fn drivers_in(listing: &str) -> Vec<PathBuf> {
    let entries = listing.lines().filter(|line| line.split_whitespace().next() == Some(SONAME));
    entries.filter_map(|line| Some(line.split_once(" => ")?.1.into())).collect()
}

/// The loader passes over libraries of another ELF class or machine, such as the 32-bit driver.
fn is_for_this_machine(path: &Path) -> bool {
    let mut header = [0; 20];
    File::open(path).and_then(|mut file| file.read_exact(&mut header)).is_ok()
        && header[..6] == SHIM[..6]
        && header[18..] == SHIM[18..20]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A folder with a fake driver in `driver/`, and a program that asks it for the SM count.
    fn machine() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("driver")).unwrap();
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/loading");
        for (source, flags) in [
            ("driver.c", "-shared -fPIC -Wl,-soname,libcuda.so.1 -o driver/libcuda.so.1"),
            ("client.c", "-ldl -o client"),
        ] {
            let mut cc = Command::new("cc");
            cc.current_dir(&root).arg(fixtures.join(source)).args(flags.split(' '));
            assert!(cc.status().unwrap().success());
        }
        symlink(SONAME, root.path().join("driver/libcuda.so")).unwrap();
        root
    }

    fn answers(root: &Path, variables: &[(&str, OsString)], names: &[&str]) -> String {
        let mut client = Command::new(root.join("client"));
        let output = client.args(names).envs(variables.iter().cloned()).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    }

    fn told(sms: u32) -> String {
        format!("direct={sms} v1={sms} v2={sms} other=75 unknown=1 version=13000")
    }

    #[test]
    fn every_route_reports_the_claim_and_all_else_is_the_drivers() {
        let machine = machine();
        let (root, driver) = (machine.path(), machine.path().join("driver"));
        let variables = install(&root.join("stand in"), 18, driver.as_os_str()).unwrap();
        // cudarc tries its name before it keeps it, and then cuBLASLt opens the other.
        let in_a_worker = ["libcuda.so", "close", "libcuda.so", SONAME];
        for names in [&[SONAME][..], &["libcuda.so"], &["libcuda.so", SONAME], &in_a_worker] {
            assert_eq!(answers(root, &variables, names), told(18), "{names:?}");
        }
        let too_many = install(&root.join("stand in"), 200, driver.as_os_str()).unwrap();
        assert_eq!(answers(root, &too_many, &[SONAME]), told(132));
    }

    #[test]
    fn another_shim_or_a_foreign_library_is_not_taken_for_the_driver() {
        let machine = machine();
        let root = machine.path();
        let mut foreign = SHIM.to_vec();
        foreign[4] = 1;
        fs::write(root.join(SONAME), foreign).unwrap();
        let path = env::join_paths([root, &root.join("driver")]).unwrap();
        let outer = install(&root.join("outer"), 40, &path).unwrap();
        for folder in ["inner", "outer"] {
            let inner = install(&root.join(folder), 7, &outer[0].1).unwrap();
            assert_eq!(answers(root, &inner, &[SONAME]), told(7));
        }
    }

    #[test]
    fn the_loaders_cache_is_read() {
        let listing = "3 libs found in cache `/etc/ld.so.cache'\n\
            \tlibcudart.so.13 (libc6,x86-64) => /opt/libcudart.so.13\n\
            \tlibcuda.so.1 (libc6,x86-64) => /usr/local/nvidia/lib64/libcuda.so.1\n\
            \tlibcuda.so (libc6,x86-64) => /usr/lib/libcuda.so\n";
        assert_eq!(drivers_in(listing), [Path::new("/usr/local/nvidia/lib64/libcuda.so.1")]);
    }
}
