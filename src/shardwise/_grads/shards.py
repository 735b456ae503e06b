"""This rank's shards of the averaged gradients, with a note of the edits to each gradient.

Between two meetings of the ranks only the notes change, and never the memory.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.sync import fingerprint
from shardwise._grads import edits, norms
from shardwise._grads.edits import ABSENT, Ops, PendingOps
from shardwise._params.buckets import Bucket
from shardwise._params.parameters import Parameters
from shardwise._utils.devices import CPU, upload, widest_float

# On a CPU, a call for each piece costs more than an extra pass over pieces smaller than this.
_SMALL_PIECE = 1 << 13
# In a smaller sum, squares that float32 has lost could matter.
_LEAST_EXACT_SQUARE = 1e-24


class Shard:
    """One bucket's unedited gradients. The memory stays from step to step."""

    @torch.inference_mode(False)
    def __init__(self, bucket: Bucket, old: "Shard | None") -> None:
        length = bucket.stop - bucket.start
        self.flat = torch.zeros(length, dtype=bucket.update_dtype, device=bucket.device)
        if old is not None:
            self.flat.copy_(old.flat)
        # Shaped like the bucket's `pieces`; and as flat runs, by index, unless they are empty.
        self.pieces = [slot.within(self.flat) for slot in bucket.owned]
        self.flat_pieces = {
            slot.index: slot.flatten(piece) if slot.whole else piece
            for slot, piece in zip(bucket.owned, self.pieces, strict=True)
            if piece.numel()
        }
        self.indices = upload(list(self.flat_pieces), bucket.device, torch.int64)
        self._starts = [int(piece.storage_offset()) for piece in self.flat_pieces.values()]

    def squares(self) -> Tensor:
        """Each run's sum of squares. None may overflow or underflow, as it may yet be scaled."""
        flat, flat_pieces = self.flat, list(self.flat_pieces.values())
        if flat.is_cpu:
            is_fine = flat.numel() < _SMALL_PIECE * len(flat_pieces)
            if is_fine and flat.dtype in (torch.float32, torch.float64):
                with np.errstate(all="ignore"):  # the gaps between runs hold zeros
                    sums = np.add.reduceat(np.square(flat.numpy()), self._starts)
                squares = torch.from_numpy(sums).double()
            else:
                squares = norms.partial_norms(flat_pieces)
            for place, value in enumerate(squares.tolist()):
                if (
                    not _LEAST_EXACT_SQUARE < value < math.inf
                    and flat_pieces[place].count_nonzero()
                ):
                    squares[place] = norms.partial_norms([flat_pieces[place]], exact=True)[0]
            return squares
        # On a GPU float64 costs little here, while a look at the result would wait for it.
        return norms.partial_norms(flat_pieces, exact=True)


