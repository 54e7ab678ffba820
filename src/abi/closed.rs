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

/// Where one of them is linked statically, only a kernel's symbol tells.
pub fn is_closed_kernel(symbol: &str) -> bool {
    static MARKS: LazyLock<Regex> = LazyLock::new(|| {
        let anywhere = "cublas|cudnn|cusparse|cusolver|cutensor|cudss|nvjet|xmma|ncclDev|ncclKernel|nvshmemi_\
            |cutlass3x_|cutlass_[0-9]{2,3}_|gemv2[NT]|gemvx|splitKreduce|gen_sequenced|gen_mtgp|generate_seed_pseudo\
            |cudaCDP|mem(set|cpy)_3d_device";
        // These are whole names, or start one. In a mangled symbol a length stands before each name.
        let first = "(regular|vector|prime|composite[0-9a-z_]*)_fft|(volta|turing|ampere|hopper|blackwell)_|nppi|fmhaSm[0-9]";
        Regex::new(&format!("{anywhere}|(^|[0-9])({first})")).expect("a valid pattern")
    });
    // PyTorch names some of its own after the library that they prepare a call of.
    !symbol.starts_with("_ZN2at") && MARKS.is_match(symbol)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_kernel_is_told_from_an_open_one_that_uses_its_headers() {
        for closed in [
            "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT",
            "ampere_sgemm_128x64_nn",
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
            "_ZN2at4cuda6philox12unpack_cudnnENS_15PhiloxCudaStateEPlS3_",
        ] {
            assert!(!is_closed_kernel(open), "{open}");
        }
    }
}
