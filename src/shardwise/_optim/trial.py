"""Steps a copy of an optimizer on small tensors, to see how its class behaves.

The optimizer, its parameters and the script's random generators are left as they were.
"""

import copy
import inspect
import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from io import StringIO
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._utils import overrides, torch_private
from shardwise._utils.subclasses import plain_parts

ParamGroup = dict[str, Any]
# A callback that takes the copy's groups and the small tensors, and edits the groups before the
# first step.
Edit = Callable[[list[ParamGroup], Sequence[Tensor]], None]
# Limits on each dimension of the small tensors, tried in order. The larger is for classes that work
# in blocks, or with a low-rank projection of a given rank.
_WIDTHS = (8, 512)
# The scale of the gradients in each step, chosen to lie above and below any likely threshold.
_GRADIENT_SIZES = (30.0, 0.01, 1.0)


class CommunicationError(ValueError):
    """A class has made a collective of its own."""

    def __init__(self, kind: type) -> None:
        super().__init__(
            f"{kind.__name__} cannot be sharded: it communicates between the ranks itself, and "
            "expects all of them to list the same tensors. Use its single-device form, such as "
            "torch.optim.Muon or SingleDeviceMuon for a distributed Muon: sharding divides the "
            "work among the ranks."
        )


def lease_collective_guard(optimizer: Optimizer) -> overrides.Lease:
    """Keep the kernels for `refusing_collectives` installed, or raise if they do not work."""
    return overrides.COLLECTIVES.lease() or overrides.refuse(
        f"see whether {type(optimizer).__name__} communicates between the ranks itself",
        "Use one of torch's own optimizer classes.",
    )


@contextmanager
def refusing_collectives(optimizer: Optimizer) -> Iterator[None]:
    """Refuse any collective in a class's `step`.

    Ranks list different tensors, so it would mix them up, or hang.
    """
    lease = lease_collective_guard(optimizer)
    with overrides.without_collectives(partial(CommunicationError, type(optimizer))):
        yield
    del lease


def is_stock(optimizer_class: type) -> bool:
    return optimizer_class.__module__.startswith("torch.optim.")


def shared_entries(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """State that belongs to no parameter."""
    # By type first: `isinstance(key, Tensor)` for each of many keys would show in the step time.
    if all(issubclass(kind, Tensor) for kind in set(map(type, state))):
        return {}
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}


class TrialError(Exception):
    """The optimizer's copy could not be built or stepped; `__cause__` is the original error."""


@dataclass
class Result:
    """The outcome of a trial.

    `own` holds, for each small tensor, its change in value followed by its state tensors. `shared`
    holds the tensors of the state that belongs to no parameter, by key.
    """

    own: list[list[Tensor]]
    shared: dict[Any, list[Tensor]]

    @property
    def moved(self) -> list[bool]:
        return [bool(movement.count_nonzero()) for movement, *_ in self.own]

    def agrees(self, other: "Result", places: Iterable[int], keys: Iterable[Any] = ()) -> bool:
        """Return whether two results are close for the tensors at `places` and shared `keys`."""
        pairs = [(self.own[place], other.own[place]) for place in places]
        pairs += [(self.shared[key], other.shared.get(key, [])) for key in keys]
        return all(len(a) == len(b) and all(map(_is_close, a, b)) for a, b in pairs)


