"""This rank's pieces of the optimizer state, and loading them."""

import copy
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shardwise._comm.group import Group
from shardwise._grads.consistency import DeviceChecks
from shardwise._optim.inner import InnerOptimizer
from shardwise._optim.offload import Offload
from shardwise._optim.trial import shared_entries
from shardwise._params.buckets import Slot
from shardwise._params.parameters import Parameters
from shardwise._stage3.parameter import is_sharded
from shardwise._stage3.store import store_of, stores_of
from shardwise._unshard.source import ShardSource
from shardwise._utils.devices import CPU
from shardwise._utils.subclasses import cloned, is_wrapper

MASTER_KEY = "master_weight"
Entries = dict[int, dict[str, Any]]
# In place of a parameter's index.
ALL = -1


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


class NoState(dict[str, Any]):
    """What `optimizer.state[p]` makes where this rank has nothing of `p`."""

    def __missing__(self, key: str) -> NoReturn:
        raise KeyError(
            f"This rank holds no {key!r} for that parameter: the state is sharded, or does not "
            "exist yet. optimizer.full_state(p) gives all of it, on any rank."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class OuterState(defaultdict[Any, Any]):
    """`optimizer.state`, which is true if any rank has state. Else `get_state_dict` would step."""

    is_held_elsewhere = False

    def __bool__(self) -> bool:
        return len(self) > 0 or self.is_held_elsewhere

    def clear(self) -> None:
        super().clear()
        self.is_held_elsewhere = False


class ShardedState:
    """This rank's pieces of the state and of the masters, by parameter.

    Invariant: every rewrite of the pieces runs inside `changing`, so remote reads see its version,
    and a consolidated copy is dropped. A step or a load also sets `unfinished` until it ends, so
    state that an exception has left partly updated is never saved.
    """

    def __init__(
        self,
        parameters: Parameters,
        inner: InnerOptimizer,
        offload: Offload,
        group: Group,
        checks: DeviceChecks,
    ) -> None:
        """Collective."""
        self._parameters, self._inner, self._checks = parameters, inner, checks
        self.offload, self._is_shared = offload, group.size > 1
        # Whether any rank holds state. Every rank knows, since all step and load alike.
        self.exists = False
        self.consolidated: Entries | None = None
        # Whether the script has had its hands on the pieces since then.
        self.is_touched = False
        # The step or load that is under way, or that an exception has cut short.
        self.unfinished: str | None = None
        fix = "consolidate_state_dict() or shardwise.save_checkpoint"
        self.source = ShardSource(group, "the optimizer's state", fix, self._answer)
        # Scripts for other libraries load the inner optimizer's state directly, on each rank.
        if parameters.is_elementwise:
            inner.optimizer.register_load_state_dict_pre_hook(_require_own_pieces)
        inner.optimizer.register_load_state_dict_post_hook(partial(_keep_loaded, weakref.ref(self)))

    def mark_stepped(self) -> None:
        parameters, is_sgd = self._parameters, type(self._inner.optimizer) is optim.SGD
        has_masters = any(bucket.master is not None for bucket in parameters.buckets)
        self.exists |= (
            has_masters or not is_sgd or any(g["momentum"] for g in parameters.param_groups)
        )

    @contextmanager
    def changing(self, is_collective: bool = False) -> Iterator[None]:
        """Surround a rewrite of the pieces. Every rank does so as often as the others."""
        self.consolidated = None
        if not is_collective:
            self.offload.wait()
        with self.source.changing(self._parameters.device, is_collective):
            yield

    @contextmanager
    def partly_updated_until_done(self, operation: str) -> Iterator[None]:
        """Set `unfinished`.

        There is no `finally`, so it stays set wherever an exception strikes.
        """
        self.unfinished = operation
        yield
        self.unfinished = None
        if self._is_shared and isinstance(state := self._parameters.state, OuterState):
            state.is_held_elsewhere = self.exists and len(state) == 0

    def require_fully_updated(self, error: type[Exception] = RuntimeError) -> None:
        if self.unfinished:
            raise error(
                f"The optimizer's last {self.unfinished} did not finish, so some of its state and "
                "weights are new and some are old. They must not be saved: resume from the last "
                "checkpoint. To stop on a signal, let its handler set a flag, and save between "
                "two steps."
            )

    def _answer(self, index: int) -> list[tuple[int, Region, dict[str, Any]]]:
        """Return pieces for a remote read, in the server's thread.

        The masters are not refreshed.
        """
        self.require_fully_updated()
        parameters, found = self._parameters, []
        buckets = list(parameters.buckets) if index == ALL else [parameters.bucket(index)]
        for bucket in (bucket for bucket in buckets if not bucket.is_ignored):
            for slot, piece in zip(bucket.owned, bucket.pieces, strict=True):
                if index in (ALL, slot.index):
                    master = None if bucket.master is None else piece
                    if entry := self._with_master(self._inner.entry(slot, piece), master):
                        found.append((slot.index, region_of(slot), entry))
        return found + (self.used_shared() if index == ALL else [])

    def used_shared(self) -> list[tuple[int, Region, dict[Any, Any]]]:
        """Return the state outside any parameter that this rank keeps up to date, as one piece."""
        state = self._parameters.state
        entry = {key: (state[key],) for key in list(self._inner.used_keys) if key in state}
        entry |= self._inner.own_items()
        return [(ALL, Region((), (), 0, 0, True), entry)] if entry else []

    def _with_master(self, entry: Mapping[str, Any], master: Tensor | None) -> dict[str, Any]:
        # A master with no other state would make the plain optimizer skip its own set-up.
        is_stateless = self.exists and type(self._inner.optimizer) is optim.SGD
        has_master = master is not None and (entry or is_stateless)
        return {**entry, MASTER_KEY: master} if has_master else dict(entry)

    def local(self) -> dict[Tensor, tuple[Region, dict[str, Any]]]:
        """Return this rank's pieces that have state, with masters.

        Every save and read starts here.
        """
        self._checks.finish()
        parameters = self._parameters
        for store in stores_of(parameters.params):  # a written weight wins over its master
            store.reshard_idle()
        self.offload.wait()
        parameters.refresh(rebind=True)
        masters = [bucket.current_master() for bucket in parameters.buckets]
        found = {}
        for slot, piece in self._inner.pieces():
            master = masters[parameters.bucket_of[slot.index]]
            master = None if master is None else slot.within(master)
            if entry := self._with_master(self._inner.entry(slot, piece), master):
                found[slot.param] = (region_of(slot), entry)
        return found

    def master(self, param: Tensor) -> Tensor | None:
        """Return this rank's piece of a placed parameter's master, as a view."""
        slot = self._slot(param)
        master = self._parameters.bucket(slot.index).master
        return None if master is None or slot.piece is None else slot.within(master)

    def _slot(self, param: Tensor) -> Slot:
        return self._parameters.slots[self._parameters.index(param)]

    def ignored(self) -> set[Tensor]:
        return {self._parameters.params[index] for index in self._parameters.ignored}

    def shared(self) -> dict[Any, Any]:
        return shared_entries(self._parameters.state)

    def extra(self) -> dict[str, Any]:
        return self._inner.extra_state()

    def regions(self, params: Iterable[Tensor]) -> dict[Tensor, Region]:
        """Place `params`, which every rank must list alike, and return this rank's regions."""
        self._parameters.refresh()
        indices = list(map(self._parameters.index, params))
        self._parameters.place(indices)
        slots = [self._parameters.slots[index] for index in indices]
        self.exists |= bool(indices)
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
            for live, saved in zip(parameters.param_groups, groups, strict=True)
        ]
        entries = {
            parameters.index(param): {k: v for k, v in entry.items() if k != MASTER_KEY}
            for param, entry in state.items()
        }
        with self.changing():
            with self.offload.loading():
                self._inner.load(merged, {i: e for i, e in entries.items() if e}, extra or {})
            # In place: schedulers and framework wrappers hold these very dictionaries.
            for live, group in zip(parameters.param_groups, merged, strict=True):
                live.update(group)
            parameters.state.update(shared)
            for slot, piece in self._inner.pieces():
                if (bucket := parameters.bucket(slot.index)).master is not None:
                    master = state.get(slot.param, {}).get(MASTER_KEY)
                    piece.detach().copy_(bucket.own_weight(slot) if master is None else master)
            self.exists |= bool(state)

    def take_over(self, built: Optimizer) -> None:
        """Move a plain optimizer's state here."""
        full = {param: entry for param, entry in built.state.items() if isinstance(param, Tensor)}
        if type(built) is optim.Adagrad:
            full = {param: entry for param, entry in full.items() if entry and entry["step"] > 0}
        if full or shared_entries(built.state):
            self._load(
                full, self._parameters.param_groups, shared_entries(built.state), self.extra()
            )
        built.state.clear()

    def require_same_sizes(self, saved_groups: Sequence[Mapping[str, Any]]) -> None:
        theirs, ours = (
            [len(group["params"]) for group in groups]
            for groups in (saved_groups, self._parameters.param_groups)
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
            for theirs, ours in zip(
                saved["param_groups"], self._parameters.param_groups, strict=True
            )
            for key, param in zip(theirs["params"], ours["params"], strict=True)
        }
        full = {param_of[key]: entry for key, entry in saved["state"].items() if key in param_of}
        shared = {key: value for key, value in saved["state"].items() if key not in param_of}
        extra = {key: saved[key] for key in saved.keys() - {"state", "param_groups"}}
        # torch's `set_state_dict` gives names. From its flat form it takes only the keys that this
        # rank's `optimizer.state` has: none where it holds no piece, and never a master.
        is_named = bool(full) and all(isinstance(key, str) for key in param_of)
        self._load(full, *copy.deepcopy((saved["param_groups"], shared, extra)), is_named)
        has_masters = any(bucket.master is not None for bucket in self._parameters.buckets)
        if is_named and has_masters and not any(MASTER_KEY in entry for entry in full.values()):
            warnings.warn(
                "The loaded state has no master weights, so they start again from the 16-bit "
                "weights. If it was saved with them, leave out flatten_optimizer_state_dict=True, "
                "under which set_state_dict drops them.",
                stacklevel=2,
            )

    def _load(self, full: Mapping[Tensor, Mapping[str, Any]], *rest: Any) -> None:
        for param, entry in full.items():  # all of it, so that every rank refuses alike
            for key, value in (entry or {}).items():
                self._check_shape(param, key, value)
        self.load_full([param for param in full if full[param]], full.__getitem__, *rest)

    def load_full(
        self,
        params: Sequence[Tensor],
        read: Callable[[Tensor], Mapping[str, Any]],
        groups: Sequence[Mapping[str, Any]],
        shared: Mapping[Any, Any],
        extra: Mapping[str, Any],
        exists_elsewhere: bool = False,
    ) -> None:
        with self.changing():
            pieces = {param: self.own_copy(param, read(param)) for param in self.regions(params)}
            with self.partly_updated_until_done("load"):
                self.install(pieces, groups, shared, extra)
                self.exists = bool(params) or exists_elsewhere

    def _check_shape(self, param: Tensor, key: str, value: Any) -> None:
        must_match = self._parameters.is_elementwise or key == MASTER_KEY
        if must_match and is_bulk(value) and value.shape != param.shape:
            raise ValueError(
                f"The state {key!r} has shape {tuple(value.shape)}, but "
                f"{self._parameters.label(self._parameters.index(param))} has shape "
                f"{tuple(param.shape)}. It belongs to another model, or is one rank's shard."
            )

    def own_copy(self, param: Tensor, entry: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of this rank's piece of a parameter's full state."""

        def piece_of(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return copy.deepcopy(value)
            if is_wrapper(value):  # which only whole tensors have, and which may lack `clone`
                return cloned(value)
            is_cut = value.shape == param.shape
            return (self._slot(param).cut(value.detach()) if is_cut else value.detach()).clone()

        return {key: piece_of(value) for key, value in entry.items()}

    def assign(self, param: Tensor, key: str, value: Tensor) -> None:
        self._check_shape(param, key, value)
        with self.changing():
            if self.regions([param]):
                entry = self._parameters.state.get(param, {})
                if key not in entry:
                    raise KeyError(f"That parameter has no state {key!r}; it has {sorted(entry)}.")
                entry[key].copy_(self.own_copy(param, {key: value})[key])

    def assign_weight(self, param: Tensor, value: Tensor) -> None:
        self._parameters.refresh(rebind=True)
        self._check_shape(param, MASTER_KEY, value)
        is_placed = self._parameters.index_of.get(id(param)) in self._parameters.slots
        with self.changing():
            param.detach().copy_(value)
            if is_sharded(param):
                store_of(param).commit_writes()
            if is_placed and (master := self.master(param)) is not None:
                master.copy_(self._slot(param).cut(value.detach()))


def is_bulk(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _keep_loaded(state: "weakref.ref[ShardedState]", _: Optimizer) -> None:
    if (live := state()) is not None:
        with live.changing():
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
