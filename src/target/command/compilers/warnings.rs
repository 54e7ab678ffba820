//! The folder in which a hunt's processes leave what its user must be told, a line for each thing.
//! `shim/stash.h` writes there too, and the shim links in the warnings of each module it loads.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

pub const VARIABLE: &str = "STRESSD_WARNINGS";

/// From a process of the command.
pub fn add(lines: &str) {
    if let Some(folder) = std::env::var_os(VARIABLE) {
        add_to(folder.as_ref(), lines);
    }
}

pub fn add_to(folder: &Path, lines: &str) {
    let file = File::options().append(true).create(true).open(folder.join("hunt"));
    // One write, since other processes append too.
    let _ = file.and_then(|mut file| file.write_all(lines.as_bytes()));
}

pub fn read(folder: &Path) -> BTreeSet<String> {
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    let texts: Vec<String> = files.filter_map(|it| fs::read_to_string(it.path()).ok()).collect();
    texts.iter().flat_map(|text| text.lines()).map(Into::into).collect()
}
