"""Which of a group's parameters are updated together, and moving them into one memory."""

import ctypes
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardwise._params.buckets import Slot
from shardwise._params.layout import TensorSpec, flat_layout
from shardwise._utils.strides import is_dense

# A span's gradients are copied into one buffer, which should fit in a CPU's cache, and be small
# beside a GPU's memory.
_CPU_SPAN_BYTES, _GPU_SPAN_BYTES = 2 << 20, 25 << 20
# Fusing costs a copy of the gradient. For a larger share of a span, that outweighs the calls.
_LARGEST_SHARE = 1 / 16


@dataclass(frozen=True)
class Span:
    """Parameters that lie in `flat`, in the order of their slots."""

    flat: Tensor
    slots: list[Slot]


def is_plain(param: Tensor) -> bool:
    return type(param) in (Tensor, nn.Parameter) and param.layout == torch.strided


def can_fuse(param: Tensor) -> bool:
    # The state of a scalar could not be told from a step count.
    if not is_plain(param) or param.is_meta or not param.dim():
        return False
    return 0 < param.nbytes <= _LARGEST_SHARE * _span_bytes(param.device) and is_dense(param)


def can_move(param: Tensor) -> bool:
    """Not if it is part of another's buffer, as in a cuDNN RNN, or other processes see it."""
    is_shared = param.is_cpu and param.is_shared()
    return param.untyped_storage().nbytes() == param.nbytes and not is_shared


def flatten(params: Sequence[Tensor]) -> Iterator[Span]:
    """A span at a time, so that the old tensors are freed as the new ones fill."""
    for device in dict.fromkeys(param.device for param in params):
        specs = [
            TensorSpec(index, param.numel(), param.itemsize, param.dtype)
            for index, param in enumerate(params)
            if param.device == device
        ]
        for layout in flat_layout(specs, 1, _span_bytes(device)):
            if len(layout.specs) > 1:
                flat = params[layout.specs[0].index].data.new_zeros(layout.numel)
                slots = [
                    Slot(spec.index, params[spec.index], offset, None, sliced=True)
                    for spec, offset in zip(layout.specs, layout.offsets, strict=True)
                ]
                for slot in slots:
                    view = slot.unflatten(own_storage(flat, slot.offset, slot.numel))
                    slot.param.data = view.copy_(slot.param.data)
                release_freed_memory(device)
                yield Span(flat, slots)


def own_storage(flat: Tensor, start: int, count: int) -> Tensor:
    """A view with a storage of its own size, so that saving it does not save all of `flat`."""
    storage = flat.untyped_storage()[start * flat.itemsize : (start + count) * flat.itemsize]
    return flat.new_empty(0).set_(storage, 0, (count,), (1,))


def _span_bytes(device: torch.device) -> int:
    return _CPU_SPAN_BYTES if device.type == "cpu" else _GPU_SPAN_BYTES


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
        and param.data_ptr() - run[0].data_ptr() < _span_bytes(param.device)
    )


def release_freed_memory(device: torch.device) -> None:
    """glibc keeps the small blocks that were freed, though no span fits into them."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
