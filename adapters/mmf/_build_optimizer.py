"""From the `optimizer` section of a config to an optimizer, sharded or not."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import shardwise
from shardwise._sync import describe, require_same
from shardwise._transport.group import Group, named

from . import _backends, _schema
from ._arguments import arguments_for
from ._clip import clip_in_step
from ._groups import Groups, parameter_groups
from ._registry import find_optimizer, import_user_dir
from ._values import Config


def build_optimizer(model: nn.Module, config: Config) -> Any:
    """The optimizer that `optimizer.type` and `optimizer.params` describe.

    With `optimizer.enable_state_sharding` it is a `shardwise.ShardedOptimizer`, and every rank must
    call this. DDP may then wrap the model before, after or not at all.

    Args:
        model: Its `get_optimizer_parameters(config)`, if it has one, chooses the groups.
        config: A dict or an OmegaConf config, such as `load_config` returns.

    Raises:
        ValueError: The config is wrong, or the groups leave out a trainable parameter.
    """
    section = _schema.optimizer_section(config)
    options = dict(section.get("sharding", {}))
    backend = options.pop("backend", "shardwise")
    if not section[_schema.FLAG]:
        constructor, arguments, groups = _ingredients(model, config, section)
        _warn_of_lost_masters(groups, options)
        return _finish(constructor(groups, **arguments), options)

    device = next((param.device for param in model.parameters()), None)
    ranks = Group.resolve(options.get("process_group"), device)
    # A fault on one rank must raise on all, and before any takes rank 0's weights.
    with named("build_optimizer"):
        try:
            constructor, arguments, groups = _ingredients(model, config, section)
        except Exception as problem:
            require_same(ranks, [], "models", problem)
            raise
        tensors = [*model.named_parameters(), *model.named_buffers()]
        require_same(ranks, [_fact(*pair) for pair in tensors], "models")
    if backend == "shardwise":
        optimizer = _backends.ours(model, groups, constructor, arguments, options)
    else:
        build: Callable[..., Optimizer] = _backends.theirs(backend, options)
        optimizer = _finish(
            build(groups, constructor, **arguments)
            if ranks.process_group is not None
            else constructor(groups, **arguments),
            options,
        )
    if ranks.size == 1:
        warnings.warn(
            f"optimizer.{_schema.FLAG} is true, but there is only one process, so nothing is "
            "sharded. Launch several with torchrun to save memory.",
            stacklevel=2,
        )
    return optimizer


def _ingredients(
    model: nn.Module, config: Config, section: dict[str, Any]
) -> tuple[Any, dict[str, Any], Groups]:
    """The optimizer's class, its keywords and its groups."""
    if not section.get("type"):
        raise ValueError("The config has no optimizer.type. Set it to a name such as AdamW.")
    import_user_dir(config)
    constructor = find_optimizer(section["type"])
    if "params" not in section:
        warnings.warn(
            f"The config has no optimizer.params, so {section['type']} uses its defaults.",
            stacklevel=3,
        )
    arguments = arguments_for(constructor, section.get("params", {}), "optimizer.params")
    return constructor, arguments, parameter_groups(model, config, section)


def _fact(name: str, tensor: torch.Tensor) -> str:
    # A lazy tensor has no shape yet; the core says what to do about it.
    return name if nn.parameter.is_lazy(tensor) else f"{name}: {describe(tensor)}"


def _finish(optimizer: Optimizer, options: dict[str, Any]) -> Optimizer:
    """Give an optimizer that is not shardwise's what a loop written for ours relies on."""
    if options.get("max_grad_norm"):
        clip_in_step(optimizer, options["max_grad_norm"])
    return shardwise.normalize_optimizer(optimizer)


def _warn_of_lost_masters(groups: Groups, options: dict[str, Any]) -> None:
    dtypes = {getattr(param, "dtype", None) for group in groups for param in group["params"]}
    if options.get("master_weights") and dtypes & {torch.float16, torch.bfloat16}:
        warnings.warn(
            f"optimizer.sharding.master_weights needs optimizer.{_schema.FLAG}, which is false, "
            "so 16-bit parameters are updated in 16 bits. Set it to true, even on one process.",
            stacklevel=3,
        )
