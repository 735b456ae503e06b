"""Large jobs, simulated in one process with torch's fake process group."""

import statistics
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
from torch.utils._pytree import tree_leaves

import shardwise
from benchmarks.models import GPT, Workload
from benchmarks.ranks import WARM_UP_ROUNDS
from benchmarks.systems import SYSTEMS
from shardwise._comm.channel import Channel
from shardwise._comm.control import Control
from shardwise._optim import inner
from shardwise._params import parameters
from shardwise._stage3 import store

Shapes = Sequence[tuple[int, ...]]
# The channels' methods, and which argument of each is the whole tensor, or the tensors by rank.
_COLLECTIVES = {
    "all_reduce": 1,
    "all_gather": 1,
    "reduce_scatter": 2,
    "all_to_all": 2,
    "broadcast": 1,
    "reduce": 1,
    "exchange": 1,
}
# How the library reads a tensor's value on the host, which on a GPU waits for the device.
_HOST_READS = ("cpu", "item", "tolist", "__float__", "__int__", "__bool__")
# What every dimension is divided by: to fit in memory, and for kernels to cost next to nothing.
_SHRINK_TO_COUNT, _SHRINK_TO_TIME = 8, 64
_SET_UPS = 3


@dataclass(frozen=True)
class StepCounts:
    """Of one rank in a steady step.

    Here the gradients' norms are CPU tensors, so the two small exchanges of a clip count as control
    messages. On a GPU they take the data channel.
    """

    control_messages: int
    # The messages' sizes, whatever way the backend then sends them.
    control_bytes: int
    data_collectives: int
    # What a ring sends for the data collectives.
    bytes_a_parameter: float
    host_reads: int


@dataclass(frozen=True)
class HostSeconds:
    """Medians. `plain_step` is that of a fused AdamW with no sharding."""

    set_up: float
    step: float
    plain_step: float


@contextmanager
def pretend(rank: int, ranks: int) -> Iterator[None]:
    """Collectives return at once. The library takes the same path as on NCCL."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def as_on_a_gpu(shrink: int = 1) -> Iterator[None]:
    """The library's branches and buckets for a GPU, with every dimension divided by `shrink`."""
    bounds = tuple(bound / shrink**2 for bound in parameters._GPU_BUCKET_BYTES)
    with (
        mock.patch.object(Tensor, "is_cpu", False),
        mock.patch.object(parameters, "_GPU_BUCKET_BYTES", bounds),
        mock.patch.object(store, "_CPU_BUCKET_BYTES", float("inf")),
        mock.patch.object(inner, "_CPU_CALLS", inner._GPU_CALLS),
    ):
        yield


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


def _shrunk(shapes: Shapes, shrink: int, dtype: torch.dtype) -> list[nn.Parameter]:
    return [
        nn.Parameter(torch.zeros([-(-n // shrink) for n in shape], dtype=dtype)) for shape in shapes
    ]


def _step(params: Sequence[Tensor], optimizer: torch.optim.Optimizer) -> float:
    """The seconds of backward, the stock clip, step and zero_grad."""
    loss = torch.stack([param.sum() for param in params]).sum()
    start = time.perf_counter()
    loss.backward()
    nn.utils.clip_grad_norm_(params, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return time.perf_counter() - start


def step_counts(
    shapes: Shapes, ranks: int, dtype: torch.dtype = torch.float32, shrink: int = 1, **options: Any
) -> StepCounts:
    """Of backward, the stock clip, step and zero_grad, once the first steps are over."""
    params = _shrunk(shapes, shrink, dtype)
    with pretend(0, ranks), as_on_a_gpu(shrink):
        optimizer = shardwise.ShardedOptimizer(params, torch.optim.AdamW, **options)
        _step(params, optimizer)
        with (
            _counting(Channel, list(_COLLECTIVES)) as collectives,
            _counting(Control, ["exchange"]) as exchanges,
            _counting(Tensor, _HOST_READS) as reads,
        ):
            _step(params, optimizer)
        optimizer.close()
    messages, sent = [len(args[1]) for _, args in exchanges], []
    for name, args in collectives:
        size = sum(tensor.nbytes for tensor in tree_leaves(args[_COLLECTIVES[name]]))
        # A ring sends all but this rank's share of a tensor, and for an all-reduce twice.
        sent.append(size * (1 + (name == "all_reduce")) * (ranks - 1) / ranks)
    count = sum(param.numel() for param in params)
    return StepCounts(len(messages), sum(messages), len(sent), sum(sent) / count, len(reads))


def shrunk_step_counts(shapes: Shapes, ranks: int, dtype: torch.dtype) -> StepCounts:
    """In a 64th of the memory: every dimension is an eighth, and the default buckets follow."""
    return step_counts(shapes, ranks, dtype, _SHRINK_TO_COUNT)


def host_seconds(shapes: Shapes, ranks: int, dtype: torch.dtype, rounds: int) -> HostSeconds:
    """With as many tensors as the model, but so small that the time goes into calls."""
    set_ups = []
    with pretend(0, ranks), as_on_a_gpu(_SHRINK_TO_TIME), _free_collectives(), _one_thread():
        for number in range(_SET_UPS):
            params = _shrunk(shapes, _SHRINK_TO_TIME, dtype)
            start = time.perf_counter()
            optimizer = shardwise.ShardedOptimizer(params, torch.optim.AdamW)
            set_ups.append(time.perf_counter() - start)
            if number < _SET_UPS - 1:
                optimizer.close()
        others = _shrunk(shapes, _SHRINK_TO_TIME, dtype)
        plain = torch.optim.AdamW(others, fused=True)
        pairs = [
            (_step(params, optimizer), _step(others, plain)) for _ in range(WARM_UP_ROUNDS + rounds)
        ]
        optimizer.close()
    steps, plain_steps = zip(*pairs[WARM_UP_ROUNDS:], strict=True)
    return HostSeconds(*map(statistics.median, (set_ups, steps, plain_steps)))


def _free_collectives() -> Any:
    """The fake group's own do some work for each rank, which would pass for our growth."""

    def gather(group: dist.ProcessGroup, whole: Tensor, own: Tensor, *_: Any) -> Any:
        return group.allreduce([own])  # which it leaves as it is

    def scatter(group: dist.ProcessGroup, own: Tensor, whole: Tensor, *_: Any) -> Any:
        return group.allreduce([own.copy_(whole[: len(own)])])

    return mock.patch.multiple(
        dist.ProcessGroup, _allgather_base=gather, _reduce_scatter_base=scatter
    )


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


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
