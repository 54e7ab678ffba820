"""The matmuls of today's inference, each of which PyTorch hands to cuBLASLt on Hopper."""

import torch

M, K, N = 256, 512, 384


def random(*sides: int) -> torch.Tensor:
    return torch.randn(*sides, device="cuda", dtype=torch.bfloat16)


def scales(*sides: int) -> torch.Tensor:
    return torch.ones(*sides, device="cuda")


# The GELU is fused if the bias is one contiguous row.
x, weight, bias = random(M, K), random(N, K), random(N)
torch._addmm_activation(bias, x, weight.t(), use_gelu=True)

# Row-wise scales go to cuBLASLt from version 12.9 on, and on other GPUs to PyTorch's own kernel.
x, weight = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn)
for options in [{}, {"bias": bias, "use_fast_accum": True}]:
    torch._scaled_mm(x, weight.t(), scales(M, 1), scales(1, N), out_dtype=torch.bfloat16, **options)
torch.cuda.synchronize()
