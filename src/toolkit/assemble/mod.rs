//! Rewrites PTX and assembles it without changing a kernel's nature: each rewritten kernel keeps
//! the original's occupancy and brings no new serialisation of wgmma, or else it gets fewer sites.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;

use super::usage::{ModuleUsage, Usage};
use crate::abi::table::Density;
use crate::rewrite::SourceFile;
use crate::rewrite::ptx::{self, Options, RegisterLimit, Rewritten, Tracing};

/// What a register limit may add to a kernel's spills before fewer sites are the smaller change.
const TOLERATED_SPILL_BYTES: u32 = 64;
/// Finding the function that ptxas fails on takes several runs, so this is not done without end.
const MAX_REFUSALS: u32 = 12;
/// A kernel gets a note if its code grows by this factor and also by this many instructions, which
/// is 64 KiB. A fuse is some hundred of them, so a small kernel often grows by the factor alone.
const NOTABLE_GROWTH: (u64, u64) = (3, 4096);
const MAX_NAMED_IN_A_NOTE: usize = 3;

#[derive(Clone)]
pub struct Assembled {
    pub ptx: PathBuf,
    pub cubin: PathBuf,
    /// What `ptxas -v` printed.
    pub log: String,
}

impl Assembled {
    fn usage(&self) -> ModuleUsage {
        ModuleUsage::of(&self.cubin, &self.log)
    }
}

pub struct Instrumented {
    pub rewritten: Rewritten,
    pub assembled: Assembled,
    /// Why it has fewer sites than it could.
    pub note: Option<String>,
    attempts: Attempts,
}

impl Instrumented {
    /// The symbols of the module's entries.
    pub fn kernels(&self) -> BTreeSet<String> {
        let entries = self.attempts.iter().filter(|(_, attempt)| attempt.before.is_entry);
        entries.map(|(name, _)| name.clone()).collect()
    }

    /// No function had to be left as it was.
    pub fn is_all_fused(&self) -> bool {
        self.attempts.values().all(|attempt| attempt.density != Density::Untouched)
    }

    /// Whether this build, with sites at synchronisation only, is worth having beside `full`. It
    /// must have fewer sites, and no function may fare worse in it.
    pub fn adds_to(&self, full: &Instrumented) -> bool {
        let fares_as_well = |(own, full): (&Attempt, &Attempt)| {
            own.density <= full.density.max(Density::SyncOnly) && (full.spills || !own.spills)
        };
        places(&self.rewritten) < places(&full.rewritten)
            && self.attempts.values().zip(full.attempts.values()).all(fares_as_well)
    }
}

/// Where a warp can be stalled.
fn places(rewritten: &Rewritten) -> u32 {
    rewritten.sites.iter().map(|site| site.copies).sum()
}

/// The most registers at which as many CTAs fit on an SM as at `registers`. An SM has four files
/// of 16,384, given to warps in steps of 8 a thread. With no block size known, every warp counts.
fn same_occupancy(registers: u32, threads: Option<u32>, warps_per_sm: u32) -> u32 {
    let ctas = |registers: u32| {
        let warps = 4 * (16_384 / (32 * registers.max(1).next_multiple_of(8)));
        warps.min(warps_per_sm) / threads.map_or(1, |threads| threads.div_ceil(32).max(1))
    };
    (registers..=255).take_while(|&more| ctas(more) == ctas(registers)).last().unwrap_or(registers)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Change {
    Serialises,
    Crowds,
    Spills,
    Refused,
}

/// How one function is being rewritten. All of a module's move on together, one step for each run
/// of ptxas, so that the runs do not grow with their number.
#[derive(Clone)]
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
    /// When it was last assembled.
    spills: bool,
    instructions: u64,
}

impl Attempt {
    /// Returns whether it must be assembled again.
    fn judge(&mut self, after: Usage) -> bool {
        let spills = after.spill_bytes > self.before.spill_bytes + TOLERATED_SPILL_BYTES;
        (self.spills, self.instructions) = (spills, after.instructions);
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
            Density::Full => return self.note_of_growth(name),
            Density::SyncOnly => "sites at synchronisation only, and none at loads and stores",
            Density::FusesOnly => {
                "fuses (timeouts on its waits) only, and no sites at which to stall"
            }
            Density::Untouched => {
                "no sites at which to stall, and no fuses (timeouts on its waits)"
            }
        };
        let change = match self.cause? {
            Change::Serialises => "ptxas would serialise wgmma",
            Change::Crowds => "fewer CTAs would fit on an SM",
            Change::Refused => "ptxas would fail",
            Change::Spills => "it would spill registers",
        };
        Some(format!("`{name}` has {kept}: with more, {change}"))
    }

    fn note_of_growth(&self, name: &str) -> Option<String> {
        let (before, after) = (self.before.instructions, self.instructions);
        let (factor, added) = NOTABLE_GROWTH;
        (after >= (before * factor).max(before + added)).then(|| {
            format!(
                "`{name}` grows from {before} to {after} instructions, so it may be slower than \
                 the original even with no stall"
            )
        })
    }
}

