"""Peak memory over a stretch of code: torch's allocator on a GPU, and resident memory on a CPU."""

import ctypes
import gc
import re
import time
from pathlib import Path

import torch

# NCCL's watchdog keeps a finished collective's tensors until it next polls, ten times a second.
_RELEASE_SECONDS = 0.3


class PeakMemory:
    """Measures how far memory rises above its level at construction, which is collective.

    What the last model left behind is freed first. Freed later, it would hide that much growth.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._baseline = _reset_device_peak(device) if device.type == "cuda" else _reset_host_peak()

    def growth(self) -> int | None:
        """Return the bytes, or None on a system that cannot tell."""
        if self._baseline is None:
            return None
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device) - self._baseline
        return max(0, _resident("VmHWM") - self._baseline)


def _reset_device_peak(device: torch.device) -> int:
    """Wait until the allocated bytes stop falling, restart their peak, and return them."""
    torch.cuda.synchronize(device)
    time.sleep(_RELEASE_SECONDS)
    # Some, such as DDP's last buckets, stay until their process group's next collective.
    torch.distributed.all_reduce(torch.zeros(1, device=device))
    while True:
        before = torch.cuda.memory_allocated(device)
        time.sleep(_RELEASE_SECONDS)
        gc.collect()
        if torch.cuda.memory_allocated(device) >= before:
            torch.cuda.reset_peak_memory_stats(device)
            return torch.cuda.memory_allocated(device)


def _reset_host_peak() -> int | None:
    """Restart the kernel's high-water mark, and return it. Only Linux with glibc can."""
    gc.collect()
    gc.collect()  # for what the first one's finalizers have dropped
    try:
        # Or the next model would reuse the heap that the last one freed, and seem to need nothing.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return _resident("VmHWM")
    except (AttributeError, KeyError, OSError):
        return None


def _resident(field: str) -> int:
    """Read a size of this process, less the libraries' code that has been paged in."""
    sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    return 1024 * (int(sizes[field]) - int(sizes["RssFile"]))
