//! What rewritten kernels, the shim and stressd share: memory layouts, messages and error codes. Each
//! is written here once. The rewriter takes its offsets from these types, and `shim/abi.h` is made
//! from them.
//!
//! Built programs outlive releases, so what a kernel reads or writes changes only with the version of
//! its [`table`].

pub mod capturing;
pub mod closed;
pub mod fault;
#[cfg(test)]
mod header;
pub mod machine_code;
pub mod mailbox;
pub mod sanitizer;
mod shared;
pub mod slot;
pub mod table;
pub mod track;
pub mod wire;

/// A site's number in one build. 0 is no site.
pub type SiteId = u16;

const _: () = assert!(cfg!(target_endian = "little"), "the host must order bytes as the GPU does");
