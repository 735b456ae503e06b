"""One optimizer's gradients at stage 2, as far as a rank handles them without the others."""

import sys
from collections.abc import Callable
from itertools import repeat
from operator import attrgetter, is_

import numpy as np
import torch
from torch import Tensor

from shardwise._buffers import Bucket, Buffers
from shardwise._gradients.handle import GradientHandle, Keeper, make_handle, refuse_outdated
from shardwise._gradients.ledger import ABSENT, STATUS, Indices, Ledger

_GRAD = attrgetter("grad")


def _references_of_an_unshared_object() -> int:
    """As `install` counts them. The number depends on the interpreter."""
    holder = [object()]
    held = holder[0]
    return sys.getrefcount(held)


_UNSHARED = _references_of_an_unshared_object()


class LocalGradients:
    """A parameter's gradient is its entry in the ledger plus the mean of the ranks' `pending`.

    The user clears a gradient by replacing `p.grad`, unseen. So each is compared with `handles`.
    """

    def __init__(self, buffers: Buffers, keeper: Callable[[], Keeper]) -> None:
        self.ledger = Ledger(buffers)
        self.pending: dict[int, Tensor] = {}
        self.sparse: set[int] = set()
        self.handles: list[GradientHandle | None] = []
        # After no_sync, other ranks may hold gradients that this one knows nothing of.
        self.is_unsettled = False
        # Making a handle costs more than all else in a hook, so one that nobody kept is reused.
        self._last_handles: list[GradientHandle | None] = []
        self._params, self._keeper = buffers.params, keeper
        self.parking: dict[int, Tensor] = {}
        if len(buffers.buckets) > 1 and any(param.dim() > 1 for param in self._params):
            self._make_parking(buffers.buckets[0])

    def grow(self) -> None:
        count = len(self._params) - len(self.handles)
        self.handles += [None] * count
        self._last_handles += [None] * count
        self.ledger.grow()

    def notice_changes(self) -> None:
        grads = list(map(_GRAD, self._params))
        if all(map(is_, grads, self.handles)):
            return
        if all(map(is_, grads, repeat(None))):  # as after zero_grad
            self.ledger.mark(slice(None), ABSENT)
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
            if not (grad.keeper is self._keeper() and grad.index == index and grad.is_current()):
                refuse_outdated()
            self._params[index].grad = self.handles[index]
            return
        if self.handles[index] is not None:
            self._forget([index])
        if copy or index in self.parking or grad.is_sparse or grad.requires_grad:
            self.add(index, grad, copy)
        else:
            self.pending[index] = grad
        self.install(index)

    def add(self, index: int, grad: Tensor, copy: bool) -> None:
        if grad.is_sparse:
            self.sparse.add(index)
            return
        if grad.requires_grad:
            grad = grad.detach()
        if index in self.pending:
            self.pending[index].add_(grad)
        elif (
            (space := self.parking.get(index)) is not None
            and space.dtype is grad.dtype
            and grad.is_cpu
        ):
            self.pending[index] = space.copy_(grad)
        else:
            self.pending[index] = (
                torch.empty_like(self._params[index]).copy_(grad) if copy else grad
            )

    def _make_parking(self, bucket: Bucket) -> None:
        """Lasting room for the small gradients that wait until the end of backward.

        Left where autograd put them, they would split up the heap's free blocks. Each large
        gradient would then need new pages, which costs both memory and time.
        """
        if (
            bucket.device.type == "cpu"
            and len(bucket.slots) > 1
            and all(len(slot.shape) < 2 for slot in bucket.slots)
        ):
            rooms = torch.empty_like(bucket.flat)
            self.parking = {
                slot.index: slot.unflatten(rooms[slot.offset : slot.offset + slot.numel])
                for slot in bucket.slots
            }

    def install(self, index: int) -> None:
        param, handle = self._params[index], self._last_handles[index]
        if handle is not None and sys.getrefcount(handle) <= _UNSHARED:
            try:
                param.grad = self.handles[index] = handle
                return
            except RuntimeError:  # the parameter has changed its dtype or device
                pass
        handle = self._last_handles[index] = make_handle(self._keeper(), index, param)
        param.grad = self.handles[index] = handle

    def _forget(self, indices: list[int]) -> None:
        self.ledger.mark(indices, ABSENT)
        for index in indices:
            self.pending.pop(index, None)
            self.handles[index] = None

    def show(self, indices: Indices) -> None:
        """Give these a handle, where only other ranks computed a gradient."""
        for index in indices.tolist():
            if self.handles[index] is None:
                self.install(index)

    def unsettle(self) -> None:
        """A stock clip lists the gradients before it reads any, so all that may exist must show."""
        self.is_unsettled = True
        self.show(np.flatnonzero([param.requires_grad for param in self._params]))

    def settle(self) -> None:
        """After a reduction. Withdraw the handles of gradients that no rank had."""
        if self.is_unsettled:
            self.is_unsettled = False
            for index in np.flatnonzero(self.ledger.edits[STATUS] == ABSENT).tolist():
                handle = self.handles[index]
                if handle is not None and self._params[index].grad is handle:
                    self._params[index].grad = None
                    self.handles[index] = self._last_handles[index] = None
                    handle.is_withdrawn = True

    def match_ledger(self) -> None:
        """After the ledger was copied from another rank."""
        absent = self.ledger.edits[STATUS] == ABSENT
        gone = [index for index in np.flatnonzero(absent).tolist() if index not in self.pending]
        for index in gone:
            self._params[index].grad = None
        self._forget(gone)
        self.show(np.flatnonzero(~absent))

    def pending_among(self, indices: Indices) -> list[Tensor]:
        if not self.pending:
            return []
        return [self.pending[index] for index in indices.tolist() if index in self.pending]

    def release(self) -> None:
        """Handles refer to their keeper, which would keep it alive."""
        self.clear()
        self._last_handles = [None] * len(self.handles)

    def clear(self) -> None:
        for param, handle in zip(self._params, self.handles, strict=False):
            if handle is not None and param.grad is handle:
                param.grad = None
        self._forget(list(range(len(self.handles))))
