"""A file or folder behind an fsspec driver, with the part of `Path`'s interface that we use.

fsspec's own tests for a file answer "no" when a request fails, and its operations on many files
read `[` and `*` in a name as patterns. Neither is used here. Every failure is an `OSError`.
"""

import contextlib
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

# They have no folders and no rename, and a new object replaces an old one in one step. Asking
# their drivers for a folder would create a bucket.
_OBJECT_STORES = frozenset({"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss"})
# In a chain such as `zip://folder::s3://bucket/file`, the first path is the one that is meant.
_PARTS = re.compile(r"(.*?://)(.*?)((?:::\w+://.*)?)", re.DOTALL)


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


class _Stream:
    """An open file, whose methods fail with `OSError`."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return _as_os_error()(getattr(self._stream, name))


def _explain_missing_driver(text: str, error: ImportError) -> ImportError:
    from fsspec.registry import known_implementations

    drivers = (known_implementations.get(word, {}) for word in re.findall(r"(\w+):[:/]", text))
    packages = {driver.get("class", "fsspec").partition(".")[0] for driver in drivers} - {"fsspec"}
    install = f" Install it with: pip install {' '.join(sorted(packages))}" if packages else ""
    return ImportError(f"{text} needs a driver that could not be imported ({error}).{install}")


@dataclass(frozen=True)
class Url:
    """It holds only its text, so each rank and thread finds a connection of its own."""

    text: str

    def __str__(self) -> str:
        return self.text

    __fspath__ = __str__

    def resolved(self) -> tuple[Any, str]:
        """Its file system, and its path there."""
        from fsspec.core import url_to_fs

        try:
            system, path = url_to_fs(self.text)
        except ImportError as error:
            raise _explain_missing_driver(self.text, error) from error
        except ValueError as error:
            raise ValueError(f"{self.text} is not a URL that fsspec can open: {error}.") from error
        return system, path

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        system, path = self.resolved()
        with _as_os_error():
            system.invalidate_cache()  # other ranks and jobs write there too
            return getattr(system, method)(path, *arguments, **options)

    @property
    def _is_in_object_store(self) -> bool:
        return self._parts[0].rpartition("::")[2].removesuffix("://") in _OBJECT_STORES

    # Names.

    @property
    def _parts(self) -> tuple[str, ...]:
        parts = _PARTS.fullmatch(self.text)
        assert parts is not None
        return parts.groups()

    def _with_path(self, change: Callable[[str], str]) -> "Url":
        scheme, path, chain = self._parts
        return Url(scheme + change(path.rstrip("/")) + chain)

    def __truediv__(self, name: str) -> "Url":
        return self._with_path(lambda path: posixpath.join(path, name))

    @property
    def parent(self) -> "Url":
        return self._with_path(posixpath.dirname)

    @property
    def name(self) -> str:
        return posixpath.basename(self._parts[1].rstrip("/"))

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    # Looking.

    def _kind(self) -> str | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return str(self._call("info")["type"])
        return None

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        return self._kind() == "file"

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=self._call("info")["size"])

    def glob(self, pattern: str) -> list["Url"]:
        """Among its own children."""
        try:
            own, listed = self.resolved()[1].strip("/"), self._call("ls", detail=False)
        except FileNotFoundError:
            return []
        # A store may list the empty object that stands for the folder itself.
        names = (posixpath.basename(each.rstrip("/")) for each in listed if each.strip("/") != own)
        return [self / name for name in names if fnmatchcase(name, pattern)]

    # Reading and writing.

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        return bytes(self._call("cat_file", start=start, end=stop))

    @contextlib.contextmanager
    def open(self, mode: str) -> Iterator[Any]:
        stream = self._call("open", mode)
        try:
            yield _Stream(stream)
            with _as_os_error():
                stream.close()
        except BaseException:
            with contextlib.suppress(Exception):
                stream.discard()  # the parts of an upload are hidden, and would be paid for
            with contextlib.suppress(Exception):
                stream.close()
            raise

    def mkdir(self, parents: Literal[True], exist_ok: bool) -> None:
        if not self._is_in_object_store:
            self._call("makedirs", exist_ok=exist_ok)

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok and not self.exists():  # a store would not say so
            raise FileNotFoundError(self.text)
        try:
            self._call("rm_file")
        except FileNotFoundError:
            if not missing_ok:
                raise

    def remove_tree(self) -> None:
        for child in self.glob("*"):
            if child.is_dir():
                child.remove_tree()
            else:
                child._call("rm_file")
        if not self._is_in_object_store:
            self._call("rmdir")

    def replace(self, target: "Url") -> None:
        """For a small file. `target` is the old file or the new one at all times."""
        if not self._is_in_object_store:
            self._call("mv", target.resolved()[1])
            return
        # Not a copy in the store: Azure's only starts, and fails if its source is then removed.
        target._call("pipe_file", self.read_bytes())
        with contextlib.suppress(OSError):  # `target` is in place
            self._call("rm_file")

    def upload(self, file: Path, partial: "Url") -> None:
        """In one step, by way of `partial` where that takes a rename."""
        first = self if self._is_in_object_store else partial
        system, path = first.resolved()
        with _as_os_error():
            system.put_file(str(file), path)
        if first is partial:
            partial.replace(self)
