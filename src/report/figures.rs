//! The data of a report's pictures. `templates/figures.html.j2` draws them.

use std::collections::BTreeSet;

use serde::Serialize;

use super::render::shortened;
use super::trace::Timeline;
use crate::case::Site;
use crate::finding::SweepCell;
use crate::recipe::{Buffer, Recipe};
use crate::verdict::{NvmlSample, NvmlTrace, WrongResult};

#[derive(Serialize)]
#[serde(tag = "figure", rename_all = "lowercase")]
pub enum Figure {
    Sweep {
        lengths: Vec<String>,
        rows: Vec<SweepRow>,
    },
    /// Places along time are shares of the plot's width, in percent.
    Nvml {
        panels: Vec<Panel>,
        ticks: Vec<(f64, String)>,
        hang_from: f64,
    },
    Map {
        rows: u32,
        columns: u32,
        m: Option<u32>,
        n: Option<u32>,
        runs: Vec<WrongCells>,
    },
    Timeline(Timeline),
}

#[derive(Serialize)]
pub struct SweepRow {
    place: String,
    source: String,
    /// One for each length; none where it was not measured.
    cells: Vec<Option<SweepRate>>,
}

#[derive(Serialize)]
struct SweepRate {
    hits: u32,
    trials: u32,
    share: f64,
    interval: String,
}

#[derive(Serialize)]
pub struct Panel {
    unit: &'static str,
    top: f64,
    lines: Vec<Line>,
}

#[derive(Serialize)]
struct Line {
    name: &'static str,
    /// Shares of the plot's width and height, in percent.
    points: Vec<[f64; 2]>,
}

/// Wrong cells that follow each other in one row of the map.
#[derive(Debug, PartialEq, Serialize)]
pub struct WrongCells {
    row: u32,
    column: u32,
    length: usize,
}

const MAX_SITES: usize = 24;
const MAX_LENGTHS: usize = 12;
const MAP_SIDE: u32 = 32;

pub fn stall_sweep(cells: &[SweepCell]) -> Option<Figure> {
    let measured = || cells.iter().filter(|cell| cell.rate.trials > 0);
    let lengths: BTreeSet<u32> = measured().map(|cell| cell.ns).collect();
    let lengths: Vec<u32> = lengths.into_iter().take(MAX_LENGTHS).collect();
    let mut sites: Vec<&Site> = Vec::new();
    for cell in measured().filter(|cell| cell.rate.hits > 0).chain(measured()) {
        if sites.len() < MAX_SITES && !sites.contains(&&cell.site) {
            sites.push(&cell.site);
        }
    }
    sites.sort_by_key(|site| (site.outermost().map(|frame| frame.line), site.ordinal));
    let row = |site: &&Site| {
        let rate = |&ns: &u32| {
            let rate = measured().find(|cell| cell.ns == ns && cell.site == **site)?.rate;
            let (share, interval) = (rate.estimate().min(1.0), rate.to_string());
            Some(SweepRate { hits: rate.hits, trials: rate.trials, share, interval })
        };
        // Two calls of one helper differ only in the outermost line.
        let frame = site.outermost();
        let source = frame.and_then(|frame| frame.text.split("//").next());
        let place = frame.map_or(site.to_string(), |frame| format!("{} at {frame}", site.opcode));
        SweepRow {
            place: shortened(&place, 52),
            source: shortened(source.unwrap_or_default(), 44),
            cells: lengths.iter().map(rate).collect(),
        }
    };
    let rows: Vec<SweepRow> = sites.iter().map(row).collect();
    let label = |&ns: &u32| match ns {
        ..1000 => format!("{ns} ns"),
        _ => format!("{} µs", f64::from(ns / 100) / 10.0),
    };
    (!rows.is_empty()).then(|| Figure::Sweep { lengths: lengths.iter().map(label).collect(), rows })
}

