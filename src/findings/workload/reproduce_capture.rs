//! The reproducer of a captured launch, with as little of the program's data as it fails with.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::repro_runner::{FALLBACK_LIMIT, ReproRunner, Reproduce};
use super::retuning::{Retuned, Retuning};
use crate::abi::slot::{Burst, Fuses, SlotAddresses};
use crate::capture::{Blob, PRIVATE_FILES};
use crate::case::{Case, Pick, Stall};
use crate::files;
use crate::finding::{Finding, Reproducer};
use crate::findings::draft::Draft;
use crate::findings::reports::without_paths;
use crate::report::{CAPTURE_NVCC_ARGUMENTS, CaptureRepro};
use crate::target::Budget;
use crate::target::worker::{ReadyCapture, number_stalls};
use crate::verdict::{FailureKind, Rate};

const MODULE: &str = PRIVATE_FILES[1];
const DATA: &str = PRIVATE_FILES[2];

/// What is kept of the program's memory, the least first. Pages of floats that are not kept get
/// generated ones, and others zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kept {
    Nothing,
    /// Of the pages that hold no floats, those where a parameter points and so many more. An allocator's
    /// block holds many tensors that the kernel never reads.
    NearParameters(u64),
    AllButFloats,
    All,
}

const LEAST_FIRST: [Kept; 5] = [
    Kept::Nothing,
    Kept::NearParameters(1),
    Kept::NearParameters(16),
    Kept::AllButFloats,
    Kept::All,
];

type Letters = [u8; LEAST_FIRST.len()];

pub struct CaptureReproduction {
    finding: Finding,
    ready: Arc<ReadyCapture>,
    runner: ReproRunner,
    /// With the letters that each has at the levels of [`LEAST_FIRST`].
    pages: Vec<(Blob, Letters)>,
    folder: TempDir,
    built: Option<Result<()>>,
}

impl CaptureReproduction {
    pub fn new(finding: &Finding, ready: Arc<ReadyCapture>, runner: ReproRunner) -> Result<Self> {
        let (case, folder) = (finding.case(), files::private_temporary_folder()?);
        fs::copy(&ready.build_for(case).cubin, folder.path().join(MODULE))?;
        let lettered = |(blob, pages_past_a_parameter)| {
            anyhow::Ok((blob, letters_of(&ready.store.blob(blob)?, pages_past_a_parameter)))
        };
        let pages = ready.capture.pages_past_parameters().map(lettered).collect::<Result<_>>()?;
        let finding = finding.clone();
        let reproduction =
            CaptureReproduction { finding, ready, runner, pages, folder, built: None };
        reproduction.write_source(case)?;
        Ok(reproduction)
    }

    fn ctas(&self) -> u32 {
        self.ready.capture.steps().map(|launch| launch.ctas()).max().unwrap_or(1)
    }

    fn slot(&self, case: &Case) -> Result<Vec<u32>> {
        // Each of its trials is one launch.
        let mut stalls = number_stalls(case, Some(self.ready.build_for(case)))?;
        stalls.iter_mut().for_each(|stall| stall.launches = Pick::ALL);
        let burst = Burst {
            stalls: &stalls,
            launches: 1,
            ctas: self.ctas(),
            fuses: Fuses::in_place(self.finding.device.timing()).forced_after(FALLBACK_LIMIT),
            addresses: SlotAddresses::default(),
            marks: 0,
        };
        Ok(burst.slot(0).words())
    }

    /// It names the stalls only in a comment and reads them with its data, so one build serves all.
    fn write_source(&self, case: &Case) -> Result<()> {
        let repro = CaptureRepro {
            finding: &self.finding,
            stalls: &case.plan.stalls,
            capture: &self.ready.capture,
            functions: &self.ready.build_for(case).functions,
            slot_words: self.slot(case)?.len(),
            tolerance_percent: self.ready.rule().tolerance_percent(),
        };
        Ok(fs::write(self.folder.path().join("repro.cu"), repro.source()?)?)
    }

    /// Returns how many bytes of it are the program's.
    fn write_data(&self, case: &Case, kept: Kept) -> Result<u64> {
        let mut file = BufWriter::new(File::create(self.folder.path().join(DATA))?);
        file.write_all(bytemuck::cast_slice(&self.slot(case)?))?;
        let mut own_bytes = 0;
        let level = LEAST_FIRST.iter().position(|it| *it == kept).context("no such level")?;
        for &(blob, letters) in &self.pages {
            let letter = letters[level];
            let content = if letter == b'p' { self.ready.store.blob(blob)? } else { Vec::new() };
            file.write_all(&[&[letter], content.as_slice()].concat())?;
            own_bytes += content.len() as u64;
        }
        file.flush().map(|()| own_bytes).map_err(Into::into)
    }

