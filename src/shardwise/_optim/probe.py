"""Finds, by stepping tiny tensors, a class whose update of one tensor depends on the others."""

import copy
import inspect
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._optim.classes import ACROSS_PARAMETERS, group_of_some
from shardwise._utils import torch_private

_TENSORS_A_GROUP, _WIDTH = 4, 8
# One for each step: above and below any likely threshold.
_GRADIENT_SIZES = (30.0, 0.01, 1.0)


def require_separable(built: Optimizer) -> None:
    """A class passes if it cannot be built again, fails on tiny tensors, or communicates itself."""
    kind = type(built)
    if kind.__module__.startswith(("torch.optim.", "shardwise.")):
        return
    is_separable = True
    with suppress(Exception), _without_traces(built):
        is_separable = _is_separable(built)
    if not is_separable:
        raise ValueError(
            f"{kind.__name__} cannot be sharded: in a trial, its update of one tensor depended on "
            f"the other tensors. So it {ACROSS_PARAMETERS}. Use it unsharded, with DDP."
        )


def _is_separable(built: Optimizer) -> bool:
    with torch_private.NoCollectives():  # type: ignore[no-untyped-call]
        together = _trial(built)
    places = range(len(together))
    if _agree(together, _trial(built, seed=1)):
        return all(_agree([together[n]], [_trial(built, alone=n)[n]]) for n in places)
    # It draws random numbers, and would draw others for a tensor alone. So vary the rest instead.
    return not _agree(together, _trial(built)) or all(
        _agree([together[n]], [_trial(built, unvaried=n)[n]]) for n in places
    )


def _trial(
    built: Optimizer, seed: int = 0, alone: int | None = None, unvaried: int | None = None
) -> list[list[Tensor]]:
    """For each tiny tensor, how far it moved and its state.

    Only the one at `alone` is stepped, as on a rank. All but `unvaried` get other values.
    """
    values, groups = torch.Generator().manual_seed(0), []

    def draw(like: Tensor, number: int, size: float) -> Tensor:
        shape = [min(length, _WIDTH) for length in like.shape]
        drawn = torch.randn(shape, generator=values, device="cpu") * size
        varied = drawn if unvaried in (None, number) else 7 * drawn + size
        return varied.to(like.device, torch.promote_types(like.dtype, torch.float32))

    params: list[Tensor] = []
    for group in built.param_groups[:_TENSORS_A_GROUP]:
        places = _sample(group["params"])
        first = len(params)
        for real in (group["params"][place] for place in places):
            params.append(nn.Parameter(draw(real, len(params), 1.0), real.requires_grad))
        options = group_of_some({**group, "lr": group.get("lr") or 1e-3}, places, built)
        options = {key: _own_copy(value) for key, value in options.items()}
        groups.append({**options, "params": params[first:]})
    _seed(seed)
    optimizer, before = _build_again(built, groups), [param.detach().clone() for param in params]
    for group in optimizer.param_groups if alone is not None else ():
        places = [n for n, param in enumerate(group["params"]) if param is params[alone or 0]]
        own = [group["params"][place] for place in places]
        group.update(group_of_some(group, places, built), params=own)
    for step, size in enumerate(_GRADIENT_SIZES):
        for number, param in enumerate(params):
            grad = draw(param, number, size * (1 + (number + step) % 3))
            param.grad = grad if param.requires_grad else None
        with torch.no_grad():
            torch_private.step_without_hooks(optimizer)
    return [
        [param.detach() - start, *filter(torch.is_tensor, optimizer.state.get(param, {}).values())]
        for param, start in zip(params, before, strict=True)
    ]


def _sample(params: list[Tensor]) -> list[int]:
    """Neighbours, from just before the first that trains."""
    first = next((place for place, param in enumerate(params) if param.requires_grad), 0)
    return list(range(len(params)))[max(first - 1, 0) :][:_TENSORS_A_GROUP]


def _own_copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)


def _build_again(built: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """From its defaults, and the attributes that are named like its other arguments."""
    _, *arguments = inspect.signature(type(built)).parameters.values()
    known = {**vars(built), **built.defaults}
    given = {each.name: known[each.name] for each in arguments if each.name in known}
    if any(each.kind is each.VAR_KEYWORD for each in arguments):
        with suppress(TypeError):
            return type(built)(groups, **{**built.defaults, **given})
    return type(built)(groups, **{name: _own_copy(value) for name, value in given.items()})


def _agree(first: list[list[Tensor]], second: list[list[Tensor]]) -> bool:
    """Beyond what a kernel for lists may round differently."""
    for ours, theirs in zip(first, second, strict=True):
        if len(ours) != len(theirs):
            return False
        for one, other in zip(ours, theirs, strict=True):
            one, other = (each.cpu().to(torch.complex128).nan_to_num() for each in (one, other))
            if (one - other).norm() > 1e-3 * one.norm() + 1e-6:
                return False
    return True


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def _without_traces(built: Optimizer) -> Iterator[None]:
    """The script's random numbers, and its warnings, are those that it would have had."""
    device = next(param.device for group in built.param_groups for param in group["params"])
    devices = [] if device.type == "cpu" else [device]
    kind = {} if device.type == "cpu" else {"device_type": device.type}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices, **kind), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
