"""What a step needs from the gradients, at each stage.

At stage 1 they are ordinary tensors that DDP has averaged. At stages 2 and 3 they are in the
reducer's shards.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor

from shardwise._comm.group import Group, OutOfStepError
from shardwise._comm.replicated import broadcast_tensors
from shardwise._comm.sync import SyncPoint, broadcast_object, fingerprint, sync_ranks
from shardwise._comm.transport import FlatView
from shardwise._grads import mesh_grads, norms
from shardwise._grads.calls import SCHEDULED, WIDENED, Call, Operation
from shardwise._grads.consistency import NOT_AVERAGED, sparse_message
from shardwise._grads.coordinator import Coordinator
from shardwise._grads.full_grad import Access
from shardwise._grads.grad_tensor import GradTensor
from shardwise._grads.reducer import Reducer
from shardwise._grads.shards import ABSENT, WRITTEN
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU, as_real, widest_float

# Elements of a gradient in its checksum: enough to see a difference, and too few to cost time.
_SAMPLES = 4096
# Ranks may sum in another order. The norm is summed in float32, the sample in float64.
_TOLERANCES = np.array([1e-3, 1e-6])


class Gradients(ABC):
    """One optimizer's gradients, as step.py uses them. All but `multiply` may be collective."""

    def __init__(self, reducer: Reducer, coordinator: Coordinator) -> None:
        self.parameters, self._reducer, self._coordinator = reducer.parameters, reducer, coordinator
        # While a subclass may edit them: each piece, and the gradient that it was given.
        self.exposed: list[tuple[Tensor, Tensor | None]] | None = None

    def reduce(self) -> None:  # noqa: B027
        """Finish averaging."""

    @abstractmethod
    def norm(self, order: float) -> Tensor:
        """Return the norm of all the averaged gradients together, on their device."""

    @abstractmethod
    def multiply(self, factor: float | Tensor) -> None: ...

    def multiply_in_update(self, factor: float | Tensor) -> None:
        """Multiply the gradients just before the update, and in its precision."""
        self.multiply(factor)

    @abstractmethod
    def sync_for_update(self, skips: bool) -> SyncPoint | None:
        """Check at a sync point that all ranks make the same update. Returns None on one rank."""

    @abstractmethod
    @contextmanager
    def updating(self, sync_point: SyncPoint | None) -> Iterator[Collection[int]]:
        """Yield the parameters that have a gradient. `attach` works inside."""

    @abstractmethod
    def attach(self, number: int) -> None:
        """Set `.grad` on a bucket's pieces."""

    def take_scale(self, numbers: list[int]) -> float | Tensor:
        """Return a factor that is pending on these buckets, and leave it to the caller to apply."""
        return 1.0

    @abstractmethod
    def full_grad(self, index: int) -> Tensor | None: ...

    def set_full_grad(self, index: int, value: Tensor) -> None:
        param = self.parameters.params[index]
        local = self._reducer.to_local(index, value.detach())
        own = torch.empty_like(self.parameters.local(index)).copy_(local)
        param.grad = self._reducer.to_placed(index, own)

    def forget(self) -> None:  # noqa: B027
        """Free what `zero_grad` has made needless."""

    @abstractmethod
    def expose(self) -> None:
        """Set `.grad` on all pieces. Until `hide`, edits to those count."""

    def hide(self) -> None:
        for piece, _ in self.exposed or ():
            piece.grad = None
        self.exposed = None

    def _record_exposed(self) -> None:
        buckets = self.parameters.buckets
        self.exposed = [(piece, piece.grad) for bucket in buckets for piece in bucket.pieces]

    def _keep_assignments(self) -> None:
        """Copy what was assigned to an exposed `piece.grad`, since only in-place writes show."""
        for piece, given in self.exposed or ():
            if piece.grad is given:
                continue
            if piece.grad is None or given is None:
                raise RuntimeError(
                    "A piece in the inner optimizer lost or gained its gradient between the phases "
                    "of step. Set the model's own p.grad, before _reduce_gradients."
                )
            piece.grad = given.copy_(piece.grad)

    @property
    def _device(self) -> torch.device:
        return self.parameters.device or CPU

    def _ordinary(self) -> dict[int, Tensor]:
        """Return each `p.grad` that is set, and is to be the same on all ranks."""
        found, params, mesh = {}, self.parameters.params, self.parameters.mesh
        for index in self.parameters.members:
            if (grad := params[index].grad) is not None and index not in self.parameters.ignored:
                if grad.is_sparse:
                    raise RuntimeError(sparse_message(self.parameters.label(index)))
                found[index] = (
                    grad if mesh is None else mesh_grads.settled_local(mesh, params[index], grad)
                )
        return found


