//! Rewrites PTX and assembles it without changing the kernel's nature: the rewritten kernel keeps
//! the original's occupancy and brings no new serialisation of wgmma, or else it gets fewer sites.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use regex::Regex;

use crate::ptx::{self, Delivery, Density, Options, Rewritten, SourceFile};

/// What a register limit may add to a kernel's spills before fewer sites are the smaller change.
const TOLERATED_SPILL_BYTES: u32 = 64;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Resources {
    registers: u32,
    spill_bytes: u32,
}

fn resources(log: &str) -> BTreeMap<String, Resources> {
    static ENTRY: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(
            r"(?s)entry function '([^']+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers",
        )
        .expect("a valid pattern")
    });
    let entries = ENTRY.captures_iter(log).map(|found| found.extract().1);
    entries
        .filter_map(|[name, spills, registers]| {
            Some((
                name.into(),
                Resources { registers: registers.parse().ok()?, spill_bytes: spills.parse().ok()? },
            ))
        })
        .collect()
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

/// How the rewritten kernel's nature differs from the original's, if it does.
fn difference(original: &str, rewritten: &str, limits: &BTreeMap<String, u32>) -> Option<String> {
    let notices = |log: &str| log.matches("Potential Performance Loss").count();
    if notices(rewritten) > notices(original) {
        return Some("ptxas would serialise wgmma".into());
    }
    let before = resources(original);
    resources(rewritten).into_iter().find_map(|(entry, after)| {
        if after.registers > *limits.get(&entry)? {
            Some(format!("fewer CTAs of `{entry}` would fit on an SM"))
        } else if after.spill_bytes > before.get(&entry)?.spill_bytes + TOLERATED_SPILL_BYTES {
            Some(format!("`{entry}` would spill registers"))
        } else {
            None
        }
    })
}

pub fn instrument(
    original: &str,
    delivery: Delivery,
    source: &dyn Fn(&str) -> SourceFile,
    assemble: &dyn Fn(&str) -> Result<Assembled>,
) -> Result<Instrumented> {
    let rewrite = |density, max_registers: &_| {
        ptx::rewrite(original, &Options { delivery, density: &|_| density, max_registers, source })
    };
    let threads = rewrite(Density::FusesOnly, &BTreeMap::new())?.threads;
    let before = assemble(original)?.log;
    let limits: BTreeMap<String, u32> = (resources(&before).into_iter())
        .map(|(entry, used)| {
            (entry.clone(), same_occupancy(used.registers, threads.get(&entry).copied()))
        })
        .collect();
    let mut changed = None;
    for (density, kept) in [
        (Density::Full, "every site"),
        (Density::SyncOnly, "sites at synchronisation only, and none at loads and stores"),
        (Density::FusesOnly, "fuses only, and no sites"),
    ] {
        let note = changed.as_ref().map(|change| format!("it has {kept}: with more, {change}"));
        for max_registers in [&BTreeMap::new(), &limits] {
            let rewritten = rewrite(density, max_registers)?;
            let assembled = assemble(&rewritten.ptx)?;
            changed = difference(&before, &assembled.log, &limits);
            if changed.is_none() {
                return Ok(Instrumented { rewritten, assembled, note });
            }
        }
    }
    bail!("it cannot be rewritten: even with fuses alone, {}", changed.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PTX: &str = ".version 8.0\n.target sm_90a\n.address_size 64\n.entry k() .maxntid 256, 1, 1\n{\n\
                       ld.shared.u32 %r1, [%r2];\nbar.sync 0;\nret;\n}\n";

    /// `ptxas` is played by a function from the number of sites, and a limit's presence, to its log.
    fn instrument_with(
        ptxas: impl Fn(usize, bool) -> (u32, u32, &'static str),
    ) -> Result<Instrumented> {
        let assemble = |ptx: &str| {
            let (registers, spills, notice) =
                ptxas(ptx.matches("stressd: site").count(), ptx.contains(".maxnreg 64"));
            let log = format!(
                "{notice}\nptxas info    : Compiling entry function 'k' for 'sm_90a'\n    0 bytes stack frame, \
                 {spills} bytes spill stores, 0 bytes spill loads\nptxas info    : Used {registers} registers"
            );
            Ok(Assembled { ptx: PathBuf::new(), cubin: PathBuf::new(), log })
        };
        instrument(
            PTX,
            Delivery::Ring,
            &|name| SourceFile { name: name.into(), text: None, library: false },
            &assemble,
        )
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
    fn a_register_limit_keeps_occupancy_and_all_sites() {
        let kept =
            instrument_with(|sites, limited| (if sites == 0 || limited { 62 } else { 70 }, 0, ""))
                .unwrap();
        assert_eq!((kept.rewritten.sites.len(), kept.note), (2, None));
        assert!(kept.rewritten.ptx.contains(".maxnreg 64"));
    }

    #[test]
    fn sites_are_dropped_with_a_note_when_they_would_serialise_wgmma() {
        let notice = |sites| if sites > 1 { "Potential Performance Loss: wgmma" } else { "" };
        let kept = instrument_with(|sites, _| (62, 0, notice(sites))).unwrap();
        assert_eq!(kept.rewritten.sites.len(), 1);
        assert!(kept.note.unwrap().ends_with("with more, ptxas would serialise wgmma"));
    }

    #[test]
    fn sites_are_dropped_when_a_limit_would_spill_much() {
        let kept = instrument_with(|sites, limited| match (sites, limited) {
            (0, _) => (62, 0, ""),
            (_, true) => (64, 400, ""),
            (_, false) => (80, 0, ""),
        });
        assert!(kept.unwrap().note.unwrap().starts_with("it has fuses only"));
    }
}
