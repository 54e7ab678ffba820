//! What a workload must compute: `D = relu(alpha * A * B + beta * C + bias)`, in batches.

use serde::{Deserialize, Serialize};

use super::{Buffer, MatmulExtras};
use crate::case::Invalid;

/// Up to `I32`, the order is that of `Dtype` in `kernels/inputs.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    F32,
    F16,
    Bf16,
    E4m3,
    E5m2,
    I8,
    I32,
    F64,
    /// Two `F32`.
    C32,
    /// Two `F64`.
    C64,
}

impl Dtype {
    pub fn bytes(self) -> u32 {
        match self {
            Dtype::C64 => 16,
            Dtype::F64 | Dtype::C32 => 8,
            Dtype::F32 | Dtype::I32 => 4,
            Dtype::F16 | Dtype::Bf16 => 2,
            Dtype::E4m3 | Dtype::E5m2 | Dtype::I8 => 1,
        }
    }

    pub fn is_fp8(self) -> bool {
        matches!(self, Dtype::E4m3 | Dtype::E5m2)
    }

    /// The numbers in one element.
    pub fn parts(self) -> u32 {
        if matches!(self, Dtype::C32 | Dtype::C64) { 2 } else { 1 }
    }

    /// The type holds every integer up to this magnitude, and poison is not among them. For
    /// `F32` it keeps two bits spare, since tensor cores truncate when they align addends.
    pub fn exact_limit(self) -> u32 {
        match self {
            Dtype::F32 | Dtype::I32 | Dtype::F64 | Dtype::C32 | Dtype::C64 => 1 << 22,
            Dtype::F16 => 2048,
            Dtype::Bf16 => 256,
            Dtype::I8 => 126,
            Dtype::E4m3 => 16,
            Dtype::E5m2 => 8,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Order {
    RowMajor,
    ColumnMajor,
}

/// How a matrix lies in memory. All figures count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layout {
    pub dtype: Dtype,
    pub order: Order,
    /// From one row to the next if row-major, or one column to the next if column-major.
    pub ld: u32,
    /// From one matrix of the batch to the next. With 0 an input is shared by the whole batch.
    pub batch_stride: u32,
    /// From a 1024-byte boundary to the first element.
    pub offset: u32,
}

impl Layout {
    /// An aligned matrix that is not batched.
    pub fn new(dtype: Dtype, order: Order, ld: u32) -> Layout {
        Layout { dtype, order, ld, batch_stride: 0, offset: 0 }
    }
}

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

/// One of a problem's matrices, with its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    pub layout: Layout,
    pub rows: u32,
    pub columns: u32,
    /// The matrices stored: 1 if the batch shares it.
    pub batches: u32,
}

impl Matrix {
    /// The elements of one contiguous row or column, and how many of those a matrix has.
    pub fn inner_and_outer(&self) -> (u32, u32) {
        match self.layout.order {
            Order::RowMajor => (self.columns, self.rows),
            Order::ColumnMajor => (self.rows, self.columns),
        }
    }

    /// From the 1024-byte boundary to the end of the last row or column's padding.
    pub fn elements(&self) -> u64 {
        let Layout { ld, batch_stride, offset, .. } = self.layout;
        let one = u64::from(ld) * u64::from(self.inner_and_outer().1);
        u64::from(offset) + u64::from(batch_stride) * u64::from(self.batches - 1) + one
    }

    /// Without padding, and with both parts of a complex element.
    pub fn numbers(&self) -> u64 {
        let sides = [self.rows, self.columns, self.batches, self.layout.dtype.parts()];
        sides.into_iter().map(u64::from).product()
    }

    pub fn bytes(&self) -> u64 {
        self.elements() * u64::from(self.layout.dtype.bytes())
    }

    fn validate(&self) -> Result<(), Invalid> {
        let (inner, outer) = self.inner_and_outer();
        let Layout { ld, batch_stride, .. } = self.layout;
        Invalid::unless(
            ld >= inner.max(1),
            "a leading dimension is shorter than its row or column",
        )?;
        Invalid::unless(
            self.batches == 1 || u64::from(batch_stride) >= u64::from(ld) * u64::from(outer),
            "the matrices of a batch overlap",
        )?;
        // The kernels that fill and compare index with 32 bits.
        Invalid::unless(self.elements() < 1 << 31, "a matrix has 2^31 elements or more")
    }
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
}
