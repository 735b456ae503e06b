"""Stands in for `deepspeed.checkpointing`, over torch's activation checkpointing."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from ..._left_out import explain_missing

__all__ = ["checkpoint", "non_reentrant_checkpoint"]
explain_missing(__name__)


def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, and compute its activations again in backward."""
    # The keywords are kept from torch, which would take some of them for its own.
    return torch.utils.checkpoint.checkpoint(
        lambda given, named: function(*given, **named), args, kwargs, use_reentrant=False
    )


non_reentrant_checkpoint = checkpoint
