"""Reading one optimizer's state, in the pieces that this rank holds."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import matching
from .boxes import boxes_of_whole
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
