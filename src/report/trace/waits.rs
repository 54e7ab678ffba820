//! The table that `stressd trace` prints.

use std::fmt;

use super::{duration, source};
use crate::case::short_name;
use crate::report::explain::{noun, numbered};
use crate::report::render::one_line;
use crate::trace::{EventKind, Overhead, WaitRow, Waits};

fn counted(count: u64, singular: &str) -> String {
    format!("{count} {}", noun(count as usize, singular))
}

impl fmt::Display for Waits {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            f,
            "Kernel:   {}, launch {}\nSpan:     {}",
            one_line(&short_name(&self.symbol)),
            self.launch,
            duration(self.span_ns)
        )?;
        match &self.overhead {
            Some(overhead) => writeln!(f, "Overhead: {overhead}")?,
            None => writeln!(f, "Overhead: not measured")?,
        }
        writeln!(
            f,
            "Traced:   {} in {}; {} untraced, {} dropped",
            counted(self.traced_warps as u64, "warp"),
            counted(self.traced_ctas as u64, "CTA"),
            counted(self.untraced_warps, "warp"),
            counted(self.dropped_events, "event")
        )?;
        if self.dropped_events > 0 {
            writeln!(
                f,
                "          Where a warp's oldest events were dropped, its times count from the \
                 oldest one that was kept."
            )?;
        }
        for role in &self.roles {
            let (name, lifetime) = (numbered("warp", &role.warps), duration(role.lifetime_ns));
            write!(f, "\n{name}: {} traced, for a mean of {lifetime}", role.traced_warps)?;
            if role.rows.is_empty() {
                writeln!(f, ", with no waits")?;
                continue;
            }
            writeln!(f)?;
            line(f, ["share", "per warp", "count", "mean", "longest"], "where")?;
            role.rows.iter().try_for_each(|each| row(f, each, role.traced_warps as u64))?;
        }
        Ok(())
    }
}

fn line(f: &mut fmt::Formatter, numbers: [&str; 5], place: &str) -> fmt::Result {
    let [share, per_warp, count, mean, longest] = numbers;
    writeln!(f, "{share:>8} {per_warp:>9} {count:>8} {mean:>8} {longest:>8}  {}", one_line(place))
}

fn row(f: &mut fmt::Formatter, row: &WaitRow, role_warps: u64) -> fmt::Result {
    let mut place = row.place.site.clone();
    if row.kind == EventKind::Stall {
        place = format!("stall before {place}");
    }
    if row.warps < role_warps {
        place += &format!(", in {} of the warps", row.warps);
    }
    if row.standing > 0 {
        place += &format!(", {} still standing", row.standing);
    }
    let numbers = [
        format!("{:.1}%", row.share * 100.0),
        duration(row.per_warp_ns),
        row.count.to_string(),
        duration(row.mean_ns),
        duration(row.longest_ns),
    ];
    line(f, numbers.each_ref().map(String::as_str), &place)?;
    let frames = [("", &row.place.at), ("from ", &row.place.caller)];
    for (prefix, frame) in frames {
        let text = frame.as_ref().map(|frame| source(frame, 64)).unwrap_or_default();
        if !text.is_empty() {
            line(f, [""; 5], &format!("  {prefix}{text}"))?;
        }
    }
    Ok(())
}

impl fmt::Display for Overhead {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{:.2}x: {} traced, {} {} (medians of {})",
            self.traced_ns as f64 / self.untraced_ns.max(1) as f64,
            duration(self.traced_ns),
            duration(self.untraced_ns),
            if self.against_original { "as compiled" } else { "rewritten but not recording" },
            match self.launches {
                1 => "1 launch".into(),
                launches => format!("{launches} launches"),
            }
        )
    }
}
