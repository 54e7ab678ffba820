//! Rewrites PTX and assembles it without changing a kernel's nature: each rewritten kernel keeps
//! the original's occupancy and brings no new serialisation of wgmma, or else it gets fewer sites.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Result, bail};

use super::usage::{ModuleUsage, Usage};
use crate::ptx::{self, Delivery, Density, Options, RegisterLimit, Rewritten, SourceFile};

/// What a register limit may add to a kernel's spills before fewer sites are the smaller change.
const TOLERATED_SPILL_BYTES: u32 = 64;
const MAX_NAMED_IN_A_NOTE: usize = 3;

#[derive(Clone)]
pub struct Assembled {
    pub ptx: PathBuf,
    pub cubin: PathBuf,
    /// What `ptxas -v` printed.
    pub log: String,
}

pub struct Instrumented {
    pub rewritten: Rewritten,
    pub assembled: Assembled,
    /// Why it has fewer sites than it could.
    pub note: Option<String>,
}

/// The most registers at which as many CTAs fit on an SM as at `registers`. An SM has four files
/// of 16,384, given to warps in steps of 8 a thread. With no block size known, every warp counts.
fn same_occupancy(registers: u32, threads: Option<u32>) -> u32 {
    let ctas = |registers: u32| {
        let warps = 4 * (16_384 / (32 * registers.max(32).next_multiple_of(8)));
        warps / threads.map_or(1, |threads| threads.div_ceil(32).max(1))
    };
    (registers..=255).take_while(|&more| ctas(more) == ctas(registers)).last().unwrap_or(registers)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Change {
    Serialises,
    Crowds,
    Spills,
}

/// How one function is being rewritten. All of a module's move on together, one step for each run
/// of ptxas, so that the runs do not grow with their number.
struct Attempt {
    before: Usage,
    most_registers: u32,
    /// `None` if ptxas takes none.
    limit: Option<RegisterLimit>,
    limited: bool,
    density: Density,
    /// What took its last sites away.
    cause: Option<Change>,
    may_spill: bool,
}

impl Attempt {
    /// Returns whether it must be assembled again.
    fn judge(&mut self, after: Usage) -> bool {
        let spills = after.spill_bytes > self.before.spill_bytes + TOLERATED_SPILL_BYTES;
        match self.density {
            Density::Untouched => return false,
            _ if after.notices > self.before.notices => self.thin_out(Change::Serialises),
            _ if after.registers > self.most_registers => {
                match self.limit.is_some() && !self.limited {
                    true => self.limited = true,
                    false => self.thin_out(Change::Crowds),
                }
            }
            _ if !spills || self.may_spill => return false,
            Density::Full => self.thin_out(Change::Spills),
            // Fewer sites did not help, and a kernel that spills tests more than one with none.
            _ if self.cause == Some(Change::Spills) => {
                (self.density, self.cause, self.may_spill) = (Density::Full, None, true);
            }
            _ => return false,
        }
        true
    }

    fn thin_out(&mut self, cause: Change) {
        self.cause = Some(cause);
        self.density = match self.density {
            Density::Full => Density::SyncOnly,
            Density::SyncOnly => Density::FusesOnly,
            Density::FusesOnly | Density::Untouched => Density::Untouched,
        };
    }

    fn note(&self, name: &str) -> Option<String> {
        let kept = match self.density {
            Density::Full if self.may_spill => {
                return Some(format!("`{name}` spills registers to keep its occupancy"));
            }
            Density::Full => return None,
            Density::SyncOnly => "sites at synchronisation only, and none at loads and stores",
            Density::FusesOnly => "fuses only, and no sites",
            Density::Untouched => "no sites and no fuses",
        };
        let change = match self.cause? {
            Change::Serialises => "ptxas would serialise wgmma",
            Change::Crowds => "fewer CTAs would fit on an SM",
            Change::Spills => "it would spill registers",
        };
        Some(format!("`{name}` has {kept}: with more, {change}"))
    }
}

type Attempts = BTreeMap<String, Attempt>;

fn first_attempts(before: &ModuleUsage, rewritten: &Rewritten) -> Attempts {
    let attempt = |(name, &usage): (&String, &Usage)| {
        let most_registers = same_occupancy(usage.registers, rewritten.threads.get(name).copied());
        let calls = rewritten.calls.get(name).is_some_and(|callees| !callees.is_empty());
        // The linker refuses an entry whose limit is below what a callee uses.
        let limit = match before.relocatable && (calls || !usage.is_entry) {
            true => RegisterLimit::Local(most_registers),
            false => RegisterLimit::WithCallees(most_registers),
        };
        let attempt = Attempt {
            before: usage,
            most_registers,
            limit: Some(limit),
            limited: false,
            density: Density::Full,
            cause: None,
            may_spill: false,
        };
        (name.clone(), attempt)
    };
    before.functions.iter().map(attempt).collect()
}

/// A `.func` that is assembled as part of its callers has no more sites than any of them.
fn densities<'a>(
    attempts: &'a Attempts,
    calls: &'a BTreeMap<String, BTreeSet<String>>,
) -> BTreeMap<&'a str, Density> {
    let mut densities = BTreeMap::new();
    let mut due: Vec<_> = attempts.iter().map(|(name, attempt)| (name, attempt.density)).collect();
    while let Some((name, density)) = due.pop() {
        if density > densities.get(name.as_str()).copied().unwrap_or(Density::Full) {
            densities.insert(name.as_str(), density);
            let callees = calls.get(name).into_iter().flatten();
            due.extend(callees.filter(|it| !attempts.contains_key(*it)).map(|it| (it, density)));
        }
    }
    densities
}

