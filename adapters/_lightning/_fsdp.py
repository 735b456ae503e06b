"""What `FSDPStrategy`'s keywords mean as sharding options."""

import math
from typing import Any

import torch
import torch.distributed as dist

from shardwise.integration import suggestion

_STAGES = {
    "FULL_SHARD": 3,
    "HYBRID_SHARD": 3,
    "SHARD_GRAD_OP": 2,
    "_HYBRID_SHARD_ZERO2": 2,
    "NO_SHARD": 2,  # in groups of one rank
}
_SIXTEEN_BIT = {"16": torch.float16, "bf16": torch.bfloat16}


def name_of(sharding_strategy: Any) -> str:
    """The name of a member of torch's `ShardingStrategy`, given that or its name in any case."""
    name = str(getattr(sharding_strategy, "name", sharding_strategy)).upper()
    if name not in _STAGES:
        raise ValueError(
            f"sharding_strategy must be one of {', '.join(_STAGES)}, not {sharding_strategy!r}."
            + suggestion(name, _STAGES)
        )
    return name


def saves_folders(state_dict_type: Any) -> bool:
    if state_dict_type not in ("full", "sharded"):
        raise ValueError(f"state_dict_type must be 'full' or 'sharded', not {state_dict_type!r}.")
    return bool(state_dict_type == "sharded")


def sharding_options(sharding_strategy: Any, ranks_of_host: int | None) -> dict[str, Any]:
    """`ranks_of_host` is None if it is not known yet, or if a mesh says how to group the ranks."""
    name = name_of(sharding_strategy)
    size = 1 if name == "NO_SHARD" else ranks_of_host if "HYBRID" in name else None
    return {"stage": _STAGES[name], **({"shard_group_size": size} if size else {})}


def mesh_options(device_mesh: Any, ranks: int | None) -> dict[str, Any]:
    """The options for a `DeviceMesh`, or for its shape."""
    if not isinstance(device_mesh, tuple | list):
        return {"process_group": device_mesh}
    if len(device_mesh) not in (1, 2) or math.prod(device_mesh) != (
        ranks or math.prod(device_mesh)
    ):
        raise ValueError(
            f"device_mesh={device_mesh} must be (replicas, shards), and their product the number "
            "of ranks."
        )
    return {"shard_group_size": device_mesh[-1]}


def shape_of(groups: tuple[Any, ...]) -> tuple[int, int]:
    """The mesh's shape for FSDP's pair of process groups: one that shards, one that replicates."""
    sharding, replicating = groups
    return dist.get_world_size(replicating), dist.get_world_size(sharding)


def offload_options(cpu_offload: Any, stage: int) -> dict[str, Any]:
    """FSDP's offload takes all that is sharded to the host."""
    is_on = getattr(cpu_offload, "offload_params", cpu_offload)
    if not isinstance(is_on, bool | None):
        raise TypeError(f"cpu_offload must be True, False or a CPUOffload, not {cpu_offload!r}.")
    options = {
        "offload_optimizer": True,
        "offload_gradients": stage != 1,
        "offload_parameters": stage == 3,
    }
    return options if is_on else {}


def dtypes(mixed_precision: Any, precision: str) -> tuple[torch.dtype | None, torch.dtype | None]:
    """The dtypes of autocast and of the gradients' reduction. None is the weights' own."""
    bits, _, kind = precision.partition("-")
    of_precision = _SIXTEEN_BIT.get(bits)
    if mixed_precision is None:
        return (of_precision, of_precision) if kind == "mixed" else (None, None)
    if not hasattr(mixed_precision, "param_dtype"):
        raise TypeError(
            "mixed_precision must be a torch.distributed.fsdp.MixedPrecision, not "
            f"{mixed_precision!r}. For a name such as 'bf16-mixed', pass precision=."
        )
    wanted = mixed_precision.param_dtype
    reduced = mixed_precision.reduce_dtype or wanted
    if wanted == torch.float32 and (kind == "mixed" or of_precision is None):
        wanted = None
    if wanted not in (None, *([of_precision] if of_precision else _SIXTEEN_BIT.values())):
        raise ValueError(
            f"mixed_precision has param_dtype={wanted}, which cannot be honoured under "
            f"precision={precision!r}. Give both the same dtype."
        )
    return (of_precision if kind == "mixed" else None if of_precision else wanted), reduced
