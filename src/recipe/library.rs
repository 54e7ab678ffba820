//! A call of cuBLASLt, as data. The worker and the reproducer both spell it out from the lists
//! given here, whose names, numbers and types are those of `cublasLt.h`.

use serde::{Deserialize, Serialize};

use super::{Activation, Addend, Buffer, Dtype, Layout, Matrix, Order, Problem, Scaling, Summed};

/// One `cublasLtMatmul` that computes the recipe's problem. Its workspace, if it has one, is the
/// recipe's first scratch buffer. C is D itself unless the problem has [`Addend::Separate`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LtMatmul {
    pub compute: Compute,
    /// With fp8 inputs: never promote partial sums to fp32.
    pub fast_accumulation: bool,
    /// The orders that the descriptors of A and B state. One that lies the other way is transposed.
    pub stated_orders: [Order; 2],
    /// Whether A and B, where they are transposed, are conjugated too.
    pub conjugated: [bool; 2],
    /// Whether each matrix is passed as an array with an address for each of the batch.
    pub pointer_arrays: bool,
    /// The SM count that the library should plan for; 0 for the device's.
    pub sm_count_target: u32,
    /// Whether the heuristics may offer algorithms that split K.
    pub allow_split_k: bool,
    pub algorithm: Algorithm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    /// The library's heuristic result of this rank.
    Heuristic(u32),
    /// That result, changed as `seed` says within the capabilities that the library states for it.
    Beyond { rank: u32, seed: u32 },
    /// The best heuristic result that is not this one.
    OtherThan(AlgoConfig),
    /// The heuristic result with these attributes if there is one, since that can also hold
    /// settings that no attribute shows; or else built from them.
    Pinned(AlgoConfig),
}

/// An algorithm: `cublasLtMatmulAlgoInit` with `id`, and then [`AlgoConfig::attributes`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AlgoConfig {
    pub id: i32,
    pub tile: u32,
    pub stages: u32,
    pub splits: i32,
    pub reduction: u32,
    pub swizzle: u32,
    pub custom: u32,
    pub inner_shape: u16,
    pub cluster: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Compute {
    F32,
    F32Pedantic,
    Tf32,
    F32FastF16,
    F32FastBf16,
    F16,
    F16Pedantic,
    I32,
    I32Pedantic,
    F64,
    F64Pedantic,
}

/// An enumerator of the CUDA headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Constant {
    pub name: &'static str,
    pub value: i32,
}

/// The arguments of one `...SetAttribute` call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attribute {
    pub key: Constant,
    /// The C type of the value, and its size.
    pub c_type: &'static str,
    pub bytes: usize,
    pub value: i64,
    /// The enumerator that has this value, if there is one.
    pub symbol: Option<&'static str>,
}

/// The arguments of `cublasLtMatrixLayoutCreate`, and what to set afterwards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LtLayout {
    pub dtype: Constant,
    pub rows: u32,
    pub cols: u32,
    pub ld: u32,
    pub attributes: Vec<Attribute>,
    /// In bytes, of the first element of every matrix of the batch; at most 256.
    pub alignment: u32,
}

