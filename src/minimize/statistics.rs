//! How many trials a question takes.

use crate::verdict::Rate;

/// A rate so high that no test of bearable length tells it from 1.
const CERTAIN: f64 = 0.998;

/// The log-likelihood ratio at which a test decides: it errs about once in 30.
const DECISIVE: f64 = 3.4;

/// Wald's sequential test between a good rate and a bad one. It ends as soon as the trials allow,
/// so a candidate that has lost a sure failure costs one trial.
#[derive(Clone, Copy, Debug)]
pub struct Test {
    good: f64,
    bad: f64,
}

impl Test {
    /// Whether the failure is still there at about this rate.
    pub fn keeps_roughly(rate: Rate) -> Test {
        let good = cautious(rate);
        Test { good, bad: good * (0.1 + 0.4 * good) }
    }

    /// Whether this rate is kept: it tells 100% from 96%, and 1% from 0.35%.
    pub fn keeps(rate: Rate) -> Test {
        let good = cautious(rate);
        Test { good, bad: good * (0.35 + 0.3 * good + 0.315 * good.powi(8)) }
    }

    /// Whether one trial is now worth well over two at this rate.
    pub fn beats(rate: Rate) -> Test {
        let bad = (f64::from(rate.hits.max(1)) / f64::from(rate.trials.max(1))).min(0.96);
        Test { good: (1.0 - (1.0 - bad).powf(2.5)).min(CERTAIN), bad }
    }

    /// `None` while it takes more trials.
    pub fn verdict(self, seen: Rate) -> Option<bool> {
        let evidence = f64::from(seen.hits) * (self.good / self.bad).ln()
            + f64::from(seen.trials - seen.hits) * self.evidence_of_a_miss();
        // A rate halfway between the two could keep the test open for long.
        let long = seen.hits >= 30 && seen.trials >= 300;
        (evidence.abs() >= DECISIVE || long).then_some(evidence > 0.0)
    }

    /// What a candidate that never fails costs.
    pub fn misses_to_reject(self) -> u32 {
        (DECISIVE / -self.evidence_of_a_miss()).ceil() as u32
    }

    fn evidence_of_a_miss(self) -> f64 {
        ((1.0 - self.good) / (1.0 - self.bad)).ln()
    }
}

/// Half a standard error low: against a rate that was measured too high, nothing would shrink.
fn cautious(rate: Rate) -> f64 {
    let (estimate, trials) = (rate.estimate(), f64::from(rate.trials.max(1)));
    (estimate - 0.5 * (estimate * (1.0 - estimate) / trials).sqrt()).clamp(1e-4, CERTAIN)
}

/// The trials that a failure of this rate goes through unseen only with the chance `risk`.
pub fn trials_to_see(rate: f64, risk: f64) -> u32 {
    (risk.ln() / (-rate.clamp(1e-9, CERTAIN)).ln_1p()).ceil() as u32
}

/// The clean trials after which a bug counts as gone: were its rate still the old one's lower
/// bound, it would hide from them once in a thousand checks.
pub fn trials_to_show_fixed(old: Rate) -> u32 {
    trials_to_see(old.interval().0, 0.001).clamp(100, 10_000)
}

/// The same for a user's program, each run of which takes a process.
pub fn runs_to_show_fixed(old: Rate) -> u32 {
    trials_to_see(old.interval().0, 0.001).clamp(20, 200)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rarer_bug_takes_more_trials_to_show_fixed() {
        let trials = |hits, trials| trials_to_show_fixed(Rate { hits, trials });
        assert_eq!(trials(100, 100), 100);
        // The lower bound of 10 in 1,000 is 0.544%, and 0.99456^1267 is just under 0.001.
        assert_eq!(trials(10, 1000), 1267);
        assert_eq!([trials(1, 100_000), trials(0, 100), trials(0, 0)], [10_000; 3]);
    }

    #[test]
    fn a_lost_sure_failure_costs_one_trial_and_a_kept_one_five() {
        let test = Test::keeps_roughly(Rate { hits: 50, trials: 50 });
        assert_eq!(test.verdict(Rate { hits: 0, trials: 1 }), Some(false));
        assert_eq!(test.verdict(Rate { hits: 4, trials: 4 }), None);
        assert_eq!(test.verdict(Rate { hits: 5, trials: 5 }), Some(true));
    }
}
