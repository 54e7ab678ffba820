//! Made-up traces, for tests.

use super::{EventKind, Pressure, PressurePoint, Trace, TraceEvent, Track};
use crate::case::{Frame, Site};

fn event(kind: EventKind, site: usize, reached: u64, left: Option<u64>) -> TraceEvent {
    TraceEvent { kind, site, reached, left, barrier: None, parity: None }
}

fn arrival(site: usize, at: u64, barrier: u32) -> TraceEvent {
    TraceEvent { barrier: Some(barrier), ..event(EventKind::Arrival, site, at, Some(at)) }
}

fn wait(
    site: usize,
    reached: u64,
    left: Option<u64>,
    barrier: u32,
    parity: Option<u32>,
) -> TraceEvent {
    TraceEvent { barrier: Some(barrier), parity, ..event(EventKind::Wait, site, reached, left) }
}

/// Warp 0 feeds warps 4-11. A tile takes 2.5 µs, for 2 of which the producer is stalled.
pub fn pipeline(ctas: u32, tiles: u64) -> Trace {
    let tile = |warp, tile: u64| {
        let (at, parity) = (tile * 2500, Some(tile as u32 % 2));
        match warp {
            0 => vec![
                wait(0, at, Some(at), 0x408, parity),
                event(EventKind::Stall, 1, at, Some(at + 2000)),
                arrival(1, at + 2000, 0x400),
            ],
            _ => vec![wait(2, at, Some(at + 2000), 0x400, parity), arrival(3, at + 2400, 0x408)],
        }
    };
    let track = |cta, warp| Track {
        cta,
        warp,
        end: Some(tiles * 2500),
        events: (0..tiles).flat_map(|number| tile(warp, number)).collect(),
        ..Track::default()
    };
    let warps = |cta| [0].into_iter().chain(4..12).map(move |warp| track(cta, warp));
    Trace {
        symbol: "_Z8pipelinev".into(),
        sites: vec![
            Site::example("mbarrier.try_wait", 40, "wait(&empty, parity);"),
            Site::example("mbarrier.arrive", 41, "arrive_expect(&full, BYTES);"),
            Site::example("mbarrier.try_wait", 52, "wait(&full, parity);  // the tile has landed"),
            Site::example("mbarrier.arrive", 55, "arrive(&empty);"),
        ],
        tracks: (0..ctas).flat_map(warps).collect(),
        ..Trace::default()
    }
}

/// Warp 0 starts the next phase while warp 3 is stalled before its wait for the first.
pub fn phase_lap() -> Trace {
    let site = |opcode: &str, lines: &[(u32, &str)]| {
        let frame = |&(line, text): &(u32, &str)| {
            let file = "phase_lap.cu".into();
            Frame { file, line, text: text.into(), nth: 0, library: false }
        };
        Site { frames: lines.iter().map(frame).collect(), ..Site::example(opcode, 0, "") }
    };
    let arrive = (7, "mbarrier_arrive_expect(full, TILE * sizeof(float));");
    let spin = (13, "SPIN_UNTIL(mbarrier_try_wait(full, tile % 2));  // the tile has landed");
    let track = |warp: u32| {
        let skew = u64::from(warp % 3) * 32;
        let mut events = vec![wait(0, if warp == 0 { 192 } else { skew }, Some(256), 0, None)];
        events.extend(match warp {
            0 => vec![
                arrival(1, 320, 0x2400),
                wait(2, 416, Some(1024), 0x2400, Some(0)),
                arrival(3, 1088, 0x2400),
                wait(4, 1504, None, 0, None),
            ],
            3 => vec![
                event(EventKind::Stall, 2, 288, Some(4384)),
                wait(2, 4416, None, 0x2400, Some(0)),
            ],
            _ => vec![
                wait(2, 288, Some(1024 + skew), 0x2400, Some(0)),
                wait(4, 1408 + skew, None, 0, None),
            ],
        });
        Track { cta: 5, warp, events, ..Track::default() }
    };
    Trace {
        symbol: "phase_lap".into(),
        sites: vec![
            site("bar.sync", &[(26, "__syncthreads();")]),
            site("mbarrier.arrive", &[arrive, (27, "fetch(buffers[0], b, &full);")]),
            site("mbarrier.try_wait", &[spin, (28, "await(&full, 0);")]),
            site("mbarrier.arrive", &[arrive, (33, "fetch(buffers[(tile + 1) % 2], b, &full);")]),
            site("bar.sync", &[(38, "__syncthreads();")]),
        ],
        tracks: (0..8).map(track).collect(),
        ..Trace::default()
    }
}

/// Indexes out of range, and times that are extreme and in no order.
pub fn damaged(seed: u64) -> Trace {
    let rng = std::cell::RefCell::new(fastrand::Rng::with_seed(seed));
    let below = |end: usize| rng.borrow_mut().usize(..end);
    let number = || [0, 1, 32, 4000, u64::MAX / 2, u64::MAX - 1, u64::MAX][below(7)];
    let maybe = || (below(4) > 0).then(number);
    let event = |_| TraceEvent {
        kind: [EventKind::Wait, EventKind::Arrival, EventKind::Stall][below(3)],
        site: if below(9) == 0 { usize::MAX } else { below(7) },
        reached: number(),
        left: maybe(),
        barrier: maybe().map(|number| number as u32),
        parity: maybe().map(|number| number as u32),
    };
    let track = |_| Track {
        cta: below(2) as u32,
        warp: number() as u32,
        start: number(),
        end: maybe(),
        dropped: number(),
        events: (0..[0, 1, 2, 40][below(4)]).map(event).collect(),
    };
    let mut trace = Trace { tracks: (0..below(6)).map(track).collect(), ..phase_lap() };
    trace.sites.truncate(below(6));
    trace.sites.iter_mut().for_each(|site| site.frames.truncate(below(3)));
    trace
}

/// The control takes 100 µs, and the co-runners add up to these percentages.
pub fn pressure(dram: u64, l2: u64) -> Pressure {
    let points = |most: f64, percent: u64| {
        let point = |step: u64| PressurePoint {
            taken_gb_per_s: most * step as f64 / 5.0,
            ns: 100_000 + percent * 40 * step * step,
        };
        (1..=5).map(point).collect()
    };
    Pressure {
        symbol: "copy".into(),
        sms: 132,
        sms_taken: 32,
        alone_ns: 96_000,
        control_ns: 100_000,
        dram: points(1500.0, dram),
        l2: points(2600.0, l2),
    }
}
