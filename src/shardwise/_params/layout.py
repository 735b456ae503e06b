"""Which rank owns which elements. Plain data: everything else reads it, and it imports no torch.

A bucket is a sequence of tensors, cut into one shard a rank. So a tensor lies in one bucket, and a
rank owns at most one contiguous piece of it.
"""

import heapq
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

# Kernels take their vectorised path only from addresses aligned to this.
ALIGNMENT_BYTES = 16


@dataclass(frozen=True)
class TensorSpec:
    """A tensor to place. Only tensors of one `kind` (a dtype, say) share a bucket."""

    index: int
    numel: int
    itemsize: int
    kind: Hashable = None
    # Where the ranks' tensors differ in size, their mean, so that all make the same choices.
    mean_numel: int | None = None

    @property
    def load(self) -> int:
        return self.numel if self.mean_numel is None else self.mean_numel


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

    specs: tuple[TensorSpec, ...]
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
        for number, (spec, offset) in enumerate(zip(self.specs, self.offsets, strict=True)):
            start, stop = max(low, offset), min(high, offset + spec.numel)
            if self.owners is not None:
                owned = self.owners[number] == position
            else:
                # An empty tensor needs an owner too, to count its steps.
                owned = start < stop or (spec.numel == 0 and position == 0)
            if owned and spec.numel == 0:
                found.append(Piece(spec.index, 0, 0, 0))
            elif owned:
                found.append(Piece(spec.index, start - offset, stop - offset, start - low))
        return found


def flat_layout(specs: Sequence[TensorSpec], ranks: int, cap_bytes: float) -> list[BucketLayout]:
    """Make equal shards that cut through tensors, for optimizers that treat each element alone."""
    layouts = []
    for bucket in _fill_buckets(specs, cap_bytes):
        offsets, end = [], 0
        for spec in bucket:
            offsets.append(_align(end, spec))
            end = offsets[-1] + spec.numel
        shard = _align(max(1, -(-end // ranks)), bucket[0])
        layouts.append(
            BucketLayout(tuple(bucket), tuple(offsets), range(0, shard * ranks + 1, shard))
        )
    return layouts


def whole_layout(
    specs: Sequence[TensorSpec], loads: list[int], cap_bytes: float
) -> list[BucketLayout]:
    """Give each tensor whole to the least loaded rank, largest first. Adds to `loads`, by rank."""
    lightest = [(load, position) for position, load in enumerate(loads)]
    heapq.heapify(lightest)
    owner = {}
    for spec in sorted(specs, key=lambda spec: -spec.load):
        position = owner[spec.index] = lightest[0][1]
        loads[position] += spec.load
        heapq.heapreplace(lightest, (loads[position], position))

    layouts = []
    for bucket in _fill_buckets(specs, cap_bytes):
        bucket.sort(key=lambda spec: owner[spec.index])
        offsets: list[int] = []
        bounds, end = [0], 0
        for spec in bucket:
            end = _align(end, spec)
            bounds += [end] * (owner[spec.index] + 1 - len(bounds))
            offsets.append(end)
            end += spec.numel
        bounds += [end] * (len(loads) + 1 - len(bounds))
        owners = tuple(owner[spec.index] for spec in bucket)
        layouts.append(BucketLayout(tuple(bucket), tuple(offsets), tuple(bounds), owners))
    return layouts


def _align(offset: int, spec: TensorSpec) -> int:
    step = max(1, ALIGNMENT_BYTES // spec.itemsize)
    return -(-offset // step) * step


def _fill_buckets(specs: Sequence[TensorSpec], cap_bytes: float) -> list[list[TensorSpec]]:
    """Group consecutive tensors of one kind, up to the cap. A larger tensor stands alone."""
    buckets: list[list[TensorSpec]] = []
    filling: dict[Hashable, tuple[list[TensorSpec], int]] = {}
    for spec in specs:
        size = spec.load * spec.itemsize
        bucket, filled = filling.get(spec.kind, (None, 0))
        if bucket is None or filled + size > cap_bytes:
            bucket, filled = [], 0
            buckets.append(bucket)
        bucket.append(spec)
        filling[spec.kind] = (bucket, filled + size)
    return buckets
