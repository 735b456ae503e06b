"""What Accelerate must do differently when the adapter stands in for DeepSpeed.

On DeepSpeed, `accelerator.backward` also updates the weights, and `optimizer.step`, `zero_grad` and
the clips do nothing. So whatever a script does to the gradients in between is lost. Here each of
those calls does what it does under DDP.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ._engine import DeepSpeedEngine
from ._optimizer import EngineOptimizer, owner_of

_UPDATES_IN_BACKWARD = (
    "This script went on training before it had ever called optimizer.step(), so "
    "accelerator.backward has been updating the weights, as on DeepSpeed."
)


class _Loop:
    """The order of one engine's backward passes and updates, in a script that uses Accelerate.

    The update waits for `optimizer.step()`. But a script that was written for DeepSpeed alone may
    leave that call out. It shows that by going on without it, and from then on `backward` updates.
    """

    def __init__(self, engine: DeepSpeedEngine) -> None:
        self.engine = engine
        self._optimizer: EngineOptimizer = engine.optimizer  # type: ignore[assignment]
        self.unasked_updates = 0
        self._script_steps = False
        self._passes = 0
        self._hook: RemovableHandle | None = None

    def backward(self, loss: Tensor, sync_gradients: bool | None = None, **kwargs: Any) -> None:
        engine, was_due = self.engine, getattr(self._optimizer, "is_update_due", False)
        if sync_gradients is not None:  # older releases of Accelerate let the engine count
            engine.set_gradient_accumulation_boundary(sync_gradients)
        engine.backward(loss, **kwargs)
        self._passes += 1
        if not engine.is_gradient_accumulation_boundary():
            if self._script_steps:
                self._optimizer.is_update_due = False
            if sync_gradients is None:
                engine.step()
            return
        self._optimizer.is_update_due = True
        # A script that accumulates by hand has as many passes as the config names, and then steps.
        beyond = self._passes - engine.gradient_accumulation_steps()
        if self._script_steps or (beyond < 0 and not self.unasked_updates):
            return
        if self.unasked_updates or (was_due and beyond > 0):
            self._update_unasked()
        elif self._hook is None:
            self._hook = engine.register_forward_pre_hook(self._before_pass)

    def step(self) -> None:
        if self.unasked_updates > 1:
            raise RuntimeError(
                f"{_UPDATES_IN_BACKWARD} That made {self.unasked_updates} updates, where this call "
                "asks for one. To accumulate gradients, use accelerator.accumulate(model); or call "
                "optimizer.step() once before the loop, which changes no weight."
            )
        self._script_steps, self.unasked_updates = True, 0
        self._update()

    def zero_grad(self) -> None:
        """Drop the gradients of an update that the script skips."""
        if self._script_steps and self._optimizer.is_update_due:
            self._optimizer.zero_grad()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_pass(self, *_: Any) -> None:
        if torch.is_grad_enabled() and self._optimizer.is_update_due:
            self._update_unasked()

    def _update_unasked(self) -> None:
        self.unasked_updates += 1
        self._update()

    def _update(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        if self._optimizer.is_update_due:
            self.engine.step()


# By the id of the engine's optimizer. Accelerate's wrapper of the engine keeps each alive.
_loops: "weakref.WeakValueDictionary[int, _Loop]" = weakref.WeakValueDictionary()


def _loop_of(wrapper: Any) -> _Loop:
    """The loop of Accelerate's `DeepSpeedEngineWrapper`, whose engine a script may replace."""
    loop: _Loop | None = vars(wrapper).get("_loop")
    if loop is None or loop.engine is not wrapper.engine:
        key = id(wrapper.engine.optimizer)
        loop = wrapper._loop = _loops.setdefault(key, _Loop(wrapper.engine))
    return loop


def _defer_updates(module: ModuleType) -> None:
    build = module.DeepSpeedEngineWrapper.__init__

    def build_with_loop(self: Any, engine: DeepSpeedEngine) -> None:
        build(self, engine)
        _loop_of(self)

    def backward(self: Any, loss: Tensor, **kwargs: Any) -> None:
        _loop_of(self).backward(loss, **kwargs)

    # Accelerate drives only one of several engines. The script steps any other itself.
    def step(self: Any) -> None:
        if loop := _loops.get(id(self.optimizer)):
            loop.step()

    def zero_grad(self: Any, set_to_none: bool | None = None) -> None:
        if loop := _loops.get(id(self.optimizer)):
            loop.zero_grad()

    module.DeepSpeedEngineWrapper.__init__ = build_with_loop
    module.DeepSpeedEngineWrapper.backward = backward
    module.DeepSpeedOptimizerWrapper.step = step
    module.DeepSpeedOptimizerWrapper.zero_grad = zero_grad


def _optimizer_for(params: list[Tensor]) -> EngineOptimizer | None:
    """The optimizer of the engine that trains these parameters, if one does."""
    trained = (param for param in params if param.requires_grad)
    found = next(filter(None, map(owner_of, trained)), None)
    if (loop := _loops.get(id(found))) and loop.unasked_updates:
        warnings.warn(
            f"{_UPDATES_IN_BACKWARD} So this clip comes too late. Call optimizer.step() after it.",
            stacklevel=4,
        )
    return found


def _clip_grad_norm(
    accelerator: Any, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
) -> Tensor | None:
    params = _listed(parameters)
    if optimizer := _optimizer_for(params):
        return optimizer.clip_before_step(params, float(max_norm), float(norm_type))
    return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type)


def _clip_grad_value(
    accelerator: Any, parameters: Tensor | Iterable[Tensor], clip_value: float
) -> None:
    params = _listed(parameters)
    optimizer = _optimizer_for(params)
    if any(param.grad is not None for param in params):
        scale = optimizer.unscale_gradients() if optimizer else 1.0
        torch.nn.utils.clip_grad_value_(params, clip_value * scale)


def _unscale_gradients(accelerator: Any, optimizer: Any = None) -> None:
    given = accelerator._optimizers if optimizer is None else optimizer
    for each in given if isinstance(given, list | tuple) else [given]:
        if isinstance(inner := getattr(each, "optimizer", None), EngineOptimizer):
            inner.unscale_gradients()


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _replace_under_deepspeed(cls: type, name: str, ours: Callable[..., Any]) -> None:
    theirs = getattr(cls, name)

    @functools.wraps(theirs)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if self.distributed_type == "DEEPSPEED" else theirs)(self, *args, **kwargs)

    setattr(cls, name, method)


def _adjust_accelerator(module: ModuleType) -> None:
    _replace_under_deepspeed(module.Accelerator, "clip_grad_norm_", _clip_grad_norm)
    _replace_under_deepspeed(module.Accelerator, "clip_grad_value_", _clip_grad_value)
    _replace_under_deepspeed(module.Accelerator, "unscale_gradients", _unscale_gradients)
    # For offload it would turn SGD, Adafactor or 8-bit Adam into plain Adam. Here any will do.
    vars(module)["map_pytorch_optim_to_deepspeed"] = lambda optimizer: optimizer


# By a module's name: what is called once, when both it and the adapter have been imported.
ADJUSTMENTS: dict[str, Callable[[ModuleType], None]] = {
    "accelerate.accelerator": _adjust_accelerator,
    "accelerate.utils.deepspeed": _defer_updates,
}
