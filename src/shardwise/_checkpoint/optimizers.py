"""A common view of sharded and plain optimizers, for saving and loading."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.optim import Optimizer

from shardwise._comm.group import Group, GroupOrMesh
from shardwise._comm.store_barrier import Ranks, is_cut_short
from shardwise._optim.engine import Engine
from shardwise._optim.pieces import LocalRegion, Region
from shardwise._optim.state import ShardedState
from shardwise._params.parameters import parameters_of
from shardwise._params.pipeline import Stage, stages_of
from shardwise._stage3.store import stores_of

from . import chunks, objects
from .chunks import Item, KeyPath
from .files import CheckpointError
from .models import Models, ModelState, parameters_in
from .stages import Stages

# Starts the name of a parameter that is known only by its place in the optimizer.
UNNAMED = "#"

Optimizers = Optimizer | Sequence[Optimizer | None] | Mapping[str, Optimizer] | None
# A tensor's name, a range of its elements, and for a DTensor the coordinates of the local tensor.
Range = tuple[str, int, int, tuple[int, ...]]


def unwrapped(optimizer: Optimizer) -> Any:
    """Return the optimizer inside any wrappers that frameworks have put around it."""
    inner = getattr(optimizer, "optimizer", None)
    if isinstance(inner, Optimizer) and inner is not optimizer and inner.state is optimizer.state:
        return unwrapped(inner)
    return optimizer


def engine_of(optimizer: Optimizer) -> Engine | None:
    """Return a sharded optimizer's engine, or None for a plain optimizer."""
    inner = unwrapped(optimizer)
    return inner._engine if hasattr(inner, "local_optimizer") else None


def sharded_state(optimizer: Optimizer) -> ShardedState | None:
    """Return the object that holds a sharded optimizer's pieces, or None for a plain optimizer."""
    engine = engine_of(optimizer)
    return None if engine is None else engine.state


def lineage(optimizer: Optimizer) -> list[str]:
    """Return the names of the optimizer class that computes the update, and of its bases."""
    inner = unwrapped(optimizer)
    bases = type(getattr(inner, "local_optimizer", inner)).__mro__
    return [
        base.__name__ for base in bases if issubclass(base, Optimizer) and base is not Optimizer
    ]


def named_optimizers(optimizer: Optimizers) -> dict[str, Optimizer]:
    """Validate the `optimizer` argument, and return its optimizers by name.

    Unnamed optimizers are named by position, so a single one is "0". None entries are left out.
    """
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


def sharding_groups(optimizers: Iterable[Optimizer], params: list[Tensor]) -> list[Group]:
    """Return the groups of the sharded optimizers and the stage-3 parameters."""
    groups = [engine.group for engine in filter(None, map(engine_of, optimizers))]
    return groups + [store.group for store in stores_of(params)]


def all_parameters(model: Models, optimizers: Mapping[str, Optimizer]) -> list[Tensor]:
    params = [param for each in optimizers.values() for param in parameters_of(each)]
    return params + parameters_in(model)


def _own_stages(optimizers: Mapping[str, Optimizer], params: list[Tensor]) -> list[Stage]:
    """Return this rank's stages of a pipeline. An optimizer remembers those that it has seen."""
    engines = filter(None, map(engine_of, optimizers.values()))
    known = {stage.number: stage for each in engines for stage in each.parameters.pipeline.stages}
    return [known[number] for number in sorted(known)] or stages_of(params)


def stages_among(
    ranks: Ranks, model: Models, optimizers: Mapping[str, Optimizer], names: Collection[str]
) -> Stages:
    """Find which ranks hold which part of the model, whose parameters have `names`. Collective."""
    params = all_parameters(model, optimizers)
    groups = sharding_groups(optimizers.values(), params)
    first = min((min(group.global_ranks) for group in groups if group.process_group), default=None)
    return Stages(ranks, _own_stages(optimizers, params), names, first)


def _common_group(optimizers: Iterable[Optimizer], params: list[Tensor]) -> Group | None:
    groups = sharding_groups(optimizers, params)
    if any(group.identity is not groups[0].identity for group in groups):
        raise ValueError(
            "The optimizers run on different process groups. Pass a process_group that holds all "
            "their ranks, or save them to separate checkpoints."
        )
    return groups[0] if groups and groups[0].process_group is not None else None


