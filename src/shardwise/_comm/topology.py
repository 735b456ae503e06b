"""How ranks are arranged: hosts, a `sharding_scheme`'s levels, and hybrid sharding's groups."""

import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import reduce
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwise._comm.channel import peer_errors
from shardwise._comm.group import Group, GroupOrMesh
from shardwise._comm.sync import gather_objects
from shardwise._utils.messages import suggestion

Scheme = Sequence[Mapping[str, Any]]
Partition = tuple[tuple[int, ...], ...]
_KEYS = ("scale_factor", "sharding_group", "group_size")
_subgroups: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[Partition, dist.ProcessGroup]]" = (
    weakref.WeakKeyDictionary()
)


@dataclass(frozen=True)
class Level:
    """One level of a scheme, as this rank sees it."""

    scale_factor: float
    # This rank's companions, as global ranks in the order of their shards.
    ranks: tuple[int, ...]
    # Where their process group comes from; None is the optimizer's own.
    origin: Partition | dist.ProcessGroup | None


def read_scheme(scheme: Scheme | None, group: Group) -> tuple[Level, ...]:
    """Parse a `sharding_scheme`, with the checks that one rank can make alone."""
    if scheme is None:
        return (Level(1.0, tuple(group.global_ranks), None),)
    if (
        not isinstance(scheme, Sequence)
        or not scheme
        or not all(isinstance(level, Mapping) for level in scheme)
    ):
        raise TypeError(
            f"sharding_scheme must be a list of dicts with the keys {', '.join(_KEYS)}."
        )
    levels = tuple(
        _read_level(level, f"sharding_scheme[{number}]", group)
        for number, level in enumerate(scheme)
    )
    sizes = [len(level.ranks) for level in levels]
    if math.prod(sizes) != group.size:
        raise ValueError(
            f"sharding_scheme does not fit the shards: its group sizes {sizes} must multiply to "
            f"the {group.size} ranks that share the optimizer."
        )
    return levels


def _read_level(level: Mapping[str, Any], where: str, group: Group) -> Level:
    for key in level:
        if key not in _KEYS:
            raise ValueError(f"{where} has an unknown key {key!r}.{suggestion(str(key), _KEYS)}")
    factor = level.get("scale_factor", 1.0)
    if isinstance(factor, bool) or not isinstance(factor, int | float) or not 0 < factor < math.inf:
        raise ValueError(f"{where}: scale_factor must be a positive number, not {factor!r}.")

    everyone = group.global_ranks
    origin = level.get("sharding_group")
    if origin is None:
        members = tuple(everyone)
    elif isinstance(origin, dist.ProcessGroup):
        members = tuple(dist.get_process_group_ranks(origin))
    else:
        origin = read_partition(origin, f"{where}: sharding_group")
        members = next(ranks for ranks in origin if everyone[group.rank] in ranks)
    if not set(members) <= set(everyone):
        raise ValueError(
            f"{where} does not fit the shards: ranks {list(members)} are not all among the "
            f"ranks {everyone} that share the optimizer."
        )
    if level.get("group_size", len(members)) != len(members):
        raise ValueError(
            f"{where} does not fit the shards: group_size is {level['group_size']!r}, but this "
            f"rank's group {list(members)} has {len(members)}."
        )
    return Level(float(factor), members, origin)


def read_partition(lists: Any, where: str) -> Partition:
    """Parse lists of global ranks, which must hold each rank once."""
    world = dist.get_world_size() if dist.is_initialized() else 1
    try:
        partition = tuple(tuple(int(rank) for rank in ranks) for ranks in lists)
    except (TypeError, ValueError):
        partition = ()
    if sorted(rank for ranks in partition for rank in ranks) != list(range(world)):
        raise ValueError(
            f"{where} must be lists of ranks that hold each of the {world} ranks once, "
            f"not {lists!r}."
        )
    if any(list(ranks) != sorted(ranks) for ranks in partition):
        raise ValueError(f"{where} must list each group's ranks in rising order, not {lists!r}.")
    return partition


