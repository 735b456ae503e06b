"""One optimizer's gradients at stage 2, as far as a rank handles them without the others."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import attrgetter, is_

import torch
from torch import Tensor

from shardwise._grads.edits import ABSENT, Note
from shardwise._grads.handle import GradientHandle, Owner, make_handle, refuse_outdated
from shardwise._grads.shards import GradientShards
from shardwise._params import Parameters

_GRAD = attrgetter("grad")


class LocalGradients:
    """A gradient is what `shards` holds of it, plus the mean of the ranks' `pending` tensors.

    The user clears a gradient by replacing `p.grad`, unseen. So each is compared with `handles`.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._params = parameters.params
        # None on one rank, and once the optimizer is closed.
        self.owner: Owner | None = None
        self.shards = GradientShards(parameters)
        self.pending: dict[int, Tensor] = {}
        self.sparse: set[int] = set()
        self.handles: list[GradientHandle | None] = []
        self._spare_handles: dict[int, GradientHandle] = {}
        # After no_sync, other ranks may hold gradients that this one knows nothing of.
        self.may_be_unreduced = False
        self.reserved = _reserve_small_gradients(parameters)

    def grow(self) -> None:
        self.handles += [None] * (len(self._params) - len(self.handles))
        self.shards.grow()

    def notice_changes(self) -> None:
        grads = list(map(_GRAD, self._params))
        if all(map(is_, grads, self.handles)):
            return
        if all(map(is_, grads, repeat(None))):  # as after zero_grad
            self.shards.mark(range(len(grads)), ABSENT)
            self.pending.clear()
            self.handles[:] = grads
            return
        changed = [index for index, grad in enumerate(grads) if grad is not self.handles[index]]
        self._forget([index for index in changed if grads[index] is None])
        for index in changed:
            if (grad := grads[index]) is not None:
                # The user may still hold a tensor that they assigned.
                self.take(index, grad, copy=True)

    def take(self, index: int, grad: Tensor, copy: bool = False) -> None:
        """`p.grad` is not the handle: the gradient starts again, from this rank's `grad`."""
        if type(grad) is GradientHandle:
            if grad.owner is not self.owner or grad.param_index != index:
                refuse_outdated()
            grad.require_current()
            self._params[index].grad = self.handles[index]
            return
        if self.handles[index] is not None:
            self._forget([index])
        self.add(index, grad, copy)
        self._install(index)

    def add(self, index: int, grad: Tensor, copy: bool) -> None:
        if grad.is_sparse:
            self.sparse.add(index)
            return
        if grad.requires_grad:
            grad = grad.detach()
        if index in self.pending:
            self.pending[index].add_(grad)
        elif index in self.reserved and grad.is_cpu and grad.dtype is self.reserved[index].dtype:
            self.pending[index] = self.reserved[index].copy_(grad)
        elif copy:
            self.pending[index] = torch.empty_like(self._params[index]).copy_(grad)
        else:
            self.pending[index] = grad

    def make_room(self, parameters: Parameters) -> None:
        """As backward begins. Made one by one during it, these too would split up the heap."""
        spare = self._spare_handles
        spare.update({i: self._new_handle(i) for i in parameters.slots if i not in spare})
        for number in range(len(parameters.buckets)):
            self.shards.shard(number)

    def _new_handle(self, index: int) -> GradientHandle:
        param = self._params[index]
        assert self.owner is not None
        return make_handle(self.owner, index, param.shape, param.dtype, param.device)

    def _install(self, index: int) -> None:
        """A new handle each time, so that one which the user kept is known to be out of date."""
        param, handle = self._params[index], self._spare_handles.pop(index, None)
        try:
            param.grad = self.handles[index] = self._new_handle(index) if handle is None else handle
        except RuntimeError:  # the parameter has changed its dtype or device since
            param.grad = self.handles[index] = self._new_handle(index)

    def _forget(self, indices: Sequence[int]) -> None:
        self.shards.mark(indices, ABSENT)
        for index in indices:
            self.pending.pop(index, None)
            self.handles[index] = None

    def show(self, indices: Iterable[int]) -> None:
        """Give these a handle, where only other ranks computed a gradient."""
        for index in [index for index in indices if self.handles[index] is None]:
            self._install(index)

    def show_all_that_may_exist(self) -> None:
        """After no_sync. A stock clip lists the gradients before it reads, and so reduces, any."""
        self.may_be_unreduced = True
        self.show(index for index, param in enumerate(self._params) if param.requires_grad)

    def withdraw_absent(self) -> None:
        """After a reduction, take back the handles of gradients that no rank had."""
        if not self.may_be_unreduced:
            return
        self.may_be_unreduced = False
        for index in self.shards.by_note().get(ABSENT, ()):
            handle = self.handles[index]
            if handle is not None and self._params[index].grad is handle:
                self._params[index].grad = self.handles[index] = None
                handle.is_withdrawn = True

    def copy_notes(self, notes: Sequence[Note], with_handles: bool) -> None:
        """Take another rank's notes for this rank's own."""
        for index, note in enumerate(notes):
            if note != self.shards.notes[index]:
                self.shards.mark([index], note)
            if with_handles and note is not ABSENT:
                self.show([index])
            elif with_handles and index not in self.pending:
                self._params[index].grad = self.handles[index] = None

    def pending_among(self, indices: Sequence[int]) -> list[Tensor]:
        return [self.pending[i] for i in indices if i in self.pending] if self.pending else []

    def clear(self) -> None:
        for param, handle in zip(self._params, self.handles, strict=False):
            if handle is not None and param.grad is handle:
                param.grad = None
        self._forget(range(len(self.handles)))
        self._spare_handles.clear()


def _reserve_small_gradients(parameters: Parameters) -> dict[int, Tensor]:
    """Lasting room on a CPU for the gradients of biases and norms, which wait through backward.

    Left where autograd put them, they would split up the heap's free blocks. Each large gradient
    would then need new pages, which costs both memory and time.
    """
    if len(parameters.buckets) < 2 or all(param.dim() < 2 for param in parameters.params):
        return {}
    bucket = parameters.buckets[0]
    is_of_vectors = len(bucket.slots) > 1 and all(len(slot.shape) < 2 for slot in bucket.slots)
    if bucket.device.type != "cpu" or not is_of_vectors:
        return {}
    room = bucket.weights.empty(0, bucket.layout.numel)
    return {s.index: s.unflatten(room[s.offset : s.offset + s.numel]) for s in bucket.slots}
