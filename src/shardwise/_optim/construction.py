"""The checks that ranks make together before an optimizer, or a new group, touches the model."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._comm.group import Group
from shardwise._comm.sync import comparing, describe
from shardwise._comm.topology import read_scheme, read_shard_groups
from shardwise._optim.supported import check_can_be_sharded, is_elementwise, needs_neighbours
from shardwise._params.distribution import dtensors_in, is_fsdp_module, with_meshes
from shardwise._params.models import Holders
from shardwise._params.options import Options
from shardwise._params.parameters import listed
from shardwise._params.validation import OF_FSDP, UNKNOWN_DTENSOR, check_parameters
from shardwise._stage3 import api
from shardwise._stage3.parameter import is_sharded
from shardwise._stage3.store import sharded_models
from shardwise._stage3.weight import weight_of
from shardwise._utils import torch_private
from shardwise._utils.dtensors import is_dtensor
from shardwise._utils.modules import Ignored, holders_of
from shardwise._utils.strides import memory_order


class Agreement(NamedTuple):
    """What the ranks have found that they all build."""

    built: Optimizer
    options: Options
    # The ranks of `process_group`; with DTensors, also those of their meshes.
    group: Group
    holders: Holders
    # The result of `needs_neighbours`.
    with_neighbours: bool
    has_mesh: bool = False


def agree_on_optimizer(build: Callable[[], Optimizer], settings: Mapping[str, Any]) -> Agreement:
    """Build the plain optimizer, and check that all ranks have built the same. Collective.

    A fault on one rank raises on all, which would otherwise wait for it.
    """
    group = Group.resolve(settings.get("process_group"))
    module = settings.get("module")
    is_given = settings.get("stage") == 3 and isinstance(module, torch.nn.Module)
    if module is not None and is_given and any(param.is_meta for param in module.parameters()):
        api.shard_parameters(module, **Options(**settings).of_parameters())
    with comparing(group, "models or optimizers") as facts:
        options, built = Options(**settings), build()
        options = _with_sharded_weights(options, listed(built.param_groups)[0], group)
        if options.overlap_gather and options.stage != 3:
            _check_module(options.module, listed(built.param_groups)[0])
        check_can_be_sharded(built)
        agreement = _describe(built, options, group, facts)
        params = listed(built.param_groups)[0]
        dtensors = _dtensors_of(params, agreement.holders, options, group)
        facts.append(f"{len(dtensors)} DTensors")
    if not dtensors:
        return agreement
    everyone = with_meshes(group, dtensors)
    if everyone is group and not any(map(is_dtensor, params)):
        return agreement
    with comparing(everyone, "models or optimizers") as facts:
        _check_mesh_options(options, spans_more=everyone is not group)
        agreement = _describe(built, options, everyone, facts)
        if agreement.with_neighbours:
            raise ValueError(
                f"{type(built).__name__} reads parameters that it does not update, so it cannot be "
                "sharded in a model with DTensors. Use it unsharded."
            )
    return agreement._replace(has_mesh=True)


def _describe(built: Optimizer, options: Options, group: Group, facts: list[str]) -> Agreement:
    """Add the facts that the ranks of `group` must share."""
    params = listed(built.param_groups)[0]
    holders = Holders(params, _given_models(options, params), group)
    facts += [*_facts_of(built.param_groups, holders.ignored), *_settings_of(built, options, group)]
    with_neighbours = group.size > 1 and needs_neighbours(built)
    facts.append(f"a class that reads other parameters: {with_neighbours}")
    for param in islice(
        chain(params, options.module.parameters() if options.module is not None else ()), 1
    ):
        group.device = param.device
        _check_transport(options.transport, group, param.device)
    return Agreement(built, options, group, holders, with_neighbours)


def _dtensors_of(
    params: list[Tensor], holders: Holders, options: Options, group: Group
) -> list[Tensor]:
    """Return the DTensors whose meshes the optimizer must span: its own, and its model's."""
    if "torch.distributed.tensor" not in sys.modules or group.process_group is None:
        return []
    own = list(filter(is_dtensor, params))
    is_part = group.size < dist.get_world_size()
    if not (own or is_part):
        return []
    found = holders.holders if group.size > 1 else holders_of(params)
    for module, places in found:
        if is_fsdp_module(module) and any(is_dtensor(params[place]) for place in places):
            raise ValueError(f"Cannot shard a parameter of {type(module).__name__}: it {OF_FSDP}.")
    if not is_part or options.stage == 3 or options.sharding_scheme is not None:
        return own
    of_models = dtensors_in([module for module, _ in found])
    return list({id(tensor): tensor for tensor in (*own, *of_models.values())}.values())


