"""The optimizer's state as a script sees it: reading and editing it by parameter and key."""

import copy
import weakref
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._optim.changes import Edit
from shardwise._optim.inner import InnerOptimizer
from shardwise._optim.pieces import (
    ALL,
    Entries,
    Entry,
    copy_to_host,
    outline_entry,
    region_of,
)
from shardwise._optim.replay import replay_assignment, replay_call, replay_removal
from shardwise._optim.state import ShardedState
from shardwise._optim.state_dict import FullState
from shardwise._optim.state_tensor import (
    Result,
    StateTensor,
    Stored,
    copy_into,
    evaluate,
    make_state_tensor,
    map_operands,
    operands_of,
)
from shardwise._params.parameters import Parameters
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU
from shardwise._utils.dtensors import global_of
from shardwise._utils.subclasses import Outline, is_bulk


class UnshardedState:
    """Serves the mappings in state_view.py, and the tensors in them. Parameters go by index.

    Invariant: every edit goes through `ShardedState.editing`, with a function that replays it on
    the full state. A move between devices is no edit, since it changes no value.
    """

    def __init__(
        self, state: ShardedState, full: FullState, parameters: Parameters, inner: InnerOptimizer
    ) -> None:
        self.sharded, self.parameters, self._full, self._inner = state, parameters, full, inner
        # What the script holds: the mapping, its entries, and by index and id, the tensors.
        self.view: weakref.ref[Any] | None = None
        self.entries: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._tensors: dict[int, weakref.WeakValueDictionary[int, StateTensor]] = {}
        # Whether it may hold a copy that has no value yet, or a tensor that it has assigned.
        self.needs_care = False
        self._assigned: list[tuple[weakref.ref[Tensor], int, int, str]] = []
        # Where the script has moved tensors to.
        self._devices: dict[tuple[int, str], torch.device] = {}
        # Of the state at `_version`: outlines, whether those are all, and the last full entry.
        self._version = (-1, -1)
        self._outlines: Entries = {}
        self._has_all = False
        self._gathered: Entries = {}
        state.before_load = weakref.WeakMethod(self.before_load)

    # Reading.

    def _present_version(self) -> tuple[int, int]:
        return self.sharded.source.version, self.sharded.changes.count

    def _refresh(self) -> None:
        if self._version != (version := self._present_version()):
            self._version, self._outlines, self._has_all, self._gathered = version, {}, False, {}

    def outlines(self) -> Entries:
        """Return the outline of every parameter that has state. It gathers no tensor."""
        self._refresh()
        if not self._has_all:
            self._outlines, self._has_all = self._full.outline(ALL), True
        return self._outlines

    def outline(self, index: int) -> Entry:
        """Return a parameter's state, with an `Outline` for each tensor that is no scalar."""
        if (own := self._own(index)) is not None:
            return outline_entry(own, region_of(self.parameters.slots[index]))
        self._refresh()
        if self.sharded.source.needs_all_ranks:
            self.outlines()
        if not (self._has_all or index in self._outlines):
            self._outlines[index] = self._full.outline(index).get(index, {})
        return self._outlines.get(index, {})

    def _own(self, index: int) -> Entry | None:
        """Return this rank's pieces of a parameter's state, or None if it holds none of it."""
        slot = self.parameters.slots.get(index)
        if slot is None or slot.piece is None:
            return None
        if self.sharded.source.needs_all_ranks:
            self.outlines()  # which all ranks must then ask for together
        self._inner.keep_replaced_state()
        entry: Entry = self.parameters.state.get(slot.param) or {}
        return entry

    def value(self, index: int, key: str) -> Any:
        """Return what the script gets for `state[param][key]`."""
        value, param = self.outline(index)[key], self.parameters.params[index]
        if not isinstance(value, Outline | Tensor):
            return value
        is_count = isinstance(value, Tensor) and key == "step"
        device = CPU if is_count and not self._counts_on_device(index) else param.device
        device = self._devices.get((index, key), device)
        kind = tuple(value.shape), value.dtype, device
        for each in self._aliases(index, key):
            if each.expression == Stored(key) and (each.shape, each.dtype, each.device) == kind:
                return each
        slot, shape = self.parameters.slots[index], value.shape
        order = slot.order if shape == slot.shape else tuple(range(len(shape)))
        like = torch.empty_permuted(shape, order, dtype=value.dtype, device="meta")
        return make_state_tensor(self, index, Stored(key), like, device)

    def _counts_on_device(self, index: int) -> bool:
        groups = self.parameters.param_groups
        members = zip(groups, self.parameters.membership, strict=False)
        return any((g.get("fused") or g.get("capturable")) and index in m for g, m in members)

    def gather(self, index: int, key: str) -> Tensor:
        """Return a stored tensor in full. The caller must not write to it."""
        if isinstance(scalar := self.outline(index)[key], Tensor):
            return scalar
        self._refresh()
        if index not in self._gathered or self.sharded.is_touched:  # edits to pieces are not seen
            self._gathered = {}
            self._gathered = self._full.read(index, with_masters=False)
        full: Tensor = self._gathered[index][key]
        return full

    # What the script holds.

    def track(self, tensor: StateTensor) -> None:
        tensors = self._tensors.setdefault(tensor.param_index, weakref.WeakValueDictionary())
        tensors[id(tensor)] = tensor
        self.needs_care |= tensor.is_copy

    def _dependents(self, index: int, key: str | None) -> list[StateTensor]:
        held = list(self._tensors.get(index, {}).values())
        live = (each for each in held if each.value is None and not each.is_replaced)
        return [each for each in live if key is None or key in each.keys]

    def _aliases(self, index: int, key: str | None) -> list[StateTensor]:
        return [each for each in self._dependents(index, key) if not each.is_copy]

    def _fill_copies(self, index: int, key: str | None, but: object = None) -> None:
        for each in self._dependents(index, key):
            if each.is_copy and each is not but:
                each.full()

    def detach(self, index: int, key: str | None = None) -> None:
        """Give what the script holds of a key, or of all, its values, before they are removed."""
        entry = self.entries.pop(index, None) if key is None else None
        if entry is not None:
            entry.detach()
        gathered: dict[Any, Tensor] = {}
        for each in self._dependents(index, key):
            each.value = each.full(gathered)

    def before_load(self) -> None:
        for index in sorted({*self._tensors, *self.entries}):
            self.detach(index)
        self._devices, self._assigned = {}, []

    def before_step(self) -> None:
        """Fill the copies, and raise if a write to a tensor that was assigned has been lost."""
        for index in sorted(self._tensors):
            self._fill_copies(index, None)
        assigned, self._assigned = self._assigned, []
        for reference, writes, index, key in assigned:
            if (tensor := reference()) is None:
                continue
            if torch_private.write_count(tensor) != writes:
                raise RuntimeError(
                    f"The script has written to the tensor that it assigned as the state {key!r} "
                    f"of {self.parameters.label(index)}. Only this rank's piece of it was kept. "
                    "Write to what optimizer.state gives, or assign the tensor again."
                )
            self._assigned.append((reference, writes, index, key))
        self.needs_care = bool(self._assigned)

    # Editing.

    def _change(self, index: int, facts: object, own: Any, edit: Any) -> None:
        """Apply `own` to this rank's pieces, if it has any. `edit()` returns the replay."""
        self._refresh()
        with torch.no_grad(), torch.inference_mode(False):
            with self.sharded.editing(index, facts, edit):
                if self._own(index) is not None:
                    param = self.parameters.params[index]
                    entry = self.parameters.state.get(param) or {}
                    own(entry)
                    self.parameters.state[param] = entry
                    if not entry:
                        del self.parameters.state[param]
            if index in self._outlines or self._has_all:  # which saves asking for it again
                own_outline = self._outlines.setdefault(index, {})
                edit(is_kept=False)(own_outline, True)
        self._version, self._gathered = self._present_version(), {}

    def edit(self, index: int, key: str, call: Result) -> None:
        """Run an element-wise operator that writes a stored tensor."""
        self._fill_copies(index, key)
        call = call if self.parameters.mesh is None else map_operands(global_of, call)

        def own(entry: Entry) -> None:
            piece, slot = entry[key], self.parameters.slots[index]

            def cut(value: Any) -> Any:
                if not isinstance(value, Tensor):
                    return value
                is_part = not slot.whole or (slot.distribution and not slot.is_gathered)
                if is_part and value.dim() > 0 and piece.dim() > 0:
                    value = slot.cut_global(value.expand(slot.param.shape))
                return value.to(piece.device)

            evaluate(map_operands(cut, call), entry)

        def edit(is_kept: bool = True) -> Edit:
            kept = map_operands(copy_to_host, call) if is_kept else call
            return partial(replay_call, key, kept)

        self._change(index, [key, operands_of(call)], own, edit)

    def overwrite(self, index: int, key: str, value: Tensor) -> None:
        """Copy a full tensor into a stored one."""
        self.sharded.check_shape(self.parameters.params[index], key, value)
        if key not in (known := self.outline(index)):
            raise KeyError(f"That parameter has no state {key!r}; it has {sorted(known)}.")
        self.edit(index, key, copy_into(key, _plain(value)))

    def assign(self, index: int, key: str, value: Any, keeps_aliases: bool = False) -> None:
        """Serve `state[param][key] = value`."""
        if self.is_move(index, key, value):
            if isinstance(value, StateTensor):
                self._move(index, key, value)
            return
        is_recorded = (
            isinstance(value, StateTensor)
            and value.is_elementwise
            and value.is_copy
            and (value.state, value.param_index) == (self, index)
        )
        given, value = value, value if is_recorded else _plain(value)
        param = self.parameters.params[index]
        self.sharded.check_shape(param, key, value)
        if index not in self.parameters.slots:
            self.sharded.regions([param])
        self._fill_copies(index, key, but=value)
        self._assign(index, key, value)
        self.sharded.exists = True
        for alias in () if keeps_aliases else self._aliases(index, key):
            alias.is_replaced = True
        self._assigned = [each for each in self._assigned if each[2:] != (index, key)]
        if is_recorded:
            value.expression, value.is_copy = Stored(key), False
        elif given is value and type(value) is Tensor and not value.is_inference():
            writes = torch_private.write_count(value)
            self._assigned.append((weakref.ref(value), writes, index, key))
            self.needs_care = True
        if isinstance(value, Tensor):
            self._devices[index, key] = value.device

    def _assign(self, index: int, key: str, value: Any) -> None:
        param = self.parameters.params[index]
        dtype: Any = getattr(value, "dtype", None)
        if is_bulk(value) and dtype == param.dtype:  # as `zeros_like(param)` has, beside masters
            dtype = self.parameters.update_dtype(index)
        expression = value.expression if isinstance(value, StateTensor) else None

        def own(entry: Entry) -> None:
            if expression is None:
                piece = self.sharded.own_copy(param, {key: value})[key]
            else:
                piece = copy.deepcopy(evaluate(expression, entry))
            if isinstance(piece, Tensor):
                piece = self._placed(index, key, piece.to(dtype), value.device)
            entry[key] = piece

        def edit(is_kept: bool = True) -> Edit:
            outline = Outline(tuple(value.shape), dtype, 0) if is_bulk(value) else None
            is_needed = expression is None and (is_kept or outline is None)
            kept = copy.deepcopy(copy_to_host(value)) if is_needed else expression
            return partial(replay_assignment, key, kept, dtype, outline)

        facts = value if expression is None else operands_of(expression)
        self._change(index, [key, "=", facts], own, edit)

    def is_move(self, index: int, key: str, value: Any) -> bool:
        """Tell whether `value` is the stored number, or the stored tensor on any device."""
        if type(value) in (int, float, bool, str):
            return repr(self.outline(index).get(key)) == repr(value)
        return (
            isinstance(value, StateTensor)
            and value.is_elementwise
            and (value.state, value.param_index, value.expression) == (self, index, Stored(key))
        )

    def _move(self, index: int, key: str, value: StateTensor) -> None:
        value.is_copy, self._devices[index, key] = False, value.device
        if (entry := self._own(index)) and not (self.sharded.offload.holds_state and value.dim()):
            moved = self._placed(index, key, entry[key], value.device)
            self.sharded.source.mark_written(moved.device)
            entry[key] = moved

    def _placed(self, index: int, key: str, piece: Tensor, device: torch.device) -> Tensor:
        """Return a piece on `device`, unless offload or a kernel of our choice needs another."""
        if piece.dim() and self.sharded.offload.holds_state:
            return self.sharded.offload.pinned(piece)
        if key == "step" and not piece.dim() and self._inner.chooses_fused_kernel(index):
            device = self.parameters.params[index].device
        return piece.to(device)

    def remove(self, index: int, keys: Collection[str] | None = None) -> None:
        """Delete these keys of a parameter's state, or all."""
        for key in [None] if keys is None else keys:
            self.detach(index, key)
        self._assigned = [e for e in self._assigned if e[2] != index or (keys and e[3] not in keys)]
        edit = partial(replay_removal, keys)
        self._change(index, ["del", keys], partial(edit, is_outline=False), lambda **_: edit)


def _plain(value: Any) -> Any:
    return torch_private.map_tensors(
        lambda each: each.full() if isinstance(each, StateTensor) else global_of(each), value
    )
