//! The device code of a reproducer, and how it gets to the GPU.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use anyhow::ensure;
use regex::{Captures, Regex};
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{PtxFallback, Repro, source, stalls};
use crate::abi::SiteId;
use crate::abi::table::{NumberedFunction, VERSION, ring_symbol, table_symbol};
use crate::recipe::KernelSource;
use crate::report::render::{comment, printable_lines};
use crate::workload::Sources;

/// The macro of `kernels/ptx.cuh` that every wait goes through. The template defines it anew.
const WAIT: &str = "SPIN_UNTIL";
const MAX_FOLDED_CHARS: usize = 130;

#[derive(Serialize)]
pub struct ReproKernel {
    pub build: ReproBuild,
    defines: BTreeMap<String, i64>,
    /// What it uses of its headers.
    helpers: String,
    text: String,
    /// Whether it has a wait that the reproducer bounds.
    waits: bool,
    counting_launches: BTreeSet<String>,
    /// Ends the raw string of [`ReproBuild::Nvrtc`]. As a digest of that string, it is not within it.
    delimiter: String,
    /// The stalls of [`ReproBuild::Ptx`], in words.
    stalls: Vec<String>,
    slots: Option<Slots>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ReproBuild {
    /// The text is stressd's own, and part of the program.
    Nvcc,
    /// The text was edited, and may have come from anywhere with a finding. nvcc would run what it
    /// holds for the host, so it stays a string and is compiled for the GPU alone.
    Nvrtc,
    /// The text is only shown; `repro.ptx` runs.
    Ptx,
}

#[derive(Serialize)]
struct Slots {
    count: usize,
    words: usize,
    /// The words that are not zero: first index, step, count and value.
    runs: Vec<[usize; 4]>,
    /// The symbol of each table, the base of its site numbers, and the symbol of its ring or nothing.
    tables: Vec<(String, SiteId, Option<String>)>,
    table_version: u32,
    /// As far as the program fills it in.
    head_bytes: usize,
}

impl ReproKernel {
    pub fn of(repro: &Repro, source: &KernelSource) -> anyhow::Result<ReproKernel> {
        let built_in = Sources::default();
        let edited = repro.sources.files().any(|(name, text)| built_in.get(name) != Some(text));
        // A closed kernel's stall goes by its offset, so its code must be the very code that the worker had.
        let is_closed = repro.case.plan.closed_kernel().is_some();
        let build = match repro.ptx {
            Some(_) => ReproBuild::Ptx,
            None if edited || is_closed => ReproBuild::Nvrtc,
            None => ReproBuild::Nvcc,
        };
        let (lines, mut items) = source::read(repro.sources, &source.file, &source.defines)?;
        let mut case = repro.case.clone();
        // The Sanitizer API puts those in.
        case.plan.stalls.retain(|stall| !stall.site.is_closed);
        let mut described = Vec::new();
        if build == ReproBuild::Ptx {
            described = case.plan.stalls.drain(..).map(|stall| stall.to_string()).collect();
        } else if !is_closed {
            items.retain(|item| item.declares() != [WAIT]);
        }
        let original = repro.sources.get(&source.file).unwrap_or_default();
        let stalled = stalls::insert(original, &lines, &case, repro.recipe)?;
        let helpers = source::used(&items, source::names(&stalled.text));
        let names = source::names(&format!("{helpers}{}", stalled.text));
        let [helpers, text] = [helpers, stalled.text].map(|text| match build {
            // An `#endif` would end the `#if 0` around it.
            ReproBuild::Ptx if edited => {
                text.lines().map(|line| format!("// {}\n", comment(line))).collect()
            }
            ReproBuild::Nvcc => {
                // Its own helpers follow each other as closely as those from headers do.
                without_needless_braces(
                    &printable_lines(&text).replace("\n\n__device__", "\n__device__"),
                )
            }
            _ => printable_lines(&text),
        });
        let mut defines = source.defines.clone();
        defines.retain(|name, _| names.contains(name));
        Ok(ReproKernel {
            build,
            defines,
            waits: build != ReproBuild::Ptx && !is_closed && names.contains(WAIT),
            counting_launches: stalled.counting_launches,
            delimiter: hex::encode(&Sha256::digest(format!("{helpers}{text}"))[..8]),
            stalls: described,
            slots: repro.ptx.map(slots).transpose()?,
            helpers,
            text,
        })
    }
}

/// An `if` or `for` around one short statement becomes one line: a short reproducer gets read.
fn without_needless_braces(text: &str) -> String {
    static BLOCK: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?m)^( *(?:if|for) \([^/\n]*\)) \{\n *([^;\n#]*;)\n *\}$")
            .expect("a valid pattern")
    });
    let folded = BLOCK.replace_all(text, |block: &Captures| {
        let line = format!("{} {}", &block[1], &block[2]);
        if line.len() <= MAX_FOLDED_CHARS { line } else { block[0].into() }
    });
    folded.into_owned()
}

/// A slot has a row of this many words for each CTA, and most rows are alike.
const ROW_WORDS: usize = 8;

fn slots(ptx: &PtxFallback) -> anyhow::Result<Slots> {
    let (all, words) = (ptx.slot.len(), ptx.slot_words);
    ensure!(words >= 4 && all >= words && all.is_multiple_of(words), "the slots are cut short");
    let mut places: BTreeMap<(usize, u32), Vec<usize>> = BTreeMap::new();
    for (index, &value) in ptx.slot.iter().enumerate() {
        // The program fills in the two addresses at the start of each slot.
        if value != 0 && index % words >= 4 {
            places.entry((index % ROW_WORDS, value)).or_default().push(index);
        }
    }
    let mut runs = Vec::new();
    for ((_, value), indexes) in places {
        let mut rest = indexes.as_slice();
        while let [first, others @ ..] = rest {
            let step = others.first().map_or(0, |second| second - first);
            let count = 1 + rest.windows(2).take_while(|pair| pair[1] - pair[0] == step).count();
            runs.push([*first, step, count, value as usize]);
            rest = &rest[count..];
        }
    }
    runs.sort_unstable();
    let table = |NumberedFunction { name, is_entry, site_base }: &NumberedFunction| {
        (table_symbol(name), *site_base, is_entry.then(|| ring_symbol(name)))
    };
    let tables = ptx.functions.iter().map(table).collect();
    Ok(Slots {
        count: all / words,
        words,
        runs,
        tables,
        table_version: VERSION,
        head_bytes: NumberedFunction::FILLED.end,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_block_of_one_statement_is_folded() {
        assert_eq!(without_needless_braces("  if (a) {\n    f(1);\n  }\n"), "  if (a) f(1);\n");
        for kept in [
            "if (a) {\n  f();\n} else {\n  g();\n}\n",
            "if (a) {\n  f(); g();\n}\n",
            "if (a) {\n  __nanosleep(1);  // STALL\n  f();\n}\n",
            "if (a) {  // why (so) {\n  f();\n}\n",
        ] {
            assert_eq!(without_needless_braces(kept), kept);
        }
    }

    #[test]
    fn slots_are_few_runs_that_give_the_same_words() {
        let mut slot = vec![9, 9, 9, 9, 528, 32, 500_000, 6];
        for cta in 0..528 {
            slot.extend(if cta % 2 == 0 { [4, 4, 400, 1 << 16, 0, 0, 0, 0] } else { [0; 8] });
        }
        let runs =
            slots(&PtxFallback { slot_words: slot.len(), slot: slot.clone(), functions: vec![] })
                .unwrap()
                .runs;
        let mut words = vec![0; slot.len()];
        for &[first, step, count, value] in &runs {
            (0..count).for_each(|index| words[first + index * step] = value as u32);
        }
        assert_eq!((runs.len(), &words[4..]), (8, &slot[4..]));
        assert!(slots(&PtxFallback { slot, slot_words: 0, functions: vec![] }).is_err());
    }
}
