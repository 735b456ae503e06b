"""This rank's pieces of the optimizer state, and loading them."""

import copy
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shardwise._comm.group import Group
from shardwise._grads.consistency import DeviceChecks
from shardwise._optim import replay
from shardwise._optim.changes import Changes, Edit, Loaded
from shardwise._optim.inner import InnerOptimizer
from shardwise._optim.offload import Offload
from shardwise._optim.pieces import (
    ALL,
    MASTER_KEY,
    Entries,
    Entry,
    Pieces,
    Region,
    copy_to_host,
    outline_pieces,
    region_of,
)
from shardwise._optim.trial import shared_entries
from shardwise._params.buckets import Slot
from shardwise._params.parameters import Parameters
from shardwise._stage3.parameter import is_sharded
from shardwise._stage3.store import store_of, stores_of
from shardwise._stage3.weight import weight_of
from shardwise._unshard.server import Request
from shardwise._unshard.source import ShardSource
from shardwise._utils import torch_private
from shardwise._utils.dtensors import global_of, is_dtensor, local_of
from shardwise._utils.subclasses import bytes_of, cloned, is_bulk, is_wrapper

# A rank that loads before the others keeps a copy of a state up to this size, and can then read it.
_MOST_REPLAYED_BYTES = 64 << 20


class NoState(dict[str, Any]):
    """What the mapping of this rank's pieces makes for a parameter that it has nothing of."""

    def __missing__(self, key: str) -> NoReturn:
        raise KeyError(
            f"This rank holds no {key!r} for that parameter: the state is sharded, or does not "
            "exist yet. optimizer.full_state(p) gives all of it, on any rank."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class OuterState(defaultdict[Any, Any]):
    """This rank's pieces, by parameter. It is true if any rank has state.

    Where it is `optimizer.state`, as in some adapters, `get_state_dict` would otherwise step.
    """

    is_held_elsewhere = False

    def __bool__(self) -> bool:
        return len(self) > 0 or self.is_held_elsewhere

    def clear(self) -> None:
        super().clear()
        self.is_held_elsewhere = False


class ShardedState:
    """This rank's pieces of the state and of the masters, by parameter.

    Invariant: every rewrite of the pieces runs inside `changing`, `loading` or `editing`, so remote
    reads stay consistent, and a consolidated copy is dropped. A step or a load also sets
    `unfinished` until it ends, so state that an exception has left partly updated is never saved.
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
        self.changes = Changes(group, parameters)
        self.source = ShardSource(group, "the optimizer's state", self.answer)
        # Lets what the script holds of the state keep its values.
        self.before_load: Callable[[], Callable[[], None] | None] = lambda: None
        # Scripts for other libraries load the inner optimizer's state directly, on each rank.
        if parameters.is_elementwise:
            inner.optimizer.register_load_state_dict_pre_hook(_require_own_pieces)
        inner.optimizer.register_load_state_dict_pre_hook(partial(_keep_old, weakref.ref(self)))
        inner.optimizer.register_load_state_dict_post_hook(partial(_keep_loaded, weakref.ref(self)))

    def mark_stepped(self) -> None:
        parameters, is_sgd = self._parameters, type(self._inner.optimizer) is optim.SGD
        has_masters = any(bucket.master is not None for bucket in parameters.buckets)
        self.exists |= (
            has_masters or not is_sgd or any(g["momentum"] for g in parameters.param_groups)
        )

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Surround a rewrite of the pieces that all ranks make, after a sync point."""
        self.consolidated = None
        with self.source.changing(self._parameters.device):
            if self.changes.checksum:
                self.changes.clear()
            yield

    @contextmanager
    def loading(
        self, facts: object = "pieces", loaded: Callable[[], Loaded | None] = lambda: None
    ) -> Iterator[None]:
        """Surround a load, which this rank may make before the others. See `Changes.loading`."""
        self.prepare_load()
        with self.changes.loading(self.source, self.served, self.exists, facts, loaded):
            yield

    def prepare_load(self) -> None:
        if not (self.source.is_changing or self.changes.is_making) and (
            before := self.before_load()
        ):
            before()
        self.consolidated = None
        self.offload.wait()

    @contextmanager
    def editing(self, index: int, facts: object, edit: Callable[[], Edit]) -> Iterator[None]:
        """Surround an edit of one parameter's pieces. See `Changes.editing`."""
        self.consolidated = None
        self.offload.wait()
        with self.changes.editing(self.source, self.served, index, facts, edit):
            yield

    def pieces_for_script(self) -> dict[Any, Any]:
        """Return this rank's pieces, which the script may then edit unseen."""
        self._inner.keep_replaced_state()
        self.is_touched = True
        self.changes.count += 1
        self.offload.wait()
        return self._parameters.state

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

    def answer(self, request: Request) -> Pieces:
        """Return pieces for a remote read, in the server's thread."""
        pieces = self.changes.answer(request, self._served_if_whole)
        return outline_pieces(pieces) if request.is_outline else pieces

    def _served_if_whole(self, index: int) -> Pieces:
        self.require_fully_updated()
        return self.served(index)

    def served(self, index: int) -> Pieces:
        """Return the present pieces of one parameter or of all. The masters are not refreshed."""
        parameters, found = self._parameters, []
        for slot, piece in self._pieces_of(index) if self.exists else ():
            bucket = parameters.bucket(slot.index)
            master = {} if bucket.master is None else {MASTER_KEY: piece}
            if not bucket.is_ignored and (entry := {**self._inner.entry(slot, piece), **master}):
                found.append((slot.index, region_of(slot), entry))
        return found + (self.used_shared() if index == ALL else [])

    def used_shared(self) -> list[tuple[int, Region, dict[Any, Any]]]:
        """Return the state outside any parameter that this rank keeps up to date, as one piece."""
        state = self._parameters.state
        entry = {key: (state[key],) for key in list(self._inner.used_keys) if key in state}
        entry |= self._inner.own_items()
        return [(ALL, Region((), (), 0, 0, True), entry)] if entry else []

    def with_master(self, entry: Mapping[str, Any], master: Tensor | None) -> dict[str, Any]:
        # A master with no other state would make the plain optimizer skip its own set-up.
        is_stateless = self.exists and type(self._inner.optimizer) is optim.SGD
        has_master = master is not None and (entry or is_stateless)
        return {**entry, MASTER_KEY: master} if has_master else dict(entry)

    def prepare_read(self, index: int) -> None:
        """Catch up with the device and the script, for one parameter or for all."""
        self._checks.finish()
        parameters = self._parameters
        params = parameters.params if index == ALL else [parameters.params[index]]
        for store in stores_of(params):  # a written weight wins over its master
            store.reshard_idle(keep=() if index == ALL else list(map(weight_of, params)))
        self.offload.wait()
        parameters.refresh(rebind=True)
        self._inner.arrange()

    def local(self, index: int = ALL) -> dict[Tensor, tuple[Region, dict[str, Any]]]:
        """Return this rank's pieces that have state, of one parameter or of all, with masters."""
        self.prepare_read(index)
        parameters = self._parameters
        current_master = cache(lambda number: parameters.buckets[number].current_master())
        found = {}
        for slot, piece in self._inner.pieces() if index == ALL else self._pieces_of(index):
            master = current_master(parameters.bucket_of[slot.index])
            master = None if master is None else self._beside_weight(slot, piece, master)
            if entry := self.with_master(self._inner.entry(slot, piece), master):
                found[slot.param] = (region_of(slot), entry)
        return found

    def _pieces_of(self, index: int) -> list[tuple[Slot, Tensor]]:
        """Return this rank's pieces of one parameter, or of all that have a slot."""
        parameters = self._parameters
        if index != ALL and index not in parameters.slots:
            return []
        buckets = list(parameters.buckets) if index == ALL else [parameters.bucket(index)]
        pairs = (pair for each in buckets for pair in zip(each.owned, each.pieces, strict=True))
        return [pair for pair in pairs if index in (ALL, pair[0].index)]

    def _beside_weight(self, slot: Slot, piece: Tensor, master: Tensor) -> Tensor:
        """Return a piece of the master, given a stage-3 write that has yet to reach the shard."""
        if is_sharded(slot.param):
            (weight := weight_of(slot.param)).detect_writes()
            if weight.writes and weight.fits_shard:
                exact, live = piece.detach(), slot.cut(weight.unshard()).to(piece.device)
                return torch.where(exact.to(live.dtype) == live, exact, live.to(exact.dtype))
        return slot.within(master)

    def master(self, param: Tensor) -> Tensor | None:
        """Return this rank's piece of a placed parameter's master, as a view to write to."""
        slot = self._slot(param)
        (bucket := self._parameters.bucket(slot.index)).before_master_write()
        master = bucket.master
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
        """Replace all state with these pieces, uncopied, inside `changing` or `loading`."""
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
        with self.offload.loading():
            self._inner.load(merged, {i: e for i, e in entries.items() if e}, extra or {})
        # In place: schedulers and framework wrappers hold these very dictionaries.
        for live, group in zip(parameters.param_groups, merged, strict=True):
            live.update(group)
        parameters.state.update(shared)
        for bucket in parameters.buckets:
            bucket.before_master_write()
        for slot, piece in self._inner.pieces():
            if (bucket := parameters.bucket(slot.index)).master is not None:
                master = state.get(slot.param, {}).get(MASTER_KEY)
                piece.detach().copy_(bucket.own_weight(slot) if master is None else master)
        self.exists |= bool(state)

    def clear(self) -> None:
        """Drop all state but the masters."""
        has_masters = any(bucket.master is not None for bucket in self._parameters.buckets)
        is_sgd, changes = type(self._inner.optimizer) is optim.SGD, self.changes

        def loaded(index: int, is_outline: bool) -> Entry | None:
            # Only the other ranks know their masters, which show beside any new state, or SGD's.
            return None if has_masters and not is_outline and (is_sgd or changes.edits) else {}

        with self.loading("nothing", lambda: loaded):
            self._inner.keep_replaced_state()
            self._inner.used_keys.clear()
            self._parameters.state.clear()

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
        # torch's `set_state_dict` gives names. From its flat form it takes only the keys that
        # `optimizer.state` has, and so never a master.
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

    def _load(
        self,
        full: Mapping[Tensor, Mapping[str, Any]],
        groups: Sequence[Mapping[str, Any]],
        shared: Mapping[Any, Any],
        extra: Mapping[str, Any],
        exists_elsewhere: bool = False,
    ) -> None:
        if self._parameters.mesh is not None:
            full = {p: {k: _on_host(v) for k, v in (e or {}).items()} for p, e in full.items()}
        for param, entry in full.items():  # all of it, so that every rank refuses alike
            for key, value in (entry or {}).items():
                self.check_shape(param, key, value)
        parameters, params = self._parameters, [param for param in full if full[param]]
        entries = {parameters.index(param): dict(full[param]) for param in params}
        entries = {i: entry for i, entry in entries.items() if i not in parameters.ignored}
        tensors = list(filter(torch.is_tensor, torch_private.leaves(entries)))
        is_small = sum(map(bytes_of, tensors)) <= _MOST_REPLAYED_BYTES

        def loaded() -> Loaded | None:
            has_own_loader = (
                type(self._inner.optimizer).load_state_dict is not Optimizer.load_state_dict
            )
            if has_own_loader or any(map(is_wrapper, tensors)):  # which may not work on a stand-in
                return None
            kept = copy_to_host(entries) if is_small else replay.without_values(entries)
            saved = {**extra, "param_groups": groups}
            return partial(replay.after_load, self._inner, kept, copy.deepcopy(saved), is_small)

        # A large state may be mapped from a file, of which this rank is to read only its pieces.
        facts = entries if is_small else replay.samples(entries)
        with self.loading(facts if self._is_shared else None, loaded):
            self.load_full(params, full.__getitem__, groups, shared, extra, exists_elsewhere)

    def load_full(
        self,
        params: Sequence[Tensor],
        read: Callable[[Tensor], Mapping[str, Any]],
        groups: Sequence[Mapping[str, Any]],
        shared: Mapping[Any, Any],
        extra: Mapping[str, Any],
        exists_elsewhere: bool = False,
    ) -> None:
        with self.loading():
            pieces = {param: self.own_copy(param, read(param)) for param in self.regions(params)}
            with self.partly_updated_until_done("load"):
                self.install(pieces, groups, shared, extra)
                self.exists = bool(params) or exists_elsewhere

    def check_shape(self, param: Tensor, key: str, value: Any) -> None:
        must_match = self._parameters.is_elementwise or key == MASTER_KEY
        if must_match and is_bulk(value) and value.shape != param.shape:
            raise ValueError(
                f"The state {key!r} has shape {tuple(value.shape)}, but "
                f"{self._parameters.label(self._parameters.index(param))} has shape "
                f"{tuple(param.shape)}. It belongs to another model, or is one rank's shard."
            )

    def own_copy(self, param: Tensor, entry: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of this rank's piece of a parameter's full state."""

        def piece_of(key: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return copy.deepcopy(value)
            if is_wrapper(value):  # which only whole tensors have, and which may lack `clone`
                return cloned(value)
            slot = self._slot(param)
            is_cut = value.shape == param.shape and (key == MASTER_KEY or not slot.is_gathered)
            return (slot.cut_global(value.detach()) if is_cut else value.detach()).clone()

        return {key: piece_of(key, value) for key, value in entry.items()}

    def assign_weight(self, param: Tensor, value: Tensor) -> None:
        """Overwrite a weight and its master."""
        self._parameters.refresh(rebind=True)
        self.check_shape(param, MASTER_KEY, value)
        mesh = self._parameters.mesh
        local_of(param).detach().copy_(value if mesh is None else mesh.to_local(param, value))
        if is_sharded(param):
            store_of(param).reshard_idle()
        index = self._parameters.index_of.get(id(param), ALL)
        if index in self._parameters.slots and self._parameters.bucket(index).master is not None:
            is_own = index in self._parameters.ignored
            edit = partial(replay.master_edit, value.detach())
            with nullcontext() if is_own else self.editing(index, [MASTER_KEY, value], edit):
                if (master := self.master(param)) is not None:
                    master.copy_(self._slot(param).cut_global(value.detach()))


def _on_host(value: Any) -> Any:
    """Gather a DTensor in a state that is loaded, so that all ranks have the same to compare."""
    return global_of(value).cpu() if is_dtensor(value) else value


def _keep_old(state: "weakref.ref[ShardedState]", *_: Any) -> None:
    if (live := state()) is not None:
        live.prepare_load()
        live.changes.keep_all(live.source, live.served)


def _keep_loaded(state: "weakref.ref[ShardedState]", _: Optimizer) -> None:
    if (live := state()) is not None:
        with live.loading():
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
