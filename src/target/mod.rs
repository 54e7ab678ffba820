//! What a case runs on: a `worker` of stressd's, or a user's `command`.

mod budget;
pub mod command;
pub mod traced;
pub mod worker;

pub use budget::Budget;
