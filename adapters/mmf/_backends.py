"""The sharded optimizers that `optimizer.sharding.backend` chooses between."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

import shardwise
from shardwise._buffer_sync import keep_buffers_equal
from shardwise._messages import require
from shardwise._options import OPTION_NAMES
from shardwise._sync import sync_module

from ._groups import Groups, is_under_ddp
from ._schema import as_dtype


def ours(
    model: nn.Module,
    groups: Groups,
    constructor: Any,
    arguments: dict[str, Any],
    options: dict[str, Any],
) -> Optimizer:
    # The plain optimizer has no masters, and the flag must not change the numbers.
    options = {"master_weights": False, **options}
    options["max_grad_norm"] = options.get("max_grad_norm") or None
    for key in options.keys() & {"reduce_dtype", "gather_dtype"}:
        options[key] = as_dtype(options[key], key)
    if isinstance(constructor, type) and arguments.keys().isdisjoint(OPTION_NAMES):
        optimizer = shardwise.ShardedOptimizer(groups, constructor, **options, **arguments)
    else:
        # A factory function, or a class with an option named like one of ours, such as LAMB's
        # max_grad_norm.
        optimizer = shardwise.shard_optimizer(constructor(groups, **arguments), **options)
    if not is_under_ddp(model):
        # DDP also keeps equal what the optimizer does not hold: buffers and other parameters.
        sync_module(model, optimizer.process_group)
        keep_buffers_equal(model, optimizer)
    return optimizer


def theirs(backend: str, options: dict[str, Any]) -> Callable[..., Optimizer]:
    """torch's or fairscale's class, which takes the groups, a class and its keywords."""
    group = options.get("process_group")
    honoured: dict[str, list[Any]] = {
        "stage": ["auto", 1],
        "master_weights": [False],
        "transport": ["auto"],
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
    oss = require("fairscale", purpose=purpose, install="fairscale").optim.OSS
    return partial(oss, group=group, broadcast_fp16="gather_dtype" in options)
