//! What a workload must compute: `D = relu(alpha * A * B + beta * C + bias)`, in batches.

use serde::{Deserialize, Serialize};

use super::{
    Activation, Buffer, Dtype, Layout, Likeness, MatmulExtras, Matrix, Order, Scaling, Summed,
};
use crate::case::Invalid;

/// Of a whole number, GELU is within 0.16 of ReLU. This leaves room for an approximate GELU.
const GELU_SLACK: f32 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Addend {
    None,
    Separate(Layout),
    /// The output starts as C and not as poison.
    InPlace,
}

/// A is `m` x `k`, B is `k` x `n`, C and D are `m` x `n`, and the bias has one value for each row.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Problem {
    pub m: u32,
    pub n: u32,
    pub k: u32,
    pub batch: u32,
    pub a: Layout,
    pub b: Layout,
    pub c: Addend,
    pub d: Layout,
    pub bias: Option<Dtype>,
    pub alpha: i32,
    pub beta: i32,
    pub relu: bool,
    /// The [`Dtype::exact_limit`] of the narrowest type that a partial sum may pass through. Inputs
    /// are thinned until no output's sum of absolute terms exceeds it.
    pub exact_limit: u32,
    #[serde(default, skip_serializing_if = "MatmulExtras::is_none")]
    pub extras: MatmulExtras,
}

impl Problem {
    /// `D = A * B`, exact in D's type.
    pub fn product([m, n, k]: [u32; 3], a: Layout, b: Layout, d: Layout) -> Problem {
        let (c, exact_limit) = (Addend::None, d.dtype.exact_limit());
        Problem {
            m,
            n,
            k,
            batch: 1,
            a,
            b,
            c,
            d,
            bias: None,
            alpha: 1,
            beta: 0,
            relu: false,
            exact_limit,
            extras: MatmulExtras::default(),
        }
    }

    /// The matrix that a buffer holds, if the problem has a buffer of its own for it.
    pub fn matrix(&self, buffer: Buffer) -> Option<Matrix> {
        let (layout, rows, columns) = match (buffer, self.c) {
            (Buffer::A, _) => (self.a, self.m, self.k),
            (Buffer::B, _) => (self.b, self.k, self.n),
            (Buffer::C, Addend::Separate(layout)) => (layout, self.m, self.n),
            (Buffer::Bias, _) => (Layout::new(self.bias?, Order::ColumnMajor, self.m), self.m, 1),
            (Buffer::D, _) => return Some(self.output()),
            _ => return self.extra_matrix(buffer),
        };
        let shared = layout.batch_stride == 0;
        Some(Matrix { layout, rows, columns, batches: if shared { 1 } else { self.batch } })
    }

    pub fn output(&self) -> Matrix {
        Matrix { layout: self.d, rows: self.m, columns: self.n, batches: self.batch }
    }

    pub fn outputs(&self) -> u64 {
        u64::from(self.m) * u64::from(self.n) * u64::from(self.batch)
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        Invalid::unless(self.m > 0 && self.n > 0 && self.batch > 0, "the output is empty")?;
        Invalid::unless(self.beta == 0 || self.c != Addend::None, "beta needs a C")?;
        Invalid::unless(self.alpha != 0, "with alpha 0 the product is not checked")?;
        Invalid::unless(
            self.term_budget() > 0,
            "alpha and beta are too large for an exact result",
        )?;
        Buffer::INPUTS
            .into_iter()
            .chain(Buffer::OUTPUTS)
            .filter_map(|buffer| self.matrix(buffer))
            .try_for_each(|matrix| matrix.validate())
    }

    /// What one output's absolute products may add up to, after room for C and the bias, whose
    /// elements are at most 2 in magnitude.
    pub(super) fn term_budget(&self) -> u32 {
        let addends =
            self.beta.unsigned_abs().saturating_add(self.bias.is_some().into()).saturating_mul(2);
        // Two scale factors make a term up to 4 times as large, and so does Gauss's complex product.
        let growth = if self.extras.scales.is_some() || self.a.dtype.parts() > 1 { 4 } else { 1 };
        self.exact_limit.saturating_sub(addends) / self.alpha.unsigned_abs().max(1) / growth
    }

