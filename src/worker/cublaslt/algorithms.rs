//! Which algorithm runs a call: one that the heuristics offer, or one that the library vouches for.

use fastrand::Rng;

use super::api::{Algo, Api, Capability, Descriptor, Handle, HeuristicResult, LtError};
use crate::recipe::{AlgoConfig, Algorithm, Buffer, LtMatmul, Problem};

/// Most changes name a kernel that does not exist, and a check takes microseconds.
const ATTEMPTS: usize = 24;
const MAX_SPLITS: u32 = 64;
/// The least share of K for a split that the library did not choose. Nothing says that it handles
/// more splits than there is work.
const K_PER_SPLIT: u32 = 64;
/// `cublasLtReductionScheme_t`: in place, in the compute type and in the output type.
const REDUCTIONS: [u32; 3] = [1, COMPUTE_TYPE_REDUCTION, 4];
const COMPUTE_TYPE_REDUCTION: u32 = 2;
/// `cublasLtClusterShape_t`: the powers of two up to the portable size of 8 CTAs.
const CLUSTERS: [u16; 10] = [2, 3, 4, 5, 6, 7, 8, 9, 11, 12];

#[derive(Clone, Copy)]
pub struct Choice {
    pub config: AlgoConfig,
    pub algo: Algo,
    /// Whether the heuristics gave it.
    pub offered: bool,
}

/// A call as the library's descriptors, with what its heuristics offer.
pub struct Described {
    api: &'static Api,
    handle: Handle,
    pub problem: Problem,
    pub call: LtMatmul,
    pub workspace_bytes: u64,
    pub operation: Descriptor,
    /// A, B, C and D.
    pub layouts: [Descriptor; 4],
    offers: Vec<Choice>,
}

fn refused(reason: &str) -> LtError {
    LtError::Refused(reason.into())
}

impl Described {
    pub fn new(
        api: &'static Api,
        handle: Handle,
        problem: &Problem,
        call: &LtMatmul,
        workspace_bytes: u64,
    ) -> Result<Described, LtError> {
        let (compute, scale) = (call.compute.cuda().value, call.scale_type(problem).cuda().value);
        let [a, b, c, d] = call.layouts(problem).map(|layout| api.layout(&layout));
        let mut described = Described {
            api,
            handle,
            problem: problem.clone(),
            call: call.clone(),
            workspace_bytes,
            operation: api.operation(compute, scale, &call.operation(problem))?,
            layouts: [a?, b?, c?, d?],
            offers: Vec::new(),
        };
        // The heuristics read only their alignment.
        described.point_at(|_| 1024)?;
        described.offers = match described.heuristics() {
            Err(LtError::Refused(_)) => Vec::new(),
            offers => offers?,
        };
        Ok(described)
    }

    /// Whether the calls differ in no more than their algorithm.
    pub fn describes(&self, problem: &Problem, call: &LtMatmul, workspace_bytes: u64) -> bool {
        let call = LtMatmul { algorithm: self.call.algorithm, ..*call };
        (&self.problem, &self.call, self.workspace_bytes) == (problem, &call, workspace_bytes)
    }

    pub fn point_at(&self, address: impl Fn(Buffer) -> u64) -> Result<(), LtError> {
        LtMatmul::pointed_to(&self.problem).try_for_each(|(buffer, key)| {
            self.operation.set(key.name, key.value, address(buffer) as i64, size_of::<u64>())
        })
    }

    fn heuristics(&self) -> Result<Vec<Choice>, LtError> {
        let wishes = self.call.preferences(&self.problem, self.workspace_bytes);
        let preferences = self.api.preferences(&wishes)?;
        let mut results = [HeuristicResult::default(); Algorithm::RANKS as usize];
        let (room, mut count) = (results.len() as i32, 0);
        let [a, b, c, d] = self.layouts.each_ref().map(|layout| layout.raw);
        // SAFETY: the descriptors are live, and `results` has the room that is stated.
        let status = unsafe {
            let (operation, results) = (self.operation.raw, results.as_mut_ptr());
            (self.api.heuristics)(
                self.handle,
                operation,
                a,
                b,
                c,
                d,
                preferences.raw,
                room,
                results,
                &mut count,
            )
        };
        self.api.check("cublasLtMatmulAlgoGetHeuristic", status)?;
        let mut offers = Vec::new();
        for result in results.iter().take(count as usize) {
            if result.state == 0 && result.workspace_bytes as u64 <= self.workspace_bytes {
                let config = self.api.config_of(&result.algo)?;
                offers.push(Choice { config, algo: result.algo, offered: true });
            }
        }
        offers.retain(|offer| self.call.allow_split_k || !offer.config.splits_k());
        Ok(offers)
    }

    /// Every way of choosing ends in a configuration, and that alone says what runs: so a case
    /// that is pinned to it runs the same bytes again.
    pub fn choose(&self, algorithm: Algorithm) -> Result<Choice, LtError> {
        let none = || refused("cuBLASLt offers no such algorithm for this call");
        let mut offered = self.offers.iter().map(|offer| offer.config);
        let config = match algorithm {
            Algorithm::Heuristic(rank) => offered.nth(rank as usize).ok_or_else(none)?,
            Algorithm::OtherThan(avoided) => offered.find(|it| *it != avoided).ok_or_else(none)?,
            Algorithm::Pinned(config) => config,
            Algorithm::Beyond { rank, seed } => {
                let index = (rank as usize).checked_rem(self.offers.len()).ok_or_else(none)?;
                return self.beyond(&self.offers[index], seed);
            }
        };
        self.offer(&config).map_or_else(|| self.build(config), Ok)
    }

