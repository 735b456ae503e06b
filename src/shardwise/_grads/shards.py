"""This rank's shards of the averaged gradients, and the ops that are pending on each gradient.

A clip or an unscale is only queued here, and applied as part of the update. So it costs no pass
over memory and no wait for the device, ranks can compare their ops, and a rank that missed some can
copy them.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import cached_property, reduce
from operator import mul
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.sync import fingerprint
from shardwise._grads import norms
from shardwise._grads.host_shards import HostShards
from shardwise._params.buckets import SMALL_TENSOR, Bucket
from shardwise._params.parameters import Parameters
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU, upload, widest_float

# In a smaller sum, squares that float32 has lost could matter.
_LEAST_EXACT_SQUARE = 1e-24


class NoData(Enum):
    """The state of a gradient whose memory in the shards means nothing."""

    ABSENT = "absent"
    ZERO = "zero"
    # Its value is in its full copy, which the script has written to.
    WRITTEN = "written"


class DeviceFactor:
    """A factor that only the device knows. Two are equal only if they are one object."""

    def __init__(self, tensor: Tensor) -> None:
        # Not a scalar, which torch would round to the dtype of a 16-bit gradient.
        self.tensor = tensor.reshape(1)


class Clamp(NamedTuple):
    """Bounds on each element. They include 0, so padding stays zero."""

    low: float
    high: float


Factor = float | DeviceFactor
# In order; no two factors and no two clamps follow one another.
Ops = tuple[Factor | Clamp, ...]
PendingOps = NoData | Ops
ABSENT, ZERO, WRITTEN = NoData.ABSENT, NoData.ZERO, NoData.WRITTEN


def scaled(ops: Ops, factor: Factor) -> Ops:
    """Return `ops` followed by a multiplication."""
    if ops and not isinstance(last := ops[-1], Clamp):
        product = value_of(last) * value_of(factor)
        return scaled(ops[:-1], DeviceFactor(product) if isinstance(product, Tensor) else product)
    return ops if factor == 1 else (*ops, factor)


def clamped(ops: Ops, low: float, high: float) -> Ops:
    """Return `ops` followed by a clamp."""
    if ops and isinstance(last := ops[-1], Clamp):
        ops, low, high = ops[:-1], max(low, last.low), min(high, last.high)
    return (*ops, Clamp(low, high))


def value_of(factor: Factor) -> float | Tensor:
    return factor.tensor if isinstance(factor, DeviceFactor) else factor


def is_clamped(ops: PendingOps) -> bool:
    return isinstance(ops, tuple) and any(isinstance(op, Clamp) for op in ops)


def scale_of(ops: PendingOps) -> float | Tensor:
    """Return the product of the factors in `ops`, or 0 for a gradient with no data."""
    ops = ops if isinstance(ops, tuple) else (0.0,)
    return reduce(mul, [value_of(op) for op in ops if not isinstance(op, Clamp)] or [1.0])


def device_factors(ops: PendingOps) -> list[Tensor]:
    ops = ops if isinstance(ops, tuple) else ()
    return [op.tensor for op in ops if isinstance(op, DeviceFactor)]


def outline(ops: PendingOps) -> str:
    """Describe `ops` as far as the host knows them."""
    if isinstance(ops, NoData):
        return ops.name
    return str(["?" if isinstance(op, DeviceFactor) else op for op in ops])


def read_on_host(ops: PendingOps) -> PendingOps:
    """Return `ops` with each device factor read. It waits for the device."""
    if isinstance(ops, NoData):
        return ops
    return tuple(float(op.tensor) if isinstance(op, DeviceFactor) else op for op in ops)


@torch.no_grad()
def apply_ops_(flat: Tensor, ops: PendingOps) -> Tensor:
    """Apply `ops` to a flat tensor, in place."""
    if isinstance(ops, NoData):
        return flat.zero_()
    for op in ops:
        if isinstance(op, Clamp):
            flat.clamp_(*op)
        else:
            flat.mul_(value_of(op))
    return flat


class Shard:
    """This rank's shard of one bucket's gradients on their device, without their pending ops."""

    def __init__(self, bucket: Bucket, flat: Tensor) -> None:
        self.flat, self._bucket = flat, bucket

    @cached_property
    def flat_pieces(self) -> dict[int, Tensor]:
        """The pieces that are not empty, flattened, by index."""
        return dict(zip(self._bucket.filled, self._bucket.flat_pieces(self.flat), strict=True))

    @cached_property
    def pieces(self) -> list[Tensor]:
        """The pieces, shaped like the bucket's."""
        if self._bucket.has_flat_pieces:
            return list(self.flat_pieces.values())
        return [slot.within(self.flat) for slot in self._bucket.owned]

    def squares_on_cpu(self) -> Tensor:
        """Return each piece's sum of squares.

        None may overflow or underflow, as it may be scaled.
        """
        flat, pieces = self.flat, list(self.flat_pieces.values())
        are_small = flat.numel() < SMALL_TENSOR * len(pieces)
        if are_small and flat.dtype in (torch.float32, torch.float64):
            with np.errstate(all="ignore"):  # the gaps between pieces hold zeros
                sums = np.add.reduceat(np.square(flat.numpy()), [*self._bucket.filled.values()])
            squares = torch.from_numpy(sums).double()
        else:
            squares = norms.partial_norms(pieces)
        values = squares.numpy()
        for place in np.flatnonzero(~((values > _LEAST_EXACT_SQUARE) & (values < math.inf))):
            if pieces[place].count_nonzero():
                squares[place] = norms.partial_norms([pieces[place]], exact=True)[0]
        return squares