class ReplicatedGradients(Gradients):
    """Stage 1: DDP or the user has averaged them. A piece's gradient is a slice of `p.grad`."""

    def __init__(self, reducer: Reducer, coordinator: Coordinator) -> None:
        super().__init__(reducer, coordinator)
        self._group: Group = coordinator.group
        self._stepping: dict[int, Tensor] = {}
        self._due: float | Tensor | None = None
        # What was trainable, and had a gradient, when the ranks last compared them.
        self._trainable: list[bool] = []
        self._compared: set[int] = set()

    def _current(self) -> list[Tensor]:
        if self.exposed is None:
            return list(self._ordinary().values())
        self._keep_assignments()
        return [grad for _, grad in self.exposed if grad is not None]

    def norm(self, order: float) -> Tensor:
        if (mesh := self.parameters.mesh) is not None and self.exposed is None:
            grads = {self.parameters.params[i]: grad for i, grad in self._ordinary().items()}
            return norms.root(mesh_grads.partial_norm(mesh, grads, order, self._device), order)
        partial_norm = norms.total_partial_norm(self._current(), order, self._device)
        if self.exposed is not None and self._group.size > 1:
            sync_ranks(self._group, Operation.NORM.value)
            partial_norm = norms.all_reduce_norms_(
                partial_norm, order, self._reducer.router.shard_group
            )
        return norms.root(partial_norm, order)

    def multiply(self, factor: float | Tensor) -> None:
        multiply_(self._current(), factor)

    def multiply_in_update(self, factor: float | Tensor) -> None:
        if self.exposed is not None:
            self.multiply(factor)
        else:
            self._due = factor if self._due is None else self._due * factor

    def full_grad(self, index: int) -> Tensor | None:
        grad = self.parameters.params[index].grad
        return None if grad is None else self._reducer.to_local(index, grad.detach()).clone()

    def expose(self) -> None:
        with self._attaching(self._ordinary()):
            for number, bucket in enumerate(self.parameters.buckets):
                self.attach(number)
                # Edits must stay out of `p.grad`, which is the same on all ranks.
                for piece in bucket.pieces:
                    piece.grad = None if piece.grad is None else piece.grad.clone()
        self._record_exposed()

    def sync_for_update(self, skips: bool) -> SyncPoint | None:
        self._reducer.refresh(rebind=True)
        self._keep_assignments()
        self._stepping = self._ordinary()
        if self._group.size == 1:
            return None
        facts = fingerprint(hash((*self._stepping, *self.parameters.trainable())))
        call = Call(Operation.STEP, self._reducer.optimizer_id, facts)
        return self._coordinator.sync_ranks(call, is_fresh=True, skips=skips)

    @contextmanager
    def updating(self, sync_point: SyncPoint | None) -> Iterator[Collection[int]]:
        grads, self._stepping = self._stepping, {}
        if sync_point is not None and sync_point.has("joined"):
            grads = self._borrowed_from(int(sync_point.lowest("active_rank")))
        elif sync_point is not None:
            self._require_averaged(grads)
        with self._attaching(grads):
            yield grads.keys()

    @contextmanager
    def _attaching(self, grads: dict[int, Tensor]) -> Iterator[None]:
        self.parameters.place(grads)
        self._stepping = grads
        try:
            yield
        finally:
            self._stepping, self._due = {}, None

    def attach(self, number: int) -> None:
        bucket = self.parameters.buckets[number]
        for slot, piece in zip(bucket.owned, bucket.pieces, strict=True):
            # One that is set was exposed, and may have been edited.
            if piece.grad is None and (grad := self._stepping.get(slot.index)) is not None:
                own = slot.cut(grad).to(piece.dtype)
                piece.grad = own if self._due is None else own * self._due

    def _require_averaged(self, grads: Mapping[int, Tensor]) -> None:
        """Raise unless the ranks' gradients are equal. Collective.

        It waits for the device, so it runs only when the trained parameters have changed.
        """
        trainable = self.parameters.trainable()
        if trainable == self._trainable and self._compared.issuperset(grads):
            return
        if grads:
            own = torch.stack([_checksums(grad) for grad in grads.values()]).cpu()
            own = own.nan_to_num(nan=-1, posinf=-1, neginf=-1)
            differs = np.zeros(len(grads), dtype=bool)
            groups = list(map(self.parameters.group_of, grads))
            for group in dict.fromkeys(groups):
                places = [place for place, each in enumerate(groups) if each is group]
                highest, spread = (x.numpy() for x in group.highest_and_spread(own[places]))
                differs[places] = (spread > _TOLERANCES * np.abs(highest[:, :1])).any(axis=1)
            if self.parameters.mesh is not None:  # a DTensor's were compared among its replicas
                flags = torch.from_numpy(differs.astype(np.int32))
                differs = self._group.all_reduce_(flags, "max").numpy()
            if differs.any():
                label = self.parameters.label(list(grads)[int(differs.argmax())])
                raise OutOfStepError(
                    f"The gradient of {label} differs between ranks. {NOT_AVERAGED}"
                )
        self._trainable = trainable
        self._compared.update(grads)

    def _borrowed_from(self, source: int) -> dict[int, Tensor]:
        """Broadcast that rank's gradients, since DDP gives none to a rank that has joined."""
        grads = self._ordinary()
        dtypes = broadcast_object(self._group, {i: grad.dtype for i, grad in grads.items()}, source)
        if self._group.rank != source:
            params = self.parameters.params
            grads = {i: torch.empty_like(params[i], dtype=dtype) for i, dtype in dtypes.items()}
        broadcast_tensors(self._group, list(grads.values()), source)
        return grads


