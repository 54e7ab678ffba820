//! Lays out the last moments of a hang. `templates/timeline.html.j2` draws them.

use std::collections::BTreeSet;

use anyhow::Context;
use serde::Serialize;

use super::{Moments, duration, moment, source};
use crate::case::Site;
use crate::report::render::render;
use crate::report::render::shortened;
use crate::trace::{EventKind, Trace, TraceEvent, Track};

/// Lengths are in the picture's pixels. The last event is here, and standing waits run on past it.
const LAST_EVENT: f64 = 690.0;
const WIDTH: f64 = 820.0;
/// A character of a label, at its widest.
const CHAR: f64 = 6.6;
/// A wait shorter than the timer's step still shows.
const THINNEST: f64 = 3.0;
const TICKS_APART: f64 = 76.0;
/// The first thing that a crowded label leaves out.
const ARRIVES: &str = "arrives ";
/// A stretch with no event is drawn no wider than this many usual ones, or than `LEAST_CUT_NS`.
const CUT_GAPS: u64 = 8;
const LEAST_CUT_NS: u64 = 640;

#[derive(Serialize)]
pub struct Timeline {
    title: String,
    width: f64,
    lanes: Vec<Lane>,
    ticks: Vec<(f64, String)>,
    /// Where the axis is shortened, and how long that stretch took.
    cuts: Vec<(f64, String)>,
    /// The key, the site and its source.
    legend: Vec<[String; 3]>,
}

#[derive(Serialize)]
struct Lane {
    warp: u32,
    /// Before this its events were cut or dropped.
    known_from: f64,
    ended: Option<f64>,
    marks: Vec<Mark>,
}

#[derive(Serialize)]
struct Mark {
    class: &'static str,
    x: f64,
    width: f64,
    standing: bool,
    /// Empty, as the label is, where there is no room.
    key: String,
    label: String,
    /// The label fits within the bar.
    inside: bool,
    hover: String,
}

/// Time is to scale, but for long stretches in which nothing happens.
struct Axis {
    /// Each time at which something happens, in order, and its place.
    knots: Vec<(u64, f64)>,
    longest_gap: u64,
}

impl Axis {
    fn of(tracks: &[Track]) -> Axis {
        let events = tracks.iter().flat_map(|track| &track.events);
        let times = events.flat_map(|event| [Some(event.reached), event.left]);
        let times: BTreeSet<u64> = times.chain(tracks.iter().map(|t| t.end)).flatten().collect();
        let times = Vec::from_iter(times);
        let gaps: Vec<u64> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let mut sorted = gaps.clone();
        sorted.sort_unstable();
        let usual = sorted.get(sorted.len().saturating_sub(1) / 2).unwrap_or(&0);
        let longest_gap = usual.saturating_mul(CUT_GAPS).max(LEAST_CUT_NS);
        let mut drawn = vec![0];
        for gap in gaps {
            drawn.push(drawn[drawn.len() - 1] + gap.min(longest_gap));
        }
        let scale = LAST_EVENT / drawn[drawn.len() - 1].max(1) as f64;
        let places = drawn.into_iter().map(|ns| (ns as f64 * scale).round());
        Axis { knots: times.into_iter().zip(places).collect(), longest_gap }
    }

    fn x(&self, time: u64) -> f64 {
        let at = self.knots.partition_point(|&(knot, _)| knot < time);
        self.knots.get(at).map_or(LAST_EVENT, |&(_, x)| x)
    }

    fn ticks(&self) -> Vec<(f64, String)> {
        let mut ticks: Vec<(f64, String)> =
            self.knots.iter().map(|&(t, x)| (x, moment(t))).collect();
        ticks.dedup_by(|next, kept| next.0 - kept.0 < TICKS_APART);
        ticks
    }

    fn cuts(&self) -> Vec<(f64, String)> {
        let cut = |pair: &[(u64, f64)]| {
            let (gap, middle) = (pair[1].0 - pair[0].0, (pair[0].1 + pair[1].1) / 2.0);
            (gap > self.longest_gap).then(|| (middle, duration(gap)))
        };
        self.knots.windows(2).filter_map(cut).collect()
    }
}

