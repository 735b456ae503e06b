"""Stands in for `deepspeed.utils.groups`, in a job whose ranks are all data-parallel.

The names begin with an underscore in DeepSpeed too, and projects call them all the same.
"""

from typing import NoReturn

import torch.distributed as dist

from .._left_out import explain_missing

explain_missing(__name__)


def _get_data_parallel_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD


def _get_data_parallel_world_size() -> int:
    return dist.get_world_size()


def _get_data_parallel_rank() -> int:
    return dist.get_rank()


def _get_model_parallel_world_size() -> int:
    return 1


def _get_sequence_parallel_world_size() -> int:
    return 1


def _get_sequence_parallel_rank() -> int:
    return 0


def _get_sequence_parallel_group() -> NoReturn:
    raise KeyError("There is no sequence-parallel group. Use DeepSpeed for sequence parallelism.")