    fn extra_matrix(&self, buffer: Buffer) -> Option<Matrix> {
        let MatmulExtras { aux, bias_gradient, scales, amax, .. } = self.extras;
        let factors = |scaling: Scaling, rows| {
            let dtype = if scaling == Scaling::Vector32 { Dtype::I8 } else { Dtype::F32 };
            // The manual does not say how far apart those of a batch are, so there is room for any padding.
            let each = scaling.factors(rows, self.k);
            let each = if self.batch > 1 { each.next_multiple_of(128) } else { each };
            vector(dtype, each.saturating_mul(self.batch.into()).try_into().unwrap_or(u32::MAX), 1)
        };
        match buffer {
            Buffer::AScales => Some(factors(scales?[0], self.m)),
            Buffer::BScales => Some(factors(scales?[1], self.n)),
            Buffer::AuxInput | Buffer::AuxOutput => {
                let layout =
                    aux.filter(|_| self.extras.reads_aux() == (buffer == Buffer::AuxInput))?;
                let rows = if layout.dtype == Dtype::I8 { layout.ld } else { self.m };
                Some(Matrix { layout, rows, columns: self.n, batches: self.batch })
            }
            Buffer::BiasGradient => {
                let (summed, dtype) = bias_gradient?;
                Some(vector(dtype, if summed == Summed::B { self.n } else { self.m }, self.batch))
            }
            Buffer::Amax => amax[0].then(|| vector(Dtype::F32, 1, 1)),
            Buffer::AuxAmax => amax[1].then(|| vector(Dtype::F32, 1, 1)),
            _ => None,
        }
    }

    /// Whether a negative sum gives 0, or for GELU nearly 0.
    pub fn is_clamped(&self) -> bool {
        self.relu || self.extras.activation == Some(Activation::Gelu)
    }

    pub fn has_row_scales(&self) -> bool {
        self.extras.scales == Some([Scaling::Row; 2])
    }

    /// How far an element of D may be from [`super::Inputs::output`], or `None` if that does not
    /// predict D. It holds near 0, and as much again is allowed for each 256 of the element.
    pub fn slack(&self) -> Option<f32> {
        let knows_scales =
            self.extras.scales.is_none() || (self.has_row_scales() && self.batch == 1);
        let is_predicted = knows_scales && !self.extras.reads_aux() && self.d.dtype.parts() == 1;
        is_predicted.then_some(if self.extras.activation.is_some() { GELU_SLACK } else { 0.0 })
    }

    /// The outputs that have no exact reference.
    pub fn controlled(&self) -> impl Iterator<Item = (Buffer, Matrix, Likeness)> {
        let inexact = |buffer: &Buffer| *buffer != Buffer::D || self.slack() != Some(0.0);
        Buffer::OUTPUTS.into_iter().filter(inexact).filter_map(|buffer| {
            let matrix = self.matrix(buffer)?;
            let likeness = match (buffer, self.extras.bias_gradient) {
                (Buffer::AuxOutput, _) if self.relu => Likeness::Mask { bits: self.m },
                (Buffer::BiasGradient, Some((summed, _))) => {
                    let terms = match summed {
                        Summed::D => self.n as f32 * self.k.min(self.exact_limit) as f32,
                        Summed::A | Summed::B => self.k as f32,
                    };
                    Likeness::Rounded { typical: terms.sqrt() }
                }
                _ => Likeness::Equal,
            };
            Some((buffer, matrix, likeness))
        })
    }

    pub fn needs_control(&self) -> bool {
        self.controlled().next().is_some()
    }
}

fn vector(dtype: Dtype, rows: u32, batches: u32) -> Matrix {
    // Each vector of a batch starts on 16 bytes, whatever its type.
    let batch_stride = if batches > 1 { rows.saturating_add(15) / 16 * 16 } else { 0 };
    let layout = Layout { batch_stride, ..Layout::new(dtype, Order::ColumnMajor, rows) };
    Matrix { layout, rows, columns: 1, batches }
}
