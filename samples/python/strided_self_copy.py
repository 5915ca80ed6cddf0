"""A copy reads elements that it has already overwritten, and PyTorch does not notice."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(12, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
audio, wanted = torch.randn(32, 12), torch.randn(32, 1)

# Put a version at double speed into the second half of each clip.
audio[:, 6:] = audio[:, ::2]  # expect: overlapping-write

for step in range(3):
    optimizer.zero_grad()
    loss = (model(audio) - wanted).square().mean()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
