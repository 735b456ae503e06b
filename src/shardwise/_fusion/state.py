"""A span's optimizer state as flat tensors, of which each parameter's own state is a view."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise._fusion.placement import Span, own_storage, release_freed_memory
from shardwise._params.buckets import Slot

Entry = dict[str, Any]
_NO_ENTRY: Entry = {}
# The label of a slot that cannot be fused, and is left to the ordinary step.
ALONE = -1


def _kind(value: Any, slot: Slot) -> tuple[Any, ...] | None:
    """Classify a state value, so that values of equal kind can be stepped together.

    Returns None for a value that cannot be fused.
    """
    if value is None or isinstance(value, int | float | str):
        return ("python",)
    if type(value) is not Tensor or value.layout != torch.strided or value.requires_grad:
        return None
    if value.dim() == 0:
        return ("scalar", value.dtype, value.device)
    return ("elements", value.dtype, value.device) if value.shape == slot.shape else None


class _Column:
    """The flat tensor that holds one state key for every slot of a span.

    For a key such as `exp_avg` it has the span's layout. For a scalar such as `step` it has one
    element for each slot.
    """

    def __init__(self, span: Span, like: Tensor) -> None:
        self._slots, self.is_scalar = span.slots, like.dim() == 0
        self.flat = like.new_zeros(len(span.slots) if self.is_scalar else len(span.flat))

    def view(self, place: int) -> Tensor:
        slot = self._slots[place]
        if self.is_scalar:
            return own_storage(self.flat, place, 1).view(())
        return slot.unflatten(own_storage(self.flat, slot.offset, slot.numel))


class FlatState:
    """The optimizer state of one span, packed into one column for each key that holds tensors.

    The per-parameter dictionaries in `optimizer.state` remain the source of truth, so `state_dict`,
    `load_state_dict` and edits by the script work as usual. A packed slot's tensors are views of
    the columns, so a write to either shows in both. Before each step `labels` checks that they
    still are, and packs the state again if any key or tensor has been replaced.
    """

    def __init__(self, span: Span) -> None:
        self._span = span
        self._params = [slot.param for slot in span.slots]
        self._columns: dict[str, _Column] = {}
        self._python_keys: list[str] = []
        # For each slot: 1 if its state is in the columns, 0 if it has none, or ALONE.
        self._status = np.zeros(len(self._params), dtype=np.int64)
        self._packed: list[int] = []
        self._seen: list[Any] | None = None

    def labels(self, state: Mapping[Any, Entry]) -> np.ndarray[Any, Any]:
        """Return a row of numbers for each slot; neighbours with equal rows can be fused.

        A row holds the slot's status, which is ALONE if it cannot be fused, and then its scalar
        state, such as `step`. The state is first packed again if it has been replaced.
        """
        entries = list(map(state.get, self._params, repeat(_NO_ENTRY)))
        if self._seen is None or self._outline(entries) != self._seen:
            self.pack(state)
        rows: list[np.ndarray[Any, Any]] = [self._status]
        rows += [c.flat.cpu().double().numpy() for c in self._columns.values() if c.is_scalar]
        for key in self._python_keys:
            codes: dict[Any, int] = {}
            values = (entries[place][key] for place in self._packed)
            rows.append(np.zeros(len(entries)))
            rows[-1][self._packed] = [codes.setdefault(value, len(codes)) for value in values]
        return np.stack(rows, axis=1)

    def _outline(self, entries: Sequence[Entry]) -> list[Any] | None:
        """Return a summary of the state that changes when a key or a packed tensor is replaced.

        Tensors are compared by address. That is safe because the columns stay alive, so no new
        tensor can take one of their addresses. Returns None if a packed key is gone or cannot be
        summarised.
        """
        packed = [entries[place] for place in self._packed]
        try:
            return [
                list(map(len, entries)),
                *(list(map(Tensor.data_ptr, map(itemgetter(k), packed))) for k in self._columns),
                *(set(map(type, map(itemgetter(key), packed))) for key in self._python_keys),
            ]
        except (KeyError, TypeError, RuntimeError):
            return None

    def pack(self, state: Mapping[Any, Entry]) -> None:
        """Copy the state into new columns, and replace each packed tensor by a view of them.

        The first slot with state that can be fused sets the keys and their kinds. Slots whose state
        differs from that are marked ALONE.
        """
        entries = list(map(state.get, self._params, repeat(_NO_ENTRY)))
        common: dict[str, Any] = {}
        for place, (slot, entry) in enumerate(zip(self._span.slots, entries, strict=True)):
            kinds = {key: _kind(value, slot) for key, value in entry.items()}
            if not common and None not in kinds.values():
                common = kinds
            self._status[place] = 0 if not entry else 1 if kinds == common else ALONE
        self._packed = np.flatnonzero(self._status == 1).tolist()
        self._columns, self._python_keys = {}, []
        for key in common:
            if not isinstance(first := entries[self._packed[0]][key], Tensor):
                self._python_keys.append(key)
                continue
            column = self._columns[key] = _Column(self._span, first)
            for place in self._packed:
                entries[place][key] = column.view(place).copy_(entries[place][key])
        self._seen = self._outline(entries)
        if common:
            release_freed_memory(self._span.flat.device)

    def flat_entry(self, state: Mapping[Any, Entry], places: range, elements: slice) -> Entry:
        """Return the state of consecutive slots, as the state of one flat parameter.

        Per-element tensors are views of the columns. Scalars are copied from the first slot, whose
        values the others share.
        """
        given = dict(state.get(self._params[places[0]], _NO_ENTRY))
        for key in given.keys() & self._columns.keys():
            column = self._columns[key]
            given[key] = given[key].clone() if column.is_scalar else column.flat[elements]
        return given

    def write_back(
        self, state: dict[Any, Entry], places: range, elements: slice, given: Entry, now: Entry
    ) -> None:
        """Write the state of a flat parameter back to its slots after a step.

        `given` is what `flat_entry` returned, and `now` is a shallow copy of it after the step.
        """
        slots = self._span.slots[places.start : places.stop]
        for key in given.keys() - now.keys():
            for slot in slots:
                del state[slot.param][key]
        for key, value in now.items():
            if not isinstance(value, Tensor):
                for slot in slots:
                    state.setdefault(slot.param, {})[key] = value
            elif key in given and _is_like(value, given[key]):
                column = self._columns[key]
                if column.is_scalar:
                    column.flat[places.start : places.stop] = value
                elif value is not given[key]:
                    column.flat[elements] = value
            else:
                # New state, which the next step packs.
                for slot in slots:
                    start = slot.offset - elements.start
                    own = slot.unflatten(value[start:][: slot.numel]) if value.dim() else value
                    state.setdefault(slot.param, {})[key] = own.clone()


def _is_like(value: Tensor, other: Any) -> bool:
    return isinstance(other, Tensor) and (value.shape, value.dtype) == (other.shape, other.dtype)
