"""The update of a DTensor by a class that is not element-wise, and so needs the global tensor.

The ranks that own its local tensors gather the weight and the gradient among themselves. Each makes
the same update, keeps its own part of the result, and holds the global tensor's state.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from shardwise._params.buckets import Bucket
from shardwise._params.distribution import Distribution


@contextmanager
def global_pieces(buckets: Sequence[Bucket], numbers: Sequence[int]) -> Iterator[None]:
    """Inside, these buckets' pieces of DTensors and their `.grad` are global. Collective."""
    visits = []
    try:
        for bucket in map(buckets.__getitem__, numbers):
            for slot, piece in zip(bucket.owned, bucket.pieces, strict=True):
                if slot.is_gathered and slot.distribution and (grad := piece.grad) is not None:
                    weight, full_grad = _gathered(slot.distribution, piece.data, grad)
                    visits.append((slot.distribution.layout, piece, piece.data))
                    piece.grad, piece.data = None, weight
                    piece.grad = full_grad
        yield
    finally:
        for layout, piece, home in visits:
            piece.grad, piece.data = None, home.copy_(layout.cut(piece.data))


def _gathered(distribution: Distribution, *tensors: Tensor) -> list[Tensor]:
    """All-gather local tensors of one dtype into global ones, in one message."""
    layouts, group, first = distribution.layouts, distribution.replicas.across, tensors[0]
    sizes = [torch.Size(layout.shape).numel() for layout in layouts]
    everyone = first.new_empty(len(layouts), len(tensors), max(sizes))
    own = everyone[group.rank]
    for row, tensor in zip(own, tensors, strict=True):
        row[: tensor.numel()].view(tensor.shape).copy_(tensor)
    group.data(first.device).all_gather(everyone.view(-1), own.view(-1))(None)
    found = [first.new_empty(distribution.layout.global_shape) for _ in tensors]
    for layout, size, theirs in zip(layouts, sizes, everyone, strict=True):
        for row, full in zip(theirs, found, strict=True):
            layout.paste(row[:size].view(layout.shape), full)
    return found
