"""Optimizer state in pieces, and its way to and from plain torch format."""

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shardwise._comm import Group, broadcast_bytes, gather_objects
from shardwise._grads.checks import DeviceChecks
from shardwise._optim.classes import FUSED_ON, shared_entries
from shardwise._optim.inner import InnerOptimizer
from shardwise._params import Parameters, Slot
from shardwise._utils import CPU, torch_private

MASTER_KEY = "master_weight"
Entries = dict[int, dict[str, Any]]


@dataclass(frozen=True)
class Region:
    """Elements `start:stop` of `tensor.permute(order).reshape(-1)`; if `whole`, the tensor."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    start: int
    stop: int
    whole: bool

    def within(self, entry: dict[str, Any], key: str, dtype: torch.dtype) -> Tensor:
        """This region of the whole CPU tensor `entry[key]`, which is made if it is missing."""
        if key not in entry:
            entry[key] = torch.empty_permuted(self.shape, self.order, dtype=dtype, device=CPU)
        whole: Tensor = entry[key]
        return whole if self.whole else whole.permute(self.order).view(-1)[self.start : self.stop]


@dataclass(frozen=True)
class _InTransit:
    """Stands, in an outline of the state, for a tensor that travels apart from it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int


def region_of(slot: Slot) -> Region:
    assert slot.piece is not None
    return Region(tuple(slot.shape), slot.order, slot.piece.start, slot.piece.stop, slot.whole)


