"""Which rank owns which elements. Plain data: everything else reads it, and it imports no torch.

A bucket is a run of whole tensors, cut into one shard a rank. So a tensor lies in one bucket,
and a rank owns at most one contiguous piece of it.
"""

import heapq
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

# Kernels take their vectorised path only from addresses aligned to this.
ALIGNMENT_BYTES = 16


@dataclass(frozen=True)
class Entry:
    """A tensor to place. Only entries of one `kind` (a dtype, say) share a bucket."""

    index: int
    numel: int
    itemsize: int
    kind: Hashable = None


@dataclass(frozen=True)
class Piece:
    """Elements `start:stop` of tensor `index`, at `offset` in their owner's shard."""

    index: int
    start: int
    stop: int
    offset: int


@dataclass(frozen=True)
class BucketLayout:
    """Where a bucket's tensors lie in its flat range, and where that is cut into shards."""

    entries: tuple[Entry, ...]
    offsets: tuple[int, ...]
    # Shard i is bounds[i]:bounds[i + 1]. A `range` means that the shards are equal.
    bounds: Sequence[int]
    # Set where tensors are kept whole.
    owners: tuple[int, ...] | None = None

    @property
    def numel(self) -> int:
        return self.bounds[-1]

    def pieces(self, position: int) -> list[Piece]:
        low, high = self.bounds[position], self.bounds[position + 1]
        found = []
        for number, (entry, offset) in enumerate(zip(self.entries, self.offsets, strict=True)):
            start, stop = max(low, offset), min(high, offset + entry.numel)
            if self.owners is not None:
                owned = self.owners[number] == position
            else:
                # An empty tensor needs an owner too, to count its steps.
                owned = start < stop or (entry.numel == 0 and position == 0)
            if owned and entry.numel == 0:
                found.append(Piece(entry.index, 0, 0, 0))
            elif owned:
                found.append(Piece(entry.index, start - offset, stop - offset, start - low))
        return found


def flat_layout(entries: Sequence[Entry], ranks: int, cap_bytes: float) -> list[BucketLayout]:
    """Equal shards that cut through tensors, for optimizers that treat each element alone."""
    layouts = []
    for run in _runs(entries, cap_bytes):
        offsets, end = [], 0
        for entry in run:
            offsets.append(_align(end, entry))
            end = offsets[-1] + entry.numel
        shard = _align(max(1, -(-end // ranks)), run[0])
        layouts.append(BucketLayout(tuple(run), tuple(offsets), range(0, shard * ranks + 1, shard)))
    return layouts


def whole_layout(
    entries: Sequence[Entry], loads: list[int], cap_bytes: float
) -> list[BucketLayout]:
    """Whole tensors, largest first to the least loaded rank. Adds to `loads`, one count a rank."""
    lightest = [(load, position) for position, load in enumerate(loads)]
    heapq.heapify(lightest)
    owner = {}
    for entry in sorted(entries, key=lambda entry: -entry.numel):
        position = owner[entry.index] = lightest[0][1]
        loads[position] += entry.numel
        heapq.heapreplace(lightest, (loads[position], position))

    layouts = []
    for run in _runs(entries, cap_bytes):
        run.sort(key=lambda entry: owner[entry.index])
        offsets: list[int] = []
        bounds, end = [0], 0
        for entry in run:
            end = _align(end, entry)
            bounds += [end] * (owner[entry.index] + 1 - len(bounds))
            offsets.append(end)
            end += entry.numel
        bounds += [end] * (len(loads) + 1 - len(bounds))
        owners = tuple(owner[entry.index] for entry in run)
        layouts.append(BucketLayout(tuple(run), tuple(offsets), tuple(bounds), owners))
    return layouts


def _align(offset: int, entry: Entry) -> int:
    step = max(1, ALIGNMENT_BYTES // entry.itemsize)
    return -(-offset // step) * step


def _runs(entries: Sequence[Entry], cap_bytes: float) -> list[list[Entry]]:
    """Consecutive entries of one kind, up to the cap. A larger tensor stands alone."""
    runs: list[list[Entry]] = []
    filling: dict[Hashable, tuple[list[Entry], int]] = {}
    for entry in entries:
        size = entry.numel * entry.itemsize
        run, filled = filling.get(entry.kind, (None, 0))
        if run is None or filled + size > cap_bytes:
            run, filled = [], 0
            runs.append(run)
        run.append(entry)
        filling[entry.kind] = (run, filled + size)
    return runs
