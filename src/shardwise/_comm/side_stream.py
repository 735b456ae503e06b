"""Communication that runs beside the script: on a side stream, or for CPU tensors in a thread."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardwise._utils.devices import on_device

_THREAD = "shardwise-side"
# The last work that was given to the CPU's thread. None in a job that never uses it.
last_cpu_work: "Future[None] | None" = None


def run_on_side_stream(device: torch.device, work: Callable[[], None]) -> Callable[[], None]:
    """Start `work` after all that has been queued so far, and return a function that waits for it.

    On an accelerator only streams wait: the one that is current now, and the waiting caller's.
    """
    global last_cpu_work
    if device.type == "cpu":
        last_cpu_work = _thread().submit(work)
        return last_cpu_work.result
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
    """Keep the allocator from reusing these tensors' memory while the side stream may write it."""
    for tensor in tensors:
        if tensor.device.type != "cpu":  # whose work holds what it writes
            tensor.record_stream(_stream(tensor.device))


def is_capturing(device: torch.device) -> bool:
    """Tell whether a CUDA graph is being recorded."""
    return bool(getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)())


def wait_for_thread() -> None:
    """Wait for the CPU's thread, since a transport serves one thread at a time.

    An error in that work is left to the caller that started it.
    """
    if last_cpu_work is not None and not threading.current_thread().name.startswith(_THREAD):
        wait([last_cpu_work])


@cache
def _thread() -> ThreadPoolExecutor:
    """Return the one thread of all optimizers, so that every rank launches in the same order."""
    if hasattr(os, "register_at_fork"):  # a child has no such thread, and would wait for ever
        os.register_at_fork(before=wait_for_thread, after_in_child=_thread.cache_clear)
    return ThreadPoolExecutor(1, _THREAD)


@cache
def _stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()
