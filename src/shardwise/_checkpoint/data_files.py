"""Verifying and reading the items in a checkpoint's data files, by their DCP keys."""

import io
import pickle
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import IO, Any, cast

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from . import objects
from .chunks import Box, Progress, boxes_of_full, narrowed
from .files import CheckpointError, Location, read_range

# An item's offset, length and CRC-32. Stock DCP records no CRC-32, so it is None there, and the
# checksums inside the item, which is a zip archive, are used instead.
Extent = Sequence[Any]
Outline = tuple[torch.Size, torch.dtype]

_VERIFY_BLOCK_BYTES = 256 << 10  # stays in the cache between the read and the checksum


def _is_intact(stream: IO[bytes], length: int, crc32: int | None) -> bool:
    if crc32 is None:
        return _is_valid_archive(stream.read(length))
    found = 0
    for done in range(0, length, _VERIFY_BLOCK_BYTES):
        found = zlib.crc32(stream.read(min(length - done, _VERIFY_BLOCK_BYTES)), found)
    return found == crc32


def _is_valid_archive(data: bytes) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # torch can be told to leave the checksums at zero.
            return not any(each.CRC for each in archive.infolist()) or archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError, zlib.error):
        return False


def _holds(data: bytes, box: Outline) -> bool:
    """Return whether `data` loads as a tensor of the shape and dtype in `box`."""
    try:
        tensor = objects.load(data)
    except Exception:  # whatever a damaged archive makes the unpickler raise
        return False
    return isinstance(tensor, torch.Tensor) and (tensor.shape, tensor.dtype) == box


def _problem(
    file: Location,
    size: int,
    extents: Sequence[Extent],
    boxes: Mapping[int, Outline],
    progress: Progress | None,
) -> str | None:
    """Describe the first damage found in a file's size or in `extents`, or return None.

    `boxes` maps an offset to the shape and dtype that the index lists there. It is filled only for
    stock DCP, whose index has no checksum and so must be checked against the data.
    """
    if (found := file.stat().st_size) != size:
        fault = "is truncated" if found < size else "was altered"
        return f"{file} {fault}: it has {found} bytes, not {size}"
    if not extents:
        return None
    with file.open("rb") as stream:
        for offset, length, crc32 in extents:
            stream.seek(offset)
            data = stream.read(length) if offset in boxes else None
            if not _is_intact(stream if data is None else io.BytesIO(data), length, crc32):
                return f"{file} was altered: the item at byte {offset} fails its checksum"
            if data is not None and not _holds(data, boxes[offset]):
                return f"{file} does not have at byte {offset} the tensor that the index lists"
            if progress is not None:
                progress(length)
    return None


class StoredItems:
    """The objects and tensors of one checkpoint, addressed by DCP's flat keys.

    An object's checksum is verified whenever the object is read. A tensor's is not, so call
    `problems` before relying on tensor data.
    """

    def __init__(self, path: Location, index: Metadata, files: Mapping[str, list[Extent]]) -> None:
        self._path, self.index, self._files = path, index, files
        self._checksums = {
            (file, offset): crc32 for file in files for offset, _, crc32 in files[file]
        }

    def file_sizes(self) -> dict[str, int]:
        return {file: sum(each[1] for each in extents) for file, extents in self._files.items()}

    def problems(self, part: int, parts: int, progress: Progress | None) -> list[str]:
        """Check every file's size and one of `parts` shares of the items, and list the damage.

        Each share is a contiguous range of bytes, because an object store's driver reads ahead.
        """
        found, before, sizes = [], 0, self.file_sizes()
        total, boxes = sum(sizes.values()) or 1, self._boxes_without_checksum()
        for name, size in sizes.items():
            file, problem = self._path / name, None
            own = [e for e in self._files[name] if (before + e[0]) * parts // total == part]
            before += size
            try:
                problem = _problem(file, size, own, boxes[name], progress)
            except FileNotFoundError:
                problem = f"{file} is missing"
            except OSError as error:
                problem = f"{file} cannot be read: {error.strerror or error}"
            if problem:
                found.append(problem)
        return found

    def _boxes_without_checksum(self) -> dict[str, dict[int, Outline]]:
        boxes: dict[str, dict[int, Outline]] = {file: {} for file in self._files}
        if None not in self._checksums.values():
            return boxes
        for key, entry in self.index.state_dict_metadata.items():
            if isinstance(entry, TensorStorageMetadata):
                for chunk in entry.chunks:
                    place = self.index.storage_data[MetadataIndex(key, chunk.offsets)]
                    boxes[place.relative_path][place.offset] = chunk.sizes, entry.properties.dtype
        return boxes

    def template(self, key: str) -> torch.Tensor | None:
        """Return a meta tensor like the stored tensor `key`, or None if `key` is not a tensor."""
        entry = self.index.state_dict_metadata.get(key)
        if not isinstance(entry, TensorStorageMetadata):
            return None
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")

    def _bytes(self, item: MetadataIndex) -> bytes:
        place = self.index.storage_data[item]
        file = self._path / place.relative_path
        try:
            data = read_range(file, place.offset, place.length)
        except OSError as error:
            raise CheckpointError(f"{file} cannot be read: {error.strerror or error}.") from error
        if item.offset is None:
            crc32 = self._checksums.get((place.relative_path, place.offset), -1)
            if not _is_intact(io.BytesIO(data), place.length, crc32):
                raise CheckpointError(f"{file} is truncated or was altered at byte {place.offset}.")
        return data

    def read_into(self, key: str, boxes: Sequence[Box]) -> None:
        """Fill `boxes` from the stored tensor `key`, reading each overlapping chunk once."""
        views = {box.offsets: box.view for box in boxes if box.view.numel()}
        wanted = [ChunkStorageMetadata(torch.Size(at), view.shape) for at, view in views.items()]
        entry = cast(TensorStorageMetadata, self.index.state_dict_metadata[key])
        by_chunk: dict[MetadataIndex, list[ReadItem]] = {}
        for item in create_read_items_for_chunk_list(key, entry, wanted):
            if item.lengths.numel():
                by_chunk.setdefault(item.storage_index, []).append(item)
        for index, overlaps in by_chunk.items():
            try:
                chunk = objects.load(self._bytes(index))
            except pickle.UnpicklingError as error:
                raise objects.refusal(f"{key!r} from {self._path}") from error
            for item in overlaps:
                view = views[tuple(item.dest_index.offset or ())]
                source = narrowed(chunk.detach(), item.storage_offsets, item.lengths)
                narrowed(view, item.dest_offsets, item.lengths).copy_(source)
            del chunk, source  # free this chunk before the next is read

    def read(self, key: str, dtype: torch.dtype | None = None) -> Any:
        if (template := self.template(key)) is None:
            return objects.decode(self._bytes(MetadataIndex(key)), f"{key!r} from {self._path}")
        tensor = torch.empty_like(template, dtype=dtype, device="cpu")
        self.read_into(key, boxes_of_full(tensor))
        return tensor
