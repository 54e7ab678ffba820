//! A trace summed up: the time waited, by warp role and source line.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;

use super::{EventKind, Overhead, Trace, TraceEvent, Track};
use crate::case::{Frame, Site};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Waits {
    pub symbol: String,
    pub launch: u32,
    /// From the first traced warp's start to the last time in the trace.
    pub span_ns: u64,
    pub traced_ctas: usize,
    pub traced_warps: usize,
    pub untraced_warps: u64,
    pub dropped_events: u64,
    /// `None` if it was not measured.
    pub overhead: Option<Overhead>,
    /// In order of their first warps.
    pub roles: Vec<Role>,
}

/// The warps that wait and arrive at the same lines.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Role {
    /// Their numbers within a CTA.
    pub warps: BTreeSet<u32>,
    /// Over all CTAs.
    pub traced_warps: usize,
    /// A warp's mean. Where events were dropped, it counts from the oldest that is left.
    pub lifetime_ns: u64,
    /// Those with a standing wait first, and then the longest for a warp.
    pub rows: Vec<WaitRow>,
}

/// The waits, or the stalls, of one role at one line.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct WaitRow {
    pub kind: EventKind,
    #[serde(flatten)]
    pub place: WaitPlace,
    /// The traced warps that came here, which for a stall may be few of the role's.
    pub warps: u64,
    pub count: u64,
    /// Those that had not ended. They count up to the last time in the trace.
    pub standing: u64,
    /// The total time here, for each of `warps`.
    pub per_warp_ns: u64,
    pub mean_ns: u64,
    pub longest_ns: u64,
    /// Of the lifetime of `warps`, from 0 to 1.
    pub share: f64,
}

/// Sites that differ only within a library's wrappers are one place.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct WaitPlace {
    pub site: String,
    pub opcode: String,
    /// The innermost line of the kernel's own code.
    pub at: Option<Frame>,
    /// The line in the function's own body, if that is another.
    pub caller: Option<Frame>,
}

impl WaitPlace {
    /// A stored trace may name a site that it does not hold.
    pub(super) fn of(site: Option<&Site>) -> WaitPlace {
        let at = site.and_then(Site::own_frame);
        WaitPlace {
            site: site.map_or("an unknown site".into(), Site::to_string),
            opcode: site.map(|site| site.opcode.clone()).unwrap_or_default(),
            at: at.cloned(),
            caller: site.and_then(Site::outermost).filter(|outer| Some(*outer) != at).cloned(),
        }
    }
}

#[derive(Default)]
struct Tally {
    warps: u64,
    count: u64,
    standing: u64,
    total: u128,
    longest: u64,
    lifetimes: u128,
    last_track: Option<usize>,
}

impl Track {
    fn last_time(&self) -> u64 {
        let times = self.events.iter().map(|event| event.reached.max(event.left.unwrap_or(0)));
        times.chain(self.end).fold(self.start, u64::max)
    }

    /// The time that its events account for.
    fn lifetime(&self, trace_end: u64) -> u64 {
        let oldest = self.events.first().filter(|_| self.dropped > 0);
        let start = oldest.map_or(self.start, |event| event.reached);
        self.end.unwrap_or(trace_end).saturating_sub(start)
    }
}

fn mean(total: u128, count: u64) -> u64 {
    (total / u128::from(count.max(1))) as u64
}

impl Waits {
    pub fn of(trace: &Trace, overhead: Option<Overhead>) -> Waits {
        let places = Places::of(trace);
        let span_ns = trace.tracks.iter().map(Track::last_time).max().unwrap_or(0);
        let roles = roles(trace, &places).into_iter().map(|tracks| role(&tracks, &places, span_ns));
        Waits {
            symbol: trace.symbol.clone(),
            launch: trace.launch,
            span_ns,
            traced_ctas: trace.tracks.iter().map(|track| track.cta).collect::<BTreeSet<_>>().len(),
            traced_warps: trace.tracks.len(),
            untraced_warps: trace.untraced_warps,
            dropped_events: trace.tracks.iter().map(|t| t.dropped).fold(0, u64::saturating_add),
            overhead,
            roles: roles.collect(),
        }
    }
}

/// The place of each site, and one more for an unknown site.
struct Places {
    all: Vec<WaitPlace>,
    /// For each, the first that equals it.
    first: Vec<usize>,
}

impl Places {
    fn of(trace: &Trace) -> Places {
        let all: Vec<WaitPlace> =
            trace.sites.iter().map(Some).chain([None]).map(WaitPlace::of).collect();
        let mut seen = HashMap::new();
        let first = all.iter().enumerate().map(|(at, place)| *seen.entry(place).or_insert(at));
        Places { first: first.collect(), all }
    }

    fn index(&self, event: &TraceEvent) -> usize {
        self.first[event.site.min(self.first.len() - 1)]
    }
}

/// The tracks of each role. A stall is no part of a warp's job, and makes no role.
fn roles<'a>(trace: &'a Trace, places: &Places) -> Vec<Vec<&'a Track>> {
    let mut passed: BTreeMap<u32, BTreeSet<usize>> = BTreeMap::new();
    for track in &trace.tracks {
        let own = track.events.iter().filter(|event| event.kind != EventKind::Stall);
        passed.entry(track.warp).or_default().extend(own.map(|event| places.index(event)));
    }
    let mut roles: BTreeMap<&BTreeSet<usize>, Vec<&Track>> = BTreeMap::new();
    for track in &trace.tracks {
        roles.entry(&passed[&track.warp]).or_default().push(track);
    }
    let mut roles: Vec<_> = roles.into_values().collect();
    roles.sort_by_cached_key(|tracks| tracks.iter().map(|track| track.warp).min());
    roles
}

