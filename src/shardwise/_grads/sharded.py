"""Stage 2: each rank keeps a shard of the averaged gradients."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import Tensor

from shardwise._comm.sync import SyncPoint
from shardwise._comm.transport import FlatView
from shardwise._grads import norms
from shardwise._grads.calls import SCHEDULED, WIDENED, Call, Operation
from shardwise._grads.coordinator import Coordinator
from shardwise._grads.edits import ABSENT, WRITTEN
from shardwise._grads.full_grad import Access
from shardwise._grads.grad_tensor import GradTensor
from shardwise._grads.member import Reducer
from shardwise._grads.reducer import HandleOwner
from shardwise._grads.stages import Gradients, multiply_


class ShardedGradients(Gradients):
    """They are averaged during backward, and `p.grad` is a handle."""

    def __init__(self, reducer: Reducer, coordinator: Coordinator, owner: HandleOwner) -> None:
        super().__init__(reducer, coordinator)
        self._owner, self._shards = owner, reducer.local.shards

    def _sync_ranks(
        self, operation: Operation, argument: float = 0.0, skips: bool = False
    ) -> SyncPoint:
        self._coordinator.require_idle(operation.value)
        self._keep_assignments()
        self._reducer.refresh(rebind=operation is Operation.STEP)
        self._owner.reduce_accumulated()
        with self._owner.syncing(True):
            call = Call(operation, self._reducer.optimizer_id, argument)
            return self._coordinator.sync_ranks(call, is_fresh=True, skips=skips)

    def reduce(self) -> None:
        self._owner.reduce_accumulated()

    def norm(self, order: float) -> Tensor:
        self._sync_ranks(Operation.CLIP)
        if self.exposed is not None:
            self._shards.forget_norms()
        each = self._owner.norms(self.parameters.members, order, all_present=True)
        return norms.root(norms.total_partial_norm([each], order, self._device), order)

    def multiply(self, factor: float | Tensor) -> None:
        self._reducer.refresh()
        self._owner.multiply(self.parameters.members, factor)
        if self.exposed is not None:
            self.expose()

    def sync_for_update(self, skips: bool) -> SyncPoint | None:
        return self._sync_ranks(Operation.STEP, skips=skips)

    @contextmanager
    def updating(self, sync_point: SyncPoint | None) -> Iterator[Collection[int]]:
        self._shards.scale_squares()
        absent = set(self._shards.group_by_ops().get(ABSENT, ()))
        members = self.parameters.members
        self._owner.reader.end_step()
        with self._changing():
            yield [index for index in members if index not in absent] if absent else members
        if len(members) < len(self.parameters.params):  # some bucket may have been left as it was
            self._shards.forget_norms()

    def take_scale(self, numbers: list[int]) -> float:
        buckets = self.parameters.buckets
        return self._shards.take_scale([i for number in numbers for i in buckets[number].indices])

    def attach(self, number: int) -> None:
        bucket, pending_ops = self.parameters.buckets[number], self._shards.pending_ops
        self._shards.apply_pending(number)
        grads = self._shards.shard(number).pieces
        for slot, piece, grad in zip(bucket.owned, bucket.pieces, grads, strict=True):
            if pending_ops[slot.index] is not ABSENT:
                piece.grad = grad

    def expose(self) -> None:
        self._sync_ranks(Operation.EXPOSE)
        self.apply_pending_ops()

    def apply_pending_ops(self) -> None:
        """The part of `expose` that a rank which has run out of inputs does too."""
        with self._changing():
            for number in range(len(self.parameters.buckets)):
                self.attach(number)
        self._shards.forget_norms()
        self._record_exposed()

    def full_grad(self, index: int) -> Tensor | None:
        if self.exposed is not None:  # a subclass may be writing to the shards
            return self._sync_and_gather(index)
        self._coordinator.require_idle(Operation.FULL_GRAD.value)
        self._reducer.refresh()
        self._owner.reduce_accumulated([index])
        self._coordinator.has_read = True
        if self._shards.pending_ops[index] is WRITTEN:
            full = self._reducer.local.full_grads.access(index, Access.READ)
            return full.to(self.parameters.update_dtype(index), copy=True)
        return None if self._shards.pending_ops[index] is ABSENT else self._owner.reader.read(index)

    def _sync_and_gather(self, index: int) -> Tensor | None:
        self._sync_ranks(Operation.FULL_GRAD, index)
        return self.gather(index)

    def gather(self, index: int) -> Tensor | None:
        """Collective, after a meeting. One gradient, whole."""
        is_absent = self._shards.pending_ops[index] is ABSENT
        return None if is_absent else self._owner.reader.read(index, all_present=True)

    def set_full_grad(self, index: int, value: Tensor) -> None:
        value = value.detach().clone() if isinstance(value, GradTensor) else value.detach()
        self._sync_ranks(Operation.SET_GRAD, index)
        with self._changing():
            self._shards.overwrite(index, value)
        self._reducer.local.full_grads.refresh([index], lambda _: value)
        self._reducer.local.show([index])

    def forget(self) -> None:
        local, params = self._reducer.local, self.parameters.params
        if cleared := [index for index in local.full_grads.kept if params[index].grad is None]:
            local.forget(cleared)  # now, so that they take no memory during the forward pass

    def _changing(self) -> AbstractContextManager[None]:
        return self._reducer.source.changing(self.parameters.device, is_collective=True)


class ShardedInStep(ShardedGradients):
    """`p.grad` stays an ordinary local tensor. The shards are filled for one step, or one call."""

    _is_reduced = False

    def reduce(self) -> None:
        reducer = self._reducer
        reducer.refresh()
        reducer.local.clear()
        grads = self._ordinary()
        reducer.local.unreduced.update((index, grad.detach()) for index, grad in grads.items())
        widens = any(grad.dtype != self.parameters.params[i].dtype for i, grad in grads.items())
        self._coordinator.reduce_now(reducer, WIDENED if widens else SCHEDULED)
        self._is_reduced = True

    def forget(self) -> None:
        if self._is_reduced:
            self._is_reduced = False
            self._reducer.local.clear()

    @contextmanager
    def _reduced(self) -> Iterator[None]:
        if self._is_reduced:
            yield
            return
        self.reduce()
        try:
            yield
        finally:
            self.forget()

    def norm(self, order: float) -> Tensor:
        with self._reduced():
            return super().norm(order)

    def multiply(self, factor: float | Tensor) -> None:
        if self._is_reduced:
            super().multiply(factor)
        else:
            multiply_(list(self._ordinary().values()), factor)

    def sync_for_update(self, skips: bool) -> SyncPoint | None:
        if not self._is_reduced:
            self.reduce()
        return super().sync_for_update(skips)

    @contextmanager
    def updating(self, sync_point: SyncPoint | None) -> Iterator[Collection[int]]:
        with super().updating(sync_point) as present:
            yield present
        self._is_reduced = False
        self._reducer.local.clear()

    def full_grad(self, index: int) -> Tensor | None:
        with self._reduced():
            return self._sync_and_gather(index)

    def set_full_grad(self, index: int, value: Tensor) -> None:
        Gradients.set_full_grad(self, index, value)

    def average_in_place(self) -> None:
        """Collective. Make each `p.grad` the average, as DDP would, a bucket at a time."""
        router, pending_ops = self._reducer.router, self._shards.pending_ops
        with self._reduced(), self._coordinator.exchanging(Operation.FULL_GRAD):
            for number, bucket in enumerate(self.parameters.buckets):
                if present := [
                    slot for slot in bucket.slots if pending_ops[slot.index] is not ABSENT
                ]:
                    self._shards.apply_pending(number)
                    flat = bucket.empty()
                    flat[bucket.start : bucket.stop] = self._shards.shard(number).flat
                    router.start_gather(FlatView.of([flat]), bucket.bounds)
                    router.finish()
                    for slot in present:
                        average = slot.unflatten(flat[slot.offset : slot.offset + slot.numel])
                        if slot.param.grad is None:
                            self.set_full_grad(slot.index, average)
                        else:
                            slot.param.grad.copy_(average)
            self._shards.forget_norms()
