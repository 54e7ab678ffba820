//! When a user's process hangs. Its kernels may be slow, sleep, or wait for the host or a peer, so
//! only the controls can tell how long is too long.

use std::time::Duration;

use crate::verdict::NvmlVerdict;

/// With no `--timeout`: under NVML's hang signature, and whatever NVML shows.
const SIGNATURE_TIMEOUT: Duration = Duration::from_secs(20);
const TIMEOUT: Duration = Duration::from_secs(600);
/// A stalled run may wait this many times as long as the controls did.
const MARGIN: u32 = 4;
/// And this many times as long again where NVML does not back the hang up, as on a shared GPU.
const UNBACKED: u32 = 10;
const BARRIER_WAIT: Duration = Duration::from_secs(1);
/// A poll of memory may be waiting for the host or for another GPU.
const POLLING_WAIT: Duration = Duration::from_secs(3);
const REPEATED_WAIT: Duration = Duration::from_millis(200);
const REPEATED_SILENCE: Duration = Duration::from_millis(600);

#[derive(Clone, Copy, Debug, Default)]
pub struct Timeouts {
    pub timeout: Option<Duration>,
    /// The longest wait of the controls, if they ran to their end.
    pub longest_in_controls: Option<Duration>,
    /// `hang.deadline_seconds`.
    pub unfused: Duration,
    pub repeats: Option<Repeat>,
}

/// A hang that has been confirmed already, and is now caught early and not dumped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repeat {
    Fused,
    Unfused,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Symptoms {
    /// The age of the oldest fused wait that stands.
    pub standing: Duration,
    pub polls_memory: bool,
    /// How long the host has waited for a GPU on which no launch was seen to start.
    pub silence: Duration,
    /// The launches that may be running one after another unseen.
    pub unseen_launches: u32,
    /// What stressd's own stalls may have added to both times.
    pub stalled: Duration,
}

impl Symptoms {
    pub fn longest(&self) -> Duration {
        self.standing.max(self.silence)
    }
}

impl Timeouts {
    /// `nvml` judges the time of the longest symptom.
    pub fn is_hang(&self, symptoms: &Symptoms, nvml: NvmlVerdict) -> bool {
        let Symptoms { standing, polls_memory, silence, unseen_launches, stalled } = *symptoms;
        let [standing, silence] = [standing, silence].map(|age| age.saturating_sub(stalled));
        let learnt =
            |least: Duration| self.longest_in_controls.map(|longest| (MARGIN * longest).max(least));
        let outlasts = |age: Duration, least| learnt(least).is_some_and(|limit| age >= limit);
        let fused = if polls_memory { POLLING_WAIT } else { BARRIER_WAIT };
        let timeout = self.timeout.unwrap_or(TIMEOUT);
        // A kernel that waits for requests stands for ever, and its host does not wait for it.
        let awaited = if silence.is_zero() { silence } else { standing.max(silence) };
        let repeated = match self.repeats {
            Some(Repeat::Fused) => outlasts(standing, REPEATED_WAIT),
            Some(Repeat::Unfused) => {
                outlasts(silence, REPEATED_SILENCE) && nvml != NvmlVerdict::Idle
            }
            None => false,
        };
        repeated
            || match nvml {
                NvmlVerdict::Idle => false,
                NvmlVerdict::HangSignature => {
                    outlasts(standing, fused)
                        || outlasts(silence, self.unfused.max(fused))
                        || awaited >= self.timeout.unwrap_or(SIGNATURE_TIMEOUT)
                }
                NvmlVerdict::Working | NvmlVerdict::Unknown => {
                    outlasts(standing / UNBACKED, fused)
                        || silence / unseen_launches.max(1) >= timeout
                }
            }
    }
}

#[cfg(test)]
mod tests {
    use super::NvmlVerdict::*;
    use super::*;

    /// The tenths of a second after which it is a hang, if within half an hour.
    fn after(
        timeouts: Timeouts,
        stands: bool,
        awaited: bool,
        like: Symptoms,
        nvml: NvmlVerdict,
    ) -> Option<u32> {
        (1..18_000).find(|&tenths| {
            let age = |counts: bool| Duration::from_millis(100) * tenths * counts.into();
            timeouts
                .is_hang(&Symptoms { standing: age(stands), silence: age(awaited), ..like }, nvml)
        })
    }

    #[test]
    fn the_limit_depends_on_the_controls_the_fuses_and_nvml() {
        let seconds = Duration::from_secs;
        let control = Timeouts { unfused: seconds(2), ..Timeouts::default() };
        let stalled = Timeouts { longest_in_controls: Some(Duration::ZERO), ..control };
        let slow = Timeouts { longest_in_controls: Some(seconds(3)), ..control };
        let timed = Timeouts { timeout: Some(seconds(5)), ..control };
        let repeat = Timeouts { repeats: Some(Repeat::Fused), ..stalled };
        let (plain, polls) =
            (Symptoms::default(), Symptoms { polls_memory: true, ..Symptoms::default() });
        let queue = Symptoms { unseen_launches: 50, ..plain };
        for (row, (timeouts, stands, awaited, like, nvml, expected)) in [
            (stalled, true, false, plain, HangSignature, Some(10)),
            (stalled, true, true, polls, HangSignature, Some(30)),
            (stalled, true, true, plain, Working, Some(100)),
            (stalled, false, true, plain, HangSignature, Some(20)),
            (
                stalled,
                false,
                true,
                Symptoms { stalled: seconds(7), ..plain },
                HangSignature,
                Some(90),
            ),
            (stalled, false, true, plain, Working, Some(6000)),
            (stalled, false, true, plain, Idle, None),
            (stalled, false, false, plain, HangSignature, None),
            (slow, true, true, polls, HangSignature, Some(120)),
            (control, true, true, plain, HangSignature, Some(200)),
            (control, true, false, polls, HangSignature, None),
            (timed, false, true, plain, Working, Some(50)),
            (timed, false, true, queue, Working, Some(2500)),
            (timed, false, true, queue, HangSignature, Some(50)),
            (repeat, true, true, plain, Unknown, Some(2)),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(after(timeouts, stands, awaited, like, nvml), expected, "row {row}");
        }
    }
}