/// ptxas 13 takes none in PTX that is older than 8.8. Returns whether any was in force.
fn drop_local_limits(attempts: &mut Attempts) -> bool {
    let mut dropped = false;
    for attempt in attempts.values_mut() {
        if let Some(RegisterLimit::Local(_)) = attempt.limit {
            attempt.limit = None;
            if std::mem::take(&mut attempt.limited) {
                attempt.thin_out(Change::Crowds);
                dropped = true;
            }
        }
    }
    dropped
}

fn note(attempts: &Attempts) -> Option<String> {
    let mut notes: Vec<String> = attempts.iter().filter_map(|(name, it)| it.note(name)).collect();
    if notes.len() > MAX_NAMED_IN_A_NOTE {
        let more = notes.drain(MAX_NAMED_IN_A_NOTE..).count();
        notes.push(format!("{more} more lost sites or spill"));
    }
    (!notes.is_empty()).then(|| notes.join("; "))
}

/// `assemble` is given the original first.
pub fn instrument(
    original: &str,
    delivery: Delivery,
    source: &dyn Fn(&str) -> SourceFile,
    assemble: &dyn Fn(&str) -> Result<Assembled>,
) -> Result<Instrumented> {
    let rewrite = |attempts: &Attempts, calls: &_| {
        let densities = densities(attempts, calls);
        let density = &|name: &str| densities.get(name).copied().unwrap_or(Density::Full);
        let limited =
            attempts.iter().filter(|(_, it)| it.limited && it.density != Density::Untouched);
        let max_registers =
            &limited.filter_map(|(name, it)| Some((name.clone(), it.limit?))).collect();
        ptx::rewrite(original, &Options { delivery, density, max_registers, source })
    };
    let mut rewritten = rewrite(&Attempts::new(), &BTreeMap::new())?;
    let mut attempts = first_attempts(&ModuleUsage::of(&assemble(original)?), &rewritten);
    loop {
        let assembled = match assemble(&rewritten.ptx) {
            Err(_) if drop_local_limits(&mut attempts) => {
                rewritten = rewrite(&attempts, &rewritten.calls)?;
                continue;
            }
            assembled => assembled?,
        };
        let mut again = false;
        for (name, after) in ModuleUsage::of(&assembled).functions {
            again |= attempts.get_mut(&name).is_some_and(|attempt| attempt.judge(after));
        }
        let note = note(&attempts);
        if !again {
            return Ok(Instrumented { rewritten, assembled, note });
        }
        let gave_up = attempts.values().any(|attempt| attempt.density == Density::Untouched);
        if gave_up && delivery == Delivery::Parameter {
            bail!("it cannot be rewritten: {}", note.unwrap_or_default());
        }
        rewritten = rewrite(&attempts, &rewritten.calls)?;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const BODY: &str = "{\nld.shared.u32 %r1, [%r2];\nbar.sync 0;\nret;\n}\n";
    const SERIALISED: &str = "Potential Performance Loss: wgmma in the function 'k'";

    /// The kernel `easy` takes anything. For `k`, ptxas is played by a function from the number of
    /// its sites, and a limit's presence, to its log. Also returns how often ptxas ran.
    fn instrument_with(
        ptxas: impl Fn(usize, bool) -> (u32, u32, &'static str),
    ) -> (Instrumented, u32) {
        let runs = Cell::new(0);
        let entry = |name, registers, spills| {
            format!(
                "ptxas info    : Compiling entry function '{name}' for 'sm_90a'\n    0 bytes stack frame, \
                 {spills} bytes spill stores, 0 bytes spill loads\nptxas info    : Used {registers} registers\n"
            )
        };
        let assemble = |ptx: &str| {
            runs.set(runs.get() + 1);
            let k = ptx.split_once(".entry k").unwrap().1;
            let (registers, spills, notice) =
                ptxas(k.matches("stressd: site").count(), k.contains(".maxnreg 64"));
            let log =
                format!("{notice}\n{}{}", entry("easy", 20, 0), entry("k", registers, spills));
            Ok(Assembled { ptx: PathBuf::new(), cubin: PathBuf::new(), log })
        };
        let ptx = format!(
            ".version 8.0\n.target sm_90a\n.address_size 64\n.func f()\n{BODY}.entry easy()\n{BODY}\
             .entry k() .maxntid 256, 1, 1\n{}",
            BODY.replace("ret;", "call f; ret;")
        );
        let source = |name: &str| SourceFile { name: name.into(), text: None, library: false };
        (instrument(&ptx, Delivery::Ring, &source, &assemble).unwrap(), runs.get())
    }

    /// Of `easy`, `k` and the function that `k` calls.
    fn sites(kept: &Instrumented) -> [usize; 3] {
        let sites = || kept.rewritten.sites.iter();
        ["easy", "k", "f"].map(|name| sites().filter(|it| it.site.function == name).count())
    }

    #[test]
    fn occupancy_has_steps_that_depend_on_the_block() {
        assert_eq!(same_occupancy(20, Some(256)), 32);
        assert_eq!(same_occupancy(90, Some(256)), 128);
        assert_eq!(same_occupancy(90, None), 96);
        assert_eq!(same_occupancy(140, Some(384)), 168);
        assert_eq!(same_occupancy(140, Some(256)), 255);
    }

    #[test]
    fn a_module_that_takes_its_sites_is_assembled_twice() {
        let (kept, runs) = instrument_with(|_, _| (62, 0, ""));
        assert_eq!((sites(&kept), kept.note, runs), ([2, 2, 2], None, 2));
    }

    #[test]
    fn a_register_limit_keeps_occupancy_and_all_sites() {
        let (kept, _) =
            instrument_with(|sites, limited| (if sites == 0 || limited { 62 } else { 70 }, 0, ""));
        assert_eq!((sites(&kept), &kept.note), ([2, 2, 2], &None));
        assert_eq!(kept.rewritten.ptx.matches(".maxnreg").count(), 1);
    }

    #[test]
    fn only_the_kernel_whose_wgmma_would_be_serialised_loses_sites() {
        let (kept, runs) =
            instrument_with(|sites, _| (62, 0, if sites > 1 { SERIALISED } else { "" }));
        assert_eq!((sites(&kept), runs), ([2, 1, 1], 3));
        assert!(kept.note.unwrap().ends_with("with more, ptxas would serialise wgmma"));
    }

    #[test]
    fn a_kernel_that_takes_nothing_is_left_as_it_is() {
        let first = Cell::new(true);
        let (kept, _) = instrument_with(|_, _| (if first.take() { 62 } else { 70 }, 0, ""));
        assert_eq!(sites(&kept), [2, 0, 0]);
        assert!(!kept.rewritten.ptx.split_once(".entry k").unwrap().1.contains("stressd"));
        assert!(kept.note.unwrap().starts_with("`k` has no sites and no fuses"));
    }

    #[test]
    fn sites_are_dropped_for_spills_only_if_that_ends_them() {
        for (spills_from, expected, note) in [(2, 1, "would spill"), (1, 2, "`k` spills")] {
            let (kept, _) = instrument_with(|sites, limited| match (sites, limited) {
                (0, _) => (62, 0, ""),
                (_, true) => (64, if sites >= spills_from { 400 } else { 0 }, ""),
                (_, false) => (80, 0, ""),
            });
            assert_eq!(sites(&kept), [2, expected, expected]);
            assert!(kept.note.unwrap().contains(note));
        }
    }
}