    fn search(&self, budget: &mut Budget) -> Result<Retuned<Kept>> {
        let good_enough = 0.5 * self.finding.minimal.as_ref().map_or(0.0, |it| it.rate.estimate());
        let levels = self.levels();
        let run = |case: &Case, budget: &mut Budget| {
            let with_data = |kept, budget: &mut Budget| {
                self.write_data(case, kept)?;
                self.runner.run(self.folder.path(), budget)
            };
            let (minimal, stalls) = (self.finding.case(), &case.plan.stalls);
            let is_hang = self.finding.signature.kind == FailureKind::Hang;
            if is_hang && may_outlast_a_fuse(stalls, &minimal.plan.stalls, self.ctas()) {
                return Ok((Rate::default(), Kept::All));
            }
            least_data(&levels, case != minimal, good_enough, budget, with_data)
        };
        Retuning::search(&self.finding, self.ctas(), good_enough, budget, run)?.best()
    }

    /// Those of [`LEAST_FIRST`] whose data differ, of which the last has all.
    fn levels(&self) -> Vec<Kept> {
        let is_new = |&level: &usize| {
            level == 0 || self.pages.iter().any(|(_, letters)| letters[level] != letters[level - 1])
        };
        (0..LEAST_FIRST.len()).filter(is_new).map(|level| LEAST_FIRST[level]).collect()
    }
}

/// The first of `levels` that has `good_enough` a rate, or else the last. A retuned case starts with the
/// last, since that one run rules out most of them. A few hits with less data do not count, since zeros in
/// place of indexes can make a race that the program does not have.
fn least_data(
    levels: &[Kept],
    is_retuned: bool,
    good_enough: f64,
    budget: &mut Budget,
    mut run: impl FnMut(Kept, &mut Budget) -> Result<Rate>,
) -> Result<(Rate, Kept)> {
    let is_costly = budget.every_hit;
    let is_good = |rate: &Rate| rate.hits > 0 && (is_costly || rate.estimate() >= good_enough);
    let (&all, smaller) = levels.split_last().context("it has no data")?;
    // Less data can fault the kernel, so the last fault of the budget is kept for the run with all of it.
    let is_last_fault = |budget: &Budget| budget.left <= 1;
    let with_all = (is_retuned || is_last_fault(budget)).then(|| run(all, budget)).transpose()?;
    if with_all.is_none_or(|rate| is_good(&rate) && !is_costly) {
        for &kept in smaller {
            if with_all.is_none() && is_last_fault(budget) {
                break;
            }
            if let Some(rate) = run(kept, budget).ok().filter(is_good) {
                return Ok((rate, kept));
            }
        }
    }
    Ok((with_all.map_or_else(|| run(all, budget), Ok)?, all))
}

/// The reproducer takes a wait that was forced for a hang. Where warps take turns, as under a lock, their
/// stalls add up in one wait, and `nanosleep` may take twice its time. A worker has judged only the
/// `minimal` stalls.
fn may_outlast_a_fuse(stalls: &[Stall], minimal: &[Stall], ctas: u32) -> bool {
    let in_turn = |stall: &Stall| {
        stall.total_ns()
            * u64::from(stall.warps.count_ones())
            * stall.ctas.below(ctas).count() as u64
    };
    let longest = |stalls: &[Stall]| 2 * Duration::from_nanos(stalls.iter().map(in_turn).sum());
    longest(stalls) > longest(minimal).max(FALLBACK_LIMIT / 2)
}

/// As `repro.cu` reads them.
fn letters_of(page: &[u8], pages_past_a_parameter: u64) -> Letters {
    let words = page.as_chunks::<4>().0.iter().filter(|word| **word != [0; 4]);
    let floats = words.clone().filter(|word| (0x10..=0x58).contains(&(word[3] & 0x7f))).count();
    let has_floats = floats > 0 && 20 * floats >= 19 * words.count();
    let is_zeros = page.iter().all(|&byte| byte == 0);
    LEAST_FIRST.map(|kept| match kept {
        _ if is_zeros => b'z',
        Kept::All => b'p',
        _ if has_floats => b'g',
        Kept::AllButFloats => b'p',
        Kept::NearParameters(pages) if pages_past_a_parameter <= pages => b'p',
        Kept::NearParameters(_) | Kept::Nothing => b'z',
    })
}

impl Reproduce for CaptureReproduction {
    fn build_ahead(&mut self) {
        self.built = Some(self.runner.build(self.folder.path(), &CAPTURE_NVCC_ARGUMENTS));
    }

