"""The `.metadata` file: DCP's pickled index, our JSON manifest, and a footer with a checksum.

Unpickling stops at the end of the pickle, so stock DCP reads the file and ignores the rest.
"""

import contextlib
import hashlib
import io
import json
import math
import pickle
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from operator import getitem
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from shardwise._utils import torch_private

from .files import INDEX_NAME, CheckpointError, Location

FORMAT_VERSION = 2

# Every version starts its last line this way, so that an older release can refuse it by name.
_VERSION = re.compile(rb"\nshardwise-checkpoint (\d{1,9}) [^\n]*\n\Z")
_SEAL = re.compile(rb" (\d{1,18}) ([0-9a-f]{64})\n\Z")
_OWN_FILE = re.compile(rb"save-[0-9a-f]{16}/rank-\d+\.distcp")
_DCP_VERSION = "1.0.0"
_DCP_CLASSES = (
    *("BytesStorageMetadata", "ChunkStorageMetadata", "Metadata", "MetadataIndex", "StorageMeta"),
    *("TensorProperties", "TensorStorageMetadata", "_MEM_FORMAT_ENCODING"),
)
_ALLOWED: dict[tuple[str, str], Any] = {
    ("torch", "Size"): torch.Size,
    # Stock DCP records the path that it saved to.
    **dict.fromkeys(product(("pathlib", "pathlib._local"), ("PosixPath", "WindowsPath")), PurePath),
    ("torch.serialization", "_get_layout"): torch_private.LAYOUT_BY_NAME,
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"): _StorageInfo,
    **{(dcp.__name__, name): getattr(dcp, name) for name in _DCP_CLASSES},
    **{("torch", name): each for name, each in vars(torch).items() if type(each) is torch.dtype},
}


class Record(NamedTuple):
    """One stored item: a box of a tensor, or an object (whose `dtype` is None)."""

    path: Sequence[str | int]
    file: str
    offset: int
    length: int
    crc32: int
    dtype: str | None = None
    shape: Sequence[int] = ()
    box_offsets: Sequence[int] = ()
    box_sizes: Sequence[int] = ()


def key_of(path: Sequence[str | int]) -> str:
    return ".".join(map(str, path))


def _index(records: Iterable[Record], aliases: dict[str, str]) -> dcp.Metadata:
    """Build DCP's index, and raise if keys collide or a tensor's boxes do not add up to it."""
    entries: dict[str, Any] = {}
    paths: dict[str, tuple[str | int, ...]] = {}
    places: dict[dcp.MetadataIndex, _StorageInfo] = {}
    for record in records:
        key, path = key_of(record.path), tuple(record.path)
        if paths.setdefault(key, path) != path:
            raise CheckpointError(f"{paths[key]} and {path} would share the key {key!r}.")
        place = _StorageInfo(record.file, record.offset, record.length)
        if record.dtype is None:
            entries[key] = dcp.BytesStorageMetadata()
            places[dcp.MetadataIndex(key)] = place
            continue
        properties = dcp.TensorProperties(dtype=getattr(torch, record.dtype))
        entry = entries.setdefault(
            key, dcp.TensorStorageMetadata(properties, torch.Size(record.shape), [])
        )
        offsets = torch.Size(record.box_offsets)
        entry.chunks.append(dcp.ChunkStorageMetadata(offsets, torch.Size(record.box_sizes)))
        places[dcp.MetadataIndex(key, offsets)] = place
    for key, entry in entries.items():
        if isinstance(entry, dcp.TensorStorageMetadata):
            written = sum(math.prod(chunk.sizes) for chunk in entry.chunks)
            if written != entry.size.numel():
                raise CheckpointError(
                    f"The ranks hold {written} of the {entry.size.numel()} elements of {key!r}. "
                    "Save with a process group that holds every rank of the optimizer."
                )
    # A tied weight is stored once and listed under each name, for readers that know no aliases.
    for alias, source in aliases.items():
        key, source_key = key_of(("model", alias)), key_of(("model", source))
        entries[key], paths[key] = entries[source_key], ("model", alias)
        for chunk in entries[key].chunks:
            place = places[dcp.MetadataIndex(source_key, chunk.offsets)]
            places[dcp.MetadataIndex(key, chunk.offsets)] = place
    index = dcp.Metadata(entries, planner_data=paths, storage_data=places)
    index.version = _DCP_VERSION
    return index


def seal(pickled: bytes, manifest: dict[str, Any]) -> bytes:
    """Join the pickled index and the manifest, and append the footer with version and checksum."""
    body = pickled + json.dumps(manifest, separators=(",", ":")).encode()
    head = body + f"\nshardwise-checkpoint {FORMAT_VERSION} {len(pickled)}".encode()
    return head + f" {hashlib.sha256(head).hexdigest()}\n".encode()


def dump(records: Sequence[Record], manifest: dict[str, Any]) -> bytes:
    """Return the bytes of a `.metadata` file for these records.

    The stored manifest gains `files`, which lists each item's offset, length and checksum.
    """
    files: dict[str, list[list[int]]] = {}
    for record in records:
        files.setdefault(record.file, []).append([record.offset, record.length, record.crc32])
    index = _index(records, manifest["aliases"])
    return seal(pickle.dumps(index, protocol=4), {**manifest, "files": files})


