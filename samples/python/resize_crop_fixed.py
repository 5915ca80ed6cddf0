"""`reshape` follows the strides, and copies where it has to."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
images, wanted = torch.randn(32, 8, 8), torch.randn(32, 1)

corners = images[:, :4, :4]
corners = corners.reshape(32, 16)

for step in range(3):
    optimizer.zero_grad()
    loss = (model(corners) - wanted).square().mean()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
