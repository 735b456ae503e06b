"""Working with a device without making the host wait for it. CPU tensors run the same lines."""

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from shardwise._utils import torch_private
from shardwise._utils.messages import format_bytes

CPU = torch.device("cpu")
# Any large odd number, which spreads each bit over the others.
_MIXER = 0x2545F4914F6CDD1D
# A device's checksum takes 16 bytes for each word that it sums at once.
_WORDS_AT_ONCE = 1 << 22


def on_device(device: torch.device | None) -> AbstractContextManager[Any]:
    """Make `device` current. A script need not have, and the default is every rank's device 0."""
    guard = getattr(torch.get_device_module(device or CPU), "device", None)
    return guard(device) if guard else nullcontext()


def current_stream(device: torch.device) -> torch.Stream | None:
    """Return a device's current stream. A CPU has none."""
    return None if device.type == "cpu" else torch_private.current_stream(device.index)


def new_stream(device: torch.device) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.Stream(device)


def wait_stream(waiting: torch.Stream | None, awaited: torch.Stream | None) -> None:
    """Have one stream wait for what is queued on another, unless there is only one or none."""
    if waiting is not None and awaited is not None and waiting != awaited:
        waiting.wait_stream(awaited)


class OnStream:
    """Makes a stream and its device current, at a tenth of the cost of `torch.cuda.stream`."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        if self._stream is not None:
            self._device = torch_private.current_device()
            self._before = torch_private.current_stream(self._stream.device_index)
            torch_private.set_stream(self._stream)

    def __exit__(self, *_: object) -> None:
        if self._stream is not None:
            torch_private.set_stream(self._before)
            if self._device != self._stream.device_index:
                torch_private.set_device(self._device)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype to which autocast now lowers operations on that device, if it is on."""
    kind = device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


@cache
def widest_float(device: torch.device) -> torch.dtype:
    try:
        return torch.empty(1, dtype=torch.float64, device=device).dtype
    except TypeError:  # MPS
        return torch.float32


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def digest(tensor: Tensor) -> Tensor:
    """Return a checksum, on the tensor's device.

    A plain sum would miss signs that flip in pairs.
    """
    flat = as_real(tensor.resolve_conj()).contiguous()
    flat = flat.as_strided((flat.numel(),), (1,))  # one element may have any stride
    if flat.is_cpu:
        # Not `numpy()`, after which the storage could never be resized.
        data = np.from_dlpack(flat.detach().view(torch.uint8)).data
        return torch.tensor(zlib.crc32(data), device=flat.device)
    return _mixed_sum(as_words(flat))


def as_words(flat: Tensor) -> Tensor:
    """View a tensor's bits as integers, which compare equal where NaNs would not."""
    return flat.view({1: torch.uint8, 2: torch.int16}.get(flat.itemsize, torch.int32))


def _mixed_sum(words: Tensor) -> Tensor:
    total = words.new_zeros((), dtype=torch.int64)
    for part in words.split(_WORDS_AT_ONCE):
        sums = part.cumsum(0, dtype=torch.int64).mul_(_MIXER)
        total.mul_(_MIXER).add_(sums.bitwise_xor_(sums >> 32).sum())
    return total


def host_memory(like: Tensor, device: torch.device, needed: Callable[[], int]) -> Tensor:
    """Allocate host memory, pinned for copies with `device`.

    `needed()` is the total, for errors.
    """
    try:
        with on_device(device), torch.inference_mode(False):
            return torch.empty_like(like, device=CPU, pin_memory=device != CPU)
    except RuntimeError as error:
        raise RuntimeError(
            f"Could not pin {format_bytes(like.nbytes)} of host memory. To offload, this rank "
            f"needs about {format_bytes(needed())}, and so does every other on this host. Free "
            f"some, raise the limit on locked memory, use more hosts or offload less. ({error})"
        ) from error


def wait_for(device: torch.device | None) -> None:
    """Wait for a device, before the host touches pinned memory that its copies may be using."""
    if device not in (None, CPU):
        torch.get_device_module(device).synchronize(device)


def upload(values: npt.ArrayLike, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Copy values to a device without making the host wait for it."""
    host = torch.from_numpy(np.asarray(values)).to(dtype)
    if device.type == "cpu":
        return host
    with on_device(device):
        # Only a copy from pinned memory is sure not to wait for the stream.
        return host.pin_memory().to(device, non_blocking=True)


class Download:
    """Starts copying a scalar's present value to the host. Only calling this waits for it."""

    def __init__(self, tensor: Tensor) -> None:
        with on_device(tensor.device):
            is_pinned = tensor.device != CPU
            self._host = torch.empty((), dtype=tensor.dtype, device=CPU, pin_memory=is_pinned)
            self._host.copy_(tensor, non_blocking=True)
            self._copied = torch.get_device_module(tensor.device).Event()
            self._copied.record()

    def has_arrived(self) -> bool:
        return bool(self._copied.query())

    def __call__(self) -> Any:
        self._copied.synchronize()
        return self._host.item()