pub fn nvml(trace: &NvmlTrace) -> Option<Figure> {
    let times = || trace.samples.iter().map(|sample| sample.ms);
    let (start, end) = (times().min()? as f64, times().max()? as f64);
    if start >= end {
        return None;
    }
    let percent = |share: f64| (share.clamp(0.0, 1.0) * 1000.0).round() / 10.0;
    let across = |ms: f64| percent((ms - start) / (end - start));
    let line = |name, top: f64, read: fn(&NvmlSample) -> Option<f64>| {
        let point =
            |sample: &NvmlSample| Some([across(sample.ms as f64), percent(read(sample)? / top)]);
        let points: Vec<[f64; 2]> = trace.samples.iter().filter_map(point).collect();
        (!points.is_empty()).then_some(Line { name, points })
    };
    let watts = trace.samples.iter().filter_map(|sample| sample.power_w).max().unwrap_or(0);
    let watts = f64::from(watts / 100 + 1) * 100.0;
    let utilisation = vec![
        line("GPU", 100.0, |sample| sample.gpu.map(f64::from)),
        line("memory", 100.0, |sample| sample.memory.map(f64::from)),
        line("arithmetic", 100.0, |sample| {
            sample.gpm.map(|gpm| gpm.fp32.max(gpm.integer).max(gpm.tensor).into())
        }),
    ];
    let power = vec![line("power", watts, |sample| sample.power_w.map(f64::from))];
    let panels: Vec<Panel> = [("%", 100.0, utilisation), ("W", watts, power)]
        .into_iter()
        .map(|(unit, top, lines)| Panel { unit, top, lines: lines.into_iter().flatten().collect() })
        .filter(|panel| !panel.lines.is_empty())
        .collect();
    let decade = 10_f64.powf(((end - start) / 8.0).log10().floor());
    let step =
        [1.0, 2.0, 5.0, 10.0].into_iter().find(|step| step * decade * 8.0 >= end - start)? * decade;
    let ticks = (0..=8)
        .map(|index| ((start / step).ceil() + f64::from(index)) * step)
        .filter(|&ms| ms <= end)
        .map(|ms| (across(ms), format!("{} s", ms / 1000.0)))
        .collect();
    (!panels.is_empty()).then(|| Figure::Nvml { panels, ticks, hang_from: across(0.0) })
}

pub fn wrong_elements(wrong: &WrongResult, recipe: Option<&Recipe>) -> Option<Figure> {
    let output = recipe.and_then(|it| it.matrix(wrong.controlled_output.unwrap_or(Buffer::D)));
    let (m, n) = output.map(|it| (it.rows, it.columns)).unzip();
    // A side shorter than the map uses only some of its bits, and gets one cell for each element.
    let [rows, columns] = [m, n].map(|side| side.unwrap_or(MAP_SIDE).clamp(1, MAP_SIDE));
    let mut runs = Vec::new();
    for row in 0..rows {
        let word = wrong.map.get((MAP_SIDE * row / rows) as usize).unwrap_or(&0);
        let set: Vec<u32> =
            (0..columns).filter(|column| word >> (MAP_SIDE * column / columns) & 1 == 1).collect();
        let neighbours = set.chunk_by(|a, b| a + 1 == *b);
        runs.extend(neighbours.map(|run| WrongCells { row, column: run[0], length: run.len() }));
    }
    (!runs.is_empty()).then_some(Figure::Map { rows, columns, m, n, runs })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::examples;
    use crate::verdict::Failure;

    #[test]
    fn a_narrow_output_is_mapped_without_gaps() {
        let finding = examples::wrong_result();
        let Failure::WrongResult(wrong) = finding.failure() else { unreachable!() };
        let Some(Figure::Map { columns, runs, .. }) =
            wrong_elements(wrong, Some(&examples::recipe()))
        else {
            panic!("no map");
        };
        assert_eq!((columns, runs.len()), (16, 24));
        assert_eq!(runs[0], WrongCells { row: 8, column: 0, length: 16 });
    }
}
