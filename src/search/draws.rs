//! Every choice of the search is drawn from bytes, and a seed only stands for its bytes. The generator
//! that gives them is pinned, and a test holds its stream.

use arbitrary::Unstructured;
use fastrand::Rng;

/// Another seed for each `purpose`.
pub fn derived(seed: u64, purpose: u64) -> u64 {
    Rng::with_seed(seed ^ purpose.wrapping_mul(0x9e37_79b9_7f4a_7c15)).u64(..)
}

/// Enough for so many choices of [`Draw`].
pub fn bytes_for(seed: u64, choices: usize) -> Vec<u8> {
    let mut bytes = vec![0; 4 * choices];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Each choice takes four bytes, since `int_in_range` takes so few that it leans to low values. Any
/// bytes give a valid choice, and so do none.
pub trait Draw {
    fn word(&mut self) -> u32;

    fn below(&mut self, end: u32) -> u32 {
        ((u64::from(self.word()) * u64::from(end)) >> 32) as u32
    }

    fn between(&mut self, low: u32, high: u32) -> u32 {
        low + self.below(high - low + 1)
    }

    /// Never once the bytes have run out.
    fn one_in(&mut self, count: u32) -> bool {
        self.below(count) + 1 == count
    }

    fn log_uniform(&mut self, low: u32, high: u32) -> u32 {
        crate::workload::on_log_scale(f64::from(self.word()) / 2_f64.powi(32), low, high)
    }

    fn one_of<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len() as u32) as usize]
    }

    fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|at| items.swap(at, self.below(at as u32 + 1) as usize));
    }
}

impl Draw for Unstructured<'_> {
    fn word(&mut self) -> u32 {
        self.arbitrary().unwrap_or_default()
    }
}
