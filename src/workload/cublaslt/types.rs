//! The combinations of types that `cublasLtMatmul` documents, and what stays exact in each.
//!
//! Inputs are small whole numbers, thinned until each output's sum of absolute terms, with alpha, C and
//! the bias, is within the limit of its types. A lower limit means sparser inputs. Where they are too
//! sparse for every k to reach an output, the end of K still does.

use crate::case::{Invalid, Params};
use crate::device::Device;
use crate::recipe::{Compute, Dtype};
use Dtype::{Bf16, C32, C64, E4m3, E5m2, F16, F32, F64, I8, I32};

pub const COMPUTES: [(&str, Compute); 11] = [
    ("32f", Compute::F32),
    ("tf32", Compute::Tf32),
    ("32f-pedantic", Compute::F32Pedantic),
    ("32f-fast-16f", Compute::F32FastF16),
    ("32f-fast-16bf", Compute::F32FastBf16),
    ("16f", Compute::F16),
    ("16f-pedantic", Compute::F16Pedantic),
    ("32i", Compute::I32),
    ("32i-pedantic", Compute::I32Pedantic),
    ("64f", Compute::F64),
    ("64f-pedantic", Compute::F64Pedantic),
];

/// The types of A and B.
pub const INPUTS: [(&str, [Dtype; 2]); 10] = [
    ("fp16", [F16, F16]),
    ("bf16", [Bf16, Bf16]),
    ("fp32", [F32, F32]),
    ("e4m3", [E4m3, E4m3]),
    ("e4m3-e5m2", [E4m3, E5m2]),
    ("e5m2-e4m3", [E5m2, E4m3]),
    ("int8", [I8, I8]),
    ("fp64", [F64, F64]),
    ("complex-fp32", [C32, C32]),
    ("complex-fp64", [C64, C64]),
];

pub const OUTPUTS: [(&str, Dtype); 10] = [
    ("fp32", F32),
    ("fp16", F16),
    ("bf16", Bf16),
    ("e4m3", E4m3),
    ("e5m2", E5m2),
    ("int32", I32),
    ("int8", I8),
    ("fp64", F64),
    ("complex-fp32", C32),
    ("complex-fp64", C64),
];

/// The type of C where D is fp8. Everywhere else C has D's type.
pub const FP8_ADDENDS: [(&str, Dtype); 2] = [("bf16", Bf16), ("fp16", F16)];

/// Tensor cores of Ada and Hopper are reported to keep 14 bits of a sum of fp8 products.
const FP8_ACCUMULATOR_LIMIT: u32 = 1 << 11;

pub const fn names<T, const N: usize>(table: &[(&'static str, T); N]) -> [&'static str; N] {
    let mut names = [""; N];
    let mut i = 0;
    while i < N {
        names[i] = table[i].0;
        i += 1;
    }
    names
}

pub fn named<T: Copy>(params: &Params, knob: &str, table: &[(&str, T)]) -> Result<T, Invalid> {
    let name = params.name(knob)?;
    let entry = table.iter().find(|entry| entry.0 == name);
    entry.map(|entry| entry.1).ok_or_else(|| Invalid(format!("`{knob}` cannot be {name}")))
}

#[derive(Clone, Copy, Debug)]
pub struct Types {
    pub compute: Compute,
    pub a: Dtype,
    pub b: Dtype,
    pub c: Dtype,
    pub d: Dtype,
}

impl Types {
    pub fn of(params: &Params) -> Result<Types, Invalid> {
        let [a, b] = named(params, "input", &INPUTS)?;
        let d = named(params, "output", &OUTPUTS)?;
        let c = match d {
            E4m3 | E5m2 => named(params, "c_for_fp8", &FP8_ADDENDS)?,
            _ => d,
        };
        let types = Types { compute: named(params, "compute", &COMPUTES)?, a, b, c, d };
        Invalid::unless(types.documented(), "cuBLASLt documents no matmul of these types")?;
        Ok(types)
    }

    fn documented(&self) -> bool {
        let Types { compute, a, b, d, .. } = *self;
        match compute {
            Compute::F32 if self.is_fp8() => {
                matches!(d, F32 | F16 | Bf16 | E4m3) || (d == E5m2 && a != b)
            }
            Compute::F32 | Compute::F32Pedantic => {
                matches!(
                    (a, d),
                    (F16, F16) | (Bf16, Bf16) | (F32 | F16 | Bf16 | I8, F32) | (C32, C32)
                )
            }
            Compute::Tf32 | Compute::F32FastF16 | Compute::F32FastBf16 => {
                matches!((a, d), (F32, F32) | (C32, C32))
            }
            Compute::F64 | Compute::F64Pedantic => matches!((a, d), (F64, F64) | (C64, C64)),
            Compute::F16 | Compute::F16Pedantic => (a, d) == (F16, F16),
            Compute::I32 | Compute::I32Pedantic => matches!((a, d), (I8, I32 | I8)),
        }
    }

    pub fn is_fp8(&self) -> bool {
        self.a.is_fp8()
    }

    pub fn is_complex(&self) -> bool {
        self.a.parts() > 1
    }

    pub fn runs_on(&self, device: &Device) -> bool {
        !self.is_fp8() || device.capability >= 89
    }

    /// Whether `NVIDIA_TF32_OVERRIDE` can change the kernel.
    pub fn may_use_tf32(&self) -> bool {
        matches!(self.compute, Compute::Tf32 | Compute::F32FastF16 | Compute::F32FastBf16)
    }

    pub fn bias(&self) -> Dtype {
        if self.is_fp8() && self.c == F32 { Bf16 } else { self.c }
    }

    /// The elements by which the rows and addresses of a matrix of type `dtype` must go.
    pub fn granule(&self, dtype: Dtype) -> u32 {
        match self.a {
            E4m3 | E5m2 => 16 / dtype.bytes(),
            I8 => 4,
            _ => 1,
        }
    }

    /// It holds for every algorithm, which is chosen after the inputs: a split-K reduction may keep
    /// partial sums in D's type, and no compute type but fp8's accumulator is narrower than that.
    pub fn exact_limit(&self) -> u32 {
        let accumulator = if self.is_fp8() { FP8_ACCUMULATOR_LIMIT } else { u32::MAX };
        self.d.exact_limit().min(accumulator)
    }
}
