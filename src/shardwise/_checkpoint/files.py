"""Paths, single files and their error. Unlike the rest, this does not import DCP, which is slow."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

INDEX_NAME = ".metadata"


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, is damaged, or does not fit what it is loaded into."""


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether a save was ever committed at `path`. It may still be damaged."""
    return (Path(path) / INDEX_NAME).is_file()


def local_path(path: str | os.PathLike[str]) -> Path:
    """An absolute path, since the working directory may change while a save runs."""
    text = os.fspath(path)
    if not text or "://" in text:
        raise ValueError(f"A checkpoint's path must be a local or mounted folder, not {text!r}.")
    return Path(os.path.abspath(os.path.expanduser(text)))


def sync_folder(folder: Path) -> None:
    if os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def write_atomically(file: Path) -> Iterator[Path]:
    """Gives a path to write, which then replaces `file` in one step, or not at all."""
    partial = file.with_name(f".{file.name}.{os.urandom(4).hex()}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        if partial.stat().st_mode != mode:  # safetensors makes its file private
            partial.chmod(mode)
        with partial.open("rb+") as stream:
            os.fsync(stream.fileno())
        os.replace(partial, file)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(file.parent)
