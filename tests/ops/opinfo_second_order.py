"""Like opinfo_case.py, with a gradient penalty as the loss, so that PyTorch's backward ops are replayed too."""

import sys

import opinfo_case
import torch

info = opinfo_case.load_opinfos()[sys.argv[1]]
for sample in opinfo_case.samples(info, 5):
    operands = opinfo_case.tensors([sample.input, sample.args, list(sample.kwargs.values())])
    inputs = [x for x in operands if x.requires_grad]
    loss = opinfo_case.weighted_sum(sample, opinfo_case.forward(info, sample))
    if loss is None or not inputs:
        continue
    if info.supports_gradgrad:
        gradients = torch.autograd.grad(loss.sin(), inputs, create_graph=True, allow_unused=True)
        loss = loss + sum(gradient.square().sum() for gradient in gradients if gradient is not None)
    loss.backward()
