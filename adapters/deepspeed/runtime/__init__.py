"""Stands in for `deepspeed.runtime`."""

from .._left_out import explain_missing
from . import (
    activation_checkpointing,
    checkpoint_engine,
    dataloader,
    lr_schedules,
    sequence_parallel,
    zero,
)

__all__ = [
    "activation_checkpointing",
    "checkpoint_engine",
    "dataloader",
    "lr_schedules",
    "sequence_parallel",
    "zero",
]
explain_missing(__name__)
