//! Counts what the trials of one workload cover.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use crate::case::{Case, Site, Stall};
use crate::machine::{Event, Session};
use crate::protocol::{ClosedKernel, Refusal};
use crate::recipe::Problem;
use crate::search::Covered;
use crate::target::Outcome;
use crate::target::worker::Trial;
use crate::toolkit::Compiled;
use crate::verdict::Failure;

/// Distinct shapes and variants are counted up to this many, so that memory stays flat.
const MAX_COUNTED: usize = 200_000;
const MAX_REASONS: usize = 16;
const MAX_LEFT_OUT_NOTES: usize = 3;

#[derive(Default)]
pub struct Coverage {
    summary: Covered,
    /// The reasons for not running a case that are errors of the library.
    library_errors: HashSet<String>,
    shapes: HashSet<[u32; 4]>,
    variants: HashSet<std::path::PathBuf>,
    sites: HashSet<Arc<Site>>,
    stalled: HashMap<Arc<Site>, Stalled>,
    /// By the sites' numbers, the lower first.
    pairs: HashSet<[usize; 2]>,
}

struct Stalled {
    number: usize,
    /// For each class of lengths, the warps that have slept here alone.
    warps: [u32; Stall::LENGTHS.len()],
}

pub fn announce(by_workload: &BTreeMap<impl AsRef<str>, Coverage>, session: &Session) {
    let each = by_workload.iter().map(|(name, coverage)| coverage.summary(name.as_ref()));
    (session.events)(Event::Covered { workloads: &Vec::from_iter(each) });
}

impl Coverage {
    pub fn add_variant(&mut self, build: &Compiled) {
        if self.variants.len() < MAX_COUNTED && self.variants.insert(build.cubin.clone()) {
            self.sites.extend(build.stall_sites().cloned());
            self.summary
                .notes
                .extend(build.note.iter().map(|note| format!("In some variant {note}")));
        }
    }

    pub fn add_closed_kernel(&mut self, kernel: &ClosedKernel) {
        if self.sites.len() < MAX_COUNTED {
            self.variants.insert((&kernel.symbol).into());
            self.sites.extend(kernel.sites.iter().cloned().map(Arc::new));
        }
    }

    pub fn stop_early(&mut self, note: String) {
        self.summary.stopped_early = true;
        self.note(note);
    }

    /// A few such notes show what is wrong, and the log has them all.
    pub fn leave_out(&mut self, note: String) {
        self.summary.variants_left_out += 1;
        if self.summary.variants_left_out <= MAX_LEFT_OUT_NOTES {
            self.note(format!("NOT CHECKED: {note}"));
        }
    }

    pub fn note(&mut self, note: String) {
        self.summary.notes.insert(note);
    }

    pub fn add_trial(&mut self, trial: &Trial, problem: Option<&Problem>) {
        let (summary, stalls) = (&mut self.summary, &trial.case.plan.stalls);
        match &trial.outcome {
            Outcome::Interrupted => return,
            Outcome::NotRun(refusal) => {
                let reason = refusal.to_string();
                let is_an_error = matches!(refusal, Refusal::LibraryError(_));
                let Case { params, conditions, .. } = &trial.case;
                tracing::debug!("{reason}: {params}; {conditions}");
                self.library_errors.extend(is_an_error.then(|| reason.clone()));
                let listed = summary.not_run.len() < MAX_REASONS
                    || summary.not_run.contains_key(&reason)
                    || is_an_error;
                *summary
                    .not_run
                    .entry(if listed { reason } else { "other reasons".into() })
                    .or_default() += 1;
                return;
            }
            Outcome::Pass | Outcome::Failed(Failure::WrongResult(_)) => {
                summary.launches += u64::from(trial.case.conditions.burst);
                summary.stalled_launches += trial.stalled_launches();
            }
            Outcome::Failed(_) => {}
        }
        summary.trials += 1;
        summary.stalls_planned += stalls.len() as u64;
        summary.stalls_fired += trial.fired.len() as u64;
        summary.close_waits.extend(trial.close_waits.iter().map(|site| site.to_string()));
        self.add_stalls(trial);
        if self.shapes.len() < MAX_COUNTED {
            self.shapes
                .extend(problem.map(|problem| [problem.m, problem.n, problem.k, problem.batch]));
        }
    }

    fn add_stalls(&mut self, Trial { case, fired, .. }: &Trial) {
        // Hashing a site is slow, and a plan names each one many times.
        let mut by_site: HashMap<*const Site, Vec<usize>> = HashMap::new();
        for &index in fired {
            by_site.entry(Arc::as_ptr(&case.plan.stalls[index].site)).or_default().push(index);
        }
        let mut numbers = vec![None; case.plan.stalls.len()];
        for indexes in by_site.into_values() {
            let unseen = Stalled { number: self.stalled.len(), warps: Default::default() };
            let site = case.plan.stalls[indexes[0]].site.clone();
            let stalled = self.stalled.entry(site).or_insert(unseen);
            for index in indexes {
                let stall = &case.plan.stalls[index];
                stalled.warps[stall.length_class()] |= stall.lone_warp();
                numbers[index] = Some(stalled.number);
            }
        }
        let pairs = case.plan.pairs().filter_map(|first| numbers[first].zip(numbers[first + 1]));
        self.pairs.extend(pairs.map(|(one, other)| [one.min(other), one.max(other)]));
    }

    pub fn summary(&self, workload: &str) -> Covered {
        let never_stalled = self.sites.iter().filter(|site| !self.stalled.contains_key(*site));
        let mut never_stalled: Vec<String> = never_stalled.map(|site| site.to_string()).collect();
        never_stalled.sort();
        let masks = || self.stalled.values().map(|stalled| stalled.warps);
        let reached = masks().map(|warps| warps.iter().fold(0, |all, warps| all | warps));
        let errors =
            self.summary.not_run.iter().filter(|(reason, _)| self.library_errors.contains(*reason));
        let errors =
            errors.map(|(reason, trials)| format!("NOT CHECKED: in {trials} trials {reason}"));
        Covered {
            workload: workload.into(),
            notes: errors.chain(self.summary.notes.clone()).collect(),
            shapes: self.shapes.len(),
            variants: self.variants.len(),
            sites: self.sites.len(),
            sites_stalled: self.sites.len() - never_stalled.len(),
            never_stalled,
            cells: reached.map(u32::count_ones).sum::<u32>() * Stall::LENGTHS.len() as u32,
            cells_stalled: masks().flatten().map(u32::count_ones).sum(),
            pairs_stalled: self.pairs.len(),
            ..self.summary.clone()
        }
    }
}
