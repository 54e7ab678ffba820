//! Hunts in a user's own program.

pub mod compilers;
