"""A released parameter's data: one element that has the weight's shape, and cannot be read.

A few of torch's functions, such as `torch.tensor`, take a parameter past its `__torch_function__`.
So the placeholder is marked as lazily negated, which makes torch copy it before any kernel reads
it, and that copy raises. Code that takes its address finds NaN.
"""

from typing import NoReturn

import torch
from torch import Tensor

from shardwise._utils import overrides, torch_private

_UNREADABLE = (
    "A sharded parameter was used in a way that shardwise cannot see, as by torch.tensor(p), "
    "other.data = p, other.set_(p), TorchScript, or saved-tensor hooks inside a block. Pass "
    "p.detach() in its place, or do this inside shardwise.full_parameters(model)."
)


def placeholder(like: Tensor, device: torch.device) -> Tensor:
    """Return a tensor of that shape and dtype which takes one element, and raises if it is read."""
    element = like.new_full((), torch.nan, device=device)
    lease = overrides.NEGATED_COPY.lease(_refuse_read) or overrides.refuse(
        "see every use of a sharded weight", "Use stage=2."
    )
    setattr(element.untyped_storage(), overrides.BEFORE_COPY, lease)
    return torch_private.negated_lazily(element.expand(like.shape))


def _refuse_read(tensor: Tensor) -> NoReturn:
    raise RuntimeError(_UNREADABLE)
