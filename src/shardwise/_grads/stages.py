"""What a step needs from the gradients at any stage, and stage 1, where they are ordinary."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from shardwise._comm.group import Group, OutOfStepError
from shardwise._comm.replicated import broadcast_tensors
from shardwise._comm.sync import SyncPoint, broadcast_object, fingerprint, sync_ranks
from shardwise._grads import norms
from shardwise._grads.calls import NOT_AVERAGED, Call, Operation, sparse_message
from shardwise._grads.coordinator import Coordinator
from shardwise._grads.member import Reducer
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU, as_real, widest_float

# Elements of a gradient in its checksum: enough to see a difference, and too few to cost time.
_SAMPLES = 4096
# Ranks may sum in another order. The norm is summed in float32, the sample in float64.
_TOLERANCES = np.array([1e-3, 1e-6])


class Gradients(ABC):
    """One optimizer's gradients. On several ranks, all but `multiply` may be collective."""

    def __init__(self, reducer: Reducer, coordinator: Coordinator) -> None:
        self.parameters, self._reducer, self._coordinator = reducer.parameters, reducer, coordinator
        # While a subclass may edit them: each piece, and the gradient that it was given.
        self.exposed: list[tuple[Tensor, Tensor | None]] | None = None

    def reduce(self) -> None:  # noqa: B027
        """Finish averaging."""

    @abstractmethod
    def norm(self, order: float) -> Tensor:
        """Of all the averaged gradients together, on their device."""

    @abstractmethod
    def multiply(self, factor: float | Tensor) -> None: ...

    def multiply_in_update(self, factor: float | Tensor) -> None:
        """Just before the update, and in its precision."""
        self.multiply(factor)

    @abstractmethod
    def sync_for_update(self, skips: bool) -> SyncPoint | None:
        """See that all ranks make the same update. None on one rank."""

    @abstractmethod
    @contextmanager
    def updating(self, sync_point: SyncPoint | None) -> Iterator[Collection[int]]:
        """Gives the parameters that have a gradient. Inside, `attach` works."""

    @abstractmethod
    def attach(self, number: int) -> None:
        """Set `.grad` on a bucket's pieces."""

    def take_scale(self, numbers: list[int]) -> float:
        """Before `attach`. A factor that is due on these buckets, which the caller now applies."""
        return 1.0

    @abstractmethod
    def full_grad(self, index: int) -> Tensor | None: ...

    def set_full_grad(self, index: int, value: Tensor) -> None:
        param = self.parameters.params[index]
        param.grad = torch.empty_like(param).copy_(value.detach())

    def forget(self) -> None:  # noqa: B027
        """`zero_grad` has been called."""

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
        """A write into an exposed gradient is seen, but `piece.grad = other` must be copied."""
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
        """Each `p.grad` that is set, and is to be the same on all ranks."""
        found, params = {}, self.parameters.params
        for index in self.parameters.members:
            if (grad := params[index].grad) is not None and index not in self.parameters.ignored:
                if grad.is_sparse:
                    raise RuntimeError(sparse_message(self.parameters.label(index)))
                found[index] = grad
        return found


class ReplicatedGradients(Gradients):
    """DDP, or the user, has averaged them. A piece's gradient is a slice of `p.grad`."""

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
        return None if grad is None else grad.detach().clone()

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
        """Collective, and waits for the device; so only when the trained set has changed."""
        trainable = self.parameters.trainable()
        if trainable == self._trainable and self._compared.issuperset(grads):
            return
        if grads:
            own = torch.stack([_checksums(grad) for grad in grads.values()]).cpu()
            own = own.nan_to_num(nan=-1, posinf=-1, neginf=-1)
            highest, spread = (each.numpy() for each in self._group.highest_and_spread(own))
            differs = (spread > _TOLERANCES * np.abs(highest[:, :1])).any(axis=1)
            if differs.any():
                label = self.parameters.label(list(grads)[int(differs.argmax())])
                raise OutOfStepError(
                    f"The gradient of {label} differs between ranks. {NOT_AVERAGED}"
                )
        self._trainable = trainable
        self._compared.update(grads)

    def _borrowed_from(self, source: int) -> dict[int, Tensor]:
        """Collective. DDP gives no gradients to a rank that has run out of inputs."""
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
    """The norm, and a weighted sample that also sees elements trade places."""
    flat, wide = as_real(grad.detach()).reshape(-1), widest_float(grad.device)
    if not flat.numel():
        return flat.new_zeros(2, dtype=wide)
    sample = flat[:: -(-len(flat) // _SAMPLES)].to(wide)
    weights = torch.arange(len(sample), dtype=wide, device=flat.device).cos()
    return torch.stack([norms.partial_norms([flat])[0].sqrt(), sample.dot(weights)])
