"""What every transport does: reduce-scatter and all-gather, a few of them in flight."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from shardwise._transport.group import Group, Numbers, Reduction

# Receives an offset in this rank's shard, and tensors that add up to the sum over ranks there.
# They are valid during the call, and must not be written.
Deliver = Callable[[int, Sequence[Tensor]], None]


class Source(ABC):
    """A rank's contribution to a reduction: one flat run of elements, read range by range."""

    dtype: torch.dtype
    device: torch.device

    @abstractmethod
    def view(self, start: int, stop: int) -> Tensor | None:
        """The range, if it already lies somewhere in the right form. It must not be written."""

    @abstractmethod
    def copy(self, start: int, stop: int, out: Tensor) -> Tensor:
        """Fill and return `out`."""

    def read(self, start: int, stop: int, scratch: Tensor) -> Tensor:
        found = self.view(start, stop)
        return self.copy(start, stop, scratch) if found is None else found


class TensorSource(Source):
    def __init__(self, flat: Tensor) -> None:
        self._flat, self.dtype, self.device = flat, flat.dtype, flat.device

    def view(self, start: int, stop: int) -> Tensor:
        return self._flat[start:stop]

    def copy(self, start: int, stop: int, out: Tensor) -> Tensor:
        return out.copy_(self._flat[start:stop])


class Transport(ABC):
    """Operations finish in the order of their launch, and at the latest in `drain`.

    Rank i's shard of a flat tensor is `bounds[i]:bounds[i + 1]`.
    """

    name: ClassVar[str]
    # How many operations may still be unfinished when the next is launched.
    IN_FLIGHT: ClassVar[int] = 2

    def __init__(self, group: Group) -> None:
        self.group = group
        self._unfinished: deque[Callable[[], None]] = deque()

    @abstractmethod
    def reduce_scatter(self, source: Source, bounds: Sequence[int], deliver: Deliver) -> None: ...

    @abstractmethod
    def all_gather(self, flat: Tensor, bounds: Sequence[int]) -> None:
        """In place: this rank's shard goes out and the others' come in."""

    def all_reduce(self, values: Numbers, reduction: Reduction) -> Numbers:
        """Blocks, and gives every rank the same bits."""
        return self.group.all_reduce(values, reduction)

    def drain(self, leave: int = 0) -> None:
        while len(self._unfinished) > leave:
            self._unfinished.popleft()()

    def abandon(self) -> None:
        """Give up after a failure."""
        self._unfinished.clear()


def columns(bounds: Sequence[int], width: int) -> Iterator[tuple[int, list[tuple[int, int]]]]:
    """Cut all shards into steps of `width` elements: (offset in a shard, each rank's range)."""
    shards = list(pairwise(bounds))
    for offset in range(0, max(stop - start for start, stop in shards), width):
        yield (
            offset,
            [
                (min(start + offset, stop), min(start + offset + width, stop))
                for start, stop in shards
            ],
        )


def add_up(terms: Sequence[Tensor], out: Tensor) -> Tensor:
    if len(terms) == 1:
        return out.copy_(terms[0])
    torch.add(terms[0], terms[1], out=out)
    for term in terms[2:]:
        out.add_(term)
    return out


def combine(rows: Sequence[Numbers], reduction: Reduction) -> Numbers:
    """In rank order, so that every rank rounds alike."""
    operator = np.add if reduction == "sum" else np.maximum
    result = rows[0].copy()
    with np.errstate(all="ignore"):
        for row in rows[1:]:
            operator(result, row, out=result)
    return result
