"""`use_grad_acc_hook`: gradients add up in `param.main_grad`, in the optimizer's dtype."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardwise import ShardedOptimizer
from shardwise.integration import Controls


class MainGrads:
    """One optimizer's `main_grad` tensors, and the hooks that add gradients to them."""

    def __init__(self) -> None:
        self._hooks: list[RemovableHandle] = []
        self._sums: dict[Tensor, Tensor] = {}
        weakref.finalize(self, _release, self._hooks, self._sums).atexit = False

    def watch(
        self, params: Iterable[Tensor], dtype: torch.dtype, optimizer: ShardedOptimizer
    ) -> None:
        hook = partial(_accumulate, self._sums, dtype, weakref.ref(optimizer))
        for param in params:
            if not (param.is_floating_point() or param.is_complex()):
                continue
            # A frozen parameter gets its hook too, so unfreezing it needs no call.
            was_trainable = param.requires_grad
            param.requires_grad_(True)
            self._hooks.append(param.register_post_accumulate_grad_hook(hook))
            param.requires_grad_(was_trainable)

    def close(self) -> None:
        _release(self._hooks, self._sums)

    def zero(self, set_to_none: bool) -> None:
        if set_to_none:
            _release([], self._sums)
        for total in self._sums.values():
            total.zero_()

    @contextmanager
    def as_grads(self) -> Iterator[None]:
        """Show each `main_grad` as `.grad`, where the core looks for it."""
        lent = [param for param in self._sums if param.grad is None]
        for param in lent:
            # Through `.data`, since `.grad` itself takes only the parameter's dtype.
            param.grad = param.new_empty(()).expand_as(param)
            param.grad.data = self._sums[param]
        try:
            yield
        finally:
            for param in lent:
                param.grad = None


def _accumulate(
    sums: dict[Tensor, Tensor],
    dtype: torch.dtype,
    owner: "weakref.ref[ShardedOptimizer]",
    param: Tensor,
) -> None:
    # Once a newer optimizer has taken the parameter over, the gradient is for that one.
    if param.grad is None or (optimizer := owner()) is None or Controls(optimizer).is_closed:
        return
    if param not in sums:
        wide = torch.promote_types(dtype, param.dtype)
        sums[param] = vars(param)["main_grad"] = torch.zeros_like(param, dtype=wide)
    sums[param].add_(param.grad.detach())
    param.grad = None


def _release(hooks: list[RemovableHandle], sums: dict[Tensor, Tensor]) -> None:
    while hooks:
        hooks.pop().remove()
    while sums:
        param, total = sums.popitem()
        if vars(param).get("main_grad") is total:
            del vars(param)["main_grad"]
