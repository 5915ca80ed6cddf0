"""The features go on as they are, and the gradient reaches the encoder."""

import torch
from torch import nn

torch.manual_seed(0)
encoder, head = nn.Linear(4, 8), nn.Linear(8, 1)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
x = torch.randn(32, 4)
wanted = x[:, :1] * x[:, 1:2]

for step in range(3):
    optimizer.zero_grad()
    features = torch.tanh(encoder(x))
    loss = (head(features) - wanted).square().mean()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
