"""Sharding beside tensor and expert parallelism: which ranks hold which local tensor.

An optimizer whose model has DTensors runs on *all* the ranks that share that model: those of
`process_group`, and those that the meshes add. So sync points, norms, late ranks and remote reads
span the meshes with no code of their own. Each parameter is sharded over its *replicas*, the ranks
that hold the same local tensor. For a plain parameter those are all the ranks.
"""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._comm.group import Group
from shardwise._comm.replicated import broadcast_tensors
from shardwise._comm.router import Router
from shardwise._comm.sync import comparing, gather_objects
from shardwise._comm.topology import divide
from shardwise._utils import torch_private
from shardwise._utils.devices import digest
from shardwise._utils.dtensors import (
    LocalLayout,
    is_dtensor,
    layout_of,
    local_of,
    mesh_ranks,
    placed_like,
)
from shardwise._utils.modules import submodules
from shardwise._utils.strides import memory_order

# Ranks of the optimizer's group: one row for each different local tensor.
Rows = tuple[tuple[int, ...], ...]

_GRID = "Take process_group and every DTensor's mesh from one DeviceMesh."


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


def is_fsdp_module(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def with_meshes(group: Group, dtensors: Iterable[Tensor]) -> Group:
    """Return the group of these ranks and of all that share a mesh with any. Collective."""
    ranks, given = set(group.global_ranks), set(group.global_ranks)
    meshes = {tuple(mesh_ranks(each)) for each in dtensors}
    # In an order that all ranks share, although each sees other ranks in its meshes.
    for members in sorted(meshes, key=lambda each: [rank - each[0] for rank in each]):
        if not given.issuperset(members):
            ranks = ranks.union(*gather_objects(group.among(members), ranks))
    return group if ranks == given else group.among(sorted(ranks))


@dataclass(eq=False)
class Replicas:
    """The ranks that hold the same local tensors as this one, and shard them among themselves."""

    everyone: Group
    rows: Rows
    group: Group
    router: Router
    # The part of `process_group` that they make up. It is below 1 for experts.
    share: float

    @property
    def ranks(self) -> tuple[int, ...]:
        return next(row for row in self.rows if self.everyone.rank in row)

    @cached_property
    def across(self) -> Group:
        """The ranks that own the same shard of each of the local tensors, in the rows' order."""
        return _divided(self.everyone, list(zip(*self.rows, strict=True)))


@dataclass(frozen=True)
class Distribution:
    """How one DTensor lies on the ranks. The rest of the core needs nothing else of it."""

    layout: LocalLayout
    # That of each of the replicas' rows.
    layouts: tuple[LocalLayout, ...]
    replicas: Replicas

    @property
    def mean_numel(self) -> int:
        """The mean size of the local tensors. Unlike this rank's own, it is equal on all ranks."""
        return math.ceil(math.prod(self.layout.global_shape) / len(self.layouts))


class Mesh:
    """The DTensors of one optimizer.

    Invariant: as for a plain parameter, a DTensor's gradient is the mean of what its replicas hold.
    """

    def __init__(self, group: Group, data_parallel: Group, router: Router) -> None:
        """`group` has all the ranks, and `data_parallel` those of `process_group`."""
        self.group, self._router = group, router
        self._data_parallel = set(data_parallel.global_ranks)
        self._replicas: dict[Rows, Replicas] = {}
        # By the parameter's id.
        self.distributions: dict[int, Distribution] = {}
        self._params: list[Tensor] = []
        self._locals: dict[int, Tensor] = {}
        # The parameters that `model.to(...)` has swapped, until their hooks are attached again.
        self.swapped: list[Tensor] = []

    def add(self, params: Mapping[str, Tensor]) -> None:
        """Take on the DTensors among these, which go by their names in errors. Collective."""
        known = self.distributions
        new = {name: p for name, p in params.items() if is_dtensor(p) and id(p) not in known}
        found = self._distribute(new)
        with comparing(self.group, "meshes") as facts:
            _require_only_experts_within(new, found)
            facts += (f"{name} on {each.replicas.share:.0%} of it" for name, each in found.items())
        known.update((id(new[name]), each) for name, each in found.items())
        self._params += new.values()
        self._locals.update((id(param), local_of(param)) for param in new.values())

    def _distribute(self, tensors: Mapping[str, Any]) -> dict[str, Distribution]:
        """Find each DTensor's replicas, and connect them. Collective."""
        layouts: dict[Any, tuple[LocalLayout, tuple[int, ...]]] = {}
        # Most of a model's layers are alike, and only one of each kind is sent.
        first: dict[Any, str] = {}
        kinds = {}
        with comparing(self.group, "DTensors") as facts:
            for name, tensor in tensors.items():
                order = memory_order(local_of(tensor))
                kind = kinds[name] = tensor.device_mesh, tensor.placements, tensor.shape, order
                facts.append(
                    f"{name}, placed {tensor.placements} like {first.setdefault(kind, name)}"
                )
                if not set(self.group.global_ranks).issuperset(mesh_ranks(tensor)):
                    raise ValueError(
                        f"{name} is on a mesh that the optimizer was built without. Parallelize "
                        "the model first, and then build the optimizer."
                    )
                if kind not in layouts or layouts[kind][0].shape != local_of(tensor).shape:
                    try:
                        layouts[kind] = layout_of(tensor), order
                    except ValueError as error:
                        raise ValueError(f"Cannot shard {name}: it {error}.") from None
        everyone = gather_objects(self.group, list(layouts.values())) if layouts else []
        found = {}
        for number, (kind, (layout, _)) in enumerate(layouts.items()):
            rows: dict[tuple[LocalLayout, tuple[int, ...]], list[int]] = {}
            for rank, theirs in enumerate(everyone):
                rows.setdefault(theirs[number], []).append(rank)
            if len(rows) != layout.count or len(set(map(len, rows.values()))) > 1:
                raise ValueError(
                    f"Cannot shard {first[kind]}: its local tensors are not each held by the same "
                    f"number of ranks, in the same memory format. {_GRID}"
                )
            replicas = self._replicas_in(tuple(map(tuple, rows.values())))
            found[kind] = Distribution(layout, tuple(each for each, _ in rows), replicas)
        return {name: found[kind] for name, kind in kinds.items()}

    def _replicas_in(self, rows: Rows) -> Replicas:
        if rows not in self._replicas:
            group = _divided(self.group, rows)
            router = self._router if len(rows) == 1 else self._router.for_part(group)
            held = len(self._data_parallel.intersection(group.global_ranks))
            share = held / len(self._data_parallel)
            self._replicas[rows] = Replicas(self.group, rows, group, router, share)
        return self._replicas[rows]

    def copy_from_first_replica(self, params: Iterable[Tensor]) -> None:
        """Give the DTensors among these the values of their first replica. Collective."""
        _broadcast([(p, self.distributions[id(p)]) for p in params if is_dtensor(p)])

    def make_equal(self, given: Sequence[nn.Module], found: Sequence[nn.Module]) -> None:
        """Do for the models' other DTensors what DDP does at construction. Collective.

        A model that was only found may differ on purpose, so it is compared and not overwritten.
        """
        tensors = dtensors_in([*given, *found])
        tensors = {name: t for name, t in tensors.items() if id(t) not in self.distributions}
        copied = set(map(id, dtensors_in(given).values()))
        pairs = {name: (tensors[name], d) for name, d in self._distribute(tensors).items()}
        _broadcast([pair for pair in pairs.values() if id(pair[0]) in copied])
        # Trainable ones are left to the optimizer that takes them.
        compared = {
            n: p for n, p in pairs.items() if not (id(p[0]) in copied or p[0].requires_grad)
        }
        differing = [
            name
            for name, (tensor, each) in compared.items()
            if len(set(gather_objects(each.replicas.group, int(digest(local_of(tensor)))))) > 1
        ]
        with comparing(self.group, "models"):
            for name in differing:
                raise ValueError(
                    f"The ranks have different values of {name}, which the optimizer does not "
                    "hold. To give all replicas the first one's, pass module=model."
                )

    def group_of(self, param: Tensor) -> Group:
        """Return the ranks over which a parameter's gradient is averaged."""
        found = self.distributions.get(id(param))
        return self.group if found is None else found.replicas.group

    def to_local(self, param: Any, value: Any) -> Tensor:
        """Return this rank's local tensor of a value for `param`, which is a DTensor or global.

        A DTensor with other placements is redistributed, which is collective over its mesh. That
        sums a Partial gradient, such as that of a sequence-parallel norm.
        """
        if (found := self.distributions.get(id(param))) is None:
            return value.full_tensor() if is_dtensor(value) else value  # type: ignore[no-any-return]
        if not is_dtensor(value):
            return found.layout.cut(value)
        if value.placements != param.placements:
            with torch.no_grad():
                value = value.detach().redistribute(placements=param.placements)
        return torch_private.local_tensor(value)

    def to_placed(self, param: Tensor, local: Tensor) -> Tensor:
        """Invert `to_local`: return a local tensor as the script is to see it."""
        is_local = id(param) in self.distributions and not is_dtensor(local)
        return placed_like(param, local) if is_local else local

    def is_swapped(self, param: Tensor) -> bool:
        """Tell whether a DTensor has a new local tensor.

        `model.to(...)` gives it one, even where it converts nothing, and drops its hooks.
        """
        known = self._locals.get(id(param))
        return known is not None and known is not torch_private.local_tensor(param)

    def follow_swaps(self) -> bool:
        """Record the DTensors that have been swapped, and tell whether there were any."""
        new = list(filter(self.is_swapped, self._params))
        self._locals.update((id(param), local_of(param)) for param in new)
        self.swapped += new
        return bool(new)


def _divided(group: Group, rows: Sequence[Sequence[int]]) -> Group:
    ranks = group.global_ranks
    return group if len(rows) == 1 else divide(group, [[ranks[r] for r in row] for row in rows])


def _broadcast(pairs: Sequence[tuple[Tensor, Distribution]]) -> None:
    by_replicas: dict[Replicas, list[Tensor]] = {}
    for tensor, distribution in pairs:
        local = local_of(tensor).data
        by_replicas.setdefault(distribution.replicas, []).append(local.permute(memory_order(local)))
    for replicas, tensors in by_replicas.items():
        broadcast_tensors(replicas.group, tensors, source=0)


def _require_only_experts_within(
    params: Mapping[str, Tensor], found: Mapping[str, Distribution]
) -> None:
    """Raise if tensor parallelism lies within `process_group`.

    Those ranks would be taken to have batches of their own, and the gradients would be too small.
    Experts are told apart by their form: stacks of matrices, cut along the stack.
    """
    within = {name: each for name, each in found.items() if each.replicas.share < 1}
    stacked = {each.replicas for name, each in within.items() if params[name].dim() > 2}
    for name, each in within.items():
        own = each.replicas.ranks
        rows = zip(each.replicas.rows, each.layouts, strict=True)
        peers = {layout.indices[0] for row, layout in rows if row != own}
        is_cut_along_stack = bool(peers - {each.layout.indices[0]})
        is_expert = params[name].dim() > 2 or any(r.share == each.replicas.share for r in stacked)
        if not (is_cut_along_stack and is_expert):
            raise ValueError(
                f"Cannot shard {name}: it is a DTensor that is cut across the ranks of "
                "process_group, which are taken to have different batches. With tensor "
                'parallelism, pass process_group=mesh["dp"], which may have one rank. Only experts '
                "may be cut so: stacked in tensors of three or more dimensions, with Shard(0). "
                "To shard weights as FSDP does, leave them plain and pass stage=3."
            )
