//! A device fault, as a finding stores it.

use serde::{Deserialize, Serialize};

use crate::abi::fault::{ERRORS, HardwareError};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    /// The driver's name for it, such as `CUDA_ERROR_ILLEGAL_INSTRUCTION`.
    pub error: String,
    /// The launch of the burst that had started last.
    pub launch: Option<u32>,
}

impl Fault {
    /// The driver dumped it, and did not get to name it.
    pub const UNNAMED: &str = "device exception";

    /// `None` if that `CUresult` is no fault.
    pub fn of(result: u32, launch: Option<u32>) -> Option<Fault> {
        let (_, name, _) = ERRORS.iter().find(|(code, ..)| *code == result)?;
        Some(Fault { error: (*name).into(), launch })
    }

    pub fn is_a_timeout(&self) -> bool {
        self.error == "CUDA_ERROR_LAUNCH_TIMEOUT"
    }

    pub fn hardware_error(&self) -> Option<HardwareError> {
        ERRORS.iter().find(|(_, name, _)| *name == self.error)?.2
    }

    /// The card or its links are to be suspected, and not the kernel that was running.
    pub fn points_to_hardware(&self) -> bool {
        self.hardware_error().is_some()
    }
}
