"""Where a step's time goes, beside a plain optimizer that tells the other rank nothing."""

import statistics
import time
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

import shardwise
from benchmarks import ranks
from benchmarks.models import Workload
from benchmarks.systems import CLIP, DDP, LR, OURS, under_ddp

PHASES = ("forward", "backward", "clip", "step and zero_grad", "all")
ALONE = "each rank alone"


def seconds(device_type: str, workload: Workload, rounds: int) -> dict[str, list[float]]:
    """For each system, rank 0's median in each of PHASES, and then that of its ratio to DDP."""
    return dict(ranks.run(_time_phases, device_type, workload, rounds)[0])


def _time_phases(device: torch.device, workload: Workload, rounds: int) -> object:
    first, second, third = (workload.model(device) for _ in range(3))
    systems = {
        DDP: (under_ddp(first), AdamW(first.parameters(), LR, fused=True)),
        ALONE: (second, AdamW(second.parameters(), LR, fused=True)),
        OURS: (third, shardwise.ShardedOptimizer(third.parameters(), AdamW, lr=LR)),
    }
    rows: dict[str, list[list[float]]] = {name: [] for name in systems}
    for number in range(ranks.WARM_UP_ROUNDS + rounds):
        batch = workload.batch(number, dist.get_rank(), device)
        for name, (model, optimizer) in systems.items():
            dist.barrier()
            rows[name].append(_step(model, optimizer, batch, device))
        for each in rows.values():
            each[-1].append(each[-1][len(PHASES) - 1] / rows[DDP][-1][len(PHASES) - 1])
    return {
        name: list(map(statistics.median, zip(*each[ranks.WARM_UP_ROUNDS :], strict=True)))
        for name, each in rows.items()
    }


def _step(
    model: nn.Module, optimizer: Optimizer, batch: Tensor | None, device: torch.device
) -> list[float]:
    marks: list[float] = []

    def mark() -> None:
        torch.get_device_module(device).synchronize()
        marks.append(time.perf_counter())

    mark()
    loss = model(batch)
    mark()
    loss.backward()
    mark()
    nn.utils.clip_grad_norm_(model.parameters(), CLIP)
    mark()
    optimizer.step()
    optimizer.zero_grad()
    del loss  # freeing its graph is part of the step
    mark()
    return [*(stop - start for start, stop in pairwise(marks)), marks[-1] - marks[0]]
