//! The rewriters: a module in, and a module with sites out. Both make code for the one `abi`.

pub mod preprocessed;
pub mod ptx;
pub mod sass;
mod source;

pub use source::SourceFile;
use source::SourceLines;
