"""One optimizer's gradients at stage 2, as far as a rank handles them without the others."""

import sys
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from shardwise._grads import stock_hooks
from shardwise._grads.assigned import AssignedGradients
from shardwise._grads.edits import ABSENT, PendingOps
from shardwise._grads.full_grad import Access, FullGrads
from shardwise._grads.grad_tensor import GradTensor, ReducerLike, is_as_new, make_grad_tensor
from shardwise._grads.shards import GradientShards
from shardwise._params.parameters import Parameters
from shardwise._unshard.source import ReadError
from shardwise._utils import torch_private
from shardwise._utils.strides import is_dense

_GRAD = attrgetter("grad")


class LocalGradients:
    """A gradient is what `shards` or `full_grads` holds of it, plus the mean of the ranks' `unreduced`.

    The user clears a gradient by replacing `p.grad`, unseen. So each is compared with `grad_tensors`.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._params, self._ignored = parameters.params, parameters.ignored
        # None on one rank, and once the optimizer is closed.
        self.owner: ReducerLike | None = None
        self.shards = GradientShards(parameters)
        self.unreduced: dict[int, Tensor] = {}
        self.full_grads = FullGrads(self.shards, self.unreduced)
        self.assigned = AssignedGradients(parameters)
        self.sparse: set[int] = set()
        self.grad_tensors: list[GradTensor | None] = []
        self._spare_handles: dict[int, GradTensor] = {}
        # Of the present handles, by index. An alias outlasts its gradient, as any view does.
        self._aliases: dict[int, list[weakref.ref[GradTensor]]] = {}
        # After no_sync, other ranks may hold gradients that this one knows nothing of.
        self.may_be_unreduced = False
        self.reserved = _reserve_small_gradients(parameters)

    def grow(self) -> None:
        self.grad_tensors += [None] * (len(self._params) - len(self.grad_tensors))
        self.shards.grow()

    def grads(self) -> list[Any]:
        """Each `p.grad` that is ours to average."""
        grads = list(map(_GRAD, self._params))
        for index in self._ignored:
            grads[index] = None
        return grads

    def notice_changes(self) -> None:
        grads = self.grads()
        if all(map(is_, grads, self.grad_tensors)):
            pass
        elif all(map(is_, grads, repeat(None))):  # as after zero_grad
            self._hand_over(sorted({*self._aliases, *self.full_grads.kept}))
            self.assigned.forget(range(len(grads)))
            self.shards.mark(range(len(grads)), ABSENT)
            self.unreduced.clear()
            self._retire_handles()
        else:
            changed = [
                index for index, grad in enumerate(grads) if grad is not self.grad_tensors[index]
            ]
            # First, since one may be the handle of another, which is about to be forgotten.
            given = {i: self._ordinary(i, grads[i]) for i in changed if grads[i] is not None}
            self.forget([index for index in changed if index not in given])
            for index, grad in given.items():
                self.take(index, grad, is_assigned=True)
        if self.full_grads.kept:
            self.full_grads.detect_writes()
        self.assigned.require_unchanged()

    def _retire_handles(self) -> None:
        """One that the script has kept must stay out of date. Any other can serve again."""
        retired: list[Any] = [*self.grad_tensors, object()]
        self.grad_tensors[:] = repeat(None, len(self.grad_tensors))
        *counts, unheld = map(sys.getrefcount, retired)
        for index, (handle, param, count) in enumerate(
            zip(retired, self._params, counts, strict=False)
        ):
            if count == unheld and is_as_new(handle, param):
                self._spare_handles[index] = handle

    def _ordinary(self, index: int, grad: Tensor) -> Tensor:
        """Unless it is an alias of that parameter's own handle."""
        if type(grad) is not GradTensor:
            return grad
        is_own = grad.reducer is self.owner and grad.param_index == index and grad.is_current
        if not is_own and grad.is_current and not grad.reducer.is_reduced(grad.param_index):
            raise RuntimeError(
                "A parameter was given another's p.grad before that had been averaged, as after "
                "no_sync. Assign a copy: p.grad.clone()."
            )
        return grad if is_own else grad.full(Access.READ).clone()

    def take(self, index: int, grad: Tensor, is_assigned: bool = False) -> None:
        """`p.grad` is not the handle: the gradient starts again, from this rank's `grad`.

        The script may still hold one that `is_assigned`.
        """
        if is_assigned:
            stock_hooks.require_clips_seen()
        if type(grad) is GradTensor:
            grad = self._ordinary(index, grad)
        if type(grad) is GradTensor:
            self._params[index].grad = self.grad_tensors[index]
            return
        if self.grad_tensors[index] is not None:
            self.forget([index])
        if is_assigned and torch_private.is_in_backward() and _can_be_whole(grad):
            # Autograd would add to it in place, so it stays the gradient's memory.
            self._spare_handles[index] = self._new_handle(index, like=grad)
            self.full_grads.keep(index, grad.detach())
            self.full_grads.access(index, Access.SHARE)
        elif is_assigned:
            self.assigned.watch(index, grad)
        self.add(index, grad, copy=is_assigned)
        self._install(index)

    def on_alias(self, alias: GradTensor) -> None:
        known = self._aliases.get(alias.param_index, ())
        live = [each for each in known if each() is not None]
        self._aliases[alias.param_index] = [*live, weakref.ref(alias)]

    def part_from_aliases(self, index: int) -> None:
        """The gradient is about to be cleared or replaced. They keep the value that it has now."""
        aliases = [alias for each in self._aliases.get(index, ()) if (alias := each()) is not None]
        if aliases and self.owner is not None and self.owner.is_reduced(index):
            with suppress(ReadError):  # to use one then raises, and the script may never do so
                for alias in (each for each in aliases if each.is_current):
                    alias.value = self.owner.full(index, Access.READ)
        self._aliases.pop(index, None)

    def _hand_over(self, indices: Iterable[int]) -> None:
        """These are being cleared. What is whole goes to the handle, and is freed with it."""
        for index in indices:
            self.part_from_aliases(index)
            full, handle = self.full_grads.kept.pop(index, None), self.grad_tensors[index]
            if full is not None and handle is not None and index not in self.unreduced:
                handle.value = full.tensor

    def add(self, index: int, grad: Tensor, copy: bool) -> None:
        if grad.is_sparse:
            self.sparse.add(index)
            return
        if grad.requires_grad:
            grad = grad.detach()
        if index in self.unreduced:
            self.unreduced[index].add_(grad)
        elif index in self.reserved and grad.is_cpu and grad.dtype is self.reserved[index].dtype:
            self.unreduced[index] = self.reserved[index].copy_(grad)
        elif copy:
            self.unreduced[index] = torch.empty_like(self._params[index]).copy_(grad)
        else:
            self.unreduced[index] = grad

    def make_room(self, parameters: Parameters) -> None:
        """As backward begins. Made one by one during it, these too would split up the heap."""
        spare = self._spare_handles
        lacking = parameters.slots.keys() - spare.keys() - self._ignored
        spare.update({index: self._new_handle(index) for index in lacking})
        for number in parameters.sharded_among(range(len(parameters.buckets))):
            self.shards.shard(number)

    def _new_handle(self, index: int, like: Tensor | None = None) -> GradTensor:
        assert self.owner is not None
        return make_grad_tensor(self.owner, index, self._params[index] if like is None else like)

    def _install(self, index: int) -> None:
        """Never a handle that the script has kept, which is so known to be out of date."""
        param, handle = self._params[index], self._spare_handles.pop(index, None)
        try:
            param.grad = self.grad_tensors[index] = (
                self._new_handle(index) if handle is None else handle
            )
        except RuntimeError:  # the parameter has changed its dtype or device since
            param.grad = self.grad_tensors[index] = self._new_handle(index)

    def forget(self, indices: Sequence[int]) -> None:
        self._hand_over(indices if self._aliases or self.full_grads.kept else ())
        self.assigned.forget(indices)
        self.shards.mark(indices, ABSENT)
        for index in indices:
            self.unreduced.pop(index, None)
            self.grad_tensors[index] = None

    def show(self, indices: Iterable[int]) -> None:
        """Give these a handle, where only other ranks computed a gradient."""
        for index in [index for index in indices if self.grad_tensors[index] is None]:
            self._install(index)

    def show_all_that_may_exist(self) -> None:
        """After no_sync. A stock clip lists the gradients before it reads, and so reduces, any."""
        self.may_be_unreduced = True
        trainable = (index for index, param in enumerate(self._params) if param.requires_grad)
        self.show(index for index in trainable if index not in self._ignored)

    def withdraw_absent(self) -> None:
        """After a reduction, take back the handles of gradients that no rank had."""
        if not self.may_be_unreduced:
            return
        self.may_be_unreduced = False
        for index in self.shards.group_by_ops().get(ABSENT, ()):
            handle = self.grad_tensors[index]
            if handle is not None and self._params[index].grad is handle:
                self._params[index].grad = self.grad_tensors[index] = None
                handle.is_withdrawn = True

    def copy_pending_ops(self, pending_ops: Sequence[PendingOps], with_handles: bool) -> None:
        """Take another rank's notes for this rank's own."""
        for index, ops in enumerate(pending_ops):
            if ops != self.shards.pending_ops[index]:
                self.shards.mark([index], ops)
                self.full_grads.kept.pop(index, None)
            if with_handles and ops is not ABSENT:
                self.show([index])
            elif with_handles and index not in self.unreduced and index not in self._ignored:
                self._params[index].grad = self.grad_tensors[index] = None

    def pending_among(self, indices: Sequence[int]) -> list[Tensor]:
        return [self.unreduced[i] for i in indices if i in self.unreduced] if self.unreduced else []

    def clear(self) -> None:
        for param, handle in zip(self._params, self.grad_tensors, strict=False):
            if handle is not None and param.grad is handle:
                param.grad = None
        self._aliases.clear()  # their values are not worth asking other ranks for
        self.forget(range(len(self.grad_tensors)))
        self._spare_handles.clear()


def _can_be_whole(grad: Tensor) -> bool:
    return grad.layout == torch.strided and is_dense(grad) and not grad.is_inference()


def _reserve_small_gradients(parameters: Parameters) -> dict[int, Tensor]:
    """Lasting room on a CPU for the gradients of biases and norms, which wait through backward.

    Left where autograd put them, they would split up the heap's free blocks. Each large gradient
    would then need new pages, which costs both memory and time. A model of a few buckets frees
    too little during backward for that to matter.
    """
    if len(parameters.buckets) < 5 or all(param.dim() < 2 for param in parameters.params):
        return {}
    bucket = parameters.buckets[0]
    is_of_vectors = len(bucket.slots) > 1 and all(len(slot.shape) < 2 for slot in bucket.slots)
    if bucket.device.type != "cpu" or not is_of_vectors or bucket.shard is not None:
        return {}
    room = bucket.empty()
    return {s.index: s.unflatten(room[s.offset : s.offset + s.numel]) for s in bucket.slots}