def multiply_(grads: list[Tensor], factor: float | Tensor) -> None:
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for grad in grads:
        by_dtype.setdefault(grad.dtype, []).append(grad)
    for alike in by_dtype.values():  # a list of one dtype takes one kernel
        torch_private.foreach_mul_(alike, factor)


def _checksums(grad: Tensor) -> Tensor:
    """Return a gradient's norm, and a weighted sample that also sees elements trade places."""
    flat, wide = as_real(grad.detach()).reshape(-1), widest_float(grad.device)
    if not flat.numel():
        return flat.new_zeros(2, dtype=wide)
    sample = flat[:: -(-len(flat) // _SAMPLES)].to(wide)
    weights = torch.arange(len(sample), dtype=wide, device=flat.device).cos()
    return torch.stack([norms.partial_norms([flat])[0].sqrt(), sample.dot(weights)])


class ShardedGradients(Gradients):
    """Stages 2 and 3: the reducer averages them during backward, and `p.grad` is a `GradTensor`."""

    def __init__(self, reducer: Reducer, coordinator: Coordinator) -> None:
        super().__init__(reducer, coordinator)
        self._shards = reducer.shards

    def _sync_ranks(
        self, operation: Operation, argument: float = 0.0, skips: bool = False
    ) -> SyncPoint:
        self._coordinator.require_idle(operation.value)
        self._keep_assignments()
        self._reducer.refresh(rebind=operation is Operation.STEP)
        self._reducer.reduce_accumulated()
        with self._reducer.syncing(True):
            call = Call(operation, self._reducer.optimizer_id, argument)
            return self._coordinator.sync_ranks(call, is_fresh=True, skips=skips)

    def reduce(self) -> None:
        self._reducer.reduce_accumulated()

    def norm(self, order: float) -> Tensor:
        self._sync_ranks(Operation.CLIP)
        if self.exposed is not None:
            self._shards.forget_norms()
        each = self._reducer.norms(self.parameters.members, order, all_present=True)
        return norms.root(norms.total_partial_norm([each], order, self._device), order)

    def multiply(self, factor: float | Tensor) -> None:
        self._reducer.refresh()
        self._reducer.multiply(self.parameters.members, factor)
        if self.exposed is not None:
            self.expose()

    def sync_for_update(self, skips: bool) -> SyncPoint | None:
        return self._sync_ranks(Operation.STEP, skips=skips)

    @contextmanager
    def updating(self, sync_point: SyncPoint | None) -> Iterator[Collection[int]]:
        self._shards.scale_squares()
        absent = set(self._shards.group_by_ops().get(ABSENT, ()))
        members = self.parameters.members
        if (reader := self._reducer.reader).read_in_step or reader.gathering_steps:
            reader.end_step()
        with self._changing():
            yield [index for index in members if index not in absent] if absent else members
            self._shards.send_home()
        if len(members) < len(self.parameters.params):  # some bucket may have been left as it was
            self._shards.forget_norms()

    def take_scale(self, numbers: list[int]) -> float | Tensor:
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
        """Do the part of `expose` that a rank which has run out of inputs does too."""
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
        self._reducer.reduce_accumulated([index], is_for_a_read=True)
        self._coordinator.has_read = True
        if self._shards.pending_ops[index] is WRITTEN:
            full = self._reducer.full_grads.access(index, Access.READ)
            return full.to(self.parameters.update_dtype(index), copy=True)
        return (
            None if self._shards.pending_ops[index] is ABSENT else self._reducer.reader.read(index)
        )

    def _sync_and_gather(self, index: int) -> Tensor | None:
        self._sync_ranks(Operation.FULL_GRAD, index)
        return self.gather(index)

    def gather(self, index: int) -> Tensor | None:
        """All-gather one gradient. Collective, after a sync point."""
        is_absent = self._shards.pending_ops[index] is ABSENT
        return None if is_absent else self._reducer.reader.read(index, all_present=True)

    def set_full_grad(self, index: int, value: Tensor) -> None:
        value = value.detach().clone() if isinstance(value, GradTensor) else value.detach()
        value = self._reducer.to_local(index, value)
        self._sync_ranks(Operation.SET_GRAD, index)
        with self._changing():
            self._shards.overwrite(index, value)
        self._reducer.full_grads.refresh([index], lambda _: value)
        self._reducer.install_missing([index])

    def forget(self) -> None:
        reducer, params = self._reducer, self.parameters.params
        if cleared := [index for index in reducer.full_grads.kept if params[index].grad is None]:
            reducer.forget(cleared)  # now, so that they take no memory during the forward pass
        self._coordinator.free_cleared(reducer)

    def _changing(self) -> AbstractContextManager[None]:
        return self._reducer.source.changing(self.parameters.device)


class ShardedInStep(ShardedGradients):
    """`reduce_in_step`: `p.grad` stays ordinary and local, and the shards last for one call."""

    _is_reduced = False

    def reduce(self) -> None:
        reducer = self._reducer
        reducer.refresh()
        reducer.clear()
        grads = self._ordinary()
        reducer.unreduced.update((index, grad.detach()) for index, grad in grads.items())
        widens = any(grad.dtype != self.parameters.params[i].dtype for i, grad in grads.items())
        self._coordinator.reduce_now(reducer, WIDENED if widens else SCHEDULED)
        self._is_reduced = True

    def forget(self) -> None:
        if self._is_reduced:
            self._is_reduced = False
            self._reducer.clear()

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
        self._reducer.clear()

    def full_grad(self, index: int) -> Tensor | None:
        with self._reduced():
            return self._sync_and_gather(index)

    def set_full_grad(self, index: int, value: Tensor) -> None:
        Gradients.set_full_grad(self, index, value)

    def average_in_place(self) -> None:
        """Collective. Make each `p.grad` the average, as DDP would, a bucket at a time."""
        pending_ops = self._shards.pending_ops
        with self._reduced(), self._coordinator.exchanging(Operation.FULL_GRAD):
            for number, bucket in enumerate(self.parameters.buckets):
                if present := [
                    slot for slot in bucket.slots if pending_ops[slot.index] is not ABSENT
                ]:
                    self._shards.apply_pending(number)
                    flat = bucket.empty()
                    flat[bucket.start : bucket.stop] = self._shards.shard(number).flat
                    bucket.router.start_gather(FlatView.of([flat]), bucket.bounds)
                    bucket.router.finish()
                    for slot in present:
                        average = slot.unflatten(flat[slot.offset : slot.offset + slot.numel])
                        average = self._reducer.to_placed(slot.index, average)
                        if slot.param.grad is None:
                            self.set_full_grad(slot.index, average)
                        else:
                            slot.param.grad.copy_(average)
            self._shards.forget_norms()
