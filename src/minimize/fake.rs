//! A seeded fake GPU with a flaky bug, which keeps the accounts of what it was asked.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Oracle, Probe};
use crate::case::{Case, CoRunner, Conditions, Params, Pick, Plan, Site, Stall, Value, Visits};
use crate::finding::Observation;
use crate::verdict::{Failure, Fault, Hang, StuckWait};
use crate::workload::Knob;

pub const KNOBS: &[Knob] = &[
    Knob::size("m", 1, 4096),
    Knob::size("n", 1, 4096),
    Knob::size("k", 1, 250_000),
    Knob::ints("stages", &[2, 3, 4, 5]),
    Knob::ints("warps", &[4, 8]),
    Knob::names("dtype", &["fp16", "bf16", "tf32"]),
];

pub const SITES: u32 = 24;

/// One place where a trial may fail.
pub struct Chance {
    pub launches: Pick,
    pub cta: u32,
    /// In each of those launches.
    pub probability: f64,
}

impl Chance {
    pub fn each_launch(probability: f64) -> Vec<Chance> {
        vec![Chance { launches: Pick::ALL, cta: 0, probability }]
    }

    pub fn each_trial(probability: f64) -> Vec<Chance> {
        vec![Chance { launches: Pick::only(0), cta: 0, probability }]
    }
}

/// What a failure tells about its place.
#[derive(Clone, Copy)]
pub enum Tells {
    LaunchAndCta,
    Launch,
    Nothing,
}

pub struct Fake {
    pub bug: fn(&Case) -> Vec<Chance>,
    pub other_bug: fn(&Case) -> bool,
    pub tells: Tells,
    pub stop_after: u32,
    pub trials: u32,
    pub launches: u64,
    pub failures: u32,
    pub restarts: u32,
    pub variants: HashSet<Vec<Option<Value>>>,
    random: fastrand::Rng,
    /// The last case, and its chances.
    last: Option<(Case, Vec<Chance>)>,
}

impl Fake {
    pub fn new(seed: u64, tells: Tells, bug: fn(&Case) -> Vec<Chance>) -> Fake {
        Fake {
            bug,
            other_bug: |_| false,
            tells,
            stop_after: u32::MAX,
            trials: 0,
            launches: 0,
            failures: 0,
            restarts: 0,
            variants: HashSet::new(),
            random: fastrand::Rng::with_seed(seed),
            last: None,
        }
    }

    /// Runs the case until it fails, as a search would, and opens new accounts.
    pub fn observe(&mut self, case: Case) -> Observation {
        let hit = |probe| if let Probe::Hit(failure) = probe { Some(failure) } else { None };
        let failure = (0..100_000).find_map(|_| hit(self.trial(&case))).expect("it never fails");
        (self.trials, self.launches, self.failures) = (0, 0, 0);
        Observation { case, failure }
    }

    pub fn true_rate(&self, case: &Case) -> f64 {
        let passes = |chance: &Chance| {
            (1.0 - chance.probability)
                .powi(chance.launches.below(case.conditions.burst).count() as i32)
        };
        1.0 - (self.bug)(case).iter().map(passes).product::<f64>()
    }

    fn failure(&self, launch: u32, cta: u32) -> Failure {
        let fault = |launch| Failure::Fault(Fault { error: "fault".into(), launch });
        match self.tells {
            Tells::Nothing => fault(None),
            Tells::Launch => fault(Some(launch)),
            Tells::LaunchAndCta => {
                let wait =
                    StuckWait { site: site(0), launch, cta, warp: 1, address: 0, parity: None };
                Failure::Hang(Hang { waits: vec![wait], launch: Some(launch), forced: true })
            }
        }
    }
}

