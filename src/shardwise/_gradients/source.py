"""A bucket's local gradients, read as one flat run without being joined into one."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import repeat
from operator import is_
from typing import cast

import torch
from torch import Tensor

from shardwise._buffers import Bucket
from shardwise._layout import ALIGNMENT_BYTES
from shardwise._transport.base import Source


@cache
def _few_zeros(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(ALIGNMENT_BYTES, dtype=dtype, device=device)


class GradientSource(Source):
    """A missing gradient reads as zeros."""

    def __init__(
        self,
        bucket: Bucket,
        gradients: Sequence[Tensor | None],
        dtype: torch.dtype,
        factor: float,
        must_copy: bool,
    ) -> None:
        self.dtype, self.device, self._factor = dtype, bucket.device, factor
        self._must_copy = must_copy or factor != 1
        self._zeros = _few_zeros(bucket.dtype, bucket.device)
        # Part i covers _starts[i]:_starts[i + 1].
        self._parts: list[Tensor] = []
        self._starts = [0]
        if bucket.is_packed_vectors and not any(map(is_, gradients, repeat(None))):
            self._parts = cast(list[Tensor], list(gradients))
            self._starts = [
                *bucket.layout.offsets,
                bucket.slots[-1].offset + bucket.slots[-1].numel,
            ]
        else:
            self._add_one_by_one(bucket, gradients)
        self._pad_to(bucket.layout.numel)

    def _add_one_by_one(self, bucket: Bucket, gradients: Sequence[Tensor | None]) -> None:
        for slot, gradient in zip(bucket.slots, gradients, strict=True):
            if gradient is not None and slot.numel:
                if slot.offset != self._starts[-1]:
                    self._pad_to(slot.offset)
                self._parts.append(slot.flatten(gradient))
                self._starts.append(slot.offset + slot.numel)

    def _pad_to(self, stop: int) -> None:
        if gap := stop - self._starts[-1]:
            zeros = self._zeros
            self._parts.append(zeros[:gap] if gap <= len(zeros) else zeros[:1].expand(gap))
            self._starts.append(stop)

    def _range(self, start: int, stop: int) -> list[Tensor]:
        first, last = (bisect_right(self._starts, at) - 1 for at in (start, stop - 1))
        parts = self._parts[first : last + 1]
        if first == last:
            return [parts[0][start - self._starts[first] : stop - self._starts[first]]]
        parts[-1] = parts[-1][: stop - self._starts[last]]
        parts[0] = parts[0][start - self._starts[first] :]
        return parts

    def view(self, start: int, stop: int) -> Tensor | None:
        if start == stop or self._must_copy:
            return None
        part, *more = self._range(start, stop)
        return part if not more and part.dtype == self.dtype and part.is_contiguous() else None

    def copy(self, start: int, stop: int, out: Tensor) -> Tensor:
        if start == stop:
            return out
        parts = self._range(start, stop)
        if len(parts) == 1:
            out.copy_(parts[0])
        else:
            torch.cat(parts, out=out)
        return out if self._factor == 1 else out.mul_(self._factor)