def read_shard_groups(given: GroupOrMesh, size: int | None, group: Group) -> Partition | None:
    """Return hybrid sharding's groups, which each hold every shard; or None without replicas."""
    if isinstance(given, DeviceMesh) and given.ndim == 2:
        if size not in (None, given.size(1)):
            raise ValueError(
                f"shard_group_size is {size}, but the mesh shards over {given.size(1)} ranks. "
                "Pass only one of them."
            )
        rows = [sorted(row) for row in given.mesh.tolist()]
    elif size is not None and group.size % size:
        raise ValueError(f"shard_group_size={size} does not divide the {group.size} ranks.")
    else:
        everyone, size = group.global_ranks, size or group.size
        rows = [everyone[start : start + size] for start in range(0, group.size, size)]
    if len(rows) > 1 and group.size < dist.get_world_size():
        raise ValueError(
            "Hybrid sharding makes process groups, which takes every rank of the job. Leave out "
            "either process_group or shard_group_size."
        )
    return tuple(map(tuple, rows)) if len(rows) > 1 else None


def rows_by_host(hosts: Sequence[int]) -> list[list[int]]:
    """Split the ranks into the longest rows of equal length that each lie on one host."""
    by_host: dict[int, list[int]] = {}
    for rank, host in enumerate(hosts):
        by_host.setdefault(host, []).append(rank)
    width = math.gcd(*map(len, by_host.values()))
    return [
        ranks[at : at + width] for ranks in by_host.values() for at in range(0, len(ranks), width)
    ]


def can_divide(group: Group) -> bool:
    """Tell whether `subgroup` can divide this group: it needs every rank, and the job's backend."""
    is_whole_job = group.global_ranks == list(range(dist.get_world_size()))
    return (
        is_whole_job and dist.get_backend_config(group.process_group) == dist.get_backend_config()
    )


def subgroup(lists: Sequence[Sequence[int]], name: str = "The groups") -> dist.ProcessGroup | None:
    """Return this rank's process group, of `lists` that hold each global rank once.

    The first time, all ranks of the job call it. `name` is for errors.
    """
    return _own_subgroup(read_partition(lists, name))


def _own_subgroup(partition: Partition) -> dist.ProcessGroup | None:
    world = dist.group.WORLD if dist.is_initialized() else None
    if world is None or len(partition) == 1:
        return world
    known = _subgroups.setdefault(world, {})
    if partition not in known:
        timeout = timedelta(seconds=Group(world).timeout)
        for ranks in partition:
            with peer_errors():
                made = dist.new_group(list(ranks), timeout=timeout)
            if dist.get_rank() in ranks:
                known[partition] = made
    return known[partition]


def group_of(level: Level, own: Group) -> Group:
    if level.origin is None:
        return own
    if isinstance(level.origin, dist.ProcessGroup):
        return Group(level.origin)
    return divide(own, level.origin)


def divide(group: Group, lists: Sequence[Sequence[int]]) -> Group:
    """Return this rank's part of a group, of `lists` that hold each global rank of the job once."""
    if not group.can_have_parts:
        return Group(subgroup(lists))
    place = {rank: number for number, rank in enumerate(group.global_ranks)}
    return group.part([place[rank] for rank in next(r for r in lists if dist.get_rank() in r)])


def position_of(rank: int, companions: Iterable[tuple[int, ...]]) -> int:
    """Return the shard of a global rank, given the ranks of its group in each level."""
    return reduce(lambda before, ranks: before * len(ranks) + ranks.index(rank), companions, 0)


def shard_positions(levels: Sequence[Level], group: Group) -> list[int]:
    """Return each rank's shard. Collective; raises on all ranks unless the groups form a grid."""
    if len(levels) == 1 and levels[0].ranks == tuple(group.global_ranks):
        return list(range(group.size))
    members = dict(
        zip(group.global_ranks, gather_objects(group, [lv.ranks for lv in levels]), strict=True)
    )
    place = {rank: [ranks.index(rank) for ranks in mine] for rank, mine in members.items()}
    is_grid = all(
        members[other][number] == ranks
        and place[other] == [*place[rank][:number], index, *place[rank][number + 1 :]]
        for rank, mine in members.items()
        for number, ranks in enumerate(mine)
        for index, other in enumerate(ranks)
    )
    if not is_grid:
        raise ValueError(
            "sharding_scheme does not fit the shards: its levels must cross like the rows and "
            "columns of a grid, as [[0, 2], [1, 3]] and [[0, 1], [2, 3]] do."
        )
    return [position_of(rank, mine) for rank, mine in members.items()]
