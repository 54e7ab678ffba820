//! How NVIDIA's closed libraries are told. Their licence forbids changing, saving or disassembling
//! their kernels, so in doubt a kernel counts as theirs.

use std::sync::LazyLock;

use regex::Regex;

/// How their files' names start. The licence of NCCL's and NVSHMEM's builds is unclear.
pub const LIBRARIES: [&str; 16] = [
    "libcublas",
    "libcudnn",
    "libcudss",
    "libcufft",
    "libcurand",
    "libcusolver",
    "libcusparse",
    "libcutensor",
    "libnpp",
    "libnvcomp",
    "libnvinfer",
    "libnvjpeg",
    "libcustatevec",
    "libnvoptix",
    "libnccl",
    "libnvshmem",
];

pub fn is_closed_library(file_name: &str) -> bool {
    LIBRARIES.iter().any(|start| file_name.starts_with(start))
}

/// Anywhere in the symbol of a kernel. cuRAND's name is missing, since open kernels use its headers.
pub const KERNEL_MARKS: [&str; 27] = [
    "cublas",
    "cudnn",
    "cudss",
    "cufft",
    "cusolver",
    "cusparse",
    "custatevec",
    "cutensor",
    "nvcomp",
    "nvinfer",
    "nvjpeg",
    "nvshmem",
    "ncclDev",
    "ncclKernel",
    "ncclSym",
    "nvjet",
    "xmma",
    "cutlass3x_",
    "gemv2N",
    "gemv2T",
    "gemvx",
    "gemm_largek",
    "splitKreduce",
    "gen_sequenced",
    "gen_mtgp",
    "generate_seed_pseudo",
    "cudaCDP",
];

/// Where one of them is linked statically, only a kernel's symbol tells.
pub fn is_closed_kernel(symbol: &str) -> bool {
    static MARKS: LazyLock<Regex> = LazyLock::new(|| {
        let anywhere =
            KERNEL_MARKS.join("|") + "|cutlass_[0-9]{2,3}_|mem(set|cpy)_3d_device|_ZN3npp";
        // These are whole names, or start one. In a mangled symbol a length stands before each name.
        let first = "(regular|vector|prime|composite[0-9a-z_]*)_fft|(volta|turing|ampere|hopper|blackwell)_|npp[is]|fmhaSm[0-9]";
        Regex::new(&format!("{anywhere}|(^|[0-9])({first})")).expect("a valid pattern")
    });
    // PyTorch and its compiler name some of their own after the library that they prepare a call of.
    !symbol.starts_with("_ZN2at") && !symbol.starts_with("triton_") && MARKS.is_match(symbol)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_kernel_is_told_from_an_open_one_that_uses_its_headers() {
        for closed in [
            "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT",
            "ampere_sgemm_128x64_nn",
            "_ZN6nvjpeg6decodeEv",
            "_ZN3npp6resizeEv",
            "ncclSymkDevKernel_AllReduce",
            "sgemm_largek_lds64",
            "_ZN7cutlass7Kernel2I46cutlass_80_simt_sgemm_256x128_8x4_nn_align1EEvNT_6ParamsE",
            "_Z11regular_fftILj256EEvv",
            "_Z15axpy_kernel_valIffEv19cublasAxpyParamsValIT_S1_T0_E",
        ] {
            assert!(is_closed_kernel(closed), "{closed}");
        }
        for open in [
            "_Z7dropoutP24curandStatePhilox4_32_10",
            "_ZN7cutlass13device_kernelI4GemmEEvv",
            "my_regular_fft",
            "triton_poi_fused__scaled_dot_product_cudnn_attention_0",
            "_ZN2at4cuda6philox12unpack_cudnnENS_15PhiloxCudaStateEPlS3_",
        ] {
            assert!(!is_closed_kernel(open), "{open}");
        }
    }
}
