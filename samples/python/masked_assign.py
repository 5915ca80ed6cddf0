"""A masked assignment writes into a parameter, which autograd cannot allow."""

import torch

torch.manual_seed(0)
gains = torch.randn(8, requires_grad=True)
optimizer = torch.optim.SGD([gains], lr=0.1)
signal, wanted = torch.randn(32, 8), torch.randn(32)


def leaky(x):
    x[x < 0] = 0.1 * x[x < 0]  # expect: leaf-mutation
    return x


for step in range(3):
    optimizer.zero_grad()
    loss = (signal @ leaky(gains) - wanted).square().mean()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
