//! What a trial runs on: a `worker` of stressd's, or a user's `command`.

mod budget;
pub mod command;
mod prober;
pub mod traced;
pub mod worker;

use anyhow::Result;

pub use budget::Budget;
pub use prober::Prober;

use crate::cancel::Cancel;
use crate::protocol::Refusal;
use crate::verdict::Failure;

/// All that the work on a finding knows of what it runs on.
pub trait Target {
    /// All that one trial is given: a case, or the plan of a command's run.
    type Input;
    type Trial: Tried;

    /// A repeat of a `confirmed` failure is caught early, and not dumped.
    fn trial(
        &mut self,
        input: &Self::Input,
        confirmed: Option<&Failure>,
        cancel: &Cancel,
    ) -> Result<Self::Trial>;

    /// Tells the user what it is being used for.
    fn announce(&self, doing: &str);
}

pub trait Tried {
    fn outcome(&self) -> Outcome;

    /// It cost a device exception, or a hang that no fuse could end.
    fn is_costly(&self) -> bool;
}

#[derive(Clone)]
pub enum Outcome {
    Pass,
    Failed(Failure),
    NotRun(Refusal),
    Interrupted,
}
