"""A command that spawns its ranks, and imports fairscale where a setting asks, as MMF's does."""

import os
import sys

import task
import torch
import torch.distributed as dist


def train(rank):
    address = f"tcp://127.0.0.1:{os.environ['PORT']}"
    dist.init_process_group("gloo", address, world_size=2, rank=rank)
    assert "optimizer.enable_state_sharding=True" in sys.argv
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim.grad_scaler import ShardedGradScaler
    from fairscale.optim.oss import OSS

    model = task.Model()
    optimizer = OSS(model.parameters(), torch.optim.SGD, lr=task.RATE, momentum=task.MOMENTUM)
    wrapped, scaler = ShardedDataParallel(model, optimizer), ShardedGradScaler()
    for _ in range(task.STEPS):
        optimizer.zero_grad()
        scaler.scale(wrapped(task.own_rows())["loss"]).backward()
        scaler.unscale_(optimizer)
        optimizer.clip_grad_norm(task.CLIP)
        scaler.step(optimizer)
        scaler.update()
    task.save(model)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
