"""What the user has done to an averaged gradient, noted and not yet carried out.

So a clip costs no pass over memory and no word with the host, ranks can compare their edits, and a
rank that missed some can copy them.
"""

import math
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor


class Empty(Enum):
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
Edits = tuple[Factor | Clamp, ...]
Note = Empty | Edits
ABSENT, ZERO, WRITTEN = Empty.ABSENT, Empty.ZERO, Empty.WRITTEN


def scaled(edits: Edits, factor: Factor) -> Edits:
    if edits and not isinstance(last := edits[-1], Clamp):
        product = value_of(last) * value_of(factor)
        return scaled(edits[:-1], DeviceFactor(product) if isinstance(product, Tensor) else product)
    return edits if factor == 1 else (*edits, factor)


def clamped(edits: Edits, low: float, high: float) -> Edits:
    if edits and isinstance(last := edits[-1], Clamp):
        edits, low, high = edits[:-1], max(low, last.low), min(high, last.high)
    return (*edits, Clamp(low, high))


def value_of(factor: Factor) -> float | Tensor:
    return factor.tensor if isinstance(factor, DeviceFactor) else factor


def is_clamped(note: Note) -> bool:
    return isinstance(note, tuple) and any(isinstance(edit, Clamp) for edit in note)


def scale_of(note: Note) -> float | Tensor:
    """The product of its factors."""
    edits = note if isinstance(note, tuple) else (0.0,)
    return math.prod((value_of(e) for e in edits if not isinstance(e, Clamp)), start=1.0)


def device_factors(note: Note) -> list[Tensor]:
    edits = note if isinstance(note, tuple) else ()
    return [edit.tensor for edit in edits if isinstance(edit, DeviceFactor)]


def outline(note: Note) -> str:
    """All that the host knows of it."""
    if isinstance(note, Empty):
        return note.name
    return str(["?" if isinstance(edit, DeviceFactor) else edit for edit in note])


def read_on_host(note: Note) -> Note:
    """Waits for the device."""
    if isinstance(note, Empty):
        return note
    return tuple(float(edit.tensor) if isinstance(edit, DeviceFactor) else edit for edit in note)


@torch.no_grad()
def carry_out_(flat: Tensor, note: Note) -> Tensor:
    if isinstance(note, Empty):
        return flat.zero_()
    for edit in note:
        if isinstance(edit, Clamp):
            flat.clamp_(*edit)
        else:
            flat.mul_(value_of(edit))
    return flat
