"""What a rank writes: boxes of tensors, and small objects."""

import hashlib
import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from . import objects
from .boxes import Box, boxes_of_whole

KeyPath = tuple[str, ...]
Progress = Callable[[int], object]

_SMALLEST_BOX_BYTES = 256 << 10  # each box costs an archive's header and an entry in the index
_LARGEST_BOX_BYTES = 8 << 20  # caps the extra memory of a save or load, whatever the model
_BOXES_A_RANK = 64  # two copies of a box are then about 3% of a rank's share
_SAMPLE_ELEMENTS = 1024  # enough to see drift, and cheap to copy off a device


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
        and type(value.detach()) is torch.Tensor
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
