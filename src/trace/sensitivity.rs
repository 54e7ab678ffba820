//! Which bandwidth a kernel's time depends on.

use serde::Serialize;

use super::{Pressure, PressurePoint};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Sensitivity {
    Dram,
    L2,
    Neither,
}

/// A smaller slowdown is not told from noise.
const LEAST_SLOWDOWN: f64 = 0.08;

impl Pressure {
    pub fn verdict(&self) -> Sensitivity {
        let (dram, l2) = (self.slowdown(&self.dram), self.slowdown(&self.l2));
        // A DRAM co-runner goes through L2 too, so it also slows a kernel that is bound by L2.
        if l2 >= LEAST_SLOWDOWN && l2 >= dram / 2.0 {
            Sensitivity::L2
        } else if dram >= LEAST_SLOWDOWN {
            Sensitivity::Dram
        } else {
            Sensitivity::Neither
        }
    }

    /// The most time that any of `points` adds, as a share of the control's.
    pub fn slowdown(&self, points: &[PressurePoint]) -> f64 {
        let longest = points.iter().map(|point| point.ns).max().unwrap_or(0);
        self.over_control(longest.saturating_sub(self.control_ns))
    }

    pub fn over_control(&self, ns: u64) -> f64 {
        ns as f64 / self.control_ns.max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::examples;

    #[test]
    fn the_verdict_follows_the_largest_slowdowns() {
        for (dram, l2, expected) in [
            (7, 7, Sensitivity::Neither),
            (8, 7, Sensitivity::Dram),
            (0, 8, Sensitivity::L2),
            (60, 29, Sensitivity::Dram),
            (60, 30, Sensitivity::L2),
        ] {
            assert_eq!(examples::pressure(dram, l2).verdict(), expected, "{dram}% and {l2}%");
        }
    }
}
