//! A kernel as one process has it: the plans that it is sent, and the copy of its mailbox.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::kernels::{Known, Launches};
use crate::abi::mailbox::{MAILBOX_BYTES, MailboxReader};
use crate::abi::slot::{Fuses, PLANS, Slot};
use crate::abi::table::SiteInfo;
use crate::abi::track::TRACK_BYTES;
use crate::abi::wire::{self, BANK, LaunchTiming, MAIL_PIECE_BYTES, Orders};
use crate::abi::{SiteId, sanitizer};
use crate::case::Stall;
use crate::search::Cell;
use crate::search::program::{Experiment, KernelPlans, Neighbour};
use crate::trace::Trace;
use crate::verdict::{Hang, StuckWait};

/// Longer than the suspend hint of a CUTLASS wait, so that beats are about this long.
const BEAT: Duration = Duration::from_millis(20);
const FORCE_AFTER_BEATS: u32 = 250;
/// The news that a wait was forced can be so many beats behind its record.
const NEWS_BEATS: u32 = 5;

const FEWEST_SMS: u32 = 16;

pub struct Loaded {
    /// Its index among the known kernels.
    pub known: usize,
    pub gpu: String,
    pub plans: KernelPlans,
    fuses: Fuses,
    sites: HashMap<SiteId, SiteInfo>,
    /// The number of each of the kernel's stall sites. 0 never fires.
    ids: Vec<SiteId>,
    /// The launch that each bank of slots was last planned from.
    banks: [u32; PLANS / BANK as usize],
    pub mailbox: MailboxReader,
    is_rewritten: bool,
    is_closed: bool,
    /// The cells whose stalls have a byte of their own to say that they fired: its index, and the first
    /// launch that has one.
    cells: HashMap<Cell, (usize, u32)>,
    pub samples_times: bool,
    /// The warps that record their waits.
    pub tracks: u32,
    pub timed: Option<Neighbour>,
    pub trace: Option<Trace>,
    /// Nanoseconds, and a co-runner's bytes.
    pub times: Vec<(u64, u64)>,
}

impl Loaded {
    pub fn new(
        index: usize,
        known: &Known,
        bases: &[Option<SiteId>],
        gpu: String,
        plans: KernelPlans,
        force_waits: bool,
    ) -> Loaded {
        let (mut sites, mut ids) = (HashMap::new(), Vec::new());
        for (function, base) in known.functions.iter().zip(bases) {
            for (number, info) in (1..=SiteId::MAX).zip(function) {
                let id =
                    sanitizer::number_of(&info.site).or(base.and_then(|it| it.checked_add(number)));
                sites.extend(id.map(|id| (id, info.clone())));
                ids.extend((info.copies > 0).then_some(id.unwrap_or(0)));
            }
        }
        let force_after_beats = if force_waits { FORCE_AFTER_BEATS } else { u32::MAX };
        let is_rewritten = !known.functions.is_empty() && !known.is_closed;
        Loaded {
            known: index,
            gpu,
            plans,
            fuses: Fuses { beat_ns: BEAT.as_nanos() as u32, force_after_beats },
            sites,
            ids,
            banks: std::array::from_fn(|bank| bank as u32 * BANK),
            mailbox: match is_rewritten {
                true if known.is_machine_code => MailboxReader::of_machine_code(),
                true => MailboxReader::new(MAILBOX_BYTES),
                false if known.is_closed => MailboxReader::of_closed_kernel(),
                false => MailboxReader::new(MAIL_PIECE_BYTES),
            },
            is_rewritten,
            is_closed: known.is_closed,
            cells: HashMap::new(),
            samples_times: false,
            tracks: 0,
            timed: None,
            trace: None,
            times: Vec::new(),
        }
    }

    pub fn is_rewritten(&self) -> bool {
        self.is_rewritten
    }

    /// The answer to its introduction. The last slot is for the launches that get no stalls.
    pub fn orders(&mut self) -> Vec<u32> {
        let KernelPlans { launches, rows, .. } = &self.plans;
        let idle = Slot::new(0, *rows, self.fuses).words();
        let (co_runner, co_runner_warps) = match self.timed {
            None | Some(Neighbour::None) => (wire::CoRunnerKind::NoCoRunner, 0),
            Some(Neighbour::Sms) => (wire::CoRunnerKind::TakesSms, 1),
            Some(Neighbour::Dram(warps)) => (wire::CoRunnerKind::TakesDram, warps),
            Some(Neighbour::L2(warps)) => (wire::CoRunnerKind::TakesL2, warps),
        };
        let timing = match self.timed {
            Some(_) => LaunchTiming::TimedAlone,
            None if self.samples_times => LaunchTiming::TimedInPassing,
            None => LaunchTiming::Untimed,
        };
        let orders = Orders {
            first_launch: launches.start,
            launches: launches.len() as u32,
            slot_bytes: 4 * idle.len() as u32,
            trace_bytes: self.tracks * TRACK_BYTES as u32,
            timing: timing as u32,
            co_runner: co_runner as u32,
            co_runner_warps,
            is_closed: self.is_closed.into(),
        };
        let mut words = bytemuck::cast_slice(&[orders]).to_vec();
        if self.is_rewritten || self.is_closed {
            words.extend(self.slots(0..PLANS as u32).into_iter().chain(idle));
        }
        words
    }

