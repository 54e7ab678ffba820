//! What a library's matmul can do beside `D = relu(alpha * A * B + beta * C + bias)`.
//!
//! Every sum over K stays exact, so no order of reduction changes what an activation is given. An
//! output with no exact reference must therefore be the same as in a *control*: the same call with
//! the same algorithm, run alone on a clean workspace. Only a bias gradient sums further, and may round.

use serde::{Deserialize, Serialize};

use super::{Dtype, Layout};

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
    pub(super) fn factors(self, rows: u32, k: u32) -> u64 {
        let (rows, k) = (u64::from(rows), u64::from(k));
        match self {
            Scaling::Row => rows,
            Scaling::Vector128 => rows * k.div_ceil(128),
            Scaling::Block128x128 => rows.div_ceil(128) * k.div_ceil(128).next_multiple_of(4),
            Scaling::Vector32 => rows.next_multiple_of(128) * k.div_ceil(32).next_multiple_of(4),
        }
    }
}
