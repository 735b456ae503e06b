"""The two kinds of checkpoint that the command reads, behind one interface."""

import contextlib
import math
import os
import warnings
import zipfile
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from shardwise import CheckpointError
from shardwise.integration import is_checkpoint, open_checkpoint

from ..deepspeed._saved.checkpoint import DeepSpeedCheckpoint
from ..deepspeed._saved.folder import as_given, is_deepspeed_folder, tag_folder
from ._shared import as_json, progress

_BLOCK_BYTES = 1 << 20  # large enough to read at the disk's speed, in little memory


class ShardwiseSource:
    """A folder that `save_checkpoint` or stock DCP wrote."""

    def __init__(self, folder: os.PathLike[str]) -> None:
        self.path = folder
        self._checkpoint = open_checkpoint(folder)
        self._manifest = self._checkpoint.manifest
        self.modules: list[str] = self._manifest["modules"]
        self.optimizer_names = self._checkpoint.optimizer_names

    def problems(self) -> list[str]:
        with progress("Checking", sum(self._checkpoint.file_sizes().values()), "B") as advance:
            return self._checkpoint.problems(progress=advance)

    def notes(self) -> list[str]:
        notes = []
        if excluded := self._manifest["excluded"]:
            notes.append(
                f"Frozen parameters were left out when it was saved, such as {excluded[0]}."
            )
        if varied := self._checkpoint.lost_variants():
            notes.append(f"Ranks held different values of {varied[0]}; an export takes rank 0's.")
        return notes

    def describe(self) -> dict[str, Any]:
        """Summarise the checkpoint for `inspect`. Parts in a damaged file are None."""
        manifest, aliases, extra = self._manifest, self._manifest["aliases"], None
        with contextlib.suppress(CheckpointError):
            extra = as_json(self._checkpoint.extra())
        return {
            "format": "shardwise" if manifest["version"] else "dcp",
            "version": manifest["version"],
            "ranks": manifest["ranks"],
            "saved_at": manifest["saved_at"],
            "files": self._checkpoint.file_sizes(),
            "model": {
                name: {"shape": each["shape"], "dtype": each["dtype"], "tied_to": aliases.get(name)}
                for name, each in manifest["model"].items()
            },
            "optimizers": {name: self._describe_optimizer(name) for name in self.optimizer_names},
            "extra": extra,
        }

    def _describe_optimizer(self, name: str) -> dict[str, Any]:
        described = self._manifest["optimizers"][name]
        members = [[member["name"] for member in group] for group in described["groups"]]
        options = [None] * len(members)
        with contextlib.suppress(CheckpointError):
            options = self._checkpoint.optimizer_objects(name)[0]
        keys = {key for each in self._checkpoint.state_keys(name).values() for key in each}
        masters = (self._checkpoint.master_path(name, each) for group in members for each in group)
        return {
            "class": next(iter(described["classes"]), None),
            "groups": _groups(members, options),
            "state": sorted(keys),
            "master_weights": any(masters),
        }

    def weights(self) -> dict[str, Any]:
        total = sum(
            math.prod(entry["shape"] or ())
            for name, entry in self._manifest["model"].items()
            if name not in self._manifest["aliases"]
        )
        with progress("Reading weights", total, " elements") as advance:
            return self._checkpoint.weights(advance)

    def optimizer_state(self, name: str) -> dict[str, Any]:
        stored = (
            self._checkpoint.template(self._checkpoint.state_path(name, parameter, key))
            for parameter, keys in self._checkpoint.state_keys(name).items()
            for key in keys
        )
        total = sum(tensor.numel() for tensor in stored if tensor is not None)
        with progress("Reading optimizer state", total, " elements") as advance:
            return self._checkpoint.optimizer_state(name, advance)


