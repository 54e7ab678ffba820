"""CTAs add to one row under the spin lock of Triton's tutorials.

With `held`, the lock is taken at the start, and only a guard frees it, after 8 s.

Usage: python triton_lock.py free|held
"""

import sys

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

WORKERS, WIDTH, LAUNCHES, GUARD_NS = 32, 128, 20, 8_000_000_000


@triton.jit
def add_under_lock(
    lock: tl.tensor, row: tl.tensor, width: tl.constexpr, guard_ns: tl.constexpr
) -> None:
    if tl.program_id(0) > 0:
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        at = row + tl.arange(0, width)
        tl.store(at, tl.load(at, volatile=True) + 1)
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0)
    elif guard_ns > 0:
        start = globaltimer()
        while globaltimer() - start < guard_ns:
            pass
        tl.store(lock, 0)


def main(is_held: bool) -> int:
    lock = torch.full((1,), int(is_held), dtype=torch.int32, device="cuda")
    row = torch.zeros(WIDTH, dtype=torch.int32, device="cuda")
    launches = 1 if is_held else LAUNCHES
    for _ in range(launches):
        add_under_lock[(1 + WORKERS,)](lock, row, WIDTH, GUARD_NS if is_held else 0)
    return int((row != launches * WORKERS).any())


if __name__ == "__main__":
    if sys.argv[1:] not in (["free"], ["held"]):
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    sys.exit(main(sys.argv[1] == "held"))
