"""Writing a checkpoint folder so that a crash at any moment leaves the previous one whole.

Each save writes into a sub-folder of its own. One rename then commits it: of `.metadata`, which
points at that sub-folder, or for a first save of the whole folder. Only then is old data removed.
"""

import contextlib
import io
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from . import metadata
from .files import INDEX_NAME, CheckpointError, sync_folder
from .items import Blob, Item, to_cpu
from .metadata import Record

_DATA_FOLDER = re.compile(r"save-[0-9a-f]{16}")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Could not write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def _create(file: Path) -> Iterator[IO[bytes]]:
    with _writing(file), file.open("wb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


def _remove_data(folder: Path, keep: str | None) -> None:
    for child in folder.iterdir():
        if _DATA_FOLDER.fullmatch(child.name) and child.name != keep:
            shutil.rmtree(child, ignore_errors=True)


def _committed_data(path: Path) -> str | None:
    with contextlib.suppress(CheckpointError, FileNotFoundError):
        return str(metadata.read(path)[1]["folder"])
    return None


def _serialize(tensor: torch.Tensor) -> bytes:
    stream = io.BytesIO()
    torch.save(to_cpu(tensor), stream)
    return stream.getvalue()


@dataclass(frozen=True)
class Draft:
    """A save in progress. `home` is `path`, or its hidden sibling while `path` does not exist."""

    path: Path
    home: Path
    name: str

    @classmethod
    def begin(cls, path: Path) -> "Draft":
        """On rank 0: make room, and clear away what killed saves left."""
        if path.exists() and not path.is_dir():
            raise CheckpointError(f"Cannot save to {path}: it is a file; a checkpoint is a folder.")
        if any(path.glob("*.distcp")):
            raise CheckpointError(
                f"Cannot save to {path}: it holds another program's checkpoint, whose "
                f"{INDEX_NAME} would be lost. Choose another folder."
            )
        sibling = path.with_name(f".{path.name}.partial")
        shutil.rmtree(sibling, ignore_errors=True)
        # Without a readable index there is no telling which data matters, so all of it stays.
        if committed := _committed_data(path):
            _remove_data(path, keep=committed)
        draft = cls(path, path if path.exists() else sibling, f"save-{os.urandom(8).hex()}")
        new_parents = [parent for parent in path.parents if not parent.exists()]
        with _writing(path):
            draft._data.mkdir(parents=True)
            for parent in new_parents:
                sync_folder(parent.parent)
        return draft

    @property
    def _data(self) -> Path:
        return self.home / self.name

    def _receipt(self, rank: int) -> Path:
        return self._data / f"rank-{rank}.json"

    def write(self, rank: int, items: list[Item]) -> None:
        """Write a rank's items one at a time, emptying the list so that copies are freed."""
        # Creating is surer than looking, as network file systems cache what they did not find.
        with _writing(self._data):
            self._data.mkdir(parents=True, exist_ok=True)
        file = f"{self.name}/rank-{rank}.distcp"
        records = []
        items.reverse()
        with _create(self.home / file) as stream:
            while items:
                item = items.pop()
                data = item.data if isinstance(item, Blob) else _serialize(item.view)
                record = Record(item.path, file, stream.tell(), len(data), zlib.crc32(data))
                if not isinstance(item, Blob):
                    record = record._replace(
                        dtype=str(item.view.dtype).removeprefix("torch."),
                        shape=item.shape,
                        box_offsets=item.offsets,
                        box_sizes=tuple(item.view.shape),
                    )
                stream.write(data)
                records.append(record)
        with _create(self._receipt(rank)) as stream:
            stream.write(json.dumps(records).encode())

    def commit(self, ranks: int, manifest: dict[str, Any]) -> None:
        """On rank 0, once every rank has written."""
        records: list[Record] = []
        for rank in range(ranks):
            try:
                records += (Record(*row) for row in json.loads(self._receipt(rank).read_bytes()))
            except FileNotFoundError:
                raise CheckpointError(
                    f"Rank 0 cannot see what rank {rank} wrote under {self._data}. All ranks must "
                    "save to one folder on a file system that they share."
                ) from None
            self._receipt(rank).unlink()
        index = self._data / INDEX_NAME
        with _create(index) as stream:
            stream.write(metadata.dump(records, {**manifest, "folder": self.name}))
        with _writing(self.path):
            sync_folder(self._data)
            if self.home != self.path and self.path.exists():  # made while the ranks were writing
                os.rename(self._data, self.path / self.name)
                self.home.rmdir()
                Draft(self.path, self.path, self.name)._publish()
            else:
                self._publish()

    def _publish(self) -> None:
        sync_folder(self.home)
        os.replace(self._data / INDEX_NAME, self.home / INDEX_NAME)
        sync_folder(self.home)
        if self.home != self.path:
            os.rename(self.home, self.path)
            sync_folder(self.path.parent)
        _remove_data(self.path, keep=self.name)

    def discard(self) -> None:
        """On rank 0, after a failure: give the space back, unless the save was committed."""
        if self.home != self.path:
            shutil.rmtree(self.home, ignore_errors=True)
        elif _committed_data(self.path) != self.name:
            shutil.rmtree(self._data, ignore_errors=True)
