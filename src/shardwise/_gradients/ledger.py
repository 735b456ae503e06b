"""This rank's pieces of the averaged gradients, and what the user has done to them since.

Edits are only noted: a gradient is `clamp(raw * scale, low, high)`, or zero, or absent. So clipping
costs no pass over memory, ranks can compare their edits, and a rank that missed some can copy them.
"""

import math
import zlib
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from shardwise._buffers import Bucket, Buffers
from shardwise._gradients import norms
from shardwise._transport.group import Numbers

Indices = npt.NDArray[np.intp]
ABSENT, ZERO, DATA = 0.0, 1.0, 2.0
STATUS, SCALE, LOW, HIGH = range(4)
# On a CPU, a call for each piece costs more than an extra pass over pieces smaller than this.
_SMALL_PIECE = 1 << 13
# A scale this far from 1 is still safe to invert in float32.
_TAME = 1e-30
_UNEDITED = np.array([1.0, -math.inf, math.inf])[:, None]


class Shard:
    """One bucket's raw gradients. The memory stays from step to step."""

    def __init__(self, bucket: Bucket, old: "Shard | None") -> None:
        self.length, dtype = bucket.own.stop - bucket.own.start, bucket.update_dtype
        with torch.inference_mode(False):
            self.flat = torch.zeros(self.length, dtype=dtype, device=bucket.device)
            self.pieces = [slot.within(self.flat) for slot in bucket.owned]
        if old is not None:
            self.flat.copy_(old.flat)
        filled = [number for number, piece in enumerate(self.pieces) if piece.numel()]
        self.filled = [self.pieces[number] for number in filled]
        self.filled_indices: Indices = bucket.owned_indices[filled]
        self._starts = [int(piece.storage_offset()) for piece in self.filled]

    def squares(self) -> Tensor:
        """Each filled piece's sum of squares. The gaps between them hold zeros."""
        flat = self.flat
        is_fine = self.length < _SMALL_PIECE * len(self._starts)
        if not (is_fine and flat.is_cpu and flat.dtype in (torch.float32, torch.float64)):
            return norms.powers(self.filled)
        with np.errstate(all="ignore"):
            return torch.from_numpy(np.add.reduceat(np.square(flat.numpy()), self._starts)).double()


class ByParameter:
    """A number for each parameter, read with one wait for the device however many buckets."""

    def __init__(self, count: int) -> None:
        self._numbers = np.zeros(count)
        self._on_device: list[tuple[Indices, Tensor]] = []

    def add(self, indices: Indices, values: Tensor) -> None:
        # A small CPU tensor kept through backward would split the heap's free blocks.
        if values.is_cpu:
            self._numbers[indices] = values.numpy()
        else:
            self._on_device.append((indices, values))

    def read(self) -> Numbers:
        if self._on_device:
            indices, values = zip(*self._on_device, strict=True)
            self._numbers[np.concatenate(indices)] = torch.cat(values).cpu().numpy()
        return self._numbers


