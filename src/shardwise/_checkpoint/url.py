"""A file or folder behind an fsspec driver, with the part of `Path`'s interface that we use.

fsspec's `exists`, `isfile` and `isdir` return False when a request fails, and its operations on
many files read `[` and `*` in a name as patterns. So none of those is used here. Every failed
request raises `OSError`.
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

# Object stores have no folders and no rename, and a new object replaces an old one in one step.
# Asking their drivers to make a folder would create a bucket.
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
    """An fsspec URL that can be used like a `Path`.

    Only the text is stored, and the file system is looked up on each call. So a `Url` can be sent
    to another rank or used in another thread without taking a connection along.
    """

    text: str

    def __str__(self) -> str:
        return self.text

    __fspath__ = __str__

    def resolved(self) -> tuple[Any, str]:
        """Return the URL's fsspec file system, and its path within that file system."""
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

    # Queries.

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
        """Return the direct children whose names match `pattern`, or none if there is no folder."""
        try:
            own, listed = self.resolved()[1].strip("/"), self._call("ls", detail=False)
        except FileNotFoundError:
            return []
        # An object store may list the empty object that stands for the folder itself.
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
                stream.discard()  # an unfinished upload's parts are hidden, but billed
            with contextlib.suppress(Exception):
                stream.close()
            raise

    def mkdir(self, parents: Literal[True], exist_ok: bool) -> None:
        if not self._is_in_object_store:
            self._call("makedirs", exist_ok=exist_ok)

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok and not self.exists():  # object stores report no missing file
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
        """Move this small file onto `target`, which is always either the old file or the new."""
        if not self._is_in_object_store:
            self._call("mv", target.resolved()[1])
            return
        # Upload the bytes again. A server-side copy on Azure is asynchronous, and fails if its
        # source is then removed.
        target._call("pipe_file", self.read_bytes())
        with contextlib.suppress(OSError):  # `target` is in place, so the move has succeeded
            self._call("rm_file")

    def upload(self, file: Path, partial: "Url") -> None:
        """Upload a local file so that it appears at this URL in one step.

        Outside an object store, the file is uploaded to `partial` and then renamed.
        """
        first = self if self._is_in_object_store else partial
        system, path = first.resolved()
        with _as_os_error():
            system.put_file(str(file), path)
        if first is partial:
            partial.replace(self)
