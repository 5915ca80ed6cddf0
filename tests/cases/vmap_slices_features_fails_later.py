import torch

torch.manual_seed(0)


def drift(state):
    position = state[:, :2]  # expect: batched-index
    return position @ torch.eye(2)


print(torch.vmap(drift)(torch.randn(5, 3, 4).transpose(1, 2)).shape)
