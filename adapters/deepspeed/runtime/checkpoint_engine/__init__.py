"""Stands in for `deepspeed.runtime.checkpoint_engine`."""

from ..._left_out import explain_missing
from . import checkpoint_engine, torch_checkpoint_engine
from .checkpoint_engine import CheckpointCommitInfo
from .torch_checkpoint_engine import TorchCheckpointEngine

__all__ = [
    "CheckpointCommitInfo",
    "TorchCheckpointEngine",
    "checkpoint_engine",
    "torch_checkpoint_engine",
]
explain_missing(__name__)