impl Oracle for Fake {
    fn trial(&mut self, case: &Case) -> Probe {
        assert!(self.trials <= self.stop_after, "a trial was asked for after a stop");
        if self.last.as_ref().is_none_or(|(last, _)| last != case) {
            if self.geometry(case).is_none() {
                return Probe::Invalid;
            }
            let claim = |case: &Case| case.conditions.claimed_sms;
            self.restarts +=
                u32::from(self.last.iter().any(|(last, _)| claim(last) != claim(case)));
            self.variants.insert(
                KNOBS[3..].iter().map(|knob| case.params.get(knob.name).cloned()).collect(),
            );
            self.last = Some((case.clone(), (self.bug)(case)));
        }
        self.trials += 1;
        if self.trials > self.stop_after {
            return Probe::Stop;
        }
        self.launches += u64::from(case.conditions.burst);
        if (self.other_bug)(case) {
            self.failures += 1;
            return Probe::Other;
        }
        let chances = self.last.iter().flat_map(|(_, chances)| chances);
        let strikes = chances.filter(|chance| chance.probability > 0.0).filter_map(|chance| {
            let passes = (1.0 - self.random.f64()).ln() / (-chance.probability).ln_1p();
            Some((chance.launches.below(case.conditions.burst).nth(passes as usize)?, chance.cta))
        });
        let Some((launch, cta)) = strikes.min() else { return Probe::Miss };
        self.failures += 1;
        Probe::Hit(self.failure(launch, cta))
    }

    fn geometry(&self, case: &Case) -> Option<(u32, u32)> {
        case.conditions.validate().and(case.plan.validate()).ok()?;
        (size(case, "k") >= size(case, "stages")).then(|| (ctas(case), size(case, "warps")))
    }
}

pub fn size(case: &Case, name: &str) -> u32 {
    case.params.int(name).unwrap()
}

pub fn ctas(case: &Case) -> u32 {
    size(case, "m").div_ceil(128) * size(case, "n").div_ceil(128)
}

pub fn site(line: u32) -> Site {
    Site::example("ld.shared", line, &format!("line_{line}();"))
}

/// A chance for each CTA that takes a stall for which `probability` is not 0. Stalls in these tests
/// pick either all launches or one of each `every`, so the first launch of a pick speaks for it.
pub fn stalled(case: &Case, probability: impl Fn(&Stall, u32) -> f64) -> Vec<Chance> {
    let stalls = &case.plan.stalls;
    let mut chances = Vec::new();
    for (index, stall) in stalls.iter().enumerate() {
        for cta in stall.ctas.below(ctas(case)) {
            let probability = probability(stall, cta);
            let ahead = stalls[..index].iter().filter(|other| {
                other.launches.contains(stall.launches.first) && other.ctas.contains(cta)
            });
            if probability > 0.0 && ahead.count() < Plan::STALLS_PER_CTA {
                chances.push(Chance { launches: stall.launches, cta, probability });
            }
        }
    }
    chances
}

/// A large case with every condition but a claim on, and `stalls` random stalls on 16 x 32 rows.
pub fn messy_case(seed: u64, stalls: u32) -> Case {
    let mut random = fastrand::Rng::with_seed(seed);
    let params = Params::default()
        .with("m", random.u32(700..1400))
        .with("n", random.u32(90..170) * 8 + 3)
        .with("k", random.u32(400..3000) * 64 + 16)
        .with("stages", 5_u32)
        .with("warps", 8_u32)
        .with("dtype", "tf32");
    let sites: Vec<Arc<Site>> = (0..SITES).map(|line| Arc::new(site(line))).collect();
    let conditions = Conditions {
        burst: 16 << random.u32(0..7),
        streams: 3,
        graph: true,
        dirty_workspace: true,
        co_runner: CoRunner::Bandwidth,
        ..Conditions::default()
    };
    let stall = |index: u32| {
        let count = random.u16(1..=4);
        Stall {
            site: sites[random.usize(..sites.len())].clone(),
            launches: Pick { first: index % 16, every: 16 },
            ctas: Pick { first: index / 16, every: 32 },
            warps: [1 << random.u32(0..8), 0xf0, u32::MAX][random.usize(..3)],
            visits: Visits { skip: random.u16(0..12), count },
            ns: 100 << random.u32(0..9),
        }
    };
    let plan = Plan { stalls: (0..stalls).map(stall).collect() };
    Case { conditions, plan, data_seed: 77, ..Case::plain("fake", params) }
}
