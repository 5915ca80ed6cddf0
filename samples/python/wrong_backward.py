"""A hand-written backward forgets one term. The loss still falls, so nothing looks wrong."""

import torch
from torch import nn

torch.manual_seed(0)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, grad):  # expect: gradient-mismatch
        (x,) = ctx.saved_tensors
        gate = torch.sigmoid(x)
        return grad * gate


hidden, head = nn.Linear(4, 16), nn.Linear(16, 1)
optimizer = torch.optim.SGD([*hidden.parameters(), *head.parameters()], lr=0.1)
x = torch.randn(32, 4)
wanted = x[:, :1] * x[:, 1:2]

for step in range(3):
    optimizer.zero_grad()
    loss = (head(Swish.apply(hidden(x))) - wanted).square().mean()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
