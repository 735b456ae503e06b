"""Calling a class's `step` several times in one step, for some of its parameters each time."""

import copy
from collections.abc import Collection, MutableMapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise._optim.trial import shared_entries
from shardwise._utils import torch_private


class Rewind:
    """Each call finds what a class may count its calls in as it was before the first.

    Those are the numbers in its attributes and groups, and its state that is no parameter's.
    """

    def __init__(self, inner: Optimizer, state: MutableMapping[Any, Any]) -> None:
        self._counters = [(each, _numbers(each)) for each in (vars(inner), *inner.param_groups)]
        self._state, self._shared = state, copy.deepcopy(shared_entries(state))
        self._results: list[tuple[MutableMapping[Any, Any], Any, Any]] = []

    def after_call(self, used_keys: Collection[Any]) -> None:
        for holder, before in self._counters:
            for key, (value, version, _) in _numbers(holder).items():
                old, old_version, old_copy = before.get(key, (None, 0, None))
                if value is not old or version != old_version:
                    self._results.append((holder, key, holder.pop(key)))
                    if key in before:
                        holder[key] = old_copy
                        before[key] = _numbers({key: old_copy})[key]
        for key in self._state.keys() & used_keys:
            self._results.append((self._state, key, self._state.pop(key)))
            if key in self._shared:
                self._state[key] = copy.deepcopy(self._shared[key])

    def finish(self) -> None:
        """Keep what the last call to touch each left there."""
        for holder, key, value in self._results:
            holder[key] = value


def _numbers(holder: MutableMapping[Any, Any]) -> dict[Any, tuple[Any, int, Any]]:
    """Each value, how often it has been written in place, and a copy."""
    found: dict[Any, tuple[Any, int, Any]] = {}
    for key, value in holder.items():
        if isinstance(value, Tensor) and value.numel() == 1:
            found[key] = value, torch_private.write_count(value), value.clone()
        elif type(value) in (int, float):
            found[key] = value, 0, value
    return found
