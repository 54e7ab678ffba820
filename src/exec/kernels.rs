//! The kernels that a command has launched in any of its runs, and how far each was tested.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use regex::Regex;
use sha2::{Digest, Sha256};

use super::wire::Introduction;
use crate::case::{ProgramKernel, demangled};
use crate::ptx::abi::SiteId;
use crate::ptx::{Density, SiteInfo, Table};
use crate::search::program::Kernel;

/// One build of a kernel.
pub struct Known {
    pub kernel: Arc<Kernel>,
    pub stored: ProgramKernel,
    /// The sites of each of its functions.
    pub functions: Arc<[Vec<SiteInfo>]>,
    /// Why it gets no stalls.
    pub obstacle: Option<String>,
    pub has_fewer_sites: bool,
    /// `--kernel` matches it.
    pub is_wanted: bool,
    /// It can record its waits.
    pub is_traced: bool,
    /// The most that a launch has had.
    pub ctas: u32,
    pub threads: u32,
    pub launches: u64,
    /// Those in which a stall is known to have fired.
    pub stalled_launches: u64,
    /// Indexes into the kernel's sites.
    pub stalled_sites: BTreeSet<usize>,
    /// Its stalls have made a finding, or another kernel's finding is being replayed.
    pub is_left_out: bool,
}

pub struct Kernels {
    pub all: Vec<Known>,
    by_build: HashMap<Vec<u8>, usize>,
    wanted: Option<Regex>,
}

impl Kernels {
    pub fn new(wanted: Option<Regex>) -> Kernels {
        Kernels { all: Vec::new(), by_build: HashMap::new(), wanted }
    }

    /// Returns its index, and the base of each function's site numbers in this process.
    pub fn meet(&mut self, met: &Introduction) -> (usize, Vec<Option<SiteId>>) {
        let mut build = Sha256::new_with_prefix(&met.symbol).chain_update(met.error.to_le_bytes());
        met.tables.iter().for_each(|table| build.update(Table::without_head(table)));
        let index = *self.by_build.entry(build.finalize().to_vec()).or_insert(self.all.len());
        if index == self.all.len() {
            self.all.push(Known::new(met, self.wanted.as_ref()));
        }
        let volume = |sides: [u32; 3]| sides.into_iter().fold(1, u32::saturating_mul);
        self.all[index].has_had(volume(met.grid), volume(met.block));
        (index, met.tables.iter().map(|table| Table::base(table)).collect())
    }

    pub fn any_to_stall(&self) -> bool {
        self.all.iter().any(|known| known.obstacle.is_none() && !known.is_left_out)
    }

    pub fn of(&mut self, kernel: &Arc<Kernel>) -> Option<&mut Known> {
        self.all.iter_mut().find(|known| Arc::ptr_eq(&known.kernel, kernel))
    }
}

impl Known {
    fn new(met: &Introduction, wanted: Option<&Regex>) -> Known {
        let Introduction { symbol, grid, block, error, .. } = met;
        let tables: Result<Vec<Table>, _> =
            met.tables.iter().map(|table| Table::decode(table)).collect();
        let (tables, unreadable) = match tables {
            Ok(tables) if *error == 0 => (tables, None),
            Ok(_) => (
                Vec::new(),
                Some(format!(
                    "the driver would not describe it (error {error}); that takes driver 545 or newer"
                )),
            ),
            Err(error) => (Vec::new(), Some(error.to_string())),
        };
        let has_fewer_sites = tables.iter().any(|table| table.density != Density::Full);
        let is_traced = tables.first().is_some_and(|table| table.is_traced);
        let functions: Arc<[Vec<SiteInfo>]> = tables.into_iter().map(|table| table.sites).collect();
        let stallable = functions.iter().flatten().filter(|info| info.copies > 0);
        let sites: Vec<_> = stallable.map(|info| info.site.clone()).collect();
        let mut code = Sha256::new();
        for site in &sites {
            code.update(&site.opcode);
            site.as_compiled().frames.iter().for_each(|frame| code.update(&frame.text));
        }
        let is_wanted =
            wanted.is_none_or(|name| name.is_match(symbol) || name.is_match(&demangled(symbol)));
        let obstacle = if functions.is_empty() {
            Some("it was not rewritten: it is a library's, or was not built with `stressd nvcc`")
        } else if !is_wanted {
            Some("--kernel does not match it")
        } else if sites.is_empty() && has_fewer_sites {
            Some("stalls would cost it occupancy or serialise its wgmma")
        } else {
            sites.is_empty().then_some("it has no instruction that could race")
        };
        let code = hex::encode(&code.finalize()[..8]);
        Known {
            kernel: Kernel { symbol: symbol.clone(), sites }.into(),
            stored: ProgramKernel {
                symbol: symbol.clone(),
                code,
                grid: *grid,
                block: *block,
                stalls_inside_a_line: false,
            },
            functions,
            obstacle: unreadable.or(obstacle.map(Into::into)),
            has_fewer_sites,
            is_wanted,
            is_traced,
            ctas: 0,
            threads: 0,
            launches: 0,
            stalled_launches: 0,
            stalled_sites: BTreeSet::new(),
            is_left_out: false,
        }
    }

    pub fn has_had(&mut self, ctas: u32, threads: u32) {
        (self.ctas, self.threads) = (self.ctas.max(ctas), self.threads.max(threads));
    }
}
