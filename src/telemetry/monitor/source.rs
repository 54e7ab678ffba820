//! The two threads that call NVML for one GPU, however many monitors it has. A process has
//! crashed under driver 580 when three pairs began on one GPU at once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::History;
use crate::sync::lock;
use crate::telemetry::Trouble;
use crate::telemetry::sensor::{Reading, Sensor, XidEvents};

/// How long to wait before NVML is asked again for what it could not open.
pub const RETRY: Duration = Duration::from_secs(1);
/// How often a source with no monitor looks for one.
const IDLE: Duration = Duration::from_millis(50);

/// Its threads end soon after it is dropped, unless NVML holds them.
#[derive(Default)]
pub struct Source(Mutex<Vec<Weak<Mutex<History>>>>);

impl Source {
    /// It lasts as long as the process, or its successor could meet its threads inside NVML.
    pub fn of(uuid: &str) -> Arc<Source> {
        static SOURCES: Mutex<BTreeMap<String, Arc<Source>>> = Mutex::new(BTreeMap::new());
        lock(&SOURCES).entry(uuid.into()).or_insert_with(|| Source::start(uuid)).clone()
    }

    fn start(uuid: &str) -> Arc<Source> {
        let (sampled, watched) = (uuid.to_owned(), uuid.to_owned());
        let mut sensor = None;
        let source = Source::sampling(move |with_status| {
            let sensor = match &mut sensor {
                Some(sensor) => sensor,
                None => sensor.insert(Sensor::open(&sampled)?),
            };
            sensor.read(with_status).map_err(Trouble::Failing)
        });
        source.detach("nvml-xids", move |source| {
            // An Xid that came before the first monitor would be told to nobody.
            while source.upgrade().is_some_and(|source| lock(&source.0).is_empty()) {
                thread::sleep(IDLE);
            }
            while let Err(error) = collect_xids(&watched, &source) {
                warn_once(format!("Xids are not recorded: {error}"));
                tell(&source, |history| history.miss_xids(error.clone()));
                thread::sleep(RETRY);
            }
        });
        source
    }

    /// `read` may block for ever. It is told whether any monitor wants the status.
    pub fn sampling(
        mut read: impl FnMut(bool) -> Result<Reading, Trouble> + Send + 'static,
    ) -> Arc<Source> {
        let source = Arc::new(Source::default());
        source.detach("nvml-samples", move |source| {
            while source.strong_count() > 0 {
                let mut wishes = Vec::new();
                tell(&source, |history| wishes.push(history.wish()));
                let Some(period) = wishes.iter().map(|(period, _)| *period).min() else {
                    thread::sleep(IDLE);
                    continue;
                };
                let reading = read(wishes.iter().any(|(_, with_status)| *with_status));
                tell(&source, |history| history.offer(Instant::now(), &reading, period));
                thread::sleep(if matches!(reading, Err(Trouble::Absent(_))) {
                    RETRY
                } else {
                    period
                });
            }
        });
        source
    }

    pub fn serve(&self, history: &Arc<Mutex<History>>) {
        lock(&self.0).push(Arc::downgrade(history));
    }

    fn detach(self: &Arc<Source>, name: &str, work: impl FnOnce(Weak<Source>) + Send + 'static) {
        let source = Arc::downgrade(self);
        if let Err(error) = thread::Builder::new().name(name.into()).spawn(|| work(source)) {
            tracing::warn!("cannot start the thread {name}: {error}");
        }
    }
}

/// Calls `news` for each monitor that is still there.
fn tell(source: &Weak<Source>, mut news: impl FnMut(&mut History)) {
    let Some(source) = source.upgrade() else { return };
    lock(&source.0).retain(|history| history.upgrade().map(|it| news(&mut lock(&it))).is_some());
}

fn collect_xids(uuid: &str, source: &Weak<Source>) -> Result<(), String> {
    let events = XidEvents::open(uuid)?;
    while source.strong_count() > 0 {
        let xid = events.wait()?;
        tell(source, |history| history.hear(xid));
    }
    Ok(())
}

/// Each GPU, and each retry, would say the same.
fn warn_once(warning: String) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if lock(&GIVEN).insert(warning.clone()) {
        tracing::warn!("{warning}");
    }
}
