"""Clipping by the global norm, the same with sharding on and off."""

from collections.abc import Iterable
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.integration import parameters_of

from ._values import Config, as_bool, as_number, literal, lookup

_ABSENT = object()


def clip_gradients(
    model: nn.Module,
    optimizer: Optimizer,
    i_iter: int,
    writer: Any,
    config: Config,
    scale: float = 1.0,
) -> torch.Tensor | None:
    """Clip the model's gradients to `training.max_grad_l2_norm`. Call it on every rank.

    Args:
        i_iter: The step under which the norm is logged.
        writer: None, or an object with `add_scalars(values, step)`.
        scale: The loss scale, if the gradients have not been unscaled yet.

    Returns:
        The norm before clipping, or None if the config turns clipping off.
    """
    limit = _limit(config)
    if not limit:
        return None
    norm: torch.Tensor
    if _clips_by_itself(model, optimizer, config):
        norm = cast(Any, optimizer).clip_grad_norm(limit * scale)
    else:
        norm = nn.utils.clip_grad_norm_(model.parameters(), limit * scale)
    if writer is not None:
        writer.add_scalars({"grad_norm": norm}, i_iter)
    return norm


def _clips_by_itself(model: nn.Module, optimizer: Optimizer, config: Config) -> bool:
    # Unsharded gradients go to torch's function, which rounds 16 bits as the unsharded run does.
    if not hasattr(optimizer, "clip_grad_norm") or getattr(optimizer, "stage", 2) not in (2, 3):
        return False
    # The optimizer's method covers its own parameters. Where those are not the model's, it
    # would give another norm than the unsharded run does.
    if _trainable(parameters_of(optimizer)) == _trainable(model.parameters()):
        return True
    key = "optimizer.sharding.reduce_in_step"
    if as_bool(lookup(config, key, False), key):
        raise ValueError(
            f"With {key}, the gradients of parameters that the optimizer does not hold are never "
            "averaged, so they cannot be clipped. Freeze them, or remove that option."
        )
    return False


def clip_in_step(optimizer: Optimizer, limit: float) -> None:
    """`optimizer.sharding.max_grad_norm`, for an optimizer that has no such option."""
    optimizer.register_step_pre_hook(partial(_before_step, limit))


def _before_step(
    limit: float, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    def clip() -> None:
        # GradScaler leaves it to a fused optimizer to unscale the gradients.
        scale = getattr(optimizer, "grad_scale", None)
        # fairscale's own method scales only the gradients that this rank owns. The two cannot mix.
        stock = partial(nn.utils.clip_grad_norm_, parameters_of(optimizer))
        getattr(optimizer, "clip_grad_norm", stock)(limit * (1 if scale is None else float(scale)))

    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        clip()
        return None

    def closure_then_clip() -> Any:
        loss = closure()
        clip()
        return loss

    if len(args) > 1:
        return (args[0], closure_then_clip, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_clip}


def _trainable(params: Iterable[torch.Tensor]) -> set[int]:
    return {id(param) for param in params if param.requires_grad}


def _limit(config: Config) -> float | None:
    if not as_bool(lookup(config, "training.clip_gradients", True), "training.clip_gradients"):
        return None
    written = lookup(config, "training.max_grad_l2_norm", _ABSENT)
    if written is _ABSENT:
        if lookup(config, "training.clip_gradients") is None:
            return None
        raise ValueError(
            "training.clip_gradients is true, but there is no training.max_grad_l2_norm. "
            "Set it to the largest norm to allow."
        )
    if literal(written) is None:
        return None
    limit = as_number(written, "training.max_grad_l2_norm")
    if limit < 0:
        raise ValueError(f"training.max_grad_l2_norm must be 0 (no clipping) or more, not {limit}.")
    mode = lookup(config, "training.clip_norm_mode", "all")
    if str(mode).lower() != "all":
        raise NotImplementedError(f"training.clip_norm_mode must be 'all', not {mode!r}.")
    return limit