def begin(
    operation: str,
    path: object,
    model: Models,
    optimizers: Mapping[str, Optimizer],
    process_group: GroupOrMesh,
    timeout: float | None,
) -> tuple[Ranks, torch.device | None]:
    """Wait for all ranks to enter a save or load, and bring stage-3 shards up to date. Collective.

    Returns the ranks that take part, and this rank's accelerator, if it has one.
    """
    params = all_parameters(model, optimizers)
    device = next((p.device for p in params if p.device.type not in ("cpu", "meta")), None)
    group = _common_group(optimizers.values(), params) if process_group is None else process_group
    ranks = Ranks(operation, group, device, CheckpointError)
    if process_group is None and group is not None and _own_stages(optimizers, params):
        # The stages of a pipeline share a checkpoint, unless each has a path of its own.
        job = Ranks(operation, None, device, CheckpointError).rendezvous(timeout)
        ranks = job if len(set(job.gather(str(path)))) == 1 else ranks.rendezvous(timeout)
    else:
        ranks.rendezvous(timeout)
    for store in stores_of(params):  # so that the shards hold every write
        if not is_cut_short(ranks):
            store.commit_writes(source=None)
        elif any(ranks.gather(store.has_writes())):
            raise CheckpointError(
                f"{operation} cannot run: weights were written to, and an exception has cut short "
                "the exchanges that would shard them. Resume from the last checkpoint."
            )
        store.wait_for_copies()
    return ranks, device


class OptimizerState:
    """One optimizer's state on this rank, under its parameters' names, ready to be saved.

    Each parameter's state is given by exactly one of two methods. `own_items` gives this rank's
    pieces of sharded state. `replicated` gives what is unsharded: a plain optimizer's state, the
    state of ignored parameters, and everything that belongs to no parameter.
    """

    def __init__(self, optimizer: Optimizer, models: ModelState) -> None:
        self._optimizer = optimizer
        params = parameters_of(optimizer)
        self.names = {
            param: models.name_of(param) or f"{UNNAMED}{index}"
            for index, param in enumerate(params)
        }
        self._pieces: dict[Tensor, tuple[Region, dict[str, Any]]] = {}
        self._unsharded: dict[Tensor, dict[str, Any]] = {}
        self._other: dict[str, Any] = {}
        sharded = sharded_state(optimizer)
        self._is_sharded = sharded is not None
        # Ignored parameters are not sharded: each rank has its own.
        self.ignored = {param for param in params if param in models.ignored}
        if sharded is not None:
            self._pieces, self._shared = sharded.local(), sharded.shared()
            self.ignored = sharded.ignored()
            for param in (
                param for param in params if param in self.ignored and param in self._pieces
            ):
                self._unsharded[param] = self._pieces.pop(param)[1]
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
                self._unsharded[param] = self._shared.pop(index)

    def describe(self) -> dict[str, Any]:
        """Return the optimizer's entry in the manifest: its classes and its groups' parameters."""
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

    def replicated(self, is_of_a_stage: bool) -> dict[KeyPath, Any]:
        """Return the unsharded values on this rank, by their path under the optimizer's prefix."""
        left_out = ("params", "param_names") if is_of_a_stage else ("params",)
        groups = [{k: v for k, v in group.items() if k not in left_out} for group in self._groups]
        values: dict[KeyPath, Any] = {
            ("hyperparameters",): groups,
            ("shared",): self._shared,
            ("other",): self._other,
        }
        for param, state in self._unsharded.items():
            values.update({self._path(param, key): value for key, value in state.items()})
        return values

    def groups_for_stock_dcp(self, prefix: KeyPath, described: Mapping[str, Any]) -> list[Item]:
        """Return a second copy of the parameter groups, for `dcp.load` to read.

        They are in the form that `get_state_dict` gives and `dcp.save` flattens.
        """
        groups = [
            {**saved, "params": [member["name"] for member in members]}
            for saved, members in zip(self._groups, described["groups"], strict=True)
        ]
        planner, found = DefaultSavePlanner(), []
        planner.set_up_planner({"param_groups": groups})
        for key, value in planner.state_dict.items():
            path: Any = (*prefix, *planner.mappings[key])
            if chunks.is_dense(value):
                found += chunks.pieces(path, value.shape, chunks.boxes_of_full(value))
            elif (data := objects.pickled(value)) is not None:
                found.append(chunks.Blob(path, data))
        return found

    def own_items(self, prefix: KeyPath, box_bytes: int) -> dict[Range, list[Item]]:
        """Return the items of this rank's sharded state, by parameter name and element range."""
        found: dict[Range, list[Item]] = {}
        for param, (region, state) in self._pieces.items():
            coordinates = region.layout.coordinates if isinstance(region, LocalRegion) else ()
            own = found[self.names[param], region.start, region.stop, coordinates] = []
            for key, value in state.items():
                path, at = (*prefix, *self._path(param, key)), region.of(key)
                shape = at.shape if at.whole else (at.stop - at.start,)
                is_part = not at.whole or (isinstance(at, LocalRegion) and bool(at.shape))
                if is_part and chunks.is_dense(value) and value.shape == shape:
                    boxes = chunks.boxes_of_piece(value, at, box_bytes // value.itemsize)
                    own += chunks.pieces(path, param.shape, boxes)
                # A value that is not cut, such as a step count, is written with the first piece
                # only.
                elif region.start == 0 and not any(coordinates):
                    own += chunks.items_of(path, value, box_bytes)
        return found
