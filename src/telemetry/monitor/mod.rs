//! Keeps one GPU's recent samples and Xids, so that asking for them never waits on NVML.

mod source;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use source::{RETRY, Source};

use super::sensor::Reading;
use super::{Trouble, View};
use crate::calibration::NvmlCalibration;
use crate::sync::lock;
use crate::verdict::{LONGEST_SAMPLE_PERIOD_MS, NvmlBaseline, NvmlSample, NvmlTrace, NvmlVerdict};

const KEPT: usize = 2048;
/// How much of the time before the last progress a trace shows.
const LEAD_IN: Duration = Duration::from_secs(1);
/// NVML counts as not answering when a sample is this much overdue.
const OVERDUE: Duration = Duration::from_secs(1);
/// After this long with nothing to do, the power reading holds no earlier work.
const SETTLING: Duration = Duration::from_secs(1);

/// It holds what came after its start.
#[derive(Clone)]
pub struct Monitor {
    history: Arc<Mutex<History>>,
}

pub struct History {
    started: Instant,
    period: Duration,
    with_status: bool,
    samples: VecDeque<(Instant, NvmlSample)>,
    xids: VecDeque<(Instant, u64)>,
    /// When the latest reading failed, and why.
    failure: Option<(Instant, Trouble)>,
    idle_since: Option<Instant>,
    resting: Option<NvmlSample>,
    calibration: Option<NvmlCalibration>,
    /// But for its age and trouble, which depend on when it is asked for.
    view: View,
}

impl Monitor {
    /// Keeps samples and Xids.
    pub fn start(uuid: &str, period: Duration) -> Monitor {
        Monitor::of(&Source::of(uuid), period, false)
    }

    /// Also keeps the temperature and the processes.
    pub fn with_status(uuid: &str, period: Duration) -> Monitor {
        Monitor::of(&Source::of(uuid), period, true)
    }

    pub fn calibrated(self, calibration: Option<NvmlCalibration>) -> Monitor {
        lock(&self.history).calibration = calibration;
        self
    }

    fn of(source: &Source, period: Duration, with_status: bool) -> Monitor {
        let history =
            Arc::new(History { with_status, ..History::new(Instant::now(), period) }.into());
        source.serve(&history);
        Monitor { history }
    }

    /// The samples from a second before `last_progress` until now, and the verdict on those after
    /// it. The error says what is missing.
    pub fn trace(&self, last_progress: Instant) -> Result<NvmlTrace, String> {
        lock(&self.history).trace(last_progress, Instant::now())
    }

    pub fn view(&self) -> View {
        let (history, now) = (lock(&self.history), Instant::now());
        View { trouble: history.trouble(now), age: history.age(now), ..history.view.clone() }
    }

    /// The kept samples from `before` ahead of `origin` until now. Their `ms` count from `origin`.
    pub fn samples(&self, origin: Instant, before: Duration) -> Vec<NvmlSample> {
        lock(&self.history).samples(origin, before)
    }

    pub fn xids_since(&self, since: Instant) -> Vec<u64> {
        lock(&self.history)
            .xids
            .iter()
            .filter(|(at, _)| *at >= since)
            .map(|(_, xid)| *xid)
            .collect()
    }
}

impl History {
    fn new(started: Instant, period: Duration) -> History {
        let (samples, xids, failure, idle_since, resting, calibration, view) = Default::default();
        History {
            started,
            period,
            with_status: false,
            samples,
            xids,
            failure,
            idle_since,
            resting,
            calibration,
            view,
        }
    }

    pub fn wish(&self) -> (Duration, bool) {
        (self.period, self.with_status)
    }

    /// Of readings that come every `step`, it keeps those that its own period asks for.
    pub fn offer(&mut self, now: Instant, reading: &Result<Reading, Trouble>, step: Duration) {
        let routine = reading.as_ref().is_ok_and(|reading| reading.status.is_none());
        let is_due = self.samples.is_empty() || self.age(now) + step / 2 >= self.period;
        if is_due || !routine || self.failure.is_some() {
            self.record(now, reading.clone());
        }
    }

    /// `None` if the wait for an Xid brought none.
    pub fn hear(&mut self, xid: Option<u64>) {
        self.view.xids_missing = None;
        if let Some(xid) = xid {
            keep(&mut self.xids, (Instant::now(), xid));
            *self.view.xids.entry(xid).or_default() += 1;
        }
    }

    pub fn miss_xids(&mut self, why: String) {
        self.view.xids_missing = Some(why);
    }

