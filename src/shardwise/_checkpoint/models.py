"""A model's entries under names that do not depend on how it is wrapped."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardwise._utils.dtensors import is_dtensor, layout_of, local_of
from shardwise._utils.modules import Ignored

from . import chunks
from .files import CheckpointError

Models = nn.Module | Mapping[str, nn.Module] | None


def _bare_key(root: nn.Module, key: str) -> str:
    """Return a state-dict key without the components that DDP and torch.compile add to it."""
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
    if is_dtensor(value):
        try:
            layout_of(value)
        except ValueError as error:
            raise CheckpointError(f"{name!r} is a DTensor that {error}.") from None
        if not chunks.is_dense(value):
            raise CheckpointError(
                f"{name!r} is a DTensor of {type(local_of(value)).__name__}. Use "
                "torch.distributed.checkpoint for it."
            )


class ModelState:
    """The state dicts of one or several modules, under the names that a checkpoint uses.

    A name is the state-dict key without what DDP and torch.compile add, prefixed with the module's
    name if a dict of modules was given. So it is the same however the model is wrapped. `entries`
    maps each name to its value in `state_dict(keep_vars=True)`. For an ordinary parameter or buffer
    that is the live tensor, so writing into it changes the model.
    """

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
        """Return a parameter's name (the first, if it is tied), or None for any other value."""
        return self._first_names.get(id(param))

    def parameter_names(self) -> list[str]:
        """Return the names of the parameters that are not each rank's own."""
        names = self._first_names.values()
        return [name for name in names if self.entries[name] not in self.ignored]

    def name_in_module(self, param: Any) -> str | None:
        """Return a parameter's name without the prefix that a dict of modules gives it."""
        name = self.name_of(param)
        return name and next(name[len(each) :] for each in self._modules if name.startswith(each))

    def is_resizable(self, name: str) -> bool:
        """Return whether an entry may be loaded from a tensor of another shape.

        Only buffers of torch's quantisation modules may: observers resize them to fit what they
        load.
        """
        for module, _, names in self._sources:
            for key in (key for key in names if names[key] == name):
                owner = dict(module.named_modules()).get(key.rpartition(".")[0])
                is_buffer = not isinstance(self.entries[name], nn.Parameter)
                return is_buffer and type(owner).__module__.startswith("torch.ao.quantization.")
        return False

    def covers(self, name: str) -> bool:
        """Return whether a saved name belongs under one of these modules."""
        return name.startswith(tuple(self._modules))

    def install(self, values: Mapping[str, Any]) -> None:
        """Call each module's `load_state_dict`, so that load hooks and `set_extra_state` run.

        `values` holds the entries that were not read in place. All others are passed as they are.
        """
        for module, state, names in self._sources:
            for key, name in names.items():
                if name in values:
                    state[key] = values[name]
            for key in _quantisation_keys(state):
                del state[key]
            module.load_state_dict(state)

    def unloadable(self) -> set[str]:
        """Return the names of the entries that a load cannot change, and so must find equal.

        They are the parts of a 4-bit weight's quantisation state that `state_dict` builds anew.
        """
        found = set()
        for module, state, names in self._sources:
            if keys := _quantisation_keys(state):
                again = module.state_dict(keep_vars=True)
                found |= {names[k] for k in keys if state[k].data_ptr() != again[k].data_ptr()}
        return found


def _quantisation_keys(state: Mapping[str, Any]) -> list[str]:
    """Return the keys that bitsandbytes saves beside a 4-bit weight, and does not load."""
    packed = tuple(f"{key}." for key in state if hasattr(state[key], "quant_state"))
    return [key for key in state if key.startswith(packed)]