class DeepSpeedSource:
    """A folder that DeepSpeed itself wrote."""

    def __init__(self, folder: Path) -> None:
        self.path = folder
        self._checkpoint = DeepSpeedCheckpoint(folder)
        self.modules: list[str] = []
        self.optimizer_names = ["0"] if self._checkpoint.has_optimizer else []

    def problems(self) -> list[str]:
        files = self._checkpoint.files
        with progress("Checking", sum(file.stat().st_size for file in files), "B") as advance:
            found = [problem for file in files if (problem := _archive_problem(file, advance))]
        try:
            self._describe_optimizers()
        except CheckpointError as error:
            found = found or [str(error).rstrip(".")]
        return found

    def notes(self) -> list[str]:
        if self._checkpoint.stage and not self._checkpoint.has_optimizer:
            return [
                "There are no optimizer files, so no fp32 masters: the weights are the model's."
            ]
        return []

    def _describe_optimizers(self) -> dict[str, Any]:
        saved, groups, numbers = self._checkpoint, self._checkpoint.named_groups, count()
        # An fp32 run at stage 0 saves no names.
        members = [[p.name or f"#{next(numbers)}" for p in group.parameters] for group in groups]
        keys = {key for group in groups for each in group.parameters for key in each.state}
        optimizer = {
            "class": None,
            "groups": _groups(members, [group.options for group in groups]),
            "state": sorted(keys),
            "master_weights": saved.stage > 0,
        }
        return dict.fromkeys(self.optimizer_names, optimizer)

    def describe(self) -> dict[str, Any]:
        """Summarise the checkpoint for `inspect`. Parts in a damaged file are None."""
        saved = self._checkpoint
        optimizers = None
        with contextlib.suppress(CheckpointError):
            optimizers = self._describe_optimizers()
        scheduler = {} if saved.scheduler is None else {"lr_scheduler": saved.scheduler}
        return {
            "format": "deepspeed",
            "version": saved.version,
            "ranks": saved.ranks,
            "stage": saved.stage,
            "files": {file.name: file.stat().st_size for file in saved.files},
            "model": {
                name: {"shape": list(shape), "dtype": None, "tied_to": saved.aliases.get(name)}
                for name, shape in saved.shapes.items()
            },
            "optimizers": optimizers,
            "extra": as_json({**saved.counters, **scheduler, **saved.client_state}),
        }

    def weights(self) -> dict[str, Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* has no optimizer files")  # `notes` says so
            return self._checkpoint.weights()

    def optimizer_state(self, name: str) -> dict[str, Any]:
        state = self._checkpoint.optimizer_state()
        assert state is not None
        return state


Source = ShardwiseSource | DeepSpeedSource


def _archive_problem(file: Path, advance: Callable[[int], object]) -> str | None:
    """Check the zip checksums of a `torch.save` file, which `torch.load` does not look at."""
    try:
        with zipfile.ZipFile(file) as archive:
            # torch can be told to leave the checksums at zero.
            for member in (member for member in archive.infolist() if member.CRC):
                with archive.open(member) as data:
                    while block := data.read(_BLOCK_BYTES):
                        advance(len(block))
    except (zipfile.BadZipFile, EOFError) as error:
        return f"{file} is truncated or was altered ({error})"
    return None


def _groups(members: list[list[str]], options: list[Any]) -> list[dict[str, Any]]:
    return [
        {"parameters": names, "options": as_json(each)}
        for names, each in zip(members, options, strict=True)
    ]


def open_source(text: str, tag: str | None) -> Source:
    path = as_given(text)
    folder = path if tag is None and is_checkpoint(path) else tag_folder(path, tag)
    if not is_checkpoint(folder) and is_deepspeed_folder(folder):
        return DeepSpeedSource(folder)
    if folder.is_dir() and not is_checkpoint(folder):
        inside = sorted(
            child.name
            for child in folder.glob("[!.]*")
            if is_checkpoint(child) or is_deepspeed_folder(child)
        )
        if inside:
            raise FileNotFoundError(
                f"{folder} is not a checkpoint, but holds some. Name one, such as "
                f"{folder / inside[-1]}."
            )
    return ShardwiseSource(folder)
