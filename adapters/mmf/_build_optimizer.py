"""From the `optimizer` section of a config to an optimizer, sharded or not."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import shardwise
from shardwise.integration import OPTION_NAMES, Ranks, require, sync_module

from .._split_models import has_unmarked_pieces
from . import _schema
from ._arguments import arguments_for
from ._clip import clip_in_step
from ._groups import Groups, is_under_ddp, parameter_groups
from ._registry import find, import_user_dir
from ._values import Config


def build_optimizer(model: nn.Module, config: Config) -> Any:
    """The optimizer that `optimizer.type` and `optimizer.params` describe.

    With `optimizer.enable_state_sharding` it is a `shardwise.ShardedOptimizer`, and every rank must
    call this. DDP may then wrap the model before, after or not at all; at stage 3, not at all.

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
        _warn_of_lost_savings(options)
        return _finish(constructor(groups, **arguments), options)

    device = next((param.device for param in model.parameters()), None)
    ranks = Ranks("build_optimizer", options.get("process_group"), device)
    # A fault on one rank must raise on all, and before any takes rank 0's weights.
    with ranks.comparing("models") as facts:
        constructor, arguments, groups = _ingredients(model, config, section)
        facts += (_fact(*pair) for pair in (*model.named_parameters(), *model.named_buffers()))
    if backend == "shardwise":
        optimizer = _our_backend(model, groups, constructor, arguments, options)
    else:
        build = partial(_their_backend(backend, options), groups, constructor)
        if ranks.process_group is None:
            build = partial(constructor, groups)
        optimizer = _finish(build(**arguments), options)
    if ranks.size == 1 and not any(map(options.get, _schema.OFFLOADS_OF_ONE_PROCESS)):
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
    constructor = find("optimizer", section["type"])
    if "params" not in section:
        warnings.warn(
            f"The config has no optimizer.params, so {section['type']} uses its defaults.",
            stacklevel=3,
        )
    arguments = arguments_for(constructor, section.get("params", {}), "optimizer.params")
    return constructor, arguments, parameter_groups(model, config, section)


def _fact(name: str, tensor: torch.Tensor) -> str:
    # A lazy tensor has no shape yet; the core says what to do about it.
    is_lazy = nn.parameter.is_lazy(tensor)
    return name if is_lazy else f"{name}: shape {tuple(tensor.shape)}, {tensor.dtype}"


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


def _warn_of_lost_savings(options: dict[str, Any]) -> None:
    """Warn that stage 3 and offload are off, or a large model would fail without a hint."""
    if options.get("stage") == 3 or any(map(options.get, _schema.OFFLOADS)):
        warnings.warn(
            f"Stage 3 and offload need optimizer.{_schema.FLAG}, which is false, so the whole "
            "model and its state stay on the device. Set it to true, even on one process.",
            stacklevel=3,
        )


def _our_backend(
    model: nn.Module,
    groups: Groups,
    constructor: Any,
    arguments: dict[str, Any],
    options: dict[str, Any],
) -> Optimizer:
    if has_unmarked_pieces(model):
        raise ValueError(
            "This release of transformers has split the model for tensor parallelism, and its "
            "pieces cannot be told from whole weights. Use transformers 5.27 or later, or load the "
            "model whole and set optimizer.sharding.stage to 3."
        )
    if options.get("stage") == 3 and is_under_ddp(model):
        raise ValueError(
            "optimizer.sharding.stage is 3, which shards the weights and averages the gradients by "
            "itself. Do not wrap the model in DistributedDataParallel, or set the stage to 1."
        )
    # The plain optimizer has no masters, and the flag must not change the numbers.
    options = {"master_weights": False, "module": model, **options}
    options["max_grad_norm"] = options.get("max_grad_norm") or None
    for key in options.keys() & {"reduce_dtype", "gather_dtype"}:
        options[key] = _schema.as_dtype(options[key], key)
    if isinstance(constructor, type) and arguments.keys().isdisjoint(OPTION_NAMES):
        optimizer = shardwise.ShardedOptimizer(groups, constructor, **options, **arguments)
    else:
        # A factory function, or a class with an option named like one of ours, such as LAMB's
        # max_grad_norm.
        optimizer = shardwise.shard_optimizer(constructor(groups, **arguments), **options)
    if optimizer.stage == 1 and not is_under_ddp(model):  # the script averages the gradients
        sync_module(model, optimizer.process_group)
    return optimizer


def _their_backend(backend: str, options: dict[str, Any]) -> Callable[..., Optimizer]:
    """torch's or fairscale's class, which takes the groups, a class and its keywords."""
    group = options.get("process_group")
    honoured: dict[str, list[Any]] = {
        "stage": ["auto", 1],
        "master_weights": [False],
        "overlap_gather": [False],
        "reshard_after_forward": [True, False],  # it acts only at stage 3
        "transport": ["auto"],
        **{key: [False] for key in _schema.OFFLOADS},
    }
    if backend == "fairscale":
        honoured["gather_dtype"] = ["float16"]
    for key, value in options.items():
        if key not in ("process_group", "max_grad_norm") and value not in honoured.get(key, []):
            raise ValueError(
                f"The {backend} backend cannot honour optimizer.sharding.{key}: {value}. Remove "
                "that option, or set optimizer.sharding.backend to shardwise."
            )
    if backend == "torch":
        # Imported here because it takes seconds.
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return partial(ZeroRedundancyOptimizer, process_group=group)
    purpose = "optimizer.sharding.backend: fairscale"
    oss = require("fairscale", purpose=purpose).optim.OSS
    return partial(oss, group=group, broadcast_fp16="gather_dtype" in options)
