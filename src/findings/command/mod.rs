//! The findings of a user's command.

pub mod investigate;
pub mod met;
mod repeats;
pub mod replay;
mod store;
pub mod unstalled;
