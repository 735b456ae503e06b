"""A model's entries under names that do not depend on how it is wrapped."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardwise._utils.modules import Ignored

from .files import CheckpointError

Models = nn.Module | Mapping[str, nn.Module] | None


def _bare_key(root: nn.Module, key: str) -> str:
    """The key without the steps that DDP and torch.compile add, at any depth."""
    module: nn.Module | None = root
    kept = []
    for step in key.split("."):
        wraps = isinstance(module, DistributedDataParallel | nn.DataParallel)
        if not (step == "_orig_mod" or (wraps and step == "module")):
            kept.append(step)
        module = None if module is None else module._modules.get(step)
    return ".".join(kept)


def parameters_in(model: Models) -> list[Tensor]:
    modules = model.values() if isinstance(model, Mapping) else [model]
    return [p for each in modules if isinstance(each, nn.Module) for p in each.parameters()]


def _check_storable(name: str, value: Any) -> None:
    if nn.parameter.is_lazy(value):
        raise CheckpointError(f"{name!r} is not initialised yet. Run one forward pass first.")
    if isinstance(value, torch.Tensor) and value.is_meta:
        raise CheckpointError(
            f"{name!r} is on the meta device. Call model.to_empty(...) or "
            "shardwise.shard_parameters(model) first."
        )
    if isinstance(value, torch.Tensor) and hasattr(value, "device_mesh"):
        raise CheckpointError(f"{name!r} is a DTensor. Use torch.distributed.checkpoint for it.")


class ModelState:
    """One or several modules. `entries` are their live state-dict values."""

    def __init__(self, model: Models) -> None:
        named = dict(model) if isinstance(model, Mapping) else {}
        for name, module in named.items():
            if not (isinstance(name, str) and name and isinstance(module, nn.Module)):
                raise TypeError(f"model must map names to modules, not {name!r} to {type(module)}")
        if not (model is None or isinstance(model, Mapping | nn.Module)):
            raise TypeError(f"model must be a module or a dict of modules, not {type(model)}")
        self.module_names = list(named)
        self._modules = {f"{name}.": module for name, module in named.items()}
        if isinstance(model, nn.Module):
            self._modules[""] = model
        self.entries: dict[str, Any] = {}
        self._sources: list[tuple[nn.Module, dict[str, Any], dict[str, str]]] = []
        for prefix, module in self._modules.items():
            state = module.state_dict(keep_vars=True)
            names = {key: prefix + _bare_key(module, key) for key in state}
            for key, name in names.items():
                if name in self.entries:
                    raise CheckpointError(f"Two of the model's entries are both named {name!r}.")
                _check_storable(name, state[key])
                self.entries[name] = state[key]
            self._sources.append((module, state, names))
        self.ignored = Ignored(self._modules.values())
        self._first_names: dict[int, str] = {}
        for name, value in self.entries.items():
            if isinstance(value, nn.Parameter):
                self._first_names.setdefault(id(value), name)

    def name_of(self, param: Any) -> str | None:
        """A parameter's name, the first if it is tied; None for anything else."""
        return self._first_names.get(id(param))

    def name_in_module(self, param: Any) -> str | None:
        """Without the name of its module, where there are several."""
        name = self.name_of(param)
        return name and next(name[len(each) :] for each in self._modules if name.startswith(each))

    def is_resizable(self, name: str) -> bool:
        """torch's quantization observers take the shapes of their buffers from what they load."""
        for module, _, names in self._sources:
            for key in (key for key in names if names[key] == name):
                owner = dict(module.named_modules()).get(key.rpartition(".")[0])
                is_buffer = not isinstance(self.entries[name], nn.Parameter)
                return is_buffer and type(owner).__module__.startswith("torch.ao.quantization.")
        return False

    def covers(self, name: str) -> bool:
        """Whether a saved name belongs under one of these modules."""
        return name.startswith(tuple(self._modules))

    def install(self, values: Mapping[str, Any]) -> None:
        """Hand the modules their entries, so that their hooks and `set_extra_state` run."""
        for module, state, names in self._sources:
            for key, name in names.items():
                if name in values:
                    state[key] = values[name]
            packed = tuple(f"{key}." for key in state if hasattr(state[key], "quant_state"))
            scales = {key: state.pop(key) for key in list(state) if key.startswith(packed)}
            module.load_state_dict(state)
            if scales:
                _require_taken(module, scales)


def _require_taken(module: nn.Module, scales: Mapping[str, Tensor]) -> None:
    """bitsandbytes saves these beside a 4-bit weight, and loads none. Most were read in place."""
    live = module.state_dict(keep_vars=True)
    for key in (key for key in scales if not torch.equal(live[key], scales[key])):
        raise CheckpointError(
            f"The checkpoint's {key!r} differs from the model's, and bitsandbytes cannot load it. "
            "Build the model from the same weights, quantized in the same way."
        )
