"""The gradients of the optimizer's parameters that DDP is told to ignore: each rank's own."""

import math

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._grads import norms
from shardwise._grads.stages import multiply_
from shardwise._params.parameters import Parameters


class IgnoredGradients:
    """Gradients that stay ordinary tensors. Each parameter's bucket lies wholly on this rank."""

    def __init__(self, parameters: Parameters, group: Group) -> None:
        self._parameters, self._group = parameters, group
        self._due: float | Tensor | None = None

    def present(self) -> dict[int, Tensor]:
        parameters = self._parameters
        indices = sorted(parameters.ignored.intersection(parameters.members))
        return {i: grad for i in indices if (grad := parameters.params[i].grad) is not None}

    def multiply(self, factor: float | Tensor, in_update: bool = False) -> None:
        if in_update:
            self._due = factor if self._due is None else self._due * factor
        else:
            multiply_(list(self.present().values()), factor)

    def add_to_norm(self, norm: Tensor, order: float) -> Tensor:
        """Extend the norm of the averaged gradients by every rank's own gradients. Collective."""
        grads = [g.coalesce().values() if g.is_sparse else g for g in self.present().values()]
        own = norms.all_reduce_norms_(
            norms.total_partial_norm(grads, order, norm.device), order, self._group
        )
        if order == math.inf:
            return torch.maximum(own, norm)
        return norms.root(own + norm.to(own.dtype) ** order, order)

    def attach(self, number: int) -> None:
        """Set `.grad` on a bucket's one piece."""
        bucket = self._parameters.buckets[number]
        [slot], [piece] = bucket.slots, bucket.pieces
        if (grad := slot.param.grad) is not None:
            own = (grad if grad.is_sparse else slot.cut(grad)).to(piece.dtype)
            piece.grad = own if self._due is None else own * self._due

    def clear(self) -> None:
        """Drop the gradients of a rank that has joined, since they must not count again."""
        for index in self._parameters.ignored:
            self._parameters.params[index].grad = None

    def end_step(self) -> None:
        self._due = None
