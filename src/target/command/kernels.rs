//! The kernels that a command has launched in any of its runs, and how far each was tested.

use std::collections::{BTreeSet, HashMap};
use std::ops::AddAssign;
use std::sync::Arc;

use regex::Regex;
use sha2::{Digest, Sha256};

use crate::abi::table::{Density, LeftAlone, SiteInfo, Table};
use crate::abi::wire::Introduction;
use crate::abi::{SiteId, sanitizer};
use crate::case::{ProgramKernel, Site, is_wanted};
use crate::search::Learner;
use crate::search::program::Kernel;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    NotRewritten,
    NotWanted,
    /// Any site would change how it runs.
    NoRoomForSites,
    NothingToRace,
    /// It is a closed kernel, and no run has shown its sites yet.
    NotSurveyed,
    LeftAlone(LeftAlone),
    /// The command fails with its sites alone, so it runs untouched.
    FailsWithSites,
    /// What went wrong when its table was read, or its plans uploaded.
    Driver(String),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Launches {
    pub all: u64,
    /// Those in which a stall is known to have fired.
    pub stalled: u64,
}

impl AddAssign for Launches {
    fn add_assign(&mut self, more: Launches) {
        (self.all, self.stalled) = (self.all + more.all, self.stalled + more.stalled);
    }
}

/// One build of a kernel.
pub struct Known {
    pub kernel: Arc<Kernel>,
    pub stored: ProgramKernel,
    /// The sites of each of its functions.
    pub functions: Arc<[Vec<SiteInfo>]>,
    /// Why it gets no stalls.
    pub obstacle: Option<Obstacle>,
    pub has_fewer_sites: bool,
    pub is_machine_code: bool,
    /// It is stalled through the Sanitizer API.
    pub is_closed: bool,
    /// `--kernel` matches it.
    pub is_wanted: bool,
    /// It can record its waits.
    pub is_traced: bool,
    /// The most that a launch has had.
    pub ctas: u32,
    pub threads: u32,
    pub launches: Launches,
    /// Those of the search's runs, without controls and minimising.
    pub searched: Launches,
    pub learner: Learner,
    /// Indexes into the kernel's sites.
    pub stalled_sites: BTreeSet<usize>,
    /// Its finding cannot be steered around, or another kernel's finding is being replayed.
    pub is_left_out: bool,
}

#[derive(Default)]
pub struct Kernels {
    pub all: Vec<Known>,
    by_build: HashMap<Vec<u8>, usize>,
    pub wanted: Option<Regex>,
    /// By symbol, the nanoseconds of some launches.
    pub times: HashMap<String, Vec<u64>>,
    /// The sites at which a stall brings on a finding, in whichever build has them.
    avoided: Vec<Arc<Site>>,
    /// The symbols of the kernels that get no stalls.
    left_out: BTreeSet<String>,
    /// By symbol, a table of the sites that a closed kernel's first survey has shown.
    surveyed: HashMap<String, Vec<u8>>,
}

impl Kernels {
    pub fn new(wanted: Option<Regex>) -> Kernels {
        Kernels { wanted, ..Kernels::default() }
    }

    /// Likewise for one that is reached through the Sanitizer API. It has no table, and gets that of its survey.
    pub fn meet_closed(&mut self, met: &mut Introduction) -> (usize, Vec<Option<SiteId>>) {
        let table = self.surveyed.get(&met.symbol).cloned();
        met.tables = vec![table.unwrap_or_else(|| table_of(Vec::new()))];
        let (index, bases) = self.meet(met);
        let known = &mut self.all[index];
        known.is_closed = true;
        if known.obstacle == Some(Obstacle::NothingToRace) {
            known.obstacle = Some(Obstacle::NotSurveyed);
        }
        (index, bases)
    }

    /// The first is kept, since other sites would make it another build, of which nothing has been learnt.
    pub fn note_survey(&mut self, symbol: &str, survey: &[u8]) {
        if !self.surveyed.contains_key(symbol) && survey.iter().any(|&mark| mark != 0) {
            self.surveyed.insert(symbol.into(), table_of(sanitizer::sites_of(symbol, survey)));
        }
    }

    /// Returns its index, and the base of each function's site numbers in this process.
    pub fn meet(&mut self, met: &Introduction) -> (usize, Vec<Option<SiteId>>) {
        let mut build = Sha256::new_with_prefix(&met.symbol).chain_update(met.error.to_le_bytes());
        met.tables.iter().for_each(|table| build.update(Table::without_head(table)));
        let index = *self.by_build.entry(build.finalize().to_vec()).or_insert(self.all.len());
        if index == self.all.len() {
            let mut known = Known::new(met, self.wanted.as_ref());
            self.avoided.iter().for_each(|site| known.avoid(site));
            known.is_left_out = self.left_out.contains(&met.symbol);
            self.all.push(known);
        }
        let volume = |sides: [u32; 3]| sides.into_iter().fold(1, u32::saturating_mul);
        self.all[index].has_had(volume(met.grid), volume(met.block));
        (index, met.tables.iter().map(|table| Table::base(table)).collect())
    }

