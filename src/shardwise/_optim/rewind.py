"""Making several calls to an optimizer's `step`, each on some parameters, count as one step."""

import copy
from collections.abc import Collection, MutableMapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise._optim.trial import shared_entries
from shardwise._utils import torch_private


class Rewind:
    """Resets an optimizer's counters between the calls to `step` that make up one step.

    A class may count steps in a number among its attributes or groups, or in state that belongs to
    no parameter. `after_call` sets aside what a call left in those places and restores the earlier
    values, so every call starts from the same counts. `finish` then puts the new values in, so each
    counter advances once.
    """

    def __init__(self, inner: Optimizer, state: MutableMapping[Any, Any]) -> None:
        self._counters = [(each, _numbers(each)) for each in (vars(inner), *inner.param_groups)]
        self._state, self._shared = state, copy.deepcopy(shared_entries(state))
        self._results: list[tuple[MutableMapping[Any, Any], Any, Any]] = []

    def after_call(self, used_keys: Collection[Any]) -> None:
        """Set aside the counters that a call changed, and restore their earlier values.

        `used_keys` holds the keys of non-parameter state that the call accessed.
        """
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
        """Give each counter the value from the last call that changed or accessed it."""
        for holder, key, value in self._results:
            holder[key] = value


def _numbers(holder: MutableMapping[Any, Any]) -> dict[Any, tuple[Any, int, Any]]:
    """Return the numbers and one-element tensors in `holder`, as (value, version, copy).

    The version counts a tensor's in-place writes, and is 0 for a Python number.
    """
    found: dict[Any, tuple[Any, int, Any]] = {}
    for key, value in holder.items():
        if isinstance(value, Tensor) and value.numel() == 1:
            found[key] = value, torch_private.write_count(value), value.clone()
        elif type(value) in (int, float):
            found[key] = value, 0, value
    return found
