//! The runs with neither stalls nor gaps, which show what a command does by itself.

use std::fmt;
use std::time::Duration;

use super::judge::Judge;
use super::keeper::CommandStatus;
use super::output::Printed;
use super::run::Run;
use crate::case::Build;
use crate::verdict::{CommandCheck, CommandFailure, Failure, Rate};

/// What a control has of stressd's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Setup {
    With(Build),
    /// No shim, no compilers and no coredumps, and untouched kernels.
    Bare,
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Setup::With(build) => build.fmt(f),
            Setup::Bare => f.write_str("stressd left out"),
        }
    }
}

struct Control {
    setup: Setup,
    failure: Option<Failure>,
    /// Kept while its output counts as a failure, since that may yet be seen to vary by itself.
    printed: Option<Printed>,
    stopped_after: Option<Duration>,
}

/// All since a part of stressd was last left out, or a module last kept to one build.
#[derive(Default)]
pub struct Controls(Vec<Control>);

impl Controls {
    /// Returns its number.
    pub fn add(&mut self, setup: Setup, run: &Run) -> usize {
        let stopped_after = run.status.is_none().then_some(run.as_control.took);
        self.0.push(Control { setup, failure: None, printed: None, stopped_after });
        self.note_failure(self.0.len() - 1, run);
        self.0.len() - 1
    }

    pub fn note_failure(&mut self, number: usize, run: &Run) {
        self.0[number].failure = run.failure().cloned();
        self.0[number].printed =
            run.failure().is_some_and(is_other_output).then(|| run.printed.clone());
    }

    /// After the judge has learnt that more of the output varies.
    pub fn judge_again(&mut self, judge: &Judge) {
        for Control { failure, printed, .. } in &mut self.0 {
            let passes =
                |it: &mut Printed| judge.failure(Some(&CommandStatus::Code(0)), it).is_none();
            if printed.take_if(passes).is_some() {
                *failure = None;
            }
        }
    }

    /// How often those of some setups failed as this run did.
    pub fn rate(&self, like: &Run, counts: impl Fn(Setup) -> bool) -> Rate {
        self.count(like, counts, Failure::is_like)
    }

    /// How often those of one setup failed in any way, of those that came as far as this run.
    pub fn failures_with(&self, setup: Setup, like: &Run) -> Rate {
        self.count(like, |other| other == setup, |_, _| true)
    }

    /// One that was stopped sooner may never have come to the command's own check.
    fn count(
        &self,
        like: &Run,
        counts: impl Fn(Setup) -> bool,
        is_like: impl Fn(&Failure, &Failure) -> bool,
    ) -> Rate {
        let Some(failure) = like.failure() else { return Rate::default() };
        let mut rate = Rate::default();
        let needed =
            if like.status.is_some() { like.time_to_outlast() } else { like.as_control.took };
        for control in self.0.iter().filter(|control| counts(control.setup)) {
            let is_hit = control.failure.as_ref().is_some_and(|other| is_like(failure, other));
            let is_too_short = matches!(failure, Failure::Command(_))
                && control.stopped_after.is_some_and(|after| after < needed);
            if is_hit || !is_too_short {
                rate.record(is_hit);
            }
        }
        rate
    }

    /// How often they failed in any way.
    pub fn failures(&self) -> Rate {
        let hits = self.0.iter().filter(|control| control.failure.is_some()).count();
        Rate { hits: hits as u32, trials: self.0.len() as u32 }
    }
}

fn is_other_output(failure: &Failure) -> bool {
    matches!(failure, Failure::Command(CommandFailure { check: CommandCheck::Output, .. }))
}
