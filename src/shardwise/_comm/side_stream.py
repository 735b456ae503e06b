"""Exchanges that go on beside the script: on a stream of an accelerator, or a thread of a CPU."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardwise._utils.devices import on_device

_THREAD = "shardwise-lane"
# The CPU's last piece of work.
_last: "Future[None] | None" = None


def run_on_side_stream(device: torch.device, work: Callable[[], None]) -> Callable[[], None]:
    """Start `work` after all that has been queued so far. Calling the result waits for it.

    On an accelerator, only streams wait: the caller's, and the one that is current now.
    """
    global _last
    if device.type == "cpu":
        _last = _thread().submit(work)
        return _last.result
    module, side = torch.get_device_module(device), _stream(device)
    with on_device(device):
        origin, done = module.current_stream(device), module.Event()
        side.wait_stream(origin)
        with module.stream(side):
            work()
            done.record()

    def wait_on_streams() -> None:
        if not is_capturing(device):  # a capture begins by waiting for the whole device
            for stream in {origin, module.current_stream(device)}:
                done.wait(stream)

    return wait_on_streams


def record_side_stream(tensors: Iterable[Tensor]) -> None:
    """Once freed, their memory is not used again while work aside may still be writing it."""
    for tensor in tensors:
        if tensor.device.type != "cpu":  # whose work holds what it writes
            tensor.record_stream(_stream(tensor.device))


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded."""
    return bool(getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)())


def wait_for_thread() -> None:
    """Transports serve one thread at a time. An error is left to whoever waits for that work."""
    if _last is not None and not threading.current_thread().name.startswith(_THREAD):
        wait([_last])


@cache
def _thread() -> ThreadPoolExecutor:
    """One for all optimizers, so that every rank keeps to one order."""
    if hasattr(os, "register_at_fork"):  # a child has no such thread, and would wait for ever
        os.register_at_fork(before=wait_for_thread, after_in_child=_thread.cache_clear)
    return ThreadPoolExecutor(1, _THREAD)


@cache
def _stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()