    fn verify(&mut self, draft: &Draft, budget: &mut Budget) -> Result<Reproducer> {
        let built = self.built.take().context("it was not built")?;
        let status = match built.and_then(|()| self.search(budget)) {
            Ok(best) => {
                self.write_source(&best.case)?;
                best.verified(false, Some(self.write_data(&best.case, best.program)?))
            }
            Err(error) => {
                self.write_data(self.finding.case(), Kept::All)?;
                Reproducer::NotVerified { reason: without_paths(&format!("{error:#}")) }
            }
        };
        for name in ["repro.cu", MODULE, DATA] {
            draft.attach(name, Some(File::open(self.folder.path().join(name))?))?;
        }
        Ok(status)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::{Site, Visits};

    /// The runs give `hits` of 20 in turn, and are then cut short.
    fn least(is_retuned: bool, every_hit: bool, hits: &[u32]) -> Option<(u32, Kept)> {
        let (mut hits, mut budget) = (hits.iter(), Budget { left: 3, every_hit, setting: "" });
        let levels = [Kept::Nothing, Kept::AllButFloats, Kept::All];
        let least = least_data(&levels, is_retuned, 0.5, &mut budget, |_, _| {
            Ok(Rate { hits: *hits.next().context("it was cut short")?, trials: 20 })
        });
        assert_eq!(hits.next(), None);
        least.ok().map(|(rate, kept)| (rate.hits, kept))
    }

    #[test]
    fn the_search_for_less_data_loses_no_hit_that_counts() {
        assert_eq!(least(false, false, &[3, 15]), Some((15, Kept::AllButFloats)));
        assert_eq!(least(false, false, &[0, 0, 2]), Some((2, Kept::All)));
        assert_eq!(least(false, false, &[9, 9, 0]), Some((0, Kept::All)));
        assert_eq!(least(false, false, &[0]), None);
        assert_eq!(least(false, true, &[1]), Some((1, Kept::Nothing)));
        assert_eq!(least(true, false, &[2]), Some((2, Kept::All)));
        assert_eq!(least(true, false, &[12, 20]), Some((20, Kept::Nothing)));
        assert_eq!(least(true, false, &[12, 0]), Some((12, Kept::All)));
        assert_eq!(least(true, true, &[1]), Some((1, Kept::All)));
    }

    #[test]
    fn data_that_fault_the_kernel_leave_a_fault_for_the_programs_own() {
        let mut budget = Budget { left: 3, every_hit: true, setting: "" };
        let least = least_data(&LEAST_FIRST, false, 0.5, &mut budget, |kept, budget| {
            assert!(budget.left > 0);
            budget.spend(1);
            (kept == Kept::All).then_some(Rate { hits: 1, trials: 1 }).context("its control faults")
        });
        assert_eq!(least.unwrap().1, Kept::All);

        let mut last_fault = Budget { left: 1, every_hit: false, setting: "" };
        let always = |_, _: &mut Budget| Ok(Rate { hits: 20, trials: 20 });
        let least = least_data(&LEAST_FIRST, false, 0.5, &mut last_fault, always);
        assert_eq!(least.unwrap().1, Kept::Nothing);
    }

    #[test]
    fn stalls_that_could_add_up_to_a_forced_wait_are_known() {
        let (site, visits) = (Site::example("st", 1, "").into(), Visits { skip: 0, count: 1 });
        let all =
            Stall { site, launches: Pick::ALL, ctas: Pick::ALL, warps: 4, visits, ns: 40_000 };
        let outlasts = |stall, ctas| may_outlast_a_fuse(&[stall], &[], ctas);
        assert!(!outlasts(all.clone(), 132) && outlasts(all.clone(), 500));
        assert!(!outlasts(Stall { ctas: Pick::ODD, ..all.clone() }, 500));
        assert!(outlasts(Stall { warps: 0xf, ..all.clone() }, 132));
        let outlasts_minimal = |ns| {
            may_outlast_a_fuse(&[Stall { ns, ..all.clone() }], std::slice::from_ref(&all), 4096)
        };
        assert_eq!([10_000, 40_000, 80_000].map(outlasts_minimal), [false, false, true]);
    }

    #[test]
    fn floats_are_replaced_first_and_indexes_last() {
        let letters = |words: &[u32]| letters_of(bytemuck::cast_slice(words), 5);
        assert_eq!(&letters(&[0.0, 0.003, -81.5].map(f32::to_bits)), b"ggggp");
        assert_eq!(&letters(&[17, 0, 90_000]), b"zzppp");
        assert_eq!(&letters(&[0x3c20_0000, 0x7f12, 0x3c40_0000, 0x7f12]), b"zzppp");
        assert_eq!(&letters(&[0; 8]), b"zzzzz");
    }
}
