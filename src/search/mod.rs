//! Which cases a hunt runs.
//!
//! The search goes by episodes: one compiled variant of one workload, over many shapes and plans.
//! Those follow from the seed and the device alone, so a seed repeats them. Each episode's planner
//! then adds plans for the same shapes, by what fired.
//!
//! The workloads take turns, and CPU threads compile their episodes ahead of the GPU. The follow-ups go
//! first to the neighbours of any wait that lasted a quarter of a beat, and go on while the next variant
//! still compiles. Every other phase of episodes claims a lower SM count. `dealer` plans the stalls, here
//! and for a user's `program`, and `learner` keeps most of them to the sites that each warp reaches.

mod bursts;
mod conditions;
mod covered;
mod dealer;
mod draws;
mod hazard;
mod learner;
pub mod program;

use std::sync::Arc;

use arbitrary::Unstructured;
use fastrand::Rng;

pub use bursts::{Lesson, Planner};
pub use covered::Covered;
pub use hazard::Hazard;
pub use learner::{Cell, Learner};

use crate::case::{Case, Invalid, Params, Site};
use crate::device::Device;
use crate::recipe::{KernelSource, Recipe};
use crate::workload::cublaslt::{self, LoggedCall};
use crate::workload::{self, Workload, recipe_for};

/// An episode draws shapes until it has this many cases.
const CASES: usize = 72;
/// For a workload with no siblings: each trial has its own conditions and plan.
const TRIALS_PER_SHAPE: usize = 3;
const LOGGED_CALLS: usize = 64;
/// No trial that is drawn blind takes more device memory.
pub const MOST_MEMORY: u64 = 1 << 30;

/// What the cases are drawn from.
#[derive(Clone)]
pub enum Material {
    /// They take turns.
    Workloads(Vec<&'static dyn Workload>),
    /// The calls of a cuBLASLt log: first as they were, then in turn under drawn conditions and changed.
    /// With `logged_only` they are never changed, and no SM count is claimed.
    Log { calls: Arc<[LoggedCall]>, logged_only: bool },
}

impl Material {
    pub fn workloads(&self) -> Vec<&'static dyn Workload> {
        match self {
            Material::Workloads(workloads) => workloads.clone(),
            Material::Log { .. } => vec![&cublaslt::CublasLt],
        }
    }
}

pub struct Search {
    pub seed: u64,
    pub material: Material,
    pub device: Device,
}

pub struct Episode {
    pub cases: Vec<Case>,
    /// The one variant that all its cases run.
    pub source: Option<KernelSource>,
    /// These are logged calls on their first replay.
    pub first_replay: bool,
    /// The CTAs and warps of each case.
    geometry: Vec<(u32, u32)>,
    shortest_stall_ns: u32,
    plan_seed: u64,
}

impl Search {
    pub fn workload(&self, episode: u64) -> &'static dyn Workload {
        let workloads = self.material.workloads();
        workloads[episode as usize % workloads.len()]
    }

    fn rng(&self, purpose: u64, index: u64) -> Rng {
        let step = |state: u64, input: u64| Rng::with_seed(state ^ input).u64(..);
        Rng::with_seed([purpose, index].into_iter().fold(step(0, self.seed), step))
    }

    /// The cases of one episode, with no plans yet.
    pub fn episode(&self, index: u64) -> Result<Episode, Invalid> {
        let workload = self.workload(index);
        let mut rng = self.rng(0, index);
        let round = index / self.material.workloads().len() as u64;
        let mut claimed_sms = conditions::claim(round, self.rng(1, 0).f64(), &self.device);
        let mut first_replay = false;
        let groups = match &self.material {
            Material::Workloads(_) => {
                let device =
                    Device { sms: claimed_sms.unwrap_or(self.device.sms), ..self.device.clone() };
                let mut groups = draw_groups(workload, &device, &mut rng)?;
                // Last and from a stream of its own, so that it changes nothing of the others.
                groups.extend(special_group(workload, &device, &mut self.rng(2, index)));
                groups
            }
            Material::Log { calls, logged_only } => {
                let episodes_a_pass = calls.len().div_ceil(LOGGED_CALLS) as u64;
                let pass = index / episodes_a_pass;
                let calls = calls
                    .chunks(LOGGED_CALLS)
                    .nth((index % episodes_a_pass) as usize)
                    .unwrap_or_default();
                first_replay = pass == 0;
                claimed_sms = claimed_sms.filter(|_| !first_replay && !logged_only);
                logged_groups(calls, pass, *logged_only, &mut rng)
            }
        };
        let mut episode = Episode {
            cases: Vec::new(),
            source: None,
            first_replay,
            geometry: Vec::new(),
            shortest_stall_ns: self.device.timing().shortest_stall_ns,
            plan_seed: rng.u64(..),
        };
        for group in groups {
            let data_seed = rng.u32(..);
            for params in group {
                let mut case = Case { data_seed, ..Case::plain(workload.name(), params) };
                case.conditions.claimed_sms = claimed_sms;
                // A case that does not fit stays in, so that it is counted as not run.
                let recipe = recipe_for(&case, &self.device).ok();
                if let Some(recipe) = &recipe {
                    conditions::draw(
                        &mut case.conditions,
                        recipe,
                        &self.device,
                        first_replay,
                        &mut Unstructured::new(&draws::bytes_for(rng.u64(..), conditions::CHOICES)),
                    );
                    episode.source.clone_from(&recipe.source);
                }
                episode.geometry.push(recipe.as_ref().map_or((0, 0), Recipe::geometry));
                episode.cases.push(case);
            }
        }
        Ok(episode)
    }
}

