//! The driver's errors that are device faults, and which of them point to the card.

/// What went wrong in the hardware, as far as the driver's error says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HardwareError {
    Ecc,
    NvLink,
    /// Certain hardware errors, but also certain invalid accesses to a peer's memory.
    Contained,
}

/// What a running kernel can leave in its context, by the numbers and names of `cuda.h`.
pub const ERRORS: [(u32, &str, Option<HardwareError>); 13] = [
    (214, "CUDA_ERROR_ECC_UNCORRECTABLE", Some(HardwareError::Ecc)),
    (220, "CUDA_ERROR_NVLINK_UNCORRECTABLE", Some(HardwareError::NvLink)),
    (226, "CUDA_ERROR_CONTAINED", Some(HardwareError::Contained)),
    (700, "CUDA_ERROR_ILLEGAL_ADDRESS", None),
    (702, "CUDA_ERROR_LAUNCH_TIMEOUT", None),
    (710, "CUDA_ERROR_ASSERT", None),
    // The kernel has overrun or corrupted its stack.
    (714, "CUDA_ERROR_HARDWARE_STACK_ERROR", None),
    (715, "CUDA_ERROR_ILLEGAL_INSTRUCTION", None),
    (716, "CUDA_ERROR_MISALIGNED_ADDRESS", None),
    (717, "CUDA_ERROR_INVALID_ADDRESS_SPACE", None),
    (718, "CUDA_ERROR_INVALID_PC", None),
    (719, "CUDA_ERROR_LAUNCH_FAILED", None),
    (721, "CUDA_ERROR_TENSOR_MEMORY_LEAK", None),
];
