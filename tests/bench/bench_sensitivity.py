"""The smallest constant error in a custom backward that the check finds, in each dtype.

The Function is the Swish of million.py, between two layers of width 64. An error counts as found if it is a
finding for all ten seeds, and as noticed if it is a finding or unchecked.
"""

import sys

import torch
from torch import nn

from processes import ROOT

sys.path.insert(0, str(ROOT / "python"))
import gradsan

ERRORS = [digit * 10.0**power for power in range(-7, 0) for digit in (1, 2, 3, 5)]
SEEDS = range(10)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, error):
        ctx.save_for_backward(x)
        ctx.error = error
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        s = x.sigmoid()
        return grad * s * (1 + x * (1 - s)) * (1 + ctx.error), None


def report(dtype, error, seed):
    torch.manual_seed(seed)
    front, back = nn.Linear(64, 64, dtype=dtype), nn.Linear(64, 64, dtype=dtype)
    return gradsan.check(lambda x: back(Swish.apply(front(x), error)), torch.randn(32, 64, dtype=dtype))


def smallest(dtype, caught):
    for error in ERRORS:
        if all(caught(report(dtype, error, seed)) for seed in SEEDS):
            return f"{100 * error:.2g}%"
    return "none"


print(f"{'dtype':16}{'noticed':>10}{'found':>10}")
for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
    if not all(report(dtype, 0, seed).passed for seed in SEEDS):
        sys.exit(f"the right backward does not pass in {dtype}")
    noticed, found = smallest(dtype, lambda r: not r.passed), smallest(dtype, lambda r: r.findings)
    print(f"{dtype!s:16}{noticed:>10}{found:>10}")
