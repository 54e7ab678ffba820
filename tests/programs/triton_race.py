"""The training of train.py, and a Triton kernel with a planted race. Nothing checks a result.

Usage: python triton_race.py racy|fixed
"""

import sys
from pathlib import Path

import torch
import train
import triton
import triton.language as tl

ROWS, WIDTH = 64, 1024


@triton.jit
def centre_and_mirror(
    x: tl.tensor, scratch: tl.tensor, out: tl.tensor, width: tl.constexpr, fixed: tl.constexpr
) -> None:
    """Warps read what others have stored, and only the work between the two keeps them in order."""
    start, columns = tl.program_id(0) * width, tl.arange(0, width)
    values = tl.load(x + start + columns)
    mean = tl.sum(values) / width
    tl.store(scratch + start + columns, values - mean)
    for _ in range(100):
        mean = tl.cos(mean)
    if fixed:
        tl.debug_barrier()
    mirrored = width - 1 - columns + (mean > 2).to(tl.int32)
    tl.store(out + start + columns, tl.load(scratch + start + mirrored))


if __name__ == "__main__":
    train.main("eager", Path("losses"))
    inputs = torch.randn(ROWS, WIDTH, device="cuda")
    buffers = [torch.zeros_like(inputs) for _ in range(2)]
    centre_and_mirror[(ROWS,)](inputs, *buffers, WIDTH, sys.argv[1] == "fixed")
    torch.cuda.synchronize()
