//! The findings of a user's command.

pub mod investigate;
pub mod met;
mod paste;
mod repeats;
pub mod replay;
pub mod sides;
mod store;
pub mod unstalled;
