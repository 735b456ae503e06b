"""What a rank writes: small objects, and tensors cut into boxes, which is what DCP stores."""

import hashlib
import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardwise._stage3.parameter import is_sharded
from shardwise._stage3.weight import Weight, weight_of
from shardwise._utils.strides import memory_order

from . import objects

KeyPath = tuple[str, ...]
Progress = Callable[[int], object]

_SMALLEST_BOX_BYTES = 256 << 10  # each box costs an archive's header and an entry in the index
_LARGEST_BOX_BYTES = 8 << 20  # caps the extra memory of a save or load, whatever the model
_BOXES_A_RANK = 64  # two copies of a box are then about 3% of a rank's share
_SAMPLE_ELEMENTS = 1024  # enough to see drift, and cheap to copy off a device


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
    blocks = _split(tensor.shape, 0, tensor.numel(), limit)
    return [Box(tuple(at), narrowed(tensor, at, sizes)) for _, at, sizes in blocks]


def narrowed(tensor: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    return tensor[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))]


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


def in_shards(value: Any) -> Weight | None:
    """Its record, if it is a weight of which each rank holds a piece."""
    return weight_of(value) if is_sharded(value) and weight_of(value).fits_shard else None


def boxes_of_weight(weight: Weight, limit: int | None = None) -> list[Box]:
    """Views that tile this rank's piece."""
    start, flat = weight.piece
    return boxes_of_range(flat, weight.meta.shape, memory_order(weight.meta), start, limit)


class Piece(NamedTuple):
    """A box to write: `view` is the block at `offsets` of a tensor of `shape`."""

    path: KeyPath
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    view: torch.Tensor


class Blob(NamedTuple):
    """An object to write, already encoded."""

    path: KeyPath
    data: bytes


Item = Piece | Blob


def is_dense(value: Any) -> bool:
    """Whether a value is stored in boxes, and not as an object."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not value.is_quantized
        and (is_sharded(value) or type(value.detach()) is torch.Tensor)
    )


def box_bytes_for(rank_bytes: int) -> int:
    """A save or load holds two copies of one box, so boxes are small beside a rank's share."""
    return min(max(rank_bytes // _BOXES_A_RANK, _SMALLEST_BOX_BYTES), _LARGEST_BOX_BYTES)


def pieces(path: KeyPath, shape: Sequence[int], boxes: Iterable[Box]) -> list[Item]:
    return [Piece(path, tuple(shape), box.offsets, box.view) for box in boxes]


def items_of(path: KeyPath, value: Any, box_bytes: int) -> list[Item]:
    """The items of a value that this rank has whole."""
    if is_dense(value):
        return pieces(path, value.shape, boxes_of_whole(value, box_bytes // value.element_size()))
    return [Blob(path, objects.encode(value, ".".join(path)))]


def size_of(item: Item) -> int:
    return len(item.data) if isinstance(item, Blob) else item.view.nbytes


def _thinned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() <= _SAMPLE_ELEMENTS:
        return tensor
    a_side = _SAMPLE_ELEMENTS ** (1 / sum(size > 1 for size in tensor.shape))
    return tensor[tuple(slice(None, None, max(1, int(size / a_side))) for size in tensor.shape)]


def fingerprint(items: Iterable[Item], *, sampled: bool) -> bytes:
    """Tells whether ranks hold the same value.

    Weights and moments are `sampled`: replicas that have drifted apart differ all over, and a full
    pass would have every rank copy the whole model off its device.
    """
    digest = hashlib.sha256()
    for item in items:
        if isinstance(item, Blob):
            digest.update(item.data)
            continue
        digest.update(repr((item.shape, item.view.dtype)).encode())
        copy = to_cpu(_thinned(item.view) if sampled else item.view)
        digest.update(copy.as_strided((copy.numel(),), (1,)).view(torch.uint8).numpy().data)
    return digest.digest()[:16]


def share_of(items: Iterable[Item], rank: int, ranks: int) -> list[Item]:
    """This rank's part of the writing of items that every rank has, and lists in one order."""
    loads = [(0, writer) for writer in range(ranks)]
    mine = []
    for item in items:
        load, writer = loads[0]
        heapq.heapreplace(loads, (load + size_of(item), writer))
        if writer == rank:
            mine.append(item)
    return mine


def to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """A compact copy. torch.save would write the whole storage behind a view."""
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def snapshot(item: Item) -> Item:
    """An item that later training cannot change."""
    return item if isinstance(item, Blob) else item._replace(view=to_cpu(item.view))
