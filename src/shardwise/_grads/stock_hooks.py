"""Has the reducers average the gradients that torch's clips and plain optimizers are about to use.

A grad tensor is averaged when it is read. But a gradient that the script assigned is an ordinary
tensor, as is that of a parameter outside the sharded optimizers, and nothing shows when those are
used. So these two users are hooked, by _utils/overrides.py.
"""

import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from shardwise._utils import overrides, torch_private
from shardwise._utils.overrides import CLIPS, PLAIN_STEP, Lease, Override


class Listener(Protocol):
    """A `Reducer`, as the hooks see it. Parameters go by id."""

    def before_clip(self, params: Collection[int]) -> None: ...
    def after_clip(self, params: Collection[int]) -> None: ...
    def before_plain_step(self, params: Collection[int]) -> None: ...


# In the order of their making, which all ranks share; each with its leases, by override.
_listeners: "weakref.WeakKeyDictionary[Listener, dict[Override, Lease | None]]" = (
    weakref.WeakKeyDictionary()
)
_thread = threading.local()


def listen(listener: Listener, *grad_classes: type[Tensor]) -> None:
    """Tell `listener` of torch's clips, which then dispatch once for a list of these classes."""
    if listener not in _listeners:
        foreach = {each: each.lease() for each in map(overrides.foreach_support, grad_classes)}
        _listeners[listener] = {CLIPS: CLIPS.lease(_clip), **foreach}


def stop_listening(listener: Listener) -> None:
    for override, lease in _listeners.pop(listener, {}).items():
        # The collector may be calling this while torch goes through its step hooks.
        if lease is not None and override is not PLAIN_STEP:
            lease.close()


def require_clips_seen() -> None:
    """Raise if a gradient that is this rank's own may have been clipped before it was averaged."""
    if CLIPS.holds is False:
        overrides.refuse(
            "see whether torch's clips were given a gradient that was not averaged yet",
            "Pass reduce_in_step=True and clip with optimizer.clip_grad_norm, or use stage=1 under "
            "DistributedDataParallel.",
        )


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


def watch_plain_optimizers(listener: Listener) -> None:
    """Tell the listeners of each plain optimizer's step too, as long as this one listens."""
    leases = _listeners.get(listener)
    if leases is not None and PLAIN_STEP not in leases:
        leases[PLAIN_STEP] = PLAIN_STEP.lease(_before_step) or overrides.refuse(
            "see a plain optimizer step the rest of the model",
            "Give all trainable parameters to sharded optimizers.",
        )


def _before_step(optimizer: Optimizer) -> None:
    ids = {id(param) for group in optimizer.param_groups for param in group["params"]}
    for listener in list(_listeners):
        listener.before_plain_step(ids)
