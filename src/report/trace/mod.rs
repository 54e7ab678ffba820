//! Traces and pressure tests as people read them.

mod moments;
mod pressure;
#[cfg(test)]
mod tests;
mod timeline;
mod waits;

pub use moments::Moments;
pub use pressure::pressure_page;
pub use timeline::{Timeline, timeline_svg};

use super::render::one_line;
use super::render::shortened;
use crate::case::Frame;

/// To three digits.
fn duration(ns: u64) -> String {
    let (value, unit) = match ns {
        ..1000 => return format!("{ns} ns"),
        1000..999_500 => (ns as f64 / 1e3, "µs"),
        999_500..999_500_000 => (ns as f64 / 1e6, "ms"),
        _ => (ns as f64 / 1e9, "s"),
    };
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {unit}")
}

/// A time since the launch began, fine enough to tell two steps of the timer apart.
fn moment(ns: u64) -> String {
    format!("{:.2} µs", ns as f64 / 1e3)
}

/// A line's code, without its comment.
fn source(frame: &Frame, length: usize) -> String {
    shortened(one_line(frame.text.split("//").next().unwrap_or_default()).trim(), length)
}
