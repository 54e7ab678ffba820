//! The findings of one hunt, and which of them a new failure may be a repeat of.

use crate::case::short_name;
use crate::findings::Found;
use crate::search::program::Kernel;
use crate::target::Budget;
use crate::verdict::Failure;

pub struct Met {
    pub found: Found,
    pub failure: Failure,
    /// Of the kernel whose stalls or build bring it on, while that still gets stalls.
    pub symbol: Option<String>,
    /// What its repeats may still cost.
    pub budget: Budget,
    /// It is a hang or a fault, or clearly more frequent than in the controls.
    pub is_shown: bool,
    pub needs_gaps_alone: bool,
}

#[derive(Default)]
pub struct Findings {
    pub all: Vec<Met>,
}

impl Findings {
    /// One that this failure may be a repeat of, before it is known which kernel's stalls matter.
    pub fn alike(&self, failure: &Failure) -> Option<usize> {
        self.all.iter().position(|met| met.symbol.is_some() && met.failure.is_like(failure))
    }

    /// The instances of a template share a name, and so a finding.
    pub fn position(&self, kernel: &Kernel, failure: &Failure) -> Option<usize> {
        let name = short_name(&kernel.symbol);
        let is_in_it = |met: &Met| met.symbol.as_deref().is_some_and(|it| short_name(it) == name);
        self.all.iter().position(|met| is_in_it(met) && met.failure.is_like(failure))
    }

    /// Returns its index.
    pub fn add(&mut self, mut met: Met) -> usize {
        // An earlier hit that could not be shrunk may have moved into this finding's folder.
        self.all.retain(|known| known.found.path.exists());
        if let Some(at) = self.all.iter().position(|known| known.found.id == met.found.id) {
            let known = self.all.remove(at);
            (met.found.hits, met.found.new) = (known.found.hits + 1, known.found.new);
            met.is_shown |= known.is_shown;
        }
        self.all.push(met);
        self.all.len() - 1
    }

    pub fn are_all_shown(&self) -> bool {
        self.all.iter().all(|met| met.is_shown)
    }

    /// Once the command has failed in this way with no stalls, its failures under stalls are no
    /// findings unless they were shown to be more frequent.
    pub fn retract(&mut self, failure: &Failure) {
        let is_void = |met: &mut Met| !met.is_shown && met.failure.is_like(failure);
        for met in self.all.extract_if(.., is_void).filter(|met| met.found.new) {
            let _ = std::fs::remove_dir_all(met.found.path);
        }
    }
}
