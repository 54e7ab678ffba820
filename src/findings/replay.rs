//! How a finding fared when it was run again.

use crate::verdict::{Rate, Signature};

#[derive(Default)]
pub struct Replay {
    pub rate: Rate,
    /// Trials that failed with another signature, and the first such signature.
    pub other_failures: u32,
    pub other: Option<Signature>,
    /// Why there were fewer trials than were asked for.
    pub cut_short: Option<String>,
    /// How the trials differed from the stored case.
    pub note: Option<&'static str>,
}
