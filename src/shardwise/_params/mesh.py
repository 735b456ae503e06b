"""Sharding beside tensor and expert parallelism.

An optimizer whose model has DTensors runs on *all* the ranks that share that model: those of
`process_group`, and those that the meshes add. So sync points, norms, late ranks and remote reads
span the meshes with no code of their own. Each parameter is sharded over its replicas, the ranks
that hold the same local tensor. For a plain parameter those are all the ranks.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.router import Router
from shardwise._comm.sync import comparing, gather_objects
from shardwise._params.distribution import (
    Distribution,
    Replicas,
    copy_from_first_replica,
    distribute,
    dtensors_in,
)
from shardwise._params.models import Models
from shardwise._utils import torch_private
from shardwise._utils.devices import digest
from shardwise._utils.dtensors import global_of, is_dtensor, local_of, placed_like


class Mesh:
    """The DTensors of one optimizer, which go by their ids.

    Invariant: as for a plain parameter, a DTensor's gradient is the mean of what its replicas hold.
    """

    def __init__(self, group: Group, data_parallel: Group, router: Router) -> None:
        """`group` has all the ranks, and `data_parallel` those of `process_group`."""
        self.group, self._router = group, router
        self._data_parallel = set(data_parallel.global_ranks)
        self._routers: dict[Replicas, Router] = {}
        self.distributions: dict[int, Distribution] = {}
        # For experts, the share of the data-parallel ranks that their replicas make up.
        self.expert_factors: dict[int, float] = {}
        self._params: list[Tensor] = []
        self._locals: dict[int, Tensor] = {}

    def add(self, params: Mapping[str, Tensor], models: Models) -> None:
        """Take on the DTensors among these, which go by their names in errors. Collective."""
        known = self.distributions
        new = {name: p for name, p in params.items() if is_dtensor(p) and id(p) not in known}
        found = distribute(self.group, new)
        shares = {name: self._share_of(each.replicas) for name, each in found.items()}
        experts = {name: share for name, share in shares.items() if share < 1}
        with comparing(self.group, "meshes") as facts:
            beside = [*params.values(), *dtensors_in([*models.given, *models.found]).values()]
            for name in experts:
                _require_expert(name, new[name], found[name], beside)
            facts += (f"{name} on {share:.0%} of process_group" for name, share in shares.items())
        for name, param in new.items():
            replicas = found[name].replicas
            if len(replicas.rows) > 1 and replicas not in self._routers:
                self._routers[replicas] = self._router.for_part(replicas.group)
            known[id(param)], self._locals[id(param)] = found[name], local_of(param)
            self._params.append(param)
        self.expert_factors.update((id(new[name]), share) for name, share in experts.items())

    def _share_of(self, replicas: Replicas) -> float:
        held = self._data_parallel.intersection(replicas.group.global_ranks)
        return len(held) / len(self._data_parallel)

    def make_equal(self, params: Collection[Tensor], models: Models | None) -> None:
        """Do what DDP does at construction, for these DTensors and the models' others. Collective.

        A model that was only found may differ on purpose, so it is compared and not overwritten.
        Its trainable DTensors are left to the optimizer that takes them.
        """
        copy_from_first_replica({id(p): p for p in params if is_dtensor(p)}, self.distributions)
        if models is None:
            return
        given = set(map(id, dtensors_in(models.given).values()))
        rest = {
            name: tensor
            for name, tensor in dtensors_in([*models.given, *models.found]).items()
            if id(tensor) not in self.distributions
            and (id(tensor) in given or not tensor.requires_grad)
        }
        found = distribute(self.group, rest)
        copy_from_first_replica({name: t for name, t in rest.items() if id(t) in given}, found)
        compared = [name for name, tensor in rest.items() if id(tensor) not in given]
        own = [int(digest(local_of(rest[name]))) for name in compared]
        everyone = gather_objects(self.group, own) if own else []
        for at, name in enumerate(compared):
            if any(len({everyone[r][at] for r in row}) > 1 for row in found[name].replicas.rows):
                raise ValueError(
                    f"The ranks have different values of {name}, which the optimizer does not "
                    "hold. To give all replicas the first one's, pass module=model."
                )

    def router_of(self, param: Tensor) -> Router:
        found = self.distributions.get(id(param))
        return self._router if found is None else self._routers.get(found.replicas, self._router)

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
            plain: Tensor = global_of(value)
            return plain
        if not is_dtensor(value):
            return found.layout.cut(value)
        if value.placements != param.placements:
            with torch.no_grad():
                value = value.detach().redistribute(placements=param.placements)
        return torch_private.local_tensor(value)

    def to_placed(self, param: Tensor, local: Tensor) -> Tensor:
        """Invert `to_local`: return a local tensor as the script is to see it."""
        return placed_like(param, local) if id(param) in self.distributions else local

    def follow_swaps(self) -> bool:
        """Record the DTensors' new local tensors, and tell whether there were any.

        `model.to(...)` gives each one, even where it converts nothing.
        """
        new = [p for p in self._params if self._locals[id(p)] is not torch_private.local_tensor(p)]
        self._locals.update((id(param), local_of(param)) for param in new)
        return bool(new)


def _require_expert(name: str, param: Any, found: Distribution, beside: Collection[Any]) -> None:
    """Raise unless a DTensor that is cut across ranks of `process_group` is a stack of experts.

    Tensor-parallel ranks would be taken to have batches of their own, and their gradients would be
    too small. Experts are told by their form: stacks of matrices, cut along the stack, and on the
    same mesh their biases. A convolution may have that form too, so the mesh's name also counts.
    """
    is_cut_along_stack = len({layout.indices[0] for layout in found.layouts}) > 1
    stacks = (each for each in (param, *beside) if is_dtensor(each) and each.dim() > 2)
    has_stacks = any(each.device_mesh == param.device_mesh for each in stacks)
    is_named_otherwise = param.device_mesh.mesh_dim_names in (("tp",), ("tensor_parallel",))
    if is_named_otherwise or not (is_cut_along_stack and has_stacks):
        raise ValueError(
            f"Cannot shard {name}: it is a DTensor that is cut across the ranks of process_group, "
            "which are taken to have different batches. With tensor parallelism, pass "
            'process_group=mesh["dp"], which may have one rank. Only experts may be cut so: '
            "stacked in tensors of three or more dimensions, with Shard(0), on a mesh that is not "
            'named "tp". To shard weights as FSDP does, leave them plain and pass stage=3.'
        )
