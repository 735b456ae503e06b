"""Large jobs, simulated in one process with torch's fake process group."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise
from benchmarks.models import GPT, Workload
from benchmarks.systems import SYSTEMS
from shardwise._comm.channel import Channel
from shardwise._params import parameters
from shardwise._params.weights import store

Shapes = Sequence[tuple[int, ...]]
# The channels' methods, and which argument of each is the whole tensor.
_COLLECTIVES = {"all_reduce": 1, "all_gather": 1, "reduce_scatter": 2, "all_to_all": 2}
# How the library reads a tensor's value on the host, which on a GPU waits for the device.
_HOST_READS = ("cpu", "item", "tolist", "__float__", "__int__", "__bool__")


@dataclass(frozen=True)
class StepCounts:
    """Of one rank in a steady step. Collectives are those of both channels."""

    collectives: int
    host_reads: int
    bytes_a_parameter: float


@contextmanager
def pretend(rank: int, ranks: int) -> Iterator[None]:
    """Collectives return at once. The library takes the same path as on NCCL."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _untouched(shapes: Shapes, dtype: torch.dtype = torch.float32) -> list[nn.Parameter]:
    """Memory that nothing writes to is never really allocated."""
    return [nn.Parameter(torch.empty(shape, dtype=dtype)) for shape in shapes]


def set_up_seconds(shapes: Shapes, ranks: int) -> float:
    params = _untouched(shapes, torch.bfloat16)
    with pretend(0, ranks):
        start = time.perf_counter()
        shardwise.ShardedOptimizer(params, torch.optim.AdamW).close()
        return time.perf_counter() - start


def largest_share(
    shapes: Shapes, ranks: int, optimizer_class: type[torch.optim.Optimizer]
) -> float:
    """The largest part of all elements that any rank's inner optimizer holds."""
    params, held = _untouched(shapes), []
    for rank in range(ranks):
        with pretend(rank, ranks):
            optimizer = shardwise.ShardedOptimizer(params, optimizer_class)
            pieces = optimizer.local_optimizer.param_groups[0]["params"]
            held.append(sum(piece.numel() for piece in pieces))
            optimizer.close()
    return max(held) / sum(param.numel() for param in params)


def step_counts(
    shapes: Shapes, ranks: int, dtype: torch.dtype = torch.float32, **options: Any
) -> StepCounts:
    """Of backward, the stock clip, step and zero_grad, once the first steps are over."""
    params = [nn.Parameter(torch.zeros(shape, dtype=dtype)) for shape in shapes]
    # The library then takes the branches that it has for GPU tensors.
    with pretend(0, ranks), mock.patch.object(Tensor, "is_cpu", False):
        optimizer = shardwise.ShardedOptimizer(params, torch.optim.AdamW, **options)

        def step() -> None:
            torch.stack([param.sum() for param in params]).sum().backward()
            nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
            optimizer.zero_grad()

        step()
        with (
            _counting(Channel, list(_COLLECTIVES)) as collectives,
            _counting(Tensor, _HOST_READS) as reads,
        ):
            step()
        optimizer.close()
    # A ring sends all but this rank's share of a tensor, and for an all-reduce twice.
    sent = sum(
        args[_COLLECTIVES[name]].nbytes * (1 + (name == "all_reduce")) for name, args in collectives
    )
    share = (ranks - 1) / ranks / sum(param.numel() for param in params)
    return StepCounts(len(collectives), len(reads), sent * share)


def shrunk_step_counts(shapes: Shapes, ranks: int, dtype: torch.dtype) -> StepCounts:
    """In a 64th of the memory: every dimension is an eighth, and the default buckets follow."""
    bounds = tuple(bound / 64 for bound in parameters._GPU_BUCKET_BYTES)
    with mock.patch.object(parameters, "_GPU_BUCKET_BYTES", bounds):
        return step_counts([tuple(-(-n // 8) for n in shape) for shape in shapes], ranks, dtype)


class _Traffic(TorchDispatchMode):
    """The bytes of each gather and reduction, whichever library launches it."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kinds = ("allgather", "reduce_scatter", "alltoall")
        if func.namespace == "c10d" and any(kind in func.name() for kind in kinds):
            self.sizes.append(max(each.nbytes for each in args[:2]))
        return func(*args, **(kwargs or {}))


def traffic(system: str, ranks: int = 8) -> tuple[int, float]:
    """A steady step's gathers and reductions, and the bytes a parameter that a ring sends."""
    model = GPT(blocks=24, width=64).bfloat16()
    count = sum(param.numel() for param in model.parameters())
    batch = Workload(trains=True).batch(0, 0, torch.device("cpu"))
    with (
        pretend(0, ranks),
        mock.patch.object(store, "_CPU_BUCKET_BYTES", float("inf")),
    ):  # as a GPU's
        step = SYSTEMS[system](model)
        step(batch)
        step(batch)
        with _Traffic() as seen:
            step(batch)
    return len(seen.sizes), sum(seen.sizes) * (ranks - 1) / ranks / count


@contextmanager
def _counting(owner: Any, names: Sequence[str]) -> Iterator[list[tuple[str, Any]]]:
    calls: list[tuple[str, Any]] = []

    def counted(name: str, original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            calls.append((name, [a.to("meta") if torch.is_tensor(a) else a for a in args]))
            return original(*args, **kwargs)

        return call

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(mock.patch.object(owner, name, counted(name, getattr(owner, name))))
        yield calls
