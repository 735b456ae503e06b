"""Stands in for `deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine`."""

import zipfile
from typing import Any

import torch

from .checkpoint_engine import CheckpointCommitInfo, CheckpointEngine

__all__ = ["TorchCheckpointEngine"]


class TorchCheckpointEngine(CheckpointEngine):
    """A checkpoint engine over `torch.save` and `torch.load`, for a script's own files."""

    def __init__(self, config_params: Any = None, mmap: bool = False) -> None:
        super().__init__(config_params)
        self.name, self.mmap = "TorchCheckpointEngine", mmap

    def create(self, info: CheckpointCommitInfo) -> None:
        """Files need no preparation."""

    def save(self, state_dict: Any, path: str) -> None:
        torch.save(state_dict, path)

    def load(self, path: str, map_location: Any = None) -> Any:
        """Unlike DeepSpeed's, this keeps torch's default, and so runs no code from the file."""
        # DeepSpeed's class writes torch's older format, which cannot be mapped.
        mmap = self.mmap and zipfile.is_zipfile(path)
        return torch.load(path, map_location=map_location, mmap=mmap)

    def commit(self, info: CheckpointCommitInfo) -> bool:
        """Each `save` has finished by the time that it returns."""
        return True
