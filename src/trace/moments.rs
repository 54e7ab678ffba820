//! Cuts a trace down to what led up to a hang.

use std::collections::BTreeSet;

use super::{EventKind, Trace, TraceEvent, Track};

/// For each warp.
const MAX_EVENTS: usize = 24;
/// The events of its own warp that are shown before the one where the trouble starts.
const LEAD_IN: usize = 2;
/// A CTA has no more.
const MAX_WARPS: usize = 32;

impl Trace {
    /// `None` if the trace holds no event of that CTA. What is cut counts as dropped.
    pub fn last_moments(&self, cta: u32) -> Option<Trace> {
        let tracks = self.tracks.iter().filter(|track| track.cta == cta).take(MAX_WARPS);
        let mut tracks: Vec<Track> = tracks.cloned().collect();
        for track in &mut tracks {
            let older = track.events.len().saturating_sub(MAX_EVENTS);
            track.keep(|at, event| at >= older && event.site < self.sites.len());
        }
        let start = self.window_start(&tracks)?;
        for track in &mut tracks {
            // Each warp keeps its last event, which tells where it is.
            let last = track.events.len().saturating_sub(1);
            track.keep(|at, event| at == last || event.left.is_none_or(|left| left >= start));
        }
        let events = tracks.iter().flat_map(|track| &track.events);
        let used = Vec::from_iter(events.map(|event| event.site).collect::<BTreeSet<_>>());
        for event in tracks.iter_mut().flat_map(|track| &mut track.events) {
            event.site = used.partition_point(|&site| site < event.site);
        }
        Some(Trace {
            symbol: self.symbol.clone(),
            launch: self.launch,
            sites: used.iter().map(|&site| self.sites[site].clone()).collect(),
            tracks,
            untraced_warps: 0,
        })
    }

    /// A warp that stands at a CTA's barrier may have been idle there all along, so such waits set
    /// the window only if nothing else does.
    fn window_start(&self, tracks: &[Track]) -> Option<u64> {
        let earliest = |matters: &dyn Fn(&TraceEvent) -> bool| {
            let start = |track: &Track| {
                let at = track.events.iter().rposition(matters)?;
                Some(track.events[at.saturating_sub(LEAD_IN)].reached)
            };
            tracks.iter().filter_map(start).min()
        };
        let stall = earliest(&|event| event.kind == EventKind::Stall);
        let stuck = earliest(&|event| event.left.is_none() && !self.is_at_barrier(event));
        stall.into_iter().chain(stuck).min().or_else(|| earliest(&|_| true))
    }

    /// At `bar` or `barrier`, which has a number and no address.
    pub fn is_at_barrier(&self, event: &TraceEvent) -> bool {
        self.sites.get(event.site).is_some_and(|site| site.opcode.starts_with("bar"))
    }
}

impl Track {
    fn keep(&mut self, wanted: impl Fn(usize, &TraceEvent) -> bool) {
        let all = std::mem::take(&mut self.events);
        let kept = all.iter().enumerate().filter(|(at, event)| wanted(*at, event));
        self.events = kept.map(|(_, event)| *event).collect();
        self.dropped = self.dropped.saturating_add((all.len() - self.events.len()) as u64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::examples;

    #[test]
    fn a_short_hang_is_kept_whole() {
        assert_eq!(examples::phase_lap().last_moments(5), Some(examples::phase_lap()));
        assert_eq!(examples::phase_lap().last_moments(4), None);
    }

    #[test]
    fn the_window_starts_shortly_before_the_last_stall() {
        let mut trace = examples::pipeline(2, 100);
        trace.sites.insert(0, examples::phase_lap().sites.remove(0));
        trace.tracks.iter_mut().flat_map(|track| &mut track.events).for_each(|e| e.site += 1);
        let moments = trace.last_moments(1).unwrap();
        assert_eq!(moments.sites, trace.sites[1..]);
        assert!(moments.tracks.iter().all(|track| track.cta == 1));
        let producer = &moments.tracks[0];
        let kinds: Vec<EventKind> = producer.events.iter().map(|event| event.kind).collect();
        assert_eq!(
            kinds,
            [
                EventKind::Stall,
                EventKind::Arrival,
                EventKind::Wait,
                EventKind::Stall,
                EventKind::Arrival
            ]
        );
        assert_eq!((producer.dropped, producer.events[2].site), (295, 0));
        assert_eq!(moments.last_moments(1).as_ref(), Some(&moments));
    }

    #[test]
    fn a_warp_that_was_idle_all_along_does_not_widen_the_window() {
        let mut trace = examples::pipeline(1, 100);
        let busy = trace.last_moments(0).unwrap().tracks;
        trace.sites.push(examples::phase_lap().sites.remove(0));
        let idle = TraceEvent { site: 4, left: None, ..trace.tracks[1].events[0] };
        trace.tracks.push(Track { warp: 12, events: vec![idle], ..Track::default() });
        let tracks = trace.last_moments(0).unwrap().tracks;
        assert_eq!((&tracks[..9], &tracks[9].events), (&busy[..], &vec![idle]));
    }

    #[test]
    fn any_trace_gives_few_events_and_sound_indexes() {
        let all = (0..50).filter_map(|seed| examples::damaged(seed).last_moments(0));
        let all: Vec<Trace> = all.collect();
        assert!(all.len() > 10);
        for moments in all {
            for track in &moments.tracks {
                assert!(track.events.len() <= MAX_EVENTS);
                assert!(track.events.iter().all(|event| event.site < moments.sites.len()));
            }
        }
    }
}
