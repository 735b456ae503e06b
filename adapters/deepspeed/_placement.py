"""Placing a model: its device, its process group, and whether it is replicated or sharded."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import shardwise
from shardwise.integration import Options, is_sharded, sync_module, unshard_parameters

from .._split_models import how_it_is_split, is_under_fsdp
from . import _stage_3_names, comm
from ._optimizer import owner_of
from .accelerator import get_accelerator

FOR_SPLIT_MODELS = (
    'Load the model whole and set "stage": 3. Or drop the DeepSpeed config, for ShardedTrainer or '
    'ShardedOptimizer(..., process_group=mesh["dp"]).'
)


def local_device(index: int | None = None) -> torch.device:
    index = comm.get_local_rank() if index is None else index
    device = torch.device(get_accelerator().device_name(index))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def require_whole(model: nn.Module) -> None:
    """Raise for a model that is split already. The engine takes all ranks to be data-parallel."""
    if how := how_it_is_split(model):
        fix = 'Remove FSDP, and set "stage": 3.' if is_under_fsdp(model) else FOR_SPLIT_MODELS
        raise NotImplementedError(f"{how}, which the DeepSpeed adapter does not support. {fix}")


def group_of(mpu: Any) -> dist.ProcessGroup | None:
    if mpu is None:
        return None
    group: dist.ProcessGroup = mpu.get_data_parallel_group()
    if dist.get_world_size(group) != dist.get_world_size():
        raise NotImplementedError(
            "This mpu splits the model between ranks, which is not supported: its data-parallel "
            "group must hold all of them. Use DeepSpeed for model parallelism."
        )
    return group


def shard(model: nn.Module, options: Options, device: torch.device) -> None:
    shardwise.shard_parameters(model, **options.of_parameters(), device=device)
    shardwise.sync_buffers(model, options.process_group)
    _stage_3_names.describe(model, model.parameters())


def replicate(model: nn.Module, options: Options, device: torch.device) -> None:
    if sharded := [param for param in model.parameters() if is_sharded(param)]:
        if any(owner_of(param) for param in sharded):
            raise RuntimeError(
                "Another engine trains this model at stage 3, so it cannot be made whole. Call "
                'that engine\'s destroy() first, or set "stage": 3 for this one too.'
            )
        unshard_parameters(model)
        _stage_3_names.forget(model)
    model.to(device)
    sync_module(model, options.process_group)
