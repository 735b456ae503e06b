"""Saving and loading a stage-3 model without giving every rank the full weights."""

import copy
import inspect
import os
import zipfile
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

import shardwise


def live_entries(module: nn.Module) -> dict[str, Any]:
    """The state dict with the parameters themselves in it, which gathers nothing."""
    try:
        inspect.signature(module.state_dict).bind(keep_vars=True)
    except TypeError:  # an override that takes no arguments
        return module.state_dict()
    return module.state_dict(keep_vars=True)


def entries_to_save(module: nn.Module, is_folder: bool, is_writer: bool) -> dict[str, Any]:
    """Collective. The state dict to save. Only a rank that writes a file gets full weights."""
    if is_folder:
        return live_entries(module)
    if is_writer:
        return module.state_dict()
    # Joining the writer's all-gathers spares it remote reads, which are slow.
    for param in module.parameters():
        with shardwise.full_parameters(param):
            pass
    return live_entries(module)


def is_stock_io(checkpoint_io: object) -> bool:
    return type(checkpoint_io).__name__ == "TorchCheckpointIO"


def can_be_mapped(path: Any, checkpoint_io: object) -> bool:
    """Whether the file can be memory-mapped. Plugins, URLs and torch's old format cannot."""
    is_path = isinstance(path, str | os.PathLike)
    return is_stock_io(checkpoint_io) and is_path and zipfile.is_zipfile(path)


def map_file(path: Any, weights_only: bool | None) -> Any:
    """Memory-map a checkpoint, so that a host's ranks share its pages."""
    return torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True)


def copy_out(saved: dict[str, Any], but: Collection[str]) -> None:
    """Copy the entries that a program may keep, so that rewriting the file cannot change them."""
    saved.update(copy.deepcopy({key: value for key, value in saved.items() if key not in but}))
