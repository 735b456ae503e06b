"""Reading one optimizer's state, in the pieces that this rank holds."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise._state import MASTER_KEY, Region, ShardedState

from . import matching
from .boxes import Box, boxes_of_range, boxes_of_whole
from .items import KeyPath
from .models import ModelState
from .optimizers import parameters_of, sharded_state
from .reader import Checkpoint

# These describe the run that loads, and a saved choice may not even work on its device.
_OWN_OPTIONS = ("fused", "foreach", "capturable", "param_names")


def _hyperparameters(saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    group = {key: value for key, value in saved.items() if key not in _OWN_OPTIONS}
    for key, value in live.items():
        if key in _OWN_OPTIONS or (key not in group and key != "params"):
            group[key] = value
        elif isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
            group[key] = group[key].to(value.device)
    return group


def _boxes(piece: Tensor, region: Region) -> list[Box]:
    if region.whole:
        return boxes_of_whole(piece)
    return boxes_of_range(piece, region.shape, region.order, region.start)


class OptimizerLoad:
    """Construction checks that the checkpoint fits; only `run` changes the optimizer."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        optimizer: Optimizer,
        models: ModelState,
        strict: bool,
    ) -> None:
        self._checkpoint, self._name, self._optimizer = checkpoint, name, optimizer
        self._names = matching.match_parameters(checkpoint, name, optimizer, models, strict)
        self._keys = checkpoint.state_keys(name)
        saved, self._shared, self._other = checkpoint.optimizer_objects(name)
        self._groups = [
            _hyperparameters(*pair) for pair in zip(saved, optimizer.param_groups, strict=True)
        ]

    def _paths(self, param: Tensor) -> dict[str, KeyPath]:
        name = self._names[param]
        return {
            key: self._checkpoint.state_path(self._name, name, key)
            for key in self._keys.get(name, ())
        }

    def run(self, with_model: Collection[str]) -> None:
        """`with_model` names the weights that have just been loaded."""
        sharded = sharded_state(self._optimizer)
        if sharded is None:
            self._run_plain()
        else:
            self._run_sharded(sharded, with_model)

    def _master_source(self, param: Tensor, with_model: Collection[str]) -> KeyPath | None:
        """The saved master, or else a loaded weight that was saved more precisely than `param`."""
        name = self._names[param]
        if master := self._checkpoint.master_path(self._name, name):
            return master
        if name not in with_model or not (param.requires_grad or name in self._keys):
            return None
        path = self._checkpoint.finest_copy(name)
        stored = self._checkpoint.template(path)
        return path if stored is not None and stored.dtype != param.dtype else None

    def _run_sharded(self, sharded: ShardedState, with_model: Collection[str]) -> None:
        sources = {param: self._master_source(param, with_model) for param in self._names}
        held = [param for param in sources if sources[param] or self._paths(param)]
        # The old state is dropped before its successor is read, so that it is never held twice.
        sharded.install({}, self._groups, self._shared, self._other)
        state = {
            param: {
                key: self._read(path, param, region) for key, path in self._paths(param).items()
            }
            for param, region in sharded.regions(held).items()
        }
        sharded.install(state, self._groups, self._shared, self._other)
        # The masters exist already, and are read into their own memory.
        for param, (region, entry) in sharded.local().items():
            if MASTER_KEY in entry and (source := sources[param]):
                self._checkpoint.read_into(source, _boxes(entry[MASTER_KEY], region))

    def _read(self, path: KeyPath, param: Tensor, region: Region) -> Any:
        stored = self._checkpoint.template(path)
        if region.whole or stored is None or stored.shape != param.shape:
            return self._read_whole(path, param)
        piece = torch.empty(region.stop - region.start, dtype=stored.dtype, device=param.device)
        self._checkpoint.read_into(path, _boxes(piece, region))
        return piece

    def _read_whole(self, path: KeyPath, param: Tensor) -> Any:
        stored = self._checkpoint.template(path)
        if stored is None or stored.shape != param.shape or not param.dim():
            return self._checkpoint.read(path)
        # Fused kernels need the state to have the parameter's strides.
        tensor = torch.empty_like(param, dtype=stored.dtype)
        self._checkpoint.read_into(path, boxes_of_whole(tensor))
        return tensor

    def _run_plain(self) -> None:
        state, start = dict(self._shared), 0
        for index, param in enumerate(parameters_of(self._optimizer)):
            # Dropped before its successor is read, so that the state is never held twice.
            self._optimizer.state.pop(param, None)
            if paths := self._paths(param):
                state[index] = {key: self._read_whole(path, param) for key, path in paths.items()}
        for group, live in zip(self._groups, self._optimizer.param_groups, strict=True):
            group["params"] = list(range(start, start + len(live["params"])))
            start += len(live["params"])
        self._optimizer.load_state_dict(
            {"state": state, "param_groups": self._groups, **self._other}
        )
