"""Pieces of the optimizer's state as plain data: where each lies, and their outlines."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise._params.buckets import Slot
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU
from shardwise._utils.dtensors import LocalLayout
from shardwise._utils.subclasses import Outline, cloned, is_bulk

MASTER_KEY = "master_weight"
# In place of a parameter's index.
ALL = -1
Entry = dict[str, Any]
Entries = dict[int, Entry]
# For each piece: the parameter's index, its region, and its state.
Pieces = list[tuple[int, "Region", Entry]]


@dataclass(frozen=True)
class Region:
    """Where a piece lies: elements `start:stop` of `tensor.permute(order).reshape(-1)`.

    If `whole`, the piece is the uncut tensor. Saved local state dicts hold these fields by name.
    """

    shape: tuple[int, ...]
    order: tuple[int, ...]
    start: int
    stop: int
    whole: bool

    def within(self, entry: dict[str, Any], key: str, dtype: torch.dtype) -> Tensor:
        """Return this region of the full CPU tensor `entry[key]`, which is made if missing."""
        if key not in entry:
            entry[key] = torch.empty_permuted(self.shape, self.order, dtype=dtype, device=CPU)
        full: Tensor = entry[key]
        return full if self.whole else full.permute(self.order).view(-1)[self.start : self.stop]

    def of(self, key: str) -> "Region":
        """Return the region of the state under that key."""
        return self


@dataclass(frozen=True)
class LocalRegion(Region):
    """A region of a DTensor's local tensor."""

    layout: LocalLayout
    # The update gathers the DTensor, so all of the state but the master is global.
    is_gathered: bool

    def within(self, entry: dict[str, Any], key: str, dtype: torch.dtype) -> Tensor:
        """Return this region of a local tensor, which `assemble` later pastes into `entry[key]`.

        Of a global tensor that is there already, the result may be a copy.
        """
        found = entry.setdefault(key, _Locals())
        if isinstance(found, Tensor):
            local = self.layout.cut(found)
            return (
                local
                if self.whole
                else local.permute(self.order).reshape(-1)[self.start : self.stop]
            )
        return super().within(found.setdefault(self.layout, {}), key, dtype)

    def of(self, key: str) -> Region:
        if not self.is_gathered or key == MASTER_KEY:
            return self
        shape = self.layout.global_shape
        return Region(shape, tuple(range(len(shape))), 0, math.prod(shape), True)


class _Locals(dict[LocalLayout, Entry]):
    """The local tensors of one key of a DTensor's state, while they are being filled."""


def assemble(entries: Entries) -> Entries:
    """Replace the local tensors that regions have filled by global ones, in place."""
    for entry in entries.values():
        for key, found in entry.items():
            for layout, holder in found.items() if isinstance(found, _Locals) else ():
                if isinstance(entry[key], _Locals):
                    entry[key] = holder[key].new_empty(layout.global_shape)
                layout.paste(holder[key], entry[key])
    return entries


def region_of(slot: Slot) -> Region:
    assert slot.piece is not None
    fields = tuple(slot.shape), slot.order, slot.piece.start, slot.piece.stop, slot.whole
    if slot.distribution is None:
        return Region(*fields)
    return LocalRegion(*fields, slot.distribution.layout, slot.is_gathered)


def outline_pieces(pieces: Pieces) -> Pieces:
    """Return each piece's outline: the full shapes, the scalars, and no master."""
    return [(i, at, outline_entry(entry, at)) for i, at, entry in pieces if i != ALL]


def outline_entry(entry: Mapping[str, Any], region: Region | None = None) -> Entry:
    """Return an entry's outline. `region` is where it lies, if it is a piece."""

    def outlined(value: Any) -> Any:
        if not is_bulk(value):
            return value
        shape = value.shape if region is None or region.whole else region.shape
        if isinstance(region, LocalRegion) and not region.is_gathered and shape == region.shape:
            shape = region.layout.global_shape
        return Outline(tuple(shape), value.dtype, 0)

    return {key: outlined(value) for key, value in entry.items() if key != MASTER_KEY}


def copy_to_host(value: Any) -> Any:
    """Return `value` with a CPU copy of each tensor in it."""
    return torch_private.map_tensors(lambda tensor: cloned(tensor.detach()), value)
