//! Reads the tracks that a kernel has recorded. `abi::track` describes them.

use std::collections::HashMap;

use super::{EventKind, Trace, TraceEvent, Track};
use crate::abi::SiteId;
use crate::abi::table::SiteInfo;
use crate::abi::track::{ENTRY_EVENTS, FUNC_EVENTS, HEAD_CELLS, KINDS, TRACK_BYTES};

type Cell = [u32; 4];

fn cell(track: &[u8], index: usize) -> Cell {
    let words = track[16 * index..][..16].as_chunks().0;
    std::array::from_fn(|word| u32::from_le_bytes(words[word]))
}

impl Trace {
    /// `None` if no warp has recorded anything.
    pub fn decode(symbol: &str, memory: &[u8], sites: &HashMap<SiteId, SiteInfo>) -> Option<Trace> {
        let first = memory.get(..TRACK_BYTES).filter(|track| cell(track, 0)[1] != 0)?;
        let ([_, _, some_start, _], [_, _, warps, launch]) = (cell(first, 0), cell(first, 1));
        // An earlier launch with a larger grid has left its tracks behind.
        let is_current = |track: &&[u8]| cell(track, 0)[1] != 0 && cell(track, 1)[3] == launch;
        let tracks = || memory.chunks_exact(TRACK_BYTES).take(warps as usize).filter(is_current);
        let start =
            |track: &[u8]| i64::from(cell(track, 0)[2].wrapping_sub(some_start).cast_signed());
        let origin = tracks().map(start).min()?;
        let mut trace = Trace { symbol: symbol.into(), launch, ..Trace::default() };
        let mut indexes = HashMap::new();
        for track in tracks() {
            let mut site = |id: SiteId| {
                let info = sites.get(&id)?;
                let index = indexes.entry(id).or_insert_with(|| {
                    trace.sites.push((*info.site).clone());
                    trace.sites.len() - 1
                });
                Some((*index, info))
            };
            let track = decode_track(track, (start(track) - origin).unsigned_abs(), &mut site);
            trace.tracks.push(track);
        }
        trace.untraced_warps = u64::from(warps) - trace.tracks.len() as u64;
        Some(trace)
    }
}

