//! The runs of `stressd exec`: controls, and then fresh plans until the time is up.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::investigate::{Investigated, Investigation};
use super::runner::{Ending, Runner};
use super::summary::ExecSummary;
use crate::campaign::Found;
use crate::error::CannotRun;
use crate::search::program::{RunPlan, Stalls};
use crate::sync::lock;
use crate::verdict::{CommandFailure, Failure, Kind, Rate};

/// Failures that no kernel's stalls explain end the hunt after so many, since they cannot be avoided.
const MAX_UNEXPLAINED: u32 = 3;
/// A run that had waited this long for the GPU when it was cut may have hung.
const UNRESOLVED: Duration = Duration::from_secs(4);

pub struct Hunt<'a> {
    pub runner: Runner<'a>,
    pub seed: u64,
    /// The most runs with fresh plans.
    pub max_runs: u64,
    /// It ends with its first finding.
    pub wants_one: bool,
}

/// What the hunt has done so far.
#[derive(Default)]
pub struct Progress {
    pub controls: u32,
    pub runs: u64,
    /// The runs with fresh plans that came to their own end, or failed.
    pub ended_runs: u64,
    pub findings: Vec<Found>,
    pub notes: Vec<String>,
}

impl Hunt<'_> {
    pub fn run(mut self) -> ExecSummary {
        let (started, mut progress) = (Instant::now(), Progress::default());
        let ended = self.controls(&mut progress).and_then(|passed| match passed {
            true => self.search(&mut progress),
            false => Ok(()),
        });
        ExecSummary::of(&self.runner, self.seed, started.elapsed(), progress, ended)
    }

    /// Says whether none of them failed.
    fn controls(&mut self, progress: &mut Progress) -> Result<bool> {
        let (cancel, same_output) = (&self.runner.session.cancel, self.runner.program.same_output);
        self.runner.announce("running the controls, with no stalls");
        for _ in 0..if same_output { 3 } else { 2 } {
            let run = self.runner.control(cancel)?;
            progress.controls += 1;
            match &run.ending {
                Ending::Failed(hit) => {
                    refuse_if_it_fails_unstalled(&hit.failure)?;
                    let control = Rate { hits: 1, trials: progress.controls };
                    let plan = RunPlan::of(Stalls::None, 0);
                    progress
                        .count(Investigation::new(&mut self.runner, control).run(run, plan, 1)?);
                    return Ok(false);
                }
                Ending::Cut(waited) => {
                    refuse_if_unresolved(*waited, cancel.was_signalled())?;
                    let cut = format!("a control had not ended after {:.1?}", run.as_control.took);
                    if same_output && self.runner.baseline.is_none() {
                        bail!(CannotRun(format!(
                            "{cut}, so there is no output to compare: raise --control-seconds"
                        )));
                    }
                    progress.notes.push(format!(
                        "{cut} and was stopped, so a wait must last longer to count as a hang, \
                         and a wrong result shows only if the command ends with it"
                    ));
                    break;
                }
                // A slow command is better spent on stalls.
                Ending::Passed if !same_output && run.as_control.took > cancel.left() / 10 => break,
                Ending::Passed => {}
            }
        }
        if self.runner.baseline.is_some() && lock(&self.runner.kernels).all.is_empty() {
            bail!(CannotRun(
                "the command launched no kernel that stressd saw, so nothing was tested; \
                 it must load libcuda.so.1 by that name, and keep its environment"
                    .into()
            ));
        }
        Ok(true)
    }

    fn search(&mut self, progress: &mut Progress) -> Result<()> {
        let cancel = &self.runner.session.cancel;
        let (mut unexplained, mut since_hit) = (0, 0);
        while progress.runs < self.max_runs && !cancel.is_due() {
            if since_hit == 0 {
                self.runner.announce("running the command under stalls");
            }
            let can_stall = lock(&self.runner.kernels).any_to_stall();
            let plan = RunPlan::drawn(
                self.seed,
                progress.runs,
                can_stall,
                self.runner.shortest_stall_ns(),
            );
            let has_an_end = self.runner.baseline.is_some();
            // A command whose end was not seen gets ever longer runs, in case it has one.
            self.runner.limit = self.runner.limit.saturating_add(self.runner.limit / 2);
            let run = self.runner.run(&plan, None, cancel)?;
            (progress.runs, since_hit) = (progress.runs + 1, since_hit + 1);
            progress.ended_runs += u64::from(!matches!(run.ending, Ending::Cut(_)));
            match &run.ending {
                Ending::Passed => {}
                Ending::Cut(waited) if cancel.is_due() => {
                    let usual = self.runner.baseline.as_ref().map(|baseline| baseline.longest_wait);
                    if usual.is_none_or(|usual| *waited > 2 * usual) {
                        refuse_if_unresolved(*waited, cancel.was_signalled())?;
                    }
                }
                Ending::Cut(_) if !has_an_end => {}
                Ending::Cut(_) => bail!(CannotRun(format!(
                    "a run under stalls was stopped after {:.0?}, far longer than its controls took. \
                     It was not waiting for the GPU, so its host code may have hung",
                    run.as_control.took
                ))),
                Ending::Failed(hit) => {
                    let is_costly = hit.failure.is_costly();
                    let is_own_verdict = matches!(hit.failure, Failure::Command(_));
                    if run.was_undisturbed(&plan) {
                        refuse_if_it_fails_unstalled(&hit.failure)
                            .inspect_err(|_| progress.retract_unexplained())?;
                    }
                    // A control that was stopped may never have come to the command's own check.
                    let trials = if is_own_verdict && !has_an_end { 0 } else { progress.controls };
                    let control = Rate { hits: 0, trials };
                    let investigated = Investigation::new(&mut self.runner, control)
                        .run(run, plan, since_hit)
                        .inspect_err(|error| {
                            if is_own_verdict && error.is::<CannotRun>() {
                                progress.retract_unexplained();
                            }
                        })?;
                    unexplained += u32::from(!investigated.blames_a_kernel);
                    let is_over = match investigated.blames_a_kernel {
                        true => !lock(&self.runner.kernels).any_to_stall(),
                        false => {
                            is_costly
                                || investigated.found.minimised
                                || unexplained == MAX_UNEXPLAINED
                        }
                    };
                    progress.count(investigated);
                    if is_over || self.wants_one {
                        break;
                    }
                    since_hit = 0;
                }
            }
        }
        Ok(())
    }
}

