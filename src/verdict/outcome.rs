//! The ways in which a trial fails.

use serde::{Deserialize, Serialize};

use super::{Evidence, Fault, WrongResult};
use crate::abi::mailbox::StuckWait;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Failure {
    Hang(Hang),
    Fault(Fault),
    WrongResult(WrongResult),
    Command(CommandFailure),
}

/// What judges a user's command, beside hangs and faults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CommandCheck {
    #[default]
    ExitStatus,
    Output,
    FailOn,
    NonFinite,
}

/// A user's command ended, and its own check or its output says that its result was wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommandFailure {
    #[serde(default)]
    pub check: CommandCheck,
    /// Such as `exit status 1`.
    pub symptom: String,
    /// The last that it printed, or where its output first differs.
    pub output: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hang {
    /// The fused waits that stood, or some of them with at least one for each site.
    /// Empty if the kernel has no fuse where it hung.
    pub waits: Vec<StuckWait>,
    /// The launch of the burst that had started last.
    pub launch: Option<u32>,
    /// The fuse forced the waits through, so the hang was not watched standing.
    pub forced: bool,
}

impl Failure {
    pub fn is_unnamed_fault(&self) -> bool {
        matches!(self, Failure::Fault(fault) if fault.error == Fault::UNNAMED)
    }

    /// Each repeat of it costs a device exception, or a hang that no fuse can end.
    pub fn is_costly(&self) -> bool {
        match self {
            Failure::Hang(hang) => hang.waits.is_empty(),
            Failure::Fault(_) => true,
            Failure::WrongResult(_) | Failure::Command(_) => false,
        }
    }

    /// The launch of the burst that failed, where that is known.
    pub fn launch(&self) -> Option<u32> {
        match self {
            Failure::Hang(hang) => hang.waits.first().map(|wait| wait.launch).or(hang.launch),
            Failure::Fault(fault) => fault.launch,
            Failure::WrongResult(wrong) => Some(wrong.launch),
            Failure::Command(_) => None,
        }
    }
}

impl Evidence {
    /// The driver reports a kernel that its watchdog has ended as it does a fault. Any other failure
    /// is returned as it is.
    pub fn hang_for_a_timeout(&mut self, failure: Failure) -> Failure {
        match failure {
            Failure::Fault(fault @ Fault { launch, .. }) if fault.is_a_timeout() => {
                let why = "The driver's watchdog ended the kernel, so the hang is suspected and \
                           was not watched";
                self.missing.push(why.into());
                Failure::Hang(Hang { waits: Vec::new(), launch, forced: false })
            }
            other => other,
        }
    }
}
