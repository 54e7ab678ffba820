//! Hits out of trials, with an interval.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    pub hits: u32,
    pub trials: u32,
}

/// The normal quantile of a two-sided 95% interval.
const Z: f64 = 1.959_964;

/// What the trials so far say of whether one rate is above another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Excess {
    /// There is no sign of it, and more trials are not worth their time.
    Absent,
    Undecided,
    /// Chance would give it once in fifty times. That must do when there are no more trials.
    Likely,
    /// Once in five hundred, which leaves room for having looked after every trial.
    Clear,
}

/// No rate is given up on with fewer trials.
const FEWEST_TRIALS: u32 = 4;

impl Rate {
    pub fn record(&mut self, hit: bool) {
        self.hits += u32::from(hit);
        self.trials += 1;
    }

    /// 0 with no trials.
    pub fn estimate(self) -> f64 {
        f64::from(self.hits) / f64::from(self.trials.max(1))
    }

    pub fn plus(self, other: Rate) -> Rate {
        Rate { hits: self.hits + other.hits, trials: self.trials + other.trials }
    }

    pub fn excess_over(self, other: Rate) -> Excess {
        match self.chance_of_excess(other) {
            ..=0.002 => Excess::Clear,
            ..=0.02 => Excess::Likely,
            0.15.. if self.trials.min(other.trials) >= FEWEST_TRIALS => Excess::Absent,
            _ => Excess::Undecided,
        }
    }

    /// Fisher's one-sided exact test: the chance of so many of all hits falling on its own trials.
    fn chance_of_excess(self, other: Rate) -> f64 {
        let ln_choose = |n: u32, k: u32| -> f64 {
            (0..k).map(|at| (f64::from(n - at) / f64::from(k - at)).ln()).sum()
        };
        let Rate { hits, trials } = self.plus(other);
        let all = ln_choose(trials, hits);
        let chance =
            |ours| ln_choose(self.trials, ours) + ln_choose(other.trials, hits - ours) - all;
        (self.hits..=hits.min(self.trials)).map(|ours| chance(ours).exp()).sum()
    }

    /// Wilson's 95% interval, which stays honest at 0 hits and at all hits.
    pub fn interval(self) -> (f64, f64) {
        if self.trials == 0 {
            return (0.0, 1.0);
        }
        let (p, n) = (self.estimate(), f64::from(self.trials));
        let centre = p + Z * Z / (2.0 * n);
        let half = Z * (p * (1.0 - p) / n + Z * Z / (4.0 * n * n)).sqrt();
        let scale = 1.0 + Z * Z / n;
        (((centre - half) / scale).max(0.0), ((centre + half) / scale).min(1.0))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.trials == 0 {
            return f.write_str("not measured");
        }
        let (low, high) = self.interval();
        let digits = if high < 0.01 { 2 } else { 1 };
        let (low, high) = (low * 100.0, high * 100.0);
        write!(f, "{} of {} (95% interval {low:.digits$}-{high:.digits$}%)", self.hits, self.trials)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_excess_is_judged_by_fishers_test() {
        let rate = |hits, trials| Rate { hits, trials };
        // Fisher's own example: three of four cups right has a chance of 17 in 70.
        assert!((rate(3, 4).chance_of_excess(rate(1, 4)) - 17.0 / 70.0).abs() < 1e-12);
        for (ours, theirs, expected) in [
            (rate(6, 6), rate(0, 6), Excess::Clear),
            (rate(10, 10), rate(2, 12), Excess::Clear),
            (rate(4, 4), rate(0, 4), Excess::Likely),
            (rate(3, 3), rate(0, 3), Excess::Undecided),
            (rate(1, 1), rate(0, 0), Excess::Undecided),
            (rate(1, 10), rate(0, 30), Excess::Absent),
            (rate(200, 1000), rate(195, 1000), Excess::Absent),
        ] {
            assert_eq!(ours.excess_over(theirs), expected, "{ours} over {theirs}");
        }
    }

    #[test]
    fn intervals_match_wilsons_formula() {
        assert_eq!(Rate { hits: 0, trials: 100 }.to_string(), "0 of 100 (95% interval 0.0-3.7%)");
        assert_eq!(
            Rate { hits: 50, trials: 100 }.to_string(),
            "50 of 100 (95% interval 40.4-59.6%)"
        );
        assert_eq!(
            Rate { hits: 100, trials: 100 }.to_string(),
            "100 of 100 (95% interval 96.3-100.0%)"
        );
        assert_eq!(Rate::default().to_string(), "not measured");
    }
}