impl Episode {
    /// Gives the cases their plans, once the variant's sites are known.
    pub fn plan(&mut self, sites: &[Arc<Site>]) -> Option<Planner> {
        let mut planner = Planner::new(sites, self.shortest_stall_ns, self.plan_seed)?;
        for (case, &geometry) in self.cases.iter_mut().zip(&self.geometry) {
            case.plan = planner.seeded(case.conditions.burst, geometry);
        }
        Some(planner)
    }
}

fn bytes(rng: &mut Rng) -> [u8; 256] {
    let mut bytes = [0; 256];
    rng.fill(&mut bytes);
    bytes
}

/// Each group is one problem, so that the worker fills its inputs once.
fn draw_groups(
    workload: &dyn Workload,
    device: &Device,
    rng: &mut Rng,
) -> Result<Vec<Vec<Params>>, Invalid> {
    let variant = bytes(rng);
    let (mut groups, mut cases) = (Vec::new(), 0);
    while cases < CASES {
        let params = workload.draw(
            &mut Unstructured::new(&variant),
            &mut Unstructured::new(&bytes(rng)),
            device,
        );
        let params = params.map_err(|error| {
            Invalid(format!("cannot draw a case of {}: {error}", workload.name()))
        })?;
        let group = with_siblings(workload, params, rng);
        cases += group.len();
        groups.push(group);
    }
    Ok(groups)
}

/// Three episodes in four get one, which makes about a tenth of the cases.
fn special_group(workload: &dyn Workload, device: &Device, rng: &mut Rng) -> Option<Vec<Params>> {
    if rng.u32(..4) == 0 {
        return None;
    }
    let params = workload.draw_special(&mut Unstructured::new(&bytes(rng)), device)?;
    Some(with_siblings(workload, params, rng))
}

fn with_siblings(workload: &dyn Workload, params: Params, rng: &mut Rng) -> Vec<Params> {
    match workload.siblings(&params, &mut Unstructured::new(&bytes(rng))) {
        none if none.is_empty() => vec![params; TRIALS_PER_SHAPE],
        siblings => [vec![params], siblings].concat(),
    }
}

fn logged_groups(
    calls: &[LoggedCall],
    pass: u64,
    logged_only: bool,
    rng: &mut Rng,
) -> Vec<Vec<Params>> {
    let group = |call: &Params| match pass {
        0 => vec![call.clone()],
        _ if logged_only || pass % 2 == 1 => vec![call.clone(); TRIALS_PER_SHAPE],
        _ => {
            let neighbour = cublaslt::near(call, &mut Unstructured::new(&bytes(rng)));
            with_siblings(&cublaslt::CublasLt, neighbour, rng)
        }
    };
    calls.iter().map(|call| &call.params).map(group).collect()
}

