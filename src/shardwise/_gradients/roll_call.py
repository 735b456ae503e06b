"""The few numbers that ranks exchange before each collective operation, to name it.

Ranks that are out of step then get an error, where they would have hung or mixed up messages.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

import numpy as np

from shardwise._transport.base import Transport


class OutOfStepError(RuntimeError):
    """Raised on every rank at once, so the ranks can go on from it."""


class Operation(Enum):
    NORM = "a gradient norm"
    BACKWARD = "backward"
    STEP = "step"
    CLIP = "clip_grad_norm"
    FULL_GRAD = "full_grad"
    SET_GRAD = "set_full_grad"
    EXPOSE = "_reduce_gradients"
    SCHEME = "step with a new sharding_scheme"
    GATHER = "gathering the weights"
    ADD_GROUP = "add_param_group"
    IDLE = "a forward pass in Join"
    END_JOIN = "the end of Join"


_OPERATIONS = list(Operation)
_FIELDS = (
    *(
        f"{kind}_{part}"
        for kind in ("norm", "backward", "other")
        for part in ("serial", "argument")
    ),
    "norm_rank",
    "other_operation",
    "members",
    "layouts",
    "edits",
    "hyperparameters",
    "active_rank",
    "joined",
)


@dataclass(frozen=True)
class Call:
    """What a rank has come for. `serial` tells the optimizers of a process group apart."""

    operation: Operation
    serial: int
    argument: float = 0.0

    def fields(self, rank: int) -> dict[str, float]:
        kind = _kind(self.operation)
        fields = {f"{kind}_serial": self.serial, f"{kind}_argument": self.argument}
        if kind == "norm":
            fields["norm_rank"] = rank
        elif kind == "other":
            fields["other_operation"] = _OPERATIONS.index(self.operation)
        return fields


def _kind(operation: Operation) -> str:
    return {Operation.NORM: "norm", Operation.BACKWARD: "backward"}.get(operation, "other")


class Roll:
    """The highest and lowest value of each field, over the ranks that gave one."""

    def __init__(self, transport: Transport, given: Mapping[str, float]) -> None:
        values = np.array([given.get(field, math.nan) for field in _FIELDS], dtype=np.float64)
        both = np.concatenate([values, -values])
        both = transport.all_reduce(np.where(np.isnan(both), -math.inf, both), "max")
        self._highest = dict(zip(_FIELDS, both[: len(_FIELDS)].tolist(), strict=True))
        self._lowest = dict(zip(_FIELDS, (-both[len(_FIELDS) :]).tolist(), strict=True))

    def has(self, field: str) -> bool:
        return bool(self._highest[field] >= self._lowest[field])

    def differs(self, *fields: str) -> bool:
        return any(self._highest[field] > self._lowest[field] for field in fields)

    def lowest(self, field: str) -> int:
        return int(self._lowest[field])

    def winner(self) -> Call | None:
        """The call to serve now, or None if the ranks' calls cannot be reconciled.

        A norm or a reduction goes first, and a rank that came for something else takes part in it.
        That serves a rank that logs alone, and one whose backward pass reached no parameter.
        """
        if self.has("norm_serial"):
            operation, agreed = Operation.NORM, not self.differs("norm_serial", "norm_argument")
        elif self.has("backward_serial"):
            operation, agreed = Operation.BACKWARD, True
        else:
            operation = _OPERATIONS[self.lowest("other_operation")]
            agreed = not self.differs("other_operation", "other_serial", "other_argument")
        kind = _kind(operation)
        call = Call(operation, self.lowest(f"{kind}_serial"), self._lowest[f"{kind}_argument"])
        return call if agreed else None
