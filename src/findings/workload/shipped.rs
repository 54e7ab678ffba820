//! Holds a run's findings against the library bugs that stressd ships. It labels what the search has
//! found, and steers nothing.

use std::collections::BTreeSet;

use anyhow::Result;

use super::ledger::Entry;
use crate::case::Case;
use crate::finding::Sighting;
use crate::known::{self, KnownBug};
use crate::report;
use crate::target::Prober;
use crate::target::worker::Executor;
use crate::workload::cublaslt;

impl Entry {
    /// By this run's own library, whatever others the stored finding was seen with.
    fn sighting_here(&self) -> Option<&Sighting> {
        self.stored.finding.sighting_in(&self.environment)
    }

    /// The bugs with its symptom of which nobody knows yet whether this library has them.
    pub fn untried_bugs(&self) -> Vec<&'static KnownBug> {
        let is_untried =
            |bug: &&KnownBug| self.sighting_here().is_some_and(|it| !bug.is_present_in(it));
        known::with_signature(&self.stored.finding.signature).filter(is_untried).collect()
    }

    /// Runs their shipped cases within the entry's budget, and returns the ids of those that fail.
    pub fn failing_shipped_cases(&mut self, executor: &mut Executor) -> Result<BTreeSet<String>> {
        let mut failing = BTreeSet::new();
        for KnownBug { shipped, .. } in self.untried_bugs() {
            let cancel = executor.session.cancel.clone();
            let mut prober = Prober::new(executor, shipped.sought(), self.budget, cancel);
            let pinned = shipped.case().clone();
            // A pinned algorithm is valid for one version, and another may have the bug all the same.
            let unpinned = Case { params: cublaslt::unpinned(&pinned.params), ..pinned.clone() };
            let fails = [pinned, unpinned]
                .iter()
                .any(|case| prober.repeat(case).is_some_and(|trial| prober.is_hit(&trial)));
            self.budget = prober.budget;
            prober.check()?;
            failing.extend(fails.then(|| shipped.id()));
        }
        Ok(failing)
    }

    pub fn compare_hit(&mut self, case: &Case) {
        if let Some(bug) = known::namesake_of(&self.stored.finding)
            && let Some(needed) = bug.needs
            && !bug.could_fail(case)
        {
            self.unlike.count += 1;
            self.unlike.note.get_or_insert_with(|| {
                format!(
                    "The known bug with this symptom needs {needed}. A hit without that may be \
                     another bug: {}; {}",
                    report::parameters(case),
                    case.conditions
                )
            });
        }
    }

    /// A case that an earlier run stored says nothing of this run, unless some hit is like it.
    pub fn known_bug(&self) -> Option<&'static KnownBug> {
        let bug = known::library_bug_in(&self.stored.finding, self.sighting_here()?);
        bug.filter(|_| self.new || self.unlike.count < self.hits)
    }
}
