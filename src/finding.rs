//! A finding: all that is known about one bug, as the corpus stores it in `finding.json`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::capture::CaptureOrigin;
use crate::case::{Build, Case, Frame, Need, Pick, Program, Site, Stall};
use crate::device::Device;
use crate::search::program::RunPlan;
use crate::verdict::{Evidence, Failure, Rate, Signature, Sought};

pub const FINDING_VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub version: u32,
    /// The family, the kind and the symptom.
    pub signature: Signature,
    /// The conditions that proved necessary. With the signature they make the id.
    pub needs: BTreeSet<Need>,
    /// The limits that the cases were drawn for.
    pub device: Device,
    /// The text of the kernel files that failed, if they were not the built-in ones.
    #[serde(default)]
    pub edited_sources: BTreeMap<String, String>,
    /// The user's command that failed, if it was no workload.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<Program>,
    /// The launch that failed, if it was a captured one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capture: Option<CaptureOrigin>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leads: Option<Leads>,
    /// The case that first failed, and how.
    pub first: Observation,
    /// The shrunk case, how it fails, and its rate.
    pub minimal: Option<Minimal>,
    /// Of the minimal case if that was confirmed in place, or else of the first.
    pub evidence: Evidence,
    /// One for each GPU and driver that saw it. The first is where the stored case was measured.
    pub sightings: Vec<Sighting>,
    /// The minimal case with one thing changed at a time.
    #[serde(default)]
    pub experiments: Vec<Variation>,
    /// The minimal case with its stall moved and resized.
    #[serde(default)]
    pub stall_sweep: Vec<SweepCell>,
    /// The access that came late, and the one that overtook it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sides: Option<Sides>,
    /// Changes that a user could make. Here and in `experiments`, 0 trials means not measured.
    #[serde(default)]
    pub workarounds: Vec<Workaround>,
    /// Verified with its rate, or not verified with the reason.
    pub reproducer: Option<Reproducer>,
    /// Why it does not fail runs, if it is muted.
    pub muted: Option<String>,
    /// What was left unmeasured, and why.
    #[serde(default)]
    pub not_covered: Vec<String>,
    /// The run ended before the work on it had.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_cut_short: bool,
}

/// What the runs of a user's command have shown, beside the minimal case or in its place.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Leads {
    /// The runs under stalls that failed like this, in the search and in minimising.
    pub stalled_runs: Rate,
    /// Of one that was not minimised: the kernels whose stalls have not been ruled out. Of one that
    /// needs no stall: those whose build it depends on.
    pub suspects: Vec<Suspect>,
    /// The end of what it printed, where the failure itself does not hold that.
    pub output: String,
    /// Other stalls that bring on a failure with this signature, which may be another bug's.
    pub other_stalls: Vec<Stall>,
    /// Of one that needs no stall: its rate in each build that was run, and with nothing of stressd's.
    pub by_build: BTreeMap<Build, Rate>,
    pub without_stressd: Rate,
    /// The instructions around its stall, where that is in machine code with no source lines.
    pub instructions: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to_paste: Option<PastedLine>,
}

