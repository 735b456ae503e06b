"""What the user has done to an averaged gradient, noted and not yet carried out.

So a clip costs no pass over memory and no word with the host, ranks can compare their edits, and a
rank that missed some can copy them.
"""

import math
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor


class NoData(Enum):
    """A gradient whose shards mean nothing."""

    ABSENT = "absent"
    ZERO = "zero"
    # Its value is in the whole tensor, which the script has written to.
    WRITTEN = "written"


class DeviceFactor:
    """A factor that only the device knows. Two are equal only if they are one object."""

    def __init__(self, tensor: Tensor) -> None:
        # Not a scalar, which torch would round to the dtype of a 16-bit gradient.
        self.tensor = tensor.reshape(1)


class Clamp(NamedTuple):
    """Bounds on each element. They include 0, so padding stays zero."""

    low: float
    high: float


Factor = float | DeviceFactor
# In order; no two factors and no two clamps follow one another.
Ops = tuple[Factor | Clamp, ...]
PendingOps = NoData | Ops
ABSENT, ZERO, WRITTEN = NoData.ABSENT, NoData.ZERO, NoData.WRITTEN


def scaled(edits: Ops, factor: Factor) -> Ops:
    if edits and not isinstance(last := edits[-1], Clamp):
        product = value_of(last) * value_of(factor)
        return scaled(edits[:-1], DeviceFactor(product) if isinstance(product, Tensor) else product)
    return edits if factor == 1 else (*edits, factor)


def clamped(edits: Ops, low: float, high: float) -> Ops:
    if edits and isinstance(last := edits[-1], Clamp):
        edits, low, high = edits[:-1], max(low, last.low), min(high, last.high)
    return (*edits, Clamp(low, high))


def value_of(factor: Factor) -> float | Tensor:
    return factor.tensor if isinstance(factor, DeviceFactor) else factor


def is_clamped(ops: PendingOps) -> bool:
    return isinstance(ops, tuple) and any(isinstance(edit, Clamp) for edit in ops)


def scale_of(ops: PendingOps) -> float | Tensor:
    """The product of its factors."""
    edits = ops if isinstance(ops, tuple) else (0.0,)
    return math.prod((value_of(e) for e in edits if not isinstance(e, Clamp)), start=1.0)


def device_factors(ops: PendingOps) -> list[Tensor]:
    edits = ops if isinstance(ops, tuple) else ()
    return [edit.tensor for edit in edits if isinstance(edit, DeviceFactor)]


def outline(ops: PendingOps) -> str:
    """All that the host knows of it."""
    if isinstance(ops, NoData):
        return ops.name
    return str(["?" if isinstance(edit, DeviceFactor) else edit for edit in ops])


def read_on_host(ops: PendingOps) -> PendingOps:
    """Waits for the device."""
    if isinstance(ops, NoData):
        return ops
    return tuple(float(edit.tensor) if isinstance(edit, DeviceFactor) else edit for edit in ops)


@torch.no_grad()
def apply_ops_(flat: Tensor, ops: PendingOps) -> Tensor:
    if isinstance(ops, NoData):
        return flat.zero_()
    for edit in ops:
        if isinstance(edit, Clamp):
            flat.clamp_(*edit)
        else:
            flat.mul_(value_of(edit))
    return flat
