"""Optimizer state in pieces, and its way to and from plain torch format."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shardwise import _torch_private
from shardwise._buffers import Slot
from shardwise._local_optimizer import shared_entries
from shardwise._parameters import Parameters
from shardwise._transport.group import Group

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


@dataclass(frozen=True)
class _InTransit:
    shape: tuple[int, ...]
    dtype: torch.dtype


def _region(slot: Slot) -> Region:
    assert slot.piece is not None
    return Region(tuple(slot.shape), slot.order, slot.piece.start, slot.piece.stop, slot.whole)


class ShardedState:
    def __init__(self, parameters: Parameters, group: Group) -> None:
        self._parameters, self._buffers, self._group = parameters, parameters.buffers, group
        # Whether any rank holds state. Every rank knows, since all step and load alike.
        self._exists = False
        self._consolidated: Entries | None = None

    def mark_stepped(self) -> None:
        parameters = self._parameters
        has_masters = any(bucket.master is not None for bucket in self._buffers.buckets)
        self._exists |= has_masters or not parameters.local.is_stateless(parameters.groups)
        self._consolidated = None

    def forget_consolidation(self) -> None:
        self._consolidated = None

    def extra(self) -> dict[str, Any]:
        return self._parameters.local.extra_state()

    def local(self) -> dict[Tensor, tuple[Region, dict[str, Any]]]:
        """This rank's pieces that have state, masters included."""
        self._parameters.refresh(rebind=True)
        masters = [bucket.current_master() for bucket in self._buffers.buckets]
        found = {}
        for slot, _ in self._parameters.local.pieces():
            entry = dict(self._parameters.state.get(slot.param, {}))
            master = masters[self._buffers.bucket_of[slot.index]]
            # A master with no other state would make the plain optimizer skip its own set-up.
            if master is not None and (entry or self._stateless_with_masters()):
                entry[MASTER_KEY] = slot.within(master)
            if entry:
                found[slot.param] = (_region(slot), entry)
        return found

    def _has_master(self, slot: Slot) -> bool:
        return self._buffers.buckets[self._buffers.bucket_of[slot.index]].master is not None

    def update_dtype(self, param: Tensor) -> torch.dtype:
        return self._buffers.update_dtype(self._buffers.index(param))

    def master(self, param: Tensor) -> Tensor | None:
        """This rank's piece of a placed parameter's master: the memory itself."""
        slot = self._buffers.slots[self._buffers.index(param)]
        master = self._buffers.buckets[self._buffers.bucket_of[slot.index]].master
        return None if master is None or slot.piece is None else slot.within(master)

    def _stateless_with_masters(self) -> bool:
        return self._exists and type(self._parameters.local.optimizer) is optim.SGD

    def shared(self) -> dict[Any, Any]:
        return shared_entries(self._parameters.state)

    def regions(self, params: Iterable[Tensor]) -> dict[Tensor, Region]:
        """This rank's pieces of `params`, which every rank must list alike."""
        self._parameters.refresh()
        indices = [self._buffers.index(param) for param in params]
        self._parameters.place(indices)
        slots = [self._buffers.slots[index] for index in indices]
        self._exists |= bool(indices)
        return {slot.param: _region(slot) for slot in slots if slot.piece is not None}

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
            self._buffers.index(param): {k: v for k, v in entry.items() if k != MASTER_KEY}
            for param, entry in state.items()
        }
        entries = {index: entry for index, entry in entries.items() if entry}
        loaded = parameters.local.load(merged, entries, shared, extra or {})
        # In place: schedulers and framework wrappers hold these very dictionaries.
        for live, group in zip(parameters.groups, merged, strict=True):
            live.update(group)
        parameters.state.clear()
        parameters.state.update(loaded)
        for slot, weight in parameters.local.pieces():
            if self._has_master(slot):
                master = state.get(slot.param, {}).get(MASTER_KEY)
                weight.detach().copy_(slot.cut(slot.param.data) if master is None else master)
        self._exists |= bool(state)
        self._consolidated = None

    def take_over(self, built: Optimizer) -> None:
        """Move a plain optimizer's state here."""
        full = {param: entry for param, entry in built.state.items() if isinstance(param, Tensor)}
        if type(built) is optim.Adagrad:
            full = {param: entry for param, entry in full.items() if entry and entry["step"] > 0}
        if full or shared_entries(built.state):
            extra = self._parameters.local.extra_state()
            self._load(full, self._parameters.groups, shared_entries(built.state), extra)
        built.state.clear()

    def load(self, saved: Mapping[str, Any]) -> None:
        live = self._parameters.groups
        if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
            raise ValueError(
                "load_state_dict needs an optimizer's state_dict() in plain torch format, with the "
                "keys 'state' and 'param_groups'."
            )
        sizes = [
            [len(group["params"]) for group in groups] for groups in (saved["param_groups"], live)
        ]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"The loaded state dict has parameter groups of sizes {sizes[0]}, but this "
                f"optimizer's have sizes {sizes[1]}."
            )
        param_of = {
            key: param
            for theirs, ours in zip(saved["param_groups"], live, strict=True)
            for key, param in zip(theirs["params"], ours["params"], strict=True)
        }
        full = {param_of[key]: entry for key, entry in saved["state"].items() if key in param_of}
        shared = {key: value for key, value in saved["state"].items() if key not in param_of}
        extra = {key: saved[key] for key in saved.keys() - {"state", "param_groups"}}
        self._load(full, *copy.deepcopy((saved["param_groups"], shared, extra)))

    def _load(
        self,
        full: Mapping[Tensor, Mapping[str, Any]],
        groups: Sequence[Mapping[str, Any]],
        shared: Mapping[Any, Any],
        extra: Mapping[str, Any],
    ) -> None:
        self._parameters.refresh()
        full = {param: entry for param, entry in full.items() if entry}
        for param, entry in full.items():
            for key, value in entry.items():
                self._check_shape(param, key, value)
        pieces = {
            param: {key: self._own_copy(param, value) for key, value in full[param].items()}
            for param in self.regions(full)
        }
        self.install(pieces, groups, shared, extra)
        self._exists = bool(full)

    def _check_shape(self, param: Tensor, key: str, value: Any) -> None:
        must_match = self._parameters.is_elementwise or key == MASTER_KEY
        if must_match and isinstance(value, Tensor) and value.dim() and value.shape != param.shape:
            raise ValueError(
                f"The state {key!r} has shape {tuple(value.shape)}, but "
                f"{self._parameters.label(self._buffers.index(param))} has shape "
                f"{tuple(param.shape)}. It belongs to another model, or is one rank's shard."
            )

    def _own_copy(self, param: Tensor, value: Any) -> Any:
        if isinstance(value, Tensor) and value.shape == param.shape:
            return self._buffers.slots[self._buffers.index(param)].cut(value.detach()).clone()
        return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)

    def assign(self, param: Tensor, key: str, value: Tensor) -> None:
        self._check_shape(param, key, value)
        self._consolidated = None
        if self.regions([param]):
            entry = self._parameters.state.get(param, {})
            if key not in entry:
                raise KeyError(f"That parameter has no state {key!r}; it has {sorted(entry)}.")
            entry[key].copy_(self._own_copy(param, value))

    def assign_weight(self, param: Tensor, value: Tensor) -> None:
        self._parameters.refresh(rebind=True)
        self._check_shape(param, MASTER_KEY, value)
        self._consolidated = None
        param.detach().copy_(value)
        for slot, weight in self._parameters.local.pieces():
            if slot.param is param:
                weight.detach().copy_(slot.cut(value.detach()))

    def consolidate(self, recipient: int | None) -> None:
        self._consolidated = None
        self._consolidated = self.gather(recipient)

    def gather(self, recipient: int | None, only: Tensor | None = None) -> Entries | None:
        """Collective. Full CPU tensors on `recipient`, or on all; other ranks stage one buffer."""
        own = {
            self._buffers.index(param): found
            for param, found in self.local().items()
            if only is None or param is only
        }
        outlines = self._group.gather_objects(
            [(index, region, _outline(entry)) for index, (region, entry) in own.items()]
        )
        pieces = [value for _, entry in own.values() for value in entry.values() if _is_bulk(value)]
        staged = int(min(self._buffers.cap_bytes(self._group.control_device) / 2, 2**26))
        if recipient not in (None, self._group.rank):
            self._group.copy_tensors(pieces, self._group.rank, recipient, staged)
            return None
        full: Entries = {}
        for source, outline in enumerate(outlines):
            targets = [
                target
                for index, region, entry in outline
                for target in self._make_room(full.setdefault(index, {}), index, region, entry)
            ]
            if source == self._group.rank:
                for target, piece in zip(targets, pieces, strict=True):
                    target.copy_(piece)
            if source != self._group.rank or recipient is None:
                self._group.copy_tensors(targets, source, recipient, staged)
        return full

    def _make_room(
        self, full: dict[str, Any], index: int, region: Region, outline: Mapping[str, Any]
    ) -> list[Tensor]:
        slot, targets = self._buffers.slots[index], []
        for key, value in outline.items():
            if not isinstance(value, _InTransit):
                full.setdefault(key, value)
            elif region.whole and value.shape != region.shape:
                full[key] = torch.empty(value.shape, dtype=value.dtype, device="cpu")
                targets.append(full[key])
            else:
                if key not in full:
                    flat = torch.empty(slot.numel, dtype=value.dtype, device="cpu")
                    full[key] = slot.unflatten(flat)
                tensor = full[key]
                targets.append(
                    tensor if region.whole else slot.flatten(tensor)[region.start : region.stop]
                )
        return targets

    def plain(self) -> dict[str, Any]:
        if self._group.size == 1:
            entries = {
                self._buffers.index(param): found[1] for param, found in self.local().items()
            }
        elif self._consolidated is not None or not self._exists:
            self._parameters.refresh()
            entries = self._consolidated or {}
        else:
            raise RuntimeError(
                f"The optimizer's state is sharded, and has not been consolidated to rank "
                f"{self._group.rank} since it last changed. Call consolidate_state_dict(to="
                f"{self._group.rank}) on every rank first, or use shardwise.save_checkpoint."
            )
        state, groups, count = {}, [], 0
        for group, members in zip(
            self._parameters.groups, self._parameters.membership, strict=True
        ):
            numbers = list(range(count, count + len(members)))
            count += len(members)
            groups.append({**{k: v for k, v in group.items() if k != "params"}, "params": numbers})
            for number, index in zip(numbers, members, strict=True):
                if index in entries:
                    state[number] = dict(entries[index])
        extra = self._parameters.local.extra_state()
        return {"state": {**state, **self.shared()}, "param_groups": groups, **extra}


def _is_bulk(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _outline(entry: Mapping[str, Any]) -> dict[str, Any]:
    def on_cpu(tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", copy=True)

    return {
        key: _InTransit(tuple(value.shape), value.dtype)
        if _is_bulk(value)
        else _torch_private.map_tensors(on_cpu, value)
        for key, value in entry.items()
    }
