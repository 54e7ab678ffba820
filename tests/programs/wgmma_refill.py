"""Two warpgroups each queue 16 wgmmas on one shared operand, wait for their own, and refill it.

Nothing keeps the first from refilling while the second's wgmmas still read.
`fixed` adds the barrier.

Usage: python wgmma_refill.py racy|fixed
"""

import sys

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

M, N, K, QUEUED, ROUNDS, CTAS, LAUNCHES = 128, 128, 16, 16, 8, 132, 40


@gluon.jit
def refill(
    out: gl.tensor,
    m: gl.constexpr,
    n: gl.constexpr,
    k: gl.constexpr,
    queued: gl.constexpr,
    rounds: gl.constexpr,
    fixed: gl.constexpr,
) -> None:
    """A is all ones, and B holds the round's number."""
    blocked: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [8, 1], [1, 0])
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, n, 16])
    shared: gl.constexpr = gl.NVMMASharedLayout(32, 16, rank=2)
    a = gl.allocate_shared_memory(gl.float16, [m, k], shared)
    b = gl.allocate_shared_memory(gl.float16, [n, k], shared)
    a.store(gl.full([m, k], 1, gl.float16, blocked))
    total = gl.zeros([m, n], gl.float32, mma)
    for number in range(rounds):
        b.store(gl.full([n, k], 1, gl.float16, blocked) * number.to(gl.float16))
        hopper.fence_async_shared()
        gl.thread_barrier()
        for _ in gl.static_range(queued):
            total = hopper.warpgroup_mma(a, b.permute((1, 0)), total, is_async=True)
        # Triton takes this barrier to end the reads, though the wgmmas have only been queued.
        gl.thread_barrier()
        total = hopper.warpgroup_mma_wait(0, deps=[total])
        if fixed:
            gl.thread_barrier()
    rows = gl.arange(0, m, gl.SliceLayout(1, mma))[:, None]
    columns = gl.arange(0, n, gl.SliceLayout(0, mma))[None, :]
    gl.store(out + (gl.program_id(0) * m + rows) * n + columns, total)


def main(fixed: bool) -> int:
    out = torch.empty((CTAS, M, N), device="cuda")
    expected = QUEUED * K * sum(range(ROUNDS))
    wrong = 0
    for _ in range(LAUNCHES):
        refill[(CTAS,)](out, M, N, K, QUEUED, ROUNDS, fixed, num_warps=8)
        wrong += int((out != expected).any())
    print(f"{wrong} of {LAUNCHES} launches were wrong")
    return int(wrong != 0)


if __name__ == "__main__":
    if sys.argv[1:] not in (["racy"], ["fixed"]):
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    sys.exit(main(sys.argv[1] == "fixed"))
