"""Stands in for `deepspeed.utils.zero_to_fp32`, for DeepSpeed's checkpoints and the engine's."""

import json
import os
import re
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shardwise import CheckpointError
from shardwise.integration import is_checkpoint, local_path, open_checkpoint, write_atomically

from ..._safetensors import write_safetensors
from .._arguments import check, check_flags, check_paths, check_tag
from .._checkpoints import write_weights
from .._saved.checkpoint import DeepSpeedCheckpoint
from .._saved.folder import tag_folder

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "load_state_dict_from_zero_checkpoint",
]

_Path = str | os.PathLike[str]


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: _Path,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Any]:
    """The model's state dict on the CPU, with the master weights. It needs no process group."""
    check_paths(checkpoint_dir=checkpoint_dir)
    check_tag(tag)
    check_flags(exclude_frozen_parameters=exclude_frozen_parameters, lazy_mode=lazy_mode)
    if lazy_mode:
        raise NotImplementedError(
            "lazy_mode is not supported. Leave it out: only the weights are read, once."
        )
    folder = tag_folder(checkpoint_dir, tag)
    if not is_checkpoint(folder):
        return DeepSpeedCheckpoint(folder).weights(exclude_frozen_parameters)
    checkpoint = open_checkpoint(folder)
    checkpoint.verify()
    weights = checkpoint.weights()
    if not exclude_frozen_parameters:
        return weights
    trained = {name for each in checkpoint.optimizer_names for name in checkpoint.state_keys(each)}
    if not trained:
        raise CheckpointError(
            f"{folder} has no optimizer state that tells which parameters were trained. Pass "
            "exclude_frozen_parameters=True to save_checkpoint instead."
        )
    entries, aliases = checkpoint.manifest["model"], checkpoint.manifest["aliases"]
    return {
        name: value
        for name, value in weights.items()
        if not entries[name]["parameter"] or aliases.get(name, name) in trained
    }


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: _Path, tag: str | None = None
) -> nn.Module:
    """Move the model to the CPU and load whichever of its entries the checkpoint has."""
    check(isinstance(model, nn.Module), "model", model, "a torch.nn.Module")
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    if not state.keys() & model.state_dict(keep_vars=True).keys():
        raise CheckpointError(
            f"The model has no entry of {checkpoint_dir}, such as {next(iter(state))!r}. "
            "If it is an engine, pass engine.module."
        )
    model.cpu().load_state_dict(state, strict=False)
    return model


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: _Path,
    output_dir: _Path,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Write `pytorch_model.bin` or `model.safetensors`, split and indexed as Hugging Face does."""
    check_paths(output_dir=output_dir)
    check_flags(safe_serialization=safe_serialization)
    limit = _in_bytes(max_shard_size)
    write = _write_safetensors if safe_serialization else write_weights
    name = Path("model.safetensors" if safe_serialization else "pytorch_model.bin")
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters)
    shards = _split(state, limit)
    folder = local_path(output_dir or ".")
    folder.mkdir(parents=True, exist_ok=True)
    if len(shards) == 1:
        write(state, folder / name)
        return
    places = {}
    for number, shard in enumerate(shards, 1):
        file = f"{name.stem}-{number:05d}-of-{len(shards):05d}{name.suffix}"
        write(shard, folder / file)
        places.update(dict.fromkeys(shard, file))
    index = {"metadata": {"total_size": sum(map(_size, state.values()))}, "weight_map": places}
    (folder / f"{name}.index.json").write_text(json.dumps(index, indent=2) + "\n", "utf-8")


def _in_bytes(size: int | str | None) -> float:
    if size is None:
        return float("inf")
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])B)?", str(size).strip().upper())
    if match is None:
        raise ValueError(f"max_shard_size must be bytes or a size such as '5GB', not {size!r}.")
    return float(float(match[1]) * 1000 ** " KMGT".index(match[2] or " "))


def _size(value: Any) -> int:
    return value.nbytes if isinstance(value, Tensor) else 0


def _split(state: dict[str, Any], limit: float) -> list[dict[str, Any]]:
    shards: list[dict[str, Any]] = [{}]
    filled = 0
    for name, value in state.items():
        if shards[-1] and filled + _size(value) > limit:
            shards.append({})
            filled = 0
        shards[-1][name] = value
        filled += _size(value)
    return shards


def _write_safetensors(state: dict[str, Any], file: Path) -> None:
    with write_atomically(file) as partial:
        write_safetensors(state, partial)
