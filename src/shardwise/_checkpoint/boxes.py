"""Ranges of a tensor's elements as boxes in its logical coordinates, which is what DCP stores."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch


class Box(NamedTuple):
    """A block of some whole tensor: `view` holds the elements from `offsets` on."""

    offsets: tuple[int, ...]
    view: torch.Tensor


def _split(
    shape: Sequence[int], start: int, stop: int, limit: int
) -> Iterator[tuple[int, list[int], list[int]]]:
    """Cut a row-major range into boxes of at most `limit` elements: (start, offsets, sizes)."""
    if not shape:
        yield start, [], []
        return
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while start < stop:
        room = min(stop - start, limit)
        offsets = [start // stride % size for stride, size in zip(strides, shape, strict=True)]
        dim = next(d for d, stride in enumerate(strides) if start % stride == 0 and stride <= room)
        count = min(room // strides[dim], shape[dim] - offsets[dim])
        yield start, offsets, [*[1] * dim, count, *shape[dim + 1 :]]
        start += count * strides[dim]


def boxes_of_whole(tensor: torch.Tensor, limit: int | None = None) -> list[Box]:
    """Views that tile a tensor, each of at most `limit` elements."""
    tensor = tensor.detach()
    if limit is None or tensor.numel() <= limit:
        return [Box((0,) * tensor.dim(), tensor)]
    return [
        Box(
            tuple(offsets),
            tensor[tuple(slice(o, o + n) for o, n in zip(offsets, sizes, strict=True))],
        )
        for _, offsets, sizes in _split(tensor.shape, 0, tensor.numel(), limit)
    ]


def boxes_of_range(
    flat: torch.Tensor,
    shape: Sequence[int],
    order: Sequence[int],
    start: int,
    limit: int | None = None,
) -> list[Box]:
    """Views that tile `flat`, the elements from `start` on of a tensor laid out in `order`.

    `order` lists the tensor's dimensions from the slowest in memory to the fastest.
    """
    in_memory = [shape[dim] for dim in order]
    to_logical = [order.index(dim) for dim in range(len(shape))]
    flat = flat.detach()
    return [
        Box(
            tuple(offsets[dim] for dim in to_logical),
            flat.narrow(0, first - start, math.prod(sizes)).view(sizes).permute(to_logical),
        )
        for first, offsets, sizes in _split(
            in_memory, start, start + flat.numel(), limit or flat.numel()
        )
    ]
