//! Which commands and captures this user has had stressd run here. A finding can come from anywhere and
//! say anything, so only this record lets it run them unasked.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::case::Program;
use crate::toolkit::cache_dir;

pub fn digest_of(program: &Program) -> Result<[u8; 32]> {
    Ok(Sha256::digest(serde_json::to_vec(&(&program.folder, &program.command))?).into())
}

fn record_of(digest: &[u8; 32]) -> Result<PathBuf> {
    Ok(cache_dir()?.join("commands").join(hex::encode(digest)))
}

pub fn record(digest: &[u8; 32]) -> Result<()> {
    let record = record_of(digest)?;
    let written =
        fs::create_dir_all(record.with_file_name("")).and_then(|()| fs::write(&record, ""));
    written.with_context(|| format!("cannot write {}", record.display()))
}

pub fn has_run_here(digest: &[u8; 32]) -> bool {
    record_of(digest).is_ok_and(|record| record.exists())
}
