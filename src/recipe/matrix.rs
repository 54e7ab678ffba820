//! The types of elements, and how a matrix of them lies in memory.

use serde::{Deserialize, Serialize};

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

    pub(super) fn validate(&self) -> Result<(), Invalid> {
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
