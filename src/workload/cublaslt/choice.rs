//! The parameters that say which algorithm runs.
//!
//! A configuration `beyond` the heuristics changes the tile, stages, split count, reduction scheme,
//! swizzle, custom option or cluster of an algorithm, within its capabilities. It runs only if
//! `cublasLtMatmulAlgoCheck` accepts it and its workspace and alignment are met. If the heuristics offer a
//! pinned configuration, their result runs, since it can hold settings that no attribute shows.

use arbitrary::Unstructured;

use super::types::Types;
use super::{checked, flag};
use crate::case::{Invalid, Params};
use crate::recipe::{AlgoConfig, Algorithm};
use crate::workload::Remedy;

/// The configurations beyond the heuristics that each problem gets.
const BEYOND: usize = 3;

/// What [`pin`] and the search add to a case to choose its algorithm.
const CHOICES: [&str; 11] = [
    "beyond",
    "avoid",
    "algo_id",
    "tile",
    "stages",
    "split_code",
    "reduction",
    "swizzle",
    "custom",
    "inner_shape",
    "cluster",
];

/// The same call with the heuristics' first choice, as most programs make it.
pub fn unpinned(params: &Params) -> Params {
    let params = CHOICES.iter().fold(params.clone(), |params, name| params.without(name));
    params.with("rank", 0_u32).with("splits", 1_u32)
}

pub fn pin(params: &Params, chosen: &AlgoConfig) -> Params {
    // Below 1 it is no count but a code of the library's, and must not shrink.
    let splits = if chosen.splits >= 1 { "splits" } else { "split_code" };
    unpinned(params)
        .with("algo_id", i64::from(chosen.id))
        .with("tile", chosen.tile)
        .with("stages", chosen.stages)
        .with(splits, i64::from(chosen.splits))
        .with("reduction", chosen.reduction)
        .with("swizzle", chosen.swizzle)
        .with("custom", chosen.custom)
        .with("inner_shape", u32::from(chosen.inner_shape))
        .with("cluster", u32::from(chosen.cluster))
}

pub fn algorithm(params: &Params) -> Result<Algorithm, Invalid> {
    if params.get("algo_id").is_none() {
        let rank = params.int("rank")?;
        return Ok(match params.get("beyond") {
            Some(_) => Algorithm::Beyond { rank, seed: params.int("beyond")? },
            None => Algorithm::Heuristic(rank),
        });
    }
    let config = AlgoConfig {
        id: params.int("algo_id")?,
        tile: params.int("tile")?,
        stages: params.int("stages")?,
        splits: params.int("split_code").or_else(|_| params.int("splits"))?,
        reduction: params.int("reduction")?,
        swizzle: params.int("swizzle")?,
        custom: params.int("custom")?,
        inner_shape: params.int("inner_shape")?,
        cluster: params.int("cluster")?,
    };
    Ok(if flag(params, "avoid") { Algorithm::OtherThan(config) } else { Algorithm::Pinned(config) })
}

pub fn siblings(params: &Params, bytes: &mut Unstructured) -> Vec<Params> {
    let mut rng = super::chance::rng(bytes);
    let first = unpinned(params);
    let ranks = (0..Algorithm::RANKS).map(|rank| first.clone().with("rank", rank));
    let beyond = (0..BEYOND).map(|_| {
        first.clone().with("rank", rng.u32(..Algorithm::RANKS)).with("beyond", rng.u32(..))
    });
    ranks.chain(beyond).filter(|sibling| sibling != params).collect()
}

pub fn workarounds(params: &Params) -> Vec<Remedy> {
    let Ok(params) = checked(params) else { return Vec::new() };
    let (Ok(types), Ok(algorithm)) = (Types::of(&params), algorithm(&params)) else {
        return Vec::new();
    };
    let (next, splits_k) = match algorithm {
        Algorithm::Heuristic(rank) | Algorithm::Beyond { rank, .. } => {
            (unpinned(&params).with("rank", u32::from(rank == 0)), true)
        }
        Algorithm::Pinned(config) | Algorithm::OtherThan(config) => {
            (params.clone().with("avoid", 1_u32), config.splits_k())
        }
    };
    // A switch that does not touch this algorithm leaves a program running it. To choose again
    // there would credit the switch with a cure.
    let choose_again = |touched| if touched { unpinned(&params) } else { params.clone() };
    let pedantic = |compute| unpinned(&params).with("compute", compute);
    let is_pedantic = params.name("compute").is_ok_and(|name| name.ends_with("pedantic"));
    [
        // The control for the rows that choose again.
        ("the heuristics' first choice", true, unpinned(&params)),
        ("the next algorithm", true, next),
        ("no split-K", true, choose_again(splits_k).with("no_split_k", 1_u32)),
        ("CUBLAS_COMPUTE_32F_PEDANTIC", !is_pedantic, pedantic("32f-pedantic")),
        ("CUBLAS_COMPUTE_32I_PEDANTIC", !is_pedantic, pedantic("32i-pedantic")),
        ("CUBLAS_COMPUTE_64F_PEDANTIC", !is_pedantic, pedantic("64f-pedantic")),
        ("NVIDIA_TF32_OVERRIDE=0", true, choose_again(types.may_use_tf32()).with("no_tf32", 1_u32)),
        (
            "no workspace",
            params.int("workspace") != Ok(0),
            unpinned(&params).with("workspace", 0_u32),
        ),
    ]
    .into_iter()
    .enumerate()
    .filter(|(_, (_, applies, changed))| *applies && *changed != params && checked(changed).is_ok())
    .map(|(row, (name, _, changed))| Remedy {
        change: name.into(),
        is_control: row == 0,
        params: changed,
    })
    .collect()
}

