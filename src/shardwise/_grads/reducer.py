"""The reducer: one optimizer's gradients at stages 2 and 3, from autograd's hook to the shards.

Start at `Reducer.on_gradient`. reduce_scatter.py sends what it collects, shards.py keeps the
result, and grad_tensor.py brings the script's uses of `p.grad` back here.
"""

import math
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import chain, compress, repeat
from operator import attrgetter, is_
from threading import RLock
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardwise._comm.group import Group
from shardwise._comm.router import Router
from shardwise._grads import mesh_grads, stock_hooks
from shardwise._grads.calls import FOR_A_READ, SCHEDULED, WITHOUT_BACKWARD, Call, Operation
from shardwise._grads.consistency import DeviceChecks
from shardwise._grads.full_grad import Access, AssignedGradients, FullGrads, GradientReader
from shardwise._grads.grad_tensor import (
    AS_NEW,
    GradTensor,
    clamp_each_,
    empty_like,
    forbid_differentiation,
    make_grad_tensor,
    signs_of_use,
)
from shardwise._grads.local_grad import LocalGrads
from shardwise._grads.norms import combine_norms, partial_norms, root
from shardwise._grads.replica import Due, Replica
from shardwise._grads.shards import (
    ABSENT,
    WRITTEN,
    ZERO,
    DeviceFactor,
    Factor,
    GradientShards,
    Ops,
    PendingOps,
    clamped,
    is_clamped,
    scaled,
)
from shardwise._grads.stage_choice import StageChoice
from shardwise._params.parameters import Parameters
from shardwise._unshard.source import ReadError, ShardSource
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU
from shardwise._utils.modules import hook_gradient
from shardwise._utils.strides import is_dense

_GRAD = attrgetter("grad")


class CoordinatorLike(Protocol):
    """What a `Reducer` needs of its `Coordinator`, in coordinator.py, which documents these."""

    group: Group
    lock: RLock
    backward: Any

    def running_backward(self) -> Any: ...
    def begin_backward(self, reducer: "Reducer") -> Any: ...
    def on_gradient_ready(self, reducer: "Reducer", index: int) -> None: ...
    def reduce_now(self, reducer: "Reducer", kind: int = ..., is_late: bool = ...) -> None: ...
    def sync_ranks(self, call: Call) -> object: ...
    def has_gradients(self) -> bool: ...
    def require_idle(self, what: str) -> None: ...
    def exchanging(self, operation: Operation) -> AbstractContextManager[None]: ...


