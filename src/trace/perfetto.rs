//! Traces in Chrome's JSON trace event format, which Perfetto opens.

use std::fmt;
use std::io::{self, BufWriter, Write};

use serde_json::json;

use super::waits::WaitPlace;
use super::{EventKind, Trace, TraceEvent, Track};
use crate::case::short_name;

/// A process for each launch and CTA, and a thread for each warp. Each launch starts at 0.
pub fn perfetto(traces: &[Trace], out: impl Write) -> io::Result<()> {
    let mut out = BufWriter::new(out);
    out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    let mut writer = Writer { out, separator: "\n", pid: 0, tid: 0 };
    for trace in traces {
        let sites = trace.sites.iter().map(Some).chain([None]);
        let names: Vec<Names> = sites.map(|site| Names::of(&WaitPlace::of(site))).collect();
        let kernel = short_name(&trace.symbol);
        // Perfetto sorts processes by name, and prints their ids right after it.
        let digits = trace.tracks.last().map_or(0, |track| track.cta).to_string().len();
        for cta in trace.tracks.chunk_by(|a, b| a.cta == b.cta) {
            let (launch, number) = (trace.launch, cta[0].cta);
            writer.process(&format!("{kernel} (launch {launch}, CTA {number:0digits$})"))?;
            cta.iter().try_for_each(|track| writer.thread(track, &names))?;
        }
    }
    writer.out.write_all(b"\n]}\n")?;
    writer.out.flush()
}

/// A site's events as JSON strings, escaped once for all of them.
struct Names {
    own: String,
    stall: String,
}

impl Names {
    fn of(place: &WaitPlace) -> Names {
        let name = match (&place.at, &place.caller) {
            (Some(at), Some(caller)) => format!("{at} from {caller} {}", place.opcode),
            (Some(at), None) => format!("{at} {}", place.opcode),
            (None, _) => place.site.clone(),
        };
        Names { stall: json!(format!("stall at {name}")).to_string(), own: json!(name).to_string() }
    }
}

/// Nanoseconds as the format's microseconds, with no rounding.
struct Micros(u64);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

struct Writer<W> {
    out: W,
    separator: &'static str,
    /// As in Linux, processes and threads draw their ids from one count.
    pid: u64,
    tid: u64,
}

