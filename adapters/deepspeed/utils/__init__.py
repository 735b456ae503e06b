"""Stands in for `deepspeed.utils`. All ranks must call each `safe_set_` function, and alike."""

import logging
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.integration import Controls

from .._optimizer import EngineOptimizer, owner_of
from ..runtime.dataloader import RepeatingLoader
from . import zero_to_fp32

__all__ = [
    "RepeatingLoader",
    "log_dist",
    "logger",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "zero_to_fp32",
]
logger = logging.getLogger("shardwise")


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    """A copy of the master weight, or None if no engine trains `param`."""
    optimizer = owner_of(param)
    return None if optimizer is None else _widened(optimizer.full_weight(param))


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Between backward and step, the averaged gradient. In fp16 it still has the loss scale."""
    optimizer = owner_of(param)
    if optimizer is None or Controls(optimizer).options.reduce_in_step:
        return param.grad
    return _widened(optimizer.full_grad(param))


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """A copy of a state such as "exp_avg", or None before the parameter's first update."""
    optimizer = owner_of(param)
    state = optimizer.full_state(param) if optimizer else {}
    if not state:
        return None
    if optim_state_key not in state:
        raise ValueError(f"The optimizer has no state {optim_state_key!r}, only {sorted(state)}.")
    return torch.as_tensor(state[optim_state_key], device=param.device)


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """Sets the master weight and the model's own."""
    _owner(param).set_full_weight(param, value)


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    if owner_of(param) is None and param.grad is not None:
        param.grad.copy_(value)
    else:
        _owner(param).set_full_grad(param, value)


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _owner(param).set_full_state(param, optim_state_key, value)


def _owner(param: Tensor) -> EngineOptimizer:
    optimizer = owner_of(param)
    if optimizer is None:
        raise ValueError(
            f"No engine's optimizer holds this parameter of shape {list(param.shape)}, so there "
            "is nothing to set. Write to the parameter itself."
        )
    return optimizer


def _widened(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def log_dist(message: str, ranks: Collection[int] | None = None, level: int = logging.INFO) -> None:
    """Log on the listed ranks; `[-1]` is all of them."""
    if not dist.is_initialized():
        logger.log(level, "%s", message)
    elif {-1, dist.get_rank()} & set(ranks or ()):
        logger.log(level, "[Rank %d] %s", dist.get_rank(), message)
