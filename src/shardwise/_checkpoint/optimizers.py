"""Optimizers, sharded or plain, as a checkpoint sees them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.optim import Optimizer

from shardwise._comm.group import GroupOrMesh
from shardwise._comm.store_barrier import Ranks, is_cut_short
from shardwise._optim.engine import Engine
from shardwise._optim.state import Region, ShardedState
from shardwise._params.parameters import parameters_of
from shardwise._stage3.store import stores_of

from . import chunks, objects
from .chunks import Item, KeyPath, boxes_of_range
from .files import CheckpointError
from .models import Models, ModelState, parameters_in

# Starts the name of a parameter that is known only by its place in the optimizer.
UNNAMED = "#"

Optimizers = Optimizer | Sequence[Optimizer | None] | Mapping[str, Optimizer] | None
Range = tuple[str, int, int]


def unwrapped(optimizer: Optimizer) -> Any:
    """What stands behind the proxies that frameworks put around an optimizer."""
    inner = getattr(optimizer, "optimizer", None)
    if isinstance(inner, Optimizer) and inner is not optimizer and inner.state is optimizer.state:
        return unwrapped(inner)
    return optimizer


def engine_of(optimizer: Optimizer) -> Engine | None:
    """None for a plain optimizer."""
    inner = unwrapped(optimizer)
    return inner._engine if hasattr(inner, "local_optimizer") else None


def sharded_state(optimizer: Optimizer) -> ShardedState | None:
    """The object that keeps a sharded optimizer's pieces."""
    engine = engine_of(optimizer)
    return None if engine is None else engine.state


def lineage(optimizer: Optimizer) -> list[str]:
    """The names of the class that makes the update, and of its bases."""
    inner = unwrapped(optimizer)
    bases = type(getattr(inner, "local_optimizer", inner)).__mro__
    return [
        base.__name__ for base in bases if issubclass(base, Optimizer) and base is not Optimizer
    ]


def named_optimizers(optimizer: Optimizers) -> dict[str, Optimizer]:
    given: Iterable[tuple[Any, Any]]
    if isinstance(optimizer, Mapping):
        given = optimizer.items()
    else:
        listed = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        given = ((str(index), each) for index, each in enumerate(listed))
    named: dict[str, Any] = {name: each for name, each in given if each is not None}
    for name, each in named.items():
        if not (isinstance(name, str) and name):
            raise TypeError(f"The names of optimizers must be strings, not {name!r}.")
        if not isinstance(each, Optimizer):
            raise TypeError(
                "optimizer must be a torch optimizer, or a list or dict of them, not "
                f"{type(each)}. Pass schedulers and other objects in extra."
            )
        if sharded_state(each) is None and hasattr(each, "consolidate_state_dict"):
            raise TypeError(
                f"{type(each)} is sharded by another library, so its state_dict() may be partial "
                "or stale. Use the stand-in from shardwise.adapters."
            )
    return named


def sharding_groups(
    optimizers: Iterable[Optimizer], params: list[Tensor]
) -> list[ProcessGroup | None]:
    """The process groups that the sharded ones among `optimizers` and `params` run on."""
    groups: list[ProcessGroup | None] = [
        unwrapped(each).process_group for each in optimizers if sharded_state(each) is not None
    ]
    return groups + [store.group.process_group for store in stores_of(params)]


def _common_group(optimizers: Iterable[Optimizer], params: list[Tensor]) -> ProcessGroup | None:
    groups = sharding_groups(optimizers, params)
    if any(group is not groups[0] for group in groups):
        raise ValueError(
            "The optimizers run on different process groups. Pass a process_group that holds all "
            "their ranks, or save them to separate checkpoints."
        )
    return groups[0] if groups else None


def begin(
    operation: str,
    model: Models,
    optimizers: Mapping[str, Optimizer],
    process_group: GroupOrMesh,
    timeout: float | None,
) -> tuple[Ranks, torch.device | None]:
    """Collective. Who takes part in a save or a load, and this rank's accelerator, if any."""
    params = [param for each in optimizers.values() for param in parameters_of(each)]
    params += parameters_in(model)
    device = next((p.device for p in params if p.device.type not in ("cpu", "meta")), None)
    group = _common_group(optimizers.values(), params) if process_group is None else process_group
    ranks = Ranks(operation, group, device, CheckpointError).rendezvous(timeout)
    for store in stores_of(params):  # so that the shards hold every write
        if not is_cut_short(ranks):
            store.commit_writes()
        elif any(ranks.gather(store.has_writes())):
            raise CheckpointError(
                f"{operation} cannot run: weights were written to, and an exception has cut short "
                "the exchanges that would shard them. Resume from the last checkpoint."
            )
        store.wait_for_copies()
    return ranks, device


