"""The sharding options, checked."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
import torch.distributed as dist

from shardwise._comm import TRANSPORTS, Scheme
from shardwise._utils import suggestion

Stage = Literal[1, 2, "auto"]
SIXTEEN_BIT = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Options:
    """`ShardedOptimizer`'s options, with its defaults. Building this raises on a bad one."""

    stage: Stage = "auto"
    process_group: dist.ProcessGroup | None = None
    max_grad_norm: float | None = None
    sharding_scheme: Scheme | None = None
    master_weights: bool = True
    bucket_cap_mb: float | None = None
    transport: str = "auto"
    reduce_dtype: torch.dtype | None = None
    gather_dtype: torch.dtype | None = None
    reduce_in_step: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.stage, bool) or self.stage not in (1, 2, "auto"):
            hint = " Stage 3 shards the parameters too: use FSDP." if self.stage == 3 else ""
            raise ValueError(f"stage must be 1, 2 or 'auto', not {self.stage!r}.{hint}")
        check_clip_limit(self.max_grad_norm)
        cap = self.bucket_cap_mb
        if cap is not None and not (_is_number(cap) and cap > 0):
            raise ValueError(f"bucket_cap_mb must be a positive number, not {cap!r}.")
        if self.transport not in TRANSPORTS:
            raise ValueError(
                f"transport must be one of {', '.join(TRANSPORTS)}, not {self.transport!r}."
                + suggestion(str(self.transport), TRANSPORTS)
            )
        for name in ("master_weights", "reduce_in_step"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        for name in ("reduce_dtype", "gather_dtype"):
            dtype = getattr(self, name)
            if dtype not in (None, *SIXTEEN_BIT, torch.float32, torch.float64):
                raise TypeError(f"{name} must be a floating-point torch.dtype, not {dtype!r}.")
        if self.stage == 1 and (self.reduce_in_step or self.reduce_dtype is not None):
            name = "reduce_in_step" if self.reduce_in_step else "reduce_dtype"
            raise ValueError(f"{name} needs stage=2: at stage 1 the optimizer reduces nothing.")


OPTION_NAMES = tuple(field.name for field in fields(Options))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and not math.isnan(value)


def check_clip_limit(limit: Any) -> None:
    if limit is not None and not (_is_number(limit) and limit >= 0):
        raise ValueError(
            f"max_grad_norm must be a positive number, or None or 0 for no clipping, not {limit!r}."
        )
