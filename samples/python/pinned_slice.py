"""A slice of 2 KiB keeps the 32 MiB that it was taken from alive."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(15, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def first_rows(count):
    table = torch.randn(1 << 19, 16)
    return table[:count]  # expect: view-pins-storage


rows = first_rows(32)

for step in range(5):
    optimizer.zero_grad()
    loss = (model(rows[:, 1:]) - rows[:, :1]).square().mean()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