def _check_mesh_options(options: Options, spans_more: bool) -> None:
    if options.stage == 3 and spans_more:
        raise ValueError(
            "Stage 3 does not shard weights beside tensor parallelism, nor beside any DTensor "
            "whose mesh has ranks outside process_group. Use stage=2."
        )
    is_hybrid = options.shard_group_size or getattr(options.process_group, "ndim", 1) > 1
    if is_hybrid or options.sharding_scheme is not None:
        raise ValueError(
            "Hybrid sharding and sharding_scheme do not work with DTensors. Leave them out, and "
            'pass one dimension as process_group, such as mesh["dp"].'
        )
    if options.overlap_gather and options.stage != 3:
        raise ValueError("overlap_gather does not work with DTensors. Leave it out.")


def _given_models(options: Options, params: list[Tensor]) -> list[nn.Module]:
    """Return `module`, or else the models that were given to `shard_parameters`."""
    return sharded_models(params) if options.module is None else [options.module]


def _with_sharded_weights(options: Options, params: list[Tensor], group: Group) -> Options:
    """Return the options; with stage 3 and the weights' own, if those are sharded already."""
    module = options.module if options.stage != 1 else None
    sharded = [param for param in params if is_sharded(param)]
    if sharded and options.stage in (1, 2):
        raise ValueError(
            f"These parameters are sharded, which is stage 3, but stage is {options.stage}. Pass "
            "stage=3 and module=model."
        )
    if not sharded and options.stage != 3:
        return options
    if module is None and not (sharded and all(weight_of(param).block for param in sharded)):
        raise ValueError("Stage 3 needs the model whose weights it shards: pass module=model.")
    inside = set() if module is None else set(module.parameters())
    if module is not None:
        _check_module(module, params)
    options = api.inherit(options, [*sharded, *(module.parameters() if inside and module else ())])
    if Group.resolve(options.process_group).process_group is not group.process_group:
        raise ValueError("These weights are sharded over a process_group. Pass that one here too.")
    api.require_placed_as(options, (param for param in sharded if param not in inside))
    return options


def _check_module(module: torch.nn.Module | None, params: list[Tensor]) -> None:
    if module is None:
        raise ValueError("overlap_gather needs the model whose blocks wait: pass module=model.")
    if set(module.parameters()).isdisjoint(params):
        raise ValueError("module holds none of the optimizer's parameters. Pass their model.")


def agree_on_group(
    plain: Optimizer,
    groups: list[dict[str, Any]],
    new: dict[str, Any],
    group: Group,
    models: list[nn.Module],
    has_mesh: bool,
) -> tuple[dict[str, Any], Holders]:
    """Return the new group as the plain optimizer would complete it, if all ranks agree.

    Collective.
    """
    trial = torch_private.bare_copy(plain)
    trial.param_groups, trial.state = list(groups), defaultdict(dict)
    with comparing(group, "parameter groups") as facts:
        trial.add_param_group(new)
        check_can_be_sharded(trial)
        if not has_mesh and any(map(is_dtensor, trial.param_groups[-1]["params"])):
            raise ValueError(f"Cannot shard a parameter of the new group: {UNKNOWN_DTENSOR}.")
        holders = Holders(listed(trial.param_groups)[0], models, group)
        facts += _facts_of(trial.param_groups, holders.ignored)
    return trial.param_groups[-1], holders


def _facts_of(groups: Sequence[Mapping[str, Any]], ignored: Ignored) -> list[str]:
    params, labels = listed(groups)
    check_parameters(params, labels)
    facts = []
    for param, label in zip(params, labels, strict=True):
        if param in ignored:
            api.require_never_copied(param, label)
            facts.append(f"a parameter that is each rank's own, {param.dtype}, {param.device.type}")
        else:
            facts.append(
                f"{label}: {describe(param)}, {param.device.type}, memory order "
                f"{memory_order(param)}{'' if param.requires_grad else ', frozen'}"
            )
    return [*facts, f"no more parameters, in {len(groups)} groups"]


def _settings_of(built: Optimizer, options: Options, group: Group) -> list[str]:
    levels = read_scheme(options.sharding_scheme, group)
    plain = {
        **vars(options),
        "process_group": read_shard_groups(options.process_group, options.shard_group_size, group),
        "module": options.module is not None and options.stage != 3,
        "sharding_scheme": [(level.scale_factor, len(level.ranks)) for level in levels],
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
