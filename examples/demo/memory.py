"""Memory as the allocator or the operating system counted it."""

import resource
import sys
from pathlib import Path

import torch


def peak_bytes(device):
    """The most that this process has held so far: allocated on a GPU, resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":
        # getrusage would count the peak of the launcher that this process was forked from.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def state_bytes(optimizer):
    """The size of the state tensors that this rank holds."""
    # Sharded optimizers keep theirs in an inner one, which torch's and fairscale's call `optim`.
    inner = getattr(optimizer, "local_optimizer", None) or getattr(optimizer, "optim", optimizer)
    states = inner.state.values()
    return sum(
        value.nbytes for state in states for value in state.values() if torch.is_tensor(value)
    )
