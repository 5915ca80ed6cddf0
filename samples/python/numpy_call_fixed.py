"""The sine is computed by PyTorch, so its derivative is part of the gradient."""

import torch
from torch import nn

torch.manual_seed(0)
hidden, head = nn.Linear(1, 16), nn.Linear(16, 1)
optimizer = torch.optim.SGD([*hidden.parameters(), *head.parameters()], lr=0.01)
times = torch.linspace(-2, 2, 32).unsqueeze(1)
wanted = torch.cos(3 * times)


def snake(z):
    wave = torch.sin(z)
    return z + wave.square()


for step in range(3):
    optimizer.zero_grad()
    loss = (head(snake(hidden(times))) - wanted).square().mean()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