/// A line with which the user's own kernel was built, and seen to fail with no stall of stressd's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PastedLine {
    pub code: String,
    pub above: Frame,
    pub rate: Rate,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspect {
    pub symbol: String,
    pub site_count: usize,
    /// The first few of them.
    pub sites: Vec<Site>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    pub case: Case,
    pub failure: Failure,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Minimal {
    pub case: Case,
    pub failure: Failure,
    /// Measured after shrinking, on trials that played no part in choosing the case.
    pub rate: Rate,
    /// Shrinking ran until nothing more could go, and was not cut short by a budget.
    pub complete: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sighting {
    pub environment: Environment,
    /// Hits in searches; repeats made to shrink or replay it do not count.
    pub hits: u64,
    /// RFC 3339, in UTC.
    pub first_seen: String,
    pub last_seen: String,
    /// The ids of the shipped findings whose own cases were seen to fail here too.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub failing_shipped_cases: BTreeSet<String>,
}

/// It holds no host name, user name or path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Environment {
    pub gpu: String,
    pub uuid: String,
    /// Such as `9.0`.
    pub capability: String,
    pub driver: String,
    /// The CUDA version that the driver supports.
    pub cuda: String,
    /// Versions by name: NVRTC, ptxas, cuBLASLt.
    pub libraries: BTreeMap<String, String>,
    pub os: String,
    /// The `CUDA_*`, `CUBLAS*` and `NVIDIA_*` variables that were set.
    pub variables: BTreeMap<String, String>,
    pub stressd: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Variation {
    /// Such as "no stall" or "stages=3, not 2".
    pub change: String,
    /// With no trials, the budget did not reach it.
    pub rate: Rate,
    /// It is the case with no stall.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_control: bool,
}

/// The two accesses of a race.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sides {
    /// The minimal stall, at the last site where it still fails.
    pub late: Stall,
    pub overtaker: Option<Overtaker>,
    /// The source lines around them, numbered and marked.
    pub excerpt: Vec<String>,
}

/// The last site at which holding other warps back cures the failure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overtaker {
    pub site: Site,
    /// If holding back one is enough.
    pub warp: Option<u32>,
    /// `None` unless a stall in one CTA fails.
    pub is_in_the_same_cta: Option<bool>,
    pub passed_trials: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SweepCell {
    pub site: Site,
    pub ns: u32,
    pub rate: Rate,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workaround {
    pub change: String,
    pub rate: Rate,
    /// Its time for a launch over that of the failing case.
    pub relative_time: Option<f64>,
    /// Why it could not be tried.
    pub not_tried: Option<String>,
    /// It only lets the library choose its algorithm again, as some of the others do too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_control: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "kebab-case")]
pub enum Reproducer {
    /// Built with nvcc and seen to fail in a fresh process.
    Verified {
        rate: Rate,
        /// The length of each stall, as retuned for the reproducer.
        stall_ns: Vec<u32>,
        /// And the CTAs of each, where they were recorded.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        stall_ctas: Vec<Pick>,
        /// The source build never failed, so `repro.cu` loads the rewritten PTX beside it.
        from_ptx: bool,
        /// Of a captured launch: how much of `repro.data` is still the program's own.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        program_data_bytes: Option<u64>,
    },
    NotVerified {
        reason: String,
    },
}

impl Variation {
    pub fn control(rate: Rate) -> Variation {
        Variation { change: "no stall".into(), rate, is_control: true }
    }
}

impl Environment {
    /// What sets one sighting apart from another.
    fn key(&self) -> (&String, &String, &BTreeMap<String, String>) {
        (&self.uuid, &self.driver, &self.libraries)
    }
}

impl Sighting {
    fn key(&self) -> impl PartialEq {
        self.environment.key()
    }

    /// In order even if the clock was set back between two hits.
    fn period(&self) -> [&str; 2] {
        let mut ends = [self.first_seen.as_str(), self.last_seen.as_str()];
        ends.sort_unstable();
        ends
    }
}

impl fmt::Display for Reproducer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Reproducer::Verified { rate, .. } => write!(f, "verified, and failed in {rate}"),
            Reproducer::NotVerified { reason } => write!(f, "not verified: {reason}"),
        }
    }
}

impl Finding {
    pub fn new(
        first: Observation,
        device: Device,
        evidence: Evidence,
        sighting: Sighting,
    ) -> Finding {
        Finding {
            version: FINDING_VERSION,
            signature: Signature::of(&first.case.workload, &first.failure),
            needs: BTreeSet::new(),
            device,
            edited_sources: BTreeMap::new(),
            program: None,
            capture: None,
            leads: None,
            first,
            minimal: None,
            evidence,
            sightings: vec![sighting],
            experiments: Vec::new(),
            stall_sweep: Vec::new(),
            sides: None,
            workarounds: Vec::new(),
            reproducer: None,
            muted: None,
            not_covered: Vec::new(),
            is_cut_short: false,
        }
    }

    /// The name of its folder: lower-case letters, digits and hyphens, whatever the signature holds.
    pub fn id(&self) -> String {
        Finding::id_of(&self.signature, &self.needs)
    }

    pub fn id_of(signature: &Signature, needs: &BTreeSet<Need>) -> String {
        let Signature { version, family, kind, symptom } = signature;
        let needs = serde_json::json!(needs);
        let digest = Sha256::digest(format!("{version}\n{family}\n{kind}\n{symptom}\n{needs}"));
        let slug = family.chars().take(40).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' });
        let slug = slug.collect::<String>().to_ascii_lowercase();
        format!("{}-{kind}-{}", slug.trim_matches('-'), hex::encode(&digest[..4]))
    }

    pub fn title(&self) -> String {
        let needs: Vec<String> = self.needs.iter().map(Need::to_string).collect();
        match needs.is_empty() {
            true => self.signature.to_string(),
            false => format!("{}, with {}", self.signature, needs.join(" and ")),
        }
    }

    /// The case to replay: the minimal one if there is one.
    pub fn case(&self) -> &Case {
        self.minimal.as_ref().map_or(&self.first.case, |minimal| &minimal.case)
    }

