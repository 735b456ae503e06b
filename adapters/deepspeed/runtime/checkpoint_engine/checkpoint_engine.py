"""Stands in for `deepspeed.runtime.checkpoint_engine.checkpoint_engine`."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

__all__ = ["CheckpointCommitInfo", "CheckpointEngine"]


@dataclass
class CheckpointCommitInfo:
    """The checkpoint that a group of files belongs to."""

    tag: str
    save_dir: str
    save_latest: bool


class CheckpointEngine(ABC):
    """The interface of a writer and reader of single files."""

    def __init__(self, config_params: Any = None) -> None:
        self.name: str | None = None

    @abstractmethod
    def create(self, info: CheckpointCommitInfo) -> None:
        """Called before a checkpoint's first file is saved."""

    @abstractmethod
    def save(self, state_dict: Any, path: str) -> None: ...

    @abstractmethod
    def load(self, path: str, map_location: Any = None) -> Any: ...

    @abstractmethod
    def commit(self, info: CheckpointCommitInfo) -> bool:
        """Called after the last file. Returns whether the checkpoint is complete."""

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        os.makedirs(path, exist_ok=exist_ok)

    def is_data_parallel_writer(self, dp_rank: int) -> bool:
        return dp_rank == 0

    def is_decoupled(self) -> bool:
        return False
