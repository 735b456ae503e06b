"""Writing a checkpoint folder so that a crash at any point leaves a complete checkpoint intact.

Each save writes into a sub-folder of its own, so it never overwrites the previous save's data. One
atomic step then commits it: `.metadata` is replaced by an index that points at the new sub-folder
or, for a first save on a disk, the entire folder is renamed into place. Readers find data only
through `.metadata`, so they see the old checkpoint before that step and the new one after it. Only
then is old data removed, by the rules in `claims.py`.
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
    """The global `ranks` that make a save when only some do; `of` is the job's world size."""

    ranks: list[int]
    of: int


@contextlib.contextmanager
def _writing(path: Location) -> Iterator[None]:
    """Turn an `OSError` in the block into a `CheckpointError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Could not write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def _create(file: Location) -> Iterator[IO[bytes]]:
    """Open a file for writing and, if it is local, sync it to disk when the block ends."""
    with _writing(file), file.open("wb") as stream:
        yield stream
        if isinstance(file, Path):
            stream.flush()
            os.fsync(stream.fileno())


def _require_ours(path: Location) -> None:
    """Raise if `path` is a file, or holds a checkpoint or `.metadata` of another program."""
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
    """Raise if the checkpoint at `path` was saved by a disjoint group of a job of this size.

    Disjoint groups, such as a pipeline's stages, hold different parts of one model, so one group's
    save must not replace another's.
    """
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
    """A save that has begun and is not yet committed.

    Rank 0 calls `begin`, every rank calls `write`, and rank 0 then calls `commit`, or `discard`
    after a failure. Each rank follows its data file with a *receipt*, a JSON list of the items that
    it wrote. Rank 0 builds the index from the receipts, so it cannot commit unless every rank has
    finished writing to a folder that rank 0 can see.

    `path` is the checkpoint's folder and `name` the save's sub-folder. `home` is where that
    sub-folder is written: `path`, or a hidden sibling if `path` is local and does not exist yet.
    """

    path: Location
    home: Location
    name: str

    @classmethod
    def begin(cls, path: Location, savers: Savers | None = None) -> "Draft":
        """Take over the folder from other saves, and create this save's claim. Rank 0 only."""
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
        """Report a failure in the block as another job's takeover, where that is the cause.

        After a takeover this save's claim is gone, and `write` or `commit` finds its files missing
        or its destination taken.
        """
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
        """Write a rank's data file and receipt, emptying `items` so that copies are freed early."""
        # Create the folder without checking first: network file systems cache failed lookups.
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
        """Build the index from the receipts, put it in place, and remove superseded data.

        Rank 0 calls this once every rank has written.
        """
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
            # `path` was created while the ranks were writing, so move the data into it and commit
            # there.
            if self.home != self.path and self.path.exists():
                draft = replace(self, home=self.path)  # the staged index protects the data
                os.rename(self._data, draft._data)
                remove_tree(self.home)
            draft._publish()
        claims.remove_superseded(self.path)

    def _take_receipt(self, rank: int) -> list[Record]:
        """Return the records in a rank's receipt, and delete the receipt."""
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
        """Move the staged index into place and, for a first save, rename the folder to `path`."""
        sync_folder(self.home)
        staged: Any = claims.staged_index(self.home, self.name)
        staged.replace(self.home / INDEX_NAME)
        sync_folder(self.home)
        if self.home != self.path:
            os.rename(self.home, self.path)
            sync_folder(self.path.parent)

    def discard(self) -> None:
        """Remove a failed save's data, unless the save was committed after all. Rank 0 only."""
        if self.home != self.path:
            remove_tree(self.home)
        claims.withdraw(self.path, self.name)
