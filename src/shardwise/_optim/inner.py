"""The inner optimizer: an instance of the user's own class, which steps this rank's pieces."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import pairwise, repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shardwise._optim.bnb_settings import BnbSettings
from shardwise._optim.pieces import Entry
from shardwise._optim.rewind import Rewind
from shardwise._optim.sequences import Item, PerParameterKeys, select, with_items
from shardwise._optim.supported import FUSED_ON, STOCK_ELEMENTWISE
from shardwise._optim.trial import is_stock, refusing_collectives
from shardwise._params.buckets import Slot
from shardwise._params.parameters import Parameters, ParamGroups, State, keys_as_long_as_params
from shardwise._stage3.api import full_parameters
from shardwise._stage3.parameter import is_sharded
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU
from shardwise._utils.subclasses import is_bulk

# The share of the buckets after which each call to `step` ends. A call costs the host a third of a
# millisecond, and only the first delays the gather, which is slower than the update on a GPU.
_CPU_CALLS, _GPU_CALLS = (1 / 3, 2 / 3, 1), (1 / 8, 1 / 4, 1 / 2, 1)
_GRAD = attrgetter("grad")


class PieceState(MutableMapping[Any, Any]):
    """The inner optimizer's `state`: a view of the outer one's entries, with pieces for keys."""

    def __init__(
        self, outer: State, pieces: Sequence[tuple[Slot, Tensor]], used_keys: set[Any]
    ) -> None:
        self.outer, self._used_keys = outer, used_keys
        self._param_of = {id(piece): slot.param for slot, piece in pieces}
        self._piece_of = {id(slot.param): piece for slot, piece in pieces}

    def _outer_key(self, key: Any) -> Any:
        param = self._param_of.get(id(key))
        if param is None and not isinstance(key, Tensor):
            self._used_keys.add(key)
        return key if param is None else param

    def __getitem__(self, key: Any) -> Any:
        key = self._outer_key(key)
        entry = self.outer.get(key)
        if entry is None or (type(entry) is not dict and isinstance(entry, dict) and not entry):
            return self._new_entry(key)
        return entry

    def entries(self, pieces: Sequence[Tensor]) -> list[Any]:
        """Return the entries of many pieces at once, with None for each that has none."""
        return list(map(self.outer.get, map(self._param_of.__getitem__, map(id, pieces))))

    def _new_entry(self, key: Any) -> Any:
        """Make an entry. A piece of this rank's gets an ordinary dict, and not a `NoState`."""
        if id(key) in self._piece_of or (key not in self.outer and not torch.is_tensor(key)):
            self.outer[key] = {}
        return self.outer[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.outer[self._outer_key(key)] = value

    def __delitem__(self, key: Any) -> None:
        del self.outer[self._outer_key(key)]

    def __iter__(self) -> Iterator[Any]:
        keys = [key for key in self.outer if id(key) in self._piece_of or not torch.is_tensor(key)]
        return (self._piece_of.get(id(key), key) for key in keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    # Indexing makes an entry, as in any optimizer's state, and these must not.

    def __contains__(self, key: Any) -> bool:
        return self._outer_key(key) in self.outer

    def get(self, key: Any, default: Any = None) -> Any:
        return self.outer.get(self._outer_key(key), default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self.outer.setdefault(self._outer_key(key), default)

    def pop(self, key: Any, *default: Any) -> Any:
        return self.outer.pop(self._outer_key(key), *default)


class InnerOptimizer:
    """An instance of the user's class, with one tensor for each piece that this rank owns.

    That keeps step counts, and `grad is None`, apart for each parameter.

    Invariant: the outer optimizer's groups and state are the only ones that count. The inner one is
    given the groups anew for each step, what it writes into them is copied back, and its `state` is
    a view. So a scheduler or a load needs to reach only the outer optimizer.
    """

    def __init__(
        self, built: Optimizer, parameters: Parameters, is_shared: bool, with_neighbours: bool
    ) -> None:
        """`with_neighbours` lists the other parameters too, as aliases that have no gradient."""
        self._with_neighbours, self._is_shared = with_neighbours, is_shared
        self._per_parameter = PerParameterKeys()
        self._aliases: dict[int, Tensor] = {}
        self.optimizer = torch_private.bare_copy(built)
        self.optimizer.param_groups = []
        is_bnb = hasattr(vars(self.optimizer).get("mng"), "pid2config")
        self._bnb_settings = BnbSettings(self.optimizer) if is_bnb else None
        # Set by `Offload`.
        self.is_offloaded = False
        self.is_fused_by_user = type(built) in FUSED_ON and bool(built.defaults.get("fused"))
        # Any other class may count its calls.
        self._is_pipelined = is_shared and type(built) in STOCK_ELEMENTWISE
        self._parameters, self._generation = parameters, -1
        # For each group: the places in it that this rank lists; its own slots, and their pieces.
        self._places: list[list[int]] = []
        self._slots: list[list[Slot]] = []
        self._pieces: list[list[Tensor]] = []
        # For each bucket: its pieces, by the number of their group.
        self._by_bucket: list[dict[int, list[Tensor]]] = []
        self._has_fused_kernel: list[bool] = []
        # Of the step under way.
        self._by_buckets = self.can_scale = False
        self._rewind: Rewind | None = None
        # Keys that are no parameter, and that the class has used on this rank since the last load.
        # It may keep a tensor's state under its name; then only this rank's is up to date.
        self.used_keys: set[Any] = set()
        self._view_state()

    def _view_state(self) -> None:
        view = PieceState(self._parameters.state, self._arranged(), self.used_keys)
        self._state = vars(self.optimizer)["state"] = view

    def entry(self, slot: Slot, piece: Tensor) -> Mapping[str, Any]:
        """Return a piece's state without changing anything, so that any thread may ask."""
        replaced = vars(self.optimizer)["state"]
        is_replaced = not isinstance(replaced, PieceState)
        found = replaced.get(piece) if is_replaced else self._parameters.state.get(slot.param)
        return found or {}

    def keep_replaced_state(self) -> None:
        """Take over a mapping that the class, its loader or the script put in place of `state`."""
        if not isinstance(replaced := vars(self.optimizer)["state"], PieceState):
            self._state.outer = self._parameters.state
            self._state.outer.clear()
            self._state.update(replaced)
            vars(self.optimizer)["state"] = self._state

    def pieces(self) -> list[tuple[Slot, Tensor]]:
        self.arrange()
        return self._arranged()

    def _arranged(self) -> list[tuple[Slot, Tensor]]:
        groups = zip(self._slots, self._pieces, strict=True)
        return [pair for slots, pieces in groups for pair in zip(slots, pieces, strict=True)]

    def arrange(self) -> None:
        """Rebuild the lists of pieces, if the groups or the buckets' memory have changed."""
        parameters = self._parameters
        self.keep_replaced_state()
        if self._generation == parameters.generation:
            return
        self._generation, before = parameters.generation, dict(self._arranged())
        owned = {
            slot.index: piece
            for bucket in parameters.buckets
            for slot, piece in zip(bucket.owned, bucket.pieces, strict=True)
        }
        self._places, self._slots, self._pieces = [], [], []
        self._by_bucket = [{} for _ in parameters.buckets]
        for number, members in enumerate(parameters.membership):
            places = [
                at for at, index in enumerate(members) if self._with_neighbours or index in owned
            ]
            self._places.append(places)
            self._slots.append([parameters.slots[index] for index in members if index in owned])
            self._pieces.append([owned[slot.index] for slot in self._slots[-1]])
            for slot, piece in zip(self._slots[-1], self._pieces[-1], strict=True):
                by_group = self._by_bucket[parameters.bucket_of[slot.index]]
                by_group.setdefault(number, []).append(piece)
                if slot.whole:
                    # Some optimizers skip frozen tensors, or read marks that the user put on them.
                    vars(piece).update(vars(slot.param))
                    vars(piece).pop("sharded_weight", None)
                piece.requires_grad_()
                old = before.get(slot, piece)
                if (old.dtype, old.device) != (piece.dtype, piece.device):
                    _convert(parameters.state.get(slot.param, {}), old, piece)
        devices = FUSED_ON.get(type(self.optimizer), ())
        self._has_fused_kernel = [
            bool(pieces)
            and all(p.dtype in (torch.float32, torch.float64) for p in pieces)
            and parameters.params[0].device.type in devices
            for pieces in self._pieces
        ]
        self._view_state()

    def follow_outer(self, groups: ParamGroups | None = None) -> Optimizer:
        """Give the inner optimizer the present hyperparameters, or those of `groups`."""
        self.arrange()
        inner, groups = self.optimizer, self._parameters.param_groups if groups is None else groups
        del inner.param_groups[len(groups) :]
        inner.param_groups.extend({} for _ in groups[len(inner.param_groups) :])
        for number, (outer, own) in enumerate(zip(groups, inner.param_groups, strict=True)):
            own.clear()
            own.update(outer)
            if keys_as_long_as_params(outer):
                beside = self._per_parameter.of(inner, number, outer)
                own.update(select(outer, beside, self._places[number]))
            own["params"] = self._listed(number)
            if self._has_fused_kernel[number] and may_choose_fused(outer):
                own["fused"] = True
        self._state.outer = self._parameters.state
        return inner

    def chooses_fused_kernel(self, index: int) -> bool:
        """Tell whether that parameter gets a fused kernel which the user did not ask for."""
        self.arrange()
        groups = zip(self._parameters.param_groups, self._parameters.membership, strict=True)
        return any(
            has_kernel and may_choose_fused(group) and index in members
            for has_kernel, (group, members) in zip(self._has_fused_kernel, groups, strict=True)
        )

    def as_loaded(self, index: int, entry: Entry, saved: Mapping[str, Any]) -> Entry:
        """Return what the class's own loader would make of a parameter's full state, on the CPU.

        `saved` has the groups' hyperparameters, and whatever else the class's state dict holds.
        """
        parameters, trial = self._parameters, torch_private.bare_copy(self.optimizer)
        device = next((each.device for each in entry.values() if is_bulk(each)), CPU)
        like = torch.empty((), dtype=parameters.update_dtype(index), device=device)
        param = like.expand(parameters.params[index].shape)
        own = [[param] if index in members else [] for members in parameters.membership]
        groups = [{**g, "fused": None, "capturable": False} for g in saved["param_groups"]]
        trial.param_groups = [{**g, "params": p} for g, p in zip(groups, own, strict=True)]
        trial.state = defaultdict(dict)
        numbered = [{**g, "params": [0] * len(p)} for g, p in zip(groups, own, strict=True)]
        trial.load_state_dict({**saved, "state": {0: entry}, "param_groups": numbered})
        return dict(trial.state[param])

    def _listed(self, number: int) -> list[Tensor]:
        if not self._with_neighbours:
            return self._pieces[number]
        own = dict(
            zip((slot.index for slot in self._slots[number]), self._pieces[number], strict=True)
        )
        members = self._parameters.membership[number]
        return [own[index] if index in own else self._alias(index) for index in members]

    def _alias(self, index: int) -> Tensor:
        """Return a neighbour's alias.

        It is always the same object, as the class may key state by it.
        """
        param = self._parameters.params[index]
        with torch_private.without_torch_function():  # sharded, it has its data only during a step
            data = param.detach() if is_sharded(param) else param.data
        alias = self._aliases.setdefault(index, data)
        alias.data = data
        return alias.requires_grad_(param.requires_grad)

    def update_outer(self, groups: ParamGroups | None = None) -> None:
        """Keep what the inner optimizer wrote into its groups, and a state that it replaced."""
        inner, groups = self.optimizer, self._parameters.param_groups if groups is None else groups
        for number, (outer, own) in enumerate(zip(groups, inner.param_groups, strict=True)):
            beside, places = self._per_parameter.of(inner, number, outer), self._places[number]
            outer.update(
                item for item in own.items() if item[0] not in (*beside, "params", "fused")
            )
            for key in (key for key in beside if key in own):
                outer[key] = with_items(outer[key], dict(zip(places, own[key], strict=False)))
        self.keep_replaced_state()

    def own_items(self) -> dict[Item, tuple[Any]]:
        """Return the items of per-parameter sequences that only this rank keeps up to date."""
        if is_stock(type(self.optimizer)):
            return {}
        found: dict[Item, tuple[Any]] = {}
        groups = zip(
            self._parameters.param_groups, self._parameters.membership, self._slots, strict=False
        )
        for number, (group, members, slots) in enumerate(groups):
            own = {slot.index for slot in slots} - self._parameters.ignored
            places = [place for place, index in enumerate(members) if index in own]
            for key in self._per_parameter.known(number, group):
                found |= {Item(number, key, place): (group[key][place],) for place in places}
        return found

    def begin_step(self, numbers: Collection[int], kwargs: Mapping[str, Any]) -> list[list[int]]:
        """Prepare a step over these buckets, and return those of each call, in forward order."""
        inner = self.follow_outer()
        if self._bnb_settings:
            self._bnb_settings.follow(self._parameters.param_groups, self._arranged)
        if not self.is_offloaded:
            start_missing_state(inner)
        hooks = (torch_private.optimizer_hooks(inner, kind) for kind in ("step_pre", "step_post"))
        self._by_buckets = self._is_pipelined and not kwargs and not any(hooks)
        # Adam's fused kernel applies a factor on its way, which saves a pass over the gradients.
        self.can_scale = (
            self._by_buckets
            and type(inner) in (optim.Adam, optim.AdamW)
            and all(group["fused"] for group in inner.param_groups if group["params"])
            and self._parameters.real_dtype == torch.float32
        )
        order = sorted(numbers)
        if not self._by_buckets:
            return [order]
        # Ranks must start the same gathers together, whichever of their own parameters they step.
        own = [number for number in order if self._parameters.buckets[number].is_ignored]
        order = self._parameters.sharded_among(order)
        shares = _CPU_CALLS if self._parameters.device == CPU else _GPU_CALLS
        is_gathered = self._parameters.options.stage != 3
        ends = {math.ceil(share * len(order)) for share in (shares if is_gathered else (1,))}
        batches = [order[start:stop] for start, stop in pairwise(sorted({0, *ends}))]
        return [*batches, own] if own else batches

    @contextmanager
    def unsharded_neighbours(self) -> Iterator[None]:
        """Unshard all parameters around a step, if the class reads those it does not update."""
        if not (self._with_neighbours and any(map(is_sharded, self._parameters.params))):
            yield
            return
        with full_parameters(self._parameters.params):
            yield
        self.follow_outer()  # the aliases let go

    @contextmanager
    def calls(self, count: int) -> Iterator[None]:
        """Surround that many calls to `step`, so that the class counts them as one."""
        if self._by_buckets or count < 2:
            yield
            return
        self._rewind = Rewind(self.optimizer, self._parameters.state)
        try:
            yield
        finally:
            self._rewind.finish()
            self._rewind = None
            self.update_outer()

    def step(
        self,
        numbers: list[int],
        kwargs: Mapping[str, Any],
        scale: float | Tensor,
        found_inf: Tensor | None,
    ) -> None:
        """Update these buckets' pieces from their `.grad`, which is then cleared."""
        inner, groups = self.optimizer, self.optimizer.param_groups
        buckets = [self._parameters.buckets[number] for number in numbers]
        if self.is_offloaded:
            start_missing_state(inner, {id(piece) for each in buckets for piece in each.pieces})
        owned: dict[int, list[Tensor]] = {}
        if self._by_buckets:
            for number, pieces in (item for n in numbers for item in self._by_bucket[n].items()):
                owned.setdefault(number, []).extend(pieces)
            inner.param_groups = [{**groups[n], "params": pieces} for n, pieces in owned.items()]
        if type(inner) is optim.SGD or self._parameters.ignored:
            for group in inner.param_groups:
                if group.get("fused") and not _can_be_fused_now(inner, group):
                    group["fused"] = None
        if isinstance(scale, Tensor):
            vars(inner)["grad_scale"] = scale.reciprocal()
        elif scale != 1:
            inverse = torch.full((), 1 / scale, dtype=torch.float32, device=buckets[0].device)
            vars(inner)["grad_scale"] = inverse
        moves = type(inner) not in STOCK_ELEMENTWISE
        homes = {p: p.data for bucket in buckets for p in bucket.pieces} if moves else {}
        try:
            if found_inf is not None and all(group["fused"] for group in inner.param_groups):
                vars(inner)["found_inf"] = found_inf
            elif found_inf:  # no kernel can skip, so the host must wait for the flag
                return
            if self.can_scale and found_inf is None and self._step_adam_directly(owned):
                pass
            elif self._by_buckets:
                torch_private.step_without_hooks(inner)
            elif self._rewind is None:
                self._call_step(kwargs)
                self.update_outer()
            else:
                earlier = set(self.used_keys)
                self.used_keys.clear()
                self._call_step(kwargs)
                self.keep_replaced_state()
                self._rewind.after_call(self.used_keys)
                self.used_keys |= earlier
        finally:
            vars(inner).pop("grad_scale", None)
            vars(inner).pop("found_inf", None)
            if self._by_buckets:
                inner.param_groups = groups
            for piece in (piece for bucket in buckets for piece in bucket.pieces):
                piece.grad = None
            for piece, home in homes.items():
                if piece.data_ptr() != home.data_ptr():
                    self._bring_home(piece, home)

    def _step_adam_directly(self, owned: Collection[int]) -> bool:
        """Launch the fused kernel for these groups, if every piece has a gradient and state.

        With many small pieces, the class's own `step` takes longer to list them than they take.
        """
        inner = self.optimizer
        if vars(inner)["state"] is not self._state or self._parameters.ignored:
            return False
        found = []
        for number, group in zip(owned, inner.param_groups, strict=True):
            entries = self._state.entries(group["params"])
            is_plain = not any(map(torch.is_tensor, (group["lr"], *group["betas"])))
            has_grads = not any(map(is_, map(_GRAD, group["params"]), repeat(None)))
            if not (is_plain and has_grads and self._has_fused_kernel[number] and all(entries)):
                return False
            found.append(entries)
        for group, entries in zip(inner.param_groups, found, strict=True):
            torch_private.step_fused_adam(inner, group, entries)
        return True

    def _call_step(self, kwargs: Mapping[str, Any]) -> None:
        """Call the class's `step`, and refuse collectives, which a trial may not have seen."""
        inner = self.optimizer
        is_guarded = self._is_shared and not is_stock(type(inner))
        with refusing_collectives(inner) if is_guarded else nullcontext():
            type(inner).step(inner, **kwargs)

    def _bring_home(self, piece: Tensor, home: Tensor) -> None:
        """Copy a piece back after the class has assigned to `.data`, and unshare its state."""
        for key, value in (entry := self.optimizer.state.get(piece) or {}).items():
            if isinstance(value, Tensor) and torch_private.is_alias(value, home):
                entry[key] = value.clone()
        piece.data = home.copy_(piece.data)

    def load(
        self, groups: ParamGroups, entries: Mapping[int, dict[str, Any]], extra: Mapping[str, Any]
    ) -> None:
        """Replace the state by what the class's own loader, which casts and migrates, makes."""
        inner = self.follow_outer(groups)
        numbered = [
            {**own, "params": [members[place] for place in places]}
            for own, members, places in zip(
                inner.param_groups, self._parameters.membership, self._places, strict=True
            )
        ]
        own = {
            slot.index: entries[slot.index] for slot, _ in self.pieces() if slot.index in entries
        }
        self.used_keys.clear()
        inner.state = defaultdict(dict)
        inner.load_state_dict({**extra, "state": own, "param_groups": numbered})
        self.update_outer(groups)

    def extra_state(self) -> dict[str, Any]:
        """Return what a class with a `state_dict` of its own adds to torch's format."""
        if type(self.optimizer).state_dict is Optimizer.state_dict:
            return {}
        saved = self.follow_outer().state_dict()
        return {key: saved[key] for key in saved.keys() - {"state", "param_groups"}}


def _can_be_fused_now(optimizer: Optimizer, group: Mapping[str, Any]) -> bool:
    """Tell whether the fused kernel takes this step's gradients and state.

    None takes sparse ones.
    """
    stepped = [piece for piece in group["params"] if piece.grad is not None]
    if type(optimizer) is optim.SGD and group["momentum"]:
        # SGD's starts all of a group's momentum at once or none, and on a skipped step leaves it
        # uninitialised.
        entries = (optimizer.state.get(piece, {}) for piece in stepped)
        if any(entry.get("momentum_buffer") is None for entry in entries):
            return False
    return not any(piece.grad.is_sparse for piece in stepped)


def may_choose_fused(group: Mapping[str, Any]) -> bool:
    """Whether the user left the kernel open, and the fused one takes these hyperparameters."""
    rate = group["lr"]
    return (
        group.get("fused") is group.get("foreach") is None
        and not any(isinstance(beta, Tensor) for beta in group.get("betas", ()))
        and not (isinstance(rate, Tensor) and not rate.is_cpu and rate.dtype != torch.float32)
    )


def start_missing_state(optimizer: Optimizer, only: Collection[int] | None = None) -> None:
    """Make Adagrad's state, which older versions make only in the constructor.

    `only` holds the ids of the tensors to make it for.
    """
    if type(optimizer) is not optim.Adagrad:
        return
    for group in optimizer.param_groups:
        listed = (weight for weight in group["params"] if only is None or id(weight) in only)
        if new := [weight for weight in listed if not optimizer.state.get(weight)]:
            start = optimizer.defaults["initial_accumulator_value"]
            fresh = optim.Adagrad(new, initial_accumulator_value=start, fused=group.get("fused"))
            optimizer.state.update(fresh.state)


def _convert(entry: dict[str, Any], old: Tensor, new: Tensor) -> None:
    """Convert a piece's state to the dtype and device that `model.to(...)` has given the piece."""
    for key, value in entry.items():
        if isinstance(value, Tensor):
            follows = key != "step" and value.dtype == old.dtype
            entry[key] = value.to(new.device, new.dtype if follows else value.dtype)
