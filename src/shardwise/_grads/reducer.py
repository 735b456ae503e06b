"""What happens at stage 2 when autograd finishes a gradient, or a script uses `p.grad`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import is_

import torch
from torch import Tensor

from shardwise._grads import edits, fast_paths, norms, stock_hooks
from shardwise._grads.calls import WITHOUT_BACKWARD, Call, Operation
from shardwise._grads.coordinator import Coordinator
from shardwise._grads.edits import WRITTEN, ZERO, DeviceFactor, NoData
from shardwise._grads.full_grad import Access
from shardwise._grads.grad_tensor import GradTensor, empty_like, forbid_differentiation
from shardwise._grads.member import Reducer
from shardwise._grads.reader import GradientReader
from shardwise._grads.shards import select
from shardwise._utils import torch_private
from shardwise._utils.devices import upload


class HandleOwner:
    """Serves one optimizer's hooks and handles. Edits are only noted, and norms stay on device."""

    def __init__(self, reducer: Reducer, coordinator: Coordinator) -> None:
        self._reducer, self._coordinator = reducer, coordinator
        self._local, self._shards = reducer.local, reducer.local.shards
        self._full_grads, self.reader = (
            reducer.local.full_grads,
            GradientReader(reducer, coordinator),
        )
        self.grad_tensors = reducer.local.grad_tensors

    def on_gradient(self, index: int, param: Tensor) -> None:
        """The backward hook: put a handle in `p.grad`, and send each bucket that is now full.

        Every parameter needs it: a pass may reach only that one, and must still begin a reduction.
        """
        reducer, coordinator = self._reducer, self._coordinator
        if not reducer.choice.is_decided:
            reducer.choice.decide()
        if reducer.choice.stage == 1:
            reducer.unwatch()
            return
        grad = param.grad
        if grad is None or reducer.closed_because:
            return
        with coordinator.lock:
            backward = coordinator.backward
            if backward is not None and backward.end() is None:
                backward = coordinator.running_backward()
            if type(grad) is GradTensor and grad.addend is not None:
                grad.reducer.accumulate(grad.param_index, grad.addend)
                param.grad = grad = grad.origin
            assert grad is not None
            is_new = grad is not reducer.local.grad_tensors[index]
            is_assigned = False
            if backward is None and is_new and type(grad) is Tensor:
                # So the meeting finds all cleared, which it notes at once. It also finds what the
                # script assigned, but too late for this hook: autograd has added to that in place.
                param.grad, grad = None, grad.detach()
                is_added_to = torch_private.write_count(grad) > 0 and not grad.is_sparse
                is_assigned = is_added_to and torch_private.shares_memory(grad)
            if backward is None and reducer.is_syncing:
                backward = coordinator.begin_backward(reducer)
            if is_new:
                reducer.local.take(index, grad, is_assigned)
            if torch.is_grad_enabled():  # create_graph=True
                forbid_differentiation(param.grad, param)
            reduction = backward.reduction if backward and reducer.is_syncing else None
            if backward and reduction and reduction.mark_ready(reducer.optimizer_id, index):
                with coordinator.exchanging(Operation.BACKWARD):
                    reduction.launch_ready(backward.timeout)

    def on_other_gradient(self, param: Tensor) -> None:
        """The backward hook of the rest of the model. The reduction averages those at its end."""
        reducer, coordinator = self._reducer, self._coordinator
        if reducer.choice.decide() == 1:
            reducer.unwatch()
            return
        stock_hooks.watch_plain_optimizers(self)
        with coordinator.lock:
            if reducer.is_syncing and coordinator.running_backward() is None:
                coordinator.begin_backward(reducer)

    def before_clip(self, params: Collection[int]) -> None:
        """Average what a stock clip would otherwise take for the average."""
        reducer, local, coordinator = self._reducer, self._local, self._coordinator
        holds_any = any(key in params for key in reducer.parameters.index_of)
        has_others = any(id(param) in params for param in reducer.replica.unaveraged().values())
        if (
            not (holds_any or has_others)
            or reducer.choice.decide() == 1
            or not reducer.has_grad_tensors
        ):
            return
        coordinator.running_backward()
        if local.full_grads.kept or not all(map(is_, local.grads(), local.grad_tensors)):
            reducer.refresh()
        unaveraged = chain(local.unreduced, local.sparse, local.full_grads.written())
        has_own = any(id(reducer.parameters.params[index]) in params for index in unaveraged)
        # This rank's backward pass may have reached no parameter, while the others' did.
        is_late = not (has_others or coordinator.has_gradients())
        if has_own or has_others or is_late or local.may_be_unreduced:
            with self.syncing(True):
                coordinator.reduce_now(reducer, WITHOUT_BACKWARD, is_late)

    def after_clip(self, params: Collection[int]) -> None:
        """It has changed the averaged gradients alike on all ranks."""
        replica = self._reducer.replica
        for name, param in replica.trainable().items() if self._reducer.has_grad_tensors else ():
            if id(param) in params and param.grad is not None:
                replica.mark_averaged(name, param.grad)

    def before_plain_step(self, params: Collection[int]) -> None:
        """Collective if it steps any of the rest of the model: this rank may lack a gradient."""
        reducer = self._reducer
        steps_any = any(id(param) in params for param in reducer.replica.trainable().values())
        if steps_any and reducer.choice.decide() == 2:
            with self.syncing(True):
                self._coordinator.sync_ranks(Call(Operation.PLAIN_STEP, reducer.optimizer_id))

    @contextmanager
    def syncing(self, enabled: bool) -> Iterator[None]:
        before, self._reducer.is_syncing = self._reducer.is_syncing, enabled
        try:
            yield
        finally:
            self._reducer.is_syncing = before

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self._coordinator.running_backward()
        with self.syncing(False):
            yield
        if self._reducer.has_grad_tensors:
            self._reducer.refresh()
            self._local.show_all_that_may_exist()

    def is_reduced(self, index: int) -> bool:
        is_in_reduction = self._coordinator.backward is not None
        return not (
            is_in_reduction or index in self._local.unreduced or self._local.may_be_unreduced
        )

    def reduce_accumulated(self, indices: Sequence[int] | None = None) -> None:
        """If this rank holds any of these unreduced. The others join in at their next meeting."""
        self._coordinator.require_idle("reading or writing a gradient")
        local = self._local
        held = local.unreduced or local.sparse if indices is None else local.pending_among(indices)
        if held or local.may_be_unreduced:
            with self.syncing(True):
                self._coordinator.reduce_now(self._reducer)

    # The whole gradient, once it is reduced.

    def full(self, index: int, access: Access) -> Tensor:
        if index not in self._full_grads.kept:
            handle, tensor = self.grad_tensors[index], self.reader.read(index)
            assert handle is not None
            kinds = {(each.dtype, each.device, each.stride()) for each in (handle, tensor)}
            self._full_grads.keep(
                index, empty_like(handle).copy_(tensor) if len(kinds) > 1 else tensor
            )
        return self._full_grads.access(index, access)

    def on_alias(self, alias: GradTensor) -> None:
        if self._reducer.source.allows_remote_reads:  # only this rank may be keeping it
            self._local.on_alias(alias)

    def replace(self, index: int, value: Tensor) -> None:
        self._local.part_from_aliases(index)
        self._full_grads.keep(index, value)
        self._full_grads.access(index, Access.WRITE)
        self._full_grads.access(index, Access.SHARE)

    def refresh_views(self, indices: Sequence[int]) -> None:
        self._full_grads.refresh(indices, self.reader.read)

    # Fast paths.

    def converted(self, index: int, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        """The parameter, if `model.to(...)` has just made it so, and the shards can follow it."""
        param, handle = self._reducer.parameters.params[index], self.grad_tensors[index]
        assert handle is not None
        # `model.cuda()` names no index.
        is_there = device.type == param.device.type and device.index in (None, param.device.index)
        has_moved = (handle.dtype, handle.device) != (param.dtype, param.device)
        if not (has_moved and is_there and dtype == param.dtype):
            return None
        self._local.part_from_aliases(index)
        self._full_grads.detect_writes([index])
        if self._shards.pending_ops[index] is WRITTEN:
            return None
        self._full_grads.kept.pop(index, None)
        return param

    def norm_dtype(self, index: int) -> torch.dtype:
        return self._reducer.parameters.update_dtype(index)

    def accumulate(self, index: int, gradient: Tensor) -> None:
        with self._coordinator.lock:
            self._coordinator.running_backward()
            if index in self._full_grads.kept:
                self._full_grads.detect_writes([index])
            # Autograd may have given the same memory to another parameter.
            self._local.add(index, gradient, copy=True)

    def multiply(self, indices: Sequence[int], factor: float | Tensor) -> None:
        self._coordinator.require_idle("scaling a gradient")
        noted: edits.Factor
        if isinstance(factor, Tensor) and not factor.is_cpu:
            # A copy, since the script may refill its tensor before the step.
            factor = factor.detach().to(self._reducer.parameters.real_dtype, copy=True).reshape(())
            noted = DeviceFactor(factor)
        else:
            noted = factor = float(factor)
        with self._full_grads.editing(indices) as full_grads:
            self._shards.edit(indices, lambda before: edits.scaled(before, noted))
            if ordinary := full_grads + self._local.pending_among(indices):
                torch_private.foreach_mul_(ordinary, factor)

    def unscale(self, indices: Sequence[int], found_inf: Tensor, factor: Tensor) -> None:
        found_inf.masked_fill_(~self.norms(indices, 2.0).isfinite().all(), 1)
        self.multiply(indices, factor)

    def zero(self, indices: Sequence[int]) -> None:
        self._coordinator.require_idle("zeroing a gradient")
        with self._full_grads.editing(indices) as full_grads:
            self._shards.edit(indices, lambda before: ZERO)
            self._shards.mark(self._written_among(indices), ZERO)
            if ordinary := full_grads + self._local.pending_among(indices):
                torch_private.foreach_zero_(ordinary)
        self._full_grads.detect_writes(indices)

    def clamp(self, indices: Sequence[int], low: float, high: float) -> None:
        self.reduce_accumulated(indices)
        with self._full_grads.editing(indices) as full_grads:
            self._shards.edit(indices, lambda before: edits.clamped(before, low, high))
            fast_paths.clamp_each_(full_grads, low, high)

    def norms(self, indices: Sequence[int], order: float, all_present: bool = False) -> Tensor:
        """Never of a mirror, so that a rank which has one gets what the others get, to the bit."""
        self.reduce_accumulated(indices)
        self._full_grads.detect_writes(indices)
        result = self._norms_of_shards(indices, order, all_present)
        for place, index in enumerate(indices) if self._full_grads.kept else ():
            if self._shards.pending_ops[index] is WRITTEN:
                full = self._full_grads.access(index, Access.READ)
                result[place] = norms.root(norms.partial_norms([full], order, exact=True), order)[0]
        return result

    def _norms_of_shards(self, indices: Sequence[int], order: float, all_present: bool) -> Tensor:
        shards = self._shards
        if not shards.has_data(indices):
            return shards.zero_partial_norms().new_zeros(len(indices))
        is_clamped = any(map(edits.is_clamped, shards.group_by_ops(indices)))
        partial_norms = self.reader.partial_norms(indices, order, is_clamped, all_present)
        result = norms.root(select(partial_norms, indices), order)
        if not is_clamped:
            result = (result * shards.scales(indices)).abs()
        if any(isinstance(ops, NoData) for ops in shards.group_by_ops(indices)):
            # Their memory may hold anything, a NaN included.
            is_empty = [isinstance(shards.pending_ops[index], NoData) for index in indices]
            result = result.masked_fill(upload(is_empty, result.device, torch.bool), 0)
        return result.clone() if is_clamped else result

    def _written_among(self, indices: Sequence[int]) -> Sequence[int]:
        return self._shards.group_by_ops(indices).get(WRITTEN, ()) if self._full_grads.kept else ()