    fn record(&mut self, now: Instant, reading: Result<Reading, Trouble>) {
        self.failure = reading.as_ref().err().map(|trouble| (now, trouble.clone()));
        let Ok(Reading { sample, power_limit_w, drives_display, status }) = reading else { return };
        if let Some(status) = status {
            self.view.status = status;
        }
        self.idle_since = (sample.gpu == Some(0)).then(|| self.idle_since.unwrap_or(now));
        keep(&mut self.samples, (now, sample));
        if self.idle_since.is_some_and(|since| now - since >= SETTLING) {
            // Utilisation lags, so a period's worth of idle samples can have the power of new work.
            let span = SETTLING + Duration::from_millis(LONGEST_SAMPLE_PERIOD_MS.into());
            let is_idle =
                |(at, it): &&(Instant, NvmlSample)| now - *at <= span && it.gpu == Some(0);
            let settled = self.samples.iter().rev().take_while(is_idle);
            self.resting = settled.map(|(_, sample)| *sample).min_by_key(|sample| sample.power_w);
        }
        // With no context open a GPU lowers its clock, and draws far less than a hang would.
        let comparable = |resting: &NvmlSample| resting.sm_mhz >= sample.sm_mhz.map(|mhz| mhz / 2);
        let seen = self.resting.filter(comparable).and_then(|resting| resting.power_w);
        self.view.baseline = NvmlBaseline {
            limit_w: power_limit_w,
            // With the higher of the two, light work could pass for a hang.
            resting_w: seen.into_iter().chain(self.calibration.map(|it| it.resting_w)).min(),
            spinning_w: self.calibration.map(|it| it.spinning_w),
            lag_ms: self.calibration.map_or(LONGEST_SAMPLE_PERIOD_MS, |it| it.utilisation_lag_ms),
            desktop_memory_percent: self.calibration.map_or(0, |it| it.desktop_memory_percent),
            // A laptop's desktop may be drawn here and shown by another GPU.
            has_display: drives_display
                || self.view.status.graphics.as_ref().is_some_and(|clients| !clients.is_empty()),
        };
    }

    fn age(&self, now: Instant) -> Duration {
        now - self.samples.back().map_or(self.started, |(at, _)| *at)
    }

    fn trouble(&self, now: Instant) -> Option<Trouble> {
        let (silence, pause) = match &self.failure {
            Some((at, _)) => (now - *at, self.period.max(RETRY)),
            None => (self.age(now), self.period),
        };
        match &self.failure {
            _ if silence > pause + OVERDUE => Some(Trouble::Silent(silence)),
            Some((_, trouble)) => Some(trouble.clone()),
            None => self.samples.is_empty().then_some(Trouble::Starting),
        }
    }

    fn samples(&self, origin: Instant, before: Duration) -> Vec<NvmlSample> {
        // An `Instant` minus a later one is zero.
        let ms = |at: Instant| (at - origin).as_millis() as i64 - (origin - at).as_millis() as i64;
        let shown = self.samples.iter().filter(|(at, _)| origin - *at <= before);
        shown.map(|(at, sample)| NvmlSample { ms: ms(*at), ..*sample }).collect()
    }

    fn trace(&self, last_progress: Instant, now: Instant) -> Result<NvmlTrace, String> {
        if let Some(trouble) = self.trouble(now) {
            return Err(trouble.to_string());
        }
        if self.samples.back().is_some_and(|(_, latest)| latest.gpu.is_none()) {
            return Err("NVML has no utilisation for this GPU, as under MIG".into());
        }
        let samples = self.samples(last_progress, LEAD_IN);
        let since = &samples[samples.partition_point(|sample| sample.ms < 0)..];
        let verdict = NvmlVerdict::of(since, self.view.baseline);
        Ok(NvmlTrace { samples, verdict })
    }
}

