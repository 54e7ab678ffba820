//! What makes two failures the same bug. A signature holds no address, shape, variant, site number,
//! seed or host, so that it is the same on every machine and after a rebuild.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Failure, Hang};
use crate::case::{Frame, Site};

pub const SIGNATURE_VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FailureKind {
    Hang,
    Fault,
    WrongResult,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Signature {
    pub version: u32,
    /// The workload or kernel family.
    pub family: String,
    pub kind: FailureKind,
    /// The stuck wait by its source text, the driver's error, or the class of wrong result.
    pub symptom: String,
}

impl Signature {
    pub fn of(family: &str, failure: &Failure) -> Signature {
        let (kind, symptom) = match failure {
            Failure::Hang(hang) => (FailureKind::Hang, stuck_wait(hang)),
            Failure::Fault(fault) => (FailureKind::Fault, fault.error.clone()),
            Failure::WrongResult(wrong) => (FailureKind::WrongResult, wrong.class.symptom().into()),
            Failure::Command(command) => (FailureKind::WrongResult, command.symptom.clone()),
        };
        Signature { version: SIGNATURE_VERSION, family: family.into(), kind, symptom }
    }
}

/// The failure that repeats are to show again.
#[derive(Clone, Debug)]
pub struct Sought {
    pub failure: Failure,
    /// With none, any failure that is like it will do.
    pub signature: Option<Signature>,
}

impl Sought {
    pub fn is(&self, failure: &Failure) -> bool {
        match &self.signature {
            Some(signature) => Signature::of(&signature.family, failure) == *signature,
            None => self.failure.is_like(failure),
        }
    }
}

impl Failure {
    /// Whether it is the other again. A run with many stalls can hang at more waits than one of its
    /// stalls does alone, so two hangs are alike if they share one.
    pub fn is_like(&self, other: &Failure) -> bool {
        match (self, other) {
            (Failure::Hang(a), Failure::Hang(b)) if !a.waits.is_empty() => {
                // A stored wait may go by the compiler's lines.
                let is_in_b = |site: &Site| b.waits.iter().any(|it| site.is_compiled_as(&it.site));
                wait_texts(a).any(|text| wait_texts(b).any(|other| other == text))
                    || a.waits.iter().any(|wait| is_in_b(&wait.site))
            }
            (_, Failure::Fault(_)) if self.is_unnamed_fault() => true,
            _ => Signature::of("", self) == Signature::of("", other),
        }
    }
}

fn wait_texts(hang: &Hang) -> impl Iterator<Item = &str> {
    // A wrapper of one instruction would give every wait of a kernel the same text.
    let telling = |frame: &&Frame| !frame.library && !frame.is_asm();
    hang.waits.iter().map(move |wait| {
        match wait.site.frames.iter().find(telling).or(wait.site.own_frame()) {
            Some(frame) if !frame.text.is_empty() => {
                frame.text.split("//").next().unwrap_or_default().trim()
            }
            _ => &wait.site.opcode,
        }
    })
}

/// One deadlock stops several waits, in any order of time, so the first in text order names it.
fn stuck_wait(hang: &Hang) -> String {
    wait_texts(hang).min().unwrap_or("no fused wait").into()
}

impl fmt::Display for FailureKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            FailureKind::Hang => "hang",
            FailureKind::Fault => "fault",
            FailureKind::WrongResult => "wrong-result",
        })
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Signature { family, symptom, .. } = self;
        match self.kind {
            FailureKind::Hang => write!(f, "Hang in {family} at {symptom}"),
            FailureKind::Fault => write!(f, "Fault in {family}: {symptom}"),
            FailureKind::WrongResult => write!(f, "Wrong result in {family}: {symptom}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verdict::StuckWait;

    fn hang(waits: &[(u32, &str)]) -> Signature {
        let wait = |&(line, text): &(u32, &str)| StuckWait {
            site: Site::example("mbarrier.try_wait", line, text),
            launch: line,
            cta: line,
            warp: 1,
            address: line * 8,
            parity: Some(0),
        };
        let hang = Hang { waits: waits.iter().map(wait).collect(), launch: None, forced: false };
        Signature::of("tma", &Failure::Hang(hang))
    }

    #[test]
    fn places_comments_and_order_do_not_change_a_signature() {
        assert_eq!(
            hang(&[(10, "wait(full); // the tile"), (30, "wait(empty);")]),
            hang(&[(44, "wait(empty);  // free"), (12, "wait(full);")])
        );
    }

    #[test]
    fn another_wait_is_another_signature() {
        assert_ne!(hang(&[(10, "wait(full);")]), hang(&[(10, "wait(empty);")]));
    }
}
