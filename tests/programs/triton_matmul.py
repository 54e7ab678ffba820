"""A correct Triton matmul on TMA descriptors, checked bit for bit after every launch.

Usage: python triton_matmul.py LAUNCHES
"""

import statistics
import sys

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

SIDE = 4096
BLOCK_M, BLOCK_N, BLOCK_K = 128, 256, 64
# The GPU spins this long before each batch, while Python queues all of the batch behind it.
BATCH, HEAD_START_CYCLES = 50, 40_000_000


@triton.jit
def matmul(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    d: tl.tensor_descriptor,
    side: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
) -> None:
    """Computes one tile of D = A * B^T."""
    row = tl.program_id(0) * block_m
    column = tl.program_id(1) * block_n
    total = tl.zeros((block_m, block_n), dtype=tl.float32)
    for k in range(0, side, block_k):
        total = tl.dot(a.load([row, k]), b.load([column, k]).T, total)
    d.store([row, column], total.to(tl.float16))


def main(launches: int) -> int:
    torch.manual_seed(1)
    # With -1, 0 and 1, every sum is exact in fp32, and far below the 2,048 that fp16 holds exactly.
    a, b = (torch.randint(-1, 2, (SIDE, SIDE), device="cuda").half() for _ in range(2))
    expected = (a.float() @ b.float().T).half()
    d = torch.empty_like(expected)
    descriptors = (
        TensorDescriptor.from_tensor(a, [BLOCK_M, BLOCK_K]),
        TensorDescriptor.from_tensor(b, [BLOCK_N, BLOCK_K]),
        TensorDescriptor.from_tensor(d, [BLOCK_M, BLOCK_N]),
    )
    grid = (SIDE // BLOCK_M, SIDE // BLOCK_N)
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    events = []
    for launch in range(launches):
        if launch % BATCH == 0:
            torch.cuda.synchronize()
            torch.cuda._sleep(HEAD_START_CYCLES)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        d.fill_(float("nan"))
        start.record()
        matmul[grid](*descriptors, SIDE, BLOCK_M, BLOCK_N, BLOCK_K, num_warps=8, num_stages=3)
        end.record()
        wrong += (d != expected).sum()
        events.append((start, end))
    count = int(wrong.item())
    kernel_us = 1000 * statistics.median(start.elapsed_time(end) for start, end in events)
    print(f"launches={launches} wrong={count} kernel_us={kernel_us:.1f}")
    return int(count != 0)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not sys.argv[1].isdigit() or int(sys.argv[1]) < 1:
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    sys.exit(main(int(sys.argv[1])))
