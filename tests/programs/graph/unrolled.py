"""An LSTM cell unrolled 1,000 steps."""

import torch

torch.manual_seed(0)
cell, head = torch.nn.LSTMCell(3, 4), torch.nn.Linear(4, 1)
x, state = torch.randn(1000, 2, 3), None
for t in range(1000):
    state = cell(x[t], state)
head(state[0]).sum().backward()
