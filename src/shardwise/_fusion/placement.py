"""Which of a group's parameters are updated together, and moving them into one memory."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardwise._buffers import Bucket, Slot
from shardwise._layout import Entry, flat_layout
from shardwise._options import Options
from shardwise._validation import memory_order

_OPTIONS = Options(master_weights=False)
# Fusing costs a copy of the gradient. For a larger share of a bucket, that outweighs the calls.
_LARGEST_SHARE = 1 / 16


@dataclass(frozen=True)
class Span:
    """Parameters that lie in `flat`, in the order of their slots."""

    flat: Tensor
    slots: list[Slot]


def can_fuse(param: Tensor) -> bool:
    return (
        type(param) in (Tensor, nn.Parameter)
        and param.layout == torch.strided
        and not param.is_meta
        # The state of a scalar could not be told from a step count.
        and param.dim() > 0
        and 0 < param.nbytes <= _LARGEST_SHARE * _OPTIONS.bucket_bytes(param.device)
        and param.permute(memory_order(param)).is_contiguous()
    )


def can_move(param: Tensor) -> bool:
    """Not if it is part of another's buffer, as in a cuDNN RNN, or other processes see it."""
    is_shared = param.is_cpu and param.is_shared()
    return param.untyped_storage().nbytes() == param.nbytes and not is_shared


def flatten(params: Sequence[Tensor]) -> Iterator[Span]:
    """A bucket at a time, so that the old tensors are freed as the new ones fill."""
    for device in dict.fromkeys(param.device for param in params):
        entries = [
            Entry(index, param.numel(), param.itemsize, param.dtype)
            for index, param in enumerate(params)
            if param.device == device
        ]
        for layout in flat_layout(entries, 1, _OPTIONS.bucket_bytes(device)):
            if len(layout.entries) > 1:
                bucket = Bucket(layout, params, 0, _OPTIONS)
                release_freed_memory(device)
                yield Span(bucket.flat, bucket.slots)


def adjacent(params: Sequence[Tensor]) -> Iterator[Span]:
    """The runs that already follow one another in one storage."""
    runs: list[list[Tensor]] = []
    for param in sorted(params, key=lambda param: (str(param.device), param.data_ptr())):
        if runs and _continues(runs[-1], param):
            runs[-1].append(param)
        else:
            runs.append([param])
    for run in runs:
        if len(run) > 1:
            start = int(run[0].storage_offset())
            slots = [
                Slot(index, param, int(param.storage_offset()) - start, None, sliced=True)
                for index, param in enumerate(run)
            ]
            yield Span(run[0].data.as_strided((slots[-1].offset + slots[-1].numel,), (1,)), slots)


def _continues(run: Sequence[Tensor], param: Tensor) -> bool:
    last = run[-1]
    return (
        (param.dtype, param.device) == (last.dtype, last.device)
        and param.untyped_storage().data_ptr() == last.untyped_storage().data_ptr()
        and param.data_ptr() == last.data_ptr() + last.nbytes
        and param.data_ptr() - run[0].data_ptr() < _OPTIONS.bucket_bytes(param.device)
    )


def release_freed_memory(device: torch.device) -> None:
    """glibc keeps the small blocks that were freed, though no bucket fits into them."""
    if device.type == "cpu" and sys.platform == "linux":
        trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        if trim is not None:
            trim(0)
