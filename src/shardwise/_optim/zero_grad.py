"""Giving `zero_grad` the same arguments on our optimizers and on those of other libraries.

Other libraries' optimizers are changed in place, through instance attributes. A wrapper or a
subclass would change their type, and ZeRO implementations, this one included, choose how to shard
an optimizer by its exact type.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Optimizer = TypeVar("_Optimizer")

_SPELLINGS = ("set_to_none", "set_grads_to_None")


def resolve_set_to_none(
    set_to_none: bool | None, set_grads_to_None: bool | None, default: bool = True
) -> bool:
    """Return True to drop gradients and False to zero them, from either spelling of the option.

    None means that the argument was not given. Raises `ValueError` if the two disagree.
    """
    if set_to_none is None:
        return default if set_grads_to_None is None else bool(set_grads_to_None)
    if set_grads_to_None is not None and bool(set_to_none) != bool(set_grads_to_None):
        raise ValueError(
            f"zero_grad got set_to_none={set_to_none} and set_grads_to_None={set_grads_to_None}. "
            "These are two spellings of one option: pass only one."
        )
    return bool(set_to_none)


def normalize_optimizer(optimizer: _Optimizer) -> _Optimizer:
    """Make `zero_grad` take `set_to_none=` and `set_grads_to_None=`, and obey either.

    Works on any optimizer, whichever of the two spellings it knows, and on one that knows neither.
    With no argument, `zero_grad` keeps the optimizer's own default. Nothing is sharded: the result
    is the same object, so its type, its schedulers and all its other members stay as they are.
    """
    if isinstance(optimizer, type) or not all(
        callable(getattr(optimizer, name, None)) for name in ("step", "zero_grad")
    ):
        raise TypeError(
            "normalize_optimizer needs a built optimizer, with step() and zero_grad(), "
            f"but got {optimizer if isinstance(optimizer, type) else type(optimizer)}."
        )
    original = optimizer.zero_grad  # type: ignore[attr-defined]
    known = _spellings_of(original)
    if len(known) == len(_SPELLINGS):
        return optimizer
    if not known and not hasattr(optimizer, "param_groups"):
        raise TypeError(
            f"{type(optimizer).__name__}.zero_grad takes no set_to_none, and the object has no "
            "param_groups in which to find its gradients. Normalize the optimizer that it holds."
        )
    members = vars(optimizer)
    comes_from_class = "zero_grad" not in members and hasattr(type(optimizer), "zero_grad")
    members["zero_grad"] = _ZeroGrad(optimizer, None if comes_from_class else original)
    if isinstance(optimizer, torch.optim.Optimizer):
        members["__getstate__"] = _GetState(optimizer)
    return optimizer


def _spellings_of(zero_grad: Callable[..., Any]) -> list[str]:
    return [name for name in _SPELLINGS if name in inspect.signature(zero_grad).parameters]


class _Method:
    """A callable that is stored on an optimizer instance in place of a method.

    It refers to the optimizer weakly. A reference cycle would keep a dropped optimizer's state
    alive until the next garbage collection.
    """

    def __init__(self, optimizer: Any, *arguments: Any) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._optimizer(), *self._arguments)

    @property
    def optimizer(self) -> Any:
        optimizer = self._optimizer()
        if optimizer is None:
            raise ReferenceError("The optimizer that this method belongs to no longer exists.")
        return optimizer


class _ZeroGrad(_Method):
    """The `zero_grad` of a normalized optimizer."""

    # accelerate looks for an argument named set_to_none, so the signature spells it out.
    def __call__(
        self, set_to_none: bool | None = None, *, set_grads_to_None: bool | None = None
    ) -> None:
        optimizer = self.optimizer
        original = self._arguments[0] or type(optimizer).zero_grad.__get__(optimizer)
        if set_to_none is None and set_grads_to_None is None:
            original()
            return
        drop = resolve_set_to_none(set_to_none, set_grads_to_None)
        if known := _spellings_of(original):
            original(**{known[0]: drop})
            return
        params = [param for group in optimizer.param_groups for param in group["params"]]
        grads = [None if drop else param.grad for param in params]
        original()  # the original may clear more than the gradients
        for param, grad in zip(params, grads, strict=True):
            if grad is not None:
                grad = (grad.detach() if grad.requires_grad else grad).zero_()
            param.grad = grad


class _GetState(_Method):
    """The `__getstate__` of a normalized optimizer.

    torch pickles and copies only an optimizer's defaults, groups and state. This adds the two
    attributes that `normalize_optimizer` set, so that a copy stays normalized.
    """

    def __call__(self) -> dict[str, Any]:
        optimizer = self.optimizer
        ours = {name: vars(optimizer)[name] for name in ("zero_grad", "__getstate__")}
        kind: Any = type(optimizer)
        return {**kind.__getstate__(optimizer), **ours}
