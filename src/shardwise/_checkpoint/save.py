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
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from shardwise._comm.group import GroupOrMesh
from shardwise._comm.store_barrier import Ranks
from shardwise._utils.dtensors import is_dtensor, layout_of

from . import background, chunks, interrupts, objects
from .chunks import Blob, Item, KeyPath
from .files import CheckpointError, Location, locate
from .folder import Draft, Savers
from .models import Models, ModelState
from .optimizers import (
    Optimizers,
    OptimizerState,
    Range,
    begin,
    named_optimizers,
    sharding_groups,
    stages_among,
)
from .reader import OWN_MANIFEST
from .stages import Manifest, Stages, merged

_STATE_BYTES_AN_ELEMENT = 8  # assumes Adam; used only to choose the size of boxes


class _Contents:
    """Everything that this rank could write, before the writing is divided among the ranks.

    `pieces` holds the items of this rank's pieces of sharded tensors. `replicas` holds the items of
    unsharded values, which are usually the same on every rank; `fingerprints` lets the ranks find
    those that are not. Tensor items are views of the live state, not copies.
    """

    def __init__(
        self,
        models: ModelState,
        optimizers: Mapping[str, torch.optim.Optimizer],
        extra: Mapping[str, Any] | None,
        exclude_frozen: bool,
        ranks: Ranks,
        stages: Stages,
        device: torch.device | None,
    ) -> None:
        extra, self.positions = objects.checked_extra(extra), stages.positions(models)
        states = self._states = {
            name: OptimizerState(each, models) for name, each in optimizers.items()
        }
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
        self.box_bytes = chunks.box_bytes_for(total // len(stages.peers))
        groups = sharding_groups(optimizers.values(), weights)
        self._spans_groups = any(each.size < ranks.size for each in groups)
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
        # Those of the keys that are local tensors of DTensors, which all their replicas hold.
        self.local_tensors: dict[object, tuple[str, Range]] = {}
        self._add_model(models, exclude_frozen)
        for name, state in states.items():
            path = ("optimizer",) if list(states) == ["0"] else ("optimizer", name)
            self.manifest["optimizers"][name] = {"path": list(path), **state.describe()}
            for suffix, value in state.replicated(len(stages.leaders) > 1).items():
                is_own = suffix[0] == "state" and suffix[1] in self.own_names
                self._add((*path, *suffix), value, sampled=not is_own)
            for held, own in state.own_items(path, self.box_bytes).items():
                self.pieces[name, held] = own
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
                held = (name, start, start + len(flat), ())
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
            held: chunks.fingerprint(own, sampled=True)
            if self._spans_groups or held in self.local_tensors.values()
            else b""
            for held, own in self.pieces.items()
        }

    def groups_for_stock_dcp(self, manifest: Manifest) -> list[Item]:
        found = []
        for name, state in self._states.items():
            described = manifest["optimizers"][name]
            found += state.groups_for_stock_dcp(tuple(described["path"]), described)
        return found

    def _add(self, path: KeyPath, value: Any, *, sampled: bool) -> None:
        if is_dtensor(value):
            # DTensors with the same replicas go under the first one's name, since all ranks gather
            # one another's keys.
            kind = path[0], value.device_mesh, *(each.is_replicate() for each in value.placements)
            name = ".".join(path[1:]), 0, 0, layout_of(value).coordinates
            held = self.local_tensors.setdefault(kind, (f"local {path[0]}", name))
            self.pieces.setdefault(held, []).extend(chunks.items_of(path, value, self.box_bytes))
            return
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
            if mark != expected and held[0].startswith("local "):
                raise CheckpointError(
                    f"Ranks {holder} and {rank} hold different values for {held[1][0]!r}, or for "
                    "another DTensor on its mesh, where they are to be replicas. Give each group "
                    "of ranks that has a model of its own a path and a process_group of its own."
                )
            if mark != expected:
                raise CheckpointError(
                    f"Ranks {holder} and {rank} are in different process groups, and hold "
                    f"different values for {held[1][0]!r}. One checkpoint cannot take both. Give "
                    "each group, such as each stage of a pipeline, a path of its own, and leave "
                    "process_group out; or give the stages' parameters the whole model's names."
                )


class _Told(NamedTuple):
    """What the leader of a stage tells all ranks."""

    outline: list[str]
    progress: list[str]
    fingerprints: dict[KeyPath, bytes]
    manifest: Manifest
    positions: dict[str, int]


def _require_same(rank: int, own: list[str], leader: int, first: list[str]) -> None:
    for ours, theirs in zip_longest(own, first, fillvalue="nothing"):
        if ours != theirs:
            raise CheckpointError(
                f"All ranks must save the same things, but rank {rank} has {ours} where rank "
                f"{leader} has {theirs}."
            )


