//! A kernel's time against the bandwidth taken from it, as a table and as a page.

use std::fmt;

use serde::Serialize;

use super::duration;
use crate::case::short_name;
use crate::report::render::{one_line, render};
use crate::trace::{Pressure, PressurePoint, Sensitivity};

/// Past this ratio of the control's time to the time alone, the reader is told of it.
const SLOW_CONTROL: f64 = 1.2;
const BAR_CHARS: f64 = 32.0;

#[derive(Serialize)]
struct Row {
    beside: &'static str,
    taken: String,
    time: String,
    ratio: f64,
}

fn series(pressure: &Pressure) -> [(&'static str, &[PressurePoint]); 2] {
    [("DRAM", &pressure.dram), ("L2", &pressure.l2)]
}

fn rows(pressure: &Pressure) -> Vec<Row> {
    let row = |beside, taken: f64, ns| Row {
        beside,
        taken: format!("{taken:.0} GB/s"),
        time: duration(ns),
        ratio: pressure.over_control(ns),
    };
    let mut rows =
        vec![row("none", 0.0, pressure.alone_ns), row("control", 0.0, pressure.control_ns)];
    for (name, points) in series(pressure) {
        rows.extend(points.iter().map(|point| row(name, point.taken_gb_per_s, point.ns)));
    }
    rows
}

fn setting(pressure: &Pressure) -> String {
    let Pressure { sms, sms_taken, .. } = pressure;
    format!(
        "Each co-runner holds {sms_taken} of {sms} SMs. The control is a co-runner that takes \
         no bandwidth."
    )
}

/// The verdict comes first.
fn findings(pressure: &Pressure) -> Vec<String> {
    let [dram, l2] = series(pressure).map(|(name, points)| match points {
        [] => format!("{name} was not measured"),
        _ => format!("taking {name} adds up to {:.0}%", pressure.slowdown(points) * 100.0),
    });
    let to = match pressure.verdict() {
        Sensitivity::Dram => "DRAM",
        Sensitivity::L2 => "L2",
        Sensitivity::Neither => "neither DRAM nor L2",
    };
    let mut sentences =
        vec![format!("The kernel is sensitive to {to} bandwidth: {dram}, and {l2}.")];
    let control = pressure.control_ns as f64 / pressure.alone_ns.max(1) as f64;
    if control >= SLOW_CONTROL {
        sentences.push(format!(
            "Even beside the control it takes {control:.2}x its time alone: it misses the SMs that \
             the co-runners hold."
        ));
    }
    sentences
}

impl fmt::Display for Pressure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "Kernel: {}\n{}\n", one_line(&short_name(&self.symbol)), setting(self))?;
        writeln!(f, "{:<9} {:>10} {:>8}  over the control", "co-runner", "taken", "time")?;
        let rows = rows(self);
        let longest = rows.iter().map(|row| row.ratio).fold(1.0, f64::max);
        for Row { beside, taken, time, ratio } in rows {
            let bar = "█".repeat((ratio / longest * BAR_CHARS).round() as usize);
            writeln!(f, "{beside:<9} {taken:>10} {time:>8}  {ratio:.2}x {bar}")?;
        }
        writeln!(f, "\n{}", findings(self).join("\n"))
    }
}

/// Places in the plot are shares of its width and height, from 0 to 1.
#[derive(Serialize)]
struct Page {
    kernel: String,
    findings: Vec<String>,
    setting: String,
    rows: Vec<Row>,
    across: Vec<(f64, String)>,
    up: Vec<(f64, String)>,
    alone: f64,
    control: f64,
    lines: Vec<(&'static str, Vec<[f64; 2]>)>,
}

/// An axis from 0 that ends on a round number.
struct Scale {
    step: f64,
    steps: u32,
}

impl Scale {
    fn over(values: impl Iterator<Item = f64>) -> Scale {
        let most = values.filter(|value| value.is_finite()).fold(10.0, f64::max) * 1.04;
        let decade = 10_f64.powf((most / 8.0).log10().floor());
        let mut steps = [1.0, 2.0, 5.0].into_iter().map(|step| step * decade);
        let step = steps.find(|step| step * 8.0 >= most).unwrap_or(10.0 * decade);
        Scale { step, steps: ((most / step).ceil() as u32).clamp(1, 8) }
    }

    fn share(&self, value: f64) -> f64 {
        let share = value / self.step / f64::from(self.steps);
        if share.is_nan() { 0.0 } else { share.clamp(0.0, 1.0) }
    }

    fn ticks(&self, label: impl Fn(f64) -> String) -> Vec<(f64, String)> {
        let values = (0..=self.steps).map(|step| f64::from(step) * self.step);
        values.map(|value| (self.share(value), label(value))).collect()
    }
}

/// A page of HTML that needs no other file.
pub fn pressure_page(pressure: &Pressure) -> anyhow::Result<String> {
    let points = || pressure.dram.iter().chain(&pressure.l2);
    let across = Scale::over(points().map(|point| point.taken_gb_per_s));
    let times = points().map(|point| point.ns).chain([pressure.alone_ns, pressure.control_ns]);
    let up = Scale::over(times.map(|ns| ns as f64));
    let place =
        |point: &PressurePoint| [across.share(point.taken_gb_per_s), up.share(point.ns as f64)];
    let lines = series(pressure).map(|(name, points)| (name, points.iter().map(place).collect()));
    let page = Page {
        kernel: short_name(&pressure.symbol),
        findings: findings(pressure),
        setting: setting(pressure),
        rows: rows(pressure),
        across: across.ticks(|taken| format!("{taken:.0}")),
        up: up.ticks(|ns| if ns == 0.0 { "0".into() } else { duration(ns as u64) }),
        alone: up.share(pressure.alone_ns as f64),
        control: up.share(pressure.control_ns as f64),
        lines: lines.into(),
    };
    render("pressure.html", page)
}
