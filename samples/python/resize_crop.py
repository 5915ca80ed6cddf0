"""`resize_` ignores the strides of a crop, so the model sees other pixels than those chosen."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
images, wanted = torch.randn(32, 8, 8), torch.randn(32, 1)

corners = images[:, :4, :4]
corners.resize_(32, 16)  # expect: unsafe-resize

for step in range(3):
    optimizer.zero_grad()
    loss = (model(corners) - wanted).square().mean()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
