"""Tells a group's sequences that have an item for each parameter from those such as `betas`.

A rank lists only some of a group's parameters, so it must cut the first kind and keep the second.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from shardwise._optim.trial import ParamGroup, Trial, TrialError, is_stock
from shardwise._params.parameters import keys_as_long_as_params

# Of a sequence that the class does not read in a trial: a default up to this length is taken for a
# hyperparameter.
_LONGEST_HYPERPARAMETER = 4


class Item(NamedTuple):
    """Where one parameter's item of such a sequence is."""

    group: int
    key: str
    place: int


class PerParameterKeys:
    """Finds which keys of an optimizer's groups have an item for each parameter, by trials."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], list[str]] = {}

    def of(self, optimizer: Optimizer, number: int, group: Mapping[str, Any]) -> list[str]:
        if not (keys := keys_as_long_as_params(group)):
            return []
        if (number, *keys) not in self._known:
            self._known[(number, *keys)] = _by_behaviour(optimizer, group, keys)
        return self._known[(number, *keys)]

    def known(self, number: int, group: Mapping[str, Any]) -> list[str]:
        """Return what `of` has found, with no trial. Any thread may ask."""
        return self._known.get((number, *keys_as_long_as_params(group)), [])


def with_items(sequence: Any, items: Mapping[int, Any]) -> Any:
    """Write items into a sequence, and return it; or for a tuple that changes, a new one."""
    if isinstance(sequence, tuple):
        is_same = all(sequence[place] is value for place, value in items.items())
        return sequence if is_same else tuple(items.get(n, each) for n, each in enumerate(sequence))
    for place, value in items.items():
        sequence[place] = value
    return sequence


def select(group: Mapping[str, Any], keys: Collection[str], places: Sequence[int]) -> ParamGroup:
    """Return the group with those sequences cut to the items at `places`."""
    some = dict(group)
    for key in keys:
        is_array = not isinstance(group[key], list | tuple)
        some[key] = group[key][list(places)] if is_array else [group[key][at] for at in places]
    return some


def _by_behaviour(optimizer: Optimizer, group: Mapping[str, Any], keys: list[str]) -> list[str]:
    """Return the fewest of the sequences that the class reads which must grow with the group."""
    count = len(group["params"])
    presumed = [
        key
        for key in keys
        if count > _LONGEST_HYPERPARAMETER or optimizer.defaults.get(key) is None
    ]
    if is_stock(type(optimizer)) or keys == ["param_names"]:
        return presumed
    try:
        trial, result = Trial.first_that_runs(optimizer, [group])
    except TrialError:
        return presumed

    def moves(trial: Trial, key: str | None = None) -> list[bool] | None:
        with suppress(TrialError):
            return trial.run(None if key is None else partial(_spoil, key)).moved
        return None

    read = [key for key in keys if moves(trial, key) != result.moved]
    for grown in (each for size in range(len(read) + 1) for each in combinations(read, size)):
        twice = select(group, ["params", *grown], [*range(count)] * 2)
        if moves(replace(trial, groups=[twice])) == result.moved * 2:
            return [*grown, *(key for key in presumed if key not in read)]
    return presumed


def _spoil(key: str, groups: list[ParamGroup], _: Sequence[Tensor]) -> None:
    for group in groups:
        group[key] = object()
