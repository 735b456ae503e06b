"""Scaling the gradients of backward passes that a parameter's own engine did not start.

`engine.backward` scales the loss. A bare `loss.backward()`, or another engine's backward, can only
be met at the parameters.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._torch_private import is_accumulating_gradient

from ._loss_scale import LossScaler

# Not thread-local, since autograd runs a GPU's hooks on a thread of its own.
_running: list["BackwardScaling"] = []
# One hook a parameter: the newest engine's.
_hooks = WeakIdKeyDictionary()


@dataclass
class BackwardScaling:
    """`summed_ranks` is the number of ranks if their gradients are added up, or else 1."""

    scaler: LossScaler
    summed_ranks: int
    accumulation_steps: int
    loss_was_scaled: bool = False

    @property
    def gain(self) -> float:
        return self.scaler.cur_scale * self.summed_ranks

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around a backward pass whose loss was multiplied by `gain`."""
        _running.append(self)
        try:
            yield
        finally:
            _running.pop()

    def watch(self, params: Iterable[Tensor]) -> list[RemovableHandle]:
        ours = weakref.ref(self)

        @unserializable_hook  # type: ignore[untyped-decorator]
        def rescale(grad: Tensor | None) -> Tensor | None:
            scaling = ours()
            # torch.autograd.grad runs this hook too, and must get the true gradient.
            if scaling is None or grad is None or not is_accumulating_gradient():
                return None
            factor = scaling._missing_factor()
            return None if factor == 1 else grad * factor

        handles = []
        for param in params:
            if param in _hooks:
                _hooks.pop(param).remove()
            if param.is_floating_point() or param.is_complex():
                was_trainable = param.requires_grad  # a frozen one may be unfrozen later
                handles.append(param.requires_grad_().register_hook(rescale))
                param.requires_grad_(was_trainable)
                _hooks[param] = handles[-1]
        return handles

    def _missing_factor(self) -> float:
        if _running:
            return self.gain / _running[-1].gain
        if self.scaler.is_needed and not self.loss_was_scaled:
            raise RuntimeError(
                "fp16 needs a scaled loss. Call engine.backward(loss) or "
                "engine.scale(loss).backward(), not loss.backward()."
            )
        return self.summed_ranks / self.accumulation_steps
