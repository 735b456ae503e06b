"""Finds, by stepping tiny tensors, whether a class's update of one tensor depends on the others."""

import copy
import inspect
import random
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._optim.classes import (
    ACROSS_PARAMETERS,
    group_of_some,
    is_elementwise,
    shared_entries,
)
from shardwise._utils import torch_private

_GROUPS, _TRAINED_A_GROUP, _WIDTH = 4, 3, 8
# One for each step: above and below any likely threshold.
_GRADIENT_SIZES = (30.0, 0.01, 1.0)


@dataclass
class _Result:
    """For each tiny tensor, how far it moved and its state; and the state under other keys."""

    own: list[list[Tensor]]
    shared: dict[Any, list[Tensor]]

    def agrees(self, other: "_Result", places: Iterable[int], keys: Iterable[Any] = ()) -> bool:
        pairs = [(self.own[place], other.own[place]) for place in places]
        pairs += [(self.shared[key], other.shared.get(key, [])) for key in keys]
        return all(len(a) == len(b) and all(map(_is_close, a, b)) for a, b in pairs)


def needs_neighbours(built: Optimizer) -> bool:
    """Whether a rank must list the other parameters too, without gradients. Raises if in vain.

    A class passes if it cannot be built again, fails on tiny tensors, or communicates itself.
    """
    kind = type(built)
    if kind.__module__.startswith(("torch.optim.", "shardwise.")):
        return False
    is_separable, neighbours_suffice = True, False
    with suppress(Exception), _without_traces(built):
        with torch_private.NoCollectives():  # type: ignore[no-untyped-call]
            together = _trial(built)
        places = range(len(together.own))
        if _trial(built, seed=1).agrees(together, places):
            is_separable = all(_trial(built, alone=n).agrees(together, [n]) for n in places)
            if not is_separable and not is_elementwise(kind):
                trials = [_trial(built, alone=n, keeps_neighbours=True) for n in places]
                # An entry that it makes for a neighbour would be saved as if it were up to date.
                neighbours_suffice = all(
                    trial.agrees(together, [n], trial.shared) for n, trial in enumerate(trials)
                )
        elif _trial(built).agrees(together, places):
            # It draws random numbers, and would draw others for a tensor alone.
            is_separable = all(_trial(built, unvaried=n).agrees(together, [n]) for n in places)
    if not is_separable and not neighbours_suffice:
        raise ValueError(
            f"{kind.__name__} cannot be sharded: in a trial, its update of one tensor depended on "
            f"the other tensors. So it {ACROSS_PARAMETERS}. Use it unsharded, with DDP."
        )
    return neighbours_suffice


def _trial(
    built: Optimizer,
    seed: int = 0,
    alone: int | None = None,
    unvaried: int | None = None,
    keeps_neighbours: bool = False,
) -> _Result:
    """Only the tensor at `alone` is stepped, as on a rank. All but `unvaried` get other values."""
    values, groups = torch.Generator().manual_seed(0), []

    def draw(like: Tensor, number: int, size: float) -> Tensor:
        shape = [min(length, _WIDTH) for length in like.shape]
        drawn = torch.randn(shape, generator=values, device="cpu") * size
        varied = drawn if unvaried in (None, number) else 7 * drawn + size
        return varied.to(like.device, torch.promote_types(like.dtype, torch.float32))

    params: list[Tensor] = []
    for group in built.param_groups[:_GROUPS]:
        places = _sample(group["params"])
        first = len(params)
        for real in (group["params"][place] for place in places):
            params.append(nn.Parameter(draw(real, len(params), 1.0), real.requires_grad))
        options = group_of_some({**group, "lr": group.get("lr") or 1e-3}, places, built)
        options = {key: _own_copy(value) for key, value in options.items()}
        groups.append({**options, "params": params[first:]})
    _seed(seed)
    optimizer, before = _build_again(built, groups), [param.detach().clone() for param in params]
    for group in optimizer.param_groups if alone is not None and not keeps_neighbours else ():
        places = [n for n, param in enumerate(group["params"]) if param is params[alone or 0]]
        own = [group["params"][place] for place in places]
        group.update(group_of_some(group, places, built), params=own)
    for step, size in enumerate(_GRADIENT_SIZES):
        for number, param in enumerate(params):
            grad = draw(param, number, size * (1 + (number + step) % 3))
            param.grad = grad if param.requires_grad and alone in (None, number) else None
        with torch.no_grad():
            torch_private.step_without_hooks(optimizer)
    own = [
        [param.detach() - start, *_tensors_in(optimizer.state.get(param))]
        for param, start in zip(params, before, strict=True)
    ]
    return _Result(own, {k: _tensors_in(v) for k, v in shared_entries(optimizer.state).items()})


def _tensors_in(entry: Any) -> list[Tensor]:
    return list(filter(torch.is_tensor, entry.values() if isinstance(entry, dict) else [entry]))


def _sample(params: list[Tensor]) -> list[int]:
    """The first few that train, each with the one before it, which may be its frozen partner."""
    trained = [place for place, param in enumerate(params) if param.requires_grad]
    return sorted({max(at - back, 0) for at in trained[:_TRAINED_A_GROUP] for back in (0, 1)})


def _own_copy(value: Any) -> Any:
    if isinstance(value, nn.Module):
        raise TypeError("A class that is given the model may put hooks on it.")
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)


def _build_again(built: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """From its defaults, and the attributes that are named like its other arguments."""
    _, *arguments = inspect.signature(type(built)).parameters.values()
    known = {**vars(built), **built.defaults}
    given = {each.name: _own_copy(known[each.name]) for each in arguments if each.name in known}
    if any(each.kind is each.VAR_KEYWORD for each in arguments):
        with suppress(TypeError):
            return type(built)(
                groups, **{name: _own_copy(each) for name, each in built.defaults.items()} | given
            )
    return type(built)(groups, **given)


def _is_close(one: Tensor, other: Tensor) -> bool:
    """To what a kernel for lists may round differently."""
    one, other = (each.cpu().to(torch.complex128).nan_to_num() for each in (one, other))
    return bool((one - other).norm() <= 1e-3 * one.norm() + 1e-6)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def _without_traces(built: Optimizer) -> Iterator[None]:
    """The script's random numbers, compiled code, warnings and output stay as they would be."""
    device = next(param.device for group in built.param_groups for param in group["params"])
    devices = [] if device.type == "cpu" else [device]
    kind = {} if device.type == "cpu" else {"device_type": device.type}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with (
            torch.random.fork_rng(devices, **kind),
            # The compiler gives up for good on a function that it meets under a dispatch mode.
            torch.compiler.set_stance("force_eager"),
            warnings.catch_warnings(),
            redirect_stdout(StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
