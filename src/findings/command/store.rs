//! Makes a finding of a failed run of a command, and keeps it in the corpus.

use anyhow::Result;
use sha2::{Digest, Sha256};

use crate::case::{Case, Params, Pick, Plan, Program, ProgramKernel, Stall, short_name};
use crate::corpus::{self, Corpus, Stored};
use crate::error::CannotRun;
use crate::finding::{Finding, Leads, Observation};
use crate::findings::draft::{Draft, attach_dump};
use crate::findings::{Found, reports, sighting, trust};
use crate::machine::Event;
use crate::search::program::{RecordedPlan, RunPlan, Stalls};
use crate::sync::lock;
use crate::target::command::names_of;
use crate::target::command::run::{Hit, Run};
use crate::target::command::runner::Runner;
use crate::verdict::{Failure, Fault, Hang, Signature, Triage};

pub const HOW_TO_TRACE: &str =
    "`stressd trace` records one, of a program built with STRESSD_TRACE=1";
const PLAN_FILE: &str = "plan.json";
/// A longer command line is cut in a title, and told from others by a hash.
const COMMAND_CHARS: usize = 80;

/// All that one run shows.
fn first_finding(runner: &Runner, run: &Run, hit: &Hit) -> Finding {
    let gpu = runner.gpu(&run.gpu);
    let first = Observation { case: case_of(&run.plan), failure: hit.failure.clone() };
    let seen = sighting(runner.session.machine.environment(gpu), 1);
    let output = Some(run.printed.last_words())
        .filter(|end| !matches!(&hit.failure, Failure::Command(it) if it.output == *end));
    let mut finding = Finding {
        program: Some(Program { builds: runner.builds_of(&run.plan), ..runner.program.clone() }),
        leads: Some(Leads { output: output.unwrap_or_default(), ..Leads::default() }),
        ..Finding::new(first, gpu.device.clone(), hit.evidence.clone(), seen)
    };
    name_kernel(&mut finding, runner, hit, None);
    finding
}

/// Its signature has the kernel that failed, and its program the one that is `blamed`.
pub fn name_kernel(
    finding: &mut Finding,
    runner: &Runner,
    hit: &Hit,
    blamed: Option<ProgramKernel>,
) {
    take_the_dumps_word(finding);
    let stuck = hit.alarm.as_ref().and_then(|alarm| alarm.kernel);
    let stuck = stuck.map(|at| lock(&runner.kernels).all[at].stored.clone());
    let dumped = finding.evidence.triage.as_ref().and_then(|triage| triage.kernel.as_deref());
    let failed_in = stuck.as_ref().or(blamed.as_ref()).map(|it| it.symbol.as_str()).or(dumped);
    finding.signature = Signature::of(&family(failed_in, &runner.program), finding.failure());
    finding
        .program
        .iter_mut()
        .for_each(|program| program.kernel = blamed.clone().or(stuck.clone()));
}

/// An exception stops the kernel too, and on a busy GPU the driver may take longer than a hang's deadline
/// to begin its dump. A hang that came again under a stall is a hang all the same.
fn take_the_dumps_word(finding: &mut Finding) {
    let has_raised = finding.evidence.triage.as_ref().is_some_and(Triage::shows_an_exception);
    let has_hung_again = finding.minimal.as_ref().is_some_and(|it| !it.case.plan.stalls.is_empty());
    if let Failure::Hang(Hang { ref waits, launch, .. }) = finding.first.failure
        && waits.is_empty()
        && has_raised
        && !has_hung_again
    {
        let fault = Failure::Fault(Fault { error: Fault::UNNAMED.into(), launch });
        finding.minimal.iter_mut().for_each(|minimal| minimal.failure = fault.clone());
        (finding.first.failure, finding.evidence.nvml) = (fault, None);
    }
}

/// With what the run left.
pub fn draft(runner: &Runner, run: &Run, hit: &Hit) -> Result<Draft> {
    let corpus = Corpus::at(&runner.session.config.corpus);
    let draft = Draft::of_hit(&first_finding(runner, run, hit), corpus)?;
    attach_dump(&draft.stored.folder, hit.dump.as_deref())?;
    draft.attach("cublaslt.log", hit.cublaslt_log.as_deref())?;
    attach_plan(&draft, Some(run)).map(|()| draft)
}

/// Stores the hit of this run as it is, and tells the user of it.
pub fn publish(draft: &mut Draft, runner: &Runner, run: &Run) -> Result<()> {
    trust::record(&trust::digest_of(&runner.program)?)?;
    let new = draft.publish()?;
    let (gpu, finding) = (runner.gpu(&run.gpu).index, draft.finding());
    let (title, signature) = (&finding.title(), &finding.signature);
    (runner.session.events)(Event::Found { gpu, title, signature, new });
    Ok(())
}

