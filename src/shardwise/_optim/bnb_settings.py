"""bitsandbytes' settings for single parameters, as the 32 bits that Trainer gives embeddings.

It finds them by a parameter's identity or by its place in the groups, and a piece has neither.
"""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise._params.buckets import Slot
from shardwise._params.parameters import ParamGroups


class BnbSettings:
    """Gives the inner optimizer a manager of its own, which knows the settings by piece."""

    def __init__(self, inner: Optimizer) -> None:
        self._inner = inner
        self._manager: Any = vars(inner).get("mng")

    def follow(self, groups: ParamGroups, pieces: Callable[[], list[tuple[Slot, Tensor]]]) -> None:
        manager = self._manager
        by_place = {
            id(param): manager.index2config.get((number, place), {})
            for number, group in enumerate(groups)
            for place, param in enumerate(group["params"])
        }
        by_module = {
            id(getattr(module, name)): settings
            for module, name, settings in manager.module_weight_config_triple
        }
        own = vars(self._inner)["mng"] = copy.copy(manager)
        own.initialize()
        for slot, piece in pieces():
            key = id(slot.param)
            ordinary = {**by_place[key], **manager.pid2config.get(key, {})}
            own.pid2config[id(piece)] = by_module.get(key, ordinary)