fn keep<T>(ring: &mut VecDeque<T>, item: T) {
    if ring.len() == KEPT {
        ring.pop_front();
    }
    ring.push_back(item);
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    const PERIOD: Duration = Duration::from_millis(50);

    fn reading(gpu: Option<u32>, memory: u32, power_w: u32) -> Result<Reading, Trouble> {
        let sample = NvmlSample {
            gpu,
            memory: Some(memory),
            power_w: Some(power_w),
            ..NvmlSample::default()
        };
        Ok(Reading { sample, power_limit_w: Some(700), drives_display: false, status: None })
    }

    fn soon(holds: impl Fn() -> bool) -> bool {
        (0..1000).any(|_| {
            thread::sleep(Duration::from_millis(10));
            holds()
        })
    }

    #[test]
    fn a_trace_shows_the_lead_in_and_judges_what_follows() {
        let start = Instant::now();
        let mut history = History::new(start, PERIOD);
        for tick in 0..=100 {
            let reading = match tick {
                0..40 => reading(Some(0), 0, 121),
                40..80 => reading(Some(100), 30, 690),
                _ => reading(Some(100), 0, 125),
            };
            history.record(start + PERIOD * tick, reading);
        }
        let trace = history.trace(start + PERIOD * 80, start + PERIOD * 100).unwrap();
        assert_eq!((trace.samples[0].ms, trace.samples.last().unwrap().ms), (-1000, 1000));
        assert_eq!(
            (trace.verdict, history.view.baseline.resting_w),
            (NvmlVerdict::HangSignature, Some(121))
        );
    }

    #[test]
    fn the_power_at_rest_is_neither_that_of_new_work_nor_that_of_a_lowered_clock() {
        let (start, mut tick) = (Instant::now(), 0);
        let mut history = History::new(start, PERIOD);
        for (ticks, gpu, watts, mhz, resting) in [
            (30, 0, 70, 345, Some(70)),
            (1, 100, 122, 1980, None),
            (30, 0, 121, 1980, Some(121)),
            (22, 0, 441, 1980, Some(121)),
            (30, 100, 441, 1410, Some(121)),
        ] {
            for _ in 0..ticks {
                let mut reading = reading(Some(gpu), 0, watts).unwrap();
                (reading.sample.sm_mhz, tick) = (Some(mhz), tick + 1);
                history.record(start + PERIOD * tick, Ok(reading));
            }
            assert_eq!(history.view.baseline.resting_w, resting, "at {watts} W");
        }
    }

    #[test]
    fn says_what_is_missing_and_keeps_a_bounded_history() {
        let now = Instant::now();
        let mut history = History::new(now, PERIOD);
        history.record(now, Err(Trouble::Failing("the GPU is lost".into())));
        assert_eq!(history.trace(now, now).unwrap_err(), "the GPU is lost");
        (0..2 * KEPT).for_each(|_| history.record(now, reading(None, 0, 121)));
        assert!(history.trace(now, now).unwrap_err().contains("no utilisation"));
        assert_eq!(history.samples.len(), KEPT);
    }

    #[test]
    fn silence_is_told_from_a_slow_start_and_from_an_error_and_clears() {
        let start = Instant::now();
        let (mut history, at) = (History::new(start, PERIOD), |s| start + Duration::from_secs(s));
        let silent = |seconds| Some(Trouble::Silent(Duration::from_secs(seconds)));
        assert_eq!(history.trouble(at(1)), Some(Trouble::Starting));
        assert_eq!(history.trouble(at(2)), silent(2));
        history.record(at(3), reading(Some(0), 0, 121));
        assert_eq!((history.trouble(at(4)), history.trouble(at(9))), (None, silent(6)));
        let lost = Trouble::Failing("the GPU is lost".into());
        history.record(at(10), Err(lost.clone()));
        assert_eq!((history.trouble(at(11)), history.age(at(11)).as_secs()), (Some(lost), 8));
        assert_eq!(history.trouble(at(20)), silent(10));
        history.record(at(21), reading(Some(0), 0, 121));
        assert_eq!(history.trouble(at(21)), None);
    }

    #[test]
    fn a_blocked_sampler_blocks_no_caller_and_is_reported() {
        let (readings, read) = mpsc::channel();
        let source = Source::sampling(move |_| read.recv().or(Err(Trouble::Starting))?);
        let monitor = Monitor::of(&source, PERIOD, false);
        let start = Instant::now();
        assert!(monitor.trace(start).unwrap_err().starts_with("NVML has not answered"));
        readings.send(reading(Some(100), 0, 121)).unwrap();
        assert!(soon(|| monitor.samples(start, LEAD_IN).len() == 1));
        assert!(soon(|| monitor.trace(start).is_err_and(|why| why.contains("not answered for"))));
        assert!(monitor.xids_since(start).is_empty());
        drop((monitor, source));
        assert!(soon(|| readings.send(reading(None, 0, 0)).is_err()), "the thread outlived it");
    }

    #[test]
    fn the_monitors_of_a_gpu_share_one_source_and_keep_their_own_periods() {
        assert!(Arc::ptr_eq(&Source::of("GPU-none"), &Source::of("GPU-none")));
        let (source, start) = (Source::sampling(|_| reading(Some(0), 0, 121)), Instant::now());
        let [fast, slow] =
            [PERIOD / 10, 1000 * PERIOD].map(|period| Monitor::of(&source, period, false));
        assert!(soon(|| fast.samples(start, LEAD_IN).len() > 5));
        assert_eq!(slow.samples(start, LEAD_IN).len(), 1);
    }

    #[test]
    fn a_gpu_that_nvml_cannot_open_gives_a_reason() {
        let monitor = Monitor::start("GPU-none", PERIOD);
        let named = |why: String| why.contains("no NVML") || why.contains("cannot open GPU-none");
        assert!(soon(|| monitor.trace(Instant::now()).is_err_and(named)));
    }
}
