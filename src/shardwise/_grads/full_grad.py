"""Gradients at full size, for what has no fast path: reading them, writes, and assignments.

A loop that only clips and steps never comes here.
"""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.replicated import average_tensors_
from shardwise._comm.router import Router
from shardwise._comm.transport import FlatView
from shardwise._grads import norms
from shardwise._grads.calls import Operation
from shardwise._grads.shards import ABSENT, WRITTEN, GradientShards, apply_ops_
from shardwise._params.parameters import Parameters
from shardwise._unshard.server import Request
from shardwise._unshard.source import ShardSource
from shardwise._utils import torch_private
from shardwise._utils.devices import digest, on_device, widest_float
from shardwise._utils.messages import log

_WRITTEN_TOO_EARLY = (
    "A view of p.grad was written while part of that gradient had not been averaged, as inside "
    "backward or after no_sync. Write through p.grad itself, after backward, or use stage=1 under "
    "DistributedDataParallel."
)
# Below this, asking the one or two ranks that hold a gradient takes less time than negotiating.
NEGOTIATE_FROM_BYTES = 1 << 18
# Steps in a row that read every gradient in full, before it counts as the loop's habit.
_HABIT_STEPS = 3
CLIPPED_APART = (
    "The gradients that were assigned to p.grad differ between the ranks but have the same norm. "
    "If a clip of the script's own did that, each rank clipped by its own norm, not by that "
    "of the average. Use clip_grad_norm_ or optimizer.clip_grad_norm, which average first."
)


class Access(Enum):
    """What an operation does with a gradient. With SHARE, it may pass the memory on."""

    READ, SHARE, WRITE = range(3)


@dataclass
class _FullGrad:
    """A full copy of a gradient: an ordinary tensor, of which the grad tensor is an alias."""

    tensor: Tensor
    # Set while others may hold its memory. Writes through numpy or `.data` show in nothing else.
    digest: Tensor | None = None


class FullGrads:
    """The full copies that this rank has of one optimizer's gradients.

    Invariant: a full copy equals the shards with their pending ops applied, until something writes
    to it. The gradient is then marked WRITTEN, and the copy is its value. After the next sync point
    the ranks average their copies, and each keeps its slice. So a rank that only reads stays equal
    to one that does not.

    A copy is kept while it is written or viewed. Of those that were only read, the last is kept.
    """

    def __init__(self, shards: GradientShards, unreduced: Collection[int]) -> None:
        self._shards, self._unreduced = shards, unreduced
        self.kept: dict[int, _FullGrad] = {}

    @property
    def nbytes(self) -> int:
        return sum(full.tensor.nbytes for full in self.kept.values())

    def keep(self, index: int, tensor: Tensor) -> None:
        if self.kept:
            self.detect_writes([next(reversed(self.kept))])
        self.kept[index] = _FullGrad(tensor)

    def access(self, index: int, access: Access) -> Tensor:
        """Return a new alias of a full copy, so that whoever keeps it counts as a viewer."""
        full = self.kept[index]
        if access is Access.WRITE:
            self._shards.mark([index], WRITTEN)
        elif access is Access.SHARE and full.digest is None:
            full.digest = digest(full.tensor)
        return full.tensor.detach()

    def detect_writes(self, indices: Sequence[int] | None = None) -> None:
        """Detect writes through views, and free the copies that nobody views any more."""
        for index in self._among(indices):
            full = self.kept[index]
            is_viewed = torch_private.shares_memory(full.tensor)
            if (is_viewed or index not in self._unreduced) and self._has_changed(full):
                if index in self._unreduced:
                    raise RuntimeError(_WRITTEN_TOO_EARLY)
                self._shards.mark([index], WRITTEN)
                full.digest = digest(full.tensor)
            if not is_viewed:
                full.digest = None
                if self._shards.pending_ops[index] is not WRITTEN:
                    del self.kept[index]

    def apply(self, indices: Sequence[int], op: Callable[[list[Tensor]], object]) -> None:
        """Apply a fast path's op to these full copies, just before it is queued for the shards."""
        self.detect_writes(indices)
        # One that is listed twice gets the op twice.
        if copies := [self.kept[index] for index in indices if index in self.kept]:
            op([full.tensor for full in copies])
        for full in copies:
            if full.digest is not None:
                full.digest = digest(full.tensor)

    def written(self) -> list[int]:
        return [index for index in self.kept if self._shards.pending_ops[index] is WRITTEN]

    def reshard_writes(self, group_of: Callable[[int], Group]) -> None:
        """Average the written gradients, and keep this rank's slices. Collective.

        A sync point has shown that all ranks wrote the same gradients. Comparing the values would
        make the host wait, and equal values average to themselves.
        """
        written = sorted(self.written())
        for group in dict.fromkeys(map(group_of, written)):
            alike = [self.kept[index].tensor for index in written if group_of(index) is group]
            average_tensors_(group, alike, group.size)
        for index in written:
            full = self.kept[index]
            self._shards.overwrite(index, full.tensor)
            full.digest = None if full.digest is None else digest(full.tensor)
        self.detect_writes()

    @torch.no_grad()
    def refresh(self, indices: Sequence[int], read: Callable[[int], Tensor]) -> None:
        """Update the copies that the script views, after the shards of these have changed."""
        for index in self._among(indices):
            full = self.kept.pop(index)
            if torch_private.shares_memory(full.tensor):
                if self._has_changed(full):
                    raise RuntimeError(_WRITTEN_TOO_EARLY)
                full.digest = digest(full.tensor.copy_(read(index)))
                self.kept[index] = full

    def _among(self, indices: Sequence[int] | None) -> list[int]:
        return list(self.kept) if indices is None else sorted(self.kept.keys() & indices)

    @staticmethod
    def _has_changed(full: _FullGrad) -> bool:
        return full.digest is not None and not torch.equal(full.digest, digest(full.tensor))


