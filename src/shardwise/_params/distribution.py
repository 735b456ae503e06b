"""Which ranks hold which local tensor of a DTensor. Those that hold the same are its *replicas*."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from shardwise._comm.group import Group
from shardwise._comm.replicated import broadcast_tensors
from shardwise._comm.sync import comparing, gather_objects
from shardwise._comm.topology import divide
from shardwise._utils import torch_private
from shardwise._utils.dtensors import LocalLayout, is_dtensor, layout_of, local_of, mesh_ranks
from shardwise._utils.modules import submodules
from shardwise._utils.strides import memory_order


@dataclass(frozen=True)
class Replicas:
    """A group's ranks in rows, each of which holds one of a DTensor's local tensors."""

    everyone: Group = field(compare=False)
    rows: tuple[tuple[int, ...], ...]

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """This rank's row."""
        return next(row for row in self.rows if self.everyone.rank in row)

    @cached_property
    def group(self) -> Group:
        return self._part(self.rows)

    @cached_property
    def across(self) -> Group:
        """This rank's column: the ranks that own the same shard of each of the local tensors."""
        return self._part(list(zip(*self.rows, strict=True)))

    def _part(self, lists: Sequence[Sequence[int]]) -> Group:
        if len(lists) == 1:
            return self.everyone
        return divide(self.everyone, [[self.everyone.global_ranks[r] for r in x] for x in lists])


@dataclass(frozen=True)
class Distribution:
    """How one DTensor lies on the ranks. Buckets, state and checkpoints need no more of it."""

    layout: LocalLayout
    # That of each of the replicas' rows.
    layouts: tuple[LocalLayout, ...]
    replicas: Replicas

    @property
    def mean_numel(self) -> int:
        """The mean size of the local tensors. Unlike this rank's own, it is equal on all ranks."""
        return -(-math.prod(self.layout.global_shape) // len(self.layouts))


def is_fsdp_module(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def dtensors_in(models: Sequence[nn.Module]) -> dict[str, Tensor]:
    """Return the models' DTensors by name, except FSDP's, which sees to its own."""
    found: dict[str, Tensor] = {}
    of_fsdp = set(map(id, submodules(filter(is_fsdp_module, submodules(models)))))
    for number, model in enumerate(models):
        for path, module in model.named_modules(prefix=f"model{number + 1 if number else ''}"):
            own = (torch_private.own_parameters(module), torch_private.own_buffers(module))
            for key, tensor in (item for each in own for item in each.items()):
                if is_dtensor(tensor) and id(module) not in of_fsdp:
                    found[f"{path}.{key}"] = tensor
    return found


def with_meshes(group: Group, dtensors: Iterable[Tensor]) -> Group:
    """Return the group of these ranks and of all that share a mesh with any. Collective."""
    ranks = given = set(group.global_ranks)
    meshes = {tuple(mesh_ranks(each)) for each in dtensors}
    # In an order that all ranks share, although each sees other ranks in its meshes.
    for members in sorted(meshes, key=lambda each: [rank - each[0] for rank in each]):
        if not given.issuperset(members):
            ranks = ranks.union(*gather_objects(group.among(members), ranks))
    return group if ranks == given else group.among(sorted(ranks))


def distribute(group: Group, dtensors: Mapping[str, Any]) -> dict[str, Distribution]:
    """Find each DTensor's replicas in a group that spans their meshes. Collective."""
    # Most of a model's layers are alike, and only the first of each kind is worked out and sent.
    first_of_kind: dict[Any, str] = {}
    first: dict[str, str] = {}
    own: dict[str, tuple[LocalLayout, tuple[int, ...]]] = {}
    with comparing(group, "DTensors") as facts:
        for name, tensor in dtensors.items():
            local = local_of(tensor)
            kind = tensor.device_mesh, tensor.placements, tensor.shape, memory_order(local)
            like = first[name] = first_of_kind.setdefault(kind, name)
            facts.append(f"{name}, placed {tensor.placements}")
            if like == name or own[like][0].shape != local.shape:
                own[like] = _checked_layout(name, tensor, group), memory_order(local)
    everyone = gather_objects(group, [own[like] for like in first.values()]) if own else []
    found: dict[str, Distribution] = {}
    known: dict[Replicas, Replicas] = {}
    for place, (name, like) in enumerate(first.items()):
        rows: dict[tuple[LocalLayout, tuple[int, ...]], list[int]] = {}
        for rank, theirs in enumerate(everyone):
            rows.setdefault(theirs[place], []).append(rank)
        if len(rows) != own[like][0].count or len(set(map(len, rows.values()))) > 1:
            raise ValueError(
                f"Cannot shard {name}: its local tensors are not each held by the same number of "
                "ranks, in the same memory format. Take process_group and every DTensor's mesh "
                "from one DeviceMesh."
            )
        replicas = Replicas(group, tuple(map(tuple, rows.values())))
        layouts = tuple(layout for layout, _ in rows)
        found[name] = Distribution(own[like][0], layouts, known.setdefault(replicas, replicas))
    return found


def _checked_layout(name: str, tensor: Tensor, group: Group) -> LocalLayout:
    if not set(group.global_ranks).issuperset(mesh_ranks(tensor)):
        raise ValueError(
            f"Cannot shard {name}: it is on a mesh that the optimizer was built without. "
            "Parallelize the model first, and then build the optimizer."
        )
    try:
        return layout_of(tensor)
    except ValueError as error:
        raise ValueError(f"Cannot shard {name}: it {error}.") from None


def copy_from_first_replica(
    dtensors: Mapping[Any, Tensor], found: Mapping[Any, Distribution]
) -> None:
    """Broadcast each DTensor's local tensor among its replicas. Collective."""
    by_replicas: dict[Replicas, list[Tensor]] = {}
    for key, tensor in dtensors.items():
        local = local_of(tensor).data
        by_replicas.setdefault(found[key].replicas, []).append(local.permute(memory_order(local)))
    for replicas, tensors in by_replicas.items():
        broadcast_tensors(replicas.group, tensors, source=0)
