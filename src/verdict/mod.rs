//! What a trial showed, and when two failures are the same bug.

mod evidence;
mod fault;
mod nvml;
mod outcome;
mod rate;
mod signature;
mod wrong_result;

pub use evidence::{
    Evidence, Gpm, NvmlSample, NvmlTrace, NvmlVerdict, SourceLine, Triage, WarpGroup, WarpId,
};
pub use fault::{Fault, HardwareError};
pub use nvml::power_range;
pub use outcome::{CommandFailure, Failure, Hang, StuckWait};
pub use rate::Rate;
pub use signature::{Kind, SIGNATURE_VERSION, Signature};
pub use wrong_result::{ErrorClass, WrongElement, WrongResult};
