"""One checkpoint for ranks that hold different parts of a model, as a pipeline's stages do.

Ranks that hold the same part make up a *stage*, and its first rank speaks for it. The checkpoint is
that of the whole model, and does not show how that was divided. Most jobs have only one stage.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from shardwise._comm.store_barrier import Ranks
from shardwise._comm.sync import fingerprint
from shardwise._params.pipeline import Stage

from .files import CheckpointError
from .models import ModelState

_T = TypeVar("_T")
Manifest = dict[str, Any]


class Stages:
    """The stages among the ranks of a save or load. Building this is collective."""

    def __init__(
        self, ranks: Ranks, own: Sequence[Stage], names: Collection[str], first: int | None
    ) -> None:
        """Group the ranks by their stages of torch's pipeline, or else by their models' `names`.

        `first` is the lowest global rank that shards this rank's parameters with it, if any does.
        Ranks that shard together must hold the same, so only that rank's names count.
        """
        self._ranks, self._own = ranks, own
        indices = tuple(stage.number for stage in self._own)
        everyone = ranks.gather((indices, fingerprint(sorted(names)), first))
        place = {rank: number for number, rank in enumerate(ranks.global_ranks)}
        keys = [
            theirs or (everyone[place[lowest]][1] if lowest in place else None)
            for theirs, _, lowest in everyone
        ]
        leaders: dict[object, int] = {}
        self.leader_of = [leaders.setdefault(key, rank) for rank, key in enumerate(keys)]
        self.leaders, self.leader = list(leaders.values()), self.leader_of[ranks.rank]
        # The ranks of this rank's stage.
        self.peers = [rank for rank, each in enumerate(self.leader_of) if each == self.leader]

    def from_leaders(self, value: _T) -> dict[int, _T]:
        """Return each leader's value, by its rank. Collective."""
        if len(self.leaders) == 1:
            return {0: self._ranks.broadcast(value)}
        everyone: list[Any] = self._ranks.gather(value if self._ranks.rank == self.leader else None)
        return {leader: everyone[leader] for leader in self.leaders}

    def names_elsewhere(self, names: Collection[str]) -> set[str]:
        """Return the names that the other stages give. Collective."""
        if len(self.leaders) == 1:
            return set()
        others = self.from_leaders(list(names))
        return {name for leader in others if leader != self.leader for name in others[leader]}

    def positions(self, models: ModelState) -> dict[str, int]:
        """Return the index of the stage that runs each entry, since one rank may have several."""
        held = {
            id(tensor): stage.number
            for stage in self._own
            if (module := stage.module()) is not None
            for tensor in (*module.parameters(), *module.buffers())
        }
        last, found = self._own[0].number if self._own else 0, {}
        for name, value in models.entries.items():
            last = found[name] = held.get(id(value), last)
        return found


def merged(manifests: Mapping[int, Manifest], positions: Mapping[str, int]) -> Manifest:
    """Return the whole model's manifest, from the stages' by leader. Raises on a collision."""
    first, *others = manifests.values()
    if not others:
        return first
    _require_distinct(manifests)

    def in_order(pairs: Sequence[tuple[str, _T]]) -> list[tuple[str, _T]]:
        return sorted(pairs, key=lambda pair: positions.get(pair[0], 0))

    everyone = [first, *others]
    optimizers = {}
    for name, described in first["optimizers"].items():
        by_group = zip(*(each["optimizers"][name]["groups"] for each in everyone), strict=True)
        named = ([(m["name"], m) for group in groups for m in group] for groups in by_group)
        groups = [[member for _, member in in_order(pairs)] for pairs in named]
        optimizers[name] = {**described, "groups": groups}
    return {
        "modules": list(dict.fromkeys(name for each in everyone for name in each["modules"])),
        "model": dict(in_order([pair for each in everyone for pair in each["model"].items()])),
        "aliases": {k: v for each in everyone for k, v in each["aliases"].items()},
        "excluded": [name for each in everyone for name in each["excluded"]],
        "optimizers": optimizers,
    }


def _require_distinct(manifests: Mapping[int, Manifest]) -> None:
    holders: dict[str, int] = {}
    outlines = {}
    for rank, manifest in manifests.items():
        optimizers = manifest["optimizers"]
        outlines[rank] = {
            name: f"{each['classes'][0]} with {len(each['groups'])} groups"
            for name, each in optimizers.items()
        }
        if outlines[rank] != outlines[0]:
            raise CheckpointError(
                f"Ranks 0 and {rank} hold different stages of one model, and have the optimizers "
                f"{outlines[0]} and {outlines[rank]}. Give every stage the same optimizers and "
                "groups, some of which may be empty; or give each stage a path of its own."
            )
        names = [name for name, entry in manifest["model"].items() if entry["parameter"]]
        names += (m["name"] for each in optimizers.values() for g in each["groups"] for m in g)
        for name in names:
            if holders.setdefault(name, rank) != rank:
                raise CheckpointError(
                    f"Ranks {holders[name]} and {rank} hold different stages of one model, and "
                    f"both have a parameter {name!r}. Pass a model whose stages keep the whole "
                    "model's names, as an nn.ModuleDict of layers does, or model={name: layer}; or "
                    "give each stage a path of its own."
                )