class ShardedState:
    """This rank's pieces of the state and of the masters, by parameter."""

    def __init__(
        self, parameters: Parameters, inner: InnerOptimizer, group: Group, checks: DeviceChecks
    ) -> None:
        self._parameters, self._inner, self._group, self._checks = parameters, inner, group, checks
        # Whether any rank holds state. Every rank knows, since all step and load alike.
        self._exists = False
        self.consolidated: Entries | None = None
        # Scripts for other libraries load the inner optimizer's state directly, on each rank.
        if parameters.is_elementwise:
            inner.optimizer.register_load_state_dict_pre_hook(_require_own_pieces)
        inner.optimizer.register_load_state_dict_post_hook(partial(_keep_loaded, weakref.ref(self)))

    def mark_stepped(self) -> None:
        parameters, is_sgd = self._parameters, type(self._inner.optimizer) is optim.SGD
        has_masters = any(bucket.master is not None for bucket in parameters.buckets)
        self._exists |= has_masters or not is_sgd or any(g["momentum"] for g in parameters.groups)
        self.consolidated = None

    def local(self) -> dict[Tensor, tuple[Region, dict[str, Any]]]:
        """This rank's pieces that have state, masters included. Every save and read starts here."""
        self._checks.finish()
        parameters = self._parameters
        parameters.refresh(rebind=True)
        masters = [bucket.current_master() for bucket in parameters.buckets]
        # A master with no other state would make the plain optimizer skip its own set-up.
        is_stateless = self._exists and type(self._inner.optimizer) is optim.SGD
        found = {}
        for slot, _ in self._inner.pieces():
            entry = dict(parameters.state.get(slot.param, {}))
            master = masters[parameters.bucket_of[slot.index]]
            if master is not None and (entry or is_stateless):
                entry[MASTER_KEY] = slot.within(master)
            if entry:
                found[slot.param] = (region_of(slot), entry)
        return found

    def master(self, param: Tensor) -> Tensor | None:
        """This rank's piece of a placed parameter's master: the memory itself."""
        slot = self._slot(param)
        master = self._parameters.bucket(slot.index).master
        return None if master is None or slot.piece is None else slot.within(master)

    def _slot(self, param: Tensor) -> Slot:
        return self._parameters.slots[self._parameters.index(param)]

    def shared(self) -> dict[Any, Any]:
        return shared_entries(self._parameters.state)

    def extra(self) -> dict[str, Any]:
        return self._inner.extra_state()

    def regions(self, params: Iterable[Tensor]) -> dict[Tensor, Region]:
        """This rank's pieces of `params`, which every rank must list alike."""
        self._parameters.refresh()
        indices = list(map(self._parameters.index, params))
        self._parameters.place(indices)
        slots = [self._parameters.slots[index] for index in indices]
        self._exists |= bool(indices)
        return {slot.param: region_of(slot) for slot in slots if slot.piece is not None}

    # Loading.

    def install(
        self,
        state: Mapping[Tensor, Mapping[str, Any]],
        groups: Sequence[Mapping[str, Any]],
        shared: Mapping[Any, Any],
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        """Replace all state with these pieces, which are not copied."""
        parameters = self._parameters
        parameters.refresh(rebind=True)
        merged = [
            {**live, **saved, "params": live["params"]}
            for live, saved in zip(parameters.groups, groups, strict=True)
        ]
        entries = {
            parameters.index(param): {k: v for k, v in entry.items() if k != MASTER_KEY}
            for param, entry in state.items()
        }
        self._inner.load(merged, {i: entry for i, entry in entries.items() if entry}, extra or {})
        # In place: schedulers and framework wrappers hold these very dictionaries.
        for live, group in zip(parameters.groups, merged, strict=True):
            live.update(group)
        parameters.state.update(shared)
        for slot, piece in self._inner.pieces():
            if parameters.bucket(slot.index).master is not None:
                master = state.get(slot.param, {}).get(MASTER_KEY)
                piece.detach().copy_(slot.cut(slot.param.data) if master is None else master)
        self._exists |= bool(state)
        self.consolidated = None

    def take_over(self, built: Optimizer) -> None:
        """Move a plain optimizer's state here."""
        full = {param: entry for param, entry in built.state.items() if isinstance(param, Tensor)}
        if type(built) is optim.Adagrad:
            full = {param: entry for param, entry in full.items() if entry and entry["step"] > 0}
        if full or shared_entries(built.state):
            self._load(full, self._parameters.groups, shared_entries(built.state), self.extra())
        built.state.clear()

    def require_same_sizes(self, saved_groups: Sequence[Mapping[str, Any]]) -> None:
        theirs, ours = (
            [len(group["params"]) for group in groups]
            for groups in (saved_groups, self._parameters.groups)
        )
        if theirs != ours:
            raise ValueError(
                f"The loaded state dict has parameter groups of sizes {theirs}, but this "
                f"optimizer's have sizes {ours}."
            )

    def load(self, saved: Mapping[str, Any]) -> None:
        if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
            raise ValueError(
                "load_state_dict needs an optimizer's state_dict() in plain torch format, with the "
                "keys 'state' and 'param_groups'."
            )
        self.require_same_sizes(saved["param_groups"])
        param_of = {
            key: param
            for theirs, ours in zip(saved["param_groups"], self._parameters.groups, strict=True)
            for key, param in zip(theirs["params"], ours["params"], strict=True)
        }
        full = {param_of[key]: entry for key, entry in saved["state"].items() if key in param_of}
        shared = {key: value for key, value in saved["state"].items() if key not in param_of}
        extra = {key: saved[key] for key in saved.keys() - {"state", "param_groups"}}
        self._load(full, *copy.deepcopy((saved["param_groups"], shared, extra)))

    def _load(self, full: Mapping[Tensor, Mapping[str, Any]], *rest: Any) -> None:
        for param, entry in full.items():  # all of it, so that every rank refuses alike
            for key, value in (entry or {}).items():
                self._check_shape(param, key, value)
        self.load_whole([param for param in full if full[param]], full.__getitem__, *rest)

    def load_whole(
        self,
        params: Sequence[Tensor],
        read: Callable[[Tensor], Mapping[str, Any]],
        groups: Sequence[Mapping[str, Any]],
        shared: Mapping[Any, Any],
        extra: Mapping[str, Any],
    ) -> None:
        pieces = {param: self.own_copy(param, read(param)) for param in self.regions(params)}
        self.install(pieces, groups, shared, extra)
        self._exists = bool(params)

    def _check_shape(self, param: Tensor, key: str, value: Any) -> None:
        must_match = self._parameters.is_elementwise or key == MASTER_KEY
        if must_match and is_bulk(value) and value.shape != param.shape:
            raise ValueError(
                f"The state {key!r} has shape {tuple(value.shape)}, but "
                f"{self._parameters.label(self._parameters.index(param))} has shape "
                f"{tuple(param.shape)}. It belongs to another model, or is one rank's shard."
            )

    def own_copy(self, param: Tensor, entry: Mapping[str, Any]) -> dict[str, Any]:
        """This rank's piece of a parameter's whole state."""

        def piece_of(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return copy.deepcopy(value)
            is_cut = value.shape == param.shape
            return (self._slot(param).cut(value.detach()) if is_cut else value.detach()).clone()

        return {key: piece_of(value) for key, value in entry.items()}

    def assign(self, param: Tensor, key: str, value: Tensor) -> None:
        self._check_shape(param, key, value)
        self.consolidated = None
        if self.regions([param]):
            entry = self._parameters.state.get(param, {})
            if key not in entry:
                raise KeyError(f"That parameter has no state {key!r}; it has {sorted(entry)}.")
            entry[key].copy_(self.own_copy(param, {key: value})[key])

    def assign_weight(self, param: Tensor, value: Tensor) -> None:
        self._parameters.refresh(rebind=True)
        self._check_shape(param, MASTER_KEY, value)
        self.consolidated = None
        param.detach().copy_(value)
        is_placed = self._parameters.index_of.get(id(param)) in self._parameters.slots
        if is_placed and (master := self.master(param)) is not None:
            master.copy_(self._slot(param).cut(value.detach()))

    # Reading whole.

    def consolidate(self, recipient: int | None) -> None:
        self.consolidated = None  # so that it is never held twice
        self.consolidated = self.gather(recipient) if self._group.size > 1 else {}

    def gather(self, recipient: int | None, only: Tensor | None = None) -> Entries | None:
        """Collective. Full CPU tensors on `recipient`, or on all; other ranks stage one buffer."""
        group, device = self._group, self._parameters.device or CPU
        own = {p: found for p, found in self.local().items() if only is None or p is only}
        pieces = [v.to(device) for _, entry in own.values() for v in entry.values() if is_bulk(v)]
        outline = [
            (self._parameters.index(p), at, _outline(entry)) for p, (at, entry) in own.items()
        ]
        # Half a bucket, so that with the backend's own copy a rank holds at most one.
        staged = max(int(min(self._parameters.bucket_bytes() / 2, 2**26)), 1024)
        full: Entries | None = {} if recipient in (None, group.rank) else None
        for source, theirs in enumerate(gather_objects(group, outline)):
            targets = [] if full is None else _make_room(full, theirs)
            for target, piece in zip(targets, pieces, strict=False) if source == group.rank else ():
                target.copy_(piece)
            if source != recipient:
                values = (value for _, _, entry in theirs for value in entry.values())
                total = sum(value.nbytes for value in values if isinstance(value, _InTransit))
                tensors = pieces if source == group.rank else targets
                broadcast_bytes(group, tensors, total, source, device, staged)
        return full

    def plain(self) -> dict[str, Any]:
        parameters = self._parameters
        if self._group.size == 1:
            entries = {parameters.index(param): found[1] for param, found in self.local().items()}
        elif self.consolidated is not None or not self._exists:
            parameters.refresh()
            entries = self.consolidated or {}
        else:
            raise RuntimeError(
                f"The optimizer's state is sharded, and has not been consolidated to rank "
                f"{self._group.rank} since it last changed. Call consolidate_state_dict(to="
                f"{self._group.rank}) on every rank first, or use shardwise.save_checkpoint."
            )
        state, groups, count = {}, [], 0
        for group, members in zip(parameters.groups, parameters.membership, strict=True):
            numbers = list(range(count, count + len(members)))
            count += len(members)
            groups.append({**{k: v for k, v in group.items() if k != "params"}, "params": numbers})
            for number, index in zip(numbers, members, strict=True):
                if index in entries:
                    state[number] = self._as_plain(entries[index], group)
        return {"state": {**state, **self.shared()}, "param_groups": groups, **self.extra()}

    def _as_plain(self, entry: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        """The fused kernel that we chose counts steps on the device; the user's own would not."""
        is_ours = type(self._inner.optimizer) in FUSED_ON and "step" in entry
        if is_ours and not (group.get("fused") or group.get("capturable")):
            return {**entry, "step": entry["step"].cpu()}
        return dict(entry)


def is_bulk(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _outline(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _InTransit(tuple(value.shape), value.dtype, value.nbytes)
        if is_bulk(value)
        else torch_private.map_tensors(lambda tensor: tensor.detach().to(CPU, copy=True), value)
        for key, value in entry.items()
    }


def _make_room(full: Entries, outline: list[tuple[int, Region, dict[str, Any]]]) -> list[Tensor]:
    """Where one rank's tensors belong in `full`, which gets all else that its outline holds."""
    targets = []
    for index, region, entry in outline:
        whole = full.setdefault(index, {})
        for key, value in entry.items():
            if not isinstance(value, _InTransit):
                whole.setdefault(key, value)
            elif region.whole and value.shape != region.shape:
                whole[key] = torch.empty(value.shape, dtype=value.dtype, device=CPU)
                targets.append(whole[key])
            else:
                targets.append(region.within(whole, key, value.dtype))
    return targets


def _keep_loaded(state: "weakref.ref[ShardedState]", _: Optimizer) -> None:
    if (live := state()) is not None:
        live._inner.update_outer()
        live.mark_stepped()  # other ranks may hold state, even if this one has none


def _require_own_pieces(inner: Optimizer, saved: Mapping[str, Any]) -> None:
    for theirs, ours in zip(saved["param_groups"], inner.param_groups, strict=False):
        fits = len(theirs["params"]) == len(ours["params"]) and all(
            value.shape == piece.shape
            for key, piece in zip(theirs["params"], ours["params"], strict=True)
            for value in (saved["state"].get(key) or {}).values()
            if is_bulk(value)
        )
        if not fits:
            raise ValueError(
                "This state does not fit this rank's pieces: another rank saved it, or another "
                "library, or a job with other ranks or buckets. Consolidate the state where it was "
                "saved, and give the result to the outer optimizer's load_state_dict."
            )
