"""Checks that the ranks make the same update: hyperparameters, and values on their devices."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.group import Group, OutOfStepError
from shardwise._params.parameters import Parameters
from shardwise._utils.devices import Download

# Relative. Different models of GPU may round a sum differently.
_TOLERANCE = 1e-5
# Gives whether the ranks differ; and what to say if they do.
_Verdict = tuple[Callable[[], bool], str]
_TOO_LATE = " The last step was made that way: restart from a checkpoint."
_ON_DEVICE = "a tensor on the device"

NOT_AVERAGED = (
    "At stage 1 the optimizer expects gradients that are already averaged. Use stage=2 without "
    "DistributedDataParallel to let it average them; or run every trainable parameter under "
    "DistributedDataParallel, wrapped after the last change to requires_grad."
)
OWN_NORMS = (
    "If a clip did this, its norm counted a gradient that differs between the ranks: one that was "
    "assigned or written and not yet averaged, one of a parameter in "
    "_ddp_params_and_buffers_to_ignore, or one from outside the optimizer's model. Clip with "
    "optimizer.clip_grad_norm, or give the optimizer a module= that holds all that you clip."
)
EDIT_ALIKE = (
    "so each shard would get another update. Edit param_groups and step schedulers alike on every "
    "rank; give ReduceLROnPlateau a metric that is averaged over the ranks."
)
SCALED_DIFFERENTLY = f"The ranks have scaled gradients by different factors. {OWN_NORMS}"
DEVICE_HYPERPARAMETERS = f"In step, a tensor in param_groups differs between ranks, {EDIT_ALIKE}"


class DeviceChecks:
    """Compares values that only the devices know, such as a clip factor, between the ranks.

    Reading a verdict at once would drain the device in every step. So in a steady step it is copied
    to the host without blocking, and read in the next step, or before a save, a read or `close`.
    Each verdict comes from an all-reduce, so every rank has the same, and all raise together.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._trainable: list[bool] | None = None
        self._of_this_step: list[_Verdict] = []
        self._of_last_step: list[_Verdict] = []
        self._suspicions: list[_Verdict] = []

    def require_same(self, values: Sequence[Tensor], message: str) -> None:
        """Queue a check that all ranks have these values, which raises `message`. Collective."""
        own = torch.cat([value.detach().reshape(-1).float() for value in values])
        own = own.nan_to_num(nan=-1.0)
        highest, spread = self._group.highest_and_spread(own)
        differs = (spread > _TOLERANCE * highest.abs()).any()
        self._of_this_step.append((Download(differs), message))

    def warn_if(self, flag: Tensor, message: str) -> None:
        """Queue a warning for a flag on the device, where that is only likely to be a fault."""
        self._warn()  # of the last step
        self._suspicions.append((Download(flag), message))
        if flag.is_cpu or self._trainable is None:
            self._warn()

    def _warn(self) -> None:
        while self._suspicions:
            is_so, message = self._suspicions.pop()
            if is_so():
                warnings.warn(message, stacklevel=2)

    def before_update(self, trainable: list[bool]) -> None:
        """Read the last step's verdicts; and this step's, if it is the first to train these."""
        earlier, self._of_last_step, self._of_this_step = self._of_last_step, self._of_this_step, []
        self._read(earlier, _TOO_LATE)
        if trainable != self._trainable:
            current, self._of_last_step = self._of_last_step, []
            self._read(current, "")
            self._trainable = trainable

    def finish(self) -> None:
        """Read all that is left from the last step. It waits for the device."""
        self._warn()
        earlier, self._of_last_step = self._of_last_step, []
        self._read(earlier, _TOO_LATE)

    def _read(self, verdicts: list[_Verdict], consequence: str) -> None:
        for differs, message in verdicts:
            if differs():
                self._of_last_step = []
                raise OutOfStepError(message + consequence)


def read_hyperparameters(
    parameters: Parameters, wait_for_device: bool = False
) -> list[dict[str, Any]]:
    """Return each group's hyperparameters, in a form that ranks can compare."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(plain, value))
        if isinstance(value, Tensor):
            return value.item() if value.is_cpu or wait_for_device else _ON_DEVICE
        return float(value) if isinstance(value, float) else value  # numpy's print differently

    return [{name: plain(value) for name, value in group} for group in _comparable(parameters)]


def device_hyperparameters(parameters: Parameters) -> list[Tensor]:
    """Return the hyperparameters that are tensors on a device, which the host cannot compare."""
    values = (value for group in _comparable(parameters) for _, value in group)
    return [leaf for leaf in _leaves(list(values)) if isinstance(leaf, Tensor) and not leaf.is_cpu]


def write_hyperparameters(parameters: Parameters, values: Sequence[Mapping[str, Any]]) -> None:
    """Set each group's hyperparameters.

    Tensors are filled in place, since a scheduler or a captured graph may hold them.
    """

    def updated(old: Any, new: Any) -> Any:
        if isinstance(old, Tensor):
            return old.fill_(new)
        if isinstance(old, tuple | list) and isinstance(new, tuple) and len(old) == len(new):
            return tuple(map(updated, old, new))
        return new

    for group, options in zip(parameters.param_groups, values, strict=True):
        group.update((name, updated(group.get(name), value)) for name, value in options.items())


def _comparable(parameters: Parameters) -> Iterator[list[tuple[str, Any]]]:
    names = sorted(parameters.defaults)
    for group in parameters.param_groups:
        present = ((name, group[name]) for name in names if name in group)
        yield [pair for pair in present if all(map(_is_number_or_text, _leaves(pair[1])))]


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [leaf for each in value for leaf in _leaves(each)]
    return [value]


def _is_number_or_text(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return value is None or isinstance(value, bool | int | float | str)


def sparse_message(label: str) -> str:
    return (
        f"The gradient of {label} is sparse, and sparse gradients cannot be sharded. Build the "
        "embedding with sparse=False, or give it a plain optimizer of its own."
    )