class Reducer:
    """One optimizer's gradients on this rank. Parameters are known by their index.

    Invariant: the gradient of a parameter is what `shards` holds of it (or `full_grads`, once the
    script has written to it), plus the mean of what the ranks hold in `unreduced`. The hook only
    adds to `unreduced`, and a reduction only moves from there to the shards, so the sum never
    changes.

    `p.grad` holds a `GradTensor`, which has no memory. The script clears or replaces a gradient by
    assigning to `p.grad`, and nothing reports that. So `refresh` compares each `p.grad` with
    `grad_tensors` before anything collective.

    At stage 1 and on one rank the gradients stay ordinary tensors, and the reducer only represents
    its optimizer at sync points.
    """

    def __init__(
        self,
        parameters: Parameters,
        router: Router,
        choice: StageChoice,
        replica: Replica,
        coordinator: CoordinatorLike,
    ) -> None:
        """Collective."""
        self.parameters, self.router, self.choice, self.replica = (
            parameters,
            router,
            choice,
            replica,
        )
        self._coordinator, group = coordinator, coordinator.group
        self._params, self._ignored = parameters.params, parameters.ignored
        self._is_stage_3 = parameters.options.stage == 3
        # Tells the optimizers of a process group apart. It is the same on every rank.
        self.optimizer_id = -1
        # False on one rank, and once the optimizer is closed.
        self.is_active = group.size > 1
        self.closed_because: str | None = None
        # False inside `no_sync`.
        self.is_syncing = True
        self.checks = DeviceChecks(group)
        # The script's changes to the optimizer's state, whose `checksum` a step's ranks compare.
        self.state_changes: Any = None
        self._hooks: list[RemovableHandle] = []
        # In a job with no DTensor, all three are None.
        self.mesh = mesh = parameters.mesh
        self._mesh_hooks = None if mesh is None else mesh_grads.MeshHooks(self, mesh)
        self._mixed: mesh_grads.MixedGradients | None = None

        # This rank's own gradients, until their buckets are sent; and those that turned out sparse.
        self.unreduced: dict[int, Tensor] = {}
        self.sparse: set[int] = set()
        # After `no_sync`, other ranks may hold unreduced gradients that this one knows nothing of.
        self.may_be_unreduced = False
        self.reserved = _reserve_small_gradients(parameters)

        self.shards = shards = GradientShards(parameters)
        self.source = ShardSource(
            group, "p.grad", lambda request: shards.raw_piece(request.item), is_for_training=True
        )
        self.reader = GradientReader(
            parameters, self.shards, self.source, router, group, coordinator.exchanging
        )
        self.full_grads = FullGrads(self.shards, self.unreduced)
        self.local_grads = LocalGrads(self.unreduced)
        self.assigned = AssignedGradients(parameters)

        # What is in each `p.grad` now. Any other grad tensor of this reducer's is out of date.
        self.grad_tensors: list[GradTensor | None] = []
        self._spare_tensors: dict[int, GradTensor] = {}
        self._spare_generation = parameters.generation
        # Aliases of those, such as `p.grad.detach()`. One outlasts its gradient, as any view does.
        self._aliases: dict[int, list[weakref.ref[GradTensor]]] = {}

    @property
    def has_grad_tensors(self) -> bool:
        is_hooked = self.is_active and not self.parameters.options.reduce_in_step
        return is_hooked and self.choice.stage == 2

    @property
    def stands_in_for_ddp(self) -> bool:
        return self.is_active and self.choice.is_decided and self.choice.stage == 2

    @property
    def is_pipelined(self) -> bool:
        return self.parameters.pipeline.group is not None

    # Backward.

    def on_gradient(self, index: int, param: Tensor, local: Tensor | None = None) -> None:
        """Take a gradient that autograd has finished, and send each bucket that is now complete.

        This is the post-accumulate hook. Every parameter has it, since a pass may reach only that
        one and must still begin a reduction. For a DTensor, `MeshHooks` gives the `local` gradient.
        """
        if self._is_stage_3:  # whose parameters would take each access through Python
            with torch_private.without_torch_function():
                awaited = self._take_new_gradient(index, param, local)
        else:
            awaited = self._take_new_gradient(index, param, local)
        if awaited is None:
            self._take_any_gradient(index, param, local)
        elif not awaited:
            with self._coordinator.lock:
                self._coordinator.on_gradient_ready(self, index)

    def _take_new_gradient(
        self, index: int, param: Tensor, local: Tensor | None
    ) -> set[int] | None:
        """Take a gradient like nearly all, and return those that its bucket still waits for.

        That is a dense one with no earlier part, on the stream of a reduction that is under way.
        For any other it returns None. It writes only this index's entries, and so needs no lock.
        """
        backward, grad = self._coordinator.backward, param.grad if local is None else local
        if backward is None or backward.end() is None or type(grad) is not Tensor:
            return None
        progress, spares = backward.progress.get(self.optimizer_id), self._spare_tensors
        if progress is None or progress.read_stream() != progress.stream_id or not self.is_syncing:
            return None
        if index not in spares or self.grad_tensors[index] is not None or index in self.unreduced:
            return None
        if grad.is_sparse or torch.is_grad_enabled():
            return None
        try:
            awaited: set[int] = progress.awaited[progress.bucket_of[index]]
            param.grad = self.grad_tensors[index] = spares.pop(index)
        except (LookupError, RuntimeError):  # it has no bucket yet, or a new dtype or device
            return None
        if index in self.reserved:
            self._add_unreduced(index, grad, copy=False)
        else:
            self.unreduced[index] = grad
        awaited.discard(index)
        return awaited

    def _take_any_gradient(self, index: int, param: Tensor, local: Tensor | None) -> None:
        """Serve the first hook of a pass, accumulation, assigned gradients and create_graph."""
        if not self.choice.is_decided:
            self.choice.decide()
        if self.choice.stage == 1:
            self.remove_hooks()
            return
        grad, coordinator = param.grad if local is None else local, self._coordinator
        if grad is None or self.closed_because:
            return
        with coordinator.lock:
            backward = coordinator.backward
            if backward is not None and backward.end() is None:  # that pass has raised
                backward = coordinator.running_backward()
            if isinstance(grad, GradTensor) and grad.addend is not None:  # create_graph=True
                grad.reducer.accumulate(grad.param_index, grad.addend)
                param.grad = grad = grad.origin
            assert grad is not None
            # Otherwise autograd has added to the grad tensor, which has called `accumulate`.
            is_new = grad is not self.grad_tensors[index]
            is_assigned = False
            if backward is None and is_new and type(grad) is Tensor:
                # So `refresh` finds all gradients cleared, which is its quick case. It also finds
                # what the script assigned, but not this one: autograd has added to that in place.
                param.grad, grad = None, grad.detach()
                is_added_to = torch_private.write_count(grad) > 0 and not grad.is_sparse
                is_assigned = is_added_to and torch_private.shares_memory(grad)
            if backward is None and self.is_syncing:
                coordinator.begin_backward(self)
            if is_new:
                self._restart(index, grad, is_assigned)
            if torch.is_grad_enabled():  # create_graph=True
                forbid_differentiation(param.grad, param)
            if self.is_syncing:
                coordinator.on_gradient_ready(self, index)

    def _restart(self, index: int, grad: Tensor, is_assigned: bool = False) -> None:
        """Start a gradient anew from this rank's `grad`, and put a grad tensor in `p.grad`.

        The script may still hold a `grad` that `is_assigned`.
        """
        if is_assigned:
            stock_hooks.require_clips_seen()
        if isinstance(grad, GradTensor):
            grad = self._resolve(index, grad)
        if isinstance(grad, GradTensor):
            self._params[index].grad = self.grad_tensors[index]
            return
        if self.grad_tensors[index] is not None:
            self.forget([index])
        # A pipeline's schedule holds on to none that it assigns.
        is_held = is_assigned and not self.is_pipelined
        is_plain = is_held and id(self._params[index]) not in self.parameters.distributions
        if is_plain and torch_private.is_in_backward() and _can_be_full_copy(grad):
            # Autograd would add to it in place, so it stays the gradient's memory.
            spare = self._spare_tensors[index] = make_grad_tensor(self, index, grad)
            spare.has_own_strides = True
            self.full_grads.keep(index, grad.detach())
            self.full_grads.access(index, Access.SHARE)
        elif is_assigned:
            self.assigned.watch(index, grad)
        self._add_unreduced(index, grad, copy=is_assigned)
        self._install(index)

    def accumulate(self, index: int, gradient: Tensor) -> None:
        """Add a later pass's gradient, for autograd's `p.grad += gradient`."""
        if self._mesh_hooks is not None:
            gradient = self._mesh_hooks.contribution(self._params[index], gradient)
        with self._coordinator.lock:
            self._coordinator.running_backward()
            if index in self.full_grads.kept:
                self.full_grads.detect_writes([index])
            if index in self.local_grads.kept:
                self._settle_local([index])
                self.local_grads.apply([index], lambda copies: copies[0].add_(gradient))
            # Autograd may have given the same memory to another parameter.
            self._add_unreduced(index, gradient, copy=True)

    def _add_unreduced(self, index: int, grad: Tensor, copy: bool) -> None:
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
            self.unreduced[index] = torch.empty_like(self.parameters.local(index)).copy_(grad)
        else:
            self.unreduced[index] = grad

    def _install(self, index: int) -> None:
        """Put a grad tensor in `p.grad`.

        Never one that the script has kept, which is out of date.
        """
        param, spare = self._params[index], self._spare_tensors.pop(index, None)
        try:
            grad = make_grad_tensor(self, index, param) if spare is None else spare
            param.grad = self.grad_tensors[index] = grad
        except RuntimeError:  # the parameter has changed its dtype or device since
            param.grad = self.grad_tensors[index] = make_grad_tensor(self, index, param)

    def preallocate(self) -> None:
        """Make the grad tensors as backward begins, and on a CPU the shards.

        On a CPU, small lasting allocations during backward would fragment the heap, and each large
        gradient would then need new pages.
        """
        parameters, spare = self.parameters, self._spare_tensors
        if self._spare_generation != parameters.generation:  # a parameter may have new strides
            self._spare_generation = parameters.generation
            spare.clear()
        for index in parameters.slots.keys() - spare.keys() - self._ignored:
            spare[index] = make_grad_tensor(self, index, self._params[index])
        if parameters.device == CPU and not parameters.options.offload_gradients:
            for number in parameters.sharded_among(range(len(parameters.buckets))):
                self.shards.allocate(number)

    def on_other_gradient(self, param: Tensor) -> None:
        """Begin a reduction from the hook of a parameter that no sharded optimizer holds."""
        if self.choice.decide() == 1:
            self.remove_hooks()
            return
        stock_hooks.watch_plain_optimizers(self)
        with self._coordinator.lock:
            if self.is_syncing and self._coordinator.running_backward() is None:
                self._coordinator.begin_backward(self)

    def after_reduction(self, used: list[int], has_raised: bool) -> None:
        """Make `p.grad` show the result. `used` lists the gradients that any rank had."""
        if self.is_syncing and self.may_be_unreduced:
            self._withdraw_absent()
        if self.is_syncing:
            self.local_grads.is_seen = self.local_grads.is_edited = False
        if not used or self.parameters.options.reduce_in_step:
            return
        if not self.choice.is_decided:
            self.choice.stage, self.choice.is_decided = 2, True
        if self.closed_because:
            self.clear()
        elif has_raised:  # the script may have cleared the gradients since
            self.shards.mark([index for index in used if self.grad_tensors[index] is None], ABSENT)
        else:
            self.install_missing(used)
        for index in self.local_grads.kept.keys() & used:  # views that are to show the average
            self.full_grads.keep(index, self.local_grads.kept.pop(index).tensor)
        if self.full_grads.kept and self.is_active:
            self.full_grads.refresh(used, self.reader.read)

    def install_missing(self, indices: Iterable[int]) -> None:
        """Give these a grad tensor if they have none, as where only other ranks had a gradient."""
        grads = self.grad_tensors
        for index in [index for index in indices if grads[index] is None]:
            self._install(index)

    # Accumulation.

    @contextmanager
    def syncing(self, enabled: bool) -> Iterator[None]:
        before, self.is_syncing = self.is_syncing, enabled
        try:
            yield
        finally:
            self.is_syncing = before

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Only accumulate in the backward passes inside.

        Afterwards every trainable parameter has a grad tensor, because another rank may hold its
        gradient, and a stock clip lists the gradients before it reads, and so reduces, any.
        """
        self._coordinator.running_backward()
        with self.syncing(False):
            yield
        if self.has_grad_tensors:
            self.refresh()
            self.may_be_unreduced = True
            self.install_missing(i for i, flag in enumerate(self.parameters.trainable()) if flag)

    def _withdraw_absent(self) -> None:
        """Take back the grad tensors that `no_sync` installed for gradients that no rank had."""
        self.may_be_unreduced = False
        for index in self.shards.group_by_ops().get(ABSENT, ()):
            grad = self.grad_tensors[index]
            if grad is not None and self._params[index].grad is grad:
                self._params[index].grad = self.grad_tensors[index] = None
                grad.is_withdrawn = True

    def is_reduced(self, index: int) -> bool:
        """Tell whether this gradient can be read without a reduction."""
        is_in_reduction = self._coordinator.backward is not None
        return not (is_in_reduction or index in self.unreduced or self.may_be_unreduced)

    def _is_local(self, index: int) -> bool:
        """Tell whether a use of this gradient is one of this rank's own sum."""
        return index in self.unreduced or self._is_accumulating

    @property
    def _is_accumulating(self) -> bool:
        return self.may_be_unreduced or (not self.is_syncing and bool(self.unreduced))

    def _averaged_part(self, index: int) -> Tensor | None:
        if self.shards.pending_ops[index] in (ABSENT, ZERO):
            grad, is_zero = self.grad_tensors[index], self.shards.pending_ops[index] is ZERO
            return self.empty(grad).zero_() if is_zero and grad is not None else None
        return self._averaged(index, Access.READ)

    def _settle_local(self, indices: Sequence[int] | None = None) -> None:
        """Carry writes to the local copies of these gradients, or of all, over to `unreduced`."""
        if kept := self.local_grads.kept:
            self.local_grads.settle(list(kept) if indices is None else indices, self._averaged_part)

    def mark_seen(self) -> None:
        """Record that the script uses the values of a gradient."""
        self.local_grads.is_seen |= self._is_accumulating

    def before_use(self, index: int) -> None:
        """Raise inside backward, and detect whether an unreduced gradient has been cleared."""
        self._coordinator.require_idle("reading or writing a gradient")
        if self._is_local(index) and self._params[index].grad is not self.grad_tensors[index]:
            self.refresh()

    def reduce_accumulated(
        self, indices: Sequence[int] | None = None, is_for_a_read: bool = False
    ) -> None:
        """Run a reduction if any of these, or any at all, may still be unreduced.

        The other ranks take part at their next sync point.
        """
        self._coordinator.require_idle("reading or writing a gradient")
        self._settle_local()
        held = self.unreduced or self.sparse if indices is None else self._unreduced_among(indices)
        if held or self.may_be_unreduced:
            with self.syncing(True):
                self._coordinator.reduce_now(self, FOR_A_READ if is_for_a_read else SCHEDULED)

    def _unreduced_among(self, indices: Sequence[int]) -> list[Tensor]:
        return [self.unreduced[i] for i in indices if i in self.unreduced] if self.unreduced else []

    # What the script has done to `p.grad`.

    def refresh(self, rebind: bool = False) -> None:
        """Catch up with what the script has done to the groups, the weights and the gradients."""
        self.parameters.refresh(rebind)
        self.replica.refresh()
        if (known := len(self.grad_tensors)) < len(self._params):
            self.grad_tensors += [None] * (len(self._params) - known)
            self.shards.grow()
            self.add_hooks(known)
        if not self.has_grad_tensors:
            return
        grads = self._grads()
        if all(map(is_, grads, self.grad_tensors)):
            pass
        elif all(map(is_, grads, repeat(None))):  # as after zero_grad
            self._forget_all()
        else:
            changed = [i for i, grad in enumerate(grads) if grad is not self.grad_tensors[i]]
            # First, since one may be another's grad tensor, which is about to be forgotten.
            given = {i: self._resolve(i, grads[i]) for i in changed if grads[i] is not None}
            self.forget([index for index in changed if index not in given])
            for index, grad in given.items():
                self._restart(index, grad, is_assigned=True)
        if self.full_grads.kept:
            self.full_grads.detect_writes()
        self._settle_local()
        if self.assigned.copies:
            self.assigned.require_unchanged()

    def is_cleared(self) -> bool:
        """Tell whether the shards hold no gradient any more.

        Unlike `refresh`, it leaves alone what was assigned, and weights that are still in flight.
        """
        if all(map(is_, self._grads(), repeat(None))):
            self._forget_all()
        return not self.shards.has_data(range(len(self.grad_tensors)))

    def _forget_all(self) -> None:
        self._detach_views(sorted({*self._aliases, *self.full_grads.kept}))
        self.assigned.copies.clear()
        self.local_grads.kept.clear()
        self.local_grads.is_seen = self.local_grads.is_edited = False
        self.shards.mark(range(len(self.grad_tensors)), ABSENT)
        self.unreduced.clear()
        self._recycle_grad_tensors()

    def _grads(self) -> list[Any]:
        """Return each `p.grad`, with None for the parameters that are not averaged."""
        with torch_private.without_torch_function():
            grads = list(map(_GRAD, self._params))
        for index in self._ignored:
            grads[index] = None
        return grads

    def _recycle_grad_tensors(self) -> None:
        """Keep the cleared grad tensors for the next pass, except those that the script holds."""
        cleared: list[Any] = [*self.grad_tensors, object()]
        self.grad_tensors[:] = repeat(None, len(self.grad_tensors))
        *counts, unheld = map(sys.getrefcount, cleared)
        indices = list(compress(range(len(counts)), map(unheld.__eq__, counts)))
        grads = list(map(cleared.__getitem__, indices))
        with torch_private.without_torch_function():
            is_as_new = list(map(AS_NEW.__eq__, signs_of_use(grads)))
        self._spare_tensors.update(compress(zip(indices, grads, strict=True), is_as_new))

    def _resolve(self, index: int, grad: Tensor) -> Tensor:
        """Return an assigned gradient as an ordinary tensor, unless it aliases the present one."""
        if not isinstance(grad, GradTensor):
            return self.to_local(index, grad)
        is_own = grad.reducer is self and grad.param_index == index and grad.is_current
        if not is_own and grad.is_current and not grad.reducer.is_reduced(grad.param_index):
            raise RuntimeError(
                "A parameter was given another's p.grad before that had been averaged, as after "
                "no_sync. Assign a copy: p.grad.clone()."
            )
        return grad if is_own else self.to_local(index, grad.full(Access.READ)).clone()

    def forget(self, indices: Sequence[int]) -> None:
        """Drop these gradients, which the script has cleared or replaced."""
        if self._aliases or self.full_grads.kept:
            self._detach_views(indices)
        self.shards.mark(indices, ABSENT)
        for index in indices:
            self.assigned.copies.pop(index, None)
            self.local_grads.kept.pop(index, None)
            self.unreduced.pop(index, None)
            self.grad_tensors[index] = None

    def _detach_views(self, indices: Iterable[int]) -> None:
        """Let what the script still holds of these gradients keep its value after a clear."""
        for index in indices:
            self._detach_aliases(index)
            full, grad = self.full_grads.kept.pop(index, None), self.grad_tensors[index]
            if full is not None and grad is not None and index not in self.unreduced:
                grad.value = full.tensor

    def _detach_aliases(self, index: int) -> None:
        aliases = [alias for each in self._aliases.get(index, ()) if (alias := each()) is not None]
        if aliases and self.is_active and self.is_reduced(index):
            with suppress(ReadError):  # to use one then raises, and the script may never do so
                for alias in (each for each in aliases if each.is_current):
                    alias.value = self.full(index, Access.READ)
        self._aliases.pop(index, None)

    def copy_pending_ops(self, pending_ops: Sequence[PendingOps]) -> None:
        """Take another rank's pending ops for this rank's own, after this one came late."""
        for index, ops in enumerate(pending_ops):
            if ops != self.shards.pending_ops[index]:
                self.shards.mark([index], ops)
                self.full_grads.kept.pop(index, None)
            if not self.has_grad_tensors:
                continue
            if ops is not ABSENT:
                self.install_missing([index])
            elif index not in self.unreduced and index not in self._ignored:
                self._params[index].grad = self.grad_tensors[index] = None

    # Operations on a grad tensor. The fast paths only queue an op, and norms stay on the device.

    def multiply(self, indices: Sequence[int], factor: float | Tensor) -> None:
        self._coordinator.require_idle("scaling a gradient")
        self.local_grads.is_edited |= self.local_grads.is_seen
        queued: Factor
        if isinstance(factor, Tensor) and not factor.is_cpu:
            # A copy, since the script may refill its tensor before the step.
            factor = factor.detach().to(self.parameters.real_dtype, copy=True).reshape(())
            queued = DeviceFactor(factor)
        else:
            queued = factor = float(factor)
        self._apply(
            indices,
            to_shards=lambda ops: scaled(ops, queued),
            to_tensors=lambda tensors: torch_private.foreach_mul_(tensors, factor),
        )

    def unscale(self, indices: Sequence[int], found_inf: Tensor, factor: Tensor) -> None:
        """Do GradScaler's check and unscale. A gradient is finite if its norm is."""
        self.reduce_accumulated(indices)
        found_inf.masked_fill_(~self.norms(indices, 2.0).isfinite().all(), 1)
        if (stages := self.parameters.pipeline.group) is not None:  # all must skip the same steps
            found_inf.copy_(combine_norms(found_inf, math.inf, stages))
        self.multiply(indices, factor)

    def zero(self, indices: Sequence[int]) -> None:
        self._coordinator.require_idle("zeroing a gradient")
        self._apply(indices, to_shards=lambda _: ZERO, to_tensors=torch_private.foreach_zero_)
        if self.full_grads.kept:
            self.shards.mark(self.shards.group_by_ops(indices).get(WRITTEN, ()), ZERO)
            self.full_grads.detect_writes(indices)

    def clamp(self, indices: Sequence[int], low: float, high: float) -> None:
        self._coordinator.require_idle("clamping a gradient")
        # Unlike a factor, a clamp does not commute with the sum of the two parts.
        for index in (local := [index for index in indices if self._is_local(index)]):
            self.mark_seen()
            self.full(index, Access.WRITE).clamp_(low, high)
        indices = [index for index in indices if not self._is_local(index)] if local else indices
        self._apply(
            indices,
            to_shards=lambda ops: clamped(ops, low, high),
            to_tensors=lambda tensors: clamp_each_(tensors, low, high),
        )

    def _apply(
        self,
        indices: Sequence[int],
        to_shards: Callable[[Ops], PendingOps],
        to_tensors: Callable[[list[Tensor]], object],
    ) -> None:
        """Queue one op for the shards, and apply it to any full copies and unreduced gradients."""
        if self.local_grads.kept:
            self._settle_local(indices)
            self.local_grads.apply(indices, to_tensors)
        if self.full_grads.kept:
            self.full_grads.apply(indices, to_tensors)
        self.shards.queue(indices, to_shards)
        if unreduced := self._unreduced_among(indices):
            to_tensors(unreduced)

    def norms(self, indices: Sequence[int], order: float, all_present: bool = False) -> Tensor:
        """Return these gradients' norms. After a reduction, 2-norms need no communication.

        They come from the shards even where there is a full copy, so a rank that has one gets what
        the other ranks get, to the bit.
        """
        self._coordinator.require_idle("reading a gradient")
        self._settle_local(indices)
        self.mark_seen()
        if self._unreduced_among(indices):
            return torch.stack([self._norm(i, self.full(i, Access.READ), order) for i in indices])
        shards, full_grads = self.shards, self.full_grads
        if full_grads.kept:
            full_grads.detect_writes(indices)
        if shards.has_data(indices):
            with_ops = any(map(is_clamped, shards.group_by_ops(indices)))
            known = (shards.clamped_partial_norms if with_ops else shards.partial_norms).get(order)
            if known is None:
                known = self.reader.partial_norms(indices, order, with_ops, all_present)
            result = shards.norms_from(known, indices, order, with_ops)
        else:
            result = shards.zero_partial_norms().new_zeros(len(indices))
        if full_grads.kept:
            for place, index in enumerate(indices):
                if shards.pending_ops[index] is WRITTEN:
                    result[place] = self._norm(index, full_grads.access(index, Access.READ), order)
        return result

    def _norm(self, index: int, full: Tensor, order: float) -> Tensor:
        if self.mesh is not None and id(param := self._params[index]) in self.mesh.distributions:
            return mesh_grads.norm_of_local(self.mesh, param, full, order)
        return root(partial_norms([full], order, exact=True), order)[0]

    # Of a DTensor, all that is kept here is the local tensor. The script sees it as a DTensor.

    def grad_class(self, index: int) -> type[GradTensor]:
        is_placed = id(self._params[index]) in self.parameters.distributions
        return mesh_grads.DTensorGrad if is_placed else GradTensor

    def to_local(self, index: int, value: Tensor) -> Tensor:
        return value if self.mesh is None else self.mesh.to_local(self._params[index], value)

    def to_placed(self, index: int, local: Tensor) -> Tensor:
        return local if self.mesh is None else self.mesh.to_placed(self._params[index], local)

    def empty(self, grad: GradTensor) -> Tensor:
        """Allocate the memory of a gradient's full copy."""
        if id(self._params[grad.param_index]) not in self.parameters.distributions:
            return empty_like(grad)
        with torch.inference_mode(False):
            local = self.parameters.local(grad.param_index)
            return torch.empty_like(local, dtype=grad.dtype, device=grad.device)

    def norm_dtype(self, index: int) -> torch.dtype:
        return self.parameters.update_dtype(index)

    def full(self, index: int, access: Access) -> Tensor:
        """Return an alias of a gradient's full copy."""
        if not self._is_local(index):
            return self._averaged(index, access)
        grad = self.grad_tensors[index]
        assert grad is not None
        return self.local_grads.access(index, access, lambda: self.empty(grad), self._averaged_part)

    def _averaged(self, index: int, access: Access) -> Tensor:
        """Return the full copy of what has been averaged, and gather it first if there is none."""
        if index not in self.full_grads.kept:
            grad, tensor = self.grad_tensors[index], self.reader.read(index)
            assert grad is not None
            kinds = {(each.dtype, each.device, each.stride()) for each in (grad, tensor)}
            self.full_grads.keep(
                index, self.empty(grad).copy_(tensor) if len(kinds) > 1 else tensor
            )
        return self.full_grads.access(index, access)

    def replace(self, index: int, value: Tensor) -> None:
        """Make `value` the gradient's full copy, for `p.grad.data = value`."""
        self._detach_aliases(index)
        if self._is_local(index):
            self.local_grads.replace(index, value)
            return
        self.full_grads.keep(index, value)
        self.full_grads.access(index, Access.WRITE)
        self.full_grads.access(index, Access.SHARE)

    def on_alias(self, alias: GradTensor) -> None:
        """Remember an alias, so that it can be given its value before the gradient is cleared."""
        if self.source.allows_remote_reads:  # only this rank may be keeping it
            known = self._aliases.get(alias.param_index, ())
            live = [each for each in known if each() is not None]
            self._aliases[alias.param_index] = [*live, weakref.ref(alias)]

    def converted(self, index: int, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        """Return the parameter if `model.to(...)` just converted it and the shards can follow."""
        param, grad = self._params[index], self.grad_tensors[index]
        assert grad is not None
        # `model.cuda()` names no index.
        is_there = device.type == param.device.type and device.index in (None, param.device.index)
        has_moved = (grad.dtype, grad.device) != (param.dtype, param.device)
        if not (has_moved and is_there and dtype == param.dtype):
            return None
        self._detach_aliases(index)
        self.full_grads.detect_writes([index])
        if self.shards.pending_ops[index] is WRITTEN:
            return None
        self.full_grads.kept.pop(index, None)
        return param

    # torch's clips and plain optimizers, which stock_hooks.py reports. Parameters go by id.

    def before_clip(self, params: Collection[int]) -> None:
        """Average any gradient that a stock clip would otherwise take for the average."""
        coordinator, full_grads = self._coordinator, self.full_grads
        holds_any = any(key in params for key in self.parameters.index_of)
        has_others = any(id(param) in params for param in self.replica.unaveraged().values())
        if not (holds_any or has_others) or self.choice.decide() == 1 or not self.has_grad_tensors:
            return
        coordinator.running_backward()
        if (
            full_grads.kept
            or self.local_grads.kept
            or not all(map(is_, self._grads(), self.grad_tensors))
        ):
            self.refresh()
        local = chain(self.unreduced, self.sparse, full_grads.written() if full_grads.kept else ())
        has_own = any(id(self._params[index]) in params for index in local)
        # This rank's backward pass may have reached no parameter, while the others' did.
        is_late = not (has_others or coordinator.has_gradients())
        if has_own or has_others or is_late or self.may_be_unreduced:
            with self.syncing(True):
                coordinator.reduce_now(self, WITHOUT_BACKWARD, is_late)

    def after_clip(self, params: Collection[int]) -> None:
        """Keep the rest of the model's gradients marked as averaged: ranks scaled them alike."""
        if self.has_grad_tensors:
            for name, param in self.replica.trainable().items():
                if id(param) in params and param.grad is not None:
                    self.replica.mark_averaged(name, param.grad)

    def before_plain_step(self, params: Collection[int]) -> None:
        """Sync the ranks if it steps any of the rest of the model: this one may lack a gradient."""
        steps_any = any(id(param) in params for param in self.replica.trainable().values())
        if steps_any and self.choice.decide() == 2:
            with self.syncing(True):
                self._coordinator.sync_ranks(Call(Operation.PLAIN_STEP, self.optimizer_id))

    # Hooks and closing.

    def add_hooks(self, first: int = 0) -> None:
        """Hook the parameters from that index on, and the rest of the model."""
        options = self.parameters.options
        is_ordinary = not self.is_active or self.choice.stage == 1 or options.reduce_in_step
        if self.mesh is not None and is_ordinary and not self.closed_because:
            self._mixed = self._mixed or mesh_grads.MixedGradients()
        if not self.is_active or self.choice.stage == 1:
            return
        stock_hooks.listen(self, GradTensor, *([mesh_grads.DTensorGrad] if self.mesh else []))
        if self.replica.trainable():
            stock_hooks.watch_plain_optimizers(self)
        if not is_ordinary:
            self.replica.watch(self.on_other_gradient)
        for index, param in enumerate(self._params[first:], first):
            if index in self._ignored:
                continue
            if self._mesh_hooks is not None:
                self._hooks += self._mesh_hooks.add(index, param)
            elif not is_ordinary:
                self._hooks += hook_gradient(param, partial(self.on_gradient, index))

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self._mesh_hooks is not None:
            self._mesh_hooks.close()
        self.replica.watch(None)
        stock_hooks.stop_listening(self)

    def clear(self) -> None:
        """Drop all gradients, and take the grad tensors out of `p.grad`."""
        for param, grad in zip(self._params, self.grad_tensors, strict=False):
            if grad is not None and param.grad is grad:
                param.grad = None
        self._aliases.clear()  # their values are not worth asking other ranks for
        self.forget(range(len(self.grad_tensors)))
        self._spare_tensors.clear()

    def close(self, reason: str) -> None:
        self.closed_because = self.closed_because or reason
        self.remove_hooks()
        if self._mixed is not None:
            self._mixed.close()
        self.replica.close()
        self.clear()
        self.is_active = False


def due_in_replicas(reducers: Mapping[int, Reducer], after_backward: bool) -> Due:
    """List what must be averaged or broadcast in the rest of these optimizers' models."""
    due = Due()
    for optimizer_id, reducer in reducers.items():
        if reducer.stands_in_for_ddp and (reducer.is_syncing or not after_backward):
            due.add(optimizer_id, reducer.replica, after_backward)
    return due


def _can_be_full_copy(grad: Tensor) -> bool:
    return grad.layout == torch.strided and is_dense(grad) and not grad.is_inference()


def _reserve_small_gradients(parameters: Parameters) -> dict[int, Tensor]:
    """Reserve CPU memory for the gradients of biases and norms, which wait through backward.

    Left where autograd put them, they would fragment the heap. Each large gradient would then need
    new pages, which costs both memory and time. A model of a few buckets frees too little during
    backward for that to matter.
    """
    if len(parameters.buckets) < 5 or all(param.dim() < 2 for param in parameters.params):
        return {}
    bucket = parameters.buckets[0]
    is_of_vectors = len(bucket.slots) > 1 and all(len(slot.shape) < 2 for slot in bucket.slots)
    if bucket.device.type != "cpu" or not is_of_vectors or bucket.shard is not None:
        return {}
    buffer = bucket.empty()
    return {s.index: s.unflatten(buffer[s.offset : s.offset + s.numel]) for s in bucket.slots}
