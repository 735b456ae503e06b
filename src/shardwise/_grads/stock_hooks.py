"""Sees that torch's own clips and plain optimizers work on averaged gradients.

A handle averages when it is read. But a gradient that the script assigned is an ordinary tensor, as
is that of a parameter outside the sharded optimizers, and nothing shows when those are used. So
these two users announce themselves.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise._utils import torch_private


class Listener(Protocol):
    """One optimizer's gradients. Parameters go by id."""

    def before_clip(self, params: Collection[int]) -> None: ...
    def after_clip(self, params: Collection[int]) -> None: ...
    def before_plain_step(self, params: Collection[int]) -> None: ...


# In the order of their making, which all ranks share.
_listeners: "weakref.WeakKeyDictionary[Listener, None]" = weakref.WeakKeyDictionary()
_thread = threading.local()


def listen(listener: Listener) -> None:
    if not _listeners and not torch_private.wrap_stock_clips(_wrapped):
        warnings.warn(
            "On this version of torch, shardwise cannot see clip_grad_norm_ and clip_grad_value_. "
            "If you assign to p.grad, clip with optimizer.clip_grad_norm.",
            stacklevel=2,
        )
    _listeners[listener] = None


def stop_listening(listener: Listener) -> None:
    _listeners.pop(listener, None)
    if not _listeners:
        torch_private.wrap_stock_clips(None)


def _wrapped(clip: Callable[..., Any]) -> Callable[..., Any]:
    return torch_private.never_compiled(partial(_clip, clip))


def _clip(clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not params or vars(_thread).get("is_in_clip") or torch_private.is_in_backward():
        return clip(params or parameters, *args, **kwargs)
    ids, listeners = set(map(id, params)), list(_listeners)
    for listener in listeners:
        listener.before_clip(ids)
    _thread.is_in_clip = True  # one calls another
    try:
        result = clip(params, *args, **kwargs)
    finally:
        _thread.is_in_clip = False
    for listener in listeners:
        listener.after_clip(ids)
    return result


@cache
def watch_plain_optimizers() -> None:
    """For good: torch may be going through its hooks when the last optimizer is collected."""
    register_optimizer_step_pre_hook(_before_step)


@torch_private.never_compiled
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if _listeners and not hasattr(type(optimizer), "local_optimizer"):
        ids = {id(param) for group in optimizer.param_groups for param in group["params"]}
        for listener in list(_listeners):
            listener.before_plain_step(ids)
