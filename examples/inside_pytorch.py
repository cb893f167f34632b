"""A fastbp block inside a PyTorch model, trained by PyTorch's optimizer."""

import torch
from torch import nn

from fastbp.torch import MLP

torch.manual_seed(0)
pairs = torch.randint(20, (4096, 2))
sums = pairs.sum(1) % 20

model = nn.Sequential(nn.Embedding(20, 8), nn.Flatten(), MLP([16, 64, 64, 20], "relu"))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(300):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(pairs), sums).backward()
    optimizer.step()

accuracy = (model(pairs).argmax(1) == sums).float().mean()
print(f"It adds modulo 20 with {accuracy:.1%} accuracy.")
assert accuracy > 0.99
