"""Calls PyTorch's ops forwards and backwards at awkward sizes. It checks nothing, since replays do.

Usage: stressd exec --mode replay -- python pytorch_ops.py [GROUP...]
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# Tall, wide and in between, and no multiple of a warp. PyTorch picks its kernels by shape.
SHAPES = [(1500, 33), (7, 4100), (130, 257)]
Op = Callable[[Tensor], Any]


def floats(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Made on the CPU, as the indices are, so that the time goes to the ops' own kernels."""
    return torch.randn(shape, dtype=dtype).cuda().requires_grad_()


def indices(limit: int, *shape: int) -> Tensor:
    return torch.randint(limit, shape).cuda()


def classes(x: Tensor) -> Tensor:
    return indices(x.shape[1], len(x))


def images(x: Tensor) -> Tensor:
    return floats(3, 6, min(len(x), 67), min(x.shape[1], 131))


def along_each_dimension(*names: str) -> dict[str, Op]:
    def op(name: str, dim: int) -> Op:
        return lambda x: getattr(torch, name)(x, dim=dim)

    return {f"{name} {dim}": op(name, dim) for name in names for dim in (0, 1)}


def batch_norm(x: Tensor) -> Tensor:
    channels = x.shape[1]
    return F.batch_norm(x, None, None, floats(channels), floats(channels), training=True)


def ctc_loss(x: Tensor) -> Tensor:
    steps, batch, labels = min(len(x), 301), 3, min(x.shape[1], 67)
    length = max(1, steps // 3)
    targets = torch.randint(1, labels, (batch, length)).cuda()
    scores = floats(steps, batch, labels).log_softmax(2)
    return F.ctc_loss(scores, targets, (steps,) * batch, (length,) * batch)


def multilabel_margin_loss(x: Tensor) -> Tensor:
    targets = torch.randint(x.shape[1], x.shape)
    targets[:, 5:] = -1
    return F.multilabel_margin_loss(x, targets.cuda())


def attention(backend: str, dtype: torch.dtype) -> Op:
    def op(x: Tensor) -> Tensor:
        q, k, v = (floats(1, 3, min(x.shape[1], 515), 40, dtype=dtype) for _ in range(3))
        with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return op


GROUPS: dict[str, dict[str, Op]] = {
    "norms": {
        "layer_norm": lambda x: F.layer_norm(x, x.shape[1:], *(floats(x.shape[1]) for _ in "wb")),
        "rms_norm": lambda x: F.rms_norm(x, x.shape[1:], floats(x.shape[1])),
        "group_norm": lambda x: F.group_norm(images(x), 2, floats(6), floats(6)),
        "group_norm of rows": lambda x: F.group_norm(x, 1, *(floats(x.shape[1]) for _ in "wb")),
        "batch_norm": batch_norm,
        "batch_norm of images": lambda x: batch_norm(images(x)),
        "weight_norm 0": lambda x: torch._weight_norm(x, floats(len(x), 1), 0),
        "weight_norm 1": lambda x: torch._weight_norm(x, floats(1, x.shape[1]), 1),
    },
    "softmax": along_each_dimension("softmax", "log_softmax"),
    "reductions": {
        **along_each_dimension("sum", "argmax", "var"),
        "sum of all": lambda x: x.sum(),
        "cdist": lambda x: torch.cdist(x[:67], x[:35], p=1.5),
        "histc": lambda x: torch.histc(x.detach(), 37),
    },
    "scans": {
        **along_each_dimension("cumsum", "cummax", "logcumsumexp"),
        "cumsum of all": lambda x: x.flatten().cumsum(0),
        "nonzero": lambda x: x.detach().relu().nonzero(),
        "unique_consecutive": lambda x: indices(3, x.numel()).unique_consecutive(),
    },
    "sorts": {
        "sort": lambda x: x.sort(1),
        "topk": lambda x: x.topk(5),
        "kthvalue": lambda x: x.kthvalue(5),
        "median": lambda x: x.median(1),
        "mode": lambda x: indices(9, len(x), min(x.shape[1], 1100)).mode(1),
        "multinomial": lambda x: x.detach().abs().multinomial(1 + len(x) % 3, replacement=True),
    },
    "losses": {
        "nll_loss": lambda x: F.nll_loss(x, classes(x)),
        "nll_loss of images": lambda x: F.nll_loss(y := images(x), indices(6, 3, *y.shape[2:])),
        "multi_margin_loss": lambda x: F.multi_margin_loss(x, classes(x)),
        "multilabel_margin_loss": multilabel_margin_loss,
        "ctc_loss": ctc_loss,
    },
    "lookups": {
        "embedding": lambda x: F.embedding(indices(len(x), len(x)), x),
        "embedding of a batch": lambda x: F.embedding(indices(len(x), 5, 701), x[:, :40]),
        "embedding_bag": lambda x: F.embedding_bag(indices(len(x), 35, 9), x),
        "indexing": lambda x: x[indices(len(x), 67)],
    },
    "images": {
        "max_pool2d": lambda x: F.max_pool2d(images(x).to(memory_format=torch.channels_last), 3, 2),
        "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(
            images(x).to(memory_format=torch.channels_last), (3, 5)
        ),
        "depthwise conv2d": lambda x: F.conv2d(images(x), floats(6, 1, 3, 3), groups=6),
        "interpolate": lambda x: F.interpolate(images(x), (5, 9), mode="bilinear", antialias=True),
    },
    "attention": {
        "flash": attention("FLASH_ATTENTION", torch.float16),
        "memory-efficient": attention("EFFICIENT_ATTENTION", torch.float32),
    },
}


def forwards_and_backwards(op: Op, shape: tuple[int, int]) -> None:
    result = op(floats(*shape))
    out = result[0] if isinstance(result, tuple) else result
    if out.requires_grad:
        out.backward(floats(*out.shape, dtype=out.dtype).detach())
    torch.cuda.synchronize()


def main(groups: list[str]) -> int:
    if unknown := [group for group in groups if group not in GROUPS]:
        print(f"no group {unknown[0]}; there are {', '.join(GROUPS)}", file=sys.stderr)
        return 2
    torch.manual_seed(1)
    # cuDNN's kernels are closed, and would take the place of PyTorch's own.
    torch.backends.cudnn.enabled = False
    refused = 0
    for group in groups or GROUPS:
        for name, op in GROUPS[group].items():
            for shape in SHAPES:
                try:
                    forwards_and_backwards(op, shape)
                except (RuntimeError, ValueError) as error:
                    print(f"{name} {shape}: {error}", file=sys.stderr)
                    refused += 1
    return int(refused > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
