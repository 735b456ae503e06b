"""The sharding options, checked."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
from torch import nn

from shardwise._comm.group import GroupOrMesh
from shardwise._comm.router import TRANSPORTS
from shardwise._comm.topology import Scheme
from shardwise._utils.messages import suggestion

Stage = Literal[1, 2, 3, "auto"]
SIXTEEN_BIT = (torch.float16, torch.bfloat16)
_OFFLOADS = ("offload_optimizer", "offload_parameters", "offload_gradients")


@dataclass(frozen=True)
class Options:
    """`ShardedOptimizer`'s options, with its defaults. Building this raises on a bad one."""

    stage: Stage = "auto"
    process_group: GroupOrMesh = None
    max_grad_norm: float | None = None
    sharding_scheme: Scheme | None = None
    master_weights: bool = True
    bucket_cap_mb: float | None = None
    transport: str = "auto"
    reduce_dtype: torch.dtype | None = None
    gather_dtype: torch.dtype | None = None
    reduce_in_step: bool = False
    module: nn.Module | None = None
    offload_optimizer: bool = False
    offload_parameters: bool = False
    shard_group_size: int | None = None
    overlap_gather: bool | None = None
    broadcast_buffers: bool = True
    offload_gradients: bool = False
    reshard_after_forward: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.stage, bool) or self.stage not in (1, 2, 3, "auto"):
            raise ValueError(f"stage must be 1, 2, 3 or 'auto', not {self.stage!r}.")
        check_clip_limit(self.max_grad_norm)
        cap = self.bucket_cap_mb
        if cap is not None and not (_is_number(cap) and cap > 0):
            raise ValueError(f"bucket_cap_mb must be a positive number, not {cap!r}.")
        if self.transport not in TRANSPORTS:
            raise ValueError(
                f"transport must be one of {', '.join(TRANSPORTS)}, not {self.transport!r}."
                + suggestion(str(self.transport), TRANSPORTS)
            )
        for name in ("master_weights", "reduce_in_step", *_OFFLOADS):
            if str(getattr(self, name)).strip().lower() == "nvme":
                raise ValueError(
                    f"Offloading to NVMe is not supported. {name}=True offloads to host memory."
                )
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        for name in ("broadcast_buffers", "reshard_after_forward"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if not isinstance(self.overlap_gather, bool | None):
            raise TypeError(
                f"overlap_gather must be True, False or None, not {self.overlap_gather!r}."
            )
        for name in ("reduce_dtype", "gather_dtype"):
            dtype = getattr(self, name)
            if dtype not in (None, *SIXTEEN_BIT, torch.float32, torch.float64):
                raise TypeError(f"{name} must be a floating-point torch.dtype, not {dtype!r}.")
        if self.stage == 1 and (self.reduce_in_step or self.reduce_dtype is not None):
            name = "reduce_in_step" if self.reduce_in_step else "reduce_dtype"
            raise ValueError(f"{name} needs stage=2: at stage 1 the optimizer reduces nothing.")
        if self.offload_gradients and (self.stage == 1 or self.reduce_in_step):
            raise ValueError(
                "offload_gradients needs stage 2 or 3, without reduce_in_step. Otherwise p.grad is "
                "an ordinary tensor, which torch keeps beside its parameter."
            )
        size = self.shard_group_size
        if size is not None and not (_is_number(size) and isinstance(size, int) and size > 0):
            raise ValueError(f"shard_group_size must be a positive whole number, not {size!r}.")
        if not (self.module is None or isinstance(self.module, nn.Module)):
            raise TypeError(f"module must be a torch.nn.Module, not {type(self.module)}.")
        if self.offload_parameters and self.stage != 3:
            raise ValueError("offload_parameters needs stage=3: below it, every weight is whole.")
        if self.stage == 3 and self.gather_dtype is not None:
            raise ValueError(
                "gather_dtype does not work at stage 3. Convert the model to that dtype: its "
                "weights then travel in it, and the optimizer keeps float32 masters."
            )
        is_hybrid = size is not None or getattr(self.process_group, "ndim", 1) > 1
        if self.sharding_scheme is not None and (self.stage == 3 or is_hybrid):
            raise ValueError(
                "sharding_scheme does not work at stage 3 or with hybrid sharding. To keep most "
                "traffic within a host there, use shard_group_size alone."
            )

    @property
    def is_offloaded(self) -> bool:
        """Whether anything that the update writes lives in host memory, gradients aside."""
        return self.offload_optimizer or self.offload_parameters

    def of_parameters(self) -> dict[str, Any]:
        """Return the options that `shard_parameters` and `init_sharded` take."""
        return {name: getattr(self, name) for name in PARAMETER_OPTIONS}


OPTION_NAMES = tuple(field.name for field in fields(Options))
PARAMETER_OPTIONS = (
    "process_group",
    "shard_group_size",
    "offload_parameters",
    "reshard_after_forward",
    "bucket_cap_mb",
    "transport",
)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and not math.isnan(value)


def check_clip_limit(limit: Any) -> None:
    if limit is not None and not (_is_number(limit) and limit >= 0):
        raise ValueError(
            f"max_grad_norm must be a positive number, or None or 0 for no clipping, not {limit!r}."
        )
