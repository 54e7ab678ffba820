//! Which commands this user has had stressd run here. A finding can come from anywhere and say
//! anything, so only this record lets it run its command unasked.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::case::Program;
use crate::toolkit::cache_dir;

fn record_of(program: &Program) -> Result<PathBuf> {
    let hash = Sha256::digest(serde_json::to_vec(&(&program.folder, &program.command))?);
    Ok(cache_dir()?.join("commands").join(hex::encode(hash)))
}

pub fn record(program: &Program) -> Result<()> {
    let record = record_of(program)?;
    let written =
        fs::create_dir_all(record.with_file_name("")).and_then(|()| fs::write(&record, ""));
    written.with_context(|| format!("cannot write {}", record.display()))
}

pub fn has_run_here(program: &Program) -> bool {
    record_of(program).is_ok_and(|record| record.exists())
}