def _divide(
    ranks: Ranks, stages: Stages, contents: _Contents, outline: list[str], progress: list[str]
) -> tuple[list[Item], Manifest]:
    """Check that the ranks agree, and return this rank's items to write, and the manifest.

    A replica that is equal on all ranks is written once, with the work spread over the ranks. Where
    it differs, rank 0 writes its value under the usual key, and each rank that differs from rank 0
    writes its own under `ranks.<rank>`. In a pipeline, the leader of the first stage that has the
    replica stands for rank 0. Collective.
    """
    leader = stages.leader
    told = stages.from_leaders(
        _Told(outline, progress, contents.fingerprints, contents.manifest, contents.positions)
    )
    # Each replica's first holder, and the fingerprint that it has there.
    first = {p: (r, mark) for r in reversed(told) for p, mark in told[r].fingerprints.items()}
    own = [p for p, mark in contents.fingerprints.items() if p not in first or first[p][1] != mark]
    manifests = {rank: each.manifest for rank, each in told.items()}
    positions = {name: place for each in told.values() for name, place in each.positions.items()}
    with ranks.together():
        # The path and async_save come first, and are the same in all stages.
        _require_same(ranks.rank, outline[:2], 0, told[0].outline[:2])
        _require_same(ranks.rank, outline, leader, told[leader].outline)
        manifest = merged(manifests, positions)
        drifted = [path[1] for path in own if path in contents.parameter_paths]
        interrupts.require_same_progress(
            ranks.rank, progress, leader, told[leader].progress, drifted
        )
        interrupts.require_same_progress(ranks.rank, progress[:1], 0, told[0].progress[:1], ())
        own_manifest = merged({**manifests, leader: contents.manifest}, positions)
    lacking = [path for path in told[leader].fingerprints if path not in contents.fingerprints]
    everyone = ranks.gather((own + lacking, contents.mark_pieces()))
    _require_replicas([marks for _, marks in everyone])

    uneven = {path for paths, _ in everyone for path in paths}
    of_stage = [path for path in told[leader].fingerprints if first[path][0] == leader]
    equal = [item for p in of_stage if p not in uneven for item in contents.replicas[p]]
    mine = chunks.share_of(equal, stages.peers.index(ranks.rank), len(stages.peers))
    if ranks.rank == leader:
        mine += (item for p in of_stage if p in uneven for item in contents.replicas[p])
    for path in own:
        under_rank = ("ranks", str(ranks.rank), *path)
        mine += (item._replace(path=under_rank) for item in contents.replicas[path])
    absent = [list(path) for path in lacking if path[0] in ("model", "optimizer")]
    if absent or own_manifest != manifest:
        described = objects.encode({**own_manifest, "absent": absent}, "the manifest")
        mine.append(Blob(("ranks", str(ranks.rank), *OWN_MANIFEST), described))
    for held, items in contents.pieces.items():
        holders = [rank for rank, (_, marks) in enumerate(everyone) if held in marks]
        # Where shards are replicated, the first rank that holds a piece writes it. The replicas of
        # a DTensor share the work.
        writers = holders if held in contents.local_tensors.values() else holders[:1]
        mine += (x for n, x in enumerate(items) if writers[n % len(writers)] == ranks.rank)
    if ranks.rank == 0:
        mine += contents.groups_for_stock_dcp(manifest)
    return mine, manifest


def _savers(ranks: Ranks) -> Savers | None:
    """Return the ranks that make this save, or None if all ranks of the job do."""
    if ranks.process_group is None or ranks.size == dist.get_world_size():
        return None
    return Savers(ranks=ranks.global_ranks, of=dist.get_world_size())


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
        process_group: By default the sharded optimizer's with its meshes and its pipeline, or
            else the default group.
        timeout: Seconds to wait for the other ranks to call this too. By default, the process
            group's timeout.

    Returns:
        With `async_save`, a future whose `result()` waits for the commit or raises its failure.

    Raises:
        CheckpointError: On every rank, if any rank could not do its part.
    """
    optimizers = named_optimizers(optimizer)
    ranks, device = begin("save_checkpoint", path, model, optimizers, process_group, timeout)
    with ranks.together():
        background.finish()
        folder = locate(path)
        interrupts.require_fully_updated(model, optimizers)
        progress = interrupts.progress_of(optimizers)
        models = ModelState(model)
    stages = stages_among(ranks, model, optimizers, models.parameter_names())
    with ranks.together():
        contents = _Contents(models, optimizers, extra, exclude_frozen, ranks, stages, device)
    outline = _outline(contents, folder, async_save)
    mine, described = _divide(ranks, stages, contents, outline, progress)
    manifest = {
        **described,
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
