"""An ordinary training loop. Only the line that builds the optimizer mentions shardwise.

torchrun --nproc-per-node 2 examples/plain_loop.py
python examples/plain_loop.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn

import shardwise

rank, device = int(os.environ.get("RANK", 0)), torch.device("cpu")
if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
if "RANK" in os.environ:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

model = nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 1)).to(device)
optimizer = shardwise.ShardedOptimizer(model.parameters(), torch.optim.AdamW, lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)

torch.manual_seed(rank)  # each rank has its own data
for step in range(200):
    inputs = torch.randn(64, 32, device=device)
    loss = nn.functional.mse_loss(model(inputs), inputs[:, :4].sin().sum(1, keepdim=True))
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    if rank == 0 and (step == 0 or step % 50 == 49):
        print(f"step {step + 1:3}  loss {loss.item():.4f}  gradient norm {norm:.3f}")

if rank == 0:
    print(optimizer.memory_report())
if dist.is_initialized():
    dist.destroy_process_group()
