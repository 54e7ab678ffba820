//! Inputs for which a correct result is exact. The formulas are those of `kernels/inputs.cuh`,
//! which fills and checks on the GPU; here they serve to explain a wrong result.

use std::ops::Range;

use super::{Addend, Problem};

pub const ROW_CLASSES: u32 = 31;
pub const COLUMN_CLASSES: u32 = 29;

/// Launch `i` of a burst reads input set `i % INPUT_SETS`, so data left by the last launch is wrong.
pub const INPUT_SETS: u32 = 2;

/// One input set. The layout is that of `Inputs` in `kernels/inputs.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Inputs {
    pub seed: u32,
    pub k: u32,
    /// A keeps one term in `a_step`, and B one in `b_step` of those.
    pub a_step: u32,
    pub b_step: u32,
    /// The largest magnitude of an element of A or B.
    pub top: u32,
}

fn mix(a: u32, b: u32) -> u32 {
    let x = (a ^ b.wrapping_mul(0x9E37_79B9)).wrapping_mul(0x85EB_CA6B);
    let x = (x ^ x >> 15).wrapping_mul(0xC2B2_AE35);
    x ^ x >> 13
}

fn nonzero(bits: u32, top: u32) -> i64 {
    let magnitude = i64::from(1 + (bits >> 1) % top);
    if bits & 1 == 1 { -magnitude } else { magnitude }
}

impl Inputs {
    /// The densest inputs that keep `problem` exact, for launch `launch` of a burst.
    pub fn for_launch(problem: &Problem, data_seed: u32, launch: u32) -> Inputs {
        let budget = problem.term_budget().max(1);
        let top = if problem.k <= budget / 4 { 2 } else { 1 };
        let thinning = problem.k.div_ceil(budget).max(1);
        // While each step is within the rows or columns that differ, every k reaches some output.
        let a_step = thinning.min(problem.m).clamp(1, ROW_CLASSES);
        let b_step = thinning.div_ceil(a_step);
        Inputs { seed: mix(data_seed, 1 + launch % INPUT_SETS), k: problem.k, a_step, b_step, top }
    }

    fn stream(&self, stream: u32, index: u32) -> u32 {
        mix(self.seed.wrapping_add(stream), index)
    }

    /// Term `i` of the dot product of a row and a column, before their signs.
    fn term(&self, row: u32, column: u32, i: u32) -> i64 {
        let (row, column, from_end) = (row % ROW_CLASSES, column % COLUMN_CLASSES, self.k - 1 - i);
        let kept = from_end % self.a_step == row % self.a_step
            && from_end / self.a_step % self.b_step == column % self.b_step;
        if !kept {
            return 0;
        }
        nonzero(self.stream(row, i), self.top) * nonzero(self.stream(32 + column, i), self.top)
    }

    fn addend(&self, batch: u32, row: u32, column: u32) -> i64 {
        nonzero(mix(mix(self.stream(66, batch), row), column), 2)
    }

    /// Factor `index` of A's scales or, with `matrix` 1, of B's.
    fn scale_factor(&self, matrix: u32, index: u32) -> i64 {
        1 + i64::from(self.stream(68 + matrix, index) & 1)
    }

    /// The part of the dot product of `row` and `column` over `ks`, before their signs.
    pub fn dot(&self, row: u32, column: u32, ks: Range<u32>) -> i64 {
        ks.map(|i| self.term(row, column, i)).sum()
    }

