//! Makes a finding of a failed run of a command, and keeps it in the corpus.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use super::trust;
use crate::case::{Case, Params, Pick, Plan, Program, ProgramKernel, Stall, short_name};
use crate::coredump;
use crate::corpus::{self, Corpus, Stored};
use crate::error::CannotRun;
use crate::finding::{Finding, Leads, Observation};
use crate::findings::{DUMP_FILE, Found, reports, sighting};
use crate::machine::Event;
use crate::search::program::{RecordedPlan, RunPlan, Stalls};
use crate::sync::lock;
use crate::target::command::run::{Hit, Run};
use crate::target::command::runner::Runner;
use crate::verdict::{Failure, Signature, Triage};

pub const HOW_TO_TRACE: &str =
    "`stressd trace` records one, of a program built with STRESSD_TRACE=1";
const PLAN_FILE: &str = "plan.json";
/// A longer command line is cut in a title, and told from others by a hash.
const COMMAND_CHARS: usize = 80;

/// A first hit in the corpus, while it is being worked on.
pub struct Begun {
    folder: PathBuf,
    first_id: String,
    ids_before: BTreeSet<String>,
}

/// All that one run shows.
pub fn first_finding(runner: &Runner, run: &Run, hit: &Hit) -> Finding {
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

/// What reads the run's coredump, if it has one. It needs no GPU, and can run beside the next runs.
pub fn triage<'a>(
    runner: &Runner<'a>,
    hit: &'a Hit,
) -> Option<impl FnOnce() -> Result<Triage> + use<'a>> {
    let (session, dump) = (runner.session, hit.dump.as_ref()?);
    Some(move || {
        let cuda_gdb = session.machine.toolkit.cuda_gdb()?;
        coredump::triage(dump, &cuda_gdb.path, &|| session.cancel.was_signalled())
    })
}

impl Begun {
    pub fn with(runner: &Runner, first: &Finding, run: &Run) -> Result<Begun> {
        let corpus = Corpus::at(&runner.session.config.corpus);
        let ids_before: BTreeSet<_> =
            corpus.scan()?.findings.iter().map(|it| it.finding.id()).collect();
        trust::record(&runner.program)?;
        let folder = corpus.add(first)?.folder;
        let (title, new) = (first.title(), !ids_before.contains(&first.id()));
        let gpu = runner.gpu(&run.gpu).index;
        (runner.session.events)(Event::Found {
            gpu,
            title: &title,
            signature: &first.signature,
            new,
        });
        if new {
            attach_evidence(&folder, run)?;
            attach_plan(&folder, Some(run))?;
        }
        Ok(Begun { folder, first_id: first.id(), ids_before })
    }

    /// It was no finding after all.
    pub fn withdraw(self) -> Result<()> {
        if self.ids_before.contains(&self.first_id) {
            return Ok(());
        }
        fs::remove_dir_all(&self.folder)
            .with_context(|| format!("cannot remove {}", self.folder.display()))
    }

    /// A finding that was stored before is renewed, since its program may have changed; but not by one
    /// that got less far. `to_replay` is the latest run that failed, if there is no minimal case.
    pub fn finish(self, finding: Finding, first: &Run, to_replay: Option<&Run>) -> Result<Found> {
        let renew = |old: &mut Finding| {
            if finding.progress() >= old.progress() {
                let (sightings, muted) = (std::mem::take(&mut old.sightings), old.muted.take());
                *old = Finding { sightings, muted, ..finding.clone() };
                old.measured_in(finding.sightings[0].clone());
            }
        };
        let folder = match self.ids_before.contains(&self.first_id) && finding.id() != self.first_id
        {
            // That folder is another finding's, which only looked like this one at first.
            true => Corpus::at(&self.folder.with_file_name("")).add(&finding)?.folder,
            // Its id may change, and then the folder joins any that has the new one.
            false => corpus::update(&self.folder, renew)?.folder,
        };
        let stored = corpus::update(&folder, renew)?;
        if (&stored.finding.first, &stored.finding.evidence) == (&finding.first, &finding.evidence)
        {
            attach_evidence(&stored.folder, first)?;
            attach_plan(&stored.folder, to_replay)?;
        }
        reports::write(&stored)?;
        Ok(Found::of_first_hit(&stored, !self.ids_before.contains(&finding.id())))
    }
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

fn attach_evidence(folder: &Path, run: &Run) -> Result<()> {
    let Some(hit) = run.hit() else { return Ok(()) };
    if let Some(dump) = &hit.dump {
        corpus::attach(folder, DUMP_FILE, File::open(dump)?)?;
    }
    hit.cublaslt_log
        .iter()
        .try_for_each(|log| corpus::attach(folder, "cublaslt.log", log.as_slice()))
}

fn attach_plan(folder: &Path, run: Option<&Run>) -> Result<()> {
    match run.filter(|run| run.stalled_kernels().next().is_some()) {
        Some(run) => corpus::attach(folder, PLAN_FILE, &*serde_json::to_vec(&run.recorded())?),
        None => {
            // Its first hit may have left one.
            let _ = fs::remove_file(folder.join(PLAN_FILE));
            Ok(())
        }
    }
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
    let Program { command, folder, .. } = program;
    let file_name = |path: &String| path.rsplit('/').next().unwrap_or_default().to_owned();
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
    let script = command.get(1).filter(|argument| {
        let is_source = [".py", ".sh", ".jl"].iter().any(|ending| argument.ends_with(ending));
        is_source && Path::new(folder).join(argument).is_file()
    });
    let names = command.first().into_iter().chain(script).map(file_name);
    format!("{} of {}", short_name(kernel), Vec::from_iter(names).join(" "))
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
