"""A write through `.data` changes what `sigmoid` saved, and PyTorch's version check does not see it."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = 3 * torch.randn(32, 4)
labels = (x[:, :1] > 0).float()

for step in range(3):
    optimizer.zero_grad()
    probs = torch.sigmoid(model(x))
    loss = (probs - labels).square().mean()
    probs.data.round_()  # expect: saved-tensor-corrupted
    accuracy = (probs == labels).float().mean()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}, accuracy {accuracy.item():.2f}")
