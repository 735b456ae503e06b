"""Deciding which rank writes what, and running a save.

The invariant is that an index is committed only after every rank has written all of its items. A
save has four phases: the ranks check that they are saving the same things at the same step; rank 0
claims the folder; every rank writes its file; and rank 0 commits. Each rank does its work under
`Ranks.together`, which no rank leaves before all have finished, and which raises on every rank if
one has failed. So no rank begins a phase unless the previous one succeeded everywhere.

`folder.py` explains why the commit is atomic.
"""

import os
from collections.abc import Mapping
from concurrent.futures import Future
from datetime import datetime, timezone
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwise._comm.group import GroupOrMesh
from shardwise._comm.store_barrier import Ranks

from . import background, chunks, interrupts, objects
from .chunks import Blob, Item, KeyPath
from .files import CheckpointError, Location, locate
from .folder import Draft, Savers
from .models import Models, ModelState
from .optimizers import Optimizers, OptimizerState, Range, begin, named_optimizers, sharding_groups
from .reader import OWN_MANIFEST

_STATE_BYTES_AN_ELEMENT = 8  # assumes Adam; used only to choose the size of boxes


class _Contents:
    """Everything that this rank could write, before the writing is divided among the ranks.

    `pieces` holds the items of this rank's pieces of sharded tensors. `replicas` holds the items of
    unsharded values, which are usually the same on every rank; `fingerprints` lets the ranks find
    those that are not. Tensor items are views of the live state, not copies.
    """

    def __init__(
        self,
        model: Models,
        optimizers: Mapping[str, torch.optim.Optimizer],
        extra: Mapping[str, Any] | None,
        exclude_frozen: bool,
        ranks: Ranks,
        device: torch.device | None,
    ) -> None:
        models, extra = ModelState(model), objects.checked_extra(extra)
        states = {name: OptimizerState(each, models) for name, each in optimizers.items()}
        ignored = {param for state in states.values() for param in state.ignored}
        # The names of ignored entries and parameters. Each rank has its own, which may differ from
        # other ranks' in name, shape and value.
        self.own_names = {
            state.names[param] for state in states.values() for param in state.ignored
        }
        for name, value in models.entries.items():
            if value in models.ignored or (models.name_of(value) and value in ignored):
                self.own_names.add(name)
        # All ranks must cut replicas into the same boxes, so the box size depends only on what they
        # must agree on: the parameters that are not ignored.
        shared = (value for name, value in models.entries.items() if name not in self.own_names)
        weights = [value for value in shared if models.name_of(value)]
        total = sum(weight.numel() * weight.element_size() for weight in weights)
        for state in states.values():
            total += _STATE_BYTES_AN_ELEMENT * sum(p.numel() for p in state.names.keys() - ignored)
        self.box_bytes = chunks.box_bytes_for(total // ranks.size)
        groups = sharding_groups(optimizers.values(), weights)
        self._spans_groups = any(each is None or each.size() < ranks.size for each in groups)
        self.replicas: dict[KeyPath, list[Item]] = {}
        self.fingerprints: dict[KeyPath, bytes] = {}
        self.parameter_paths = {("model", models.name_of(weight)) for weight in weights}
        self.manifest: dict[str, Any] = {
            "modules": models.module_names,
            "model": {},
            "aliases": {},
            "excluded": [],
            "optimizers": {},
        }
        # Keyed by the optimizer's name (empty for the model's weights) and the piece's range.
        self.pieces: dict[tuple[str, Range], list[Item]] = {}
        self._add_model(models, exclude_frozen)
        for name, state in states.items():
            path = ("optimizer",) if list(states) == ["0"] else ("optimizer", name)
            self.manifest["optimizers"][name] = {"path": list(path), **state.describe()}
            for suffix, value in state.replicated().items():
                is_own = suffix[0] == "state" and suffix[1] in self.own_names
                self._add((*path, *suffix), value, sampled=not is_own)
            for held, own in state.own_items(path, self.box_bytes).items():
                self.pieces[name, held] = own
            if ranks.rank == 0:
                self.pieces[name, ("", 0, 0)] = state.groups_for_stock_dcp(path)
        self.extra_keys = list(extra)
        for key, value in extra.items():
            self._add_object(("extra", key), value, f"extra[{key!r}]")
        for key, value in objects.random_state(device).items():
            self._add_object(("random", key), value, f"the random state of {key}")

    def _add_model(self, models: ModelState, exclude_frozen: bool) -> None:
        for name, value in models.entries.items():
            is_parameter = isinstance(value, nn.Parameter)
            if exclude_frozen and is_parameter and not value.requires_grad:
                self.manifest["excluded"].append(name)
                continue
            self.manifest["model"][name] = {
                "shape": list(value.shape) if chunks.is_dense(value) else None,
                "dtype": str(value.dtype).removeprefix("torch.")
                if chunks.is_dense(value)
                else None,
                "parameter": is_parameter,
            }
            if chunks.is_dense(value) and models.name_of(value) not in (name, None):
                self.manifest["aliases"][name] = models.name_of(value)
            elif weight := chunks.in_shards(value):
                if weight.is_uninitialised:
                    raise CheckpointError(
                        f"{name!r} was made on the meta device, and never filled."
                    )
                boxes = chunks.boxes_of_weight(weight, self.box_bytes // value.itemsize)
                start, flat = weight.piece
                held = (name, start, start + len(flat))
                self.pieces["", held] = chunks.pieces(("model", name), value.shape, boxes)
            else:
                self._add(
                    ("model", name), value, sampled=is_parameter and name not in self.own_names
                )

    def mark_pieces(self) -> dict[tuple[str, Range], bytes]:
        """Return the keys of this rank's pieces, each with a fingerprint if one is needed.

        Fingerprints are empty unless the save spans more ranks than a group that shards, in which
        case ranks of different groups may hold different values for the same piece.
        """
        return {
            held: chunks.fingerprint(own, sampled=True) if self._spans_groups else b""
            for held, own in self.pieces.items()
        }

    def _add(self, path: KeyPath, value: Any, *, sampled: bool) -> None:
        self.replicas[path] = chunks.items_of(path, value, self.box_bytes)
        self.fingerprints[path] = chunks.fingerprint(self.replicas[path], sampled=sampled)

    def _add_object(self, path: KeyPath, value: Any, where: str) -> None:
        self.replicas[path] = [Blob(path, objects.encode(value, where))]
        self.fingerprints[path] = chunks.fingerprint(self.replicas[path], sampled=False)


def _outline(contents: _Contents, path: Location, async_save: bool) -> list[str]:
    """Return the facts about a save that all ranks must agree on, as phrases for an error."""
    lines = [f"the path {path}", f"async_save={async_save}"]
    manifest, own = contents.manifest, contents.own_names
    for name, entry in manifest["model"].items():
        kind = f" of shape {entry['shape']} in {entry['dtype']}" if entry["parameter"] else ""
        lines += [f"{name!r}{kind}"] if name not in own else []
    for name, described in manifest["optimizers"].items():
        lines.append(f"optimizer {name!r} ({'/'.join(described['classes'])})")
        for group in described["groups"]:
            shared = (member for member in group if member["name"] not in own)
            lines += (f"{member['name']!r} of shape {member['shape']}" for member in shared)
    return lines


def _require_replicas(everyone: list[dict[tuple[str, Range], bytes]]) -> None:
    """Raise if two ranks hold different values for the same piece, which is written only once."""
    first: dict[tuple[str, Range], tuple[int, bytes]] = {}
    for rank, marks in enumerate(everyone):
        for held, mark in marks.items():
            holder, expected = first.setdefault(held, (rank, mark))
            if mark != expected:
                raise CheckpointError(
                    f"Ranks {holder} and {rank} are in different process groups, and hold "
                    f"different values for {held[1][0]!r}. One checkpoint cannot take both. Give "
                    "each group, such as each stage of a pipeline, a path of its own, and leave "
                    "process_group out."
                )


def _divide(
    ranks: Ranks, contents: _Contents, outline: list[str], progress: list[str]
) -> list[Item]:
    """Check that the ranks agree, and return the items that this rank must write. Collective.

    A replica that is equal on all ranks is written once, with the work spread over the ranks. Where
    it differs, rank 0 writes its value under the usual key, and each rank that differs from rank 0
    writes its own under `ranks.<rank>`. A piece is written by the lowest rank that holds it.
    """
    first_outline, first_progress, first_prints, first_manifest = ranks.broadcast(
        (outline, progress, contents.fingerprints, contents.manifest)
    )
    own = [path for path, mark in contents.fingerprints.items() if first_prints.get(path) != mark]
    with ranks.together():
        for ours, theirs in zip_longest(outline, first_outline, fillvalue="nothing"):
            if ours != theirs:
                raise CheckpointError(
                    f"All ranks must save the same things, but rank {ranks.rank} has {ours} where "
                    f"rank 0 has {theirs}."
                )
        drifted = [path[1] for path in own if path in contents.parameter_paths]
        interrupts.require_same_progress(ranks.rank, progress, first_progress, drifted)
    lacking = [path for path in first_prints if path not in contents.fingerprints]
    everyone = ranks.gather((own + lacking, contents.mark_pieces()))
    _require_replicas([marks for _, marks in everyone])

    uneven = {path for paths, _ in everyone for path in paths}
    equal = [item for p in first_prints if p not in uneven for item in contents.replicas[p]]
    mine = chunks.share_of(equal, ranks.rank, ranks.size)
    if ranks.rank == 0:
        mine += (item for p in first_prints if p in uneven for item in contents.replicas[p])
    for path in own:
        under_rank = ("ranks", str(ranks.rank), *path)
        mine += (item._replace(path=under_rank) for item in contents.replicas[path])
    absent = [list(path) for path in lacking if path[0] in ("model", "optimizer")]
    if absent or contents.manifest != first_manifest:
        described = objects.encode({**contents.manifest, "absent": absent}, "the manifest")
        mine.append(Blob(("ranks", str(ranks.rank), *OWN_MANIFEST), described))
    # Where shards are replicated, the first rank that holds a piece writes it.
    earlier = {held for _, ranges in everyone[: ranks.rank] for held in ranges}
    mine += (item for held, own in contents.pieces.items() if held not in earlier for item in own)
    return mine


def _savers(ranks: Ranks) -> Savers | None:
    """Return the ranks that make this save, or None if all ranks of the job do."""
    if ranks.process_group is None or ranks.size == dist.get_world_size():
        return None
    return Savers(ranks=dist.get_process_group_ranks(ranks.process_group), of=dist.get_world_size())


def save_checkpoint(
    path: str | os.PathLike[str],
    *,
    model: Models = None,
    optimizer: Optimizers = None,
    extra: Mapping[str, Any] | None = None,
    async_save: bool = False,
    exclude_frozen: bool = False,
    process_group: GroupOrMesh = None,
    timeout: float | None = None,
) -> Future[None] | None:
    """Save a run to the folder `path`. Every rank must call this.

    Each rank writes its own pieces and nothing is gathered. A checkpoint already at `path` stays
    intact until the new one is complete, whatever happens to the ranks or the disk. State that an
    exception has left partly updated is refused.

    Args:
        path: A folder on a file system that all ranks share, or an fsspec URL as a string.
        model: A module (bare, under DDP or compiled), or a dict of named modules.
        optimizer: One optimizer, sharded or plain, or a list or dict of them.
        extra: Plain data, tensors, and objects that have `state_dict()`, such as schedulers and
            scalers. Each rank's random state is saved without being asked for.
        async_save: Return once the state is copied to the CPU, and write it in a thread.
        exclude_frozen: Leave out parameters that do not require gradients.
        process_group: By default the sharded optimizer's, or else the default group.
        timeout: Seconds to wait for the other ranks to call this too. By default, the process
            group's timeout.

    Returns:
        With `async_save`, a future whose `result()` waits for the commit or raises its failure.

    Raises:
        CheckpointError: On every rank, if any rank could not do its part.
    """
    optimizers = named_optimizers(optimizer)
    ranks, device = begin("save_checkpoint", model, optimizers, process_group, timeout)
    with ranks.together():
        background.finish()
        folder = locate(path)
        interrupts.require_fully_updated(model, optimizers)
        progress = interrupts.progress_of(optimizers)
        contents = _Contents(model, optimizers, extra, exclude_frozen, ranks, device)
    mine = _divide(ranks, contents, _outline(contents, folder, async_save), progress)
    manifest = {
        **contents.manifest,
        "extra": contents.extra_keys,
        "ranks": ranks.size,
        "saved_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "torch": str(torch.__version__),
        "savers": (savers := _savers(ranks)),
    }
    with ranks.together():
        if async_save:
            mine = [chunks.snapshot(item) for item in mine]
        begun = Draft.begin(folder, savers) if ranks.rank == 0 else None
    draft = ranks.broadcast(begun)
    assert draft is not None

    def write_and_commit(ranks: Ranks) -> None:
        try:
            with ranks.together(), draft.explaining_a_takeover():
                draft.write(ranks.rank, mine)
            with ranks.together(), draft.explaining_a_takeover():
                if ranks.rank == 0:
                    draft.commit(ranks.size, manifest)
        except Exception:
            if ranks.rank == 0:
                draft.discard()
            raise

    if async_save:
        return background.start(ranks, draft, write_and_commit)
    write_and_commit(ranks)
    return None