    fn offer(&self, config: &AlgoConfig) -> Option<Choice> {
        self.offers.iter().find(|offer| offer.config == *config).copied()
    }

    /// Whatever goes wrong with an algorithm that the library did not offer is a refusal.
    fn build(&self, config: AlgoConfig) -> Result<Choice, LtError> {
        let algo = self.vouched_for(&config).map_err(|error| refused(&error.to_string()))?;
        Ok(Choice { config, algo, offered: false })
    }

    fn vouched_for(&self, config: &AlgoConfig) -> Result<Algo, LtError> {
        let Described { api, handle, problem, call, .. } = self;
        if config.splits > 1 && config.splits.unsigned_abs() > problem.k / K_PER_SPLIT {
            return Err(refused("K is too short for so many splits"));
        }
        let layouts = call.layouts(problem);
        let (compute, scale) = (call.compute.cuda().value, call.scale_type(problem).cuda().value);
        let [a, b, c, d] = layouts.each_ref().map(|layout| layout.dtype.value);
        let mut algo = Algo::default();
        // SAFETY: it writes one algorithm.
        let status =
            unsafe { (api.algo_init)(*handle, compute, scale, a, b, c, d, config.id, &mut algo) };
        api.check("cublasLtMatmulAlgoInit", status)?;
        api.configure(&mut algo, config)?;

        let mut result = HeuristicResult::default();
        let [a, b, c, d] = self.layouts.each_ref().map(|layout| layout.raw);
        // SAFETY: the descriptors are live, and it writes one result.
        let status = unsafe {
            (api.algo_check)(*handle, self.operation.raw, a, b, c, d, &algo, &mut result)
        };
        api.check("cublasLtMatmulAlgoCheck", status)?;
        if result.workspace_bytes as u64 > self.workspace_bytes {
            return Err(refused("the algorithm needs a larger workspace"));
        }
        if call.pointer_arrays && api.capability(&algo, Capability::PointerArrays)? == 0 {
            return Err(refused("the algorithm takes no arrays of pointers"));
        }
        // The check sees strides, but no addresses.
        use Capability::{AlignmentA, AlignmentB, AlignmentC, AlignmentD};
        for (layout, needed) in layouts.iter().zip([AlignmentA, AlignmentB, AlignmentC, AlignmentD])
        {
            if layout.alignment < api.capability(&algo, needed)? {
                return Err(refused("the algorithm needs better aligned matrices"));
            }
        }
        Ok(algo)
    }

    fn beyond(&self, base: &Choice, seed: u32) -> Result<Choice, LtError> {
        let range = Range::of(self, base)?;
        let mut rng = Rng::with_seed(seed.into());
        (0..ATTEMPTS)
            .map(|_| {
                (0..rng.u32(1..=3)).fold(base.config, |config, _| range.change(config, &mut rng))
            })
            .filter(|config| self.offer(config).is_none())
            .find_map(|config| self.build(config).ok())
            .ok_or_else(|| refused("no other configuration of this algorithm was accepted"))
    }
}

/// What an algorithm's capabilities allow for one call.
struct Range {
    tiles: Vec<u32>,
    stages: Vec<u32>,
    reductions: Vec<u32>,
    max_splits: u32,
    max_swizzle: u32,
    max_custom: u32,
}

impl Range {
    fn of(described: &Described, base: &Choice) -> Result<Range, LtError> {
        let Described { api, problem, call, .. } = described;
        let capability = |capability| api.capability(&base.algo, capability);
        // Nothing says which schemes of reduction go with an auxiliary output, a gradient or scales.
        let may_split = call.allow_split_k && problem.extras.is_none();
        let splits = may_split && capability(Capability::SplitK)? != 0;
        let mut schemes = if splits { capability(Capability::Reductions)? } else { 0 };
        if problem.relu {
            // Nothing says that sums kept in the output are left unclamped until the last.
            schemes &= COMPUTE_TYPE_REDUCTION | base.config.reduction;
        }
        Ok(Range {
            tiles: api.capability_list(&base.algo, Capability::Tiles)?,
            stages: api.capability_list(&base.algo, Capability::Stages)?,
            reductions: REDUCTIONS.into_iter().filter(|scheme| schemes & scheme != 0).collect(),
            max_splits: (problem.k / K_PER_SPLIT).min(MAX_SPLITS),
            max_swizzle: u32::from(capability(Capability::Swizzle)? == 1),
            max_custom: capability(Capability::CustomMax)?,
        })
    }

    fn change(&self, mut config: AlgoConfig, rng: &mut Rng) -> AlgoConfig {
        match rng.u32(..8) {
            0 | 1 => config.tile = rng.choice(&self.tiles).copied().unwrap_or(config.tile),
            2 => config.stages = rng.choice(&self.stages).copied().unwrap_or(config.stages),
            3 => config.swizzle = rng.u32(..=self.max_swizzle),
            4 => config.custom = rng.u32(..=self.max_custom),
            // No capability tells of clusters: only an algorithm that came with one gets another.
            5 if config.cluster != 0 => config.cluster = CLUSTERS[rng.usize(..CLUSTERS.len())],
            _ => {
                if let Some(&scheme) = rng.choice(&self.reductions).filter(|_| self.max_splits > 1)
                {
                    config.splits = rng.u32(2..=self.max_splits) as i32;
                    config.reduction = scheme;
                }
            }
        }
        config
    }
}
