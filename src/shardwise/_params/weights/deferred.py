"""An entry of a state dict that gathers its weight at its first use, and is then a plain tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._params.weights.parameter import read_call
from shardwise._params.weights.placeholder import placeholder
from shardwise._utils import CPU, torch_private


class _Deferred(Tensor):
    """It has the weight's shape and dtype, and a placeholder for data."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, needs_values = read_call(func)
        found = [each for each in torch_private.leaves((args, kwargs)) if type(each) is cls]
        if not (found and (needs_values or name in ("data", "requires_grad_"))):
            with torch_private.without_torch_function():
                return func(*args, **(kwargs or {}))
        for each in found:
            _fill(each)
        return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _fill(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _fill(self).__reduce_ex__(protocol)


@torch.inference_mode(False)
def deferred(like: Tensor, read: Callable[[], Tensor]) -> Tensor:
    tensor = placeholder(like, CPU)
    vars(tensor)["read"], tensor.__class__ = read, _Deferred
    return tensor


def _fill(tensor: Any) -> Any:
    if read := vars(tensor).get("read"):
        value = read()
        del vars(tensor)["read"]
        tensor.__class__ = Tensor
        torch_private.swap_tensors(tensor, value)
    return tensor
