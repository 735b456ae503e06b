"""Stage 2: each rank keeps a shard of the averaged gradients."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import Tensor

from shardwise._comm.flat import FlatView
from shardwise._comm.sync import Meeting
from shardwise._grads import norms
from shardwise._grads.calls import SCHEDULED, WIDENED, Call, Operation
from shardwise._grads.coordinator import Coordinator
from shardwise._grads.edits import ABSENT, WRITTEN
from shardwise._grads.full_grad import Use
from shardwise._grads.grad_tensor import GradientHandle
from shardwise._grads.member import Member
from shardwise._grads.reducer import HandleOwner
from shardwise._grads.stages import Gradients, multiply_


class ShardedGradients(Gradients):
    """They are averaged during backward, and `p.grad` is a handle."""

    def __init__(self, member: Member, coordinator: Coordinator, owner: HandleOwner) -> None:
        super().__init__(member, coordinator)
        self._owner, self._shards = owner, member.local.shards

    def _meet(self, operation: Operation, argument: float = 0.0, skips: bool = False) -> Meeting:
        self._coordinator.require_idle(operation.value)
        self._keep_assignments()
        self._member.refresh(rebind=operation is Operation.STEP)
        self._owner.reduce_pending()
        with self._owner.syncing(True):
            call = Call(operation, self._member.serial, argument)
            return self._coordinator.meet(call, is_fresh=True, skips=skips)

    def reduce(self) -> None:
        self._owner.reduce_pending()

    def norm(self, order: float) -> Tensor:
        self._meet(Operation.CLIP)
        if self.exposed is not None:
            self._shards.forget_powers()
        each = self._owner.norms(self.parameters.members, order, has_met=True)
        return norms.root(norms.total_power([each], order, self._device), order)

    def multiply(self, factor: float | Tensor) -> None:
        self._member.refresh()
        self._owner.multiply(self.parameters.members, factor)
        if self.exposed is not None:
            self.expose()

    def meet_for_update(self, skips: bool) -> Meeting | None:
        return self._meet(Operation.STEP, skips=skips)

    @contextmanager
    def updating(self, meeting: Meeting | None) -> Iterator[Collection[int]]:
        self._shards.carry_out_squares()
        absent = set(self._shards.by_note().get(ABSENT, ()))
        members = self.parameters.members
        self._owner.reader.end_step()
        with self._changing():
            yield [index for index in members if index not in absent] if absent else members
        if len(members) < len(self.parameters.params):  # some bucket may have been left as it was
            self._shards.forget_powers()

    def take_scale(self, numbers: list[int]) -> float:
        buckets = self.parameters.buckets
        return self._shards.take_scale([i for number in numbers for i in buckets[number].indices])

    def attach(self, number: int) -> None:
        bucket, notes = self.parameters.buckets[number], self._shards.notes
        self._shards.carry_out(number)
        grads = self._shards.shard(number).pieces
        for slot, piece, grad in zip(bucket.owned, bucket.pieces, grads, strict=True):
            if notes[slot.index] is not ABSENT:
                piece.grad = grad

    def expose(self) -> None:
        self._meet(Operation.EXPOSE)
        self.carry_out_edits()

    def carry_out_edits(self) -> None:
        """The part of `expose` that a rank which has run out of inputs does too."""
        with self._changing():
            for number in range(len(self.parameters.buckets)):
                self.attach(number)
        self._shards.forget_powers()
        self._note_exposed()

    def full_grad(self, index: int) -> Tensor | None:
        if self.exposed is not None:  # a subclass may be writing to the shards
            return self._gather_after_meeting(index)
        self._coordinator.require_idle(Operation.FULL_GRAD.value)
        self._member.refresh()
        self._owner.reduce_pending([index])
        self._coordinator.has_read = True
        if self._shards.notes[index] is WRITTEN:
            whole = self._member.local.wholes.use(index, Use.READ)
            return whole.to(self.parameters.update_dtype(index), copy=True)
        return None if self._shards.notes[index] is ABSENT else self._owner.reader.read(index)

    def _gather_after_meeting(self, index: int) -> Tensor | None:
        self._meet(Operation.FULL_GRAD, index)
        return self.gather(index)

    def gather(self, index: int) -> Tensor | None:
        """Collective, after a meeting. One gradient, whole."""
        is_absent = self._shards.notes[index] is ABSENT
        return None if is_absent else self._owner.reader.read(index, has_met=True)

    def set_full_grad(self, index: int, value: Tensor) -> None:
        value = value.detach().clone() if isinstance(value, GradientHandle) else value.detach()
        self._meet(Operation.SET_GRAD, index)
        with self._changing():
            self._shards.overwrite(index, value)
        self._member.local.wholes.refresh([index], lambda _: value)
        self._member.local.show([index])

    def forget(self) -> None:
        local, params = self._member.local, self.parameters.params
        if cleared := [index for index in local.wholes.kept if params[index].grad is None]:
            local.forget(cleared)  # now, so that they take no memory during the forward pass

    def _changing(self) -> AbstractContextManager[None]:
        return self._member.source.changing(self.parameters.device, is_collective=True)


class ShardedInStep(ShardedGradients):
    """`p.grad` stays an ordinary local tensor. The shards are filled for one step, or one call."""

    _is_reduced = False

    def reduce(self) -> None:
        member = self._member
        member.refresh()
        member.local.clear()
        grads = self._ordinary()
        member.local.pending.update((index, grad.detach()) for index, grad in grads.items())
        widens = any(grad.dtype != self.parameters.params[i].dtype for i, grad in grads.items())
        self._coordinator.reduce_now(member, WIDENED if widens else SCHEDULED)
        self._is_reduced = True

    def forget(self) -> None:
        if self._is_reduced:
            self._is_reduced = False
            self._member.local.clear()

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

    def meet_for_update(self, skips: bool) -> Meeting | None:
        if not self._is_reduced:
            self.reduce()
        return super().meet_for_update(skips)

    @contextmanager
    def updating(self, meeting: Meeting | None) -> Iterator[Collection[int]]:
        with super().updating(meeting) as present:
            yield present
        self._is_reduced = False
        self._member.local.clear()

    def full_grad(self, index: int) -> Tensor | None:
        with self._reduced():
            return self._gather_after_meeting(index)

    def set_full_grad(self, index: int, value: Tensor) -> None:
        Gradients.set_full_grad(self, index, value)

    def average_in_place(self) -> None:
        """Collective. Make each `p.grad` the average, as DDP would, a bucket at a time."""
        route, notes = self._member.route, self._shards.notes
        with self._reduced(), self._coordinator.exchanging(Operation.FULL_GRAD):
            for number, bucket in enumerate(self.parameters.buckets):
                if present := [slot for slot in bucket.slots if notes[slot.index] is not ABSENT]:
                    self._shards.carry_out(number)
                    flat = bucket.empty()
                    flat[bucket.start : bucket.stop] = self._shards.shard(number).flat
                    route.start_gather(FlatView.of([flat]), bucket.bounds)
                    route.finish()
                    for slot in present:
                        average = slot.unflatten(flat[slot.offset : slot.offset + slot.numel])
                        if slot.param.grad is None:
                            self.set_full_grad(slot.index, average)
                        else:
                            slot.param.grad.copy_(average)
            self._shards.forget_powers()
