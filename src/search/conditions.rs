//! Draws the timing from outside the kernel.

use arbitrary::Unstructured;

use super::draws::Draw;
use crate::case::{CoRunner, Conditions};
use crate::device::Device;
use crate::recipe::Recipe;

/// A claimed SM count restarts the worker, so it holds for a phase of this many rounds of the
/// workloads. Short phases come first, so that a short run sees several counts.
pub const FIRST_PHASE: u64 = 6;
const PHASES_A_DOUBLING: u64 = 4;
const DOUBLINGS: u64 = 4;
const SMALLEST_SHARE: f64 = 0.05;
const GOLDEN_STEP: f64 = 0.618_033_988_75;

/// A burst is cut to about this long, and to this much output.
const BURST_US: f64 = 20_000.0;
const BURST_OUTPUT_BYTES: u64 = 256 << 20;

fn phase_of(mut round: u64) -> u64 {
    for doubling in 0..DOUBLINGS {
        let length = FIRST_PHASE << doubling;
        if round < PHASES_A_DOUBLING * length {
            return PHASES_A_DOUBLING * doubling + round / length;
        }
        round -= PHASES_A_DOUBLING * length;
    }
    PHASES_A_DOUBLING * DOUBLINGS + round / (FIRST_PHASE << DOUBLINGS)
}

/// Every other phase claims a lower SM count. It is even, as under MPS, which hands out SMs in pairs.
/// Steps of the golden ratio from `start` spread even a few claims over the whole range.
pub fn claim(round: u64, start: f64, device: &Device) -> Option<u32> {
    let phase = phase_of(round);
    let place = (start + (phase / 2) as f64 * GOLDEN_STEP).fract();
    let pairs = f64::from(device.sms / 2) * SMALLEST_SHARE.powf(place);
    (phase % 2 == 1 && device.sms >= 8).then(|| 2 * (pairs as u32).clamp(2, device.sms / 2 - 1))
}

/// A rough guess at one launch's time, in microseconds, on a GPU a few times slower than an H100.
fn launch_us(recipe: &Recipe) -> f64 {
    let (outputs, k) = recipe.problem().map_or((0, 0), |problem| (problem.outputs(), problem.k));
    let flops = 2.0 * outputs as f64 * f64::from(k);
    let bytes = recipe.device_bytes(&Conditions::default()) as f64;
    // However few its outputs, some CTA must walk a good part of K.
    5.0 + flops / 50e6 + bytes / 2e6 + f64::from(k) / 200.0
}

/// The most that [`draw`] makes.
pub const CHOICES: usize = 8;

/// With `burst_only`, nothing is added to what the user's own program did.
pub fn draw(
    conditions: &mut Conditions,
    recipe: &Recipe,
    device: &Device,
    burst_only: bool,
    bytes: &mut Unstructured,
) {
    let has_sites = recipe.source.as_ref().is_some_and(|source| source.rewrite);
    // Stalls make each launch an experiment. Without them, new shapes find more than repeats do,
    // except for what fails once in a long burst.
    let wanted = match (has_sites, bytes.below(16)) {
        (_, 0) => bytes.log_uniform(64, Conditions::MAX_BURST),
        (true, _) => bytes.log_uniform(8, 48),
        (false, 1..4) => bytes.log_uniform(4, 32),
        (false, _) => 2,
    };
    let by_time = (BURST_US / launch_us(recipe)) as u32;
    let by_memory = (BURST_OUTPUT_BYTES / recipe.output_bytes().max(1)).min(u32::MAX.into()) as u32;
    conditions.burst = wanted.min(by_time.max(2)).min(by_memory).max(1);
    if !burst_only {
        conditions.dirty_workspace = !bytes.one_in(4);
        match bytes.below(16) {
            0 => conditions.gap_us = bytes.log_uniform(1, 100),
            1 => conditions.graph = true,
            _ => {}
        }
        if bytes.one_in(8) {
            conditions.streams = bytes.between(2, Conditions::MAX_STREAMS).min(conditions.burst);
        }
        conditions.co_runner = match bytes.below(24) {
            0 => CoRunner::Sms,
            1 => CoRunner::Bandwidth,
            _ => CoRunner::None,
        };
    }
    if recipe.device_bytes(conditions) > device.memory_budget {
        (conditions.burst, conditions.streams) = (1, 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_claims_span_the_range_and_many_reach_every_count() {
        let claims = |start, rounds| {
            (0..rounds).filter_map(move |round| claim(round, start, &Device::h100()))
        };
        for start in [0.0, 0.3, 0.99] {
            assert!(claims(start, 72).any(|sms| sms < 20) && claims(start, 72).any(|sms| sms > 40));
        }
        let all: std::collections::BTreeSet<u32> = claims(0.5, 100_000).collect();
        assert!(all.into_iter().eq((6..=130).step_by(2)));
    }

    #[test]
    fn any_bytes_give_valid_conditions_that_fit_the_gpu() {
        let values = (proptest::collection::vec(0..=u8::MAX, 0..=4 * CHOICES), 8_u64..2048);
        crate::properties::for_all(500, values, |(bytes, mib)| {
            let recipe = crate::protocol::Job::health_check("any".into()).recipe;
            let device = Device { memory_budget: mib << 20, ..Device::h100() };
            let mut conditions = Conditions::default();
            draw(&mut conditions, &recipe, &device, false, &mut Unstructured::new(&bytes));
            assert_eq!(conditions.validate(), Ok(()));
            assert!(recipe.device_bytes(&conditions) <= device.memory_budget, "{conditions}");
        });
    }

    #[test]
    fn phases_follow_each_other_and_grow_to_a_limit() {
        let phases: Vec<u64> = (0..552).map(phase_of).collect();
        let lengths: Vec<usize> = phases.chunk_by(u64::eq).map(<[u64]>::len).collect();
        assert_eq!(lengths, [6, 6, 6, 6, 12, 12, 12, 12, 24, 24, 24, 24, 48, 48, 48, 48, 96, 96]);
        assert_eq!(phases[551], 17);
    }
}