class OptimizerState:
    """One optimizer's state for saving, under its parameters' names."""

    def __init__(self, optimizer: Optimizer, models: ModelState) -> None:
        self._optimizer = optimizer
        params = parameters_of(optimizer)
        self.names = {
            param: models.name_of(param) or f"{UNNAMED}{index}"
            for index, param in enumerate(params)
        }
        self._pieces: dict[Tensor, tuple[Region, dict[str, Any]]] = {}
        self._whole: dict[Tensor, dict[str, Any]] = {}
        self._other: dict[str, Any] = {}
        sharded = sharded_state(optimizer)
        self._is_sharded = sharded is not None
        # The parameters that are each rank's own.
        self.ignored = {param for param in params if param in models.ignored}
        if sharded is not None:
            self._pieces, self._shared = sharded.local(), sharded.shared()
            self.ignored = sharded.ignored()
            for param in (
                param for param in params if param in self.ignored and param in self._pieces
            ):
                self._whole[param] = self._pieces.pop(param)[1]
            self._groups = optimizer.param_groups
            self._other = sharded.extra()
            return
        self._other = dict(optimizer.state_dict())
        if not {"state", "param_groups"} <= self._other.keys():
            raise CheckpointError(
                f"{type(optimizer).__name__}.state_dict() is not in torch's format. Pass that "
                "optimizer in extra, where it is saved whole."
            )
        self._groups, self._shared = self._other.pop("param_groups"), dict(self._other.pop("state"))
        indices = [index for group in self._groups for index in group["params"]]
        for index, param in zip(indices, params, strict=True):
            if index in self._shared:
                self._whole[param] = self._shared.pop(index)

    def describe(self) -> dict[str, Any]:
        return {
            "classes": lineage(self._optimizer),
            "sharded": self._is_sharded,
            "groups": [
                [
                    {"name": self.names[param], "shape": list(param.shape)}
                    for param in group["params"]
                ]
                for group in self._optimizer.param_groups
            ],
        }

    def _path(self, param: Tensor, key: Any) -> KeyPath:
        if not isinstance(key, str):
            raise CheckpointError(
                f"The state of {self.names[param]!r} has the key {key!r}, which is not a string."
            )
        return "state", self.names[param], key

    def replicated(self) -> dict[KeyPath, Any]:
        """What this rank has whole."""
        groups = [{k: v for k, v in group.items() if k != "params"} for group in self._groups]
        values: dict[KeyPath, Any] = {
            ("hyperparameters",): groups,
            ("shared",): self._shared,
            ("other",): self._other,
        }
        for param, state in self._whole.items():
            values.update({self._path(param, key): value for key, value in state.items()})
        return values

    def groups_for_stock_dcp(self, prefix: KeyPath) -> list[Item]:
        """The groups once more, as `get_state_dict` gives them and `dcp.save` flattens them."""
        groups = [
            {**saved, "params": [self.names[param] for param in live["params"]]}
            for saved, live in zip(self._groups, self._optimizer.param_groups, strict=True)
        ]
        planner, found = DefaultSavePlanner(), []
        planner.set_up_planner({"param_groups": groups})
        for key, value in planner.state_dict.items():
            path: Any = (*prefix, *planner.mappings[key])
            if chunks.is_dense(value):
                found += chunks.pieces(path, value.shape, chunks.boxes_of_whole(value))
            elif (data := objects.pickled(value)) is not None:
                found.append(chunks.Blob(path, data))
        return found

    def own_items(self, prefix: KeyPath, box_bytes: int) -> dict[Range, list[Item]]:
        """The items of each range that this rank holds."""
        found: dict[Range, list[Item]] = {}
        for param, (region, state) in self._pieces.items():
            own = found[self.names[param], region.start, region.stop] = []
            for key, value in state.items():
                path = (*prefix, *self._path(param, key))
                is_flat = chunks.is_dense(value) and value.shape == (region.stop - region.start,)
                if is_flat and not region.whole:
                    limit = box_bytes // value.itemsize
                    boxes = boxes_of_range(value, region.shape, region.order, region.start, limit)
                    own += chunks.pieces(path, region.shape, boxes)
                elif region.start == 0:  # such as a step count, which every holder has
                    own += chunks.items_of(path, value, box_bytes)
        return found
