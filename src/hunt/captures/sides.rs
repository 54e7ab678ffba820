//! Both sides of a race that only the command could judge. Naming them takes hundreds of trials, which
//! whole runs cannot afford, so a capture stands in where the same stall changes its result.

use anyhow::Result;

use super::{CaptureHunt, Subject};
use crate::case::{Case, Pick, Stall};
use crate::finding::Sides;
use crate::findings::workload::sides;
use crate::target::Outcome;
use crate::target::worker::Mode;
use crate::verdict::{Failure, Rate};

/// The capture must give the program's result in all of so many trials, and under the stall in none.
const TRIALS: u32 = 8;

impl CaptureHunt<'_> {
    /// `stall` makes the command fail in the kernel of this symbol.
    pub fn sides_of(&mut self, symbol: &str, stall: &Stall) -> Result<Option<Sides>> {
        let mut sides = None;
        self.with_subjects(|hunt, subjects| {
            for subject in subjects.iter().filter(|it| it.symbols().eq([symbol]) && !it.is_retired)
            {
                if sides.is_none() {
                    sides = hunt.sides_in(subject, stall)?;
                }
            }
            Ok(())
        })?;
        Ok(sides)
    }

    fn sides_in(&mut self, subject: &Subject, stall: &Stall) -> Result<Option<Sides>> {
        let sites = Vec::from_iter(subject.ready.instrumented.stall_sites().cloned());
        let Some(at) = stall.site.find_in(sites.iter().map(|site| &**site)) else {
            return Ok(None);
        };
        let mut plain = subject.plain.clone();
        plain.conditions.burst = 1;
        let mut case = plain.clone();
        case.plan.stalls = vec![Stall { launches: Pick::ALL, ..stall.at(sites[at].clone()) }];
        let mut failure = None;
        for _ in 0..TRIALS {
            let (Outcome::Pass, Outcome::Failed(wrong @ Failure::WrongResult(_))) =
                (self.outcome_of(&plain)?, self.outcome_of(&case)?)
            else {
                return Ok(None);
            };
            failure = Some(wrong);
        }
        let Some(failure) = failure else { return Ok(None) };
        let mut prober = self.prober(&failure, self.session.config.minimize.time);
        let rate = Rate { hits: TRIALS, trials: TRIALS };
        let found = sides::of_case(&case, rate, &sites, &mut prober);
        prober.check().map(|()| found)
    }

    fn outcome_of(&mut self, case: &Case) -> Result<Outcome> {
        Ok(self.executor.run(case, Mode::Forcing, &self.session.cancel)?.outcome)
    }
}
