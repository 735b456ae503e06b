"""A released parameter's data: one element that has the weight's shape, and cannot be read.

A few of torch's functions, such as `torch.tensor`, take a parameter past its `__torch_function__`.
So the placeholder is marked as lazily negated, which makes torch copy it before any kernel reads
it, and that copy raises. Code that takes its address finds NaN.
"""

import torch
from torch import Tensor

from shardwise._utils import torch_private

_UNREADABLE = (
    "A sharded parameter was used in a way that shardwise cannot see, as by torch.tensor(p), "
    "other.data = p, other.set_(p), TorchScript, or saved-tensor hooks inside a block. Pass "
    "p.detach() in its place, or do this inside shardwise.full_parameters(model)."
)


def placeholder(like: Tensor, device: torch.device) -> Tensor:
    torch_private.before_copying_negated(_require_data)
    element = like.new_full((), torch.nan, device=device)
    vars(element.untyped_storage())["is_placeholder"] = True
    return torch_private.negated_lazily(element.expand(like.shape))


def _require_data(tensor: Tensor) -> None:
    if hasattr(tensor.untyped_storage(), "is_placeholder"):
        raise RuntimeError(_UNREADABLE)
