"""Stage 1, and one rank: gradients are ordinary tensors that are the same everywhere."""

import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from shardwise import _torch_private
from shardwise._gradients import norms
from shardwise._gradients.disagreements import NOT_AVERAGED
from shardwise._gradients.roll_call import OutOfStepError
from shardwise._parameters import Parameters
from shardwise._stages.base import Attached, Gradients
from shardwise._transport.group import Group, as_real

_SAMPLES = 4096
# Ranks may sum in another order. The norm is summed in float32, the sample in float64.
_TOLERANCES = np.array([1e-3, 1e-6])


class Stage1(Gradients):
    def __init__(self, parameters: Parameters, group: Group) -> None:
        super().__init__(parameters)
        self._group = group
        self._trainable = b""
        self._checked: set[int] = set()
        # What `before_step` saw, so that the step need not look at every parameter again.
        self._stepping: tuple[dict[int, Tensor], bytes] | None = None

    def reduce(self, factor: float) -> None:
        for grad in self.ordinary().values() if factor != 1 else ():
            grad.mul_(factor)

    def clip(self, max_norm: float, order: float) -> Tensor:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for grad in self.ordinary().values():
            if grad.numel():
                by_dtype.setdefault(grad.dtype, []).append(grad)
        if not by_dtype:
            return torch.zeros(())
        parts = torch.cat([norms.powers(grads, order) for grads in by_dtype.values()])
        norm = parts.max() if order == math.inf else parts.sum() ** (1 / order)
        if torch.float64 not in by_dtype:
            norm = norm.float()
        if max_norm != math.inf:
            factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
            for grads in by_dtype.values():
                _torch_private.foreach_mul_(grads, factor)
        return norm

    def full_grad(self, index: int) -> Tensor | None:
        grad = self.buffers.params[index].grad
        return None if grad is None else grad.detach().clone()

    def set_full_grad(self, index: int, value: Tensor) -> None:
        self.set_ordinary(index, value)

    def expose(self) -> None:
        self._attach(self.ordinary())

    def _attach(self, grads: Mapping[int, Tensor]) -> None:
        self.parameters.place(grads)
        for slot, weight in self.parameters.local.pieces():
            # One that is set was exposed, and may be a copy with edits.
            if weight.grad is None and (grad := grads.get(slot.index)) is not None:
                piece = slot.cut(grad)
                weight.grad = piece if piece.dtype is weight.dtype else piece.to(weight.dtype)

    def _trainable_now(self) -> bytes:
        return bytes([param.requires_grad for param in self.buffers.params])

    def before_step(self) -> int:
        self._stepping = self.ordinary(), self._trainable_now()
        return zlib.crc32(np.array(list(self._stepping[0])).tobytes() + self._stepping[1])

    @contextmanager
    def attached(self, source: int | None) -> Iterator[Attached]:
        stepping, self._stepping = self._stepping, None
        with nullcontext() if source is None else self._borrowed_from(source):
            if stepping is None or source is not None:
                grads = self.ordinary()
            else:
                grads = stepping[0]
                self._check_are_averaged(*stepping)
            self._attach(grads)
            yield Attached(list(grads))

    def _check_are_averaged(self, grads: Mapping[int, Tensor], trainable: bytes) -> None:
        """Collective, whenever the set of trained parameters has changed."""
        if trainable == self._trainable and self._checked.issuperset(grads):
            return
        if grads:
            own = torch.stack([_checksums(grad) for grad in grads.values()]).cpu().numpy()
            own = np.nan_to_num(own, nan=-1, posinf=-1, neginf=-1)
            both = self._group.all_reduce(np.stack([own, -own]), "max")
            differs = (both[0] + both[1] > _TOLERANCES * np.abs(both[0, :, :1])).any(axis=1)
            if differs.any():
                label = self.parameters.label(list(grads)[int(differs.argmax())])
                raise OutOfStepError(
                    f"The gradient of {label} differs between ranks. {NOT_AVERAGED}"
                )
        self._trainable = trainable
        self._checked.update(grads)

    @contextmanager
    def _borrowed_from(self, source: int) -> Iterator[None]:
        """Collective. DDP gives no gradients to a rank that has run out of inputs."""
        params = self.buffers.params
        wanted = self._group.broadcast_object(set(self.ordinary()), source)
        own = [param.grad for param in params]
        try:
            for index, param in enumerate(params) if self._group.rank != source else ():
                param.grad = torch.empty_like(param) if index in wanted else None
            self._group.copy_tensors(list(self.ordinary().values()), source)
            yield
        finally:
            for param, grad in zip(params, own, strict=True):
                param.grad = grad


def _checksums(grad: Tensor) -> Tensor:
    """The norm, and a weighted sample that also sees elements trade places."""
    flat = as_real(grad.detach()).reshape(-1)
    if not flat.numel():
        return flat.new_zeros(2, dtype=torch.float64)
    sample = flat[:: -(-len(flat) // _SAMPLES)].double()
    weights = torch.arange(len(sample), dtype=torch.float64, device=flat.device).cos()
    return torch.stack([norms.powers([flat])[0].sqrt(), sample.dot(weights)])
