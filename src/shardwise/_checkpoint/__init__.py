"""Checkpoints in torch.distributed.checkpoint's format; docs/checkpoints.md describes them."""

from .api import load_checkpoint, save_checkpoint
from .errors import CheckpointError

__all__ = ["CheckpointError", "load_checkpoint", "save_checkpoint"]
