"""Pieces of the optimizer's state as plain data: where each lies, and their outlines."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise._params.buckets import Slot
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU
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


def region_of(slot: Slot) -> Region:
    assert slot.piece is not None
    return Region(tuple(slot.shape), slot.order, slot.piece.start, slot.piece.stop, slot.whole)


def outline_pieces(pieces: Pieces) -> Pieces:
    """Return each piece's outline: the full shapes, the scalars, and no master."""
    return [(i, at, outline_entry(entry, at)) for i, at, entry in pieces if i != ALL]


def outline_entry(entry: Mapping[str, Any], region: Region | None = None) -> Entry:
    """Return an entry's outline. `region` is where it lies, if it is a piece."""

    def outlined(value: Any) -> Any:
        if not is_bulk(value):
            return value
        shape = value.shape if region is None or region.whole else region.shape
        return Outline(tuple(shape), value.dtype, 0)

    return {key: outlined(value) for key, value in entry.items() if key != MASTER_KEY}


def copy_to_host(value: Any) -> Any:
    """Return `value` with a CPU copy of each tensor in it."""
    return torch_private.map_tensors(lambda tensor: cloned(tensor.detach()), value)