    /// The output at `[batch, row, column]` that follows from an unsigned dot product.
    pub fn output(&self, problem: &Problem, [batch, row, column]: [u32; 3], dot: i64) -> i64 {
        let own_batch = |stride: u32| if stride == 0 { 0 } else { batch };
        let a_sign = nonzero(mix(self.stream(64, own_batch(problem.a.batch_stride)), row), 1);
        let b_sign = nonzero(mix(self.stream(65, own_batch(problem.b.batch_stride)), column), 1);
        let c = match problem.c {
            Addend::None => 0,
            Addend::Separate(layout) => self.addend(own_batch(layout.batch_stride), row, column),
            Addend::InPlace => self.addend(batch, row, column),
        };
        let bias = problem.bias.map_or(0, |_| self.addend(0, row, u32::MAX));
        let mut factor = i64::from(problem.alpha) * a_sign * b_sign;
        if problem.has_row_scales() {
            factor *= self.scale_factor(0, row) * self.scale_factor(1, column);
        }
        let sum = factor * dot + i64::from(problem.beta) * c + bias;
        if problem.is_clamped() { sum.max(0) } else { sum }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recipe::{Dtype, Layout, Order};

    fn problem(shape: [u32; 3], output: Dtype) -> Problem {
        let layout = |dtype, ld| Layout::new(dtype, Order::RowMajor, ld);
        let [_, n, k] = shape;
        Problem::product(shape, layout(Dtype::F16, k), layout(Dtype::F16, n), layout(output, n))
    }

    fn classes(problem: &Problem) -> impl Iterator<Item = (u32, u32)> + Clone {
        let columns = problem.n.min(COLUMN_CLASSES);
        (0..problem.m.min(ROW_CLASSES))
            .flat_map(move |row| (0..columns).map(move |column| (row, column)))
    }

    #[test]
    fn no_order_of_summation_leaves_the_exact_range() {
        let outputs = proptest::sample::select(&[Dtype::Bf16, Dtype::F16, Dtype::E4m3, Dtype::F32]);
        let values = (outputs, [1..40, 1..5, 1..6000_u32], 1..4, 0..u32::MAX);
        crate::properties::for_all(40, values, |(output, shape, alpha, seed)| {
            let problem = Problem { alpha, beta: -2, bias: Some(output), ..problem(shape, output) };
            let inputs = Inputs::for_launch(&problem, seed, 0);
            for (row, column) in classes(&problem) {
                let terms: i64 = (0..problem.k).map(|i| inputs.term(row, column, i).abs()).sum();
                assert!(
                    terms * i64::from(problem.alpha) + 6 <= output.exact_limit().into(),
                    "{problem:?}"
                );
            }
        });
    }

    #[test]
    fn scaled_outputs_vary_and_stay_in_the_exact_range() {
        let mut problem = problem([31, 29, 5000], Dtype::Bf16);
        problem.extras.scales = Some([crate::recipe::Scaling::Row; 2]);
        let inputs = Inputs::for_launch(&problem, 5, 0);
        let mut factors = std::collections::BTreeSet::new();
        for (row, column) in classes(&problem) {
            let terms = (0..problem.k).map(|i| inputs.term(row, column, i).abs()).sum();
            assert!(inputs.output(&problem, [0, row, column], terms).abs() <= 256);
            factors.insert(inputs.output(&problem, [0, row, column], 1).abs());
        }
        assert!(factors.into_iter().eq([1, 2, 4]));
    }

    #[test]
    fn thinned_inputs_still_cover_every_k() {
        let problem = problem([24, 8, 30_000], Dtype::Bf16);
        let inputs = Inputs::for_launch(&problem, 5, 0);
        for i in 0..problem.k {
            assert!(
                classes(&problem).any(|(row, column)| inputs.term(row, column, i) != 0),
                "k {i}"
            );
        }
    }

    #[test]
    fn the_last_k_counts_even_for_one_output() {
        let problem = problem([1, 1, 250_000], Dtype::E5m2);
        assert_ne!(Inputs::for_launch(&problem, 5, 0).term(0, 0, 249_999), 0);
    }

    #[test]
    fn neighbouring_launches_get_different_data() {
        let problem = problem([31, 29, 64], Dtype::F32);
        let dots = |launch| {
            let inputs = Inputs::for_launch(&problem, 9, launch);
            classes(&problem)
                .map(|(row, column)| inputs.dot(row, column, 0..64))
                .collect::<Vec<_>>()
        };
        assert_ne!(dots(0), dots(1));
    }
}
