"""A tensor that stands for a weight's values, and gathers them at its next use."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._stage3.parameter import read_call
from shardwise._stage3.placeholder import placeholder
from shardwise._utils import torch_private

# Is given the deferred tensor, and gives the one whose memory and class it takes.
Read = Callable[[Tensor], Tensor]


class _Deferred(Tensor):
    """It has its shape and dtype, and a placeholder for data."""

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, needs_values = read_call(func)
        found = [each for each in torch_private.leaves((args, kwargs)) if type(each) is cls]
        if not (found and (needs_values or name in ("data", "requires_grad_"))):
            with torch_private.without_torch_function():
                return func(*args, **(kwargs or {}))
        for each in found:
            fill(each)
        return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return fill(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return fill(self).__reduce_ex__(protocol)


@torch.inference_mode(False)
def deferred(like: Tensor, device: torch.device, read: Read) -> Tensor:
    tensor = placeholder(like, device)
    vars(tensor)["read"], tensor.__class__ = read, _Deferred
    return tensor


@torch.inference_mode(False)
def defer(tensor: Tensor, read: Read) -> None:
    """It stays the same object, and lets go of its memory."""
    tensor.__class__ = Tensor
    _swap(tensor, placeholder(tensor.detach(), tensor.device))
    vars(tensor)["read"], tensor.__class__ = read, _Deferred


def is_deferred(tensor: Tensor) -> bool:
    return type(tensor) is _Deferred


@torch.inference_mode(False)
def fill(tensor: Any) -> Any:
    if is_deferred(tensor):
        value = vars(tensor)["read"](tensor)
        del vars(tensor)["read"]
        kind, tensor.__class__, value.__class__ = type(value), Tensor, Tensor
        _swap(tensor, value)
        tensor.__class__ = kind
    return tensor


def _swap(tensor: Tensor, new: Tensor) -> None:
    torch_private.swap_tensors(tensor, new.detach().requires_grad_(tensor.requires_grad))
