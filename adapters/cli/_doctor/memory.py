"""Peak memory over a stretch of code: torch's allocator on a GPU, and resident memory on a CPU."""

import ctypes
import gc
import re
from pathlib import Path

import torch


class PeakMemory:
    """Measures how far memory rises above its level at construction."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._baseline: int | None = None
        gc.collect()  # the last model and its optimizer may be in reference cycles
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            self._baseline = torch.cuda.memory_allocated(device)
        elif _reset_resident_peak():
            self._baseline = _resident("VmRSS")

    def growth(self) -> int | None:
        """Return the bytes, or None on a system that cannot tell."""
        if self._baseline is None:
            return None
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device) - self._baseline
        return max(0, _resident("VmHWM") - self._baseline)


def _reset_resident_peak() -> bool:
    """Restart the kernel's high-water mark. Only Linux with glibc can."""
    try:
        # Or the next model would reuse the heap that the last one freed, and seem to need nothing.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        _resident("VmHWM")
    except (AttributeError, KeyError, OSError):
        return False
    return True


def _resident(field: str) -> int:
    """Read a size of this process, less the libraries' code that has been paged in."""
    sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    return 1024 * (int(sizes[field]) - int(sizes["RssFile"]))
