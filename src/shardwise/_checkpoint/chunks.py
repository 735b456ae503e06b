"""The items that a rank writes: small encoded objects, and tensors cut into boxes.

A box is a rectangular block of a tensor, which DCP calls a chunk. A rank's piece of a tensor is a
flat range of elements and in general not rectangular, so it is stored as several boxes.
"""

import hashlib
import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardwise._optim.pieces import LocalRegion, Region
from shardwise._stage3.parameter import is_sharded
from shardwise._stage3.weight import Weight, weight_of
from shardwise._utils.dtensors import LocalLayout, is_dtensor, layout_of, local_of
from shardwise._utils.strides import memory_order

from . import objects

KeyPath = tuple[str, ...]
Progress = Callable[[int], object]

_SMALLEST_BOX_BYTES = 256 << 10  # each box costs an archive's header and an entry in the index
_LARGEST_BOX_BYTES = 8 << 20  # caps the extra memory of a save or load, whatever the model
_BOXES_A_RANK = 64  # two copies of a box are then about 3% of a rank's share
_SAMPLE_ELEMENTS = 1024  # enough to see drift, and cheap to copy off a device


class Box(NamedTuple):
    """A rectangular block of a full tensor: `view` holds the block that starts at `offsets`."""

    offsets: tuple[int, ...]
    view: torch.Tensor


def _split(
    shape: Sequence[int], start: int, stop: int, limit: int
) -> Iterator[tuple[int, list[int], list[int]]]:
    """Cut a row-major range of a tensor into boxes of at most `limit` elements.

    Yields each box's flat start, its offsets and its sizes.
    """
    if not shape:
        yield start, [], []
        return
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while start < stop:
        most = min(stop - start, limit)
        offsets = [start // stride % size for stride, size in zip(strides, shape, strict=True)]
        dim = next(d for d, stride in enumerate(strides) if start % stride == 0 and stride <= most)
        count = min(most // strides[dim], shape[dim] - offsets[dim])
        yield start, offsets, [*[1] * dim, count, *shape[dim + 1 :]]
        start += count * strides[dim]


def boxes_of_full(tensor: torch.Tensor, limit: int | None = None) -> list[Box]:
    """Return views that tile a full tensor, each of at most `limit` elements.

    Of a DTensor they tile this rank's local tensor, and have the global one's coordinates.
    """
    if is_dtensor(tensor):
        return in_global(boxes_of_full(local_of(tensor), limit), layout_of(tensor))
    tensor = tensor.detach()
    if limit is None or tensor.numel() <= limit:
        return [Box((0,) * tensor.dim(), tensor)]
    blocks = _split(tensor.shape, 0, tensor.numel(), limit)
    return [Box(tuple(at), narrowed(tensor, at, sizes)) for _, at, sizes in blocks]


def in_global(boxes: Iterable[Box], layout: LocalLayout) -> list[Box]:
    """Return boxes of a local tensor as boxes of the global one."""
    return [
        Box(tuple(each.start for each in outer), box.view[inner])
        for box in boxes
        for inner, outer in layout.boxes(box.offsets, box.view.shape)
    ]


def boxes_of_piece(piece: torch.Tensor, region: Region, limit: int | None = None) -> list[Box]:
    """Return views that tile a piece of an optimizer's state, which lies at `region`."""
    if region.whole:
        boxes = boxes_of_full(piece, limit)
    else:
        boxes = boxes_of_range(piece, region.shape, region.order, region.start, limit)
    return in_global(boxes, region.layout) if isinstance(region, LocalRegion) else boxes


def narrowed(tensor: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    return tensor[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))]


def boxes_of_range(
    flat: torch.Tensor,
    shape: Sequence[int],
    order: Sequence[int],
    start: int,
    limit: int | None = None,
) -> list[Box]:
    """Return views that tile `flat`, as boxes in the full tensor's logical coordinates.

    `flat` holds the elements from `start` on, in memory order, of a tensor of `shape`. `order`
    lists that tensor's dimensions from the slowest in memory to the fastest.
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
    """Return the `Weight` of a stage-3 parameter whose shard can be read and written directly.

    Returns None for any other value, including a parameter that has no shard or no longer fits it.
    """
    return weight_of(value) if is_sharded(value) and weight_of(value).fits_shard else None


def boxes_of_weight(weight: Weight, limit: int | None = None) -> list[Box]:
    """Return views that tile this rank's piece of a stage-3 weight, or of its rounded master."""
    start, flat = weight.piece
    flat = flat.to(weight.meta.dtype)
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
    """Return whether a value is a tensor that is stored in boxes, and not as an object."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not value.is_quantized
        and (is_sharded(value) or type(local_of(value).detach()) is torch.Tensor)
    )


def box_bytes_for(rank_bytes: int) -> int:
    """Return the size limit of a box, for a rank whose share of the checkpoint is `rank_bytes`.

    A save or load holds two copies of one box at a time, so boxes are kept small beside that share.
    """
    return min(max(rank_bytes // _BOXES_A_RANK, _SMALLEST_BOX_BYTES), _LARGEST_BOX_BYTES)


def pieces(path: KeyPath, shape: Sequence[int], boxes: Iterable[Box]) -> list[Item]:
    return [Piece(path, tuple(shape), box.offsets, box.view) for box in boxes]


def items_of(path: KeyPath, value: Any, box_bytes: int) -> list[Item]:
    """Return the items that store an unsharded value: a dense tensor's boxes, or else one blob."""
    if is_dense(value):
        return pieces(path, value.shape, boxes_of_full(value, box_bytes // value.element_size()))
    return [Blob(path, objects.encode(value, ".".join(path)))]


def size_of(item: Item) -> int:
    return len(item.data) if isinstance(item, Blob) else item.view.nbytes


def _thinned(tensor: torch.Tensor) -> torch.Tensor:
    """Return an evenly strided sample of a tensor, of roughly `_SAMPLE_ELEMENTS` elements."""
    if tensor.numel() <= _SAMPLE_ELEMENTS:
        return tensor
    a_side = _SAMPLE_ELEMENTS ** (1 / sum(size > 1 for size in tensor.shape))
    return tensor[tuple(slice(None, None, max(1, int(size / a_side))) for size in tensor.shape)]


def fingerprint(items: Iterable[Item], *, sampled: bool) -> bytes:
    """Return a hash of the items, by which ranks find out whether they hold the same value.

    With `sampled`, only a sample of each box is hashed. That is enough for weights and optimizer
    state, since replicas that have drifted apart differ all over. A full pass would have every rank
    copy the entire model off its device.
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
    """Return the replicated items that `rank` must write, balancing the bytes among the ranks.

    Each item gets exactly one writer without communication, provided that every rank passes items
    of the same sizes in the same order.
    """
    loads = [(0, writer) for writer in range(ranks)]
    mine = []
    for item in items:
        load, writer = loads[0]
        heapq.heapreplace(loads, (load + size_of(item), writer))
        if writer == rank:
            mine.append(item)
    return mine


def to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """Return a compact CPU copy, since `torch.save` writes all of the storage behind a view."""
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def snapshot(item: Item) -> Item:
    """Return the item with its data on the CPU, where later training cannot change it."""
    return item if isinstance(item, Blob) else item._replace(view=to_cpu(item.view))
