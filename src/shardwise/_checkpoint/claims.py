"""Deciding which saves' data may be removed from a folder that other jobs may be saving to.

The invariant is that no data is removed which the folder's index (`.metadata`) points at, or may
yet point at. No lock is taken, so a job that dies cannot leave one behind.

Instead each save has a *claim*, an empty file that it creates before any data. To commit, a save
stages its index in its own sub-folder, redeems (deletes) its claim, and moves the index into place;
it gives up if the claim was already gone. So a save that has neither a claim nor a staged index has
either committed already or never will. If the folder's index, read *after* that was seen, points at
another save, then this save's data can be removed.

A new save takes over by removing the claims that it finds, and only then creates its own. Of two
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
    """Return a unique name for a save: 8 hex digits of Unix time, then 8 random ones.

    `_stop` reads the age of a save from its name.
    """
    return f"save-{int(time.time()) % 2**32:08x}{os.urandom(4).hex()}"


def claim(home: Location, name: str) -> Location:
    return home / f".{name}.claim"


def staged_index(home: Location, name: str) -> Location:
    return home / name / INDEX_NAME


def sibling(path: Path, name: str) -> Path:
    """Return the hidden folder in which a first save is written, to be renamed to `path`.

    The rename makes `path` appear complete or not at all.
    """
    return path.with_name(f".{path.name}.partial-{name.removeprefix('save-')}")


def redeem(home: Location, name: str) -> None:
    """Delete a save's claim so that it may commit; raise `OSError` if that fails.

    The claim is gone if another save has taken over. Deleting it is a surer test than checking that
    it exists, which a network file system may answer from its cache. On failure the staged index is
    removed, so that the save counts as ended.
    """
    try:
        claim(home, name).unlink()
    except OSError:
        staged_index(home, name).unlink(missing_ok=True)
        raise


def take_over(path: Location) -> None:
    """Stop the other saves to `path` and remove unused data, before a new save begins."""
    if isinstance(path, Path):
        pattern = re.compile(rf"\.{re.escape(path.name)}\.partial(-[0-9a-f]{{16}})?")
        for home in list(path.parent.glob(f".{glob.escape(path.name)}.partial*")):
            if pattern.fullmatch(home.name):
                # Rename before removing, or the folder's own save might commit it half removed.
                with contextlib.suppress(OSError):
                    remove_tree(home.rename(sibling(path, new_name())))
    names = _saves_in(path)
    for name in names:
        _stop(path, name)
    _remove_unused(path, names)


def remove_superseded(path: Location) -> None:
    """Remove the data of ended saves that the index does not point at.

    This runs after a commit. I/O errors are ignored, because the save has already succeeded.
    """
    with contextlib.suppress(OSError):
        _remove_unused(path, _saves_in(path))


def withdraw(path: Location, name: str) -> None:
    """Stop this job's own failed save, and remove its data unless it was or may be committed.

    A save can raise after its index is in place, so the failure alone does not make the data
    unused.
    """
    with contextlib.suppress(OSError, CheckpointError):
        _stop(path, name)
        if _has_ended(path, name) and not _is_committed(path, name):
            remove_tree(path / name)


def _saves_in(path: Location) -> set[str]:
    """Return the names of the saves that have a sub-folder or a claim in `path`."""
    matches = (_DATA_OR_CLAIM.fullmatch(child.name) for child in path.glob("*save-*"))
    return {match[1] or match[2] for match in matches if match}


def _stop(path: Location, name: str) -> None:
    """Keep a save from committing, by removing its claim and its staged index.

    Behind a URL the staged index is left until the save is taken for dead, so a save that has
    already redeemed its claim may still commit.
    """
    claim(path, name).unlink(missing_ok=True)
    # On a disk the commit is a rename, which either precedes this unlink or fails because of it.
    if isinstance(path, Path) or time.time() - int(name[-16:-8], 16) > timeouts.STAGED_SAVE:
        staged_index(path, name).unlink(missing_ok=True)


def _has_ended(path: Location, name: str) -> bool:
    """Return whether a save has either committed already or never will.

    The claim must be checked first. A save stages its index before it redeems its claim, so checks
    in the other order could miss both.
    """
    return not claim(path, name).exists() and not staged_index(path, name).exists()


def _is_committed(path: Location, name: str) -> bool:
    index = path / INDEX_NAME
    return index.is_file() and name.encode() in index.read_bytes()


def _remove_unused(path: Location, names: set[str]) -> None:
    """Remove the data of the saves in `names` that have ended and are not the committed one.

    The index must be read after the saves were seen to have ended, or one could commit in between.
    """
    ended = {name for name in names if _has_ended(path, name)}
    # Without a readable index there is no telling which data matters, so all of it stays.
    with contextlib.suppress(CheckpointError, FileNotFoundError):
        if ended:
            for name in ended - {metadata.committed_save(path)}:
                remove_tree(path / name)
