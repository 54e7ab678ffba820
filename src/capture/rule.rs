//! What it means when a replay leaves other bytes than the program's own launch did. That depends on
//! what the kernel does, and in doubt a difference is no finding.

use crate::abi::table::SiteInfo;

/// Float atomics have been seen to differ by 1.4% of the largest value, in bf16.
const AFTER_ATOMICS_PERCENT: u32 = 25;
/// A scan that looks back at other CTAs' sums adds them in any order, but in fp32.
const AFTER_POLLING_PERCENT: u32 = 2;
const GROUP_BARRIERS: &str = "/cooperative_groups/details/sync.h";

/// What the instructions of a kernel show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KernelTraits {
    /// It has barriers, shared memory or asynchronous copies.
    pub cooperates: bool,
    /// It loads what other CTAs may be writing.
    pub polls: bool,
    /// It has atomics with no result.
    pub reduces: bool,
    /// It has other atomics, as for tickets, locks or compaction.
    pub takes_tickets: bool,
    pub reads_sm_id: bool,
    pub reads_a_clock: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Any difference is a finding.
    Exact,
    /// Only one of more than this share of a page's largest value is.
    BeyondRounding { percent: u32 },
    /// No difference is, for this reason.
    OrderMayMatter(&'static str),
}

impl KernelTraits {
    /// For rewritten PTX, whose machine code also has stressd's own atomics and clocks.
    pub fn of_sites<'a>(sites: impl IntoIterator<Item = &'a SiteInfo>) -> KernelTraits {
        let mut traits = KernelTraits { reads_a_clock: true, ..KernelTraits::default() };
        for SiteInfo { site, fuse, .. } in sites {
            // Cooperative groups make their barriers of atomics and polls, which carry no data.
            if site.frames.iter().any(|frame| frame.file.ends_with(GROUP_BARRIERS)) {
                traits.cooperates = true;
                continue;
            }
            let name = site.opcode.split('.').next().unwrap_or_default();
            let is_plain = matches!(name, "ld" | "st" | "red") && !site.opcode.contains("shared");
            traits.cooperates |= !is_plain;
            traits.polls |= name == "ld" && fuse.is_some();
            traits.reduces |= Rule::only_reorders(&site.opcode);
            traits.takes_tickets |= name == "atom";
        }
        traits
    }

    pub fn rule(self) -> Rule {
        if self.takes_tickets {
            Rule::OrderMayMatter("it has atomics whose order can change its result")
        } else if self.reads_sm_id {
            Rule::OrderMayMatter("it reads which SM it runs on")
        } else if self.reduces {
            Rule::BeyondRounding { percent: AFTER_ATOMICS_PERCENT }
        } else if self.polls {
            Rule::BeyondRounding { percent: AFTER_POLLING_PERCENT }
        } else if !self.cooperates {
            Rule::OrderMayMatter(
                "it has no barriers or shared memory, and its threads may be meant to overwrite each other, as in a scatter",
            )
        } else {
            Rule::Exact
        }
    }
}

impl Rule {
    pub fn tolerance_percent(self) -> u32 {
        match self {
            Rule::BeyondRounding { percent } => percent,
            _ => 0,
        }
    }

    /// Stalls before these instructions only change the order of a sum. The opcode is of PTX or of machine code.
    pub fn only_reorders(opcode: &str) -> bool {
        opcode
            .split('.')
            .any(|part| matches!(part, "red" | "reduce" | "RED" | "REDAS" | "UTMAREDG" | "UBLKRED"))
            && !opcode.starts_with("bar")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::table::Fuse;
    use crate::case::Site;

    fn rule_of(opcodes: &str) -> Rule {
        rule_in("kernel.cu", opcodes)
    }

    fn rule_in(file: &str, opcodes: &str) -> Rule {
        let site = |opcode: &str| {
            let mut site = Site::example(opcode, 1, "");
            site.frames[0].file = file.into();
            site
        };
        let info = |opcode: &str| SiteInfo {
            site: site(opcode).into(),
            copies: 1,
            fuse: opcode.contains("acquire").then_some(Fuse::Forces),
            has_parity: false,
        };
        KernelTraits::of_sites(&Vec::from_iter(opcodes.split(' ').map(info))).rule()
    }

    #[test]
    fn only_a_kernel_that_cooperates_without_atomics_must_give_the_same_bytes() {
        assert_eq!(rule_of("ld.global st.shared ld.shared st.global"), Rule::Exact);
        assert_eq!(rule_of("ld.global bar.red st.global"), Rule::Exact);
        assert_eq!(rule_of("bar.sync red.global").tolerance_percent(), 25);
        assert_eq!(rule_of("bar.sync cp.reduce.async.bulk").tolerance_percent(), 25);
        assert_eq!(rule_of("bar.sync ld.acquire.global").tolerance_percent(), 2);
        for opcodes in ["ld.global st.global", "bar.sync red.global atom.shared"] {
            assert!(matches!(rule_of(opcodes), Rule::OrderMayMatter(_)), "{opcodes}");
        }
    }

    #[test]
    fn the_atomics_of_a_groups_barrier_allow_no_difference() {
        let rule = |file| rule_in(file, "atom red ld.acquire");
        assert_eq!(rule("/cuda/include/cooperative_groups/details/sync.h"), Rule::Exact);
        assert_ne!(rule("/cuda/include/cooperative_groups/details/async.h"), Rule::Exact);
    }
}
