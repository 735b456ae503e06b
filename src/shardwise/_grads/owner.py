"""What happens at stage 2 when autograd finishes a gradient, or a script uses `p.grad`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from shardwise._grads import edits, norms
from shardwise._grads.calls import Operation
from shardwise._grads.coordinator import Coordinator
from shardwise._grads.edits import ZERO, DeviceFactor, Empty
from shardwise._grads.member import Member
from shardwise._grads.shards import select
from shardwise._utils import torch_private, upload


class HandleOwner:
    """Serves one optimizer's hooks and handles. Edits are only noted, and norms stay on device."""

    def __init__(self, member: Member, coordinator: Coordinator) -> None:
        self._member, self._coordinator = member, coordinator
        self._local, self._shards = member.local, member.local.shards
        self.handles = member.local.handles

    def on_gradient(self, index: int, param: Tensor) -> None:
        """The backward hook: put a handle in `p.grad`, and send each bucket that is now full."""
        member, coordinator = self._member, self._coordinator
        if not member.choice.is_decided:
            member.choice.decide()
        if member.choice.stage == 1:
            member.unwatch()
            return
        grad = param.grad
        if grad is None or member.closed_because:
            return
        with coordinator.lock:
            backward = coordinator.backward
            if backward is not None and backward.end() is None:
                backward = coordinator.running_backward()
            is_new = grad is not member.local.handles[index]
            if backward is None and member.is_syncing:
                if is_new and type(grad) is Tensor:
                    param.grad = None  # so the meeting finds all cleared, which it notes at once
                backward = coordinator.begin_backward(member)
            if is_new:
                member.local.take(index, grad)
            reduction = backward.reduction if backward and member.is_syncing else None
            if backward and reduction and reduction.arrive(member.serial, index):
                with coordinator.exchanging(Operation.BACKWARD):
                    reduction.launch_ready(backward.patience)

    @contextmanager
    def syncing(self, enabled: bool) -> Iterator[None]:
        before, self._member.is_syncing = self._member.is_syncing, enabled
        try:
            yield
        finally:
            self._member.is_syncing = before

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self._coordinator.running_backward()
        with self.syncing(False):
            yield
        if self._member.has_handles:
            self._member.refresh()
            self._local.show_all_that_may_exist()

    def reduce_pending(self, indices: Sequence[int] | None = None) -> None:
        """If this rank holds any of these unreduced. The others join in at their next meeting."""
        self._coordinator.require_idle("reading or clamping a gradient")
        local = self._local
        held = local.pending or local.sparse if indices is None else local.pending_among(indices)
        if held or local.may_be_unreduced:
            with self.syncing(True):
                self._coordinator.reduce_now(self._member)

    def snapshot(self, index: int) -> object:
        return self._shards.copies.setdefault(index, object())

    def norm_dtype(self, index: int) -> torch.dtype:
        return self._member.parameters.update_dtype(index)

    def accumulate(self, index: int, gradient: Tensor) -> None:
        with self._coordinator.lock:
            self._coordinator.running_backward()
            self._shards.copies.pop(index, None)
            # Autograd may have given the same memory to another parameter.
            self._local.add(index, gradient, copy=True)

    def multiply(self, indices: Sequence[int], factor: float | Tensor) -> None:
        self._coordinator.require_idle("scaling a gradient")
        noted: edits.Factor
        if isinstance(factor, Tensor) and not factor.is_cpu:
            # A copy, since the script may refill its tensor before the step.
            factor = factor.detach().to(self._member.parameters.real_dtype, copy=True).reshape(())
            noted = DeviceFactor(factor)
        else:
            noted = factor = float(factor)
        self._shards.edit(indices, lambda before: edits.scaled(before, noted))
        if pending := self._local.pending_among(indices):
            torch_private.foreach_mul_(pending, factor)

    def unscale(self, indices: Sequence[int], found_inf: Tensor, factor: Tensor) -> None:
        found_inf.masked_fill_(~self.norms(indices, 2.0).isfinite().all(), 1)
        self.multiply(indices, factor)

    def zero(self, indices: Sequence[int]) -> None:
        self._coordinator.require_idle("zeroing a gradient")
        self._shards.edit(indices, lambda before: ZERO)
        if pending := self._local.pending_among(indices):
            torch_private.foreach_zero_(pending)

    def clamp(self, indices: Sequence[int], low: float, high: float) -> None:
        self.reduce_pending(indices)
        self._shards.edit(indices, lambda before: edits.clamped(before, low, high))

    def norms(self, indices: Sequence[int], order: float) -> Tensor:
        self.reduce_pending(indices)
        shards = self._shards
        if not shards.has_data(indices):
            return shards.blank_powers().new_zeros(len(indices))
        is_clamped = any(map(edits.is_clamped, shards.by_note(indices)))
        known = shards.edited_powers if is_clamped else shards.powers
        if order not in known:
            known[order] = self._coordinator.exchange_powers(self._member, order, is_clamped)
        result = norms.root(select(known[order], indices), order)
        if not is_clamped:
            result = (result * shards.scales(indices)).abs()
        if any(isinstance(note, Empty) for note in shards.by_note(indices)):
            # Their memory may hold anything, a NaN included.
            is_empty = [isinstance(shards.notes[index], Empty) for index in indices]
            result = result.masked_fill(upload(is_empty, result.device, torch.bool), 0)
        return result.clone() if is_clamped else result
