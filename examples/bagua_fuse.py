"""Fuse the update of a model with many small tensors: python examples/bagua_fuse.py"""

import torch
from torch import nn

from shardwise.adapters.bagua import fuse_optimizer  # was: from bagua.torch_api.contrib import ...

torch.manual_seed(0)
experts = nn.ModuleList(nn.Linear(16, 1) for _ in range(200))
optimizer = fuse_optimizer(torch.optim.RMSprop(experts.parameters(), lr=1e-2))

for step in range(1, 61):
    inputs = torch.randn(64, 16)
    outputs = torch.cat([expert(inputs) for expert in experts], dim=1)
    loss = (outputs - inputs[:, :1]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.fuse_step()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
