"""State dicts and files that do not bring a stage-3 model whole to every rank."""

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
    """Collective. Only the rank that writes a file gets the whole weights."""
    if is_folder:
        return live_entries(module)
    if is_writer:
        return module.state_dict()
    # Gathering along with the writer spares it the slow reads of a rank that is alone.
    for param in module.parameters():
        with shardwise.full_parameters(param):
            pass
    return live_entries(module)


def is_stock_io(checkpoint_io: object) -> bool:
    return type(checkpoint_io).__name__ == "TorchCheckpointIO"


def can_be_mapped(path: Any, checkpoint_io: object) -> bool:
    """A plugin, a URL and torch's old format are left to Lightning."""
    is_path = isinstance(path, str | os.PathLike)
    return is_stock_io(checkpoint_io) and is_path and zipfile.is_zipfile(path)


def map_file(path: Any, weights_only: bool | None) -> Any:
    """The file's tensors as pages of it, which a host's ranks share and the system can drop."""
    return torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True)


def copy_out(saved: dict[str, Any], but: Collection[str]) -> None:
    """What the program may keep must not change when the file is written again."""
    saved.update(copy.deepcopy({key: value for key, value in saved.items() if key not in but}))