type CType = (&'static str, usize);
const I8: CType = ("int8_t", 1);
const U16: CType = ("uint16_t", 2);
const I32: CType = ("int32_t", 4);
const U32: CType = ("uint32_t", 4);
const I64: CType = ("int64_t", 8);
const U64: CType = ("uint64_t", 8);

const fn constant(name: &'static str, value: i32) -> Constant {
    Constant { name, value }
}

fn number(name: &'static str, id: i32, (c_type, bytes): CType, value: impl Into<i64>) -> Attribute {
    Attribute { key: constant(name, id), c_type, bytes, value: value.into(), symbol: None }
}

fn symbol(name: &'static str, id: i32, c_type: CType, value: Constant) -> Attribute {
    Attribute { symbol: Some(value.name), ..number(name, id, c_type, value.value) }
}

impl Dtype {
    /// Its `cudaDataType_t`.
    pub fn cuda(self) -> Constant {
        match self {
            Dtype::F32 => constant("CUDA_R_32F", 0),
            Dtype::F16 => constant("CUDA_R_16F", 2),
            Dtype::Bf16 => constant("CUDA_R_16BF", 14),
            Dtype::E4m3 => constant("CUDA_R_8F_E4M3", 28),
            Dtype::E5m2 => constant("CUDA_R_8F_E5M2", 29),
            Dtype::I8 => constant("CUDA_R_8I", 3),
            Dtype::I32 => constant("CUDA_R_32I", 10),
            Dtype::F64 => constant("CUDA_R_64F", 1),
            Dtype::C32 => constant("CUDA_C_32F", 4),
            Dtype::C64 => constant("CUDA_C_64F", 5),
        }
    }
}

impl Scaling {
    /// Its `cublasLtMatmulMatrixScale_t`.
    pub fn cuda(self) -> Constant {
        match self {
            Scaling::Vector32 => constant("CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0", 2),
            Scaling::Row => constant("CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F", 3),
            Scaling::Vector128 => constant("CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F", 4),
            Scaling::Block128x128 => constant("CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F", 5),
        }
    }
}

const POINTER_ARRAY: Constant = constant("CUBLASLT_BATCH_MODE_POINTER_ARRAY", 1);

/// Each value is a sum of the flags in [`epilogue`].
const EPILOGUES: [Constant; 15] = [
    constant("CUBLASLT_EPILOGUE_RELU", 2),
    constant("CUBLASLT_EPILOGUE_BIAS", 4),
    constant("CUBLASLT_EPILOGUE_RELU_BIAS", 6),
    constant("CUBLASLT_EPILOGUE_GELU", 32),
    constant("CUBLASLT_EPILOGUE_GELU_BIAS", 36),
    constant("CUBLASLT_EPILOGUE_RELU_AUX", 130),
    constant("CUBLASLT_EPILOGUE_RELU_AUX_BIAS", 134),
    constant("CUBLASLT_EPILOGUE_DRELU", 136),
    constant("CUBLASLT_EPILOGUE_DRELU_BGRAD", 152),
    constant("CUBLASLT_EPILOGUE_GELU_AUX", 160),
    constant("CUBLASLT_EPILOGUE_GELU_AUX_BIAS", 164),
    constant("CUBLASLT_EPILOGUE_DGELU", 192),
    constant("CUBLASLT_EPILOGUE_DGELU_BGRAD", 208),
    constant("CUBLASLT_EPILOGUE_BGRADA", 256),
    constant("CUBLASLT_EPILOGUE_BGRADB", 512),
];

/// `None` for the default.
fn epilogue(problem: &Problem) -> Option<Constant> {
    let Problem { relu, bias, extras, .. } = problem;
    let summed = extras.bias_gradient.map(|(summed, _)| summed);
    let flags = [
        (*relu, 2),
        (bias.is_some(), 4),
        (extras.activation == Some(Activation::ReluGradient), 8),
        (summed == Some(Summed::D), 16),
        (extras.activation == Some(Activation::Gelu), 32),
        (extras.activation == Some(Activation::GeluGradient), 64),
        (extras.aux.is_some(), 128),
        (summed == Some(Summed::A), 256),
        (summed == Some(Summed::B), 512),
    ];
    let value: i32 = flags.iter().filter(|flag| flag.0).map(|flag| flag.1).sum();
    EPILOGUES.into_iter().find(|epilogue| epilogue.value == value)
}

/// The attributes that describe the buffers of the problem's extras.
fn extra_attributes(problem: &Problem) -> Vec<Attribute> {
    let mut attributes = Vec::new();
    if let Some(aux) = problem.extras.aux {
        let is_mask = aux.dtype == Dtype::I8;
        let [ld, stride] =
            [aux.ld, aux.batch_stride].map(|it| i64::from(it) * if is_mask { 8 } else { 1 });
        attributes.push(number("CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD", 12, I64, ld));
        if stride > 0 {
            let key = "CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE";
            attributes.push(number(key, 13, I64, stride));
        }
        // With fp8 inputs, its default is not always D's type.
        if !is_mask && problem.a.dtype.is_fp8() {
            let key = "CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE";
            attributes.push(symbol(key, 22, I32, aux.dtype.cuda()));
        }
    }
    if let Some(gradient) = problem.matrix(Buffer::BiasGradient).filter(|it| it.batches > 1) {
        let stride = gradient.layout.batch_stride;
        attributes.push(number("CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE", 10, I64, stride));
    }
    if let Some([a, b]) = problem.extras.scales {
        attributes.push(symbol("CUBLASLT_MATMUL_DESC_A_SCALE_MODE", 31, I32, a.cuda()));
        attributes.push(symbol("CUBLASLT_MATMUL_DESC_B_SCALE_MODE", 32, I32, b.cuda()));
    }
    attributes
}

impl Compute {
    /// Its `cublasComputeType_t`.
    pub fn cuda(self) -> Constant {
        match self {
            Compute::F32 => constant("CUBLAS_COMPUTE_32F", 68),
            Compute::F32Pedantic => constant("CUBLAS_COMPUTE_32F_PEDANTIC", 69),
            Compute::Tf32 => constant("CUBLAS_COMPUTE_32F_FAST_TF32", 77),
            Compute::F32FastF16 => constant("CUBLAS_COMPUTE_32F_FAST_16F", 74),
            Compute::F32FastBf16 => constant("CUBLAS_COMPUTE_32F_FAST_16BF", 75),
            Compute::F16 => constant("CUBLAS_COMPUTE_16F", 64),
            Compute::F16Pedantic => constant("CUBLAS_COMPUTE_16F_PEDANTIC", 65),
            Compute::I32 => constant("CUBLAS_COMPUTE_32I", 72),
            Compute::I32Pedantic => constant("CUBLAS_COMPUTE_32I_PEDANTIC", 73),
            Compute::F64 => constant("CUBLAS_COMPUTE_64F", 70),
            Compute::F64Pedantic => constant("CUBLAS_COMPUTE_64F_PEDANTIC", 71),
        }
    }

    /// The type of alpha and beta for an output of this type.
    pub fn scale_type(self, output: Dtype) -> Dtype {
        match (self, output) {
            (Compute::F16 | Compute::F16Pedantic, _) => Dtype::F16,
            (Compute::I32 | Compute::I32Pedantic, Dtype::I32) => Dtype::I32,
            (_, Dtype::F64 | Dtype::C32 | Dtype::C64) => output,
            _ => Dtype::F32,
        }
    }
}

impl Algorithm {
    /// How many heuristic results the library is asked for.
    pub const RANKS: u32 = 8;
}

impl AlgoConfig {
    /// Both 0 and 1 mean no split. Any other value is a count, or below 0 a code of the library's.
    pub fn splits_k(&self) -> bool {
        !matches!(self.splits, 0 | 1)
    }

    /// For `cublasLtMatmulAlgoConfigSetAttribute`, in the order of the fields.
    pub fn attributes(&self) -> [Attribute; 8] {
        [
            number("CUBLASLT_ALGO_CONFIG_TILE_ID", 1, U32, self.tile),
            number("CUBLASLT_ALGO_CONFIG_STAGES_ID", 6, U32, self.stages),
            number("CUBLASLT_ALGO_CONFIG_SPLITK_NUM", 2, I32, self.splits),
            number("CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME", 3, U32, self.reduction),
            number("CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING", 4, U32, self.swizzle),
            number("CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION", 5, U32, self.custom),
            number("CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID", 7, U16, self.inner_shape),
            number("CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID", 8, U16, self.cluster),
        ]
    }
}

impl LtMatmul {
    /// The problem's buffers that the operation's descriptor points to, each with its attribute.
    pub fn pointed_to(problem: &Problem) -> impl Iterator<Item = (Buffer, Constant)> {
        const BIAS: Constant = constant("CUBLASLT_MATMUL_DESC_BIAS_POINTER", 8);
        const AUX: Constant = constant("CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER", 11);
        const POINTERS: &[(Buffer, Constant)] = &[
            (Buffer::Bias, BIAS),
            (Buffer::BiasGradient, BIAS),
            (Buffer::AuxInput, AUX),
            (Buffer::AuxOutput, AUX),
            (Buffer::AScales, constant("CUBLASLT_MATMUL_DESC_A_SCALE_POINTER", 17)),
            (Buffer::BScales, constant("CUBLASLT_MATMUL_DESC_B_SCALE_POINTER", 18)),
            (Buffer::Amax, constant("CUBLASLT_MATMUL_DESC_AMAX_D_POINTER", 21)),
            (Buffer::AuxAmax, constant("CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_AMAX_POINTER", 24)),
        ];
        POINTERS.iter().copied().filter(|(buffer, _)| problem.matrix(*buffer).is_some())
    }

    /// A call with column-major descriptors and every option at its default.
    #[cfg(test)]
    pub fn new(compute: Compute, algorithm: Algorithm) -> LtMatmul {
        LtMatmul {
            compute,
            fast_accumulation: false,
            stated_orders: [Order::ColumnMajor; 2],
            conjugated: [false; 2],
            pointer_arrays: false,
            sm_count_target: 0,
            allow_split_k: true,
            algorithm,
        }
    }

    /// The type of alpha and beta.
    pub fn scale_type(&self, problem: &Problem) -> Dtype {
        self.compute.scale_type(problem.d.dtype)
    }

    /// For `cublasLtMatmulDescSetAttribute`: all that is not at its default, but addresses.
    pub fn operation(&self, problem: &Problem) -> Vec<Attribute> {
        let [transpose_a, transpose_b] = self.conjugated.map(|conjugated| {
            if conjugated { constant("CUBLAS_OP_C", 2) } else { constant("CUBLAS_OP_T", 1) }
        });
        let epilogue = epilogue(problem);
        let bias_type = problem.bias.or(problem.extras.bias_gradient.map(|(_, dtype)| dtype));
        let own_bias_type = bias_type.filter(|&dtype| dtype != problem.d.dtype);
        [
            (problem.a.order != self.stated_orders[0])
                .then(|| symbol("CUBLASLT_MATMUL_DESC_TRANSA", 3, I32, transpose_a)),
            (problem.b.order != self.stated_orders[1])
                .then(|| symbol("CUBLASLT_MATMUL_DESC_TRANSB", 4, I32, transpose_b)),
            epilogue.map(|epilogue| symbol("CUBLASLT_MATMUL_DESC_EPILOGUE", 7, U32, epilogue)),
            own_bias_type
                .map(|dtype| symbol("CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE", 26, I32, dtype.cuda())),
            (self.sm_count_target > 0).then(|| {
                number("CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET", 15, I32, self.sm_count_target)
            }),
            self.fast_accumulation.then(|| number("CUBLASLT_MATMUL_DESC_FAST_ACCUM", 25, I8, 1)),
        ]
        .into_iter()
        .flatten()
        .chain(extra_attributes(problem))
        .collect()
    }

    /// The enumerators of what a formula does not show: its other outputs, its scales and its arrays.
    pub fn options(&self, problem: &Problem) -> impl Iterator<Item = &'static str> {
        let epilogue = epilogue(problem).filter(|_| !problem.extras.is_none());
        let scales = problem.extras.scales.into_iter().flatten().map(Scaling::cuda);
        let arrays = self.pointer_arrays.then_some(POINTER_ARRAY);
        epilogue.into_iter().chain(scales).chain(arrays).map(|constant| constant.name)
    }

    /// The descriptors of A, B, C and D.
    pub fn layouts(&self, problem: &Problem) -> [LtLayout; 4] {
        let &Problem { m, n, k, a, b, d, batch, .. } = problem;
        let c = if let Addend::Separate(c) = problem.c { c } else { d };
        let [stated_a, stated_b] = self.stated_orders;
        [(a, m, k, stated_a), (b, k, n, stated_b), (c, m, n, c.order), (d, m, n, d.order)].map(
            |(layout, rows, columns, stated)| {
                let matrix = Matrix { layout, rows, columns, batches: batch };
                LtLayout::new(matrix, stated, self.pointer_arrays)
            },
        )
    }

    /// For `cublasLtMatmulPreferenceSetAttribute`.
    pub fn preferences(&self, problem: &Problem, workspace_bytes: u64) -> Vec<Attribute> {
        let [a, b, c, d] = self.layouts(problem).map(|layout| layout.alignment);
        let mut attributes = vec![
            number("CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES", 1, U64, workspace_bytes as i64),
            number("CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES", 5, U32, a),
            number("CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES", 6, U32, b),
            number("CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES", 7, U32, c),
            number("CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES", 8, U32, d),
        ];
        if !self.allow_split_k {
            let none = constant("CUBLASLT_REDUCTION_SCHEME_NONE", 0);
            attributes.push(symbol("CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK", 3, U32, none));
        }
        attributes
    }
}

