//! What a library's matmul can do beside `D = relu(alpha * A * B + beta * C + bias)`, the buffers
//! that this takes, and how much of the result can still be predicted.
//!
//! Every sum over K stays exact, so no order of reduction changes what an activation is given. An
//! output with no exact reference must therefore be the same as in a *control*: the same call with
//! the same algorithm, run alone on a clean workspace. Only a bias gradient sums further, and may round.

use serde::{Deserialize, Serialize};

use super::{Buffer, Dtype, Layout, Matrix, Order, Problem};

/// Of a whole number, GELU is within 0.16 of ReLU. This leaves room for an approximate GELU.
const GELU_SLACK: f32 = 0.25;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MatmulExtras {
    pub activation: Option<Activation>,
    /// What a gradient reads, or an activation writes, of the activation's input. For ReLU that is a
    /// mask of bits, which is laid out here as bytes of [`Dtype::I8`].
    pub aux: Option<Layout>,
    pub bias_gradient: Option<(Summed, Dtype)>,
    /// Of A and B. Every factor is 1 or 2.
    pub scales: Option<[Scaling; 2]>,
    /// Whether the largest magnitude in D is an output, and that in the auxiliary output.
    pub amax: [bool; 2],
}

/// Any but ReLU, which every workload can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Activation {
    Gelu,
    ReluGradient,
    GeluGradient,
}

/// A and B are summed over K, and D over its columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Summed {
    A,
    B,
    D,
}

/// The elements of A that share a factor. For B, read columns for rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Scaling {
    Row,
    /// 128 of a row.
    Vector128,
    Block128x128,
    /// 32 of a row, with a factor that is one byte of exponent.
    Vector32,
}

/// How an output is compared with its control's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Likeness {
    /// It must also be no NaN and nothing huge, which the inputs cannot give.
    Equal,
    /// Only so many bits of each column count. A kernel may write the rest, or not.
    Mask { bits: u32 },
    /// Within 1/32 of the control's magnitude plus this, since atomics add in any order.
    Rounded { typical: f32 },
}

impl MatmulExtras {
    pub fn is_none(&self) -> bool {
        *self == MatmulExtras::default()
    }

    pub fn reads_aux(&self) -> bool {
        matches!(self.activation, Some(Activation::ReluGradient | Activation::GeluGradient))
    }
}

impl Scaling {
    /// The factors of one matrix with `rows` rows, as cuBLASLt's manual lays them out.
    fn factors(self, rows: u32, k: u32) -> u64 {
        let (rows, k) = (u64::from(rows), u64::from(k));
        match self {
            Scaling::Row => rows,
            Scaling::Vector128 => rows * k.div_ceil(128),
            Scaling::Block128x128 => rows.div_ceil(128) * k.div_ceil(128).next_multiple_of(4),
            Scaling::Vector32 => rows.next_multiple_of(128) * k.div_ceil(32).next_multiple_of(4),
        }
    }
}

fn vector(dtype: Dtype, rows: u32, batches: u32) -> Matrix {
    // Each vector of a batch starts on 16 bytes, whatever its type.
    let batch_stride = if batches > 1 { rows.saturating_add(15) / 16 * 16 } else { 0 };
    let layout = Layout { batch_stride, ..Layout::new(dtype, Order::ColumnMajor, rows) };
    Matrix { layout, rows, columns: 1, batches }
}

impl Problem {
    pub(super) fn extra_matrix(&self, buffer: Buffer) -> Option<Matrix> {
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