@dataclass
class Trial:
    """One way to step a copy of an optimizer on small substitutes for the groups' parameters.

    Each run builds a new copy, draws its values from a generator with a fixed seed, and restores
    the global generators afterwards. So runs leave the real optimizer and parameters alone, and two
    runs can be compared to see the effect of their arguments.
    """

    optimizer: Optimizer
    groups: Sequence[Mapping[str, Any]]
    width: int
    keeps_dtype: bool
    # Whether the copy is built by the class's constructor, which may create state in each tensor's
    # shape, instead of from copied attributes.
    is_rebuilt: bool
    # The device of the small tensors. By default each is on its parameter's device.
    device: torch.device | None = None

    @classmethod
    def first_that_runs(
        cls, optimizer: Optimizer, groups: Sequence[Mapping[str, Any]]
    ) -> tuple["Trial", Result]:
        """Return the first kind of trial that the class can run, and its result.

        Small fp32 tensors are tried first, as the cheapest, and a copy before a rebuilt optimizer,
        as the more faithful. If every kind fails, the first `TrialError` is raised.
        """
        errors = []
        for width, keeps_dtype, is_rebuilt in product(_WIDTHS, (False, True), (False, True)):
            trial = cls(optimizer, groups, width, keeps_dtype, is_rebuilt)
            try:
                return trial, trial.run()
            except TrialError as error:
                errors.append(error)
        raise errors[0]

    def run(
        self,
        edit: Edit | None = None,
        seed: int = 0,
        only: int | None = None,
        unvaried: int | None = None,
    ) -> Result:
        """Step a new copy of the optimizer once for each gradient size, and return the result.

        `edit` changes the copy's groups first, and `seed` seeds the random numbers that the
        optimizer draws. If `only` is given, only the tensor at that position gets gradients. If
        `unvaried` is given, all tensors but the one at that position get different values and
        gradients.
        """
        values = torch.Generator().manual_seed(0)

        def draw(like: Tensor, number: int, size: float) -> Tensor:
            drawn = torch.randn(self._shape(like), generator=values, device="cpu") * size
            varied = drawn if unvaried in (None, number) else 7 * drawn + size
            wide = torch.promote_types(like.dtype, torch.float32)
            return varied.to(self.device or like.device, like.dtype if self.keeps_dtype else wide)

        real = [param for group in self.groups for param in group["params"]]
        params = [nn.Parameter(draw(p, n, 1.0), p.requires_grad) for n, p in enumerate(real)]
        before = [param.detach().clone() for param in params]
        with (
            _isolated(real[0].device, seed),
            _as_trial_error(),
            refusing_collectives(self.optimizer),
        ):
            optimizer = self._copy(real, params)
            if edit is not None:
                edit(optimizer.param_groups, params)
            for step, size in enumerate(_GRADIENT_SIZES):
                for number, param in enumerate(params):
                    grad = draw(param, number, size * (1 + (number + step) % 3))
                    param.grad = grad if param.requires_grad and only in (None, number) else None
                with torch.no_grad():
                    torch_private.step_without_hooks(optimizer, **_required_arguments(optimizer))
        own = [
            [param.detach() - start, *_tensors_in(optimizer.state.get(param))]
            for param, start in zip(params, before, strict=True)
        ]
        return Result(own, {k: _tensors_in(v) for k, v in shared_entries(optimizer.state).items()})

    def _shape(self, like: Tensor) -> list[int]:
        return [min(length, self.width) for length in like.shape]

    def _copy(self, real: list[Tensor], params: Sequence[Tensor]) -> Optimizer:
        """Return a copy of the optimizer that holds `params` in place of the `real` ones."""
        clone = torch_private.bare_copy(self.optimizer)
        attributes = {**vars(clone), "param_groups": [], "state": shared_entries(clone.state)}
        # Through this memo, `deepcopy` substitutes a small tensor wherever the optimizer refers to
        # a parameter, directly or through a model.
        memo: dict[int, Any] = {id(self.optimizer): clone}
        held = torch_private.leaves([attributes, self.optimizer.param_groups, self.groups])
        modules = nn.ModuleList(each for each in held if isinstance(each, nn.Module))
        for each in [*held, *modules.parameters()]:
            if isinstance(each, nn.Parameter):
                small = torch.zeros([min(n, _WIDTHS[0]) for n in each.shape], device=each.device)
                memo[id(each)] = nn.Parameter(small, each.requires_grad)
        for original, param in zip(real, params, strict=True):
            # Some classes read attributes that the user has set on a parameter.
            vars(param).update(item for item in vars(original).items() if _is_plain(item[1]))
            memo[id(original)] = param
        attributes = {name: _copied(value, memo) for name, value in attributes.items()}
        remaining = iter(params)
        groups = [
            {
                **{key: _copied(value, memo) for key, value in group.items() if key != "params"},
                **({"lr": 1e-3} if "lr" in group and not group["lr"] else {}),
                "params": [next(remaining) for _ in group["params"]],
            }
            for group in self.groups
        ]
        if self.is_rebuilt:
            return _build_again(type(clone), groups, attributes)
        vars(clone).update(attributes, param_groups=groups)
        clone.state = defaultdict(dict, attributes["state"])
        return clone


def _is_plain(value: Any) -> bool:
    return isinstance(value, bool | int | float | str | tuple)


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """Return a deep copy, or the value itself if it cannot be copied, like a process group."""
    with suppress(TypeError, RuntimeError):
        return copy.deepcopy(value, memo)
    return value


def _build_again(kind: Any, groups: list[ParamGroup], attributes: Mapping[str, Any]) -> Optimizer:
    """Construct an optimizer from its defaults and the attributes named like its arguments."""
    _, *arguments = inspect.signature(kind).parameters.values()
    known = {**attributes, **attributes["defaults"]}
    given = {each.name: known[each.name] for each in arguments if each.name in known}
    built: Optimizer | None = None
    if any(each.kind is each.VAR_KEYWORD for each in arguments):
        with suppress(TypeError):
            built = kind(groups, **attributes["defaults"] | given)
    return kind(groups, **given) if built is None else built


def _required_arguments(optimizer: Optimizer) -> dict[str, float]:
    """Return 1.0 for each required argument of `step`, as a rule a number such as the loss."""
    _, *arguments = inspect.signature(type(optimizer).step).parameters.values()
    named = (each for each in arguments if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL))
    return {each.name: 1.0 for each in named if each.default is each.empty}


def _tensors_in(entry: Any) -> list[Tensor]:
    return list(filter(torch.is_tensor, entry.values() if isinstance(entry, dict) else [entry]))


def _is_close(one: Tensor, other: Tensor) -> bool:
    """Return whether two tensors are equal up to the rounding of a different (foreach) kernel."""
    if one.shape != other.shape:
        return False
    one, other = (_values_of(each).to(torch.complex128).nan_to_num() for each in (one, other))
    return bool((one - other).norm() <= 1e-3 * one.norm() + 1e-6)


def _values_of(tensor: Tensor) -> Tensor:
    return torch.cat([part.detach().cpu().to_dense().reshape(-1) for part in plain_parts(tensor)])


@contextmanager
def _as_trial_error() -> Iterator[None]:
    try:
        yield
    except (CommunicationError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise TrialError(f"{type(error).__name__}: {error}") from error


@contextmanager
def _isolated(device: torch.device, seed: int) -> Iterator[None]:
    """Shield the script's random state, compiled code, warnings and stdout from the block."""
    devices = [] if device.type == "cpu" else [device]
    kind = {} if device.type == "cpu" else {"device_type": device.type}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with (
            torch.random.fork_rng(devices, **kind),
            # Compiling for these shapes would take time, and use up the limit on recompiles.
            torch.compiler.set_stance("force_eager"),
            warnings.catch_warnings(),
            redirect_stdout(StringIO()),
        ):
            warnings.simplefilter("ignore")
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            # The device's generator starts where the script left it in every trial, so advance it
            # to make a different seed give different numbers.
            if seed:
                torch.rand(seed, device=device)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