/// Counts a hit of a finding of this hunt, and notes the stall that brought it on.
pub fn add_repeat(
    runner: &Runner,
    found: &Found,
    run: &Run,
    stall: Option<Stall>,
) -> Result<Found> {
    const MAX_OTHER_STALLS: usize = 32;
    let seen = sighting(runner.session.machine.environment(runner.gpu(&run.gpu)), 1);
    let stored = corpus::update(&found.path, |finding| {
        finding.count_hits(seen);
        let others = &mut finding.leads.get_or_insert_default().other_stalls;
        others.extend(stall.filter(|_| others.len() < MAX_OTHER_STALLS));
    })?;
    reports::write(&stored)?;
    Ok(Found { hits: found.hits + 1, ..Found::of_first_hit(&stored, found.new) })
}

/// A finding with no minimal case keeps all the stalls of a run that failed.
pub fn attach_plan(draft: &Draft, run: Option<&Run>) -> Result<()> {
    let stalled = run.filter(|run| run.stalled_kernels().next().is_some());
    let plan = stalled.map(|run| serde_json::to_vec(&run.recorded())).transpose()?;
    draft.attach(PLAN_FILE, plan.as_deref())
}

/// The plan of its minimal case, or else the one that failed. Older findings may have neither.
pub fn plan_of(Stored { folder, finding }: &Stored) -> Result<Option<RunPlan>> {
    if finding.minimal.is_some() {
        return Ok(Some(finding.plan()));
    }
    let decode = |json: Vec<u8>| {
        let plan = RecordedPlan::decode(&json)
            .map_err(|invalid| CannotRun(format!("cannot read its {PLAN_FILE}: {invalid}")))?;
        Ok(RunPlan { stalls: Stalls::Recorded(plan.into()), ..finding.plan() })
    };
    corpus::read_attachment(folder, PLAN_FILE)?.map(decode).transpose()
}

/// Such as `pipeline of app`, or `matmul of python train.py`. It has a space, as no workload has. With
/// no kernel to go by, only the whole command line tells one test of a suite from another.
fn family(kernel: Option<&str>, program: &Program) -> String {
    let Program { command, .. } = program;
    let file_name = |path: &String| path.rsplit('/').next().unwrap_or_default().to_owned();
    if kernel.is_none() && program.test.is_some() {
        return format!("the command {}", names_of(program));
    }
    let Some(kernel) = kernel else {
        let shorten =
            |word: &String| if word.starts_with('/') { file_name(word) } else { word.clone() };
        let words =
            command.iter().take(1).map(file_name).chain(command.iter().skip(1).map(shorten));
        let line = Vec::from_iter(words).join(" ").replace(char::is_control, " ");
        return match line.char_indices().nth(COMMAND_CHARS) {
            Some((end, _)) => {
                format!(
                    "the command {}… ({})",
                    &line[..end],
                    hex::encode(&Sha256::digest(&line)[..4])
                )
            }
            None => format!("the command {line}"),
        };
    };
    format!("{} of {}", short_name(kernel), names_of(program))
}

/// It has stalls only if the plan is one experiment.
pub fn case_of(plan: &RunPlan) -> Case {
    let mut case = Case::plain(Program::WORKLOAD, Params::default());
    (case.data_seed, case.conditions.gap_us) = (plan.seed as u32, plan.gap_us);
    if let Stalls::Exactly(experiment) = &plan.stalls {
        let launches =
            if plan.launches.len() == 1 { Pick::only(plan.launches.start) } else { Pick::ALL };
        let stored = |stall: &Stall<usize>| Stall {
            launches,
            ..stall.at(experiment.kernel.sites[stall.site].clone())
        };
        case.plan = Plan { stalls: experiment.stalls.iter().map(stored).collect() };
    }
    case
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_standstill_whose_dump_shows_an_exception_is_a_fault() {
        let kind_with = |exception: Option<&str>| {
            let failure = Failure::Hang(Hang { waits: Vec::new(), launch: None, forced: false });
            let mut finding = Finding { minimal: None, ..crate::report::examples::hang() };
            finding.first.failure = failure;
            finding.evidence.triage.get_or_insert_default().exception = exception.map(Into::into);
            take_the_dumps_word(&mut finding);
            Signature::of("any", finding.failure()).kind.to_string()
        };
        let exceptions = [None, Some(Triage::UNKNOWN_EXCEPTION), Some("Warp Illegal Instruction")];
        assert_eq!(exceptions.map(kind_with), ["hang", "hang", "fault"]);
    }

    #[test]
    fn commands_that_differ_in_an_argument_are_told_apart_unless_a_kernel_is_known() {
        let of = |kernel, line: &str| {
            let command = line.split(' ').map(Into::into).collect();
            family(kernel, &Program { command, ..Program::default() })
        };
        assert_eq!(of(None, "/env/bin/pytest /src/a.py -k x"), "the command pytest a.py -k x");
        let long = |end: &str| of(None, &format!("pytest {} {end}", "-q ".repeat(40)));
        assert!(long("a.py") != long("b.py") && long("a.py").chars().count() < 110);
        assert_eq!(of(Some("_Z1kv"), "./app 1"), "k of app");
    }
}