/// A, B and so on to Z, and then A2.
fn key(site: usize) -> String {
    let letter = char::from(b'A' + (site % 26) as u8);
    if site < 26 { letter.into() } else { format!("{letter}{}", site / 26 + 1) }
}

impl Moments {
    pub fn timeline(&self) -> Timeline {
        let axis = Axis::of(&self.0.tracks);
        let entry = |(index, site): (usize, &Site)| {
            let own = site.own_frame();
            let frames =
                own.into_iter().chain(site.outermost().filter(|&outer| Some(outer) != own));
            // The caller tells two uses of one helper apart.
            let text = frames.map(|frame| source(frame, 52)).rfind(|text| !text.is_empty());
            [key(index), shortened(&site.to_string(), 68), text.unwrap_or_default()]
        };
        Timeline {
            title: self.title(),
            width: WIDTH,
            lanes: self.0.tracks.iter().map(|track| self.lane(track, &axis)).collect(),
            ticks: axis.ticks(),
            cuts: axis.cuts(),
            legend: self.0.sites.iter().enumerate().map(entry).collect(),
        }
    }

    fn lane(&self, track: &Track, axis: &Axis) -> Lane {
        let mut marks: Vec<Mark> =
            track.events.iter().map(|event| self.mark(event, axis)).collect();
        // Labels stand below arrivals and above short bars, and end before the next in that line.
        let mut next = [WIDTH; 2];
        for mark in marks.iter_mut().rev().filter(|mark| !mark.inside) {
            let next = &mut next[usize::from(mark.class == "arrival")];
            let shorter = [mark.label.as_str(), mark.label.trim_start_matches(ARRIVES)];
            let fits = |label: &&str| mark.x + length(&mark.key, label) <= *next;
            let label = shorter.into_iter().find(fits).unwrap_or_default().to_owned();
            mark.label = label;
            if mark.x + length(&mark.key, "") > *next {
                mark.key.clear();
            } else {
                *next = mark.x;
            }
        }
        Lane {
            warp: track.warp,
            known_from: marks.first().filter(|_| track.dropped > 0).map_or(0.0, |mark| mark.x),
            ended: track.end.map(|end| axis.x(end)),
            marks,
        }
    }

    fn mark(&self, event: &TraceEvent, axis: &Axis) -> Mark {
        let x = axis.x(event.reached);
        let lasted = event.left.map(|left| duration(left.saturating_sub(event.reached)));
        let barrier = self.barrier(event).unwrap_or_default();
        let (class, label) = match (event.kind, event.parity) {
            (EventKind::Stall, _) => {
                ("stall", format!("stall {}", lasted.as_deref().unwrap_or("")))
            }
            (EventKind::Arrival, _) => ("arrival", format!("{ARRIVES}{barrier}")),
            (EventKind::Wait, None) => ("wait", barrier),
            (EventKind::Wait, Some(0)) => ("parity-0", format!("{barrier} p0")),
            (EventKind::Wait, Some(_)) => ("parity-1", format!("{barrier} p1")),
        };
        let is_bar = event.kind != EventKind::Arrival;
        let lasted = match lasted {
            _ if !is_bar => String::new(),
            Some(lasted) => format!(", lasting {lasted}"),
            None => ", which never ends".into(),
        };
        let site = &self.0.sites[event.site];
        let text = site.own_frame().map(|frame| source(frame, 100)).unwrap_or_default();
        let (action, at) = (self.action(event), moment(event.reached));
        let width = (event.left.map_or(WIDTH, |left| axis.x(left)) - x).max(THINNEST);
        let key = key(event.site);
        Mark {
            class,
            x,
            width,
            standing: is_bar && event.left.is_none(),
            inside: is_bar && length(&key, &label) + CHAR <= width,
            key,
            label,
            hover: format!("{action} at {at}{lasted}\n{site}\n{text}"),
        }
    }
}

fn length(key: &str, label: &str) -> f64 {
    (key.len() + 1 + label.chars().count()) as f64 * CHAR
}

/// The report's picture of a hang's last moments, as a file of its own.
pub fn timeline_svg(trace: &Trace) -> anyhow::Result<String> {
    let moments = Moments::of(trace).context("the trace holds no event to draw")?;
    render("timeline.svg", serde_json::json!({ "figure": moments.timeline() }))
}
