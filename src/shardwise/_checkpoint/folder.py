"""Writing a checkpoint folder so that a crash at any moment leaves the previous one whole.

Each save writes into a sub-folder of its own. One step then commits it: `.metadata`, which points
at that sub-folder, is replaced; or for a first local save, the whole folder is renamed. Only then
is old data removed, by the rules in `claims.py`.
"""

import contextlib
import errno
import io
import json
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, TypedDict

import torch

from . import claims, metadata
from .chunks import Blob, Item, to_cpu
from .files import INDEX_NAME, CheckpointError, Location, remove_tree, sync_folder
from .metadata import Record


class Savers(TypedDict):
    """The global ranks that make a save, if they are only some `of` the job's."""

    ranks: list[int]
    of: int


@contextlib.contextmanager
def _writing(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Could not write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def _create(file: Location) -> Iterator[IO[bytes]]:
    with _writing(file), file.open("wb") as stream:
        yield stream
        if isinstance(file, Path):
            stream.flush()
            os.fsync(stream.fileno())


def _require_ours(path: Location) -> None:
    names = [child.name for child in path.glob("*")]
    if not names and path.exists() and not path.is_dir():
        raise CheckpointError(f"Cannot save to {path}: it is a file; a checkpoint is a folder.")
    if any(name.endswith(".distcp") for name in names):
        raise CheckpointError(
            f"Cannot save to {path}: it holds another program's checkpoint, whose "
            f"{INDEX_NAME} would be lost. Choose another folder."
        )
    index = path / INDEX_NAME
    has_data = any(name.startswith("save-") for name in names)
    if INDEX_NAME in names and not metadata.is_ours(index.read_bytes(), has_data):
        raise CheckpointError(
            f"Cannot save to {path}: a checkpoint's index is named {INDEX_NAME}, and the "
            f"{INDEX_NAME} that is there was not written by shardwise. Move it away, or choose "
            "another folder."
        )


def _require_same_savers(path: Location, savers: Savers | None) -> None:
    """Disjoint groups of a job, such as a pipeline's stages, hold different parts of one model."""
    if savers is None:
        return
    try:
        earlier = metadata.read_manifest(path).get("savers")
    except FileNotFoundError:
        return
    except CheckpointError as error:
        if isinstance(error.__cause__, OSError):
            raise
        return  # a damaged checkpoint may be saved over
    if earlier and earlier["of"] == savers["of"] and not {*earlier["ranks"]} & {*savers["ranks"]}:
        raise CheckpointError(
            f"Cannot save to {path}: it holds what rank {earlier['ranks'][0]}'s process group "
            f"saved, and rank {savers['ranks'][0]}'s would replace that. Give each group, such as "
            "each stage of a pipeline, a path of its own; or save copies of one model from one "
            "group only."
        )


def _serialize(tensor: torch.Tensor) -> bytes:
    stream = io.BytesIO()
    torch.save(to_cpu(tensor), stream)
    return stream.getvalue()


@dataclass(frozen=True)
class Draft:
    """A save in progress. `home` is `path`, or a hidden sibling while `path` does not exist."""

    path: Location
    home: Location
    name: str

    @classmethod
    def begin(cls, path: Location, savers: Savers | None = None) -> "Draft":
        """On rank 0: clear away what killed saves left, and make room."""
        draft = cls(path, path, claims.new_name())
        with _writing(path):
            _require_ours(path)
            _require_same_savers(path, savers)
            claims.take_over(path)
            new_parents = []
            if isinstance(path, Path) and not path.exists():
                draft = replace(draft, home=claims.sibling(path, draft.name))
                new_parents = [parent for parent in path.parents if not parent.exists()]
            draft.home.mkdir(parents=True, exist_ok=True)
            for parent in new_parents:
                sync_folder(parent.parent)
        can_vanish = draft.home != path
        with (
            draft.explaining_a_takeover() if can_vanish else contextlib.nullcontext(),
            _create(claims.claim(draft.home, draft.name)),
        ):
            return draft

    @property
    def _data(self) -> Location:
        return self.home / self.name

    def _receipt(self, rank: int) -> Location:
        return self._data / f"rank-{rank}.json"

    @contextlib.contextmanager
    def explaining_a_takeover(self) -> Iterator[None]:
        """Around `write` and `commit`, which then find their files gone or their place taken."""
        try:
            yield
        except CheckpointError as error:
            cause = error.__cause__
            is_gone = isinstance(cause, FileNotFoundError | FileExistsError)
            is_taken = getattr(cause, "errno", None) == errno.ENOTEMPTY
            if (is_gone or is_taken) and not claims.claim(self.home, self.name).exists():
                raise CheckpointError(
                    f"Another job began to save to {self.path}, or removed files there, while this "
                    "one was saving. This save was given up. Give each job a path of its own."
                ) from cause
            raise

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
        records = [record for rank in range(ranks) for record in self._take_receipt(rank)]
        with _writing(self.path):
            _require_ours(self.path)
            _require_same_savers(self.path, manifest.get("savers"))
        with _create(claims.staged_index(self.home, self.name)) as stream:
            stream.write(metadata.dump(records, {**manifest, "folder": self.name}))
        with _writing(self.path):
            sync_folder(self._data)
            claims.redeem(self.home, self.name)
            draft = self
            if self.home != self.path and self.path.exists():  # made while the ranks were writing
                draft = replace(self, home=self.path)  # its staged index keeps it from removal
                os.rename(self._data, draft._data)
                remove_tree(self.home)
            draft._publish()
        claims.remove_superseded(self.path)

    def _take_receipt(self, rank: int) -> list[Record]:
        with _writing(self.path):
            try:
                rows = json.loads(self._receipt(rank).read_bytes())
            except FileNotFoundError as error:
                raise CheckpointError(
                    f"Rank 0 cannot see what rank {rank} wrote under {self._data}. All ranks must "
                    "save to one folder on a file system that they share."
                ) from error
            self._receipt(rank).unlink(missing_ok=True)
        return [Record(*row) for row in rows]

    def _publish(self) -> None:
        sync_folder(self.home)
        staged: Any = claims.staged_index(self.home, self.name)
        staged.replace(self.home / INDEX_NAME)
        sync_folder(self.home)
        if self.home != self.path:
            os.rename(self.home, self.path)
            sync_folder(self.path.parent)

    def discard(self) -> None:
        """On rank 0, after a failure: give the space back, unless the save was committed."""
        if self.home != self.path:
            remove_tree(self.home)
        claims.withdraw(self.path, self.name)
