//! Trials of one candidate, until they have answered a question. The candidate is a case or a whole run.

use super::Probe;
use crate::verdict::{Failure, Rate};

/// No more trials may be run, or none is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Halt;

#[derive(Clone, Debug, Default)]
pub struct Series {
    /// A failure of another signature is a trial and no hit.
    pub rate: Rate,
    pub others: u32,
    pub invalid: bool,
    pub halted: bool,
    /// Of the last hit.
    pub failure: Option<Failure>,
}

impl Series {
    /// It also ends when a trial is refused, or says stop.
    pub fn until(done: impl Fn(&Series) -> bool, mut trial: impl FnMut() -> Probe) -> Series {
        let mut run = Series::default();
        while !(run.invalid || run.halted || done(&run)) {
            match trial() {
                Probe::Hit(failure) => {
                    run.rate.record(true);
                    run.failure = Some(failure);
                }
                Probe::Miss => run.rate.record(false),
                Probe::Other => {
                    run.rate.record(false);
                    run.others += 1;
                }
                Probe::Invalid => run.invalid = true,
                Probe::Stop => run.halted = true,
            }
        }
        run
    }

    /// Ends a series at so many hits in a row, or at its first miss.
    pub fn in_a_row(hits: u32) -> impl Fn(&Series) -> bool {
        move |run| run.misses() > 0 || run.rate.hits >= hits
    }

    pub fn misses(&self) -> u32 {
        self.rate.trials - self.rate.hits
    }

    /// It met neither another signature nor a refusal.
    pub fn is_sound(&self) -> bool {
        self.others == 0 && !self.invalid
    }

    pub fn unless_halted(self) -> Result<Series, Halt> {
        if self.halted { Err(Halt) } else { Ok(self) }
    }
}
