//! Bounds the hits that cost a device exception or a killed process.

use crate::config;
use crate::verdict::Failure;

/// The costly hits that a finding may still cause in this run.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub left: u32,
    /// Each of the finding's own hits is a costly one.
    pub every_hit: bool,
    /// The setting that it comes from.
    pub setting: &'static str,
}

impl Budget {
    pub fn for_failure(failure: &Failure, limits: &config::MinimizeConfig) -> Budget {
        let every_hit = failure.is_costly();
        match failure {
            Failure::Hang(_) if every_hit => Budget {
                left: limits.max_unfused_hangs,
                every_hit,
                setting: "minimize.max_unfused_hangs",
            },
            _ => Budget { left: limits.max_faults, every_hit, setting: "--max-faults" },
        }
    }

    pub fn spend(&mut self, hits: u32) {
        self.left = self.left.saturating_sub(hits);
    }

    /// `tenths` of what is left, if hits are costly.
    pub fn share(self, tenths: u32) -> Option<u32> {
        self.every_hit.then_some((self.left * tenths).div_ceil(10))
    }
}