    pub fn any_to_stall(&self) -> bool {
        // A closed kernel that has just been surveyed has not been met with its sites.
        let is_about_to = |known: &Known| {
            let has_sites = |other: &Known| {
                other.kernel.symbol == known.kernel.symbol && other.obstacle.is_none()
            };
            known.obstacle == Some(Obstacle::NotSurveyed)
                && self.surveyed.contains_key(&known.kernel.symbol)
                && !self.all.iter().any(has_sites)
        };
        self.all.iter().any(|known| known.can_stall() || is_about_to(known))
    }

    pub fn any_to_stall_with_no_finding(&self) -> bool {
        self.all.iter().any(|known| known.can_stall() && known.learner.avoided.is_empty())
    }

    pub fn avoid(&mut self, site: &Arc<Site>) {
        self.avoided.retain(|known| known != site);
        self.all.iter_mut().for_each(|known| known.avoid(site));
        self.avoided.push(site.clone());
    }

    /// In whichever build it comes.
    pub fn leave_out(&mut self, symbol: &str) {
        self.named(symbol).for_each(|known| known.is_left_out = true);
        self.left_out.insert(symbol.into());
    }

    /// Every build that has been met of the kernel with this symbol.
    pub fn named<'a>(&'a mut self, symbol: &'a str) -> impl Iterator<Item = &'a mut Known> {
        self.all.iter_mut().filter(move |known| known.kernel.symbol == symbol)
    }

    pub fn of(&self, kernel: &Arc<Kernel>) -> Option<&Known> {
        self.all.iter().find(|known| Arc::ptr_eq(&known.kernel, kernel))
    }
}

fn table_of(sites: Vec<Site>) -> Vec<u8> {
    let info =
        |site: Site| SiteInfo { site: site.into(), copies: 1, fuse: None, has_parity: false };
    let sites = sites.into_iter().map(info).collect();
    Table::new(sites, Density::Full, false).encode(true, &BTreeSet::new())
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
        let is_machine_code = tables.first().is_some_and(|table| table.is_machine_code);
        // Such a kernel has a table, and none of the code that would count its launches.
        let left_alone = tables.first().and_then(|table| table.left_alone);
        let tables = tables.into_iter().filter(|_| left_alone.is_none());
        let functions: Arc<[Vec<SiteInfo>]> = tables.map(|table| table.sites_in(symbol)).collect();
        let stallable = functions.iter().flatten().filter(|info| info.copies > 0);
        let sites: Vec<_> = stallable.map(|info| info.site.clone()).collect();
        let is_wanted = is_wanted(wanted, symbol);
        let obstacle = if !is_wanted {
            Some(Obstacle::NotWanted)
        } else if functions.is_empty() {
            Some(left_alone.map_or(Obstacle::NotRewritten, Obstacle::LeftAlone))
        } else if sites.is_empty() && has_fewer_sites {
            Some(Obstacle::NoRoomForSites)
        } else {
            sites.is_empty().then_some(Obstacle::NothingToRace)
        };
        let kernel = Kernel { symbol: symbol.clone(), sites };
        let code = kernel.code();
        Known {
            kernel: kernel.into(),
            stored: ProgramKernel {
                symbol: symbol.clone(),
                code,
                grid: *grid,
                block: *block,
                stalls_inside_a_line: false,
            },
            functions,
            obstacle: unreadable.map(Obstacle::Driver).or(obstacle),
            has_fewer_sites,
            is_machine_code,
            is_closed: false,
            is_wanted,
            is_traced,
            ctas: 0,
            threads: 0,
            launches: Launches::default(),
            searched: Launches::default(),
            learner: Learner::default(),
            stalled_sites: BTreeSet::new(),
            is_left_out: false,
        }
    }

    /// With the other sites of its line, which other builds and other instances of a template share.
    fn avoid(&mut self, site: &Site) {
        let is_there =
            |other: &Site| other == site || !site.frames.is_empty() && other.frames == site.frames;
        let sites = self.kernel.sites.iter().enumerate();
        self.learner.avoided.extend(sites.filter(|(_, other)| is_there(other)).map(|(at, _)| at));
    }

    pub fn pairs_left(&self) -> usize {
        let warps =
            if self.can_stall() && self.searched.all > 0 { self.threads.div_ceil(32) } else { 0 };
        self.learner.open(self.kernel.sites.len(), warps.min(32))
    }

    fn can_stall(&self) -> bool {
        let has_a_site = self.learner.avoided.len() < self.kernel.sites.len();
        self.obstacle.is_none() && !self.is_left_out && has_a_site
    }

    pub fn has_had(&mut self, ctas: u32, threads: u32) {
        (self.ctas, self.threads) = (self.ctas.max(ctas), self.threads.max(threads));
    }
}