impl LtLayout {
    fn new(matrix: Matrix, stated: Order, is_pointer_array: bool) -> LtLayout {
        let Matrix { layout, rows, columns, batches } = matrix;
        let Layout { dtype, order, ld, batch_stride, offset } = layout;
        let (rows, cols) = if order == stated { (rows, columns) } else { (columns, rows) };
        let mut attributes = Vec::new();
        if stated == Order::RowMajor {
            let by_rows = constant("CUBLASLT_ORDER_ROW", 1);
            attributes.push(symbol("CUBLASLT_MATRIX_LAYOUT_ORDER", 1, I32, by_rows));
        }
        let mut steps = offset;
        if batches > 1 {
            steps |= batch_stride;
            attributes.extend([
                number("CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT", 5, I32, batches),
                if is_pointer_array {
                    symbol("CUBLASLT_MATRIX_LAYOUT_BATCH_MODE", 8, U32, POINTER_ARRAY)
                } else {
                    number("CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET", 6, I64, batch_stride)
                },
            ]);
        }
        let alignment = (dtype.bytes() << steps.trailing_zeros().min(8)).min(256);
        LtLayout { dtype: dtype.cuda(), rows, cols, ld, attributes, alignment }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problem() -> Problem {
        let a = Layout::new(Dtype::F16, Order::RowMajor, 72);
        let b = Layout { offset: 4, ..Layout::new(Dtype::F16, Order::ColumnMajor, 64) };
        Problem::product([24, 8, 64], a, b, Layout::new(Dtype::F32, Order::ColumnMajor, 24))
    }

    fn symbols(attributes: &[Attribute]) -> Vec<(&str, &str)> {
        attributes.iter().filter_map(|set| Some((set.key.name, set.symbol?))).collect()
    }

    #[test]
    fn a_row_major_input_is_a_transposed_column_major_one() {
        let call = LtMatmul::new(Compute::F32, Algorithm::Heuristic(0));
        let sides = call.layouts(&problem()).map(|it| (it.rows, it.cols, it.ld, it.alignment));
        assert_eq!(sides, [(64, 24, 72, 256), (64, 8, 64, 8), (24, 8, 24, 256), (24, 8, 24, 256)]);
        assert_eq!(
            symbols(&call.operation(&problem())),
            [("CUBLASLT_MATMUL_DESC_TRANSA", "CUBLAS_OP_T")]
        );
    }

    #[test]
    fn descriptors_that_state_row_order_swap_what_is_transposed() {
        let call = LtMatmul {
            stated_orders: [Order::RowMajor; 2],
            ..LtMatmul::new(Compute::F32, Algorithm::Heuristic(0))
        };
        let [a, b, ..] = call.layouts(&problem());
        assert_eq!([(a.rows, a.cols), (b.rows, b.cols)], [(24, 64), (8, 64)]);
        assert_eq!(
            symbols(&call.operation(&problem())),
            [("CUBLASLT_MATMUL_DESC_TRANSB", "CUBLAS_OP_T")]
        );
    }

    #[test]
    fn a_batch_is_as_aligned_as_its_least_aligned_matrix() {
        let mut problem = Problem { batch: 2, ..problem() };
        problem.d.batch_stride = 24 * 8 + 1;
        let call = LtMatmul::new(Compute::F32, Algorithm::Heuristic(0));
        assert_eq!(call.layouts(&problem).map(|layout| layout.alignment), [256, 8, 4, 4]);
    }
}
