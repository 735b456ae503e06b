"""`shardwise export`."""

import argparse
import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardwise import CheckpointError
from shardwise.integration import require, write_atomically

from .._safetensors import write_safetensors
from ..deepspeed._saved.folder import as_given
from ._shared import Report, add_checkpoint, in_bytes, progress
from ._sources import Source, open_source

SUMMARY = "write a checkpoint's weights, in fp32, to one ordinary file"

_SAFETENSORS = ".safetensors"
_SUFFIXES = (_SAFETENSORS, ".pt", ".pth", ".bin")


def _output_file(text: str) -> str:
    if Path(text).suffix.lower() not in _SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text!r} must end in one of {', '.join(_SUFFIXES)}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser)
    parser.add_argument("out", metavar="OUT", type=_output_file, help="a .safetensors or .pt file")
    parser.add_argument(
        "--optimizer",
        action="store_true",
        help="also write the plain torch optimizer state, to <OUT's stem>.optimizer.pt",
    )
    parser.add_argument(
        "--module", metavar="NAME", help="of several saved modules, export this one, unprefixed"
    )
    parser.add_argument("--force", action="store_true", help="replace files that exist")


def _optimizer_files(source: Source, out: Any) -> dict[str, Any]:
    names, stem = source.optimizer_names, Path(out.name).stem
    if not names:
        raise CheckpointError(f"{source.path} holds no optimizer state. Leave out --optimizer.")
    if len(names) == 1:
        return {names[0]: out.with_name(f"{stem}.optimizer.pt")}
    labels = names if all(re.fullmatch(r"[\w-]+", name) for name in names) else range(len(names))
    return {
        name: out.with_name(f"{stem}.optimizer-{label}.pt")
        for name, label in zip(names, labels, strict=True)
    }


def _weights(source: Source, module: str | None) -> dict[str, Any]:
    weights = source.weights()
    if module is not None:
        prefix = f"{module}."
        weights = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
    if not weights:
        raise CheckpointError(f"{source.path} holds no weights to export.")
    return weights


def _write_torch(value: Mapping[str, Any], file: Path) -> None:
    with file.open("wb") as stream:
        torch.save(value, stream)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise ValueError(
            f"The state holds a {min(unsafe)}, which torch.load(weights_only=True) refuses. Load "
            "the checkpoint with shardwise.load_checkpoint instead."
        )


def run(arguments: argparse.Namespace) -> Report:
    out = as_given(arguments.out)
    as_safetensors = Path(out.name).suffix.lower() == _SAFETENSORS
    if as_safetensors:
        require("safetensors", purpose="Export to .safetensors")
    source = open_source(arguments.path, arguments.tag)
    if arguments.module not in (None, *source.modules):
        held = f"has the modules {source.modules}" if source.modules else "has one unnamed module"
        raise ValueError(f"There is no module {arguments.module!r}: {source.path} {held}.")
    optimizers = _optimizer_files(source, out) if arguments.optimizer else {}
    files = [out, *optimizers.values()]
    for file in files:
        if file.is_dir():
            raise IsADirectoryError(f"{file} is a folder. Name a file to write.")
        if file.exists() and not arguments.force:
            raise FileExistsError(f"{file} exists. Pass --force to replace it.")
    if problems := source.problems():
        raise CheckpointError(f"The checkpoint is damaged: {problems[0]}.")

    out.parent.mkdir(parents=True, exist_ok=True)
    # No file takes its name until all are written, and one is in memory at a time.
    with contextlib.ExitStack() as stack, progress("Exporting", len(files), " files") as advance:
        write = write_safetensors if as_safetensors else _write_torch
        write(_weights(source, arguments.module), stack.enter_context(write_atomically(out)))
        advance(1)
        for name, file in optimizers.items():
            _write_torch(source.optimizer_state(name), stack.enter_context(write_atomically(file)))
            advance(1)

    notes = source.notes()
    data = {
        "path": str(source.path),
        "weights": str(out),
        "optimizers": {name: str(file) for name, file in optimizers.items()},
        "notes": notes,
    }
    lines = [f"Wrote {file} ({in_bytes(file.stat().st_size)})" for file in files]
    return Report(data, "\n".join([*lines, *notes]))
