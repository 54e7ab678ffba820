//! What a process needs to stall closed kernels through NVIDIA's Sanitizer API.

use std::path::PathBuf;

use anyhow::Result;

use super::{Compiler, Toolkit};
use crate::abi::sanitizer::{CALLS_FILE, CALLS_VARIABLE, LIBRARY_VARIABLE, defines};
use crate::cancel::Cancel;
use crate::recipe::KernelSource;
use crate::workload::Sources;

pub const NO_COREDUMP: &str = "the driver writes none while NVIDIA's Sanitizer API is in use";

/// The variables under which a worker or the shim subscribes, for GPUs of this architecture.
pub fn variables(
    toolkit: &Toolkit,
    arch: &str,
    cancel: &Cancel,
) -> Result<[(&'static str, PathBuf); 2]> {
    let library = toolkit.sanitizer_api()?;
    let mut compiler = Compiler::new(toolkit.clone(), Sources::default(), arch)?;
    compiler.builds_calls = true;
    let source = KernelSource { file: CALLS_FILE.into(), defines: defines(), rewrite: false };
    let calls = compiler.build(&source, cancel)?.cubin.clone();
    Ok([(LIBRARY_VARIABLE, library), (CALLS_VARIABLE, calls)])
}