fn role(tracks: &[&Track], places: &Places, trace_end: u64) -> Role {
    let mut tallies: BTreeMap<(usize, bool), Tally> = BTreeMap::new();
    for (number, track) in tracks.iter().enumerate() {
        for event in track.events.iter().filter(|event| event.kind != EventKind::Arrival) {
            let key = (places.index(event), event.kind == EventKind::Stall);
            let tally = tallies.entry(key).or_default();
            let ns = event.left.unwrap_or(trace_end).saturating_sub(event.reached);
            tally.count += 1;
            tally.standing += u64::from(event.left.is_none());
            tally.total += u128::from(ns);
            tally.longest = tally.longest.max(ns);
            if tally.last_track.replace(number) != Some(number) {
                tally.warps += 1;
                tally.lifetimes += u128::from(track.lifetime(trace_end));
            }
        }
    }
    let row = |((place, is_stall), tally): ((usize, bool), Tally)| WaitRow {
        kind: if is_stall { EventKind::Stall } else { EventKind::Wait },
        place: places.all[place].clone(),
        warps: tally.warps,
        count: tally.count,
        standing: tally.standing,
        per_warp_ns: mean(tally.total, tally.warps),
        mean_ns: mean(tally.total, tally.count),
        longest_ns: tally.longest,
        share: (tally.total as f64 / tally.lifetimes.max(1) as f64).min(1.0),
    };
    let mut rows: Vec<WaitRow> = tallies.into_iter().map(row).collect();
    rows.sort_by_key(|row| Reverse((row.standing > 0, row.per_warp_ns)));
    let lifetimes = tracks.iter().map(|track| u128::from(track.lifetime(trace_end))).sum();
    Role {
        warps: tracks.iter().map(|track| track.warp).collect(),
        traced_warps: tracks.len(),
        lifetime_ns: mean(lifetimes, tracks.len() as u64),
        rows,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::examples;

    #[test]
    fn a_producers_stall_is_the_consumers_wait() {
        let waits = Waits::of(&examples::pipeline(3, 10), None);
        let [producer, consumers] = &waits.roles[..] else { panic!("{waits:?}") };
        assert_eq!((&producer.warps, &consumers.warps), (&[0].into(), &(4..12).collect()));
        let (stall, wait) = (&producer.rows[0], &consumers.rows[0]);
        assert_eq!((stall.kind, stall.warps, stall.per_warp_ns), (EventKind::Stall, 3, 20_000));
        assert_eq!((wait.kind, wait.warps, wait.count), (EventKind::Wait, 24, 240));
        assert_eq!((wait.per_warp_ns, wait.mean_ns, wait.longest_ns), (20_000, 2000, 2000));
        assert_eq!((wait.share, wait.place.at.as_ref().unwrap().line), (0.8, 52));
        assert_eq!((waits.span_ns, waits.traced_ctas, waits.traced_warps), (25_000, 3, 27));
    }

    #[test]
    fn a_stall_makes_no_role_and_is_averaged_over_the_stalled_warps() {
        let waits = Waits::of(&examples::phase_lap(), None);
        assert_eq!(waits.roles[0].warps, [0].into());
        let mut trace = examples::pipeline(1, 2);
        let stall =
            TraceEvent { kind: EventKind::Stall, left: Some(100), ..trace.tracks[1].events[0] };
        trace.tracks[1].events.insert(0, stall);
        let consumers = Waits::of(&trace, None).roles.remove(1);
        let stall = &consumers.rows[1];
        assert_eq!((consumers.warps.len(), stall.warps, stall.per_warp_ns), (8, 1, 100));
    }

    #[test]
    fn a_standing_wait_counts_to_the_last_time() {
        let waits = Waits::of(&examples::phase_lap(), None);
        let barrier = &waits.roles[0].rows[0];
        assert_eq!((barrier.standing, barrier.per_warp_ns), (1, waits.span_ns - 1504));
        let stuck = &waits.roles[2].rows[0];
        assert_eq!((stuck.kind, stuck.standing, stuck.per_warp_ns), (EventKind::Wait, 1, 0));
    }

    #[test]
    fn a_share_leaves_out_the_time_whose_events_were_dropped() {
        let mut trace = examples::pipeline(1, 10);
        for track in &mut trace.tracks[1..] {
            track.dropped = track.events.drain(..10).count() as u64;
        }
        let waits = Waits::of(&trace, None);
        assert_eq!((waits.dropped_events, waits.roles[1].rows[0].share), (80, 0.8));
    }

    #[test]
    fn sites_that_differ_only_within_a_library_share_a_row() {
        let mut trace = examples::pipeline(1, 2);
        let mut inlined = trace.sites[2].clone();
        inlined.frames.insert(0, Frame { library: true, line: 900, ..inlined.frames[0].clone() });
        trace.sites.push(inlined);
        trace.tracks[1].events[0].site = 4;
        assert_eq!(Waits::of(&trace, None), Waits::of(&examples::pipeline(1, 2), None));
    }
}