class _AllowListUnpickler(pickle.Unpickler):
    """An unpickler that builds DCP's index and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")
        return _ALLOWED[module, name]


def _footer(data: bytes) -> re.Match[bytes] | None:
    # The footer takes about 100 bytes. Searching further back allows for a later version's.
    return _VERSION.search(data, max(0, len(data) - 4096))


def is_ours(data: bytes, is_beside_our_data: bool) -> bool:
    """Return whether a `.metadata` file with these bytes may be replaced by a save.

    A damaged file of ours may be replaced too. It is recognised if it is empty, still has our
    footer, or starts like DCP's pickle and lies beside a `save-*` folder.
    """
    return not data or bool(_footer(data)) or (is_beside_our_data and _starts_as_dcp(data))


def _starts_as_dcp(data: bytes) -> bool:
    return dcp.__name__.encode() in data[:64]


def _read_file(folder: Location) -> bytes:
    file = folder / INDEX_NAME
    try:
        return file.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read: {error.strerror or error}.") from error
    if folder.is_dir():
        cause = f"{file} is missing (a copy made with * leaves that hidden file behind)"
    else:
        cause = "it is a file, not a folder" if folder.exists() else "it does not exist"
    raise FileNotFoundError(f"There is no checkpoint at {folder}: {cause}.")


def _unseal(file: Location, data: bytes) -> tuple[bytes, dict[str, Any]]:
    """Check the footer's version and checksum, and return the pickled index and the manifest."""
    if (footer := _footer(data)) is None:
        raise CheckpointError(
            f"{file} is truncated or damaged, or was written neither by shardwise nor by "
            "torch.distributed.checkpoint."
        )
    version = int(footer[1])
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{file} is in checkpoint format version {version}, and this release of shardwise "
            f"reads up to version {FORMAT_VERSION}. Upgrade shardwise."
        )
    sealed = _SEAL.search(data, footer.start())
    if sealed is None or hashlib.sha256(data[: sealed.end(1)]).hexdigest().encode() != sealed[2]:
        raise CheckpointError(f"{file} was altered: its checksum does not match.")
    with _refusing(file):
        manifest = json.loads(data[int(sealed[1]) : footer.start()])
        return data[: int(sealed[1])], {**manifest, "version": version}


@contextlib.contextmanager
def _refusing(file: Location) -> Iterator[None]:
    """Turn any exception in the block into a `CheckpointError` that names `file`."""
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"Refusing to load {file}: {error}.") from error


def committed_save(folder: Location) -> str:
    """Return the name of the sub-folder that the folder's index points at."""
    return str(read_manifest(folder)["folder"])


def read_manifest(folder: Location) -> dict[str, Any]:
    return _unseal(folder / INDEX_NAME, _read_file(folder))[1]


def read(folder: Location) -> tuple[dcp.Metadata, dict[str, Any] | None]:
    """Read and validate `.metadata`, and return DCP's index and the manifest.

    The manifest gains the key `version`. It is None for a folder that stock DCP wrote.
    """
    file, data, manifest = folder / INDEX_NAME, _read_file(folder), None
    if not (_starts_as_dcp(data) and data.endswith(pickle.STOP)) or _OWN_FILE.search(data):
        data, manifest = _unseal(file, data)
    with _refusing(file):
        index = _AllowListUnpickler(io.BytesIO(data)).load()
        names = {place.relative_path for place in index.storage_data.values()}
        if manifest and (unlisted := names - manifest["files"].keys()):
            raise ValueError(f"it has no checksums for {min(unlisted)}")
        for name in manifest["files"] if manifest else names:
            if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
                raise ValueError(f"it points outside the checkpoint, to {name}")
        if manifest is None:
            _require_consistent(index)
    return index, manifest


def _require_consistent(index: dcp.Metadata) -> None:
    """Raise `ValueError` if the tables of a stock DCP index disagree with one another.

    That index has no checksum, so this is how damage to it shows without reading the data.
    """
    entries, paths = index.state_dict_metadata, index.planner_data
    listed = set()
    for key, entry in entries.items():
        if isinstance(entry, dcp.BytesStorageMetadata):
            listed.add(dcp.MetadataIndex(key))
            continue
        if not (isinstance(entry.properties.dtype, torch.dtype) and _is_tiled(entry)):
            raise ValueError(f"it is damaged, as the pieces of {key!r} do not make up that tensor")
        listed.update(dcp.MetadataIndex(key, chunk.offsets) for chunk in entry.chunks)
    unmatched = {item.fqn for item in listed ^ index.storage_data.keys()}
    if paths:
        unmatched |= {key for key in {*entries, *paths} if key != key_of(paths.get(key, ()))}
        unmatched |= paths.keys() - entries.keys()
    for item, place in index.storage_data.items():
        if not all(type(each) is int and each >= 0 for each in (place.offset, place.length)):
            unmatched.add(item.fqn)
    if unmatched:
        raise ValueError(f"it is damaged, as its tables disagree about {min(unmatched)!r}")


def _is_tiled(entry: dcp.TensorStorageMetadata) -> bool:
    """Return whether each element of a tensor lies in exactly one chunk.

    Count every chunk's corners with alternating signs. If the chunks tile the tensor, all corners
    cancel except those of the full tensor.
    """
    full = dcp.ChunkStorageMetadata(torch.Size([0] * len(entry.size)), entry.size)
    corners: Counter[tuple[int, ...]] = Counter()
    for weight, chunk in [(-1, full), *((1, chunk) for chunk in entry.chunks)]:
        edges = [(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True)]
        for ends in product((0, 1), repeat=len(edges)):
            corners[tuple(map(getitem, edges, ends))] += weight * (-1) ** sum(ends)
    return not any(corners.values())