class GradientShards:
    """A gradient is its raw piece on each rank, with its entry in `pending_ops` carried out."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self.pending_ops: list[PendingOps] = []
        # By order: each raw gradient's `norms.partial_norms` over all ranks, where known.
        self.partial_norms: dict[float, Tensor] = {}
        # The same with the edits made, for gradients that are clamped.
        self.clamped_partial_norms: dict[float, Tensor] = {}
        self._shards: dict[int, Shard] = {}

    def grow(self) -> None:
        self.pending_ops += [ABSENT] * (len(self._parameters.params) - len(self.pending_ops))
        self.forget_norms()

    def shard(self, number: int) -> Shard:
        bucket, shard = self._parameters.buckets[number], self._shards.get(number)
        kind = (bucket.update_dtype, bucket.device)
        if shard is None or (shard.flat.dtype, shard.flat.device) != kind:
            shard = self._shards[number] = Shard(bucket, shard)
        return shard

    # Notes.

    def group_by_ops(self, indices: Sequence[int] | None = None) -> dict[PendingOps, Sequence[int]]:
        """These gradients, or all, grouped. Nearly always there is one group."""
        pending_ops = (
            self.pending_ops
            if indices is None
            else list(map(self.pending_ops.__getitem__, indices))
        )
        indices = range(len(pending_ops)) if indices is None else indices
        if pending_ops and pending_ops.count(pending_ops[0]) == len(pending_ops):
            return {pending_ops[0]: indices}
        found: dict[PendingOps, list[int]] = {}
        for index, ops in zip(indices, pending_ops, strict=True):
            found.setdefault(ops, []).append(index)
        return dict(found)

    def has_data(self, indices: Sequence[int]) -> bool:
        return any(isinstance(ops, tuple) for ops in self.group_by_ops(indices))

    def mark(self, indices: Iterable[int], ops: PendingOps) -> None:
        """These gradients have changed."""
        pending_ops = self.pending_ops
        for index in indices:
            pending_ops[index] = ops
        self.clamped_partial_norms.clear()

    def edit(self, indices: Sequence[int], change: Callable[[Ops], PendingOps]) -> None:
        if len(set(indices)) < len(indices):  # one that is listed twice is edited twice
            for index in indices:
                self.edit([index], change)
            return
        for ops, members in self.group_by_ops(indices).items():
            self.mark(members, change(ops) if isinstance(ops, tuple) else ops)

    def fingerprint(self) -> int:
        """Equal on ranks whose notes are, as far as the host can tell."""
        outlines = {ops: edits.outline(ops) for ops in self.group_by_ops()}
        distinct = set(outlines.values())
        return fingerprint(
            distinct if len(distinct) == 1 else [outlines[n] for n in self.pending_ops]
        )

    def ops_on_host(self) -> list[PendingOps]:
        """Waits for the device, if it holds a factor."""
        read = {ops: edits.read_on_host(ops) for ops in self.group_by_ops()}
        return [read[ops] for ops in self.pending_ops]

    def has_device_factors(self) -> bool:
        return any(map(edits.device_factors, self.group_by_ops()))

    def scales(self, indices: Sequence[int] | None = None) -> float | Tensor:
        """The product of each gradient's factors, or the one product that they share."""
        indices = range(len(self.pending_ops)) if indices is None else indices
        distinct = {ops: code for code, ops in enumerate(self.group_by_ops(indices))}
        values = list(map(edits.scale_of, distinct))
        if len(values) == 1:
            return values[0]
        device = self._device
        wide = widest_float(device)
        on_host = upload([1.0 if torch.is_tensor(v) else v for v in values], device, wide).split(1)
        table = [v.to(wide) if isinstance(v, Tensor) else on_host[n] for n, v in enumerate(values)]
        return select(torch.cat(table), [distinct[self.pending_ops[index]] for index in indices])

    def scale_vector(self) -> Tensor:
        """`scales`, in a form that does not depend on how a rank came by them."""
        return torch.ones_like(self.zero_partial_norms()) * self.scales()

    # Memory.

    def apply_pending(self, number: int, leave: float = 1.0) -> None:
        """Rewrite a bucket's memory, so that the factor `leave` is the only edit left.

        Gradients that are zero or absent become zeros. The caller sees to `partial_norms`.
        """
        shard, groups = (
            self.shard(number),
            self.group_by_ops(self._parameters.buckets[number].indices),
        )
        left = edits.scaled((), leave)
        for ops, members in groups.items():
            if ops == left:
                continue
            due = edits.scaled(ops, 1 / leave) if isinstance(ops, tuple) else ops
            flat_pieces = (
                shard.flat_pieces[index] for index in members if index in shard.flat_pieces
            )
            for piece in flat_pieces if len(groups) > 1 else [shard.flat]:
                edits.apply_ops_(piece, due)
            for index in members if isinstance(ops, tuple) else ():
                self.pending_ops[index] = left

    def take_scale(self, indices: Sequence[int]) -> float:
        """If their only edit is one factor that the host knows, the caller now applies it."""
        ops, *others = self.group_by_ops(indices)
        scale = ops[0] if not others and isinstance(ops, tuple) and len(ops) == 1 else None
        # Fused kernels divide by its inverse, in float32.
        if not isinstance(scale, float) or not 1e-30 < scale < 1e30:
            return 1.0
        for index in indices:
            self.pending_ops[index] = ()
        return scale

    def scale_squares(self) -> None:
        """Before every bucket that has data is carried out. 2-norms then still need no meeting."""
        squares = self.partial_norms.get(2.0)
        self.forget_norms()
        if squares is not None and not any(map(edits.is_clamped, self.group_by_ops())):
            scales = self.scales()
            self.partial_norms[2.0] = squares.to(self._device) * scales * scales

    def raw_piece(self, index: int) -> Tensor:
        """This rank's piece, flat and unedited. Other ranks ask for it, from another thread."""
        return self._shards[self._parameters.bucket_of[index]].flat_pieces[index]

    @torch.no_grad()
    def overwrite(self, index: int, full: Tensor) -> None:
        self._parameters.place([index])
        if (slot := self._parameters.slots[index]).piece is not None:
            slot.within(self.shard(self._parameters.bucket_of[index]).flat).copy_(slot.cut(full))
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

    def measure(self, number: int, squares: Tensor) -> None:
        """Write this rank's part of a bucket's sums of squares."""
        if (shard := self.shard(number)).flat_pieces:
            squares.index_copy_(0, shard.indices, shard.squares())

    @torch.no_grad()
    def all_reduce_partial_norms(self, group: Group, order: float, edited: bool) -> Tensor:
        """Collective. Of the raw memory, or with the edits made."""
        own = self.zero_partial_norms()
        for shard in map(self.shard, self._shards):
            flat_pieces = [
                edits.apply_ops_(piece.clone(), self.pending_ops[index]) if edited else piece
                for index, piece in shard.flat_pieces.items()
            ]
            if flat_pieces:
                exact = order not in (1, math.inf)
                own.index_copy_(0, shard.indices, norms.partial_norms(flat_pieces, order, exact))
        return norms.all_reduce_norms_(own, order, group)

    @property
    def _device(self) -> torch.device:
        return self._parameters.device or CPU


def select(values: Tensor, indices: Sequence[int]) -> Tensor:
    """`values[indices]`, which as written would wait for the device."""
    if len(indices) == 1:
        return values[indices[0] : indices[0] + 1]
    return values.index_select(0, upload(indices, values.device, torch.int64))
