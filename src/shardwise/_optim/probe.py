"""Finds, in trials, whether a class can update some tensors without the others."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from shardwise._optim.sequences import PerParameterKeys, select
from shardwise._optim.supported import (
    ACROSS_PARAMETERS,
    CommunicationError,
    is_elementwise,
    is_stock,
    lease_collective_guard,
)
from shardwise._optim.trial import Edit, ParamGroup, Trial, TrialError
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU

_GROUPS, _TRAINED_A_GROUP = 4, 3


def needs_neighbours(built: Optimizer) -> bool:
    """Whether a rank must list the other parameters too, without gradients. Raises if in vain."""
    kind = type(built)
    if is_stock(kind) or kind.__module__.startswith("shardwise."):
        return False
    lease_collective_guard(built)  # now, or its error would pass for a trial that failed
    # The count also shows a collective that a thread makes, or that bypasses torch's dispatcher.
    collectives = torch_private.collective_count(dist.group.WORLD)
    groups, keys = _sample(built)
    if not groups:
        return False
    try:
        trial, together = Trial.first_that_runs(built, groups)
    except TrialError as error:
        _not_judged(built, f"it failed on small tensors ({error})", error)
        return False
    finally:
        if torch_private.collective_count(dist.group.WORLD) != collectives:
            raise CommunicationError(kind)

    places = range(len(together.own))
    is_seeded = trial.run().agrees(together, places)
    if not is_seeded:  # a device's kernels need not repeat themselves
        with suppress(TrialError):
            trial = replace(trial, device=CPU)
            is_seeded = (together := trial.run()).agrees(trial.run(), places)
    if not is_seeded:
        _not_judged(built, "two runs from one seed gave different results")
        return False

    def agrees(place: int, edit: Edit | None = None) -> bool:
        with suppress(TrialError):
            result = trial.run(edit, only=place)
            # An entry that it makes for a neighbour would be saved as if it were up to date.
            return result.agrees(together, [place], () if edit else result.shared)
        return False

    def agrees_alone(place: int) -> bool:
        """A class that fails on an empty group does so loudly, and only on a rank that has one."""
        edits = (partial(_list_one, place, keys, keeps_empty) for keeps_empty in (True, False))
        return any(agrees(place, edit) for edit in edits)

    if trial.run(seed=1).agrees(together, places):
        if all(map(agrees_alone, places)):
            return False
        if not is_elementwise(kind) and all(map(agrees, places)):
            return True
    # It draws random numbers, and would draw others for a tensor alone.
    elif all(trial.run(unvaried=place).agrees(together, [place]) for place in places):
        return False
    raise ValueError(
        f"{kind.__name__} cannot be sharded: in a trial, its update of one tensor depended on "
        f"the other tensors. So it {ACROSS_PARAMETERS}. Use it unsharded, with DDP."
    )


def _not_judged(built: Optimizer, reason: str, cause: Exception | None = None) -> None:
    kind = type(built)
    if is_elementwise(kind):  # the user has vouched for it
        return
    problem = (
        f"A trial could not show that {kind.__name__} updates each tensor without the others, "
        f"since {reason}."
    )
    if list(inspect.signature(kind.step).parameters)[1:] not in ([], ["closure"]):
        # Only the script knows what to give its `step`.
        warnings.warn(f"{problem} If it does not, sharding changes its result.", stacklevel=2)
        return
    raise ValueError(
        f"{problem} Use it unsharded, with DDP; or, if it updates each element from that "
        "element's own values, declare that with shardwise.register_elementwise."
    ) from cause


def _sample(built: Optimizer) -> tuple[list[ParamGroup], list[list[str]]]:
    """The first few groups, and one of each other kind; with their keys to cut."""
    groups: list[ParamGroup] = []
    cut, seen, keys = [], set(), PerParameterKeys()
    for number, group in enumerate(built.param_groups):
        places, kind = _first_trained(group["params"]), _kind_of(group)
        if places and (len(groups) < _GROUPS or kind not in seen):
            seen.add(kind)
            cut.append(["params", *keys.of(built, number, group)])
            groups.append(select(group, cut[-1], places))
    return groups, cut


def _kind_of(group: Mapping[str, Any]) -> frozenset[tuple[str, Any]]:
    """Its keys and switches, by which a class chooses an algorithm. Its name is neither."""
    return frozenset(
        (key, value if isinstance(value, bool | str) and "name" not in key else None)
        for key, value in group.items()
    )


def _first_trained(params: list[Tensor]) -> list[int]:
    """Each with the one before it, which may be its frozen partner."""
    trained = [place for place, param in enumerate(params) if param.requires_grad]
    return sorted({max(at - back, 0) for at in trained[:_TRAINED_A_GROUP] for back in (0, 1)})


def _list_one(
    place: int,
    keys: list[list[str]],
    keeps_empty: bool,
    groups: list[ParamGroup],
    params: Sequence[Tensor],
) -> None:
    """Leave only that tensor in the groups, as on a rank that holds no other."""
    for group, cut in zip(groups, chain(keys, repeat(["params"])), strict=False):
        own = [at for at, param in enumerate(group["params"]) if param is params[place]]
        group.update(select(group, cut, own))
    groups[:] = [group for group in groups if keeps_empty or group["params"]]