class GradientShards:
    """One optimizer's averaged gradients: each is its raw pieces, with its pending ops applied.

    Invariant: between two sync points only `pending_ops` changes, and never the shards' memory. So
    a rank can serve its raw pieces to a reader at any time, and the reader applies its own ops. The
    ops are the same on all ranks, which each sync point checks by `fingerprint`.

    A shard that has a copy in host memory is served from that. With `offload_gradients` it is on
    the device only while it is used, and whoever changes it there must `send_home` the result.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self.pending_ops: list[PendingOps] = []
        # By the norm's order: each raw gradient's partial norm over all ranks, where known.
        self.partial_norms: dict[float, Tensor] = {}
        # The same with the pending ops applied, which is needed once a gradient is clamped.
        self.clamped_partial_norms: dict[float, Tensor] = {}
        self._shards: dict[int, Shard] = {}
        self._host = HostShards(parameters.bytes_to_offload)
        # For each bucket, the indices of its filled pieces, on the device.
        self._indices: dict[tuple[int, torch.device], Tensor] = {}

    def grow(self) -> None:
        """Extend the lists for parameters that were added to the optimizer."""
        self.pending_ops += [ABSENT] * (len(self._parameters.params) - len(self.pending_ops))
        self.forget_norms()

    def shard(self, number: int, is_overwritten: bool = False) -> Shard:
        """Return a bucket's shard, on its device. It follows the bucket to another dtype or device.

        The values of one that `is_overwritten` need not be kept.
        """
        bucket, shard = self._parameters.buckets[number], self._shards.get(number)
        dtype, device = bucket.update_dtype, bucket.device
        if shard is not None and shard.flat.dtype == dtype and shard.flat.device == device:
            return shard
        with torch_private.outside_inference_mode():
            flat = torch.empty(bucket.stop - bucket.start, dtype=dtype, device=device)
            if is_overwritten:
                pass
            elif shard is not None:
                flat.copy_(shard.flat)
            elif number in self._host.flats:
                flat.copy_(self._host.read(number), non_blocking=True)
            else:
                flat.zero_()
        shard = self._shards[number] = Shard(bucket, flat)
        if not self._parameters.options.offload_gradients:
            self._host.flats.pop(number, None)
        return shard

    def allocate(self, number: int) -> None:
        """Make now all that lasts of a bucket's shard, which is otherwise made at its first use."""
        shard = self.shard(number)
        _ = shard.pieces, shard.flat_pieces, self._indices_of(number)

    # Where the shards lie.

    def send_home(self, numbers: Iterable[int] | None = None) -> None:
        """Start to move these shards to host memory, if they are offloaded; or move all."""
        if self._parameters.options.offload_gradients:
            for number in list(self._shards) if numbers is None else numbers:
                if number in self._shards:
                    self._host.write(number, self._shards.pop(number).flat)
            if numbers is None:
                self._host.wait()

    @property
    def takes_memory(self) -> bool:
        return bool(self._shards or self._host.flats)

    def free(self, may_be_read: bool) -> None:
        """Free the device's memory, now that no gradient has data on this rank.

        If another rank may yet read the old values, they go to the host.
        """
        if may_be_read:
            self._host.flats.update((n, shard.flat.to(CPU)) for n, shard in self._shards.items())
        else:
            self._host.flats.clear()
        self._shards.clear()

    # Pending ops.

    def group_by_ops(self, indices: Sequence[int] | None = None) -> dict[PendingOps, Sequence[int]]:
        """Group these gradients, or all, by their pending ops. Nearly always there is one group."""
        if indices is None:
            indices, each = range(len(self.pending_ops)), self.pending_ops
        else:
            each = list(map(self.pending_ops.__getitem__, indices))
        if each and each.count(each[0]) == len(each):
            return {each[0]: indices}
        found: dict[PendingOps, list[int]] = {}
        for index, ops in zip(indices, each, strict=True):
            found.setdefault(ops, []).append(index)
        return dict(found)

    def has_data(self, indices: Sequence[int]) -> bool:
        """Tell whether the shards hold a value for any of these gradients."""
        return any(isinstance(ops, tuple) for ops in self.group_by_ops(indices))

    def mark(self, indices: Iterable[int], ops: PendingOps) -> None:
        """Replace the pending ops of these gradients."""
        pending_ops = self.pending_ops
        for index in indices:
            pending_ops[index] = ops
        self.clamped_partial_norms.clear()

    def queue(self, indices: Sequence[int], change: Callable[[Ops], PendingOps]) -> None:
        """Add an op, by `change`, to each of these gradients that has data."""
        if len(set(indices)) < len(indices):  # one that is listed twice gets the op twice
            for index in indices:
                self.queue([index], change)
            return
        for ops, alike in self.group_by_ops(indices).items():
            self.mark(alike, change(ops) if isinstance(ops, tuple) else ops)

    def fingerprint(self) -> int:
        """Return a hash of the pending ops, as far as the host knows them."""
        outlines = {ops: outline(ops) for ops in self.group_by_ops()}
        distinct = set(outlines.values())
        return fingerprint(
            distinct if len(distinct) == 1 else [outlines[n] for n in self.pending_ops]
        )

    def ops_on_host(self) -> list[PendingOps]:
        """Return the pending ops with device factors read, which waits for the device."""
        read = {ops: read_on_host(ops) for ops in self.group_by_ops()}
        return [read[ops] for ops in self.pending_ops]

    def has_device_factors(self) -> bool:
        return any(map(device_factors, self.group_by_ops()))

    def scales(self, indices: Sequence[int] | None = None) -> float | Tensor:
        """Return the product of each gradient's factors, or the one product that they share."""
        indices = range(len(self.pending_ops)) if indices is None else indices
        distinct = {ops: code for code, ops in enumerate(self.group_by_ops(indices))}
        values = list(map(scale_of, distinct))
        if len(values) == 1:
            return values[0]
        device = self._device
        wide = widest_float(device)
        on_host = upload([1.0 if torch.is_tensor(v) else v for v in values], device, wide).split(1)
        table = [v.to(wide) if isinstance(v, Tensor) else on_host[n] for n, v in enumerate(values)]
        return select(torch.cat(table), [distinct[self.pending_ops[index]] for index in indices])

    def scale_vector(self) -> Tensor:
        """Return `scales` in a form that does not depend on how a rank came by them."""
        return torch.ones_like(self.zero_partial_norms()) * self.scales()

    # Memory.

    def apply_pending(self, number: int, leave: float = 1.0) -> None:
        """Apply a bucket's pending ops to its shard, so that only the factor `leave` stays pending.

        Gradients that are zero or absent become zeros. The caller updates `partial_norms`.
        """
        left = scaled((), leave)
        groups = self.group_by_ops(self._parameters.buckets[number].indices)
        for ops, indices in groups.items():
            if ops == left:
                continue
            due = scaled(ops, 1 / leave) if isinstance(ops, tuple) and leave != 1 else ops
            shard = self.shard(number)
            if len(groups) == 1:
                apply_ops_(shard.flat, due)
            else:
                for index in filter(shard.flat_pieces.__contains__, indices):
                    apply_ops_(shard.flat_pieces[index], due)
            if isinstance(ops, tuple):
                for index in indices:
                    self.pending_ops[index] = left

    def take_scale(self, indices: Sequence[int]) -> float | Tensor:
        """Hand the caller the pending factor of these gradients, for a fused kernel to apply.

        That needs their only op to be one factor. Otherwise it returns 1.
        """
        ops, *others = self.group_by_ops(indices)
        scale = ops[0] if not others and isinstance(ops, tuple) and len(ops) == 1 else None
        # Fused kernels divide by its inverse, in float32.
        if not (isinstance(scale, DeviceFactor) or (type(scale) is float and 1e-30 < scale < 1e30)):
            return 1.0
        for index in indices:
            self.pending_ops[index] = ()
        return value_of(scale)

    def scale_squares(self) -> None:
        """Scale the known sums of squares, before the pending ops of all buckets are applied.

        2-norms then still need no communication after the update.
        """
        squares = self.partial_norms.get(2.0)
        self.forget_norms()
        if squares is not None and not any(map(is_clamped, self.group_by_ops())):
            scales = self.scales()
            self.partial_norms[2.0] = squares.to(self._device) * scales * scales

    def raw_piece(self, index: int) -> Tensor:
        """Return this rank's piece, flat and with no op applied. The shard server calls this."""
        number = self._parameters.bucket_of[index]
        if index not in (bucket := self._parameters.buckets[number]).filled:
            return torch.empty(0, dtype=bucket.update_dtype, device=CPU)
        # In this order, since a shard reaches the host before it leaves the device.
        shard, on_host = self._shards.get(number), self._host.flats.get(number)
        if on_host is None and shard is not None:
            return shard.flat_pieces[index]
        piece = self._parameters.slots[index].piece
        assert on_host is not None and piece is not None
        return on_host[piece.offset : piece.offset + piece.stop - piece.start]

    @torch.no_grad()
    def overwrite(self, index: int, full: Tensor) -> None:
        """Replace this rank's piece of a gradient by its slice of `full`."""
        self._parameters.place([index])
        if (slot := self._parameters.slots[index]).piece is not None:
            slot.within(self.shard(self._parameters.bucket_of[index]).flat).copy_(slot.cut(full))
            self.send_home()
        self.mark([index], ())
        self.forget_norms()

    # Norms.

    def forget_norms(self) -> None:
        self.partial_norms.clear()
        self.clamped_partial_norms.clear()

    def zero_partial_norms(self) -> Tensor:
        return torch.zeros(
            len(self.pending_ops), dtype=widest_float(self._device), device=self._device
        )

    def measure(self, numbers: Iterable[int], squares: Tensor) -> None:
        """Write this rank's part of these buckets' sums of squares into `squares`."""
        buckets = self._parameters.buckets
        by_dtype: dict[torch.dtype, list[int]] = {}
        for number in (number for number in numbers if buckets[number].filled):
            if squares.is_cpu:
                own = self.shard(number).squares_on_cpu()
                squares.index_copy_(0, self._indices_of(number), own)
            else:
                by_dtype.setdefault(buckets[number].update_dtype, []).append(number)
        for alike in by_dtype.values():
            pieces = [piece for n in alike for piece in self.shard(n).flat_pieces.values()]
            # On a GPU float64 costs little here, while a look at the result would wait for it.
            own = norms.partial_norms(pieces, exact=True)
            squares.index_copy_(0, torch.cat(list(map(self._indices_of, alike))), own)

    def _indices_of(self, number: int) -> Tensor:
        bucket = self._parameters.buckets[number]
        if (key := (number, bucket.device)) not in self._indices:
            with torch.inference_mode(False):
                self._indices[key] = upload(list(bucket.filled), bucket.device, torch.int64)
        return self._indices[key]

    def done_reading(self, numbers: Iterable[int]) -> None:
        """Free the device's copies of these offloaded shards, which are unchanged."""
        if self._parameters.options.offload_gradients:
            for number in numbers:
                self._shards.pop(number, None)

    def norms_from(
        self, partial_norms: Tensor, indices: Sequence[int], order: float, has_ops_applied: bool
    ) -> Tensor:
        """Return these gradients' norms, given all gradients' partial norms over all ranks."""
        result = norms.root(select(partial_norms, indices), order)
        if not has_ops_applied:
            result = (result * self.scales(indices)).abs()
        if any(isinstance(ops, NoData) for ops in self.group_by_ops(indices)):
            # Their memory may hold anything, a NaN included.
            has_no_data = [isinstance(self.pending_ops[index], NoData) for index in indices]
            result = result.masked_fill(upload(has_no_data, result.device, torch.bool), 0)
        return result.clone() if has_ops_applied else result

    @torch.no_grad()
    def all_reduce_partial_norms(self, group: Group, order: float, with_ops: bool) -> Tensor:
        """Return every gradient's partial norm over all ranks. Collective."""
        own = self.zero_partial_norms()
        for number, bucket in enumerate(self._parameters.buckets):
            if not (bucket.filled and (number in self._shards or number in self._host.flats)):
                continue
            flat_pieces = [
                apply_ops_(piece.clone(), self.pending_ops[index]) if with_ops else piece
                for index, piece in self.shard(number).flat_pieces.items()
            ]
            partial_norms = norms.partial_norms(flat_pieces, order, order not in (1, math.inf))
            own.index_copy_(0, self._indices_of(number), partial_norms)
            self.done_reading([number])
        return norms.all_reduce_norms_(own, order, group)

    @property
    def _device(self) -> torch.device:
        return self._parameters.device or CPU


def select(values: Tensor, indices: Sequence[int]) -> Tensor:
    """Return `values[indices]`, which as written would wait for the device."""
    if len(indices) == 1:
        return values[indices[0] : indices[0] + 1]
    if list(indices) == list(range(len(values))):
        return values
    return values.index_select(0, upload(indices, values.device, torch.int64))