class GradientReader:
    """Reads a full gradient from the ranks' shards, on any rank, whatever the others do.

    The ranks give their raw pieces, and the reader applies its own pending ops.
    """

    def __init__(
        self,
        parameters: Parameters,
        shards: GradientShards,
        source: ShardSource,
        router: Router,
        group: Group,
        exchanging: Callable[[Operation], AbstractContextManager[None]],
    ) -> None:
        self._parameters, self._shards, self._source = parameters, shards, source
        self._router, self._group, self._exchanging = router, group, exchanging
        # The gradients that this step has read; and how many steps in a row have read them all.
        self.read_in_step: set[int] = set()
        self.gathering_steps = 0

    @torch.inference_mode(False)
    @torch.no_grad()
    def read(self, index: int, all_present: bool = False) -> Tensor:
        """Return a gradient as a new tensor, in the dtype of the update.

        `all_present` says that all ranks are known to be making this read.
        """
        ops, slot = self._shards.pending_ops[index], self._parameters.slots.get(index)
        if slot is None or not isinstance(ops, tuple):
            dtype = self._parameters.update_dtype(index)
            return torch.zeros_like(self._parameters.local(index), dtype=dtype)
        self.read_in_step.add(index)
        bucket, nbytes = self._parameters.bucket(index), self._bytes_of([index])
        # After `model.to(...)` the transports follow only at the next sync point.
        may_gather = nbytes >= NEGOTIATE_FROM_BYTES and bucket.device == self._router.device
        if not all_present and (may_gather or not self._source.allows_remote_reads):
            all_present = self._source.all_ranks_read((index, bucket.update_dtype), nbytes)
        with on_device(bucket.device):
            return slot.unflatten(apply_ops_(self._raw(index, all_present), ops))

    def _raw(self, index: int, is_together: bool) -> Tensor:
        """Return a gradient's raw pieces as one flat tensor, by all-gather or by remote reads."""
        slot, bucket = self._parameters.slots[index], self._parameters.bucket(index)
        flat = torch.empty(slot.numel, dtype=bucket.update_dtype, device=bucket.device)
        if slot.piece is not None and slot.numel:
            own = self._shards.raw_piece(index)
            flat[slot.piece.start : slot.piece.stop].copy_(own, non_blocking=not flat.is_cpu)
        bounds = [min(max(bound - slot.offset, 0), slot.numel) for bound in bucket.bounds]
        router = bucket.router
        if is_together:
            with self._exchanging(Operation.FULL_GRAD):
                router.start_gather(FlatView.of([flat]), bounds)
                router.finish()
            return flat
        ranks = router.holders if slot.distribution is None else slot.distribution.replicas.ranks
        for holder, rank in zip(router.holders, ranks, strict=True):
            start, stop = bounds[router.positions[holder]], bounds[router.positions[holder] + 1]
            if start < stop and rank != self._group.rank:
                flat[start:stop] = self._source.read_from(rank, Request(index))
        return flat

    def partial_norms(
        self, indices: Sequence[int], order: float, with_ops: bool, all_present: bool
    ) -> Tensor:
        """Return every gradient's partial norm over all ranks, raw or with its pending ops applied.

        If all ranks ask, the result is kept. A rank that asks alone reads only `indices`, remotely.
        """
        shards = self._shards
        read = ("norms", order, with_ops and shards.fingerprint())
        if all_present or self._source.all_ranks_read(read, self._bytes_of(indices)):
            known = shards.clamped_partial_norms if with_ops else shards.partial_norms
            group = self._router.shard_group
            with self._exchanging(Operation.NORM):
                known[order] = shards.all_reduce_partial_norms(group, order, with_ops)
            return known[order]
        found = shards.zero_partial_norms()
        for index in indices:
            if isinstance(ops := shards.pending_ops[index], tuple) and self._bytes_of([index]):
                flat = apply_ops_(self._all_elements(index), ops if with_ops else ())
                found[index : index + 1] = norms.partial_norms([flat], order, order != math.inf)
        return found

    def _all_elements(self, index: int) -> Tensor:
        """Read a gradient's raw elements remotely. A DTensor's are global, but in no order."""
        if self._parameters.slots[index].distribution is None:
            return self._raw(index, False)
        others = (rank for rank in range(self._group.size) if rank != self._group.rank)
        pieces = [self._source.read_from(rank, Request(index)) for rank in others]
        pieces.append(self._shards.raw_piece(index))
        return torch.cat([piece.to(self._router.device) for piece in pieces])

    def _bytes_of(self, indices: Sequence[int]) -> int:
        return sum(self._parameters.params[index].nbytes for index in indices)

    def end_step(self) -> None:
        """Log the cost once, if the loop reads every gradient in full in every step."""
        if self.gathering_steps == _HABIT_STEPS:
            return
        read, self.read_in_step = self.read_in_step, set()
        present = (
            [i for i, ops in enumerate(self._shards.pending_ops) if ops is not ABSENT]
            if read
            else []
        )
        self.gathering_steps = self.gathering_steps + 1 if read and read.issuperset(present) else 0
        if self.gathering_steps == _HABIT_STEPS:
            log.info(
                "This loop makes every p.grad whole in every step. That gathers %.1f MiB more a "
                "step, and gradients that are written or viewed take as much memory as at stage 1. "
                "Norms, clipping, and scaling by a number cost neither.",
                self._bytes_of(present) / 2**20,
            )


