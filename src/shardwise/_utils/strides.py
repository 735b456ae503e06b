"""How a tensor's elements lie in its memory."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shardwise._utils import torch_private


def is_dense(tensor: Tensor) -> bool:
    """Tell whether a tensor is contiguous in some order of its dimensions."""
    if tensor.is_contiguous():
        return True
    layout = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")  # reads no values
    return layout.permute(memory_order(tensor)).is_contiguous()


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """Return the dimensions from the slowest to the fastest in memory."""
    dims = range(tensor.dim())
    if tensor.is_contiguous():
        return tuple(dims)
    strides = tensor.stride()
    return tuple(sorted(dims, key=lambda dim: -strides[dim]))


def overlaps(tensors: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """Yield the positions of pairs of tensors that surely share memory.

    A tensor with gaps may interleave with another, so only its first byte counts.
    """
    reach, holder = 0, 0
    stored = ((n, t) for n, t in enumerate(tensors) if t.numel() and torch_private.has_storage(t))
    for start, place in sorted((tensor.data_ptr(), n) for n, tensor in stored):
        if start < reach:
            yield holder, place
        length = tensors[place].nbytes if is_dense(tensors[place]) else 1
        reach, holder = max((reach, holder), (start + length, place))
