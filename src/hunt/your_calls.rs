//! The answer to the question that a log asks: do the program's own calls give right results?

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::case::{Case, Conditions, Params};
use crate::report;
use crate::workload::Workload;
use crate::workload::cublaslt::{CublasLt, LoggedCall, needs_control};

/// The text lists so many calls, and the JSON all.
const LISTED: usize = 20;

/// What became of one call on one GPU.
#[derive(Clone, Debug)]
pub enum Fate {
    NotReached,
    Refused(String),
    Passed { is_as_logged: bool },
    Failed { is_as_logged: bool, conditions: Conditions, finding: Option<String> },
}

/// A case that the program did not run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Elsewhere {
    /// A logged call, under a lower claimed SM count.
    ClaimedSms,
    /// Under any SM count.
    NearbyCall,
}

/// Of one GPU.
#[derive(Debug, Default)]
pub struct LogResults {
    /// For each distinct call; none if the GPU ran nothing.
    pub fates: Vec<Fate>,
    /// The hits of each finding.
    pub elsewhere: Vec<(String, Elsewhere, u64)>,
}

/// Its counts are of the log's matmuls, repeats included, and add up to all of them.
#[derive(Debug, Serialize)]
pub struct YourCalls {
    verdict: CallsVerdict,
    passed: u64,
    passed_with_another_algorithm: u64,
    /// Those of both kinds with an output that has no exact reference. It is no part of the sum.
    passed_against_a_control: u64,
    failed: u64,
    not_run: u64,
    skipped: u64,
    /// The distinct calls that did not pass as logged on every GPU, the worst first.
    exceptions: Vec<CallResult>,
    other_failures: Vec<OtherFailure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum CallsVerdict {
    Passed,
    /// None failed, but some were skipped or not run.
    Incomplete,
    Failed,
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
enum CallStatus {
    Failed,
    NotRun,
    PassedWithAnotherAlgorithm,
    Passed,
}

#[derive(Debug, Serialize)]
struct CallResult {
    /// Its first place among the log's matmuls, from 1.
    number: u64,
    times: u64,
    params: Params,
    status: CallStatus,
    /// Those on which it has that status. `detail` and `finding` are of the first.
    gpus: Vec<usize>,
    detail: String,
    finding: Option<String>,
}

#[derive(Debug, Serialize)]
struct OtherFailure {
    finding: String,
    seen_in: Elsewhere,
    hits: u64,
}

impl Fate {
    /// Of two trials of one call on one GPU.
    pub fn tells_more_than(&self, other: &Fate) -> bool {
        let rank = |fate: &Fate| match fate {
            Fate::NotReached => 0,
            Fate::Refused(_) => 1,
            Fate::Passed { is_as_logged: false } => 2,
            Fate::Passed { is_as_logged: true } => 3,
            Fate::Failed { .. } => 4,
        };
        rank(self) > rank(other)
    }

    fn status(&self) -> CallStatus {
        match self {
            Fate::NotReached | Fate::Refused(_) => CallStatus::NotRun,
            Fate::Passed { is_as_logged: false } => CallStatus::PassedWithAnotherAlgorithm,
            Fate::Passed { is_as_logged: true } => CallStatus::Passed,
            Fate::Failed { .. } => CallStatus::Failed,
        }
    }

    fn detail(&self, call: &LoggedCall) -> String {
        let why_another = match call.has_unknown_algorithm {
            true => "this stressd does not know the logged algorithm",
            false => "this library refuses the logged algorithm",
        };
        let another = format!("{why_another}, so the heuristics' first choice ran");
        match self {
            Fate::NotReached => "the run did not get to it".into(),
            Fate::Refused(reason) => reason.clone(),
            Fate::Passed { is_as_logged: true } => "as logged".into(),
            Fate::Passed { is_as_logged: false } => another,
            Fate::Failed { is_as_logged: true, conditions, .. } => format!("in {conditions}"),
            Fate::Failed { conditions, .. } => format!("in {conditions}; {another}"),
        }
    }
}

impl CallResult {
    /// `fates` has the index of each GPU. A call is no better than on the worst of them.
    fn of(call: &LoggedCall, fates: &[(usize, &Fate)]) -> CallResult {
        let each = || fates.iter().copied();
        let worst = each().map(|(_, fate)| fate).min_by_key(|fate| fate.status());
        let worst = worst.unwrap_or(&Fate::NotReached);
        let alike = each().filter(|(_, fate)| fate.status() == worst.status());
        CallResult {
            number: call.number,
            times: call.times,
            params: call.params.clone(),
            status: worst.status(),
            gpus: alike.map(|(gpu, _)| gpu).collect(),
            detail: worst.detail(call),
            finding: if let Fate::Failed { finding, .. } = worst { finding.clone() } else { None },
        }
    }
}

impl YourCalls {
    /// Each GPU's results come with its index.
    pub fn of(calls: &[LoggedCall], skipped: u64, gpus: &[(usize, &LogResults)]) -> YourCalls {
        let result = |(at, call)| {
            let fates = gpus.iter().map(|(gpu, results)| {
                let fates: &[Fate] = &results.fates;
                (*gpu, fates.get::<usize>(at).unwrap_or(&Fate::NotReached))
            });
            CallResult::of(call, &Vec::from_iter(fates))
        };
        let mut results: Vec<CallResult> = calls.iter().enumerate().map(result).collect();
        let count = |status| -> u64 {
            results.iter().filter(|result| result.status == status).map(|it| it.times).sum()
        };
        let [failed, not_run, passed_with_another_algorithm, passed] = [
            CallStatus::Failed,
            CallStatus::NotRun,
            CallStatus::PassedWithAnotherAlgorithm,
            CallStatus::Passed,
        ]
        .map(count);
        let has_passed = |result: &&CallResult| result.status > CallStatus::NotRun;
        let controlled = results.iter().filter(has_passed).filter(|it| needs_control(&it.params));
        let passed_against_a_control = controlled.map(|result| result.times).sum();
        results.retain(|result| result.status != CallStatus::Passed);
        results.sort_by_key(|result| result.status);
        YourCalls {
            verdict: match (failed, not_run + skipped) {
                (0, 0) => CallsVerdict::Passed,
                (0, _) => CallsVerdict::Incomplete,
                _ => CallsVerdict::Failed,
            },
            passed,
            passed_with_another_algorithm,
            passed_against_a_control,
            failed,
            not_run,
            skipped,
            exceptions: results,
            other_failures: other_failures(gpus),
        }
    }

    fn write_headline(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = [
            (self.failed, "FAILED"),
            (self.not_run, "NOT RUN"),
            (self.skipped, "SKIPPED"),
            (self.passed_with_another_algorithm, "passed with another algorithm"),
            (self.passed, "passed"),
        ];
        let all: u64 = counts.iter().map(|(count, _)| count).sum();
        let parts = counts.iter().filter(|(count, _)| *count > 0).map(|&(count, what)| {
            if count == all { what.into() } else { format!("{count} {what}") }
        });
        let plural = if all == 1 { "" } else { "s" };
        writeln!(f, "Your {all} call{plural}: {}", Vec::from_iter(parts).join(", "))
    }
}

fn other_failures(gpus: &[(usize, &LogResults)]) -> Vec<OtherFailure> {
    let mut hits_of: BTreeMap<(Elsewhere, &String), u64> = BTreeMap::new();
    for (finding, seen_in, hits) in gpus.iter().flat_map(|(_, results)| &results.elsewhere) {
        *hits_of.entry((*seen_in, finding)).or_default() += hits;
    }
    let each = hits_of.into_iter();
    each.map(|((seen_in, id), hits)| OtherFailure { finding: id.clone(), seen_in, hits }).collect()
}

impl fmt::Display for CallResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let CallResult { number, times, params, status, gpus, detail, finding } = self;
        let repeats = if *times > 1 { format!(" (made {times} times)") } else { String::new() };
        let status = match status {
            CallStatus::Failed => "FAILED",
            CallStatus::NotRun => "was not run",
            CallStatus::PassedWithAnotherAlgorithm | CallStatus::Passed => "passed",
        };
        let gpus = Vec::from_iter(gpus.iter().map(usize::to_string)).join(", ");
        writeln!(f, "  Call {number}{repeats} {status} on GPU {gpus}: {detail}")?;
        writeln!(f, "    {}", report::parameters(&Case::plain(CublasLt.name(), params.clone())))?;
        finding.iter().try_for_each(|finding| writeln!(f, "    See {finding}"))
    }
}

impl fmt::Display for YourCalls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_headline(f)?;
        if let count @ 1.. = self.passed_against_a_control {
            writeln!(
                f,
                "  In {count} of those that passed, an output has no exact reference. It was compared \
                 with a control,\n  which can miss an error that is the same in every call."
            )?;
        }
        self.exceptions.iter().take(LISTED).try_for_each(|result| result.fmt(f))?;
        if let unlisted @ 1.. = self.exceptions.len().saturating_sub(LISTED) {
            writeln!(f, "  --json lists {unlisted} more.")?;
        }
        if !self.other_failures.is_empty() {
            writeln!(f, "Apart from your calls as they were logged:")?;
        }
        for OtherFailure { finding, seen_in, hits } in &self.other_failures {
            let place = match seen_in {
                Elsewhere::NearbyCall => "in nearby calls that the log does not hold",
                Elsewhere::ClaimedSms => {
                    "of your calls under a lower claimed SM count, as with MPS"
                }
            };
            writeln!(f, "  Failures {place}: {hits}. See {finding}")?;
        }
        writeln!(f)
    }
}
