"""What every transport does: reduce-scatter and all-gather, a few of them in flight.

Its operations are generators, which yield each time that they need another rank. So their caller
decides how long to wait, and can put one aside and take it up later.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor

from shardwise._comm.channel import Wait
from shardwise._comm.flat import FlatView
from shardwise._comm.group import Group

Waits = Iterator[Wait]
# Rank i's shard is `bounds[i]:bounds[i + 1]`. A `range` means that the shards are equal.
Bounds = Sequence[int]


def wait_all(waits: Waits) -> None:
    for wait in waits:
        wait(None)


@dataclass
class ReduceOutput:
    """Where a reduce-scatter puts this rank's shard of the sum over the ranks."""

    out: Tensor
    # Of the additions.
    dtype: torch.dtype
    # Add to what `out` holds, and do not replace it.
    accumulates: bool = False
    on_complete: Callable[[], None] = lambda: None

    def deliver(self, offset: int, terms: Sequence[Tensor]) -> None:
        """`terms` add up to the sum from `offset` on. Offsets come in rising order."""
        stop = offset + terms[0].numel()
        if stop == offset:
            return
        target = self.out[offset:stop]
        if self.dtype != target.dtype and len(terms) > 1:
            terms = [_add_up(terms, torch.empty_like(target, dtype=self.dtype))]
        if self.accumulates:
            for term in terms:
                target.add_(term)
        elif terms[0] is not self.out:
            _add_up(terms, target)
        if stop == self.out.numel():
            self.on_complete()


def _add_up(terms: Sequence[Tensor], out: Tensor) -> Tensor:
    # `add` would round to its inputs' dtype, however wide `out` is.
    started = 2 if len(terms) > 1 and terms[0].dtype == out.dtype else 1
    if started == 2:
        torch.add(terms[0], terms[1], out=out)
    else:
        out.copy_(terms[0])
    for term in terms[started:]:
        out.add_(term)
    return out


class Transport(ABC):
    """Moves buckets between the ranks of a group. They end in order, at the latest in `drain`."""

    name: ClassVar[str]
    # Operations that may be unfinished when the next begins: enough to keep the link busy, while
    # each holds a staging buffer.
    IN_FLIGHT: ClassVar[int] = 2

    def __init__(self, group: Group) -> None:
        self.group = group
        self._in_flight: deque[tuple[Wait, Callable[[], None]]] = deque()

    @abstractmethod
    def reduce_scatter(self, source: FlatView, bounds: Bounds, total: ReduceOutput) -> Waits: ...

    @abstractmethod
    def all_gather(self, flat: FlatView, bounds: Bounds) -> Waits:
        """In place: this rank's shard goes out and the others' come in."""

    def drain(self, leave: int = 0) -> Waits:
        while len(self._in_flight) > leave:
            wait, finish = self._in_flight.popleft()
            yield wait
            finish()

    def abandon(self) -> None:
        """Give up after a failure."""
        self._in_flight.clear()
        self.group.abandon()


def split(full: Tensor, bounds: Bounds) -> dict[int, Tensor]:
    """Views of the shards, by rank."""
    return dict(enumerate(full.split([stop - start for start, stop in pairwise(bounds)])))


def chunks(bounds: Bounds, width: int) -> Iterator[tuple[int, list[tuple[int, int]]]]:
    """Cut all shards into steps of `width` elements: (offset in a shard, each rank's range)."""
    shards = list(pairwise(bounds))
    for offset in range(0, max(stop - start for start, stop in shards), width):
        ranges = [
            (min(low + offset, high), min(low + offset + width, high)) for low, high in shards
        ]
        yield offset, ranges
