//! The flags that several commands share.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, value_parser};

use crate::config;

/// For every command that uses a GPU.
#[derive(Args)]
pub struct Hardware {
    /// Indexes or UUIDs, or `all`. Only `run` and `daemon` use more than the first
    #[arg(long, value_name = "ID", default_value = "all")]
    pub gpu: String,
    /// The device exceptions that one finding may cause; each logs an Xid [default: 30]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    pub max_faults: Option<u32>,
    /// Test this libcublasLt.so in place of the toolkit's
    #[arg(long, value_name = "PATH")]
    pub cublaslt_lib: Option<PathBuf>,
    /// A folder of edited kernel files, which replace the built-in ones
    #[arg(long, value_name = "DIR")]
    pub kernels: Option<PathBuf>,
}

pub fn minutes(text: &str) -> Result<Duration, String> {
    Ok(config::minutes(text.parse().map_err(|_| "expected a number, such as 30 or 0.5")?)?)
}
