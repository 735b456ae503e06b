"""What a test needs of its rank's device, whether that is simulated, null or a GPU."""

import warnings

import torch

from shardwise._optim.supported import FUSED_ON
from tests.core.pair import Pair
from tests.support import null_gpu, simulated_device
from tests.support.reference import batch, make_model, this_rank


def is_simulated():
    return hasattr(torch, "sim")


def device():
    """The last one, which no test makes current: the library must not rely on that."""
    if not is_simulated():
        return torch.device("cuda", torch.cuda.device_count() - 1)
    FUSED_ON.update(
        {cls: (*kinds, "sim") for cls, kinds in FUSED_ON.items() if kinds[-1] == "cuda"}
    )
    return torch.device("sim", 1)


def pair(*args, dtype=torch.float32, model=None, **kwargs):
    return Pair(*args, model=(model or make_model()).to(device(), dtype), **kwargs)


def loss_of(model, dtype=torch.float32):
    inputs = batch(0, this_rank()).to(device(), dtype)
    return lambda: model(inputs).float().square().mean()


def host_waits(action):
    """How often `action` makes the host wait for the device."""
    if is_simulated():
        simulated_device.begin_step()
        before = simulated_device.host_waits()
        action()
        return simulated_device.host_waits() - before
    if null_gpu.is_active():
        null_gpu.begin_step("counted")
        before = null_gpu.host_waits()
        action()
        return null_gpu.host_waits() - before
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            action()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def steady_waits(step):
    """In each of two steps, once three have passed. DDP rebuilds its buckets in the second."""
    return [host_waits(step) for _ in range(5)][3:]
