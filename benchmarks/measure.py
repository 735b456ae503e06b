"""Step times, interleaved in the same ranks, and peak memory, in fresh ones."""

import importlib
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist

import shardwise
from benchmarks import ranks
from benchmarks.models import Workload
from benchmarks.systems import OURS, SYSTEMS, Step

BUILT_SHARDED = "shardwise, stage 3, built under init_sharded"
_MEMORY_STEPS = 5
_LOSS_TOLERANCE = 1e-3
# Imported before the baseline is read, so that no system is charged for its code.
_LAZY_IMPORTS = {
    "DeepSpeed": "deepspeed",
    "fairscale": "fairscale.nn.data_parallel",
    "FSDP2": "torch.distributed.fsdp",
    "torch": "torch.distributed.optim",
}


@dataclass(frozen=True)
class Timing:
    seconds: float
    # To the first system: the median, and the quartiles, of the ratios within a round.
    ratio: float
    quartiles: tuple[float, float]


def times(
    device_type: str, workload: Workload, names: Sequence[str], rounds: int
) -> dict[str, Timing]:
    """A step takes as long as its slower rank. Raises if the systems' final losses differ."""
    return timings(ranks.run(time_steps, device_type, workload, names, rounds), names)


def timings(
    results: Sequence[Any],
    names: Sequence[str],
    clock: Literal["seconds", "cpu_seconds"] = "seconds",
) -> dict[str, Timing]:
    """From each rank's `interleave`, with ratios to the first of `names`."""
    losses = results[0]["losses"]
    if losses and not all(
        math.isclose(losses[name], losses[names[0]], rel_tol=_LOSS_TOLERANCE) for name in names
    ):
        raise RuntimeError(f"The final losses differ: {losses}")
    seconds = {name: list(map(max, *(each[clock][name] for each in results))) for name in names}
    found = {}
    for name in names:
        ratios = [own / first for own, first in zip(seconds[name], seconds[names[0]], strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4)
        found[name] = Timing(statistics.median(seconds[name]), middle, (low, high))
    return found


def time_steps(
    device: torch.device, workload: Workload, names: Sequence[str], rounds: int
) -> object:
    steps = {name: SYSTEMS[name](workload.model(device)) for name in names}
    return interleave(steps, lambda number: workload.batch(number, dist.get_rank(), device), rounds)


def interleave(
    steps: Mapping[str, Step],
    batch_of: Callable[[int], torch.Tensor | None],
    rounds: int,
    warm_up: int = ranks.WARM_UP_ROUNDS,
    awaits_device: bool = True,
) -> object:
    """Each system's seconds in each round and, if it awaits the device, its last loss.

    `cpu_seconds` are those of all the rank's threads.
    """
    names, losses = list(steps), {}
    seconds: dict[str, list[float]] = {name: [] for name in names}
    cpu_seconds: dict[str, list[float]] = {name: [] for name in names}
    for number in range(warm_up + rounds):
        batch, first = batch_of(number), number % len(names)
        for name in (*names[first:], *names[:first]):
            dist.barrier()
            start, cpu_start = time.perf_counter(), time.process_time()
            loss = steps[name](batch)
            if awaits_device:
                losses[name] = float(loss)
                torch.get_device_module(loss.device).synchronize()
            if number >= warm_up:
                seconds[name].append(time.perf_counter() - start)
                cpu_seconds[name].append(time.process_time() - cpu_start)
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "losses": losses}


def peak_bytes_a_parameter(
    device_type: str, workload: Workload, name: str, count: int = 2
) -> float:
    """On `count` ranks, from before the model is built. `name` may also be BUILT_SHARDED."""
    return float(max(ranks.run(_peak_growth, device_type, workload, name, ranks=count)))


def _peak_growth(device: torch.device, workload: Workload, name: str) -> float:
    importlib.import_module("torch._dynamo")  # which every torch optimizer imports
    if module := _LAZY_IMPORTS.get(name.split()[0].rstrip(",")):
        importlib.import_module(module)
    before = _status("VmRSS")
    is_sharded = name == BUILT_SHARDED
    with shardwise.init_sharded() if is_sharded else nullcontext():
        model = workload.model(device)
    count = sum(param.numel() for param in model.parameters())
    step = SYSTEMS[OURS](model, stage=3, module=model) if is_sharded else SYSTEMS[name](model)
    for number in range(_MEMORY_STEPS):
        step(workload.batch(number, dist.get_rank(), device))
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / count
    return (_status("VmHWM") - before) / count


def _status(field: str) -> int:
    """Resident bytes, shared memory included."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024
