"""Working with a device without making the host wait for it. CPU tensors run the same lines."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

CPU = torch.device("cpu")


def on_device(device: torch.device | None) -> AbstractContextManager[Any]:
    """Make `device` current. A script need not have, and the default is every rank's device 0."""
    guard = getattr(torch.get_device_module(device or CPU), "device", None)
    return guard(device) if guard else nullcontext()


@cache
def widest_float(device: torch.device) -> torch.dtype:
    try:
        return torch.empty(1, dtype=torch.float64, device=device).dtype
    except TypeError:  # MPS
        return torch.float32


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def upload(values: npt.ArrayLike, device: torch.device, dtype: torch.dtype) -> Tensor:
    host = torch.from_numpy(np.asarray(values)).to(dtype)
    if device.type == "cpu":
        return host
    with on_device(device):
        # Only a copy from pinned memory is sure not to wait for the stream.
        return host.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], Any]:
    """Start copying a scalar's present value to the host. Only calling the result waits for it."""
    with on_device(tensor.device):
        host = torch.empty((), dtype=tensor.dtype, device=CPU, pin_memory=tensor.device != CPU)
        host.copy_(tensor, non_blocking=True)
        copied = torch.get_device_module(tensor.device).Event()
        copied.record()
    return lambda: copied.synchronize() or host.item()
