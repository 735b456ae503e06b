"""Reading a checkpoint in one process. Nothing here is collective."""

import os
import pickle
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shardwise._optim.state import MASTER_KEY

from . import metadata, objects
from .files import CheckpointError
from .items import Box, KeyPath, Progress, boxes_of_whole, narrowed

_VERIFY_BLOCK_BYTES = 256 << 10  # stays in the cache between the read and the checksum


class _BoxPlanner:
    """The part of DCP's LoadPlanner that its reader calls for tensors."""

    def __init__(self, boxes: Iterable[Box]) -> None:
        self._views = {box.offsets: box.view for box in boxes}

    def resolve_tensor(self, item: ReadItem) -> torch.Tensor:
        view = self._views[tuple(item.dest_index.offset or ())]
        return narrowed(view, item.dest_offsets, item.lengths)

    def commit_tensor(self, item: ReadItem, tensor: torch.Tensor) -> None:
        """The tensor is a view of its destination already."""


class Checkpoint:
    """An opened checkpoint, as rank `rank` of `ranks` should see it.

    Objects are checked as they are read. Tensors are not, so call `verify` first.
    """

    def __init__(self, path: str | os.PathLike[str], rank: int = 0, ranks: int = 1) -> None:
        self.path = Path(path)
        self._index, self.manifest = metadata.read(self.path)
        self.ranks: int = self.manifest["ranks"]
        self.optimizer_names = list(self.manifest["optimizers"])
        self._same_ranks = ranks == self.ranks
        self._keys: dict[KeyPath, str] = {}
        own: dict[KeyPath, str] = {}
        for key, stored in self._index.planner_data.items():
            if stored[0] != "ranks":
                self._keys[stored] = key
            elif self._same_ranks and stored[1] == str(rank):
                own[stored[2:]] = key
        self._keys.update(own)
        for alias, source in self.manifest["aliases"].items():
            self._keys["model", alias] = self._keys["model", source]
        self._checksums = {
            (file, offset): crc32
            for file, items in self.manifest["files"].items()
            for offset, _, crc32 in items
        }
        self._storage = FileSystemReader(self.path)
        self._storage.set_up_storage_reader(self._index, False)

    def file_sizes(self) -> dict[str, int]:
        files = self.manifest["files"]
        return {file: sum(length for _, length, _ in items) for file, items in files.items()}

    def _problem(
        self, file: Path, size: int, items: Sequence[Sequence[int]], progress: Progress | None
    ) -> str | None:
        if not file.is_file():
            return f"{file} is missing"
        if (found := file.stat().st_size) != size:
            fault = "is truncated" if found < size else "was altered"
            return f"{file} {fault}: it has {found} bytes, not {size}"
        with file.open("rb") as stream:
            for offset, length, expected in items:
                stream.seek(offset)
                found = 0
                for done in range(0, length, _VERIFY_BLOCK_BYTES):
                    found = zlib.crc32(stream.read(min(length - done, _VERIFY_BLOCK_BYTES)), found)
                if found != expected:
                    return f"{file} was altered: the item at byte {offset} fails its checksum"
                if progress is not None:
                    progress(length)
        return None

    def problems(
        self, part: int = 0, parts: int = 1, progress: Progress | None = None
    ) -> list[str]:
        """Every file that is not as it was written. Of the contents, one of `parts` is read."""
        found, before = [], 0
        for name, size in self.file_sizes().items():
            items = self.manifest["files"][name]
            mine = items[(part - before) % parts :: parts]
            before += len(items)
            try:
                problem = self._problem(self.path / name, size, mine, progress)
            except OSError as error:
                problem = f"{self.path / name} cannot be read: {error.strerror}"
            if problem:
                found.append(problem)
        return found

    def verify(self, part: int = 0, parts: int = 1) -> None:
        if problems := self.problems(part, parts):
            more = f" (and {len(problems) - 1} more files)" if len(problems) > 1 else ""
            raise CheckpointError(f"The checkpoint is damaged: {problems[0]}{more}.")

    def lost_variants(self) -> list[str]:
        """Parameters that differed between the saving ranks, of which only rank 0's are seen."""
        lost = self._varied_and_lost()
        return [
            name
            for name, entry in self.manifest["model"].items()
            if entry["parameter"] and ("model", name) in lost
        ]

    def has_lost_shared_state(self, optimizer: str) -> bool:
        """As `lost_variants`, for state that is no parameter's."""
        return (
            *self.manifest["optimizers"][optimizer]["path"],
            "shared",
        ) in self._varied_and_lost()

    def _varied_and_lost(self) -> set[KeyPath]:
        stored = () if self._same_ranks else self._index.planner_data.values()
        return {path[2:] for path in stored if path[0] == "ranks"}

    def __contains__(self, path: KeyPath) -> bool:
        return path in self._keys

    def under(self, *prefix: str) -> list[KeyPath]:
        return [path for path in self._keys if path[: len(prefix)] == prefix]

    def template(self, path: KeyPath) -> torch.Tensor | None:
        """A meta tensor of a stored tensor's shape and dtype, or None for an object."""
        entry = self._index.state_dict_metadata[self._keys[path]]
        if not isinstance(entry, TensorStorageMetadata):
            return None
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")

    def read_into(self, path: KeyPath, boxes: Sequence[Box]) -> None:
        """Fill views of the stored tensor's blocks, casting to their dtype."""
        key = self._keys[path]
        wanted = [
            ChunkStorageMetadata(torch.Size(box.offsets), box.view.shape)
            for box in boxes
            if box.view.numel()
        ]
        entry = cast(TensorStorageMetadata, self._index.state_dict_metadata[key])
        plan = LoadPlan(create_read_items_for_chunk_list(key, entry, wanted))
        try:
            self._storage.read_data(plan, cast(LoadPlanner, _BoxPlanner(boxes))).wait()
        except pickle.UnpicklingError as error:
            raise objects.refusal(f"{key!r} from {self.path}") from error

    def read(self, path: KeyPath, dtype: torch.dtype | None = None) -> Any:
        """A whole value, on the CPU."""
        template = self.template(path)
        if template is not None:
            tensor = torch.empty_like(template, dtype=dtype, device="cpu")
            self.read_into(path, boxes_of_whole(tensor))
            return tensor
        place = self._index.storage_data[MetadataIndex(self._keys[path])]
        file = self.path / place.relative_path
        try:
            with file.open("rb") as stream:
                stream.seek(place.offset)
                data = stream.read(place.length)
        except OSError as error:
            raise CheckpointError(f"{file} cannot be read: {error.strerror}.") from error
        if zlib.crc32(data) != self._checksums.get((place.relative_path, place.offset)):
            raise CheckpointError(f"{file} is truncated or was altered at byte {place.offset}.")
        return objects.decode(data, f"{self._keys[path]!r} from {file}")

    def extra(self) -> dict[str, Any]:
        """What was saved as `extra`. No other part of the checkpoint is read."""
        stored = [path[1] for path in self.under("extra")]
        in_order = dict.fromkeys([*self.manifest["extra"], *stored])
        return {key: self.read(("extra", key)) for key in in_order}

    def state_path(self, optimizer: str, parameter: str, *key: str) -> KeyPath:
        return (*self.manifest["optimizers"][optimizer]["path"], "state", parameter, *key)

    def state_keys(self, optimizer: str) -> dict[str, list[str]]:
        """For each parameter that has state, the names of its entries, masters aside."""
        keys: dict[str, list[str]] = {}
        for path in self.under(*self.manifest["optimizers"][optimizer]["path"], "state"):
            if path != self.master_path(optimizer, path[-2]):
                keys.setdefault(path[-2], []).append(path[-1])
        return keys

    def master_path(self, optimizer: str, parameter: str) -> KeyPath | None:
        """A plain optimizer has no masters; one left in its state by a load would be stale."""
        path = self.state_path(optimizer, parameter, MASTER_KEY)
        return path if self.manifest["optimizers"][optimizer]["sharded"] and path in self else None

    def optimizer_objects(self, optimizer: str) -> list[Any]:
        """The groups without parameters, state that is no parameter's, and any other keys."""
        prefix = self.manifest["optimizers"][optimizer]["path"]
        return [self.read((*prefix, part)) for part in ("param_groups", "shared", "other")]

    def finest_copy(self, name: str) -> KeyPath:
        """Where a model entry is stored most precisely: its master weight, if it has one."""
        source = self.manifest["aliases"].get(name, name)
        masters = (self.master_path(each, source) for each in self.optimizer_names)
        return next(filter(None, masters), ("model", name))

    def _read_widened(self, path: KeyPath, progress: Progress | None) -> Any:
        template = self.template(path)
        narrow = template is not None and template.is_floating_point() and template.itemsize < 4
        value = self.read(path, torch.float32 if narrow else None)
        if progress is not None and template is not None:
            progress(template.numel())
        return value

    def weights(self, progress: Progress | None = None) -> dict[str, Any]:
        """The model's state dict with nothing below fp32. Tied names share one tensor."""
        aliases = self.manifest["aliases"]
        names = self.manifest["model"]
        values = {
            name: self._read_widened(self.finest_copy(name), progress)
            for name in names
            if name not in aliases
        }
        return {name: values[aliases.get(name, name)] for name in names}

    def optimizer_state(self, name: str = "0", progress: Progress | None = None) -> dict[str, Any]:
        """A plain torch state dict for an optimizer over `weights()`, so with no masters."""
        described = self.manifest["optimizers"][name]
        keys = self.state_keys(name)
        groups, state, other = self.optimizer_objects(name)
        index = 0
        for group, members in zip(groups, described["groups"], strict=True):
            group["params"] = list(range(index, index + len(members)))
            for member in members:
                entries = {
                    key: self._read_widened(self.state_path(name, member["name"], key), progress)
                    for key in keys.get(member["name"], ())
                }
                if entries:
                    state[index] = entries
                index += 1
        return {"state": state, "param_groups": groups, **other}
