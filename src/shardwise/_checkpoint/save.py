"""Deciding which rank writes what, and running a save."""

import os
from collections.abc import Mapping
from concurrent.futures import Future
from datetime import datetime, timezone
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from . import background, extras, items, objects
from .api import Models, Optimizers
from .errors import CheckpointError
from .folder import Draft, local_path
from .items import Blob, Item, KeyPath
from .models import ModelState
from .optimizers import OptimizerState, Range, named_optimizers
from .team import BackgroundTeam, Team, placement

_STATE_BYTES_AN_ELEMENT = 8


class _Contents:
    """What this rank could write. `replicas` are values that every rank has, likely the same."""

    def __init__(
        self,
        model: Models,
        optimizers: Mapping[str, torch.optim.Optimizer],
        extra: Mapping[str, Any] | None,
        exclude_frozen: bool,
        ranks: int,
    ) -> None:
        models, extra = ModelState(model), extras.checked(extra)
        states = {name: OptimizerState(each, models) for name, each in optimizers.items()}
        # Ranks must cut replicas alike, so this counts only what they agree on: parameters.
        weights = [value for value in models.entries.values() if models.name_of(value)]
        total = sum(weight.numel() * weight.element_size() for weight in weights)
        for state in states.values():
            total += _STATE_BYTES_AN_ELEMENT * sum(param.numel() for param in state.names)
        self.box_bytes = items.box_bytes_for(total // ranks)
        self.replicas: dict[KeyPath, list[Item]] = {}
        self.fingerprints: dict[KeyPath, bytes] = {}
        self.manifest: dict[str, Any] = {
            "modules": models.module_names,
            "model": {},
            "aliases": {},
            "excluded": [],
            "optimizers": {},
        }
        self._add_model(models, exclude_frozen)
        self.pieces: dict[tuple[str, Range], list[Item]] = {}
        for name, state in states.items():
            path = ("optimizer",) if list(states) == ["0"] else ("optimizer", name)
            self.manifest["optimizers"][name] = {"path": list(path), **state.describe()}
            for suffix, value in state.replicated().items():
                self._add((*path, *suffix), value, sampled=True)
            for held, own in state.own_items(path, self.box_bytes).items():
                self.pieces[name, held] = own
        self.extra_keys = list(extra)
        for key, value in extra.items():
            self._add_object(("extra", key), value, f"extra[{key!r}]")
        for key, value in extras.random_state().items():
            self._add_object(("random", key), value, f"the random state of {key}")

    def _add_model(self, models: ModelState, exclude_frozen: bool) -> None:
        for name, value in models.entries.items():
            is_parameter = isinstance(value, nn.Parameter)
            if exclude_frozen and is_parameter and not value.requires_grad:
                self.manifest["excluded"].append(name)
                continue
            self.manifest["model"][name] = {
                "shape": list(value.shape) if items.is_dense(value) else None,
                "dtype": str(value.dtype).removeprefix("torch.") if items.is_dense(value) else None,
                "parameter": is_parameter,
            }
            if items.is_dense(value) and models.name_of(value) not in (name, None):
                self.manifest["aliases"][name] = models.name_of(value)
            else:
                self._add(("model", name), value, sampled=is_parameter)

    def _add(self, path: KeyPath, value: Any, *, sampled: bool) -> None:
        self.replicas[path] = items.items_of(path, value, self.box_bytes)
        self.fingerprints[path] = items.fingerprint(self.replicas[path], sampled=sampled)

    def _add_object(self, path: KeyPath, value: Any, where: str) -> None:
        self.replicas[path] = [Blob(path, objects.encode(value, where))]
        self.fingerprints[path] = items.fingerprint(self.replicas[path], sampled=False)


def _outline(manifest: Mapping[str, Any], path: Path, async_save: bool) -> list[str]:
    """What all ranks must agree on, a line a fact."""
    lines = [f"the path {path}", f"async_save={async_save}"]
    for name, entry in manifest["model"].items():
        kind = f" of shape {entry['shape']} in {entry['dtype']}" if entry["parameter"] else ""
        lines.append(f"{name!r}{kind}")
    for name, described in manifest["optimizers"].items():
        lines.append(f"optimizer {name!r} ({'/'.join(described['classes'])})")
        for group in described["groups"]:
            lines += (f"{member['name']!r} of shape {member['shape']}" for member in group)
    return lines


def _divide(team: Team, contents: _Contents, outline: list[str]) -> list[Item]:
    """This rank's items: its pieces, its share of the replicas, and whatever it alone has."""
    first_outline, first_prints = team.from_first((outline, contents.fingerprints))
    with team.together():
        for ours, theirs in zip_longest(outline, first_outline, fillvalue="nothing"):
            if ours != theirs:
                raise CheckpointError(
                    f"All ranks must save the same things, but rank {team.rank} has {ours} where "
                    f"rank 0 has {theirs}."
                )
    own = [path for path, mark in contents.fingerprints.items() if first_prints.get(path) != mark]
    lacking = [path for path in first_prints if path not in contents.fingerprints]
    everyone = team.gather((own + lacking, list(contents.pieces)))

    uneven = {path for paths, _ in everyone for path in paths}
    equal = [item for p in first_prints if p not in uneven for item in contents.replicas[p]]
    mine = items.share_of(equal, team.rank, team.size)
    if team.rank == 0:
        mine += (item for p in first_prints if p in uneven for item in contents.replicas[p])
    for path in own:
        under_rank = ("ranks", str(team.rank), *path)
        mine += (item._replace(path=under_rank) for item in contents.replicas[path])
    # Where shards are replicated, the first rank that holds a piece writes it.
    earlier = {held for _, ranges in everyone[: team.rank] for held in ranges}
    mine += (item for held, own in contents.pieces.items() if held not in earlier for item in own)
    return mine


def save(
    path: str | os.PathLike[str],
    model: Models,
    optimizer: Optimizers,
    extra: Mapping[str, Any] | None,
    async_save: bool,
    exclude_frozen: bool,
    process_group: ProcessGroup | None,
    timeout: float | None,
) -> Future[None] | None:
    optimizers = named_optimizers(optimizer)
    team = Team("save_checkpoint", *placement(model, optimizers, process_group), timeout)
    with team.together():
        background.finish()
        folder = local_path(path)
        contents = _Contents(model, optimizers, extra, exclude_frozen, team.size)
    mine = _divide(team, contents, _outline(contents.manifest, folder, async_save))
    manifest = {
        **contents.manifest,
        "extra": contents.extra_keys,
        "ranks": team.size,
        "saved_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "torch": str(torch.__version__),
    }
    with team.together():
        if async_save:
            mine = [items.snapshot(item) for item in mine]
        begun = Draft.begin(folder) if team.rank == 0 else None
    draft = team.from_first(begun)
    assert draft is not None

    if async_save:
        helpers = BackgroundTeam(team, draft.name)
        return background.start(
            folder,
            lambda: helpers.run(
                write=lambda: draft.write(team.rank, mine),
                commit=lambda: draft.commit(team.size, manifest),
                discard=draft.discard,
            ),
        )
    try:
        with team.together():
            draft.write(team.rank, mine)
        with team.together():
            if team.rank == 0:
                draft.commit(team.size, manifest)
    except Exception:
        if team.rank == 0:
            draft.discard()
        raise
    return None
