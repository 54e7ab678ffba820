//! When a lack of progress is a hang. A workload's kernels never wait long for good reason. A user's may
//! be slow, sleep, or wait for the host or a peer, so only the controls can tell how long is too long.

use std::time::Duration;

use super::NvmlVerdict;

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
/// No fuse says where it stands, so it needs longer than one that has a fuse.
const UNFUSED_WAIT: Duration = Duration::from_secs(2);
/// A display's watchdog ends a kernel after 7 s. By then it must have been dumped.
const BEFORE_THE_WATCHDOG: Duration = Duration::from_secs(4);
const REPEATED_WAIT: Duration = Duration::from_millis(200);
const REPEATED_SILENCE: Duration = Duration::from_millis(600);

/// How long each symptom may last under one reading of NVML. `None` is for ever.
#[derive(Clone, Copy, Debug, Default)]
pub struct Deadlines {
    standing: Option<Duration>,
    silence: Option<Duration>,
}

impl Deadlines {
    /// The one rule by which a hang is told, for a worker and for a command.
    pub fn are_past(self, Symptoms { standing, silence, stalled, .. }: &Symptoms) -> bool {
        let is_past = |age: &Duration, limit: Option<Duration>| {
            limit.is_some_and(|limit| !age.is_zero() && age.saturating_sub(*stalled) >= limit)
        };
        is_past(standing, self.standing) || is_past(silence, self.silence)
    }

