"""`shardwise inspect`."""

import argparse
import json
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from ._shared import Report, add_checkpoint, counted, in_bytes, table
from ._sources import open_source

SUMMARY = "show what a checkpoint holds, and whether it is whole"

_VALUE_WIDTH = 70  # with its label, a value fits on one line
_MAIN_OPTIONS = ("lr", "betas", "momentum", "weight_decay")

Row = tuple[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser)
    parser.add_argument("--tensors", action="store_true", help="list every entry of the model")


def _short(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _VALUE_WIDTH else f"{text[: _VALUE_WIDTH - 3]}..."


def _origin(data: Mapping[str, Any]) -> Iterator[Row]:
    ranks = counted(data["ranks"], "rank")
    if data["format"] == "deepspeed":
        yield "Format", f"DeepSpeed {data['version']}, ZeRO stage {data['stage']}"
        yield "Saved", f"on {ranks}"
    elif data["format"] == "dcp":
        yield "Format", "torch.distributed.checkpoint"
        yield "Saved", f"on {ranks}"
    else:
        yield "Format", f"shardwise, version {data['version']}"
        yield "Saved", f"{data['saved_at']} on {ranks}"
    files = data["files"]
    yield "Size", f"{in_bytes(sum(files.values()))} in {counted(len(files), 'file')}"


def _model(entries: Mapping[str, Any]) -> str:
    if not entries:
        return "none"
    stored = [e for e in entries.values() if e["shape"] is not None and not e["tied_to"]]
    elements = sum(math.prod(entry["shape"]) for entry in stored)
    dtypes = ", ".join(sorted({entry["dtype"] for entry in stored if entry["dtype"]}))
    summary = f"{counted(len(stored), 'tensor')}, {counted(elements, 'element')}"
    return f"{summary} ({dtypes})" if dtypes else summary


def _optimizers(optimizers: Mapping[str, Any] | None) -> Iterator[Row]:
    if not optimizers:
        yield "Optimizer", "unreadable" if optimizers is None else "none"
        return
    for name, described in optimizers.items():
        held = [*described["state"], *["master weights"] * described["master_weights"]]
        summary = f"state: {', '.join(held) or 'none'}"
        label = "Optimizer" if list(optimizers) == ["0"] else f"Optimizer {name}"
        yield label, f"{described['class']}; {summary}" if described["class"] else summary
        for index, group in enumerate(described["groups"]):
            options = group["options"] or {}
            shown = [f"{key}={_short(options[key])}" for key in _MAIN_OPTIONS if key in options]
            size = counted(len(group["parameters"]), "parameter")
            yield f"  group {index}", ", ".join([size, *shown])


def _extra(extra: Mapping[str, Any] | None) -> Iterator[Row]:
    if not extra:
        yield "Extra", "unreadable" if extra is None else "none"
        return
    for index, (key, value) in enumerate(extra.items()):
        yield "" if index else "Extra", f"{key} = {_short(value)}"


def _tensor_row(name: str, entry: Mapping[str, Any]) -> tuple[str, ...]:
    shape = "object" if entry["shape"] is None else str(entry["shape"])
    return name, shape, f"tied to {entry['tied_to']}" if entry["tied_to"] else entry["dtype"] or ""


def run(arguments: argparse.Namespace) -> Report:
    source = open_source(arguments.path, arguments.tag)
    problems, notes = source.problems(), source.notes()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The checkpoint holds the enum")  # its name is enough
        data = {"path": str(source.path), **source.describe()}
    data.update(notes=notes, whole=not problems, problems=problems)
    rows = [
        ("Checkpoint", str(source.path)),
        *_origin(data),
        ("Model", _model(data["model"])),
        *_optimizers(data["optimizers"]),
        *_extra(data["extra"]),
        *(("Note", note) for note in notes),
        ("Status", "DAMAGED" if problems else "whole"),
        *(("", problem) for problem in problems),
    ]
    text = table(rows)
    if arguments.tensors and data["model"]:
        text += "\n\n" + table([_tensor_row(*item) for item in data["model"].items()])
    return Report(data, text, f"The checkpoint is damaged: {problems[0]}." if problems else None)
