"""Bagua's `fuse_optimizer`: one update for many small tensors. It needs no process group."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from shardwise import normalize_optimizer
from shardwise.integration import Fusion

__all__ = ["fuse_optimizer", "fuse_step", "is_fused_optimizer"]

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)


def fuse_optimizer(
    optimizer: _Optimizer, do_flatten: bool = True, check_flatten: bool = True
) -> _Optimizer:
    """Give `optimizer` the method `fuse_step`, a faster `step`, and return the same object.

    Its groups, its state and its `step` stay as they are. For an optimizer that is not element-wise
    (see `shardwise.register_elementwise`), or is sharded, `fuse_step` is the ordinary step.

    Args:
        do_flatten: Move small parameters into flat buffers. Without it, only parameters that are
            already adjacent in memory are fused.
        check_flatten: Warn when parameters have left those buffers and must be moved again.

    Raises:
        RuntimeError: The optimizer is fused already.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"fuse_optimizer needs a built torch optimizer, not {optimizer!r:.80}.")
    if is_fused_optimizer(optimizer):
        raise RuntimeError("This optimizer is fused already. Call fuse_optimizer only once.")
    vars(optimizer)["fuse_step"] = _FuseStep(optimizer, do_flatten, check_flatten)
    return normalize_optimizer(optimizer)


def fuse_step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    """The same as `optimizer.fuse_step(closure)`. Returns the closure's loss."""
    if not is_fused_optimizer(optimizer):
        raise RuntimeError("This optimizer is not fused. Call fuse_optimizer(optimizer) first.")
    return vars(optimizer)["fuse_step"](closure)


def is_fused_optimizer(optimizer: Optimizer) -> bool:
    """Whether `fuse_optimizer` has been called on this very object."""
    method = getattr(optimizer, "__dict__", {}).get("fuse_step")
    return isinstance(method, _FuseStep) and method.optimizer is optimizer


class _FuseStep:
    """The `fuse_step` method of one optimizer."""

    def __init__(self, optimizer: Optimizer, do_flatten: bool, check_flatten: bool) -> None:
        self.optimizer = optimizer
        self._warns = do_flatten and check_flatten
        self._fusion = Fusion(optimizer, do_flatten) if Fusion.applies_to(optimizer) else None
        if self._fusion is not None:
            # shard_optimizer takes the hooks along, so this also runs in the successor's step.
            optimizer.register_step_pre_hook(self._let_go_if_sharded)

    def _let_go_if_sharded(self, *_: Any) -> None:
        """Drop the flat buffers once the optimizer is sharded, or they would keep its state."""
        if not Fusion.applies_to(self.optimizer):
            self._fusion = None

    def __call__(self, closure: Callable[[], Any] | None = None) -> Any:
        self._let_go_if_sharded()
        arguments = () if closure is None else (closure,)
        if self._fusion is None:
            return self.optimizer.step(*arguments)
        return Optimizer.profile_hook_step(self._step)(self.optimizer, *arguments)

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        assert self._fusion is not None
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._fusion.step(optimizer, self._warn)
        return loss

    def _warn(self) -> None:
        if self._warns:
            warnings.warn(
                "The parameters are no longer contiguous, as after model.to(...), so fuse_step "
                "flattens them again. Fuse after the last such change, or pass do_flatten=False "
                "if something else manages their memory.",
                stacklevel=6,
            )
