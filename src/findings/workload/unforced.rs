//! Looks for a wrong result that the library comes to by its own choice of algorithm. A maintainer
//! can put a forced algorithm down to the caller, and a workaround for one helps no real program.

use std::time::Duration;

use arbitrary::Unstructured;
use fastrand::Rng;

use crate::case::{Case, Params};
use crate::finding::Observation;
use crate::minimize::{self, Effort, Shrunk};
use crate::recipe::Algorithm;
use crate::target::worker::Executor;
use crate::target::{Outcome, Prober};
use crate::workload::{Workload, cublaslt};

/// How long to look for a failure of the heuristics' first choice.
const SEARCH: Duration = Duration::from_millis(1500);

/// A case near `first`, under the conditions that `forced` was shrunk to, itself shrunk with the
/// choice left to the heuristics, and then pinned.
pub fn shrink(first: &Case, forced: &Shrunk, prober: &mut Prober<Executor>) -> Option<Shrunk> {
    let start = find(&Case { params: first.params.clone(), ..forced.case.clone() }, prober)?;
    let knobs = cublaslt::CublasLt.knobs();
    let shrunk = minimize::shrink(&start, knobs, Effort { hits: None }, prober);
    let pinned = prober.repeat(&shrunk.case).filter(|trial| prober.is_hit(trial))?;
    // A claimed SM count also changes what the heuristics choose, so only the pinned case can
    // show that the failure needs it.
    Some(Shrunk { case: pinned.case, needs: forced.needs.clone(), ..shrunk })
}

/// The hit of the best rank among the calls near `case`.
fn find(case: &Case, prober: &mut Prober<Executor>) -> Option<Observation> {
    let (time, mut rng) = (prober.cancel.within(SEARCH), Rng::with_seed(case.data_seed.into()));
    let (mut best, mut ranks) = (None, Algorithm::RANKS);
    let (mut centre, mut call): (Params, Params) = (case.params.clone(), case.params.clone());
    while ranks > 0 && !time.is_due() {
        let better = 0..ranks;
        for rank in better {
            let case =
                Case { params: cublaslt::unpinned(&call).with("rank", rank), ..case.clone() };
            let trial = prober.repeat(&case)?;
            match (prober.is_hit(&trial), trial.outcome) {
                (true, Outcome::Failed(failure)) => {
                    (best, ranks, centre) = (Some(Observation { case, failure }), rank, call);
                    break;
                }
                (_, Outcome::NotRun(_)) => break,
                _ => {}
            }
        }
        call = cublaslt::near(&centre, &mut Unstructured::new(&rng.u64(..).to_le_bytes()));
    }
    best
}
