"""Gradients at stage 1, or on one rank: ordinary tensors that are the same everywhere."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from shardwise import _torch_private
from shardwise._gradients import norms
from shardwise._gradients.disagreements import NOT_AVERAGED
from shardwise._gradients.roll_call import OutOfStepError
from shardwise._gradients.round import sparse_message
from shardwise._parameters import Parameters
from shardwise._sync import fingerprint
from shardwise._transport.group import Group, as_real

_SAMPLES = 4096
# Ranks may sum in another order. The sample is summed in float64, the norm in float32.
_TOLERANCES = np.array([1e-3, 1e-6])


class ReplicatedGradients:
    def __init__(self, parameters: Parameters, group: Group) -> None:
        self._parameters, self._params = parameters, parameters.buffers.params
        self._group = group
        self._trainable: list[bool] = []
        self._checked: set[int] = set()

    def present(self) -> dict[int, Tensor]:
        found = {}
        for members in self._parameters.membership:
            for index in members:
                if (grad := self._params[index].grad) is not None:
                    if grad.is_sparse:
                        raise RuntimeError(sparse_message(self._parameters.label(index)))
                    found[index] = grad
        return found

    def fingerprint(self, grads: dict[int, Tensor]) -> int:
        return fingerprint(
            f"{list(grads)} {bytes(param.requires_grad for param in self._params)!r}"
        )

    def check_are_averaged(self, grads: dict[int, Tensor]) -> None:
        """Collective, whenever the set of trained parameters has changed."""
        trainable = [param.requires_grad for param in self._params]
        if trainable == self._trainable and self._checked.issuperset(grads):
            return
        if grads:
            own = torch.stack([_checksums(grad) for grad in grads.values()]).cpu().numpy()
            own = np.nan_to_num(own, nan=-1, posinf=-1, neginf=-1)
            both = self._group.all_reduce(np.stack([own, -own]), "max")
            differs = (both[0] + both[1] > _TOLERANCES * np.abs(both[0, :, :1])).any(axis=1)
            if differs.any():
                label = self._parameters.label(list(grads)[int(differs.argmax())])
                raise OutOfStepError(
                    f"The gradient of {label} differs between ranks. {NOT_AVERAGED}"
                )
        self._trainable = trainable
        self._checked.update(grads)

    @contextmanager
    def shared_from(self, source: int) -> Iterator[None]:
        """Collective. DDP gives no gradients to a rank that has joined, so it borrows them."""
        is_source = self._group.rank == source
        indices = self._group.broadcast_object(list(self.present()) if is_source else None, source)
        own = [param.grad for param in self._params]
        try:
            if not is_source:
                wanted = set(indices)
                for index, param in enumerate(self._params):
                    param.grad = torch.empty_like(param) if index in wanted else None
            self._group.copy_tensors(list(self.present().values()), source)
            yield
        finally:
            for param, grad in zip(self._params, own, strict=True):
                param.grad = grad

    def clip(self, max_norm: float, order: float) -> Tensor:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for grad in self.present().values():
            if grad.numel():
                by_dtype.setdefault(grad.dtype, []).append(grad)
        if not by_dtype:
            return torch.zeros(())
        parts = torch.cat([norms.powers(grads, order) for grads in by_dtype.values()])
        norm = parts.max() if order == np.inf else parts.sum() ** (1 / order)
        if torch.float64 not in by_dtype:
            norm = norm.float()
        if max_norm != np.inf:
            factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
            for grads in by_dtype.values():
                _torch_private.foreach_mul_(grads, factor)
        return norm


def _checksums(grad: Tensor) -> Tensor:
    """The norm, and a weighted sample that also sees elements trade places."""
    flat = as_real(grad.detach()).reshape(-1)
    if not flat.numel():
        return flat.new_zeros(2, dtype=torch.float64)
    sample = flat[:: -(-len(flat) // _SAMPLES)].double()
    weights = torch.arange(len(sample), dtype=torch.float64, device=flat.device).cos()
    return torch.stack([norms.powers([flat])[0].sqrt(), sample.dot(weights)])
