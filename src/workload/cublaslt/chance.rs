//! Random choices, and uneven ones.

use arbitrary::Unstructured;
use fastrand::Rng;

/// A call takes more choices than a caller should have to supply bytes for, so they seed these.
pub(super) fn rng(bytes: &mut Unstructured) -> Rng {
    Rng::with_seed(bytes.arbitrary().unwrap_or_default())
}

pub(super) fn one_in(rng: &mut Rng, chances: u32) -> bool {
    rng.u32(..chances) == 0
}

pub(super) fn weighted<T: Copy>(rng: &mut Rng, choices: &[(u32, T)]) -> T {
    let mut left = rng.u32(..choices.iter().map(|choice| choice.0).sum::<u32>());
    let mut index = 0;
    while left >= choices[index].0 {
        left -= choices[index].0;
        index += 1;
    }
    choices[index].1
}