type Attempts = BTreeMap<String, Attempt>;

fn first_attempts(before: &ModuleUsage, rewritten: &Rewritten, density: Density) -> Attempts {
    let attempt = |(name, &usage): (&String, &Usage)| {
        let threads = rewritten.threads.get(name).copied();
        let most_registers = same_occupancy(usage.registers, threads, before.warps_per_sm);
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
            density,
            cause: None,
            may_spill: false,
            spills: false,
            instructions: usage.instructions,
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

/// ptxas does not say which function it failed on, so this halves those that are rewritten. `None`
/// if it also fails with none.
fn first_refused(attempts: &Attempts, assembles: &dyn Fn(&Attempts) -> bool) -> Option<String> {
    let rewritten = attempts.iter().filter(|(_, it)| it.density != Density::Untouched);
    let names: Vec<&String> = rewritten.map(|(name, _)| name).collect();
    let counts: Vec<usize> = (0..names.len()).collect();
    let refused_from = counts.partition_point(|&count| {
        let mut fewer = attempts.clone();
        for name in &names[count..] {
            fewer.entry((*name).clone()).and_modify(|it| it.density = Density::Untouched);
        }
        assembles(&fewer)
    });
    Some(names[refused_from.checked_sub(1)?].clone())
}

fn note(attempts: &Attempts) -> Option<String> {
    let mut notes: Vec<String> = attempts.iter().filter_map(|(name, it)| it.note(name)).collect();
    if notes.len() > MAX_NAMED_IN_A_NOTE {
        let more = notes.drain(MAX_NAMED_IN_A_NOTE..).count();
        notes.push(format!("{more} more kernels have fewer sites, spill registers or grow"));
    }
    (!notes.is_empty()).then(|| notes.join("; "))
}

/// `assemble` is given the original first.
pub fn instrument(
    original: &str,
    tracing: Tracing,
    source: &dyn Fn(&str) -> SourceFile,
    assemble: &dyn Fn(&str) -> Result<Assembled>,
) -> Result<Instrumented> {
    instrument_up_to(Density::Full, original, tracing, source, assemble)
}

/// With sites at synchronisation only. `None` if it has no others, which takes no run of ptxas to
/// tell, or if it cannot be made.
pub fn instrument_sync(
    original: &str,
    tracing: Tracing,
    source: &dyn Fn(&str) -> SourceFile,
    assemble: &dyn Fn(&str) -> Result<Assembled>,
) -> Option<Instrumented> {
    let places_at = |density: Density| {
        let (density, max_registers) = (&|_: &str| density, &BTreeMap::new());
        let options = Options { tracing, density, max_registers, source };
        ptx::rewrite(original, &options).ok().as_ref().map(places)
    };
    (places_at(Density::SyncOnly)? < places_at(Density::Full)?)
        .then(|| instrument_up_to(Density::SyncOnly, original, tracing, source, assemble).ok())?
}

fn instrument_up_to(
    densest: Density,
    original: &str,
    tracing: Tracing,
    source: &dyn Fn(&str) -> SourceFile,
    assemble: &dyn Fn(&str) -> Result<Assembled>,
) -> Result<Instrumented> {
    let rewrite = |attempts: &Attempts, calls: &_| {
        let densities = densities(attempts, calls);
        let density = &|name: &str| densities.get(name).copied().unwrap_or(densest);
        let limited =
            attempts.iter().filter(|(_, it)| it.limited && it.density != Density::Untouched);
        let max_registers =
            &limited.filter_map(|(name, it)| Some((name.clone(), it.limit?))).collect();
        ptx::rewrite(original, &Options { tracing, density, max_registers, source })
    };
    let mut rewritten = rewrite(&Attempts::new(), &BTreeMap::new())?;
    let mut attempts = first_attempts(&assemble(original)?.usage(), &rewritten, densest);
    let mut refusals = 0;
    loop {
        let assembled = match assemble(&rewritten.ptx) {
            Ok(assembled) => assembled,
            Err(error) if refusals == MAX_REFUSALS => {
                return Err(error);
            }
            Err(error) => {
                refusals += 1;
                if !drop_local_limits(&mut attempts) {
                    let assembles = |fewer: &Attempts| {
                        rewrite(fewer, &rewritten.calls).is_ok_and(|it| assemble(&it.ptx).is_ok())
                    };
                    let name = first_refused(&attempts, &assembles).ok_or(error)?;
                    attempts.entry(name).and_modify(|it| it.thin_out(Change::Refused));
                }
                rewritten = rewrite(&attempts, &rewritten.calls)?;
                continue;
            }
        };
        let mut again = false;
        for (name, after) in assembled.usage().functions {
            again |= attempts.get_mut(&name).is_some_and(|attempt| attempt.judge(after));
        }
        let note = note(&attempts);
        if !again {
            return Ok(Instrumented { rewritten, assembled, note, attempts });
        }
        rewritten = rewrite(&attempts, &rewritten.calls)?;
    }
}