    /// The plan of [`Finding::case`] for a run of a command.
    pub fn plan(&self) -> RunPlan {
        let of_program = self.program.as_ref().and_then(|program| program.kernel.as_ref());
        let of_stall = self.case().plan.stalls.first().map(|stall| &stall.site.function);
        let symbol = of_program.map(|kernel| &kernel.symbol).or(of_stall);
        let plan = RunPlan::stored(self.case(), symbol.map_or("", String::as_str));
        match &self.program {
            Some(program) => RunPlan { builds: program.builds.clone(), ..plan },
            // A workload's worker makes its own gaps.
            None => RunPlan { gap_us: 0, ..plan },
        }
    }

    /// How [`Finding::case`] failed.
    pub fn failure(&self) -> &Failure {
        self.minimal.as_ref().map_or(&self.first.failure, |minimal| &minimal.failure)
    }

    /// A user's kernel may hang at more or fewer waits from run to run, and is rebuilt.
    pub fn sought(&self) -> Sought {
        let signature = self.program.is_none().then(|| self.signature.clone());
        Sought { failure: self.failure().clone(), signature }
    }

    pub fn hits(&self) -> u64 {
        self.sightings.iter().fold(0, |hits, sighting| hits.saturating_add(sighting.hits))
    }

    pub fn sighting_in(&self, environment: &Environment) -> Option<&Sighting> {
        self.sightings.iter().find(|seen| seen.environment.key() == environment.key())
    }

    /// Counts new hits into the sighting of the same GPU, driver and libraries, or adds one.
    pub fn count_hits(&mut self, sighting: Sighting) {
        self.join_sighting(sighting, |known, new| known.hits.saturating_add(new.hits));
    }

    /// Puts the sighting of the place where the minimal case was measured first, as reports expect.
    pub fn measured_in(&mut self, sighting: Sighting) {
        let known = self.sightings.iter().position(|known| known.key() == sighting.key());
        let first = known.map_or(Sighting { hits: 1, ..sighting }, |at| self.sightings.remove(at));
        self.sightings.insert(0, first);
    }

    /// How often it failed with no stall, where that was tried.
    pub fn control(&self) -> Option<Rate> {
        self.experiments.iter().find(|tried| tried.is_control).map(|control| control.rate)
    }

    /// What was left unmeasured, as the work on it ends.
    pub fn set_not_covered(&mut self, gaps: Vec<String>, is_cut_short: bool) {
        let cut_short = "The run ended before all was measured; `stressd minimize` completes it";
        self.not_covered = gaps.into_iter().chain(is_cut_short.then(|| cut_short.into())).collect();
        self.is_cut_short = is_cut_short;
    }

    /// How far the work on it has come.
    pub fn progress(&self) -> impl PartialOrd + use<> {
        let minimal = self.minimal.as_ref().map(|it| (it.rate.hits > 0, it.complete));
        (self.is_verified(), minimal)
    }

    /// What a maintainer values in a report, the weightiest first.
    pub fn merit(&self) -> impl PartialOrd + use<> {
        let minimal = self.minimal.as_ref().map(|minimal| {
            let (at_least, _) = minimal.rate.interval();
            let few_stalls = std::cmp::Reverse(minimal.case.plan.stalls.len());
            (at_least >= 0.5, few_stalls, at_least)
        });
        (self.progress(), minimal, self.evidence.triage.is_some(), self.experiments.len())
    }

    pub fn is_verified(&self) -> bool {
        matches!(self.reproducer, Some(Reproducer::Verified { .. }))
    }

    /// Takes in a sighting from another corpus, which may hold hits that are counted here already.
    /// Only hits from periods that do not overlap are surely different ones, and only they add up.
    pub fn merge_hits(&mut self, sighting: Sighting) {
        self.join_sighting(sighting, |known, other| {
            let (ours, theirs) = (known.period(), other.period());
            match ours[1] < theirs[0] || theirs[1] < ours[0] {
                true => known.hits.saturating_add(other.hits),
                false => known.hits.max(other.hits),
            }
        });
    }

    fn join_sighting(&mut self, new: Sighting, hits: impl Fn(&Sighting, &Sighting) -> u64) {
        let Some(known) = self.sightings.iter_mut().find(|known| known.key() == new.key()) else {
            return self.sightings.push(new);
        };
        known.hits = hits(known, &new);
        let (ours, theirs) = (known.period(), new.period());
        (known.first_seen, known.last_seen) =
            (ours[0].min(theirs[0]).into(), ours[1].max(theirs[1]).into());
        known.failing_shipped_cases.extend(new.failing_shipped_cases);
    }

    /// Whether a failure with this signature, met under these conditions, is this bug again.
    pub fn explains(&self, signature: &Signature, case: &Case) -> bool {
        let conditions = &self.needs - &case.needs();
        self.signature == *signature
            && self.needs.is_superset(&case.needs())
            && conditions.is_subset(&case.conditions.in_force())
    }
}
