//! Decides from one GPU's samples, one at a time, when a hang begins and ends.
//!
//! In its own trials stressd sees progress, and NVML only backs that up. Here NVML is all there is,
//! so each verdict says how far it can be trusted.

use std::fmt;

use serde::Serialize;

use crate::verdict::{Gpm, LONGEST_SAMPLE_PERIOD_MS, NvmlBaseline, NvmlSample, NvmlVerdict};

/// The hang signature must be gone this long, so that one odd sample does not make two hangs of one.
const ENDED_MS: i64 = LONGEST_SAMPLE_PERIOD_MS as i64 + 500;
/// Nothing is known of the time between samples that are further apart.
const GAP_MS: i64 = 2000;
/// One SM of 132 that does arithmetic reads about 0.5%.
const IDLE_PIPE_PERCENT: f32 = 0.2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Confidence {
    Low,
    Medium,
    High,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Suspicion {
    pub since_ms: i64,
    pub confidence: Confidence,
    /// The readings behind the confidence.
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// The hang signature stands, with less confidence than was asked for.
    Doubt {
        suspicion: Suspicion,
        /// Otherwise nothing shows that the GPU gets anywhere.
        multiplies: bool,
    },
    Hang(Suspicion),
    Ended {
        at_ms: i64,
    },
    /// The readings cannot tell a hang from work, for this reason.
    Blind(String),
}

pub struct Detector {
    sustain_ms: i64,
    least: Confidence,
    recent: Vec<NvmlSample>,
    /// When each of these began to hold, with no break since.
    stuck: Option<i64>,
    confident: Option<i64>,
    undecided: Option<i64>,
    last_stuck_ms: i64,
    doubted: bool,
    flagged: bool,
    blind: bool,
    /// How much time the samples have covered.
    pub watched_ms: i64,
}

impl Detector {
    pub fn new(sustain_ms: i64, least: Confidence) -> Detector {
        let (recent, stuck, confident, undecided, last_stuck_ms, watched_ms) = Default::default();
        let (doubted, flagged, blind) = Default::default();
        Detector {
            sustain_ms,
            least,
            recent,
            stuck,
            confident,
            undecided,
            last_stuck_ms,
            doubted,
            flagged,
            blind,
            watched_ms,
        }
    }

    pub fn see(&mut self, sample: NvmlSample, baseline: NvmlBaseline) -> Option<Change> {
        let now = sample.ms;
        self.recent.retain(|earlier| now - earlier.ms <= GAP_MS);
        let Some(previous) = self.recent.last().map(|previous| previous.ms) else {
            (self.stuck, self.confident, self.undecided) = (None, None, None);
            self.last_stuck_ms = now;
            self.recent.push(sample);
            return None;
        };
        self.watched_ms += now - previous;
        self.recent.push(sample);

        // There is no last progress here, from before which a reading could be.
        let verdict = NvmlVerdict::of(&self.recent, NvmlBaseline { lag_ms: 0, ..baseline });
        let gpm = self.recent.iter().rev().find_map(|sample| sample.gpm);
        let confidence =
            (verdict == NvmlVerdict::HangSignature).then(|| confidence(&sample, gpm, baseline));
        let sustained = |since: &mut Option<i64>, holds: bool| {
            *since = holds.then(|| since.unwrap_or(previous));
            since.filter(|since| now - since >= self.sustain_ms)
        };
        let stuck = sustained(&mut self.stuck, confidence.is_some());
        let confident = sustained(&mut self.confident, confidence >= Some(self.least));
        // Readings at the edge of the hang signature may be now on one side of it, and now on the other.
        let is_unknown = verdict == NvmlVerdict::Unknown;
        let undecided = sustained(&mut self.undecided, is_unknown || confidence.is_some());
        if is_unknown && undecided.is_some() && !self.blind {
            self.blind = true;
            return Some(Change::Blind(blindness(&sample, gpm, baseline)));
        }

        let Some(confidence) = confidence else {
            let over = now - self.last_stuck_ms >= ENDED_MS && !is_unknown;
            self.doubted &= !over;
            let ended = over && std::mem::take(&mut self.flagged);
            return ended.then_some(Change::Ended { at_ms: self.last_stuck_ms });
        };
        self.last_stuck_ms = now;
        let since_ms = stuck.filter(|_| !self.flagged)?;
        let suspicion =
            || Suspicion { since_ms, confidence, reason: reason(&sample, gpm, baseline) };
        if confident.is_some() {
            self.flagged = true;
            Some(Change::Hang(suspicion()))
        } else if confidence < self.least && !self.doubted {
            self.doubted = true;
            let multiplies = gpm.is_some_and(|gpm| gpm.fp32.max(gpm.tensor) >= IDLE_PIPE_PERCENT);
            Some(Change::Doubt { suspicion: suspicion(), multiplies })
        } else {
            None
        }
    }
}

/// For a sample that has the hang signature.
fn confidence(sample: &NvmlSample, gpm: Option<Gpm>, baseline: NvmlBaseline) -> Confidence {
    let near_rest = sample.power_w.is_some_and(|watts| baseline.is_power_of_waiting(watts));
    let Some(Gpm { fp32, integer, tensor }) = gpm else {
        return if near_rest { Confidence::Medium } else { Confidence::Low };
    };
    let idle = |percent: f32| percent < IDLE_PIPE_PERCENT;
    match (idle(tensor), idle(fp32), idle(integer)) {
        (true, true, true) if near_rest => Confidence::High,
        // Power with no sampled pipe to explain it may be fp64 or fp16 arithmetic.
        (true, true, true) => Confidence::Low,
        // Spinning warps mostly compare and count, where a small kernel would multiply.
        (true, ..) if fp32 <= integer / 2.0 => Confidence::Medium,
        _ => Confidence::Low,
    }
}

fn blindness(sample: &NvmlSample, gpm: Option<Gpm>, baseline: NvmlBaseline) -> String {
    match sample.gpu.and(sample.power_w) {
        Some(_) => format!(
            "a hang or work ({}); `stressd doctor` measures what this GPU shows at rest, which \
             may tell",
            reason(sample, gpm, baseline)
        ),
        None => "NVML gives no utilisation (as under MIG), or neither power nor GPM".into(),
    }
}

fn reason(sample: &NvmlSample, gpm: Option<Gpm>, baseline: NvmlBaseline) -> String {
    let (busy, memory) = (sample.gpu.unwrap_or_default(), sample.memory.unwrap_or_default());
    let power = match (sample.power_w, baseline.resting_w, baseline.limit_w) {
        (None, ..) => "no power reading".into(),
        (Some(watts), Some(resting), _) => format!("{watts} W against {resting} W at rest"),
        (Some(watts), None, Some(limit)) => format!("{watts} W of a limit of {limit} W"),
        (Some(watts), None, None) => format!("{watts} W"),
    };
    let pipes = gpm.map_or(
        "no GPM (NVML's performance counters) to show the arithmetic pipes".into(),
        |gpm| {
            let Gpm { fp32, integer, tensor } = gpm;
            format!("pipes at {fp32:.1}% fp32, {integer:.1}% integer and {tensor:.1}% tensor")
        },
    );
    format!("{busy}% busy, {memory}% memory traffic, {power}, {pipes}")
}

impl fmt::Display for Confidence {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Confidence::Low => "low",
            Confidence::Medium => "medium",
            Confidence::High => "high",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Confidence::*;
    use super::*;

    const H100: NvmlBaseline = NvmlBaseline {
        limit_w: Some(700),
        resting_w: Some(121),
        spinning_w: None,
        lag_ms: 0,
        has_display: false,
        desktop_memory_percent: 0,
    };

    fn recorded(load: &str) -> Vec<NvmlSample> {
        let rows = include_str!("../../tests/fixtures/nvml/h100.jsonl").lines();
        let rows = rows.filter(|row| row.contains(&format!("\"{load}\"")));
        rows.map(|row| serde_json::from_str(row).unwrap()).collect()
    }

    /// A sample each 100 ms, from stretches of their count, utilisation, watts and pipes.
    fn made(stretches: &[(usize, u32, u32, Option<[f32; 3]>)]) -> Vec<NvmlSample> {
        let all = stretches.iter().flat_map(|&(count, gpu, watts, pipes)| {
            let gpm = pipes.map(|[fp32, integer, tensor]| Gpm { fp32, integer, tensor });
            let (gpu, memory, power_w) = (Some(gpu), Some(0), Some(watts));
            vec![NvmlSample { ms: 0, gpu, memory, power_w, sm_mhz: None, gpm }; count]
        });
        all.zip((0..).step_by(100)).map(|(sample, ms)| NvmlSample { ms, ..sample }).collect()
    }

    fn changes(samples: &[NvmlSample], least: Confidence, baseline: NvmlBaseline) -> Vec<String> {
        let mut detector = Detector::new(2000, least);
        let changes = samples.iter().filter_map(|sample| detector.see(*sample, baseline));
        let named = |change| match change {
            Change::Doubt { .. } => "doubt".into(),
            Change::Hang(hang) => format!("hang {}", hang.confidence),
            Change::Ended { .. } => "ended".into(),
            Change::Blind(_) => "blind".into(),
        };
        changes.map(named).collect()
    }

    #[test]
    fn both_recorded_hangs_are_flagged_and_no_healthy_load_is_even_doubted() {
        for power in
            [H100, NvmlBaseline { resting_w: None, ..H100 }, NvmlBaseline { limit_w: None, ..H100 }]
        {
            for load in ["hang_one_cta", "hang_all_ctas"] {
                assert_eq!(changes(&recorded(load), Medium, power), ["hang medium"], "{load}");
            }
            for load in ["fma_loop", "gemm_in_l2", "gemm_8192", "copy"] {
                let samples = recorded(&format!("healthy_{load}"));
                assert!(samples.len() > 50 && changes(&samples, Low, power).is_empty(), "{load}");
            }
        }
    }

    #[test]
    fn power_and_the_pipes_set_the_confidence() {
        for (watts, pipes, expected) in [
            (122, Some([0.0, 0.0, 0.0]), &["hang high"][..]),
            (260, Some([1.0, 8.0, 0.0]), &["hang medium"]),
            (122, None, &["hang medium"]),
            (124, Some([0.5, 0.3, 0.0]), &["doubt"]),
            (126, Some([0.0, 0.0, 0.7]), &["doubt"]),
            (300, Some([0.0, 0.0, 0.0]), &["doubt"]),
            (210, None, &["doubt"]),
            (130, Some([72.0, 36.0, 0.0]), &[]),
        ] {
            let samples = made(&[(50, 100, watts, pipes)]);
            assert_eq!(changes(&samples, Medium, H100), expected, "{watts} W, {pipes:?}");
        }
        assert_eq!(changes(&made(&[(50, 100, 210, None)]), Low, H100), ["hang low"]);
    }

    #[test]
    fn a_hang_is_flagged_once_for_as_long_as_it_stands() {
        let (hang, idle) = (|count| (count, 100, 122, None), |count| (count, 0, 121, None));
        for (stretches, expected) in [
            (&[hang(18), idle(1), hang(18), idle(20)][..], &[][..]),
            (&[hang(30), idle(10), hang(90)], &["hang medium"]),
            (&[hang(30), idle(17), hang(30)], &["hang medium", "ended", "hang medium"]),
            (&[(30, 100, 210, None), hang(30), idle(17)], &["doubt", "hang medium", "ended"]),
        ] {
            assert_eq!(changes(&made(stretches), Medium, H100), expected, "{stretches:?}");
        }
    }

    #[test]
    fn readings_that_waver_between_the_signature_and_unknown_are_not_passed_over() {
        let l4 = NvmlBaseline { limit_w: Some(72), ..NvmlBaseline::default() };
        let samples = made(&[(5, 100, 28, None), (5, 100, 30, None)].repeat(6));
        assert_eq!(changes(&samples, Medium, l4), ["blind"]);
    }

    #[test]
    fn time_that_nvml_did_not_cover_neither_makes_a_hang_nor_ends_one() {
        let mut samples = made(&[(100, 100, 122, None)]);
        samples.drain(30..80);
        assert_eq!(changes(&samples, Medium, H100), ["hang medium"]);
        assert!(changes(&samples[15..45], Medium, H100).is_empty());
        assert_eq!(changes(&samples, Medium, NvmlBaseline::default()), ["blind"]);
    }
}
