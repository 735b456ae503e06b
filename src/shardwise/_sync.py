"""Giving every rank rank 0's tensors."""

import zlib
from collections.abc import Sequence
from itertools import zip_longest

import torch.distributed as dist
from torch import Tensor, nn

from shardwise._transport.group import Group, named


def sync_buffers(model: nn.Module, process_group: dist.ProcessGroup | None = None) -> None:
    """Give every rank rank 0's buffers, such as BatchNorm's statistics. Collective.

    DDP does this before each forward pass. Without DDP, call it before you evaluate or save.
    """
    _sync(list(model.named_buffers()), process_group, "sync_buffers")


def sync_module(model: nn.Module, process_group: dist.ProcessGroup | None = None) -> None:
    """Give every rank rank 0's parameters and buffers, as DDP's constructor does. Collective."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    _sync(tensors, process_group, "Copying rank 0's model")


def _sync(
    tensors: Sequence[tuple[str, Tensor]], process_group: dist.ProcessGroup | None, operation: str
) -> None:
    if not tensors:
        return
    group = Group.resolve(process_group, tensors[0][1].device)
    with named(operation):
        require_same(group, [f"{name}: {describe(tensor)}" for name, tensor in tensors], "models")
        group.copy_tensors([tensor for _, tensor in tensors], source=0)


def describe(tensor: Tensor) -> str:
    return f"shape {tuple(tensor.shape)}, {tensor.dtype}"


def fingerprint(text: str) -> int:
    return zlib.crc32(text.encode())


def require_same(
    group: Group, facts: Sequence[str], what: str, problem: Exception | None = None
) -> None:
    """Raise, on every rank, the first difference in `facts` or any rank's `problem`."""
    if group.size > 1:
        mark = fingerprint("\n".join(facts))
        highest, negated_lowest, failed = group.all_reduce([mark, -mark, bool(problem)], "max")
        if failed:
            problems = group.gather_objects(problem and f"{type(problem).__name__}: {problem}")
            rank, text = next(pair for pair in enumerate(problems) if pair[1])
            raise problem or ValueError(f"Rank {rank} failed with {text}")
        if highest != -negated_lowest:
            raise _first_difference(group.gather_objects(list(facts)), what)
    if problem:
        raise problem


def _first_difference(everyone: Sequence[Sequence[str]], what: str) -> ValueError:
    row = next(row for row in zip_longest(*everyone, fillvalue="nothing") if len(set(row)) > 1)
    rank = next(rank for rank, fact in enumerate(row) if fact != row[0])
    return ValueError(
        f"The ranks have different {what}. Where rank 0 has [{row[0]}], rank {rank} has "
        f"[{row[rank]}]. Build the same on every rank."
    )
