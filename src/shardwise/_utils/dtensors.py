"""DTensors, as far as the core knows them: a local tensor, and where that lies in the global one.

The core does not import `torch.distributed.tensor`, so a job without DTensors never loads it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise._utils import torch_private

Index = tuple[slice, ...]


def is_dtensor(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(type(value), "device_mesh")


def local_of(tensor: Tensor) -> Tensor:
    """Return a DTensor's own local tensor, with no copy. Any other tensor is returned as it is."""
    return torch_private.local_tensor(tensor) if is_dtensor(tensor) else tensor


def global_of(value: Any) -> Any:
    """Gather a DTensor into an ordinary tensor, which is collective over its mesh."""
    return value.detach().full_tensor() if is_dtensor(value) else value


def placed_like(param: Any, local: Tensor) -> Tensor:
    """Return a DTensor with the placements of `param`, and `local` as its memory."""
    mesh, placements = param.device_mesh, param.placements
    placed: Tensor = type(param).from_local(
        local, mesh, placements, shape=param.shape, stride=param.stride()
    )
    return placed


def mesh_ranks(tensor: Any) -> list[int]:
    return sorted(tensor.device_mesh.mesh.flatten().tolist())


@dataclass(frozen=True)
class LocalLayout:
    """Where one rank's local tensor lies in the global tensor. It can be pickled.

    Ranks with equal layouts hold the same elements. Ranks with other `coordinates` share none.
    """

    global_shape: tuple[int, ...]
    # For each dimension, the global indices that it has. A strided shard has several ranges.
    indices: tuple[tuple[range, ...], ...]
    # This rank's place along each mesh dimension that cuts the tensor, and the sizes of those.
    coordinates: tuple[int, ...]
    counts: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, ranges)) for ranges in self.indices)

    @property
    def count(self) -> int:
        """The number of different local tensors."""
        return math.prod(self.counts)

    def boxes(
        self, offsets: Sequence[int] | None = None, sizes: Sequence[int] | None = None
    ) -> Iterator[tuple[Index, Index]]:
        """Cut a box of the local tensor, or all of it, into boxes of the global tensor.

        Yields each one's index into the given box, and its index into the global tensor.
        """
        offsets, sizes = offsets or [0] * len(self.indices), sizes or self.shape
        by_dim = map(_overlaps, self.indices, offsets, sizes)
        for pairs in product(*by_dim):
            yield tuple(inner for inner, _ in pairs), tuple(outer for _, outer in pairs)

    def cut(self, full: Tensor) -> Tensor:
        """Return the local tensor of a global one. It is a view where that is one box."""
        if len(boxes := list(self.boxes())) == 1:
            return full[boxes[0][1]]
        local = full.new_empty(self.shape)
        for inner, outer in boxes:
            local[inner] = full[outer]
        return local

    def paste(self, local: Tensor, full: Tensor) -> None:
        """Copy a local tensor to its place in a global one."""
        for inner, outer in self.boxes():
            full[outer] = local[inner]


def _overlaps(ranges: Sequence[range], offset: int, size: int) -> list[tuple[slice, slice]]:
    found = []
    for begin, each in zip(accumulate(map(len, ranges), initial=0), ranges, strict=False):
        low, high = max(begin, offset), min(begin + len(each), offset + size)
        if low < high:
            shift = each.start - begin
            found.append((slice(low - offset, high - offset), slice(low + shift, high + shift)))
    return found


def layout_of(tensor: Any) -> LocalLayout:
    """Work out a DTensor's layout on this rank, or raise if it is not made of whole elements."""
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    if (coordinate := mesh.get_coordinate()) is None:
        raise ValueError("is on a mesh that this rank is not part of")
    # Cutting the indices as torch cuts the values is right for every kind of shard.
    indices: dict[int, Tensor] = {}
    cutting = []
    for mesh_dim, placement in enumerate(tensor.placements):
        if placement.is_replicate() or mesh.size(mesh_dim) == 1:
            continue
        if placement.is_partial():
            raise ValueError(f"is {placement!r}. Redistribute it to Replicate() or Shard(...)")
        dim = placement.dim % len(shape)
        if dim not in indices:
            sizes = [size if each == dim else 1 for each, size in enumerate(shape)]
            indices[dim] = torch.arange(shape[dim], device="cpu").view(sizes)
        chunks = torch_private.split_by_placement(placement, indices[dim], mesh.size(mesh_dim))
        indices[dim] = chunks[coordinate[mesh_dim]]
        cutting.append(mesh_dim)
    layout = LocalLayout(
        shape,
        tuple(_ranges(indices[d]) if d in indices else (range(n),) for d, n in enumerate(shape)),
        tuple(coordinate[mesh_dim] for mesh_dim in cutting),
        tuple(map(mesh.size, cutting)),
    )
    if layout.shape != (actual := tuple(local_of(tensor).shape)):
        raise ValueError(
            f"has a local shape of {actual}, where its placements give {layout.shape}. Pass shape= "
            "and stride= to DTensor.from_local, and cut as torch.chunk does"
        )
    return layout


def _ranges(indices: Tensor) -> tuple[range, ...]:
    flat = indices.reshape(-1).numpy()
    runs = np.split(flat, np.flatnonzero(np.diff(flat) != 1) + 1)
    return tuple(range(int(run[0]), int(run[-1]) + 1) for run in runs if len(run))
