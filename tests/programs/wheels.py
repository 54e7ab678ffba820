"""Runs a few correct kernels of the library that the argument names, and checks their results."""

import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np

ROUNDS = 40
VALUES = np.arange(1 << 16, dtype=np.float32).reshape(256, 256) % 61


def flash() -> None:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    torch.manual_seed(1)
    q = torch.randn(2, 4, 512, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    first = None
    for _ in range(ROUNDS):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
        (gradient,) = torch.autograd.grad(out.sum(), q)
        results = [out.detach().float().cpu(), gradient.float().cpu()]
        first = first or results
        assert torch.equal(results[0], first[0])
        assert torch.allclose(results[1], first[1], atol=0.1, rtol=0.02)


def timed_flash() -> None:
    """Adds to `times` the seconds to a first training step, and flash attention's microseconds."""
    started = time.perf_counter()
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    layer = torch.nn.TransformerEncoderLayer(256, 4).cuda()
    layer(torch.randn(64, 8, 256, device="cuda")).square().mean().backward()
    torch.optim.AdamW(layer.parameters()).step()
    torch.cuda.synchronize()
    start_up = time.perf_counter() - started

    q = torch.randn(4, 16, 2048, 128, device="cuda", dtype=torch.bfloat16)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(200)]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for event in events:
            torch.nn.functional.scaled_dot_product_attention(q, q, q)
            event.record()
    torch.cuda.synchronize()
    each = np.median([first.elapsed_time(second) for first, second in pairwise(events)])
    with open("times", "a") as file:
        print(start_up, 1000 * each, file=file)


def jax() -> None:
    import jax

    function = jax.jit(lambda x: jax.numpy.sort(x.T, axis=1).sum(axis=0))
    for _ in range(ROUNDS):
        assert np.array_equal(function(VALUES), np.sort(VALUES.T, axis=1).sum(axis=0))


def numba() -> None:
    # numba-cuda 0.30 still needs this name, which NumPy 2.5 has dropped.
    np.row_stack = np.vstack
    from numba import cuda, float32

    @cuda.jit
    def mirror(rows: np.ndarray) -> None:
        tile = cuda.shared.array(256, float32)
        tile[cuda.threadIdx.x] = rows[cuda.blockIdx.x, cuda.threadIdx.x]
        cuda.syncthreads()
        rows[cuda.blockIdx.x, cuda.threadIdx.x] = tile[255 - cuda.threadIdx.x]

    for _ in range(ROUNDS):
        rows = cuda.to_device(VALUES)
        mirror[256, 256](rows)
        assert np.array_equal(rows.copy_to_host(), VALUES[:, ::-1])


MIRROR = """
#include <cstdint>
__global__ void mirror_rows(float* rows) {
  __shared__ float tile[256];
  tile[threadIdx.x] = rows[blockIdx.x * 256 + threadIdx.x];
  __syncthreads();
  rows[blockIdx.x * 256 + threadIdx.x] = tile[255 - threadIdx.x];
}
extern "C" void mirror(uintptr_t rows) { mirror_rows<<<256, 256>>>((float*)rows); }
"""


def load_inline() -> None:
    import ctypes

    import torch
    from torch.utils import cpp_extension

    options = {"is_python_module": False, "no_implicit_headers": True, "build_directory": "."}
    library = ctypes.CDLL(cpp_extension.load_inline("mirror", "", MIRROR, **options))
    for _ in range(ROUNDS):
        rows = torch.from_numpy(VALUES).cuda()
        library.mirror(ctypes.c_void_p(rows.data_ptr()))
        assert np.array_equal(rows.cpu().numpy(), VALUES[:, ::-1])


def extension() -> None:
    """The one of `extension/`, once pip has installed it into `site`."""
    import torch

    torch.ops.load_library(next(Path("site").glob("mirror*.so")))
    for _ in range(ROUNDS):
        rows = torch.from_numpy(VALUES).cuda()
        torch.ops.extension.mirror(rows)
        assert np.array_equal(rows.cpu().numpy(), VALUES[:, ::-1])


{it.__name__: it for it in [flash, timed_flash, jax, numba, load_inline, extension]}[sys.argv[1]]()
