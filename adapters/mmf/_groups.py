"""The parameter groups that a model asks for."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ._values import Config, as_omegaconf, plain

Groups = list[dict[str, Any]]

_NAMES_SHOWN = 10  # enough to recognize the module, in a message of a few lines


def layers_of(model: nn.Module) -> Iterator[nn.Module]:
    """The model, then what each wrapper (DDP, DataParallel, torch.compile) holds."""
    yield model
    inner = getattr(model, "_orig_mod", None)
    if inner is None and isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        inner = model.module
    if inner is not None:
        yield from layers_of(inner)


def is_under_ddp(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.parallel.DistributedDataParallel) for layer in layers_of(model))


def parameter_groups(model: nn.Module, config: Config, section: dict[str, Any]) -> Groups:
    """The model's parameter groups, as new dicts, since an optimizer writes defaults into them."""
    given = _requested(model, config, section)
    if isinstance(given, torch.Tensor | Mapping):
        given = [given]
    if given is None or isinstance(given, set):
        raise TypeError(
            "get_optimizer_parameters must return parameters or groups in a fixed order, such as "
            f"a list, not {type(given).__name__}."
        )
    entries = list(given)
    if not any(isinstance(entry, Mapping) for entry in entries):
        entries = [{"params": entries}]
    groups = [_group(entry) for entry in entries]
    if not any(group["params"] for group in groups):
        raise ValueError("The model gives the optimizer no parameters, so nothing would train.")
    if not section["allow_unused_parameters"]:
        _refuse_left_out(model, groups)
    return groups


def _requested(model: nn.Module, config: Config, section: dict[str, Any]) -> Any:
    for layer in layers_of(model):
        choose: Any = getattr(layer, "get_optimizer_parameters", None)
        if choose is not None:
            # Models written for MMF read `config.optimizer.params.lr` and expect a number.
            if isinstance(config, dict):
                config = as_omegaconf({**config, "optimizer": section})
            return choose(config)
    return model.parameters()


def _group(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, Mapping) or "params" not in entry:
        raise TypeError(
            "get_optimizer_parameters must return only parameters, or only dicts that each have "
            f"the key 'params', but one entry is {entry!r:.60}."
        )
    params = entry["params"]
    if isinstance(params, set):
        raise TypeError("A group's 'params' must be a list: a set's order differs between ranks.")
    options = {key: plain(value) for key, value in entry.items() if key != "params"}
    return {"params": [params] if isinstance(params, torch.Tensor) else list(params), **options}


def _refuse_left_out(model: nn.Module, groups: Groups) -> None:
    # torch also takes (name, parameter) pairs.
    held = {id(p[1] if isinstance(p, tuple) else p) for group in groups for p in group["params"]}
    names = [n for n, p in model.named_parameters() if p.requires_grad and id(p) not in held]
    if names:
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        raise ValueError(
            f"get_optimizer_parameters leaves out trainable parameters: "
            f"{', '.join(names[:_NAMES_SHOWN])}{more}. Add them to a group, freeze them, or set "
            "optimizer.allow_unused_parameters to true."
        )
