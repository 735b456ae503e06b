"""Which saves' data may be removed, when other jobs may be saving to the same folder, or be dead.

There is no lock, so none can be left behind. A save has a *claim*, an empty file that it makes
before any data. To commit, it stages its index, redeems the claim, and moves the index into place.
So a save that has neither a claim nor a staged index has committed already, or never will. If the
folder's index, read *after* that was seen, points elsewhere, its data is of no more use.

A new save takes over by removing the claims that it finds, and only then makes its own. Of two
saves, at most one can therefore stop the other.
"""

import contextlib
import glob
import os
import re
import time
from pathlib import Path

from shardwise._utils import timeouts

from . import metadata
from .files import INDEX_NAME, CheckpointError, Location, remove_tree

_NAME = r"save-[0-9a-f]{16}"
_DATA_OR_CLAIM = re.compile(rf"({_NAME})|\.({_NAME})\.claim")


def new_name() -> str:
    """Its first half is the time."""
    return f"save-{int(time.time()) % 2**32:08x}{os.urandom(4).hex()}"


def claim(home: Location, name: str) -> Location:
    return home / f".{name}.claim"


def staged_index(home: Location, name: str) -> Location:
    return home / name / INDEX_NAME


def sibling(path: Path, name: str) -> Path:
    """Where a first save is written, so that `path` appears whole or not at all."""
    return path.with_name(f".{path.name}.partial-{name.removeprefix('save-')}")


def redeem(home: Location, name: str) -> None:
    """Raises if another save has taken over. Network file systems cache a look, but not this."""
    try:
        claim(home, name).unlink()
    except OSError:
        staged_index(home, name).unlink(missing_ok=True)
        raise


def take_over(path: Location) -> None:
    """Before a save: stop all others, and give their space back."""
    if isinstance(path, Path):
        pattern = re.compile(rf"\.{re.escape(path.name)}\.partial(-[0-9a-f]{{16}})?")
        for home in list(path.parent.glob(f".{glob.escape(path.name)}.partial*")):
            if pattern.fullmatch(home.name):
                # Moved first, or its owner might commit a folder that is half removed.
                with contextlib.suppress(OSError):
                    remove_tree(home.rename(sibling(path, new_name())))
    names = _saves_in(path)
    for name in names:
        _stop(path, name)
    _remove_unused(path, names)


def remove_superseded(path: Location) -> None:
    """After a commit, which no failure here must undo."""
    with contextlib.suppress(OSError):
        _remove_unused(path, _saves_in(path))


def withdraw(path: Location, name: str) -> None:
    """After a failure of this very save, which may yet have been committed."""
    with contextlib.suppress(OSError, CheckpointError):
        _stop(path, name)
        if _has_ended(path, name) and not _is_committed(path, name):
            remove_tree(path / name)


def _saves_in(path: Location) -> set[str]:
    matches = (_DATA_OR_CLAIM.fullmatch(child.name) for child in path.glob("*save-*"))
    return {match[1] or match[2] for match in matches if match}


def _stop(path: Location, name: str) -> None:
    claim(path, name).unlink(missing_ok=True)
    # A rename either came before this, or fails.
    if isinstance(path, Path) or time.time() - int(name[-16:-8], 16) > timeouts.STAGED_SAVE:
        staged_index(path, name).unlink(missing_ok=True)


def _has_ended(path: Location, name: str) -> bool:
    """In this order, since a save stages its index before it gives up its claim."""
    return not claim(path, name).exists() and not staged_index(path, name).exists()


def _is_committed(path: Location, name: str) -> bool:
    index = path / INDEX_NAME
    return index.is_file() and name.encode() in index.read_bytes()


def _remove_unused(path: Location, names: set[str]) -> None:
    ended = {name for name in names if _has_ended(path, name)}
    # Without a readable index there is no telling which data matters, so all of it stays.
    with contextlib.suppress(CheckpointError, FileNotFoundError):
        for name in ended - {metadata.committed_save(path)} if ended else ():
            remove_tree(path / name)
