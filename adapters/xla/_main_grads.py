"""`use_grad_acc_hook`: gradients add up in `param.main_grad`, in the optimizer's dtype."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

_live: "weakref.WeakSet[MainGrads]" = weakref.WeakSet()


class MainGrads:
    def __init__(self) -> None:
        self._params: dict[Tensor, RemovableHandle] = {}
        weakref.finalize(self, _release, self._params).atexit = False
        _live.add(self)

    def watch(self, params: Iterable[Tensor], dtype: torch.dtype) -> None:
        for param in params:
            if not param.is_floating_point():
                continue
            # A frozen parameter gets its hook too, so unfreezing it needs no call.
            was_trainable = param.requires_grad
            param.requires_grad_(True)
            hook = partial(_accumulate, torch.promote_types(dtype, param.dtype))
            self._params[param] = param.register_post_accumulate_grad_hook(hook)
            param.requires_grad_(was_trainable)

    def close(self) -> None:
        _release(self._params)

    def zero(self, set_to_none: bool) -> None:
        for param in self._params:
            if set_to_none:
                vars(param).pop("main_grad", None)
            elif (main := vars(param).get("main_grad")) is not None:
                main.zero_()

    @contextmanager
    def as_grads(self) -> Iterator[None]:
        """Show each `main_grad` as `.grad`, where the core looks for it."""
        lent = [p for p in self._params if p.grad is None and "main_grad" in vars(p)]
        for param in lent:
            # Through `.data`, since `.grad` itself takes only the parameter's dtype.
            param.grad = param.new_empty(()).expand_as(param)
            param.grad.data = vars(param)["main_grad"]
        try:
            yield
        finally:
            for param in lent:
                param.grad = None


def release_earlier(params: Iterable[Tensor]) -> None:
    """A newer optimizer takes these over; an older one's hooks would hide their gradients."""
    taken = set(params)
    for other in list(_live):
        if not taken.isdisjoint(other._params):
            other.close()


def _accumulate(dtype: torch.dtype, param: Any) -> None:
    if param.grad is None:
        return
    if "main_grad" not in vars(param):
        param.main_grad = torch.zeros_like(param, dtype=dtype)
    param.main_grad.add_(param.grad.detach())
    param.grad = None


def _release(params: dict[Tensor, RemovableHandle]) -> None:
    while params:
        param, hook = params.popitem()
        hook.remove()
        vars(param).pop("main_grad", None)
