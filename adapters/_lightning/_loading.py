"""Loading a folder, whichever strategy saved it; also in one process, with no Trainer."""

import functools
import importlib
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise import CheckpointError
from shardwise.integration import Ranks, is_checkpoint, locate, open_checkpoint, write_atomically

from ..deepspeed._saved.folder import tag_folder
from . import _folder, _foreign
from ._optimizers import Group


def _open(path: Any, weights_only: bool | None, rank: int = 0, ranks: int = 1) -> _folder.Contents:
    if is_checkpoint(path) and _folder.is_ours(checkpoint := open_checkpoint(path)):
        checkpoint.verify(rank, ranks)
        return _folder.read(checkpoint, weights_only)
    if contents := _foreign.read_folder(path, weights_only):
        return contents
    open_checkpoint(path)  # which says what is wrong with a folder that holds no checkpoint
    raise CheckpointError(
        f"{path} was not saved through Lightning. Load it with shardwise.load_checkpoint."
    )


def open_folder(path: Any, weights_only: bool | None, process_group: Group) -> _folder.Contents:
    """Collective. What a folder holds. Weights and state are not read yet."""
    ranks = Ranks("load_checkpoint", process_group, error=CheckpointError).rendezvous()
    with ranks.together():
        contents = _open(path, weights_only, ranks.rank, ranks.size)
    return contents


def for_trainer(contents: _folder.Contents) -> dict[str, Any]:
    checkpoint = dict(contents.entries)
    if contents.model is not None:
        checkpoint["state_dict"] = contents.model
    states = [*contents.optimizers.values(), *filter(None, [contents.optimizer])]
    return {**checkpoint, "optimizer_states": states} if states else checkpoint


def for_fabric(contents: _folder.Contents, state: Any) -> dict[str, Any]:
    """The saved dictionary. What was saved with no key gets that of its like in `state`."""
    saved = {**contents.entries, **contents.optimizers}
    for kind, default, value in (
        (nn.Module, "model", contents.model),
        (Optimizer, "optimizer", contents.optimizer),
    ):
        keys = (key for key in state if isinstance(state[key], kind) and key not in saved)
        if value is not None:
            saved[next(keys, default)] = value
    return saved


def load_optimizer(optimizer: Optimizer, state: Any, process_group: Group) -> None:
    """Collective. Load any of the forms in which an optimizer's state is found."""
    named = state if isinstance(state, _foreign.NamedState) else _foreign.by_name(state)
    if named is not None:
        named.load_into(optimizer, process_group)
    else:
        _folder.load_optimizer(optimizer, state, process_group)


def _read_without_optimizers(path: Any, weights_only: bool | None) -> dict[str, Any]:
    """A Trainer's checkpoint with the master weights in it. It needs no process group."""
    checkpoint = for_trainer(_open(path, weights_only))
    checkpoint.pop("optimizer_states", None)
    for key, value in checkpoint.items():
        if isinstance(value, _folder.SavedWeights):
            checkpoint[key] = value.finest()
    return checkpoint


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: Any, output_file: Any, tag: str | None = None
) -> dict[str, Any]:
    """Write a folder's float32 weights and the Trainer's state as one file, and return that."""
    is_tagged = tag is not None and not is_checkpoint(checkpoint_dir)
    folder = tag_folder(checkpoint_dir, tag) if is_tagged else checkpoint_dir
    checkpoint = _read_without_optimizers(folder, weights_only=None)
    models = [key for key, value in checkpoint.items() if hasattr(value, "_metadata")]
    if "state_dict" not in checkpoint and len(models) == 1:  # Fabric's, under the program's key
        checkpoint["state_dict"] = checkpoint.pop(models[0])
    with write_atomically(locate(output_file)) as partial:
        torch.save(checkpoint, partial)
    return checkpoint


def let_modules_load_folders(package: str) -> None:
    """Make that package's `load_from_checkpoint` read folders. It asks no strategy."""
    saving = vars(importlib.import_module(f"{package}.core.saving"))
    load_file = saving["pl_load"]
    if getattr(load_file, "reads_folders", False):
        return

    @functools.wraps(load_file)
    def load(path: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
        if not _folder.is_folder(path):
            return load_file(path, map_location=map_location, weights_only=weights_only)
        checkpoint = _read_without_optimizers(os.fspath(path), weights_only)
        if "state_dict" not in checkpoint:
            raise CheckpointError(
                f"{path} was not saved by a Trainer. Take its weights with `shardwise export`."
            )
        if isinstance(map_location, str | torch.device):
            entries = checkpoint["state_dict"]
            entries.update(
                {k: v.to(map_location) for k, v in entries.items() if isinstance(v, Tensor)}
            )
        return checkpoint

    vars(load)["reads_folders"] = True
    saving["pl_load"] = load
