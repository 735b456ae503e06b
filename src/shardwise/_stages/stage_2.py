"""Stage 2: gradients are averaged into the ledger, during backward or else in `step`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from shardwise._gradients import norms
from shardwise._gradients.ledger import ABSENT, DATA, STATUS, Indices
from shardwise._gradients.roll_call import Operation
from shardwise._gradients.sharded import ShardedGradients
from shardwise._stages.base import Attached, Gradients


class Stage2(Gradients):
    def __init__(self, sharded: ShardedGradients) -> None:
        super().__init__(sharded.parameters)
        self._sharded, self._ledger = sharded, sharded.local.ledger

    def _members(self) -> Indices:
        members = [index for members in self.parameters.membership for index in members]
        return np.array(members, dtype=np.intp)

    def reduce(self, factor: float) -> None:
        self._sharded.flush()
        if factor != 1:
            self._sharded.refresh()
            self._sharded.multiply(self._members(), factor)

    def clip(self, max_norm: float, order: float) -> Tensor:
        norm = self._norm(order)
        self._sharded.multiply(self._members(), norms.clip_factor(max_norm, norm))
        return self._as_tensor(norm)

    def _norm(self, order: float) -> float:
        self._sharded.call(Operation.CLIP)
        return norms.total_norm(self._sharded.norms(self._members(), order), order)

    def _as_tensor(self, norm: float) -> Tensor:
        is_double = any(bucket.dtype == torch.float64 for bucket in self.buffers.buckets)
        exact = torch.full((), norm, dtype=torch.float64, device=self._sharded.route.device)
        return exact if is_double else exact.float()

    def full_grad(self, index: int) -> Tensor | None:
        self._sharded.call(Operation.FULL_GRAD, index)
        with self._sharded.coordinator.exchanging(Operation.FULL_GRAD):
            return self.gather(index)

    def gather(self, index: int) -> Tensor | None:
        if self._ledger.edits[STATUS, index] == ABSENT:
            return None
        slot, bucket = (
            self.buffers.slots[index],
            self.buffers.buckets[self.buffers.bucket_of[index]],
        )
        flat = torch.empty(slot.numel, dtype=bucket.update_dtype, device=bucket.device)
        if slot.piece is not None:
            own = self._ledger.edited_piece(index)
            flat[slot.piece.start : slot.piece.stop] = slot.flatten(own) if slot.whole else own
        bounds = [min(max(bound - slot.offset, 0), slot.numel) for bound in bucket.layout.bounds]
        self._sharded.route.all_gather([(flat, bounds)])
        return slot.unflatten(flat)

    def set_full_grad(self, index: int, value: Tensor) -> None:
        self._sharded.call(Operation.SET_GRAD, index)
        self.parameters.place([index])
        slot, shard = self.buffers.slots[index], self._ledger.shard(self.buffers.bucket_of[index])
        if slot.piece is not None:
            slot.within(shard.flat).copy_(slot.cut(value.detach()))
        self._ledger.mark([index], DATA)
        self._ledger.unmeasured[index] = True
        self._sharded.forget_norms()
        self._sharded.local.show(np.array([index]))

    def expose(self) -> None:
        self._sharded.call(Operation.EXPOSE)
        self.attach_for_editing()

    def attach_for_editing(self) -> None:
        self._attach(leave_scale=False)
        self._ledger.unmeasured[:] = True

    def before_step(self) -> int:
        return 0

    @contextmanager
    def attached(self, source: int | None) -> Iterator[Attached]:
        yield self._attach()

    def _attach(self, leave_scale: bool = True) -> Attached:
        members = self._members()
        present = members[self._ledger.edits[STATUS, members] != ABSENT]
        # Joined pieces are stepped on a copy of their gradients, which must not be scaled alone.
        leave_scale &= not self.parameters.local.joins_pieces
        scale = self._ledger.common_scale(present) if leave_scale else 1.0
        is_settled = self._ledger.has_only(scale, present)
        wanted = set(present.tolist())
        self._sharded.follow_device()
        self._sharded.forget_norms()
        for number in {self.buffers.bucket_of[index] for index in wanted}:
            if not is_settled:
                self._ledger.settle(number, scale)
            bucket, pieces = self.buffers.buckets[number], self._ledger.shard(number).pieces
            for slot, weight, piece in zip(bucket.owned, bucket.weights, pieces, strict=True):
                if slot.index in wanted:
                    weight.grad = piece
        self._ledger.note_scales_applied(present)
        return Attached(present.tolist(), scale)


class Stage2InStep(Stage2):
    """`p.grad` stays an ordinary local tensor. The ledger is filled for one step, or one call."""

    _is_reduced = False

    def _fill(self) -> None:
        sharded = self._sharded
        sharded.refresh()
        sharded.local.clear()
        sharded.local.pending.update((i, grad.detach()) for i, grad in self.ordinary().items())
        sharded.coordinator.reduce_now(sharded.serial)
        self._is_reduced = True

    def forget(self) -> None:
        if self._is_reduced:
            self._is_reduced = False
            self._sharded.local.clear()

    @contextmanager
    def _filled(self) -> Iterator[None]:
        if self._is_reduced:
            yield
            return
        self._fill()
        try:
            yield
        finally:
            self.forget()

    def reduce(self, factor: float) -> None:
        self._fill()
        super().reduce(factor)

    def clip(self, max_norm: float, order: float) -> Tensor:
        if self._is_reduced:
            return super().clip(max_norm, order)
        with self._filled():
            norm = self._norm(order)
        for grad in self.ordinary().values() if max_norm != math.inf else ():
            grad.mul_(norms.clip_factor(max_norm, norm))
        return self._as_tensor(norm)

    def full_grad(self, index: int) -> Tensor | None:
        with self._filled():
            return super().full_grad(index)

    def set_full_grad(self, index: int, value: Tensor) -> None:
        self.set_ordinary(index, value)

    def before_step(self) -> int:
        if not self._is_reduced:
            self._fill()
        return 0

    @contextmanager
    def attached(self, source: int | None) -> Iterator[Attached]:
        yield self._attach()
        self._is_reduced = False
        self._sharded.local.clear()

    def average_in_place(self) -> None:
        """Collective. Make each `p.grad` the average, as DDP would, a bucket at a time."""
        with self._filled(), self._sharded.coordinator.exchanging(Operation.FULL_GRAD):
            for number, bucket in enumerate(self.buffers.buckets):
                statuses = self._ledger.edits[STATUS]
                if present := [slot for slot in bucket.slots if statuses[slot.index] != ABSENT]:
                    self._ledger.settle(number)
                    flat = torch.empty_like(bucket.flat)
                    flat[bucket.own] = self._ledger.shard(number).flat
                    self._sharded.route.all_gather([(flat, bucket.layout.bounds)])
                    for slot in present:
                        average = slot.unflatten(flat[slot.offset : slot.offset + slot.numel])
                        if slot.param.grad is None:
                            self.set_ordinary(slot.index, average)
                        else:
                            slot.param.grad.copy_(average)