class Ledger:
    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._shards: dict[int, Shard] = {}
        # A column for each parameter; its rows are STATUS, SCALE, LOW and HIGH.
        self.edits: Numbers = np.empty((4, 0))
        # Each raw gradient's global sum of squares; meaningless where `unmeasured`.
        self.squares: Numbers = np.empty(0)
        self.unmeasured = np.empty(0, dtype=bool)
        self.versions = np.empty(0, dtype=np.int64)

    def grow(self) -> None:
        if count := len(self._buffers.params) - len(self.squares):
            blank = np.repeat(np.vstack([[ABSENT], _UNEDITED]), count, axis=1)
            self.edits = np.hstack([self.edits, blank])
            self.squares, self.unmeasured, self.versions = (
                np.concatenate([self.squares, np.zeros(count)]),
                np.concatenate([self.unmeasured, np.zeros(count, dtype=bool)]),
                np.concatenate([self.versions, np.zeros(count, dtype=np.int64)]),
            )

    @property
    def nbytes(self) -> int:
        return sum(shard.flat.nbytes for shard in self._shards.values())

    def fingerprint(self) -> int:
        return zlib.crc32(np.nan_to_num(self.edits, nan=-0.5).tobytes())

    def shard(self, number: int) -> Shard:
        bucket, shard = self._buffers.buckets[number], self._shards.get(number)
        kind = (bucket.update_dtype, bucket.device)
        if shard is None or (shard.flat.dtype, shard.flat.device) != kind:
            shard = self._shards[number] = Shard(bucket, shard)
        return shard

    def mark(self, indices: Any, status: float, scale: Any = 1.0) -> None:
        self.edits[STATUS, indices] = status
        self.edits[SCALE:, indices] = _UNEDITED
        self.edits[SCALE, indices] = scale
        self.versions[indices] += 1

    def _with_data(self, indices: Indices) -> Indices:
        self.versions[indices] += 1
        return indices.compress(self.edits[STATUS, indices] == DATA)

    def zero(self, indices: Indices) -> None:
        self.mark(self._with_data(indices), ZERO)

    def multiply(self, indices: Indices, factor: float) -> None:
        indices = self._with_data(indices)
        clamped = indices[self.is_clamped(indices)]
        with np.errstate(all="ignore"):
            np.multiply.at(self.edits[SCALE], indices, factor)
            bounds = self.edits[LOW:, clamped] * factor if factor else _UNEDITED[1:]
        self.edits[LOW:, clamped] = bounds[::-1] if factor < 0 else bounds

    def clamp(self, indices: Indices, low: float, high: float) -> None:
        indices = self._with_data(indices)
        self.edits[LOW:, indices] = np.clip(self.edits[LOW:, indices], low, high)

    def is_clamped(self, indices: Any) -> npt.NDArray[np.bool_]:
        return np.asarray((self.edits[LOW:, indices] != _UNEDITED[1:]).any(axis=0))

    def settle(self, number: int, scale: float = 1.0) -> None:
        """Rewrite a bucket's raw memory so that a positive `scale` is the only edit left.

        Gradients that are zero or absent become zeros. If nothing else was noted, this is free.
        """
        bucket, shard = self._buffers.buckets[number], self.shard(number)
        edits = self.edits[:, bucket.indices]
        edits[SCALE:] /= scale
        has_data = edits[STATUS] == DATA
        if not has_data.any():
            shard.flat.zero_()
        elif (edits == edits[:, :1]).all():
            _apply(shard.flat, edits[:, 0])
        else:
            for piece, edit in zip(
                shard.pieces, self.edits[:, bucket.owned_indices].T, strict=True
            ):
                edit[SCALE:] /= scale
                _apply(piece, edit)
        self.unmeasured[bucket.indices] |= self.is_clamped(bucket.indices)
        with np.errstate(all="ignore"):
            self.squares[bucket.indices] *= edits[SCALE] ** 2
        self.edits[SCALE:, bucket.indices] = _UNEDITED
        self.edits[SCALE, bucket.indices[has_data]] = scale

    def common_scale(self, indices: Indices) -> float:
        """The scale that all these gradients share, if one can be left in place; else 1."""
        scales = self.edits[SCALE, indices[self.edits[STATUS, indices] == DATA]]
        is_common = len(scales) and (scales == scales[0]).all() and _TAME < scales[0] < 1 / _TAME
        return float(scales[0]) if is_common and not self.is_clamped(indices).any() else 1.0

    def has_only(self, scale: float, indices: Indices) -> bool:
        """Whether these all hold data, with no edit but `scale`."""
        plain = np.array([DATA, scale, -math.inf, math.inf])
        return bool(np.all(plain == self.edits[:, indices].T))

    def note_scales_applied(self, indices: Indices) -> None:
        self.squares[indices] *= self.edits[SCALE, indices] ** 2
        self.edits[SCALE, indices] = 1

    def edited_piece(self, index: int) -> Tensor:
        """A copy of this rank's piece, with the edits made."""
        number, slot = self._buffers.bucket_of[index], self._buffers.slots[index]
        return _apply(slot.within(self.shard(number).flat).clone(), self.edits[:, index])

    def local_powers(
        self, order: float, edits: Numbers | None = None, exact: bool = False
    ) -> Numbers:
        """This rank's part of each gradient's norm: of the raw memory, or with `edits` made."""
        parts = ByParameter(len(self.squares))
        for number in self._shards:
            shard = self.shard(number)
            pieces = shard.filled
            if edits is not None:
                pairs = zip(pieces, shard.filled_indices, strict=True)
                pieces = [_apply(piece.clone(), edits[:, index]) for piece, index in pairs]
            if pieces:
                parts.add(shard.filled_indices, norms.powers(pieces, order, exact))
        return parts.read()


def _apply(raw: Tensor, edit: Numbers) -> Tensor:
    status, scale, low, high = edit.tolist()
    if status != DATA:
        return raw.zero_()
    if scale != 1:
        raw.mul_(scale)
    if low != -math.inf or high != math.inf:
        raw.clamp_(low, high)
    return raw