    pub fn read_tracks(&mut self, memory: &[u8]) {
        // What follows a forced wait is not the kernel's own doing.
        let is_forced = self.mailbox.most_beats() >= self.fuses.force_after_beats - NEWS_BEATS;
        if is_forced && self.trace.is_some() {
            return;
        }
        self.trace = Trace::decode(&self.plans.kernel.symbol, memory, &self.sites);
        if let Some(Trace { launch, .. }) = &mut self.trace {
            // A track has only the low half of its launch's number.
            let first = self.plans.launches.start;
            *launch = first.saturating_add(launch.wrapping_sub(first) & 0xffff);
        }
    }

    pub fn refill(&mut self, first: u32) -> Vec<u32> {
        self.banks[(first / BANK) as usize % self.banks.len()] = first;
        self.slots(first..first.saturating_add(BANK))
    }

    fn slots(&mut self, launches: Range<u32>) -> Vec<u32> {
        let slot = |launch| {
            let mut slot = Slot::new(launch, self.plans.rows, self.fuses);
            slot.header.tracks = self.tracks;
            for (row, stall) in self.plans.deal(launch) {
                let index = self.fired_index(&stall, launch);
                slot.add(row, self.ids[stall.site], index, &stall);
            }
            slot.words()
        };
        launches.flat_map(slot).collect()
    }

    /// The sites' come first, and the rest go to cells in the order of their launches. Index 0 is also
    /// that of an empty entry, so it means nothing.
    fn fired_index(&mut self, stall: &Stall<usize>, launch: u32) -> usize {
        let indexes = self.mailbox.fired_indexes();
        let of_site = Some(stall.site + 1).filter(|&index| index < indexes).unwrap_or(0);
        let Some(cell) = Cell::of(stall) else { return of_site };
        let next = 1 + self.ids.len() + self.cells.len();
        match self.cells.entry(cell) {
            Entry::Occupied(known) => known.get().0,
            Entry::Vacant(free) if next < indexes => free.insert((next, launch)).0,
            Entry::Vacant(_) => of_site,
        }
    }

    pub fn started(&self) -> u32 {
        self.mailbox.head().started
    }

    /// A graph's launches are seen only on the GPU, and a library's only on the host.
    pub fn launches(&self) -> u32 {
        if self.started() > 0 { self.started() } else { self.mailbox.head().queued }
    }

    /// The most that its stalls can add to a launch: each wave of CTAs sleeps anew.
    pub fn stall_time(&self) -> Duration {
        let waves = if self.plans.has_stalls() { self.mailbox.head().ctas / FEWEST_SMS } else { 0 };
        Duration::from_nanos(2 * Stall::MAX_TOTAL_NS) * waves
    }

    /// The age of the oldest wait that stands, and whether any of them polls memory.
    pub fn standing(&self, heartbeat: u64) -> Option<(Duration, bool)> {
        let standing = self.mailbox.standing(heartbeat);
        let mut known = standing.iter().filter_map(|it| Some((it, self.sites.get(&it.wait.site)?)));
        let age = BEAT * known.clone().next()?.0.beats;
        Some((age, known.any(|(_, info)| !info.site.is_on_an_mbarrier())))
    }

    pub fn hang(&self, heartbeat: u64) -> Hang {
        let named = |wait: &StuckWait<SiteId>| Some(wait.at(self.sites.get(&wait.site)?));
        let mut waits: Vec<_> =
            self.mailbox.stuck_waits(heartbeat).iter().filter_map(named).collect();
        let launch = self.mailbox.last_launch();
        // The slot of the launches outside the plan has no number.
        let is_outside = |launch: &u32| !self.plans.launches.contains(launch);
        if let Some(launch) = launch.filter(is_outside) {
            let unnumbered = waits.iter_mut().filter(|wait| wait.launch % PLANS as u32 == 0);
            unnumbered.for_each(|wait| wait.launch = launch);
        }
        Hang { waits, launch, forced: self.mailbox.was_forced() }
    }

    /// What the CTAs that hang were given, the commonest site first.
    pub fn suspects(&self, hang: &Hang) -> Vec<Experiment> {
        let ctas: HashSet<_> =
            hang.waits.iter().map(|wait| (wait.launch, wait.cta % self.plans.rows)).collect();
        let experiment = |(launch, row): (u32, u32)| {
            let planned = self.banks[(launch / BANK) as usize % self.banks.len()] + launch % BANK;
            self.plans.experiment(planned, row)
        };
        let mut suspects: Vec<Experiment> = ctas.into_iter().filter_map(experiment).collect();
        let sites: Vec<usize> = suspects.iter().map(|suspect| suspect.stalls[0].site).collect();
        let count = |site: usize| sites.iter().filter(|&&other| other == site).count();
        suspects.sort_by_key(|it| {
            (Reverse(count(it.stalls[0].site)), it.stalls.len(), it.stalls[0].warps.count_ones())
        });
        suspects
    }

    /// Adds what it has shown in this process to what is known of it.
    pub fn credit(&self, known: &mut Known, is_search: bool) {
        debug_assert!(Arc::ptr_eq(&known.kernel, &self.plans.kernel));
        known.has_had(self.mailbox.head().ctas, self.mailbox.head().threads);
        let launches =
            Launches { all: self.launches().into(), stalled: self.mailbox.stalled_launches };
        known.launches += launches;
        let has_fired = |index| self.mailbox.has_fired(index);
        known.stalled_sites.extend((0..self.ids.len()).filter(|site| has_fired(site + 1)));
        let dealt = self.cells.iter().filter(|(_, (_, launch))| *launch < self.started());
        let cells = dealt.map(|(&cell, &(index, _))| (cell, has_fired(index)));
        known.stalled_sites.extend(cells.clone().filter(|it| it.1).map(|(cell, _)| cell.pair.site));
        if is_search {
            known.searched += launches;
            known.learner.learn(cells);
        }
    }
}