/// The workloads of a run that names none.
pub fn default_workloads() -> Vec<&'static dyn Workload> {
    workload::all().iter().copied().filter(|workload| !workload.is_specimen()).collect()
}

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha256};

    use super::*;

    fn planned(search: &Search, index: u64) -> Vec<Case> {
        let sites: Vec<Arc<Site>> =
            (1..20).map(|line| Site::example("bar.sync", line, "sync();").into()).collect();
        let mut episode = search.episode(index).unwrap();
        if episode.source.as_ref().is_some_and(|source| source.rewrite) {
            episode.plan(&sites);
        }
        episode.cases
    }

    fn search(seed: u64, device: Device) -> Search {
        let workloads =
            workload::all().iter().copied().filter(|workload| workload.supports(&device).is_ok());
        Search { seed, material: Material::Workloads(workloads.collect()), device }
    }

    #[test]
    fn a_seed_repeats_its_cases_and_another_seed_does_not() {
        let cases = |seed| planned(&search(seed, Device::h100()), 1);
        assert_eq!(cases(4), cases(4));
        assert_ne!(cases(4), cases(5));
    }

    /// Seven of cuBLASLt's problems with their siblings. Only special cases come later.
    const ORDINARY_CASES: usize = 77;

    fn hash_of_seed_1(text: impl Fn(&Case) -> String) -> String {
        let material = Material::Workloads(default_workloads());
        let search = Search { material, ..search(1, Device::h100()) };
        let cases =
            (0..8).flat_map(|index| planned(&search, index).into_iter().take(ORDINARY_CASES));
        hex::encode(&Sha256::digest(cases.map(|case| text(&case)).collect::<String>())[..8])
    }

    /// A crash record names its cases by a seed, and a stored case may name its algorithm by one.
    #[test]
    fn a_seed_gives_the_parameters_that_it_gave_in_release_0_1_0() {
        // A case that lacks one of cuBLASLt's later knobs has it at this value.
        let later =
            r" (amax=none|aux_pad=0|aux_type=d|conjugated=none|pointer_arrays=0|scales=none)\b";
        let later = regex::Regex::new(later).unwrap();
        let text = |case: &Case| later.replace_all(&case.params.to_string(), "").into_owned();
        assert_eq!(hash_of_seed_1(text), "d8ddec1686ec12e2");
    }

    #[test]
    fn about_a_tenth_of_the_librarys_calls_are_special() {
        let material = Material::Workloads(vec![&cublaslt::CublasLt]);
        let search = Search { material, ..search(1, Device::h100()) };
        let cases = Vec::from_iter((0..60).flat_map(|index| planned(&search, index)));
        let special = cases.len() - 60 * ORDINARY_CASES;
        let controlled = cases.iter().filter(|it| cublaslt::needs_control(&it.params)).count();
        assert!((8..=12).contains(&(100 * special / cases.len())), "{special} of {}", cases.len());
        assert!((special / 2..=special).contains(&controlled), "{controlled} of {special}");
    }

    #[test]
    fn a_seed_gives_the_same_conditions_and_plans_with_any_version_of_a_dependency() {
        let text = |Case { data_seed, conditions, plan, .. }: &Case| {
            let stalls = plan.stalls.iter().map(|it| (it.site.frames[0].line, it.warps, it.ns));
            format!("{data_seed} {conditions} {:?}", Vec::from_iter(stalls))
        };
        assert_eq!(hash_of_seed_1(text), "3b3fe629666f3dfa");
    }

    #[test]
    fn every_case_is_valid_for_its_device_with_the_least_memory_allowed() {
        for device in Device::profiles() {
            let search = search(3, Device { memory_budget: MOST_MEMORY, ..device });
            let round = search.material.workloads().len() as u64;
            let claimed = round * conditions::FIRST_PHASE;
            let episodes = (0..round).chain(claimed..claimed + round);
            for case in episodes.flat_map(|index| planned(&search, index)) {
                assert_eq!(
                    recipe_for(&case, &search.device).err(),
                    None,
                    "{} {}",
                    case.workload,
                    case.params
                );
            }
        }
    }

    #[test]
    fn a_larger_budget_draws_no_larger_trial() {
        let search = Search {
            material: Material::Workloads(default_workloads()),
            ..search(3, Device::h100())
        };
        for case in (0..200).flat_map(|index| search.episode(index).unwrap().cases) {
            let recipe = recipe_for(&case, &search.device).unwrap();
            assert!(recipe.device_bytes(&case.conditions) <= MOST_MEMORY, "{}", case.params);
        }
    }

    fn search_of_a_log(calls: &[Params], logged_only: bool) -> Search {
        let calls = calls.iter().cloned().zip(1..).map(|(it, at)| LoggedCall::once(it, at));
        let material = Material::Log { calls: calls.collect(), logged_only };
        Search { seed: 1, material, device: Device::h100() }
    }

    #[test]
    fn logged_only_draws_no_other_call_and_claims_no_sm_count() {
        let call = Params::default().with("m", 64_u32);
        for logged_only in [false, true] {
            let search = search_of_a_log(std::slice::from_ref(&call), logged_only);
            let cases = Vec::from_iter((0..30).flat_map(|at| search.episode(at).unwrap().cases));
            assert_eq!(cases.iter().all(|case| case.params == call), logged_only);
            assert_eq!(cases.iter().all(|it| it.conditions.claimed_sms.is_none()), logged_only);
        }
    }

    #[test]
    fn a_log_is_first_replayed_in_order_and_unchanged() {
        let calls: Vec<Params> = (1..=70_u32).map(|m| Params::default().with("m", m)).collect();
        let search = search_of_a_log(&calls, false);
        let episodes = [0, 1, 2].map(|index| search.episode(index).unwrap());
        assert_eq!(episodes.each_ref().map(|episode| episode.first_replay), [true, true, false]);
        assert!(
            episodes[..2]
                .iter()
                .flat_map(|episode| &episode.cases)
                .map(|case| &case.params)
                .eq(&calls)
        );
    }
}
