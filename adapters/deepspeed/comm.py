"""Stands in for `deepspeed.comm`. The collectives are torch.distributed's own."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from ._left_out import explain_missing
from .accelerator import get_accelerator

_FROM_TORCH = [
    *("ReduceOp", "all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce"),
    *("all_to_all", "all_to_all_single", "barrier", "broadcast", "broadcast_object_list"),
    *("destroy_process_group", "gather", "get_global_rank", "get_rank", "get_world_size", "irecv"),
    *("is_available", "is_initialized", "isend", "monitored_barrier", "new_group", "recv"),
    *("reduce", "reduce_scatter", "reduce_scatter_tensor", "scatter", "send"),
]
globals().update({name: getattr(dist, name) for name in _FROM_TORCH})
__all__ = ["get_local_rank", "get_world_group", "init_distributed"]
__all__ += _FROM_TORCH
explain_missing(__name__)

# What each launcher calls the rank, the number of ranks and the rank on this host.
_TORCH_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
_OTHER_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
)


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Start the default process group unless there is one. With no launcher it has one rank."""
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise RuntimeError(
            "dist_init_required is False, but there is no process group. Call "
            "torch.distributed.init_process_group() first, or leave the argument out."
        )
    if auto_mpi_discovery and "RANK" not in os.environ:
        _adopt_other_launcher()
    if world_size < 0:
        world_size = int(os.environ.get("WORLD_SIZE", 1))
    if rank < 0:
        if world_size > 1 and "RANK" not in os.environ:
            raise RuntimeError(
                f"There are {world_size} ranks, but RANK is not set. Launch with torchrun."
            )
        rank = int(os.environ.get("RANK", 0))
    store = None
    if init_method is None and world_size == 1:
        store = dist.HashStore()  # type: ignore[attr-defined]
        for name, value in zip(_TORCH_NAMES, "010", strict=True):
            os.environ.setdefault(name, value)
    elif init_method is None:
        if "MASTER_ADDR" not in os.environ:
            raise RuntimeError(
                f"This process is one of {world_size} ranks, but MASTER_ADDR is not set. Set it "
                "to rank 0's host, or start the script with torchrun."
            )
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    accelerator = get_accelerator()
    if accelerator.device_name() == "cuda":
        torch.cuda.set_device(get_local_rank())
    if timeout is None:
        timeout = timedelta(minutes=int(os.environ.get("DEEPSPEED_TIMEOUT", 30)))
    backend = dist_backend or accelerator.communication_backend_name()
    dist.init_process_group(backend, init_method, timeout, world_size, rank, store)


def _adopt_other_launcher() -> None:
    for names in _OTHER_LAUNCHERS:
        if all(name in os.environ for name in names[:2]):
            for ours, theirs in zip(_TORCH_NAMES, names, strict=True):
                if theirs in os.environ:
                    os.environ[ours] = os.environ[theirs]
            return


def get_local_rank() -> int:
    """The launcher's LOCAL_RANK, or without one the current GPU's index."""
    for _, _, name in (_TORCH_NAMES, *_OTHER_LAUNCHERS[:2]):
        if name in os.environ:
            return int(os.environ[name])
    return torch.cuda.current_device() if get_accelerator().device_name() == "cuda" else 0


def get_world_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD
