"""cuDNN's attention and a product of cuBLASLt's, whose kernels are closed.

It exits with 1 if a call's result differs from the first's, or is far from the CPU's. It adds the
microseconds of a call of each to the file `times`.
"""

import sys
import time
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention

CALLS = 200


def timed(call: Callable[[], torch.Tensor], start_on_cpu: torch.Tensor) -> float:
    first = call()
    # The allocator then has the memory before the clock starts.
    results = [torch.empty_like(first) for _ in range(CALLS)]
    results.clear()
    torch.cuda.synchronize()
    started = time.perf_counter()
    results = [call() for _ in range(CALLS)]
    torch.cuda.synchronize()
    took = 1e6 * (time.perf_counter() - started) / CALLS
    is_close = torch.allclose(first[:1].cpu().float(), start_on_cpu, atol=0.03, rtol=0.02)
    if not is_close or not all(torch.equal(result, first) for result in results):
        sys.exit("a result is wrong")
    return took


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(*shape).to(torch.bfloat16).cuda()


# As a server does. The API treats the default stream differently.
torch.cuda.set_stream(torch.cuda.Stream())
torch.manual_seed(1)
q, k, v = (normal(4, 8, 1024, 128) for _ in range(3))
a, b = normal(2048, 4096), normal(4096, 2048)
exact = attention(*(it[:1].cpu().float() for it in (q, k, v)), is_causal=True)
with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
    of_attention = timed(lambda: attention(q, k, v, is_causal=True), exact)
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
of_product = timed(lambda: a @ b, a[:1].cpu().float() @ b.cpu().float())
with open("times", "a") as times:
    print(of_attention, of_product, file=times)
