"""Choosing which of a group's parameters to update together, and moving them into flat buffers."""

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
# Fusing costs a copy of the gradient. For a parameter larger than this share of a span, the copy
# costs more than the kernel calls that fusing saves.
_LARGEST_SHARE = 1 / 16


@dataclass(frozen=True)
class Span:
    """A flat buffer, and the slots of the parameters that are views of it, in memory order."""

    flat: Tensor
    slots: list[Slot]


def is_plain(param: Tensor) -> bool:
    return type(param) in (Tensor, nn.Parameter) and param.layout == torch.strided


def can_fuse(param: Tensor) -> bool:
    """Return whether a parameter is a plain, dense tensor small enough to gain from fusing."""
    # The state of a scalar could not be told from a step count.
    if not is_plain(param) or param.is_meta or not param.dim():
        return False
    return 0 < param.nbytes <= _LARGEST_SHARE * _span_bytes(param.device) and is_dense(param)


def can_move(param: Tensor) -> bool:
    """Return whether a parameter's data may be moved into a new buffer.

    It may not if it is part of a larger storage, as in a cuDNN RNN, or in CPU memory that is shared
    with other processes.
    """
    is_shared = param.is_cpu and param.is_shared()
    return param.untyped_storage().nbytes() == param.nbytes and not is_shared


def flatten(params: Sequence[Tensor]) -> Iterator[Span]:
    """Move the parameters' data into new flat buffers, and yield a span for each buffer.

    One buffer is filled at a time, so the old tensors are freed as the new ones are allocated. A
    parameter that would be alone in its buffer stays where it is.
    """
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
    """Return a view of part of `flat`, whose storage covers only that part.

    `torch.save` writes a view's entire storage, which would otherwise be all of `flat`.
    """
    storage = flat.untyped_storage()[start * flat.itemsize : (start + count) * flat.itemsize]
    return flat.new_empty(0).set_(storage, 0, (count,), (1,))


def _span_bytes(device: torch.device) -> int:
    return _CPU_SPAN_BYTES if device.type == "cpu" else _GPU_SPAN_BYTES


def adjacent(params: Sequence[Tensor]) -> Iterator[Span]:
    """Yield spans of parameters that already follow one another in a storage, moving nothing."""
    stretches: list[list[Tensor]] = []
    for param in sorted(params, key=lambda param: (str(param.device), param.data_ptr())):
        if stretches and _continues(stretches[-1], param):
            stretches[-1].append(param)
        else:
            stretches.append([param])
    for stretch in stretches:
        if len(stretch) > 1:
            start = int(stretch[0].storage_offset())
            slots = [
                Slot(index, param, int(param.storage_offset()) - start, None, sliced=True)
                for index, param in enumerate(stretch)
            ]
            yield Span(
                stretch[0].data.as_strided((slots[-1].offset + slots[-1].numel,), (1,)), slots
            )


def _continues(stretch: Sequence[Tensor], param: Tensor) -> bool:
    """Return whether `param` directly follows `stretch` in memory, within one span's size."""
    last = stretch[-1]
    return (
        (param.dtype, param.device) == (last.dtype, last.device)
        and param.untyped_storage().data_ptr() == last.untyped_storage().data_ptr()
        and param.data_ptr() == last.data_ptr() + last.nbytes
        and param.data_ptr() - stretch[0].data_ptr() < _span_bytes(param.device)
    )


def release_freed_memory(device: torch.device) -> None:
    """Return freed CPU memory to the operating system.

    glibc would keep the small blocks that the old tensors occupied, though no span fits into them.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