impl Progress {
    /// Once the command has failed with no stalls, its earlier failures that no stall brought back
    /// are no findings either.
    fn retract_unexplained(&mut self) {
        let unexplained = |found: &mut Found| found.kind == Kind::WrongResult && !found.minimised;
        for found in self.findings.extract_if(.., unexplained).filter(|found| found.new) {
            let _ = std::fs::remove_dir_all(found.path);
        }
    }

    fn count(&mut self, Investigated { found, .. }: Investigated) {
        // An earlier hit that could not be shrunk has moved into this finding's folder.
        self.findings.retain(|known| known.path.exists());
        match self.findings.iter_mut().find(|known| known.id == found.id) {
            Some(known) => *known = Found { hits: known.hits + 1, new: known.new, ..found },
            None => self.findings.push(found),
        }
    }
}

/// A hang or a fault is the GPU's own evidence, but any program can fail for any reason.
pub fn refuse_if_it_fails_unstalled(failure: &Failure) -> Result<(), CannotRun> {
    let Failure::Command(CommandFailure { symptom, output }) = failure else { return Ok(()) };
    Err(CannotRun(
        format!(
            "the command fails with no stalls ({symptom}), so stalls can show nothing\n{output}"
        )
        .trim_end()
        .into(),
    ))
}

fn refuse_if_unresolved(waited: Duration, was_signalled: bool) -> Result<(), CannotRun> {
    match waited >= UNRESOLVED && !was_signalled {
        true => Err(CannotRun(format!(
            "the time was up while the command had been waiting {waited:.0?} for the GPU, too short \
             to tell a hang from a slow kernel: give it more --minutes, or a shorter --timeout"
        ))),
        false => Ok(()),
    }
}
