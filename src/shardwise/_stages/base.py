"""The contract between the engine and a stage."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._gradients.round import sparse_message
from shardwise._parameters import Parameters


class Attached(NamedTuple):
    # The parameters that have a gradient.
    present: list[int]
    # What the update must still multiply the pieces' gradients by, in place.
    scale: float = 1.0


class Gradients(ABC):
    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.buffers = parameters, parameters.buffers

    @abstractmethod
    def reduce(self, factor: float) -> None:
        """Finish averaging, and scale by `factor`."""

    @abstractmethod
    def clip(self, max_norm: float, order: float) -> Tensor: ...

    @abstractmethod
    def full_grad(self, index: int) -> Tensor | None: ...

    @abstractmethod
    def set_full_grad(self, index: int, value: Tensor) -> None: ...

    @abstractmethod
    def expose(self) -> None:
        """Set `.grad` on the inner optimizer's pieces, where a subclass may edit it."""

    @abstractmethod
    def before_step(self) -> int:
        """Gives a number that must be the same on all ranks for the step to go ahead."""

    @abstractmethod
    def attached(self, source: int | None) -> AbstractContextManager[Attached]:
        """Set `.grad` on the pieces for an update.

        `source` is set if some ranks have run out of inputs, and is one that has not.
        """

    def ordinary(self) -> dict[int, Tensor]:
        """Each `p.grad` that is set."""
        found, params = {}, self.buffers.params
        for members in self.parameters.membership:
            for index in members:
                if (grad := params[index].grad) is not None:
                    if grad.is_sparse:
                        raise RuntimeError(sparse_message(self.parameters.label(index)))
                    found[index] = grad
        return found

    def set_ordinary(self, index: int, value: Tensor) -> None:
        param = self.buffers.params[index]
        param.grad = torch.empty_like(param).copy_(value.detach())
