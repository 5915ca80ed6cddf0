"""A harder opinfo_case.py: more samples, each of them checked, in the type that OPINFO_DTYPE names.

The loss has a gradient penalty, so that PyTorch's backward ops are replayed too.
"""

import itertools
import os
import sys

import opinfo_case
import torch

SAMPLES = 12
# PyTorch raises on some of their samples, whatever their OpInfos say.
NO_SECOND_DERIVATIVE = {
    "native_layer_norm",
    "nn.functional.ctc_loss",
    "nn.functional.scaled_dot_product_attention",
}
DTYPE = getattr(torch, os.environ.get("OPINFO_DTYPE", "float64"))


def evenly_spaced(info):
    torch.manual_seed(0)
    samples = list(itertools.islice(info.sample_inputs("cpu", DTYPE, requires_grad=True), 20 * SAMPLES))
    return samples[:: max(1, len(samples) // SAMPLES)]


def run(info):
    for number, sample in enumerate(evenly_spaced(info)):
        operands = opinfo_case.tensors([sample.input, sample.args, list(sample.kwargs.values())])
        inputs = [x for x in operands if x.requires_grad]
        loss = opinfo_case.weighted_sum(sample, opinfo_case.forward(info, sample))
        if loss is None or not inputs or not loss.isfinite():
            continue
        # The first pass of a graph is always checked, so each sample gets a graph of its own.
        for _ in range(number):
            loss = loss.clone()
        if info.supports_gradgrad and info.name not in NO_SECOND_DERIVATIVE:
            gradients = torch.autograd.grad(loss.asinh(), inputs, create_graph=True, allow_unused=True)
            loss = loss + sum(gradient.square().sum() for gradient in gradients if gradient is not None)
        loss.backward()


if __name__ == "__main__":
    run(opinfo_case.load_opinfos()[sys.argv[1]])
