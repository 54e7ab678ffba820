//! A case: all that a trial depends on, as a versioned value that holds decisions, not a seed.

mod builds;
mod conditions;
mod kernel_name;
mod operation;
mod params;
mod plan;
mod program;
mod site;
mod stall_changes;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

pub use builds::{Build, Builds};
pub use conditions::{CoRunner, Conditions, Need};
pub use kernel_name::{distinct_names, is_wanted, short_name};
pub use operation::Operation;
pub use params::{Invalid, Params, Value};
pub use plan::{Pick, Plan, Stall, Visits};
pub use program::{Part, Program, ProgramKernel};
pub use site::{Frame, Site};

pub const CASE_VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Case {
    pub version: u32,
    pub workload: String,
    pub params: Params,
    pub data_seed: u32,
    pub conditions: Conditions,
    pub plan: Plan,
}

impl Case {
    /// The parameter that has the id of a capture. Its `workload` is then that capture's family.
    pub const CAPTURE: &str = "capture";
    const BUILD: &str = "build";
    const UNTOUCHED: &str = "untouched";

    pub fn capture_id(&self) -> Option<&str> {
        self.params.name(Case::CAPTURE).ok()
    }

    /// The case of a capture, in the compiler's own code where stressd has that.
    #[must_use]
    pub fn untouched(self) -> Case {
        Case { params: self.params.with(Case::BUILD, Case::UNTOUCHED), ..self }
    }

    pub fn is_untouched(&self) -> bool {
        self.params.name(Case::BUILD) == Ok(Case::UNTOUCHED)
    }

    /// What a finding with this case needs in any event.
    pub fn needs(&self) -> BTreeSet<Need> {
        BTreeSet::from_iter(self.plan.closed_kernel().map(|_| Need::ClosedStall))
    }

    /// One plain launch: no stalls, and nothing else on the GPU.
    pub fn plain(workload: &str, params: Params) -> Case {
        Case {
            version: CASE_VERSION,
            workload: workload.into(),
            params,
            data_seed: 1,
            conditions: Conditions::default(),
            plan: Plan::default(),
        }
    }
}
