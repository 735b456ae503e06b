"""Reading the full optimizer state in plain torch format, on all ranks together or on one."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.group import Group, OutOfStepError, named
from shardwise._comm.replicated import broadcast_bytes
from shardwise._comm.router import Router
from shardwise._comm.sync import fingerprint, gather_objects
from shardwise._optim.changes import describe
from shardwise._optim.inner import InnerOptimizer
from shardwise._optim.pieces import (
    ALL,
    MASTER_KEY,
    Entries,
    Pieces,
    Region,
    assemble,
    copy_to_host,
    outline_pieces,
)
from shardwise._optim.sequences import Item, with_items
from shardwise._optim.state import ShardedState
from shardwise._optim.supported import FUSED_ON
from shardwise._params.distribution import Distribution
from shardwise._params.parameters import Parameters
from shardwise._unshard.server import Request
from shardwise._unshard.source import ReadError
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU, on_device
from shardwise._utils.subclasses import Outline, is_bulk, plain_parts

# Assumes Adam. The estimate only sets how long a reader waits for the other ranks to join it.
_STATE_BYTES_AN_ELEMENT = 8


class FullState:
    """Assembles the unsharded optimizer state from the ranks' pieces.

    If all ranks ask at the same time, they gather the state collectively. Otherwise a rank makes a
    remote read of the other ranks' pieces. `ShardSource.all_ranks_read` is true on all ranks or on
    none, so no rank enters the gather alone.

    The full tensors are CPU copies, except that in a group of one rank `plain` returns the live
    tensors, as torch does.
    """

    def __init__(
        self,
        state: ShardedState,
        parameters: Parameters,
        inner: InnerOptimizer,
        group: Group,
        router: Router,
    ) -> None:
        self._state, self._parameters, self._inner = state, parameters, inner
        self._group, self._router = group, router

    def _own(self, index: int = ALL) -> Pieces:
        """Return this rank's pieces of one parameter's state or of all, except ignored ones.

        With ALL, the non-parameter state that this rank updates is included.
        """
        pieces = (
            (self._parameters.index(p), *piece) for p, piece in self._state.local(index).items()
        )
        found = (piece for piece in pieces if piece[0] not in self._parameters.ignored)
        if index == ALL:
            return [*found, *self._state.used_shared()]
        return [piece for piece in found if piece[0] == index]

    def _of_ignored(self) -> Entries:
        """Return CPU copies of the state of ignored parameters, which each rank has for itself."""
        parameters = self._parameters
        full: Entries = {}
        local = self._state.local() if parameters.ignored else {}
        pieces = ((parameters.index(param), *piece) for param, piece in local.items())
        _copy_into(full, [piece for piece in pieces if piece[0] in parameters.ignored])
        return full

    def require_fully_updated(self) -> None:
        """Raise if a step or load has left the state partly updated, and there are several ranks.

        On one rank such state can still be read, as a plain optimizer's can.
        """
        if self._group.size > 1:
            self._state.require_fully_updated()

    def consolidate(self, recipient: int | None) -> None:
        """Gather the full state on `recipient`, or on all ranks, for `plain` to use. Collective."""
        state = self._state
        state.consolidated = None  # free the old copy before gathering the new
        state.consolidated = self._gather(recipient) if self._group.size > 1 else {}
        state.is_touched = False

    @torch.no_grad()
    def read(self, index: int = ALL, with_masters: bool = True, is_wanted: bool = True) -> Entries:
        """Return the full state of one parameter or of all, by a gather or by a remote read.

        A rank by which it is not wanted only takes part in a gather, if all ranks come for one.
        """
        self.require_fully_updated()
        parameters, source = self._parameters, self._state.source
        if index in parameters.ignored:
            return self._of_ignored()
        params = parameters.params if index == ALL else [parameters.params[index]]
        nbytes = _STATE_BYTES_AN_ELEMENT * sum(param.numel() for param in params)
        read = index, self._state.changes.checksum
        with on_device(parameters.device):
            if self._group.size == 1 or source.all_ranks_read(read, nbytes):
                with named("Reading the optimizer's state"):
                    return self._gather(None, index, is_wanted) or {}
            if not is_wanted:
                return {}
            self._state.prepare_read(index)
            full = self._read_remotely(index, is_outline=False)
            return self._with_current_masters(full) if with_masters else full

    def outline(self, index: int) -> Entries:
        """Return the full shapes and the scalars of one parameter's state, or of all."""
        state, group = self._state, self._group
        if not state.exists:
            return {}
        self.require_fully_updated()
        is_known = state.changes.loaded is not None and state.source.allows_remote_reads
        read = "outline", state.changes.checksum
        is_local = index != ALL or is_known or group.size == 1
        if is_local or not state.source.all_ranks_read(read, 0):
            return self._read_remotely(index, is_outline=True)
        own = outline_pieces(state.served(ALL)) if 0 in self._router.holders else []
        with named("Reading the optimizer's state"):
            # A parameter's first piece stands for all.
            everyone = gather_objects(group, copy_to_host([p for p in own if not p[1].start]))
        return {number: entry for theirs in everyone for number, _, entry in theirs}

    def _gather(
        self, recipient: int | None, index: int = ALL, is_wanted: bool = True
    ) -> Entries | None:
        """Gather the state into full CPU tensors on `recipient`, or on all ranks. Collective.

        The other ranks pass the data through one staging buffer, and return None.
        """
        group, device, own = self._group, self._parameters.device or CPU, self._own(index)
        own = own if 0 in self._router.holders else []  # other shard groups hold only replicas
        pieces = _on_one_device(_bulk_of(own))
        # Half a bucket, so that with the backend's own copy a rank holds at most one.
        staged = max(int(min(self._parameters.bucket_bytes() / 2, 2**26)), 1024)
        full: Entries | None = {} if is_wanted and recipient in (None, group.rank) else None
        for source, theirs in enumerate(gather_objects(group, _outline(own))):
            targets = [] if full is None else _allocate(full, theirs)
            if source == group.rank:
                for target, piece in zip(targets, pieces, strict=False):
                    target.copy_(piece)
            if source != recipient:
                values = (value for _, _, entry in theirs for value in entry.values())
                total = sum(value.nbytes for value in values if isinstance(value, Outline))
                tensors = pieces if source == group.rank else targets
                broadcast_bytes(group, tensors, total, source, device, staged)
        return full and assemble(full)

    def _read_remotely(self, index: int, is_outline: bool) -> Entries:
        """Assemble what the ranks serve or this one has loaded, and replay this rank's edits."""
        state, changes, parameters = self._state, self._state.changes, self._parameters
        indices = sorted(parameters.slots.keys() - parameters.ignored) if index == ALL else [index]
        full: Entries = {}
        if changes.loaded is not None:
            known = ((number, changes.loaded(number, is_outline)) for number in indices)
            full = {number: entry for number, entry in known if entry is not None}
        if not full:
            state.offload.wait()
            request = Request(index, changes.base, is_outline)
            holders = self._router.holders if index == ALL else self._holders(index)
            for rank in holders[:1] if is_outline and index != ALL else holders:
                is_own = rank == self._group.rank
                theirs = state.answer(request) if is_own else state.source.read_from(rank, request)
                if is_outline:
                    full |= {number: copy_to_host(entry) for number, _, entry in theirs}
                else:
                    _copy_into(full, theirs)
            assemble(full)
        for number in changes.edits.keys() & indices:
            changes.replay(number, full.setdefault(number, {}), is_outline)
        return full

    def _with_current_masters(self, full: Entries) -> Entries:
        """Give each entry the master that the next step would find, as a gather does."""
        parameters = self._parameters
        for number in sorted(full.keys() - {ALL}):
            entry, master = full[number], full[number].pop(MASTER_KEY, None)
            bucket = parameters.bucket(number) if number in parameters.slots else None
            if bucket is None or bucket.master is None:
                continue
            if parameters.slots[number].distribution is not None:  # no rank has all of the weight
                full[number] = self._state.with_master(entry, master)
            else:
                # Where a master does not round to its weight, the script has written the weight
                # since the last step. The weight then wins, as it would in a step.
                weight = parameters.params[number].detach().to(CPU)
                master = (weight if master is None else master).to(bucket.update_dtype)
                is_rounded = master.to(bucket.wire_dtype) == weight
                master = torch.where(is_rounded, master, weight.to(master.dtype))
                full[number] = self._state.with_master(entry, master)
        return {number: entry for number, entry in full.items() if entry}

    def require_same_changes(self) -> None:
        """Raise unless the ranks' different changes have led to the same state. Collective.

        They have if one rank has tried something out, and put the state back. Masters do not count:
        they follow the weights, and a trial may have rounded them.
        """
        changes, group, parameters = self._state.changes, self._group, self._parameters
        is_loaded = changes.loaded is not None or changes.base != 0
        everyone = gather_objects(group, (is_loaded, list(changes.edits)))
        if any(has_loaded for has_loaded, _ in everyone):
            indices = sorted(parameters.slots.keys() - parameters.ignored)
        else:
            indices = sorted({index for _, edited in everyone for index in edited})
        for index in indices:
            try:
                entry = self._read_remotely(index, is_outline=False).get(index, {})
                entry.pop(MASTER_KEY, None)
                own = fingerprint(describe(entry))
            except ReadError:  # only some ranks have made a large load
                own = -1 - group.rank
            if len(set(sums := gather_objects(group, own))) > 1:
                rank = next(rank for rank, theirs in enumerate(sums) if theirs != sums[0])
                raise OutOfStepError(
                    f"Ranks 0 and {rank} have given {parameters.label(index)} different optimizer "
                    "state. Each rank keeps only its piece, so every rank must make the same calls "
                    "to load_state_dict and set_full_*, and the same edits to optimizer.state."
                )

    def _holders(self, index: int) -> list[int]:
        """Return the ranks from which to read the pieces of one parameter."""
        if index not in self._parameters.slots:
            return []
        if (found := self._parameters.slots[index].distribution) is not None:
            return self._holders_of_dtensor(index, found)
        layout = self._parameters.bucket(index).layout
        return [
            rank
            for rank in self._router.holders
            if any(piece.index == index for piece in layout.pieces(self._router.positions[rank]))
        ]

    def _holders_of_dtensor(self, index: int, distribution: Distribution) -> list[int]:
        """Return all ranks, since other local tensors may be cut otherwise; a sure holder first."""
        layout, ranks = self._parameters.bucket(index).layout, distribution.replicas.ranks
        pieces = ((rank, layout.pieces(position)) for position, rank in enumerate(ranks))
        first = next(rank for rank, held in pieces if any(each.index == index for each in held))
        return [first, *(rank for rank in self._router.holders if rank != first)]

    def _is_consolidated(self) -> bool:
        """Return whether this rank has a consolidated copy that is still up to date.

        Only this rank's pieces can be compared with the copy. Other ranks' pieces are taken to be
        unchanged unless the script has accessed the state on this rank (`is_touched`).
        """
        state = self._state
        if state.consolidated is None or state.is_touched:
            return False
        return all(
            key in (merged := state.consolidated.get(index, {}))
            and _is_part(value, merged, key, at)
            for index, at, entry in self._own()
            for key, value in entry.items()
        )

    def join_gather(self) -> None:
        """Take part in the gather of other ranks' `plain`, if they come for one."""
        if self._group.size > 1 and self._state.exists:
            self.read(is_wanted=False)

    def plain(self) -> dict[str, Any]:
        """Return the state dict that the plain optimizer would have, plus any master weights."""
        parameters, state = self._parameters, self._state
        parameters.refresh()
        if self._group.size == 1:
            entries = {index: entry for index, _, entry in self._own()}
        elif self._is_consolidated() or not state.exists:
            entries = state.consolidated or {}
        else:
            entries = self.read()
        entries = entries | self._of_ignored()
        numbered: dict[Any, Any] = {}
        groups, count = [], 0
        for group, members in zip(parameters.param_groups, parameters.membership, strict=True):
            numbers = list(range(count, count + len(members)))
            count += len(members)
            groups.append({**{k: v for k, v in group.items() if k != "params"}, "params": numbers})
            for number, index in zip(numbers, members, strict=True):
                if index in entries:
                    numbered[number] = self._as_plain(entries[index], group)
        numbered |= state.shared()
        items: dict[tuple[int, str], dict[int, Any]] = {}
        for key, (value,) in entries.get(ALL, {}).items():
            if isinstance(key, Item):
                items.setdefault((key.group, key.key), {})[key.place] = value
            # Loading does not move non-parameter state, so put it on the parameters' device here.
            elif key not in self._inner.used_keys:
                numbered[key] = torch_private.map_tensors(
                    lambda tensor: tensor.to(parameters.device) if tensor.dim() else tensor, value
                )
        for (number, name), values in items.items():
            groups[number][name] = with_items(copy.deepcopy(groups[number][name]), values)
        return {"state": numbered, "param_groups": groups, **state.extra()}

    def _as_plain(self, entry: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of a state entry with `step` where the user's options would keep it.

        The fused kernel that shardwise may choose keeps `step` on the device. Without `fused` or
        `capturable`, the plain optimizer expects it on the CPU.
        """
        is_ours = type(self._inner.optimizer) in FUSED_ON and "step" in entry
        if is_ours and not (group.get("fused") or group.get("capturable")):
            return {**entry, "step": entry["step"].cpu()}
        return dict(entry)


def _bulk_of(pieces: Pieces) -> list[Tensor]:
    """Return the pieces' non-scalar state tensors, with subclasses split into plain tensors."""
    values = (value for _, _, entry in pieces for value in entry.values() if is_bulk(value))
    return [part for value in values for part in plain_parts(value)]


def _on_one_device(tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors on the device that already holds most of their bytes.

    Paged state counts as being on the CPU, and may not fit on a GPU.
    """
    held: Counter[torch.device] = Counter()
    for tensor in tensors:
        held[tensor.device] += tensor.nbytes
    return [tensor.to(max(held, key=held.__getitem__)) for tensor in tensors]


def _outline(pieces: Pieces) -> Pieces:
    """Return the pieces with an `Outline` for each non-scalar tensor, which is sent separately."""

    def outlined(value: Any) -> Any:
        if is_bulk(value):
            return Outline.of(value)
        return torch_private.map_tensors(lambda tensor: tensor.detach().to(CPU, copy=True), value)

    return [(i, at, {key: outlined(v) for key, v in entry.items()}) for i, at, entry in pieces]


def _allocate(full: Entries, outline: Pieces) -> list[Tensor]:
    """Allocate one rank's state in `full`, and return the views that its tensors must fill.

    Other values in `outline`, such as step counts, go straight into `full` unless already there.
    """
    targets = []
    for index, region, entry in outline:
        merged = full.setdefault(index, {})
        for key, value in entry.items():
            if not isinstance(value, Outline):
                merged.setdefault(key, value)
            elif (at := region.of(key)).whole and (value.wrapper or value.shape != at.shape):
                merged[key] = value.empty()
                targets += plain_parts(merged[key])
            else:
                targets.append(at.within(merged, key, value.dtype))
    return targets


def _copy_into(full: Entries, pieces: Pieces) -> None:
    for target, piece in zip(_allocate(full, _outline(pieces)), _bulk_of(pieces), strict=True):
        target.copy_(piece)


def _is_part(value: Any, merged: dict[str, Any], key: str, region: Region) -> bool:
    """Return whether a local state value still equals its region of the full `merged[key]`."""
    if not isinstance(value, Tensor):
        return not isinstance(value, int | float) or value == merged[key]
    part = region.of(key).within(merged, key, value.dtype) if is_bulk(value) else merged[key]
    if not isinstance(part, Tensor) or (part.shape, part.dtype) != (value.shape, value.dtype):
        return False
    pairs = zip(plain_parts(part), (each.to(CPU) for each in plain_parts(value)), strict=True)
    return all(torch.equal(*pair) or torch.allclose(*pair, 0, 0, equal_nan=True) for pair in pairs)