impl<W: Write> Writer<W> {
    /// Leaves the event's object open.
    fn begin(&mut self, phase: char, name: &str) -> io::Result<()> {
        let (separator, pid, tid) = (self.separator, self.pid, self.tid);
        self.separator = ",\n";
        write!(self.out, r#"{separator}{{"ph":"{phase}","pid":{pid},"tid":{tid},"name":{name}"#)
    }

    fn name(&mut self, what: &str, name: &str) -> io::Result<()> {
        self.begin('M', &format!(r#""{what}_name""#))?;
        write!(self.out, r#","args":{}}}"#, json!({ "name": name }))
    }

    fn process(&mut self, name: &str) -> io::Result<()> {
        self.tid += 1;
        self.pid = self.tid;
        self.name("process", name)
    }

    /// With no end it is begun only, which Perfetto shows as "did not end".
    fn slice(&mut self, name: &str, start: u64, end: Option<u64>) -> io::Result<()> {
        self.begin(if end.is_some() { 'X' } else { 'B' }, name)?;
        write!(self.out, r#","ts":{}"#, Micros(start))?;
        match end {
            Some(end) => write!(self.out, r#","dur":{}"#, Micros(end.saturating_sub(start))),
            None => Ok(()),
        }
    }

    fn instant(&mut self, name: &str, at: u64) -> io::Result<()> {
        self.begin('i', name)?;
        write!(self.out, r#","ts":{},"s":"t""#, Micros(at))
    }

    fn thread(&mut self, track: &Track, names: &[Names]) -> io::Result<()> {
        self.tid += 1;
        self.name("thread", &format!("warp {}", track.warp))?;
        // A slice for the warp's whole life would not do: if that is open and a wait begins at the
        // same time, Perfetto nests them the wrong way round.
        self.instant(r#""start""#, track.start)?;
        write!(self.out, r#","cat":"warp","args":{{"dropped_events":{}}}}}"#, track.dropped)?;
        // Perfetto drops a slice that overlaps another in part.
        let mut free_from = track.start;
        for event in &track.events {
            let start = event.reached.max(free_from);
            free_from = start.max(event.left.unwrap_or(0));
            self.event(event, start, &names[event.site.min(names.len() - 1)])?;
        }
        let Some(end) = track.end else { return Ok(()) };
        self.instant(r#""end""#, end)?;
        self.out.write_all(br#","cat":"warp"}"#)
    }

    fn event(&mut self, event: &TraceEvent, start: u64, names: &Names) -> io::Result<()> {
        let category = match event.kind {
            EventKind::Wait => self.slice(&names.own, start, event.left).map(|()| "wait")?,
            EventKind::Stall => self.slice(&names.stall, start, event.left).map(|()| "stall")?,
            EventKind::Arrival => self.instant(&names.own, start).map(|()| "arrival")?,
        };
        write!(self.out, r#","cat":"{category}""#)?;
        match (event.barrier, event.parity) {
            (Some(barrier), Some(parity)) => {
                write!(self.out, r#","args":{{"barrier":"{barrier:#x}","parity":{parity}}}}}"#)
            }
            (Some(barrier), None) => write!(self.out, r#","args":{{"barrier":"{barrier:#x}"}}}}"#),
            (None, Some(parity)) => write!(self.out, r#","args":{{"parity":{parity}}}}}"#),
            (None, None) => self.out.write_all(b"}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::Value;

    use super::*;
    use crate::trace::examples;

    fn events(traces: &[Trace]) -> Vec<Value> {
        let mut bytes = Vec::new();
        perfetto(traces, &mut bytes).unwrap();
        let file: Value = serde_json::from_slice(&bytes).unwrap();
        file["traceEvents"].as_array().unwrap().clone()
    }

    #[test]
    fn each_kind_of_event_has_the_fields_that_the_format_asks_for() {
        let events = events(&[examples::phase_lap()]);
        let wait = "phase_lap.cu:13 from phase_lap.cu:28 mbarrier.try_wait";
        let parity = json!({"barrier": "0x2400", "parity": 0});
        for expected in [
            json!({"ph": "M", "pid": 1, "tid": 1, "name": "process_name",
                   "args": {"name": "phase_lap (launch 0, CTA 5)"}}),
            json!({"ph": "M", "pid": 1, "tid": 5, "name": "thread_name", "args": {"name": "warp 3"}}),
            json!({"ph": "X", "pid": 1, "tid": 2, "name": wait, "cat": "wait", "ts": 0.416,
                   "dur": 0.608, "args": parity}),
            json!({"ph": "X", "pid": 1, "tid": 5, "name": format!("stall at {wait}"),
                   "cat": "stall", "ts": 0.288, "dur": 4.096}),
            json!({"ph": "B", "pid": 1, "tid": 5, "name": wait, "cat": "wait", "ts": 4.416,
                   "args": parity}),
            json!({"ph": "i", "pid": 1, "tid": 2, "s": "t", "cat": "arrival", "ts": 1.088,
                   "name": "phase_lap.cu:7 from phase_lap.cu:33 mbarrier.arrive",
                   "args": {"barrier": "0x2400"}}),
        ] {
            assert!(events.contains(&expected), "{expected} is not in {events:#?}");
        }
    }

    #[test]
    fn launches_share_no_process_or_thread() {
        let events = events(&[examples::pipeline(2, 1), examples::pipeline(3, 1)]);
        let slices = || events.iter().filter(|event| event["ph"] != "M");
        let distinct = |key| slices().map(|event| event[key].as_u64()).collect::<BTreeSet<_>>();
        assert_eq!((distinct("pid").len(), distinct("tid").len()), (5, 45));
    }

    #[test]
    fn any_trace_gives_valid_json() {
        assert!(events(&[]).is_empty());
        for trace in (0..50).map(examples::damaged) {
            let held: usize = trace.tracks.iter().map(|track| track.events.len()).sum();
            let recorded = |event: &&Value| event["ph"] != "M" && event["cat"] != "warp";
            assert_eq!(events(&[trace]).iter().filter(recorded).count(), held);
        }
    }

    #[test]
    fn a_full_disk_is_an_error() {
        assert!(perfetto(&[examples::phase_lap()], &mut [0_u8; 100][..]).is_err());
    }
}
