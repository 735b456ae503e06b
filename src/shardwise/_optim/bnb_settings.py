"""Applying bitsandbytes' per-parameter settings to a rank's pieces of the parameters.

An example is the 32-bit state that Hugging Face's Trainer requests for embeddings. bitsandbytes
looks settings up by a parameter's identity or its position in the groups, and a piece shares
neither with its parameter.
"""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise._params.buckets import Slot
from shardwise._params.parameters import ParamGroups


class BnbSettings:
    """Gives the inner optimizer its own copy of bitsandbytes' manager, with settings by piece."""

    def __init__(self, inner: Optimizer) -> None:
        self._inner = inner
        self._manager: Any = vars(inner).get("mng")

    def follow(self, groups: ParamGroups, pieces: Callable[[], list[tuple[Slot, Tensor]]]) -> None:
        """Rebuild the pieces' settings from the original manager."""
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
