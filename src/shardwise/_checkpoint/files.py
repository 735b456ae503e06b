"""Checkpoint paths, operations on single files, and `CheckpointError`.

This module does not import DCP, which is slow to import.
"""

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .url import Url

INDEX_NAME = ".metadata"
Location = Path | Url

_SCHEME = re.compile(r"(?:\w+::)*([A-Za-z][A-Za-z0-9+.-]+):")  # one letter is a drive


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, is damaged, or does not fit what it is loaded into."""


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Return whether a save was committed at `path`. The checkpoint may still be damaged."""
    return (locate(os.fspath(path) or ".") / INDEX_NAME).is_file()


def locate(path: str | os.PathLike[str]) -> Location:
    """Return an absolute `Path` for a local path or URL, and otherwise a `Url`.

    Raises `ImportError` if the URL's fsspec driver is not installed.
    """
    text = os.fspath(path)
    if "://" not in text:
        return local_path(text)
    url = Url(text.rstrip("/") if not text.endswith("://") else text)
    system, inner = url.resolved()
    return local_path(inner) if type(system).__name__ == "LocalFileSystem" else url


def local_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` made absolute, since the working directory may change while a save runs.

    Raises `ValueError` for an empty path or a URL, including a URL that has lost a slash to `Path`.
    """
    text = os.fspath(path)
    if not text or "://" in text:
        raise ValueError(f"A checkpoint's path must be a local or mounted folder, not {text!r}.")
    absolute = Path(os.path.abspath(os.path.expanduser(text)))
    for folder in reversed(absolute.parents):
        if (scheme := _SCHEME.fullmatch(folder.name)) and _was_url(text, folder, scheme[1]):
            url = f"{folder.name}//{absolute.relative_to(folder).as_posix()}"
            raise ValueError(
                f"{text!r} looks like a URL that went through pathlib.Path or os.path, which drop "
                f"one of its slashes. Pass a string: {url!r}. If a local folder is meant, create "
                "it and give its absolute path."
            )
    return absolute


def _was_url(text: str, folder: Path, scheme: str) -> bool:
    """Return whether `folder`, a path component such as `s3:`, seems to be a URL's scheme.

    Frameworks make a path absolute before passing it on, so the scheme need not come first.
    """
    from fsspec import available_protocols

    return text.startswith(folder.name) or (scheme in available_protocols() and not folder.exists())


def read_range(file: Location, offset: int, length: int) -> bytes:
    if isinstance(file, Url):
        return file.read_bytes(offset, offset + length)
    with file.open("rb") as stream:
        stream.seek(offset)
        return stream.read(length)


def remove_tree(folder: Location) -> None:
    """Remove a folder, ignoring I/O errors: the next save removes what is left."""
    with contextlib.suppress(OSError):
        if isinstance(folder, Url):
            folder.remove_tree()
        else:
            shutil.rmtree(folder, ignore_errors=True)


def sync_folder(folder: Location) -> None:
    """Flush a local folder's entries to disk, so that new and renamed files survive a crash."""
    if isinstance(folder, Url) or os.name == "nt":  # Windows cannot open a folder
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
def write_atomically(file: Location) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `file` in one step if the block succeeds."""
    name = f".{file.name}.{os.urandom(4).hex()}.partial"
    if isinstance(file, Url):
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch, file.name)
            file.upload(Path(scratch, file.name), file.with_name(name))
        return
    partial = file.with_name(name)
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