    pub fn is_none(self) -> bool {
        self.standing.is_none() && self.silence.is_none()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct WorkloadTimeouts {
    /// With a blown fuse that stands: how long NVML gets at least, and at most, to back it up.
    pub standing: (Duration, Duration),
    /// With no fuse, if NVML shows the hang signature.
    pub unfused: Duration,
    /// Whatever NVML shows.
    at_most: Duration,
}

impl WorkloadTimeouts {
    /// Under a display's watchdog a hang must be caught before the driver ends the kernel.
    pub fn new(unfused: Duration, watchdog: bool) -> WorkloadTimeouts {
        let ms = Duration::from_millis;
        WorkloadTimeouts {
            standing: (ms(600), if watchdog { ms(900) } else { ms(2500) }),
            unfused: if watchdog { unfused.min(ms(1000)) } else { unfused },
            at_most: if watchdog { BEFORE_THE_WATCHDOG } else { Duration::MAX },
        }
    }

    /// Of a hang that has been confirmed. The hang signature takes a third of a second to show.
    pub fn for_repeats(self) -> WorkloadTimeouts {
        WorkloadTimeouts { unfused: self.unfused / 3, ..self }
    }

    /// Unless the host `only_waits`, a library may be loading its code.
    pub fn deadlines(&self, is_fused: bool, only_waits: bool, nvml: NvmlVerdict) -> Deadlines {
        let is_backed = nvml == NvmlVerdict::HangSignature;
        let standing = if is_backed { self.standing.0 } else { self.standing.1 };
        let silence = match nvml {
            NvmlVerdict::HangSignature => Some(self.unfused),
            // A slow kernel is no hang, and neither is one that shares the GPU.
            NvmlVerdict::Working => only_waits.then_some(30 * self.unfused),
            NvmlVerdict::Unknown => only_waits.then_some(4 * self.unfused),
            NvmlVerdict::Idle => None,
        };
        let silence = silence.filter(|_| !is_fused).map(|limit| limit.min(self.at_most));
        Deadlines { standing: is_fused.then_some(standing), silence }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CommandTimeouts {
    pub timeout: Option<Duration>,
    /// The longest wait of the controls, if they ran to their end.
    pub longest_in_controls: Option<Duration>,
    /// A line that was pasted into a kernel may make a healthy wait last this long.
    pub slowed_by_line: Duration,
    /// `hang.deadline_seconds`.
    pub unfused: Duration,
    pub repeats: Option<Repeat>,
    /// A display's watchdog limits the length of the GPU's kernels.
    pub watchdog: bool,
    /// It has ended a kernel of this command.
    pub watchdog_has_fired: bool,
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

impl CommandTimeouts {
    /// `nvml` judges the time of the longest symptom.
    pub fn deadlines(&self, symptoms: &Symptoms, nvml: NvmlVerdict) -> Deadlines {
        let learnt = |least: Duration| {
            let least = least.max(self.slowed_by_line);
            self.longest_in_controls.map(|longest| (MARGIN * longest).max(least))
        };
        let fused = if symptoms.polls_memory { POLLING_WAIT } else { BARRIER_WAIT };
        let (standing, silence) = match nvml {
            NvmlVerdict::Idle => ([None; 2], [None; 2]),
            NvmlVerdict::HangSignature => {
                let at_most = Some(self.timeout.unwrap_or(SIGNATURE_TIMEOUT));
                // A kernel that waits for requests stands for ever, and its host does not wait for it.
                let awaited = at_most.filter(|_| symptoms.silence > symptoms.stalled);
                let unfused = self.unfused.max(UNFUSED_WAIT).max(fused);
                ([learnt(fused), awaited], [learnt(unfused), at_most])
            }
            NvmlVerdict::Working | NvmlVerdict::Unknown => {
                let for_each = self.timeout.unwrap_or(TIMEOUT);
                let for_all = for_each.checked_mul(symptoms.unseen_launches.max(1));
                ([learnt(fused).map(|limit| UNBACKED * limit), None], [for_all, None])
            }
        };
        let of_repeat = |repeat, least| learnt(least).filter(|_| self.repeats == Some(repeat));
        let repeated =
            of_repeat(Repeat::Unfused, REPEATED_SILENCE).filter(|_| nvml != NvmlVerdict::Idle);
        let last_chance = self.last_chance(symptoms, nvml);
        let awaited = last_chance.filter(|_| symptoms.silence > symptoms.stalled);
        let soonest =
            |limits: [[Option<Duration>; 2]; 2]| limits.into_iter().flatten().flatten().min();
        Deadlines {
            standing: soonest([standing, [of_repeat(Repeat::Fused, REPEATED_WAIT), awaited]]),
            silence: soonest([silence, [repeated, last_chance]]),
        }
    }

    /// For a dump of a kernel that the watchdog is about to end. The wait must be one that no healthy
    /// run is known to have, and `--timeout` has the last word.
    fn last_chance(&self, symptoms: &Symptoms, nvml: NvmlVerdict) -> Option<Duration> {
        let outlasts_the_controls =
            self.longest_in_controls.map(|longest| 2 * longest < BEFORE_THE_WATCHDOG);
        // A queue of short kernels may take longer than the watchdog allows one.
        let is_one_kernel = symptoms.unseen_launches <= 1 || self.watchdog_has_fired;
        let is_suspect = match (nvml, outlasts_the_controls) {
            (NvmlVerdict::Idle, _) | (_, Some(false)) => false,
            (NvmlVerdict::HangSignature, Some(true)) => true,
            (NvmlVerdict::HangSignature, None) | (_, Some(true)) => is_one_kernel,
            (_, None) => self.watchdog_has_fired,
        };
        (self.watchdog && self.timeout.is_none() && is_suspect).then_some(BEFORE_THE_WATCHDOG)
    }
}

#[cfg(test)]
mod tests {
    use super::NvmlVerdict::*;
    use super::*;

    /// The tenths of a second after which it is a hang, if within half an hour.
    fn after(
        timeouts: CommandTimeouts,
        stands: bool,
        awaited: bool,
        like: Symptoms,
        nvml: NvmlVerdict,
    ) -> Option<u32> {
        (1..18_000).find(|&tenths| {
            let age = |counts: bool| Duration::from_millis(100) * tenths * counts.into();
            let symptoms = Symptoms { standing: age(stands), silence: age(awaited), ..like };
            timeouts.deadlines(&symptoms, nvml).are_past(&symptoms)
        })
    }

    #[test]
    fn the_limit_depends_on_the_controls_the_fuses_and_nvml() {
        let seconds = Duration::from_secs;
        let control = CommandTimeouts { unfused: seconds(2), ..CommandTimeouts::default() };
        let stalled = CommandTimeouts { longest_in_controls: Some(Duration::ZERO), ..control };
        let slow = CommandTimeouts { longest_in_controls: Some(seconds(3)), ..control };
        let timed = CommandTimeouts { timeout: Some(seconds(5)), ..control };
        let repeat = CommandTimeouts { repeats: Some(Repeat::Fused), ..stalled };
        let unfused_repeat = CommandTimeouts { repeats: Some(Repeat::Unfused), ..stalled };
        let with_line = CommandTimeouts { slowed_by_line: seconds(3), ..unfused_repeat };
        let (plain, polls) =
            (Symptoms::default(), Symptoms { polls_memory: true, ..Symptoms::default() });
        let fired = CommandTimeouts { watchdog_has_fired: true, ..control };
        let on_display = |timeouts| CommandTimeouts { watchdog: true, ..timeouts };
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
            (unfused_repeat, false, true, plain, HangSignature, Some(6)),
            (with_line, false, true, plain, HangSignature, Some(30)),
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
            (on_display(control), false, true, plain, HangSignature, Some(40)),
            (on_display(control), false, true, queue, HangSignature, Some(200)),
            (on_display(fired), false, true, queue, Working, Some(40)),
            (on_display(control), false, true, plain, Working, Some(6000)),
            (on_display(stalled), false, true, plain, Unknown, Some(40)),
            (on_display(stalled), true, true, plain, Working, Some(40)),
            (on_display(stalled), false, true, queue, Working, None),
            (on_display(slow), false, true, plain, HangSignature, Some(120)),
            (on_display(timed), false, true, plain, HangSignature, Some(50)),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(after(timeouts, stands, awaited, like, nvml), expected, "row {row}");
        }
    }
}
