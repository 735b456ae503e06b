"""The checks that ranks make together before an optimizer, or a new group, touches the model."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise._comm import Group, comparing, describe, read_scheme
from shardwise._optim.classes import check_can_be_sharded, is_elementwise
from shardwise._optim.probe import needs_neighbours
from shardwise._params import Options, check_parameters, listed, memory_order
from shardwise._utils import torch_private


def agree_on_optimizer(
    build: Callable[[], Optimizer], settings: Mapping[str, Any]
) -> tuple[Optimizer, Options, Group, bool]:
    """Collective. A fault on one rank raises on all, which would otherwise wait for it.

    The last result is that of `needs_neighbours`.
    """
    group = Group.resolve(settings.get("process_group"))
    with comparing(group, "models or optimizers") as facts:
        options, built = Options(**settings), build()
        check_can_be_sharded(built)
        facts += [*_facts_of(built.param_groups), *_settings_of(built, options, group)]
        with_neighbours = group.size > 1 and needs_neighbours(built)
        facts.append(f"a class that reads other parameters: {with_neighbours}")
        for param in listed(built.param_groups)[0][:1]:
            group.device = param.device
            _check_transport(options.transport, group, param.device)
    return built, options, group, with_neighbours


def agree_on_group(
    plain: Optimizer, groups: list[dict[str, Any]], new: dict[str, Any], group: Group
) -> dict[str, Any]:
    """Collective. The new group as the plain optimizer would complete it."""
    trial = torch_private.bare_copy(plain)
    trial.param_groups, trial.state = list(groups), defaultdict(dict)
    with comparing(group, "parameter groups") as facts:
        trial.add_param_group(new)
        check_can_be_sharded(trial)
        facts += _facts_of(trial.param_groups)
    return trial.param_groups[-1]


def _facts_of(groups: Sequence[Mapping[str, Any]]) -> list[str]:
    params, labels = listed(groups)
    check_parameters(params, labels)
    facts = [
        f"{label}: {describe(param)}, {param.device.type}, memory order {memory_order(param)}"
        + ("" if param.requires_grad else ", frozen")
        for param, label in zip(params, labels, strict=True)
    ]
    return [*facts, f"no more parameters, in {len(groups)} groups"]


def _settings_of(built: Optimizer, options: Options, group: Group) -> list[str]:
    levels = read_scheme(options.sharding_scheme, group)
    plain = {
        **vars(options),
        "process_group": None,
        "sharding_scheme": [(level.scale_factor, len(level.members)) for level in levels],
    }
    return [
        f"{type(built).__name__}, element-wise: {is_elementwise(type(built))}",
        *(f"{name}={value!r}" for name, value in plain.items()),
    ]


def _check_transport(choice: str, group: Group, device: torch.device) -> None:
    if group.size == 1:
        return
    if group.backend(device) is None:
        raise ValueError(
            f"The parameters are on {device}, which the process group has no backend for. Move "
            "the model to its device before you build the optimizer."
        )
    if choice in ("shared_memory", "point_to_point") and not group.is_gloo_on_cpu(device):
        raise ValueError(f"transport={choice!r} needs CPU tensors on gloo. Use transport='auto'.")
