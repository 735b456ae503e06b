"""Scaling the gradients of backward passes that a parameter's own engine did not start.

`engine.backward` scales the loss. For a bare `loss.backward()`, or another engine's backward, hooks
on the parameters scale the gradients instead.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from ._loss_scale import LossScaler

# Not thread-local, since autograd runs a GPU's hooks on a thread of its own.
_running: list["BackwardScaling"] = []
# Each parameter has one hook, that of the newest engine, or its gradient would be scaled twice.
_hooks = WeakIdKeyDictionary()


@dataclass
class BackwardScaling:
    """The factors by which one engine scales its gradients, and the hooks that apply them.

    `summed_ranks` is the number of ranks if their gradients are added up, or else 1.
    """

    scaler: LossScaler
    summed_ranks: int
    accumulation_steps: int
    loss_was_scaled: bool = False
    _handles: list[RemovableHandle] = field(default_factory=list)

    @property
    def gain(self) -> float:
        return self.scaler.cur_scale * self.summed_ranks

    @contextmanager
    def running(self) -> Iterator[None]:
        """Mark a backward pass whose loss has already been multiplied by `gain`."""
        _running.append(self)
        try:
            yield
        finally:
            _running.pop()

    def watch(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if param in _hooks:
                _hooks.pop(param).remove()
            if param.is_floating_point() or param.is_complex():
                was_trainable = param.requires_grad  # a frozen one may be unfrozen later
                hook = unserializable_hook(_Rescaler(weakref.ref(self), weakref.ref(param)))
                _hooks[param] = param.requires_grad_().register_hook(hook)
                param.requires_grad_(was_trainable)
                self._handles.append(_hooks[param])

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def missing_factor(self) -> float:
        if _running:
            return self.gain / _running[-1].gain
        if self.scaler.is_needed and not self.loss_was_scaled:
            raise RuntimeError(
                "fp16 needs a scaled loss. Call engine.backward(loss) or "
                "engine.scale(loss).backward(), not loss.backward()."
            )
        return self.summed_ranks / self.accumulation_steps


@dataclass
class _Rescaler:
    """A tensor hook that rescales a gradient on its way into `p.grad`.

    `torch.autograd.grad` runs tensor hooks too, and must get the true gradient. So this hook only
    arms another on the node that writes `p.grad`, which runs next or not at all.
    """

    scaling: "weakref.ref[BackwardScaling]"
    param: "weakref.ref[Tensor]"
    armed: RemovableHandle | None = None

    def __call__(self, _: Tensor) -> None:
        self._disarm()
        scaling, param = self.scaling(), self.param()
        if scaling is None or param is None or (_running and _running[-1] is scaling):
            return
        # The node is found through a view, for which stage 3 would gather the weight.
        with torch.enable_grad(), torch._C.DisableTorchFunctionSubclass():
            node = torch.autograd.graph.get_gradient_edge(param).node
        self.armed = node.register_prehook(self._rescale)

    def _rescale(self, grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
        self._disarm()
        scaling, [grad] = self.scaling(), grads
        factor = 1 if scaling is None else scaling.missing_factor()
        return None if grad is None or factor == 1 else (grad * factor,)

    def _disarm(self) -> None:
        if self.armed is not None:
            self.armed.remove()
            self.armed = None