#[cfg(test)]
mod tests {
    use super::super::spelled_out;
    use super::*;
    use crate::recipe::Compute;

    const SPLIT: AlgoConfig = AlgoConfig {
        id: 21,
        tile: 15,
        stages: 12,
        splits: 16,
        reduction: 2,
        swizzle: 1,
        custom: 3,
        inner_shape: 4,
        cluster: 5,
    };

    fn tf32() -> Params {
        let params = Params::default().with("input", "fp32").with("compute", "tf32");
        checked(&params.with("k", 4096_u32).with("workspace", 1024_u32)).unwrap()
    }

    #[test]
    fn pinning_keeps_the_problem_and_every_attribute() {
        let drawn = tf32().with("rank", 3_u32).with("beyond", 9_u32);
        for splits in [16, 1, 0, -2] {
            let config = AlgoConfig { splits, ..SPLIT };
            let pinned = pin(&drawn, &config);
            let (recipe, call) = spelled_out(&pinned).unwrap();
            assert_eq!(call.algorithm, Algorithm::Pinned(config));
            assert_eq!(
                recipe.problem().unwrap().clone(),
                spelled_out(&drawn).unwrap().0.problem().unwrap().clone()
            );
            assert_eq!(unpinned(&pinned), tf32());
        }
    }

    #[test]
    fn siblings_are_the_other_algorithms_of_one_problem() {
        let siblings = siblings(&tf32(), &mut Unstructured::new(&[7; 8]));
        let (recipes, calls): (Vec<_>, Vec<_>) =
            siblings.iter().map(|params| spelled_out(params).unwrap()).unzip();
        let problem = spelled_out(&tf32()).unwrap().0.problem().unwrap().clone();
        assert!(recipes.iter().all(|recipe| recipe.problem().unwrap().clone() == problem));
        let algorithms: Vec<_> = calls.iter().map(|call| call.algorithm).collect();
        assert_eq!(algorithms[..7], [1, 2, 3, 4, 5, 6, 7].map(Algorithm::Heuristic));
        assert!(matches!(algorithms[7..], [Algorithm::Beyond { .. }, _, _]));
    }

    #[test]
    fn each_workaround_changes_its_own_setting() {
        let rows = workarounds(&pin(&tf32(), &SPLIT));
        let row = |name| {
            spelled_out(&rows.iter().find(|row| row.change == name).unwrap().params).unwrap()
        };
        assert_eq!(rows.len(), 6);
        assert_eq!(row("the next algorithm").1.algorithm, Algorithm::OtherThan(SPLIT));
        assert!(!row("no split-K").1.allow_split_k);
        assert_eq!(row("CUBLAS_COMPUTE_32F_PEDANTIC").1.compute, Compute::F32Pedantic);
        assert_eq!(row("no workspace").0.scratch, []);
        let (recipe, call) = row("NVIDIA_TF32_OVERRIDE=0");
        assert_eq!(recipe.env["NVIDIA_TF32_OVERRIDE"], "0");
        assert_eq!(call.algorithm, Algorithm::Heuristic(0));
    }

    #[test]
    fn a_switch_that_does_not_touch_the_algorithm_keeps_it() {
        let config = AlgoConfig { splits: 1, reduction: 0, ..SPLIT };
        let kept: Vec<_> = workarounds(&pin(&Params::default(), &config))
            .into_iter()
            .filter(|row| {
                spelled_out(&row.params).unwrap().1.algorithm == Algorithm::Pinned(config)
            })
            .map(|row| row.change)
            .collect();
        assert_eq!(kept, ["no split-K", "NVIDIA_TF32_OVERRIDE=0"]);
    }
}
