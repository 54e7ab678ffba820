//! What a user could change to avoid a failure, each with its failure rate and its cost in speed.

use anyhow::Result;

use crate::case::{Case, Conditions};
use crate::finding::Workaround;
use crate::minimize::trials_to_show_fixed;
use crate::target::worker::Executor;
use crate::target::{Outcome, Prober};
use crate::verdict::Rate;
use crate::workload::{self, Remedy};

/// One launch alone would time mostly its own latency.
const TIMED_BURST: u32 = 16;
const MIN_TRIALS: u32 = 20;

pub fn tabulate(
    minimal: &Case,
    rate: Rate,
    prober: &mut Prober<Executor>,
) -> Result<Vec<Workaround>> {
    let mut case = minimal.clone();
    let changes = workload::named(&case.workload)?.workarounds(&case.params);
    if changes.is_empty() && case.conditions.burst == 1 {
        return Ok(Vec::new());
    }
    // A case whose hits are costly keeps its burst, and the time that its passing trials took.
    if !prober.budget.every_hit {
        case.conditions.burst = case.conditions.burst.max(TIMED_BURST);
        if prober.target.recipe(&case).is_err() {
            case = minimal.clone();
        }
        prober.target.best_launch_ns = None;
        attempt(&case, MIN_TRIALS, prober);
    }
    let baseline_ns = prober.target.best_launch_ns.take();
    let synced = Case {
        conditions: Conditions { sync_each: true, graph: false, ..case.conditions.clone() },
        ..case.clone()
    };
    let changed = changes.into_iter().map(|Remedy { change, params, is_control }| {
        (change, Case { params, ..case.clone() }, is_control)
    });
    let mut candidates: Vec<(String, Case, bool)> =
        [("a sync after each call".into(), synced, false)].into_iter().chain(changed).collect();
    // Those that restart the worker go last.
    candidates.sort_by_key(|(_, case, _)| {
        prober.target.recipe(case).is_ok_and(|recipe| !recipe.env.is_empty())
    });
    let trials = trials_to_show_fixed(rate).max(MIN_TRIALS);
    let rows = candidates.into_iter().map(|(change, case, is_control)| {
        let (rate, not_tried) = attempt(&case, trials, prober);
        let relative_time = prober
            .target
            .best_launch_ns
            .take()
            .zip(baseline_ns)
            .map(|(ns, baseline)| ns / baseline);
        Workaround { change, rate, relative_time, not_tried, is_control }
    });
    Ok(rows.collect())
}

/// Any failure counts, since a workaround that fails in another way is none.
fn attempt(case: &Case, trials: u32, prober: &mut Prober<Executor>) -> (Rate, Option<String>) {
    let mut rate = Rate::default();
    let mut alone = None;
    while rate.trials < trials {
        // The first trial may have had to start a worker. The others are timed.
        if rate.trials == 1 {
            alone = prober.target.have_the_gpu_alone();
            prober.target.best_launch_ns.take_if(|_| alone.is_some());
        }
        let Some(trial) = prober.repeat(case) else { break };
        if let Outcome::NotRun(reason) = trial.outcome {
            return (rate, Some(reason.to_string()));
        }
        rate.record(matches!(trial.outcome, Outcome::Failed(_)));
        if trial.costly {
            break;
        }
    }
    drop(alone);
    (rate, (rate.trials == 0).then(|| "the finding's time or fault budget was spent".into()))
}

/// cuBLASLt's own level-5 log of one call of the case, if it is a library call.
pub fn library_log(case: &Case, prober: &mut Prober<Executor>) -> Result<Option<String>> {
    if !prober.target.recipe(case)?.calls_a_library() {
        return Ok(None);
    }
    let log = tempfile::NamedTempFile::new()?;
    let variables = [
        ("CUBLASLT_LOG_LEVEL", "5".into()),
        ("CUBLASLT_LOG_FILE", log.path().display().to_string()),
    ];
    prober.target.extra_env = variables.map(|(name, value)| (name.into(), value)).into();
    let conditions =
        Conditions { claimed_sms: case.conditions.claimed_sms, ..Conditions::default() };
    let ran = prober.repeat(&Case { conditions, ..case.clone() }).is_some();
    prober.target.extra_env.clear();
    prober.target.stop()?;
    Ok(Some(std::fs::read_to_string(log.path())?).filter(|log| ran && !log.is_empty()))
}