fn decode_track<'a>(
    track: &[u8],
    start: u64,
    site: &mut dyn FnMut(SiteId) -> Option<(usize, &'a SiteInfo)>,
) -> Track {
    let ([cta, warp, started, ended], [in_entry, in_funcs, ..]) = (cell(track, 0), cell(track, 1));
    let mut decoded = Track { cta, warp: warp - 1, start, ..Track::default() };
    // The timer's low half wraps every 4 s, so each time is counted on from the one before.
    let after = |(ns, timer): (u64, u32), now: u32| (ns + u64::from(now.wrapping_sub(timer)), now);
    let (mut latest, mut events) = ((start, started), Vec::new());
    for (count, room, first) in
        [(in_entry, ENTRY_EVENTS, HEAD_CELLS), (in_funcs, FUNC_EVENTS, HEAD_CELLS + ENTRY_EVENTS)]
    {
        let (count, mut clock) = (count as usize, (start, started));
        decoded.dropped += count.saturating_sub(room) as u64;
        for number in count.saturating_sub(room)..count {
            let [what, barrier, reached, left] = cell(track, first + number % room);
            let Some((site, info)) = site(what as SiteId) else { continue };
            clock = after(clock, reached);
            let kind = KINDS[(what >> 16 & 3) as usize % KINDS.len()];
            // A poll of memory notes the time after each try, not knowing whether it was the last.
            let polls_memory =
                kind == EventKind::Wait && info.fuse.is_some() && !info.site.is_on_an_mbarrier();
            let event = TraceEvent {
                kind,
                site,
                reached: clock.0,
                left: (left != 0).then(|| after(clock, left).0),
                barrier: (what >> 18 & 1 == 1).then_some(barrier),
                parity: (info.has_parity && what >> 18 & 1 == 1).then_some(what >> 19 & 1),
            };
            events.push((event, polls_memory));
        }
        latest = latest.max(clock);
    }
    events.sort_by_key(|(event, _)| event.reached);
    decoded.end = (ended != 0).then(|| after(latest, ended).0);
    for (at, &(event, polls_memory)) in events.iter().enumerate() {
        let left = match events.get(at + 1).map(|(next, _)| next.reached).or(decoded.end) {
            // A wait that was given up noted no time, but was over by whatever came next.
            Some(went_on) => event.left.or(Some(went_on)),
            None => event.left.filter(|_| !polls_memory),
        };
        decoded.events.push(TraceEvent { left, ..event });
    }
    decoded
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::table::Fuse;
    use crate::case::Site;

    fn track(head: [Cell; 2], events: &[(usize, Cell)]) -> Vec<u8> {
        let mut cells = vec![[0; 4]; TRACK_BYTES / 16];
        cells[..2].copy_from_slice(&head);
        events.iter().for_each(|&(at, event)| cells[HEAD_CELLS + at] = event);
        cells.as_flattened().iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    #[test]
    fn times_survive_the_timers_wrap_and_a_full_ring_keeps_its_latest() {
        let site = Site::example("mbarrier.try_wait", 7, "wait();").into();
        let sites = [(3, SiteInfo { site, copies: 1, fuse: None, has_parity: true })].into();
        let (wait, begun) = (3 | 1 << 18 | 1 << 19, u32::MAX - 100);
        let full: Vec<_> = (2..1026)
            .map(|n| (n % ENTRY_EVENTS, [wait, 8, 1 + 2 * n as u32, 3 + 2 * n as u32]))
            .collect();
        let memory = [
            track(
                [[0, 1, begun, 0], [2, 1, 9, 4]],
                &[
                    (0, [wait, 64, u32::MAX - 50, 49]),
                    (1, [wait, 64, 99, 0]),
                    (ENTRY_EVENTS, [3 | 2 << 16, 0, 59, 79]),
                ],
            ),
            track([[0, 2, begun - 20, 9001], [1026, 0, 9, 4]], &full),
            track([[1, 1, 5, 7], [0, 0, 9, 3]], &[]),
        ];
        let trace = Trace::decode("k", &memory.concat(), &sites).unwrap();
        assert_eq!((trace.launch, trace.tracks.len(), trace.untraced_warps), (4, 2, 7));
        let [hung, busy] = &trace.tracks[..] else { panic!() };
        let times: Vec<_> =
            hung.events.iter().map(|event| (event.kind, event.reached, event.left)).collect();
        assert_eq!(
            times,
            [
                (EventKind::Wait, 70, Some(170)),
                (EventKind::Stall, 180, Some(200)),
                (EventKind::Wait, 220, None)
            ]
        );
        assert_eq!(
            (hung.start, hung.end, hung.events[0].barrier, hung.events[0].parity),
            (20, None, Some(64), Some(1))
        );
        assert_eq!(
            (busy.dropped, busy.events.len(), busy.events[0].reached, busy.end),
            (2, 1024, 126, Some(9122))
        );
        assert_eq!(Trace::decode("k", &[0; TRACK_BYTES], &sites), None);
    }

    #[test]
    fn only_a_warps_last_wait_can_stand() {
        let info = |opcode| SiteInfo {
            site: Site::example(opcode, 7, "wait();").into(),
            copies: 1,
            fuse: Some(Fuse::Forces),
            has_parity: false,
        };
        let sites = [(1, info("mbarrier.try_wait")), (2, info("ld.volatile"))].into();
        let events = [(0, [1, 0, 110, 0]), (ENTRY_EVENTS, [2, 0, 130, 140]), (1, [1, 0, 150, 0])];
        for (ended, last) in [(0, None), (171, Some(71))] {
            let memory = track([[0, 1, 100, ended], [2, 1, 1, 0]], &events);
            let track = Trace::decode("k", &memory, &sites).unwrap().tracks.remove(0);
            let left: Vec<_> = track.events.iter().map(|event| event.left).collect();
            assert_eq!(left, [Some(30), Some(40), last]);
        }
    }
}
