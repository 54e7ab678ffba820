//! When to leave a GPU alone: while another process computes on it, and while it is hot.
//!
//! Processes are counted and not identified, since in a container NVML gives the host's process
//! ids, or none. During a round stressd has one or two on the GPU, and between rounds none.

use std::time::{Duration, Instant};

use crate::config;

/// A worker that has just ended may be listed a moment longer.
const LINGER: Duration = Duration::from_secs(2);
/// A GPU that was too hot must get this far below the limit.
const COOLING_C: u32 = 10;

#[derive(Clone, Copy, Debug, Default)]
pub struct TenancyReading {
    pub compute_processes: Option<usize>,
    pub temperature_c: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Advice {
    Use,
    /// Go on with a round, and start none.
    Unsure,
    Leave(String),
}

#[derive(Default)]
pub struct Tenancy {
    crowded_since: Option<Instant>,
    tenant_last_seen: Option<Instant>,
    hot: bool,
}

impl Tenancy {
    pub fn advise(
        &mut self,
        now: Instant,
        reading: TenancyReading,
        own_processes: usize,
        settings: &config::DaemonConfig,
    ) -> Advice {
        let crowded = settings.pause_for_others && reading.compute_processes > Some(own_processes);
        self.crowded_since = crowded.then(|| self.crowded_since.unwrap_or(now));
        if self.crowded_since.is_some_and(|since| now - since >= LINGER) {
            self.tenant_last_seen = Some(now);
        }
        let limit = settings.max_temperature;
        let threshold = if self.hot { limit.saturating_sub(COOLING_C) + 1 } else { limit };
        self.hot = reading.temperature_c >= Some(threshold);
        if self.tenant_last_seen.is_some_and(|seen| now - seen < settings.idle) {
            Advice::Leave("another process is using the GPU, or just was".into())
        } else if self.hot {
            Advice::Leave(format!("the GPU reached {limit} °C, and is cooling down"))
        } else if crowded {
            Advice::Unsure
        } else {
            Advice::Use
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    /// Each step is a second: processes, temperature, how many are its own, and the advice's letter.
    fn check(settings: &str, steps: &[(Option<usize>, u32, usize, char)]) {
        let settings = Config::parse(&format!("[daemon]\n{settings}")).unwrap().daemon;
        let (start, mut tenancy) = (Instant::now(), Tenancy::default());
        for (second, &(compute_processes, degrees, own, expected)) in (0..).zip(steps) {
            let reading = TenancyReading { compute_processes, temperature_c: Some(degrees) };
            let now = start + Duration::from_secs(second);
            let advice = match tenancy.advise(now, reading, own, &settings) {
                Advice::Use => 'u',
                Advice::Unsure => '?',
                Advice::Leave(_) => 'l',
            };
            assert_eq!(advice, expected, "at second {second}");
        }
    }

    #[test]
    fn its_own_worker_is_no_tenant_even_if_it_lingers_or_is_not_listed() {
        let own = [[(Some(1), 40, 1, 'u'); 3], [(Some(2), 40, 2, 'u'); 3]].concat();
        let lingering = [(Some(1), 40, 0, '?'), (Some(0), 40, 0, 'u')];
        let unlisted = [(Some(0), 40, 1, 'u'), (None, 40, 1, 'u'), (None, 40, 0, 'u')];
        check("", &[&own[..], &lingering, &unlisted].concat());
    }

    #[test]
    fn a_tenant_gets_the_gpu_until_it_has_been_gone_for_a_while() {
        let arrives = ['?', '?', 'l'].map(|advice| (Some(2), 40, 1, advice));
        let alone = [(Some(1), 40, 0, 'l'); 4];
        let gone = [(Some(0), 40, 0, 'l'), (Some(0), 40, 0, 'u')];
        check("idle_seconds = 2", &[&arrives[..], &alone, &gone].concat());
        check("pause_for_others = false", &[(Some(2), 40, 1, 'u'); 3]);
    }

    #[test]
    fn a_hot_gpu_rests_until_it_is_well_below_the_limit() {
        let steps = [(79, 'u'), (80, 'l'), (71, 'l'), (70, 'u'), (79, 'u')];
        check("max_temperature = 80", &steps.map(|(degrees, advice)| (None, degrees, 1, advice)));
    }
}
