"""Under `vmap` a function sees one row, but this one indexes it as if it were the whole batch."""

import torch

torch.manual_seed(0)
scale = torch.ones(2, requires_grad=True)
optimizer = torch.optim.SGD([scale], lr=0.05)
boxes = torch.rand(32, 2)
wanted = 2 * boxes.prod(dim=1)


def area(box):
    width, height = box[:, 0], box[:, 1]  # expect: batched-index
    return width * height


for step in range(3):
    optimizer.zero_grad()
    loss = (torch.vmap(area)(boxes * scale) - wanted).square().mean()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
