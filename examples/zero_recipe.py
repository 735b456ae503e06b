"""The setting of PyTorch's ZeRO recipe: 20 layers of Linear(2000, 2000), Adam, 2 ranks.

Trains under DDP with plain Adam, and then sharded, each in fresh processes. Prints the peak memory
of a rank, and compares the weights.

    python examples/zero_recipe.py
"""

import argparse
import resource
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

import shardwise

RANKS, STEPS = 2, 3


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def train(rank: int, sharded: bool, width: int, result: Path) -> None:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= RANKS:
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{result}.store", rank=rank, world_size=RANKS)
    torch.set_num_threads(1)

    torch.manual_seed(0)
    model: nn.Module = nn.Sequential(*(nn.Linear(width, width) for _ in range(20))).to(device)
    optimizer: torch.optim.Optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)
    if sharded:
        optimizer = shardwise.shard_optimizer(optimizer)
    else:
        model = nn.parallel.DistributedDataParallel(model)

    torch.manual_seed(1 + rank)
    for _ in range(STEPS):
        inputs, labels = torch.randn(2, 20, width, device=device)
        nn.functional.mse_loss(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    if rank == 0:
        torch.save((peak_bytes(device), [p.detach() for p in model.parameters()]), result)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2000)
    width = parser.parse_args().width
    with tempfile.TemporaryDirectory() as folder:
        results = [Path(folder, name) for name in ("plain", "sharded")]
        for result in results:
            torch.multiprocessing.spawn(train, (result.name == "sharded", width, result), RANKS)
        (plain_peak, plain), (sharded_peak, sharded) = (torch.load(path, "cpu") for path in results)
    print(f"Peak memory of rank 0, DDP and plain Adam: {plain_peak / 2**20:6.0f} MiB")
    print(f"Peak memory of rank 0, sharded:            {sharded_peak / 2**20:6.0f} MiB")
    torch.testing.assert_close(sharded, plain, rtol=1e-5, atol=1e-6)
    largest = max((ours - theirs).abs().max() for ours, theirs in zip(sharded, plain, strict=True))
    print(f"The weights agree: the largest difference is {largest:.1e}.")


if __name__ == "__main__":
    main()