@dataclass
class _Copied:
    """A tensor that the script assigned, as it was when it was copied."""

    tensor: Tensor
    writes: int
    # For part of a buffer, whose count of writes is that of all its parts.
    digest: Tensor | None


class AssignedGradients:
    """Watches the tensors that the script has assigned to `p.grad`, until they are cleared.

    Each was copied, as this rank's unreduced gradient. Two habits then go wrong where nothing else
    would see it: writing to the tensor after that, and clipping by each rank's own norm.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self.copies: dict[int, _Copied] = {}
        # Partial norms of orders 2 and 1, of those edited in place since the last step.
        self.partial_norms: Tensor | None = None

    def watch(self, index: int, grad: Tensor) -> None:
        if grad.layout != torch.strided or grad.is_inference() or not grad.numel():
            return
        tensor, writes = grad.detach(), torch_private.write_count(grad)
        is_part = tensor.untyped_storage().nbytes() > tensor.nbytes
        self.copies[index] = _Copied(tensor, writes, digest(tensor) if is_part else None)
        if writes:
            partial_norms = torch.cat([norms.partial_norms([tensor], order) for order in (2, 1)])
            self.partial_norms = (
                partial_norms if self.partial_norms is None else self.partial_norms + partial_norms
            )

    def require_unchanged(self) -> None:
        """Raise if the script has written to a tensor that it assigned and still holds."""
        for index, copied in list(self.copies.items()):
            if not torch_private.shares_memory(copied.tensor):
                del self.copies[index]
            elif (
                torch_private.write_count(copied.tensor) != copied.writes
                if copied.digest is None
                else not torch.equal(copied.digest, digest(copied.tensor))
            ):
                raise RuntimeError(
                    f"The script has written to the tensor that it assigned as the gradient of "
                    f"{self._parameters.label(index)}. At stage 2 that tensor was copied, and is "
                    "the gradient no longer. Assign it to p.grad again after each write, or pass "
                    "reduce_in_step=True, which leaves p.grad alone."
                )

    def were_clipped_apart(self, group: Group, device: torch.device) -> Tensor:
        """Return a flag on the device: do the ranks' gradients differ, but not their 2-norms?

        That is what a hand-written clip on each rank leaves. Collective.
        """
        own, self.partial_norms = self.partial_norms, None
        if own is None:
            own = torch.zeros(2, dtype=widest_float(device), device=device)
        highest, spread = group.highest_and_spread(own)
        rounding = max((torch.finfo(b.dtype).eps for b in self._parameters.buckets), default=0)
        is_same = spread <= max(2e-5, 2 * rounding) * highest
        return torch.logical_and(is_same[0], ~is_same[1])
