"""The `safe_*_full_*` functions. Every rank must call a setter, with the same value."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from shardwise.integration import Controls

from .._optimizer import EngineOptimizer, owner_of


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
    required_owner(param).set_full_weight(param, value)


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    if owner_of(param) is None and param.grad is not None:
        param.grad.copy_(value)
    else:
        required_owner(param).set_full_grad(param, value)


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    required_owner(param).set_full_state(param, optim_state_key, value)


@torch.no_grad()
def safe_update_full_grad_vectorized(
    param_list: Iterable[Tensor], update_func: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Replace each gradient by `update_func(gradient, param)`."""
    for param in param_list:
        if (grad := safe_get_full_grad(param)) is not None:
            safe_set_full_grad(param, update_func(grad, param))


def required_owner(param: Tensor) -> EngineOptimizer:
    optimizer = owner_of(param)
    if optimizer is None:
        raise ValueError(
            f"No engine's optimizer holds this parameter of shape {list(param.shape)}, so there "
            "is nothing to set. Write to the parameter itself."
        )
    return optimizer


def _widened(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.to(torch.promote_types(tensor.dtype, torch.float32))
